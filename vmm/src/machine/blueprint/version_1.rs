//! Migrates version 1 of the `machine` and `cpuid` sections, which held options as they were typed.

use anyhow::{Result, bail};
use cpuid::Override;
use serde::{Deserialize, Serialize};
use snapshot::{Section, State};

use super::check_as;
use super::state::{CpuidState, DiskState, GuestState, MachineState, PmuState, ProfilerState};

#[derive(Serialize, Deserialize)]
struct MachineV1 {
    cpus: u32,
    memory_mib: u64,
    /// The value of `--vpmu`, less its mode.
    vpmu: String,
    is_exact: bool,
    /// Each is a name, and `,PERMISSION=off` for each that is denied.
    devices: Vec<String>,
    /// Each is `--disk PATH`, `--disk PATH,ro` or `--net tap=NAME`.
    attachments: Vec<String>,
    has_entropy: bool,
    guest: GuestState,
    panics_by_warm_reset: bool,
    arch_capabilities: u64,
    tsc_khz: u32,
}

impl State for MachineV1 {
    const KIND: &'static str = "machine";
    const VERSION: u32 = 1;
}

#[derive(Serialize, Deserialize)]
struct CpuidV1 {
    leaves: Vec<[u32; 6]>,
    /// The value of each `--cpuid`.
    overrides: Vec<String>,
}

impl State for CpuidV1 {
    const KIND: &'static str = "cpuid";
    const VERSION: u32 = 1;
}

/// Decodes a `machine` section of any version.
pub fn read_machine(section: &Section) -> Result<MachineState> {
    if section.version() != MachineV1::VERSION {
        return Ok(section.decode()?);
    }
    let old: MachineV1 = section.decode()?;
    let (mut disks, mut taps) = (Vec::new(), Vec::new());
    for option in &old.attachments {
        if let Some(disk) = option.strip_prefix("--disk ") {
            let name = disk.strip_suffix(",ro");
            disks.push(DiskState {
                name: name.unwrap_or(disk).into(),
                is_read_only: name.is_some(),
            });
        } else if let Some(tap) = option.strip_prefix("--net tap=") {
            taps.push(tap.into());
        } else {
            bail!("its guest had something of the host's that is neither a disk nor a tap");
        }
    }
    let device = |text: &String| {
        let mut words = text.split(',').map(|word| word.trim_end_matches("=off").into());
        ProfilerState { name: words.next().unwrap_or_default(), denied: words.collect() }
    };
    Ok(MachineState {
        cpus: old.cpus,
        memory_mib: old.memory_mib,
        vpmu: PmuState::of(&check_as("--vpmu", &old.vpmu, str::parse)?)?,
        is_exact: old.is_exact,
        devices: old.devices.iter().map(device).collect(),
        disks,
        taps,
        has_entropy: old.has_entropy,
        guest: old.guest,
        panics_by_warm_reset: old.panics_by_warm_reset,
        arch_capabilities: old.arch_capabilities,
        microcode: None,
        tsc_khz: old.tsc_khz,
    })
}

/// Decodes a `cpuid` section of any version.
pub fn read_cpuid(section: &Section) -> Result<CpuidState> {
    if section.version() != CpuidV1::VERSION {
        return Ok(section.decode()?);
    }
    let CpuidV1 { leaves, overrides } = section.decode()?;
    let change = |text| Ok((&check_as("--cpuid", text, str::parse::<Override>)?).into());
    Ok(CpuidState { leaves, overrides: overrides.iter().map(change).collect::<Result<_>>()? })
}

#[cfg(test)]
mod tests {
    use super::super::tests::blueprint;
    use super::*;

    #[test]
    fn version_1_becomes_what_the_same_options_save_today() {
        let options = "perfvisor --cpus 3 --memory 5G \
            --vpmu lbr,depth=8,xsave=off,mode=exact,model=sapphirerapids,pebs=off \
            --device sampler,basic=off,diagnostic=off --device perfmon --disk a,b,rw --disk c,ro \
            --net tap=t0 --cpuid 0xd.1:ebx=4096 --cpuid 0x30:edx=7 --allow-inconsistent";
        let [machine, cpuid] = blueprint(options).save().unwrap();
        let texts = |texts: &[&str]| texts.iter().map(ToString::to_string).collect();
        let old = MachineV1 {
            cpus: 3,
            memory_mib: 5120,
            vpmu: "lbr,depth=8,xsave=off,model=sapphirerapids".into(),
            is_exact: true,
            devices: texts(&["sampler,basic=off,diagnostic=off", "perfmon"]),
            attachments: texts(&["--disk a,b", "--disk c,ro", "--net tap=t0"]),
            has_entropy: true,
            guest: GuestState::Linux,
            panics_by_warm_reset: true,
            arch_capabilities: 1,
            tsc_khz: 2_000_000,
        };
        assert_eq!(Section::new(&read_machine(&Section::new(&old)).unwrap()), machine);
        let leaves = read_cpuid(&cpuid).unwrap().leaves;
        let old = CpuidV1 { leaves, overrides: texts(&["0xd.1:ebx=0x1000", "0x30.0:edx=0x7"]) };
        assert_eq!(Section::new(&read_cpuid(&Section::new(&old)).unwrap()), cpuid);
    }
}
