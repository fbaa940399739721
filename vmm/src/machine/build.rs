//! Builds a machine from its specification.

use std::sync::Arc;

use anyhow::{Context, Result};
use cpuid::CpuModel;
use devices::GuestRam;
use executor::{Calibration, Clock};
use vm_memory::GuestAddress;

use super::{Blueprint, Machine, Start};
use crate::accel::{self, Accelerator};
use crate::board::Board;
use crate::boot::{self, Boot, Guest};
use crate::host::console::Spool;
use crate::layout;
use crate::spec::{MachineSpec, MemorySize};
use crate::stats::StatsOutput;
use crate::vcpu::Pauser;

/// What a machine takes from this host.
pub(super) struct Resources {
    pub ram: GuestRam,
    pub clock: Clock,
    accelerator: Accelerator,
    choice: Option<String>,
}

impl Resources {
    pub fn new(
        ram: GuestRam,
        clock: Clock,
        accelerator: Accelerator,
        choice: Option<String>,
    ) -> Self {
        let clock =
            if accelerator.lacks_hardware_support() { clock.without_offset() } else { clock };
        choice.iter().for_each(|choice| log::info!("{choice}"));
        Self { ram, clock, accelerator, choice }
    }
}

impl Machine {
    /// Builds the machine and loads the guest.
    pub fn new(spec: MachineSpec, boot: &Boot) -> Result<Self> {
        let calibration = Calibration::start();
        let ram = allocate_ram(spec.memory)?;
        let loaded = boot::load(boot, &spec, &ram)?;
        let guest = Guest::of(&boot.kernel);
        let (accelerator, choice) = accel::select(&spec, guest, &|_| Ok(()), &ram)?;
        let resources = Resources::new(ram, calibration.finish(), accelerator, choice);
        let (tsc_khz, features) = (resources.clock.khz(), resources.accelerator.features());
        let model = CpuModel::new(spec.vpmu.model, spec.cpus, tsc_khz, features);
        let blueprint = Blueprint {
            guest,
            panic_signal: loaded.panic_signal,
            pmu: *model.pmu(),
            cpuid: spec.cpuid.table(&model)?.into(),
            arch_capabilities: resources.accelerator.arch_capabilities(),
            tsc_khz,
            spec,
        };
        Self::assemble(blueprint, resources, Start::Boot(loaded.entry.into()))
    }

    /// Builds the board, as it is at power-on.
    pub(super) fn assemble(
        blueprint: Blueprint,
        resources: Resources,
        start: Start,
    ) -> Result<Self> {
        let Resources { ram, clock, accelerator, choice } = resources;
        let Blueprint { spec, pmu, cpuid, panic_signal, .. } = &blueprint;
        let MachineSpec { cpus, memory, .. } = *spec;
        log::info!("{cpus} vCPUs at {} kHz, {memory} of RAM, vPMU {pmu}", clock.khz());
        let spool = Spool::default();
        let board = Board::new(spec, cpuid, *panic_signal, ram, clock, spool.clone())?;
        Ok(Self {
            blueprint: Arc::new(blueprint),
            pauser: Pauser::new(&board),
            board,
            accelerator: accelerator.into(),
            choice,
            stats_output: StatsOutput::default(),
            start,
            spool,
            timeout: None,
            signal_handler: None,
            observers: (0..cpus).map(|_| Vec::new()).collect(),
        })
    }
}

pub(super) fn allocate_ram(memory: MemorySize) -> Result<GuestRam> {
    let ranges: Vec<_> = layout::ram_ranges(memory)
        .map(|range| (GuestAddress(range.start), (range.end - range.start) as usize))
        .collect();
    devices::allocate_ram(&ranges)
        .with_context(|| format!("this host cannot map {memory} of guest RAM; lower --memory"))
}
