//! Replaces a file in one step, so that a reader sees the old contents or the new, and never a part.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::{Access, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

const PUBLIC: Mode = Mode::from_raw_mode(0o666);

/// The place of a file. It holds on to the folder, since a guest that shares a parent of it could
/// put a link in its place.
pub struct AtomicFile {
    folder: OwnedFd,
    name: OsString,
}

impl AtomicFile {
    /// Checks that `path` can be replaced, and changes nothing.
    pub fn prepare(path: &Path) -> io::Result<Self> {
        let name = path.file_name().ok_or(Errno::ISDIR)?.to_owned();
        let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let folder = rustix::fs::open(parent.unwrap_or(Path::new(".")), flags, Mode::empty())?;
        match rustix::fs::statat(&folder, &name, AtFlags::empty()) {
            Ok(status) if FileType::from_raw_mode(status.st_mode) == FileType::RegularFile => {
                rustix::fs::accessat(&folder, &name, Access::WRITE_OK, AtFlags::empty())?;
            }
            Ok(_) => return Err(io::Error::other("it exists, and is not a regular file")),
            Err(Errno::NOENT) => {}
            Err(error) => return Err(error.into()),
        }
        let place = Self { folder, name };
        place.scratch_file().map(|_| place)
    }

    /// A file with no name, on the same file system.
    pub fn scratch_file(&self) -> io::Result<File> {
        let (file, name) = self.create_beside(PUBLIC)?;
        rustix::fs::unlinkat(&self.folder, name, AtFlags::empty())?;
        Ok(file)
    }

    /// Has `fill` write a new file, which then takes the name. If it fails, the old file stays.
    pub fn replace(
        &self,
        fill: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>,
    ) -> io::Result<File> {
        let (file, temporary) = self.create_beside(PUBLIC)?;
        let write = || {
            let mut writer = BufWriter::new(&file);
            fill(&mut writer).and_then(|()| writer.flush()).and_then(|()| file.sync_data())?;
            Ok(rustix::fs::renameat(&self.folder, &temporary, &self.folder, &self.name)?)
        };
        let result: io::Result<()> = write();
        if result.is_err() {
            let _ = rustix::fs::unlinkat(&self.folder, &temporary, AtFlags::empty());
        }
        result.map(|()| file)
    }

    /// A new file that only its owner can read. Where the file system allows, it has no name until
    /// it is committed, so that a process that is killed leaves nothing behind.
    pub fn private_draft(&self) -> io::Result<Draft<'_>> {
        let (flags, mode) = (OFlags::RDWR | OFlags::TMPFILE | OFlags::CLOEXEC, Mode::from(0o600));
        let unnamed = rustix::fs::openat(&self.folder, ".", flags, mode).ok().map(File::from);
        if let Some(file) = unnamed.filter(|file| Path::new(&proc_path(file)).exists()) {
            return Ok(Draft { place: self, file, name: None });
        }
        let (file, name) = self.create_beside(mode)?;
        Ok(Draft { place: self, file, name: Some(name) })
    }

    pub fn remove(&self) -> io::Result<()> {
        Ok(rustix::fs::unlinkat(&self.folder, &self.name, AtFlags::empty())?)
    }

    fn create_beside(&self, mode: Mode) -> io::Result<(File, String)> {
        let name = temporary_name();
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = rustix::fs::openat(&self.folder, &name, flags, mode)?;
        Ok((file.into(), name))
    }
}

/// The next contents of an [`AtomicFile`]. Dropping it leaves the old ones.
pub struct Draft<'a> {
    place: &'a AtomicFile,
    file: File,
    name: Option<String>,
}

impl Draft<'_> {
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Gives the file the place's name. Once this returns, a crash of the host does not undo it.
    pub fn commit(mut self) -> io::Result<()> {
        let folder = &self.place.folder;
        self.file.sync_all()?;
        let name = match &self.name {
            Some(name) => name,
            // A link cannot replace a file, so it takes a rename as well.
            None => {
                let (name, follow) = (temporary_name(), AtFlags::SYMLINK_FOLLOW);
                rustix::fs::linkat(rustix::fs::CWD, proc_path(&self.file), folder, &name, follow)?;
                self.name.insert(name)
            }
        };
        rustix::fs::renameat(folder, name.as_str(), folder, &self.place.name)?;
        self.name = None;
        // A folder that can be written and not read cannot be synced.
        match rustix::fs::openat(folder, ".", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()) {
            Ok(readable) => Ok(rustix::fs::fsync(readable)?),
            Err(_) => Ok(()),
        }
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        if let Some(name) = &self.name {
            let _ = rustix::fs::unlinkat(&self.place.folder, name, AtFlags::empty());
        }
    }
}

fn temporary_name() -> String {
    format!(".perfvisor-{:016x}.tmp", fastrand::u64(..))
}

fn proc_path(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_failed_write_leaves_the_old_file_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out");
        let place = AtomicFile::prepare(&path).unwrap();
        place.replace(|out| out.write_all(b"old")).unwrap();
        let failure = place.replace(|out| out.write_all(b"new").and(Err(Errno::NOSPC.into())));
        assert_eq!(failure.unwrap_err().kind(), io::ErrorKind::StorageFull);
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
