//! The model-specific MSRs that extend the event selects of Sapphire Rapids.
//!
//! They qualify cache and front-end events, which count nothing here. So they only hold their value.

use crate::{GeneralProtection, checked};

/// MSR_OFFCORE_RSP_0, which MSR_OFFCORE_RSP_1 follows.
pub const MSR_OFFCORE_RSP_0: u32 = 0x1A6;
/// MSR_PEBS_LD_LAT_THRESHOLD, which MSR_PEBS_FRONTEND follows.
pub const MSR_PEBS_LD_LAT_THRESHOLD: u32 = 0x3F6;

/// Each MSR with the bits that may be set in it.
const REGISTERS: [(u32, u64); 4] = [
    (MSR_OFFCORE_RSP_0, 0x3F_FFFF_FFFF),
    (MSR_OFFCORE_RSP_0 + 1, 0x3F_FFFF_FFFF),
    (MSR_PEBS_LD_LAT_THRESHOLD, 0xFFFF),
    (MSR_PEBS_LD_LAT_THRESHOLD + 1, 0x7F_FF1F),
];

/// The values of those MSRs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ExtraRegisters([u64; REGISTERS.len()]);

impl ExtraRegisters {
    /// Which of the registers `msr` is.
    pub fn index(msr: u32) -> Option<usize> {
        REGISTERS.iter().position(|&(address, _)| address == msr)
    }

    pub fn read(&self, index: usize) -> u64 {
        self.0[index]
    }

    pub fn write(&mut self, index: usize, value: u64) -> Result<(), GeneralProtection> {
        self.0[index] = checked(value, REGISTERS[index].1)?;
        Ok(())
    }
}
