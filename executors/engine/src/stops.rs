//! The host's breakpoints, watchpoints and single steps, which the guest cannot see.
//!
//! They go by linear address and change no byte of the guest's, so one can be set before its code
//! is mapped. While any is set the engine interprets.

use crate::bits::{dr7, rflags};
use crate::code::{Blocks, POLL_INTERVAL};
use crate::cpu::Core;
use crate::decode::MAX_LENGTH;
use crate::interpret::Outcome;
use crate::memory::Access;
use crate::{Cpu, CpuState, Engine};

/// A range of linear addresses, an access to which stops the vCPU after the instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Watchpoint {
    /// The first address.
    pub start: u64,
    /// The length in bytes.
    pub length: u64,
    /// Whether a read counts, as well as a write.
    pub on_read: bool,
}

impl Watchpoint {
    fn overlaps(&self, linear: u64, length: u64) -> bool {
        self.start.wrapping_sub(linear) < length || linear.wrapping_sub(self.start) < self.length
    }
}

/// Why a vCPU has stopped. It runs no further until [`Cpu::set_stops`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hit {
    /// The next instruction has a breakpoint.
    Breakpoint,
    /// The last instruction touched this watchpoint.
    Watchpoint(Watchpoint),
    /// The step is done.
    Step,
}

/// Where a debugger wants one vCPU to stop.
#[derive(Debug, Default)]
pub struct Stops {
    is_armed: bool,
    /// Sorted.
    breakpoints: Vec<u64>,
    watchpoints: Vec<Watchpoint>,
    /// Where the step began: the count of instructions, and the linear RIP.
    step_from: Option<(u64, u64)>,
    hit: Option<Hit>,
}

impl Stops {
    /// Whether there are any. Only the engine can run the vCPU then.
    #[inline]
    pub fn is_armed(&self) -> bool {
        self.is_armed
    }

    /// The one that the vCPU has reached.
    #[inline]
    pub fn hit(&self) -> Option<Hit> {
        self.hit
    }

    /// A step takes no interrupt, or it would seldom get further than the timer's handler.
    #[inline]
    pub(crate) fn holds_interrupts(&self, state: &CpuState) -> bool {
        self.step_from.is_some() && !state.halted
    }

    /// Whether these bytes must stay out of the TLB, since only a miss looks for watchpoints.
    #[inline]
    pub(crate) fn watches(&self, linear: u64, length: u64) -> bool {
        self.watchpoints.iter().any(|watchpoint| watchpoint.overlaps(linear, length))
    }

    fn has_breakpoint_within(&self, linear: u64, length: u64) -> bool {
        let next = self.breakpoints.partition_point(|&address| address < linear);
        self.breakpoints.get(next).is_some_and(|address| address - linear < length)
    }
}

impl Cpu {
    /// Replaces the stops, and lets the vCPU go on. A step is one instruction, or the delivery of an
    /// exception, or for a halted vCPU, of an interrupt.
    ///
    /// A breakpoint at RIP stops the vCPU at once.
    pub fn set_stops(&mut self, breakpoints: &[u64], watchpoints: &[Watchpoint], step: bool) {
        let mut breakpoints = breakpoints.to_vec();
        breakpoints.sort_unstable();
        self.engine.stops = Stops {
            is_armed: step || !breakpoints.is_empty() || !watchpoints.is_empty(),
            breakpoints,
            watchpoints: watchpoints.to_vec(),
            step_from: step.then(|| self.engine.progress(&self.state)),
            hit: None,
        };
        if !watchpoints.is_empty() {
            self.engine.flush_tlb();
        }
    }
}

impl Engine {
    fn progress(&self, state: &CpuState) -> (u64, u64) {
        (self.tally.instructions, state.linear_rip())
    }

    /// Notes an access that has missed the TLB.
    #[inline]
    pub(crate) fn check_watchpoints(&mut self, linear: u64, length: u64, access: Access) {
        let is_hit = |watchpoint: &&Watchpoint| {
            (watchpoint.on_read || access == Access::Write) && watchpoint.overlaps(linear, length)
        };
        if let Some(&watchpoint) = self.stops.watchpoints.iter().find(is_hit) {
            self.stops.hit.get_or_insert(Hit::Watchpoint(watchpoint));
            self.end_slice();
        }
    }
}

impl Core<'_> {
    fn check_step(&mut self) {
        if self.stops.step_from.is_some_and(|from| from != self.progress(self.state)) {
            self.stops.hit.get_or_insert(Hit::Step);
        }
    }

    /// Runs a slice, or as much of it as comes before a stop.
    #[cold]
    pub(crate) fn run_to_stop(&mut self, blocks: &mut Blocks) -> Outcome {
        let start = self.tally.instructions;
        // An event has just been delivered, perhaps.
        self.check_step();
        let is_debugged = self.state.flag(rflags::TF) || self.state.dr7 & dr7::ENABLES != 0;
        let longest = if is_debugged || self.stops.step_from.is_some() { 1 } else { POLL_INTERVAL };
        self.slice_end = self.slice_end.min(start + longest);

        while self.tally.instructions < self.slice_end && self.stops.hit.is_none() {
            let rip = self.state.linear_rip();
            if self.stops.has_breakpoint_within(rip, 1) {
                self.stops.hit = Some(Hit::Breakpoint);
            } else if is_debugged {
                self.run_debugged(blocks)?;
            } else {
                self.state.rflags &= !rflags::RF;
                let key = blocks.key(self)?;
                let block = blocks.enter(self, key)?;
                let all = blocks.instructions(block);
                let is_near =
                    self.stops.has_breakpoint_within(rip, (all.len() * MAX_LENGTH) as u64);
                self.interpret(if is_near { &all[..1] } else { all })?;
            }
        }

        if self.tally.instructions == start && self.state.interrupt_shadow {
            // The instruction that the shadow covers has yet to run.
            self.shadow_at = Some(start);
        }
        if self.pending_exception.is_none() {
            self.check_step();
        }
        Ok(())
    }
}
