//! The machine as gdb's target. Each vCPU is a thread, and they all stop together.

use std::sync::Arc;

use engine::{Hit, Watchpoint};
use gdbstub::common::{Signal, Tid};
use gdbstub::stub::MultiThreadStopReason;
use gdbstub::target::ext::base::BaseOps;
use gdbstub::target::ext::base::multithread::{
    MultiThreadBase, MultiThreadResume, MultiThreadResumeOps, MultiThreadSchedulerLocking,
    MultiThreadSchedulerLockingOps, MultiThreadSingleStep, MultiThreadSingleStepOps,
};
use gdbstub::target::ext::breakpoints::{
    Breakpoints, BreakpointsOps, HwBreakpoint, HwBreakpointOps, HwWatchpoint, HwWatchpointOps,
    SwBreakpoint, SwBreakpointOps, WatchKind,
};
use gdbstub::target::ext::monitor_cmd::{ConsoleOutput, MonitorCmd, MonitorCmdOps};
use gdbstub::target::ext::thread_extra_info::{ThreadExtraInfo, ThreadExtraInfoOps};
use gdbstub::target::{Target, TargetError, TargetResult};

use super::bell::Bell;
use super::monitor;
use super::registers::{Registers, X86_64};
use crate::vcpu::{Hold, OnStop, PauseError, Pauser, Vcpu};

pub type Stop = MultiThreadStopReason<u64>;

/// Of breakpoints, and of watchpoints.
const MOST_POINTS: usize = 4096;
const HLT: u8 = 0xF4;

/// What gdb has asked for, to take effect when it resumes the machine.
#[derive(Default)]
struct Orders {
    breakpoints: Vec<u64>,
    /// Those of `hbreak`, which differ only in how they are reported.
    hardware_breakpoints: Vec<u64>,
    watchpoints: Vec<Watchpoint>,
    stepping: Vec<usize>,
    continuing: Vec<usize>,
    /// Only the vCPUs named above run.
    is_locked: bool,
}

pub struct Guest {
    pauser: Pauser,
    bell: Arc<Bell>,
    /// Present while gdb has the machine stopped.
    hold: Option<Hold>,
    /// Outlasts a connection that breaks before it has run the guest, such as a port scan's.
    start_hold: Option<Hold>,
    orders: Orders,
    /// A line on each vCPU, as of the last stop.
    summaries: Vec<String>,
    /// The vCPU whose stop was reported last.
    current: usize,
}

impl Guest {
    pub fn new(pauser: Pauser, bell: Arc<Bell>) -> Self {
        let (hold, start_hold, orders, summaries) = Default::default();
        Self { pauser, bell, hold, start_hold, orders, summaries, current: 0 }
    }

    pub fn keep_from_starting(&mut self) {
        self.start_hold = Some(self.pauser.hold());
    }

    pub fn bell(&self) -> Arc<Bell> {
        self.bell.clone()
    }

    /// Stops the machine, and says why. If no vCPU had stopped by itself, it was interrupted.
    pub fn stop(&mut self) -> Result<Stop, PauseError> {
        self.hold.get_or_insert_with(|| self.pauser.hold());
        let outcome = self.visit(|vcpus| {
            (self.orders.choose_stop(vcpus, self.current), vcpus.iter_mut().map(summary).collect())
        });
        self.bell.answer();
        let stop;
        ((self.current, stop), self.summaries) = outcome?;
        Ok(stop)
    }

    /// Takes out all that gdb has set, and lets the guest run.
    pub fn detach(&mut self) {
        (self.orders, self.current) = Default::default();
        // This fails only if the run is over, or a vCPU is stuck, whose next stop then holds it.
        let _ = self.visit(|vcpus| {
            for vcpu in vcpus {
                vcpu.cpu().set_stops(&[], &[], false);
                vcpu.debug(None, false);
            }
            self.bell.answer();
        });
        self.hold = None;
    }

    /// A debugger that detaches in good order has had its turn.
    pub fn let_start(&mut self) {
        self.start_hold = None;
    }

    /// Borrows the vCPUs, after any snapshot that is being taken.
    fn visit<T>(&self, visit: impl FnOnce(&mut [Vcpu]) -> T) -> Result<T, PauseError> {
        let hold = self.pauser.hold();
        loop {
            match hold.wait() {
                Err(PauseError::Busy) => {}
                paused => return Ok(paused?.visit(visit)),
            }
        }
    }

    /// Works on one vCPU. A `None` is an error for gdb to show.
    fn with_vcpu<T>(
        &self,
        tid: Tid,
        work: impl FnOnce(&mut Vcpu) -> Option<T>,
    ) -> TargetResult<T, Self> {
        let result = self.visit(|vcpus| vcpus.get_mut(index(tid)).and_then(work));
        result.map_err(TargetError::Fatal)?.ok_or(TargetError::NonFatal)
    }
}

