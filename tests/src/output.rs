//! What a finished process left behind, with assertions that show all of it when they fail.

use std::borrow::Cow;
use std::fmt;
use std::process::ExitStatus;
use std::time::Duration;

/// How much of each stream a failure shows.
const TAIL_LINES: usize = 60;
const LINE_CHARS: usize = 300;

/// The result of a VM, of one step in it, or of a host program. `Display` gives a report.
#[derive(Clone)]
pub struct Output {
    pub(crate) command: String,
    pub(crate) status: ExitStatus,
    pub(crate) stdout: Vec<u8>,
    pub(crate) stderr: Vec<u8>,
    pub(crate) console: String,
    pub(crate) elapsed: Duration,
}

impl Output {
    /// How the process ended.
    pub fn status(&self) -> ExitStatus {
        self.status
    }

    /// Standard output, as text.
    pub fn stdout(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.stdout)
    }

    /// Standard error, as text.
    pub fn stderr(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.stderr)
    }

    /// Standard output, byte for byte.
    pub fn stdout_bytes(&self) -> &[u8] {
        &self.stdout
    }

    /// Standard error, byte for byte.
    pub fn stderr_bytes(&self) -> &[u8] {
        &self.stderr
    }

    /// The serial console of a VM made by [`Vm::linux`](crate::Vm::linux).
    pub fn console(&self) -> &str {
        &self.console
    }

    /// The wall-clock time of the whole process.
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    /// Asserts the exit status.
    #[track_caller]
    pub fn exits(&self, code: i32) -> &Self {
        assert!(self.status.code() == Some(code), "expected exit status {code}\n{self}");
        self
    }

    /// Asserts exit status 0.
    #[track_caller]
    pub fn success(&self) -> &Self {
        self.exits(0)
    }

    /// Asserts that standard output contains `text`.
    #[track_caller]
    pub fn stdout_has(&self, text: &str) -> &Self {
        assert!(self.stdout().contains(text), "expected {text:?} on stdout\n{self}");
        self
    }

    /// Asserts that standard error contains `text`.
    #[track_caller]
    pub fn stderr_has(&self, text: &str) -> &Self {
        assert!(self.stderr().contains(text), "expected {text:?} on stderr\n{self}");
        self
    }

    /// Asserts that the serial console contains `text`.
    #[track_caller]
    pub fn console_has(&self, text: &str) -> &Self {
        assert!(self.console.contains(text), "expected {text:?} on the console\n{self}");
        self
    }
}

impl fmt::Display for Output {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(formatter, "$ {}", self.command)?;
        writeln!(formatter, "{} after {:.1?}", self.status, self.elapsed)?;
        write_tail(formatter, "console", &self.console)?;
        write_tail(formatter, "stdout", &self.stdout())?;
        write_tail(formatter, "stderr", &self.stderr())
    }
}

fn write_tail(formatter: &mut fmt::Formatter<'_>, name: &str, text: &str) -> fmt::Result {
    let lines = text.lines().count();
    if lines == 0 {
        return Ok(());
    }
    writeln!(formatter, "--- {name}, last {} of {lines} lines", lines.min(TAIL_LINES))?;
    for line in text.lines().skip(lines.saturating_sub(TAIL_LINES)) {
        let line: String = line.chars().take(LINE_CHARS).collect();
        writeln!(formatter, "{}", line.replace(|c: char| c.is_control() && c != '\t', "."))?;
    }
    Ok(())
}
