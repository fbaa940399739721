//! Single instructions, and the registers they reach.
//!
//! The wrappers are safe functions because this kernel only aims them at the PMU, the APIC and
//! the console, none of which can touch memory.

use core::arch::asm;
pub use core::arch::x86_64::__cpuid_count as cpuid;

/// MSR numbers, named as in the Intel SDM without `IA32_`.
pub mod msr {
    pub const APIC_BASE: u32 = 0x1B;
    pub const PERFEVTSEL0: u32 = 0x186;
    pub const DEBUGCTL: u32 = 0x1D9;
    pub const FIXED_CTR1: u32 = 0x30A;
    pub const FIXED_CTR_CTRL: u32 = 0x38D;
    pub const PERF_GLOBAL_STATUS: u32 = 0x38E;
    pub const PERF_GLOBAL_CTRL: u32 = 0x38F;
    pub const PERF_GLOBAL_STATUS_RESET: u32 = 0x390;
    pub const A_PMC0: u32 = 0x4C1;
    pub const X2APIC_SVR: u32 = 0x80F;
    pub const X2APIC_ICR: u32 = 0x830;
    pub const X2APIC_LVT_PMI: u32 = 0x834;
    pub const XSS: u32 = 0xDA0;
    pub const LBR_0_INFO: u32 = 0x1200;
    pub const LBR_CTL: u32 = 0x14CE;
    pub const LBR_DEPTH: u32 = 0x14CF;
    pub const LBR_0_FROM_IP: u32 = 0x1500;
    pub const LBR_0_TO_IP: u32 = 0x1600;
}

pub const CR4_PCE: u64 = 1 << 8;
pub const CR4_FSGSBASE: u64 = 1 << 16;
pub const CR4_OSXSAVE: u64 = 1 << 18;

pub fn rdmsr(msr: u32) -> u64 {
    let (low, high): (u32, u32);
    // SAFETY: reads a register; a fault is reported by the trap handler.
    unsafe { asm!("rdmsr", in("ecx") msr, out("eax") low, out("edx") high, options(nostack)) };
    u64::from(high) << 32 | u64::from(low)
}

pub fn wrmsr(msr: u32, value: u64) {
    let (low, high) = (value as u32, (value >> 32) as u32);
    // SAFETY: see the module's comment.
    unsafe { asm!("wrmsr", in("ecx") msr, in("eax") low, in("edx") high, options(nostack)) };
}

pub fn rdtsc() -> u64 {
    // SAFETY: every x86-64 processor has the instruction.
    unsafe { core::arch::x86_64::_rdtsc() }
}

pub fn set_cr4_bits(bits: u64) {
    // SAFETY: callers only switch on features that leave paging as it is.
    unsafe { asm!("mov {0}, cr4", "or {0}, {1}", "mov cr4, {0}", out(reg) _, in(reg) bits) };
}

pub fn set_xcr0(value: u32) {
    // SAFETY: enables register state; a bad value faults and is reported.
    unsafe { asm!("xsetbv", in("ecx") 0, in("eax") value, in("edx") 0, options(nostack)) };
}

pub fn in8(port: u16) -> u8 {
    let value;
    // SAFETY: see the module's comment.
    unsafe { asm!("in al, dx", in("dx") port, out("al") value, options(nostack)) };
    value
}

pub fn out8(port: u16, value: u8) {
    // SAFETY: see the module's comment.
    unsafe { asm!("out dx, al", in("dx") port, in("al") value, options(nostack)) };
}

pub fn out16(port: u16, value: u16) {
    // SAFETY: see the module's comment.
    unsafe { asm!("out dx, ax", in("dx") port, in("ax") value, options(nostack)) };
}

pub fn halt_for_ever() -> ! {
    loop {
        // SAFETY: only stops this processor.
        unsafe { asm!("hlt", options(nostack)) };
    }
}