impl Orders {
    /// The vCPU to report, and why it stopped. gdb accepts only one that it had resumed.
    fn choose_stop(&self, vcpus: &mut [Vcpu], last: usize) -> (usize, Stop) {
        let resumed = vcpus.iter_mut().filter(|vcpu| !vcpu.is_frozen());
        let stops = resumed.map(|vcpu| (vcpu.index(), self.stop_of(vcpu)));
        // A breakpoint that goes unreported is hit again, but a step is not. Breakpoints take
        // turns, and an interruption stays with the thread that the user was in.
        let turn = |index: usize, has_hit: bool| index.wrapping_sub(last + usize::from(has_hit));
        let rank = |&(index, stop): &(usize, Option<Stop>)| {
            (stop.is_none(), !self.stepping.contains(&index), turn(index, stop.is_some()))
        };
        let (index, stop) = stops.min_by_key(rank).unwrap_or((last, None));
        (index, stop.unwrap_or(Stop::SignalWithThread { tid: tid(index), signal: Signal::SIGINT }))
    }

    fn stop_of(&self, vcpu: &mut Vcpu) -> Option<Stop> {
        let tid = tid(vcpu.index());
        if vcpu.failure().is_some() {
            return Some(Stop::SignalWithThread { tid, signal: Signal::SIGSEGV });
        }
        let rip = vcpu.cpu().state.linear_rip();
        Some(match vcpu.cpu().engine.stops.hit()? {
            Hit::Breakpoint if self.hardware_breakpoints.contains(&rip) => Stop::HwBreak(tid),
            Hit::Breakpoint => Stop::SwBreak(tid),
            Hit::Step => Stop::SignalWithThread { tid, signal: Signal::SIGTRAP },
            Hit::Watchpoint(Watchpoint { start, on_read, .. }) => {
                let kind = if on_read { WatchKind::ReadWrite } else { WatchKind::Write };
                Stop::Watch { tid, kind, addr: start }
            }
        })
    }
}

fn tid(index: usize) -> Tid {
    Tid::MIN.saturating_add(index)
}

fn index(tid: Tid) -> usize {
    tid.get() - 1
}

fn summary(vcpu: &mut Vcpu) -> String {
    let state = match (vcpu.failure().is_some(), vcpu.awaits_startup(), &vcpu.cpu().state) {
        (true, ..) => "failed".into(),
        (_, true, _) => "not started".into(),
        (.., state) if state.halted => "halted".into(),
        (.., state) => format!("ring {}", state.cpl()),
    };
    format!("vCPU {}, {state}", vcpu.index())
}

fn add<T>(points: &mut Vec<T>, point: T) -> TargetResult<bool, Guest> {
    Ok((points.len() < MOST_POINTS).then(|| points.push(point)).is_some())
}

fn remove<T: PartialEq>(points: &mut Vec<T>, point: T) -> TargetResult<bool, Guest> {
    Ok(points.iter().position(|it| *it == point).map(|at| points.remove(at)).is_some())
}

impl Target for Guest {
    type Arch = X86_64;
    type Error = PauseError;

    fn base_ops(&mut self) -> BaseOps<'_, X86_64, PauseError> {
        BaseOps::MultiThread(self)
    }

    fn support_breakpoints(&mut self) -> Option<BreakpointsOps<'_, Self>> {
        Some(self)
    }

    fn support_monitor_cmd(&mut self) -> Option<MonitorCmdOps<'_, Self>> {
        Some(self)
    }
}

impl MultiThreadBase for Guest {
    fn read_registers(&mut self, registers: &mut Registers, tid: Tid) -> TargetResult<(), Self> {
        *registers = self.with_vcpu(tid, |vcpu| Some(Registers::of(&vcpu.cpu().state)))?;
        Ok(())
    }

    fn write_registers(&mut self, registers: &Registers, tid: Tid) -> TargetResult<(), Self> {
        self.with_vcpu(tid, |vcpu| registers.apply(&mut vcpu.cpu().state))
    }

    fn read_addrs(&mut self, start: u64, data: &mut [u8], tid: Tid) -> TargetResult<usize, Self> {
        self.with_vcpu(tid, |vcpu| {
            let cpu = vcpu.cpu();
            let mapped = cpu.peek(start, data);
            // The hand-over's trap is none of the guest's code.
            for (offset, byte) in (0..).zip(&mut data[..mapped]).filter(|(_, it)| **it == HLT) {
                *byte = cpu.displaced_byte(start.wrapping_add(offset)).unwrap_or(HLT);
            }
            (mapped != 0).then_some(mapped)
        })
    }

    fn write_addrs(&mut self, start: u64, data: &[u8], tid: Tid) -> TargetResult<(), Self> {
        self.with_vcpu(tid, |vcpu| {
            let is_mapped = vcpu.cpu().peek(start, &mut data.to_vec()) == data.len();
            is_mapped.then(|| _ = vcpu.cpu().poke(start, data))
        })
    }

    fn list_active_threads(&mut self, list: &mut dyn FnMut(Tid)) -> Result<(), PauseError> {
        (0..self.summaries.len()).map(tid).for_each(list);
        Ok(())
    }

