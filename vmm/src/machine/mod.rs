//! A machine, and the handles by which devices, profilers and debuggers attach to it.

mod blueprint;
mod build;
mod event_loop;
mod keyboard;
mod power;
mod restore;
mod run;
mod save;
#[cfg(any(test, feature = "fuzzing"))]
pub mod tests;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use devices::pci::SharedPciDevice;
use devices::perfmon::Activity;
use devices::traffic::{CountingSink, Traffic};
use devices::{GuestRam, MsiSink};
use engine::CpuState;
use executor::Clock;

pub use blueprint::Blueprint;
pub use run::Console;
pub use save::Snapshot;

use self::event_loop::SignalHandler;
use crate::accel::{Accelerator, flaws};
use crate::board::{Board, Stopper};
use crate::boot::Guest;
use crate::host::console::Spool;
use crate::spec::MachineSpec;
use crate::stats::StatsOutput;
use crate::vcpu::{ExitRequester, Observer, Pauser, Restored};

/// A machine with its guest loaded. Devices can be added until it runs.
pub struct Machine {
    blueprint: Arc<Blueprint>,
    board: Board,
    pauser: Pauser,
    accelerator: Arc<Accelerator>,
    /// Which accelerator `auto` took, and why.
    choice: Option<String>,
    stats_output: StatsOutput,
    start: Start,
    spool: Spool,
    timeout: Option<Duration>,
    signal_handler: Option<SignalHandler>,
    /// Each vCPU's observers.
    observers: Vec<Vec<Box<dyn Observer>>>,
}

/// How the vCPUs begin.
enum Start {
    /// The first in this state, and the others waiting for it.
    Boot(Box<CpuState>),
    /// Each where a snapshot left it, at this time.
    Resume { tsc: u64, vcpus: Vec<Restored> },
}

impl Machine {
    /// What it was built from.
    pub fn spec(&self) -> &MachineSpec {
        &self.blueprint.spec
    }

    /// What a snapshot records of it, beside its state.
    pub fn blueprint(&self) -> Arc<Blueprint> {
        self.blueprint.clone()
    }

    /// The guest's RAM, for a device. Executors hear of every write made through it.
    pub fn ram(&self) -> GuestRam {
        self.board.ram.clone()
    }

    /// Where a device sends its interrupts.
    pub fn msi_sink(&self) -> Arc<dyn MsiSink> {
        Arc::new(CountingSink { sink: self.board.apics.clone(), traffic: self.traffic() })
    }

    /// The totals of device traffic.
    pub fn traffic(&self) -> Arc<Traffic> {
        self.board.traffic.clone()
    }

    /// Each vCPU's totals.
    pub fn activity(&self) -> Arc<[Activity]> {
        self.board.activity.clone()
    }

    /// The machine's time-stamp counter.
    pub fn clock(&self) -> Clock {
        self.board.clock
    }

    /// What kind of guest it has.
    pub fn guest(&self) -> Guest {
        self.blueprint.guest
    }

    /// What `--accel auto` took, and why. It has been logged, for those who asked with `-v`.
    pub fn accel_choice(&self) -> Option<&str> {
        self.choice.as_deref()
    }

    /// Whether guest code runs on the host's processor, where no branch needs recording.
    pub fn runs_natively(&self) -> bool {
        self.accelerator.runs_natively()
    }

    /// What the guest cannot know of the processor's flaws, unless it knows and runs on that processor.
    pub fn unknown_flaws(&self) -> Option<link::HostFlaws> {
        let runs_kernel = self.accelerator.runs_kernel();
        let is_known = runs_kernel
            && self.blueprint.microcode.is_some()
            && self.accelerator.defences(true).host_is_shown_by(&self.blueprint.cpuid);
        (!is_known).then(|| link::HostFlaws { verdicts: flaws::host_verdicts(), runs_kernel })
    }

    /// A handle with which any thread can end the run.
    pub fn stopper(&self) -> Stopper {
        self.board.stopper.clone()
    }

    /// A handle with which any thread can pause the machine.
    pub fn pauser(&self) -> Pauser {
        self.pauser.clone()
    }

    /// Plugs `device` into the next PCI slot, and returns the slot's number.
    pub fn add_pci_device(&mut self, device: SharedPciDevice) -> Result<u8> {
        Ok(self.board.pci.add(device)?)
    }

    /// Gives each vCPU the observer that `make` returns for its number.
    pub fn add_observer<P: Observer + 'static>(&mut self, mut make: impl FnMut(usize) -> P) {
        for (index, observers) in self.observers.iter_mut().enumerate() {
            observers.push(Box::new(make(index)));
        }
    }

    /// A handle with which any thread can have a running vCPU attend to its observers.
    pub fn exit_requester(&self) -> ExitRequester {
        ExitRequester(self.board.doorbells.clone())
    }

    /// Ends the run if it lasts longer than `timeout`.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }

    /// How long the run may last.
    pub fn timeout(&self) -> Option<Duration> {
        self.timeout
    }

    /// Has the executors' figures written to `output` at the end.
    pub fn set_stats_output(&mut self, output: StatsOutput) {
        self.stats_output = output;
    }

    /// Offers `handler` each signal that would end the run. It returns true to keep the run going.
    pub fn offer_signals(&mut self, handler: impl FnMut(i32) -> bool + 'static) {
        self.signal_handler = Some(Box::new(handler));
    }
}
