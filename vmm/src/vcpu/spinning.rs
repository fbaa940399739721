//! Tells when a guest's kernel has spun for so long that it must be waiting for a preempted vCPU.

use std::time::{Duration, Instant};

/// PAUSEs that are further apart than this are of different loops.
const LONGEST_GAP: Duration = Duration::from_micros(10);
/// A vCPU that has a host CPU answers an IPI, or leaves a lock, sooner than this.
const PATIENCE: Duration = Duration::from_micros(100);
/// Long enough for the host to move the other vCPU to this one's CPU.
const NAP: Duration = Duration::from_micros(50);

/// When the current loop began, and when its latest PAUSE ended.
#[derive(Default)]
pub struct Spinning(Option<(Instant, Instant)>);

impl Spinning {
    /// Notes a PAUSE at `now`. If it is time for one, `nap` sleeps for at most the time that it is
    /// given, and says when it woke.
    pub fn pause(&mut self, now: Instant, nap: impl FnOnce(Duration) -> Instant) {
        let going_on = self.0.filter(|&(_, latest)| now - latest <= LONGEST_GAP);
        let began = going_on.map_or(now, |(began, _)| began);
        self.0 = Some((began, if now - began >= PATIENCE { nap(NAP) } else { now }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn naps(pauses: u32, gap: Duration) -> u32 {
        let (mut spinning, mut now, mut naps) = (Spinning::default(), Instant::now(), 0);
        for _ in 0..pauses {
            now += gap;
            spinning.pause(now, |length| {
                (now, naps) = (now + length, naps + 1);
                now
            });
        }
        naps
    }

    #[test]
    fn only_a_long_loop_sleeps_and_then_at_each_turn() {
        assert_eq!(naps(100, PATIENCE / 100), 0);
        assert_eq!(naps(110, PATIENCE / 100), 10);
        assert_eq!(naps(1000, 2 * LONGEST_GAP), 0);
    }
}
