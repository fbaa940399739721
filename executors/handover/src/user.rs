//! Runs a vCPU's user code on a [`UserExecutor`] wherever that pays, and all else in the engine.

use std::time::Duration;

use anyhow::Result;
use engine::{Cpu, Exit, VcpuState};
use executor::{NativePlatform, UserExecutor, UserExit, host_tsc};
use vpmu::Ring;

use crate::engine_side::EngineSide;
use crate::payoff::Payoff;
use crate::policy::Next;
use crate::{Runner, Settings, Stats, StopHook};

/// How many instructions the engine runs before it offers the vCPU again after a trap.
const AFTER_TRAP: u64 = 256;

/// One vCPU's two executors, of which the engine has all of ring 0. It also sees every write to
/// code and every flush, so nothing needs checking again after a stretch.
pub struct UserHandover {
    user: Box<dyn UserExecutor>,
    engine: EngineSide,
    payoff: Payoff,
    /// The next instruction is one that the other executor has left to the engine.
    is_trapped: bool,
    round_trip: Duration,
}

impl UserHandover {
    /// Joins `user`, whose exits take `round_trip`, to a vCPU's engine.
    pub fn new(user: Box<dyn UserExecutor>, settings: Settings, round_trip: Duration) -> Self {
        let ticks = (round_trip.as_secs_f64() * settings.ticks_per_second as f64) as u64;
        let engine = EngineSide::new(Settings { emulates_ring_0: true, ..settings });
        Self { user, engine, payoff: Payoff::new(ticks), is_trapped: false, round_trip }
    }

    fn run_engine<P: NativePlatform>(
        &mut self,
        cpu: &mut Cpu,
        platform: &mut P,
        budget: u64,
        stats: &mut Stats,
    ) -> Option<Exit> {
        let Self { user, engine, payoff, .. } = self;
        let begin = |cpu: &VcpuState| (cpu.state.cpl() == 3).then(|| (cpu.state.cr3, host_tsc()));
        let mut in_user = begin(cpu);
        engine.run(cpu, platform, budget, stats, &mut |cpu, next| {
            let before = std::mem::replace(&mut in_user, begin(cpu));
            if let Some((root, since)) = before {
                let now = in_user.map_or_else(host_tsc, |(_, now)| now);
                payoff.ran_in_engine(root, now.saturating_sub(since), in_user.is_none());
            }
            match next {
                Next::Engine(_) | Next::Recorded => false,
                Next::EndBurst => true,
                Next::Native => can_leave(&**user, payoff, cpu),
            }
        })
    }

    fn run_natively<P: NativePlatform>(
        &mut self,
        cpu: &mut Cpu,
        platform: &mut P,
        stats: &mut Stats,
        on_stop: StopHook<P>,
    ) -> Result<Option<Exit>> {
        let (start, root) = (host_tsc(), cpu.state.cr3);
        self.engine.policy.leave_engine(&mut cpu.pmu);
        let limit = self.engine.policy.native_ticks(&cpu.pmu, Ring::User);
        let (state, flushes) = (&mut cpu.vcpu.state, &mut cpu.engine.flushes);
        let stretch = self.user.run(state, flushes, platform, limit, &mut stats.exits)?;
        cpu.engine.fence_code();
        self.payoff.ran_natively(root, stretch.ticks, stretch.overhead);
        match stretch.exit {
            UserExit::Interrupted => {}
            UserExit::Raised(exception) => cpu.pending_exception = Some(exception),
            UserExit::Trapped | UserExit::UnfitPage => self.is_trapped = true,
            UserExit::Refused => self.payoff.refuse(root),
        }
        if stretch.ticks != 0 {
            let ticks = platform.clock().scale(stretch.ticks);
            self.engine.count(cpu, platform, Ring::User, ticks);
        }
        self.engine.take_over(cpu, false, stats);
        stats.native_ticks += stretch.ticks;
        stats.switch_ticks += host_tsc().saturating_sub(start + stretch.ticks);
        let is_stopped = platform.poll().stop && !on_stop(cpu, platform, self.round_trip);
        Ok(is_stopped.then_some(Exit::Stopped))
    }
}

fn can_leave(user: &dyn UserExecutor, payoff: &mut Payoff, cpu: &VcpuState) -> bool {
    cpu.pending_exception.is_none()
        && !cpu.state.interrupt_shadow
        && payoff.pays(cpu.state.cr3)
        && user.accepts(&cpu.state)
}

/// Whether the engine has an event to deliver, or is to stop.
fn is_pending(cpu: &Cpu, platform: &mut impl NativePlatform) -> bool {
    let pending = platform.poll();
    pending.stop || pending.interrupt || pending.nmi && !cpu.state.nmi_blocked
}

impl<P: NativePlatform> Runner<P> for UserHandover {
    fn run(
        &mut self,
        cpu: &mut Cpu,
        platform: &mut P,
        stats: &mut Stats,
        on_stop: StopHook<P>,
    ) -> Result<Exit> {
        loop {
            let longest = if std::mem::take(&mut self.is_trapped) { AFTER_TRAP } else { u64::MAX };
            let exit = match self.engine.next(cpu) {
                Next::Engine(budget) => self.run_engine(cpu, platform, budget.min(longest), stats),
                Next::EndBurst => self.engine.end_burst(cpu, platform),
                Next::Native
                    if longest == u64::MAX
                        && can_leave(&*self.user, &mut self.payoff, cpu)
                        && !is_pending(cpu, platform) =>
                {
                    self.run_natively(cpu, platform, stats, on_stop)?
                }
                Next::Native | Next::Recorded => self.run_engine(cpu, platform, longest, stats),
            };
            if let Some(exit) = exit {
                return Ok(exit);
            }
        }
    }

    fn step(&mut self, cpu: &mut Cpu, platform: &mut P, budget: u64, stats: &mut Stats) -> Exit {
        self.engine.step(cpu, platform, budget, stats)
    }
}
