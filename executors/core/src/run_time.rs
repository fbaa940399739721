//! Run time: the time for which the host has really executed a vCPU.

use std::cell::Cell;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

thread_local! {
    static DELEGATED: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// The CPU time of the calling thread.
pub fn thread_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// The CPU time of the calling thread, and of the processes that have run guest code for it.
pub fn vcpu_time() -> Duration {
    thread_time() + delegated_time()
}

/// The part of [`vcpu_time`] that other processes spent.
pub fn delegated_time() -> Duration {
    DELEGATED.get()
}

/// Adds to [`delegated_time`].
pub fn add_delegated_time(time: Duration) {
    DELEGATED.set(DELEGATED.get() + time);
}

/// Takes the time for which the host preempted a task out of intervals that the TSC has measured.
///
/// Reading a CPU clock takes a system call. Preemption makes an interval long, so short ones are
/// taken as they are.
#[derive(Clone, Copy, Debug)]
pub struct RunTime {
    khz: u64,
    /// The host's TSC and the task's CPU time, in ticks, when that was last read.
    read_at: u64,
    reading: u64,
    /// What has been let through since.
    counted: u64,
}

impl RunTime {
    /// As fractions of a millisecond: the longest interval that is trusted, and the longest time
    /// between readings. What the task does between intervals can make up for that much preemption.
    const LONGEST_TRUSTED: u64 = 10;
    const LONGEST_UNREAD: u64 = 4;

    /// For a host whose TSC runs at `khz`.
    pub fn new(khz: u32) -> Self {
        Self { khz: khz.into(), read_at: 0, reading: 0, counted: 0 }
    }

    /// How many of the `elapsed` ticks up to `now` the task ran for. `cpu_time` reads its clock.
    #[inline]
    pub fn within(&mut self, elapsed: u64, now: u64, cpu_time: impl FnOnce() -> Duration) -> u64 {
        let is_long = elapsed > self.khz / Self::LONGEST_TRUSTED;
        if !is_long && now.wrapping_sub(self.read_at) < self.khz / Self::LONGEST_UNREAD {
            self.counted += elapsed;
            return elapsed;
        }
        let reading = (cpu_time().as_nanos() * u128::from(self.khz) / 1_000_000) as u64;
        let unspent = reading.saturating_sub(self.reading).saturating_sub(self.counted);
        *self = Self { read_at: now, reading, counted: 0, ..*self };
        if is_long { elapsed.min(unspent) } else { elapsed }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn preemption_is_left_out_and_short_intervals_need_no_reading() {
        // A tick is a nanosecond.
        let mut time = RunTime::new(1_000_000);
        let at = |nanoseconds| move || Duration::from_nanos(nanoseconds);
        assert_eq!(time.within(500_000, 9_000_000, at(700_000)), 500_000);
        assert_eq!(time.within(20_000, 9_020_000, || unreachable!()), 20_000);
        assert_eq!(time.within(4_000_000, 13_020_000, at(750_000)), 30_000);
    }
}
