//! The machine's totals of device traffic, which perfmon's uncore source counts from.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::{Msi, MsiSink};

/// A kind of traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// Port reads.
    PortReads,
    /// Port writes.
    PortWrites,
    /// Reads of device memory, the local APICs' aside.
    MmioReads,
    /// Writes to it.
    MmioWrites,
    /// Bytes that devices wrote to guest RAM.
    DmaWriteBytes,
    /// MSI-X messages.
    DeviceInterrupts,
    /// Commands given to the profiler devices.
    ProfilerCommands,
    /// Dispatches that the GPU began.
    GpuDispatches,
    /// Wave instructions that it executed.
    GpuInstructions,
    /// Bytes that its kernels read from buffers.
    GpuReadBytes,
    /// Bytes that they wrote to buffers.
    GpuWriteBytes,
}

const FLOWS: usize = Flow::GpuWriteBytes as usize + 1;

/// Running totals that any thread can add to.
#[derive(Debug, Default)]
pub struct Traffic([AtomicU64; FLOWS]);

impl Traffic {
    /// Counts `amount` more of `flow`.
    pub fn add(&self, flow: Flow, amount: u64) {
        self.0[flow as usize].fetch_add(amount, Ordering::Relaxed);
    }

    /// How much of `flow` there has been.
    pub fn total(&self, flow: Flow) -> u64 {
        self.0[flow as usize].load(Ordering::Relaxed)
    }
}

/// Counts the messages on their way to `sink`.
pub struct CountingSink {
    /// Where they go.
    pub sink: Arc<dyn MsiSink>,
    /// Where they are counted.
    pub traffic: Arc<Traffic>,
}

impl MsiSink for CountingSink {
    fn send(&self, message: Msi) {
        self.traffic.add(Flow::DeviceInterrupts, 1);
        self.sink.send(message);
    }
}
