//! The part of QEMU's fw_cfg interface from which bare-metal tests learn the RAM size and CPU count.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use snapshot::{Section, StateError};

use crate::access;

/// The selector port and the data port.
pub const PORTS: RangeInclusive<u16> = SELECTOR_PORT..=DATA_PORT;

const SELECTOR_PORT: u16 = 0x510;
const DATA_PORT: u16 = 0x511;

const FW_CFG_SIGNATURE: u16 = 0x00;
const FW_CFG_ID: u16 = 0x01;
const FW_CFG_RAM_SIZE: u16 = 0x03;
const FW_CFG_NOGRAPHIC: u16 = 0x04;
const FW_CFG_NB_CPUS: u16 = 0x05;
const FW_CFG_MAX_CPUS: u16 = 0x0F;

/// The port interface, without DMA.
const ID_TRADITIONAL: u64 = 1;

/// The fw_cfg device. Every other key reads as zeros, which also makes the file directory empty.
#[derive(Clone, Debug)]
pub struct FwCfg {
    ram_size: u64,
    cpus: u16,
    key: u16,
    offset: u64,
}

/// What a snapshot holds.
#[derive(Serialize, Deserialize)]
struct FwCfgState {
    key: u16,
    offset: u64,
}

impl snapshot::State for FwCfgState {
    const KIND: &'static str = "fw-cfg";
    const VERSION: u32 = 1;
}

impl FwCfg {
    /// The device for a machine with `ram_size` bytes and `cpus` CPUs.
    pub fn new(ram_size: u64, cpus: u16) -> Self {
        Self { ram_size, cpus, key: FW_CFG_SIGNATURE, offset: 0 }
    }

    /// Serves a read from one of [`PORTS`].
    pub fn read(&mut self, port: u16, data: &mut [u8]) {
        if port != DATA_PORT {
            return data.fill(0);
        }
        access::read_from(&self.item().to_le_bytes(), self.offset, data);
        self.offset = self.offset.saturating_add(data.len() as u64);
    }

    /// Serves a write to one of [`PORTS`].
    pub fn write(&mut self, port: u16, data: &[u8]) {
        if port == SELECTOR_PORT {
            self.key = access::value_of(data) as u16;
            self.offset = 0;
        }
    }

    /// The device's section of a snapshot.
    pub fn save(&self) -> Section {
        Section::new(&FwCfgState { key: self.key, offset: self.offset })
    }

    /// Takes the state in `section`. A guest can reach any key and offset.
    pub fn restore(&mut self, section: &Section) -> Result<(), StateError> {
        FwCfgState { key: self.key, offset: self.offset } = section.decode()?;
        Ok(())
    }

    fn item(&self) -> u64 {
        match self.key {
            FW_CFG_SIGNATURE => access::value_of(b"QEMU"),
            FW_CFG_ID => ID_TRADITIONAL,
            FW_CFG_RAM_SIZE => self.ram_size,
            FW_CFG_NOGRAPHIC => 1,
            FW_CFG_NB_CPUS | FW_CFG_MAX_CPUS => self.cpus.into(),
            _ => 0,
        }
    }
}

#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod tests {
    use super::*;

    fn read_item(device: &mut FwCfg, key: u16, length: usize) -> Vec<u8> {
        device.write(SELECTOR_PORT, &key.to_le_bytes());
        let mut item = vec![0xAA; length];
        item.chunks_mut(1).for_each(|byte| device.read(DATA_PORT, byte));
        item
    }

    /// Accesses of any kind, after which the items must still read right.
    pub fn fuzz(input: &[u8]) {
        let mut device = FwCfg::new(5 << 30, 3);
        let mut rng = choices::Rng::from_bytes(input);
        while rng.has_input() {
            let mut data = vec![0; rng.usize(..=4)];
            data.fill_with(|| rng.u8(..) >> rng.u8(..8));
            if rng.bool() {
                device.write(rng.u16(PORTS), &data);
            } else {
                device.read(rng.u16(PORTS), &mut data);
            }
        }
        assert_eq!(read_item(&mut device, FW_CFG_SIGNATURE, 10), b"QEMU\0\0\0\0\0\0");
        assert_eq!(read_item(&mut device, FW_CFG_RAM_SIZE, 8), (5u64 << 30).to_le_bytes());
        assert_eq!(read_item(&mut device, FW_CFG_NB_CPUS, 2), [3, 0]);
        assert_eq!(read_item(&mut device, 0x19, 4), [0; 4]);
    }

    #[test]
    fn items_read_right_after_any_random_accesses() {
        choices::inputs(20, 4096).for_each(|input| fuzz(&input));
    }
}
