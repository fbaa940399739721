//! Waits out a short halt with the vCPU's state left in the native executor.
//!
//! Taking the state back, sleeping and being woken cost six system calls and the host's wake-up
//! latency. So the thread spins for a while first, if recent halts have been short. A vCPU that idles,
//! or whose waker needs the same host core, soon stops spinning.

use executor::Pending;

/// The longest spin, and the shortest that is worth making, in microseconds.
const LONGEST: u64 = 200;
const SHORTEST: u64 = 10;

pub struct HaltPoll {
    ticks_per_microsecond: u64,
    /// How many ticks the next spin may take.
    window: u64,
    /// When a halt began that outlasted its spin.
    halted_at: Option<u64>,
}

impl HaltPoll {
    pub fn new(ticks_per_second: u64) -> Self {
        Self { ticks_per_microsecond: ticks_per_second / 1_000_000, window: 0, halted_at: None }
    }

    /// Spins for a vCPU that has halted with interrupts on. Returns whether it now has one to take,
    /// and nothing else that needs the engine or the machine. `now` reads the host's TSC.
    pub fn wait(
        &mut self,
        mut poll: impl FnMut() -> Pending,
        mut now: impl FnMut() -> u64,
    ) -> bool {
        let start = now();
        loop {
            let pending = poll();
            if pending.stop || pending.nmi {
                return false;
            }
            if pending.interrupt {
                return true;
            }
            if now().wrapping_sub(start) >= self.window {
                self.halted_at = Some(start);
                return false;
            }
            std::hint::spin_loop();
        }
    }

    /// The vCPU is about to run. If it has slept, the length of its halt sets the next spin.
    pub fn resume(&mut self, now: u64) {
        let Some(start) = self.halted_at.take() else { return };
        let [shortest, longest] = [SHORTEST, LONGEST].map(|it| it * self.ticks_per_microsecond);
        self.window = match self.window / 2 {
            _ if now.wrapping_sub(start) <= longest => (2 * self.window).clamp(shortest, longest),
            half if half >= shortest => half,
            _ => 0,
        };
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// Halts for so many microseconds. Returns for how long it spun, and whether that was enough.
    fn halt(poll: &mut HaltPoll, length: u64) -> (u64, bool) {
        let time = Cell::new(0);
        let pending = || {
            time.set(time.get() + 1);
            Pending { interrupt: time.get() >= length, ..Pending::default() }
        };
        let is_woken = poll.wait(pending, || time.get());
        poll.resume(length);
        (time.get(), is_woken)
    }

    #[test]
    fn it_learns_to_outwait_short_halts_and_gives_up_on_long_ones() {
        let mut poll = HaltPoll::new(1_000_000);
        let short = [70; 5].map(|length| halt(&mut poll, length));
        assert_eq!(short, [(1, false), (10, false), (20, false), (40, false), (70, true)]);
        assert_eq!([4000; 6].map(|length| halt(&mut poll, length).0), [80, 40, 20, 10, 1, 1]);
    }

    #[test]
    fn an_nmi_or_a_stop_comes_before_an_interrupt() {
        let interrupt = Pending { interrupt: true, ..Pending::default() };
        for pending in [Pending { nmi: true, ..interrupt }, Pending { stop: true, ..interrupt }] {
            assert!(!HaltPoll::new(1_000_000).wait(|| pending, || 0));
        }
    }
}
