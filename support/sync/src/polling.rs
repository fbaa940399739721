//! Looks out for an event for a moment before sleeping on it, for as long as that pays.
//!
//! In a cloud VM, a sleep and its wake-up take longer than most requests to a device.

use std::time::{Duration, Instant};

/// The longest that one poll lasts.
const LONGEST: Duration = Duration::from_micros(200);
/// How many looks there are for each at the clock.
const PAUSES: u32 = 64;
/// After polls in vain, at most this many waits go without one.
const MOST_SKIPPED: u32 = 64;

/// How one thread's polls have gone.
#[derive(Debug, Default)]
pub struct Polling {
    /// Doubles with each poll in vain, and halves with each that succeeds.
    distrust: u32,
    to_skip: u32,
}

impl Polling {
    /// Returns true if `has_come` soon holds, or if `limit` soon passes. Otherwise, sleep.
    pub fn poll(&mut self, limit: Duration, mut has_come: impl FnMut() -> bool) -> bool {
        if self.to_skip != 0 {
            self.to_skip -= 1;
            return false;
        }
        // It never yields: on a busy host that loses a whole time slice, where a sleeper is woken at once.
        let start = Instant::now();
        while !has_come() {
            match start.elapsed() {
                waited if waited >= limit => break,
                waited if waited >= LONGEST => {
                    self.to_skip = self.distrust / 4;
                    self.distrust = (2 * self.distrust).clamp(1, 4 * MOST_SKIPPED);
                    return false;
                }
                // Reading the clock all the time would slow the core's other hardware thread.
                _ => (0..PAUSES).take_while(|_| !has_come()).for_each(|_| std::hint::spin_loop()),
            }
        }
        self.distrust /= 2;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn polls_in_vain_grow_rare_until_they_succeed_again() {
        let mut polling = Polling::default();
        let mut polls_among = |waits: u32, has_come: bool| {
            let mut has_polled = |_: &u32| {
                let mut looks = 0;
                let look = || {
                    looks += 1;
                    has_come
                };
                assert_eq!(polling.poll(Duration::MAX, look), has_come && looks != 0);
                looks != 0
            };
            (0..waits).filter(&mut has_polled).count()
        };
        assert!(polls_among(1000, false) < 30);
        assert!(polls_among(1000, true) > 900);
    }
}
