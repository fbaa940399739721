//! Decides, for each address space, whether leaving the engine pays.
//!
//! Each has a balance. Time that native execution saves, or would have saved, is paid in, and the cost
//! of its exits is taken out. An address space runs natively while its balance is positive. So
//! a short program never leaves the engine, and one that traps all the time comes back to it.

/// How many times as long user code takes in the engine.
const SLOWDOWN: i64 = 4;
/// An exit costs this many bare round trips, with its mappings and the caches that it empties.
const EXIT_COST: i64 = 3;
/// In round trips: the stake with which an address space is tried out, and the most that it can save.
const STAKE: i64 = 256;
const MOST_SAVED: i64 = 2048;
/// No slice of the engine's, and no exit, takes more round trips unless the host has preempted it.
const LONGEST_SLICE: i64 = 16;
const LONGEST_EXIT: i64 = 32;
/// In stakes: the debt of a new one, which is about what mapping a large program costs. One that has
/// lost its stake waits twice as long for the next, up to the longest wait.
const FIRST_WAIT: i64 = 4;
const LONGEST_WAIT: i64 = 16;
const ACCOUNTS: usize = 1024;

#[derive(Clone, Copy, Default)]
struct Account {
    root: u64,
    balance: i64,
    /// The debt that it starts with when it next comes back to the engine, in stakes.
    wait: i64,
}

/// All times are in ticks of the host's TSC.
pub struct Payoff {
    round_trip: i64,
    /// By a hash of the page tables' root. Two that share an account only make a poor guess.
    accounts: Box<[Account]>,
}

impl Payoff {
    pub fn new(round_trip: u64) -> Self {
        Self { round_trip: round_trip as i64, accounts: vec![Account::default(); ACCOUNTS].into() }
    }

    fn account(&mut self, root: u64) -> &mut Account {
        let account = &mut self.accounts[(root.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 54) as usize];
        if account.root != root || account.wait == 0 {
            *account =
                Account { root, balance: -FIRST_WAIT * STAKE * self.round_trip, wait: FIRST_WAIT };
        }
        account
    }

    /// Whether the address space at `root` should run natively now.
    pub fn pays(&mut self, root: u64) -> bool {
        self.account(root).balance > 0
    }

    /// Its user code has run for `ticks` in the engine. If `has_trapped`, it then entered the kernel.
    pub fn ran_in_engine(&mut self, root: u64, ticks: u64, has_trapped: bool) {
        let round_trip = self.round_trip;
        let account = self.account(root);
        if account.balance <= 0 {
            let saving = (ticks as i64).min(LONGEST_SLICE * round_trip) / SLOWDOWN * (SLOWDOWN - 1);
            let balance =
                account.balance + saving - i64::from(has_trapped) * EXIT_COST * round_trip;
            account.balance = match balance {
                1.. => STAKE * round_trip,
                _ => balance.max(-account.wait * STAKE * round_trip),
            };
        }
    }

    /// It has run natively for `ticks`, which cost `overhead` more.
    pub fn ran_natively(&mut self, root: u64, ticks: u64, overhead: u64) {
        let round_trip = self.round_trip;
        let account = self.account(root);
        // Each side spends about half a round trip on filling the caches that the other has emptied.
        let refill = round_trip / 2;
        let work = (ticks.min((MOST_SAVED * round_trip) as u64) as i64 - refill).max(0);
        let cost = (overhead as i64).min(LONGEST_EXIT * round_trip) + 2 * refill;
        account.balance += work * (SLOWDOWN - 1) - cost;
        if account.balance >= MOST_SAVED * round_trip {
            (account.balance, account.wait) = (MOST_SAVED * round_trip, 1);
        } else if account.balance <= 0 {
            account.balance = -account.wait * STAKE * round_trip;
            account.wait = (2 * account.wait).min(LONGEST_WAIT);
        }
    }

    /// It cannot run natively for now.
    pub fn refuse(&mut self, root: u64) {
        let balance = -LONGEST_WAIT * STAKE * self.round_trip;
        *self.account(root) = Account { root, balance, wait: LONGEST_WAIT };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROUND_TRIP: u64 = 20_000;

    /// The share of `stretches`, each of this many native ticks and then a trap, that run natively.
    fn native_share(payoff: &mut Payoff, root: u64, stretches: u32, ticks: u64) -> f64 {
        let mut run = |_: &u32| {
            let pays = payoff.pays(root);
            match pays {
                true => payoff.ran_natively(root, ticks, 2 * ROUND_TRIP),
                false => payoff.ran_in_engine(root, SLOWDOWN as u64 * ticks, true),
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
    fn a_program_is_followed_from_phase_to_phase() {
        let mut payoff = Payoff::new(ROUND_TRIP);
        for _ in 0..3 {
            assert!(native_share(&mut payoff, 0x1000, 100_000, 10 * ROUND_TRIP) > 0.99);
            assert!(native_share(&mut payoff, 0x1000, 100_000, ROUND_TRIP / 100) < 0.01);
        }
    }
}
