//! Shows the profiler the machine's RAM and its vCPUs' registers.

use std::ops::Range;
use std::time::Duration;

use devices::GuestRam;
use engine::Cpu;
use engine::bits::gpr::{RBP, RSP};
use engine::bits::{cr0, seg};
use profile::{Memory, Paging, Registers, Sampler};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use crate::vcpu::{Observer, Tick};

pub struct Ram(pub GuestRam);

impl Memory for Ram {
    fn read(&self, address: u64, data: &mut [u8]) -> bool {
        let slice = self.0.get_slice(GuestAddress(address), data.len());
        slice.is_ok_and(|slice| slice.read_slice(data, 0).is_ok())
    }

    fn ranges(&self) -> Vec<Range<u64>> {
        let starts = self.0.iter().map(|region| (region.start_addr().0, region.len()));
        starts.map(|(start, length)| start..start + length).collect()
    }
}

pub struct SamplerObserver(pub Sampler);

impl Observer for SamplerObserver {
    fn interval(&mut self) -> Option<Duration> {
        self.0.interval()
    }

    fn sample(&mut self, cpu: &Cpu, tick: Tick) -> usize {
        self.0.sample(&registers(cpu), tick.elapsed, tick.interruption)
    }

    fn branches(&mut self, cpu: &Cpu, took: Duration) {
        self.0.branches(&registers(cpu), cpu.engine.tap.branches(), took);
    }
}

fn registers(cpu: &Cpu) -> Registers {
    let state = &cpu.state;
    let paging = match state.cr0 & cr0::PG {
        0 => Paging::Off,
        _ if state.long_mode() => Paging::FourLevel,
        _ => Paging::Legacy,
    };
    let mut gpr = state.gpr;
    for pointer in [RSP, RBP] {
        gpr[pointer] = state.linear(seg::SS, gpr[pointer]);
    }
    Registers {
        rip: state.linear_rip(),
        gpr,
        tss: state.tr.base,
        cr3: state.cr3,
        paging,
        ring: state.ring(),
        is_64_bit: state.is_64_bit(),
    }
}
