//! The benchmarks behind `cargo xtask bench`: ratios against a peer, measured in the same run.

mod bare_exit;
mod boot;
mod engine;
mod fleet;
mod footprint;
mod gpu;
mod interrupted;
mod jobs;
mod kvm;
mod linux_sample;
mod native;
mod overhead;
mod paired;
mod qemu;
mod record;
mod release;
mod scaling;
mod turns;
mod wake_ups;
mod watchpoint;

use std::env;
use std::process::ExitCode;

use perfvisor_tests::Missing;

use crate::paired::Bench;

type Benchmark = fn(&mut Bench) -> Result<(), Missing>;

const BENCHMARKS: &[(&str, Benchmark)] = &[
    ("boot", boot::run),
    ("programs", native::programs),
    ("exact", native::exact),
    ("engine", engine::run),
    ("release", release::run),
    ("kernel-heavy", release::kernel_heavy),
    ("callgrind", engine::callgrind),
    ("record", record::run),
    ("vcpus", scaling::vcpus),
    ("growth", scaling::growth),
    ("memory", scaling::memory),
    ("fleet-overhead", fleet::overhead),
    ("fleet-stacks", fleet::whole_stacks),
    ("fleet-memory", fleet::memory),
    ("fleet-stall", fleet::stalled_client),
    ("gpu", gpu::run),
    ("watchpoint", watchpoint::run),
    ("kvm-overhead", kvm::overhead),
    ("kvm-sample", kvm::sample_cost),
    ("kvm-linux", linux_sample::run),
    ("kvm-overlap", kvm::overlap),
    ("kvm-wake-ups", wake_ups::run),
    ("switch", kvm::switch_cost),
];
const DEFAULT_ROUNDS: usize = 5;

fn main() -> ExitCode {
    // Only `cargo bench` passes this; `cargo test --all-targets` should time nothing.
    if !env::args().any(|argument| argument == "--bench") {
        return ExitCode::SUCCESS;
    }
    let filter = env::args().skip(1).find(|argument| !argument.starts_with('-'));
    let filter = filter.unwrap_or_default();
    let chosen: Vec<_> = BENCHMARKS.iter().filter(|(name, _)| name.contains(&filter)).collect();
    if chosen.is_empty() {
        let names: Vec<_> = BENCHMARKS.iter().map(|(name, _)| name).collect();
        eprintln!("no benchmark matches {filter:?}; there are {names:?}");
        return ExitCode::FAILURE;
    }

    let rounds = env::var("PERFVISOR_BENCH_ROUNDS").ok().and_then(|rounds| rounds.parse().ok());
    let mut bench = Bench::new(rounds.unwrap_or(DEFAULT_ROUNDS));
    for (name, benchmark) in chosen {
        if let Err(missing) = benchmark(&mut bench) {
            println!("{name}: not run: {missing}");
        }
    }
    if bench.has_met_every_target() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
