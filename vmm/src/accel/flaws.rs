//! What a guest is told of the CPU's speculation flaws, and the controls that it gets against them.
//!
//! Its code runs on the host's processor under every accelerator, so it has the host's flaws. Linux
//! knows some of those only by the vendor and model, which not every guest can be shown.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;

use cpuid::{CpuidTable, Identity, SpeculationControls};
use executor::bits::arch_capabilities::{IBRS_ALL, IF_PSCHANGE_MC_NO, RDCL_NO, RSBA, TSX_CTRL};

/// Each of the host's files in sysfs, what it says of a sound processor, and the bits for that.
const FROM_THE_HOST: [(&str, &str, u64); 9] = [
    ("spec_store_bypass", "", 1 << 4),
    ("mds", "", 1 << 5),
    ("tsx_async_abort", "", 1 << 8),
    ("mmio_stale_data", "", 0b111 << 13),
    ("spectre_v2", "BHI: ", 1 << 20),
    ("spectre_v2", "PBRSB-eIBRS: ", 1 << 24),
    ("gather_data_sampling", "", 1 << 26),
    ("reg_file_data_sampling", "", 1 << 27),
    ("indirect_target_selection", "", 1 << 62),
];
/// SKIP_L1DFL_VMENTRY, FB_CLEAR, RRSBA and RFDS_CLEAR: they describe the processor, and promise no MSR.
const DESCRIPTIONS: u64 = 1 << 3 | 1 << 17 | 1 << 19 | 1 << 28;

/// The flaws that no flag can tell Linux of, by their files in sysfs.
const KNOWN_BY_MODEL: [&str; 6] = [
    "gather_data_sampling",
    "mmio_stale_data",
    "reg_file_data_sampling",
    "spec_rstack_overflow",
    "srbds",
    "tsa",
];

/// What the host's kernel says of a flaw, given its file's name. It is empty if there is no such file.
pub type Report<'a> = &'a dyn Fn(&str) -> String;

pub fn host_report(name: &str) -> String {
    fs::read_to_string(Path::new(link::FLAWS_FOLDER).join(name)).unwrap_or_default()
}

/// The name and text of each of the host's files.
pub fn host_verdicts() -> Vec<(String, String)> {
    let files = fs::read_dir(link::FLAWS_FOLDER).into_iter().flatten().flatten();
    let names = files.filter_map(|file| file.file_name().into_string().ok());
    names.map(|name| (name.clone(), host_report(&name))).filter(|it| !it.1.is_empty()).collect()
}

/// The host's flaws that a guest's Linux may not know of, unless it is shown the host's processor.
pub fn hidden(report: Report) -> Vec<&'static str> {
    let is_affected = |name: &&str| !report(name).is_empty() && !is_sound(report, name, "");
    KNOWN_BY_MODEL.into_iter().filter(is_affected).collect()
}

/// The host's processor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostCpu {
    pub identity: Identity,
    /// IA32_BIOS_SIGN_ID.
    pub microcode: u64,
}

impl HostCpu {
    /// This host's, if a guest can be told of it.
    pub fn detect() -> Option<Self> {
        let identity = Identity::host()?;
        let revision = microcode_revision().unwrap_or(0);
        Some(Self {
            identity,
            microcode: if identity.is_amd() { revision } else { revision << 32 },
        })
    }
}

fn microcode_revision() -> Option<u64> {
    let mut lines = BufReader::new(File::open("/proc/cpuinfo").ok()?).lines().map_while(Result::ok);
    lines.find_map(|line| u64::from_str_radix(line.strip_prefix("microcode\t: 0x")?, 16).ok())
}

/// What an accelerator can truthfully show a guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Defences {
    pub controls: SpeculationControls,
    /// IA32_ARCH_CAPABILITIES.
    pub capabilities: u64,
    /// Present if the guest is to know it, and so choose its own work-arounds and mitigations.
    pub host: Option<HostCpu>,
}

impl Defences {
    /// For a guest whose kernel runs in the engine, where no control would have an effect.
    pub fn without_kvm(host: Option<HostCpu>, report: Report) -> Self {
        // Ring 3 cannot form the address of a supervisor's page, since a stub maps none, nor does its
        // TLB. And the processor never sees the guest's page tables.
        let by_design = RDCL_NO | IF_PSCHANGE_MC_NO;
        let sound = FROM_THE_HOST.iter().filter(|flaw| is_sound(report, flaw.0, flaw.1));
        let capabilities = sound.fold(by_design, |all, flaw| all | flaw.2) | retbleed(report);
        let host = host.map(|host| {
            let shown = host.identity.without_verw_clear();
            let identity = if is_sound(report, "tsa", "") { shown.free_of_tsa() } else { shown };
            HostCpu { identity, ..host }
        });
        Self { controls: SpeculationControls::default(), capabilities, host }
    }

