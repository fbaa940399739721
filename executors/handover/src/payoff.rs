//! Decides, for each address space, whether leaving the engine pays.
//!
//! Each has a balance. Time that native execution saves, or would have saved, is paid in, and the cost
//! of its exits is taken out. An address space runs natively while its balance is positive. So
//! a short program never leaves the engine, and one that traps all the time comes back to it.

use executor::CpuState;
use executor::bits::seg::FS;

/// How many times as long user code takes in the engine.
const SLOWDOWN: i64 = 4;
// The rest are in bare round trips.
/// What an exit costs, with its mappings and the caches that it empties.
const EXIT_COST: i64 = 3;
/// No slice of the engine's, and no exit, takes longer unless the host has preempted it.
const LONGEST_SLICE: i64 = 16;
const LONGEST_EXIT: i64 = 32;
const MOST_SAVED: i64 = 8192;

/// What an address space must have lost in the engine to be tried out, and what it may lose then.
#[derive(Clone, Copy)]
struct Trial {
    debt: i64,
    stake: i64,
}

/// One after another, for as long as they fail. The stakes rise at first, since a large program maps
/// much before it gains, and is slower than usual in the engine while its code is new.
const TRIALS: [Trial; 5] = [
    Trial { debt: 1024, stake: 256 },
    Trial { debt: 1024, stake: 1024 },
    Trial { debt: 2048, stake: 6144 },
    Trial { debt: 4096, stake: 512 },
    Trial { debt: 8192, stake: 512 },
];
/// A build of small files starts many large programs that end before they gain. So each time that
/// this many are tried with no success between, the wait for any trial doubles, to a limit.
const TRIES_TO_DOUBLE: u32 = 3;
const MOST_DOUBLINGS: u32 = 3;
const ACCOUNTS: usize = 1024;

/// Tells address spaces apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Space(u64);

impl Space {
    /// A new process often gets the page tables of one that has ended, but seldom its thread-local
    /// storage. That of one process's threads lies close together.
    pub fn of(state: &CpuState) -> Self {
        Self(state.cr3 ^ state.segments[FS].base >> 34)
    }
}

#[derive(Clone, Copy)]
struct Account {
    space: Space,
    balance: i64,
    /// The index of the trial that it is in, or is waiting for.
    trial: usize,
}

/// All times are in ticks of the host's TSC.
pub struct Payoff {
    round_trip: i64,
    tries: u32,
    /// By a hash. Two that share a place only make a poor guess.
    accounts: Box<[Option<Account>]>,
}

impl Payoff {
    pub fn new(round_trip: u64) -> Self {
        Self { round_trip: round_trip as i64, tries: 0, accounts: vec![None; ACCOUNTS].into() }
    }

    /// The ticks that each round trip of a trial's debt now stands for.
    fn debt_unit(&self) -> i64 {
        self.round_trip << (self.tries / TRIES_TO_DOUBLE)
    }

    fn account(&mut self, space: Space) -> &mut Account {
        let balance = -TRIALS[0].debt * self.debt_unit();
        let place =
            &mut self.accounts[(space.0.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 54) as usize];
        place.take_if(|account| account.space != space);
        place.get_or_insert(Account { space, balance, trial: 0 })
    }

    /// Has `space` wait in the engine for the trial with this index, or else the last.
    fn send_back(&mut self, space: Space, trial: usize) {
        let trial = trial.min(TRIALS.len() - 1);
        let balance = -TRIALS[trial].debt * self.debt_unit();
        *self.account(space) = Account { space, balance, trial };
    }

    /// Whether `space` should run natively now.
    pub fn pays(&mut self, space: Space) -> bool {
        self.account(space).balance > 0
    }

