//! Calls on a vCPU's own thread, every so much run time, under either executor.
//!
//! Run time is the CPU time that the host spends executing the vCPU. It stands still while the vCPU
//! is halted or its thread is preempted, so an observer never wakes an idle vCPU.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use engine::{Cpu, Exit};
use executor::vcpu_time;
use handover::{Runner, Stats};
use vpmu::Ring;

use super::VcpuPlatform;
use super::alarm::{Alarm, CpuShare, PROMPT};
use super::skid::{skid_after_gap, step};
use crate::board::Doorbell;

/// The engine notices a deadline only between slices, and those end at system calls, interrupts
/// and returns. Running on for a random count below this spreads samples over the code in between.
const LONGEST_SKID: u64 = 256;
/// The most instructions that an interrupt's handler is given to return.
const LONGEST_HANDLER: u64 = 1 << 20;
/// A run of branches is cut short after this many instructions.
const LONGEST_RUN: u64 = 16_384;
/// An observer is due once all but this fraction of its interval has run. Every wait loses a little to
/// the host, and making that up would cost a second exit.
const SLACK: u32 = 8;

/// Watches one vCPU. Every call is made on its thread, between two instructions.
pub trait Observer: Send {
    /// The run time from one sample to the next, or `None` while none are wanted. This is asked
    /// whenever the vCPU is about to run; [`ExitRequester::request_exit`] has it asked at once.
    fn interval(&mut self) -> Option<Duration>;

    /// The interval has passed. Returns how many of the coming taken branches it wants to be shown.
    /// Of `cpu`, only the general and system registers are sure to be up to date.
    fn sample(&mut self, cpu: &Cpu, tick: Tick) -> usize;

    /// The run that [`sample`](Self::sample) asked for is in `cpu.engine.tap`, and `cpu` is at its end or a
    /// few branches past it.
    /// It is short if the vCPU halted, or went a long way without a branch.
    fn branches(&mut self, _cpu: &Cpu, _took: Duration) {}

    /// The executor has given the vCPU back: to halt, for a sample, or on request.
    fn observe(&mut self, _cpu: &Cpu, _stats: &Stats) {}
}

/// The circumstances of a sample.
#[derive(Clone, Copy, Debug)]
pub struct Tick {
    /// The run time since this observer's last sample, or since it began to want them.
    pub elapsed: Duration,
    /// What it cost to take the vCPU from its executor.
    pub interruption: Duration,
}

/// Lets any thread have a vCPU's observers observe it and be asked for their intervals.
#[derive(Clone)]
pub struct ExitRequester(pub Arc<[Doorbell]>);

impl ExitRequester {
    /// Does not wait. A halted vCPU sleeps on: it was observed as it halted.
    pub fn request_exit(&self, vcpu: usize) {
        self.0[vcpu].request_exit();
    }

    pub fn request_all(&self) {
        (0..self.0.len()).for_each(|vcpu| self.request_exit(vcpu));
    }
}

struct Slot {
    observer: Box<dyn Observer>,
    interval: Option<Duration>,
    elapsed: Duration,
    wants_branches: bool,
}

impl Slot {
    fn is_due(&self) -> bool {
        self.interval.is_some_and(|interval| self.elapsed >= interval - interval / SLACK)
    }
}

#[derive(Clone, Copy)]
enum Phase {
    Waiting,
    /// A sample is due after this many more instructions.
    Skidding(u64),
    /// The tap is open, for at most this many more instructions.
    Tapping(u64),
}

/// Where a run of branches is to begin.
struct Run {
    rip: u64,
    cr3: u64,
    length: usize,
}

impl Run {
    /// A busy host often preempts the thread as it takes a sample, and the guest's timer is then due. Such
    /// a run is taken again once the program is back, or else most would be of the timer's handler.
    fn was_interrupted(&self, cpu: &Cpu) -> bool {
        let first = cpu.engine.tap.branches().first();
        first.is_some_and(|it| {
            (it.from, it.from_ring, it.to_ring) == (self.rip, Ring::User, Ring::Kernel)
        })
    }
}

/// One vCPU's observers.
pub struct Observers {
    slots: Vec<Slot>,
    phase: Phase,
    run: Option<Run>,
    /// When the alarm rang for the skid that is about to begin.
    rang: Option<Instant>,
    /// Since when run time has been counted.
    started: Option<Moment>,
    share: CpuShare,
}

#[derive(Clone, Copy)]
struct Moment {
    time: Instant,
    cpu_time: Duration,
}

impl Moment {
    fn now() -> Self {
        Self { time: Instant::now(), cpu_time: vcpu_time() }
    }
}

impl Observers {
    pub fn new(observers: impl Iterator<Item = Box<dyn Observer>>) -> Self {
        let slot = |observer| Slot {
            observer,
            interval: None,
            elapsed: Duration::ZERO,
            wants_branches: false,
        };
        let (slots, share) = (observers.map(slot).collect(), CpuShare::default());
        Self { slots, phase: Phase::Waiting, run: None, rang: None, started: None, share }
    }

