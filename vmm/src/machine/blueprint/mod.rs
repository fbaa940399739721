//! What a machine is, as opposed to the state that it is in: the first two sections of a snapshot.

mod state;
mod version_1;

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use cpuid::{CpuidTable, Feature, Features, Live, PmuModel, Registers, SpeculationControls};
use executor::Speculation;
use handover::Mode;
use snapshot::{Section, Sections};

use self::state::{CpuidState, DiskState, GuestState, MachineState, PmuState, ProfilerState};
use crate::boot::{Guest, PanicSignal};
use crate::spec::{MachineSpec, PmuConfig, parse_cpus};
use crate::vcpu::Msrs;

/// KVM takes 256 leaves.
const MOST_LEAVES: usize = 1024;

/// All that the guest has been told about its machine, which must stay true wherever it goes.
pub struct Blueprint {
    pub spec: MachineSpec,
    pub guest: Guest,
    pub panic_signal: PanicSignal,
    /// As the guest has it: a host without XSAVES takes that out of what `spec` asks for.
    pub pmu: PmuModel,
    pub cpuid: Arc<CpuidTable>,
    pub arch_capabilities: u64,
    /// The IA32_BIOS_SIGN_ID of the host that it booted on, if it was shown that host's processor.
    pub microcode: Option<u64>,
    pub tsc_khz: u32,
}

impl Blueprint {
    pub fn save(&self) -> Result<[Section; 2]> {
        let spec = &self.spec;
        let machine = MachineState {
            cpus: spec.cpus,
            memory_mib: spec.memory.bytes() >> 20,
            vpmu: PmuState::of(&self.pmu)?,
            is_exact: spec.vpmu.mode == Mode::Exact,
            devices: spec.profilers.iter().map(Into::into).collect(),
            disks: spec.disks.iter().map(Into::into).collect(),
            taps: spec.nets.iter().map(|net| net.tap.clone()).collect(),
            has_entropy: spec.has_entropy,
            guest: match self.guest {
                Guest::Builtin => GuestState::Builtin,
                Guest::Multiboot => GuestState::Multiboot,
                Guest::Linux => GuestState::Linux,
            },
            panics_by_warm_reset: self.panic_signal == PanicSignal::WarmReset,
            arch_capabilities: self.arch_capabilities,
            microcode: self.microcode,
            tsc_khz: self.tsc_khz,
        };
        let live = Live::at_reset(0);
        let leaves = self.cpuid.entries(&live).filter_map(|entry| {
            let (leaf, subleaf) = (entry.leaf, entry.subleaf.unwrap_or(0));
            let Registers { eax, ebx, ecx, edx } = self.cpuid.get(leaf, subleaf)?;
            Some([leaf, subleaf, eax, ebx, ecx, edx])
        });
        let overrides = spec.cpuid.overrides.iter().map(Into::into).collect();
        let cpuid = CpuidState { leaves: leaves.collect(), overrides };
        cpuid.check_size()?;
        Ok([Section::new(&machine), Section::new(&cpuid)])
    }

    /// The machine in `sections`. How it is run and what it may open come from `local`.
    pub fn restore(sections: &mut Sections, local: MachineSpec) -> Result<Self> {
        let machine = version_1::read_machine(&sections.take("machine")?)?;
        let cpuid = version_1::read_cpuid(&sections.take("cpuid")?)?;
        cpuid.check_size()?;
        check_attachments(&machine, &local)?;
        let pmu = machine.vpmu.model()?;
        let mode = if machine.is_exact { Mode::Exact } else { Mode::Sampled };
        let mut spec = MachineSpec {
            vpmu: PmuConfig { model: pmu, mode },
            cpus: check_as("--cpus", machine.cpus, parse_cpus)?,
            memory: check_as("--memory", machine.memory_mib, str::parse)?,
            has_entropy: machine.has_entropy,
            profilers: machine
                .devices
                .into_iter()
                .map(ProfilerState::spec)
                .collect::<Result<_>>()?,
            ..local
        };
        spec.cpuid.overrides =
            cpuid.overrides.into_iter().map(TryInto::try_into).collect::<Result<_>>()?;

        let mut table = CpuidTable::default();
        for [leaf, subleaf, eax, ebx, ecx, edx] in cpuid.leaves {
            table.insert(leaf, subleaf, Registers { eax, ebx, ecx, edx })?;
        }
        spec.cpuid.overrides.iter().for_each(|&change| table.apply(change));
        // This checks the rate as it does a host's.
        cpuid::CpuModel::new(pmu, spec.cpus, machine.tsc_khz, Features::baseline()).table()?;
        Ok(Self {
            spec,
            guest: match machine.guest {
                GuestState::Builtin => Guest::Builtin,
                GuestState::Multiboot => Guest::Multiboot,
                GuestState::Linux => Guest::Linux,
            },
            panic_signal: match machine.panics_by_warm_reset {
                true => PanicSignal::WarmReset,
                false => PanicSignal::None,
            },
            pmu,
            cpuid: table.into(),
            arch_capabilities: machine.arch_capabilities,
            microcode: machine.microcode,
            tsc_khz: machine.tsc_khz,
        })
    }

