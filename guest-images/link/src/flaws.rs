//! Corrects what the guest's Linux says of the processor's flaws.
//!
//! It goes by a model of our own, so it denies the flaws that it knows only by the model. Nor does
//! it know when its own code is run by the engine.

use std::io;

use crate::wire::{Wire, wire_struct};

/// Where Linux has a file for each flaw, with its verdict.
pub const FLAWS_FOLDER: &str = "/sys/devices/system/cpu/vulnerabilities";

const SOUND: &str = "Not affected";
/// The guest is right to deny these. IA32_ARCH_CAPABILITIES tells it of the first three, the fourth
/// is a hypervisor's concern, and the last is of RISC-V.
const RIGHTLY_DENIED: [&str; 5] = ["meltdown", "l1tf", "itlb_multihit", "vmscape", "ghostwrite"];
/// The starts of the host's verdicts that hold for whatever runs on its processor.
const HOST_WIDE: [&str; 3] = ["Mitigation: Microcode", "Mitigation: TSX disabled", "Unknown"];

/// What the host knows and the guest does not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostFlaws {
    /// The name and text of each file in the host's [`FLAWS_FOLDER`].
    pub verdicts: Vec<(String, String)>,
    /// Whether the guest's kernel runs on the host's processor as it was written.
    pub runs_kernel: bool,
}

wire_struct!(HostFlaws { verdicts, runs_kernel });

impl HostFlaws {
    /// What the guest's file `name` should say, if not what it `says`.
    pub fn correct(&self, name: &str, says: &str) -> Option<&str> {
        let host = self.verdicts.iter().find(|it| it.0 == name).map(|it| it.1.trim());
        let is_denied = says.trim() == SOUND && !RIGHTLY_DENIED.contains(&name);
        let is_in_vain = says.starts_with("Mitigation") && !self.runs_kernel;
        if host == Some(SOUND) || !(is_denied || is_in_vain) {
            return None;
        }
        Some(match host {
            Some(host) if HOST_WIDE.iter().any(|start| host.starts_with(start)) => host,
            None => "Unknown: The host's kernel does not say",
            Some(_) if is_denied => "Vulnerable: The guest's kernel does not know of it",
            Some(_) => "Vulnerable: The guest's mitigation has no effect without KVM",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_flaw_of_the_hosts_is_denied_or_said_to_be_mitigated_in_vain() {
        const RETPOLINES: &str = "Mitigation: Retpolines";
        let verdicts = [
            ("gather_data_sampling", "Mitigation: Microcode (locked)\n"),
            ("meltdown", "Mitigation: PTI\n"),
            ("spec_rstack_overflow", "Mitigation: Safe RET\n"),
            ("spectre_v2", "Mitigation: IBRS\n"),
            ("srbds", "Not affected\n"),
        ];
        let verdicts = verdicts.map(|(name, text)| (name.into(), text.into())).into();
        let mut host = HostFlaws { verdicts, runs_kernel: true };
        let cases = [
            ("gather_data_sampling", "Not affected\n", Some("Mitigation")),
            ("meltdown", "Not affected\n", None),
            ("spec_rstack_overflow", "Not affected\n", Some("Vulnerable")),
            ("spec_rstack_overflow", "Vulnerable\n", None),
            ("spectre_v2", RETPOLINES, None),
            ("srbds", "Not affected\n", None),
            ("tsa", "Not affected\n", Some("Unknown")),
        ];
        for (name, says, start) in cases {
            let corrected = host.correct(name, says);
            assert_eq!(corrected.and_then(|text| text.split(':').next()), start, "{name}");
        }
        host.runs_kernel = false;
        assert!(host.correct("spectre_v2", RETPOLINES).unwrap().starts_with("Vulnerable"));
    }
}
