//! `perfvisor cpuid show`, `perfvisor cpuid check` and `perfvisor faults`.

mod check;
mod flags;
mod show;

use std::fmt::Write as _;
use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};
use clap::Subcommand;
use cpuid::Fault;

use crate::ending::Ending;

/// What to do with CPUID.
#[derive(Debug, Subcommand)]
pub enum CpuidTool {
    /// Print the table that a guest gets
    Show(show::Options),
    /// Check a CPUID dump, or this host, by the rules that a guest's table must pass
    Check(check::Options),
}

impl CpuidTool {
    pub fn run(&self) -> Result<Ending> {
        match self {
            Self::Show(options) => show::run(options),
            Self::Check(options) => check::run(options),
        }
    }
}

/// Lists the names that `fault=` takes.
pub fn list_faults() -> Result<Ending> {
    let mut text = String::new();
    for fault in Fault::ALL {
        writeln!(text, "{fault:<24}{}", fault.meaning())?;
    }
    print(&text, 0)
}

/// Prints a result and ends with `status`, also when the reader has left, as `head` does.
pub fn print(text: &str, status: u8) -> Result<Ending> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(error).context("cannot write to standard output")
        }
        _ => Ok(Ending::Status(status)),
    }
}
