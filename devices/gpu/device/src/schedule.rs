//! Shares the GPU between contexts, watches for kernels that never end, and feeds the profilers.
//!
//! Work runs in stretches that end at the next thing due: a sample, a stream record, the end of a
//! time slice or the watchdog. So the executor's inner loop knows of none of them.

use abi::gpu::TIME_SLICE_CYCLES;
use abi::profiler::{
    HWPM_CONTEXT_SWITCHES, HWPM_CYCLES, HWPM_DISPATCHES, HWPM_READ_BYTES, HWPM_RESETS,
    HWPM_WRITE_BYTES,
};

use crate::Gpu;
use crate::context::Context;
use crate::counts::Counts;
use crate::state::{COUNT_LIMIT, Restored, SchedulerState, check};

#[derive(Clone, Default)]
pub struct Scheduler {
    /// The context that ran last.
    resident: Option<u32>,
    slice_left: u64,
    pub last_dispatch_id: u64,
}

impl Scheduler {
    pub fn resident(&self) -> Option<u32> {
        self.resident
    }

    pub fn save(&self) -> SchedulerState {
        let Self { resident, slice_left, last_dispatch_id } = *self;
        SchedulerState { resident, slice_left, last_dispatch_id }
    }

    /// The context that ran last may have been closed since.
    pub fn restore(saved: &SchedulerState) -> Restored<Self> {
        let SchedulerState { resident, slice_left, last_dispatch_id } = *saved;
        check(slice_left <= TIME_SLICE_CYCLES && last_dispatch_id < COUNT_LIMIT, "a scheduler")?;
        Ok(Self { resident, slice_left, last_dispatch_id })
    }
}

/// What a call of [`Gpu::run`] did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// The dispatches begun.
    pub dispatches: u64,
    /// The wave instructions executed.
    pub instructions: u64,
    /// The bytes read from buffers.
    pub read_bytes: u64,
    /// The bytes written to buffers.
    pub write_bytes: u64,
    /// A queue emptied, or a ring of samples became half full.
    pub wants_interrupt: bool,
}

impl Gpu {
    /// Whether any context has work.
    pub fn is_busy(&self) -> bool {
        self.contexts.values().any(|context| !context.queue.is_empty())
    }

    /// Does up to `budget` cycles of work; fewer if setting up workgroups took some of the effort.
    /// `clock` gives the time in nanoseconds.
    pub fn run(&mut self, mut budget: u64, clock: &dyn Fn() -> u64) -> Progress {
        let mut progress = Progress::default();
        while budget > 0 {
            let mut counts = Counts::default();
            let Some(handle) = self.choose_context(&mut counts) else { break };
            progress.wants_interrupt |= self.run_stretch(handle, &mut budget, &mut counts, clock);
            self.profilers.count(handle, &counts, clock);
            progress.dispatches += counts.chip[HWPM_DISPATCHES];
            progress.instructions += counts.chip[HWPM_CYCLES];
            progress.read_bytes += counts.chip[HWPM_READ_BYTES];
            progress.write_bytes += counts.chip[HWPM_WRITE_BYTES];
        }
        progress
    }

    /// The resident context while its slice lasts, and then the next with work, in turn.
    fn choose_context(&mut self, counts: &mut Counts) -> Option<u32> {
        let Scheduler { resident, slice_left, .. } = &mut self.scheduler;
        let with_work = self.contexts.iter().filter(|(_, context)| !context.queue.is_empty());
        let mut ready = with_work.map(|(&handle, _)| handle);
        if *slice_left > 0 && ready.clone().any(|handle| Some(handle) == *resident) {
            return *resident;
        }
        let next = ready.clone().find(|&handle| Some(handle) > *resident).or(ready.next())?;
        counts.chip[HWPM_CONTEXT_SWITCHES] += u64::from(resident.is_some_and(|last| last != next));
        (*resident, *slice_left) = (Some(next), TIME_SLICE_CYCLES);
        Some(next)
    }

    /// Returns whether to interrupt the guest.
    fn run_stretch(
        &mut self,
        handle: u32,
        budget: &mut u64,
        counts: &mut Counts,
        clock: &dyn Fn() -> u64,
    ) -> bool {
        let context = self.contexts.get_mut(&handle).expect("it was just chosen");
        let Context { buffers, kernels, queue, was_reset } = context;
        let grid = &mut queue[0];
        let kernel = &kernels[&grid.dispatch.kernel];

        let mut is_ring_filling = false;
        if self.samplers.cycles_until_due() == 0 {
            let sample = grid.sample(kernel, counts);
            is_ring_filling = self.samplers.take(handle, sample, clock());
        }
        let limit = (*budget)
            .min(self.scheduler.slice_left)
            .min(grid.cycles_until_watchdog())
            .min(self.samplers.cycles_until_due())
            .min(self.profilers.cycles_until_record(handle));
        let effort = grid.run(kernel, buffers, limit, counts);

        let cycles = counts.chip[HWPM_CYCLES];
        *budget = budget.saturating_sub(effort);
        self.scheduler.slice_left -= cycles;
        self.samplers.advance(cycles);
        if grid.is_finished() {
            queue.pop_front();
        } else if grid.cycles_until_watchdog() == 0 {
            queue.clear();
            *was_reset = true;
            counts.chip[HWPM_RESETS] += 1;
        }
        is_ring_filling || queue.is_empty()
    }
}
