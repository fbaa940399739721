//! Executors that run only ring 3, on the host's processor and its MMU.

use anyhow::Result;

use crate::{CpuState, Exception, Exits, Flushes, NativePlatform};

/// Runs 64-bit user code. It delivers no event and runs no system instruction, so a vCPU's state
/// is all in its [`CpuState`] between calls.
pub trait UserExecutor {
    /// Whether it could run a core in this state faithfully.
    fn accepts(&self, state: &CpuState) -> bool;

    /// Runs until the engine is needed or something is pending, for about `limit` ticks at most.
    /// It obeys `flushes` first, and empties that.
    fn run(
        &mut self,
        state: &mut CpuState,
        flushes: &mut Flushes,
        platform: &mut dyn NativePlatform,
        limit: Option<u64>,
        exits: &mut Exits,
    ) -> Result<UserStretch>;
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
