//! What CPUID says about the PMU, and its general counters.

use crate::x86::{self, cpuid, msr};

pub const XSTATE_LBR: u32 = 1 << 15;

/// Event select values: the unit mask in the high byte, the event in the low one.
#[derive(Clone, Copy, PartialEq)]
pub enum Event {
    Cycles = 0x003C,
    Instructions = 0x00C0,
    Branches = 0x00C4,
    TakenBranches = 0x20C4,
}

const EVTSEL_USR: u64 = 1 << 16;
pub const EVTSEL_INT: u64 = 1 << 20;
const EVTSEL_EN: u64 = 1 << 22;

#[derive(Clone, Copy)]
pub struct Pmu {
    /// The version of architectural performance monitoring; 0 if there is none.
    pub version: u32,
    pub general_counters: u32,
    pub fixed_counters: u32,
    pub counter_width: u32,
    /// The deepest LBR stack on offer; 0 if there is none.
    pub lbr_depth: usize,
    /// Whether XSAVES and XRSTORS can move the LBRs.
    pub lbr_xsave: bool,
}

impl Pmu {
    pub fn detect() -> Self {
        const ARCH_LBR: u32 = 1 << 19;
        let perfmon = leaf(0xA, 0);
        let has_lbr = leaf(7, 0).edx & ARCH_LBR != 0;
        let depths = if has_lbr { leaf(0x1C, 0).eax as u8 } else { 0 };
        Self {
            version: perfmon.eax & 0xFF,
            general_counters: perfmon.eax >> 8 & 0xFF,
            fixed_counters: perfmon.ecx.count_ones(),
            counter_width: perfmon.eax >> 16 & 0xFF,
            lbr_depth: 8 * (u8::BITS - depths.leading_zeros()) as usize,
            lbr_xsave: has_lbr && has_xsaves() && leaf(0xD, 15).eax != 0,
        }
    }
}

/// CPUID, with zeros for a leaf past the last.
pub fn leaf(leaf: u32, subleaf: u32) -> core::arch::x86_64::CpuidResult {
    if leaf > cpuid(0, 0).eax {
        return core::arch::x86_64::CpuidResult { eax: 0, ebx: 0, ecx: 0, edx: 0 };
    }
    cpuid(leaf, subleaf)
}

/// The state components that this guest enables, if there is XSAVE.
pub fn xcr0() -> Option<u32> {
    const XSAVE: u32 = 1 << 26;
    (leaf(1, 0).ecx & XSAVE != 0).then(|| leaf(0xD, 0).eax)
}

pub fn has_base_instructions() -> bool {
    const FSGSBASE: u32 = 1 << 0;
    leaf(7, 0).ebx & FSGSBASE != 0
}

pub fn has_xsaves() -> bool {
    const XSAVES: u32 = 1 << 3;
    leaf(0xD, 1).eax & XSAVES != 0
}

/// The frequency of the time-stamp counter, from the crystal and its ratio.
pub fn tsc_hz() -> u64 {
    let clock = leaf(0x15, 0);
    let hz = (u64::from(clock.ecx) * u64::from(clock.ebx)).checked_div(clock.eax.into());
    hz.expect("CPUID leaf 0x15 gives no TSC frequency")
}

/// Sets general counter `index` to count `event` in ring 3, once GLOBAL_CTRL lets it.
pub fn program(index: u32, event: Event, flags: u64, start: u64) {
    x86::wrmsr(msr::A_PMC0 + index, start);
    x86::wrmsr(msr::PERFEVTSEL0 + index, event as u64 | EVTSEL_USR | EVTSEL_EN | flags);
}

pub fn release(index: u32) {
    x86::wrmsr(msr::PERFEVTSEL0 + index, 0);
}
