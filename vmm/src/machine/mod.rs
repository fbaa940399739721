//! Puts a machine together and runs it.

mod blueprint;
mod board;
mod clock;
mod event_loop;
mod halt_watch;
pub mod layout;
mod pause;
mod restore;
mod save;
mod stop;
#[cfg(any(test, feature = "fuzzing"))]
pub mod tests;

use std::io::{self, Write};
use std::num::NonZeroU32;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};
use cpuid::{CpuModel, CpuidTable, Live};
use devices::apic::{ApicBus, CrystalRatio};
use devices::fw_cfg::FwCfg;
use devices::ioapic::{EdgeLine, IoApic};
use devices::pci::{PciBus, SharedPciDevice};
use devices::perfmon::Activity;
use devices::serial::{self, Serial};
use devices::traffic::{CountingSink, Flow, Traffic};
use devices::{GuestRam, MsiSink};
use engine::{Cpu, CpuState};
use sandbox::Role;
use sync::lock;
use vm_memory::GuestAddress;
use vpmu::Vpmu;

pub use board::Board;
pub use clock::{Calibration, Clock, host_tsc, ordered_host_tsc};
pub use pause::{Hold, PauseError, Pauser, Still};
pub use save::Snapshot;
pub use stop::Stopper;

use self::blueprint::Blueprint;
use self::event_loop::{EventLoop, SignalHandler};
use self::halt_watch::HaltWatch;
use crate::accel::{self, Accelerator};
use crate::boot::{self, Boot, Guest, Kernel};
use crate::config::{MachineConfig, MemorySize};
use crate::ending::Ending;
use crate::fleet::Fleet;
use crate::gdb::Debugger;
use crate::host::console::Spool;
use crate::host::terminal::Keyboard;
use crate::stats::StatsOutput;
use crate::vcpu::{
    Doorbell, Msrs, Probe, Probes, Recaller, Restored, Vcpu, VcpuPlatform, spawn_pool,
};

/// The host's end of the serial port.
pub struct Console {
    /// Takes all that the guest prints, in batches, on a thread of its own.
    pub output: Box<dyn Write + Send>,
    /// Whether standard input goes to the guest. A terminal is in raw mode for the run.
    pub reads_stdin: bool,
}

/// A machine with its guest loaded. Devices can be added until it runs.
pub struct Machine {
    board: Board,
    accelerator: Arc<Accelerator>,
    /// Which accelerator `auto` took, and why.
    choice: Option<String>,
    threads: Option<u32>,
    stats_output: StatsOutput,
    start: Start,
    spool: Spool,
    timeout: Option<Duration>,
    signal_handler: Option<SignalHandler>,
    /// Each vCPU's probes.
    probes: Vec<Vec<Box<dyn Probe>>>,
    fleet: Option<Fleet>,
    debugger: Option<Debugger>,
}

/// How the vCPUs begin.
enum Start {
    /// The first in this state, and the others waiting for it.
    Boot(Box<CpuState>),
    /// Each where a snapshot left it, at this time.
    Resume { tsc: u64, vcpus: Vec<Restored> },
}

/// What this host gives a machine.
struct Host {
    ram: GuestRam,
    clock: Clock,
    accelerator: Accelerator,
    choice: Option<String>,
}

impl Host {
    fn new(ram: GuestRam, clock: Clock, accelerator: Accelerator, choice: Option<String>) -> Self {
        let clock =
            if accelerator.lacks_hardware_support() { clock.without_offset() } else { clock };
        choice.iter().for_each(|choice| log::info!("{choice}"));
        Self { ram, clock, accelerator, choice }
    }
}

