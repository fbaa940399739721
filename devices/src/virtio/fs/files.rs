//! The operations on open files and folders.

use std::ffi::CStr;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{FallocateFlags, FileType, Mode, OFlags, RawDir, SeekFrom};
use rustix::io::{Errno, ReadWriteFlags, Result};

use super::abi::*;
use super::attributes::{harmless_mode, stand_in_inode};
use super::exports::{Identity, file_type, status};
use super::names::Name;
use super::nodes::NodeId;
use super::server::{MAX_TRANSFER, Server, put};

/// A stand-in folder has nothing to open, and neither has a standard stream.
const STAND_IN_HANDLE: u64 = 0;
const DIRENT_ALIGNMENT: usize = 8;
/// How far `st_mode`'s type bits lie above `d_type`'s.
const D_TYPE_SHIFT: u32 = 12;
const FOLDER_BUFFER_SIZE: usize = 4096;

pub struct Handle {
    file: OwnedFd,
    is_writable: bool,
    /// Keeps the node within reach after its last name has gone.
    _node: Arc<OwnedFd>,
}

/// The guest's open flags that count on the host. The guest's kernel sees to the others.
fn host_flags(guest_flags: u32) -> OFlags {
    OFlags::from_bits_retain(guest_flags) & (OFlags::ACCMODE | OFlags::TRUNC)
}

/// Any flag that `host_flags` lets through is a wish to write: O_RDONLY is zero.
fn writes(flags: OFlags) -> bool {
    !flags.is_empty()
}

/// The host reads an offset of -1 as "the current position".
fn file_offset(offset: u64) -> Result<u64> {
    i64::try_from(offset).map(|_| offset).map_err(|_| Errno::INVAL)
}

pub fn read_at(file: &OwnedFd, request: &ReadIn, out: &mut Vec<u8>) -> Result<()> {
    if request.size > MAX_TRANSFER {
        return Err(Errno::INVAL);
    }
    let (start, offset) = (out.len(), file_offset(request.offset)?);
    out.resize(start + request.size as usize, 0);
    // The guest takes a short read for the end of the file.
    let mut end = start;
    while end < out.len() {
        match rustix::io::pread(file, &mut out[end..], offset + (end - start) as u64)? {
            0 => break,
            length => end += length,
        }
    }
    out.truncate(end);
    Ok(())
}

impl Server {
    /// Opens the file behind an `O_PATH` descriptor, if it is a regular one.
    pub fn open_regular(&self, fd: &OwnedFd, flags: OFlags) -> Result<OwnedFd> {
        let status = status(fd)?;
        match file_type(&status) {
            FileType::RegularFile => {}
            FileType::Directory => return Err(Errno::ISDIR),
            FileType::Symlink => return Err(Errno::LOOP),
            _ => return Err(Errno::ACCESS),
        }
        // The host clears these bits when a file is written to, but not for root.
        let mode = u32::from(status.stx_mode);
        if writes(flags) && Mode::from_raw_mode(mode).intersects(Mode::SUID | Mode::SGID) {
            self.chmod(fd, mode, FileType::RegularFile)?;
        }
        let (links, link) = self.exports.magic_link(fd);
        rustix::fs::openat(links, link, flags | OFlags::CLOEXEC, Mode::empty())
    }

    fn check_room_for_handle(&self) -> Result<()> {
        if self.handles.len() < self.limits.handles() { Ok(()) } else { Err(Errno::NFILE) }
    }

    fn add_handle(&mut self, node: Arc<OwnedFd>, file: OwnedFd, flags: OFlags) -> OpenOut {
        let fh = self.next_handle;
        self.next_handle += 1;
        self.handles.insert(fh, Handle { file, is_writable: writes(flags), _node: node });
        OpenOut { fh, open_flags: FOPEN_KEEP_CACHE, padding: 0 }
    }

    fn file(&self, fh: u64) -> Result<&OwnedFd> {
        self.handles.get(&fh).map(|handle| &handle.file).ok_or(Errno::BADF)
    }

    pub fn writable_file(&self, fh: u64) -> Result<&OwnedFd> {
        let handle = self.handles.get(&fh).filter(|handle| handle.is_writable);
        handle.map(|handle| &handle.file).ok_or(Errno::BADF)
    }

    pub fn open(&mut self, node: NodeId, guest_flags: u32) -> Result<OpenOut> {
        self.check_room_for_handle()?;
        let flags = host_flags(guest_flags);
        let fd = if writes(flags) { self.writable(node)? } else { self.nodes.descriptor(node)? };
        let file = self.open_regular(&fd, flags)?;
        (self.on_open)(file.as_fd());
        Ok(self.add_handle(fd, file, flags))
    }

    pub fn create(
        &mut self,
        parent: NodeId,
        request: &CreateIn,
        name: Name<'_>,
    ) -> Result<(EntryOut, OpenOut)> {
        self.check_room_for_handle()?;
        let flags = host_flags(request.flags);
        // O_EXCL opens nothing that is already there, be it a symbolic link or a FIFO.
        let made = self.add_entry(parent, name, |_, folder| {
            let flags = flags | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let mode = harmless_mode(request.mode, FileType::RegularFile);
            rustix::fs::openat(folder, name.as_c_str(), flags, mode)
        });
        let is_exclusive = OFlags::from_bits_retain(request.flags).contains(OFlags::EXCL);
        let (entry, opened) = match made {
            Ok((entry, file)) => {
                let fd = self.nodes.descriptor(entry.nodeid);
                (entry, fd.map(|fd| self.add_handle(fd, file, flags)))
            }
            Err(Errno::EXIST) if !is_exclusive => {
                let entry = self.lookup(parent, name)?;
                (entry, self.open(entry.nodeid, request.flags))
            }
            Err(errno) => return Err(errno),
        };
        let opened = opened.inspect_err(|_| self.nodes.forget(entry.nodeid, 1))?;
        Ok((entry, opened))
    }

