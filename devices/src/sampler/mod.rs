//! The sampler: each vCPU's instruction address, written to linked blocks as s390's facility does.
//!
//! [`Sampler`] serves the driver's commands. Each vCPU's thread holds a [`Producer`], and feeds it.

mod blocks;
mod state;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod tests;

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use abi::sampler::*;
use snapshot::{Section, StateError, require};
use sync::lock;
use vm_memory::{Bytes, GuestAddress};
use zerocopy::{FromBytes, IntoBytes};

use self::state::{SamplerState, UnitState};
use crate::guest_log;
use crate::mailbox::{Bus, Errno, MailboxDevice, Request, Result};

/// Taking a vCPU from its executor more often than this would leave it little time to run.
const MINIMUM_INTERVAL: Duration = Duration::from_micros(50);
/// An entry's 32-bit count of cycles has room for a sample that comes late.
const MAXIMUM_INTERVAL_CYCLES: u64 = 1 << 31;
const NANOSECONDS_PER_MILLISECOND: u128 = 1_000_000;

/// What the host lets this guest do.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// Whether it may sample at all.
    pub allows_basic: bool,
    /// Whether it may also sample registers.
    pub allows_diagnostic: bool,
}

/// All that a guest can change about one vCPU's sampler.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Unit {
    controls: Controls,
    alerts: u32,
    /// The alert that switched it off.
    error: u32,
    produced: u64,
}

/// The TSC's rate.
#[derive(Clone, Copy)]
struct Rate {
    khz: u32,
}

impl Rate {
    fn cycles(self, time: Duration) -> u64 {
        (time.as_nanos() * u128::from(self.khz) / NANOSECONDS_PER_MILLISECOND) as u64
    }

    fn time(self, cycles: u64) -> Duration {
        let nanoseconds = u128::from(cycles) * NANOSECONDS_PER_MILLISECOND / u128::from(self.khz);
        Duration::from_nanos(nanoseconds as u64)
    }
}

/// The device.
pub struct Sampler {
    units: Arc<[Mutex<Unit>]>,
    is_reserved: bool,
    authorised: u32,
    rate: Rate,
    bus: Bus,
    recall: Box<dyn Fn(usize) + Send>,
}

impl Sampler {
    /// A device with one unit for each of the bus's vectors. `recall` has a vCPU ask its
    /// [`Producer::interval`] again.
    pub fn new(
        bus: Bus,
        policy: Policy,
        tsc_khz: u32,
        recall: impl Fn(usize) + Send + 'static,
    ) -> Self {
        let authorised = match (policy.allows_basic, policy.allows_diagnostic) {
            (true, true) => BASIC | DIAGNOSTIC,
            (true, false) => BASIC,
            (false, _) => 0,
        };
        let units = (0..bus.msix.count()).map(|_| Mutex::default()).collect();
        let (rate, recall) = (Rate { khz: tsc_khz }, Box::new(recall));
        Self { units, is_reserved: false, authorised, rate, bus, recall }
    }

    /// The producer for each vCPU, in order.
    pub fn producers(&self) -> Vec<Producer> {
        let producer = |index| Producer {
            units: self.units.clone(),
            index,
            rate: self.rate,
            bus: self.bus.clone(),
        };
        (0..self.units.len()).map(producer).collect()
    }

    fn unit(&self, index: u32) -> Result<&Mutex<Unit>> {
        self.units.get(index as usize).ok_or(Errno::RANGE)
    }

    fn reserve(&mut self) -> Result {
        if self.is_reserved {
            return Err(Errno::BUSY);
        }
        self.units.iter().for_each(|unit| *lock(unit) = Unit::default());
        self.is_reserved = true;
        Ok(())
    }

    /// The totals stay, for the driver to check its own against. A vCPU that was sampling finds out
    /// at its next sample.
    fn release(&mut self) -> Result {
        if !self.is_reserved {
            return Err(Errno::INVAL);
        }
        for unit in self.units.iter() {
            let unit = &mut *lock(unit);
            *unit = Unit { produced: unit.produced, ..Unit::default() };
        }
        self.is_reserved = false;
        Ok(())
    }

    fn query(&self, index: u32) -> Result<Information> {
        let Unit { controls, error, produced, .. } = *lock(self.unit(index)?);
        Ok(Information {
            authorised: self.authorised,
            error,
            basic_size: size_of::<BasicEntry>() as u16,
            diagnostic_size: size_of::<DiagnosticEntry>() as u16,
            cycles_per_millisecond: self.rate.khz,
            minimum_interval: self.rate.cycles(MINIMUM_INTERVAL),
            maximum_interval: MAXIMUM_INTERVAL_CYCLES,
            produced,
            controls,
        })
    }

    fn set_controls(&self, index: u32, mut new: Controls) -> Result {
        let mut unit = lock(self.unit(index)?);
        if new.enabled == 0 && new.active == 0 {
            new = Controls::default();
        } else {
            self.check_enabling(&new, &unit)?;
            if new.active == 0 {
                let Controls { table_entry, data_entry, .. } = unit.controls;
                new = Controls { table_entry, data_entry, ..new };
            }
        }
        let old = std::mem::replace(&mut unit.controls, new);
        drop(unit);
        if old.interval != new.interval {
            (self.recall)(index as usize);
        }
        Ok(())
    }

