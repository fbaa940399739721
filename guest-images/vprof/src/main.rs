//! `vprof`: the guest's tool for Perfvisor's profiler devices.

mod gpu;
mod node;
mod perfmon;

use std::io::{self, ErrorKind};
use std::process::ExitCode;

use clap::Parser;

/// As `env` and `timeout` do, this keeps vprof's failures apart from those of a command that it runs.
const FAILURE: u8 = 125;
/// What a shell reports of a process that SIGPIPE ended.
const BROKEN_PIPE: u8 = 128 + libc::SIGPIPE as u8;

/// Use Perfvisor's profiler devices from inside a guest.
#[derive(Parser)]
#[command(name = "vprof", version, disable_help_subcommand = true)]
enum Device {
    /// Run and profile compute shaders (needs --device gpu-profiler)
    #[command(subcommand)]
    Gpu(gpu::Action),
    /// Count what the vCPUs and the machine do (needs --device perfmon)
    #[command(subcommand)]
    Perfmon(perfmon::Action),
}

fn main() -> ExitCode {
    let outcome = match Device::try_parse() {
        Ok(Device::Gpu(action)) => gpu::run(action),
        Ok(Device::Perfmon(action)) => perfmon::run(action),
        Err(error) => {
            let _ = error.print();
            return ExitCode::from(if error.use_stderr() { FAILURE } else { 0 });
        }
    };
    outcome.unwrap_or_else(|error| {
        // The reader has seen enough, as `head` does.
        if error.downcast_ref().is_some_and(|it: &io::Error| it.kind() == ErrorKind::BrokenPipe) {
            return ExitCode::from(BROKEN_PIPE);
        }
        eprintln!("vprof: {error:#}");
        ExitCode::from(FAILURE)
    })
}
