//! Finds the JSON documents in a text, for the formats that are JSON.

use serde_json::Value;

use super::{Dump, DumpError, Format, cloud_hypervisor, firecracker};
use crate::Processor;

/// How deep a format's key lies: a Firecracker fingerprint wraps a template.
const MAX_NESTING: usize = 2;

/// A format, the key that gives it away, and its reader, which gives `None` for another document.
struct Dialect {
    format: Format,
    key: &'static str,
    read: fn(&Value) -> Option<Result<Processor, String>>,
}

const DIALECTS: [Dialect; 2] = [
    Dialect { format: Format::Firecracker, key: firecracker::KEY, read: firecracker::read },
    Dialect {
        format: Format::CloudHypervisor,
        key: cloud_hypervisor::KEY,
        read: cloud_hypervisor::read,
    },
];

pub fn parse(text: &str) -> Result<Dump, DumpError> {
    let dialect = DIALECTS.iter().find(|dialect| dialect.find_key(text).is_some());
    let dialect = dialect.ok_or(DumpError::NoLeaves)?;
    dialect.documents(text).or_else(|error| match error {
        DumpError::TooManyProcessors => Err(error),
        _ => dialect.documents(&without_prefixes(text)).map_err(|_| error),
    })
}

impl Dialect {
    fn documents(&self, mut text: &str) -> Result<Dump, DumpError> {
        let mut dump = Dump::empty(self.format);
        while let Some(key) = self.find_key(text) {
            let (processor, end) = self.document(text, key).map_err(|cause| match self.format {
                Format::Firecracker => DumpError::Firecracker(cause),
                _ => DumpError::CloudHypervisor(cause),
            })?;
            dump.push(None, processor)?;
            text = &text[end..];
        }
        if dump.processors.is_empty() { Err(DumpError::NoLeaves) } else { Ok(dump) }
    }

    /// Where the key stands as a key, and not in prose.
    fn find_key(&self, text: &str) -> Option<usize> {
        text.match_indices(self.key)
            .map(|(at, _)| at)
            .find(|at| text[at + self.key.len()..].trim_start().starts_with(':'))
    }

    /// Reads the outermost object around the key at offset `key`, and tells where it ends.
    fn document(&self, text: &str, key: usize) -> Result<(Processor, usize), String> {
        let mut closed = 0usize;
        let unmatched = text[..key].rmatch_indices(['{', '}']).filter(|&(_, brace)| {
            let encloses = brace == "{" && closed == 0;
            closed = if brace == "}" { closed + 1 } else { closed.saturating_sub(1) };
            encloses
        });
        let starts: Vec<_> = unmatched.take(MAX_NESTING).map(|(at, _)| at).collect();
        let mut cause = format!("no object holds {}", self.key);
        for start in starts.into_iter().rev() {
            let mut values =
                serde_json::Deserializer::from_str(&text[start..]).into_iter::<Value>();
            match values.next() {
                Some(Ok(value)) if start + values.byte_offset() > key => {
                    if let Some(processor) = (self.read)(&value) {
                        return Ok((processor?, start + values.byte_offset()));
                    }
                }
                Some(Err(error)) => {
                    let line = text[..start].matches('\n').count() + error.line();
                    let what =
                        if error.is_eof() { "it is cut short" } else { "its syntax is wrong" };
                    cause = format!("{what} at line {line}");
                }
                _ => {}
            }
        }
        Err(cause)
    }
}

pub fn field<T>(object: &Value, name: &str, read: fn(&str) -> Option<T>) -> Result<T, String> {
    let text = object[name].as_str().ok_or_else(|| format!("an entry has no string \"{name}\""))?;
    read(text)
        .ok_or_else(|| format!("{name} cannot be \"{:.40}\"", text.escape_debug().to_string()))
}

/// Drops what a log or a mail puts ahead of each line: all up to the last `: `, `] ` or `> ` before
/// the first quote or brace. Turns the blanks that a web page leaves into spaces.
fn without_prefixes(text: &str) -> String {
    let mut stripped = String::with_capacity(text.len());
    for line in text.lines().map(str::trim_end) {
        let head = &line[..line.find(['"', '{', '}']).unwrap_or(line.len())];
        let end = [": ", "] ", "> "].iter().filter_map(|mark| head.rfind(mark)).max();
        stripped.extend([&line[end.map_or(0, |at| at + 2)..], "\n"]);
    }
    stripped.replace(['\u{A0}', char::REPLACEMENT_CHARACTER], " ")
}
