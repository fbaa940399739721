//! A source's registers: what is programmed, and the counts that follow from it.
//!
//! Nothing is done per event. A counter is its event's running total plus a bias, and the bias is
//! set so that the counter keeps its value whenever it is given another event.

use abi::perfmon::{Attribute, Description, Event, Layout, Name};

use super::events::{Meter, Model};
use crate::mailbox::{Errno, Result};

const NO_EVENT: u64 = 0;
const SELECTOR_BITS: usize = 8;

/// What every unit of a source is set to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Program {
    /// Each counter's event.
    selectors: Vec<u64>,
    /// In the model's order.
    attributes: Vec<u64>,
}

impl Program {
    /// Only the fixed counters count.
    pub fn at_reset(model: &Model) -> Self {
        let mut selectors = model.fixed_events.to_vec();
        selectors.resize(model.counters, NO_EVENT);
        Self { selectors, attributes: vec![0; model.attributes.len()] }
    }

    /// The program for a config whose counters are in range. EINVAL if it sets an undefined bit.
    pub fn new(model: &Model, events: &[Event], attributes: &[Attribute]) -> Result<Self> {
        let mut program = Self::at_reset(model);
        for event in events {
            program.selectors[usize::from(event.counter)] = event.number;
        }
        for (known, register) in model.attributes.iter().zip(&mut program.attributes) {
            let given = attributes.iter().find(|it| it.name.trimmed() == known.name.as_bytes());
            *register = given.map_or(0, |attribute| attribute.value);
            if *register & !known.defined_bits != 0 {
                return Err(Errno::INVAL);
            }
        }
        Ok(program)
    }
}

/// The registers of all of a source's units.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Counters {
    program: Program,
    /// By unit, then by counter.
    biases: Vec<Vec<u64>>,
}

impl Counters {
    pub fn new(meter: &Meter) -> Self {
        let model = meter.model();
        let biases = vec![vec![0; model.counters]; meter.units()];
        Self { program: Program::at_reset(model), biases }
    }

    pub fn load(&mut self, meter: &Meter, program: Program) {
        let old = std::mem::replace(&mut self.program, program);
        for (unit, biases) in self.biases.iter_mut().enumerate() {
            for (counter, bias) in biases.iter_mut().enumerate() {
                // The fixed counters go on as they are.
                if counter >= meter.model().fixed_events.len() {
                    let total = |program: &Program| {
                        meter.total(unit, program.selectors[counter], &program.attributes)
                    };
                    *bias = bias.wrapping_add(total(&old)).wrapping_sub(total(&self.program));
                }
            }
        }
    }

    /// The values of `unit`'s registers, in the order of [`register_names`].
    pub fn sample(&self, meter: &Meter, unit: usize) -> Option<Vec<u64>> {
        let (model, Program { selectors, attributes }) = (meter.model(), &self.program);
        let enables = selectors.iter().rfold(0, |bits, &it| bits << 1 | u64::from(it != NO_EVENT));
        let packed = selectors[model.fixed_events.len()..]
            .chunks(model.selectors_per_register)
            .map(|group| group.iter().rfold(0, |bits, event| bits << SELECTOR_BITS | event));
        let counts = (unit < self.biases.len()).then(|| self.counts(meter, unit))?;
        let controls = [enables].into_iter().chain(packed).chain(attributes.iter().copied());
        Some(controls.chain(counts).collect())
    }

    fn counts(&self, meter: &Meter, unit: usize) -> impl Iterator<Item = u64> {
        let Program { selectors, attributes } = &self.program;
        (selectors.iter().zip(&self.biases[unit]))
            .map(move |(&event, bias)| meter.total(unit, event, attributes).wrapping_add(*bias))
    }

    /// Every counter's value: by unit, then by counter.
    pub fn values(&self, meter: &Meter) -> Vec<u64> {
        (0..self.biases.len()).flat_map(|unit| self.counts(meter, unit)).collect()
    }

    /// Has the counters go on from `values`, wherever the meter's totals stand.
    pub fn set_values(&mut self, meter: &Meter, values: &[u64]) -> Result {
        let present = self.values(meter);
        if present.len() != values.len() {
            return Err(Errno::RANGE);
        }
        for ((bias, old), new) in self.biases.iter_mut().flatten().zip(present).zip(values) {
            *bias = bias.wrapping_add(*new).wrapping_sub(old);
        }
        Ok(())
    }
}

fn register_names(model: &Model) -> Vec<String> {
    let prefix = model.prefix;
    let selectors = model.counters - model.fixed_events.len();
    let mut names = vec![format!("{prefix}CR0")];
    let selector_registers = 0..selectors.div_ceil(model.selectors_per_register);
    names.extend(selector_registers.map(|number| format!("{prefix}ESR{number}")));
    names.extend(model.attributes.iter().map(|attribute| attribute.name.to_owned()));
    names.extend((0..model.counters).map(|number| format!("{prefix}C{number}")));
    names
}

pub fn describe(meter: &Meter) -> Description {
    let model = meter.model();
    let registers = register_names(model);
    let layout = Layout {
        counter_count: model.counters as u16,
        fixed_offset: 0,
        fixed_count: model.fixed_events.len() as u16,
        unit_count: meter.units() as u16,
        register_count: registers.len() as u16,
        attribute_count: model.attributes.len() as u16,
    };
    let name = |text: &str| Name::new(text).expect("the models' names are short");
    let mut description = Description { layout, ..Description::default() };
    for (slot, register) in description.registers.iter_mut().zip(&registers) {
        *slot = name(register);
    }
    for (slot, attribute) in description.attributes.iter_mut().zip(model.attributes) {
        *slot = name(attribute.name);
    }
    description
}
