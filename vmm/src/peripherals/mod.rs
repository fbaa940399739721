//! `--disk`, `--net` and `--entropy`: joins the virtio devices of an ordinary VM to a machine.

mod options;

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use devices::virtio::block::{Block, Image};
use devices::virtio::net::{Mac, Net, open_tap};
use devices::virtio::{Device, Entropy, VirtioPci};

pub use self::options::PeripheralOptions;
use crate::machine::Machine;
use crate::spec::{DiskSpec, MachineSpec, NetSpec};

/// Adds the disks, then the network devices, then the entropy device.
pub fn plug_in(machine: &mut Machine, spec: &MachineSpec, disks_unchanged: bool) -> Result<()> {
    for (index, DiskSpec { path, is_read_only }) in spec.disks.iter().enumerate() {
        Image::open(path, *is_read_only)
            .map_err(anyhow::Error::from)
            .map(|image| Block::new(image, &format!("disk{index}")).vouched_for(disks_unchanged))
            .and_then(|disk| add_virtio(machine, disk))
            .with_context(|| format!("cannot use the disk {}", path.display()))?;
    }
    for net in &spec.nets {
        add_net(machine, net).with_context(|| format!("cannot use the tap {}", net.tap))?;
    }
    if spec.has_entropy {
        add_virtio(machine, Entropy).context("cannot add the entropy device")?;
    }
    Ok(())
}

fn add_net(machine: &mut Machine, spec: &NetSpec) -> Result<()> {
    let tap = open_tap(&spec.tap)?;
    let net = match spec.mac {
        Some(mac) => Net::new(tap, mac).with_fixed_mac(),
        None => Net::new(tap, Mac::random().context("cannot choose a MAC address")?),
    };
    add_virtio(machine, net)
}

/// Puts `device` in the next PCI slot.
pub fn add_virtio(machine: &mut Machine, device: impl Device) -> Result<()> {
    let function = VirtioPci::new(device, machine.ram(), machine.msi_sink())
        .context("cannot start a virtio device")?;
    machine.add_pci_device(Arc::new(Mutex::new(function))).map(drop)
}
