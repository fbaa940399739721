//! Packs the builder's registers into as few real ones as a linear scan can.
//!
//! Lanes never write each other's registers, so divergence changes nothing here.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};

use gpu_isa::{Operand, Register};

use crate::builder::Step;

/// Renumbers the registers in `code`, and returns how many it now uses.
pub fn allocate_registers(code: &mut [Step]) -> u32 {
    let mut real = HashMap::new();
    let mut in_use: BinaryHeap<Reverse<(usize, Register)>> = BinaryHeap::new();
    let mut free = BinaryHeap::new();
    for (first, last, register) in lifetimes(code) {
        // An instruction reads its sources before it writes, so it may reuse one that ends there.
        while let Some(&Reverse((end, expired))) = in_use.peek()
            && end <= first
        {
            in_use.pop();
            free.push(Reverse(expired));
        }
        let chosen = free.pop().map_or(in_use.len() as Register, |Reverse(lowest)| lowest);
        in_use.push(Reverse((last, chosen)));
        real.insert(register, chosen);
    }

    for Step { instruction, .. } in code {
        for source in instruction.sources_mut() {
            if let Operand::Register(register) = source {
                *register = real[register];
            }
        }
        if let Some(register) = instruction.destination_mut() {
            *register = real[register];
        }
    }
    (in_use.len() + free.len()) as u32
}

/// The first and the last instruction at which each register matters, in order of the first.
fn lifetimes(code: &[Step]) -> Vec<(usize, usize, Register)> {
    let mut lifetimes: BTreeMap<Register, (usize, usize)> = BTreeMap::new();
    let mut loops = Vec::new();
    for (index, &Step { instruction, .. }) in code.iter().enumerate() {
        for register in instruction.source_registers().into_iter().chain(instruction.destination())
        {
            lifetimes.entry(register).or_insert((index, index)).1 = index;
        }
        if let Some(target) = instruction.target().filter(|&target| target as usize <= index) {
            loops.push((target as usize, index));
        }
    }
    // A value from before a loop is needed again in the next round. Every variable is set before
    // the loops that use it, so this covers those that a loop carries too.
    for (first, last) in lifetimes.values_mut() {
        for &(start, end) in &loops {
            if *first < start && (start..end).contains(last) {
                *last = end;
            }
        }
    }
    let mut lifetimes: Vec<_> =
        lifetimes.into_iter().map(|(register, (first, last))| (first, last, register)).collect();
    lifetimes.sort_unstable();
    lifetimes
}
