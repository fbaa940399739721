//! What a machine calls to run a vCPU.

use std::time::Duration;

use anyhow::Result;
use engine::{Cpu, Exit, FaultTrap};
use executor::{NativePlatform, host_tsc};

use crate::Stats;

/// Called when the platform stops native execution, before the vCPU is taken from it. Only the
/// general and system registers are up to date. The duration is what the exit cost. On `true` the
/// reason to stop has been dealt with, and native execution goes on.
pub type StopHook<'a, P> = &'a mut dyn FnMut(&mut Cpu, &mut P, Duration) -> bool;

/// Runs one vCPU of the machine `P` on whichever executors it has. HLT, INIT and SIPI are left to the machine.
pub trait Runner<P: NativePlatform> {
    /// Runs the guest until it halts, it cannot go on, or the platform says to stop. All of the
    /// vCPU's state is then in `cpu`.
    fn run(
        &mut self,
        cpu: &mut Cpu,
        platform: &mut P,
        stats: &mut Stats,
        on_stop: StopHook<P>,
    ) -> Result<Exit>;

    /// Runs a slice or more in the engine, of at most `budget` instructions in all.
    fn step(&mut self, cpu: &mut Cpu, platform: &mut P, budget: u64, stats: &mut Stats) -> Exit {
        let (start, mut has_run) = (host_tsc(), false);
        let exit = cpu.engine.run_until(&mut cpu.vcpu, platform, budget, &mut |_, _| {
            has_run = true;
            true
        });
        stats.engine_ticks += host_tsc().saturating_sub(start);
        if has_run { Exit::Budget } else { exit }
    }

    /// Brings all of the vCPU's state into `cpu` for a pause, in which it may be read, changed or
    /// run by the engine. Hands over the traps that it has planted in guest RAM.
    fn rest(&mut self, _cpu: &mut Cpu) -> Result<Vec<FaultTrap>> {
        Ok(Vec::new())
    }
}

/// The engine, with no native executor.
pub struct EngineAlone;

impl<P: NativePlatform> Runner<P> for EngineAlone {
    fn run(
        &mut self,
        cpu: &mut Cpu,
        platform: &mut P,
        stats: &mut Stats,
        _: StopHook<P>,
    ) -> Result<Exit> {
        let start = host_tsc();
        let exit = cpu.run(platform, u64::MAX);
        stats.engine_ticks += host_tsc().saturating_sub(start);
        Ok(exit)
    }
}
