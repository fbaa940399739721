//! How much memory a VMM holds.

use std::fs;

/// Guest RAM is the one mapping of this size, in KiB.
const GUEST_RAM: u64 = 512 << 10;

/// The memory that the VMM of a 512 MiB guest holds beyond that, in MiB, or `None` once it has ended.
///
/// This is the proportional set size, so the code cache, which is mapped twice, counts once.
pub fn own_memory(pid: u32) -> Option<f64> {
    let (mut size, mut total) = (0, 0);
    for line in fs::read_to_string(format!("/proc/{pid}/smaps")).ok()?.lines() {
        let kib = || line.split_whitespace().nth(1)?.parse::<u64>().ok();
        if line.starts_with("Size:") {
            size = kib()?;
        } else if line.starts_with("Pss:") && size != GUEST_RAM {
            total += kib()?;
        }
    }
    (total != 0).then_some(total as f64 / 1024.0)
}
