//! Guest RAM and the guest's page tables, as the VMM reads them for its stubs.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};

use executor::paging::entry::{ACCESSED, DIRTY, NO_EXECUTE, PRESENT, USER, WRITABLE};
use executor::paging::{Controls, FRAME, PAGE_MASK, PAGE_SHIFT, PAGE_SIZE, PageTables};
use vm_memory::bitmap::Bitmap;
use vm_memory::{
    GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion, VolatileMemory,
};
use zerocopy::IntoBytes;

/// How many pages one page table maps.
pub const TABLE_PAGES: usize = 512;
pub const TABLE_SHIFT: u32 = 21;

// A *grant* is a page's physical address with these bits, which are those of `mmap`, or zero.
pub const READ: u64 = libc::PROT_READ as u64;
pub const WRITE: u64 = libc::PROT_WRITE as u64;
pub const EXECUTE: u64 = libc::PROT_EXEC as u64;
pub const RIGHTS: u64 = READ | WRITE | EXECUTE;

/// Guest RAM, by physical address. No access may cross a page.
pub trait Ram: Send + Sync {
    /// Returns false where there is no RAM.
    fn read(&self, address: u64, bytes: &mut [u8]) -> bool;
    fn exchange(&self, address: u64, old: u64, new: u64) -> bool;
    /// Whether all of the range is RAM.
    fn holds(&self, address: u64, length: u64) -> bool;
}

impl<B: Bitmap + Send + Sync + 'static> Ram for GuestMemoryMmap<B> {
    fn read(&self, address: u64, bytes: &mut [u8]) -> bool {
        self.get_slice(GuestAddress(address), bytes.len()).map(|from| from.copy_to(bytes)).is_ok()
    }

    fn exchange(&self, address: u64, old: u64, new: u64) -> bool {
        self.get_slice(GuestAddress(address), 8).is_ok_and(|slice| {
            slice.get_atomic_ref::<AtomicU64>(0).is_ok_and(|entry| {
                entry.compare_exchange(old, new, Ordering::SeqCst, Ordering::SeqCst).is_ok()
            })
        })
    }

    fn holds(&self, address: u64, length: u64) -> bool {
        let region = self.find_region(GuestAddress(address));
        region.is_some_and(|region| address + length - 1 <= region.last_addr().0)
    }
}

/// One guest address space, from ring 3.
#[derive(Clone, Copy)]
pub struct Space<'a> {
    pub ram: &'a dyn Ram,
    pub controls: Controls,
}

impl PageTables for Space<'_> {
    type Place = u64;

    fn entry(&self, address: u64, _: u8) -> Option<(u64, u64)> {
        let mut entry = 0u64;
        self.ram.read(address, entry.as_mut_bytes()).then_some((address, entry))
    }
}

/// Shows a walk a last-level entry that allows everything, and notes where the real one is.
struct UpperLevels<'a> {
    space: Space<'a>,
    levels: Cell<u8>,
}

impl PageTables for UpperLevels<'_> {
    type Place = u64;

    fn entry(&self, address: u64, size: u8) -> Option<(u64, u64)> {
        match self.levels.replace(self.levels.get() + 1) {
            3 => Some((address, PRESENT | WRITABLE | USER | ACCESSED | DIRTY)),
            _ => self.space.entry(address, size),
        }
    }
}

/// What an entry lets a stub do with no further exit. The accessed and dirty bits must be set first.
#[inline]
fn grant(entry: u64, reserved: u64) -> u64 {
    let has = |bits: u64| entry & bits == bits;
    let rights =
        READ | (u64::from(has(WRITABLE | DIRTY)) * WRITE) | (u64::from(!has(NO_EXECUTE)) * EXECUTE);
    if has(PRESENT | USER | ACCESSED) && entry & reserved == 0 { entry & FRAME | rights } else { 0 }
}

impl Space<'_> {
    /// The most that may be granted for each page of the table that maps `linear`. They need not be RAM.
    pub fn allowed_in_table(&self, linear: u64, grants: &mut [u64; TABLE_PAGES]) {
        let upper = UpperLevels { space: *self, levels: Cell::new(0) };
        let Ok(walk) = self.controls.walk(&upper, linear >> TABLE_SHIFT << TABLE_SHIFT) else {
            return grants.fill(0);
        };
        let first = grant(walk.physical | walk.rights | PRESENT, 0);
        match walk.entries[3] {
            _ if first == 0 => grants.fill(0),
            None => (0..).zip(grants).for_each(|(n, grant)| *grant = first + n * PAGE_SIZE),
            Some((table, _)) if self.ram.read(table, grants.as_mut_bytes()) => {
                let (inherited, reserved) = (FRAME | first & RIGHTS, self.controls.reserved_bits());
                grants.iter_mut().for_each(|entry| *entry = grant(*entry, reserved) & inherited);
            }
            Some(_) => grants.fill(0),
        }
    }

    /// Whether the guest has any page in the gibibyte at `linear`.
    pub fn uses_gibibyte(&self, linear: u64) -> bool {
        !self.controls.walk(self, linear).is_err_and(|hole| hole.shift >= 30)
    }

    /// Reads bytes that lie in one page, if ring 3 has that.
    pub fn peek<const N: usize>(&self, linear: u64) -> Option<[u8; N]> {
        let (walk, mut bytes) = (self.controls.walk(self, linear).ok()?, [0; N]);
        let fits = (linear & PAGE_MASK) + N as u64 <= PAGE_SIZE && walk.rights & USER != 0;
        (fits && self.ram.read(walk.physical, &mut bytes)).then_some(bytes)
    }
}

/// The page frame number in a grant.
pub fn frame_of(grant: u64) -> u64 {
    grant >> PAGE_SHIFT
}
