//! One performance counter: what it counts, and when it overflows.
//!
//! A cycle is one instruction, so an event happens at most once a cycle. That gives CMASK, INV and
//! EDGE an exact meaning: a threshold of 1 selects the cycles with the event, and a higher one none.

use cpuid::PmuModel;

use crate::events::Event;
use crate::{Events, Ring};

/// The bits that a counter has.
pub const VALUE_MASK: u64 = (1 << PmuModel::COUNTER_WIDTH) - 1;

// IA32_PERFEVTSELx.
const USR: u64 = 1 << 16;
const OS: u64 = 1 << 17;
const EDGE: u64 = 1 << 18;
const INT: u64 = 1 << 20;
const EN: u64 = 1 << 22;
const INV: u64 = 1 << 23;
const CMASK_SHIFT: u32 = 24;

// One counter's field of IA32_FIXED_CTR_CTRL.
const FIXED_OS: u64 = 1 << 0;
const FIXED_USR: u64 = 1 << 1;
const FIXED_PMI: u64 = 1 << 3;

/// The cycles in which a counter advances.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Condition {
    #[default]
    Never,
    With(Event),
    Without(Event),
}

/// What a counter is told to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Program {
    condition: Condition,
    /// Count only the cycles in which the condition becomes true.
    edge: bool,
    kernel: bool,
    user: bool,
    pub interrupts: bool,
}

impl Program {
    /// Decodes IA32_PERFEVTSELx. An event that we cannot measure counts nothing, inverted or not.
    pub fn general(select: u64) -> Self {
        let event = Event::decode(select as u8, (select >> 8) as u8);
        let threshold = (select >> CMASK_SHIFT) as u8;
        let condition = match (event, threshold, select & INV != 0) {
            (None, ..) | (_, 2.., false) => Condition::Never,
            (Some(event), 0, _) | (Some(event), 1, false) => Condition::With(event),
            (Some(event), 1, true) => Condition::Without(event),
            (Some(_), 2.., true) => Condition::With(Event::Cycles),
        };
        Self {
            condition,
            edge: select & EDGE != 0,
            kernel: select & (EN | OS) == EN | OS,
            user: select & (EN | USR) == EN | USR,
            interrupts: select & INT != 0,
        }
    }

    /// The unit mask and event select that IA32_PERFEVTSELx enables, if we cannot measure that.
    pub fn unknown_event(select: u64) -> Option<u16> {
        let is_known = Event::decode(select as u8, (select >> 8) as u8).is_some();
        Some(select as u16).filter(|&event| event != 0 && select & EN != 0 && !is_known)
    }

    /// Decodes the field of IA32_FIXED_CTR_CTRL in the low four bits of `control`.
    pub fn fixed(index: usize, control: u64) -> Self {
        Self {
            condition: Event::of_fixed_counter(index).map_or(Condition::Never, Condition::With),
            edge: false,
            kernel: control & FIXED_OS != 0,
            user: control & FIXED_USR != 0,
            interrupts: control & FIXED_PMI != 0,
        }
    }

    /// Whether the counter can advance at all.
    pub fn is_live(&self) -> bool {
        self.condition != Condition::Never && (self.kernel || self.user)
    }

    /// Whether a clock alone can drive the counter.
    pub fn counts_time(&self) -> bool {
        !self.edge && matches!(self.condition, Condition::With(event) if event.is_time())
    }

    /// Whether the count depends on that of `event`.
    pub fn follows(&self, event: Event) -> bool {
        match self.condition {
            Condition::Never => false,
            Condition::With(own) => own == event,
            Condition::Without(own) => own == event || event == Event::Cycles,
        }
    }

    pub fn detects_edges(&self) -> bool {
        self.edge
    }

    #[inline]
    pub fn counts_in(&self, ring: Ring) -> bool {
        match ring {
            Ring::Kernel => self.kernel,
            Ring::User => self.user,
        }
    }
}

/// A general-purpose or fixed-function counter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counter {
    pub value: u64,
    pub program: Program,
    /// Whether the condition held in the last cycle, for edge detection.
    pub asserted: bool,
    /// Its overflow writes a precise record.
    pub is_precise: bool,
}

impl Counter {
    pub fn set_program(&mut self, program: Program) {
        self.asserted &= program == self.program;
        self.program = program;
    }

    /// Lowers `headroom` to what may retire in `ring` before this counter must be updated.
    #[inline]
    pub fn limit(&self, ring: Ring, headroom: &mut Events) {
        if !self.program.counts_in(ring) {
            return;
        }
        let until_overflow = VALUE_MASK - self.value + 1;
        match self.program.condition {
            Condition::Never => {}
            // Edges depend on the order of events, so each batch ends where the condition changes.
            Condition::With(event) | Condition::Without(event) if self.program.edge => {
                let with = self.program.condition == Condition::With(event);
                if event.is_time() || event == Event::Instructions {
                    if with && !self.asserted {
                        headroom.limit(event, 1);
                    }
                } else {
                    headroom.limit(event, 1);
                    if !with && !self.asserted {
                        headroom.limit(Event::Cycles, 1);
                    }
                }
            }
            _ if !self.program.interrupts && !self.is_precise => {}
            Condition::With(event) => headroom.limit(event, until_overflow),
            Condition::Without(_) => headroom.limit(Event::Cycles, until_overflow),
        }
    }

    /// Counts a batch, and tells whether the counter overflowed.
    #[inline]
    pub fn advance(&mut self, ring: Ring, events: &Events) -> bool {
        let increment = if self.program.edge {
            self.rising_edges(ring, events)
        } else {
            self.matching_cycles(ring, events)
        };
        let overflowed = increment > VALUE_MASK - self.value;
        self.value = self.value.wrapping_add(increment) & VALUE_MASK;
        overflowed
    }

    #[inline]
    fn matching_cycles(&self, ring: Ring, events: &Events) -> u64 {
        match self.program.condition {
            Condition::With(event) if self.program.counts_in(ring) => events.get(event),
            Condition::Without(event) if self.program.counts_in(ring) => {
                events.cycles.saturating_sub(events.get(event))
            }
            _ => 0,
        }
    }

    /// Within the headroom, the event happens in all of a batch's cycles, none, or the last alone.
    fn rising_edges(&mut self, ring: Ring, events: &Events) -> u64 {
        if events.cycles == 0 {
            return 0;
        }
        let matching = self.matching_cycles(ring, events);
        let (at_start, at_end) = match self.program.condition {
            _ if matching == 0 => (false, false),
            _ if matching >= events.cycles => (true, true),
            Condition::With(_) => (false, true),
            _ => (true, false),
        };
        let rose = if at_start { !self.asserted } else { at_end };
        self.asserted = at_end;
        rose.into()
    }
}
