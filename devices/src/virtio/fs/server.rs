//! Decodes a FUSE request, hands it to its operation, and encodes the reply.

use std::collections::HashMap;
use std::ffi::CStr;
use std::os::fd::BorrowedFd;

use rustix::fs::{AtFlags, RenameFlags};
use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::abi::*;
use super::attributes::IdMap;
use super::exports::Exports;
use super::files::Handle;
use super::names::Name;
use super::nodes::Nodes;
use super::stdio::Stdio;

const PAGE_SIZE: u32 = 4096;
/// The most that one request reads or writes.
pub const MAX_TRANSFER: u32 = 1 << 20;
pub const MAX_REQUEST: usize = (MAX_TRANSFER + PAGE_SIZE) as usize;

/// What the server would like. The guest keeps its page cache across opens, and drops a file's
/// pages when it sees its time or size change.
const INIT_FLAGS: u32 = FUSE_ASYNC_READ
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
    /// File descriptors. Each file that the guest has open takes two.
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
    pub handles: HashMap<u64, Handle>,
    pub next_handle: u64,
    pub ids: IdMap,
    pub stdio: Stdio,
    pub on_open: Box<dyn Fn(BorrowedFd<'_>) + Send>,
}

impl Server {
    pub fn new(exports: Exports, limits: Limits) -> Self {
        Self {
            nodes: Nodes::new(&exports, limits.nodes, limits.cached_descriptors()),
            handles: HashMap::new(),
            next_handle: 1,
            ids: IdMap::new(&exports),
            stdio: Stdio::default(),
            on_open: Box::new(|_| {}),
            exports,
            limits,
        }
    }

    pub fn reset(&mut self) {
        self.handles.clear();
        self.nodes = Nodes::new(&self.exports, self.limits.nodes, self.limits.cached_descriptors());
    }

    /// Replaces `reply` with the answer to `request`. It is empty if the request takes none.
    pub fn serve(&mut self, request: &[u8], reply: &mut Vec<u8>) {
        reply.clear();
        let mut body = Body(request);
        let Ok(header) = body.take::<InHeader>() else { return };
        if matches!(header.opcode, FUSE_FORGET | FUSE_BATCH_FORGET | FUSE_INTERRUPT) {
            // With no reply, there is nowhere to report a malformed one.
            let _ = self.serve_notice(&header, body);
            return;
        }

        const HEADER_SIZE: usize = size_of::<OutHeader>();
        reply.resize(HEADER_SIZE, 0);
        let error = match self.serve_call(&header, body, reply) {
            Ok(()) => 0,
            Err(errno) => {
                reply.truncate(HEADER_SIZE);
                -errno.raw_os_error()
            }
        };
        let header = OutHeader { len: reply.len() as u32, error, unique: header.unique };
        reply[..HEADER_SIZE].copy_from_slice(header.as_bytes());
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
            // Requests are served in order, so none is left to interrupt.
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
            FUSE_INIT => put(out, self.init(body.take()?)?),
            FUSE_DESTROY => self.reset(),
            FUSE_STATFS => put(out, self.statfs(node)?),
            FUSE_GETATTR => put(out, self.getattr(node)?),
            FUSE_SETATTR => put(out, self.setattr(node, &body.take()?)?),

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
            FUSE_CREATE => {
                let (entry, opened) = self.create(node, &body.take()?, body.name()?)?;
                put(out, entry);
                put(out, opened);
            }
            FUSE_READ => self.read(&body.take()?, out)?,
            FUSE_READDIR => self.readdir(node, &body.take()?, out)?,
            FUSE_WRITE => put(out, self.write(&body.take()?, body.rest())?),
            FUSE_FALLOCATE => self.fallocate(&body.take()?)?,
            FUSE_LSEEK => put(out, self.lseek(&body.take()?)?),
            FUSE_FSYNC | FUSE_FSYNCDIR => self.fsync(&body.take()?)?,
            FUSE_RELEASE | FUSE_RELEASEDIR => {
                self.handles.remove(&body.take::<ReleaseIn>()?.fh);
            }

            FUSE_IOCTL => return Err(Errno::NOTTY),
            // Linux takes this as "do not ask again", which suits FLUSH and extended attributes.
            _ => return Err(Errno::NOSYS),
        }
        Ok(())
    }

    fn init(&mut self, offer: InitIn) -> Result<InitOut> {
        if offer.major != MAJOR || offer.minor < OLDEST_MINOR {
            return Err(Errno::PROTO);
        }
        self.reset();
        Ok(InitOut {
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
