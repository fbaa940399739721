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
    "clang-19",
    "cpuid",
    "debootstrap",
    "e2fsprogs",
    "gcc",
    "gdb",
    "git",
    "glslang-tools",
    "groff-base",
    "iproute2",
    "libc6-dev",
    "libelf1",
    "libpapi-dev",
    "libstb-dev",
    "linux-perf",
    "llvm-19",
    "libstdc++-12-dev",
    "lua5.4",
    "make",
    "nodejs",
    "openjdk-17-jdk-headless",
    "python3",
    "python3-pytest",
    "qemu-system-x86",
    "rr",
    "sqlite3",
    "strace",
    "stress-ng",
    "valgrind",
    "xz-utils",
    "zstd",
];
/// Programs that are only taken out of their packages. Installing nginx or Prometheus would start a server.
const UNPACKED_TOOLS: [(&str, &[&str]); 3] = [
    ("nginx", &["usr/sbin/nginx"]),
    ("prometheus", &["usr/bin/prometheus", "usr/bin/promtool"]),
    ("golang-1.19-go", &["usr/lib/go-1.19/pkg/tool/linux_amd64/pprof"]),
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
    update_package_lists();
    run(apt_get().args(["install", "--yes", "--no-install-recommends"]).args(&missing))
        .with_context(|| format!("cannot install {missing:?}; install them as root, then retry"))
}

fn update_package_lists() {
    // One unreachable repository fails the update, though the others may have all that we need.
    if let Err(error) = run(apt_get().arg("update")) {
        eprintln!("xtask: {error:#}; trying the installation anyway");
    }
}

/// Puts each of [`UNPACKED_TOOLS`] in the cache, where the tests look.
pub fn unpack_tools() -> Result<()> {
    let tools = cache().context("there is no home folder; set XDG_CACHE_HOME")?.join("tools");
    let place = |program: &str| tools.join(program.rsplit('/').next().unwrap_or(program));
    let mut missing = UNPACKED_TOOLS.to_vec();
    missing.retain(|(_, programs)| !programs.iter().all(|program| place(program).is_file()));
    if !missing.is_empty() {
        update_package_lists();
    }
    for (package, programs) in missing {
        let work = tools.join(format!("{package}.unpacking"));
        let _ = fs::remove_dir_all(&work);
        fs::create_dir_all(&work).with_context(|| format!("cannot make {}", work.display()))?;
        run(Command::new("apt-get").args(["--quiet", "download", package]).current_dir(&work))?;
        let archive = fs::read_dir(&work)?.next().context("apt-get downloaded nothing")??.path();
        run(Command::new("dpkg-deb").arg("--extract").arg(archive).arg(work.join("root")))?;
        for program in programs {
            fs::rename(work.join("root").join(program), place(program))
                .with_context(|| format!("the package {package} has no {program}"))?;
        }
        fs::remove_dir_all(&work)?;
    }
    Ok(())
}

fn cache() -> Option<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(base.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("perfvisor"))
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
    cache()
        .and_then(|cache| fs::read_dir(cache.join("kernels")).ok())
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix))
        .any(|entry| entry.path().join("headers").is_dir())
}
