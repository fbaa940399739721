//! The APIC timer's countdown, kept as the TSC value at which it reaches zero.

use std::num::NonZeroU32;

/// The rate of the TSC over that of the core crystal clock, which drives the APIC timer. CPUID leaf
/// 0x15 tells the guest the same ratio.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CrystalRatio {
    /// TSC ticks in some span of time.
    pub tsc_ticks: NonZeroU32,
    /// Crystal ticks in the same span.
    pub crystal_ticks: NonZeroU32,
}

const DIVIDE_CONFIGURATION_BITS: u32 = 0b1011;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Timer {
    pub ratio: CrystalRatio,
    pub initial_count: u32,
    pub divide_configuration: u32,
    pub expiry: Option<u64>,
}

impl Timer {
    pub fn new(ratio: CrystalRatio) -> Self {
        Self { ratio, initial_count: 0, divide_configuration: 0, expiry: None }
    }

    pub fn set_initial_count(&mut self, count: u32, now: u64) {
        self.initial_count = count;
        self.count_down_from(count, now);
    }

    pub fn set_divide_configuration(&mut self, value: u32, now: u64) {
        let remaining = self.current_count(now);
        self.divide_configuration = value & DIVIDE_CONFIGURATION_BITS;
        // With no count, any expiry is a TSC deadline.
        if self.initial_count != 0 {
            self.count_down_from(remaining, now);
        }
    }

    pub fn stop(&mut self) {
        (self.initial_count, self.expiry) = (0, None);
    }

    pub fn current_count(&self, now: u64) -> u32 {
        let tsc_ticks = self.expiry.map_or(0, |expiry| expiry.saturating_sub(now));
        let count = (u128::from(tsc_ticks) * u128::from(self.ratio.crystal_ticks.get()))
            .div_ceil(u128::from(self.ratio.tsc_ticks.get()) * self.divisor());
        count.min(self.initial_count.into()) as u32
    }

    /// Returns whether the count has reached zero by `now`. Periods that were missed count once.
    pub fn expire(&mut self, now: u64, is_periodic: bool) -> bool {
        let Some(late) = self.expiry.and_then(|expiry| now.checked_sub(expiry)) else {
            return false;
        };
        self.expiry = is_periodic.then(|| {
            let period = self.duration(self.initial_count);
            now.saturating_add(period - late % period)
        });
        true
    }

    fn count_down_from(&mut self, count: u32, now: u64) {
        self.expiry = (count != 0).then(|| now.saturating_add(self.duration(count)));
    }

    /// The TSC ticks that `count` takes to run down, rounded up so that it never ends early.
    fn duration(&self, count: u32) -> u64 {
        let ticks = (u128::from(count) * self.divisor() * u128::from(self.ratio.tsc_ticks.get()))
            .div_ceil(self.ratio.crystal_ticks.get().into());
        u64::try_from(ticks).unwrap_or(u64::MAX)
    }

    /// Bits 0, 1 and 3 encode 2, 4, ... 128, and then 1.
    fn divisor(&self) -> u128 {
        let code = self.divide_configuration & 0b11 | self.divide_configuration >> 1 & 0b100;
        1 << ((code + 1) % 8)
    }
}
