//! The modern virtio-pci transport (virtio 1.2, section 4.1), with MSI-X and no legacy interface.

mod saving;

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use snapshot::{Section, StateError};
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK, VIRTIO_CONFIG_S_NEEDS_RESET,
    VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_ring::VIRTIO_RING_F_INDIRECT_DESC;

use super::queue::Layout;
use super::worker::{NO_VECTOR, Worker};
use super::{Description, Device, DriverError, Virtqueue};
use crate::pci::{ConfigSpace, Identity, PciDevice};
use crate::{GuestRam, MsiSink, access};

const VENDOR_ID: u16 = 0x1AF4;
const DEVICE_ID_BASE: u16 = 0x1040;
const SUBSYSTEM_ID: u16 = 0x40;
const CAPABILITY_VENDOR: u8 = 0x09;
const REGISTER_BAR: usize = 0;
const MSIX_BAR: usize = 1;

const TRANSPORT_FEATURES: u64 = 1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_INDIRECT_DESC;
const DRIVER_OK: u8 = VIRTIO_CONFIG_S_DRIVER_OK as u8;
const FEATURES_OK: u8 = VIRTIO_CONFIG_S_FEATURES_OK as u8;
const DEVICE_NEEDS_RESET: u8 = VIRTIO_CONFIG_S_NEEDS_RESET as u8;

// The `cfg_type` of each structure. It is also the number of the BAR's page that holds it.
pub(super) const COMMON_CFG: u64 = 1;
pub(super) const NOTIFY_CFG: u64 = 2;
const ISR_CFG: u64 = 3;
pub(super) const DEVICE_CFG: u64 = 4;
pub(super) const PAGE_SIZE: u64 = 0x1000;
const NOTIFY_OFF_MULTIPLIER: u32 = 4;

/// The offsets in `struct virtio_pci_common_cfg`.
pub(super) mod common {
    pub const DEVICE_FEATURE_SELECT: u64 = 0x00;
    pub const DEVICE_FEATURE: u64 = 0x04;
    pub const DRIVER_FEATURE_SELECT: u64 = 0x08;
    pub const DRIVER_FEATURE: u64 = 0x0C;
    pub const CONFIG_MSIX_VECTOR: u64 = 0x10;
    pub const NUM_QUEUES: u64 = 0x12;
    pub const DEVICE_STATUS: u64 = 0x14;
    pub const QUEUE_SELECT: u64 = 0x16;
    pub const QUEUE_SIZE: u64 = 0x18;
    pub const QUEUE_MSIX_VECTOR: u64 = 0x1A;
    pub const QUEUE_ENABLE: u64 = 0x1C;
    pub const QUEUE_NOTIFY_OFF: u64 = 0x1E;
    pub const QUEUE_DESC: u64 = 0x20;
    pub const QUEUE_DRIVER: u64 = 0x28;
    pub const QUEUE_DEVICE: u64 = 0x30;
    pub const SIZE: u64 = 0x38;
}

/// A virtio device as a PCI function.
pub struct VirtioPci {
    config: ConfigSpace,
    description: Description,
    ram: GuestRam,
    worker: Worker,
    registers: Registers,
}

/// What a reset clears.
#[derive(Default)]
struct Registers {
    device_feature_select: u32,
    driver_feature_select: u32,
    driver_features: u64,
    status: u8,
    queue_select: usize,
    queues: Vec<Layout>,
}

impl Registers {
    fn new(description: &Description) -> Self {
        let layout = |&size| Layout { max_size: size, size, ..Layout::default() };
        Self { queues: description.queue_sizes.iter().map(layout).collect(), ..Self::default() }
    }
}

