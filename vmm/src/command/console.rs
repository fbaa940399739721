//! Keeps the end of the serial console, to say why a guest ended before its command did.

use std::fs::File;
use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use anyhow::anyhow;
use link::CONSOLE_PREFIX;
use sync::lock;

use crate::ending::Ending;

/// Enough for the backtraces that follow a panic's first line.
const KEPT_BYTES: usize = 64 << 10;
const MAX_QUOTED_CHARS: usize = 300;
const PANIC: &str = "Kernel panic - not syncing";
const OUT_OF_MEMORY: &str = "Out of memory: Killed process";
const KILLED: u8 = 128 + libc::SIGKILL as u8;

#[derive(Clone, Default)]
pub struct Transcript(Arc<Mutex<Vec<u8>>>);

impl Transcript {
    /// Where the console goes: to this transcript, and to `file`.
    pub fn writer(&self, file: Option<File>) -> impl Write + Send + use<> {
        Tee { transcript: self.clone(), file }
    }

    /// The init never stops the machine, so a guest that stops by itself has failed.
    pub fn explain(&self, ending: Ending) -> Ending {
        let text = String::from_utf8_lossy(&lock(&self.0)).into_owned();
        let event = match ending {
            Ending::PowerOff => "powered off",
            Ending::Reset if text.contains(PANIC) => "panicked",
            Ending::Panic => "panicked",
            Ending::Reset => "reset",
            Ending::Status(KILLED) if text.contains(OUT_OF_MEMORY) => {
                log::warn!("the guest ran out of memory and killed a process; raise --memory");
                return ending;
            }
            _ => return ending,
        };
        if let Some(line) = last_line_from(&text, CONSOLE_PREFIX) {
            return Ending::Failure(anyhow!("{}", line.trim_start_matches(CONSOLE_PREFIX)));
        }
        let panic = last_line_from(&text, PANIC);
        let is_short_of_memory = panic.as_ref().is_some_and(|line| line.contains("memory"))
            || text.contains("Initramfs unpacking failed");
        let place = place_of_fatal_exception(&text).map(|line| format!("; {line}"));
        let cause = panic.map(|line| format!(" ({line}{})", place.unwrap_or_default()));
        let cause = cause.unwrap_or_default();
        let advice = if is_short_of_memory {
            "raise --memory"
        } else {
            "--console FILE keeps the kernel's log"
        };
        Ending::Failure(anyhow!("the guest {event} before its command ended{cause}; {advice}"))
    }
}

/// From the last `marker` in `text` to the end of its line.
fn last_line_from(text: &str, marker: &str) -> Option<String> {
    let line = text[text.rfind(marker)?..].lines().next()?;
    Some(format!("{line:.MAX_QUOTED_CHARS$}"))
}

/// A panic for an oops does not say where that was, and it may never happen again.
fn place_of_fatal_exception(text: &str) -> Option<String> {
    let (before, reason) = text.rsplit_once(PANIC)?;
    last_line_from(before, "RIP: 0010:").filter(|_| reason.starts_with(": Fatal exception"))
}

struct Tee {
    transcript: Transcript,
    file: Option<File>,
}

impl Write for Tee {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let length = self.file.as_mut().map_or(Ok(bytes.len()), |file| file.write(bytes))?;
        let mut kept = lock(&self.transcript.0);
        kept.extend_from_slice(&bytes[..length]);
        let excess = kept.len().saturating_sub(KEPT_BYTES);
        kept.drain(..excess);
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn explain(console: &str, ending: Ending) -> String {
        let transcript = Transcript::default();
        transcript.writer(None).write_all(console.as_bytes()).unwrap();
        match transcript.explain(ending) {
            Ending::Failure(error) => error.to_string(),
            other => format!("{other:?}"),
        }
    }

    #[test]
    fn a_guest_that_stops_by_itself_has_failed() {
        assert!(
            explain("", Ending::Reset).starts_with("the guest reset before its command ended;")
        );
        assert!(explain("", Ending::PowerOff).starts_with("the guest powered off before"));
        assert_eq!(explain("", Ending::Status(3)), "Status(3)");

        let console = format!("[1.0] {PANIC}: System is deadlocked on memory\r\n[1.1] CPU: 0\r\n");
        assert!(
            explain(&console, Ending::Reset).ends_with("deadlocked on memory); raise --memory")
        );
    }

    #[test]
    fn a_fatal_exception_is_given_with_its_place() {
        let oops = "RIP: 0010:add_memory+0x9/0x20\r\n";
        let after = "RIP: 0010:default_idle+0xf/0x20\r\n";
        let explain = |why| explain(&format!("{oops}{PANIC}: {why}\r\n{after}"), Ending::Panic);
        let fatal = explain("Fatal exception in interrupt");
        assert!(fatal.contains("interrupt; RIP: 0010:add_memory+0x9/0x20); --console"), "{fatal}");
        assert!(!explain("sysrq triggered crash").contains("RIP"));
    }
}
