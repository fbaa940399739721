//! One vCPU's PMU: the counters and the LBRs, and the MSRs that tie them together.

use std::ops::Range;

use cpuid::{Microarchitecture, PmuModel};
use xsave::{Fault, LbrComponent};

use crate::counter::Program;
use crate::extra::ExtraRegisters;
use crate::msr::{self, Msr, PerfmonMsr};
use crate::pebs::{self, DebugStore, Pebs, PebsContext};
use crate::perfmon::{CTR_FRZ, LBR_FRZ, OVF_BUFFER, Perfmon};
use crate::{Branch, BranchKind, Events, GeneralProtection, LbrStack, Ring, checked, faults, flag};

// IA32_DEBUGCTL.
/// The enable bit of model-specific LBRs. It can be written, and reads as zero.
const LEGACY_LBR: u64 = 1 << 0;
const BTF: u64 = 1 << 1;
const FREEZE_LBRS_ON_PMI: u64 = 1 << 11;
const FREEZE_PERFMON_ON_PMI: u64 = 1 << 12;

// IA32_PERF_CAPABILITIES.
const ARCH_LBR_FORMAT: u64 = 0x3F;
const FW_WRITE: u64 = 1 << 13;
/// Records follow their instruction, hold the registers, are in format 4 and can be adaptive.
const PEBS_CAPABILITIES: u64 = 1 << 6 | 1 << 7 | 4 << 8 | 1 << 14;

/// What a guest has done with its PMU since it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// PMIs raised.
    pub pmis: u64,
    /// Precise records that were due, whether or not there was room for them.
    pub pebs_records: u64,
    /// XSAVES instructions that asked for the LBR state.
    pub xsaves: u64,
    /// XRSTORS instructions that asked for the LBR state.
    pub xrstors: u64,
    /// The most bytes of LBR state that one XSAVES stored.
    pub largest_save: usize,
}

/// The PMU of one vCPU.
///
/// An executor may batch. It must pass on what has retired, by [`record`](Self::record) and then
/// [`retire`](Self::retire), before a ring change, an MSR access, RDPMC, XSAVES or XRSTORS, and on
/// reaching the [`headroom`](Self::headroom).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Vpmu {
    model: PmuModel,
    perfmon: Perfmon,
    lbr: LbrStack,
    pebs: Pebs,
    extra: ExtraRegisters,
    debug_control: u64,
    xss: u64,
    statistics: Statistics,
}

impl Vpmu {
    /// The PMU after reset. Take `model` from [`cpuid::CpuModel::pmu`], so that CPUID agrees.
    pub fn new(model: &PmuModel) -> Self {
        Self {
            model: *model,
            perfmon: Perfmon::new(model),
            lbr: LbrStack::new(model),
            pebs: Pebs::default(),
            extra: ExtraRegisters::default(),
            debug_control: 0,
            xss: 0,
            statistics: Statistics::default(),
        }
    }

    /// The model that this PMU was made from.
    pub fn model(&self) -> &PmuModel {
        &self.model
    }

    /// Whether accesses to `msr` belong here. Those that the model lacks do, and raise #GP.
    pub fn handles_msr(&self, msr: u32) -> bool {
        Msr::decode(msr).is_some()
    }

    /// The MSRs that [`handles_msr`](Self::handles_msr) accepts, ascending, for an MSR filter.
    pub fn msr_ranges(&self) -> impl Iterator<Item = Range<u32>> + use<> {
        msr::RANGES.iter().cloned()
    }

    /// RDMSR.
    pub fn read_msr(&self, msr: u32) -> Result<u64, GeneralProtection> {
        match self.decode(msr)? {
            Msr::Perfmon(msr) => self.perfmon.read(msr),
            Msr::Lbr(msr) => self.lbr.read(msr),
            Msr::Pebs(msr) => Ok(self.pebs.read(msr)),
            Msr::Extra(index) => Ok(self.extra.read(index)),
            Msr::DebugControl => Ok(self.debug_control),
            Msr::Capabilities => Ok(FW_WRITE
                | flag(self.model.has_lbr(), ARCH_LBR_FORMAT)
                | flag(self.model.has_pebs(), PEBS_CAPABILITIES)),
            Msr::Xss => Ok(self.xss),
        }
    }