impl VirtioPci {
    /// Puts `device` on the transport, and starts its thread.
    pub fn new(device: impl Device, ram: GuestRam, sink: Arc<dyn MsiSink>) -> io::Result<Self> {
        let mut description = device.describe();
        description.features |= TRANSPORT_FEATURES;
        let queue_count = description.queue_sizes.len() as u16;

        let mut config = ConfigSpace::new(Identity {
            vendor: VENDOR_ID,
            device: DEVICE_ID_BASE + description.id,
            revision: 1,
            class: description.class,
            subsystem_vendor: VENDOR_ID,
            subsystem: SUBSYSTEM_ID,
        });
        config.add_bar(REGISTER_BAR, ((DEVICE_CFG + 1) * PAGE_SIZE) as u32);
        add_structure(&mut config, COMMON_CFG, common::SIZE as u32, &[]);
        let notify_length = u32::from(queue_count) * NOTIFY_OFF_MULTIPLIER;
        add_structure(&mut config, NOTIFY_CFG, notify_length, &NOTIFY_OFF_MULTIPLIER.to_le_bytes());
        add_structure(&mut config, ISR_CFG, 1, &[]);
        if !description.config.is_empty() {
            add_structure(&mut config, DEVICE_CFG, description.config.len() as u32, &[]);
        }
        let msix = config.add_msix(MSIX_BAR, queue_count + 1, sink);

        let worker = Worker::spawn(device, &description, msix)?;
        Ok(Self { config, registers: Registers::new(&description), description, ram, worker })
    }

    fn read_common(&self, offset: u64) -> u64 {
        let registers = &self.registers;
        let queue = registers.queues.get(registers.queue_select).copied().unwrap_or_default();
        match offset {
            common::DEVICE_FEATURE_SELECT => registers.device_feature_select.into(),
            common::DEVICE_FEATURE => {
                half(self.description.features, registers.device_feature_select)
            }
            common::DRIVER_FEATURE_SELECT => registers.driver_feature_select.into(),
            common::DRIVER_FEATURE => {
                half(registers.driver_features, registers.driver_feature_select)
            }
            common::CONFIG_MSIX_VECTOR => {
                self.worker.config_vector().load(Ordering::Relaxed).into()
            }
            common::NUM_QUEUES => registers.queues.len() as u64,
            common::DEVICE_STATUS if self.worker.needs_reset() => {
                (registers.status | DEVICE_NEEDS_RESET).into()
            }
            common::DEVICE_STATUS => registers.status.into(),
            common::QUEUE_SELECT | common::QUEUE_NOTIFY_OFF => registers.queue_select as u64,
            common::QUEUE_SIZE => queue.size.into(),
            common::QUEUE_MSIX_VECTOR => {
                let vector = self.worker.queue_vector(registers.queue_select);
                vector.map_or(NO_VECTOR, |vector| vector.load(Ordering::Relaxed)).into()
            }
            common::QUEUE_ENABLE => queue.is_enabled.into(),
            common::QUEUE_DESC..common::QUEUE_DRIVER => half(queue.descriptor_area, word(offset)),
            common::QUEUE_DRIVER..common::QUEUE_DEVICE => half(queue.driver_area, word(offset)),
            common::QUEUE_DEVICE..common::SIZE => half(queue.device_area, word(offset)),
            _ => 0,
        }
    }

    fn write_common(&mut self, offset: u64, value: u32) {
        let registers = &mut self.registers;
        // The driver learns that a vector does not exist by reading back NO_VECTOR.
        let vector =
            if value as usize <= registers.queues.len() { value as u16 } else { NO_VECTOR };
        match offset {
            common::DEVICE_FEATURE_SELECT => registers.device_feature_select = value,
            common::DRIVER_FEATURE_SELECT => registers.driver_feature_select = value,
            common::DRIVER_FEATURE if registers.status & FEATURES_OK == 0 => {
                set_half(&mut registers.driver_features, registers.driver_feature_select, value);
            }
            common::CONFIG_MSIX_VECTOR => {
                self.worker.config_vector().store(vector, Ordering::Relaxed);
            }
            common::DEVICE_STATUS => self.set_status(value as u8),
            common::QUEUE_SELECT => registers.queue_select = usize::from(value as u16),
            common::QUEUE_MSIX_VECTOR => {
                if let Some(register) = self.worker.queue_vector(registers.queue_select) {
                    register.store(vector, Ordering::Relaxed);
                }
            }
            _ => self.write_queue_layout(offset, value),
        }
    }

    fn write_queue_layout(&mut self, offset: u64, value: u32) {
        let selected = self.registers.queues.get_mut(self.registers.queue_select);
        let Some(queue) = selected.filter(|queue| !queue.is_enabled) else { return };
        match offset {
            common::QUEUE_SIZE => queue.size = value as u16,
            common::QUEUE_ENABLE => queue.is_enabled = value == 1,
            common::QUEUE_DESC..common::QUEUE_DRIVER => {
                set_half(&mut queue.descriptor_area, word(offset), value);
            }
            common::QUEUE_DRIVER..common::QUEUE_DEVICE => {
                set_half(&mut queue.driver_area, word(offset), value);
            }
            common::QUEUE_DEVICE..common::SIZE => {
                set_half(&mut queue.device_area, word(offset), value);
            }
            _ => {}
        }
    }

