//! Decides when an address space is better translated than run as it is.
//!
//! A JIT compiler's hot page may be one that a stub cannot map for execution. Each visit to it is
//! then an exit. A translation has none, and is several times quicker than the engine.

// These are in bare round trips.
/// Such exits are too many if they come after less native time than this,
const VISIT: u64 = 4;
/// until they are this far ahead. A runtime that is starting up has shorter spells of them.
const MOST_DEBT: u64 = 1536 * VISIT;
/// How long it is then translated for. That doubles each time, up to a limit.
const FIRST_TERM: u64 = 1 << 14;
const LONGEST_TERM: u64 = 1 << 20;

/// All times are in ticks of the host's TSC.
#[derive(Clone, Copy, Default)]
pub struct Fitness {
    debt: u64,
    term: u64,
    left: u64,
}

impl Fitness {
    pub fn wants_translation(&self) -> bool {
        self.left != 0
    }

    /// It has run for `ticks`, in the way that it wanted. If `is_unfit`, such a page ended that.
    pub fn ran(&mut self, ticks: u64, is_unfit: bool, round_trip: u64) {
        self.left = self.left.saturating_sub(ticks);
        self.debt = self.debt.saturating_sub(ticks) + u64::from(is_unfit) * VISIT * round_trip;
        if self.debt > MOST_DEBT * round_trip {
            let term = (2 * self.term).clamp(FIRST_TERM * round_trip, LONGEST_TERM * round_trip);
            *self = Self { debt: 0, term, left: term };
        }
    }
}
