//! The pages of a file that the guest has in memory, whether or not a process has mapped them.

use super::Facts;
use crate::guest::{PAGE_SIZE, Space};

/// Where the array of `struct page` is in a kernel that does not move it.
const FIXED_VMEMMAP: u64 = 0xFFFF_EA00_0000_0000;
const SLOTS: u64 = 64;
const MOST_STEPS: usize = 16;
/// The low bits of an entry that is the XArray's own: a node, or the number of a sibling slot.
const INTERNAL: u64 = 2;

#[derive(Debug)]
pub struct PageCache {
    head: u64,
    host: u64,
    inode_number: u64,
    inode_generation: u64,
    inode_size: u64,
    shift: u64,
    slots: u64,
    flags: u64,
    mapping: u64,
    index: u64,
    up_to_date: u64,
    descriptor_size: u64,
    vmemmap_base: Option<u64>,
}

/// Tells a file from the others that have had its place in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileKey([u64; 4]);

impl PageCache {
    pub fn new(facts: &dyn Facts) -> Option<Self> {
        Some(Self {
            head: facts.offset("address_space.i_pages.xa_head")?,
            host: facts.offset("address_space.host")?,
            inode_number: facts.offset("inode.i_ino")?,
            inode_generation: facts.offset("inode.i_generation")?,
            inode_size: facts.offset("inode.i_size")?,
            shift: facts.offset("xa_node.shift")?,
            slots: facts.offset("xa_node.slots")?,
            flags: facts.offset("folio.flags")?,
            mapping: facts.offset("folio.mapping")?,
            index: facts.offset("folio.index")?,
            up_to_date: 1u64.checked_shl(facts.constant("pageflags.PG_uptodate")? as u32)?,
            descriptor_size: facts.size("page")?,
            vmemmap_base: facts.symbol("vmemmap_base"),
        })
    }

    /// `cache` is the address of an `address_space`.
    pub fn key(&self, kernel: &Space, cache: u64) -> Option<FileKey> {
        let inode = kernel.pointer(cache, self.host)?;
        let generation = kernel.integer(inode, self.inode_generation)?.into();
        let [number, size] = [self.inode_number, self.inode_size].map(|at| kernel.word(inode, at));
        Some(FileKey([cache, generation, number?, size?]))
    }

    /// The physical address of the page that holds the file's byte at `offset`.
    pub fn page(&self, kernel: &Space, cache: u64, offset: u64) -> Option<u64> {
        let index = offset / PAGE_SIZE;
        let folio = self.look_up(kernel, kernel.word(cache, self.head)?, index)?;
        let is_usable = kernel.word(folio, self.mapping)? == cache
            && kernel.word(folio, self.flags)? & self.up_to_date != 0;
        let within = index.checked_sub(kernel.word(folio, self.index)?).filter(|_| is_usable)?;
        let array = self.vmemmap_base.map_or(Some(FIXED_VMEMMAP), |at| kernel.word(at, 0))?;
        let first = folio.checked_sub(array)?.checked_div(self.descriptor_size)?;
        first.checked_add(within)?.checked_mul(PAGE_SIZE)
    }

    fn look_up(&self, kernel: &Space, mut entry: u64, index: u64) -> Option<u64> {
        // How many low bits of the index the tree has room for, and the last node.
        let (mut bits, mut node) = (0, 0);
        for _ in 0..MOST_STEPS {
            let slot = match entry & 3 {
                0 => return (entry != 0 && index.unbounded_shr(bits) == 0).then_some(entry),
                INTERNAL if entry < PAGE_SIZE => entry >> 2,
                INTERNAL => {
                    node = entry - INTERNAL;
                    let [shift] = kernel.bytes(node.wrapping_add(self.shift))?;
                    bits = bits.max(u32::from(shift) + SLOTS.ilog2());
                    index.unbounded_shr(shift.into()) % SLOTS
                }
                // A page that has been evicted, or swapped out.
                _ => return None,
            };
            entry = kernel.word(node, self.slots.wrapping_add(8 * slot))?;
        }
        None
    }
}