impl Machine {
    /// Builds the machine and loads the guest.
    pub fn new(config: &MachineConfig, boot: Boot) -> Result<Self> {
        let calibration = Calibration::start();
        let ram = allocate_ram(config.memory)?;
        let loaded = boot::load(&boot, config, &ram)?;
        let guest = Guest::of(&boot.kernel);
        let (accelerator, choice) = accel::select(config, guest, &|_| Ok(()), &ram)?;
        let host = Host::new(ram, calibration.finish(), accelerator, choice);
        let (tsc_khz, features) = (host.clock.khz(), host.accelerator.features());
        let model = CpuModel::new(config.vpmu.model, config.cpus, tsc_khz, features);
        let blueprint = Blueprint {
            config: config.clone(),
            guest,
            panic_signal: loaded.panic_signal,
            pmu: *model.pmu(),
            cpuid: config.cpuid.table(&model)?.into(),
            arch_capabilities: host.accelerator.arch_capabilities(),
            tsc_khz,
        };
        Self::assemble(blueprint, host, Start::Boot(loaded.entry.into()), Some(&boot.kernel))
    }

    /// Builds the board and plugs in the devices, all as they are at power-on.
    fn assemble(
        blueprint: Blueprint,
        host: Host,
        start: Start,
        kernel: Option<&Kernel>,
    ) -> Result<Self> {
        let Host { ram, clock, accelerator, choice } = host;
        let config = &blueprint.config.clone();
        log::info!(
            "{} vCPUs at {} kHz, {} of RAM, vPMU {}",
            config.cpus,
            clock.khz(),
            config.memory,
            blueprint.pmu
        );

        let doorbells: Arc<[Doorbell]> = (0..config.cpus).map(|_| Doorbell::default()).collect();
        let ring = doorbells.clone();
        let apics = ApicBus::new(config.cpus, crystal_ratio(&blueprint.cpuid)?, move |cpu| {
            ring[cpu].ring()
        });
        let apics = Arc::new(apics);
        let ioapic = Arc::new(IoApic::new(apics.clone()));
        let spool = Spool::default();
        let serial_line = EdgeLine::new(ioapic.clone(), serial::IRQ);
        let board = Board {
            ram,
            clock,
            stopper: Stopper::new().context("cannot create an eventfd")?,
            pauser: Pauser::new(doorbells.clone()),
            doorbells,
            halts: HaltWatch::new(config.cpus),
            activity: (0..config.cpus).map(|_| Activity::default()).collect(),
            traffic: Arc::default(),
            apics,
            ioapic,
            pci: PciBus::new(layout::PCI_WINDOW),
            serial: Mutex::new(Serial::new(Box::new(spool.clone()), move || serial_line.pulse())),
            rtc: Mutex::default(),
            fw_cfg: Mutex::new(FwCfg::new(config.memory.bytes(), config.cpus.try_into()?)),
            blueprint,
        };
        let mut machine = Self {
            board,
            accelerator: accelerator.into(),
            choice,
            threads: config.threads.filter(|&threads| threads < config.cpus),
            stats_output: StatsOutput::open(config)?,
            start,
            spool,
            timeout: config.timeout,
            signal_handler: None,
            probes: (0..config.cpus).map(|_| Vec::new()).collect(),
            fleet: None,
            debugger: None,
        };
        machine.fleet = Fleet::attach(&mut machine, &config.fleet, kernel)?;
        crate::profilers::plug_in(&mut machine, &config.devices)?;
        crate::peripherals::plug_in(&mut machine, &config.peripherals)?;
        machine.debugger = Debugger::attach(&machine, &config.gdb)?;
        Ok(machine)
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
        self.board.blueprint.guest
    }

    /// What `--accel auto` took, and why. It has been logged, for those who asked with `-v`.
    pub fn accel_choice(&self) -> Option<&str> {
        self.choice.as_deref()
    }

    /// Where the host's profiler looks for names, if it is on.
    pub fn symbols(&self) -> Option<Arc<profile::Symbols>> {
        self.fleet.as_ref().map(Fleet::symbols)
    }

    /// A handle with which any thread can end the run.
    pub fn stopper(&self) -> Stopper {
        self.board.stopper.clone()
    }

    /// A handle with which any thread can pause the machine.
    pub fn pauser(&self) -> Pauser {
        self.board.pauser.clone()
    }

