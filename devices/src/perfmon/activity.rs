//! One vCPU's running totals, which the core source counts from.

use std::sync::atomic::{AtomicU64, Ordering};

/// Something that a vCPU keeps a total of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Total {
    /// Nanoseconds in which it was not halted.
    RunTime,
    /// Those of them that the engine took.
    EngineTime,
    /// Instructions retired in the engine.
    Instructions,
    /// Branch instructions retired in the engine.
    Branches,
    /// Returns from `KVM_RUN`.
    KvmExits,
    /// Port reads and writes.
    PortAccesses,
    /// Reads and writes of device memory.
    MmioAccesses,
    /// Reads and writes of the MSRs that are neither the core's nor the PMU's.
    MsrAccesses,
    /// Halts.
    Halts,
    /// NMIs taken.
    Nmis,
}

const TOTALS: usize = Total::Nmis as usize + 1;

/// Only the thread that runs the vCPU writes these. Any thread may read them.
pub struct Activity {
    totals: [AtomicU64; TOTALS],
    interrupts: [AtomicU64; 256],
}

impl Default for Activity {
    fn default() -> Self {
        Self { totals: Default::default(), interrupts: [const { AtomicU64::new(0) }; 256] }
    }
}

impl Activity {
    /// Adds one to `total`.
    pub fn count(&self, total: Total) {
        increment(&self.totals[total as usize]);
    }

    /// Counts an interrupt that the vCPU has taken.
    pub fn count_interrupt(&self, vector: u8) {
        increment(&self.interrupts[usize::from(vector)]);
    }

    /// Brings a total that is kept elsewhere up to date.
    pub fn publish(&self, total: Total, value: u64) {
        self.totals[total as usize].store(value, Ordering::Relaxed);
    }

    pub(super) fn total(&self, total: Total) -> u64 {
        self.totals[total as usize].load(Ordering::Relaxed)
    }

    pub(super) fn interrupts(&self, vector: u8) -> u64 {
        self.interrupts[usize::from(vector)].load(Ordering::Relaxed)
    }
}

/// With one writer, this needs no locked instruction.
fn increment(total: &AtomicU64) {
    total.store(total.load(Ordering::Relaxed).wrapping_add(1), Ordering::Relaxed);
}
