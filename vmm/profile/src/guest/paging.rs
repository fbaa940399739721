//! Follows a guest's page tables, and changes nothing in them.

pub use executor::paging::PAGE_SIZE;
use executor::paging::entry::{ACCESSED, NO_EXECUTE, PRESENT, USER, WRITABLE};
use executor::paging::{Controls, FRAME, PageTables, is_canonical};

use super::{Memory, Paging, read_u64};

/// The start of the page that holds `address`.
pub fn page_of(address: u64) -> u64 {
    address & !(PAGE_SIZE - 1)
}

/// Whether `address` is in the lower half.
pub fn is_user_address(address: u64) -> bool {
    address >> 47 == 0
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
        Self { memory, root: if paging == Paging::Off { 0 } else { cr3 & FRAME }, paging }
    }

    pub fn page(&self, address: u64) -> Result<Page, Hole> {
        let controls = match self.paging {
            Paging::FourLevel if is_canonical(address) => Controls::four_level(self.root),
            Paging::Off => Controls { cr0: 0, cr3: 0, cr4: 0, efer: 0 },
            _ => return Err(Hole { size: 1 << 47 }),
        };
        let walk = controls.walk(self, address).map_err(|hole| Hole { size: 1 << hole.shift })?;
        Ok(Page {
            physical: page_of(walk.physical),
            is_user: walk.rights & USER != 0,
            is_writable: walk.rights & WRITABLE != 0,
            is_executable: walk.rights & NO_EXECUTE == 0,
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

    pub fn physical(&self, address: u64) -> Option<u64> {
        self.page(address).ok().map(|page| page.physical + address % PAGE_SIZE)
    }

    pub fn bytes<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.read(address, &mut bytes).then_some(bytes)
    }

    /// The 64 bits at `offset` in a structure.
    pub fn word(&self, structure: u64, offset: u64) -> Option<u64> {
        self.bytes(structure.wrapping_add(offset)).map(u64::from_le_bytes)
    }

    /// The same, unless they are null.
    pub fn pointer(&self, structure: u64, offset: u64) -> Option<u64> {
        self.word(structure, offset).filter(|&pointer| pointer != 0)
    }

    /// The 32 bits at `offset` in a structure.
    pub fn integer(&self, structure: u64, offset: u64) -> Option<u32> {
        self.bytes(structure.wrapping_add(offset)).map(u32::from_le_bytes)
    }

    /// The C string at `address`, or the start of it.
    pub fn text(&self, address: u64, longest: usize) -> Option<String> {
        let mut bytes = vec![0; longest];
        // A short string may end just before a page that is not mapped.
        (self.read(address, &mut bytes) || bytes[0] != 0).then_some(())?;
        let length = memchr::memchr(0, &bytes).unwrap_or(longest);
        Some(String::from_utf8_lossy(&bytes[..length]).into_owned())
    }

    /// Under page-table isolation, Linux keeps ring 3's top table in the page after the kernel's. This
    /// is the kernel's, if the space can be ring 3's.
    pub fn isolated_from(&self) -> Option<Self> {
        (self.root & PAGE_SIZE != 0).then(|| Self { root: self.root - PAGE_SIZE, ..*self })
    }

    /// The space in which the user code at `rip` runs. The kernel's half of an isolated pair maps it
    /// too, but not as code.
    pub fn running(&self, rip: u64) -> Self {
        let other = Self { root: self.root | PAGE_SIZE, ..*self };
        match (self.page(rip), other.page(rip)) {
            (Ok(here), Ok(there)) if !here.is_executable && here.physical == there.physical => {
                other
            }
            _ => *self,
        }
    }

    /// The last entry of the top table. It maps the kernel, so it is the same in every process.
    pub fn kernel_entry(&self) -> Option<u64> {
        let entry = read_u64(self.memory, self.root + PAGE_SIZE - 8)?;
        (entry & PRESENT != 0).then_some(entry | ACCESSED)
    }
}

impl PageTables for Space<'_> {
    type Place = ();

    fn entry(&self, address: u64, _: u8) -> Option<((), u64)> {
        read_u64(self.memory, address).map(|entry| ((), entry))
    }
}
