//! The last release as a peer: its binary, and the engine's speed against it.

use std::env;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use perfvisor_tests::{Kernel, Missing, Scratch, Series, Vm, host, tool, workspace_root};

use crate::jobs::{self, SAMPLE_HZ, Workshop, timings};
use crate::native::RECORDED;
use crate::overhead;
use crate::paired::{Bench, Spread, geometric_mean};

/// The commit of the last release.
const COMMIT: &str = "4af0d44";
const MAX_RATIO: f64 = 1.03;
/// What a coherent share, and a machine that follows the host's size, may cost.
const MAX_DEFAULTS_RATIO: f64 = 1.25;
const SOURCES: usize = 60;
const HEADERS: usize = 20;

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

/// Writes a C project in which each source file includes each of its headers, and some of the system's.
fn write_project(scratch: &Scratch) {
    let mut includes =
        String::from("#include <stdio.h>\n#include <stdlib.h>\n#include <string.h>\n");
    for number in 0..HEADERS {
        let header =
            format!("static inline int part{number}(int x) {{ return x * {number} + 1; }}\n");
        scratch.write(format!("include/project/part{number}.h"), header);
        includes += &format!("#include <project/part{number}.h>\n");
    }
    for number in 0..SOURCES {
        let (name, part) =
            (if number == 0 { "main".into() } else { format!("f{number}") }, number % HEADERS);
        let code =
            format!("int {name}(void) {{ return printf(\"%d\\n\", part{part}(rand())) < 0; }}\n");
        scratch.write(format!("src/file{number}.c"), includes.clone() + &code);
    }
    let rules = "CFLAGS = -O1 -Iinclude -MMD\nOBJECTS = $(patsubst %.c,%.o,$(wildcard src/*.c))\n\
                 program: $(OBJECTS)\n\t$(CC) -o $@ $^\n";
    scratch.write("Makefile", rules);
}

/// A boot and a build in a share, as a user would run them: each binary with its own defaults.
fn defaults(bench: &mut Bench, vm: impl Fn(bool) -> Vm) -> Result<(), Missing> {
    tool("make")?;
    let scratch = Scratch::new();
    write_project(&scratch);
    let time = |is_ours, command: &[&str]| -> Duration {
        let clean = "rm -f program src/*.o src/*.d";
        host(Command::new("sh").args(["-c", clean]).current_dir(scratch.path())).success();
        let elapsed = vm(is_ours).dir(scratch.path()).command(command).run().success().elapsed();
        assert_eq!(scratch.join("program").exists(), command[0] == "make");
        elapsed
    };
    let make = format!("make of {SOURCES} C files in a share");
    for (what, command) in [("boot to -- true", &["true"][..]), (&make, &["make", "-s"])] {
        let title = format!("release: {what}, with no options");
        let sides = (("this build", || time(true, command)), (COMMIT, || time(false, command)));
        let ratio = bench.compare(&title, sides.0, sides.1);
        bench.expect("ratio", ratio.median, ..=MAX_DEFAULTS_RATIO);
    }
    Ok(())
}

/// The boot and the programs in the engine, each against the release.
pub fn run(bench: &mut Bench) -> Result<(), Missing> {
    let workshop = Workshop::new(Kernel::find(Series::V6_12)?)?;
    let release = binary()?;
    let plain = |is_ours: bool| {
        let vm = if is_ours { Vm::new() } else { Vm::with_process(Command::new(&release)) };
        vm.arg("--kernel").arg(workshop.kernel.image())
    };
    defaults(bench, plain)?;

    let vm = |is_ours: bool| {
        let vm = plain(is_ours).args(["--accel", "soft", "--vpmu", "lbr", "--memory", "512M"]);
        vm.dir(workshop.scratch.path())
    };

    let boot =
        |is_ours| vm(is_ours).args(["--cpus", "1"]).command(["true"]).run().success().elapsed();
    let title = "release: boot to -- true in the engine";
    let ratio = bench.compare(title, ("this build", || boot(true)), (COMMIT, || boot(false)));
    bench.expect("ratio", ratio.median, ..=MAX_RATIO);

    println!("\nrelease: under perf record -b in the engine, side by side with {COMMIT}");
    // On the one CPU that they share, two vCPUs would only measure how each waits for the other.
    let chosen = jobs::chosen().into_iter().filter(|job| !job.is_large && job.cpus == 1);
    let ratios = chosen.map(|job| {
        let scope = if job.by_cpu { "-a" } else { "" };
        let perf = format!("perf record -q -N -b -F {SAMPLE_HZ} {scope} -o /dev/shm/data --");
        let ratio = Spread::of((0..bench.rounds()).map(|_| {
            let (_, [ours, peers]) = overhead::race(&workshop, job, "", |is_ours, job| {
                workshop.with_job(vm(is_ours).args(["--cpus", &job.cpus.to_string()]), job, &perf)
            });
            ours / peers
        }));
        println!("  {:<16} {ratio}", job.name);
        ratio.median
    });
    let mean = geometric_mean(&ratios.collect::<Vec<_>>());
    bench.expect("geometric mean", mean, ..=MAX_RATIO);
    Ok(())
}

/// Programs whose time goes to the guest's kernel, under each build's default accelerator.
pub fn kernel_heavy(bench: &mut Bench) -> Result<(), Missing> {
    let workshop = Workshop::new(Kernel::find(Series::V6_12)?)?;
    let release = binary()?;
    for job in [&jobs::EXECS, &jobs::OBJDUMP] {
        let time = |vm: Vm| {
            let vm = vm.args(RECORDED.0.split(' ')).arg("--kernel").arg(workshop.kernel.image());
            let run = workshop.with_job(vm.dir(workshop.scratch.path()), job, RECORDED.1).run();
            Duration::from_secs_f64(timings(&run.success().stdout(), 1)[0].seconds)
        };
        let ratio = bench.compare(
            &format!("kernel-heavy: {} under mode=exact", job.name),
            ("this build", || time(Vm::new())),
            (COMMIT, || time(Vm::with_process(Command::new(&release)))),
        );
        bench.expect("ratio", ratio.median, ..=0.6);
    }
    Ok(())
}
