//! Finds a kernel when the user names none.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::boot::release::version;
use crate::host::cache;

const IMAGE_PREFIX: &str = "vmlinuz-";

/// The folder in which `fetch-kernel` keeps one unpacked package for each release.
pub fn cache_folder() -> Result<PathBuf> {
    cache::folder("kernels")
}

/// Where an unpacked package has its image.
pub fn image_in(root: &Path, release: &str) -> PathBuf {
    root.join("boot").join(format!("{IMAGE_PREFIX}{release}"))
}

/// The newest cached kernel, or else the newest installed one that can be read.
pub fn find_default() -> Result<PathBuf> {
    let cached = cache_folder().map(|cache| entries(&cache)).unwrap_or_default();
    match newest(&cached).or_else(|| newest(&["/".into()])) {
        Some(image) => Ok(image),
        None => bail!(
            "there is no kernel to run the command on: none is cached, and none in /boot can be \
             read. Run `perfvisor fetch-kernel`, or name one with --kernel"
        ),
    }
}

fn newest(roots: &[PathBuf]) -> Option<PathBuf> {
    let in_boot = roots.iter().flat_map(|root| entries(&root.join("boot"))).filter_map(|image| {
        let release = image.file_name()?.to_str()?.strip_prefix(IMAGE_PREFIX)?;
        Some((version(release), image))
    });
    // Arch and Fedora keep the image with its modules.
    let with_modules = roots.iter().flat_map(|root| entries(&root.join("lib/modules")));
    let with_modules = with_modules.filter_map(|folder| {
        Some((version(folder.file_name()?.to_str()?), folder.join("vmlinuz")))
    });
    let readable = in_boot.chain(with_modules).filter(|(_, image)| File::open(image).is_ok());
    readable.max().map(|(_, image)| image)
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_release_wins_by_number() {
        let root = tempfile::tempdir().unwrap();
        let roots = [root.path().to_owned()];
        assert_eq!(newest(&roots), None);

        fs::create_dir(root.path().join("boot")).unwrap();
        for release in ["6.9.0-1-amd64", "6.12.3-amd64", "6.1.0-59-amd64"] {
            fs::write(image_in(root.path(), release), "").unwrap();
        }
        fs::create_dir_all(root.path().join("lib/modules/7.0.0-no-image")).unwrap();
        assert_eq!(newest(&roots), Some(image_in(root.path(), "6.12.3-amd64")));
    }
}
