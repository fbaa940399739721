//! The CPU flaws against which a guest needs no mitigation, where it does not run on KVM.
//!
//! Its code still runs on the host's processor, in a stub or translated, so it has the host's flaws.

use std::fs;
use std::path::Path;

/// Ring 3 cannot form the address of a supervisor's page: a stub maps none, nor does its TLB.
const RDCL_NO: u64 = 1 << 0;
/// The processor never sees the guest's page tables.
const IF_PSCHANGE_MC_NO: u64 = 1 << 6;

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

/// The guest's IA32_ARCH_CAPABILITIES.
pub fn without_kvm() -> u64 {
    let folder = Path::new("/sys/devices/system/cpu/vulnerabilities");
    given(|name| fs::read_to_string(folder.join(name)).unwrap_or_default())
}

fn given(report: impl Fn(&str) -> String) -> u64 {
    let is_sound = |(name, prefix, _): &&(&str, &str, u64)| {
        let verdict = format!("{prefix}Not affected");
        report(name).split([';', ',']).any(|part| part.trim() == verdict)
    };
    FROM_THE_HOST
        .iter()
        .filter(is_sound)
        .fold(RDCL_NO | IF_PSCHANGE_MC_NO, |all, flaw| all | flaw.2)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flaw_that_the_host_mitigates_or_does_not_know_is_not_denied() {
        let bits = given(|name| {
            match name {
                "mds" => "Mitigation: Clear CPU buffers; SMT Host state unknown\n",
                "tsx_async_abort" => "Not affected\n",
                "spectre_v2" => {
                    "Mitigation: IBRS; PBRSB-eIBRS: Not affected; BHI: SW loop, KVM: SW loop\n"
                }
                _ => "",
            }
            .into()
        });
        assert_eq!(bits, RDCL_NO | IF_PSCHANGE_MC_NO | 1 << 8 | 1 << 24);
    }
}
