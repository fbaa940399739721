//! Perfvisor: a VMM whose guests get an Intel PMU with Architectural LBR on any x86-64 Linux host.

mod accel;
mod boot;
mod cli;
mod command;
mod config;
mod diagnostics;
mod ending;
mod host;
mod machine;
mod standalone;
mod vcpu;

use std::process::ExitCode;

use anyhow::Result;

use crate::cli::{Cli, Tool};
use crate::ending::Ending;

fn main() -> ExitCode {
    let cli = Cli::parse_or_exit();
    diagnostics::install(cli.verbose);
    run(cli).unwrap_or_else(Ending::Failure).conclude()
}

fn run(cli: Cli) -> Result<Ending> {
    match cli.tool {
        Some(Tool::FetchKernel { series }) => command::fetch::run(series.as_deref()),
        None if cli.command.is_given() => command::run(&cli.machine, &cli.guest, &cli.command),
        None => standalone::run(&cli.machine, &cli.guest),
    }
}
