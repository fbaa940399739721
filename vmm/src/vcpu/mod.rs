//! A vCPU's life: waiting for a start-up IPI, running in an executor, and sleeping in HLT.

mod alarm;
mod debug;
pub mod msr;
mod observer;
mod pause;
mod platform;
mod pool;
mod reseed;
mod rest;
mod saved;
mod skid;
mod spinning;
mod uncounted;

use std::num::NonZeroU64;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use cpuid::CpuidTable;
use devices::guest_log;
use engine::bits::{gpr, rflags};
use engine::{Cpu, CpuState, Exit, FaultTrap, Platform};
use handover::{Runner, Stats};
use sandbox::Role;
use sync::Polling;

pub use debug::OnStop;
pub use msr::Msrs;
pub use observer::{ExitRequester, Observer, Observers, Tick};
pub use pause::{Hold, PauseError, PausedMachine, Pauser};
pub use platform::VcpuPlatform;
pub use pool::spawn_pool;
pub use saved::Restored;

use crate::ending::Ending;

/// How late the host may wake a halted vCPU. Its default of 50 µs would show in the guest's timers.
const TIMER_SLACK_NANOSECONDS: u64 = 1000;

/// Makes one vCPU's executors, on the thread that will run it.
pub type MakeRunner = Box<
    dyn FnOnce(&mut Cpu, &CpuidTable, &VcpuPlatform) -> Result<Box<dyn Runner<VcpuPlatform>>>
        + Send,
>;

/// One core and its view of the machine.
pub struct Vcpu {
    cpu: Cpu,
    cpuid: Arc<CpuidTable>,
    platform: VcpuPlatform,
    awaits_startup: bool,
    observers: Observers,
    stats: Stats,
    /// The executor's traps at the last pause, and the guest's time at which to let them go.
    traps: Vec<FaultTrap>,
    traps_until: u64,
    debugging: debug::Debugging,
    polling: Polling,
}

impl Vcpu {
    /// A vCPU that starts in the state `entry`, or with none, waits for a start-up IPI.
    pub fn new(
        mut cpu: Cpu,
        cpuid: Arc<CpuidTable>,
        platform: VcpuPlatform,
        entry: Option<CpuState>,
        observers: Observers,
    ) -> Self {
        let awaits_startup = entry.is_none();
        if let Some(entry) = entry {
            cpu.state = entry;
            cpu.engine.flush_tlb();
        }
        Self {
            cpu,
            cpuid,
            platform,
            awaits_startup,
            observers,
            stats: Stats::default(),
            traps: Vec::new(),
            traps_until: 0,
            debugging: Default::default(),
            polling: Polling::default(),
        }
    }

    /// Runs the vCPU on a thread of its own until the machine stops. That thread has `role`, and
    /// makes the vCPU's executors with `make_runner`.
    pub fn spawn(
        mut self,
        role: Role,
        make_runner: MakeRunner,
        pauser: Pauser,
    ) -> Result<JoinHandle<Stats>> {
        spawn_thread(role, format!("vcpu{}", self.platform.index()), move || {
            let stopper = self.board().stopper.clone();
            let fail = |error| stopper.stop(Ending::Failure(error));
            let executor = make_runner(&mut self.cpu, &self.cpuid, &self.platform);
            if let Ok(mut executor) = executor.map_err(fail) {
                while self.run(executor.as_mut()).map_err(fail).is_ok() && !stopper.is_stopped() {
                    self = Self::park(&pauser, vec![self]).pop().expect("it comes back");
                }
            }
            pauser.end();
            self.finish()
        })
    }

    /// Runs the guest until the machine stops or pauses, and brings the vCPU to rest.
    fn run(&mut self, executor: &mut dyn Runner<VcpuPlatform>) -> Result<()> {
        while self.board().is_running() {
            if self.has_work() {
                self.run_once(executor)?;
            } else if self.board().is_running() {
                // Asked again, since the ring for it may have been answered above.
                self.sleep();
            }
        }
        if !self.board().stopper.is_stopped() {
            let traps = executor.rest(&mut self.cpu)?;
            if !traps.is_empty() {
                self.traps = traps;
            }
            // No register shows that a precise record is due, so a snapshot would lose it.
            if self.cpu.pmu.is_pebs_due() {
                self.cpu.run(&mut self.platform, 1);
            }
        }
        Ok(())
    }