    fn set_status(&mut self, written: u8) {
        if written == 0 {
            self.worker.reset();
            self.registers = Registers::new(&self.description);
            return;
        }
        let mut added = written & !self.registers.status & !DEVICE_NEEDS_RESET;
        if !self.are_features_acceptable() {
            added &= !FEATURES_OK;
        }
        if (self.registers.status | added) & FEATURES_OK == 0 {
            added &= !DRIVER_OK;
        }
        self.registers.status |= added;
        if added & DRIVER_OK != 0 {
            self.worker.start(self.new_queues().collect());
        }
    }

    fn are_features_acceptable(&self) -> bool {
        let features = self.registers.driver_features;
        features & !self.description.features == 0 && features & 1 << VIRTIO_F_VERSION_1 != 0
    }

    fn new_queues(&self) -> impl Iterator<Item = Result<Virtqueue, DriverError>> {
        let Registers { queues, driver_features, .. } = &self.registers;
        queues.iter().map(|layout| Virtqueue::new(layout, *driver_features, self.ram.clone()))
    }
}

impl PciDevice for VirtioPci {
    fn config(&self) -> &ConfigSpace {
        &self.config
    }

    fn config_mut(&mut self) -> &mut ConfigSpace {
        &mut self.config
    }

    fn pause(&mut self) {
        self.worker.pause();
    }

    fn is_busy(&self) -> bool {
        self.worker.is_busy()
    }

    fn resume(&mut self) {
        self.worker.resume();
    }

    fn save(&mut self) -> Result<Section, StateError> {
        let transport = self.save_transport();
        self.worker.device().save(transport)
    }

    fn restore(&mut self, section: &Section) -> Result<(), StateError> {
        let transport = self.worker.device().restore(section)?;
        self.description.config = self.worker.device().describe().config;
        self.restore_transport(&transport)
    }

    // The ISR stays zero: it serves INTx, which this transport lacks.
    fn read_bar(&mut self, _bar: usize, offset: u64, data: &mut [u8]) {
        match (offset / PAGE_SIZE, offset % PAGE_SIZE) {
            (COMMON_CFG, offset) => access::fill(data, self.read_common(offset)),
            (DEVICE_CFG, offset) => access::read_from(&self.description.config, offset, data),
            _ => {}
        }
    }

    fn write_bar(&mut self, _bar: usize, offset: u64, data: &[u8]) {
        match (offset / PAGE_SIZE, offset % PAGE_SIZE) {
            (COMMON_CFG, offset) => {
                for (offset, part) in (offset..).step_by(4).zip(data.chunks(4)) {
                    self.write_common(offset, access::value_of(part) as u32);
                }
            }
            (NOTIFY_CFG, _) => self.worker.wake(),
            _ => {}
        }
    }
}

/// Adds the `struct virtio_pci_cap` that points to one structure in the BAR.
fn add_structure(config: &mut ConfigSpace, cfg_type: u64, length: u32, extension: &[u8]) {
    const CAPABILITY_SIZE: usize = 16;
    let cap_len = (CAPABILITY_SIZE + extension.len()) as u8;
    let head = [cap_len, cfg_type as u8, REGISTER_BAR as u8, 0, 0, 0];
    let offset = (cfg_type * PAGE_SIZE) as u32;
    let body = [&head[..], &offset.to_le_bytes(), &length.to_le_bytes(), extension].concat();
    config.add_capability(CAPABILITY_VENDOR, &body);
}

/// Which half of a 64-bit register lies at `offset`.
fn word(offset: u64) -> u32 {
    (offset / 4 % 2) as u32
}

fn half(register: u64, word: u32) -> u64 {
    match word {
        0 => register & 0xFFFF_FFFF,
        1 => register >> 32,
        _ => 0,
    }
}

fn set_half(register: &mut u64, word: u32, value: u32) {
    match word {
        0 => *register = half(*register, 1) << 32 | u64::from(value),
        1 => *register = u64::from(value) << 32 | half(*register, 0),
        _ => {}
    }
}