    /// Its user code has run for `ticks` in the engine. If `has_trapped`, it then entered the kernel.
    pub fn ran_in_engine(&mut self, space: Space, ticks: u64, has_trapped: bool) {
        let (round_trip, debt_unit) = (self.round_trip, self.debt_unit());
        let account = self.account(space);
        if account.balance <= 0 {
            let saving = (ticks as i64).min(LONGEST_SLICE * round_trip) / SLOWDOWN * (SLOWDOWN - 1);
            let cost = i64::from(has_trapped) * EXIT_COST * round_trip;
            let Trial { debt, stake } = TRIALS[account.trial];
            account.balance = match account.balance + saving - cost {
                1.. => stake * round_trip,
                balance => balance.max(-debt * debt_unit),
            };
            let is_tried = account.balance > 0 && account.trial == 0;
            self.tries = (self.tries + u32::from(is_tried)).min(MOST_DOUBLINGS * TRIES_TO_DOUBLE);
        }
    }

    /// It has run natively for `ticks`, which cost `overhead` more.
    pub fn ran_natively(&mut self, space: Space, ticks: u64, overhead: u64) {
        let round_trip = self.round_trip;
        let account = self.account(space);
        // Each side spends about half a round trip on filling the caches that the other has emptied.
        let refill = round_trip / 2;
        let work = (ticks.min((MOST_SAVED * round_trip) as u64) as i64 - refill).max(0);
        let cost = (overhead as i64).min(LONGEST_EXIT * round_trip) + 2 * refill;
        account.balance += work * (SLOWDOWN - 1) - cost;
        if account.balance >= MOST_SAVED * round_trip {
            (account.balance, account.trial) = (MOST_SAVED * round_trip, 0);
            self.tries = 0;
        } else if account.balance <= 0 {
            let next = account.trial + 1;
            self.send_back(space, next);
        }
    }

    /// It cannot run natively for now.
    pub fn refuse(&mut self, space: Space) {
        self.send_back(space, TRIALS.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROUND_TRIP: u64 = 20_000;

    /// The share of `stretches`, each of this many native ticks and then a trap, that run natively.
    fn native_share(payoff: &mut Payoff, root: u64, stretches: u32, ticks: u64) -> f64 {
        let space = Space(root);
        let mut run = |_: &u32| {
            let pays = payoff.pays(space);
            match pays {
                true => payoff.ran_natively(space, ticks, 2 * ROUND_TRIP),
                false => payoff.ran_in_engine(space, SLOWDOWN as u64 * ticks, true),
            }
            pays
        };
        (0..stretches).filter(&mut run).count() as f64 / f64::from(stretches)
    }

    #[test]
    fn only_code_that_seldom_traps_leaves_the_engine() {
        let mut payoff = Payoff::new(ROUND_TRIP);
        assert_eq!(native_share(&mut payoff, 0x1000, 10_000, ROUND_TRIP / 10), 0.0);
        assert_eq!(native_share(&mut payoff, 0x2000, 3, 2 * ROUND_TRIP), 0.0);
        assert!(native_share(&mut payoff, 0x3000, 100_000, 2 * ROUND_TRIP) > 0.99);
    }

    #[test]
    fn programs_that_end_before_they_gain_are_soon_not_tried() {
        let mut payoff = Payoff::new(ROUND_TRIP);
        let is_tried = |payoff: &mut Payoff, root: u64| {
            let space = Space(root << 12);
            (0..400).for_each(|_| payoff.ran_in_engine(space, 10 * ROUND_TRIP, false));
            let is_tried = payoff.pays(space);
            while payoff.pays(space) {
                payoff.ran_natively(space, 0, 2 * ROUND_TRIP);
            }
            is_tried
        };
        assert_eq!((1..100).filter(|&root| is_tried(&mut payoff, root)).count(), 6);
        assert!(native_share(&mut payoff, 0, 100_000, 10 * ROUND_TRIP) > 0.99);
        assert!(is_tried(&mut payoff, 100));
    }

    #[test]
    fn a_program_is_followed_from_phase_to_phase() {
        let mut payoff = Payoff::new(ROUND_TRIP);
        for _ in 0..3 {
            assert!(native_share(&mut payoff, 0x1000, 100_000, 10 * ROUND_TRIP) > 0.99);
            assert!(native_share(&mut payoff, 0x1000, 1_000_000, ROUND_TRIP / 100) < 0.01);
        }
    }
}
