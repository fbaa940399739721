//! The MSRs that belong to the vPMU.

use std::ops::Range;

use crate::extra::{ExtraRegisters, MSR_OFFCORE_RSP_0, MSR_PEBS_LD_LAT_THRESHOLD};

/// General counter 0. Writes are sign-extended from bit 31.
pub const IA32_PMC0: u32 = 0xC1;
/// The event select of general counter 0.
pub const IA32_PERFEVTSEL0: u32 = 0x186;
/// Holds the freeze-on-PMI controls.
pub const IA32_DEBUGCTL: u32 = 0x1D9;
/// The source of the last branch before the latest interrupt or exception.
pub const IA32_LER_FROM_IP: u32 = 0x1DD;
/// Its target.
pub const IA32_LER_TO_IP: u32 = 0x1DE;
/// Its type.
pub const IA32_LER_INFO: u32 = 0x1E0;
/// Fixed counter 0.
pub const IA32_FIXED_CTR0: u32 = 0x309;
/// The LBR format and full-width writes. Read-only.
pub const IA32_PERF_CAPABILITIES: u32 = 0x345;
/// Four control bits for each fixed counter.
pub const IA32_FIXED_CTR_CTRL: u32 = 0x38D;
/// Overflow and freeze flags. Read-only.
pub const IA32_PERF_GLOBAL_STATUS: u32 = 0x38E;
/// An enable bit for each counter.
pub const IA32_PERF_GLOBAL_CTRL: u32 = 0x38F;
/// Clears status flags.
pub const IA32_PERF_GLOBAL_STATUS_RESET: u32 = 0x390;
/// Sets status flags.
pub const IA32_PERF_GLOBAL_STATUS_SET: u32 = 0x391;
/// Which counters are programmed. Read-only.
pub const IA32_PERF_GLOBAL_INUSE: u32 = 0x392;
/// Which counters write a precise record when they overflow.
pub const IA32_PEBS_ENABLE: u32 = 0x3F1;
/// The groups that an adaptive record has.
pub const MSR_PEBS_DATA_CFG: u32 = 0x3F2;
/// The linear address of the debug store's management area.
pub const IA32_DS_AREA: u32 = 0x600;
/// General counter 0, for writes of the full width.
pub const IA32_A_PMC0: u32 = 0x4C1;
/// The supervisor state components that XSAVES manages.
pub const IA32_XSS: u32 = 0xDA0;
/// The type of the newest branch.
pub const IA32_LBR_0_INFO: u32 = 0x1200;
/// The LBR enable bit and filters.
pub const IA32_LBR_CTL: u32 = 0x14CE;
/// The number of LBR entries in use.
pub const IA32_LBR_DEPTH: u32 = 0x14CF;
/// The source of the newest branch.
pub const IA32_LBR_0_FROM_IP: u32 = 0x1500;
/// The target of the newest branch.
pub const IA32_LBR_0_TO_IP: u32 = 0x1600;

pub(crate) const MAX_GENERAL_COUNTERS: usize = 8;
pub(crate) const MAX_FIXED_COUNTERS: usize = 4;
/// The greatest depth that CPUID can express.
pub(crate) const MAX_LBR_DEPTH: usize = 64;

const COUNTERS: Range<u32> = block(IA32_PMC0, MAX_GENERAL_COUNTERS);
const EVENT_SELECTS: Range<u32> = block(IA32_PERFEVTSEL0, MAX_GENERAL_COUNTERS);
const FIXED_COUNTERS: Range<u32> = block(IA32_FIXED_CTR0, MAX_FIXED_COUNTERS);
const FULL_WIDTH_COUNTERS: Range<u32> = block(IA32_A_PMC0, MAX_GENERAL_COUNTERS);
const LBR_INFOS: Range<u32> = block(IA32_LBR_0_INFO, MAX_LBR_DEPTH);
const LBR_FROMS: Range<u32> = block(IA32_LBR_0_FROM_IP, MAX_LBR_DEPTH);
const LBR_TOS: Range<u32> = block(IA32_LBR_0_TO_IP, MAX_LBR_DEPTH);

