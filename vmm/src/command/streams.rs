//! The host's standard streams, as the link wants them: unbuffered and blocking.

use std::io::{self, IsTerminal, Read};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use devices::virtio::fs::Stdio;
use link::{Blocking, Carrier, Job, WindowSize};
use rustix::fs::FileType;
use rustix::termios::{tcgetpgrp, tcgetwinsize};

const CTRL_C: u8 = 0x03;
/// This many Ctrl-Cs in a row, within this time, are for us and not for the guest.
const ESCAPE_PRESSES: usize = 3;
const ESCAPE_TIME: Duration = Duration::from_secs(2);

/// Settles what carries the input and the output, should they not get a terminal, and returns those
/// that the file server is to serve.
pub fn choose_carriers(job: &mut Job) -> Result<Stdio> {
    job.input = match kind_of(io::stdin()) {
        None => Carrier::Null,
        Some(FileType::RegularFile) => Carrier::File,
        Some(FileType::Fifo) => Carrier::Pipe,
        Some(_) => Carrier::Socket,
    };
    job.output = match kind_of(io::stdout()) {
        None => Carrier::Null,
        Some(FileType::Fifo) => Carrier::Pipe,
        Some(FileType::Socket) => Carrier::Socket,
        Some(_) => Carrier::File,
    };
    let mut served = Stdio::default();
    if job.input == Carrier::File {
        job.input_offset = rustix::fs::tell(io::stdin()).unwrap_or(0);
        let input = io::stdin().as_fd().try_clone_to_owned();
        served.input = Some(input.context("cannot duplicate standard input")?);
    }
    if job.output == Carrier::File {
        served.output = Some(Box::new(Blocking(io::stdout())));
    }
    Ok(served)
}

/// `None` for `/dev/null`.
fn kind_of(stream: impl AsFd) -> Option<FileType> {
    let status = rustix::fs::fstat(stream).ok()?;
    let kind = FileType::from_raw_mode(status.st_mode);
    let is_null = kind == FileType::CharacterDevice && status.st_rdev == rustix::fs::makedev(1, 3);
    (!is_null).then_some(kind)
}

/// Whether touching standard input would suspend us: it is a terminal, and another job has it.
pub fn is_in_background() -> bool {
    tcgetpgrp(io::stdin()).is_ok_and(|foreground| foreground != rustix::process::getpgrp())
}

/// The terminal's size, if the command should get a terminal.
pub fn window_size() -> Option<WindowSize> {
    let size = tcgetwinsize(io::stdout()).ok()?;
    (io::stdin().is_terminal() && !is_in_background())
        .then_some(WindowSize { rows: size.ws_row, columns: size.ws_col })
}

pub fn are_output_and_errors_one_file() -> bool {
    match (rustix::fs::fstat(io::stdout()), rustix::fs::fstat(io::stderr())) {
        (Ok(output), Ok(errors)) => {
            (output.st_dev, output.st_ino) == (errors.st_dev, errors.st_ino)
        }
        _ => false,
    }
}

/// Keystrokes on their way to the guest. The user can still get out of one that has hung.
pub struct Keys<R, F> {
    keyboard: R,
    on_escape: F,
    presses: Vec<Instant>,
}

impl<R, F> Keys<R, F> {
    pub fn new(keyboard: R, on_escape: F) -> Self {
        Self { keyboard, on_escape, presses: Vec::new() }
    }
}

impl<R: Read, F: FnMut()> Read for Keys<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.keyboard.read(buffer)?;
        for &key in &buffer[..length] {
            self.presses.retain(|press| key == CTRL_C && press.elapsed() < ESCAPE_TIME);
            self.presses.extend((key == CTRL_C).then(Instant::now));
            if self.presses.len() == ESCAPE_PRESSES {
                (self.on_escape)();
            }
        }
        Ok(length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_unbroken_run_of_ctrl_c_escapes() {
        for (typed, expected) in [(&b"\x03\x03a\x03\x03"[..], 0), (b"a\x03\x03\x03", 1)] {
            let (mut escapes, mut passed_on) = (0, Vec::new());
            Keys::new(typed, || escapes += 1).read_to_end(&mut passed_on).unwrap();
            assert_eq!((escapes, passed_on.as_slice()), (expected, typed));
        }
    }
}
