//! Bus 0 and its host bridge: configuration access by port and by ECAM, and BAR decoding.

use std::ops::{Range, RangeInclusive};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use snapshot::{Section, Sections, StateError, require};
use sync::lock;

use super::state::{BusState, HostBridgeState};
use super::{ConfigSpace, Identity, PciDevice, SharedPciDevice};
use crate::access;

/// The ports of configuration mechanism 1: CONFIG_ADDRESS, then CONFIG_DATA.
pub const CONFIG_PORTS: RangeInclusive<u16> = CONFIG_ADDRESS..=CONFIG_DATA + 3;
/// The size of one bus's memory-mapped configuration space.
pub const ECAM_SIZE: u64 = 1 << 20;

const CONFIG_ADDRESS: u16 = 0xCF8;
const CONFIG_DATA: u16 = 0xCFC;
const CONFIG_ENABLE: u32 = 1 << 31;
const SLOT_COUNT: usize = 32;

/// Why a device could not be plugged in.
#[derive(Debug, thiserror::Error)]
pub enum PciError {
    /// Every slot is taken.
    #[error("the PCI bus is full: it takes {} devices", SLOT_COUNT - 1)]
    NoSlot,
    /// The memory window is used up.
    #[error("the PCI memory window has no room for a BAR of {0} bytes")]
    NoAddressSpace(u32),
}

/// The bus. Devices are added before the guest starts; after that every vCPU shares it.
pub struct PciBus {
    slots: Vec<SharedPciDevice>,
    unassigned: Range<u64>,
    config_address: AtomicU32,
    /// A copy of what the BARs decode, so that an access locks only the device that it is for.
    decoded: Mutex<Vec<DecodedBar>>,
}

struct DecodedBar {
    slot: usize,
    bar: usize,
    range: Range<u64>,
}

impl PciBus {
    /// A bus with only its host bridge, that places BARs in `window`.
    pub fn new(window: Range<u32>) -> Self {
        Self {
            slots: vec![Arc::new(Mutex::new(HostBridge::new()))],
            unassigned: window.start.into()..window.end.into(),
            config_address: AtomicU32::new(0),
            decoded: Mutex::default(),
        }
    }

    /// Plugs `device` into the next slot, places its BARs, and returns the slot's number.
    pub fn add(&mut self, device: SharedPciDevice) -> Result<u8, PciError> {
        let slot = self.slots.len();
        if slot == SLOT_COUNT {
            return Err(PciError::NoSlot);
        }
        {
            let mut device = lock(&device);
            let config = device.config_mut();
            for (bar, size) in config.bars().collect::<Vec<_>>() {
                let start = self.unassigned.start.next_multiple_of(size.into());
                let end = start + u64::from(size);
                if end > self.unassigned.end {
                    return Err(PciError::NoAddressSpace(size));
                }
                config.place_bar(bar, start as u32);
                self.unassigned.start = end;
            }
            self.update_decoding(slot, config);
        }
        self.slots.push(device);
        Ok(slot as u8)
    }

    /// Serves a read from one of [`CONFIG_PORTS`].
    pub fn read_port(&self, port: u16, data: &mut [u8]) {
        if port == CONFIG_ADDRESS && data.len() == 4 {
            access::fill(data, self.config_address.load(Ordering::Relaxed).into());
        } else if let Some(offset) = self.selected_ecam_offset(port) {
            self.read_ecam(offset, data);
        } else {
            data.fill(0xFF);
        }
    }

    /// Serves a write to one of [`CONFIG_PORTS`].
    pub fn write_port(&self, port: u16, data: &[u8]) {
        if port == CONFIG_ADDRESS && data.len() == 4 {
            self.config_address.store(access::value_of(data) as u32, Ordering::Relaxed);
        } else if let Some(offset) = self.selected_ecam_offset(port) {
            self.write_ecam(offset, data);
        }
    }

    /// Serves a read at `offset` in the memory-mapped configuration space.
    pub fn read_ecam(&self, offset: u64, data: &mut [u8]) {
        match self.locate_register(offset) {
            Some((slot, register)) => lock(&self.slots[slot]).config().read(register, data),
            None => data.fill(0xFF),
        }
    }

    /// Serves a write at `offset` in the memory-mapped configuration space.
    pub fn write_ecam(&self, offset: u64, data: &[u8]) {
        if let Some((slot, register)) = self.locate_register(offset) {
            let mut device = lock(&self.slots[slot]);
            device.config_mut().write(register, data);
            self.update_decoding(slot, device.config());
        }
    }

    /// Serves a read from a BAR. Returns false if no BAR holds all of it.
    pub fn read_memory(&self, address: u64, data: &mut [u8]) -> bool {
        let Some((slot, bar, offset)) = self.locate_bar(address, data.len()) else { return false };
        let mut device = lock(&self.slots[slot]);
        data.fill(0);
        match device.config().msix_in(bar) {
            Some(msix) => msix.read_bar(offset, data),
            None => device.read_bar(bar, offset, data),
        }
        true
    }

