//! The memory that a stub shares with the VMM: one slot of its vCPU's mailbox file.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use rustix::mm::{Advice, madvise};
use vm_memory::{Bytes, FileOffset, MmapRegion, VolatileMemory};
use zerocopy::IntoBytes;

use super::layout::{SCRIPT, SLOT_SIZE};
use super::script::{Header, Script};

/// One slot, by the offsets of [`layout`](super::layout). Nothing that is read from it is trusted.
pub struct Slot(MmapRegion);

impl Slot {
    pub fn open(mailbox: &Arc<File>, slot: usize) -> Result<Self> {
        let place = FileOffset::from_arc(mailbox.clone(), slot as u64 * SLOT_SIZE);
        let (protection, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED);
        let mapping = MmapRegion::build(Some(place), SLOT_SIZE as usize, protection, flags);
        mapping.map(Self).context("cannot map a stub's mailbox")
    }

    pub fn read(&self, offset: u64, bytes: &mut [u8]) {
        let slice = self.0.as_volatile_slice();
        slice.read_slice(bytes, offset as usize).expect("the range is in the slot");
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) {
        let slice = self.0.as_volatile_slice();
        slice.write_slice(bytes, offset as usize).expect("the range is in the slot");
    }

    /// Reads bytes, and leaves zeros in their place.
    pub fn take(&self, offset: u64, bytes: &mut [u8]) {
        static ZEROS: [u8; 1 << 14] = [0; _];
        for (at, chunk) in (offset..).step_by(ZEROS.len()).zip(bytes.chunks_mut(ZEROS.len())) {
            self.read(at, chunk);
            self.write(at, &ZEROS[..chunk.len()]);
        }
    }

    /// Gives the pages of `range` back to the host. They then read as zeros.
    #[allow(unsafe_code, reason = "madvise takes a raw pointer")]
    pub fn erase(&self, range: Range<u64>) {
        assert!(range.start <= range.end && range.end <= SLOT_SIZE);
        let (start, length) =
            (self.0.as_ptr().wrapping_add(range.start as usize), range.end - range.start);
        // SAFETY: the range lies in this mapping, to which no reference points.
        let result = unsafe { madvise(start.cast(), length as usize, Advice::LinuxRemove) };
        result.expect("a memfd can have holes");
    }

    /// Puts `script` where the stub will find it.
    pub fn post(&self, script: &Script) {
        assert!((1..=Script::MOST_CALLS).contains(&script.calls.len()));
        assert!(script.data.len() as u64 <= SCRIPT.end - Script::DATA);
        self.write(
            SCRIPT.start,
            Header { calls: script.calls.len() as u64, ..script.header }.as_bytes(),
        );
        self.write(SCRIPT.start + size_of::<Header>() as u64, script.calls.as_bytes());
        self.write(Script::DATA, &script.data);
    }
}
