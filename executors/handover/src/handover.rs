//! Runs a vCPU natively, and moves it into the engine whenever that would lose something that the
//! guest asked its PMU to see.

use std::time::Duration;

use anyhow::Result;
use engine::bits::dr7;
use engine::{Cpu, Engine, Exit, Platform, RdpmcTrap, VcpuState};
use executor::{NativeExecutor, NativeExit, NativePlatform, Stretch, host_tsc};
use vpmu::{LbrStack, Ring};

use crate::policy::{Next, Policy, View};
use crate::rdpmc::{self, RdpmcGuard};
use crate::{Runner, SavedLbrs, Settings, Stats, StopHook};

/// How long the engine runs between attempts to plant the RDPMC trap, in instructions.
const UNTRAPPED_RUN: u64 = 1 << 16;

/// One vCPU's two executors. Between calls, all of its state is in the [`Cpu`].
pub struct Handover {
    native: Box<dyn NativeExecutor>,
    policy: Policy,
    live_lbrs: LbrStack,
    saved_lbrs: SavedLbrs,
    rdpmc: RdpmcGuard,
    /// The engine's count of TLB flushes when the native executor last had the vCPU.
    tlb_flushes: u64,
    /// Native execution may have changed page tables and code since the engine last ran.
    engine_is_stale: bool,
    /// A burst has begun, and its PMI has not been raised.
    burst_at_pmis: Option<u64>,
    /// The cost of an exit.
    round_trip: Duration,
}

impl Handover {
    /// Joins `native`, whose exits take `round_trip`, to the engine of `cpu`.
    pub fn new(
        native: Box<dyn NativeExecutor>,
        cpu: &mut Cpu,
        settings: Settings,
        round_trip: Duration,
    ) -> Self {
        Self {
            native,
            policy: Policy::new(settings),
            live_lbrs: LbrStack::new(cpu.pmu.model()),
            saved_lbrs: SavedLbrs::new(&mut cpu.pmu),
            rdpmc: RdpmcGuard::new(settings.ticks_per_second),
            tlb_flushes: 0,
            engine_is_stale: false,
            burst_at_pmis: None,
            round_trip,
        }
    }

    /// Returns the exit, if it is one for the machine.
    fn run_engine(
        &mut self,
        cpu: &mut Cpu,
        platform: &mut dyn Platform,
        budget: u64,
        stats: &mut Stats,
    ) -> Option<Exit> {
        let start = host_tsc();
        if std::mem::take(&mut self.engine_is_stale) {
            cpu.engine.revalidate(&cpu.vcpu.state);
        }
        let (mut is_done, was_tapping) = (false, cpu.engine.tap.is_open());
        cpu.engine.fills_stack = self.policy.is_bursting();
        let exit = cpu.engine.run_until(&mut cpu.vcpu, platform, budget, &mut |cpu, engine| {
            is_done = !matches!(self.policy.next(view(cpu, engine)), Next::Engine(_))
                || engine.fills_stack != self.policy.is_bursting();
            if !self.policy.is_bursting()
                && let Some(pmis) = self.burst_at_pmis.take()
            {
                let is_short = cpu.pmu.statistics().pmis != pmis && !cpu.pmu.lbr().is_full();
                stats.counts.short_stacks += u64::from(is_short);
            }
            is_done |= was_tapping && !engine.tap.is_open();
            is_done
        });
        cpu.engine.fills_stack = false;
        stats.engine_ticks += host_tsc().saturating_sub(start);
        (exit != Exit::Budget && !is_done).then_some(exit)
    }

    fn run_natively<P: NativePlatform>(
        &mut self,
        cpu: &mut Cpu,
        platform: &mut P,
        stats: &mut Stats,
        on_stop: StopHook<P>,
    ) -> Result<Option<Exit>> {
        let start = host_tsc();
        self.policy.leave_engine(&mut cpu.pmu);
        self.saved_lbrs.switch_out(&mut self.live_lbrs, &mut cpu.pmu, &mut stats.counts);
        let flushes = cpu.engine.tlb_flushes();
        self.native.load(cpu, std::mem::replace(&mut self.tlb_flushes, flushes) != flushes)?;
        let loaded = host_tsc();

        let mut ring = cpu.state.ring();
        let last = loop {
            let limit = self.policy.native_ticks(&cpu.pmu, ring);
            let stretch = self.native.run(cpu, platform, limit, &mut stats.exits)?;
            let goes_on = match stretch.exit {
                NativeExit::Served => true,
                NativeExit::Stopped => {
                    self.native.show(cpu);
                    on_stop(cpu, platform, self.round_trip)
                }
                _ => false,
            };
            if !goes_on {
                break stretch;
            }
            ring = stretch.ring;
            let overflowed = self.count(cpu, platform, ring, stretch.ticks);
            if overflowed || self.policy.is_bursting() || self.policy.prefers_engine(ring) {
                break Stretch { ticks: 0, ring, exit: NativeExit::Served };
            }
        };

        let stopped = host_tsc();
        self.native.store(cpu, platform, &mut stats.exits)?;
        self.saved_lbrs.switch_in(&mut self.live_lbrs, &mut cpu.pmu, &mut stats.counts);
        self.engine_is_stale = true;
        let Stretch { ticks, mut ring, exit } = last;
        let mut trapped = exit == NativeExit::Trapped || rdpmc::cancel_fault(cpu);
        if exit == NativeExit::Halted {
            // The time before a user's RDPMC was the user's, although the trap is in ring 0.
            if let Some(faulting_ring) = rdpmc::rewind_to_trap(cpu) {
                (trapped, ring) = (true, faulting_ring);
                stats.exits.general_protection += 1;
            } else {
                cpu.state.halted = true;
                stats.exits.halt += 1;
            }
        }
        if ticks != 0 {
            self.count(cpu, platform, ring, ticks);
        }
        self.policy.enter_engine(view(cpu, &cpu.engine), trapped);
        if self.policy.is_bursting() {
            stats.counts.bursts += 1;
            self.burst_at_pmis = Some(cpu.pmu.statistics().pmis);
        }
        stats.counts.vcpu_switches += 2;
        stats.native_ticks += stopped.saturating_sub(loaded);
        stats.switch_ticks += loaded.saturating_sub(start) + host_tsc().saturating_sub(stopped);
        Ok(match exit {
            NativeExit::Stopped => Some(Exit::Stopped),
            NativeExit::TripleFault => Some(Exit::TripleFault),
            _ => None,
        })
    }

