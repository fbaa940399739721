//! Builds and runs the fuzz targets with cargo-fuzz, on stable Rust.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::cargo::{cargo, checkout, run};
use crate::setup;

const CARGO_FUZZ: &str = "cargo-fuzz@0.13.2";
/// An input that takes this many seconds counts as a hang.
const HANG_SECONDS: u32 = 60;

/// Runs `only` that target, or each in turn. A finding does not stop the others.
pub fn fuzz(only: Option<String>, seconds: u32) -> Result<()> {
    let mut targets = targets()?;
    if let Some(name) = only {
        ensure!(targets.contains(&name), "there is no target {name:?}; try {}", targets.join(", "));
        targets = vec![name];
    }
    if setup::is_debian_12() {
        setup::install(&["g++"])?;
    }
    if !folder().join("bin/cargo-fuzz").exists() {
        run(cargo().args(["install", "--locked", "--debug", CARGO_FUZZ, "--root"]).arg(folder()))?;
    }
    for target in &targets {
        run(cargo_fuzz("build").arg(target))?;
    }
    targets.retain(|target| {
        run_target(target, seconds).inspect_err(|error| eprintln!("xtask: {error:#}")).is_err()
    });
    ensure!(targets.is_empty(), "see above for what went wrong in {}", targets.join(", "));
    Ok(())
}

fn targets() -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(checkout().join("tests/fuzz/targets"))? {
        names.extend(entry?.path().file_stem().map(|name| name.to_string_lossy().into_owned()));
    }
    names.sort();
    Ok(names)
}

/// Holds cargo-fuzz itself and the corpora.
fn folder() -> PathBuf {
    checkout().join("target/fuzz")
}

fn run_target(target: &str, seconds: u32) -> Result<()> {
    let corpus = folder().join("corpus").join(target);
    fs::create_dir_all(&corpus)?;
    let mut command = cargo_fuzz("run");
    command.arg(target).arg(&corpus).env("PERFVISOR_FUZZ_CORPUS", &corpus).arg("--");
    command.args([format!("-max_total_time={seconds}"), format!("-timeout={HANG_SECONDS}")]);
    run(command.arg("-print_final_stats=1"))
}

fn cargo_fuzz(verb: &str) -> Command {
    let mut command = Command::new(folder().join("bin/cargo-fuzz"));
    command.args([verb, "--sanitizer", "none", "--features", "libfuzzer", "--dev"]);
    command.args(["--fuzz-dir", "tests/fuzz"]);
    // The dev profile optimises the hot crates already, and this does the rest.
    command.env("CARGO_PROFILE_DEV_OPT_LEVEL", "1").current_dir(checkout());
    command
}
