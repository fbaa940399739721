//! Sampling: counter 0 overflows, and the PMI handler copies the LBR stack into a ring of slots.

use core::mem::offset_of;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use crate::lbr::{self, Area};
use crate::pmu::{self, Event, Pmu};
use crate::runtime::Reserved;
use crate::tables::Processor;
use crate::x86::{self, msr};
use crate::{boot, trap};

/// A power of two. Later samples overwrite earlier ones.
pub const SLOTS: usize = 256;
const DELIVER_AS_NMI: u64 = 0x400;
const FREEZE_LBRS_ON_PMI: u64 = 1 << 11;

static SAMPLES: Reserved<[Area; SLOTS]> = Reserved::new([const { Area::new() }; SLOTS]);

// The handler's orders, and its count.
static FIRST_SLOT: AtomicUsize = AtomicUsize::new(0);
static READ_BY_XSAVES: AtomicBool = AtomicBool::new(false);
static ENTRIES_BY_MSR: AtomicUsize = AtomicUsize::new(0);
static CLEAR_TO_DEPTH: AtomicUsize = AtomicUsize::new(0);
static PERIOD: AtomicU64 = AtomicU64::new(0);
static RELOAD: AtomicU64 = AtomicU64::new(0);
static ENABLED: AtomicU64 = AtomicU64::new(0);
static TAKEN: AtomicUsize = AtomicUsize::new(0);

core::arch::global_asm!(
    include_str!("pmi.s"),
    LVT_PMI = const msr::X2APIC_LVT_PMI,
    GLOBAL_CTRL = const msr::PERF_GLOBAL_CTRL,
    GLOBAL_STATUS = const msr::PERF_GLOBAL_STATUS,
    STATUS_RESET = const msr::PERF_GLOBAL_STATUS_RESET,
    A_PMC0 = const msr::A_PMC0,
    LBR_DEPTH = const msr::LBR_DEPTH,
    FROM_IP = const msr::LBR_0_FROM_IP,
    TO_IP = const msr::LBR_0_TO_IP,
    INFO = const msr::LBR_0_INFO,
    DELIVER_AS_NMI = const DELIVER_AS_NMI,
    XSTATE_LBR = const pmu::XSTATE_LBR,
    SLOTS = const SLOTS,
    AREA_SIZE = const size_of::<Area>(),
    AREA_RIP = const offset_of!(Area, rip),
    AREA_ENTRIES = const offset_of!(Area, entries),
    FIRST_SLOT = sym FIRST_SLOT,
    READ_BY_XSAVES = sym READ_BY_XSAVES,
    ENTRIES_BY_MSR = sym ENTRIES_BY_MSR,
    CLEAR_TO_DEPTH = sym CLEAR_TO_DEPTH,
    PERIOD = sym PERIOD,
    RELOAD = sym RELOAD,
    ENABLED = sym ENABLED,
    TAKEN = sym TAKEN,
);

unsafe extern "C" {
    pub fn pmi_entry();
}

/// How many samples the current [`Sampler::run`] has taken.
#[inline(always)]
pub fn taken() -> usize {
    TAKEN.load(Relaxed)
}

pub struct Sampler {
    pmu: Pmu,
    event: Event,
    slots: &'static mut [Area; SLOTS],
}

impl Sampler {
    /// Samples ring 3 once in every `period` cycles.
    pub fn on_cycles(pmu: &Pmu, period: u64) -> Self {
        Self::new(pmu, Event::Cycles, period)
    }

    /// Samples whenever the stack is full and then empties it, so that each branch is seen once.
    pub fn every_branch(pmu: &Pmu) -> Self {
        CLEAR_TO_DEPTH.store(pmu.lbr_depth, Relaxed);
        Self::new(pmu, Event::TakenBranches, pmu.lbr_depth as u64)
    }

    fn new(pmu: &Pmu, event: Event, period: u64) -> Self {
        assert!(pmu.version != 0, "sampling needs a PMU: use --vpmu lbr");
        READ_BY_XSAVES.store(pmu.lbr_xsave, Relaxed);
        ENTRIES_BY_MSR.store(if pmu.lbr_xsave { 0 } else { pmu.lbr_depth }, Relaxed);
        PERIOD.store(period, Relaxed);
        RELOAD.store((1 << pmu.counter_width) - period, Relaxed);
        boot::enable_apic();
        x86::wrmsr(msr::X2APIC_LVT_PMI, DELIVER_AS_NMI);
        Self { pmu: *pmu, event, slots: SAMPLES.take() }
    }

    /// Samples `work` in ring 3, and returns the slots that were filled.
    pub fn run(&mut self, cpu: &mut Processor, work: impl FnOnce()) -> &[Area] {
        let has_lbr = self.pmu.lbr_depth != 0;
        FIRST_SLOT.store(self.slots.as_mut_ptr() as usize, Relaxed);
        TAKEN.store(0, Relaxed);
        x86::wrmsr(msr::PERF_GLOBAL_CTRL, 0);
        pmu::program(0, self.event, pmu::EVTSEL_INT, RELOAD.load(Relaxed));
        if has_lbr {
            lbr::reset(&self.pmu);
            x86::wrmsr(msr::DEBUGCTL, FREEZE_LBRS_ON_PMI);
            x86::wrmsr(msr::LBR_CTL, lbr::CTL_USER_BRANCHES);
        }
        set_global_ctrl(1);
        trap::in_ring_3(cpu, work);
        set_global_ctrl(0);
        if has_lbr {
            x86::wrmsr(msr::LBR_CTL, 0);
            x86::wrmsr(msr::DEBUGCTL, 0);
        }
        pmu::release(0);
        &self.slots[..taken().min(SLOTS)]
    }
}

/// Tells the handler first, so that a late PMI does not undo the write.
fn set_global_ctrl(value: u64) {
    ENABLED.store(value, Relaxed);
    x86::wrmsr(msr::PERF_GLOBAL_CTRL, value);
}
