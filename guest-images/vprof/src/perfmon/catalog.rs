//! The names that the tool gives to perfmon's sources and events.

use abi::perfmon::*;

pub struct SourceInfo {
    pub name: &'static str,
    /// Those of the fixed counters come first, in their order.
    pub events: &'static [EventInfo],
}

pub struct EventInfo {
    pub name: &'static str,
    pub number: u64,
    pub meaning: &'static str,
}

const fn event(name: &'static str, number: u64, meaning: &'static str) -> EventInfo {
    EventInfo { name, number, meaning }
}

pub const SOURCES: [SourceInfo; 2] = [
    SourceInfo {
        name: "core",
        events: &[
            event("run-time", CORE_RUN_TIME, "nanoseconds in which the vCPU was not halted"),
            event("instructions", CORE_INSTRUCTIONS, "instructions retired in the engine"),
            event("branches", CORE_BRANCHES, "branch instructions retired in the engine"),
            event("engine-time", CORE_ENGINE_TIME, "nanoseconds of run time in the engine"),
            event("exits", CORE_EXITS, "port, MMIO and machine MSR accesses, and halts"),
            event("kvm-exits", CORE_KVM_EXITS, "returns from KVM_RUN"),
            event("interrupts", CORE_INTERRUPTS, "maskable interrupts taken"),
            event("halts", CORE_HALTS, "halts"),
            event("nmis", CORE_NMIS, "NMIs taken"),
        ],
    },
    SourceInfo {
        name: "uncore",
        events: &[
            event("port-accesses", UNCORE_PORT_ACCESSES, "port reads and writes"),
            event("mmio-accesses", UNCORE_MMIO_ACCESSES, "reads and writes of device memory"),
            event("dma-write-bytes", UNCORE_DMA_WRITE_BYTES, "bytes that devices wrote to RAM"),
            event("device-interrupts", UNCORE_DEVICE_INTERRUPTS, "MSI-X messages"),
            event("profiler-commands", UNCORE_PROFILER_COMMANDS, "commands to profiler devices"),
            event("gpu-dispatches", UNCORE_GPU_DISPATCHES, "dispatches that the GPU began"),
            event("gpu-instructions", UNCORE_GPU_INSTRUCTIONS, "wave instructions executed"),
            event("gpu-read-bytes", UNCORE_GPU_READ_BYTES, "bytes that GPU kernels read"),
            event("gpu-write-bytes", UNCORE_GPU_WRITE_BYTES, "bytes that GPU kernels wrote"),
        ],
    },
];

/// For clap: the event called `name`, of whichever source.
pub fn find_event(name: &str) -> Result<&'static EventInfo, &'static str> {
    let mut events = SOURCES.iter().flat_map(|source| source.events);
    events.find(|event| event.name == name).ok_or("no such event; `vprof perfmon list` names them")
}
