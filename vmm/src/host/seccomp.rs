//! `--seccomp`: switches the sandbox on.

use std::fmt;

use anyhow::{Context, Result};
use clap::ValueEnum;
use sandbox::{Action, Settings};

use super::terminal;
use crate::ending;

/// The value of `--seccomp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Seccomp {
    /// A forbidden system call ends the run
    On,
    /// It is made, and goes to the host kernel's log
    Log,
    /// No filters
    Off,
}

impl fmt::Display for Seccomp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().expect("no value is hidden").get_name())
    }
}

impl Seccomp {
    /// Has every thread that is started from now on confined.
    pub fn apply(self) -> Result<()> {
        let action = match self {
            Self::On => Action::Stop,
            Self::Log => Action::Log,
            Self::Off => return Ok(()),
        };
        let settings = Settings { action, clean_up: terminal::restore, status: ending::FAILURE };
        sandbox::enable(settings)
            .context("this host refuses seccomp filters (--seccomp off runs without the sandbox)")
    }
}
