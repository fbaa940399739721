//! Programs and libraries that the guest is running.
//!
//! The host's kernel does not know that they run, so it lets them be overwritten. The guest would then
//! execute a mixture of two files. The run ends before it can.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::Statx;
use rustix::io::{Errno, Result};

use super::Event;
use super::exports::status;
use super::nodes::NodeId;
use super::server::Server;
use super::stamp::Stamp;

/// A larger file is judged by its size and mtime, so that starting it does not wait for a checksum.
const MAX_CHECKED_SIZE: u64 = 64 << 20;
const CHUNK_SIZE: usize = 64 << 10;

/// A file that runs.
pub struct Code {
    file: Arc<OwnedFd>,
    stamp: Stamp,
    checksum: Option<u32>,
}

/// Whether a file is an ELF program or library.
pub fn is_loadable(file: &OwnedFd) -> bool {
    const ET_EXEC: u8 = 2;
    const ET_DYN: u8 = 3;
    let mut start = [0; 18];
    rustix::io::pread(file, &mut start, 0).is_ok()
        && matches!(start, [0x7F, b'E', b'L', b'F', .., ET_EXEC | ET_DYN, 0])
}

fn checksum(file: &OwnedFd, size: u64) -> Result<u32> {
    let (mut hasher, mut chunk) = (crc32fast::Hasher::new(), vec![0; CHUNK_SIZE]);
    for offset in (0..size).step_by(CHUNK_SIZE) {
        let length = rustix::io::pread(file, &mut chunk[..], offset)?;
        hasher.update(&chunk[..length]);
    }
    Ok(hasher.finalize())
}

impl Server {
    /// Watches the file from now until the handle is released.
    pub fn note_running(&mut self, fh: u64) -> Result<()> {
        let handle = self.handles.get_mut(&fh).ok_or(Errno::BADF)?;
        let (node, file) = (handle.node, handle.file.clone());
        let Some(open) = self.open_files.get_mut(&node) else { return Ok(()) };
        if handle.runs || open.writers != 0 {
            return Ok(());
        }
        handle.runs = true;
        open.runners += 1;
        if open.code.is_some() {
            return Ok(());
        }
        let status = status(&file)?;
        let (stamp, size) = (Stamp::of(&status), status.stx_size);
        let is_checked = self.is_shared(node)? && size <= MAX_CHECKED_SIZE;
        let checksum = match self.nodes.memo(node)?.checksum {
            Some((of, known)) if of == stamp => Some(known),
            _ if is_checked => Some(checksum(&file, size)?),
            _ => None,
        };
        self.nodes.memo(node)?.checksum =
            checksum.filter(|_| stamp.is_settled()).map(|checksum| (stamp, checksum));
        if let Some(open) = self.open_files.get_mut(&node) {
            open.code = Some(Code { file, stamp, checksum });
        }
        Ok(())
    }

    pub fn is_running(&self, node: NodeId) -> bool {
        self.open_files.get(&node).is_some_and(|open| open.code.is_some())
    }

    /// Fails if the file runs, and no longer holds the code that it did.
    pub fn check_code(&mut self, node: NodeId, status: &Statx) -> Result<()> {
        let code = self.open_files.get_mut(&node).and_then(|open| open.code.as_mut());
        let stamp = Stamp::of(status);
        let Some(code) = code.filter(|code| code.stamp != stamp) else { return Ok(()) };
        let is_intact = match code.checksum {
            Some(_) if status.stx_size > MAX_CHECKED_SIZE => false,
            Some(before) => checksum(&code.file, status.stx_size)? == before,
            None => !stamp.is_rewrite_of(&code.stamp),
        };
        if is_intact {
            code.stamp = stamp;
            return Ok(());
        }
        (self.on_event)(Event::Overwritten(self.exports.path_of(&code.file)));
        Err(Errno::TXTBSY)
    }

    /// The guest itself has given the file this status.
    pub fn note_touch(&mut self, node: NodeId, status: &Statx) {
        if let Some(code) = self.open_files.get_mut(&node).and_then(|open| open.code.as_mut()) {
            code.stamp = Stamp::of(status);
        }
    }
}
