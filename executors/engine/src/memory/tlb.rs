//! The software TLB: direct-mapped tables from linear pages to host memory and to decoded code.
//!
//! A tag is what moves its page to page 1, so an address hits if adding the tag puts it there.
//! The slot is chosen by one end of an access and the tag tested against the other, so one that
//! crosses a page misses at no extra cost. Translated code reads these tables.
//!
//! The host predicts the test of the tag. So a host address takes only the low 16 bits of the guest's:
//! on a wrong path too, it lies in the slot's last page, or under 64 KiB if there has been none.
#![allow(unsafe_code, reason = "a hit yields a pointer into guest RAM")]

use std::alloc::{Layout, handle_alloc_error};
use std::ops::{Deref, DerefMut};

use rustc_hash::FxHashSet;
use vm_memory::MmapRegion;

use super::ram::HostPtr;
use super::{Access, PAGE_MASK, PAGE_SHIFT, PAGE_SIZE, Privilege};
use crate::translate::Frame;

/// Sixteen bits of the page number choose a slot. Only slots in use are ever resident or swept.
const SLOTS: usize = 1 << 16;

/// The tables of one privilege level.
#[repr(C)]
pub(crate) struct Bank {
    pub read_tag: [u64; SLOTS],
    pub write_tag: [u64; SLOTS],
    /// Added to the low 16 bits of a linear address that hit, gives the host's address.
    pub host_base: [u64; SLOTS],
    /// Added to a page's linear address, gives its number in the code cache: see [`is_code_page`].
    pub code_offset: [u64; SLOTS],
}

/// The privilege level that each bank serves.
pub(crate) const BANKS: [Privilege; 3] =
    [Privilege::Supervisor, Privilege::User, Privilege::UserAccess];

/// One allocation, so that translated code reaches all of it from one register.
#[repr(C)]
pub(crate) struct Tables {
    pub frame: Frame,
    pub banks: [Bank; BANKS.len()],
}

/// [`Tables`] in a mapping of their own, of which only the pages in use become resident. The
/// allocator would write every byte, to zero a block with their alignment.
struct LazyTables(MmapRegion);

impl LazyTables {
    fn new() -> Self {
        let region = MmapRegion::new(size_of::<Tables>());
        Self(region.unwrap_or_else(|_| handle_alloc_error(Layout::new::<Tables>())))
    }
}

impl Deref for LazyTables {
    type Target = Tables;

    #[inline(always)]
    fn deref(&self) -> &Tables {
        // SAFETY: the mapping is ours alone, page-aligned and large enough. The tables hold only
        // integers, so the zeros that it starts with are valid.
        unsafe { &*self.0.as_ptr().cast() }
    }
}

impl DerefMut for LazyTables {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Tables {
        // SAFETY: as in `deref`.
        unsafe { &mut *self.0.as_ptr().cast() }
    }
}

impl Bank {
    #[inline(always)]
    fn host_page(&self, slot: usize) -> u64 {
        self.host_base[slot].wrapping_add(u64::from((slot << PAGE_SHIFT) as u16))
    }

    fn clear(&mut self, slot: u16) {
        if self.code_offset[usize::from(slot)] != 0 {
            self.code_offset[usize::from(slot)] = 0;
        }
        for tags in [&mut self.read_tag, &mut self.write_tag] {
            // Looking first keeps untouched parts of the tables out of memory.
            if tags[usize::from(slot)] != empty_tag(slot) {
                tags[usize::from(slot)] = empty_tag(slot);
            }
        }
    }
}

/// Pages that share a slot lie a multiple of this apart.
pub(crate) const CODE_PAGES: u64 = SLOTS as u64 * PAGE_SIZE;
/// One of these bits is set in each code page's number.
pub(crate) const CODE_PAGE_MARK: u64 = 3;

/// Whether a look-up in `code_offset` hit. Another page's entry gives a number that is too large,
/// and an empty one gives a number without the mark, so the table needs no tags.
#[inline(always)]
fn is_code_page(number: u64) -> bool {
    number < CODE_PAGES && number & CODE_PAGE_MARK != 0
}

const fn tag_of(page: u64) -> u64 {
    PAGE_SIZE.wrapping_sub(page)
}

/// Zero is the tag of page 1, which can only be looked up in the first three slots.
const fn empty_tag(slot: u16) -> u64 {
    if slot < 3 { tag_of(4 * PAGE_SIZE) } else { 0 }
}

#[inline(always)]
fn slot_of(address: u64) -> u16 {
    (address >> PAGE_SHIFT) as u16
}

#[inline(always)]
pub(crate) fn bank_of(privilege: Privilege) -> usize {
    match privilege {
        Privilege::Supervisor | Privilege::Implicit => 0,
        Privilege::User => 1,
        Privilege::UserAccess => 2,
    }
}

/// A translated page, as the TLB needs to know it.
#[derive(Clone, Copy)]
pub(crate) struct Source {
    pub linear: u64,
    pub privilege: Privilege,
    pub global: bool,
    /// The size of the page that maps it, as a shift.
    pub page_shift: u32,
}

pub(crate) struct Tlb {
    tables: LazyTables,
    /// The (bank, slot) of entries that a CR3 write drops, and of those that it keeps.
    local: Vec<(u8, u16)>,
    global: Vec<(u8, u16)>,
    executable: Vec<(u8, u16)>,
    /// The large pages with pieces in the tables, as (shift, number): INVLPG drops all pieces.
    large_pages: FxHashSet<(u32, u64)>,
    /// For each bank and page frame, the only slot that may map it for writing.
    write_slot: [Vec<u16>; BANKS.len()],
}

