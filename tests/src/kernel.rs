//! Finds the Debian kernels that `cargo xtask kernels` has cached.

use std::path::{Path, PathBuf};
use std::{env, fmt, fs};

use crate::Missing;

/// A series of Debian 12's cloud kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Series {
    /// Linux 6.12, with virtio built in.
    V6_12,
    /// Linux 6.1, with virtio as modules.
    V6_1,
}

impl Series {
    /// Every series that Perfvisor is tested on.
    pub const ALL: [Self; 2] = [Self::V6_12, Self::V6_1];
}

impl fmt::Display for Series {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::V6_12 => "6.12",
            Self::V6_1 => "6.1",
        })
    }
}

/// An unpacked kernel package.
#[derive(Clone, Debug)]
pub struct Kernel {
    root: PathBuf,
    release: String,
}

impl Kernel {
    /// The most recently built kernel of `series`.
    pub fn find(series: Series) -> Result<Self, Missing> {
        let prefix = format!("{series}.");
        cache()
            .and_then(|cache| fs::read_dir(cache).ok())
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| {
                let built = entry.metadata().and_then(|metadata| metadata.modified()).ok()?;
                let release = entry.file_name().into_string().ok()?;
                Some((built, Self { root: entry.path(), release }))
            })
            .filter(|(_, kernel)| kernel.release.starts_with(&prefix) && kernel.image().is_file())
            .max_by_key(|(built, _)| *built)
            .map(|(_, kernel)| kernel)
            .ok_or_else(|| Missing::not_installed(format!("Debian's {series} cloud kernel")))
    }

    /// What `uname -r` prints under this kernel.
    pub fn release(&self) -> &str {
        &self.release
    }

    /// The folder that holds `boot` and `lib/modules`.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The bzImage.
    pub fn image(&self) -> PathBuf {
        self.root.join(format!("boot/vmlinuz-{}", self.release))
    }

    /// `lib/modules/RELEASE`.
    pub fn modules(&self) -> PathBuf {
        self.root.join("lib/modules").join(&self.release)
    }
}

/// Where `perfvisor fetch-kernel` puts kernels.
pub(crate) fn cache() -> Option<PathBuf> {
    let configured = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let base = configured
        .filter(|path| path.is_absolute())
        .or_else(|| Some(env::home_dir()?.join(".cache")))?;
    Some(base.join("perfvisor/kernels"))
}
