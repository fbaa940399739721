//! Drives a profiler device through its transport, as a driver would, with no VM.

use std::sync::{Arc, Mutex};

use abi::transport::{Command, REG_COMMAND, REG_RESET, REGISTER_BAR};
use sync::lock;
use vm_memory::{Bytes, GuestAddress};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Bus, Errno, MSIX_BAR, MailboxDevice, MailboxPci, Result, Socket};
use crate::pci::PciDevice;
use crate::{Msi, allocate_ram};

/// RAM starts at zero. The first page is for commands, and the rest is the test's.
pub const RAM_SIZE: u64 = 16 << 20;

const PCI_COMMAND: usize = 0x04;
const BUS_MASTER: u8 = 1 << 2;
const MSIX_CONTROL: usize = 0x42;
const MSIX_ENABLE: u16 = 1 << 15;

pub struct Driver<D> {
    pub function: MailboxPci<D>,
    pub bus: Bus,
    messages: Arc<Mutex<Vec<Msi>>>,
}

impl<D: MailboxDevice> Driver<D> {
    pub fn new(vectors: u16, build: impl FnOnce(Bus) -> D) -> Self {
        let ram = allocate_ram(&[(GuestAddress(0), RAM_SIZE as usize)]).unwrap();
        let messages = Arc::new(Mutex::new(Vec::new()));
        let socket = Socket { ram, sink: messages.clone(), traffic: Arc::default() };
        let mut function = MailboxPci::new(socket, vectors, build);
        function.config.write(PCI_COMMAND, &[BUS_MASTER]);
        function.config.write(MSIX_CONTROL, &MSIX_ENABLE.to_le_bytes());
        let bus = function.bus.clone();

        // Only a bus serves the MSI-X table. Each vector's data is its own number, unmasked.
        for vector in 0..u64::from(vectors) {
            crate::pci::write_msix_table(&function.config, MSIX_BAR, vector * 16 + 8, vector);
        }
        Self { function, bus, messages }
    }

    /// Runs a command, updates `argument`, and returns the handle that came back.
    pub fn call<T>(&mut self, op: u32, handle: u32, argument: &mut T) -> Result<u32>
    where
        T: FromBytes + IntoBytes + Immutable + ?Sized,
    {
        let payload = GuestAddress(size_of::<Command>() as u64);
        let mut command = Command { op, handle, size: size_of_val(argument) as u32, status: !0 };
        self.bus.ram.write_slice(command.as_bytes(), GuestAddress(0)).unwrap();
        self.bus.ram.write_slice(argument.as_bytes(), payload).unwrap();
        self.submit(0);
        self.bus.ram.read_slice(command.as_mut_bytes(), GuestAddress(0)).unwrap();
        self.bus.ram.read_slice(argument.as_mut_bytes(), payload).unwrap();
        match command.status {
            0 => Ok(command.handle),
            status => Err(Errno::from_raw_os_error(status as i32)),
        }
    }

    /// Runs a command whose reply is of no interest.
    pub fn send<T>(&mut self, op: u32, handle: u32, mut argument: T) -> Result
    where
        T: FromBytes + IntoBytes + Immutable,
    {
        self.call(op, handle, &mut argument).map(drop)
    }

    pub fn submit(&mut self, address: u64) {
        self.function.write_bar(REGISTER_BAR, REG_COMMAND, &address.to_le_bytes());
    }

    pub fn reset(&mut self) {
        self.function.write_bar(REGISTER_BAR, REG_RESET, &[0; 4]);
    }

    /// The vectors signalled since the last call.
    pub fn interrupts(&self) -> Vec<u32> {
        lock(&self.messages).drain(..).map(|message| message.data).collect()
    }
}
