//! A type 0 configuration space: the header, its BARs and the capability list.

use std::ops::Range;
use std::sync::Arc;

use snapshot::{Bytes, StateError, require};

use super::Msix;
use super::state::ConfigState;
use crate::{MsiSink, access};

const SIZE: usize = 256;
const BAR_COUNT: usize = 6;
const MIN_BAR_SIZE: u32 = 0x1000;

const VENDOR_ID: usize = 0x00;
const DEVICE_ID: usize = 0x02;
const COMMAND: usize = 0x04;
const STATUS: usize = 0x06;
const REVISION_ID: usize = 0x08;
const CLASS_CODE: usize = 0x09;
const CACHE_LINE_SIZE: usize = 0x0C;
const BAR0: usize = 0x10;
const SUBSYSTEM_VENDOR_ID: usize = 0x2C;
const SUBSYSTEM_ID: usize = 0x2E;
const CAPABILITIES_POINTER: usize = 0x34;
const INTERRUPT_LINE: usize = 0x3C;
const FIRST_CAPABILITY: usize = 0x40;

const COMMAND_MEMORY_SPACE: u16 = 1 << 1;
const COMMAND_BUS_MASTER: u16 = 1 << 2;
const COMMAND_INTERRUPT_DISABLE: u16 = 1 << 10;
const STATUS_CAPABILITIES_LIST: u16 = 1 << 4;

const CAPABILITY_MSIX: u8 = 0x11;
/// A capability's ID and next pointer.
const CAPABILITY_HEADER_SIZE: usize = 2;

/// What a device tells the guest that it is.
#[derive(Clone, Copy, Debug, Default)]
pub struct Identity {
    /// The vendor ID.
    pub vendor: u16,
    /// The device ID.
    pub device: u16,
    /// The revision ID.
    pub revision: u8,
    /// The base class, subclass and programming interface, from the high byte to the low one.
    pub class: u32,
    /// The subsystem vendor ID.
    pub subsystem_vendor: u16,
    /// The subsystem ID.
    pub subsystem: u16,
}

/// A device's configuration registers.
///
/// The `add_` methods describe the device, and panic on a description that PCI cannot express.
pub struct ConfigSpace {
    bytes: [u8; SIZE],
    /// The bits of `bytes` that the guest may change.
    writable: [u8; SIZE],
    /// Where the offset of the next capability goes.
    list_tail: usize,
    free_space: usize,
    msix: Option<MsixPlacement>,
}

struct MsixPlacement {
    vectors: Msix,
    bar: usize,
    message_control: usize,
}

impl ConfigSpace {
    /// A header with no BARs and no capabilities.
    pub fn new(identity: Identity) -> Self {
        let mut config = Self {
            bytes: [0; SIZE],
            writable: [0; SIZE],
            list_tail: CAPABILITIES_POINTER,
            free_space: FIRST_CAPABILITY,
            msix: None,
        };
        config.set(VENDOR_ID, &identity.vendor.to_le_bytes());
        config.set(DEVICE_ID, &identity.device.to_le_bytes());
        config.set(REVISION_ID, &[identity.revision]);
        config.set(CLASS_CODE, &identity.class.to_le_bytes()[..3]);
        config.set(SUBSYSTEM_VENDOR_ID, &identity.subsystem_vendor.to_le_bytes());
        config.set(SUBSYSTEM_ID, &identity.subsystem.to_le_bytes());

        let command = COMMAND_MEMORY_SPACE | COMMAND_BUS_MASTER | COMMAND_INTERRUPT_DISABLE;
        config.allow_writes(COMMAND, &command.to_le_bytes());
        config.allow_writes(CACHE_LINE_SIZE, &[0xFF]);
        config.allow_writes(INTERRUPT_LINE, &[0xFF]);
        config
    }

    /// Makes `bar` a 32-bit memory BAR of `size` bytes, rounded up to a power of two and a page.
    pub fn add_bar(&mut self, bar: usize, size: u32) {
        assert!(bar < BAR_COUNT && self.bar_size(bar) == 0, "BAR {bar} is not free");
        let size = size.max(MIN_BAR_SIZE).next_power_of_two();
        self.allow_writes(bar_offset(bar), &size.wrapping_neg().to_le_bytes());
    }

    /// Appends a read-only capability, and returns its offset. `body` is what follows the ID and
    /// the next pointer.
    pub fn add_capability(&mut self, id: u8, body: &[u8]) -> usize {
        let offset = self.free_space;
        self.set(offset, &[id, 0]);
        self.set(offset + CAPABILITY_HEADER_SIZE, body);
        self.set(self.list_tail, &[offset as u8]);
        self.set(STATUS, &STATUS_CAPABILITIES_LIST.to_le_bytes());
        self.list_tail = offset + 1;
        self.free_space = (offset + CAPABILITY_HEADER_SIZE + body.len()).next_multiple_of(4);
        offset
    }