    pub fn read(&self, request: &ReadIn, out: &mut Vec<u8>) -> Result<()> {
        read_at(self.file(request.fh)?, request, out)
    }

    pub fn write(&self, request: &WriteIn, data: &[u8]) -> Result<WriteOut> {
        let file = self.writable_file(request.fh)?;
        let data = data.get(..request.size as usize).ok_or(Errno::INVAL)?;
        let offset = file_offset(request.offset)?;
        // The host may have appended too, so the guest's idea of the end is not good enough.
        let is_append = OFlags::from_bits_retain(request.flags).contains(OFlags::APPEND)
            && request.write_flags & FUSE_WRITE_CACHE == 0;
        let size = if is_append {
            rustix::io::pwritev2(file, &[IoSlice::new(data)], offset, ReadWriteFlags::APPEND)?
        } else {
            rustix::io::pwrite(file, data, offset)?
        };
        Ok(WriteOut { size: size as u32, padding: 0 })
    }

    pub fn fallocate(&self, request: &FallocateIn) -> Result<()> {
        let mode = FallocateFlags::from_bits(request.mode).ok_or(Errno::OPNOTSUPP)?;
        rustix::fs::fallocate(self.writable_file(request.fh)?, mode, request.offset, request.length)
    }

    pub fn lseek(&self, request: &LseekIn) -> Result<LseekOut> {
        let position = match request.whence as i32 {
            libc::SEEK_DATA => SeekFrom::Data(request.offset),
            libc::SEEK_HOLE => SeekFrom::Hole(request.offset),
            _ => return Err(Errno::INVAL),
        };
        Ok(LseekOut { offset: rustix::fs::seek(self.file(request.fh)?, position)? })
    }

    pub fn fsync(&self, request: &FsyncIn) -> Result<()> {
        match request.fh {
            STAND_IN_HANDLE => Ok(()),
            fh if request.fsync_flags & FUSE_FSYNC_FDATASYNC != 0 => {
                rustix::fs::fdatasync(self.file(fh)?)
            }
            fh => rustix::fs::fsync(self.file(fh)?),
        }
    }

    pub fn opendir(&mut self, node: NodeId) -> Result<OpenOut> {
        match self.nodes.key(node)? {
            None => return Ok(OpenOut { fh: STAND_IN_HANDLE, ..OpenOut::default() }),
            Some(key) if key.file_type() != FileType::Directory => return Err(Errno::NOTDIR),
            Some(_) => self.check_room_for_handle()?,
        }
        let fd = self.nodes.descriptor(node)?;
        let (links, link) = self.exports.magic_link(&fd);
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let folder = rustix::fs::openat(links, link, flags, Mode::empty())?;
        let mut opened = self.add_handle(fd, folder, OFlags::RDONLY);
        // A cached listing goes by the folder's mtime, which is too coarse for one that is in use.
        if !self.exports.is_writable(self.nodes.share(node)?) {
            opened.open_flags |= FOPEN_CACHE_DIR;
        }
        Ok(opened)
    }

    pub fn readdir(&mut self, node: NodeId, request: &ReadIn, out: &mut Vec<u8>) -> Result<()> {
        let limit = out.len() + request.size.min(MAX_TRANSFER) as usize;
        let mut listing = Listing { out, limit };
        let Some(key) = self.nodes.key(node)? else {
            let dots = [(c".", node), (c"..", node)].into_iter();
            let entries = dots.chain(self.nodes.fixed_entries(node)).zip(1..);
            for ((name, id), next) in entries.skip(request.offset as usize) {
                if !listing.add(name, stand_in_inode(id), FileType::Directory, next) {
                    break;
                }
            }
            return Ok(());
        };

        let folder = &self.handles.get(&request.fh).ok_or(Errno::BADF)?.file;
        rustix::fs::seek(folder, SeekFrom::Start(request.offset))?;
        let mut buffer = [MaybeUninit::uninit(); FOLDER_BUFFER_SIZE];
        let mut entries = RawDir::new(folder, &mut buffer);
        while let Some(entry) = entries.next() {
            let entry = entry?;
            let inode = self.ids.inode(Identity { inode: entry.ino(), ..key.identity });
            if !listing.add(entry.file_name(), inode, entry.file_type(), entry.next_entry_cookie())
            {
                break;
            }
        }
        Ok(())
    }
}

/// The reply to FUSE_READDIR.
struct Listing<'a> {
    out: &'a mut Vec<u8>,
    limit: usize,
}

impl Listing<'_> {
    /// Returns false if the entry does not fit.
    fn add(&mut self, name: &CStr, ino: u64, kind: FileType, next_offset: u64) -> bool {
        let name = name.to_bytes();
        let size = (size_of::<Dirent>() + name.len()).next_multiple_of(DIRENT_ALIGNMENT);
        let end = self.out.len() + size;
        if end > self.limit {
            return false;
        }
        let kind = match kind {
            FileType::Unknown => libc::DT_UNKNOWN.into(),
            known => known.as_raw_mode() >> D_TYPE_SHIFT,
        };
        put(self.out, Dirent { ino, off: next_offset, namelen: name.len() as u32, kind });
        self.out.extend_from_slice(name);
        self.out.resize(end, 0);
        true
    }
}
