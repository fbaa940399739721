//! Feeds retired instructions and branches to the vPMU, a slice at a time.

use vpmu::{Branch, BranchKind, Events, Ring};

use crate::bits::seg;
use crate::cpu::Core;

/// Running totals of what this vCPU has retired in the engine.
pub(crate) struct Tally {
    pub instructions: u64,
    /// Those of the instructions that ran within translated code.
    pub translated: u64,
    pub branches: u64,
    pub taken_branches: u64,
    pub conditional_branches: u64,
    /// The totals when the PMU was last told of them.
    settled: Events,
    /// The ring in which the slice began. An instruction that changes ring counts in the old one.
    pub ring: Ring,
    /// Whether the LBRs or the tap are on in this slice.
    pub recording: bool,
    /// Whether a counter may be counting branches in this slice.
    pub counts_branches: bool,
}

impl Default for Tally {
    fn default() -> Self {
        Self {
            instructions: 0,
            translated: 0,
            branches: 0,
            taken_branches: 0,
            conditional_branches: 0,
            settled: Events::default(),
            ring: Ring::Kernel,
            recording: false,
            counts_branches: false,
        }
    }
}

impl Tally {
    /// The events since the last call. A cycle is one retired instruction.
    fn take(&mut self) -> Events {
        let settled = self.settled;
        self.settled.instructions = self.instructions;
        self.settled.branches = self.branches;
        self.settled.taken_branches = self.taken_branches;
        self.settled.conditional_branches = self.conditional_branches;
        let instructions = self.instructions - settled.instructions;
        Events {
            cycles: instructions,
            reference_cycles: instructions,
            instructions,
            branches: self.branches - settled.branches,
            taken_branches: self.taken_branches - settled.taken_branches,
            conditional_branches: self.conditional_branches - settled.conditional_branches,
        }
    }
}

impl Core<'_> {
    /// Starts a slice, and returns how many instructions can run with no overflow before the last.
    ///
    /// No instruction causes an event twice, so the nearest overflow of any event is a bound.
    pub(crate) fn begin_counting(&mut self) -> u64 {
        self.tally.ring = self.state.ring();
        self.tally.recording = self.pmu.is_recording() || self.tap.is_open();
        self.tally.counts_branches = !self.pmu.counts_only_cycles();
        let room = self.pmu.headroom(self.tally.ring);
        let cycles = room.cycles.min(room.reference_cycles).min(room.instructions);
        let branches = room.branches.min(room.taken_branches).min(room.conditional_branches);
        cycles.min(branches).max(1)
    }

    /// Brings the PMU up to date. An instruction calls this before it reads or changes the PMU,
    /// and ends the slice if it changed it.
    pub(crate) fn settle_pmu(&mut self) {
        let events = self.tally.take();
        let ring = self.tally.ring;
        if events.instructions != 0 && self.pmu.retire(ring, &events) {
            self.platform.performance_interrupt();
            self.end_slice();
        }
    }

    /// Counts and records a taken near branch, from offset `from` to the present RIP.
    #[inline]
    pub(crate) fn retire_near_branch(&mut self, from: u64, kind: BranchKind) {
        self.count_taken_branch();
        if self.tally.recording {
            let (from, to) = (self.state.linear(seg::CS, from), self.state.linear_rip());
            let ring = self.tally.ring;
            self.record(Branch { from, to, kind, from_ring: ring, to_ring: ring });
        }
    }

    #[inline]
    pub(crate) fn count_taken_branch(&mut self) {
        self.tally.branches += 1;
        self.tally.taken_branches += 1;
    }

    /// Records a far transfer that has just been made, from linear address `from` in `from_ring`.
    pub(crate) fn record_far_transfer(&mut self, from: u64, from_ring: Ring) {
        let (to, to_ring) = (self.state.linear_rip(), self.state.ring());
        self.record(Branch { from, to, kind: BranchKind::Other, from_ring, to_ring });
    }

    #[inline]
    fn record(&mut self, branch: Branch) {
        self.pmu.record(&branch);
        if self.tap.fills_with(branch) {
            self.end_slice();
        }
    }
}
