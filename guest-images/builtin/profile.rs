//! Counts the branches in samples, and checks them against the machine code.

use crate::lbr::{Area, Kind, MAX_DEPTH, Record};
use crate::runtime::Reserved;
use crate::workload::Symbol;

const TABLE_SIZE: usize = 2048;

#[derive(Clone, Copy)]
pub struct Edge {
    pub record: Record,
    pub count: u64,
}

pub struct Profile {
    /// A hash table with linear probing; a count of 0 marks a free slot.
    edges: [Edge; TABLE_SIZE],
    stacks_of_depth: [u64; MAX_DEPTH + 1],
}

pub static PROFILE: Reserved<Profile> = Reserved::new(Profile {
    edges: [Edge { record: Record::EMPTY, count: 0 }; _],
    stacks_of_depth: [0; _],
});

impl Profile {
    pub fn add_stacks(&mut self, samples: &[Area]) {
        for sample in samples {
            self.stacks_of_depth[sample.records().len()] += 1;
            sample.records().iter().for_each(|record| self.add(record));
        }
    }

    pub fn add(&mut self, record: &Record) {
        let first = (record.from * 31 + record.to) as usize;
        for probe in first..first + TABLE_SIZE {
            let edge = &mut self.edges[probe % TABLE_SIZE];
            if edge.count == 0 || (edge.record.from, edge.record.to) == (record.from, record.to) {
                *edge = Edge { record: *record, count: edge.count + 1 };
                return;
            }
        }
        panic!("the samples hold more branches than the program has");
    }

    pub fn samples(&self) -> u64 {
        self.stacks_of_depth.iter().sum()
    }

    pub fn median_depth(&self) -> usize {
        let (half, mut seen) = (self.samples().div_ceil(2), 0);
        let reaches_half = |stacks: &u64| {
            seen += stacks;
            seen >= half
        };
        self.stacks_of_depth.iter().position(reaches_half).unwrap_or(0)
    }

    /// Sorts the edges, hottest first. Nothing may be added afterwards.
    pub fn ranked(&mut self) -> &[Edge] {
        self.edges.sort_unstable_by_key(|edge| (!edge.count, edge.record.from, edge.record.to));
        &self.edges[..self.edges.partition_point(|edge| edge.count != 0)]
    }
}

/// Whether FROM holds a branch of the recorded kind which, if it is direct, leads to TO.
pub fn matches_code(record: &Record) -> bool {
    unsafe extern "C" {
        static image_start: u8;
        static load_end: u8;
    }
    let image = &raw const image_start as u64..&raw const load_end as u64 - 8;
    if !image.contains(&record.from) || !image.contains(&record.to) {
        return false;
    }
    // SAFETY: these bytes lie in the loaded image.
    let code = unsafe { (record.from as *const [u8; 8]).read() };
    let is_rex = code[0] & 0xF0 == 0x40;
    let relative = |length: u64, offset| Some((record.from + length).wrapping_add_signed(offset));
    let rel32 = |a, b, c, d| i64::from(i32::from_le_bytes([a, b, c, d]));
    let (kind, target) = match code[usize::from(is_rex)..] {
        [0x70..=0x7F, rel8, ..] => (Kind::Conditional, relative(2, (rel8 as i8).into())),
        [0x0F, 0x80..=0x8F, a, b, c, d, ..] => (Kind::Conditional, relative(6, rel32(a, b, c, d))),
        [0xEB, rel8, ..] => (Kind::Jump, relative(2, (rel8 as i8).into())),
        [0xE9, a, b, c, d, ..] => (Kind::Jump, relative(5, rel32(a, b, c, d))),
        [0xE8, a, b, c, d, ..] => (Kind::Call, relative(5, rel32(a, b, c, d))),
        // What the linker makes of a call through the GOT.
        [0x67, 0xE8, a, b, c, d, ..] => (Kind::Call, relative(6, rel32(a, b, c, d))),
        [0xFF, modrm, ..] if modrm >> 3 & 7 == 2 => (Kind::IndirectCall, None),
        [0xFF, modrm, ..] if modrm >> 3 & 7 == 4 => (Kind::IndirectJump, None),
        [0xC3, ..] => (Kind::Return, None),
        _ => return false,
    };
    kind == record.kind() && target.is_none_or(|target| target == record.to)
}

/// Whether each branch lies ahead of the previous one's target, in the same function.
pub fn is_unbroken(sample: &Area) -> bool {
    let function = |address| Symbol::at(address).map(|symbol| symbol.start);
    sample
        .records()
        .array_windows()
        .all(|[newer, older]| older.to <= newer.from && function(older.to) == function(newer.from))
}
