//! What a process has mapped at an address, by the kernel's own account: the maple tree of Linux 6.1 on.
//!
//! Page tables show only the pages that the process has touched since it was forked.

use std::ops::Range;

use super::Facts;
use crate::guest::{PAGE_SIZE, Space};

const VM_EXEC: u64 = 4;
const TALLEST_TREE: usize = 16;
/// A node has this size and alignment, so a pointer to it has room for the node's type.
const NODE_SIZE: usize = 256;
const LEAF: u64 = 1;
const BRANCH: u64 = 2;
const BRANCH_WITH_GAPS: u64 = 3;

/// A mapping, or the gap between two.
pub struct Area {
    pub range: Range<u64>,
    pub code: Option<Code>,
}

pub enum Code {
    /// The address of the file's `address_space`, and the offset in it at which the area starts.
    File {
        cache: u64,
        offset: u64,
    },
    Vdso,
    Anonymous,
}

#[derive(Debug)]
pub struct Mappings {
    root: u64,
    vdso: u64,
    start_stack: u64,
    start: u64,
    end: u64,
    flags: u64,
    file: u64,
    page_offset: u64,
    cache: u64,
}

impl Mappings {
    pub fn new(facts: &dyn Facts) -> Option<Self> {
        Some(Self {
            root: facts.offset("mm_struct.mm_mt.ma_root")?,
            vdso: facts.offset("mm_struct.context.vdso")?,
            start_stack: facts.offset("mm_struct.start_stack")?,
            start: facts.offset("vm_area_struct.vm_start")?,
            end: facts.offset("vm_area_struct.vm_end")?,
            flags: facts.offset("vm_area_struct.vm_flags")?,
            file: facts.offset("vm_area_struct.vm_file")?,
            page_offset: facts.offset("vm_area_struct.vm_pgoff")?,
            cache: facts.offset("file.f_mapping")?,
        })
    }

    /// Where the first thread's stack began. Its arguments and environment lie above.
    pub fn start_of_stack(&self, kernel: &Space, mm: u64) -> Option<u64> {
        kernel.word(mm, self.start_stack)
    }

    /// The area that holds `address`.
    pub fn area(&self, kernel: &Space, mm: u64, address: u64) -> Option<Area> {
        let (range, vma) = look_up(kernel, kernel.word(mm, self.root)?, address)?;
        if vma == 0 || kernel.word(vma, self.flags)? & VM_EXEC == 0 {
            return Some(Area { range, code: None });
        }
        let range = kernel.word(vma, self.start)?..kernel.word(vma, self.end)?;
        let code = match kernel.pointer(vma, self.file) {
            Some(file) => Code::File {
                cache: kernel.pointer(file, self.cache)?,
                offset: kernel.word(vma, self.page_offset)?.wrapping_mul(PAGE_SIZE),
            },
            None if kernel.word(mm, self.vdso) == Some(range.start) => Code::Vdso,
            None => Code::Anonymous,
        };
        range.contains(&address).then_some(Area { range, code: Some(code) })
    }
}

/// The range around `index`, and what is stored for it. A node is a word for its parent, the last index
/// of each slot but the last, and then the slots.
fn look_up(kernel: &Space, mut node: u64, index: u64) -> Option<(Range<u64>, u64)> {
    let (mut first, mut last) = (0, u64::MAX);
    for _ in 0..TALLEST_TREE {
        let kind = node >> 3 & 0xF;
        let count = match kind {
            LEAF | BRANCH => 16,
            BRANCH_WITH_GAPS => 10,
            _ => return None,
        };
        let bytes: [u8; NODE_SIZE] = kernel.bytes(node & !(NODE_SIZE as u64 - 1))?;
        let word = |at: usize| u64::from_le_bytes(bytes.as_chunks().0[at]);
        let mut slot = 0;
        while slot < count - 1 {
            let pivot = word(1 + slot);
            if pivot >= index {
                last = pivot;
                break;
            }
            (first, slot) = (pivot + 1, slot + 1);
        }
        node = word(count + slot);
        if kind == LEAF {
            return Some((first..last.saturating_add(1), node));
        }
    }
    None
}
