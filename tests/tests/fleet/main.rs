//! Profiling from the host, read by the real tools.

mod api;
mod executors;
mod linux;
mod scraping;
mod search;
mod stacks;

use std::path::Path;
use std::process::Command;

use perfvisor_tests::{Output, Scratch, Vm, host};

/// Text that is syntax in one format or another.
const AWKWARD: &str = "a\"b'<i>&amp;;\\c\nd 7";

/// The built-in guest, busy in ring 3 until it is stopped.
fn busy_guest(scratch: &Scratch) -> Vm {
    Vm::new().dir(scratch.path()).args(["--cmdline", "mode=time rounds=1000000000"])
}

/// Runs a host program in `scratch`, which is also its home, and insists that it succeeds.
#[track_caller]
fn run(scratch: &Scratch, program: impl AsRef<Path>, arguments: &str) -> Output {
    let mut command = Command::new(program.as_ref());
    command.args(arguments.split_whitespace()).current_dir(scratch.path());
    host(command.env("HOME", scratch.path()).env("DEBUGINFOD_URLS", "")).success().clone()
}
