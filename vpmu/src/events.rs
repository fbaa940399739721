//! The events that can be counted, and their encodings.

/// A number for each event that the PMU can count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Events {
    /// Unhalted core cycles.
    pub cycles: u64,
    /// Unhalted reference cycles.
    pub reference_cycles: u64,
    /// Instructions retired.
    pub instructions: u64,
    /// Branch instructions retired, taken or not.
    pub branches: u64,
    /// Taken near branches retired.
    pub taken_branches: u64,
    /// Conditional branches retired, taken or not.
    pub conditional_branches: u64,
}

impl Events {
    /// The [headroom](crate::Vpmu::headroom) of a PMU that has nothing to report.
    pub const UNLIMITED: Self = Self {
        cycles: u64::MAX,
        reference_cycles: u64::MAX,
        instructions: u64::MAX,
        branches: u64::MAX,
        taken_branches: u64::MAX,
        conditional_branches: u64::MAX,
    };

    #[inline]
    pub(crate) fn get(&self, event: Event) -> u64 {
        match event {
            Event::Cycles => self.cycles,
            Event::ReferenceCycles => self.reference_cycles,
            Event::Instructions => self.instructions,
            Event::Branches => self.branches,
            Event::TakenBranches => self.taken_branches,
            Event::ConditionalBranches => self.conditional_branches,
        }
    }

    /// Lowers the number for `event` to `limit`.
    #[inline]
    pub(crate) fn limit(&mut self, event: Event, limit: u64) {
        let field = match event {
            Event::Cycles => &mut self.cycles,
            Event::ReferenceCycles => &mut self.reference_cycles,
            Event::Instructions => &mut self.instructions,
            Event::Branches => &mut self.branches,
            Event::TakenBranches => &mut self.taken_branches,
            Event::ConditionalBranches => &mut self.conditional_branches,
        };
        *field = limit.min(*field);
    }
}

/// One field of [`Events`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    Cycles,
    ReferenceCycles,
    Instructions,
    Branches,
    TakenBranches,
    ConditionalBranches,
}

impl Event {
    /// The event with this event select and unit mask, if we can measure it.
    pub fn decode(select: u8, umask: u8) -> Option<Self> {
        match (select, umask) {
            (0x3C, 0x00) => Some(Self::Cycles),
            (0x3C, 0x01) => Some(Self::ReferenceCycles),
            (0xC0, 0x00) => Some(Self::Instructions),
            (0xC4, 0x00) => Some(Self::Branches),
            (0xC4, 0x11) => Some(Self::ConditionalBranches),
            (0xC4, 0x20) => Some(Self::TakenBranches),
            _ => None,
        }
    }

    /// The event of a fixed-function counter.
    pub fn of_fixed_counter(index: usize) -> Option<Self> {
        [Self::Instructions, Self::Cycles, Self::ReferenceCycles].get(index).copied()
    }

    /// Whether a clock alone can measure the event.
    pub fn is_time(self) -> bool {
        matches!(self, Self::Cycles | Self::ReferenceCycles)
    }
}
