//! The ways in which a run ends, and the exit status of each.

use std::process::ExitCode;
use std::time::Duration;

use crate::diagnostics;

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
    /// Says what the user needs to know, and yields the exit status.
    pub fn conclude(self) -> ExitCode {
        let status = match self {
            Self::PowerOff => {
                log::info!("the guest powered off");
                0
            }
            Self::Reset => {
                log::info!("the guest reset the machine");
                0
            }
            Self::Status(status) => status,
            Self::Panic => {
                diagnostics::report("the guest's kernel panicked; its console says why");
                FAILURE
            }
            Self::Timeout(limit) => {
                let seconds = limit.as_secs_f64();
                diagnostics::report(format_args!("timed out after {seconds} s (--timeout)"));
                TIMEOUT
            }
            Self::Signal(signal) => crate::host::signals::die_of(signal),
            Self::Failure(error) => {
                diagnostics::report(format_args!("{error:#}"));
                FAILURE
            }
        };
        ExitCode::from(status)
    }
}
