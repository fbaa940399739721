//! Builds the devices' Linux driver against a kernel's headers, and caches the result.
//!
//! The cache is keyed by the source, so a new Perfvisor never loads an old one's driver.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::ErrorKind;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;

use anyhow::{Context, Result, bail, ensure};

use super::guest_tools::driver_sources;
use crate::host::cache::{self, claim};

pub const MODULE_NAME: &str = "perfvisor";
/// Where a kernel's modules folder has its headers.
pub const HEADERS_LINK: &str = "build";

const TOOLS_HINT: &str = "the driver needs make, libelf and the compiler that built the kernel \
    (on Debian 12: apt install make gcc-12 libelf1)";

/// The driver for the kernel `release`, whose modules are in `modules`. One that the user has put
/// in that folder is taken as it is.
pub fn obtain(release: &str, modules: &Path) -> Result<Vec<u8>> {
    let file_name = Path::new(MODULE_NAME).with_extension("ko");
    let given = modules.join(&file_name);
    if given.exists() {
        return fs::read(&given).with_context(|| format!("cannot read {}", given.display()));
    }
    let headers = modules.join(HEADERS_LINK);
    let Ok(symbols) = fs::metadata(headers.join("Module.symvers")) else {
        bail!(
            "the devices' driver is built against the headers of Linux {release}, which are not in \
             {}. Run `perfvisor fetch-kernel` for a cached kernel, or install the kernel's headers",
            headers.display()
        );
    };
    let sources = driver_sources();
    let mut key = DefaultHasher::new();
    // A kernel developer rebuilds the same release many times.
    (&sources, symbols.len(), symbols.modified().ok()).hash(&mut key);
    let cache = cache::folder("drivers")?;
    let cached = cache.join(format!("{release}-{:016x}.ko", key.finish()));
    if let Ok(module) = fs::read(&cached) {
        return Ok(module);
    }

    let (_turn, work) =
        claim(&cache).with_context(|| format!("cannot write to the cache {}", cache.display()))?;
    // Whoever had the turn before may have built this very one.
    if let Ok(module) = fs::read(&cached) {
        return Ok(module);
    }
    eprintln!("Building the devices' driver for Linux {release}...");
    for (name, text) in sources {
        fs::write(work.path().join(name), text).context("cannot write the driver's source")?;
    }
    make(&headers, work.path())?;
    fs::rename(work.path().join(file_name), &cached)
        .and_then(|()| fs::read(&cached))
        .with_context(|| format!("cannot put the driver in {}", cached.display()))
}

fn make(headers: &Path, folder: &Path) -> Result<()> {
    for path in [headers, folder] {
        let is_special = |byte: &u8| byte.is_ascii_whitespace() || b":$#%".contains(byte);
        ensure!(
            !path.as_os_str().as_encoded_bytes().iter().any(is_special),
            "Linux's makefiles cannot work in {path:?}; use a path with no space and none of :$#% \
             (XDG_CACHE_HOME moves the cache)"
        );
    }
    let jobs = thread::available_parallelism().map_or(1, usize::from);
    let mut make = Command::new("make");
    make.current_dir(folder).arg(format!("--jobs={jobs}")).arg("--silent");
    make.env("KDIR", std::path::absolute(headers)?).env_remove("MAKEFLAGS").stdin(Stdio::null());
    // Type information needs pahole, and nothing reads it or the debug sections that it comes from.
    make.args(["CONFIG_DEBUG_INFO_BTF_MODULES=", "KCFLAGS=-g0"]);
    let output = match make.output() {
        Err(error) if error.kind() == ErrorKind::NotFound => bail!("make is absent; {TOOLS_HINT}"),
        output => output.context("cannot run make")?,
    };
    ensure!(
        output.status.success(),
        "cannot build the devices' driver; {TOOLS_HINT}. It is written for Linux 6.1 and 6.12.\n{}",
        String::from_utf8_lossy(&output.stderr).trim_end()
    );
    Ok(())
}
