//! Compiles one dependency-free guest program by calling `rustc` directly.
//!
//! Cargo gives every package of a build the same panic strategy and linker flags, and a guest
//! needs its own. A nested `cargo` would do, but fights the outer one for locks and for the network.

use std::env;
use std::path::PathBuf;
use std::process::Command;

const TARGET: &str = "x86_64-unknown-linux-gnu";

/// Returns the path of `relative` in this package's source.
pub fn source(relative: &str) -> PathBuf {
    PathBuf::from(env::var_os("CARGO_MANIFEST_DIR").expect("cargo sets it")).join(relative)
}

/// Compiles `<folder>/main.rs` to `$OUT_DIR/<folder>`, optimised in every profile.
///
/// The host's `RUSTFLAGS` are left out on purpose: `target-cpu=native` or a sanitizer would
/// produce a program that the guest's CPU cannot run.
pub fn compile(folder: &str, flags: &[&str]) {
    println!("cargo::rerun-if-changed={folder}");
    println!("cargo::rerun-if-changed=c_library.s");
    let output = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it")).join(folder);
    let result = compiler()
        .arg(source(folder).join("main.rs"))
        .args(["--crate-name", &folder.replace('-', "_"), "--edition", "2024", "--target", TARGET])
        .args(["-Copt-level=2", "-Cpanic=abort", "-Ccodegen-units=1", "-Cstrip=debuginfo"])
        .arg(format!("--remap-path-prefix={}=", source("").display()))
        .args(flags)
        .arg("-o")
        .arg(output)
        .output()
        .expect("cannot start rustc");
    let diagnostics = String::from_utf8_lossy(&result.stderr);
    assert!(result.status.success(), "cannot build the guest program `{folder}`:\n{diagnostics}");
    for line in diagnostics.lines() {
        println!("cargo::warning={line}");
    }
}

/// Under `cargo clippy` the workspace wrapper is clippy's driver, so the guests get linted too.
fn compiler() -> Command {
    println!("cargo::rerun-if-env-changed=CLIPPY_ARGS");
    let rustc = env::var_os("RUSTC").expect("cargo sets it");
    match env::var_os("RUSTC_WORKSPACE_WRAPPER").filter(|_| env::var_os("CLIPPY_ARGS").is_some()) {
        Some(clippy) => {
            let mut command = Command::new(clippy);
            command.arg(rustc).arg("-Dclippy::undocumented_unsafe_blocks");
            command
        }
        None => Command::new(rustc),
    }
}
