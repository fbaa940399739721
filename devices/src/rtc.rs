//! The MC146818 real-time clock and its CMOS RAM. It keeps time, and raises no interrupts.
//!
//! The caller passes in the host's time, in seconds since 1970. The guest's clock is that plus an
//! offset, so setting it changes nothing on the host.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use snapshot::{Bytes, Section, StateError, require};

/// The index port and the data port.
pub const PORTS: RangeInclusive<u16> = INDEX_PORT..=DATA_PORT;
/// The register that holds the century, which ACPI names to the guest.
pub const CENTURY: usize = 0x32;

const INDEX_PORT: u16 = 0x70;
const DATA_PORT: u16 = 0x71;
const REGISTER_COUNT: usize = 128;

const SECONDS: usize = 0x00;
const MINUTES: usize = 0x02;
const HOURS: usize = 0x04;
const DAY_OF_WEEK: usize = 0x06;
const DAY_OF_MONTH: usize = 0x07;
const MONTH: usize = 0x08;
const YEAR: usize = 0x09;
const REGISTER_A: usize = 0x0A;
const REGISTER_B: usize = 0x0B;
const REGISTER_C: usize = 0x0C;
const REGISTER_D: usize = 0x0D;

/// A 32.768 kHz time base and a periodic rate of 1,024 Hz.
const A_DEFAULT: u8 = 0x26;
const A_UPDATE_IN_PROGRESS: u8 = 1 << 7;
const B_24_HOUR: u8 = 1 << 1;
const B_BINARY: u8 = 1 << 2;
const B_SET: u8 = 1 << 7;
const D_VALID_RAM_AND_TIME: u8 = 1 << 7;
const HOURS_PM: u8 = 1 << 7;

const SECONDS_PER_DAY: i64 = 86_400;
/// 1 January 1970 was a Thursday, and Sunday is day 1.
const EPOCH_DAYS_AFTER_SUNDAY: i64 = 4;

/// A real-time clock in UTC.
#[derive(Clone, Debug)]
pub struct Rtc {
    index: usize,
    registers: [u8; REGISTER_COUNT],
    seconds_ahead_of_host: i64,
}

/// What a snapshot holds.
#[derive(Serialize, Deserialize)]
struct RtcState {
    index: u8,
    registers: Bytes,
    seconds_ahead_of_host: i64,
}

impl snapshot::State for RtcState {
    const KIND: &'static str = "rtc";
    const VERSION: u32 = 1;
}

impl Default for Rtc {
    fn default() -> Self {
        let mut registers = [0; REGISTER_COUNT];
        registers[REGISTER_A] = A_DEFAULT;
        registers[REGISTER_B] = B_24_HOUR;
        registers[REGISTER_D] = D_VALID_RAM_AND_TIME;
        Self { index: 0, registers, seconds_ahead_of_host: 0 }
    }
}

impl Rtc {
    /// Serves a read from one of [`PORTS`].
    pub fn read(&mut self, port: u16, host_time: i64) -> u8 {
        if port != DATA_PORT {
            return 0xFF;
        }
        self.show_time(host_time);
        self.registers[self.index]
    }

    /// Serves a write to one of [`PORTS`].
    pub fn write(&mut self, port: u16, value: u8, host_time: i64) {
        if port != DATA_PORT {
            // The top bit gates chipset NMIs, of which there are none.
            self.index = usize::from(value) % REGISTER_COUNT;
            return;
        }
        self.show_time(host_time);
        let sets_time = match self.index {
            SECONDS | MINUTES | HOURS | DAY_OF_MONTH | MONTH | YEAR | CENTURY => true,
            REGISTER_B => self.is_held(),
            _ => false,
        };
        match self.index {
            REGISTER_A => self.registers[REGISTER_A] = value & !A_UPDATE_IN_PROGRESS,
            REGISTER_C | REGISTER_D => {}
            index => self.registers[index] = value,
        }
        if sets_time {
            self.seconds_ahead_of_host = self.shown_time() - host_time;
        }
    }

