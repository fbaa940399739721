//! The events of a stretch of execution, laid out as the counters are.

use abi::gpu::UNITS;
use abi::profiler::{HWPM_COUNTERS, SMPC_COUNTERS};

/// Indexed by the `HWPM_` numbers.
pub type ChipCounts = [u64; HWPM_COUNTERS];

/// Indexed by the `SMPC_` numbers.
pub type UnitCounts = [u64; SMPC_COUNTERS];

#[derive(Default)]
pub struct Counts {
    pub chip: ChipCounts,
    pub units: [UnitCounts; UNITS],
}

/// Counters wrap, as the guest can set them to anything.
pub fn accumulate(counters: &mut [u64], counts: &[u64]) {
    for (counter, &count) in counters.iter_mut().zip(counts) {
        *counter = counter.wrapping_add(count);
    }
}
