//! Each processor's descriptor tables and stacks.

use core::arch::asm;

use crate::runtime::Reserved;
use crate::{sampler, trap};

pub const MAX_CPUS: usize = 16;

pub const KERNEL_CODE: u16 = 0x08;
pub const KERNEL_DATA: u16 = 0x10;
const TSS: u16 = 0x18;
/// These are Linux's, without which ring 3 could not run in a host process.
pub const USER_DATA: u16 = 0x28 | 3;
pub const USER_CODE: u16 = 0x30 | 3;

pub const KERNEL_CODE_DESCRIPTOR: u64 = 0x00AF_9B00_0000_FFFF;
pub const KERNEL_DATA_DESCRIPTOR: u64 = 0x00CF_9300_0000_FFFF;
const USER_DATA_DESCRIPTOR: u64 = 0x00CF_F300_0000_FFFF;
const USER_CODE_DESCRIPTOR: u64 = 0x00AF_FB00_0000_FFFF;

const NMI: usize = 2;
const BREAKPOINT: usize = 3;
const GENERAL_PROTECTION: usize = 13;

#[repr(C, align(16))]
pub struct Stack([u8; 16 * 1024]);

impl Stack {
    const fn new() -> Self {
        Self([0; _])
    }

    pub fn top(&mut self) -> u64 {
        self.0.as_mut_ptr_range().end as u64
    }
}

#[repr(C, packed(4))]
pub struct TaskStateSegment {
    reserved: u32,
    pub rsp0: u64,
    unused: [u64; 3],
    ist1: u64,
    rest: [u16; 30],
}

#[repr(C, packed(2))]
struct TablePointer(u16, u64);

/// What belongs to one processor.
pub struct Processor {
    pub tss: TaskStateSegment,
    pub user_stacks: [Stack; 2],
    nmi_stack: Stack,
    gdt: [u64; 7],
    idt: [u128; trap::VECTORS],
}

static PROCESSORS: [Reserved<Processor>; MAX_CPUS] = [const {
    Reserved::new(Processor {
        tss: TaskStateSegment { reserved: 0, rsp0: 0, unused: [0; _], ist1: 0, rest: [0; _] },
        user_stacks: [Stack::new(), Stack::new()],
        nmi_stack: Stack::new(),
        gdt: [0; _],
        idt: [0; _],
    })
}; MAX_CPUS];

/// Fills in the tables of the processor that calls it, and loads them.
pub fn load(index: usize) -> &'static mut Processor {
    const AVAILABLE_TSS: u64 = 0x89 << 40;
    let cpu = PROCESSORS[index].take();
    cpu.tss.ist1 = cpu.nmi_stack.top();
    let tss = &raw const cpu.tss as u64;
    let tss_limit = size_of::<TaskStateSegment>() as u64 - 1;
    cpu.gdt = [
        0,
        KERNEL_CODE_DESCRIPTOR,
        KERNEL_DATA_DESCRIPTOR,
        tss_limit | (tss & 0xFF_FFFF) << 16 | AVAILABLE_TSS | (tss >> 24) << 56,
        0,
        USER_DATA_DESCRIPTOR,
        USER_CODE_DESCRIPTOR,
    ];
    for (vector, gate) in cpu.idt.iter_mut().enumerate() {
        *gate = match vector {
            NMI => interrupt_gate(sampler::pmi_entry as *const (), 0, 1),
            GENERAL_PROTECTION => interrupt_gate(trap::general_protection as *const (), 0, 0),
            BREAKPOINT => interrupt_gate(trap::task_yielded as *const (), 3, 0),
            _ => interrupt_gate(trap::fatal_entry(vector), 0, 0),
        };
    }
    let gdtr = TablePointer(size_of_val(&cpu.gdt) as u16 - 1, cpu.gdt.as_ptr() as u64);
    let idtr = TablePointer(size_of_val(&cpu.idt) as u16 - 1, cpu.idt.as_ptr() as u64);
    // SAFETY: the tables are static, and the kernel's selectors keep their meaning.
    unsafe {
        asm!("lgdt [{}]", "lidt [{}]", "ltr {:x}", in(reg) &gdtr, in(reg) &idtr, in(reg) TSS);
    }
    cpu
}

fn interrupt_gate(handler: *const (), dpl: u128, ist: u128) -> u128 {
    const PRESENT_INTERRUPT_GATE: u128 = 0x8E << 40;
    let offset = handler as u128;
    let attributes = PRESENT_INTERRUPT_GATE | dpl << 45 | ist << 32;
    offset & 0xFFFF | u128::from(KERNEL_CODE) << 16 | attributes | (offset >> 16) << 48
}
