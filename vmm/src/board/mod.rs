//! The devices that all vCPUs share, and the decoding of ports and addresses to them.

mod doorbell;
mod generation;
mod halt_watch;
mod stop;

use std::num::NonZeroU32;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use cpuid::{CpuidTable, Live};
use devices::apic::{ApicBus, CrystalRatio};
use devices::fw_cfg::{self, FwCfg};
use devices::ioapic::{EdgeLine, IoApic};
use devices::pci::{self, PciBus};
use devices::perfmon::Activity;
use devices::rtc::{self, Rtc};
use devices::serial::{self, Serial};
use devices::system_control::{
    self, GENERATION_IRQ, POWER_BUTTON_IRQ, RESET_CONTROL_PORT, Request,
};
use devices::traffic::{Flow, Traffic};
use devices::{GuestRam, guest_log};
use executor::Clock;
use sync::lock;

pub use doorbell::Doorbell;
pub use generation::Generation;
pub use stop::Stopper;

use self::halt_watch::HaltWatch;
use crate::boot::PanicSignal;
use crate::ending::Ending;
use crate::host::console::Spool;
use crate::layout::{GENERATION_ID, IO_APIC, PCI_ECAM, PCI_WINDOW};
use crate::spec::MachineSpec;

/// What an access that no device claims reads as.
const OPEN_BUS: u8 = 0xFF;
/// Guests write here to waste a moment, far too often to log.
const POST_CODE_PORT: u16 = 0x80;

/// Everything in a machine but its cores.
pub struct Board {
    pub ram: GuestRam,
    pub clock: Clock,
    pub stopper: Stopper,
    /// Whether the vCPUs should park. They poll this.
    pub pause_request: Arc<AtomicBool>,
    pub doorbells: Arc<[Doorbell]>,
    pub halts: HaltWatch,
    pub activity: Arc<[Activity]>,
    pub traffic: Arc<Traffic>,
    pub apics: Arc<ApicBus>,
    pub ioapic: Arc<IoApic>,
    pub pci: PciBus,
    pub serial: Mutex<Serial>,
    pub rtc: Mutex<Rtc>,
    pub fw_cfg: Mutex<FwCfg>,
    pub generation: Generation,
    panic_signal: PanicSignal,
}

impl Board {
    /// A board as it is at power-on, with an empty PCI bus. Its serial port writes to `console`.
    pub fn new(
        spec: &MachineSpec,
        cpuid: &CpuidTable,
        panic_signal: PanicSignal,
        ram: GuestRam,
        clock: Clock,
        console: Spool,
    ) -> Result<Self> {
        let doorbells: Arc<[Doorbell]> = (0..spec.cpus).map(|_| Doorbell::default()).collect();
        let ring = doorbells.clone();
        let apics = ApicBus::new(spec.cpus, crystal_ratio(cpuid)?, move |cpu| ring[cpu].ring());
        if cpuid.has_tsc_deadline() {
            (0..doorbells.len()).for_each(|cpu| apics.apic(cpu).add_deadline_mode());
        }
        let apics = Arc::new(apics);
        let ioapic = Arc::new(IoApic::new(apics.clone()));
        let serial_line = EdgeLine::new(ioapic.clone(), serial::IRQ);
        Ok(Self {
            ram,
            clock,
            stopper: Stopper::new().context("cannot create an eventfd")?,
            pause_request: Arc::default(),
            doorbells,
            halts: HaltWatch::new(spec.cpus),
            activity: (0..spec.cpus).map(|_| Activity::default()).collect(),
            traffic: Arc::default(),
            apics,
            ioapic,
            pci: PciBus::new(PCI_WINDOW),
            serial: Mutex::new(Serial::new(Box::new(console), move || serial_line.pulse())),
            rtc: Mutex::default(),
            fw_cfg: Mutex::new(FwCfg::new(spec.memory.bytes(), spec.cpus.try_into()?)),
            generation: Generation::new(spec.cpus)?,
            panic_signal,
        })
    }

    /// Whether the vCPUs should go on: the machine has neither stopped nor been asked to pause.
    pub fn is_running(&self) -> bool {
        !self.stopper.is_stopped() && !self.is_pausing()
    }

    pub fn is_pausing(&self) -> bool {
        self.pause_request.load(Ordering::SeqCst)
    }

    /// Returns false if the guest is not listening.
    pub fn press_power_button(&self) -> bool {
        let line = EdgeLine::new(self.ioapic.clone(), POWER_BUTTON_IRQ);
        line.pulse();
        line.is_unmasked()
    }

    /// Tells a restored guest that knows of the generation ID to read it again.
    pub fn announce_generation(&self) {
        if self.generation.holds_ring_3() {
            EdgeLine::new(self.ioapic.clone(), GENERATION_IRQ).pulse();
        }
    }

