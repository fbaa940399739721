//! `--threads`: the engine runs a machine's vCPUs on fewer host threads.
//!
//! A thread keeps its vCPU until that halts, runs PAUSE or has used up its turn, and then only if
//! another has work.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::Result;
use engine::{Cpu, Exit};
use executor::host_tsc;
use handover::{Runner, SavedLbrs, Stats, StopHook};
use sandbox::Role;
use sync::lock;
use vpmu::LbrStack;

use super::Pauser;
use super::{Vcpu, VcpuPlatform, spawn_thread};
use crate::board::Stopper;
use crate::ending::Ending;

struct Member {
    vcpu: Vcpu,
    lbrs: SavedLbrs,
}

impl Member {
    fn new(mut vcpu: Vcpu) -> Box<Self> {
        Box::new(Self { lbrs: SavedLbrs::new(&mut vcpu.cpu.pmu), vcpu })
    }

    fn rest(mut self) -> Vcpu {
        self.lbrs.restore_into(&mut self.vcpu.cpu.pmu);
        self.vcpu
    }
}

struct Pool {
    /// The vCPUs that no thread has, in the order of their next turns.
    waiting: Mutex<VecDeque<Box<Member>>>,
    changed: Condvar,
    stopper: Stopper,
    pauser: Pauser,
}

/// Starts `size` threads that share `vcpus` until the machine stops.
pub fn spawn_pool(vcpus: Vec<Vcpu>, size: u32, pauser: Pauser) -> Vec<Result<JoinHandle<Stats>>> {
    let model = *vcpus[0].cpu.pmu.model();
    let stopper = vcpus[0].platform.board().stopper.clone();
    let pool =
        Arc::new(Pool { waiting: Mutex::default(), changed: Condvar::new(), stopper, pauser });
    for vcpu in vcpus {
        // The pool holds the vCPU, which holds the doorbell.
        let weak = Arc::downgrade(&pool);
        vcpu.platform
            .doorbell()
            .set_kick(move || weak.upgrade().iter().for_each(|pool| pool.wake()));
        lock(&pool.waiting).push_back(Member::new(vcpu));
    }
    let spawn = |index| {
        let pool = pool.clone();
        spawn_thread(Role::EngineVcpu, format!("engine{index}"), move || {
            pool.serve(LbrStack::new(&model))
        })
    };
    (0..size).map(spawn).collect()
}

impl Pool {
    /// One thread's life. `live` is its LBR stack, which it lends to each vCPU in turn.
    fn serve(&self, mut live: LbrStack) -> Stats {
        let mut next = self.wait_for_work();
        while let Some(mut member) = next {
            let Member { vcpu, lbrs } = &mut *member;
            let start = host_tsc();
            lbrs.switch_in(&mut live, &mut vcpu.cpu.pmu, &mut vcpu.stats.counts);
            let switched_in = host_tsc();
            next = self.run_until_relieved(vcpu);
            let (relieved, stats) = (host_tsc(), &mut vcpu.stats);
            lbrs.switch_out(&mut live, &mut vcpu.cpu.pmu, &mut stats.counts);
            stats.counts.vcpu_switches += 1;
            stats.switch_ticks +=
                switched_in.saturating_sub(start) + host_tsc().saturating_sub(relieved);

            lock(&self.waiting).push_back(member);
            self.changed.notify_one();
            next = next.or_else(|| self.wait_for_work());
        }
        self.changed.notify_all();
        let mut stats = Stats::default();
        let members = std::mem::take(&mut *lock(&self.waiting));
        members.into_iter().for_each(|member| stats += member.vcpu.finish());
        stats
    }

    /// Runs `vcpu` until it has no work, or another has, which is then returned.
    fn run_until_relieved(&self, vcpu: &mut Vcpu) -> Option<Box<Member>> {
        while vcpu.board().is_running() && vcpu.has_work() {
            if let Err(error) = vcpu.run_once(&mut Turn) {
                self.stopper.stop(Ending::Failure(error));
            } else if let Some(next) = take_ready(&mut lock(&self.waiting)) {
                return Some(next);
            }
        }
        None
    }

    /// Returns `None` once the machine has stopped.
    fn wait_for_work(&self) -> Option<Box<Member>> {
        let mut waiting = lock(&self.waiting);
        while !self.stopper.is_stopped() {
            if self.pauser.is_requested() {
                let resting = waiting.drain(..).map(|member| member.rest()).collect();
                drop(waiting);
                let rested = Vcpu::park(&self.pauser, resting);
                waiting = lock(&self.waiting);
                waiting.extend(rested.into_iter().map(Member::new));
                self.changed.notify_all();
                continue;
            }
            if let Some(member) = take_ready(&mut waiting) {
                // This may have been the only thread that was watching the others' timers.
                self.changed.notify_one();
                return Some(member);
            }
            let timers = waiting.iter().filter_map(|member| member.vcpu.platform.until_timer());
            let limit = timers.min().unwrap_or(Duration::MAX);
            let woken = self.changed.wait_timeout(waiting, limit);
            waiting = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        None
    }

    /// Taking the lock first means that a thread is either asleep, or has yet to look.
    fn wake(&self) {
        drop(lock(&self.waiting));
        self.changed.notify_one();
    }
}

/// The engine, for a millisecond or until a PAUSE.
struct Turn;

impl Runner<VcpuPlatform> for Turn {
    fn run(
        &mut self,
        cpu: &mut Cpu,
        platform: &mut VcpuPlatform,
        stats: &mut Stats,
        _: StopHook<VcpuPlatform>,
    ) -> Result<Exit> {
        let (pauses, start) = (cpu.engine.totals.pauses, host_tsc());
        let end = start + u64::from(platform.board().clock.host_khz());
        let exit = cpu.engine.run_until(&mut cpu.vcpu, platform, u64::MAX, &mut |_, engine| {
            engine.totals.pauses != pauses || host_tsc() >= end
        });
        stats.engine_ticks += host_tsc().saturating_sub(start);
        Ok(exit)
    }
}

fn take_ready(waiting: &mut VecDeque<Box<Member>>) -> Option<Box<Member>> {
    let index = waiting.iter_mut().position(|member| member.vcpu.has_work())?;
    waiting.remove(index)
}
