//! Architectural performance monitoring, version 5: the counters and their global controls.

use cpuid::PmuModel;

use crate::counter::{Counter, Program, VALUE_MASK};
use crate::events::Event;
use crate::msr::{MAX_FIXED_COUNTERS, MAX_GENERAL_COUNTERS, PerfmonMsr};
use crate::{Events, GeneralProtection, Ring, checked, flag};

// IA32_PERF_GLOBAL_STATUS. General counter n has bit n, and fixed counter n has bit 32 + n.
const FIRST_FIXED_BIT: usize = 32;
pub const LBR_FRZ: u64 = 1 << 58;
pub const CTR_FRZ: u64 = 1 << 59;
const OVF_UNCORE: u64 = 1 << 61;
pub const OVF_BUFFER: u64 = 1 << 62;
const COND_CHANGED: u64 = 1 << 63;
/// IA32_PERF_GLOBAL_INUSE.
const PMI_IN_USE: u64 = 1 << 63;

/// All of IA32_PERFEVTSELx. AnyThread is accepted and changes nothing: each core has one thread.
const EVENT_SELECT_BITS: u64 = 0xFFFF_FFFF;
const FIXED_CONTROL_WIDTH: usize = 4;
/// The bits that ask for adaptive records: one in an event select, and one for each fixed counter.
const ADAPTIVE: u64 = 1 << 34;
const FIXED_ADAPTIVE: u64 = 0x1111 << 32;
/// The bit of RDPMC's operand that selects the fixed-function counters.
const RDPMC_FIXED: u32 = 1 << 30;

/// The counters of one vCPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Perfmon {
    general_count: usize,
    fixed_count: usize,
    has_pebs: bool,
    pebs_enable: u64,
    /// The precise counters that have overflowed and have no record yet, as bits of the global MSRs.
    pub pebs_due: u64,
    /// The general counters, then the fixed ones.
    counters: [Counter; MAX_GENERAL_COUNTERS + MAX_FIXED_COUNTERS],
    event_selects: [u64; MAX_GENERAL_COUNTERS],
    fixed_control: u64,
    global_control: u64,
    global_status: u64,
    /// A bit for each of `counters` that can advance right now, so that the hot path skips the rest.
    running: u32,
    /// What those have in common.
    pub usage: Usage,
}

/// What the running counters need of an executor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub cycles: bool,
    pub reference_cycles: bool,
    /// Anything that a clock cannot measure.
    pub other_events: bool,
    pub taken_branches: bool,
    /// Branches, or conditional ones, whether taken or not.
    pub other_branches: bool,
    pub edges: bool,
    /// One of them counts in one ring alone.
    pub filters_rings: bool,
}

impl Perfmon {
    pub fn new(model: &PmuModel) -> Self {
        Self {
            general_count: model.general_counters(),
            fixed_count: model.fixed_counters(),
            has_pebs: model.has_pebs(),
            pebs_enable: 0,
            pebs_due: 0,
            counters: Default::default(),
            event_selects: Default::default(),
            fixed_control: 0,
            // Software from before version 2 knows no global control, so reset enables these.
            global_control: low_bits(model.general_counters()),
            global_status: 0,
            running: 0,
            usage: Usage::default(),
        }
    }

    pub fn read(&self, msr: PerfmonMsr) -> Result<u64, GeneralProtection> {
        Ok(match msr {
            PerfmonMsr::Counter(n) | PerfmonMsr::FullWidthCounter(n) => {
                self.counters[self.general(n)?].value
            }
            PerfmonMsr::EventSelect(n) => self.event_selects[self.general(n)?],
            PerfmonMsr::FixedCounter(n) => self.counters[self.fixed(n)?].value,
            PerfmonMsr::FixedControl => self.fixed_control,
            PerfmonMsr::GlobalStatus => self.global_status,
            PerfmonMsr::GlobalControl => self.global_control,
            PerfmonMsr::GlobalStatusReset | PerfmonMsr::GlobalStatusSet => 0,
            PerfmonMsr::GlobalInUse => self.in_use(),
            PerfmonMsr::PebsEnable => self.pebs_enable,
        })
    }