    pub fn set_busy_reseeding(&self, cpu: usize, is_busy: bool) {
        if self.generation.set_busy(cpu, is_busy) {
            self.doorbells.iter().for_each(Doorbell::ring);
        }
    }

    /// What the main thread does at least once a second.
    pub fn tick(&self) {
        self.halts.look();
        if self.generation.give_up_if_overdue(self.is_pausing()) {
            self.doorbells.iter().for_each(Doorbell::ring);
        }
    }

    pub fn read_port(&self, port: u16, data: &mut [u8]) {
        self.traffic.add(Flow::PortReads, 1);
        data.fill(OPEN_BUS);
        if is_pci_config(port, data) {
            self.pci.read_port(port, data);
        } else if fw_cfg::PORTS.contains(&port) {
            lock(&self.fw_cfg).read(port, data);
        } else {
            // The rest are 8-bit devices, for which a wider access is one to each port in turn.
            for (port, byte) in (port..=u16::MAX).zip(data) {
                *byte = self.read_byte_port(port);
            }
        }
    }

    pub fn write_port(&self, port: u16, data: &[u8]) {
        self.traffic.add(Flow::PortWrites, 1);
        if is_pci_config(port, data) {
            self.pci.write_port(port, data);
        } else if fw_cfg::PORTS.contains(&port) {
            lock(&self.fw_cfg).write(port, data);
        } else if let Some(request) = system_control::request(port, data) {
            self.stopper.stop(self.ending_for(request));
        } else {
            for (port, &byte) in (port..=u16::MAX).zip(data) {
                self.write_byte_port(port, byte);
            }
        }
    }

    pub fn read_mmio(&self, address: u64, data: &mut [u8]) {
        self.traffic.add(Flow::MmioReads, 1);
        if IO_APIC.contains(&address) {
            self.ioapic.read(address - IO_APIC.start, data);
        } else if PCI_ECAM.contains(&address) {
            self.pci.read_ecam(address - PCI_ECAM.start, data);
        } else if GENERATION_ID.contains(&address) {
            self.generation.read(address - GENERATION_ID.start, data);
        } else if !self.pci.read_memory(address, data) {
            guest_log!(Debug, "read from the unassigned address {address:#x}");
            data.fill(OPEN_BUS);
        }
    }

    pub fn write_mmio(&self, address: u64, data: &[u8]) {
        self.traffic.add(Flow::MmioWrites, 1);
        if IO_APIC.contains(&address) {
            self.ioapic.write(address - IO_APIC.start, data);
        } else if PCI_ECAM.contains(&address) {
            self.pci.write_ecam(address - PCI_ECAM.start, data);
        } else if !self.pci.write_memory(address, data) {
            guest_log!(Debug, "write to the unassigned address {address:#x}");
        }
    }

    fn read_byte_port(&self, port: u16) -> u8 {
        if serial::PORTS.contains(&port) {
            lock(&self.serial).read(port)
        } else if rtc::PORTS.contains(&port) {
            lock(&self.rtc).read(port, unix_time().as_secs() as i64)
        } else {
            system_control::read(port).unwrap_or_else(|| {
                guest_log!(Debug, "read from the unassigned port {port:#x}");
                OPEN_BUS
            })
        }
    }

    fn write_byte_port(&self, port: u16, value: u8) {
        if serial::PORTS.contains(&port) {
            lock(&self.serial).write(port, value);
        } else if rtc::PORTS.contains(&port) {
            lock(&self.rtc).write(port, value, unix_time().as_secs() as i64);
        } else if port != POST_CODE_PORT {
            guest_log!(Debug, "ignored a write of {value:#x} to port {port:#x}");
        }
    }

    /// How a triple fault ends the run, if it is the guest's way to reset the machine.
    pub fn deliberate_triple_fault(&self) -> Option<Ending> {
        self.panic_signal.expects_reset(&self.ram).then(|| self.ending_for(Request::Reset))
    }

    fn ending_for(&self, request: Request) -> Ending {
        match request {
            Request::PowerOff => Ending::PowerOff,
            Request::Reset if self.panic_signal.is_raised(&self.ram) => Ending::Panic,
            Request::Reset => Ending::Reset,
            Request::Panic => Ending::Panic,
            Request::Exit { status } => Ending::Status(status),
        }
    }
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

/// The reset control register lies inside CONFIG_ADDRESS, and takes the byte accesses.
fn is_pci_config(port: u16, data: &[u8]) -> bool {
    pci::CONFIG_PORTS.contains(&port) && !(port == RESET_CONTROL_PORT && data.len() == 1)
}

/// The host's time of day, which each of the guest's wall clocks gives.
pub fn unix_time() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}
