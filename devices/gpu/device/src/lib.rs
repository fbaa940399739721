//! Perfvisor's virtual GPU and its profilers, as a state machine with no VM and no thread.
//!
//! [`Gpu::execute`] runs a driver's command, and [`Gpu::run`] does a bounded amount of the queued
//! work. All data travels in the commands, so the GPU never touches guest memory. Time is an
//! argument, and the state is plain data.

mod command;
mod context;
mod counts;
mod execute;
mod handles;
mod profiler;
mod sampling;
mod schedule;
mod state;

use abi::gpu::MEMORY_BYTES;
pub use rustix::io::Errno;

use crate::context::Context;
use crate::handles::Handles;
use crate::profiler::Profilers;
use crate::sampling::Samplers;
pub use crate::schedule::Progress;
use crate::schedule::Scheduler;

/// A command's outcome.
pub type Result<T = ()> = std::result::Result<T, Errno>;

/// What the host lets a VM do.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// Whether it may sample PCs.
    pub pc_sampling: bool,
    /// Whether it may make profilers of device scope.
    pub device_scope: bool,
}

/// The device.
#[derive(Clone)]
pub struct Gpu {
    policy: Policy,
    contexts: Handles<Context>,
    scheduler: Scheduler,
    profilers: Profilers,
    samplers: Samplers,
}

/// The device memory that is not in use.
#[derive(Clone, Copy)]
struct FreeMemory(u64);

impl FreeMemory {
    fn check(self, bytes: u64) -> Result {
        require(bytes <= self.0, Errno::NOMEM)
    }
}

fn require(condition: bool, error: Errno) -> Result {
    if condition { Ok(()) } else { Err(error) }
}

impl Gpu {
    /// An idle GPU. `vm` is the host's name for the VM, under which its reservations are held.
    pub fn new(vm: u32, policy: Policy) -> Self {
        Self {
            policy,
            contexts: Handles::default(),
            scheduler: Scheduler::default(),
            profilers: Profilers::new(vm),
            samplers: Samplers::default(),
        }
    }

    /// Closes every context and every profiler.
    pub fn reset(&mut self) {
        self.profilers.close_all();
        self.samplers = Samplers::default();
        self.contexts = Handles::default();
        self.scheduler = Scheduler::default();
    }

    /// Adding up the objects, and keeping no balance, leaves no way to leak.
    fn free_memory(&self) -> FreeMemory {
        let contexts: u64 = self.contexts.values().map(Context::memory_bytes).sum();
        let used = contexts + self.profilers.memory_bytes() + self.samplers.memory_bytes();
        FreeMemory(MEMORY_BYTES.saturating_sub(used))
    }
}