    fn end_burst(&mut self, cpu: &mut Cpu, platform: &mut dyn Platform) -> Option<Exit> {
        self.burst_at_pmis = None;
        if self.policy.end_burst(&mut cpu.pmu) {
            platform.performance_interrupt();
        }
        None
    }

    /// Counts a native stretch, and says whether that raised the PMI.
    fn count(
        &mut self,
        cpu: &mut Cpu,
        platform: &mut dyn Platform,
        ring: Ring,
        ticks: u64,
    ) -> bool {
        let overflowed = self.policy.count_native(&mut cpu.pmu, ring, ticks);
        if overflowed {
            platform.performance_interrupt();
        }
        overflowed
    }
}

impl<P: NativePlatform> Runner<P> for Handover {
    fn run(
        &mut self,
        cpu: &mut Cpu,
        platform: &mut P,
        stats: &mut Stats,
        on_stop: StopHook<P>,
    ) -> Result<Exit> {
        loop {
            let exit = match self.policy.next(view(cpu, &cpu.engine)) {
                Next::Engine(budget) => self.run_engine(cpu, platform, budget, stats),
                Next::EndBurst => self.end_burst(cpu, platform),
                Next::Native if platform.poll().stop => Some(Exit::Stopped),
                // VMX refuses some states with an interrupt shadow, such as one with TF set.
                Next::Native if cpu.pending_exception.is_some() || cpu.state.interrupt_shadow => {
                    self.run_engine(cpu, platform, 1, stats)
                }
                Next::Native if !self.rdpmc.guard(cpu) => {
                    self.run_engine(cpu, platform, UNTRAPPED_RUN, stats)
                }
                Next::Native => match wake(cpu, platform) {
                    None => self.run_natively(cpu, platform, stats, on_stop)?,
                    asleep => asleep,
                },
            };
            if let Some(exit) = exit {
                return Ok(exit);
            }
        }
    }

    fn step(&mut self, cpu: &mut Cpu, platform: &mut P, budget: u64, stats: &mut Stats) -> Exit {
        let exit = match self.policy.next(view(cpu, &cpu.engine)) {
            Next::Engine(wanted) => self.run_engine(cpu, platform, budget.min(wanted), stats),
            Next::EndBurst => self.end_burst(cpu, platform),
            Next::Native => self.run_engine(cpu, platform, budget, stats),
        };
        exit.unwrap_or(Exit::Budget)
    }

    fn rest(&mut self, cpu: &mut Cpu) -> Result<Option<RdpmcTrap>> {
        if std::mem::take(&mut self.engine_is_stale) {
            cpu.engine.revalidate(&cpu.vcpu.state);
        }
        Ok(self.rdpmc.take_trap())
    }
}

/// Ends a halt if an interrupt is waiting, and otherwise says why the vCPU cannot run.
fn wake(cpu: &mut Cpu, platform: &mut dyn Platform) -> Option<Exit> {
    if !cpu.state.halted {
        return None;
    }
    let pending = platform.poll();
    if pending.stop {
        return Some(Exit::Stopped);
    }
    cpu.state.halted = !(pending.nmi && !cpu.state.nmi_blocked
        || pending.interrupt && cpu.state.accepts_interrupts());
    cpu.state.halted.then_some(Exit::Halted)
}

fn view<'a>(cpu: &'a VcpuState, engine: &Engine) -> View<'a> {
    View {
        pmu: &cpu.pmu,
        ring: cpu.state.ring(),
        halted: cpu.state.halted,
        nmi_blocked: cpu.state.nmi_blocked,
        has_breakpoints: cpu.state.dr7 & dr7::ENABLES != 0,
        has_stops: engine.stops.is_armed(),
        instructions: engine.instructions(),
        pmu_accesses: engine.totals.pmu_accesses,
    }
}
