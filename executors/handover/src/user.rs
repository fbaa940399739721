//! Runs a vCPU's user code on a [`UserExecutor`] wherever that pays, and all else in the engine.

use std::time::Duration;

use anyhow::Result;
use engine::{Cpu, Exit, VcpuState};
use executor::{NativePlatform, Recording, UserExecutor, UserExit, UserTask, host_tsc};
use vpmu::{Events, Ring, Vpmu};

use crate::engine_side::EngineSide;
use crate::payoff::{Payoff, Space};
use crate::policy::Next;
use crate::{Mode, Runner, Settings, Stats, StopHook};

/// How many instructions the engine runs before it offers the vCPU again after a trap.
const AFTER_TRAP: u64 = 256;

/// One vCPU's two executors, of which the engine has all of ring 0. It also sees every write to
/// code and every flush, so nothing needs checking again after a stretch.
pub struct UserHandover {
    user: UserSide,
    engine: EngineSide,
    /// The next instruction is one that the other executor has left to the engine.
    is_trapped: bool,
    round_trip: Duration,
}

struct UserSide {
    executor: Box<dyn UserExecutor>,
    payoff: Payoff,
    settings: Settings,
}

impl UserSide {
    /// Whether it can do what the policy has said is `next`, and gain by it.
    fn takes(&mut self, cpu: &VcpuState, next: Next) -> bool {
        let can_record =
            || !cpu.pmu.detects_edges() && self.executor.can_record(&self.room(&cpu.pmu).0);
        (next == Next::Native || next == Next::Recorded && can_record())
            && cpu.pending_exception.is_none()
            && !cpu.state.interrupt_shadow
            && self.payoff.pays(Space::of(&cpu.state))
            && self.executor.accepts(&cpu.state)
    }

    /// What may retire in a recorded stretch, and for how many ticks it may last.
    fn room(&self, pmu: &Vpmu) -> (Events, Option<u64>) {
        let room = pmu.headroom(Ring::User);
        let (instructions, ticks) = match self.settings.mode {
            Mode::Exact => (room.instructions.min(room.cycles), room.reference_cycles),
            Mode::Sampled => (room.instructions, room.reference_cycles.min(room.cycles)),
        };
        let limit = (ticks != u64::MAX).then(|| ticks.max(self.settings.shortest_stretch));
        (Events { instructions, ..room }, limit)
    }
}

impl UserHandover {
    /// Joins `executor`, whose exits take `round_trip`, to a vCPU's engine.
    pub fn new(executor: Box<dyn UserExecutor>, settings: Settings, round_trip: Duration) -> Self {
        let ticks = (round_trip.as_secs_f64() * settings.ticks_per_second as f64) as u64;
        // With a longer least stretch, a sample that is due would land on the next system call.
        let settings = Settings { shortest_stretch: ticks / 8, ..settings };
        let user = UserSide { executor, payoff: Payoff::new(ticks), settings };
        let engine = EngineSide::new(Settings { emulates_ring_0: true, ..settings });
        Self { user, engine, is_trapped: false, round_trip }
    }

    fn run_engine<P: NativePlatform>(
        &mut self,
        cpu: &mut Cpu,
        platform: &mut P,
        budget: u64,
        stats: &mut Stats,
    ) -> Option<Exit> {
        let Self { user, engine, .. } = self;
        let begin =
            |cpu: &VcpuState| (cpu.state.cpl() == 3).then(|| (Space::of(&cpu.state), host_tsc()));
        let mut in_user = begin(cpu);
        engine.run(cpu, platform, budget, stats, &mut |cpu, next| {
            let before = std::mem::replace(&mut in_user, begin(cpu));
            if let Some((space, since)) = before {
                let now = in_user.map_or_else(host_tsc, |(_, now)| now);
                user.payoff.ran_in_engine(space, now.saturating_sub(since), in_user.is_none());
            }
            next == Next::EndBurst || user.takes(cpu, next)
        })
    }

    fn run_user<P: NativePlatform>(
        &mut self,
        cpu: &mut Cpu,
        platform: &mut P,
        is_recorded: bool,
        stats: &mut Stats,
    ) -> Result<()> {
        let (start, space) = (host_tsc(), Space::of(&cpu.state));
        let (room, limit) = match is_recorded {
            true => self.user.room(&cpu.pmu),
            false => {
                self.engine.policy.leave_engine(&mut cpu.pmu);
                (Events::UNLIMITED, self.engine.policy.native_ticks(&cpu.pmu, Ring::User))
            }
        };
        let VcpuState { state, pmu, .. } = &mut cpu.vcpu;
        let mut recording = Recording { room, retired: Events::default(), pmu };
        let task = UserTask { limit, recording: is_recorded.then_some(&mut recording) };
        let flushes = &mut cpu.engine.flushes;
        let stretch = self.user.executor.run(state, flushes, platform, task, &mut stats.exits)?;

        let (retired, ticks) = (recording.retired, platform.clock().scale(stretch.ticks));
        if is_recorded {
            let is_exact = self.user.settings.mode == Mode::Exact;
            let cycles = if is_exact { retired.instructions } else { ticks };
            if cpu.pmu.retire(Ring::User, &Events { cycles, reference_cycles: ticks, ..retired }) {
                platform.performance_interrupt();
            }
            stats.counts.recorded_instructions += retired.instructions;
        } else if ticks != 0 {
            self.engine.count(cpu, platform, Ring::User, ticks);
        }
        match stretch.exit {
            UserExit::Interrupted => {}
            UserExit::Raised(exception) => cpu.pending_exception = Some(exception),
            UserExit::Trapped | UserExit::UnfitPage => self.is_trapped = true,
            UserExit::Refused => self.user.payoff.refuse(space),
        }
        // Code that has just been translated is slow to start, and that time is no gain.
        let work =
            if is_recorded { stretch.ticks.min(retired.instructions) } else { stretch.ticks };
        self.user.payoff.ran_natively(space, work, stretch.overhead);
        cpu.engine.fence_code();
        self.engine.take_over(cpu, false, stats);
        stats.native_ticks += stretch.ticks;
        stats.switch_ticks += host_tsc().saturating_sub(start + stretch.ticks);
        Ok(())
    }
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
            let is_trapped = std::mem::take(&mut self.is_trapped);
            let longest = if is_trapped { AFTER_TRAP } else { u64::MAX };
            let exit = match self.engine.next(cpu) {
                Next::Engine(budget) => self.run_engine(cpu, platform, budget.min(longest), stats),
                Next::EndBurst => self.engine.end_burst(cpu, platform),
                next if !is_trapped && self.user.takes(cpu, next) && !is_pending(cpu, platform) => {
                    self.run_user(cpu, platform, next == Next::Recorded, stats)?;
                    let is_stopped =
                        platform.poll().stop && !on_stop(cpu, platform, self.round_trip);
                    is_stopped.then_some(Exit::Stopped)
                }
                _ => self.run_engine(cpu, platform, longest, stats),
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
