//! The result of a check, as a table, as JSON and as JUnit XML.

use std::ffi::OsStr;
use std::fmt::{self, Write as _};
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::observation::Observation;
use super::rows::{Row, Verdict};
use super::{Options, boots};
use crate::ending::FAILURE;

/// A row and what came of it.
pub struct Judged {
    row: Row,
    seen: Option<Observation>,
    verdict: Verdict,
}

impl Judged {
    pub fn new(row: Row, seen: Observation) -> Self {
        Self { verdict: row.judge(&seen), row, seen: Some(seen) }
    }

    pub fn not_applicable(row: Row) -> Self {
        Self { row, seen: None, verdict: Verdict::NotApplicable }
    }

    fn summary(&self) -> String {
        let describe = |seen: &Observation| seen.describe(self.row.implied_size());
        self.seen.as_ref().map_or_else(|| "the kernel has no Arch LBR".to_owned(), describe)
    }

    fn gap(&self) -> Option<&'static str> {
        self.row.gap.filter(|_| self.verdict == Verdict::KnownGap).map(|gap| gap.explanation)
    }
}

pub struct Report<'a> {
    pub options: &'a Options,
    pub rows: Vec<Judged>,
    /// Why the kernel cannot be judged.
    pub obstacle: Option<String>,
}

impl Report<'_> {
    pub fn status(&self) -> u8 {
        if self.obstacle.is_some() { FAILURE } else { self.failures().next().is_some().into() }
    }

    fn fails(&self, judged: &Judged) -> bool {
        judged.verdict == Verdict::Fail
            || self.options.strict && judged.verdict == Verdict::KnownGap
    }

    fn failures(&self) -> impl Iterator<Item = &Judged> {
        self.rows.iter().filter(|judged| self.fails(judged))
    }

    fn count(&self, verdict: Verdict) -> usize {
        self.rows.iter().filter(|judged| judged.verdict == verdict).count()
    }

    /// The command that runs one row again.
    fn reproduce(&self, row: &Row) -> String {
        let strict = if self.options.strict { " --strict" } else { "" };
        // A name that starts with a dash would be taken for a flag.
        let kernel = &self.options.kernel;
        let kernel = if kernel.to_string_lossy().starts_with('-') {
            Path::new(".").join(kernel)
        } else {
            kernel.clone()
        };
        format!(
            "perfvisor check-kernel {} --only {}{strict} --logs logs",
            quoted(kernel.as_os_str()),
            row.name
        )
    }

    pub fn table(&self) -> Result<String, fmt::Error> {
        let mut text = String::new();
        if self.rows.is_empty() {
            return Ok(text);
        }
        writeln!(text, "{:<24}{:<16}{:<29}SEEN", "ROW", "VERDICT", "EXPECTED")?;
        for judged in &self.rows {
            let verdict = match judged.verdict {
                Verdict::Pass => "pass",
                Verdict::Fail => "FAIL",
                Verdict::KnownGap if self.options.strict => "KNOWN GAP",
                Verdict::KnownGap => "known gap",
                Verdict::NotApplicable => "not applicable",
            };
            let Row { name, expected, .. } = judged.row;
            writeln!(
                text,
                "{name:<24}{verdict:<16}{:<29}{}",
                expected.describe(),
                judged.summary()
            )?;
        }
        if self.count(Verdict::KnownGap) != 0 {
            writeln!(text, "\nKnown gaps, which upstream does not guard either:")?;
        }
        for (judged, gap) in self.rows.iter().filter_map(|judged| Some((judged, judged.gap()?))) {
            writeln!(text, "  {}: {gap}.", judged.row.name)?;
        }
        for judged in self.failures() {
            writeln!(text, "\n{} fails: {}.", judged.row.name, judged.summary())?;
            for warning in judged.seen.iter().flat_map(|seen| &seen.warnings) {
                writeln!(text, "  The log says: {warning}")?;
            }
            writeln!(text, "  To reproduce: {}", self.reproduce(&judged.row))?;
            if let Some(logs) = &self.options.logs {
                let arguments = boots::arguments(&judged.row, &self.options.kernel, logs);
                let words: Vec<_> = arguments.iter().map(|word| quoted(word)).collect();
                writeln!(text, "  To watch the boot: perfvisor {}", words.join(" "))?;
            }
        }
        if self.obstacle.is_none() {
            let [pass, gaps, fail] = [Verdict::Pass, Verdict::KnownGap, Verdict::Fail]
                .map(|verdict| self.count(verdict));
            writeln!(
                text,
                "\nResult: {} (pass {pass}, known gap {gaps}, fail {fail})",
                self.result()
            )?;
        }
        Ok(text)
    }

    fn result(&self) -> &'static str {
        match self.status() {
            0 => "pass",
            FAILURE => "cannot-judge",
            _ => "fail",
        }
    }

    pub fn json(&self) -> String {
        let rows = self.rows.iter().map(|judged| {
            json!({
                "name": judged.row.name,
                "verdict": judged.verdict,
                "expected": judged.row.expected.describe(),
                "summary": judged.summary(),
                "bytes_implied": judged.row.implied_size(),
                "seen": judged.seen,
                "gap": judged.gap(),
                "reproduce": self.reproduce(&judged.row),
            })
        });
        let report = json!({
            "kernel": self.options.kernel.to_string_lossy(),
            "result": self.result(),
            "error": self.obstacle,
            "rows": rows.collect::<Vec<_>>(),
        });
        format!("{report:#}\n")
    }

    /// A known gap is a skipped test, unless it fails. An obstacle is one more test, in error.
    pub fn write_junit(&self, file: File) -> io::Result<()> {
        let mut out = BufWriter::new(file);
        let (failures, errors) = (self.failures().count(), usize::from(self.obstacle.is_some()));
        let (tests, skipped) =
            (self.rows.len() + errors, self.rows.len() - self.count(Verdict::Pass) - failures);
        let kernel = escaped(&self.options.kernel.to_string_lossy());
        writeln!(out, r#"<?xml version="1.0" encoding="UTF-8"?>"#)?;
        writeln!(
            out,
            r#"<testsuite name="check-kernel {kernel}" tests="{tests}" failures="{failures}" errors="{errors}" skipped="{skipped}">"#
        )?;
        for judged in &self.rows {
            let seconds = judged.seen.as_ref().map_or(0.0, |seen| seen.duration.as_secs_f64());
            let message = escaped(&format!(
                "expected: {}; seen: {}",
                judged.row.expected.describe(),
                judged.summary()
            ));
            let body = match judged.verdict {
                _ if self.fails(judged) => {
                    format!(
                        r#"<failure message="{message}">{}</failure>"#,
                        escaped(&self.reproduce(&judged.row))
                    )
                }
                Verdict::Pass => format!("<system-out>{message}</system-out>"),
                _ => format!(
                    r#"<skipped message="{}"/>"#,
                    judged.gap().map_or(message, |gap| escaped(&format!("known gap: {gap}")))
                ),
            };
            writeln!(
                out,
                r#"  <testcase classname="check-kernel" name="{}" time="{seconds:.3}">{body}</testcase>"#,
                judged.row.name
            )?;
        }
        if let Some(obstacle) = &self.obstacle {
            writeln!(
                out,
                r#"  <testcase classname="check-kernel" name="can-be-judged"><error message="{}"/></testcase>"#,
                escaped(obstacle)
            )?;
        }
        writeln!(out, "</testsuite>")?;
        out.flush()
    }
}

