//! Packs an initramfs: a cpio archive in the "newc" format.
//!
//! It is not compressed: a guest would spend longer unpacking it than the host spends copying it.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use cpio::NewcBuilder;

/// An archive that is being written. Each entry brings the folders above it, and the first entry
/// for a path stays.
pub struct Initramfs<W> {
    out: W,
    paths: BTreeSet<PathBuf>,
}

impl<W: Write> Initramfs<W> {
    /// An empty archive.
    pub fn new(out: W) -> Self {
        Self { out, paths: [PathBuf::new()].into() }
    }

    /// Adds a folder.
    pub fn folder(&mut self, path: impl AsRef<Path>) -> io::Result<()> {
        self.add(path.as_ref(), libc::S_IFDIR | 0o755, (0, 0), &[])
    }

    /// Adds a file, which anyone may read and run.
    pub fn file(&mut self, path: impl AsRef<Path>, bytes: &[u8]) -> io::Result<()> {
        self.add(path.as_ref(), libc::S_IFREG | 0o755, (0, 0), bytes)
    }

    /// Adds the character device with these major and minor numbers.
    pub fn device(&mut self, path: impl AsRef<Path>, numbers: (u32, u32)) -> io::Result<()> {
        self.add(path.as_ref(), libc::S_IFCHR | 0o600, numbers, &[])
    }

    /// Ends the archive.
    pub fn finish(self) -> io::Result<W> {
        let mut out = cpio::newc::trailer(self.out)?;
        out.flush()?;
        Ok(out)
    }

    fn add(&mut self, path: &Path, mode: u32, device: (u32, u32), bytes: &[u8]) -> io::Result<()> {
        let path = path.strip_prefix("/").unwrap_or(path);
        if !self.paths.insert(path.to_owned()) {
            return Ok(());
        }
        path.parent().map_or(Ok(()), |parent| self.folder(parent))?;
        let name = path.to_str().ok_or(io::ErrorKind::InvalidFilename)?;
        let entry = NewcBuilder::new(name).mode(mode).rdev_major(device.0).rdev_minor(device.1);
        let length = bytes.len().try_into().map_err(io::Error::other)?;
        let mut writer = entry.write(&mut self.out, length);
        writer.write_all(bytes)?;
        writer.finish().map(drop)
    }
}