    /// Runs the guest until the executor gives the vCPU back.
    fn run_once(&mut self, executor: &mut dyn Runner<VcpuPlatform>) -> Result<()> {
        self.check_failure()?;
        self.drop_old_traps();
        let exit = match self.run_before_reseed() {
            Some(exit) => exit,
            None => {
                self.observers.run(executor, &mut self.cpu, &mut self.platform, &mut self.stats)?
            }
        };
        uncounted::report(&std::mem::take(&mut self.cpu.engine.uncounted_events));
        let outcome = self.handle_exit(exit);
        self.tell_debugger(outcome)
    }

    /// Runs some instructions in the engine, on this thread, whatever comes of them.
    #[cfg(any(test, feature = "fuzzing"))]
    pub fn run_briefly(&mut self, budget: u64) {
        if self.has_work() {
            self.cpu.run(&mut self.platform, budget);
        }
    }

    fn finish(mut self) -> Stats {
        let index = self.platform.index();
        let count = self.cpu.instructions();
        log::debug!(target: guest_log::BOUNDED, "vCPU {index} ran {count} instructions in the engine");
        self.stats.read_core(&self.cpu);
        self.stats.delegated = executor::delegated_time();
        self.stats
    }

    fn has_work(&mut self) -> bool {
        self.follow_startup_protocol();
        let can_run = self.can_run();
        let is_deaf = self.awaits_startup || self.cpu.state.rflags & rflags::IF == 0;
        self.platform.board().halts.set_dormant(self.platform.index(), is_deaf && !can_run);
        can_run
    }

    /// Applies an INIT and a start-up IPI, where they have come.
    fn follow_startup_protocol(&mut self) {
        // The poll answers the doorbell, so it comes first: a later IPI will ring again.
        if !self.platform.poll().stop && !self.awaits_startup {
            return;
        }
        let (init, startup) =
            self.platform.with_apic(|apic, _| (apic.take_init(), apic.take_startup()));
        if init && self.platform.index() == 0 {
            // The bootstrap processor would restart the firmware.
            self.platform.board().stopper.stop(Ending::Reset);
        }
        if init {
            self.cpu.init();
            self.cpu.engine.flush_tlb();
            self.awaits_startup = true;
        }
        if let Some(page) = startup {
            self.cpu.startup(page);
            self.awaits_startup = false;
        }
    }

    /// Whether the core has work. One that is halted has, if the executor has an event to deliver.
    fn can_run(&mut self) -> bool {
        if self.awaits_startup || self.is_frozen() || self.awaits_reseed() {
            return false;
        }
        let (pending, state) = (self.platform.poll(), &self.cpu.state);
        !state.halted
            || pending.stop
            || pending.nmi && !state.nmi_blocked
            || pending.interrupt && state.rflags & rflags::IF != 0
            || self.failure().is_some()
            || self.cpu.pending_exception.is_some()
    }

    fn sleep(&mut self) {
        let limit = self.platform.until_timer().unwrap_or(Duration::MAX);
        self.platform.doorbell().wait(limit, &mut self.polling);
    }

    fn handle_exit(&mut self, exit: Exit) -> Result<()> {
        let index = self.platform.index();
        match exit {
            Exit::Budget | Exit::Stopped | Exit::Halted => {}
            Exit::UnknownInstruction(instruction) => guest_log!(
                Warn,
                "the engine lacks the instruction at {instruction}; vCPU {index} gets #UD"
            ),
            Exit::Unsupported(feature, instruction) => bail!(
                "the engine does not model {feature}, which vCPU {index} needs for the instruction \
                 at {instruction}"
            ),
            Exit::TripleFault => {
                let board = self.platform.board();
                let ending = board.deliberate_triple_fault();
                board.stopper.stop(ending.ok_or_else(|| triple_fault(index, &self.cpu))?);
            }
        }
        Ok(())
    }
}

fn spawn_thread(
    role: Role,
    name: String,
    run: impl FnOnce() -> Stats + Send + 'static,
) -> Result<JoinHandle<Stats>> {
    let run = || {
        // Where the host refuses, timers are only a little later.
        let _ = rustix::thread::set_current_timer_slack(NonZeroU64::new(TIMER_SLACK_NANOSECONDS));
        run()
    };
    sandbox::spawn(role, name, run)
        .context("cannot start the vCPUs' threads; lower --cpus or --threads")
}

fn triple_fault(index: usize, cpu: &Cpu) -> anyhow::Error {
    let state = &cpu.state;
    anyhow!(
        "triple fault on vCPU {index} at {:#x} ({}-bit code, ring {}, RSP {:#x}, CR2 {:#x}): the \
         guest could not handle an exception{}",
        state.linear_rip(),
        state.bitness(),
        state.cpl(),
        state.gpr[gpr::RSP],
        state.cr2,
        crate::lbr_report::before_crash(&cpu.pmu),
    )
}
