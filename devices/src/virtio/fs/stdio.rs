//! The host's standard input and output, as `/dev/stdin` and `/dev/stdout` of the exported tree.
//!
//! Programs act on what kind of file a stream is: given a pipe, `perf record` writes its data there
//! and not to `perf.data`. So a stream that is no pipe on the host reaches the guest as a file.
//! These two nodes stand apart from the shares: one can only be read, the other only added to.

use std::io::Write;
use std::os::fd::OwnedFd;

use rustix::fs::FileType;
use rustix::io::{Errno, Result};

use super::abi::*;
use super::attributes::stand_in_inode;
use super::files::read_at;
use super::nodes::NodeId;
use super::server::{Body, put};

// Far above any number that the node table gives out.
const INPUT_NODE: NodeId = (1 << 48) - 2;
const OUTPUT_NODE: NodeId = (1 << 48) - 1;
const BLOCK_SIZE: u32 = 64 << 10;

/// The streams that are served as files.
#[derive(Default)]
pub struct Stdio {
    /// A regular file. Its position is left alone.
    pub input: Option<OwnedFd>,
    /// Takes each write before the guest's call returns.
    pub output: Option<Box<dyn Write + Send>>,
}

impl Stdio {
    /// Whether a request is ours. For any other, these nodes and their handles do not exist.
    pub(super) fn serves(header: &InHeader) -> bool {
        let opcodes = [
            FUSE_GETATTR,
            FUSE_SETATTR,
            FUSE_OPEN,
            FUSE_READ,
            FUSE_WRITE,
            FUSE_LSEEK,
            FUSE_GETLK,
            FUSE_SETLK,
            FUSE_SETLKW,
            FUSE_GETXATTR,
            FUSE_LISTXATTR,
        ];
        matches!(header.nodeid, INPUT_NODE | OUTPUT_NODE) && opcodes.contains(&header.opcode)
    }

    /// Looks up a name in the stand-in for `/dev`.
    pub(super) fn lookup(&self, name: &[u8]) -> Result<EntryOut> {
        let nodeid = match name {
            b"stdin" => INPUT_NODE,
            b"stdout" => OUTPUT_NODE,
            _ => return Err(Errno::NOENT),
        };
        Ok(EntryOut { nodeid, attr: self.attr(nodeid)?.attr, ..EntryOut::default() })
    }

    fn attr(&self, node: NodeId) -> Result<AttrOut> {
        let (permissions, size) = match (node, &self.input, &self.output) {
            (INPUT_NODE, Some(file), _) => (0o444, rustix::fs::fstat(file)?.st_size as u64),
            (OUTPUT_NODE, _, Some(_)) => (0o222, 0),
            _ => return Err(Errno::NOENT),
        };
        let mode = FileType::RegularFile.as_raw_mode() | permissions;
        let ino = stand_in_inode(node);
        let attr = Attr { ino, size, mode, nlink: 1, blksize: BLOCK_SIZE, ..Attr::default() };
        Ok(AttrOut { attr, ..AttrOut::default() })
    }

    pub(super) fn serve(
        &mut self,
        header: &InHeader,
        mut body: Body<'_>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let opened = |flags| OpenOut { open_flags: flags | FOPEN_NOFLUSH, ..OpenOut::default() };
        match (header.nodeid, header.opcode) {
            // `> /dev/stdout` truncates, which has no more effect than on a pipe.
            (node, FUSE_GETATTR) | (node @ OUTPUT_NODE, FUSE_SETATTR) => put(out, self.attr(node)?),
            (INPUT_NODE, FUSE_OPEN) => put(out, opened(FOPEN_DIRECT_IO)),
            (INPUT_NODE, FUSE_READ) => {
                read_at(self.input.as_ref().ok_or(Errno::BADF)?, &body.take()?, out)?;
            }
            (OUTPUT_NODE, FUSE_OPEN) => put(out, opened(FOPEN_DIRECT_IO | FOPEN_STREAM)),
            (OUTPUT_NODE, FUSE_WRITE) => {
                let size = body.take::<WriteIn>()?.size;
                let data = body.rest().get(..size as usize).ok_or(Errno::INVAL)?;
                let written = self.output.as_mut().ok_or(Errno::BADF)?.write_all(data);
                written.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))?;
                put(out, WriteOut { size, padding: 0 });
            }
            (_, FUSE_LSEEK) => return Err(Errno::INVAL),
            (_, FUSE_GETLK) => put(out, FileLock { kind: libc::F_UNLCK, ..FileLock::default() }),
            (_, FUSE_SETLK | FUSE_SETLKW) => {}
            (_, FUSE_GETXATTR | FUSE_LISTXATTR) => return Err(Errno::OPNOTSUPP),
            _ => return Err(Errno::BADF),
        }
        Ok(())
    }
}