    /// Plugs `device` into the next PCI slot, and returns the slot's number.
    pub fn add_pci_device(&mut self, device: SharedPciDevice) -> Result<u8> {
        Ok(self.board.pci.add(device)?)
    }

    /// Gives each vCPU the probe that `make` returns for its number.
    pub fn add_probe<P: Probe + 'static>(&mut self, mut make: impl FnMut(usize) -> P) {
        for (index, probes) in self.probes.iter_mut().enumerate() {
            probes.push(Box::new(make(index)));
        }
    }

    /// A handle with which any thread can have a running vCPU attend to its probes.
    pub fn recaller(&self) -> Recaller {
        Recaller(self.board.doorbells.clone())
    }

    /// Offers `handler` each signal that would end the run. It returns true to keep the run going.
    pub fn offer_signals(&mut self, handler: impl FnMut(i32) -> bool + 'static) {
        self.signal_handler = Some(Box::new(handler));
    }

    /// Runs the guest to its end. By then the console has been written out and the terminal restored.
    pub fn run(mut self, console: Console) -> Result<Ending> {
        let fleet = self.fleet.take();
        let debugger = self.debugger.take();
        let has_files = fleet.is_some() || debugger.as_ref().is_some_and(Debugger::has_file);
        let role = if has_files { Role::MainWithFiles } else { Role::Main };
        let ending = self.run_guest(console, role);
        debugger.into_iter().for_each(|debugger| debugger.finish(&ending));
        match (fleet.map_or(Ok(()), Fleet::finish), &ending) {
            (Ok(()), _) => ending,
            (Err(error), Err(_) | Ok(Ending::Signal(_) | Ending::Failure(_) | Ending::Panic)) => {
                crate::diagnostics::report(format_args!("{error:#}"));
                ending
            }
            (Err(error), _) => Ok(Ending::Failure(error)),
        }
    }

    fn run_guest(mut self, console: Console, role: Role) -> Result<Ending> {
        let signal_handler = self.signal_handler.take().unwrap_or_else(|| Box::new(|_| false));
        let (stopper, spool, accelerator) =
            (self.stopper(), self.spool.clone(), self.accelerator.clone());
        let mut events = EventLoop::new(stopper.clone(), self.timeout)?;
        let writer = spawn_console_writer(spool.clone(), console.output, stopper.clone())?;
        let (pool_size, stats_output) = (self.threads, std::mem::take(&mut self.stats_output));
        let (board, vcpus) = self.into_vcpus();
        let keyboard = console.reads_stdin.then(|| connect_keyboard(board.clone())).transpose()?;

        let mut threads = Vec::new();
        let spawned = match pool_size {
            Some(size) => spawn_pool(vcpus, size),
            None => vcpus.into_iter().map(|vcpu| vcpu.spawn(accelerator.clone())).collect(),
        };
        for thread in spawned {
            match thread {
                Ok(thread) => threads.push(thread),
                Err(error) => stopper.stop(Ending::Failure(error)),
            }
        }
        sandbox::seal(role).context("cannot confine the main thread")?;
        if board.pauser.is_requested() {
            // The guest starts paused, and its clock and devices stop only once someone waits.
            let _ = board.pauser.hold().wait();
        }
        let ending = events.wait_for_ending(signal_handler, || board.halts.look())?;

        board.doorbells.iter().for_each(Doorbell::ring);
        board.pauser.end();
        spool.close();
        let is_done = || writer.is_finished() && threads.iter().all(JoinHandle::is_finished);
        let ending = events.wind_down(ending, is_done)?;
        drop(keyboard);
        let finished = threads.into_iter().filter(JoinHandle::is_finished);
        stats_output
            .write(finished.filter_map(|thread| thread.join().ok()), board.clock.host_khz())?;
        // The guest's last words may be the ones that could not be written.
        let late_failure = writer.is_finished().then(|| writer.join().ok()?.err()).flatten();
        Ok(match (ending, late_failure) {
            (ending @ (Ending::Signal(_) | Ending::Failure(_)), _) | (ending, None) => ending,
            (_, Some(error)) => console_failure(&error),
        })
    }

    /// Closes the board to new devices, and gives each vCPU its view of it.
    fn into_vcpus(self) -> (Arc<Board>, Vec<Vcpu>) {
        let board = Arc::new(self.board);
        let ram = engine::Ram::new(board.ram.clone());
        if self.accelerator.runs_natively() && board.doorbells.len() > 1 {
            ram.expect_unseen_writes();
        }
        // The hook lives in the mapping that `ram` holds, so a strong reference would be a cycle.
        let (watcher, traffic) = (Arc::downgrade(&ram), board.traffic.clone());
        devices::watch_writes(&board.ram, move |address, length| {
            traffic.add(Flow::DmaWriteBytes, length as u64);
            if let Some(ram) = watcher.upgrade() {
                ram.note_write(address, length);
            }
        });

        let Blueprint { pmu, cpuid, arch_capabilities, .. } = &board.blueprint;
        let msrs = Msrs::new(pmu, *arch_capabilities);
        let mut entry = match &self.start {
            Start::Boot(entry) => Some(CpuState::clone(entry)),
            Start::Resume { .. } => None,
        };
        let vcpus = self.probes.into_iter().enumerate().map(|(index, probes)| {
            let cpu = Cpu::new(ram.clone(), cpuid.clone(), Vpmu::new(pmu), index as u32);
            let platform = VcpuPlatform::new(board.clone(), index, msrs.clone());
            Vcpu::new(cpu, cpuid.clone(), platform, entry.take(), Probes::new(probes.into_iter()))
        });
        let mut vcpus: Vec<_> = vcpus.collect();
        if let Start::Resume { tsc, vcpus: saved } = self.start {
            board.clock.set(tsc);
            vcpus.iter_mut().zip(saved).for_each(|(vcpu, saved)| vcpu.restore(saved));
            board.pci.resume();
        }
        (board, vcpus)
    }
}

