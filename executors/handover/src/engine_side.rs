//! The engine's part in a hand-over, whichever executor has the other: bursts, and the counting.

use engine::bits::dr7;
use engine::{Cpu, Engine, Exit, Platform, VcpuState};
use executor::host_tsc;
use vpmu::Ring;

use crate::policy::{Next, Policy, View};
use crate::{Settings, Stats};

/// Asked after each slice, with the policy's verdict. Says whether the engine should stop.
pub type Verdict<'a> = &'a mut dyn FnMut(&VcpuState, Next) -> bool;

pub struct EngineSide {
    pub policy: Policy,
    /// A burst has begun, and its PMI has not been raised.
    burst_at_pmis: Option<u64>,
}

impl EngineSide {
    pub fn new(settings: Settings) -> Self {
        Self { policy: Policy::new(settings), burst_at_pmis: None }
    }

    pub fn next(&mut self, cpu: &Cpu) -> Next {
        self.policy.next(view(cpu, &cpu.engine))
    }

    /// Runs the engine. Returns the exit, if it is one for the machine.
    pub fn run(
        &mut self,
        cpu: &mut Cpu,
        platform: &mut dyn Platform,
        budget: u64,
        stats: &mut Stats,
        should_stop: Verdict,
    ) -> Option<Exit> {
        let start = host_tsc();
        let (mut is_done, was_tapping) = (false, cpu.engine.tap.is_open());
        cpu.engine.fills_stack = self.policy.is_bursting();
        let exit = cpu.engine.run_until(&mut cpu.vcpu, platform, budget, &mut |cpu, engine| {
            is_done = should_stop(cpu, self.policy.next(view(cpu, engine)))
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

    /// Runs a slice or more in the engine, of at most `budget` instructions in all.
    pub fn step(
        &mut self,
        cpu: &mut Cpu,
        platform: &mut dyn Platform,
        budget: u64,
        stats: &mut Stats,
    ) -> Exit {
        let budget = match self.next(cpu) {
            Next::Engine(wanted) => budget.min(wanted),
            Next::EndBurst => return self.end_burst(cpu, platform).unwrap_or(Exit::Budget),
            Next::Native | Next::Recorded => budget,
        };
        let mut should_stop = |_: &VcpuState, next| !matches!(next, Next::Engine(_));
        self.run(cpu, platform, budget, stats, &mut should_stop).unwrap_or(Exit::Budget)
    }

    pub fn end_burst(&mut self, cpu: &mut Cpu, platform: &mut dyn Platform) -> Option<Exit> {
        self.burst_at_pmis = None;
        if self.policy.end_burst(&mut cpu.pmu) {
            platform.performance_interrupt();
        }
        None
    }

    /// Counts a native stretch, and says whether that raised the PMI or made a precise record due.
    pub fn count(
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
        overflowed || cpu.pmu.is_pebs_due()
    }

    /// The engine takes over. If `trapped`, it is for an instruction that could not run natively.
    pub fn take_over(&mut self, cpu: &Cpu, trapped: bool, stats: &mut Stats) {
        self.policy.enter_engine(view(cpu, &cpu.engine), trapped);
        if self.policy.is_bursting() {
            stats.counts.bursts += 1;
            self.burst_at_pmis = Some(cpu.pmu.statistics().pmis);
        }
        stats.counts.vcpu_switches += 2;
    }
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
        lbr_reads: engine.totals.lbr_reads,
    }
}
