//! The operations on open files.

use std::io::IoSlice;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{FallocateFlags, FileType, Mode, OFlags, SeekFrom};
use rustix::io::{Errno, ReadWriteFlags, Result};

use super::abi::*;
use super::attributes::harmless_mode;
use super::code::{self, Code};
use super::exports::{Rule, file_type, status};
use super::locks::Locks;
use super::mappings::Pages;
use super::names::Name;
use super::nodes::{Key, NodeId};
use super::server::{MAX_TRANSFER, Server};

/// A standard stream has nothing to open.
const STREAM_HANDLE: u64 = 0;

pub struct Handle {
    pub node: NodeId,
    pub file: Arc<OwnedFd>,
    pub access: OFlags,
    is_writable: bool,
    /// Whether `read` and `write` pass the guest's cache by.
    pub is_direct: bool,
    /// Whether it has been used to `read` through that cache.
    pub has_read: bool,
    is_loadable: bool,
    /// Whether it counts among the file's runners.
    pub runs: bool,
    /// Keeps the node within reach after its last name has gone.
    _node: Arc<OwnedFd>,
}

/// What the handles of one node have in common.
#[derive(Default)]
pub struct OpenFile {
    handles: usize,
    pub writers: usize,
    pub runners: usize,
    /// Present while there are runners and no writer has come.
    pub code: Option<Code>,
    /// Present from a writer's first page fault until there are no writers.
    pub pages: Option<Pages>,
    pub locks: Locks,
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
        self.exports.reopen(fd, flags)
    }

    /// A handle takes two descriptors, and so may the locks on a file.
    pub fn check_room_for_handle(&self) -> Result<()> {
        let used = self.handles.len() + self.folders.len() + self.locked_files;
        if used < self.limits.handles() { Ok(()) } else { Err(Errno::NFILE) }
    }

    pub fn new_handle_number(&mut self) -> u64 {
        self.last_handle += 1;
        self.last_handle
    }

    fn add_handle(&mut self, node: NodeId, file: OwnedFd, guest_flags: u32) -> Result<OpenOut> {
        let (flags, status) = (host_flags(guest_flags), status(&file)?);
        let (is_writable, executes) = (writes(flags), guest_flags & FMODE_EXEC != 0);
        let is_loadable = !is_writable && self.is_shared(node)? && code::is_loadable(&file);
        let open_flags = self.caching(node, &status, is_writable, executes || is_loadable)?;
        let handle = Handle {
            node,
            file: Arc::new(file),
            access: flags & OFlags::ACCMODE,
            is_writable,
            is_direct: open_flags & FOPEN_DIRECT_IO != 0,
            has_read: false,
            is_loadable,
            runs: false,
            _node: self.descriptor(node)?,
        };
        let fh = self.new_handle_number();
        self.handles.insert(fh, handle);
        let open = self.open_files.entry(node).or_default();
        open.handles += 1;
        open.writers += usize::from(is_writable);
        if is_writable {
            open.code = None;
        }
        if executes && self.rule(self.current(node))? != Rule::Kept {
            self.note_running(fh).inspect_err(|_| self.release(fh))?;
        }
        Ok(OpenOut { fh, open_flags, padding: 0 })
    }

    pub fn handle(&self, fh: u64) -> Result<&Handle> {
        self.handles.get(&fh).ok_or(Errno::BADF)
    }

    pub fn open_file(&mut self, node: NodeId) -> Result<&mut OpenFile> {
        self.open_files.get_mut(&node).ok_or(Errno::BADF)
    }

    fn file(&self, fh: u64) -> Result<&OwnedFd> {
        Ok(&self.handle(fh)?.file)
    }

    pub fn writable_file(&self, fh: u64) -> Result<&OwnedFd> {
        let handle = self.handles.get(&fh).filter(|handle| handle.is_writable);
        handle.map(|handle| &*handle.file).ok_or(Errno::BADF)
    }

    pub fn open(&mut self, node: NodeId, guest_flags: u32) -> Result<OpenOut> {
        self.check_room_for_handle()?;
        let flags = host_flags(guest_flags);
        if flags.contains(OFlags::TRUNC) && matches!(self.rule(node)?, Rule::Overlaid { .. }) {
            self.copy_up(node, false)?;
        }
        let fd = if writes(flags) { self.writable(node)? } else { self.readable(node)? };
        if flags == OFlags::RDWR {
            self.check_not_mapped(node, &fd, &status(&fd)?)?;
        }
        let file = self.open_regular(&fd, flags)?;
        if flags.contains(OFlags::TRUNC) {
            self.note_change(node, 0..u64::MAX);
        }
        (self.on_open)(file.as_fd());
        self.add_handle(node, file, guest_flags)
    }

    /// The node has been copied. The guest has one cache for it, so every handle must read the copy.
    pub fn follow_copy(&mut self, node: NodeId) -> Result<()> {
        let Some(open) = self.open_files.get_mut(&node) else { return Ok(()) };
        open.code = None;
        let fd = self.descriptor(node)?;
        let file = Arc::new(self.open_regular(&fd, OFlags::RDONLY)?);
        for handle in self.handles.values_mut().filter(|handle| handle.node == node) {
            (handle.file, handle._node) = (Arc::clone(&file), Arc::clone(&fd));
        }
        Ok(())
    }

    pub fn create(
        &mut self,
        parent: NodeId,
        request: &CreateIn,
        name: Name<'_>,
    ) -> Result<(EntryOut, OpenOut)> {
        self.check_room_for_handle()?;
        // O_EXCL opens nothing that is already there, be it a symbolic link or a FIFO.
        let made = self.add_file(parent, name, |folder| {
            let flags = host_flags(request.flags) | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let mode = harmless_mode(request.mode, FileType::RegularFile);
            rustix::fs::openat(folder, name.as_c_str(), flags, mode)
        });
        let is_exclusive = OFlags::from_bits_retain(request.flags).contains(OFlags::EXCL);
        let (entry, opened) = match made {
            Ok((entry, file)) => (entry, self.add_handle(entry.nodeid, file, request.flags)),
            Err(Errno::EXIST) if !is_exclusive => {
                let entry = self.lookup(parent, name)?;
                (entry, self.open(entry.nodeid, request.flags))
            }
            Err(errno) => return Err(errno),
        };
        let opened = opened.inspect_err(|_| self.nodes.forget(entry.nodeid, 1))?;
        Ok((entry, opened))
    }

    /// Makes a file with no name, as `O_TMPFILE` does.
    pub fn tmpfile(&mut self, parent: NodeId, request: &CreateIn) -> Result<(EntryOut, OpenOut)> {
        self.check_room_for_handle()?;
        let flags = host_flags(request.flags) | OFlags::TMPFILE | OFlags::CLOEXEC;
        let mode = harmless_mode(request.mode, FileType::RegularFile);
        let file = rustix::fs::openat(self.writable(parent)?, c".", flags, mode)?;
        let status = status(&file)?;
        self.give_to_caller(&status);
        let key = Key::new(self.area_written(parent)?, &status);
        // A file that the host has deleted may have had this inode number.
        self.nodes.deleted(&key);
        let node = self.nodes.count_lookup(key, self.exports.reopen(&file, OFlags::PATH)?)?;
        let attr = self.attr(node, &status)?;
        Ok((self.entry(node, attr)?, self.add_handle(node, file, request.flags)?))
    }

    /// A descriptor has been closed. A library that stays open after that is mapped.
    pub fn flush(&mut self, request: &FlushIn) -> Result<()> {
        let Some(handle) = self.handles.get(&request.fh) else { return Ok(()) };
        let is_loadable = handle.is_loadable;
        self.drop_locks_of_process(handle.node, request.lock_owner)?;
        if is_loadable { self.note_running(request.fh) } else { Ok(()) }
    }

    pub fn release(&mut self, fh: u64) {
        self.folders.remove(&fh);
        let Some(Handle { node, file, is_writable, runs, .. }) = self.handles.remove(&fh) else {
            return;
        };
        let Some(open) = self.open_files.get_mut(&node) else { return };
        open.handles -= 1;
        open.writers -= usize::from(is_writable);
        open.runners -= usize::from(runs);
        open.code.take_if(|_| open.runners == 0);
        self.noted_pages -=
            open.pages.take_if(|_| open.writers == 0).map_or(0, |pages| pages.len());
        let is_last = open.handles == 0;
        let _ = self.drop_locks_of_handle(node, fh);
        if is_last {
            self.open_files.remove(&node);
            if let Ok(Some(key)) = self.nodes.key(node)
                && self.nodes.with_key(&key) == Some(node)
                && status(file).is_ok_and(|status| status.stx_nlink == 0)
            {
                self.nodes.close_file(&key);
                self.note_deletion(&key);
            }
        }
    }

    pub fn read(&mut self, request: &ReadIn, out: &mut Vec<u8>) -> Result<()> {
        let (mapped, start) = (self.before_fault(request)?, out.len());
        let handle = self.handle(request.fh)?;
        read_at(&handle.file, request, out)?;
        if self.is_running(handle.node) {
            self.check_code(handle.node, &status(&handle.file)?)?;
        }
        if let Some(node) = mapped {
            self.note_pages(node, request.offset, &out[start..]);
        }
        Ok(())
    }

    pub fn write(&mut self, request: &WriteIn, data: &[u8]) -> Result<WriteOut> {
        self.writable_file(request.fh)?;
        let data = data.get(..request.size as usize).ok_or(Errno::INVAL)?;
        let (node, offset) = (self.handle(request.fh)?.node, file_offset(request.offset)?);
        let bytes = offset..offset + data.len() as u64;
        let size = if request.write_flags & FUSE_WRITE_CACHE != 0 {
            self.check_writeback(request.fh, bytes)?;
            let size = rustix::io::pwrite(self.file(request.fh)?, data, offset)?;
            self.note_pages(node, offset, &data[..size]);
            size
        } else if OFlags::from_bits_retain(request.flags).contains(OFlags::APPEND) {
            // The host may have appended too, so the guest's idea of the end is not good enough.
            let (file, data) = (self.file(request.fh)?, [IoSlice::new(data)]);
            rustix::io::pwritev2(file, &data, offset, ReadWriteFlags::APPEND)?
        } else {
            self.note_change(node, bytes);
            rustix::io::pwrite(self.file(request.fh)?, data, offset)?
        };
        Ok(WriteOut { size: size as u32, padding: 0 })
    }

    pub fn fallocate(&mut self, request: &FallocateIn) -> Result<()> {
        let &FallocateIn { fh, offset, length, mode, .. } = request;
        let mode = FallocateFlags::from_bits(mode).ok_or(Errno::OPNOTSUPP)?;
        rustix::fs::fallocate(self.writable_file(fh)?, mode, offset, length)?;
        self.note_change(self.handle(fh)?.node, offset..offset.saturating_add(length));
        Ok(())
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
            STREAM_HANDLE => Ok(()),
            fh if request.fsync_flags & FUSE_FSYNC_FDATASYNC != 0 => {
                rustix::fs::fdatasync(self.file(fh)?)
            }
            fh => rustix::fs::fsync(self.file(fh)?),
        }
    }
}
