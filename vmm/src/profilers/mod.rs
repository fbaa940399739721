//! `--device`: joins the profiler devices to a machine, and supplies their guest side.

pub mod driver;
mod gpu;
pub mod guest_tools;
pub mod options;
mod perfmon;
mod sampler;

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use devices::mailbox::{Bus, MailboxDevice, MailboxPci, Socket};

use self::options::{DeviceConfig, Kind};
use crate::machine::Machine;
use crate::spec::ProfilerSpec;

const KINDS: &[Kind] = &[gpu::KIND, perfmon::KIND, sampler::KIND];

/// Adds each of `devices` to `machine`.
pub fn plug_in(machine: &mut Machine, devices: &[ProfilerSpec]) -> Result<()> {
    for (position, device) in devices.iter().enumerate() {
        let device = DeviceConfig::from_spec(device).map_err(anyhow::Error::msg)?;
        let name = device.kind.name;
        ensure!(
            devices[..position].iter().all(|earlier| earlier.name != name),
            "--device {name} is given twice, and a machine has at most one; keep one"
        );
        (device.kind.plug_in)(machine, &device)
            .with_context(|| format!("cannot add --device {name}"))?;
    }
    Ok(())
}

/// Puts the device that `build` makes on the PCI bus, with `vectors` MSI-X vectors.
fn add_function<D: MailboxDevice + 'static>(
    machine: &mut Machine,
    vectors: u16,
    build: impl FnOnce(Bus) -> D,
) -> Result<()> {
    let traffic = machine.traffic();
    let socket = Socket { ram: machine.ram(), sink: machine.msi_sink(), traffic };
    let function = MailboxPci::new(socket, vectors, build);
    machine.add_pci_device(Arc::new(Mutex::new(function))).map(drop)
}
