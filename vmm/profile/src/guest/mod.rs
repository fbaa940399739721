//! Reading a guest from outside: its page tables, its stacks and its kernel.
//!
//! The guest may change any of it at any moment, or have made it up. Every loop here has a bound.

pub mod kallsyms;
pub mod kernel;
pub mod linux;
mod paging;
pub mod stack;

use std::ops::Range;

pub use paging::{PAGE_SIZE, Page, Space, is_user_address, page_of};

/// A guest's RAM.
pub trait Memory: Send + Sync {
    /// Fills `data` from a physical address. Returns false if that is not all RAM.
    fn read(&self, address: u64, data: &mut [u8]) -> bool;

    /// The physical addresses that are RAM.
    fn ranges(&self) -> Vec<Range<u64>>;
}

/// How a vCPU translates addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Paging {
    /// It does not.
    Off,
    /// By the four levels of long mode.
    FourLevel,
    /// By 32-bit or PAE tables, which are not followed: such a sample has its address alone.
    Legacy,
}

/// What a sample takes from a vCPU.
#[derive(Clone, Copy, Debug)]
pub struct Registers {
    /// The linear address of the next instruction.
    pub rip: u64,
    /// The general registers, in encoding order. RSP and RBP are linear addresses.
    pub gpr: [u64; 16],
    /// The linear address of the task state segment.
    pub tss: u64,
    /// The root of the page tables.
    pub cr3: u64,
    /// The kind of those tables.
    pub paging: Paging,
    /// The privilege level.
    pub ring: vpmu::Ring,
    /// Whether the code is 64-bit.
    pub is_64_bit: bool,
}

/// Reads a physical quadword.
pub fn read_u64(memory: &dyn Memory, address: u64) -> Option<u64> {
    let mut bytes = [0; 8];
    memory.read(address, &mut bytes).then(|| u64::from_le_bytes(bytes))
}
