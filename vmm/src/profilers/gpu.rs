//! `--device gpu-profiler`: gives the GPU its policy and its thread.

use anyhow::{Context, Result};
use devices::gpu::{GpuProfiler, Policy};

use super::options::{DeviceConfig, Kind};
use crate::machine::Machine;

pub const KIND: Kind =
    Kind { name: "gpu-profiler", permissions: &["pc-sampling", "device-scope"], plug_in };

fn plug_in(machine: &mut Machine, config: &DeviceConfig) -> Result<()> {
    let policy = Policy {
        pc_sampling: config.allows("pc-sampling"),
        device_scope: config.allows("device-scope"),
    };
    let mut worker = None;
    super::add_function(machine, 1, |bus| {
        // A process runs one VM, so its ID tells this VM from any other on the host.
        let (device, its_worker) = GpuProfiler::new(std::process::id(), policy, bus);
        worker = Some(its_worker);
        device
    })?;
    worker.expect("the device has been built").spawn().context("cannot start the GPU's thread")
}
