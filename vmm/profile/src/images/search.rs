//! Searches an address space for the ELF header of the file that is mapped at some page.

use crate::elf::{Header, MAGIC};
use crate::guest::{PAGE_SIZE, Space};

/// What reading a whole header counts as.
const HEADER_COST: u32 = 16;
/// No file has its code further than this from its header.
const LARGEST_IMAGE: u64 = 2 << 30;

/// How many more page-table look-ups may be made.
pub struct Allowance(pub u32);

impl Allowance {
    pub fn take(&mut self, cost: u32) -> bool {
        let had_any = self.0 != 0;
        self.0 = self.0.saturating_sub(cost);
        had_any
    }

    pub fn take_all(&mut self) -> bool {
        self.take(u32::MAX)
    }
}

/// A header, and the linear address at which it is mapped.
pub struct Found {
    pub base: u64,
    pub header: Header,
}

impl Found {
    /// The linked address that goes with a linear one.
    pub fn linked(&self, address: u64) -> u64 {
        address.wrapping_sub(self.base).wrapping_add(self.header.base)
    }

    /// The linear address that goes with a linked one.
    pub fn linear(&self, address: u64) -> u64 {
        address.wrapping_sub(self.header.base).wrapping_add(self.base)
    }
}

/// The header that says it has code at `page`: one at a `likely` base, or the nearest below.
pub fn header_of(
    space: &Space,
    page: u64,
    likely: &[u64],
    allowance: &mut Allowance,
) -> Option<Found> {
    let covering = |base, allowance: &mut Allowance| {
        header_at(space, base, allowance)
            .filter(|found| found.header.segment(found.linked(page)).is_some())
    };
    if let Some(found) = likely.iter().find_map(|&base| covering(base, allowance)) {
        return Some(found);
    }
    let mut base = page;
    while page - base < LARGEST_IMAGE && allowance.take(1) {
        match space.page(base) {
            Ok(mapped) if mapped.is_writable => {}
            Ok(_) => {
                if let found @ Some(_) = covering(base, allowance) {
                    return found;
                }
            }
            Err(hole) => base -= base % hole.size,
        }
        base = base.checked_sub(PAGE_SIZE)?;
    }
    None
}

fn header_at(space: &Space, base: u64, allowance: &mut Allowance) -> Option<Found> {
    let mut magic = [0; MAGIC.len()];
    (space.read(base, &mut magic) && magic == MAGIC && allowance.take(HEADER_COST)).then_some(())?;
    let mut first_page = vec![0; PAGE_SIZE as usize];
    space.read(base, &mut first_page).then_some(())?;
    Some(Found { base, header: Header::parse(&first_page[..])? })
}