    /// As [`Runner::run`], but it also returns when an observer has been served.
    pub fn run(
        &mut self,
        executor: &mut dyn Runner<VcpuPlatform>,
        cpu: &mut Cpu,
        platform: &mut VcpuPlatform,
        stats: &mut Stats,
    ) -> Result<Exit> {
        platform.doorbell().answer_exit_request();
        self.start_timing(platform);
        let exit = match &mut self.phase {
            Phase::Waiting => executor.run(cpu, platform, stats, &mut |cpu, platform, cost| {
                self.sample_natively(cpu, platform, cost)
            })?,
            Phase::Skidding(left) => {
                let exit = match self.rang.is_some_and(|rang| rang.elapsed() > PROMPT) {
                    true => skid_after_gap(executor, cpu, platform, stats),
                    false => Exit::Budget,
                };
                match exit {
                    Exit::Budget => step(left, executor, cpu, platform, stats, |_| true),
                    _ => exit,
                }
            }
            Phase::Tapping(left) => {
                let is_open = |cpu: &Cpu| cpu.engine.tap.is_open();
                let mut exit = step(left, executor, cpu, platform, stats, is_open);
                if let Some(run) = self.run.take().filter(|run| run.was_interrupted(cpu)) {
                    let mut pieces = 0..LONGEST_HANDLER / LONGEST_SKID;
                    while exit == Exit::Budget
                        && cpu.state.ring() == Ring::Kernel
                        && pieces.next().is_some()
                    {
                        exit =
                            step(&mut { LONGEST_SKID }, executor, cpu, platform, stats, |_| true);
                    }
                    if exit == Exit::Budget
                        && (cpu.state.ring(), cpu.state.cr3) == (Ring::User, run.cr3)
                    {
                        cpu.engine.tap.open(run.length);
                        exit = step(left, executor, cpu, platform, stats, is_open);
                    }
                }
                exit
            }
        };
        self.stop_timing(platform);

        match self.phase {
            Phase::Waiting if self.rang.is_some() && self.slots.iter().any(Slot::is_due) => {
                self.phase = Phase::Skidding(fastrand::u64(1..LONGEST_SKID));
            }
            Phase::Skidding(0) if !cpu.state.halted => self.sample(cpu, Duration::ZERO),
            Phase::Skidding(0) => self.phase = Phase::Skidding(fastrand::u64(1..LONGEST_SKID)),
            Phase::Tapping(left) if left == 0 || !cpu.engine.tap.is_open() || cpu.state.halted => {
                self.finish_run(cpu);
            }
            _ => {}
        }
        stats.read_core(cpu);
        self.slots.iter_mut().for_each(|slot| slot.observer.observe(cpu, stats));
        Ok(exit)
    }

    /// Begins to count run time, if an observer wants it, and sets the alarm for the next sample.
    fn start_timing(&mut self, platform: &mut VcpuPlatform) {
        let wait = self.until_next_sample();
        self.started = wait.map(|_| Moment::now());
        if let (Phase::Waiting, Some((delay, slack)), Some(now)) = (self.phase, wait, self.started)
        {
            let clock = platform.board().clock;
            platform.set_alarm(Some(Alarm::new(clock, now.cpu_time, delay, slack, self.share)));
        }
    }

    fn stop_timing(&mut self, platform: &mut VcpuPlatform) {
        self.rang = platform.take_alarm();
        if let Some(start) = self.started.take() {
            let end = Moment::now();
            let ran = end.cpu_time.saturating_sub(start.cpu_time);
            self.slots.iter_mut().for_each(|slot| slot.elapsed += ran);
            self.share.observe(ran, end.time - start.time);
        }
    }

    /// The [`StopHook`](handover::StopHook): a sample with no branches needs no change of executor.
    fn sample_natively(
        &mut self,
        cpu: &mut Cpu,
        platform: &mut VcpuPlatform,
        interruption: Duration,
    ) -> bool {
        if !platform.alarm_has_rung() {
            return false;
        }
        self.stop_timing(platform);
        self.sample(cpu, interruption);
        self.start_timing(platform);
        matches!(self.phase, Phase::Waiting)
    }

    /// The run time until an observer is due, and that observer's slack.
    fn until_next_sample(&mut self) -> Option<(Duration, Duration)> {
        let waits = self.slots.iter_mut().filter_map(|slot| {
            let interval = slot.observer.interval();
            if std::mem::replace(&mut slot.interval, interval).is_none() {
                slot.elapsed = Duration::ZERO;
            }
            Some((interval?.saturating_sub(slot.elapsed), interval? / SLACK))
        });
        waits.min()
    }

    fn sample(&mut self, cpu: &mut Cpu, interruption: Duration) {
        let mut longest = 0;
        for slot in self.slots.iter_mut().filter(|slot| slot.is_due()) {
            let elapsed = std::mem::take(&mut slot.elapsed);
            let branches = slot.observer.sample(cpu, Tick { elapsed, interruption });
            slot.wants_branches = branches != 0;
            longest = longest.max(branches);
        }
        cpu.engine.tap.open(longest);
        self.run = Some(Run { rip: cpu.state.linear_rip(), cr3: cpu.state.cr3, length: longest });
        self.phase = if longest == 0 { Phase::Waiting } else { Phase::Tapping(LONGEST_RUN) };
    }

    fn finish_run(&mut self, cpu: &mut Cpu) {
        cpu.engine.tap.close();
        self.phase = Phase::Waiting;
        for slot in &mut self.slots {
            if std::mem::take(&mut slot.wants_branches) {
                // The run was the observer's own doing, so it is no part of the next interval.
                slot.observer.branches(cpu, std::mem::take(&mut slot.elapsed));
            }
        }
    }
}
