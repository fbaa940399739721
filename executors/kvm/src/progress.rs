//! Keeps a short sampling period from starving the guest.
//!
//! Entering a guest can take longer than the period, above all when the host has page faults to
//! serve first. The timer then ends every run before its first instruction, and each sample lands
//! on the same address.

/// Judges the runs that the timer ended.
#[derive(Default)]
pub struct Progress {
    /// The length of the runs since the registers last changed.
    withheld: u64,
}

impl Progress {
    /// The shortest that the next run should be.
    pub fn shortest_run(&self) -> u64 {
        2 * self.withheld
    }

    /// How many of a run's `ticks` to count as the guest's.
    ///
    /// A run that left the registers as they were is made again for longer. After `patience` ticks
    /// the guest is taken to be spinning, and all of that time is its own.
    pub fn count(&mut self, ticks: u64, has_stood_still: bool, patience: u64) -> u64 {
        let total = std::mem::take(&mut self.withheld).saturating_add(ticks);
        match has_stood_still {
            false => ticks,
            true if total >= patience => total,
            true => {
                self.withheld = total;
                0
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PERIOD: u64 = 20;
    const PATIENCE: u64 = 200;

    /// Runs until something is counted, on a host that needs `entry` ticks to get the guest going.
    fn first_count(progress: &mut Progress, entry: u64) -> (u64, bool) {
        loop {
            let ticks = PERIOD.max(progress.shortest_run());
            match progress.count(ticks, ticks <= entry, PATIENCE) {
                0 => {}
                counted => return (counted, ticks > entry),
            }
        }
    }

    #[test]
    fn no_cycle_is_counted_until_the_guest_has_run() {
        let mut progress = Progress::default();
        assert_eq!(first_count(&mut progress, 100), (120, true));
        assert_eq!(first_count(&mut progress, 5), (PERIOD, true));
    }

    #[test]
    fn a_spinning_guest_loses_no_cycle() {
        assert_eq!(first_count(&mut Progress::default(), u64::MAX), (20 + 40 + 120 + 360, false));
    }
}
