//! Firecracker's CPU templates and fingerprints. A template names only the bits that it changes.

use serde_json::Value;

use super::{Dump, DumpError, Format};
use crate::overrides::number;
use crate::processor::Bits;
use crate::{Location, Processor, Register};

const KEY: &str = "\"cpuid_modifiers\"";
/// How deep the key lies: a fingerprint wraps a template.
const MAX_NESTING: usize = 2;

pub fn parse(text: &str) -> Result<Dump, DumpError> {
    documents(text).or_else(|error| match error {
        DumpError::Firecracker(_) => documents(&without_prefixes(text)).map_err(|_| error),
        _ => Err(error),
    })
}

fn documents(mut text: &str) -> Result<Dump, DumpError> {
    let mut dump = Dump::empty(Format::Firecracker);
    while let Some(key) = find_key(text) {
        let (processor, end) = document(text, key).map_err(DumpError::Firecracker)?;
        dump.push(None, processor)?;
        text = &text[end..];
    }
    if dump.processors.is_empty() { Err(DumpError::NoLeaves) } else { Ok(dump) }
}

/// Where the key stands as a key, and not in prose.
fn find_key(text: &str) -> Option<usize> {
    text.match_indices(KEY)
        .map(|(at, _)| at)
        .find(|at| text[at + KEY.len()..].trim_start().starts_with(':'))
}

/// Reads the outermost object around the key at offset `key`, and tells where it ends.
fn document(text: &str, key: usize) -> Result<(Processor, usize), String> {
    let mut closed = 0usize;
    let unmatched = text[..key].rmatch_indices(['{', '}']).filter(|&(_, brace)| {
        let encloses = brace == "{" && closed == 0;
        closed = if brace == "}" { closed + 1 } else { closed.saturating_sub(1) };
        encloses
    });
    let starts: Vec<_> = unmatched.take(MAX_NESTING).map(|(at, _)| at).collect();
    let mut cause = "no object holds cpuid_modifiers".to_owned();
    for start in starts.into_iter().rev() {
        let mut values = serde_json::Deserializer::from_str(&text[start..]).into_iter::<Value>();
        match values.next() {
            Some(Ok(value)) if start + values.byte_offset() > key => {
                // A fingerprint lists the guest's whole table.
                let fingerprint = value.get("guest_cpu_config");
                if let Some(leaves) = fingerprint.unwrap_or(&value).get("cpuid_modifiers") {
                    return Ok((
                        processor(leaves, fingerprint.is_some())?,
                        start + values.byte_offset(),
                    ));
                }
            }
            Some(Err(error)) => {
                let line = text[..start].matches('\n').count() + error.line();
                let what = if error.is_eof() { "it is cut short" } else { "its syntax is wrong" };
                cause = format!("{what} at line {line}");
            }
            _ => {}
        }
    }
    Err(cause)
}

fn processor(leaves: &Value, complete: bool) -> Result<Processor, String> {
    let leaves = leaves.as_array().ok_or("cpuid_modifiers is not a list")?;
    let mut processor =
        Processor { complete: complete && !leaves.is_empty(), ..Processor::default() };
    for entry in leaves {
        let (leaf, subleaf) = (field(entry, "leaf", number)?, field(entry, "subleaf", number)?);
        for modifier in entry["modifiers"].as_array().ok_or("a leaf has no list of modifiers")? {
            let register = field(modifier, "register", Register::named)?;
            processor.set_bits(
                Location::new(leaf, subleaf, register),
                field(modifier, "bitmap", bitmap)?,
            );
        }
    }
    Ok(processor)
}

fn field<T>(object: &Value, name: &str, read: fn(&str) -> Option<T>) -> Result<T, String> {
    let text = object[name].as_str().ok_or_else(|| format!("an entry has no string \"{name}\""))?;
    read(text)
        .ok_or_else(|| format!("{name} cannot be \"{:.40}\"", text.escape_debug().to_string()))
}

/// Up to 32 digits, each `0`, `1` or `x` for a bit that is left as the host has it.
fn bitmap(text: &str) -> Option<Bits> {
    let text = text.trim().to_ascii_lowercase();
    let digits = text.strip_prefix("0b").unwrap_or(&text).bytes().filter(|&digit| digit != b'_');
    let mut bits = Bits { value: 0, known: 0 };
    for (position, digit) in (0..).zip(digits.rev()) {
        let mask = 1u32.checked_shl(position)?;
        match digit {
            b'0' => bits.known |= mask,
            b'1' => (bits.known, bits.value) = (bits.known | mask, bits.value | mask),
            b'x' => {}
            _ => return None,
        }
    }
    Some(bits)
}

/// Drops what a log or a mail puts ahead of each line: all up to the last `: `, `] ` or `> ` before
/// the first quote or brace.
fn without_prefixes(text: &str) -> String {
    let mut stripped = String::with_capacity(text.len());
    for line in text.lines().map(str::trim_end) {
        let head = &line[..line.find(['"', '{', '}']).unwrap_or(line.len())];
        let end = [": ", "] ", "> "].iter().filter_map(|mark| head.rfind(mark)).max();
        stripped.extend([&line[end.map_or(0, |at| at + 2)..], "\n"]);
    }
    stripped
}