    /// The table and entry addresses are left for the producer to check, since what they lead to
    /// can change.
    fn check_enabling(&self, new: &Controls, unit: &Unit) -> Result {
        let is_well_formed = [BASIC, BASIC | DIAGNOSTIC].contains(&new.enabled)
            && [0, new.enabled].contains(&new.active)
            && new.reserved == Controls::default().reserved
            && new.vector < self.bus.msix.count();
        let intervals = self.rate.cycles(MINIMUM_INTERVAL)..=MAXIMUM_INTERVAL_CYCLES;
        if !self.is_reserved || !is_well_formed {
            Err(Errno::INVAL)
        } else if new.enabled & !self.authorised != 0 {
            Err(Errno::PERM)
        } else if unit.error != 0 {
            Err(Errno::BUSY)
        } else if !intervals.contains(&new.interval) {
            Err(Errno::INVAL)
        } else {
            read_parameter(&self.bus, new).map(drop).ok_or(Errno::FAULT)
        }
    }
}

fn read_parameter(bus: &Bus, controls: &Controls) -> Option<u64> {
    match controls.parameter_address {
        0 => Some(0),
        address => bus.ram.load(GuestAddress(address), Ordering::Relaxed).ok(),
    }
}

impl MailboxDevice for Sampler {
    const DEVICE_ID: u16 = abi::transport::DEVICE_SAMPLER;

    fn execute(&mut self, request: &mut Request<'_>) -> Result {
        match request.op {
            OP_RESERVE => self.reserve(),
            OP_RELEASE => self.release(),
            OP_QUERY => request.reply(&self.query(request.handle)?),
            OP_SET_CONTROLS => self.set_controls(request.handle, request.argument()?),
            OP_TAKE_ALERTS => {
                let mut unit = lock(self.unit(request.handle)?);
                request.reply(&unit.alerts).map(|()| unit.alerts = 0)
            }
            _ => Err(Errno::NOTSUP),
        }
    }

    fn reset(&mut self) {
        self.units.iter().for_each(|unit| *lock(unit) = Unit::default());
        self.is_reserved = false;
    }

    // Only vCPUs make samples.
    fn set_paused(&mut self, _is_paused: bool) {}

    fn save(&self) -> Section {
        let units = self.units.iter().map(|unit| {
            let Unit { controls, alerts, error, produced } = *lock(unit);
            UnitState { controls: controls.as_bytes().to_vec().into(), alerts, error, produced }
        });
        Section::new(&SamplerState { is_reserved: self.is_reserved, units: units.collect() })
    }

    fn restore(&mut self, section: &Section) -> std::result::Result<(), StateError> {
        let SamplerState { is_reserved, units } = section.decode()?;
        require(units.len() == self.units.len(), "its sampler is for another number of vCPUs")?;
        self.is_reserved = is_reserved;
        for (UnitState { controls, alerts, error, produced }, live) in
            units.into_iter().zip(&*self.units)
        {
            let unit = Controls::read_from_bytes(&controls).ok();
            let unit = unit.map(|controls| Unit { controls, alerts, error, produced });
            let is_valid = |unit: &Unit| {
                unit.controls == Controls::default()
                    || self.check_enabling(&unit.controls, unit).is_ok()
            };
            let invalid = || StateError::new("its sampler has controls that are not valid");
            *lock(live) = unit.filter(is_valid).ok_or_else(invalid)?;
        }
        Ok(())
    }
}

/// One vCPU's end of the device.
#[derive(Clone)]
pub struct Producer {
    units: Arc<[Mutex<Unit>]>,
    index: usize,
    rate: Rate,
    bus: Bus,
}

impl Producer {
    /// The run time between samples.
    ///
    /// It runs while the unit is enabled, active or not. If it began anew at each activation, a task
    /// that never runs for a whole interval would never be sampled.
    pub fn interval(&self) -> Option<Duration> {
        let Controls { enabled, interval, .. } = lock(&self.units[self.index]).controls;
        (enabled != 0).then(|| self.rate.time(interval))
    }

    /// Records a sample that stands for `elapsed` of run time, if the unit is active. The entries'
    /// formats, cycles and parameter are filled in here.
    pub fn sample(&self, elapsed: Duration, basic: BasicEntry, diagnostic: DiagnosticEntry) {
        let unit = &mut *lock(&self.units[self.index]);
        let Controls { active, vector, .. } = unit.controls;
        if active == 0 {
            return;
        }
        let basic = BasicEntry {
            format: FORMAT_BASIC,
            cycles: self.rate.cycles(elapsed).try_into().unwrap_or(u32::MAX),
            parameter: read_parameter(&self.bus, &unit.controls).unwrap_or_default(),
            ..basic
        };
        let diagnostic = DiagnosticEntry { format: FORMAT_DIAGNOSTIC, ..diagnostic };
        let diagnostic = (active & DIAGNOSTIC != 0).then_some(&diagnostic);

        unit.produced = unit.produced.wrapping_add(1);
        unit.alerts |= match blocks::append(&self.bus.ram, &mut unit.controls, &basic, diagnostic) {
            Ok(false) => return,
            Ok(true) => ALERT_BLOCK_READY,
            Err(fault) => {
                guest_log!(Warn, "vCPU {}'s sampler is off: {fault}", self.index);
                (unit.controls, unit.error) = (Controls::default(), fault.alert());
                unit.error
            }
        };
        self.bus.msix.signal(vector);
    }
}