/// Creates the file for `--junit`, unless that would destroy the kernel.
pub fn create_junit(path: &Path, kernel: &Path) -> Result<File> {
    let identity = |path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    ensure!(
        identity(path).is_none() || identity(path) != identity(kernel),
        "--junit would overwrite the kernel; name another file"
    );
    File::create(path).with_context(|| format!("cannot create {} for --junit", path.display()))
}

/// One word for a shell. `$'...'` keeps control characters off the terminal.
fn quoted(word: &OsStr) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "+,-./:=@_".contains(c);
    match word.to_str() {
        Some(text) if !text.is_empty() && text.chars().all(is_plain) => text.to_owned(),
        Some(text) if !text.chars().any(char::is_control) => {
            format!("'{}'", text.replace('\'', r"'\''"))
        }
        _ => format!("$'{}'", word.as_encoded_bytes().escape_ascii()),
    }
}

/// Text for XML, which has no way to write most control characters.
fn escaped(text: &str) -> String {
    let escape = |c: char| match c {
        '&' | '<' | '>' | '"' => format!("&#{};", u32::from(c)),
        _ if c.is_control() || matches!(c, '\u{FFFE}' | '\u{FFFF}') => {
            c.escape_default().to_string()
        }
        _ => c.to_string(),
    };
    text.chars().map(escape).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_name_stays_text() {
        let words =
            ["arch/x86/boot/bzImage", "it's $HOME", "a\x1b'b"].map(|word| quoted(word.as_ref()));
        assert_eq!(words, ["arch/x86/boot/bzImage", r"'it'\''s $HOME'", r"$'a\x1b\'b'"]);
        assert_eq!(escaped("<a b=\"&\">\x01"), r"&#60;a b=&#34;&#38;&#34;&#62;\u{1}");
    }
}