    pub fn write(&mut self, msr: PerfmonMsr, value: u64) -> Result<(), GeneralProtection> {
        let status_bits = self.counter_bits() | LBR_FRZ | CTR_FRZ | OVF_UNCORE | OVF_BUFFER;
        match msr {
            PerfmonMsr::Counter(n) => {
                self.counters[self.general(n)?].value = i64::from(value as i32) as u64 & VALUE_MASK;
            }
            PerfmonMsr::FullWidthCounter(n) => {
                self.counters[self.general(n)?].value = checked(value, VALUE_MASK)?;
            }
            PerfmonMsr::FixedCounter(n) => {
                self.counters[self.fixed(n)?].value = checked(value, VALUE_MASK)?
            }
            PerfmonMsr::EventSelect(n) => {
                self.event_selects[self.general(n)?] =
                    checked(value, EVENT_SELECT_BITS | flag(self.has_pebs, ADAPTIVE))?;
                self.counters[n].set_program(Program::general(value));
            }
            PerfmonMsr::FixedControl => {
                let fields = low_bits(FIXED_CONTROL_WIDTH * self.fixed_count);
                let adaptive = flag(self.has_pebs, FIXED_ADAPTIVE & fields << 32);
                self.fixed_control = checked(value, fields | adaptive)?;
                for (n, counter) in self.counters[MAX_GENERAL_COUNTERS..].iter_mut().enumerate() {
                    counter.set_program(Program::fixed(n, value >> (FIXED_CONTROL_WIDTH * n)));
                }
            }
            PerfmonMsr::GlobalControl => self.global_control = checked(value, self.counter_bits())?,
            PerfmonMsr::GlobalStatusReset => {
                self.global_status &= !checked(value, status_bits | COND_CHANGED)?
            }
            PerfmonMsr::GlobalStatusSet => self.global_status |= checked(value, status_bits)?,
            PerfmonMsr::PebsEnable => {
                self.pebs_enable = checked(value, self.counter_bits())?;
                for (slot, counter) in self.counters.iter_mut().enumerate() {
                    counter.is_precise = value & global_bit(slot) != 0;
                }
            }
            PerfmonMsr::GlobalStatus | PerfmonMsr::GlobalInUse => return Err(GeneralProtection),
        }
        self.update_running();
        Ok(())
    }

    pub fn rdpmc(&self, ecx: u32) -> Result<u64, GeneralProtection> {
        let n = (ecx & !RDPMC_FIXED) as usize;
        let slot = if ecx & RDPMC_FIXED != 0 { self.fixed(n)? } else { self.general(n)? };
        Ok(self.counters[slot].value)
    }

    #[inline]
    pub fn headroom(&self, ring: Ring) -> Events {
        let mut headroom = Events::UNLIMITED;
        for slot in slots(self.running) {
            self.counters[slot].limit(ring, &mut headroom);
        }
        headroom
    }

    /// Counts a batch, and tells whether a counter that interrupts overflowed.
    #[inline]
    pub fn retire(&mut self, ring: Ring, events: &Events) -> bool {
        let mut interrupt = false;
        for slot in slots(self.running) {
            let counter = &mut self.counters[slot];
            if counter.advance(ring, events) {
                self.global_status |= global_bit(slot);
                self.pebs_due |= flag(counter.is_precise, global_bit(slot));
                interrupt |= counter.program.interrupts;
            }
        }
        interrupt
    }

    /// Whether any of `counters`, which are bits of the global MSRs, asks for adaptive records.
    pub fn is_adaptive(&self, counters: u64) -> bool {
        (0..self.counters.len()).filter(|&slot| counters & global_bit(slot) != 0).any(|slot| {
            match slot.checked_sub(MAX_GENERAL_COUNTERS) {
                Some(n) => self.fixed_control >> (32 + FIXED_CONTROL_WIDTH * n) & 1 != 0,
                None => self.event_selects[slot] & ADAPTIVE != 0,
            }
        })
    }

    /// `counters` have had their record. Each goes on from what `reset` gives for its slot, with
    /// what it has counted since it overflowed.
    pub fn reload(&mut self, counters: u64, mut reset: impl FnMut(usize) -> u64) {
        self.global_status &= !counters;
        for (slot, counter) in self.counters.iter_mut().enumerate() {
            if counters & global_bit(slot) != 0 {
                counter.value = ((reset(slot) & VALUE_MASK) + counter.value).min(VALUE_MASK);
            }
        }
    }

