//! Development chores: `cargo xtask --help`.

mod bolt_programs;
mod broken_kernel;
mod cargo;
mod deb;
mod fuzz;
mod install_check;
mod linux_source;
mod setup;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::cargo::{Profile, WORKSPACE, build_perfvisor, cargo, checkout, run};
use crate::setup::Refresh;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Development chores for Perfvisor")]
enum Task {
    /// Set up, then run every test in the workspace
    Test {
        /// For `cargo test`: a filter, say
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Install the Debian packages and fetch the kernels that are missing
    Setup,
    /// Fetch the current versions of the Debian kernels that the tests boot
    Kernels,
    /// Set up, then run perf's own tests in a guest
    PerfTest,
    /// Set up, build Linux's x86 selftests, and run them in a guest
    Selftests,
    /// Set up, then boot Linux on mutated CPUID tables, to test the verdicts and mends of cpuid check
    CpuidAdvice {
        /// How many tables to try
        #[arg(long, default_value_t = 300)]
        mutations: u32,
    },
    /// Set up, then run check-kernel's whole matrix on Debian's kernels
    KernelMatrix,
    /// Set up, build Linux with bugs in its LBR driver, and see check-kernel find them
    BrokenKernel,
    /// Set up, then move a Linux guest between a hardware KVM and the engine, in the rig if need be
    KvmSnapshots,
    /// Set up, then run doctor --test on a hardware KVM, in the rig if need be
    KvmSelfTest,
    /// Set up, then boot Linux with two vCPUs in the rig again and again, and keep each failure's console
    RigBoots {
        /// How many boots
        #[arg(long, default_value_t = 1000)]
        boots: u32,
        /// How many rigs run at once, each on one core
        #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..))]
        rigs: u32,
    },
    /// Set up, then run stress-ng for ten minutes in each executor and mode, and a 4 GB working set
    Stress,
    /// Set up, then hold each way of sampling against the clock of a program that misses the cache
    Shares,
    /// Set up, then send a gigabyte each way through --publish and --forward
    Bulk,
    /// Set up, then run a host and a guest writer in one share twenty times, everyday tools in a guest, and the power button's wait
    Sharing,
    /// Install cargo-fuzz, then run one fuzz target, or each in turn
    Fuzz {
        /// The name of a file in tests/fuzz/targets
        target: Option<String>,
        /// How long each target runs
        #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..1 << 31))]
        seconds: u32,
    },
    /// Build a Debian package of a release build, and print its path
    Deb,
    /// Set up, install the last commit with cargo and as a .deb, and run both with the source gone
    InstallCheck,
    /// Set up, then compare a release build with its peers
    Bench {
        /// Run only the benchmarks whose names contain this
        filter: Option<String>,
        /// How many pairs of runs make up each ratio
        #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
        rounds: u32,
        /// In `programs` and `callgrind`, run only the jobs whose names contain this
        #[arg(long, default_value = "", hide_default_value = true)]
        job: String,
    },
}

fn main() -> ExitCode {
    match perform(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn perform(task: Task) -> Result<()> {
    match task {
        Task::Test { arguments } => {
            let mut test = prepare(Profile::Dev)?;
            run(test.args(["test", "--no-fail-fast"]).args(WORKSPACE).args(arguments))
        }
        Task::Setup => prepare(Profile::Dev).map(drop),
        Task::Kernels => setup::fetch_kernels(&build_perfvisor(Profile::Dev)?, Refresh::Always),
        Task::PerfTest => {
            run_ignored(prepare(Profile::Dev)?, "tools", "perf_test")?;
            run_ignored(prepare(Profile::Dev)?, "perf", "")
        }
        Task::Selftests => {
            let mut cargo = prepare(Profile::Dev)?;
            setup::install(linux_source::SELFTEST_PACKAGES)?;
            let programs = linux_source::build_selftests(&checkout().join("target/selftests"))?;
            cargo.env("PERFVISOR_SELFTESTS", programs);
            run_ignored(cargo, "tools", "selftests")
        }
        Task::CpuidAdvice { mutations } => {
            let mut cargo = prepare(Profile::Dev)?;
            cargo.env("PERFVISOR_SEEDS", format!("0..{mutations}"));
            run_ignored(cargo, "cpuid", "")
        }
        Task::KernelMatrix => run_ignored(prepare(Profile::Dev)?, "check_kernel", "matrix"),
        Task::BrokenKernel => {
            let mut cargo = prepare(Profile::Dev)?;
            setup::install(broken_kernel::PACKAGES)?;
            let folder = checkout().join("target/broken-kernel");
            broken_kernel::build(&folder)?;
            cargo.env("PERFVISOR_BROKEN_KERNEL", folder);
            run_ignored(cargo, "check_kernel", "built_kernel")
        }
        Task::KvmSnapshots => run_ignored(prepare(Profile::Dev)?, "snapshot", ""),
        Task::KvmSelfTest => run_ignored(prepare(Profile::Dev)?, "self_test", ""),
        Task::RigBoots { boots, rigs } => {
            let mut cargo = prepare(Profile::Release)?;
            cargo.env("PERFVISOR_BOOTS", boots.to_string()).env("PERFVISOR_RIGS", rigs.to_string());
            run_ignored(cargo, "rig_boots", "")
        }
        Task::Stress => ["translator", "process"]
            .into_iter()
            .try_for_each(|file| run_ignored(prepare(Profile::Release)?, file, "")),
        Task::Shares => run_ignored(prepare(Profile::Dev)?, "shares", ""),
        Task::Bulk => run_ignored(prepare(Profile::Dev)?, "live", ""),
        Task::Sharing => ["command", "peripherals"]
            .into_iter()
            .try_for_each(|file| run_ignored(prepare(Profile::Release)?, file, "")),
        Task::Fuzz { target, seconds } => fuzz::fuzz(target, seconds),
        Task::Deb => {
            deb::set_up()?;
            let folder = checkout().join("target/deb");
            println!("{}", deb::package(&build_perfvisor(Profile::Release)?, &folder)?.display());
            Ok(())
        }
        Task::InstallCheck => {
            prepare(Profile::Dev)?;
            install_check::check(|perfvisor| {
                let mut cargo = cargo();
                cargo.env("PERFVISOR_BIN", perfvisor).env("PERFVISOR_TEST_STRICT", "1");
                run_ignored(cargo, "installed", "")
            })
        }
        Task::Bench { filter, rounds, job } => {
            let mut bench = prepare(Profile::Release)?;
            if "record".contains(filter.as_deref().unwrap_or_default()) && setup::is_debian_12() {
                setup::install(bolt_programs::PACKAGES)?;
                bolt_programs::build(&checkout().join("target/bolt-programs"))?;
            }
            // The benchmarks only start other programs, so they need no optimising themselves.
            bench.args(["bench", "--profile", "dev", "--package", "perfvisor-tests"]);
            bench.args(["--bench", "compare"]).env("PERFVISOR_BENCH_ROUNDS", rounds.to_string());
            run(bench.env("PERFVISOR_BENCH_JOB", job).arg("--").args(filter))
        }
    }
}

/// Runs the tests of one file in `tests/tests` that are too long for CI.
fn run_ignored(mut cargo: std::process::Command, file: &str, filter: &str) -> Result<()> {
    cargo.arg("test").args(WORKSPACE).args(["--test", file, "--", "--ignored", "--nocapture"]);
    run(cargo.arg(filter))
}

/// Gets what the tests need, and returns a `cargo` whose environment tells them so.
fn prepare(profile: Profile) -> Result<std::process::Command> {
    let is_debian = setup::is_debian_12();
    if is_debian {
        setup::install_packages()?;
        setup::unpack_tools()?;
    } else {
        eprintln!(
            "xtask: this is not Debian 12, so a test whose tools are missing will be skipped"
        );
    }
    let perfvisor = build_perfvisor(profile)?;
    let mut cargo = cargo();
    if is_debian {
        setup::fetch_kernels(&perfvisor, Refresh::IfMissing)?;
        cargo.env("PERFVISOR_TEST_STRICT", "1");
    }
    cargo.env("PERFVISOR_BIN", perfvisor);
    Ok(cargo)
}
