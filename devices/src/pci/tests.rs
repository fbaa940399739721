//! The bus, configuration space and MSI-X, driven as a guest drives them.

use sync::lock;

use super::*;
use crate::{Msi, access};

const WINDOW: std::ops::Range<u32> = 0xC000_0000..0xC010_0000;
const MEMORY_BAR: u64 = 0xC000_0000;
const MSIX_BAR: u64 = 0xC000_2000;
const MSIX_CAPABILITY: u32 = 0x44;

/// A device whose BAR 0 is plain memory.
struct Scratch {
    config: ConfigSpace,
    memory: Vec<u8>,
}

impl PciDevice for Scratch {
    fn config(&self) -> &ConfigSpace {
        &self.config
    }

    fn config_mut(&mut self) -> &mut ConfigSpace {
        &mut self.config
    }

    fn pause(&mut self) {}

    fn resume(&mut self) {}

    fn save(&mut self) -> Result<Section, StateError> {
        Ok(Section::from_parts("scratch", 1, self.memory.clone()))
    }

    fn restore(&mut self, section: &Section) -> Result<(), StateError> {
        self.memory = section.body().to_vec();
        Ok(())
    }

    fn read_bar(&mut self, _bar: usize, offset: u64, data: &mut [u8]) {
        data.copy_from_slice(&self.memory[offset as usize..][..data.len()]);
    }

    fn write_bar(&mut self, _bar: usize, offset: u64, data: &[u8]) {
        self.memory[offset as usize..][..data.len()].copy_from_slice(data);
    }
}

struct Rig {
    bus: PciBus,
    msix: Msix,
    sent: Arc<Mutex<Vec<Msi>>>,
}

impl Rig {
    fn new() -> Self {
        let sent = Arc::new(Mutex::new(Vec::new()));
        let mut config =
            ConfigSpace::new(Identity { vendor: 0x1234, device: 0x5678, ..Identity::default() });
        config.add_bar(0, 0x1800);
        config.add_capability(0x09, &[4]);
        let msix = config.add_msix(1, 3, sent.clone());
        let mut bus = PciBus::new(WINDOW);
        let device = Scratch { config, memory: vec![0; 0x2000] };
        assert_eq!(bus.add(Arc::new(Mutex::new(device))).unwrap(), 1);
        Self { bus, msix, sent }
    }

    fn select(&self, slot: u32, register: u32) {
        self.bus.write_port(0xCF8, &(1 << 31 | slot << 11 | register).to_le_bytes());
    }

    fn read_config(&self, slot: u32, register: u32) -> u32 {
        let mut data = [0; 4];
        self.select(slot, register);
        self.bus.read_port(0xCFC, &mut data);
        u32::from_le_bytes(data)
    }

    fn write_config(&self, register: u32, value: u32) {
        self.select(1, register);
        self.bus.write_port(0xCFC, &value.to_le_bytes());
    }

    fn read_memory(&self, address: u64) -> Option<u64> {
        let mut data = [0; 4];
        self.bus.read_memory(address, &mut data).then(|| access::value_of(&data))
    }

    fn write_memory(&self, address: u64, value: u32) {
        assert!(self.bus.write_memory(address, &value.to_le_bytes()));
    }
}

#[test]
fn enumeration_finds_the_bridge_the_device_and_its_capabilities() {
    let rig = Rig::new();
    assert_eq!(rig.read_config(0, 0x08) >> 8, 0x06_00_00);
    assert_eq!(rig.read_config(1, 0x00), 0x5678_1234);
    assert_eq!(rig.read_config(2, 0x00), u32::MAX);
    assert_eq!(rig.read_config(1, 0x34), 0x40);
    assert_eq!(rig.read_config(1, 0x40), 0x04_44_09);
    assert_eq!(rig.read_config(1, MSIX_CAPABILITY), 0x0002_0011);

    let mut device_id = [0; 2];
    rig.bus.read_ecam(1 << 15 | 2, &mut device_id);
    assert_eq!(device_id, [0x78, 0x56]);
}

#[test]
fn a_bar_can_be_sized_moved_and_turned_off() {
    let rig = Rig::new();
    rig.write_memory(MEMORY_BAR + 8, 42);
    rig.write_config(0x10, u32::MAX);
    assert_eq!(rig.read_config(1, 0x10), 0xFFFF_E000);

    rig.write_config(0x10, 0xC008_0000);
    assert_eq!(rig.read_memory(MEMORY_BAR + 8), None);
    assert_eq!(rig.read_memory(0xC008_0008), Some(42));
    assert_eq!(rig.read_memory(0xC008_1FFE), None, "it runs past the end");

    rig.write_config(0x04, 0);
    assert_eq!(rig.read_memory(0xC008_0008), None);
}

#[test]
fn a_masked_vector_stays_pending_until_it_is_unmasked() {
    let rig = Rig::new();
    let entry = MSIX_BAR + 2 * 16;
    rig.write_memory(entry, 0xFEE0_1000);
    rig.write_memory(entry + 8, 0x31);
    rig.write_config(MSIX_CAPABILITY, 0xC000 << 16);

    rig.msix.signal(2);
    rig.msix.signal(0xFFFF);
    rig.write_memory(entry + 12, 0);
    assert_eq!(rig.read_memory(MSIX_BAR + 0x800), Some(0b100));
    assert!(lock(&rig.sent).is_empty(), "the function is still masked");

    rig.write_config(MSIX_CAPABILITY, 0x8000 << 16);
    assert_eq!(*lock(&rig.sent), [Msi { address: 0xFEE0_1000, data: 0x31 }]);
    assert_eq!(rig.read_memory(MSIX_BAR + 0x800), Some(0));
}

#[test]
fn a_bar_larger_than_the_window_is_refused() {
    let mut config = ConfigSpace::new(Identity::default());
    config.add_bar(0, 2 << 20);
    let result = Rig::new().bus.add(Arc::new(Mutex::new(Scratch { config, memory: Vec::new() })));
    assert!(matches!(result, Err(PciError::NoAddressSpace(0x20_0000))));
}

/// Accesses of any kind, which must stay within the device's BARs and leave its identity alone.
pub fn fuzz(input: &[u8]) {
    let mut rng = choices::Rng::from_bytes(input);
    let rig = Rig::new();
    while rng.has_input() {
        let mut data = vec![0; rng.usize(..=16)];
        rng.fill(&mut data);
        let bar = u64::from(rig.read_config(1, 0x10 + 4 * rng.u32(..2)));
        let address = bar.wrapping_add_signed(rng.i64(-0x10..0x2010) >> rng.u8(..8));
        match rng.u8(..8) {
            0 => {
                rig.select(rng.u32(..4), rng.u32(..0x100));
                rig.bus.write_port(rng.u16(CONFIG_PORTS), &data);
            }
            1 => rig.bus.write_port(rng.u16(CONFIG_PORTS), &data),
            2 => rig.bus.read_port(rng.u16(CONFIG_PORTS), &mut data),
            3 => rig.bus.write_ecam(1 << 15 | rng.u64(..0x110), &data),
            4 => rig.bus.read_ecam(rng.u64(..ECAM_SIZE), &mut data),
            5 => _ = rig.bus.write_memory(address, &data),
            6 => _ = rig.bus.read_memory(address, &mut data),
            _ => rig.msix.signal(rng.u16(..5)),
        }
    }
    assert_eq!(rig.read_config(1, 0x00), 0x5678_1234);
}

#[test]
fn random_accesses_leave_the_identity_alone() {
    choices::inputs(200, 8192).for_each(|input| fuzz(&input));
}