    /// For a guest on a hardware KVM, which has `listed` these.
    pub fn under_kvm(listed: Self, is_amd: bool, report: Report) -> Self {
        let known = immunities() | DESCRIPTIONS | IBRS_ALL | RSBA | TSX_CTRL;
        let mut offer = Self { capabilities: listed.capabilities & known, ..listed };
        if offer.host.is_some() {
            return offer;
        }
        offer.capabilities |= retbleed(report);
        // Linux would take IBRS for a mitigation of Retbleed, which it is only on Intel's processors.
        if is_amd && offer.capabilities & RSBA != 0 {
            offer.controls = offer.controls.without_ibrs();
        }
        offer
    }

    /// IA32_ARCH_CAPABILITIES for a guest with this table, in which the user may have hidden IBRS.
    pub fn capabilities_with(self, table: &CpuidTable) -> u64 {
        let has_ibrs = SpeculationControls::shown_by(table).has_ibrs();
        if has_ibrs { self.capabilities } else { self.capabilities & !IBRS_ALL }
    }

    /// Whether the guest is to be told that its processor is AMD's.
    pub fn shows_amd(self) -> bool {
        self.host.is_some_and(|host| host.identity.is_amd())
    }

    /// Whether a guest with this table knows the host's processor.
    pub fn host_is_shown_by(self, table: &CpuidTable) -> bool {
        self.host.is_some_and(|host| host.identity.is_shown_by(table))
    }

    /// The bits of a guest's IA32_ARCH_CAPABILITIES that deny a flaw which these do not.
    pub fn exposures(self, told: u64) -> u64 {
        told & !self.capabilities & (immunities() | IBRS_ALL) | !told & self.capabilities & RSBA
    }
}

fn immunities() -> u64 {
    FROM_THE_HOST.iter().fold(RDCL_NO | IF_PSCHANGE_MC_NO, |all, flaw| all | flaw.2)
}

/// Linux takes a model that it does not know to be free of Retbleed, unless RSBA is set.
fn retbleed(report: Report) -> u64 {
    if is_sound(report, "retbleed", "") { 0 } else { RSBA }
}

fn is_sound(report: Report, name: &str, prefix: &str) -> bool {
    let verdict = format!("{prefix}Not affected");
    report(name).split([';', ',']).any(|part| part.trim() == verdict)
}

#[cfg(test)]
mod tests {
    use cpuid::{CpuModel, Features, PmuModel, Registers};

    use super::*;

    fn report(name: &str) -> String {
        match name {
            "mds" => "Mitigation: Clear CPU buffers; SMT Host state unknown\n",
            "spec_rstack_overflow" => "Mitigation: Safe RET\n",
            "tsx_async_abort" | "srbds" => "Not affected\n",
            "spectre_v2" => {
                "Mitigation: IBRS; PBRSB-eIBRS: Not affected; BHI: SW loop, KVM: SW loop\n"
            }
            _ => "",
        }
        .into()
    }

    #[test]
    fn a_flaw_that_the_host_mitigates_or_does_not_know_is_not_denied() {
        let bits = Defences::without_kvm(None, &report).capabilities;
        assert_eq!(bits, RDCL_NO | IF_PSCHANGE_MC_NO | RSBA | 1 << 8 | 1 << 24);
        assert_eq!(hidden(&report), ["spec_rstack_overflow"]);
    }

    #[test]
    fn nothing_is_promised_that_the_guest_cannot_use() {
        const XAPIC_DISABLE_STATUS: u64 = 1 << 21;
        let all = Registers { ebx: u32::MAX, edx: u32::MAX, ..Registers::default() };
        let controls = SpeculationControls::reported_by(|_, _| all);
        let capabilities = IBRS_ALL | XAPIC_DISABLE_STATUS;
        let listed = Defences { controls, capabilities, host: None };
        let shown = |is_amd, report: Report| {
            let offer = Defences::under_kvm(listed, is_amd, report);
            let model = CpuModel::new(PmuModel::default(), 1, 1_000_000, Features::baseline());
            let table = model.with_speculation_controls(offer.controls).table().unwrap();
            (offer.controls, offer.capabilities_with(&table))
        };
        assert_eq!(shown(false, &report), (controls, IBRS_ALL | RSBA));
        assert_eq!(shown(true, &report), (controls.without_ibrs(), RSBA));
        assert_eq!(shown(true, &|_| "Not affected".into()), (controls, IBRS_ALL));
    }

    #[test]
    fn a_guest_is_exposed_only_by_what_it_was_told_not_to_fear() {
        let host =
            Defences { capabilities: RDCL_NO | RSBA, ..Defences::without_kvm(None, &report) };
        assert_eq!(host.exposures(RSBA | TSX_CTRL | DESCRIPTIONS), 0);
        assert_eq!(host.exposures(RDCL_NO | IBRS_ALL), IBRS_ALL | RSBA);
    }
}
