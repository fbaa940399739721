//! Builds a machine from its specification.

use std::sync::Arc;

use anyhow::Result;
use cpuid::CpuModel;
use devices::GuestRam;
use executor::{Calibration, Clock};

use super::{Blueprint, Machine, Start};
use crate::accel::{self, Accelerator, Choice};
use crate::board::Board;
use crate::boot::{self, Boot, Guest};
use crate::host::console::Spool;
use crate::spec::MachineSpec;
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
    pub fn new(Choice { accelerator, ram, reason: choice }: Choice, clock: Clock) -> Self {
        let clock =
            if accelerator.lacks_hardware_support() { clock.without_offset() } else { clock };
        choice.iter().for_each(|choice| log::info!("{choice}"));
        Self { ram, clock, accelerator, choice }
    }
}

impl Machine {
    /// Builds the machine and loads the guest.
    pub fn new(spec: MachineSpec, boot: &mut Boot) -> Result<Self> {
        let calibration = Calibration::start();
        let guest = Guest::of(&boot.kernel);
        let choice = accel::select(&spec, guest, &|_| Ok(()))?;
        let is_linux = guest == Guest::Linux;
        let mut defences = choice.accelerator.defences(is_linux && !spec.vpmu.model.has_counters());
        if defences.shows_amd() && !boot.kernel.can_be_told_tsc_rate() {
            defences = choice.accelerator.defences(false);
        }
        if is_linux && !choice.accelerator.runs_kernel() {
            boot.cmdline = boot::without_idle_mitigations(&boot.cmdline);
        }
        let (loaded, clock) = if defences.shows_amd() {
            // Linux reads the TSC's rate from CPUID only on Intel's processors, and may have been
            // built without KVM's clock.
            let clock = calibration.finish();
            boot.cmdline = format!("tsc_early_khz={} {}", clock.khz(), boot.cmdline);
            (boot::load(boot, &spec, &choice.ram)?, clock)
        } else {
            if is_linux && choice.accelerator.is_on_amd() {
                // With no vDSO a 32-bit program uses INT 0x80. KVM would have to emulate its SYSENTER.
                boot.cmdline = format!("vdso32=0 {}", boot.cmdline);
            }
            (boot::load(boot, &spec, &choice.ram)?, calibration.finish())
        };
        let resources = Resources::new(choice, clock);
        let (tsc_khz, features) =
            (resources.clock.khz(), spec.offer(resources.accelerator.features()));
        let model = CpuModel::new(spec.vpmu.model, spec.cpus, tsc_khz, features)
            .with_speculation_controls(defences.controls)
            .with_identity(defences.host.map(|host| host.identity));
        let cpuid = spec.cpuid.table(&model)?;
        let blueprint = Blueprint {
            guest,
            panic_signal: loaded.panic_signal,
            pmu: *model.pmu(),
            arch_capabilities: defences.capabilities_with(&cpuid),
            microcode: defences.host.map(|host| host.microcode),
            cpuid: cpuid.into(),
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
        accelerator.enforce(&blueprint.speculation())?;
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
