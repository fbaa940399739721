//! Finds a kernel when the user names none, and reads a kernel's release.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::str;

use anyhow::{Result, bail};

use crate::host::cache;

const IMAGE_PREFIX: &str = "vmlinuz-";
const BANNER: &[u8] = b"Linux version ";
// The x86 boot protocol's setup header.
const HEADER_MAGIC: usize = 0x202;
const KERNEL_VERSION: usize = 0x20E;
const KERNEL_VERSION_BASE: usize = 0x200;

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

/// The numbers in a release, so that 6.12 sorts after 6.9.
fn version(release: &str) -> Vec<u64> {
    release.split(|c: char| !c.is_ascii_digit()).filter_map(|part| part.parse().ok()).collect()
}

/// What `uname -r` will say under a bzImage or a vmlinux.
pub fn release(image: &[u8]) -> Option<&str> {
    let text = if image.get(HEADER_MAGIC..)?.starts_with(b"HdrS") {
        let pointer = u16::from_le_bytes(*image.get(KERNEL_VERSION..)?.first_chunk()?);
        image.get(KERNEL_VERSION_BASE + usize::from(pointer)..)?
    } else {
        let is_banner =
            |text: &[u8]| text.starts_with(BANNER) && text[BANNER.len()].is_ascii_digit();
        &image[image.windows(BANNER.len() + 1).position(is_banner)? + BANNER.len()..]
    };
    let word = text.split(|byte| !byte.is_ascii_graphic()).next()?;
    str::from_utf8(word).ok().filter(|word| !word.is_empty() && !word.contains('/'))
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

    #[test]
    fn the_release_is_read_from_either_kind_of_image() {
        let mut bzimage = vec![0; 0x300];
        bzimage[HEADER_MAGIC..][..4].copy_from_slice(b"HdrS");
        bzimage[KERNEL_VERSION + 1] = 1;
        assert_eq!(release(&bzimage), None);
        bzimage.extend(b"6.1.0-59-cloud-amd64 (builder) #1\0");
        assert_eq!(release(&bzimage), Some("6.1.0-59-cloud-amd64"));

        let mut vmlinux = vec![0; 0x300];
        vmlinux.extend(b"Linux version %s\0Linux version 6.12.1+ (builder)\0");
        assert_eq!(release(&vmlinux), Some("6.12.1+"));
        assert_eq!(release(b"short"), None);
    }
}
