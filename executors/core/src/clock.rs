//! The machine's one time-stamp counter: the host's, plus an offset.
//!
//! A guest that was restored from a host with another rate keeps that rate, by a multiplier.
#![allow(unsafe_code, reason = "RDTSC and LFENCE are unsafe intrinsics")]

use std::arch::x86_64::{_mm_lfence, _rdtsc};
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

/// Over this long, the error in reading the two clocks comes to a few parts in a million.
const CALIBRATION_TIME: Duration = Duration::from_millis(10);

/// Rates that differ by less than one part in this many count as equal, as they do in KVM. Two
/// measurements never quite agree, and the guest's NTP can make up twice as much.
const RATE_TOLERANCE: u32 = 4000;
const FRACTION_BITS: u32 = 48;
const UNSCALED: u64 = 1 << FRACTION_BITS;

/// The TSC that every vCPU reads, under any executor, and that runs the APIC timers.
///
/// Copies share the time.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    /// A process makes one clock, which lives as long as it does. `None` follows the host's TSC.
    offset: Option<&'static AtomicU64>,
    khz: u32,
    host_khz: u32,
    /// Its ticks for each of the host's, in fixed point.
    ratio: u64,
}

impl Clock {
    /// The host's TSC at a guessed rate, for waits that need not be exact.
    pub const ROUGH: Self =
        Self { offset: None, khz: 3_000_000, host_khz: 3_000_000, ratio: UNSCALED };

    /// The counter now. The read may run ahead of the instructions before it.
    #[inline]
    pub fn now(&self) -> u64 {
        self.scale(host_tsc()).wrapping_add(self.offset())
    }

    /// Turns a reading of the host's TSC into ticks of this one.
    #[inline]
    pub fn scale(&self, host_ticks: u64) -> u64 {
        ((u128::from(host_ticks) * u128::from(self.ratio)) >> FRACTION_BITS) as u64
    }

    /// Whether it runs at another rate than the host's TSC, which KVM is not asked to do.
    pub fn is_scaled(&self) -> bool {
        self.ratio != UNSCALED
    }

    /// A clock that runs at `khz`, or as near as makes no difference. Set it before it is read.
    pub fn at_rate(self, khz: u32) -> Self {
        let is_near = khz.abs_diff(self.host_khz) <= self.host_khz / RATE_TOLERANCE;
        let exact = (u128::from(khz) << FRACTION_BITS) / u128::from(self.host_khz);
        Self { khz, ratio: if is_near { UNSCALED } else { exact as u64 }, ..self }
    }

    /// What to add to the host's scaled TSC to get this one. It changes only while the vCPUs are parked.
    #[inline]
    pub fn offset(&self) -> u64 {
        self.offset.map_or(0, |offset| offset.load(Ordering::Relaxed))
    }

    /// Has the counter go on from `time`, unless it is the host's own.
    pub fn set(&self, time: u64) {
        if let Some(offset) = self.offset {
            offset.store(time.wrapping_sub(self.scale(ordered_host_tsc())), Ordering::Relaxed);
        }
    }

    /// Whether [`set`](Self::set) has any effect.
    pub fn can_stop(&self) -> bool {
        self.offset.is_some()
    }

    /// A clock that reads as the host's own TSC does, and so cannot be stopped.
    pub fn without_offset(self) -> Self {
        Self { offset: None, ..self }
    }

    /// The counter's rate.
    pub fn khz(&self) -> u32 {
        self.khz
    }

    /// The rate of the host's TSC, by which the executors time themselves.
    pub fn host_khz(&self) -> u32 {
        self.host_khz
    }

    /// How long this many ticks of the host's TSC take.
    #[inline]
    pub fn host_duration(&self, ticks: u64) -> Duration {
        Duration::from_nanos(ticks.saturating_mul(1_000_000) / u64::from(self.host_khz))
    }

    /// How many ticks of the host's TSC there are in a short `time`.
    #[inline]
    pub fn host_ticks(&self, time: Duration) -> u64 {
        time.as_nanos() as u64 * u64::from(self.host_khz) / 1_000_000
    }

    /// How long until the counter reaches `deadline`, rounded up.
    pub fn until(&self, deadline: u64) -> Duration {
        let ticks = u128::from(deadline.saturating_sub(self.now()));
        let nanoseconds = (ticks * 1_000_000).div_ceil(self.khz.into());
        Duration::from_nanos(nanoseconds.try_into().unwrap_or(u64::MAX))
    }
}

/// A measurement of the host TSC's rate, which Linux does not publish. Other work can overlap it.
pub struct Calibration {
    start: Sample,
}

impl Calibration {
    /// Begins the measurement.
    pub fn start() -> Self {
        Self { start: Sample::take() }
    }

    /// Ends the measurement, and starts the clock.
    pub fn finish(self) -> Clock {
        thread::sleep(CALIBRATION_TIME.saturating_sub(self.start.time.elapsed()));
        let end = Sample::take();
        let ticks = u128::from(end.tsc.wrapping_sub(self.start.tsc));
        let khz = ticks * 1_000_000 / (end.time - self.start.time).as_nanos();
        // It starts a millisecond in, so that a host core whose TSC lags does not read below zero.
        let offset = Some(&*Box::leak(Box::new((khz as u64).wrapping_sub(end.tsc).into())));
        let khz = khz.try_into().unwrap_or(u32::MAX);
        Clock { offset, khz, host_khz: khz, ratio: UNSCALED }
    }
}

/// Both clocks at one moment.
struct Sample {
    tsc: u64,
    time: Instant,
}

impl Sample {
    /// Keeps the tightest of several tries, since any one of them may be preempted.
    fn take() -> Self {
        let attempt = |_| {
            let (before, time, after) = (ordered_host_tsc(), Instant::now(), ordered_host_tsc());
            (after.wrapping_sub(before), Self { tsc: before.midpoint(after), time })
        };
        (0..16).map(attempt).min_by_key(|(width, _)| *width).expect("there were attempts").1
    }
}

/// The host's TSC. The read may run ahead of the instructions before it.
#[inline]
pub fn host_tsc() -> u64 {
    // SAFETY: every x86-64 CPU has RDTSC, and it touches no memory.
    unsafe { _rdtsc() }
}

/// The host's TSC after all earlier instructions, so that time never runs backwards between threads.
#[inline]
pub fn ordered_host_tsc() -> u64 {
    // SAFETY: every x86-64 CPU has LFENCE, and it touches no memory.
    unsafe { _mm_lfence() };
    host_tsc()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_restored_clock_keeps_its_own_rate_and_time() {
        let host = Clock { khz: 3_000_000, host_khz: 3_000_000, ..Calibration::start().finish() };
        assert!(!host.at_rate(3_000_700).is_scaled());
        let slower = host.at_rate(2_250_000);
        assert_eq!((slower.khz(), slower.scale(4 << 60)), (2_250_000, 3 << 60));

        let before = ordered_host_tsc();
        slower.set(1000);
        let (now, passed) = (slower.now(), ordered_host_tsc() - before);
        assert!((990..=1001 + passed).contains(&now), "{now} after {passed}");
    }
}