    /// WRMSR.
    pub fn write_msr(&mut self, msr: u32, value: u64) -> Result<(), GeneralProtection> {
        let (index, msr) = (msr, self.decode(msr)?);
        if let Some(result) = faults::intercept_write(self.model.fault(), msr, value) {
            // A fault that drops writes does not bring a register into being.
            return self.read_msr(index).and(result);
        }
        match msr {
            Msr::Perfmon(msr) => self.perfmon.write(msr, value)?,
            Msr::Lbr(msr) => self.lbr.write(msr, value)?,
            Msr::Pebs(msr) => self.pebs.write(msr, value)?,
            Msr::Extra(index) => self.extra.write(index, value)?,
            Msr::DebugControl => {
                let freezes =
                    flag(self.model.has_counters(), FREEZE_LBRS_ON_PMI | FREEZE_PERFMON_ON_PMI);
                self.debug_control = checked(value, LEGACY_LBR | BTF | freezes)? & !LEGACY_LBR;
            }
            Msr::Capabilities => return Err(GeneralProtection),
            Msr::Xss => self.xss = checked(value, flag(self.model.has_lbr_xsave(), xsave::LBR))?,
        }
        Ok(())
    }

    /// RDPMC. The caller checks CR4.PCE and the CPL.
    pub fn rdpmc(&self, ecx: u32) -> Result<u64, GeneralProtection> {
        self.perfmon.rdpmc(ecx)
    }

    /// IA32_XSS.
    #[inline]
    pub fn xss(&self) -> u64 {
        self.xss
    }

    /// IA32_DEBUGCTL.BTF: whether RFLAGS.TF traps after taken branches alone.
    #[inline]
    pub fn steps_on_branches(&self) -> bool {
        self.debug_control & BTF != 0
    }

    /// How many of each event may retire in `ring`, up to and including the one that raises the next
    /// PMI. Each is at least 1, and `u64::MAX` where there is no limit.
    ///
    /// End the batch when any one is reached. With INV or EDGE that can be before the overflow: ask
    /// again after every batch.
    #[inline]
    pub fn headroom(&self, ring: Ring) -> Events {
        self.perfmon.headroom(ring)
    }

    /// Counts a batch that ran in `ring`. On `true`, raise the PMI now; the freezes are applied.
    #[inline]
    #[must_use]
    pub fn retire(&mut self, ring: Ring, events: &Events) -> bool {
        let interrupt = self.perfmon.retire(ring, events);
        if interrupt {
            self.begin_pmi();
        }
        interrupt
    }

    /// Whether a precise counter has overflowed. Call [`write_pebs`](Self::write_pebs) before the
    /// next instruction or event.
    #[inline]
    pub fn is_pebs_due(&self) -> bool {
        self.perfmon.pebs_due != 0
    }

    /// Writes the record that is due, and reloads its counters. On `true`, raise the PMI now.
    #[must_use]
    pub fn write_pebs(&mut self, context: &PebsContext, store: &mut impl DebugStore) -> bool {
        let counters = std::mem::take(&mut self.perfmon.pebs_due);
        self.statistics.pebs_records += 1;
        // A buffer that is full or not mapped needs the guest's attention too.
        let is_full = self.append_pebs(counters, context, store).unwrap_or(true);
        if is_full {
            self.perfmon.freeze(OVF_BUFFER);
            self.begin_pmi();
        }
        is_full
    }

