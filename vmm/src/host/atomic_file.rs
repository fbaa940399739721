//! Replaces a file in one step, so that a reader sees the old contents or the new, and never a part.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{Access, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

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
        let (file, name) = self.create_beside()?;
        rustix::fs::unlinkat(&self.folder, name, AtFlags::empty())?;
        Ok(file)
    }

    /// Has `fill` write a new file, which then takes the name. If it fails, the old file stays.
    pub fn replace(
        &self,
        fill: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>,
    ) -> io::Result<File> {
        let (file, temporary) = self.create_beside()?;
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

    pub fn remove(&self) -> io::Result<()> {
        Ok(rustix::fs::unlinkat(&self.folder, &self.name, AtFlags::empty())?)
    }

    fn create_beside(&self) -> io::Result<(File, String)> {
        let name = format!(".perfvisor-{:016x}.tmp", fastrand::u64(..));
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = rustix::fs::openat(&self.folder, &name, flags, Mode::from_raw_mode(0o666))?;
        Ok((file.into(), name))
    }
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
