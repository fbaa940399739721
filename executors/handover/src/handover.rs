//! Runs a vCPU natively, and moves it into the engine whenever that would lose something that the
//! guest asked its PMU to see.

use std::time::Duration;

use anyhow::Result;
use engine::bits::rflags;
use engine::{Cpu, Exception, Exit, FaultTrap, Platform};
use executor::{
    NativeExecutor, NativeExit, NativePlatform, RunTime, Stretch, host_tsc, thread_time,
};
use vpmu::LbrStack;

use crate::engine_side::EngineSide;
use crate::halt_poll::HaltPoll;
use crate::policy::Next;
use crate::traps::{self, Traps};
use crate::{Runner, SavedLbrs, Settings, Stats, StopHook};

/// How long the engine runs between attempts to plant the RDPMC trap, in instructions.
const UNTRAPPED_RUN: u64 = 1 << 16;

/// One vCPU's two executors. Between calls, all of its state is in the [`Cpu`].
pub struct Handover {
    native: Box<dyn NativeExecutor>,
    engine: EngineSide,
    live_lbrs: LbrStack,
    saved_lbrs: SavedLbrs,
    traps: Traps,
    /// Native execution may have changed page tables and code since the engine last ran.
    engine_is_stale: bool,
    halt_poll: HaltPoll,
    run_time: RunTime,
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
            engine: EngineSide::new(settings),
            live_lbrs: LbrStack::new(cpu.pmu.model()),
            saved_lbrs: SavedLbrs::new(&mut cpu.pmu),
            traps: Traps::new(settings),
            engine_is_stale: false,
            halt_poll: HaltPoll::new(settings.ticks_per_second),
            run_time: RunTime::new((settings.ticks_per_second / 1000) as u32),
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
        self.refresh_engine(cpu);
        self.engine.run(cpu, platform, budget, stats, &mut |_, next| {
            matches!(next, Next::Native | Next::EndBurst)
        })
    }

    fn refresh_engine(&mut self, cpu: &mut Cpu) {
        if std::mem::take(&mut self.engine_is_stale) {
            cpu.engine.revalidate(&cpu.vcpu.state);
        }
    }

    fn run_natively<P: NativePlatform>(
        &mut self,
        cpu: &mut Cpu,
        platform: &mut P,
        stats: &mut Stats,
        on_stop: StopHook<P>,
    ) -> Result<Option<Exit>> {
        let start = host_tsc();
        self.halt_poll.resume(start);
        self.engine.policy.leave_engine(&mut cpu.pmu);
        self.saved_lbrs.switch_out(&mut self.live_lbrs, &mut cpu.pmu, &mut stats.counts);
        self.native.load(&mut cpu.vcpu, !cpu.engine.flushes.is_empty())?;
        cpu.engine.flushes.clear();
        let loaded = host_tsc();

        let (mut ring, mut polled, mut is_wanted_back) = (cpu.state.ring(), 0, false);
        let last = loop {
            let limit = self.engine.policy.native_ticks(&cpu.pmu, ring);
            let mut stretch = self.native.run(cpu, platform, limit, &mut stats.exits)?;
            if cpu.pmu.is_counting() {
                stretch.ticks = self.run_time.within(stretch.ticks, host_tsc(), thread_time);
            }
            let goes_on = match stretch.exit {
                NativeExit::Served => true,
                NativeExit::Stopped => {
                    self.native.show(cpu);
                    on_stop(cpu, platform, self.round_trip)
                }
                NativeExit::Halted => {
                    self.native.show(cpu);
                    cpu.state.rflags & (rflags::IF | rflags::TF) == rflags::IF
                        && traps::trap_just_run(cpu).is_none()
                }
                _ => false,
            };
            if !goes_on {
                break stretch;
            }
            ring = stretch.ring;
            let overflowed = self.engine.count(cpu, platform, ring, stretch.ticks);
            let policy = &self.engine.policy;
            let needs_engine = self.traps.become_due_in(ring)
                || overflowed
                || policy.is_bursting()
                || policy.prefers_engine(ring);
            if stretch.exit == NativeExit::Halted {
                let halted = host_tsc();
                let is_woken = !needs_engine && self.halt_poll.wait(|| platform.poll(), host_tsc);
                polled += host_tsc().saturating_sub(halted);
                if !is_woken {
                    // A sample that fell due in the spin is the HLT's, not that of whatever runs next.
                    is_wanted_back = !needs_engine
                        && platform.poll().stop
                        && !on_stop(cpu, platform, self.round_trip);
                    break Stretch { ticks: 0, ..stretch };
                }
                stats.exits.halt += 1;
            } else if needs_engine {
                break Stretch { ticks: 0, ring, exit: NativeExit::Served };
            }
        };

        let stopped = host_tsc();
        self.native.store(cpu, platform, &mut stats.exits)?;
        self.saved_lbrs.switch_in(&mut self.live_lbrs, &mut cpu.pmu, &mut stats.counts);
        self.engine_is_stale = true;
        let Stretch { ticks, mut ring, exit } = last;
        let mut trapped = exit == NativeExit::Trapped || traps::cancel_rdpmc_fault(cpu);
        self.traps.mend_stack(cpu);
        if exit == NativeExit::Halted {
            // The time before a user's RDPMC was the user's, although the trap is in ring 0.
            if let Some(vector) = traps::trap_just_run(cpu) {
                (trapped, ring) = (true, traps::rewind_to_trap(cpu));
                match vector {
                    Exception::GP => stats.exits.general_protection += 1,
                    _ => stats.exits.other += 1,
                }
            } else {
                cpu.state.halted = true;
                stats.exits.halt += 1;
            }
        }
        if ticks != 0 {
            self.engine.count(cpu, platform, ring, ticks);
        }
        self.engine.take_over(cpu, trapped, stats);
        stats.native_ticks += stopped.saturating_sub(loaded + polled);
        stats.switch_ticks += loaded.saturating_sub(start) + host_tsc().saturating_sub(stopped);
        Ok(match exit {
            NativeExit::Stopped => Some(Exit::Stopped),
            NativeExit::TripleFault => Some(Exit::TripleFault),
            _ => is_wanted_back.then_some(Exit::Stopped),
        })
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
        self.halt_poll.resume(host_tsc());
        loop {
            let exit = match self.engine.next(cpu) {
                Next::Engine(budget) => self.run_engine(cpu, platform, budget, stats),
                Next::Recorded => self.run_engine(cpu, platform, u64::MAX, stats),
                Next::EndBurst => self.engine.end_burst(cpu, platform),
                Next::Native if platform.poll().stop => Some(Exit::Stopped),
                // VMX refuses some states with an interrupt shadow, such as one with TF set.
                Next::Native if cpu.pending_exception.is_some() || cpu.state.interrupt_shadow => {
                    self.run_engine(cpu, platform, 1, stats)
                }
                Next::Native if !self.traps.plant(cpu) => {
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
        self.refresh_engine(cpu);
        self.engine.step(cpu, platform, budget, stats)
    }

    fn rest(&mut self, cpu: &mut Cpu) -> Result<Vec<FaultTrap>> {
        self.refresh_engine(cpu);
        Ok(self.traps.take())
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
