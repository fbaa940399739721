//! The perfmon device: counters of what the vCPUs and the machine do, configured as XNU's are.

mod activity;
mod counters;
mod events;
mod source;
mod state;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod tests;

use std::sync::Arc;

use abi::perfmon::*;
use snapshot::{Section, StateError};

pub use activity::{Activity, Total};

use self::events::Meter;
use self::source::Source;
use self::state::PerfmonState;
use crate::mailbox::{Errno, MailboxDevice, Request, Result};
use crate::traffic::Traffic;

/// What the host lets this guest do.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// Whether attributes may be set.
    pub allows_attributes: bool,
}

/// The device.
pub struct Perfmon {
    /// By `SOURCE_` number.
    sources: [Source; 2],
    policy: Policy,
    recall: Box<dyn Fn(usize) + Send>,
}

impl Perfmon {
    /// A device that counts from `vcpus` and `traffic`. `recall` asks a vCPU to publish its totals.
    pub fn new(
        policy: Policy,
        vcpus: Arc<[Activity]>,
        traffic: Arc<Traffic>,
        recall: impl Fn(usize) + Send + 'static,
    ) -> Self {
        let sources = [Meter::Core(vcpus), Meter::Uncore(traffic)].map(Source::new);
        Self { sources, policy, recall: Box::new(recall) }
    }

    /// Returns the handle: the slots of all sources are numbered in a row, from 1.
    fn open(&mut self, Open { source: number, writable }: Open) -> Result<u32> {
        let source = self.sources.get_mut(number as usize).ok_or(Errno::NODEV)?;
        if writable > 1 {
            return Err(Errno::INVAL);
        }
        let slot = source.open(writable == 1)?;
        Ok(1 + (number as usize * MAX_OPENS + slot) as u32)
    }

    fn opened(&mut self, handle: u32) -> Option<(&mut Source, usize)> {
        let number = handle.checked_sub(1)? as usize;
        let (source, slot) = (self.sources.get_mut(number / MAX_OPENS)?, number % MAX_OPENS);
        source.is_open(slot).then_some((source, slot))
    }

    fn sync(&self, vcpu: u32) -> Result {
        if vcpu as usize >= self.sources[SOURCE_CORE as usize].meter.units() {
            return Err(Errno::RANGE);
        }
        (self.recall)(vcpu as usize);
        Ok(())
    }

    fn execute_on_handle(&mut self, request: &mut Request<'_>) -> Result {
        let policy = self.policy;
        let (source, slot) = self.opened(request.handle).ok_or(Errno::BADF)?;
        match request.op {
            OP_CLOSE => {
                source.close(slot);
                Ok(())
            }
            OP_DESCRIBE => request.reply(&counters::describe(&source.meter)),
            OP_SAMPLE => request.update(|registers| source.sample(registers)),
            OP_ADD_EVENT => source.add_event(slot, request.argument()?),
            OP_SET_ATTRIBUTE => source.set_attribute(slot, request.argument()?, policy),
            OP_CONFIGURE => source.configure(slot),
            OP_SPECIFY => request.reply(&source.specify(slot)?),
            _ => Err(Errno::NOTSUP),
        }
    }
}

impl MailboxDevice for Perfmon {
    const DEVICE_ID: u16 = abi::transport::DEVICE_PERFMON;

    fn execute(&mut self, request: &mut Request<'_>) -> Result {
        match request.op {
            OP_OPEN => self.open(request.argument()?).map(|handle| request.handle = handle),
            OP_SYNC => self.sync(request.argument()?),
            _ => self.execute_on_handle(request),
        }
    }

    fn reset(&mut self) {
        for source in &mut self.sources {
            (0..MAX_OPENS).for_each(|slot| source.close(slot));
        }
    }

    // It only counts what others do.
    fn set_paused(&mut self, _is_paused: bool) {}

    fn save(&self) -> Section {
        Section::new(&PerfmonState { sources: self.sources.each_ref().map(Source::save) })
    }

    fn restore(&mut self, section: &Section) -> std::result::Result<(), StateError> {
        let PerfmonState { sources } = section.decode()?;
        (self.sources.iter_mut().zip(&sources))
            .try_for_each(|(source, saved)| source.restore(saved, self.policy))
            .map_err(|_| StateError::new("its perfmon device has a source that is not valid"))
    }
}
