//! The CPU states in which kernels are entered: flat protected mode, and long mode.

use anyhow::Result;
use devices::GuestRam;
use engine::bits::{cr0, cr4, efer, gpr, seg};
use engine::{CpuState, DescriptorTable, Segment};
use vm_memory::{Bytes, GuestAddress};

use crate::layout::{BOOT_GDT, BOOT_PAGE_TABLES, BOOT_STACK_TOP};

// Linux's boot protocol fixes these selectors, and Multiboot takes any.
const BOOT_CS: u16 = 0x10;
const BOOT_DS: u16 = 0x18;

const FLAT_CODE_32: u64 = 0x00CF_9B00_0000_FFFF;
const FLAT_CODE_64: u64 = 0x00AF_9B00_0000_FFFF;
const FLAT_DATA: u64 = 0x00CF_9300_0000_FFFF;

const TABLE_SIZE: u64 = 0x1000;
const TABLE_ENTRIES: u64 = 512;
const LARGE_PAGE_SIZE: u64 = 2 << 20;
const MAPPED_GIB: u64 = 4;
const PRESENT_WRITABLE: u64 = 0b11;
const LARGE_PAGE: u64 = 1 << 7;

/// 32-bit protected mode with no paging, at `rip`.
pub fn protected_mode(ram: &GuestRam, rip: u64) -> Result<CpuState> {
    flat_segments(ram, FLAT_CODE_32, rip)
}

/// 64-bit mode with the first 4 GiB mapped one to one, at `rip`.
pub fn long_mode(ram: &GuestRam, rip: u64) -> Result<CpuState> {
    let [pml4, pdpt, directories] = [0, 1, 2].map(|page| BOOT_PAGE_TABLES + page * TABLE_SIZE);
    write_table(ram, pml4, [pdpt | PRESENT_WRITABLE])?;
    let directory = |gib| (directories + gib * TABLE_SIZE) | PRESENT_WRITABLE;
    write_table(ram, pdpt, (0..MAPPED_GIB).map(directory))?;
    let page = |index| (index * LARGE_PAGE_SIZE) | LARGE_PAGE | PRESENT_WRITABLE;
    write_table(ram, directories, (0..MAPPED_GIB * TABLE_ENTRIES).map(page))?;

    let mut state = flat_segments(ram, FLAT_CODE_64, rip)?;
    state.cr0 |= cr0::PG;
    state.cr3 = pml4;
    state.cr4 = cr4::PAE;
    state.efer = efer::LME | efer::LMA;
    Ok(state)
}

fn flat_segments(ram: &GuestRam, code: u64, rip: u64) -> Result<CpuState> {
    let gdt = [0, 0, code, FLAT_DATA];
    write_table(ram, BOOT_GDT, gdt)?;
    let mut state = CpuState {
        rip,
        cr0: cr0::PE | cr0::ET,
        segments: [Segment::from_descriptor(BOOT_DS, FLAT_DATA); 6],
        gdtr: DescriptorTable { base: BOOT_GDT, limit: size_of_val(&gdt) as u16 - 1 },
        // With no IDT, a fault in the first instructions is a triple fault and is reported.
        idtr: DescriptorTable::default(),
        ..CpuState::default()
    };
    state.segments[seg::CS] = Segment::from_descriptor(BOOT_CS, code);
    state.gpr[gpr::RSP] = BOOT_STACK_TOP;
    Ok(state)
}

fn write_table(ram: &GuestRam, at: u64, entries: impl IntoIterator<Item = u64>) -> Result<()> {
    let bytes: Vec<u8> = entries.into_iter().flat_map(u64::to_le_bytes).collect();
    Ok(ram.write_slice(&bytes, GuestAddress(at))?)
}
