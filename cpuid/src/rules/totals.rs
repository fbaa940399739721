//! The rules on the size of the whole XSAVE area, in the standard format and the compacted one.
//!
//! Two of the sizes follow XCR0 and IA32_XSS, which a dump does not hold. There a size is wrong only
//! when no choice of components explains it.

use std::collections::BTreeSet;

use super::layout::{self, BASE, Component, Shape};
use super::{Outcome, both, broken, components, set};
use crate::Register::{Ebx, Ecx};
use crate::processor::Complaint;
use crate::{Location, Processor, component, leaf};

const STANDARD_SIZE: Location = Location::new(leaf::XSAVE, 0, Ebx);
const LARGEST_SIZE: Location = Location::new(leaf::XSAVE, 0, Ecx);
const COMPACTED_SIZE: Location = Location::new(leaf::XSAVE, 1, Ebx);

/// How many different sizes the search for a matching set of components may track. Real processors
/// have a few thousand; a table made to have more is not judged.
const MAX_CANDIDATE_SIZES: usize = 1 << 13;

fn set_size(at: Location, size: u64) -> String {
    set(at, u32::try_from(size).unwrap_or(u32::MAX))
}

fn standard_end<'a>(components: impl IntoIterator<Item = &'a Component>) -> u64 {
    components.into_iter().map(|c| c.right.standard_end()).fold(BASE, u64::max)
}

fn compacted_end<'a>(components: impl IntoIterator<Item = &'a Component>) -> u64 {
    components.into_iter().fold(BASE, |end, c| c.right.end_after(end))
}

fn is_standard_size(components: &[Component], size: u64) -> bool {
    size == BASE || size > BASE && components.iter().any(|c| c.right.standard_end() == size)
}

/// The components that Linux enables for its tasks. Where the feature flags are not known, as in its
/// log, the standard size tells.
fn enabled<'a>(cpu: &Processor, components: &'a [Component]) -> Vec<&'a Component> {
    let limit = cpu.register(STANDARD_SIZE).map(u64::from).ok();
    let limit = limit.filter(|&size| is_standard_size(components, size)).unwrap_or(u64::MAX);
    let likely = |c: &Component| match c.right.supervisor {
        true => c.index == component::PASID,
        false => c.right.standard_end() <= limit,
    };
    components.iter().filter(|c| c.surely_enabled || c.known.is_some() && likely(c)).collect()
}

/// What to add to a total that is judged by other components than the table has.
fn proviso(components: &[Component]) -> &'static str {
    if components.iter().all(|c| c.stated == c.right) { "" } else { " once they are mended" }
}

/// Linux's own sum and the size that CPUID gave it. A sum of wrong components proves nothing.
fn linux_sizes(cpu: &Processor) -> Option<(u64, u64)> {
    let sound = match layout::components(cpu) {
        Ok(components) => proviso(&components).is_empty(),
        Err(_) => !cpu.complaints.iter().any(|c| matches!(c, Complaint::Structure { .. })),
    };
    cpu.complaints.iter().find_map(|complaint| match *complaint {
        Complaint::Total { sum, claimed } if sound && sum != claimed => {
            Some((sum.into(), claimed.into()))
        }
        _ => None,
    })
}

/// Whether the total is known to be the one that Linux compares with its own sum.
fn is_as_linux_reads_it(cpu: &Processor) -> bool {
    cpu.is_at_linux_check || cpu.complaints.contains(&Complaint::Unnumbered)
}

pub fn standard_size(cpu: &Processor) -> Outcome {
    if layout::has_compaction(cpu)? { Ok(None) } else { standard(cpu, linux_sizes(cpu)) }
}

pub fn unchecked_standard_size(cpu: &Processor) -> Outcome {
    if layout::has_compaction(cpu)? { standard(cpu, None) } else { Ok(None) }
}

