//! `--device sampler`: feeds the device each vCPU's state, at the interval that the guest has set.

use std::time::Duration;

use abi::sampler::{BasicEntry, DiagnosticEntry, MODE_64_BIT, MODE_INTERRUPTS, MODE_PAGING};
use anyhow::Result;
use devices::sampler::{Policy, Producer, Sampler};
use engine::Cpu;
use engine::bits::{cr0, rflags, seg};
use executor::Clock;

use super::options::{DeviceConfig, Kind};
use crate::machine::Machine;
use crate::vcpu::{Observer, Tick};

pub const KIND: Kind = Kind { name: "sampler", permissions: &["basic", "diagnostic"], plug_in };

fn plug_in(machine: &mut Machine, config: &DeviceConfig) -> Result<()> {
    let policy = Policy {
        allows_basic: config.allows("basic"),
        allows_diagnostic: config.allows("diagnostic"),
    };
    let (clock, requester) = (machine.clock(), machine.exit_requester());
    let (vcpus, mut producers) = (machine.activity().len().try_into()?, Vec::new());
    super::add_function(machine, vcpus, |bus| {
        let sampler =
            Sampler::new(bus, policy, clock.khz(), move |vcpu| requester.request_exit(vcpu));
        producers = sampler.producers();
        sampler
    })?;
    machine.add_observer(|index| Feeder { producer: producers[index].clone(), clock });
    Ok(())
}

struct Feeder {
    producer: Producer,
    clock: Clock,
}

impl Observer for Feeder {
    fn interval(&mut self) -> Option<Duration> {
        self.producer.interval()
    }

    fn sample(&mut self, cpu: &Cpu, tick: Tick) -> usize {
        let state = &cpu.state;
        let bit = |is_set: bool, bit: u8| if is_set { bit } else { 0 };
        let basic = BasicEntry {
            cpl: state.cpl(),
            mode: bit(state.cr0 & cr0::PG != 0, MODE_PAGING)
                | bit(state.is_64_bit(), MODE_64_BIT)
                | bit(state.rflags & rflags::IF != 0, MODE_INTERRUPTS),
            address: state.linear_rip(),
            timestamp: self.clock.now(),
            ..BasicEntry::default()
        };
        let diagnostic = DiagnosticEntry {
            cs: state.segments[seg::CS].selector,
            rflags: state.rflags,
            cr2: state.cr2,
            cr3: state.cr3,
            gpr: state.gpr,
            ..DiagnosticEntry::default()
        };
        self.producer.sample(tick.elapsed, basic, diagnostic);
        // The guest's sampler has no use for branches.
        0
    }
}
