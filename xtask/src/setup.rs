//! Gets the Debian packages and the kernels that the tests and benchmarks use.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::cargo::run;

const PACKAGES: &[&str] = &[
    "binutils",
    "bolt-19",
    "busybox-static",
    "cpuid",
    "gcc",
    "libc6-dev",
    "libelf1",
    "libstb-dev",
    "linux-perf",
    "llvm-19",
    "make",
    "python3",
    "qemu-system-x86",
    "sqlite3",
    "stress-ng",
    "valgrind",
    "xz-utils",
    "zstd",
];
const KERNEL_SERIES: [&str; 2] = ["6.12", "6.1"];

#[derive(Clone, Copy, PartialEq)]
pub enum Refresh {
    Always,
    IfMissing,
}

pub fn is_debian_12() -> bool {
    let release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    ["ID=debian", "VERSION_ID=\"12\""].iter().all(|fact| release.lines().any(|line| line == *fact))
}

pub fn install_packages() -> Result<()> {
    install(PACKAGES)
}

pub fn install(packages: &[&str]) -> Result<()> {
    let missing: Vec<_> = packages.iter().filter(|package| !is_installed(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    // One unreachable repository fails the update, though the others may have all that we need.
    if let Err(error) = run(apt_get().arg("update")) {
        eprintln!("xtask: {error:#}; trying the installation anyway");
    }
    run(apt_get().args(["install", "--yes", "--no-install-recommends"]).args(&missing))
        .with_context(|| format!("cannot install {missing:?}; install them as root, then retry"))
}

fn is_installed(package: &str) -> bool {
    Command::new("dpkg-query")
        .args(["--show", "--showformat=${db:Status-Status}\n", package])
        .output()
        .is_ok_and(|output| output.stdout.split(|&byte| byte == b'\n').any(|s| s == b"installed"))
}

fn apt_get() -> Command {
    let is_root = rustix::process::geteuid().is_root();
    let mut command = Command::new(if is_root { "env" } else { "sudo" });
    command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "--quiet"]);
    command
}

pub fn fetch_kernels(perfvisor: &Path, refresh: Refresh) -> Result<()> {
    for series in KERNEL_SERIES {
        if refresh == Refresh::Always || !is_cached(series) {
            run(Command::new(perfvisor).args(["fetch-kernel", series]))?;
        }
    }
    Ok(())
}

fn is_cached(series: &str) -> bool {
    let prefix = format!("{series}.");
    let base = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    base.or_else(|| Some(env::home_dir()?.join(".cache")))
        .and_then(|base| fs::read_dir(base.join("perfvisor/kernels")).ok())
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix))
        .any(|entry| entry.path().join("headers").is_dir())
}
