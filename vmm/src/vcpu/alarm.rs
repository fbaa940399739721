//! A deadline in a thread's CPU time, for executors that can only wait by the machine's clock.

use std::time::{Duration, Instant};

use executor::{Clock, vcpu_time};

/// An executor that is running notices a deadline within this time.
pub const PROMPT: Duration = Duration::from_micros(200);

/// An alarm that is due rings after this many late looks, in case every look is late.
const MOST_LATE_LOOKS: u8 = 2;

/// How much of a host CPU a thread has lately had while it wanted one.
///
/// Each look at the CPU time costs the guest an exit. On a busy host, a wait that allows for the
/// time to be lost takes one look where it would take several.
#[derive(Clone, Copy, Default)]
pub struct CpuShare {
    ran: Duration,
    passed: Duration,
}

impl CpuShare {
    /// The share is that of about this much recent time.
    const MEMORY: Duration = Duration::from_millis(100);
    /// If the host falls idle, the next sample is at most this many times too late.
    const LONGEST_STRETCH: f64 = 4.0;

    /// Notes that the thread `ran` for this long, while this much time `passed`.
    pub fn observe(&mut self, ran: Duration, passed: Duration) {
        if self.passed > Self::MEMORY {
            *self = Self { ran: self.ran / 2, passed: self.passed / 2 };
        }
        *self = Self { ran: self.ran + ran, passed: self.passed + passed };
    }

    /// How long it is likely to take to run for `cpu_time`.
    fn stretch(self, cpu_time: Duration) -> Duration {
        if self.ran.is_zero() {
            return cpu_time;
        }
        cpu_time.mul_f64(self.passed.div_duration_f64(self.ran).clamp(1.0, Self::LONGEST_STRETCH))
    }
}

/// Rings on the thread that set it.
pub struct Alarm {
    clock: Clock,
    /// The thread's CPU time at which it may ring, and at which it should.
    earliest: Duration,
    due: Duration,
    /// When to look at the CPU time, which takes a system call.
    deadline: u64,
    late_looks: u8,
    rang: Option<Instant>,
}

impl Alarm {
    /// Rings once the thread has run for `delay` from `now`, or up to `slack` sooner.
    pub fn new(
        clock: Clock,
        now: Duration,
        delay: Duration,
        slack: Duration,
        share: CpuShare,
    ) -> Self {
        let due = now.saturating_add(delay);
        let (earliest, deadline) = (due.saturating_sub(slack), after(&clock, share.stretch(delay)));
        Self { clock, earliest, due, deadline, late_looks: 0, rang: None }
    }

    /// When the next [`poll`](Self::poll) is needed, by the machine's clock.
    pub fn deadline(&self) -> u64 {
        self.deadline
    }

    /// Whether it has rung by `time`. If the host preempted the thread, this puts the deadline off.
    pub fn poll(&mut self, time: u64) -> bool {
        if self.rang.is_none() && time >= self.deadline {
            // A late look comes as the thread returns from preemption. That is mostly in one of the
            // guest's handlers, or with its timer interrupt waiting, so the look is made again.
            let is_prompt = time < self.deadline.saturating_add(ticks(&self.clock, PROMPT));
            let (looked, now) = (Instant::now(), vcpu_time());
            let mut wait = self.due.saturating_sub(now);
            if is_prompt || self.late_looks == MOST_LATE_LOOKS {
                self.rang = (now >= self.earliest).then_some(looked);
            } else if wait < PROMPT {
                self.late_looks += 1;
                wait = PROMPT.mul_f32(0.5 + 1.5 * fastrand::f32());
            }
            self.deadline = after(&self.clock, wait);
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

#[cfg(test)]
mod tests {
    use super::*;
    use executor::Calibration;

    #[test]
    fn a_wait_allows_for_the_share_of_the_cpu_that_was_lately_lost() {
        let (mut share, unit) = (CpuShare::default(), Duration::from_millis(10));
        let mut stretch_after = |ran: Duration, passed: Duration| {
            (0..100).for_each(|_| share.observe(ran, passed));
            share.stretch(unit).div_duration_f64(unit)
        };
        assert!((stretch_after(unit, 2 * unit) - 2.0).abs() < 0.01);
        assert_eq!(stretch_after(unit, 100 * unit), CpuShare::LONGEST_STRETCH);
        assert!((stretch_after(unit, unit) - 1.0).abs() < 0.01);
    }

    #[test]
    fn time_off_the_cpu_does_not_ring_it_early() {
        let (clock, delay) = (Calibration::start().finish(), Duration::from_millis(20));
        let start = vcpu_time();
        let mut alarm = Alarm::new(clock, start, delay, delay, CpuShare::default());
        std::thread::sleep(2 * delay);
        assert!(!alarm.poll(clock.now()));
        while !alarm.poll(clock.now()) {}
        assert!(vcpu_time() - start < 2 * delay);
    }
}