    /// A new vCPU's MSRs that only hold a value.
    pub fn msrs(&self) -> Msrs {
        Msrs::new(&self.pmu, self.arch_capabilities).of_processor(&self.cpuid, self.microcode)
    }

    /// A new vCPU's speculation controls.
    pub fn speculation(&self) -> Speculation {
        Speculation::new(SpeculationControls::shown_by(&self.cpuid), self.arch_capabilities)
    }

    /// Fails if the guest was shown a feature outside `offered`, which is what `who` has.
    pub fn require_features(&self, who: &str, offered: Features) -> Result<()> {
        let cpuid = |leaf, subleaf| self.cpuid.get(leaf, subleaf).unwrap_or_default();
        let is_lacking =
            |feature: &Feature| feature.is_reported_by(cpuid) && !offered.has(*feature);
        let lacking: Vec<_> =
            Feature::ALL.iter().copied().filter(is_lacking).map(Feature::name).collect();
        ensure!(
            lacking.is_empty(),
            "{who} lacks {}, which the guest was shown",
            lacking.join(", ")
        );
        Ok(())
    }
}

impl CpuidState {
    fn check_size(&self) -> Result<()> {
        let is_small = self.leaves.len().max(self.overrides.len()) <= MOST_LEAVES;
        ensure!(is_small, "the CPUID table has over {MOST_LEAVES} leaves or changes");
        Ok(())
    }
}

/// A snapshot opens nothing by itself: the user names a disk or a tap for each that it had.
fn check_attachments(saved: &MachineState, given: &MachineSpec) -> Result<()> {
    if (saved.disks.len(), saved.taps.len()) == (given.disks.len(), given.nets.len()) {
        return Ok(());
    }
    let disks = saved.disks.iter().map(|DiskState { name, is_read_only }| {
        format!("--disk {name}{}", if *is_read_only { ",ro" } else { "" })
    });
    let taps = saved.taps.iter().map(|tap| format!("--net tap={tap}"));
    let had: String =
        disks.chain(taps).collect::<Vec<_>>().join(" ").escape_debug().take(1000).collect();
    ensure!(!had.is_empty(), "its guest had no disk or network; leave out --disk and --net");
    Err(anyhow!("its guest had {had}; give those options again, with this host's names"))
}

/// Holds a saved value to the rule of the option that it came from.
fn check_as<T, E: ToString>(
    option: &str,
    value: impl ToString,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<T> {
    let text = value.to_string();
    ensure!(text.len() <= 200, "the saved value of {option} is too long");
    parse(&text)
        .map_err(|error| anyhow!(error.to_string()))
        .with_context(|| format!("it was saved with {option} {text:?}"))
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use cpuid::CpuModel;

    use super::*;
    use crate::cli::Cli;
    use crate::profilers::options::DeviceConfig;

    pub fn blueprint(arguments: &str) -> Blueprint {
        let spec = Cli::parse_from(arguments.split(' ')).machine.spec();
        let model = CpuModel::new(spec.vpmu.model, spec.cpus, 2_000_000, Features::all());
        Blueprint {
            guest: Guest::Linux,
            panic_signal: PanicSignal::WarmReset,
            pmu: *model.pmu(),
            cpuid: spec.cpuid.table(&model).unwrap().into(),
            arch_capabilities: 1,
            microcode: None,
            tsc_khz: 2_000_000,
            spec,
        }
    }

    #[test]
    fn the_machine_comes_back_without_its_options() {
        let saved = blueprint(
            "perfvisor --cpus 3 --memory 5G --vpmu lbr,depth=8,mode=exact,model=sapphirerapids \
             --device sampler,basic=off --cpuid 0xd.1:ebx=4096 --cpuid 0x30:eax=7 --allow-inconsistent",
        );
        let sections = saved.save().unwrap();
        let local = blueprint("perfvisor").spec;
        let restored = Blueprint::restore(&mut sections.to_vec().into(), local).unwrap();
        assert_eq!(restored.cpuid, saved.cpuid);
        assert_eq!(restored.pmu, saved.pmu);
        assert!(!DeviceConfig::from_spec(&restored.spec.profilers[0]).unwrap().allows("basic"));
        assert_eq!(restored.save().unwrap(), sections);
    }

    #[test]
    fn each_missing_feature_is_named() {
        let (saved, all) = (blueprint("perfvisor"), Features::all());
        saved.require_features("this host", all).unwrap();
        let older = all.without(Feature::Fma).without(Feature::Sha);
        let error = saved.require_features("this host", older).unwrap_err();
        assert_eq!(error.to_string(), "this host lacks FMA, SHA, which the guest was shown");
    }
}
