//! Decodes a FUSE request, hands it to its operation, and encodes the reply.

use std::collections::HashMap;
use std::ffi::CStr;
use std::os::fd::BorrowedFd;

use rustix::fs::{AtFlags, RenameFlags};
use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Event;
use super::abi::*;
use super::attributes::IdMap;
use super::exports::{Exports, Rule};
use super::files::{Handle, OpenFile};
use super::listing::Folder;
use super::names::Name;
use super::nodes::{NodeId, Nodes};
use super::overlay::Overlays;
use super::stdio::Stdio;
use super::waits::{NOT_YET, Ticket, WAITERS_NODE, Waits};

pub const PAGE_SIZE: u32 = 4096;
/// The most that one request reads or writes.
pub const MAX_TRANSFER: u32 = 1 << 20;
pub const MAX_REQUEST: usize = (MAX_TRANSFER + PAGE_SIZE) as usize;

const REPLY_HEADER_SIZE: usize = size_of::<OutHeader>();

/// What the server would like.
const INIT_FLAGS: u32 = FUSE_ASYNC_READ
    | FUSE_POSIX_LOCKS
    | FUSE_FLOCK_LOCKS
    | FUSE_SUBMOUNTS
    | FUSE_INIT_EXT
    | FUSE_ATOMIC_O_TRUNC
    | FUSE_BIG_WRITES
    | FUSE_AUTO_INVAL_DATA
    | FUSE_PARALLEL_DIROPS
    | FUSE_MAX_PAGES
    | FUSE_CACHE_SYMLINKS
    | FUSE_HANDLE_KILLPRIV_V2;
const MAX_BACKGROUND: u16 = 64;
const MAX_CACHED_DESCRIPTORS: usize = 256;

/// How much of the host the guest may use up.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// File descriptors. Each file that the guest has open takes two, and two more while it is locked.
    pub descriptors: usize,
    /// Files that the guest's kernel remembers. Each takes a few hundred bytes.
    pub nodes: usize,
}

impl Limits {
    fn cached_descriptors(&self) -> usize {
        (self.descriptors / 4).min(MAX_CACHED_DESCRIPTORS)
    }

    pub(super) fn handles(&self) -> usize {
        (self.descriptors - self.cached_descriptors()) / 2
    }
}

pub struct Server {
    pub exports: Exports,
    pub limits: Limits,
    pub nodes: Nodes,
    pub overlays: Overlays,
    pub ids: IdMap,
    pub handles: HashMap<u64, Handle>,
    pub folders: HashMap<u64, Folder>,
    pub last_handle: u64,
    pub open_files: HashMap<NodeId, OpenFile>,
    /// These three are totals over `open_files`.
    pub lock_count: usize,
    pub locked_files: usize,
    pub noted_pages: usize,
    pub waits: Waits,
    /// The header of the request that is being served.
    pub caller: InHeader,
    /// Whether the guest can map a file that it reads past its cache, as Linux can since 6.6.
    pub maps_direct_files: bool,
    pub stdio: Stdio,
    pub on_open: Box<dyn Fn(BorrowedFd<'_>) + Send>,
    pub on_event: Box<dyn Fn(Event) + Send>,
}

impl Server {
    pub fn new(exports: Exports, limits: Limits) -> Self {
        Self {
            nodes: Nodes::new(&exports, limits.nodes, limits.cached_descriptors()),
            overlays: Overlays::default(),
            ids: IdMap::new(&exports, limits.nodes),
            handles: HashMap::new(),
            folders: HashMap::new(),
            last_handle: 0,
            open_files: HashMap::new(),
            lock_count: 0,
            locked_files: 0,
            noted_pages: 0,
            waits: Waits::default(),
            caller: InHeader::default(),
            maps_direct_files: false,
            stdio: Stdio::default(),
            on_open: Box::new(|_| {}),
            on_event: Box::new(|_| {}),
            exports,
            limits,
        }
    }

    pub fn reset(&mut self) {
        self.handles.clear();
        self.folders.clear();
        self.open_files.clear();
        (self.lock_count, self.locked_files, self.noted_pages) = (0, 0, 0);
        self.overlays = Overlays::default();
        self.nodes = Nodes::new(&self.exports, self.limits.nodes, self.limits.cached_descriptors());
    }

    /// A stand-in is read-only, even where the root is not.
    pub fn rule(&self, node: NodeId) -> Result<Rule> {
        Ok(self.nodes.key(node)?.map_or(Rule::System, |key| self.exports.areas[key.area].rule))
    }