    /// Sets `LBR_FRZ`, `CTR_FRZ` or `OVF_BUFFER`.
    pub fn freeze(&mut self, bits: u64) {
        self.global_status |= bits;
        self.update_running();
    }

    #[inline]
    pub fn lbrs_are_frozen(&self) -> bool {
        self.global_status & LBR_FRZ != 0
    }

    pub fn edge_detectors(&self) -> u64 {
        let asserted = self.counters.iter().enumerate().filter(|(_, counter)| counter.asserted);
        asserted.fold(0, |bits, (slot, _)| bits | global_bit(slot))
    }

    pub fn set_edge_detectors(&mut self, bits: u64) -> Result<(), GeneralProtection> {
        checked(bits, self.counter_bits())?;
        for (slot, counter) in self.counters.iter_mut().enumerate() {
            counter.asserted = bits & global_bit(slot) != 0;
        }
        Ok(())
    }

    pub fn global_control(&self) -> u64 {
        self.global_control
    }

    #[inline]
    pub fn is_counting(&self) -> bool {
        self.running != 0
    }

    fn update_running(&mut self) {
        let enabled = if self.global_status & CTR_FRZ == 0 { self.global_control } else { 0 };
        self.running = (self.counters.iter().enumerate())
            .filter(|(slot, counter)| enabled & global_bit(*slot) != 0 && counter.program.is_live())
            .fold(0, |running, (slot, _)| running | 1 << slot);
        let any = |test: fn(&Program) -> bool| {
            slots(self.running).any(|slot| test(&self.counters[slot].program))
        };
        self.usage = Usage {
            cycles: any(|program| program.follows(Event::Cycles)),
            reference_cycles: any(|program| program.follows(Event::ReferenceCycles)),
            other_events: any(|program| !program.counts_time()),
            taken_branches: any(|program| program.follows(Event::TakenBranches)),
            other_branches: any(|program| {
                program.follows(Event::Branches) || program.follows(Event::ConditionalBranches)
            }),
            edges: any(Program::detects_edges),
            filters_rings: any(|it| it.counts_in(Ring::User) != it.counts_in(Ring::Kernel)),
        };
    }

    /// IA32_PERF_GLOBAL_INUSE: an event select, or a ring enable of a fixed counter, claims a counter.
    fn in_use(&self) -> u64 {
        let general = (0..self.general_count).filter(|&n| self.event_selects[n] & 0xFF != 0);
        let fixed = (0..self.fixed_count)
            .filter(|n| self.fixed_control >> (FIXED_CONTROL_WIDTH * n) & 0b11 != 0);
        let interrupts = self.counters.iter().any(|counter| counter.program.interrupts);
        general
            .chain(fixed.map(|n| FIRST_FIXED_BIT + n))
            .fold(if interrupts { PMI_IN_USE } else { 0 }, |in_use, bit| in_use | 1 << bit)
    }

    /// The bit of every counter in the global MSRs.
    fn counter_bits(&self) -> u64 {
        low_bits(self.general_count) | low_bits(self.fixed_count) << FIRST_FIXED_BIT
    }

    /// The slot of general counter `n`.
    fn general(&self, n: usize) -> Result<usize, GeneralProtection> {
        (n < self.general_count).then_some(n).ok_or(GeneralProtection)
    }

    /// The slot of fixed counter `n`.
    fn fixed(&self, n: usize) -> Result<usize, GeneralProtection> {
        (n < self.fixed_count).then(|| MAX_GENERAL_COUNTERS + n).ok_or(GeneralProtection)
    }
}

/// The bit in the global MSRs of the counter in `slot`.
#[inline]
fn global_bit(slot: usize) -> u64 {
    1 << slot.checked_sub(MAX_GENERAL_COUNTERS).map_or(slot, |n| FIRST_FIXED_BIT + n)
}

/// The positions of the set bits.
#[inline]
fn slots(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let slot = (mask != 0).then(|| mask.trailing_zeros() as usize)?;
        mask &= mask - 1;
        Some(slot)
    })
}

fn low_bits(count: usize) -> u64 {
    (1 << count) - 1
}
