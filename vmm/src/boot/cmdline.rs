//! The kernel command line: Linux's defaults, and how they let the machine tell a panic from a reboot.

use anyhow::{Result, ensure};
use devices::GuestRam;
use vm_memory::{Bytes, GuestAddress};

use crate::layout::{CMDLINE, WARM_BOOT_FLAG};

/// What a PC's firmware finds in [`WARM_BOOT_FLAG`] after a warm reset.
const WARM_BOOT: u16 = 0x1234;
/// Linux finds our PMIs slow, and would drop most samples with no word of it in the recording.
const NO_THROTTLING: &str = "sysctl.kernel.perf_cpu_time_max_percent=0";

/// How the guest marks a reset as the end of a panic.
///
/// Distributions build pvpanic as a module, so it misses the panics that matter most, those before
/// the root is mounted. Every Linux can be told to make only a panic's reset a warm one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PanicSignal {
    None,
    WarmReset,
}

impl PanicSignal {
    /// Whether the reset that the guest has just asked for ends a panic.
    pub fn is_raised(self, ram: &GuestRam) -> bool {
        self == Self::WarmReset
            && ram.read_obj::<u16>(GuestAddress(WARM_BOOT_FLAG)).is_ok_and(|flag| flag == WARM_BOOT)
    }
}

/// The words that are for the kernel. What follows `--` is for init.
pub fn parameters(cmdline: &str) -> impl Iterator<Item = &str> {
    cmdline.split_ascii_whitespace().take_while(|&word| word != "--")
}

/// Puts our defaults in front of the user's parameters, leaving out those that the user has set.
pub fn with_linux_defaults(given: &str) -> (String, PanicSignal) {
    let values = |name| parameters(given).filter_map(move |word| word.strip_prefix(name));
    let sets_reboot_mode = values("reboot=")
        .flat_map(|value| value.split(','))
        .any(|option| option.starts_with('w') || option.starts_with("panic_"));

    let mut words = Vec::new();
    let mut panic_signal = PanicSignal::None;
    if values("console=").next().is_none() {
        // The early console prints the backlog as soon as it is parsed, so `quiet` must precede it.
        words.extend(parameters(given).find(|&word| word == "quiet"));
        // Without an early console, a kernel that dies in its first second says nothing.
        words.extend(["console=ttyS0", "earlycon=uart,io,0x3f8"]);
    }
    if values("panic=").next().is_none() && !sets_reboot_mode {
        words.extend(["panic=-1", "reboot=panic_warm"]);
        panic_signal = PanicSignal::WarmReset;
    }
    // With the throttle off, Linux refuses a new limit on the rate.
    let limits =
        ["sysctl.kernel.perf_cpu_time_max_percent=", "sysctl.kernel.perf_event_max_sample_rate="];
    if limits.into_iter().flat_map(values).next().is_none() {
        words.push(NO_THROTTLING);
    }
    words.extend(Some(given).filter(|given| !given.is_empty()));
    (words.join(" "), panic_signal)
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
    fn the_user_overrides_each_default() {
        let (console, panic) =
            ("console=ttyS0 earlycon=uart,io,0x3f8", "panic=-1 reboot=panic_warm");
        let (all, perf) = (format!("{console} {panic} {NO_THROTTLING}"), NO_THROTTLING);
        let cases = [
            ("", all.clone(), PanicSignal::WarmReset),
            ("console=hvc0 reboot=k", format!("{panic} {perf} "), PanicSignal::WarmReset),
            ("-- panic=1", format!("{all} "), PanicSignal::WarmReset),
            ("quiet panic=5", format!("quiet {console} {perf} "), PanicSignal::None),
            ("reboot=k,warm", format!("{console} {perf} "), PanicSignal::None),
            (
                "sysctl.kernel.perf_event_max_sample_rate=30",
                format!("{console} {panic} "),
                PanicSignal::WarmReset,
            ),
        ];
        for (given, defaults, signal) in cases {
            assert_eq!(with_linux_defaults(given), (format!("{defaults}{given}"), signal));
        }
    }
}
