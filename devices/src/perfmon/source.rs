//! One source's state machine: its opens, its owner and the owner's config.
//!
//! Every operation makes all of its checks before it changes anything.

use abi::perfmon::{Attribute, Config, Event, MAX_EVENTS, MAX_OPENS, Registers};
use zerocopy::{FromBytes, IntoBytes};

use super::Policy;
use super::counters::{Counters, Program};
use super::events::Meter;
use super::state::{OwnerState, SourceState};
use crate::mailbox::{Errno, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
struct Owner {
    slot: usize,
    events: Vec<Event>,
    attributes: Vec<Attribute>,
    is_frozen: bool,
}

impl Owner {
    fn new(slot: usize) -> Self {
        Self { slot, events: Vec::new(), attributes: Vec::new(), is_frozen: false }
    }
}

/// All that a guest can change about a source.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct State {
    is_open: [bool; MAX_OPENS],
    owner: Option<Owner>,
    counters: Counters,
}

pub struct Source {
    pub meter: Meter,
    pub state: State,
}

impl Source {
    pub fn new(meter: Meter) -> Self {
        let counters = Counters::new(&meter);
        Self { meter, state: State { is_open: [false; MAX_OPENS], owner: None, counters } }
    }

    pub fn is_open(&self, slot: usize) -> bool {
        self.state.is_open[slot]
    }

    /// Returns the slot.
    pub fn open(&mut self, is_writable: bool) -> Result<usize> {
        let state = &mut self.state;
        if is_writable && state.owner.is_some() {
            return Err(Errno::TXTBSY);
        }
        let slot = state.is_open.iter().position(|is_open| !is_open).ok_or(Errno::MFILE)?;
        state.is_open[slot] = true;
        if is_writable {
            state.owner = Some(Owner::new(slot));
        }
        Ok(slot)
    }

    pub fn close(&mut self, slot: usize) {
        if self.owner(slot).is_ok() {
            self.state.counters.load(&self.meter, Program::at_reset(self.meter.model()));
            self.state.owner = None;
        }
        self.state.is_open[slot] = false;
    }

    pub fn add_event(&mut self, slot: usize, mut event: Event) -> Result {
        let (model, counter) = (self.meter.model(), usize::from(event.counter));
        let events = &mut self.editor(slot)?.events;
        if counter >= model.counters {
            return Err(Errno::RANGE);
        }
        if counter < model.fixed_events.len() {
            return Err(Errno::NODEV);
        }
        if events.len() == MAX_EVENTS {
            return Err(Errno::NOSPC);
        }
        if events.iter().any(|held| held.counter == event.counter) {
            return Err(Errno::ALREADY);
        }
        if !(1..=model.last_event).contains(&event.number) {
            return Err(Errno::INVAL);
        }
        terminate(&mut event.name);
        events.push(Event { padding: Default::default(), ..event });
        Ok(())
    }

    /// No source has as many attributes as a config can hold, so one is never full of them.
    pub fn set_attribute(&mut self, slot: usize, mut new: Attribute, policy: Policy) -> Result {
        let model = self.meter.model();
        let attributes = &mut self.editor(slot)?.attributes;
        if !policy.allows_attributes {
            return Err(Errno::PERM);
        }
        terminate(&mut new.name.text);
        let name = new.name.trimmed();
        if !model.attributes.iter().any(|known| known.name.as_bytes() == name) {
            return Err(Errno::NODATA);
        }
        if attributes.iter().any(|held| held.name.trimmed() == name) {
            return Err(Errno::ALREADY);
        }
        attributes.push(new);
        Ok(())
    }

    pub fn configure(&mut self, slot: usize) -> Result {
        let model = self.meter.model();
        let owner = self.editor(slot)?;
        let program = Program::new(model, &owner.events, &owner.attributes)?;
        owner.is_frozen = true;
        self.state.counters.load(&self.meter, program);
        Ok(())
    }

    pub fn specify(&mut self, slot: usize) -> Result<Config> {
        let Owner { events, attributes, .. } = self.owner(slot)?;
        let (event_count, attribute_count) = (events.len() as u32, attributes.len() as u32);
        let mut config = Config { event_count, attribute_count, ..Config::default() };
        config.events[..events.len()].copy_from_slice(events);
        config.attributes[..attributes.len()].copy_from_slice(attributes);
        Ok(config)
    }

    pub fn sample(&self, registers: &mut Registers) -> Result {
        let values = self.state.counters.sample(&self.meter, registers.unit as usize);
        let values = values.ok_or(Errno::RANGE)?;
        registers.values.fill(0);
        registers.values[..values.len()].copy_from_slice(&values);
        Ok(())
    }

    pub fn save(&self) -> SourceState {
        let owner = self.state.owner.as_ref().map(|owner| OwnerState {
            slot: owner.slot,
            events: owner.events.as_bytes().to_vec().into(),
            attributes: owner.attributes.as_bytes().to_vec().into(),
            is_frozen: owner.is_frozen,
        });
        let counts = self.state.counters.values(&self.meter).as_bytes().to_vec().into();
        SourceState { is_open: self.state.is_open.into(), owner, counts }
    }

    /// Takes a new source through the owner's operations again, then sets its counters.
    pub fn restore(&mut self, saved: &SourceState, policy: Policy) -> Result {
        self.state.is_open = saved.is_open[..].try_into().map_err(|_| Errno::INVAL)?;
        if let Some(OwnerState { slot, ref events, ref attributes, is_frozen }) = saved.owner {
            if self.state.is_open.get(slot) != Some(&true) {
                return Err(Errno::BADF);
            }
            self.state.owner = Some(Owner::new(slot));
            records(events).try_for_each(|event| self.add_event(slot, event?))?;
            records(attributes).try_for_each(|it| self.set_attribute(slot, it?, policy))?;
            if is_frozen {
                self.configure(slot)?;
            }
        }
        self.state
            .counters
            .set_values(&self.meter, &records(&saved.counts).collect::<Result<Vec<_>>>()?)
    }

    fn owner(&mut self, slot: usize) -> Result<&mut Owner> {
        self.state.owner.as_mut().filter(|owner| owner.slot == slot).ok_or(Errno::BADF)
    }

    fn editor(&mut self, slot: usize) -> Result<&mut Owner> {
        Some(self.owner(slot)?).filter(|owner| !owner.is_frozen).ok_or(Errno::BUSY)
    }
}

fn terminate<const N: usize>(text: &mut [u8; N]) {
    text[N - 1] = 0;
}

fn records<T: FromBytes>(bytes: &[u8]) -> impl Iterator<Item = Result<T>> {
    bytes.chunks(size_of::<T>()).map(|record| T::read_from_bytes(record).map_err(|_| Errno::INVAL))
}
