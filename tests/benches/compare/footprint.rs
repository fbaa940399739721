//! How much memory a VMM holds.

use std::fs;
use std::ops::Range;

/// Guest RAM is the one mapping of this size.
const GUEST_RAM: u64 = 512 << 20;

/// The memory that the VMM of a 512 MiB guest holds beyond that, in MiB, or `None` once it has ended.
///
/// This is the proportional set size, so the code cache, which is mapped twice, counts once.
pub fn own_memory(pid: u32) -> Option<f64> {
    let mut mappings: Vec<(Range<u64>, u64)> = Vec::new();
    for line in fs::read_to_string(format!("/proc/{pid}/smaps")).ok()?.lines() {
        if let Some(kib) = line.strip_prefix("Pss:") {
            mappings.last_mut()?.1 = kib.trim_end_matches("kB").trim().parse().ok()?;
        } else if let Some(range) = addresses(line) {
            // The kernel lists a mapping again if it has grown since the last read of the file.
            while mappings.pop_if(|(earlier, _)| earlier.end > range.start).is_some() {}
            mappings.push((range, 0));
        }
    }
    let own = mappings.iter().filter(|(range, _)| range.end - range.start != GUEST_RAM);
    let total: u64 = own.map(|(_, kib)| kib).sum();
    (total != 0).then_some(total as f64 / 1024.0)
}

/// The range that a line gives, if it is the first of a mapping.
fn addresses(line: &str) -> Option<Range<u64>> {
    let (start, end) = line.split_once(' ')?.0.split_once('-')?;
    Some(u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?)
}
