//! Shared files that the guest maps for writing.
//!
//! Its pages are copies, so it cannot share such a file with a host process. Whoever comes second is
//! kept out: the guest by an error, the host by locks on the whole file. A host process that takes no
//! lock cannot be stopped, so no page is written back over a change that the guest has not seen.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::fs::{OFlags, Statx};
use rustix::io::{Errno, Result};

use super::abi::{FUSE_READ_LOCKOWNER, ReadIn};
use super::nodes::NodeId;
use super::server::{PAGE_SIZE, Server};
use super::waits::NOT_YET;
use super::{Event, host};

const PAGE: usize = PAGE_SIZE as usize;
/// How long a page fault waits for a host process that took its lock at the same time as the guest.
const PATIENCE: Duration = Duration::from_secs(30);

/// For each page by its offset: the length and the checksum of what the guest last saw there.
pub type Pages = BTreeMap<u64, (usize, u32)>;

impl Server {
    /// Refuses to open a file for mapping that a host process has mapped. One that also holds a lock
    /// has a protocol, and the guest is better refused when it asks for its own.
    pub fn check_not_mapped(&self, node: NodeId, fd: &OwnedFd, status: &Statx) -> Result<()> {
        let has_writers = self.open_files.get(&node).is_some_and(|open| open.writers != 0);
        if has_writers || !self.is_shared(node)? {
            return Ok(());
        }
        let Ok(file) = self.open_regular(fd, OFlags::RDONLY) else { return Ok(()) };
        let is_busy = host::has_writer(&file)
            && host::any_holder(&file).is_none()
            && host::processes().any(|pid| host::maps_for_writing(pid, status));
        if !is_busy {
            return Ok(());
        }
        (self.on_event)(Event::Busy(self.exports.path_of(fd)));
        Err(Errno::BUSY)
    }

    /// The guest never says that it maps a file, but a page fault is no `read`. Returns the node if the
    /// request is for the page cache of a mapped file.
    pub fn before_fault(&mut self, request: &ReadIn) -> Result<Option<NodeId>> {
        let handle = self.handle(request.fh)?;
        let node = handle.node;
        if request.read_flags & FUSE_READ_LOCKOWNER != 0 {
            return Ok(None);
        }
        if handle.access == OFlags::RDWR && !handle.has_read && self.is_shared(node)? {
            let file = handle.file.clone();
            // What it reads under a lock must be the truth. With no lock, it cannot expect that.
            if !self.claim(request.fh)? && self.open_file(node)?.locks.is_any_held() {
                if self.waits.time_waited() < PATIENCE {
                    return Err(NOT_YET);
                }
                (self.on_event)(Event::Conflict(self.exports.path_of(&file)));
                return Err(Errno::BUSY);
            }
            self.open_file(node)?.pages.get_or_insert_default();
        }
        Ok(self.open_file(node)?.pages.is_some().then_some(node))
    }

    /// The guest's pages from `offset` on now hold `data`, as the host's do.
    pub fn note_pages(&mut self, node: NodeId, offset: u64, data: &[u8]) {
        let open = self.open_files.get_mut(&node);
        let Some(pages) = open.and_then(|open| open.pages.as_mut()) else { return };
        for (page, offset) in data.chunks(PAGE).zip((offset..).step_by(PAGE)) {
            // The limit is several times the pages that the guest has.
            if self.noted_pages < self.limits.nodes || pages.contains_key(&offset) {
                let earlier = pages.insert(offset, (page.len(), crc32fast::hash(page)));
                self.noted_pages += usize::from(earlier.is_none());
            }
        }
    }

    /// The guest changes these bytes by a call, and sees to its own pages.
    pub fn note_change(&mut self, node: NodeId, bytes: Range<u64>) {
        let open = self.open_files.get_mut(&node);
        if let Some(pages) = open.and_then(|open| open.pages.as_mut()) {
            let offsets = bytes.start - bytes.start % PAGE as u64..bytes.end;
            self.noted_pages -= pages.extract_if(offsets, |_, _| true).count();
        }
    }

    /// Fails if writing these pages back would undo a change of the host's.
    pub fn check_writeback(&mut self, fh: u64, bytes: Range<u64>) -> Result<()> {
        let handle = self.handle(fh)?;
        let pages = self.open_files.get(&handle.node).and_then(|open| open.pages.as_ref());
        let mut page = [0; PAGE];
        for (&offset, &seen) in pages.into_iter().flat_map(|pages| pages.range(bytes.clone())) {
            let length = rustix::io::pread(&handle.file, &mut page[..seen.0], offset)?;
            if (length, crc32fast::hash(&page[..length])) != seen {
                (self.on_event)(Event::Conflict(self.exports.path_of(&handle.file)));
                return Err(Errno::BUSY);
            }
        }
        Ok(())
    }
}
