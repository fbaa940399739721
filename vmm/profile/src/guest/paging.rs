//! Follows a guest's page tables, and changes nothing in them.

use super::{Memory, Paging, read_u64};

pub const PAGE_SIZE: u64 = 4096;

const P: u64 = 1 << 0;
const RW: u64 = 1 << 1;
const US: u64 = 1 << 2;
const PS: u64 = 1 << 7;
const XD: u64 = 1 << 63;
const ADDRESS: u64 = 0x000F_FFFF_FFFF_F000;
const ENTRIES: u64 = 512;
/// The lowest address bit that indexes each level, from the PML4 down.
const LEVEL_SHIFTS: [u32; 4] = [39, 30, 21, 12];

/// The start of the page that holds `address`.
pub fn page_of(address: u64) -> u64 {
    address & !(PAGE_SIZE - 1)
}

/// 4 KiB of a mapping.
#[derive(Clone, Copy, Debug)]
pub struct Page {
    pub physical: u64,
    pub is_user: bool,
    pub is_writable: bool,
    pub is_executable: bool,
}

/// An aligned range of addresses with nothing mapped in it.
#[derive(Clone, Copy, Debug)]
pub struct Hole {
    pub size: u64,
}

/// One address space.
#[derive(Clone, Copy)]
pub struct Space<'a> {
    pub memory: &'a dyn Memory,
    /// The physical address of the top table, which is also the space's name.
    pub root: u64,
    paging: Paging,
}

impl<'a> Space<'a> {
    pub fn new(memory: &'a dyn Memory, paging: Paging, cr3: u64) -> Self {
        Self { memory, root: if paging == Paging::Off { 0 } else { cr3 & ADDRESS }, paging }
    }

    pub fn page(&self, address: u64) -> Result<Page, Hole> {
        let is_canonical = (address as i64) << 16 >> 16 == address as i64;
        let (mut table, mut allowed, mut forbidden) = (self.root, US | RW, 0);
        match self.paging {
            Paging::FourLevel if is_canonical => {}
            Paging::Off => {
                let physical = page_of(address);
                return Ok(Page {
                    physical,
                    is_user: true,
                    is_writable: true,
                    is_executable: true,
                });
            }
            _ => return Err(Hole { size: 1 << 47 }),
        }
        for shift in LEVEL_SHIFTS {
            let (size, index) = (1 << shift, (address >> shift) % ENTRIES);
            let entry = read_u64(self.memory, table + 8 * index).filter(|entry| entry & P != 0);
            let entry = entry.ok_or(Hole { size })?;
            (table, allowed, forbidden) = (entry & ADDRESS, allowed & entry, forbidden | entry);
            if entry & PS != 0 {
                table = table & !(size - 1) | page_of(address % size);
                break;
            }
        }
        Ok(Page {
            physical: table,
            is_user: allowed & US != 0,
            is_writable: allowed & RW != 0,
            is_executable: forbidden & XD == 0,
        })
    }

    /// Fills `data` from a linear address. Returns false if that is not all mapped to RAM.
    pub fn read(&self, mut address: u64, mut data: &mut [u8]) -> bool {
        while !data.is_empty() {
            let offset = address % PAGE_SIZE;
            let (part, rest) = data.split_at_mut(data.len().min((PAGE_SIZE - offset) as usize));
            if !self.page(address).is_ok_and(|page| self.memory.read(page.physical + offset, part))
            {
                return false;
            }
            (address, data) = (address.wrapping_add(part.len() as u64), rest);
        }
        true
    }

    /// The last entry of the top table. It maps the kernel, so it is the same in every process.
    pub fn kernel_entry(&self) -> Option<u64> {
        const ACCESSED: u64 = 1 << 5;
        let entry = read_u64(self.memory, self.root + 8 * (ENTRIES - 1))?;
        (entry & P != 0).then_some(entry | ACCESSED)
    }
}
