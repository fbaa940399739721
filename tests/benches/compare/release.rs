//! The last release as a peer: its binary, and the engine's speed against it.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use perfvisor_tests::{Kernel, Missing, Series, Vm, workspace_root};

use crate::jobs::{self, Workshop, timings};
use crate::paired::{Bench, Spread, geometric_mean};

/// The commit of the last release.
const COMMIT: &str = "4af0d44";
const MAX_RATIO: f64 = 1.03;

/// The binary that `PERFVISOR_RELEASE_BIN` names, or else one that is built once from git's history.
pub fn binary() -> Result<PathBuf, Missing> {
    if let Some(path) = env::var_os("PERFVISOR_RELEASE_BIN") {
        return Ok(path.into());
    }
    let folder = workspace_root().join("target/last-release").join(COMMIT);
    let binary = folder.join("target/release/perfvisor");
    if !binary.exists() {
        let script = "mkdir -p \"$1\"; git archive \"$0\" | tar -xC \"$1\"; cd \"$1\"
            cargo build --locked --release --target-dir target";
        let mut build = Command::new("sh");
        build.args(["-ec", script, COMMIT]).arg(&folder).current_dir(workspace_root());
        if !build.status().is_ok_and(|status| status.success()) {
            return Err(Missing::on_this_host(format!("cannot build {COMMIT} from this checkout")));
        }
    }
    Ok(binary)
}

/// The boot and the programs in the engine, each against the release.
pub fn run(bench: &mut Bench) -> Result<(), Missing> {
    let workshop = Workshop::new(Kernel::find(Series::V6_12)?)?;
    let release = binary()?;
    let vm = |is_ours: bool| {
        let vm = if is_ours { Vm::new() } else { Vm::with_process(Command::new(&release)) };
        let vm = vm.args(["--accel", "soft", "--vpmu", "lbr", "--memory", "512M"]);
        vm.arg("--kernel").arg(workshop.kernel.image()).dir(workshop.scratch.path())
    };

    let boot =
        |is_ours| vm(is_ours).args(["--cpus", "1"]).command(["true"]).run().success().elapsed();
    let title = "release: boot to -- true in the engine";
    let ratio = bench.compare(title, ("this build", || boot(true)), (COMMIT, || boot(false)));
    bench.expect("ratio", ratio.median, ..=MAX_RATIO);

    println!("\nrelease: under perf record -b in the engine, against {COMMIT}");
    let ratios = jobs::chosen().into_iter().map(|job| {
        let seconds = |is_ours| {
            let vm = vm(is_ours).args(["--cpus", &job.cpus.to_string()]);
            timings(&workshop.with_jobs(vm, &[job], true).run().success().stdout(), 1)[0].seconds
        };
        let ratio = Spread::of((0..bench.rounds()).map(|round| {
            let (first, second) = (seconds(round % 2 == 0), seconds(round % 2 != 0));
            if round % 2 == 0 { first / second } else { second / first }
        }));
        println!("  {:<16} {ratio}", job.name);
        ratio.median
    });
    let mean = geometric_mean(&ratios.collect::<Vec<_>>());
    bench.expect("geometric mean", mean, ..=MAX_RATIO);
    Ok(())
}
