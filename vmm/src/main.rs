//! Perfvisor: a VMM whose guests get an Intel PMU with Architectural LBR on any x86-64 Linux host.

mod accel;
mod boot;
mod cli;
mod config;
mod diagnostics;
mod ending;
mod host;
mod machine;
mod standalone;
mod vcpu;

use std::process::ExitCode;

use anyhow::Result;

use crate::cli::Cli;
use crate::ending::Ending;

fn main() -> ExitCode {
    let cli = Cli::parse_or_exit();
    diagnostics::install(cli.verbose);
    run(cli).unwrap_or_else(Ending::Failure).conclude()
}

fn run(cli: Cli) -> Result<Ending> {
    standalone::run(&cli.machine, &cli.guest)
}
