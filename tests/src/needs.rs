//! What a test needs from the host, and skipping with a reason when it is not there.

use std::env;
use std::fs::File;
use std::path::{Path, PathBuf};

use crate::workspace_root;

/// Something that a test needs and this host lacks.
#[derive(Debug)]
pub struct Missing {
    reason: String,
    installable: bool,
}

impl Missing {
    /// A property of the host that no installation can change, such as its CPU.
    pub fn on_this_host(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), installable: false }
    }

    /// Something that `cargo xtask test` installs, and so insists on.
    pub fn not_installed(what: impl Into<String>) -> Self {
        let reason = format!("{} is missing; `cargo xtask setup` installs it", what.into());
        Self { reason, installable: true }
    }

    /// Says that the calling test is skipped, and why.
    ///
    /// # Panics
    ///
    /// If the thing is installable and `PERFVISOR_TEST_STRICT` is set: a broken set-up must not
    /// pass for a green run.
    #[track_caller]
    pub fn skip(&self) {
        let strict = env::var_os("PERFVISOR_TEST_STRICT").is_some();
        assert!(!(strict && self.installable), "{}", self.reason);
        skip::because(&self.reason);
    }
}

impl std::fmt::Display for Missing {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.reason)
    }
}

impl std::error::Error for Missing {}

/// Unwraps a `Result<T, Missing>`, or skips the rest of the test and says why.
#[macro_export]
macro_rules! need {
    ($result:expr) => {
        match $result {
            Ok(found) => found,
            Err(missing) => return $crate::Missing::skip(&missing),
        }
    };
}

/// Finds a host program by its absolute path or on `PATH`.
///
/// Its Debian package belongs in `xtask/src/setup.rs`.
pub fn tool(name: &str) -> Result<PathBuf, Missing> {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path)
        .chain(["/usr/sbin".into(), "/sbin".into()])
        .map(|directory| directory.join(name))
        .find(|candidate| candidate.is_file())
        .ok_or_else(|| Missing::not_installed(name))
}

/// Finds a program that `cargo xtask setup` takes out of a Debian package, or else one on `PATH`.
pub fn unpacked_tool(name: &str) -> Result<PathBuf, Missing> {
    let cached = crate::kernel::cache().map(|kernels| kernels.with_file_name("tools").join(name));
    cached.filter(|path| path.is_file()).map_or_else(|| tool(name), Ok)
}

/// Checks that `/dev/kvm` can be opened.
pub fn kvm() -> Result<(), Missing> {
    match File::options().read(true).write(true).open("/dev/kvm") {
        Ok(_) => Ok(()),
        Err(error) => Err(Missing::on_this_host(format!("cannot open /dev/kvm: {error}"))),
    }
}

/// Checks that `--accel process` can work here.
pub fn stubs() -> Result<(), Missing> {
    let report = crate::Vm::new().arg("doctor").run().stdout().into_owned();
    match report.split_once("Host process\n  unusable") {
        Some((_, why)) => {
            Err(Missing::on_this_host(why.trim_start().lines().next().unwrap_or(why)))
        }
        None => Ok(()),
    }
}

/// Finds `relative` in the folder `shared` beside the checkout.
pub fn shared(relative: impl AsRef<Path>) -> Result<PathBuf, Missing> {
    let relative = Path::new("../shared").join(relative);
    workspace_root()
        .join(&relative)
        .canonicalize()
        .map_err(|_| Missing::on_this_host(format!("{} is absent", relative.display())))
}
