//! Runs a vCPU natively, and moves it into the engine whenever that would lose something that the
//! guest asked its PMU to see.

mod policy;
mod stand_in;

use std::time::Duration;

use anyhow::Result;
use engine::bits::{cr4, dr7};
use engine::{Cpu, Exit, Platform, RdpmcTrap};
use vpmu::{LbrStack, Ring};

pub use self::policy::{Mode, Settings};
use self::policy::{Next, Policy, View};
pub use self::stand_in::StandIn;
use crate::accel::{Executor, Glance};
use crate::board::host_tsc;
use crate::lbr_switch::SavedLbrs;
use crate::stats::{Exits, Stats};
use crate::vcpu::VcpuPlatform;

/// How long the engine runs between attempts to plant the RDPMC trap, in instructions.
const UNTRAPPED_RUN: u64 = 1 << 16;

/// Runs guest code with no PMU: it records and counts nothing, RDPMC raises #GP, and XSAVES and
/// XRSTORS ignore the LBRs.
pub trait NativeExecutor {
    /// Takes the registers from `cpu`, which is not halted, has no exception pending and is in no
    /// interrupt shadow.
    fn load(&mut self, cpu: &mut Cpu) -> Result<()>;

    /// Delivers pending interrupts and runs to the next exit, for about `limit` TSC ticks at most.
    fn run(
        &mut self,
        cpu: &mut Cpu,
        platform: &mut VcpuPlatform,
        limit: Option<u64>,
        exits: &mut Exits,
    ) -> Result<Stretch>;

    /// Shows `cpu` the general and system registers, which takes no system call, and keeps them.
    fn show(&mut self, cpu: &mut Cpu);

    /// Gives the registers back to `cpu`, at an instruction boundary.
    fn store(
        &mut self,
        cpu: &mut Cpu,
        platform: &mut VcpuPlatform,
        exits: &mut Exits,
    ) -> Result<()>;
}

/// One unbroken piece of native execution.
pub struct Stretch {
    pub ticks: u64,
    /// The ring at its end.
    pub ring: Ring,
    pub exit: NativeExit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NativeExit {
    /// Native execution can go on.
    Served,
    /// The next instruction is for the engine: it uses a PMU MSR, or KVM failed to emulate it.
    Trapped,
    /// A HLT ran.
    Halted,
    /// The machine wants the vCPU back.
    Stopped,
    TripleFault,
}

/// One vCPU's two executors. Between calls, all of its state is in the [`Cpu`].
pub struct Handover {
    native: Box<dyn NativeExecutor>,
    policy: Policy,
    ticks_per_second: u64,
    live_lbrs: LbrStack,
    saved_lbrs: SavedLbrs,
    rdpmc_trap: Option<RdpmcTrap>,
    /// The count of PMU accesses when it was last seen to move, and the host's TSC then.
    last_pmu_access: (u64, Option<u64>),
    /// Native execution may have changed page tables and code since the engine last ran.
    engine_is_stale: bool,
    /// A burst has begun, and its PMI has not been raised.
    burst_at_pmis: Option<u64>,
    /// The cost of an exit.
    round_trip: Duration,
}

impl Handover {
    pub fn new(
        native: Box<dyn NativeExecutor>,
        cpu: &mut Cpu,
        settings: Settings,
        round_trip: Duration,
    ) -> Self {
        Self {
            native,
            policy: Policy::new(settings),
            ticks_per_second: settings.ticks_per_second,
            live_lbrs: LbrStack::new(cpu.pmu.model()),
            saved_lbrs: SavedLbrs::new(&mut cpu.pmu),
            rdpmc_trap: None,
            last_pmu_access: (0, None),
            engine_is_stale: false,
            burst_at_pmis: None,
            round_trip,
        }
    }

    /// Returns the exit, if it is one for the machine.
    fn run_engine(
        &mut self,
        cpu: &mut Cpu,
        platform: &mut VcpuPlatform,
        budget: u64,
        stats: &mut Stats,
    ) -> Option<Exit> {
        let start = host_tsc();
        if std::mem::take(&mut self.engine_is_stale) {
            cpu.revalidate();
        }
        let (mut is_done, was_tapping) = (false, cpu.tap.is_open());
        cpu.handover.filling_stack = self.policy.is_bursting();
        let exit = cpu.run_until(platform, budget, &mut |cpu| {
            is_done = !matches!(self.policy.next(view(cpu)), Next::Engine(_))
                || cpu.handover.filling_stack != self.policy.is_bursting();
            if !self.policy.is_bursting()
                && let Some(pmis) = self.burst_at_pmis.take()
            {
                let is_short = cpu.pmu.statistics().pmis != pmis && !cpu.pmu.lbr().is_full();
                stats.counts.short_stacks += u64::from(is_short);
            }
            is_done |= was_tapping && !cpu.tap.is_open();
            is_done
        });
        cpu.handover.filling_stack = false;
        stats.engine_ticks += host_tsc().saturating_sub(start);
        (exit != Exit::Budget && !is_done).then_some(exit)
    }

