//! A raw disk image on the host: opened, checked, locked and flushed.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::SECTOR_SIZE;
use crate::virtio::file_time;

const QCOW2_MAGIC: [u8; 4] = *b"QFI\xFB";

/// Why an image cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum ImageError {
    /// The host refused.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The host refused to open it for writing.
    #[error("{0}; if the guest need not write to it, add `,ro`")]
    NotWritable(io::Error),
    /// It is a folder, a pipe or the like.
    #[error("it is neither a regular file nor a block device")]
    Kind,
    /// It has no sectors.
    #[error("it is empty; give it a size with `truncate -s 1G`")]
    Empty,
    /// It ends within a sector.
    #[error("its {0} bytes are not whole sectors of 512; pad it with `truncate -s %512`")]
    Size(u64),
    /// Somebody else holds a lock that conflicts.
    #[error(
        "it is locked, by another process or an earlier --disk; an image may have one writer, or \
         any number of readers with `,ro`"
    )]
    Locked,
    /// A block device is mounted, or has another exclusive holder.
    #[error("the block device is in use; unmount it, or end what holds it")]
    Busy,
}

/// An open image. It stays locked for as long as this lives, and no longer than the process.
pub struct Image {
    pub(in crate::virtio) file: File,
    pub(super) path: PathBuf,
    pub(super) size: u64,
    pub(super) is_read_only: bool,
    pub(super) has_lost_writes: bool,
}

impl Image {
    /// Opens a regular file or a block device.
    pub fn open(path: &Path, is_read_only: bool) -> Result<Self, ImageError> {
        // Opening a pipe would wait, and opening a character device may act on it.
        let kind = fs::metadata(path)?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            return Err(ImageError::Kind);
        }
        // This keeps a writer and the host's own mounts from each other.
        let flags = if kind.is_block_device() && !is_read_only { libc::O_EXCL } else { 0 };
        let opened = File::options().read(true).write(!is_read_only).custom_flags(flags).open(path);
        let mut file = opened.map_err(|error| match error.raw_os_error() {
            Some(libc::EBUSY) => ImageError::Busy,
            Some(libc::EACCES | libc::EROFS) if !is_read_only => ImageError::NotWritable(error),
            _ => error.into(),
        })?;
        lock(&file, is_read_only)?;

        let size = match file.seek(SeekFrom::End(0))? {
            0 => return Err(ImageError::Empty),
            size if !size.is_multiple_of(SECTOR_SIZE) => return Err(ImageError::Size(size)),
            size => size,
        };
        // The guest may have written anything there, so the contents never decide how it is used.
        let mut magic = [0; QCOW2_MAGIC.len()];
        if file.read_exact_at(&mut magic, 0).is_ok() && magic == QCOW2_MAGIC {
            log::warn!(
                "{} looks like a qcow2 image, and is used as a raw one; `qemu-img convert -O raw` \
                 converts it",
                path.display()
            );
        }
        Ok(Self { file, path: path.to_owned(), size, is_read_only, has_lost_writes: false })
    }

    /// When it was last written. A block device's node does not tell.
    pub(super) fn modified(&self) -> Option<(i64, i64)> {
        let metadata = self.file.metadata().ok().filter(fs::Metadata::is_file)?;
        Some((metadata.mtime(), metadata.mtime_nsec()))
    }

    /// Waits until a write would change the time of modification, which moves in steps.
    pub(super) fn outwait_clock(&self) {
        if let Ok(modified) = self.file.metadata().and_then(|metadata| metadata.modified())
            && !self.is_read_only
        {
            let modified = modified.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
            std::thread::sleep(file_time::until_next_step(modified));
        }
    }

    /// Puts every completed write on the host's stable storage.
    ///
    /// Linux reports a failed write-back once and forgets the pages, so a later success would be a
    /// lie. After one failure, every flush fails.
    pub(in crate::virtio) fn flush(&mut self) -> io::Result<()> {
        if self.is_read_only {
            return Ok(());
        }
        self.file.sync_data().inspect_err(|_| self.has_lost_writes = true)?;
        if self.has_lost_writes {
            return Err(io::Error::other("an earlier flush failed, so writes may have been lost"));
        }
        Ok(())
    }
}

/// Takes an open file description lock on the whole file: the kind that QEMU respects.
#[allow(unsafe_code, reason = "rustix has no F_OFD_SETLK")]
fn lock(file: &File, is_shared: bool) -> Result<(), ImageError> {
    let request = libc::flock {
        l_type: if is_shared { libc::F_RDLCK } else { libc::F_WRLCK } as libc::c_short,
        l_whence: libc::SEEK_SET as libc::c_short,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    };
    // SAFETY: F_OFD_SETLK reads one `flock`, which outlives the call.
    if unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &raw const request) } == 0 {
        return Ok(());
    }
    let error = io::Error::last_os_error();
    Err(match error.raw_os_error() {
        Some(libc::EAGAIN | libc::EACCES) => ImageError::Locked,
        _ => error.into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_has_one_writer_or_many_readers() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(SECTOR_SIZE).unwrap();
        for (first, second) in [(false, false), (false, true), (true, false), (true, true)] {
            let _held = Image::open(file.path(), first).unwrap();
            match Image::open(file.path(), second) {
                Ok(_) => assert!(first && second),
                Err(error) => assert!(matches!(error, ImageError::Locked) && !(first && second)),
            }
        }
    }

    #[test]
    fn what_is_no_disk_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let open = |name| Image::open(&folder.path().join(name), true).err().unwrap();
        fs::write(folder.path().join("empty"), []).unwrap();
        fs::write(folder.path().join("ragged"), [0; 513]).unwrap();
        rustix::fs::mkfifoat(File::open(&folder).unwrap(), "pipe", rustix::fs::Mode::RUSR).unwrap();
        assert!(matches!(open("empty"), ImageError::Empty));
        assert!(matches!(open("ragged"), ImageError::Size(513)));
        assert!(matches!(open("pipe"), ImageError::Kind));
        assert!(matches!(open("."), ImageError::Kind));
        assert!(matches!(open("absent"), ImageError::Io(_)));
    }
}