/// Every MSR that the vPMU answers for, in ascending order, whatever the model. Those that a model
/// lacks raise #GP. A hypervisor must not let its own PMU see them.
pub(crate) const RANGES: &[Range<u32>] = &[
    COUNTERS,
    EVENT_SELECTS,
    block(MSR_OFFCORE_RSP_0, 2),
    block(IA32_DEBUGCTL, 1),
    block(IA32_LER_FROM_IP, 2),
    block(IA32_LER_INFO, 1),
    FIXED_COUNTERS,
    block(IA32_PERF_CAPABILITIES, 1),
    IA32_FIXED_CTR_CTRL..IA32_PERF_GLOBAL_INUSE + 1,
    block(IA32_PEBS_ENABLE, 2),
    block(MSR_PEBS_LD_LAT_THRESHOLD, 2),
    FULL_WIDTH_COUNTERS,
    block(IA32_DS_AREA, 1),
    block(IA32_XSS, 1),
    LBR_INFOS,
    block(IA32_LBR_CTL, 2),
    LBR_FROMS,
    LBR_TOS,
];

const fn block(first: u32, count: usize) -> Range<u32> {
    first..first + count as u32
}

/// An MSR, by the part that owns it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Msr {
    Perfmon(PerfmonMsr),
    Lbr(LbrMsr),
    Pebs(PebsMsr),
    Extra(usize),
    DebugControl,
    Capabilities,
    Xss,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum PerfmonMsr {
    Counter(usize),
    FullWidthCounter(usize),
    EventSelect(usize),
    FixedCounter(usize),
    FixedControl,
    GlobalStatus,
    GlobalControl,
    GlobalStatusReset,
    GlobalStatusSet,
    GlobalInUse,
    PebsEnable,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum PebsMsr {
    Area,
    Configuration,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum LbrMsr {
    Control,
    Depth,
    Entry(usize, Field),
    LastEvent(Field),
}

/// One of the three MSRs of a branch record.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Field {
    From,
    To,
    Info,
}

impl Msr {
    pub fn decode(msr: u32) -> Option<Self> {
        use {LbrMsr as L, PerfmonMsr as P};
        let index = |block: Range<u32>| block.contains(&msr).then(|| (msr - block.start) as usize);
        Some(match msr {
            IA32_DEBUGCTL => Self::DebugControl,
            IA32_PERF_CAPABILITIES => Self::Capabilities,
            IA32_XSS => Self::Xss,
            IA32_FIXED_CTR_CTRL => Self::Perfmon(P::FixedControl),
            IA32_PERF_GLOBAL_STATUS => Self::Perfmon(P::GlobalStatus),
            IA32_PERF_GLOBAL_CTRL => Self::Perfmon(P::GlobalControl),
            IA32_PERF_GLOBAL_STATUS_RESET => Self::Perfmon(P::GlobalStatusReset),
            IA32_PERF_GLOBAL_STATUS_SET => Self::Perfmon(P::GlobalStatusSet),
            IA32_PERF_GLOBAL_INUSE => Self::Perfmon(P::GlobalInUse),
            IA32_PEBS_ENABLE => Self::Perfmon(P::PebsEnable),
            MSR_PEBS_DATA_CFG => Self::Pebs(PebsMsr::Configuration),
            IA32_DS_AREA => Self::Pebs(PebsMsr::Area),
            IA32_LBR_CTL => Self::Lbr(L::Control),
            IA32_LBR_DEPTH => Self::Lbr(L::Depth),
            IA32_LER_FROM_IP => Self::Lbr(L::LastEvent(Field::From)),
            IA32_LER_TO_IP => Self::Lbr(L::LastEvent(Field::To)),
            IA32_LER_INFO => Self::Lbr(L::LastEvent(Field::Info)),
            _ if let Some(n) = index(COUNTERS) => Self::Perfmon(P::Counter(n)),
            _ if let Some(n) = index(EVENT_SELECTS) => Self::Perfmon(P::EventSelect(n)),
            _ if let Some(n) = index(FIXED_COUNTERS) => Self::Perfmon(P::FixedCounter(n)),
            _ if let Some(n) = index(FULL_WIDTH_COUNTERS) => Self::Perfmon(P::FullWidthCounter(n)),
            _ if let Some(n) = index(LBR_FROMS) => Self::Lbr(L::Entry(n, Field::From)),
            _ if let Some(n) = index(LBR_TOS) => Self::Lbr(L::Entry(n, Field::To)),
            _ if let Some(n) = index(LBR_INFOS) => Self::Lbr(L::Entry(n, Field::Info)),
            _ => Self::Extra(ExtraRegisters::index(msr)?),
        })
    }
}