    pub fn is_shared(&self, node: NodeId) -> Result<bool> {
        Ok(matches!(self.rule(node)?, Rule::Shared { .. }))
    }

    /// Replaces `reply` with the answer to `request`. It is empty if the request takes none. A
    /// request that has to wait gets a ticket instead, and its answer from [`resume`](Self::resume).
    pub fn serve(&mut self, request: &[u8], reply: &mut Vec<u8>) -> Option<Ticket> {
        reply.clear();
        let mut body = Body(request);
        let header = body.take::<InHeader>().ok()?;
        if matches!(header.opcode, FUSE_FORGET | FUSE_BATCH_FORGET | FUSE_INTERRUPT) {
            // With no reply, there is nowhere to report a malformed one.
            let _ = self.serve_notice(&header, body);
            return None;
        }
        let result = match self.attempt(header, body.0, reply) {
            Err(NOT_YET) => match self.waits.add(header, body.0) {
                Ok(ticket) => return Some(ticket),
                Err(errno) => Err(errno),
            },
            result => result,
        };
        seal(&header, result, reply);
        None
    }

    /// Answers a request that has waited, if one is ready.
    pub fn resume(&mut self, reply: &mut Vec<u8>) -> Option<Ticket> {
        loop {
            let request = self.waits.take_due()?;
            let result = match self.attempt(request.header, &request.body, reply) {
                Err(NOT_YET) if request.is_interrupted => Err(Errno::INTR),
                Err(NOT_YET) => {
                    self.waits.put_back(request);
                    continue;
                }
                result => result,
            };
            seal(&request.header, result, reply);
            return Some(request.ticket);
        }
    }

    fn attempt(&mut self, header: InHeader, body: &[u8], reply: &mut Vec<u8>) -> Result<()> {
        self.caller = header;
        reply.clear();
        reply.resize(REPLY_HEADER_SIZE, 0);
        self.serve_call(&header, Body(body), reply)
    }

    fn serve_notice(&mut self, header: &InHeader, mut body: Body<'_>) -> Result<()> {
        match header.opcode {
            FUSE_FORGET => self.nodes.forget(header.nodeid, body.take::<ForgetIn>()?.nlookup),
            FUSE_BATCH_FORGET => {
                for _ in 0..body.take::<BatchForgetIn>()?.count {
                    let forget: ForgetOne = body.take()?;
                    self.nodes.forget(forget.nodeid, forget.nlookup);
                }
            }
            // Linux sends no interrupts over virtio.
            _ => {}
        }
        Ok(())
    }