fn allocate_ram(memory: MemorySize) -> Result<GuestRam> {
    let ranges: Vec<_> = layout::ram_ranges(memory)
        .map(|range| (GuestAddress(range.start), (range.end - range.start) as usize))
        .collect();
    devices::allocate_ram(&ranges)
        .with_context(|| format!("this host cannot map {memory} of guest RAM; lower --memory"))
}

/// The APIC timer must run at the rate that the guest works out from CPUID.
fn crystal_ratio(cpuid: &CpuidTable) -> Result<CrystalRatio> {
    const TSC_LEAF: u32 = 0x15;
    let leaf = cpuid.query(TSC_LEAF, 0, &Live::at_reset(0));
    NonZeroU32::new(leaf.ebx)
        .zip(NonZeroU32::new(leaf.eax))
        .map(|(tsc_ticks, crystal_ticks)| CrystalRatio { tsc_ticks, crystal_ticks })
        .context("CPUID leaf 0x15 does not give the rate of the APIC timer")
}

fn connect_keyboard(board: Arc<Board>) -> Result<Keyboard> {
    let stopper = board.stopper.clone();
    Keyboard::connect(move |input| lock(&board.serial).receive(input), stopper)
}

fn spawn_console_writer(
    spool: Spool,
    mut output: Box<dyn Write + Send>,
    stopper: Stopper,
) -> Result<JoinHandle<io::Result<()>>> {
    let write = move || {
        spool.drain_into(&mut output).inspect_err(|error| stopper.stop(console_failure(error)))
    };
    sandbox::spawn(Role::Compute, "console", write)
        .context("cannot start the thread that writes the console")
}

fn console_failure(error: &io::Error) -> Ending {
    match error.kind() {
        // The reader has seen enough, as `head` does.
        io::ErrorKind::BrokenPipe => Ending::Signal(libc::SIGPIPE),
        _ => Ending::Failure(anyhow::anyhow!("cannot write the guest's console: {error}")),
    }
}
