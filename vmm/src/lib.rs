//! Perfvisor: a VMM whose guests get an Intel PMU with Architectural LBR on any x86-64 Linux host.
//!
//! This is a library only so that fuzz targets can link it. It is no API: keep its modules private.
#![cfg_attr(test, allow(clippy::disallowed_methods, reason = "tests are not confined"))]
// Fuzz targets link the test modules for their harnesses, and leave the rest of them unused.
#![cfg_attr(feature = "fuzzing", allow(unused, clippy::disallowed_methods))]

mod accel;
mod api;
mod board;
mod boot;
mod check_kernel;
mod cli;
mod command;
mod config;
mod cpuid_tool;
mod ctl;
mod diagnostics;
mod doctor;
mod ending;
mod fleet;
mod gdb;
mod host;
mod instance;
mod layout;
mod lbr_check;
mod lbr_report;
mod machine;
mod manual;
mod peripherals;
mod profilers;
mod self_test;
mod spec;
mod standalone;
mod stats;
mod vcpu;

use std::process::ExitCode;

use anyhow::{Context, Result};

use crate::cli::{Cli, Tool};
use crate::ending::Ending;

/// The fuzz harnesses, which lie among the tests of what they fuzz.
#[cfg(feature = "fuzzing")]
pub mod fuzz {
    pub use crate::boot::tests::{fuzz as kernel, images as kernel_seeds};
    pub use crate::machine::tests::fuzz as snapshot;
    pub use crate::vcpu::msr::tests::fuzz as plain_msrs;
}

/// The whole program.
pub fn main() -> ExitCode {
    let cli = Cli::parse_or_exit();
    diagnostics::install(cli.verbose);
    diagnostics::conclude(run(cli).unwrap_or_else(Ending::Failure))
}

fn run(cli: Cli) -> Result<Ending> {
    let images = cli.machine.peripherals.images();
    if let Some(path) = &cli.guest.console {
        host::console::refuse_overwrite("--console", path, images.clone())?;
    }
    let inputs = cli.guest.inputs().chain(images);
    if let Some(path) = &cli.machine.stats_json {
        host::console::refuse_overwrite("--stats-json", path, inputs.clone())?;
    }
    for output in &cli.machine.fleet.profile {
        host::console::refuse_overwrite("--profile", output.path(), inputs.clone())?;
    }
    host::signals::survive_file_size_limit().context("cannot catch signals")?;
    if cli.tool.is_none() {
        cli.seccomp.apply()?;
    }
    match cli.tool {
        Some(Tool::CheckKernel(options)) => check_kernel::run(&options),
        Some(Tool::Cpuid(tool)) => tool.run(),
        Some(Tool::Ctl(options)) => options.run(),
        Some(Tool::Faults) => cpuid_tool::list_faults(),
        Some(Tool::Doctor(options)) if options.test => self_test::run(&options),
        Some(Tool::Doctor(_)) => doctor::run(),
        Some(Tool::FetchKernel { series }) => command::fetch::run(series.as_deref()),
        Some(Tool::GuestTools { folder }) => profilers::guest_tools::run(&folder),
        Some(Tool::Completions { shell }) => manual::completions(shell),
        Some(Tool::Man) => manual::man_page(),
        Some(Tool::Connector { ports }) => command::connector::serve(&ports),
        Some(Tool::Record(_)) => unreachable!("parsing has made it a COMMAND"),
        None if cli.command.is_given() => command::run(&cli.machine, &cli.guest, &cli.command),
        None => standalone::run(&cli.machine, &cli.guest),
    }
}
