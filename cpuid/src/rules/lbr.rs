//! The rules on leaf 0x1C, and on the leaves that lead a guest to it.

use super::{Outcome, broken, lbr_state};
use crate::Register::{Eax, Ebx, Ecx, Edx};
use crate::processor::HIGHEST_LEAF;
use crate::{Location, Processor, leaf};

pub const FEATURE_FLAGS: Location = Location::new(leaf::EXTENDED_FEATURES, 0, Edx);
const DEPTHS: Location = Location::new(leaf::ARCH_LBR, 0, Eax);
const FILTERS: Location = Location::new(leaf::ARCH_LBR, 0, Ebx);
const PERFMON: Location = Location::new(leaf::PERFMON, 0, Eax);
const FIXED_COUNTERS: Location = Location::new(leaf::PERFMON, 0, Edx);

/// Depths 8, 16 and 32, as on Intel's processors.
const USUAL_DEPTHS: u32 = 0x0B;
/// Linux's MAX_LBR_ENTRIES.
const LINUX_DEPTH_LIMIT: usize = 32;

pub fn is_present(cpu: &Processor) -> Result<bool, Location> {
    cpu.flag(FEATURE_FLAGS, leaf::HAS_ARCH_LBR)
}

/// The depths that leaf 0x1C allows, ascending. None without Architectural LBR.
pub fn depths(cpu: &Processor) -> Result<Vec<usize>, Location> {
    let mask = if is_present(cpu)? { cpu.bits(DEPTHS, leaf::LBR_DEPTH_MASK)? } else { 0 };
    Ok((0..8).filter(|bit| mask >> bit & 1 != 0).map(|bit| 8 * (bit + 1)).collect())
}

pub fn vendor(cpu: &Processor) -> Outcome {
    if !is_present(cpu)? {
        return Ok(None);
    }
    let mut name = Vec::new();
    for register in [Ebx, Edx, Ecx] {
        name.extend(cpu.register(Location::new(leaf::VENDOR, 0, register))?.to_le_bytes());
    }
    if name == b"GenuineIntel" {
        return Ok(None);
    }
    broken(
        format!(
            "{FEATURE_FLAGS} announces Architectural LBR, but the vendor is \"{}\"",
            name.escape_ascii()
        ),
        cpu.mend(FEATURE_FLAGS, leaf::HAS_ARCH_LBR, 0),
    )
}

pub fn leaf_in_range(cpu: &Processor) -> Outcome {
    if !is_present(cpu)? {
        return Ok(None);
    }
    match cpu.register(HIGHEST_LEAF)? {
        leaf::ARCH_LBR.. => Ok(None),
        highest => broken(
            format!(
                "Architectural LBR needs leaf 0x1c, but the highest basic leaf is {highest:#x}"
            ),
            cpu.mend(HIGHEST_LEAF, u32::MAX, leaf::ARCH_LBR),
        ),
    }
}

/// Whether leaf 0x1C means anything. If not, `leaf_in_range` is the one rule that says so.
fn is_described(cpu: &Processor) -> Result<bool, Location> {
    Ok(is_present(cpu)? && leaf_in_range(cpu).ok().flatten().is_none())
}

pub fn depth_listed(cpu: &Processor) -> Outcome {
    if !is_described(cpu)? || !depths(cpu)?.is_empty() {
        return Ok(None);
    }
    // Keep to the depth that the state's size implies, so that mending this breaks nothing else.
    let size = lbr_state::lbr_state_size(cpu).unwrap_or(0) as usize;
    let implied = (0..4).find(|bit| xsave::lbr_size(8 * (bit + 1)) == size);
    let mask = implied.map_or(USUAL_DEPTHS, |bit| 1 << bit | USUAL_DEPTHS & ((1 << bit) - 1));
    broken(
        format!("{FEATURE_FLAGS} announces Architectural LBR, but {DEPTHS} allows no depth"),
        cpu.mend(DEPTHS, leaf::LBR_DEPTH_MASK, mask),
    )
}

pub fn depth_limit(cpu: &Processor) -> Outcome {
    match depths(cpu)?.last() {
        Some(&depth) if depth > LINUX_DEPTH_LIMIT => broken(
            format!(
                "{DEPTHS} allows a depth of {depth}, and Linux has room for {LINUX_DEPTH_LIMIT}"
            ),
            cpu.mend(DEPTHS, leaf::LBR_DEPTH_MASK, USUAL_DEPTHS),
        ),
        _ => Ok(None),
    }
}

pub fn filters(cpu: &Processor) -> Outcome {
    if !is_described(cpu)? {
        return Ok(None);
    }
    match cpu.bits(FILTERS, leaf::LBR_FILTERS)? {
        leaf::LBR_FILTERS => Ok(None),
        some => broken(
            format!(
                "of call-stack mode, the type filter and the ring filter, {FILTERS} offers {some:#05b}"
            ),
            cpu.mend(FILTERS, leaf::LBR_FILTERS, leaf::LBR_FILTERS),
        ),
    }
}

pub fn needs_perfmon(cpu: &Processor) -> Outcome {
    /// Version 5, four 48-bit counters, seven architectural events.
    const SMALL_PMU: u32 = 0x0730_0405;
    if !is_present(cpu)? {
        return Ok(None);
    }
    let [version, counters, _, events] = cpu.register(PERFMON)?.to_le_bytes();
    if version != 0 && counters >= 2 && events >= 7 {
        return Ok(None);
    }
    broken(
        format!(
            "{PERFMON} has perfmon version {version}, {counters} general counters and {events} events, \
             and Linux needs at least 1, 2 and 7"
        ),
        cpu.mend(PERFMON, u32::MAX, SMALL_PMU),
    )
}

/// On bare metal Linux assumes three fixed counters, so only a guest is misled.
pub fn fixed_counters(cpu: &Processor) -> Outcome {
    const COUNT: u32 = 0x1F;
    const COUNT_AND_WIDTH: u32 = 0x1FFF;
    const THREE_OF_48_BITS: u32 = 48 << 5 | 3;
    if !is_present(cpu)?
        || !cpu.flag(Location::new(leaf::FEATURES, 0, Ecx), leaf::HYPERVISOR_PRESENT)?
    {
        return Ok(None);
    }
    let version = cpu.bits(PERFMON, 0xFF)?;
    if !(2..=4).contains(&version) || cpu.flag(FIXED_COUNTERS, COUNT)? {
        return Ok(None);
    }
    broken(
        format!("perfmon version {version} has fixed counters, but {FIXED_COUNTERS} counts none"),
        cpu.mend(FIXED_COUNTERS, COUNT_AND_WIDTH, THREE_OF_48_BITS),
    )
}