    /// Gives the device `count` MSI-X vectors, whose table takes all of `bar` and is served by the
    /// bus. The device signals them through the returned handle.
    pub fn add_msix(&mut self, bar: usize, count: u16, sink: Arc<dyn MsiSink>) -> Msix {
        let vectors = Msix::new(count, sink);
        self.add_bar(bar, vectors.bar_size());
        let offset = self.add_capability(CAPABILITY_MSIX, &vectors.capability_body(bar));
        let message_control = offset + CAPABILITY_HEADER_SIZE;
        self.allow_writes(message_control, &Msix::CONTROL_WRITABLE.to_le_bytes());
        self.msix = Some(MsixPlacement { vectors: vectors.clone(), bar, message_control });
        vectors
    }

    /// Whether the guest lets the device reach memory.
    pub fn is_bus_master(&self) -> bool {
        self.word(COMMAND) & COMMAND_BUS_MASTER != 0
    }

    /// Serves a guest read. Extended configuration space reads as zeros.
    pub fn read(&self, offset: usize, data: &mut [u8]) {
        access::read_from(&self.bytes, offset as u64, data);
    }

    /// Serves a guest write.
    pub fn write(&mut self, offset: usize, data: &[u8]) {
        let registers = self.bytes.iter_mut().zip(self.writable).skip(offset);
        for ((byte, writable), new) in registers.zip(data) {
            *byte = *byte & !writable | new & writable;
        }
        if let Some(msix) = &self.msix {
            msix.vectors.set_control(self.word(msix.message_control));
        }
    }

    pub(super) fn save(&self) -> ConfigState {
        let msix = self.msix.as_ref().map(|msix| msix.vectors.save());
        ConfigState { registers: Bytes::from(self.bytes), msix }
    }

    /// Writes the registers as the guest would. The read-only ones must then match as well.
    pub(super) fn restore(&mut self, state: &ConfigState) -> Result<(), StateError> {
        const OTHER_DEVICE: &str = "the guest had another device";
        match (&self.msix, &state.msix) {
            (Some(msix), Some(saved)) => msix.vectors.restore(saved)?,
            (None, None) => {}
            _ => return Err(StateError::new(OTHER_DEVICE)),
        }
        self.write(0, &state.registers);
        require(self.bytes[..] == state.registers[..], OTHER_DEVICE)
    }

    /// The number and size of each BAR.
    pub(super) fn bars(&self) -> impl Iterator<Item = (usize, u32)> {
        (0..BAR_COUNT).map(|bar| (bar, self.bar_size(bar))).filter(|&(_, size)| size != 0)
    }

    /// Places a BAR and turns decoding on, as firmware would.
    pub(super) fn place_bar(&mut self, bar: usize, address: u32) {
        self.set(bar_offset(bar), &address.to_le_bytes());
        self.set(COMMAND, &(self.word(COMMAND) | COMMAND_MEMORY_SPACE).to_le_bytes());
    }

    /// The addresses that each BAR decodes now.
    pub(super) fn decoded_ranges(&self) -> impl Iterator<Item = (usize, Range<u64>)> {
        let is_decoding = self.word(COMMAND) & COMMAND_MEMORY_SPACE != 0;
        self.bars().filter(move |_| is_decoding).map(|(bar, size)| {
            let start = access::value_of(&self.bytes[bar_offset(bar)..][..4]);
            (bar, start..start + u64::from(size))
        })
    }

    /// The MSI-X vectors, if `bar` holds their table.
    pub(super) fn msix_in(&self, bar: usize) -> Option<&Msix> {
        self.msix.as_ref().filter(|msix| msix.bar == bar).map(|msix| &msix.vectors)
    }

    fn bar_size(&self, bar: usize) -> u32 {
        (access::value_of(&self.writable[bar_offset(bar)..][..4]) as u32).wrapping_neg()
    }

    fn word(&self, offset: usize) -> u16 {
        u16::from_le_bytes([self.bytes[offset], self.bytes[offset + 1]])
    }

    fn set(&mut self, offset: usize, value: &[u8]) {
        self.bytes[offset..][..value.len()].copy_from_slice(value);
    }

    fn allow_writes(&mut self, offset: usize, mask: &[u8]) {
        self.writable[offset..][..mask.len()].copy_from_slice(mask);
    }
}

fn bar_offset(bar: usize) -> usize {
    BAR0 + 4 * bar
}