    /// The clock's section of a snapshot. As on a battery, it keeps time while the guest is away.
    pub fn save(&self) -> Section {
        Section::new(&RtcState {
            index: self.index as u8,
            registers: Bytes::from(self.registers),
            seconds_ahead_of_host: self.seconds_ahead_of_host,
        })
    }

    /// Takes the state in `section`.
    pub fn restore(&mut self, section: &Section) -> Result<(), StateError> {
        /// More than any date in the registers can be from now.
        const FURTHEST: u64 = 1 << 40;
        let RtcState { index, registers, seconds_ahead_of_host } = section.decode()?;
        require(
            usize::from(index) < REGISTER_COUNT
                && registers.len() == REGISTER_COUNT
                && seconds_ahead_of_host.unsigned_abs() < FURTHEST,
            "the real-time clock has a value that no guest could have given it",
        )?;
        self.registers.copy_from_slice(&registers);
        (self.index, self.seconds_ahead_of_host) = (index.into(), seconds_ahead_of_host);
        Ok(())
    }

    /// Whether the guest has stopped updates, in order to set the clock.
    fn is_held(&self) -> bool {
        self.has_mode(B_SET)
    }

    fn has_mode(&self, bit: u8) -> bool {
        self.registers[REGISTER_B] & bit != 0
    }

    /// Brings the time registers up to date.
    fn show_time(&mut self, host_time: i64) {
        if self.is_held() {
            return;
        }
        let time = host_time + self.seconds_ahead_of_host;
        let (days, seconds) = (time.div_euclid(SECONDS_PER_DAY), time.rem_euclid(SECONDS_PER_DAY));
        let (year, month, day) = date_of(days);
        let hours = seconds / 3600;
        let fields = [
            (SECONDS, seconds % 60),
            (MINUTES, seconds / 60 % 60),
            (HOURS, hours),
            (DAY_OF_WEEK, (days + EPOCH_DAYS_AFTER_SUNDAY).rem_euclid(7) + 1),
            (DAY_OF_MONTH, day),
            (MONTH, month),
            (YEAR, year),
            (CENTURY, year / 100),
        ];
        for (register, value) in fields {
            self.registers[register] = self.encode(value);
        }
        if !self.has_mode(B_24_HOUR) {
            let half = if hours >= 12 { HOURS_PM } else { 0 };
            self.registers[HOURS] = self.encode((hours + 11) % 12 + 1) | half;
        }
    }

    /// The time that the registers hold, in seconds since 1970.
    fn shown_time(&self) -> i64 {
        let field = |register: usize| self.decode(self.registers[register]);
        let hours = match self.registers[HOURS] {
            hours if self.has_mode(B_24_HOUR) => self.decode(hours),
            hours if hours & HOURS_PM != 0 => self.decode(hours & !HOURS_PM) % 12 + 12,
            hours => self.decode(hours) % 12,
        };
        let year = field(CENTURY) * 100 + field(YEAR);
        let days = days_before(year, field(MONTH).clamp(1, 12)) + field(DAY_OF_MONTH) - 1;
        days * SECONDS_PER_DAY + hours * 3600 + field(MINUTES) * 60 + field(SECONDS)
    }

    /// The last two decimal digits of `value`, in binary or BCD.
    fn encode(&self, value: i64) -> u8 {
        let value = value.rem_euclid(100) as u8;
        if self.has_mode(B_BINARY) { value } else { (value / 10) << 4 | (value % 10) }
    }

    fn decode(&self, value: u8) -> i64 {
        if self.has_mode(B_BINARY) { value } else { (value >> 4) * 10 + (value & 0xF) }.into()
    }
}

/// The days from 1 January 1970 to the first of `month` in `year`.
fn days_before(year: i64, month: i64) -> i64 {
    const DAYS_BEFORE_MONTH: [i64; 12] = [0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334];
    let leap_days_through =
        |year: i64| year.div_euclid(4) - year.div_euclid(100) + year.div_euclid(400);
    let last_february = if month > 2 { year } else { year - 1 };
    (year - 1970) * 365 + leap_days_through(last_february) - leap_days_through(1969)
        + DAYS_BEFORE_MONTH[month as usize - 1]
}

