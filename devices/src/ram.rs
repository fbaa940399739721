//! Guest RAM whose host-side writes are all reported to the executor.
//!
//! An executor that caches decoded code must hear of every write that a device makes. The report
//! rides on vm-memory's dirty-bitmap hook, so a device cannot forget it. Only a write through a raw
//! pointer has to call `slice.bitmap().mark_dirty(..)` itself, afterwards.

use std::fmt;
use std::sync::{Arc, OnceLock};

use rustix::mm::{Advice, madvise};
use vm_memory::bitmap::{Bitmap, RefSlice, WithBitmapSlice};
use vm_memory::mmap::{MmapRegion, MmapRegionBuilder, MmapRegionError};
use vm_memory::{
    GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion,
    GuestRegionCollectionError, GuestRegionMmap,
};

/// The guest's RAM. Clones are cheap and share the mappings.
pub type GuestRam = GuestMemoryMmap<WriteWatch>;

type Hook = Arc<dyn Fn(u64, usize) + Send + Sync>;

/// A vm-memory bitmap that keeps no bits and passes each write on to [`watch_writes`]' hook.
pub struct WriteWatch {
    region_start: u64,
    hook: OnceLock<Hook>,
}

impl fmt::Debug for WriteWatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WriteWatch")
            .field("region_start", &self.region_start)
            .finish_non_exhaustive()
    }
}

impl<'a> WithBitmapSlice<'a> for WriteWatch {
    type S = RefSlice<'a, Self>;
}

impl Bitmap for WriteWatch {
    fn mark_dirty(&self, offset: usize, len: usize) {
        if let Some(hook) = self.hook.get()
            && len != 0
        {
            hook(self.region_start + offset as u64, len);
        }
    }

    /// With no bits kept, any page may be dirty.
    fn dirty_at(&self, _offset: usize) -> bool {
        true
    }

    fn slice_at(&self, offset: usize) -> RefSlice<'_, Self> {
        RefSlice::new(self, offset)
    }
}

/// Why guest RAM could not be allocated.
#[derive(Debug, thiserror::Error)]
pub enum GuestRamError {
    /// The host refused the mapping.
    #[error(transparent)]
    Map(#[from] MmapRegionError),
    /// The ranges are unsorted or overlap.
    #[error(transparent)]
    Ranges(#[from] GuestRegionCollectionError),
    /// A range runs past the end of the address space.
    #[error("the range at {0:#x} does not fit in the address space")]
    Overflow(u64),
}

/// Maps zeroed anonymous memory for each `(start, length)` range.
pub fn allocate_ram(ranges: &[(GuestAddress, usize)]) -> Result<GuestRam, GuestRamError> {
    let regions = ranges.iter().map(|&(start, length)| {
        let watch = WriteWatch { region_start: start.0, hook: OnceLock::new() };
        let mapping = MmapRegionBuilder::new_with_bitmap(length, watch)
            .with_mmap_prot(libc::PROT_READ | libc::PROT_WRITE)
            .with_mmap_flags(libc::MAP_ANONYMOUS | libc::MAP_PRIVATE | libc::MAP_NORESERVE)
            .build()?;
        prefer_huge_pages(&mapping);
        GuestRegionMmap::new(mapping, start).ok_or(GuestRamError::Overflow(start.0))
    });
    Ok(GuestRam::from_regions(regions.collect::<Result<_, GuestRamError>>()?)?)
}

/// Huge pages spare the host most of its page faults and TLB misses. A host without them refuses.
#[allow(unsafe_code, reason = "madvise takes a raw pointer")]
fn prefer_huge_pages(mapping: &MmapRegion<WriteWatch>) {
    // SAFETY: the range is this live mapping, and the advice does not change its contents.
    let _ = unsafe { madvise(mapping.as_ptr().cast(), mapping.size(), Advice::LinuxHugepage) };
}

/// From now on, calls `hook(address, length)` after each write made through `ram` or a clone of it.
///
/// # Panics
///
/// If `ram` already has a hook.
pub fn watch_writes(ram: &GuestRam, hook: impl Fn(u64, usize) + Send + Sync + 'static) {
    let hook: Hook = Arc::new(hook);
    for region in ram.iter() {
        let mapping = region.get_mmap();
        let was_unset = mapping.bitmap().hook.set(hook.clone()).is_ok();
        assert!(was_unset, "RAM at {:#x} is already watched", region.start_addr().0);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use vm_memory::Bytes;

    use super::*;

    #[test]
    fn writes_are_reported_by_guest_address() {
        let ranges = [(GuestAddress(0), 0x1000), (GuestAddress(1 << 32), 0x2000)];
        let ram = allocate_ram(&ranges).unwrap();
        let clone = ram.clone();
        let (sender, writes) = mpsc::channel();
        watch_writes(&ram, move |address, length| sender.send((address, length)).unwrap());

        clone.write_obj(7u32, GuestAddress((1 << 32) + 0x1004)).unwrap();
        assert_eq!(ram.read_obj::<u32>(GuestAddress((1 << 32) + 0x1004)).unwrap(), 7);
        assert_eq!(writes.try_iter().collect::<Vec<_>>(), [((1 << 32) + 0x1004, 4)]);
    }
}