fn standard(cpu: &Processor, linux: Option<(u64, u64)>) -> Outcome {
    if cpu.omits_live_sizes || !components::is_described(cpu)? {
        return Ok(None);
    }
    let components = layout::components(cpu)?;
    let enabled = enabled(cpu, &components);
    let (sum, claimed) = match linux {
        Some(sizes) => sizes,
        None => (standard_end(enabled.iter().copied()), cpu.register(STANDARD_SIZE)?.into()),
    };
    let any_state = linux.is_none() && !cpu.is_at_linux_check;
    if claimed == sum || any_state && is_standard_size(&components, claimed) {
        return Ok(None);
    }
    // A total that fits the last component's usual place speaks against that component's offset.
    if let Some(last) = enabled.iter().rfind(|c| !c.right.supervisor)
        && let Some(usual) = last.usual_offsets()
        && !usual.contains(&last.right.offset)
        && let Some(&offset) =
            usual.iter().find(|&&offset| Shape { offset, ..last.right }.standard_end() == claimed)
    {
        let (at, name, stated) = (last.at(Ebx), last.name(), last.stated.offset);
        return broken(
            format!(
                "{at} puts {name} at {stated}, but {STANDARD_SIZE} has it at its usual {offset}"
            ),
            set(at, offset),
        );
    }
    let mut mend = set_size(STANDARD_SIZE, sum);
    let largest = standard_end(&components);
    if u64::from(cpu.register(LARGEST_SIZE)?) != largest {
        mend = both(mend, set_size(LARGEST_SIZE, largest));
    }
    let proviso = proviso(&components);
    broken(
        format!("{STANDARD_SIZE} says {claimed} bytes, but the components end at {sum}{proviso}"),
        mend,
    )
}

/// Hypervisors often leave the host's larger value here, which only wastes memory.
pub fn largest_size(cpu: &Processor) -> Outcome {
    if !components::is_described(cpu)? || standard(cpu, None).is_ok_and(|wrong| wrong.is_some()) {
        return Ok(None);
    }
    let components = layout::components(cpu)?;
    let (claimed, end) = (cpu.register(LARGEST_SIZE)?, standard_end(&components));
    if u64::from(claimed) >= end {
        return Ok(None);
    }
    let proviso = proviso(&components);
    broken(
        format!(
            "{LARGEST_SIZE} says at most {claimed} bytes, but the components end at {end}{proviso}"
        ),
        set_size(LARGEST_SIZE, end),
    )
}

pub fn compacted_size(cpu: &Processor) -> Outcome {
    if cpu.omits_live_sizes || layout::has_compaction(cpu) == Ok(false) {
        return Ok(None);
    }
    let wrong = |claimed, sum, more: &str| {
        broken(
            format!(
                "{COMPACTED_SIZE} says {claimed} bytes, but the compacted components add up to {sum}{more}"
            ),
            set_size(COMPACTED_SIZE, sum),
        )
    };
    if let Some((sum, claimed)) = linux_sizes(cpu) {
        return wrong(claimed, sum, ", by Linux's own count");
    }
    if !components::is_described(cpu)? || !layout::has_compaction(cpu)? {
        return Ok(None);
    }
    let claimed = u64::from(cpu.register(COMPACTED_SIZE)?);
    let components = layout::components(cpu)?;
    let enabled = enabled(cpu, &components);
    let sum = compacted_end(enabled.iter().copied());
    let possible = if is_as_linux_reads_it(cpu) {
        // Linux turns the LBRs off to read the size, and on again before it prints the leaves.
        let printed = |c: &&Component| {
            c.index == leaf::LBR_COMPONENT || enabled.iter().any(|on| on.index == c.index)
        };
        claimed == sum
            || !cpu.is_at_linux_check && claimed == compacted_end(components.iter().filter(printed))
    } else {
        can_add_up(&components, claimed, cpu.register(STANDARD_SIZE)?.into())
    };
    if possible {
        return Ok(None);
    }
    let mut more = proviso(&components).to_owned();
    let all = compacted_end(&components);
    if all != sum && !is_as_linux_reads_it(cpu) {
        more += &format!(", or {all} with those that Linux leaves off, and no choice of them fits");
    }
    wrong(claimed, sum, &more)
}

/// Whether some choice of components takes `compacted` bytes. Where some choice also explains
/// `standard`, which follows the same XCR0, the one choice must explain both.
fn can_add_up(components: &[Component], compacted: u64, standard: u64) -> bool {
    let explained = is_standard_size(components, standard);
    // Each size that some choice has, and whether that choice fits `standard`.
    let mut sizes = BTreeSet::from([(BASE, !explained || standard == BASE)]);
    let shapes = components.iter().map(|component| component.right);
    for shape in shapes.filter(|shape| !explained || shape.standard_end() <= standard) {
        let grown: Vec<_> = (sizes.iter())
            .map(|&(end, fits)| (shape.end_after(end), fits || shape.standard_end() == standard))
            .filter(|&(end, _)| end <= compacted)
            .collect();
        sizes.extend(grown);
        if sizes.len() > MAX_CANDIDATE_SIZES {
            return true;
        }
    }
    sizes.contains(&(compacted, true))
}