    /// Serves a write to a BAR. Returns false if no BAR holds all of it.
    pub fn write_memory(&self, address: u64, data: &[u8]) -> bool {
        let Some((slot, bar, offset)) = self.locate_bar(address, data.len()) else { return false };
        let mut device = lock(&self.slots[slot]);
        match device.config().msix_in(bar) {
            Some(msix) => msix.write_bar(offset, data),
            None => device.write_bar(bar, offset, data),
        }
        true
    }

    /// Pauses every device.
    pub fn pause(&self) {
        self.slots.iter().for_each(|device| lock(device).pause());
    }

    /// Whether some paused device has yet to come to rest.
    pub fn is_busy(&self) -> bool {
        self.slots.iter().any(|device| lock(device).is_busy())
    }

    /// Resumes every device.
    pub fn resume(&self) {
        self.slots.iter().for_each(|device| lock(device).resume());
    }

    /// The paused bus's section, and then one for each slot.
    pub fn save(&self) -> Result<Vec<Section>, StateError> {
        let bus = Section::new(&BusState {
            config_address: self.config_address.load(Ordering::Relaxed),
            slots: self.slots.iter().map(|device| lock(device).config().save()).collect(),
        });
        std::iter::once(Ok(bus)).chain(self.slots.iter().map(|slot| lock(slot).save())).collect()
    }

    /// Takes what [`save`](Self::save) gave, on a paused bus with the same devices.
    pub fn restore(&self, sections: &mut Sections) -> Result<(), StateError> {
        let state: BusState = sections.decode()?;
        let (saved, plugged) = (state.slots.len(), self.slots.len());
        require(
            saved == plugged,
            format_args!("its guest has {saved} PCI devices, and this machine has {plugged}"),
        )?;
        self.config_address.store(state.config_address, Ordering::Relaxed);
        for (slot, (device, config)) in self.slots.iter().zip(&state.slots).enumerate() {
            let in_slot = |error| StateError::new(format_args!("in PCI slot {slot}, {error}"));
            let mut device = lock(device);
            device.config_mut().restore(config).map_err(in_slot)?;
            self.update_decoding(slot, device.config());
            sections.take("device").and_then(|own| device.restore(&own)).map_err(in_slot)?;
        }
        Ok(())
    }

    /// The register that CONFIG_ADDRESS and a CONFIG_DATA `port` select, as an ECAM offset.
    fn selected_ecam_offset(&self, port: u16) -> Option<u64> {
        let byte = port.checked_sub(CONFIG_DATA)?;
        let address = self.config_address.load(Ordering::Relaxed);
        let bus_device_function = u64::from(address >> 8 & 0xFFFF);
        let register = u64::from(address & 0xFC) + u64::from(byte);
        (address & CONFIG_ENABLE != 0).then_some(bus_device_function << 12 | register)
    }

    /// The slot and register at an ECAM offset. Other buses fall beyond the last slot.
    fn locate_register(&self, offset: u64) -> Option<(usize, usize)> {
        let (slot, function, register) = (offset >> 15, offset >> 12 & 7, offset & 0xFFF);
        (slot < self.slots.len() as u64 && function == 0)
            .then_some((slot as usize, register as usize))
    }

    fn locate_bar(&self, address: u64, length: usize) -> Option<(usize, usize, u64)> {
        let end = address.checked_add(length as u64)?;
        lock(&self.decoded)
            .iter()
            .find(|decoded| decoded.range.contains(&address) && end <= decoded.range.end)
            .map(|decoded| (decoded.slot, decoded.bar, address - decoded.range.start))
    }

    fn update_decoding(&self, slot: usize, config: &ConfigSpace) {
        let mut decoded = lock(&self.decoded);
        decoded.retain(|decoded| decoded.slot != slot);
        decoded.extend(config.decoded_ranges().map(|(bar, range)| DecodedBar { slot, bar, range }));
    }
}

/// Device 0. Linux trusts mechanism 1 only once it has found a host bridge through it.
struct HostBridge(ConfigSpace);

impl HostBridge {
    /// The generic PCIe host bridge of Red Hat's ID range for virtual devices, which has no
    /// chipset registers and no quirks.
    fn new() -> Self {
        let identity =
            Identity { vendor: 0x1B36, device: 0x0008, class: 0x06_00_00, ..Identity::default() };
        Self(ConfigSpace::new(identity))
    }
}

impl PciDevice for HostBridge {
    fn config(&self) -> &ConfigSpace {
        &self.0
    }

    fn config_mut(&mut self) -> &mut ConfigSpace {
        &mut self.0
    }

    // It has no BARs, so the bus never calls these.
    fn read_bar(&mut self, _bar: usize, _offset: u64, _data: &mut [u8]) {}

    fn write_bar(&mut self, _bar: usize, _offset: u64, _data: &[u8]) {}

    // It has no thread, and no state but its configuration space.
    fn pause(&mut self) {}

    fn resume(&mut self) {}

    fn save(&mut self) -> Result<Section, StateError> {
        Ok(Section::new(&HostBridgeState {}))
    }

    fn restore(&mut self, section: &Section) -> Result<(), StateError> {
        section.decode().map(|HostBridgeState {}| ())
    }
}
