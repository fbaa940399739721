//! The log that translated code writes, and what it says of counts and branches.

use executor::Recording;
use vpmu::{Branch, BranchKind, Events, Ring, Vpmu};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::stub::layout::LOG;

/// With less room than this, the engine runs up to the overflow.
const FEWEST_SLOTS: u64 = 128;
const SLOTS: u64 = (LOG.end - LOG.start) / 4;

/// No stretch is long enough to retire this many instructions.
pub const MOST_UNLOGGED: u64 = 1 << 40;

/// What translated code keeps, from the quickest to the fullest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Logging {
    /// No log. Its pointer only counts instructions.
    Off,
    /// Each entry takes one slot, so the log's length nearly counts the taken branches.
    Plain,
    /// A long entry takes several, so that the length also bounds the instructions.
    Padded,
}

impl Logging {
    /// The least that serves `recording`.
    pub fn suiting(Recording { room, pmu, .. }: &Recording) -> Self {
        let needs_branches = pmu.is_recording() || pmu.counts_branches() != (false, false);
        let is_needed = needs_branches || room.instructions < 2 * MOST_UNLOGGED;
        if is_needed { Self::filling(room) } else { Self::Off }
    }

    /// What is needed for the log to fill near the end of `room`.
    pub fn filling(room: &Events) -> Self {
        let is_ample = room.instructions / u64::from(Entry::MOST_INSTRUCTIONS) > SLOTS / 4;
        if is_ample { Self::Plain } else { Self::Padded }
    }

    fn slot_instructions(self) -> u8 {
        match self {
            Self::Off | Self::Plain => Entry::MOST_INSTRUCTIONS,
            Self::Padded => 16,
        }
    }
}

/// One way out of a trace, and all that the trace has retired by then, as a constant.
///
/// From the bottom it has the instructions, the branches not taken, whether it is a taken branch,
/// whether a conditional one, and the exit's number. Its further slots come first, and hold zero.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Entry(pub u32);

impl Entry {
    pub const NONE: Self = Self(0);
    pub const MOST_INSTRUCTIONS: u8 = 63;
    pub const MOST_NOT_TAKEN: u8 = 7;
    pub const MOST_SLOTS: u64 = 4;
    pub const MOST_EXITS: usize = 1 << 21;

    pub fn new(exit: usize, instructions: u8, not_taken: u8, kind: Option<BranchKind>) -> Self {
        let flags =
            u32::from(kind.is_some()) | u32::from(kind == Some(BranchKind::Conditional)) << 1;
        Self((exit as u32) << 11 | flags << 9 | u32::from(not_taken) << 6 | u32::from(instructions))
    }

    pub fn instructions(self) -> u8 {
        self.0 as u8 & Self::MOST_INSTRUCTIONS
    }

    pub fn not_taken(self) -> u8 {
        (self.0 >> 6) as u8 & Self::MOST_NOT_TAKEN
    }

    pub fn exit(self) -> usize {
        self.0 as usize >> 11
    }

    pub fn slots(self, logging: Logging) -> u8 {
        self.instructions().div_ceil(logging.slot_instructions())
    }
}

/// What an entry's number stands for.
#[derive(Clone, Copy)]
pub struct Exit {
    /// Where its trace begins, which is where the entry before it led.
    pub trace: u64,
    pub from: u64,
    /// `None` if the trace just ends.
    pub kind: Option<BranchKind>,
}

/// How many slots can fill with no counter overflowing, if that is enough to leave the engine for.
pub fn room(room: &Events, retired: &Events, logging: Logging) -> Option<usize> {
    let left = |room: u64, retired: u64| room.saturating_sub(retired).saturating_sub(1);
    let branches = left(room.branches, retired.branches)
        .min(left(room.conditional_branches, retired.conditional_branches));
    let limits = [
        left(room.taken_branches, retired.taken_branches),
        // A trace can run between the last entry and the store that finds the log full.
        (branches / u64::from(Entry::MOST_NOT_TAKEN + 1)).saturating_sub(1),
        (left(room.instructions, retired.instructions) / u64::from(logging.slot_instructions()))
            .saturating_sub(2 * Entry::MOST_SLOTS),
        SLOTS,
    ];
    limits.into_iter().min().filter(|&slots| slots >= FEWEST_SLOTS).map(|slots| slots as usize)
}

/// Adds up `entries`, of which there are at most a logful, for the events that have a counter.
pub fn count(entries: &[Entry], Recording { retired, pmu, .. }: &mut Recording) {
    let taken = sum::<{ 1 << 9 }>(entries);
    retired.instructions += sum::<{ Entry::MOST_INSTRUCTIONS as u32 }>(entries);
    retired.taken_branches += taken;
    if pmu.counts_branches().1 {
        let not_taken = sum::<{ (Entry::MOST_NOT_TAKEN as u32) << 6 }>(entries);
        retired.branches += not_taken + taken;
        retired.conditional_branches += not_taken + sum::<{ 1 << 10 }>(entries);
    }
}

/// One field at a time, since the compiler makes vector code of only so plain a loop.
fn sum<const FIELD: u32>(entries: &[Entry]) -> u64 {
    let sum = entries.iter().fold(0u32, |sum, entry| sum.wrapping_add(entry.0 & FIELD));
    (sum >> FIELD.trailing_zeros()).into()
}

/// Records those of `entries` that can still matter. The last of them led to `last_target`.
pub fn record(
    entries: &[Entry],
    last_target: u64,
    exit: impl Fn(Entry) -> Option<Exit>,
    pmu: &mut Vpmu,
) {
    if !pmu.is_recording() {
        return;
    }
    let exit = |&entry: &Entry| exit(entry);
    let first = first_that_matters(entries, exit, pmu).unwrap_or(0);
    let mut exits = entries[first..].iter().filter_map(exit).peekable();
    while let Some(Exit { from, kind, .. }) = exits.next() {
        if let Some(kind) = kind {
            let to = exits.peek().map_or(last_target, |next| next.trace);
            pmu.record(&Branch { from, to, kind, from_ring: Ring::User, to_ring: Ring::User });
        }
    }
}

/// Unless returns take records off again, only the last stackful stays. `None` if that may begin
/// before `entries`.
pub fn first_that_matters(
    entries: &[Entry],
    exit: impl Fn(&Entry) -> Option<Exit>,
    pmu: &Vpmu,
) -> Option<usize> {
    if !pmu.is_recording() {
        return Some(entries.len());
    }
    let is_recorded = |&n: &usize| {
        exit(&entries[n]).and_then(|it| it.kind).is_some_and(|kind| pmu.records(Ring::User, kind))
    };
    let mut newest_first = (0..entries.len()).rev().filter(is_recorded);
    if pmu.call_stack_mode() { None } else { newest_first.nth(pmu.lbr_depth()) }
}
