//! The memory that a stub shares with the VMM: one slot of its vCPU's mailbox file.

use std::fs::File;
use std::ops::Range;

use anyhow::{Context, Result};
use rustix::mm::{MapFlags, ProtFlags, mmap};
use vm_memory::{MmapRegion, VolatileMemory, VolatileSlice};
use zerocopy::IntoBytes;

use super::layout::{HUGE_PAGE, SCRIPT, SLOT_SIZE};
use super::script::{Header, Script};

/// One slot, by the offsets of [`layout`](super::layout). Nothing that is read from it is trusted.
pub struct Slot {
    /// A mapping in which the slot lies at the address of a huge page, after `padding`.
    room: MmapRegion,
    padding: usize,
}

impl Slot {
    #[allow(unsafe_code, reason = "vm-memory cannot align a mapping")]
    pub fn open(mailbox: &File, slot: usize) -> Result<Self> {
        const FAILURE: &str = "cannot map a stub's mailbox";
        let room = MmapRegion::new((SLOT_SIZE + HUGE_PAGE) as usize).context(FAILURE)?;
        let padding = room.as_ptr().align_offset(HUGE_PAGE as usize);
        let (start, offset) = (room.as_ptr().wrapping_add(padding).cast(), slot as u64 * SLOT_SIZE);
        let (protection, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: the range lies in the room, which is ours and which nothing uses yet.
        unsafe { mmap(start, SLOT_SIZE as usize, protection, flags, mailbox, offset) }
            .context(FAILURE)?;
        Ok(Self { room, padding })
    }

    fn slice(&self, offset: u64, length: usize) -> VolatileSlice<'_> {
        assert!(offset + length as u64 <= SLOT_SIZE);
        self.room
            .get_slice(self.padding + offset as usize, length)
            .expect("the slot is in the room")
    }

    pub fn read(&self, offset: u64, bytes: &mut [u8]) {
        self.slice(offset, bytes.len()).copy_to(bytes);
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) {
        self.slice(offset, bytes.len()).copy_from(bytes);
    }

    /// Asks for a huge page at `offset`, where something must have been written. Kernels before 6.1
    /// refuse, which costs only speed.
    pub fn make_huge(&self, offset: u64) {
        const MADV_COLLAPSE: i32 = 25;
        self.advise(offset..offset + HUGE_PAGE, MADV_COLLAPSE);
    }

    /// Gives the pages of `range` back to the host. They then read as zeros.
    pub fn erase(&self, range: Range<u64>) {
        assert!(self.advise(range, libc::MADV_REMOVE), "a memfd can have holes");
    }

    #[allow(unsafe_code, reason = "madvise takes a raw pointer")]
    fn advise(&self, range: Range<u64>, advice: i32) -> bool {
        let slice = self.slice(range.start, (range.end - range.start) as usize);
        // SAFETY: the range lies in this mapping, to which no reference points.
        unsafe { libc::madvise(slice.ptr_guard_mut().as_ptr().cast(), slice.len(), advice) == 0 }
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
