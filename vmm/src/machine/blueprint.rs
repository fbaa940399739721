//! What a machine is, as opposed to the state that it is in: the first two sections of a snapshot.

use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use cpuid::{CpuidTable, Feature, Features, Live, PmuModel, Registers};
use serde::{Deserialize, Serialize};
use snapshot::{Section, Sections, State};

use crate::boot::{Guest, PanicSignal};
use crate::config::{MachineConfig, PmuConfig, parse_cpus};
use crate::handover::Mode;

/// KVM takes 256 leaves.
const MOST_LEAVES: usize = 1024;

/// All that the guest has been told about its machine, which must stay true wherever it goes.
pub struct Blueprint {
    pub config: MachineConfig,
    pub guest: Guest,
    pub panic_signal: PanicSignal,
    /// As the guest has it: a host without XSAVES takes that out of what `config` asks for.
    pub pmu: PmuModel,
    pub cpuid: Arc<CpuidTable>,
    pub arch_capabilities: u64,
    pub tsc_khz: u32,
}

#[derive(Serialize, Deserialize)]
struct MachineState {
    cpus: u32,
    memory_mib: u64,
    /// The value of `--vpmu`, less its mode.
    vpmu: String,
    is_exact: bool,
    /// The value of each `--device`.
    devices: Vec<String>,
    /// The options that gave the guest something of the host's. They are only ever shown.
    attachments: Vec<String>,
    has_entropy: bool,
    guest: GuestState,
    panics_by_warm_reset: bool,
    arch_capabilities: u64,
    tsc_khz: u32,
}

impl State for MachineState {
    const KIND: &'static str = "machine";
    const VERSION: u32 = 1;
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum GuestState {
    Builtin,
    Multiboot,
    Linux,
}

/// The table itself, and not its model, which a later release may turn into another table.
#[derive(Serialize, Deserialize)]
struct CpuidState {
    /// The leaf, the subleaf, EAX, EBX, ECX and EDX.
    leaves: Vec<[u32; 6]>,
    /// The value of each `--cpuid`.
    overrides: Vec<String>,
}

impl State for CpuidState {
    const KIND: &'static str = "cpuid";
    const VERSION: u32 = 1;
}

impl Blueprint {
    pub fn save(&self) -> Result<[Section; 2]> {
        let config = &self.config;
        refuse_fault(&self.pmu)?;
        let machine = MachineState {
            cpus: config.cpus,
            memory_mib: config.memory.bytes() >> 20,
            vpmu: self.pmu.to_string(),
            is_exact: config.vpmu.mode == Mode::Exact,
            devices: config.devices.iter().map(ToString::to_string).collect(),
            attachments: config.peripherals.attachments(),
            has_entropy: config.peripherals.has_entropy(),
            guest: match self.guest {
                Guest::Builtin => GuestState::Builtin,
                Guest::Multiboot => GuestState::Multiboot,
                Guest::Linux => GuestState::Linux,
            },
            panics_by_warm_reset: self.panic_signal == PanicSignal::WarmReset,
            arch_capabilities: self.arch_capabilities,
            tsc_khz: self.tsc_khz,
        };
        let live = Live::at_reset(0);
        let leaves = self.cpuid.entries(&live).filter_map(|entry| {
            let (leaf, subleaf) = (entry.leaf, entry.subleaf.unwrap_or(0));
            let Registers { eax, ebx, ecx, edx } = self.cpuid.get(leaf, subleaf)?;
            Some([leaf, subleaf, eax, ebx, ecx, edx])
        });
        let overrides = config.cpuid.overrides.iter().map(ToString::to_string).collect();
        let cpuid = CpuidState { leaves: leaves.collect(), overrides };
        cpuid.check_size()?;
        Ok([Section::new(&machine), Section::new(&cpuid)])
    }