impl Tlb {
    pub fn new(frames: usize) -> Self {
        let mut tables = LazyTables::new();
        for bank in &mut tables.banks {
            (0..3).for_each(|slot| bank.clear(slot));
        }
        Self {
            tables,
            local: Vec::new(),
            global: Vec::new(),
            executable: Vec::new(),
            large_pages: FxHashSet::default(),
            write_slot: BANKS.map(|_| vec![0; frames]),
        }
    }

    #[inline(always)]
    pub fn tables(&mut self) -> &mut Tables {
        &mut self.tables
    }

    /// Where `length` bytes at `linear` lie, if they are in one cached page. `length` is 1 to 4096.
    #[inline(always)]
    pub fn data(
        &self,
        linear: u64,
        length: usize,
        access: Access,
        privilege: Privilege,
    ) -> Option<HostPtr> {
        let bank = &self.tables.banks[bank_of(privilege)];
        let slot =
            usize::from(slot_of(linear.wrapping_add((length as u64).wrapping_sub(1) & PAGE_MASK)));
        let tag = if access == Access::Write { bank.write_tag[slot] } else { bank.read_tag[slot] };
        (linear.wrapping_add(tag) >> PAGE_SHIFT == 1).then(|| {
            // SAFETY: `insert_data` set this tag and this base together, from a `HostPtr`.
            unsafe { HostPtr::from_address(bank.host_page(slot) + (linear & PAGE_MASK)) }
        })
    }

    /// The code cache's number for the page of `linear`, if that is cached.
    #[inline(always)]
    pub fn code_page(&self, linear: u64, privilege: Privilege) -> Option<u64> {
        let offset =
            self.tables.banks[bank_of(privilege)].code_offset[usize::from(slot_of(linear))];
        Some((linear & !PAGE_MASK).wrapping_add(offset)).filter(|&number| is_code_page(number))
    }

    /// Caches the page of `source.linear`, which `host` points into, as page frame `frame`.
    pub fn insert_data(&mut self, source: Source, host: HostPtr, frame: u64, writable: bool) {
        let (index, slot) = self.track(source);
        let page = source.linear & !PAGE_MASK;
        let host_page = host.address() & !PAGE_MASK;
        if writable {
            self.write_protect_in(index, frame, host_page);
            self.write_slot[index][frame as usize] = slot;
        }
        let (bank, at) = (&mut self.tables.banks[index], usize::from(slot));
        bank.read_tag[at] = tag_of(page);
        bank.write_tag[at] = if writable { tag_of(page) } else { empty_tag(slot) };
        bank.host_base[at] = host_page.wrapping_sub(u64::from(page as u16));
    }

    /// Caches the page of `source.linear` as the code cache's page `number`.
    pub fn insert_code(&mut self, source: Source, number: u64) {
        assert!(is_code_page(number));
        if self.executable.len() >= SLOTS {
            self.flush_code();
        }
        let (index, slot) = self.track(source);
        self.executable.push((index as u8, slot));
        let page = source.linear & !PAGE_MASK;
        self.tables.banks[index].code_offset[usize::from(slot)] = number.wrapping_sub(page);
    }

    /// Remembers an entry that is about to be made, for the flushes.
    fn track(&mut self, source: Source) -> (usize, u16) {
        if self.local.len().max(self.global.len()).max(self.large_pages.len()) >= 2 * SLOTS {
            self.flush_all();
        }
        let (index, slot) = (bank_of(source.privilege), slot_of(source.linear));
        if source.global { &mut self.global } else { &mut self.local }.push((index as u8, slot));
        if source.page_shift > PAGE_SHIFT {
            self.large_pages.insert((source.page_shift, source.linear >> source.page_shift));
        }
        (index, slot)
    }

    /// Sends later writes to page frame `frame`, which lies at `host`, down the slow path.
    pub fn write_protect(&mut self, frame: u64, host: HostPtr) {
        (0..BANKS.len())
            .for_each(|index| self.write_protect_in(index, frame, host.address() & !PAGE_MASK));
    }

    fn write_protect_in(&mut self, index: usize, frame: u64, host_page: u64) {
        let slot = self.write_slot[index][frame as usize];
        let (bank, at) = (&mut self.tables.banks[index], usize::from(slot));
        if bank.host_page(at) == host_page {
            bank.write_tag[at] = empty_tag(slot);
        }
    }

    /// INVLPG.
    pub fn flush_page(&mut self, linear: u64) {
        self.tables.frame.drop_shortcuts();
        let mut shift = PAGE_SHIFT;
        for large in [21, 22, 30] {
            if self.large_pages.remove(&(large, linear >> large)) {
                shift = large;
            }
        }
        if shift == 30 {
            return self.flush_all();
        }
        let first = slot_of(linear >> shift << shift);
        for bank in self.tables.banks.iter_mut() {
            (0..1 << (shift - PAGE_SHIFT)).for_each(|piece| bank.clear(first + piece));
        }
    }

    /// Drops what a write to CR3 drops.
    pub fn flush_local(&mut self) {
        self.tables.frame.drop_shortcuts();
        for (index, slot) in self.local.drain(..) {
            self.tables.banks[usize::from(index)].clear(slot);
        }
    }

    pub fn flush_all(&mut self) {
        self.local.append(&mut self.global);
        self.flush_local();
        self.executable.clear();
        self.large_pages.clear();
    }

    /// Drops the entries that lead to decoded code.
    pub fn flush_code(&mut self) {
        self.tables.frame.drop_shortcuts();
        for (index, slot) in self.executable.drain(..) {
            self.tables.banks[usize::from(index)].code_offset[usize::from(slot)] = 0;
        }
    }
}
