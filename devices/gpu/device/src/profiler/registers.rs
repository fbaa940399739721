//! The registers of a bound profiler, and the operations on them.

use abi::gpu::UNITS;
use abi::profiler::*;
use zerocopy::IntoBytes;

use crate::counts::{ChipCounts, UnitCounts};
use crate::state::{CountersState, RegistersState, Restored, check, fill};

const REG_TIMER_HIGH: u32 = REG_TIMER + 4;
const COUNTER_BYTES: u32 = 8;

/// A resource that is not held has no registers, which is all that permission amounts to.
#[derive(Clone)]
pub struct Registers {
    pub hwpm: Option<Hwpm>,
    pub smpc: Option<Smpc>,
}

#[derive(Clone)]
pub struct Hwpm {
    pub is_enabled: bool,
    /// Present if the stream is held.
    stream_interval: Option<u32>,
    pub counters: ChipCounts,
}

#[derive(Clone, Default)]
pub struct Smpc {
    pub is_enabled: bool,
    pub counters: [UnitCounts; UNITS],
}

impl Hwpm {
    pub fn new(has_stream: bool) -> Self {
        let stream_interval = has_stream.then_some(0);
        Self { is_enabled: false, stream_interval, counters: ChipCounts::default() }
    }

    /// A record is made whenever the cycle counter reaches a multiple of the interval.
    pub fn cycles_until_record(&self) -> Option<u64> {
        let interval = u64::from(self.stream_interval.filter(|_| self.is_enabled)?);
        Some(interval - self.counters[HWPM_CYCLES].checked_rem(interval)?)
    }
}

/// One 32-bit register.
enum Register<'a> {
    Timer { shift: u32 },
    Enable(&'a mut bool),
    Word(&'a mut u32),
    Half { counter: &'a mut u64, shift: u32 },
}

impl Register<'_> {
    fn read(&self, now: u64) -> u32 {
        match self {
            Self::Timer { shift } => (now >> shift) as u32,
            Self::Enable(is_enabled) => u32::from(**is_enabled),
            Self::Word(word) => **word,
            Self::Half { counter, shift } => (**counter >> shift) as u32,
        }
    }

    fn write(self, value: u32) {
        match self {
            Self::Timer { .. } => {}
            Self::Enable(is_enabled) => *is_enabled = value & 1 != 0,
            Self::Word(word) => *word = value,
            Self::Half { counter, shift } => {
                *counter = *counter & !(u64::from(u32::MAX) << shift) | u64::from(value) << shift;
            }
        }
    }
}

fn half_of(counters: &mut [u64], offset: u32) -> Option<Register<'_>> {
    let counter = counters.get_mut((offset / COUNTER_BYTES) as usize)?;
    Some(Register::Half { counter, shift: offset % COUNTER_BYTES * 8 })
}

/// The offset of each register that `op` covers, with where it lies in the value.
fn words(op: &RegOp) -> impl Iterator<Item = (u32, u32)> + use<> {
    let count = if matches!(op.op, READ_64 | WRITE_64) { 2 } else { 1 };
    [(op.offset, 0), (op.offset.saturating_add(4), 32)].into_iter().take(count)
}

fn is_write(op: &RegOp) -> bool {
    matches!(op.op, WRITE_32 | WRITE_64)
}

impl Registers {
    fn find(&mut self, offset: u32) -> Option<Register<'_>> {
        match offset {
            _ if !offset.is_multiple_of(4) => None,
            REG_TIMER => Some(Register::Timer { shift: 0 }),
            REG_TIMER_HIGH => Some(Register::Timer { shift: 32 }),
            REG_HWPM_CONTROL => Some(Register::Enable(&mut self.hwpm.as_mut()?.is_enabled)),
            REG_STREAM_INTERVAL => self.hwpm.as_mut()?.stream_interval.as_mut().map(Register::Word),
            REG_HWPM_COUNTERS..REG_SMPC_CONTROL => {
                half_of(&mut self.hwpm.as_mut()?.counters, offset - REG_HWPM_COUNTERS)
            }
            REG_SMPC_CONTROL => Some(Register::Enable(&mut self.smpc.as_mut()?.is_enabled)),
            REG_SMPC_COUNTERS.. => {
                let offset = offset - REG_SMPC_COUNTERS;
                let unit = (offset / REG_SMPC_STRIDE) as usize;
                half_of(self.smpc.as_mut()?.counters.get_mut(unit)?, offset % REG_SMPC_STRIDE)
            }
            _ => None,
        }
    }

    /// The `STATUS_` bits that `op` earns.
    pub fn check(&mut self, op: &RegOp) -> u8 {
        let mut status = match op.op {
            _ if op.reserved != 0 => STATUS_BAD_OP,
            WRITE_32 if (op.value | op.clear_mask) > u32::MAX.into() => STATUS_BAD_MASK,
            READ_32 | WRITE_32 | READ_64 | WRITE_64 => 0,
            READ_8 | WRITE_8 => STATUS_UNSUPPORTED,
            _ => STATUS_BAD_OP,
        };
        for (offset, _) in words(op) {
            status |= match self.find(offset) {
                None => STATUS_BAD_OFFSET,
                Some(Register::Timer { .. }) if is_write(op) => STATUS_UNSUPPORTED,
                Some(_) => 0,
            };
        }
        status
    }

    /// Runs an operation that `check` has passed.
    pub fn apply(&mut self, op: &mut RegOp, now: u64) {
        let mut value = 0;
        for (offset, shift) in words(op) {
            let register = self.find(offset).expect("the operation was checked");
            let old = register.read(now);
            value |= u64::from(old) << shift;
            if is_write(op) {
                register
                    .write(old & !((op.clear_mask >> shift) as u32) | (op.value >> shift) as u32);
            }
        }
        if !is_write(op) {
            op.value = value;
        }
    }

    pub fn save(&self) -> RegistersState {
        let save = |is_enabled, bytes: &[u8]| CountersState {
            is_enabled,
            counters: bytes.to_vec().into(),
        };
        RegistersState {
            hwpm: self.hwpm.as_ref().map(|it| save(it.is_enabled, it.counters.as_bytes())),
            smpc: self.smpc.as_ref().map(|it| save(it.is_enabled, it.counters.as_bytes())),
            stream_interval: self.hwpm.as_ref().and_then(|hwpm| hwpm.stream_interval),
        }
    }

    /// Any value can be written to a register, so only which of them exist has to agree.
    pub fn restore(&mut self, saved: &RegistersState) -> Restored {
        const PART: &str = "a set of registers";
        let shape = |it: &RegistersState| {
            [it.hwpm.is_some(), it.smpc.is_some(), it.stream_interval.is_some()]
        };
        check(shape(saved) == shape(&self.save()), PART)?;
        if let Some((hwpm, bank)) = self.hwpm.as_mut().zip(saved.hwpm.as_ref()) {
            (hwpm.is_enabled, hwpm.stream_interval) = (bank.is_enabled, saved.stream_interval);
            fill(&mut hwpm.counters, &bank.counters, PART)?;
        }
        if let Some((smpc, bank)) = self.smpc.as_mut().zip(saved.smpc.as_ref()) {
            smpc.is_enabled = bank.is_enabled;
            fill(&mut smpc.counters, &bank.counters, PART)?;
        }
        Ok(())
    }
}