    fn support_resume(&mut self) -> Option<MultiThreadResumeOps<'_, Self>> {
        Some(self)
    }

    fn support_thread_extra_info(&mut self) -> Option<ThreadExtraInfoOps<'_, Self>> {
        Some(self)
    }
}

impl ThreadExtraInfo for Guest {
    fn thread_extra_info(&self, tid: Tid, buffer: &mut [u8]) -> Result<usize, PauseError> {
        let summary = self.summaries.get(index(tid)).map_or("", String::as_str);
        Ok(std::io::Read::read(&mut summary.as_bytes(), buffer).unwrap_or(0))
    }
}

/// A vCPU has no signals, so those that gdb passes on are dropped.
impl MultiThreadResume for Guest {
    fn resume(&mut self) -> Result<(), PauseError> {
        let (orders, bell) = (&self.orders, self.bell());
        let on_stop: OnStop = Arc::new(move || bell.announce_stop());
        let breakpoints = [&orders.breakpoints[..], &orders.hardware_breakpoints].concat();
        self.visit(|vcpus| {
            for (index, vcpu) in vcpus.iter_mut().enumerate() {
                let steps = orders.stepping.contains(&index);
                let runs = steps || !orders.is_locked || orders.continuing.contains(&index);
                vcpu.debug(Some(on_stop.clone()), !runs);
                // An access happens only once, so one that has not been reported is kept.
                match vcpu.cpu().engine.stops.hit() {
                    Some(Hit::Watchpoint(watchpoint))
                        if index != self.current
                            && (!runs || orders.watchpoints.contains(&watchpoint)) =>
                    {
                        runs.then(|| on_stop());
                    }
                    _ => vcpu.cpu().set_stops(&breakpoints, &orders.watchpoints, steps),
                }
            }
        })?;
        (self.hold, self.start_hold) = (None, None);
        Ok(())
    }

    fn clear_resume_actions(&mut self) -> Result<(), PauseError> {
        let Orders { stepping, continuing, is_locked, .. } = &mut self.orders;
        (*stepping, *continuing, *is_locked) = Default::default();
        Ok(())
    }

    fn set_resume_action_continue(
        &mut self,
        tid: Tid,
        _: Option<Signal>,
    ) -> Result<(), PauseError> {
        self.orders.continuing.push(index(tid));
        Ok(())
    }

    fn support_single_step(&mut self) -> Option<MultiThreadSingleStepOps<'_, Self>> {
        Some(self)
    }

    fn support_scheduler_locking(&mut self) -> Option<MultiThreadSchedulerLockingOps<'_, Self>> {
        Some(self)
    }
}

impl MultiThreadSingleStep for Guest {
    fn set_resume_action_step(&mut self, tid: Tid, _: Option<Signal>) -> Result<(), PauseError> {
        self.orders.stepping.push(index(tid));
        Ok(())
    }
}

impl MultiThreadSchedulerLocking for Guest {
    fn set_resume_action_scheduler_lock(&mut self) -> Result<(), PauseError> {
        self.orders.is_locked = true;
        Ok(())
    }
}

impl Breakpoints for Guest {
    fn support_sw_breakpoint(&mut self) -> Option<SwBreakpointOps<'_, Self>> {
        Some(self)
    }

    fn support_hw_breakpoint(&mut self) -> Option<HwBreakpointOps<'_, Self>> {
        Some(self)
    }

    fn support_hw_watchpoint(&mut self) -> Option<HwWatchpointOps<'_, Self>> {
        Some(self)
    }
}

impl SwBreakpoint for Guest {
    fn add_sw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        add(&mut self.orders.breakpoints, address)
    }

    fn remove_sw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        remove(&mut self.orders.breakpoints, address)
    }
}

impl HwBreakpoint for Guest {
    fn add_hw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        add(&mut self.orders.hardware_breakpoints, address)
    }

    fn remove_hw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        remove(&mut self.orders.hardware_breakpoints, address)
    }
}

/// As on hardware, there is none for reads alone. gdb passes over an access that changed the value.
impl HwWatchpoint for Guest {
    fn add_hw_watchpoint(
        &mut self,
        start: u64,
        length: u64,
        kind: WatchKind,
    ) -> TargetResult<bool, Self> {
        let on_read = kind != WatchKind::Write;
        add(&mut self.orders.watchpoints, Watchpoint { start, length, on_read })
    }

    fn remove_hw_watchpoint(
        &mut self,
        start: u64,
        length: u64,
        kind: WatchKind,
    ) -> TargetResult<bool, Self> {
        let on_read = kind != WatchKind::Write;
        remove(&mut self.orders.watchpoints, Watchpoint { start, length, on_read })
    }
}

impl MonitorCmd for Guest {
    fn handle_monitor_cmd(
        &mut self,
        command: &[u8],
        mut out: ConsoleOutput<'_>,
    ) -> Result<(), PauseError> {
        let command = String::from_utf8_lossy(command);
        let answer = self.visit(|vcpus| monitor::answer(&command, vcpus, self.current))?;
        for line in answer.lines() {
            gdbstub::outputln!(out, "{line}");
            out.flush();
        }
        Ok(())
    }
}
