//! Feeds retired instructions and branches to the vPMU, a slice at a time.

use executor::{Clock, RunTime, host_tsc, thread_time};
use vpmu::{Branch, BranchKind, Events, Ring};

use crate::bits::seg;
use crate::cpu::Core;

/// How an engine counts time. Reference cycles are always ticks of run time.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    clock: Clock,
    cycles_are_time: bool,
    run_time: RunTime,
}

impl Timing {
    /// Core cycles are ticks too if `cycles_are_time`, and otherwise instructions.
    pub fn new(clock: Clock, cycles_are_time: bool) -> Self {
        Self { clock, cycles_are_time, run_time: RunTime::new(clock.host_khz()) }
    }

    /// The run time since the host's TSC read `since`, in the guest's ticks. `since` moves on to now.
    fn lap(&mut self, since: &mut u64) -> u64 {
        let now = host_tsc();
        let elapsed = now.saturating_sub(std::mem::replace(since, now));
        self.clock.scale(self.run_time.within(elapsed, now, thread_time))
    }
}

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
    /// The host's TSC when the PMU was last told the time, if this slice is timed.
    timed_since: Option<u64>,
    /// Whether its core cycles are time too.
    cycles_are_time: bool,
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
            timed_since: None,
            cycles_are_time: false,
        }
    }
}

impl Tally {
    /// The time since the last slice was not the guest's.
    pub fn stop_timing(&mut self) {
        self.timed_since = None;
    }

    /// The events since the last call, with a cycle for each instruction.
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
    /// Starts a slice. Returns how many instructions can run with no overflow before the last, and
    /// how many of them may be branches. No instruction causes an event twice.
    pub(crate) fn begin_counting(&mut self) -> (u64, u64) {
        self.tally.ring = self.state.ring();
        self.tally.recording = self.pmu.is_recording() || self.tap.is_open();
        self.tally.counts_branches = !self.pmu.counts_only_cycles();
        let room = self.pmu.headroom(self.tally.ring);
        let branches = room.branches.min(room.taken_branches).min(room.conditional_branches);
        (room.instructions.min(self.begin_timing(&room)).max(1), branches.max(1))
    }

    /// Decides what the slice's cycles are, and returns the `room` for those that are instructions.
    fn begin_timing(&mut self, room: &Events) -> u64 {
        // A burst and a PMI's handler are the cost of sampling. Timed, they would use up short periods.
        let is_overhead = self.fills_stack || self.state.nmi_blocked;
        let (counts_cycles, counts_reference) = self.pmu.counts_cycles();
        let timing = self.timing.as_ref().filter(|_| !is_overhead);
        let cycles_are_time =
            timing.is_some_and(|timing| timing.cycles_are_time && !self.pmu.detects_edges());
        let is_timed = timing.is_some() && (counts_reference || counts_cycles && cycles_are_time);
        self.tally.cycles_are_time = cycles_are_time;
        self.tally.timed_since = is_timed.then(|| self.tally.timed_since.unwrap_or_else(host_tsc));
        let (ticks, instructions) = match (is_timed, cycles_are_time) {
            (false, _) => return room.cycles.min(room.reference_cycles),
            (true, false) => (room.reference_cycles, room.cycles),
            (true, true) => (room.cycles.min(room.reference_cycles), u64::MAX),
        };
        self.timer_at = self.timer_at.min(self.instructions_at(ticks));
        instructions
    }

    /// The count of instructions that even slow code does not pass within `ticks`.
    pub(crate) fn instructions_at(&self, ticks: u64) -> u64 {
        self.tally.instructions.saturating_add(self.pace.instructions_in(ticks))
    }

    /// Brings the PMU up to date. An instruction calls this before it reads or changes the PMU,
    /// and ends the slice if it changed it.
    pub(crate) fn settle_pmu(&mut self) {
        let (tally, timing) = (&mut self.engine.tally, &mut self.engine.timing);
        let (mut events, ring) = (tally.take(), tally.ring);
        if let (Some(since), Some(timing)) = (&mut tally.timed_since, timing) {
            events.reference_cycles = timing.lap(since);
            if tally.cycles_are_time {
                events.cycles = events.reference_cycles;
            }
        }
        if events != Events::default() && self.pmu.retire(ring, &events) {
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