    /// The machine in `sections`. How it is run and what it may open come from `host`.
    pub fn restore(sections: &mut Sections, host: &MachineConfig) -> Result<Self> {
        let (machine, cpuid): (MachineState, CpuidState) = (sections.decode()?, sections.decode()?);
        cpuid.check_size()?;
        check_attachments(&machine.attachments, &host.peripherals.attachments())?;
        let pmu: PmuModel = parse("--vpmu", &machine.vpmu, str::parse)?;
        refuse_fault(&pmu)?;
        let mode = if machine.is_exact { Mode::Exact } else { Mode::Sampled };
        let mut config = MachineConfig {
            vpmu: PmuConfig { model: pmu, mode },
            cpus: parse("--cpus", &machine.cpus.to_string(), parse_cpus)?,
            memory: parse("--memory", &machine.memory_mib.to_string(), str::parse)?,
            devices: parse_all("--device", &machine.devices)?,
            ..host.clone()
        };
        config.peripherals.entropy = machine.has_entropy;
        config.cpuid.overrides = parse_all("--cpuid", &cpuid.overrides)?;

        let mut table = CpuidTable::default();
        for [leaf, subleaf, eax, ebx, ecx, edx] in cpuid.leaves {
            table.insert(leaf, subleaf, Registers { eax, ebx, ecx, edx })?;
        }
        config.cpuid.overrides.iter().for_each(|&change| table.apply(change));
        // This checks the rate as it does a host's.
        cpuid::CpuModel::new(pmu, config.cpus, machine.tsc_khz, Features::baseline()).table()?;
        Ok(Self {
            config,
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
            tsc_khz: machine.tsc_khz,
        })
    }

    /// Fails if the guest was shown a feature outside `offered`, which is what `who` has.
    pub fn require_features(&self, who: &str, offered: Features) -> Result<()> {
        let cpuid = |leaf, subleaf| self.cpuid.get(leaf, subleaf).unwrap_or_default();
        let is_lacking =
            |feature: &Feature| feature.is_reported_by(cpuid) && !offered.has(*feature);
        let lacking: Vec<_> =
            Features::all().iter().filter(is_lacking).map(Feature::name).collect();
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

/// Some faults make MSRs drop what is written to them, which is how a PMU is restored.
fn refuse_fault(pmu: &PmuModel) -> Result<()> {
    pmu.fault().map_or(Ok(()), |fault| Err(anyhow!("its PMU has the deliberate fault {fault}")))
}

/// A snapshot opens nothing by itself: the user names a disk or a tap for each that it had.
fn check_attachments(saved: &[String], given: &[String]) -> Result<()> {
    let option = |text: &'_ String| text.split(' ').next().map(String::from);
    if saved.iter().map(option).eq(given.iter().map(option)) {
        return Ok(());
    }
    ensure!(!saved.is_empty(), "its guest had no disk or network; leave out --disk and --net");
    let had: String = saved.join(" ").escape_debug().take(1000).collect();
    Err(anyhow!("its guest had {had}; give those options again, with this host's names"))
}

fn parse<T, E: ToString>(
    option: &str,
    text: &str,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<T> {
    ensure!(text.len() <= 200, "the saved value of {option} is too long");
    parse(text)
        .map_err(|error| anyhow!(error.to_string()))
        .with_context(|| format!("it was saved with {option} {text:?}"))
}

fn parse_all<T>(option: &str, texts: &[String]) -> Result<Vec<T>>
where
    T: FromStr<Err: ToString>,
{
    texts.iter().map(|text| parse(option, text, str::parse)).collect()
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use cpuid::CpuModel;

    use super::*;
    use crate::cli::Cli;

    fn blueprint(arguments: &str) -> Blueprint {
        let config = Cli::parse_from(arguments.split(' ')).machine;
        let model = CpuModel::new(config.vpmu.model, config.cpus, 2_000_000, Features::all());
        Blueprint {
            guest: Guest::Linux,
            panic_signal: PanicSignal::WarmReset,
            pmu: *model.pmu(),
            cpuid: config.cpuid.table(&model).unwrap().into(),
            arch_capabilities: 1,
            tsc_khz: 2_000_000,
            config,
        }
    }

    #[test]
    fn the_machine_comes_back_without_its_options() {
        let saved = blueprint(
            "perfvisor --cpus 3 --memory 5G --vpmu lbr,depth=8,mode=exact,model=sapphirerapids \
             --device sampler,basic=off --cpuid 0xd.1:ebx=4096 --cpuid 0x30:eax=7 --allow-inconsistent",
        );
        let sections = saved.save().unwrap();
        let host = blueprint("perfvisor").config;
        let restored = Blueprint::restore(&mut sections.to_vec().into(), &host).unwrap();
        assert_eq!(restored.cpuid, saved.cpuid);
        assert_eq!(restored.pmu, saved.pmu);
        assert!(!restored.config.devices[0].allows("basic"));
        assert_eq!(restored.save().unwrap(), sections);
    }

    #[test]
    fn each_missing_feature_is_named() {
        let (saved, all) = (blueprint("perfvisor"), Features::all());
        saved.require_features("this host", all).unwrap();
        let older = all.without(Feature::Avx2).without(Feature::Sha);
        let error = saved.require_features("this host", older).unwrap_err();
        assert_eq!(error.to_string(), "this host lacks AVX2, SHA, which the guest was shown");
    }
}