    fn serve_call(
        &mut self,
        header: &InHeader,
        mut body: Body<'_>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let node = header.nodeid;
        match header.opcode {
            _ if Stdio::serves(header) => self.stdio.serve(header, body, out)?,
            opcode if node == WAITERS_NODE => self.waits.serve(opcode, body, out)?,
            FUSE_INIT => put(out, self.init(body.take()?, body.take().unwrap_or(0))?),
            FUSE_DESTROY => self.reset(),
            FUSE_STATFS => put(out, self.statfs(node)?),
            FUSE_GETATTR => put(out, self.getattr(node, &body.take().unwrap_or_default())?),
            FUSE_SETATTR => put(out, self.setattr(node, &body.take()?)?),
            FUSE_GETXATTR => self.getxattr(node, body.take()?, body.text()?, out)?,
            FUSE_LISTXATTR => self.listxattr(node, body.take()?, out)?,
            FUSE_SETXATTR => self.setxattr(node, body.take()?, body.text()?, body.rest())?,
            FUSE_REMOVEXATTR => self.removexattr(node, body.text()?)?,

            FUSE_LOOKUP => put(out, self.lookup_or_absence(node, body.name()?)?),
            FUSE_READLINK => out.extend(self.readlink(node)?.as_bytes()),
            FUSE_SYMLINK => put(out, self.symlink(node, body.name()?, body.text()?)?),
            FUSE_MKNOD => put(out, self.mknod(node, &body.take()?, body.name()?)?),
            FUSE_MKDIR => put(out, self.mkdir(node, &body.take()?, body.name()?)?),
            FUSE_LINK => put(out, self.link(node, &body.take()?, body.name()?)?),
            FUSE_UNLINK => self.remove(node, body.name()?, AtFlags::empty())?,
            FUSE_RMDIR => self.remove(node, body.name()?, AtFlags::REMOVEDIR)?,
            FUSE_RENAME => {
                let RenameIn { newdir } = body.take()?;
                self.rename((node, body.name()?), (newdir, body.name()?), RenameFlags::empty())?;
            }
            FUSE_RENAME2 => {
                let Rename2In { newdir, flags, .. } = body.take()?;
                let flags = RenameFlags::from_bits_retain(flags);
                self.rename((node, body.name()?), (newdir, body.name()?), flags)?;
            }

            FUSE_OPEN => put(out, self.open(node, body.take::<OpenIn>()?.flags)?),
            FUSE_OPENDIR => put(out, self.opendir(node)?),
            FUSE_CREATE | FUSE_TMPFILE => {
                let (entry, opened) = match header.opcode {
                    FUSE_CREATE => self.create(node, &body.take()?, body.name()?)?,
                    _ => self.tmpfile(node, &body.take()?)?,
                };
                put(out, entry);
                put(out, opened);
            }
            FUSE_READ => self.read(&body.take()?, out)?,
            FUSE_READDIR => self.readdir(node, &body.take()?, out)?,
            FUSE_WRITE => put(out, self.write(&body.take()?, body.rest())?),
            FUSE_FALLOCATE => self.fallocate(&body.take()?)?,
            FUSE_LSEEK => put(out, self.lseek(&body.take()?)?),
            FUSE_FSYNC => self.fsync(&body.take()?)?,
            FUSE_FSYNCDIR => self.fsyncdir(node)?,
            FUSE_GETLK => put(out, self.get_lock(&body.take()?)?),
            FUSE_SETLK => self.set_lock(&body.take()?, false)?,
            FUSE_SETLKW => self.set_lock(&body.take()?, true)?,
            FUSE_FLUSH => self.flush(&body.take()?)?,
            FUSE_RELEASE | FUSE_RELEASEDIR => self.release(body.take::<ReleaseIn>()?.fh),

            FUSE_IOCTL => return Err(Errno::NOTTY),
            // Linux takes this as "do not ask again".
            _ => return Err(Errno::NOSYS),
        }
        Ok(())
    }

    fn init(&mut self, offer: InitIn, flags2: u32) -> Result<InitOut> {
        if offer.major != MAJOR || offer.minor < OLDEST_MINOR {
            return Err(Errno::PROTO);
        }
        self.reset();
        let has_flags2 = offer.flags & FUSE_INIT_EXT != 0;
        let flags2 = if has_flags2 { flags2 & FUSE_DIRECT_IO_ALLOW_MMAP } else { 0 };
        self.maps_direct_files = flags2 != 0;
        Ok(InitOut {
            flags2,
            major: MAJOR,
            minor: MINOR.min(offer.minor),
            max_readahead: offer.max_readahead,
            flags: INIT_FLAGS & offer.flags,
            max_background: MAX_BACKGROUND,
            congestion_threshold: MAX_BACKGROUND,
            max_write: MAX_TRANSFER,
            time_gran: 1,
            max_pages: (MAX_TRANSFER / PAGE_SIZE) as u16,
            ..InitOut::default()
        })
    }
}

/// Completes a reply that has room for its header.
fn seal(request: &InHeader, result: Result<()>, reply: &mut Vec<u8>) {
    if result.is_err() {
        reply.truncate(REPLY_HEADER_SIZE);
    }
    let error = result.map_or_else(|errno| -errno.raw_os_error(), |()| 0);
    let header = OutHeader { len: reply.len() as u32, error, unique: request.unique };
    reply[..REPLY_HEADER_SIZE].copy_from_slice(header.as_bytes());
}

pub fn put(out: &mut Vec<u8>, message: impl IntoBytes + Immutable) {
    out.extend_from_slice(message.as_bytes());
}

/// The part of a request that has not been decoded yet.
pub struct Body<'a>(&'a [u8]);

impl<'a> Body<'a> {
    pub fn rest(&self) -> &'a [u8] {
        self.0
    }

    pub fn take<T: FromBytes>(&mut self) -> Result<T> {
        let (value, rest) = T::read_from_prefix(self.0).map_err(|_| Errno::INVAL)?;
        self.0 = rest;
        Ok(value)
    }

    fn text(&mut self) -> Result<&'a CStr> {
        let text = CStr::from_bytes_until_nul(self.0).map_err(|_| Errno::INVAL)?;
        self.0 = &self.0[text.count_bytes() + 1..];
        Ok(text)
    }

    fn name(&mut self) -> Result<Name<'a>> {
        Name::new(self.text()?)
    }
}
