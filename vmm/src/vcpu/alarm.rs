//! A deadline in a thread's CPU time, for executors that can only wait by the machine's clock.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use crate::machine::Clock;

/// An executor that is running notices a deadline within this time.
pub const PROMPT: Duration = Duration::from_micros(200);

/// Rings on the thread that set it.
pub struct Alarm {
    clock: Clock,
    /// The thread's CPU time at which it may ring, and at which it should.
    earliest: Duration,
    due: Duration,
    /// When to look at the CPU time, which takes a system call.
    deadline: u64,
    rang: Option<Instant>,
}

impl Alarm {
    /// Rings once the thread has run for `delay` from `now`, or up to `slack` sooner.
    pub fn new(clock: Clock, now: Duration, delay: Duration, slack: Duration) -> Self {
        let due = now.saturating_add(delay);
        let (earliest, deadline) = (due.saturating_sub(slack), after(&clock, delay));
        Self { clock, earliest, due, deadline, rang: None }
    }

    /// When the next [`poll`](Self::poll) is needed, by the machine's clock.
    pub fn deadline(&self) -> u64 {
        self.deadline
    }

    /// Whether it has rung. If the host preempted the thread, this puts the deadline off.
    pub fn poll(&mut self) -> bool {
        if self.rang.is_none() && self.clock.now() >= self.deadline {
            // A late look comes as the thread returns from preemption, with the guest's timer
            // interrupt waiting. Ringing early then would put too many samples in its handler.
            let is_prompt =
                self.clock.now() < self.deadline.saturating_add(ticks(&self.clock, PROMPT));
            let (looked, now) = (Instant::now(), thread_time());
            self.rang = (now >= if is_prompt { self.earliest } else { self.due }).then_some(looked);
            self.deadline = after(&self.clock, self.due.saturating_sub(now));
        }
        self.rang.is_some()
    }

    /// When it rang, if it has.
    pub fn rang(&self) -> Option<Instant> {
        self.rang
    }
}

fn after(clock: &Clock, delay: Duration) -> u64 {
    clock.now().saturating_add(ticks(clock, delay))
}

fn ticks(clock: &Clock, time: Duration) -> u64 {
    (time.as_secs_f64() * 1e3 * f64::from(clock.khz())) as u64
}

/// The CPU time of the calling thread.
pub fn thread_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine::Calibration;

    #[test]
    fn time_off_the_cpu_does_not_ring_it_early() {
        let (clock, delay) = (Calibration::start().finish(), Duration::from_millis(20));
        let start = thread_time();
        let mut alarm = Alarm::new(clock, start, delay, delay);
        std::thread::sleep(2 * delay);
        assert!(!alarm.poll());
        while !alarm.poll() {}
        assert!(thread_time() - start < 2 * delay);
    }
}
