//! `--device perfmon`: gives the device the machine's totals, and keeps each vCPU's up to date.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use devices::perfmon::{Activity, Perfmon, Policy, Total};
use engine::Cpu;
use executor::Clock;
use handover::Stats;

use super::options::{DeviceConfig, Kind};
use crate::machine::Machine;
use crate::vcpu::{Observer, Tick};

pub const KIND: Kind = Kind { name: "perfmon", permissions: &["attributes"], plug_in };

fn plug_in(machine: &mut Machine, config: &DeviceConfig) -> Result<()> {
    let policy = Policy { allows_attributes: config.allows("attributes") };
    let (vcpus, clock, requester) = (machine.activity(), machine.clock(), machine.exit_requester());
    machine.add_observer(|index| Publisher { vcpus: vcpus.clone(), index, clock });
    super::add_function(machine, 1, |bus| {
        Perfmon::new(policy, vcpus, bus.traffic, move |vcpu| requester.request_exit(vcpu))
    })
}

/// Copies out the totals that the executors keep, whenever they give the vCPU back.
struct Publisher {
    vcpus: Arc<[Activity]>,
    index: usize,
    clock: Clock,
}

impl Observer for Publisher {
    fn interval(&mut self) -> Option<Duration> {
        None
    }

    /// It asks for no samples, so this is never called.
    fn sample(&mut self, _cpu: &Cpu, _tick: Tick) -> usize {
        0
    }

    fn observe(&mut self, cpu: &Cpu, stats: &Stats) {
        let nanoseconds =
            |ticks: u64| (u128::from(ticks) * 1_000_000 / u128::from(self.clock.host_khz())) as u64;
        let run_ticks = stats.engine_ticks + stats.native_ticks + stats.switch_ticks;
        for (total, value) in [
            (Total::RunTime, nanoseconds(run_ticks)),
            (Total::EngineTime, nanoseconds(stats.engine_ticks)),
            (Total::Instructions, cpu.instructions()),
            (Total::Branches, cpu.engine.branches()),
            (Total::KvmExits, stats.exits.total()),
            (Total::Halts, cpu.engine.totals.halts + stats.exits.halt),
        ] {
            self.vcpus[self.index].publish(total, value);
        }
    }
}