    /// Says whether the buffer has reached its threshold.
    fn append_pebs(
        &mut self,
        counters: u64,
        context: &PebsContext,
        store: &mut impl DebugStore,
    ) -> Option<bool> {
        let fields = [msr::IA32_LBR_0_FROM_IP, msr::IA32_LBR_0_TO_IP, msr::IA32_LBR_0_INFO];
        let depth = self.lbr_depth() as u32;
        let lbr = |age| {
            fields
                .map(|first| if age < depth { self.read_msr(first + age).unwrap_or(0) } else { 0 })
        };
        let record = self.pebs.record(counters, self.perfmon.is_adaptive(counters), context, lbr);
        let field = |offset: u64| self.pebs.area.wrapping_add(offset);
        let index = store.read(field(pebs::INDEX))?;
        let end = index.checked_add(8 * record.len() as u64)?;
        (end <= store.read(field(pebs::ABSOLUTE_MAXIMUM))?).then_some(())?;
        (index..).step_by(8).zip(record).try_for_each(|(at, word)| store.write(at, word))?;
        store.write(field(pebs::INDEX), end)?;
        let reset = |slot| store.read(field(pebs::COUNTER_RESETS + 8 * slot as u64)).unwrap_or(0);
        self.perfmon.reload(counters, reset);
        Some(end >= store.read(field(pebs::INTERRUPT_THRESHOLD))?)
    }

    /// The unit mask and event select of the event that a WRMSR of `value` to `msr` enables, if it is
    /// one that is not counted.
    pub fn uncounted_event(&self, msr: u32, value: u64) -> Option<u16> {
        let is_select = matches!(self.decode(msr), Ok(Msr::Perfmon(PerfmonMsr::EventSelect(_))));
        Program::unknown_event(value).filter(|_| is_select)
    }

    /// Whether a branch of this kind that ends in `ring` would touch the stack right now.
    #[inline]
    pub fn records(&self, ring: Ring, kind: BranchKind) -> bool {
        self.lbr.accepts(ring, kind) && !self.perfmon.lbrs_are_frozen()
    }

    /// Whether any branch would touch the stack right now.
    #[inline]
    pub fn is_recording(&self) -> bool {
        self.lbr.accepts_any() && !self.perfmon.lbrs_are_frozen()
    }

    /// Whether returns pop the stack, so that no branch may be left out of a batch.
    #[inline]
    pub fn call_stack_mode(&self) -> bool {
        self.lbr.call_stack_mode()
    }

    /// The number of LBR entries in use. Zero without LBRs.
    #[inline]
    pub fn lbr_depth(&self) -> usize {
        self.lbr.depth()
    }

    /// Records a taken branch if it passes the filters. The caller leaves out zero-length calls.
    #[inline]
    pub fn record(&mut self, branch: &Branch) {
        if !self.perfmon.lbrs_are_frozen() {
            self.lbr.record(branch);
        }
    }

    /// Updates the last event record. Call it before recording an interrupt or an exception.
    #[inline]
    pub fn exception(&mut self) {
        if self.is_recording() {
            self.lbr.latch_last_event();
        }
    }

    /// #DB stops recording, so that a debugger sees the branches that led to it, and clears BTF.
    pub fn debug_exception(&mut self) {
        self.lbr.disable();
        self.debug_control &= !BTF;
    }

    /// INIT stops recording, as a warm reset does, and leaves every other register alone.
    pub fn init(&mut self) {
        self.lbr.disable();
    }

    /// Whether any counter can advance right now.
    #[inline]
    pub fn is_counting(&self) -> bool {
        self.perfmon.is_counting()
    }

    /// Whether every running counter counts plain cycles or reference cycles, so that a clock can
    /// drive them while the guest runs unobserved. True when none runs.
    #[inline]
    pub fn counts_only_cycles(&self) -> bool {
        !self.perfmon.usage.other_events
    }

    /// Whether a running counter needs core cycles, and whether one needs reference cycles.
    #[inline]
    pub fn counts_cycles(&self) -> (bool, bool) {
        (self.perfmon.usage.cycles, self.perfmon.usage.reference_cycles)
    }

    /// Whether a running counter needs the taken branches, and whether one needs those not taken.
    #[inline]
    pub fn counts_branches(&self) -> (bool, bool) {
        (self.perfmon.usage.taken_branches, self.perfmon.usage.other_branches)
    }