    fn run_natively(
        &mut self,
        cpu: &mut Cpu,
        platform: &mut VcpuPlatform,
        stats: &mut Stats,
        glance: Glance,
    ) -> Result<Option<Exit>> {
        let start = host_tsc();
        self.policy.leave_engine(&mut cpu.pmu);
        self.saved_lbrs.switch_out(&mut self.live_lbrs, &mut cpu.pmu, &mut stats.counts);
        self.native.load(cpu)?;
        let loaded = host_tsc();

        let mut ring = cpu.state.ring();
        let last = loop {
            let limit = self.policy.native_ticks(&cpu.pmu, ring);
            let stretch = self.native.run(cpu, platform, limit, &mut stats.exits)?;
            let goes_on = match stretch.exit {
                NativeExit::Served => true,
                NativeExit::Stopped => {
                    self.native.show(cpu);
                    glance(cpu, platform, self.round_trip)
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
        let mut trapped = exit == NativeExit::Trapped || cpu.cancel_rdpmc_fault();
        if exit == NativeExit::Halted {
            // The time before a user's RDPMC was the user's, although the trap is in ring 0.
            if let Some(faulting_ring) = cpu.rewind_to_trap() {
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
        self.policy.enter_engine(view(cpu), trapped);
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

    fn end_burst(&mut self, cpu: &mut Cpu, platform: &mut VcpuPlatform) -> Option<Exit> {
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
        platform: &mut VcpuPlatform,
        ring: Ring,
        ticks: u64,
    ) -> bool {
        let overflowed = self.policy.count_native(&mut cpu.pmu, ring, ticks);
        if overflowed {
            platform.performance_interrupt();
        }
        overflowed
    }

    /// Plants the RDPMC trap while the PMU is in use, and for a second after. Returns false if a
    /// counter is running and there is nowhere to plant it.
    fn guard_rdpmc(&mut self, cpu: &Cpu) -> bool {
        let now = host_tsc();
        if cpu.handover.pmu_accesses != self.last_pmu_access.0 {
            self.last_pmu_access = (cpu.handover.pmu_accesses, Some(now));
        }
        let is_recent = |then: u64| now.saturating_sub(then) < self.ticks_per_second;
        let is_wanted = cpu.pmu.model().has_counters()
            && (cpu.pmu.is_counting()
                || cpu.state.cr4 & cr4::PCE != 0
                || self.last_pmu_access.1.is_some_and(is_recent));
        self.rdpmc_trap = if is_wanted { cpu.trap_rdpmc() } else { None };
        self.rdpmc_trap.is_some() || !cpu.pmu.is_counting()
    }
}

impl Executor for Handover {
    fn run(
        &mut self,
        cpu: &mut Cpu,
        platform: &mut VcpuPlatform,
        stats: &mut Stats,
        glance: Glance,
    ) -> Result<Exit> {
        loop {
            let exit = match self.policy.next(view(cpu)) {
                Next::Engine(budget) => self.run_engine(cpu, platform, budget, stats),
                Next::EndBurst => self.end_burst(cpu, platform),
                Next::Native if platform.poll().stop => Some(Exit::Stopped),
                // VMX refuses some states with an interrupt shadow, such as one with TF set.
                Next::Native if cpu.pending_exception.is_some() || cpu.state.interrupt_shadow => {
                    self.run_engine(cpu, platform, 1, stats)
                }
                Next::Native if !self.guard_rdpmc(cpu) => {
                    self.run_engine(cpu, platform, UNTRAPPED_RUN, stats)
                }
                Next::Native => match wake(cpu, platform) {
                    None => self.run_natively(cpu, platform, stats, glance)?,
                    asleep => asleep,
                },
            };
            if let Some(exit) = exit {
                return Ok(exit);
            }
        }
    }

    fn step(
        &mut self,
        cpu: &mut Cpu,
        platform: &mut VcpuPlatform,
        budget: u64,
        stats: &mut Stats,
    ) -> Exit {
        let exit = match self.policy.next(view(cpu)) {
            Next::Engine(wanted) => self.run_engine(cpu, platform, budget.min(wanted), stats),
            Next::EndBurst => self.end_burst(cpu, platform),
            Next::Native => self.run_engine(cpu, platform, budget, stats),
        };
        exit.unwrap_or(Exit::Budget)
    }

    fn rest(&mut self, cpu: &mut Cpu) -> Result<Option<RdpmcTrap>> {
        if std::mem::take(&mut self.engine_is_stale) {
            cpu.revalidate();
        }
        Ok(self.rdpmc_trap.take())
    }
}

/// Ends a halt if an interrupt is waiting, and otherwise says why the vCPU cannot run.
fn wake(cpu: &mut Cpu, platform: &mut VcpuPlatform) -> Option<Exit> {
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

fn view(cpu: &Cpu) -> View<'_> {
    View {
        pmu: &cpu.pmu,
        ring: cpu.state.ring(),
        halted: cpu.state.halted,
        nmi_blocked: cpu.state.nmi_blocked,
        has_breakpoints: cpu.state.dr7 & dr7::ENABLES != 0,
        has_stops: cpu.stops.is_armed(),
        instructions: cpu.instructions(),
        pmu_accesses: cpu.handover.pmu_accesses,
    }
}
