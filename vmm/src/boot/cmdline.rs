//! The kernel command line: Linux's defaults, and how they let the machine tell a panic from a reboot.

use anyhow::{Result, ensure};
use devices::GuestRam;
use vm_memory::{Bytes, GuestAddress};

use crate::layout::CMDLINE;

/// Linux finds our PMIs slow, and would drop most samples with no word of it in the recording.
const NO_THROTTLING: &str = "sysctl.kernel.perf_cpu_time_max_percent=0";

/// Linux's mitigations that are fences, thunks or a VERW, none of which survives translation.
/// `mitigations=off` would also end the masking in BPF programs, which does. Each has a value, since
/// a kernel gives init any bare word that it does not know as an argument.
const NO_IDLE_MITIGATIONS: &str = "nospectre_v1=1 spectre_v2=off retbleed=off \
    spec_rstack_overflow=off indirect_target_selection=off tsa=off";

/// The words that are for the kernel. What follows `--` is for init.
pub fn parameters(cmdline: &str) -> impl Iterator<Item = &str> {
    cmdline.split_ascii_whitespace().take_while(|&word| word != "--")
}

/// Puts our defaults in front of the user's parameters, leaving out those that the user has set.
/// Only a panic's reset is to be warm, which is how the machine knows it.
pub fn with_linux_defaults(given: &str) -> String {
    let values = |name| parameters(given).filter_map(move |word| word.strip_prefix(name));
    let sets_reboot_mode = values("reboot=")
        .flat_map(|value| value.split(','))
        .any(|option| option.starts_with('w') || option.starts_with("panic_"));

    let mut words = Vec::new();
    if values("console=").next().is_none() {
        // The early console prints the backlog as soon as it is parsed, so `quiet` must precede it.
        words.extend(parameters(given).find(|&word| word == "quiet"));
        // Without an early console, a kernel that dies in its first second says nothing.
        words.extend(["console=ttyS0", "earlycon=uart,io,0x3f8"]);
    }
    if values("panic=").next().is_none() {
        words.push("panic=-1");
    }
    if !sets_reboot_mode {
        words.push("reboot=panic_warm");
    }
    // With the throttle off, Linux refuses a new limit on the rate.
    let limits =
        ["sysctl.kernel.perf_cpu_time_max_percent=", "sysctl.kernel.perf_event_max_sample_rate="];
    if limits.into_iter().flat_map(values).next().is_none() {
        words.push(NO_THROTTLING);
    }
    if sets_reboot_mode {
        // The last mode wins. Warm or cold means nothing else here, since any reset ends the run.
        let is_marker = |&(at, _): &(usize, &str)| {
            given[..at].ends_with(char::is_whitespace)
                && given[at + 2..].chars().next().is_none_or(char::is_whitespace)
        };
        let marker = given.match_indices("--").find(is_marker);
        let (kernel, init) = given.split_at(marker.map_or(given.len(), |(at, _)| at));
        words.extend([kernel.trim_end(), "reboot=cold,panic_warm", init]);
    } else {
        words.push(given);
    }
    words.retain(|word| !word.is_empty());
    words.join(" ")
}

/// Keeps a kernel that the engine runs from reporting mitigations that have no effect there, unless
/// the user has chosen them.
pub fn without_idle_mitigations(given: &str) -> String {
    if parameters(given).any(|word| word.starts_with("mitigations=")) {
        return given.into();
    }
    format!("{NO_IDLE_MITIGATIONS} {given}").trim_end().into()
}

/// Writes `cmdline` for a kernel that takes at most `limit` bytes of it, and returns its address.
pub fn write(ram: &GuestRam, cmdline: &str, limit: u64) -> Result<u32> {
    // One byte stays zero, to end the string.
    let limit = limit.min(CMDLINE.end - CMDLINE.start - 1);
    ensure!(
        cmdline.len() as u64 <= limit,
        "the command line comes to {} bytes, and this kernel takes {limit}; shorten --cmdline",
        cmdline.len()
    );
    log::info!("kernel command line: {cmdline}");
    ram.write_slice(cmdline.as_bytes(), GuestAddress(CMDLINE.start))?;
    Ok(CMDLINE.start as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_who_chooses_the_mitigations_gets_them() {
        assert_eq!(without_idle_mitigations("a mitigations=auto"), "a mitigations=auto");
        let given = "tsa=on -- mitigations=auto";
        assert_eq!(without_idle_mitigations(given), format!("{NO_IDLE_MITIGATIONS} {given}"));
    }

    #[test]
    fn the_user_overrides_each_default() {
        let (console, panic) =
            ("console=ttyS0 earlycon=uart,io,0x3f8", "panic=-1 reboot=panic_warm");
        let (all, perf) = (format!("{console} {panic} {NO_THROTTLING}"), NO_THROTTLING);
        let modes = "reboot=cold,panic_warm";
        let cases = [
            ("", all.clone()),
            ("console=hvc0 reboot=k", format!("{panic} {perf} console=hvc0 reboot=k")),
            ("-- panic=1", format!("{all} -- panic=1")),
            ("quiet panic=5", format!("quiet {console} reboot=panic_warm {perf} quiet panic=5")),
            ("reboot=k,warm", format!("{console} panic=-1 {perf} reboot=k,warm {modes}")),
            (
                "reboot=panic_c a=--b -- x",
                format!("{console} panic=-1 {perf} reboot=panic_c a=--b {modes} -- x"),
            ),
            (
                "sysctl.kernel.perf_event_max_sample_rate=30",
                format!("{console} {panic} sysctl.kernel.perf_event_max_sample_rate=30"),
            ),
        ];
        for (given, expected) in cases {
            assert_eq!(with_linux_defaults(given), expected);
        }
    }
}
