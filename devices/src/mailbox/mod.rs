//! The PCI mailbox that the profiler devices share as their transport.
//!
//! The driver writes a command's address to a register. The transport copies the command out of
//! guest RAM once, runs it on the writing vCPU's thread and writes the result back. A device is a
//! [`MailboxDevice`], which knows nothing of PCI.

#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod testing;
#[cfg(test)]
mod tests;

use std::mem::offset_of;
use std::sync::Arc;

use abi::transport::{
    Command, MAX_PAYLOAD, REG_COMMAND, REG_RESET, REGISTER_BAR, REVISION, VENDOR_ID,
};
use snapshot::{Section, StateError};
use vm_memory::{Bytes, GuestAddress};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use rustix::io::Errno;

use crate::pci::{ConfigSpace, Identity, Msix, PciDevice};
use crate::traffic::{Flow, Traffic};
use crate::{GuestRam, MsiSink, access, guest_log};

const REGISTER_BAR_SIZE: u32 = 0x1000;
const MSIX_BAR: usize = 1;
/// Signal processing controller: performance counters.
const CLASS: u32 = 0x11_01_00;

/// A command's outcome. The number goes to the driver, and from there to the calling process.
pub type Result<T = ()> = std::result::Result<T, Errno>;

/// What a device does, apart from how commands reach it.
pub trait MailboxDevice: Send {
    /// The PCI device ID.
    const DEVICE_ID: u16;

    /// Runs one command. A vCPU waits for it, so it must not block or take long.
    fn execute(&mut self, request: &mut Request<'_>) -> Result;

    /// Closes every handle. Once it returns, the device no longer touches guest memory.
    fn reset(&mut self);

    /// Stops or restarts whatever the device does between commands; see [`PciDevice::pause`].
    fn set_paused(&mut self, is_paused: bool);

    /// The paused device's state.
    fn save(&self) -> Section;

    /// Gives a new device a saved state, which is trusted no more than the guest is.
    fn restore(&mut self, section: &Section) -> std::result::Result<(), StateError>;
}

/// The host's private copy of a command.
pub struct Request<'a> {
    /// Which operation it is.
    pub op: u32,
    /// What it acts on. The driver gets back whatever is left here.
    pub handle: u32,
    /// The arguments. The driver gets back whatever is left here, even after an error.
    pub payload: &'a mut [u8],
}

impl Request<'_> {
    /// The payload as a `T`; EINVAL if it has another size.
    pub fn argument<T: FromBytes>(&self) -> Result<T> {
        T::read_from_bytes(self.payload).map_err(|_| Errno::INVAL)
    }

    /// Replaces the payload with `value`; EINVAL if it has another size.
    pub fn reply<T: IntoBytes + Immutable + ?Sized>(&mut self, value: &T) -> Result {
        value.write_to(self.payload).map_err(|_| Errno::INVAL)
    }

    /// Runs `operation` on the payload as a `T`, and keeps its changes whatever the outcome.
    pub fn update<T>(&mut self, operation: impl FnOnce(&mut T) -> Result) -> Result
    where
        T: FromBytes + IntoBytes + Immutable,
    {
        let mut argument = self.argument()?;
        let outcome = operation(&mut argument);
        self.reply(&argument).and(outcome)
    }
}

/// What a machine offers its devices.
#[derive(Clone)]
pub struct Socket {
    /// The guest's RAM.
    pub ram: GuestRam,
    /// Where interrupts go.
    pub sink: Arc<dyn MsiSink>,
    /// The machine's totals.
    pub traffic: Arc<Traffic>,
}

/// A device's way to the machine. Clones work from any thread.
#[derive(Clone)]
pub struct Bus {
    /// The guest's RAM.
    pub ram: GuestRam,
    /// The device's interrupt vectors.
    pub msix: Msix,
    /// The machine's totals.
    pub traffic: Arc<Traffic>,
}

/// A [`MailboxDevice`] as a PCI function.
pub struct MailboxPci<D> {
    config: ConfigSpace,
    bus: Bus,
    device: D,
}

impl<D: MailboxDevice> MailboxPci<D> {
    /// A function with `vectors` MSI-X vectors, at least one, around the device that `build` makes.
    pub fn new(socket: Socket, vectors: u16, build: impl FnOnce(Bus) -> D) -> Self {
        let mut config = ConfigSpace::new(Identity {
            vendor: VENDOR_ID,
            device: D::DEVICE_ID,
            revision: REVISION,
            class: CLASS,
            subsystem_vendor: VENDOR_ID,
            subsystem: D::DEVICE_ID,
        });
        config.add_bar(REGISTER_BAR, REGISTER_BAR_SIZE);
        let msix = config.add_msix(MSIX_BAR, vectors, socket.sink);
        let bus = Bus { ram: socket.ram, msix, traffic: socket.traffic };
        Self { config, device: build(bus.clone()), bus }
    }

    /// The device inside.
    pub fn device(&mut self) -> &mut D {
        &mut self.device
    }

    fn serve(&mut self, address: u64) {
        let mut command = Command::default();
        if self.bus.ram.read_slice(command.as_mut_bytes(), GuestAddress(address)).is_err() {
            guest_log!(Warn, "a profiler device was given a command at {address:#x}, outside RAM");
            return;
        }
        self.bus.traffic.add(Flow::ProfilerCommands, 1);
        // These sums cannot overflow: the whole header lies in RAM.
        let payload = GuestAddress(address + size_of::<Command>() as u64);
        let error = self.run(&mut command, payload).err();
        let status = error.map_or(0, |error| error.raw_os_error() as u32);
        for (offset, value) in
            [(offset_of!(Command, handle), command.handle), (offset_of!(Command, status), status)]
        {
            let _ = self.bus.ram.write_obj(value, GuestAddress(address + offset as u64));
        }
    }

    fn run(&mut self, command: &mut Command, address: GuestAddress) -> Result {
        let mut buffer = [0; MAX_PAYLOAD];
        let payload = buffer.get_mut(..command.size as usize).ok_or(Errno::TOOBIG)?;
        self.bus.ram.read_slice(payload, address).map_err(|_| Errno::FAULT)?;
        let mut request = Request { op: command.op, handle: command.handle, payload };
        let outcome = self.device.execute(&mut request);
        command.handle = request.handle;
        self.bus.ram.write_slice(request.payload, address).map_err(|_| Errno::FAULT)?;
        outcome
    }
}

impl<D: MailboxDevice> PciDevice for MailboxPci<D> {
    fn config(&self) -> &ConfigSpace {
        &self.config
    }

    fn config_mut(&mut self) -> &mut ConfigSpace {
        &mut self.config
    }

    fn pause(&mut self) {
        self.device.set_paused(true);
    }

    fn resume(&mut self) {
        self.device.set_paused(false);
    }

    // A command is over before its vCPU goes on, so the transport has no state of its own.
    fn save(&mut self) -> std::result::Result<Section, StateError> {
        Ok(self.device.save())
    }

    fn restore(&mut self, section: &Section) -> std::result::Result<(), StateError> {
        self.device.restore(section)
    }

    /// Both registers are write-only.
    fn read_bar(&mut self, _bar: usize, _offset: u64, _data: &mut [u8]) {}

    fn write_bar(&mut self, _bar: usize, offset: u64, data: &[u8]) {
        match (offset, data.len()) {
            (REG_COMMAND, 8) if self.config.is_bus_master() => self.serve(access::value_of(data)),
            (REG_RESET, 4) => self.device.reset(),
            _ => guest_log!(Debug, "a profiler device ignored a write at {offset:#x}"),
        }
    }
}
