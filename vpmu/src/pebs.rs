//! Precise event-based sampling: adaptive records, in format 4, in the guest's debug store.

use crate::msr::PebsMsr;
use crate::{GeneralProtection, checked};

// MSR_PEBS_DATA_CFG: the groups that an adaptive record has beside the basic one.
const MEMORY_INFO: u64 = 1 << 0;
const GENERAL_REGISTERS: u64 = 1 << 1;
const XMM_REGISTERS: u64 = 1 << 2;
const LBRS: u64 = 1 << 3;
const LBR_ENTRIES_SHIFT: u32 = 24;
const DATA_CFG_BITS: u64 = 0xFF00_000F;

// Offsets in the debug store's management area.
pub const INDEX: u64 = 0x28;
pub const ABSOLUTE_MAXIMUM: u64 = 0x30;
pub const INTERRUPT_THRESHOLD: u64 = 0x38;
/// What each counter is reset to after a record: eight general ones, then the fixed ones.
pub const COUNTER_RESETS: u64 = 0x40;

/// The guest's memory, by linear address, as its kernel sees it.
pub trait DebugStore {
    /// Reads a quadword, unless that would fault.
    fn read(&mut self, linear: u64) -> Option<u64>;

    /// Writes a quadword, unless that would fault.
    fn write(&mut self, linear: u64, value: u64) -> Option<()>;
}

/// The processor just after the instruction that made a counter overflow.
#[derive(Clone, Copy, Debug)]
pub struct PebsContext<'a> {
    /// The address of that instruction.
    pub eventing_ip: u64,
    /// The time-stamp counter.
    pub tsc: u64,
    /// RFLAGS.
    pub rflags: u64,
    /// The address of the next instruction.
    pub rip: u64,
    /// The general registers, in encoding order.
    pub gpr: &'a [u64; 16],
    /// XMM0 to XMM15.
    pub xmm: &'a [u8],
}

/// The MSRs, apart from IA32_PEBS_ENABLE, which the counters keep.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pebs {
    pub area: u64,
    configuration: u64,
}

impl Pebs {
    pub fn read(&self, msr: PebsMsr) -> u64 {
        match msr {
            PebsMsr::Area => self.area,
            PebsMsr::Configuration => self.configuration,
        }
    }

    pub fn write(&mut self, msr: PebsMsr, value: u64) -> Result<(), GeneralProtection> {
        match msr {
            PebsMsr::Area if (value as i64) << 16 >> 16 != value as i64 => {
                return Err(GeneralProtection);
            }
            PebsMsr::Area => self.area = value,
            PebsMsr::Configuration => self.configuration = checked(value, DATA_CFG_BITS)?,
        }
        Ok(())
    }

    /// The record for an overflow of `counters`. `lbr` gives an entry's three fields by its age.
    pub fn record(
        &self,
        counters: u64,
        is_adaptive: bool,
        context: &PebsContext,
        lbr: impl Fn(u32) -> [u64; 3],
    ) -> Vec<u64> {
        let groups = if is_adaptive { self.configuration } else { 0 };
        let mut record = vec![groups, context.eventing_ip, counters, context.tsc];
        if groups & MEMORY_INFO != 0 {
            // No event here is a load or a store, so there is no address, source or latency.
            record.extend([0; 4]);
        }
        if groups & GENERAL_REGISTERS != 0 {
            record.extend([context.rflags, context.rip].iter().chain(context.gpr));
        }
        if groups & XMM_REGISTERS != 0 {
            record.extend(context.xmm.as_chunks().0.iter().map(|&half| u64::from_le_bytes(half)));
        }
        if groups & LBRS != 0 {
            record.extend((0..=(groups >> LBR_ENTRIES_SHIFT) as u32).flat_map(lbr));
        }
        record[0] |= (8 * record.len() as u64) << 48;
        record
    }
}
