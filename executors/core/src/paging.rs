//! The page walk, for 32-bit, PAE and 4-level paging (SDM Vol. 3A, "Paging").

use crate::CpuState;
use crate::bits::{cr0, cr4, efer};

/// The size of the smallest page, as a shift.
pub const PAGE_SHIFT: u32 = 12;
/// The size of the smallest page.
pub const PAGE_SIZE: u64 = 1 << PAGE_SHIFT;
/// The bits of an address that lie within a page.
pub const PAGE_MASK: u64 = PAGE_SIZE - 1;
/// MAXPHYADDR, as CPUID reports it.
pub const PHYSICAL_BITS: u32 = cpuid::PHYSICAL_ADDRESS_BITS;
/// The bits of CR3 or of an entry that hold a physical address.
pub const FRAME: u64 = ((1 << PHYSICAL_BITS) - 1) & !PAGE_MASK;
const ABOVE_PHYSICAL: u64 = (1 << 52) - (1 << PHYSICAL_BITS);

/// Bits of a page-table entry.
#[allow(missing_docs, reason = "the manual defines each bit")]
pub mod entry {
    pub const PRESENT: u64 = 1 << 0;
    pub const WRITABLE: u64 = 1 << 1;
    pub const USER: u64 = 1 << 2;
    pub const ACCESSED: u64 = 1 << 5;
    pub const DIRTY: u64 = 1 << 6;
    pub const LARGE: u64 = 1 << 7;
    pub const GLOBAL: u64 = 1 << 8;
    pub const LARGE_PAT: u64 = 1 << 12;
    pub const NO_EXECUTE: u64 = 1 << 63;
}
use entry::*;

/// Whether `address` is canonical for 48-bit linear addresses.
#[inline]
pub fn is_canonical(address: u64) -> bool {
    ((address as i64) << 16 >> 16) as u64 == address
}

/// Guest memory, as a walk reads it.
pub trait PageTables {
    /// Where an entry lies, in whatever form its reader can use again.
    type Place: Copy;

    /// The entry of `size` bytes at physical `address`, if that is RAM.
    fn entry(&self, address: u64, size: u8) -> Option<(Self::Place, u64)>;
}

/// The registers that decide what a walk gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the manual defines each register")]
pub struct Controls {
    pub cr0: u64,
    pub cr3: u64,
    pub cr4: u64,
    pub efer: u64,
}

/// The result of a walk, before permissions are checked.
pub struct Walk<Place> {
    /// The physical address.
    pub physical: u64,
    /// The size of the page that maps it, as a shift.
    pub page_shift: u32,
    /// WRITABLE and USER if every level has them; NO_EXECUTE if any has; the leaf's ACCESSED,
    /// DIRTY and GLOBAL.
    pub rights: u64,
    /// The entries that were used, and their values. The leaf is last.
    pub entries: [Option<(Place, u64)>; 4],
    /// The size of each, in bytes.
    pub entry_size: u8,
}

/// A walk that found no page.
#[derive(Clone, Copy, Debug)]
pub struct Hole {
    /// The size of the aligned range that the last entry stands for, as a shift.
    pub shift: u32,
    /// That entry was present, with a reserved bit set.
    pub is_reserved: bool,
}

impl Controls {
    /// Those of a core.
    #[inline]
    pub fn of(state: &CpuState) -> Self {
        Self { cr0: state.cr0, cr3: state.cr3, cr4: state.cr4, efer: state.efer }
    }

    /// Those of long mode, with the top table at `root`.
    pub fn four_level(root: u64) -> Self {
        Self { cr0: cr0::PG, cr3: root, cr4: cr4::PAE, efer: efer::LMA | efer::NXE }
    }

    /// The bits that no present entry may have.
    #[inline]
    pub fn reserved_bits(&self) -> u64 {
        ABOVE_PHYSICAL | if self.efer & efer::NXE == 0 { NO_EXECUTE } else { 0 }
    }

    /// Follows the tables for `linear`, and changes nothing in them.
    #[inline]
    pub fn walk<T: PageTables>(&self, tables: &T, linear: u64) -> Result<Walk<T::Place>, Hole> {
        let absent = |shift| Hole { shift, is_reserved: false };
        let mut walk = Walk {
            physical: linear,
            page_shift: PAGE_SHIFT,
            rights: WRITABLE | USER,
            entries: [None; 4],
            entry_size: 8,
        };
        if self.cr0 & cr0::PG == 0 {
            walk.rights |= ACCESSED | DIRTY;
            return Ok(walk);
        }
        let (mut table, shifts): (u64, &[u32]) = if self.efer & efer::LMA != 0 {
            (self.cr3 & FRAME, &[39, 30, 21, 12])
        } else if self.cr4 & cr4::PAE != 0 {
            // The four PDPTEs carry no rights and no accessed bit.
            let at = (self.cr3 & 0xFFFF_FFE0) + 8 * (linear >> 30 & 3);
            let pdpte = tables.entry(at, 8).map_or(0, |(_, pdpte)| pdpte);
            if pdpte & PRESENT == 0 {
                return Err(absent(30));
            }
            (pdpte & FRAME, &[21, 12])
        } else {
            walk.entry_size = 4;
            (self.cr3 & 0xFFFF_F000, &[22, 12])
        };
        let size = u64::from(walk.entry_size);
        let reserved = self.reserved_bits();
        for (level, &shift) in shifts.iter().enumerate() {
            let offset = (linear >> shift).wrapping_mul(size) & PAGE_MASK;
            let found = tables.entry(table + offset, walk.entry_size);
            let (place, entry) =
                found.filter(|(_, entry)| entry & PRESENT != 0).ok_or(absent(shift))?;
            let large_pages = shift > PAGE_SHIFT && (size == 8 || self.cr4 & cr4::PSE != 0);
            let leaf = shift == PAGE_SHIFT || large_pages && entry & LARGE != 0;
            let within = (1 << shift) - 1;
            let misaligned = leaf && (shift == 39 || entry & FRAME & within & !LARGE_PAT != 0);
            if entry & reserved != 0 || misaligned {
                return Err(Hole { shift, is_reserved: true });
            }
            walk.entries[level] = Some((place, entry));
            walk.rights =
                walk.rights & entry & (WRITABLE | USER) | (walk.rights | entry) & NO_EXECUTE;
            table = entry & FRAME;
            if leaf {
                walk.rights |= entry & (ACCESSED | DIRTY | GLOBAL);
                walk.physical = table & !within | linear & within;
                walk.page_shift = shift;
                break;
            }
        }
        Ok(walk)
    }
}

impl<Place: Copy> Walk<Place> {
    /// Sets the accessed bits and perhaps the dirty one, through an atomic `exchange` of a place's
    /// old value for a new one. Fails if an entry has changed since the walk.
    #[inline]
    pub fn set_accessed(
        &mut self,
        dirty: bool,
        exchange: impl Fn(Place, u64, u64) -> bool,
    ) -> bool {
        let mut bits = if dirty { ACCESSED | DIRTY } else { ACCESSED };
        for (place, entry) in self.entries.iter_mut().rev().flatten() {
            let old = std::mem::replace(entry, *entry | bits);
            if old != *entry && !exchange(*place, old, *entry) {
                return false;
            }
            bits = ACCESSED;
        }
        true
    }
}
