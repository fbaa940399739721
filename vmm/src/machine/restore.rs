//! Builds a machine from a snapshot, which is trusted no more than a guest is.

use std::io::{BufRead, Seek};

use anyhow::{Context, Result, anyhow, ensure};
use cpuid::SpeculationControls;
use devices::GuestRam;
use devices::ioapic::EdgeLine;
use devices::serial::{self, Serial};
use executor::Calibration;
use snapshot::{Reader, Sections};
use sync::lock;
use vm_memory::{Bytes, GuestAddress};

use super::build::Resources;
use super::save::ClockState;
use super::{Blueprint, Machine, Start};
use crate::accel;
use crate::board::Generation;
use crate::boot::Guest;
use crate::spec::MachineSpec;
use crate::vcpu::Restored;

impl Machine {
    /// The machine in `file`, ready to run on. `local` gives what belongs to this host, and
    /// `attach` plugs in the devices of the machine's [`spec`](Self::spec), which then get their state.
    pub fn restore<T>(
        local: MachineSpec,
        mut file: impl BufRead + Seek,
        attach: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<(Self, T)> {
        let calibration = Calibration::start();
        // A damaged file is refused before it has taken any memory.
        snapshot::verify(&mut file)?;
        let mut reader = Reader::new(file)?;
        let mut sections = Sections::from(reader.state()?);
        let blueprint = Blueprint::restore(&mut sections, local)?;
        let ClockState { tsc } = sections.decode()?;
        let read_vcpu = |index| {
            let (msrs, speculation) = (blueprint.msrs(), blueprint.speculation());
            Restored::read(&mut sections, &blueprint.cpuid, &blueprint.pmu, msrs, speculation)
                .with_context(|| format!("in vCPU {index}"))
        };
        let vcpus = (0..blueprint.spec.cpus).map(read_vcpu).collect::<Result<_>>()?;

        let resources = Resources::for_saved(&blueprint, calibration)?;
        load_ram(&resources.ram, &mut reader)?;
        resources.clock.set(tsc);
        let jump =
            if resources.clock.can_stop() { 0 } else { resources.clock.now().wrapping_sub(tsc) };
        let mut machine = Self::assemble(blueprint, resources, Start::Resume { tsc, vcpus })?;
        let attached = attach(&mut machine)?;
        machine.restore_devices(&mut sections, jump as i64)?;
        sections.finish()?;
        Ok((machine, attached))
    }

    /// Leaves the PCI devices paused, until the machine runs.
    fn restore_devices(&self, sections: &mut Sections, jump: i64) -> Result<()> {
        let board = &self.board;
        // The UART repeats an interrupt that is outstanding. The I/O APIC is still masked, and so
        // does not: if that interrupt has yet to be taken, it is in a local APIC's state.
        let line = EdgeLine::new(board.ioapic.clone(), serial::IRQ);
        let (output, saved) = (Box::new(self.spool.clone()), sections.take("serial")?);
        *lock(&board.serial) = Serial::restore(&saved, output, move || line.pulse())?;
        board.ioapic.restore(&sections.take("ioapic")?)?;
        for cpu in 0..board.doorbells.len() {
            board.apics.apic(cpu).restore(&sections.take("apic")?, jump)?;
        }
        lock(&board.rtc).restore(&sections.take("rtc")?)?;
        lock(&board.fw_cfg).restore(&sections.take("fw-cfg")?)?;
        match sections.take_optional(Generation::SECTION) {
            Some(section) => board.generation.restore(&section)?,
            None if self.guest() == Guest::Linux => log::warn!(
                "this guest has no driver for a VM generation ID (CONFIG_VMGENID), or booted before \
                 Perfvisor had one, so each restore of it draws the same random numbers at first"
            ),
            None => {}
        }
        board.pci.pause();
        Ok(board.pci.restore(sections)?)
    }
}

impl Resources {
    /// Finds an executor that can keep every promise that the guest has had.
    fn for_saved(blueprint: &Blueprint, calibration: Calibration) -> Result<Self> {
        let clock = calibration.finish().at_rate(blueprint.tsc_khz);
        blueprint
            .require_features("this host", cpuid::Features::host_with_avx512())
            .map_err(|error| anyhow!("{error}; restore it on a host like the one that saved it"))?;
        let suits = |kvm: &kvm::HostKvm| {
            ensure!(
                !clock.is_scaled(),
                "the guest's TSC runs at {} kHz and this host's at {}, and only the engine scales it",
                clock.khz(),
                clock.host_khz()
            );
            blueprint.require_features("this host's KVM", kvm.features)?;
            let layout = blueprint.cpuid.avx512_layout();
            ensure!(
                layout.is_none() || layout == kvm.features.avx512_layout(),
                "the guest's XSAVE areas are laid out for another vendor, and only the engine follows that"
            );
            Ok(())
        };
        let choice = accel::select(&blueprint.spec, blueprint.guest, &suits)?;
        let was_shown_its_host = blueprint.microcode.is_some();
        let defences = choice.accelerator.defences(was_shown_its_host);
        if was_shown_its_host && !defences.host_is_shown_by(&blueprint.cpuid) {
            log::warn!(
                "the guest's work-arounds, and what it reports of CPU flaws, are for the processor \
                 that it booted on, and it is not given such a one here"
            );
        }
        let idle = SpeculationControls::shown_by(&blueprint.cpuid).without(defences.controls);
        if !idle.is_empty() {
            log::warn!(
                "the guest's speculation controls ({idle}) have no effect here, though it may \
                 report mitigations that use them"
            );
        }
        let exposures = defences.exposures(blueprint.arch_capabilities);
        if exposures != 0 && choice.accelerator.is_kvm() {
            log::warn!(
                "the guest was told that it needs no mitigation for some CPU flaws \
                 (IA32_ARCH_CAPABILITIES bits {exposures:#x}), and this host's KVM does not say so"
            );
        }
        Ok(Self::new(choice, clock))
    }
}

fn load_ram(ram: &GuestRam, reader: &mut Reader<impl BufRead>) -> Result<()> {
    while let Some((address, bytes)) = reader.ram()? {
        ram.write_slice(bytes, GuestAddress(address))
            .map_err(|_| anyhow!("it has memory at {address:#x}, where its machine has none"))?;
    }
    Ok(())
}
