//! Builds the programs that run under Linux in a guest: static executables, free to use crates.
//!
//! Each is a package of the workspace, so the lock file, rustfmt and clippy cover it like any other.
//! Cargo cannot give one package of a build its own linker flags, so a second cargo builds them, in a
//! target folder of its own. To add one, list it in [`PACKAGES`] and embed `$OUT_DIR/<package>`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use super::program::source;

/// Each package, whose binary has the same name, and its folder.
const PACKAGES: [(&str, &str); 2] = [("perfvisor-init", "init"), ("vprof", "vprof")];
const TARGET: &str = "x86_64-unknown-linux-gnu";
const PROFILE: &str = "guest";

pub fn build() {
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    // Clippy lints these packages for itself, and links nothing that could run them.
    println!("cargo::rerun-if-env-changed=CLIPPY_ARGS");
    if env::var_os("CLIPPY_ARGS").is_some() {
        for (package, _) in PACKAGES {
            fs::write(out_dir.join(package), []).expect("OUT_DIR is writable");
        }
        return;
    }

    let target_dir = out_dir.join("linux");
    run_cargo(&target_dir);
    println!("cargo::rerun-if-changed=../Cargo.lock");
    for (package, folder) in PACKAGES {
        let binary = target_dir.join(TARGET).join(PROFILE).join(package);
        fs::copy(&binary, out_dir.join(package)).expect("cargo has built the program");
        println!("cargo::rerun-if-changed={folder}/Cargo.toml");
        watch_sources(&binary.with_extension("d"));
    }
}

fn run_cargo(target_dir: &Path) {
    let mut cargo = Command::new(env::var_os("CARGO").expect("cargo sets it"));
    cargo.current_dir(source(".."));
    cargo.args(["build", "--locked", "--target", TARGET, "--profile", PROFILE]);
    cargo.args(PACKAGES.iter().flat_map(|(package, _)| ["--package", package]));
    // A folder shared with the outer cargo would be locked by it.
    cargo.env("CARGO_TARGET_DIR", target_dir).env("CARGO_BUILD_BUILD_DIR", target_dir);
    // These flags replace the host's, which may ask for a CPU that the guest is not.
    cargo.env(
        "CARGO_ENCODED_RUSTFLAGS",
        "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static",
    );
    cargo.env_remove("RUSTC_WORKSPACE_WRAPPER");
    let result = cargo.output().expect("cannot start cargo");
    assert!(
        result.status.success(),
        "cannot build the guest's Linux programs. They link the C library statically, which needs \
         libc6-dev on Debian and Ubuntu, and glibc-static on Fedora.\n{}",
        String::from_utf8_lossy(&result.stderr)
    );
}

/// Watches the files in a Makefile rule that cargo has written.
fn watch_sources(dep_info: &Path) {
    let rule = fs::read_to_string(dep_info).expect("cargo lists a program's sources");
    let (_, sources) = rule.split_once(": ").expect("a rule has a target");
    for path in sources.replace("\\ ", "\0").split_whitespace() {
        println!("cargo::rerun-if-changed={}", path.replace('\0', " "));
    }
}