    /// Whether a running counter has EDGE set, which has a meaning only if a cycle is an instruction.
    #[inline]
    pub fn detects_edges(&self) -> bool {
        self.perfmon.usage.edges
    }

    /// Whether a running counter counts in one ring and not in the other.
    #[inline]
    pub fn filters_rings(&self) -> bool {
        self.perfmon.usage.filters_rings
    }

    /// The fewest cycles, in either ring, after which a cycle counter raises a PMI.
    pub fn cycles_until_pmi(&self) -> Option<u64> {
        [Ring::Kernel, Ring::User]
            .map(|ring| self.headroom(ring))
            .into_iter()
            .map(|headroom| headroom.cycles.min(headroom.reference_cycles))
            .filter(|&cycles| cycles != u64::MAX)
            .min()
    }

    /// Whether IA32_PERF_GLOBAL_CTRL is zero. Linux holds it there while it works on the PMU.
    pub fn is_globally_disabled(&self) -> bool {
        self.perfmon.global_control() == 0
    }

    /// The counters with EDGE set whose condition held in the last cycle, as bits of
    /// IA32_PERF_GLOBAL_CTRL. This is the only state that no MSR shows, and a snapshot needs it.
    pub fn edge_detectors(&self) -> u64 {
        self.perfmon.edge_detectors()
    }

    /// Restores [`edge_detectors`](Self::edge_detectors). Write the event selects first.
    pub fn set_edge_detectors(&mut self, bits: u64) -> Result<(), GeneralProtection> {
        self.perfmon.set_edge_detectors(bits)
    }

    /// The LBR registers.
    pub fn lbr(&self) -> &LbrStack {
        &self.lbr
    }

    /// The LBR registers, to clear, save or restore, or to swap with a host thread's live stack of
    /// the same model.
    pub fn lbr_mut(&mut self) -> &mut LbrStack {
        &mut self.lbr
    }

    /// What the guest has done with this PMU.
    pub fn statistics(&self) -> Statistics {
        self.statistics
    }

    #[cold]
    fn begin_pmi(&mut self) {
        self.statistics.pmis += 1;
        self.perfmon.freeze(
            flag(self.debug_control & FREEZE_LBRS_ON_PMI != 0, LBR_FRZ)
                | flag(self.debug_control & FREEZE_PERFMON_ON_PMI != 0, CTR_FRZ),
        );
    }

    /// Decodes an MSR that this model has.
    fn decode(&self, msr: u32) -> Result<Msr, GeneralProtection> {
        let exists = |msr: &Msr| match msr {
            Msr::Pebs(_) | Msr::Perfmon(PerfmonMsr::PebsEnable) => self.model.has_pebs(),
            Msr::Perfmon(_) | Msr::Capabilities => self.model.has_counters(),
            Msr::Lbr(_) => self.model.has_lbr(),
            Msr::Extra(_) => self.model.microarchitecture() == Microarchitecture::SapphireRapids,
            Msr::DebugControl | Msr::Xss => true,
        };
        Msr::decode(msr)
            .filter(|msr| exists(msr) && !faults::removes(self.model.fault(), *msr))
            .ok_or(GeneralProtection)
    }
}

/// The guest's own XSAVES and XRSTORS.
impl LbrComponent for Vpmu {
    fn state_len(&self) -> usize {
        self.model.lbr_state_size(self.lbr.depth())
    }

    fn save_state(&mut self, bytes: &mut [u8]) -> Result<(), Fault> {
        self.statistics.xsaves += 1;
        faults::save(self.model.fault(), &mut self.lbr, bytes)?;
        self.statistics.largest_save = self.statistics.largest_save.max(bytes.len());
        Ok(())
    }

    fn restore_state(&mut self, bytes: Option<&[u8]>) -> Result<(), Fault> {
        self.statistics.xrstors += 1;
        faults::restore(self.model.fault(), &mut self.lbr, bytes)
    }
}
