//! The ways in which a run ends, and the exit status of each.

use std::time::Duration;

/// The status when `--timeout` runs out, as in `timeout`.
pub const TIMEOUT: u8 = 124;
/// The status of Perfvisor's own failures, as in `timeout` and `docker run`.
pub const FAILURE: u8 = 125;

/// Why a run ended.
#[derive(Debug)]
pub enum Ending {
    /// The guest powered off.
    PowerOff,
    /// The guest reset the machine.
    Reset,
    /// The guest's kernel panicked.
    Panic,
    /// The guest, or a subcommand, chose this exit status.
    Status(u8),
    /// The run took this long, which was all that it was given.
    Timeout(Duration),
    /// Perfvisor got this signal, or the keystroke for it.
    Signal(i32),
    /// Perfvisor could not go on.
    Failure(anyhow::Error),
}

impl Ending {
    /// The exit status, as a shell shows it.
    pub fn status(&self) -> u8 {
        const KILLED_BY_SIGNAL: u8 = 128;
        match *self {
            Self::PowerOff | Self::Reset => 0,
            Self::Status(status) => status,
            Self::Timeout(_) => TIMEOUT,
            Self::Signal(signal) => KILLED_BY_SIGNAL + signal as u8,
            Self::Panic | Self::Failure(_) => FAILURE,
        }
    }
}
