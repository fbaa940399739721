//! KVM's paravirtual clock, the one place where Linux on an AMD processor can read its TSC's rate.
//!
//! A guest's TSC keeps its rate for good, even across a restore. So this clock is a fixed function of
//! it, and the record that gives that function is written once.

use std::time::Duration;

use vm_memory::{Bytes, GuestAddress};

use crate::{GuestRam, guest_log};

/// Takes the address at which to write the time of day at which the TSC was zero.
pub const WALL_CLOCK_MSR: u32 = 0x4B56_4D00;
/// Takes the address at which to write how TSC ticks become nanoseconds, and an enable bit.
pub const SYSTEM_TIME_MSR: u32 = 0x4B56_4D01;

const ENABLE: u64 = 1;
/// An even one says that a record is whole.
const VERSION: u32 = 2;
const SAME_ON_EVERY_CPU: u8 = 1;
const GIGAHERTZ: u64 = 1_000_000;

/// What a vCPU's clocks read at a moment.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    /// Its TSC.
    pub tsc: u64,
    /// The TSC's rate, which is not zero.
    pub khz: u32,
    /// The time since 1970.
    pub unix_time: Duration,
}

/// Carries out a write of `value` to one of the two MSRs.
pub fn publish(ram: &GuestRam, msr: u32, value: u64, now: Reading) {
    let (address, record) = match msr {
        WALL_CLOCK_MSR => (value, wall_clock(now)),
        _ if value & ENABLE != 0 => (value & !ENABLE, system_time(now.khz)),
        _ => return,
    };
    if ram.write_slice(&record, GuestAddress(address)).is_err() {
        guest_log!(Debug, "the paravirtual clock at {address:#x} is not in RAM");
    }
}

/// A tick is `2^shift * multiplier / 2^32` nanoseconds.
fn scale(khz: u32) -> (u8, u32) {
    let shift = (GIGAHERTZ / u64::from(khz)).checked_ilog2().map_or(0, |log| log + 1);
    (shift as u8, ((GIGAHERTZ << 32) / (u64::from(khz) << shift)) as u32)
}

/// The version; padding, a TSC value and the time at it, which are all zero; the scale and the flags.
fn system_time(khz: u32) -> Vec<u8> {
    let (shift, multiplier) = scale(khz);
    let last = [shift, SAME_ON_EVERY_CPU, 0, 0];
    [&VERSION.to_le_bytes()[..], &[0; 20], &multiplier.to_le_bytes(), &last].concat()
}

/// The version, the seconds and the nanoseconds.
fn wall_clock(Reading { tsc, khz, unix_time }: Reading) -> Vec<u8> {
    let (shift, multiplier) = scale(khz);
    let elapsed = (u128::from(tsc << shift) * u128::from(multiplier)) >> 32;
    let start = unix_time.saturating_sub(Duration::from_nanos(elapsed as u64));
    [VERSION, start.as_secs() as u32, start.subsec_nanos()].map(u32::to_le_bytes).concat()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::allocate_ram;

    #[test]
    fn the_rate_can_be_worked_back_to_the_kilohertz() {
        for khz in [1, 500_000, 999_999, 1_000_000, 1_000_001, 2_445_415, 6_000_001] {
            let (shift, multiplier) = scale(khz);
            assert_eq!(((GIGAHERTZ << 32) / u64::from(multiplier)) >> shift, u64::from(khz));
        }
    }

    #[test]
    fn a_record_goes_only_where_it_is_asked_for_and_only_into_ram() {
        let ram = allocate_ram(&[(GuestAddress(0), 4096)]).unwrap();
        let now = Reading { tsc: 5_000_000_000, khz: 2_000_000, unix_time: Duration::new(100, 0) };
        for value in [0x40, 4096 | ENABLE, u64::MAX, 0x20 | ENABLE] {
            publish(&ram, SYSTEM_TIME_MSR, value, now);
        }
        publish(&ram, WALL_CLOCK_MSR, 0, now);
        let words: [u32; 24] = ram.read_obj(GuestAddress(0)).unwrap();
        assert_eq!(words[..8], [2, 97, 500_000_000, 0, 0, 0, 0, 0]);
        assert_eq!(words[8..16], [2, 0, 0, 0, 0, 0, 1 << 31, 0x100]);
        assert_eq!(words[16..], [0; 8]);
    }
}
