//! The machine's one time-stamp counter: the host's, plus an offset.
#![allow(unsafe_code, reason = "RDTSC and LFENCE are unsafe intrinsics")]

use std::arch::x86_64::{_mm_lfence, _rdtsc};
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

/// Over this long, the error in reading the two clocks comes to a few parts in a million.
const CALIBRATION_TIME: Duration = Duration::from_millis(10);

/// The TSC that every vCPU reads, under either executor, and that runs the APIC timers.
///
/// Copies share the time.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    /// A process makes one clock, which lives as long as it does. `None` follows the host's TSC.
    offset: Option<&'static AtomicU64>,
    khz: u32,
}

impl Clock {
    /// The counter now. The read may run ahead of the instructions before it.
    pub fn now(&self) -> u64 {
        host_tsc().wrapping_add(self.offset())
    }

    /// What to add to the host's TSC to get this one. It changes only while the vCPUs are parked.
    pub fn offset(&self) -> u64 {
        self.offset.map_or(0, |offset| offset.load(Ordering::Relaxed))
    }

    /// Has the counter go on from `time`, unless it is the host's own.
    pub(super) fn set(&self, time: u64) {
        if let Some(offset) = self.offset {
            offset.store(time.wrapping_sub(ordered_host_tsc()), Ordering::Relaxed);
        }
    }

    /// A clock that reads as the host's own TSC does, and so cannot be stopped.
    pub fn without_offset(self) -> Self {
        Self { offset: None, ..self }
    }

    /// The counter's rate.
    pub fn khz(&self) -> u32 {
        self.khz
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
        Clock { offset, khz: khz.try_into().unwrap_or(u32::MAX) }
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
pub fn host_tsc() -> u64 {
    // SAFETY: every x86-64 CPU has RDTSC, and it touches no memory.
    unsafe { _rdtsc() }
}

/// The host's TSC after all earlier instructions, so that time never runs backwards between threads.
pub fn ordered_host_tsc() -> u64 {
    // SAFETY: every x86-64 CPU has LFENCE, and it touches no memory.
    unsafe { _mm_lfence() };
    host_tsc()
}