/// The year, month and day that lie `days` after 1 January 1970.
fn date_of(days: i64) -> (i64, i64, i64) {
    const DAYS_PER_400_YEARS: i64 = 146_097;
    // The estimate is at most one year off, so start above it and step down.
    let mut year = 1970 + (days * 400).div_euclid(DAYS_PER_400_YEARS) + 1;
    while days_before(year, 1) > days {
        year -= 1;
    }
    let month = (1..=12).rfind(|&month| days_before(year, month) <= days).unwrap_or(1);
    (year, month, days - days_before(year, month) + 1)
}

#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod tests {
    use super::*;

    /// Thursday 29 February 2024, 23:59:58 UTC.
    const LEAP_DAY: i64 = 1_709_251_198;
    const FIELDS: [usize; 8] =
        [CENTURY, YEAR, MONTH, DAY_OF_MONTH, HOURS, MINUTES, SECONDS, DAY_OF_WEEK];

    fn write(rtc: &mut Rtc, register: usize, value: u8, now: i64) {
        rtc.write(INDEX_PORT, register as u8, now);
        rtc.write(DATA_PORT, value, now);
    }

    fn read_all(rtc: &mut Rtc, now: i64) -> [u8; 8] {
        FIELDS.map(|register| {
            rtc.write(INDEX_PORT, register as u8, now);
            rtc.read(DATA_PORT, now)
        })
    }

    fn set(rtc: &mut Rtc, values: [u8; 8], now: i64) {
        write(rtc, REGISTER_B, B_SET | B_24_HOUR, now);
        FIELDS.into_iter().zip(values).for_each(|(field, value)| write(rtc, field, value, now));
        write(rtc, REGISTER_B, B_24_HOUR, now);
    }

    #[test]
    fn it_shows_the_host_time_in_each_format() {
        let mut rtc = Rtc::default();
        assert_eq!(read_all(&mut rtc, LEAP_DAY), [0x20, 0x24, 2, 0x29, 0x23, 0x59, 0x58, 5]);
        assert_eq!(read_all(&mut rtc, LEAP_DAY + 2), [0x20, 0x24, 3, 1, 0, 0, 0, 6]);

        write(&mut rtc, REGISTER_B, B_BINARY, LEAP_DAY);
        assert_eq!(read_all(&mut rtc, LEAP_DAY), [20, 24, 2, 29, HOURS_PM | 11, 59, 58, 5]);
        assert_eq!(read_all(&mut rtc, LEAP_DAY + 2), [20, 24, 3, 1, 12, 0, 0, 6]);
    }

    /// Accesses of any kind while the host's clock jumps, after which it can still be set and runs on.
    pub fn fuzz(input: &[u8]) {
        let mut rtc = Rtc::default();
        let mut rng = choices::Rng::from_bytes(input);
        while rng.has_input() {
            let register = if rng.bool() { rng.usize(..0x0E) } else { rng.usize(..0x100) };
            let now = LEAP_DAY + i64::from(rng.i32(..) >> rng.u8(..32));
            write(&mut rtc, register, rng.u8(..), now);
            rtc.read(rng.u16(PORTS), now);
        }
        set(&mut rtc, [0x19, 0x99, 0x12, 0x31, 0x23, 0x59, 0x59, 0], LEAP_DAY);
        assert_eq!(read_all(&mut rtc, LEAP_DAY + 1), [0x20, 0, 1, 1, 0, 0, 0, 7]);
    }

    #[test]
    fn it_can_be_set_and_runs_on_after_any_random_accesses() {
        choices::inputs(100, 4096).for_each(|input| fuzz(&input));
    }

    #[test]
    fn the_calendar_steps_one_day_at_a_time_for_four_centuries() {
        let mut previous = date_of(-25_568);
        assert_eq!(previous, (1899, 12, 31));
        for days in -25_567..-25_567 + 146_097 {
            let (year, month, day) = previous;
            let successors = [(year, month, day + 1), (year, month + 1, 1), (year + 1, 1, 1)];
            previous = date_of(days);
            assert!(successors.contains(&previous), "day {days} is {previous:?}");
        }
        assert_eq!(previous, (2299, 12, 31));
    }
}
