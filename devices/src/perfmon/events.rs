//! What each source has, and which of the machine's totals each of its events stands for.

use std::sync::Arc;

use abi::perfmon::*;

use super::{Activity, Total};
use crate::traffic::{Flow, Traffic};

/// The constant facts of a source.
pub struct Model {
    /// What its register names start with.
    pub prefix: &'static str,
    pub counters: usize,
    /// The events of the first counters, which cannot be changed.
    pub fixed_events: &'static [u64],
    /// Events are numbered from 1 up to this.
    pub last_event: u64,
    pub selectors_per_register: usize,
    pub attributes: &'static [AttributeModel],
}

pub struct AttributeModel {
    pub name: &'static str,
    pub defined_bits: u64,
}

const CORE: Model = Model {
    prefix: "PM",
    counters: 10,
    fixed_events: &[CORE_RUN_TIME, CORE_INSTRUCTIONS],
    last_event: CORE_NMIS,
    selectors_per_register: 4,
    attributes: &[
        AttributeModel {
            name: "PMCR2",
            defined_bits: PMCR2_NO_PORT | PMCR2_NO_MMIO | PMCR2_NO_MSR | PMCR2_NO_HALT,
        },
        // A vector in the low byte, and above it the bits of that vector which must match.
        AttributeModel { name: "OPMAT0", defined_bits: 0xFFFF },
    ],
};

const UNCORE: Model = Model {
    prefix: "UPM",
    counters: 16,
    fixed_events: &[],
    last_event: UNCORE_GPU_WRITE_BYTES,
    selectors_per_register: 8,
    attributes: &[AttributeModel {
        name: "UPMECM0",
        defined_bits: UPMECM0_NO_READ | UPMECM0_NO_WRITE,
    }],
};

/// The totals behind a source.
pub enum Meter {
    Core(Arc<[Activity]>),
    Uncore(Arc<Traffic>),
}

impl Meter {
    pub fn model(&self) -> &'static Model {
        match self {
            Self::Core(_) => &CORE,
            Self::Uncore(_) => &UNCORE,
        }
    }

    pub fn units(&self) -> usize {
        match self {
            Self::Core(vcpus) => vcpus.len(),
            Self::Uncore(_) => 1,
        }
    }

    /// How often `event` has happened in `unit`, as `attributes`, in the model's order, filter it.
    pub fn total(&self, unit: usize, event: u64, attributes: &[u64]) -> u64 {
        match self {
            Self::Core(vcpus) => core_total(&vcpus[unit], event, attributes[0], attributes[1]),
            Self::Uncore(traffic) => uncore_total(traffic, event, attributes[0]),
        }
    }
}

fn core_total(vcpu: &Activity, event: u64, pmcr2: u64, opmat0: u64) -> u64 {
    match event {
        CORE_RUN_TIME => vcpu.total(Total::RunTime),
        CORE_INSTRUCTIONS => vcpu.total(Total::Instructions),
        CORE_BRANCHES => vcpu.total(Total::Branches),
        CORE_ENGINE_TIME => vcpu.total(Total::EngineTime),
        CORE_EXITS => sum_except(
            pmcr2,
            [
                (PMCR2_NO_PORT, vcpu.total(Total::PortAccesses)),
                (PMCR2_NO_MMIO, vcpu.total(Total::MmioAccesses)),
                (PMCR2_NO_MSR, vcpu.total(Total::MsrAccesses)),
                (PMCR2_NO_HALT, vcpu.total(Total::Halts)),
            ],
        ),
        CORE_KVM_EXITS => vcpu.total(Total::KvmExits),
        CORE_INTERRUPTS => {
            let [wanted, mask, ..] = opmat0.to_le_bytes();
            let matching = (0..=u8::MAX).filter(|vector| (vector ^ wanted) & mask == 0);
            matching.map(|vector| vcpu.interrupts(vector)).fold(0, u64::wrapping_add)
        }
        CORE_HALTS => vcpu.total(Total::Halts),
        CORE_NMIS => vcpu.total(Total::Nmis),
        // The selector of a counter that is off.
        _ => 0,
    }
}

fn uncore_total(traffic: &Traffic, event: u64, upmecm0: u64) -> u64 {
    let accesses = |reads, writes| {
        let (reads, writes) = (traffic.total(reads), traffic.total(writes));
        sum_except(upmecm0, [(UPMECM0_NO_READ, reads), (UPMECM0_NO_WRITE, writes)])
    };
    match event {
        UNCORE_PORT_ACCESSES => accesses(Flow::PortReads, Flow::PortWrites),
        UNCORE_MMIO_ACCESSES => accesses(Flow::MmioReads, Flow::MmioWrites),
        UNCORE_DMA_WRITE_BYTES => traffic.total(Flow::DmaWriteBytes),
        UNCORE_DEVICE_INTERRUPTS => traffic.total(Flow::DeviceInterrupts),
        UNCORE_PROFILER_COMMANDS => traffic.total(Flow::ProfilerCommands),
        UNCORE_GPU_DISPATCHES => traffic.total(Flow::GpuDispatches),
        UNCORE_GPU_INSTRUCTIONS => traffic.total(Flow::GpuInstructions),
        UNCORE_GPU_READ_BYTES => traffic.total(Flow::GpuReadBytes),
        UNCORE_GPU_WRITE_BYTES => traffic.total(Flow::GpuWriteBytes),
        _ => 0,
    }
}

/// The sum of the `(bit, total)` parts whose bit is clear in `excluded`.
fn sum_except<const N: usize>(excluded: u64, parts: [(u64, u64); N]) -> u64 {
    let included = parts.into_iter().filter(|(bit, _)| excluded & bit == 0);
    included.map(|(_, total)| total).fold(0, u64::wrapping_add)
}
