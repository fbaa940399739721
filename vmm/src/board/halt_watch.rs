//! Notices a guest that has stopped for good without ending the run, as Linux's `halt` does.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

/// One vCPU may wake another and halt before that one has run, so a single look is not proof.
const LOOKS_BEFORE_WARNING: u32 = 3;

/// Which vCPUs only an NMI, an INIT or a start-up IPI can wake.
pub struct HaltWatch {
    is_dormant: Box<[AtomicBool]>,
    looks_in_a_row: AtomicU32,
}

impl HaltWatch {
    pub fn new(cpus: u32) -> Self {
        Self { is_dormant: (0..cpus).map(|_| false.into()).collect(), looks_in_a_row: 0.into() }
    }

    pub fn set_dormant(&self, cpu: usize, is_dormant: bool) {
        self.is_dormant[cpu].store(is_dormant, Ordering::Relaxed);
    }

    /// Called now and then. As on hardware the machine stays on, but the user is told.
    pub fn look(&self) {
        if !self.is_dormant.iter().all(|cpu| cpu.load(Ordering::Relaxed)) {
            self.looks_in_a_row.store(0, Ordering::Relaxed);
        } else if self.looks_in_a_row.fetch_add(1, Ordering::Relaxed) + 1 == LOOKS_BEFORE_WARNING {
            devices::guest_log!(Warn, "the guest has halted with interrupts off; Ctrl-C ends it");
        }
    }
}
