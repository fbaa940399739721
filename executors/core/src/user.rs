//! Executors that run only ring 3, on the host's processor and its MMU.

use anyhow::Result;
use vpmu::{Events, Vpmu};

use crate::{CpuState, Exception, Exits, Flushes, NativePlatform};

/// Runs 64-bit user code. It delivers no event and runs no system instruction, so a vCPU's state
/// is all in its [`CpuState`] between calls.
pub trait UserExecutor {
    /// Whether it could run a core in this state faithfully.
    fn accepts(&self, state: &CpuState) -> bool;

    /// Whether it can make a [`Recording`], and that much `room` is worth it.
    fn can_record(&self, room: &Events) -> bool;

    /// Runs until the engine is needed, something is pending or `task` is done.
    /// It obeys `flushes` first, and empties that.
    fn run(
        &mut self,
        state: &mut CpuState,
        flushes: &mut Flushes,
        platform: &mut dyn NativePlatform,
        task: UserTask,
        exits: &mut Exits,
    ) -> Result<UserStretch>;
}

/// What a [`UserExecutor`] is asked for.
pub struct UserTask<'a, 'b> {
    /// For about how many ticks of the machine's clock it may run.
    pub limit: Option<u64>,
    /// Present if every instruction is to be counted and every branch recorded.
    pub recording: Option<&'a mut Recording<'b>>,
}

/// Counts of instructions and branches, and the branches themselves.
pub struct Recording<'a> {
    /// It stops before any of these many have retired.
    pub room: Events,
    /// What has retired. Branches that no counter needs may be left out. Cycles are left to the
    /// caller, who also tells the PMU.
    pub retired: Events,
    /// Gets the branches.
    pub pmu: &'a mut Vpmu,
}

/// One call of [`UserExecutor::run`].
#[derive(Clone, Copy, Debug)]
pub struct UserStretch {
    /// How long guest code ran, in ticks of the host's TSC. Preemption is left out.
    pub ticks: u64,
    /// What the executor spent around that, in the same ticks.
    pub overhead: u64,
    /// Why it ended.
    pub exit: UserExit,
}

/// How a [`UserStretch`] ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UserExit {
    /// The time was up, or something is pending.
    Interrupted,
    /// The guest is to get this. CR2 and DR6 are set.
    Raised(Exception),
    /// The next instruction is for the engine.
    Trapped,
    /// So is all of the page that it lies in.
    UnfitPage,
    /// It cannot run this address space for now.
    Refused,
}
