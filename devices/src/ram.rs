//! Guest RAM whose host-side writes are all reported to the executor.
//!
//! An executor that caches decoded code must hear of every write that a device makes. The report
//! rides on vm-memory's dirty-bitmap hook, so a device cannot forget it. Only a write through a raw
//! pointer has to call `slice.bitmap().mark_dirty(..)` itself, afterwards.

use std::fs::File;
use std::sync::{Arc, OnceLock};
use std::{fmt, io};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap};
use vm_memory::bitmap::{Bitmap, RefSlice, WithBitmapSlice};
use vm_memory::mmap::{MmapRegion, MmapRegionBuilder, MmapRegionError};
use vm_memory::{
    FileOffset, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion,
    GuestRegionCollectionError, GuestRegionMmap,
};

/// The guest's RAM. Clones are cheap and share the mappings.
pub type GuestRam = GuestMemoryMmap<WriteWatch>;

/// The host maps a huge page only where its own address and the guest's are both multiples of this.
const HUGE_PAGE: usize = 2 << 20;

type Hook = Arc<dyn Fn(u64, usize) + Send + Sync>;

/// A vm-memory bitmap that keeps no bits and passes each write on to [`watch_writes`]' hook.
pub struct WriteWatch {
    region_start: u64,
    hook: OnceLock<Hook>,
    /// The mapping that the region lies in, with room to align it. It lives as long as the region.
    _room: MmapRegion,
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
    /// The host refused the file, or to map it.
    #[error(transparent)]
    File(#[from] io::Error),
    /// The ranges are unsorted or overlap.
    #[error(transparent)]
    Ranges(#[from] GuestRegionCollectionError),
    /// A range runs past the end of the address space.
    #[error("the range at {0:#x} does not fit in the address space")]
    Overflow(u64),
}

/// Maps zeroed anonymous memory for each `(start, length)` range.
pub fn allocate_ram(ranges: &[(GuestAddress, usize)]) -> Result<GuestRam, GuestRamError> {
    allocate(ranges, None)
}

/// As [`allocate_ram`], in a file that other processes can map. It has each byte at its guest address.
pub fn allocate_shared_ram(
    ranges: &[(GuestAddress, usize)],
) -> Result<(GuestRam, Arc<File>), GuestRamError> {
    let file = memfd_create("perfvisor-ram", MemfdFlags::CLOEXEC).map_err(io::Error::from)?;
    let file = Arc::new(File::from(file));
    file.set_len(ranges.last().map_or(0, |&(start, length)| start.0 + length as u64))?;
    Ok((allocate(ranges, Some(&file))?, file))
}

fn allocate(
    ranges: &[(GuestAddress, usize)],
    file: Option<&Arc<File>>,
) -> Result<GuestRam, GuestRamError> {
    let regions = ranges.iter().map(|&(start, length)| {
        GuestRegionMmap::new(map(start, length, file)?, start)
            .ok_or(GuestRamError::Overflow(start.0))
    });
    Ok(GuestRam::from_regions(regions.collect::<Result<_, GuestRamError>>()?)?)
}

#[allow(unsafe_code, reason = "vm-memory cannot align a mapping, or advise on one")]
fn map(
    start: GuestAddress,
    length: usize,
    file: Option<&Arc<File>>,
) -> Result<MmapRegion<WriteWatch>, GuestRamError> {
    let (protection, private) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE);
    let flags = private | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    let room = MmapRegion::<()>::build(None, length.saturating_add(HUGE_PAGE), protection, flags)?;
    let padding = (start.0 as usize).wrapping_sub(room.as_ptr().addr()) % HUGE_PAGE;
    let host = room.as_ptr().wrapping_add(padding);
    let watch = WriteWatch { region_start: start.0, hook: OnceLock::new(), _room: room };
    let mut builder = MmapRegionBuilder::new_with_bitmap(length, watch).with_mmap_prot(protection);
    if let Some(file) = file {
        let (protection, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: the range lies in the room, which is ours and which nothing uses yet.
        unsafe { mmap(host.cast(), length, protection, flags, file, start.0) }
            .map_err(io::Error::from)?;
        builder = builder.with_file_offset(FileOffset::from_arc(file.clone(), start.0));
    }
    // SAFETY: the range lies in the room, which the region keeps. The advice changes no byte, and
    // a host without huge pages refuses it.
    unsafe {
        let _ = madvise(host.cast(), length, Advice::LinuxHugepage);
        Ok(builder.with_raw_mmap_pointer(host).build()?)
    }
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
    fn host_and_guest_addresses_agree_within_a_huge_page() {
        let ranges = [(GuestAddress(0), 3 << 20), (GuestAddress(1 << 32), 5 << 20)];
        for ram in [allocate_ram(&ranges).unwrap(), allocate_shared_ram(&ranges).unwrap().0] {
            assert!(ram.iter().all(|region| region.as_ptr().addr() % HUGE_PAGE == 0));
        }
    }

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
