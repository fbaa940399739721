//! The rules on leaf 0xD: the LBR state component, and the size of the compacted area.

use std::collections::BTreeSet;

use super::{Outcome, broken, lbr};
use crate::Register::{Eax, Ebx, Ecx, Edx};
use crate::{Feature, Location, Processor, leaf};

const INSTRUCTIONS: Location = Location::new(leaf::XSAVE, 1, Eax);
const STANDARD_SIZE: Location = Location::new(leaf::XSAVE, 0, Ebx);
const COMPACTED_SIZE: Location = Location::new(leaf::XSAVE, 1, Ebx);
const XSS_BITS: Location = Location::new(leaf::XSAVE, 1, Ecx);
const LBR_SIZE: Location = Location::new(leaf::XSAVE, leaf::LBR_COMPONENT, Eax);
const LBR_FLAGS: Location = Location::new(leaf::XSAVE, leaf::LBR_COMPONENT, Ecx);

/// How many different sizes the search for a matching set of components may track. Real processors
/// have a few thousand; a table made to have more is not judged.
const MAX_CANDIDATE_SIZES: usize = 1 << 13;

fn has_xss_bit(cpu: &Processor) -> Result<bool, Location> {
    cpu.flag(XSS_BITS, leaf::XSS_LBR)
}

fn has_xsaves(cpu: &Processor) -> Result<bool, Location> {
    cpu.flag(INSTRUCTIONS, Feature::Xsaves.flag().mask)
}

/// Tools list only the components that subleaves 0 and 1 announce, so one that is neither
/// announced nor listed has no size.
pub fn lbr_state_size(cpu: &Processor) -> Result<u32, Location> {
    cpu.register(LBR_SIZE).or_else(|missing| if has_xss_bit(cpu)? { Err(missing) } else { Ok(0) })
}

/// The greatest depth, and the size of the state at that depth.
fn implied_size(cpu: &Processor) -> Result<Option<(usize, u32)>, Location> {
    Ok(lbr::depths(cpu)?.last().map(|&depth| (depth, xsave::lbr_size(depth) as u32)))
}

pub fn lbr_size(cpu: &Processor) -> Outcome {
    let Some((depth, implied)) = implied_size(cpu)? else { return Ok(None) };
    let size = lbr_state_size(cpu)?;
    if size == 0 || size == implied {
        return Ok(None);
    }
    let (difference, direction) =
        (size.abs_diff(implied), if size > implied { "more" } else { "fewer" });
    broken(
        format!(
            "{LBR_SIZE} says that the LBR state takes {size} bytes, {difference} {direction} than the \
             40 + 24 x {depth} = {implied} that leaf 0x1c implies"
        ),
        cpu.mend(LBR_SIZE, u32::MAX, implied),
    )
}

pub fn lbr_described(cpu: &Processor) -> Outcome {
    if !has_xss_bit(cpu)? || lbr_state_size(cpu)? != 0 {
        return Ok(None);
    }
    broken(
        format!("{XSS_BITS} announces state component 15, but {LBR_SIZE} gives it 0 bytes"),
        match implied_size(cpu) {
            Ok(Some((_, size))) => cpu.mend(LBR_SIZE, u32::MAX, size),
            _ => cpu.mend(XSS_BITS, leaf::XSS_LBR, 0),
        },
    )
}

pub fn xss_bit(cpu: &Processor) -> Outcome {
    if !lbr::is_present(cpu)? || has_xss_bit(cpu)? || !has_xsaves(cpu)? {
        return Ok(None);
    }
    match lbr_state_size(cpu)? {
        0 => Ok(None),
        size => broken(
            format!(
                "{LBR_SIZE} gives the LBR state {size} bytes, but bit 15 of {XSS_BITS} is clear"
            ),
            cpu.mend(XSS_BITS, leaf::XSS_LBR, leaf::XSS_LBR),
        ),
    }
}

pub fn xss_needs_lbr(cpu: &Processor) -> Outcome {
    if lbr::is_present(cpu)? || !has_xss_bit(cpu)? {
        return Ok(None);
    }
    broken(
        format!(
            "{XSS_BITS} announces the LBR state, but bit 19 of {} is clear",
            lbr::FEATURE_FLAGS
        ),
        cpu.mend(XSS_BITS, leaf::XSS_LBR, 0),
    )
}

pub fn xss_needs_xsaves(cpu: &Processor) -> Outcome {
    if !has_xss_bit(cpu)? || has_xsaves(cpu)? {
        return Ok(None);
    }
    broken(
        format!("{XSS_BITS} announces the LBR state, but {INSTRUCTIONS} lacks XSAVES, bit 3"),
        cpu.mend(XSS_BITS, leaf::XSS_LBR, 0),
    )
}

pub fn supervisor_state(cpu: &Processor) -> Outcome {
    if lbr_state_size(cpu)? == 0 || cpu.flag(LBR_FLAGS, leaf::SUPERVISOR_COMPONENT)? {
        return Ok(None);
    }
    broken(
        format!("the LBR state is supervisor state, but bit 0 of {LBR_FLAGS} is clear"),
        cpu.mend(LBR_FLAGS, leaf::SUPERVISOR_COMPONENT, leaf::SUPERVISOR_COMPONENT),
    )
}

/// A state component beyond the legacy area.
struct Component {
    size: u64,
    aligned: bool,
    /// Where it ends in the standard format. Zero for supervisor state, which has no place there.
    standard_end: u64,
}

impl Component {
    fn end_after(&self, offset: u64) -> u64 {
        offset.next_multiple_of(if self.aligned { xsave::ALIGNMENT } else { 1 }) + self.size
    }
}

pub fn compacted_size(cpu: &Processor) -> Outcome {
    match (compacted_size_by_leaves(cpu), cpu.linux_sizes) {
        (Ok(None) | Err(_), Some((sum, claimed))) if sum != claimed => broken(
            format!(
                "with the components that Linux enabled, {COMPACTED_SIZE} said {claimed} bytes, but they add up to {sum}"
            ),
            cpu.mend(COMPACTED_SIZE, u32::MAX, sum),
        ),
        (outcome, _) => outcome,
    }
}

/// The size follows XCR0 | IA32_XSS, which a dump does not hold. So it is wrong only when no choice
/// of components adds up to it.
fn compacted_size_by_leaves(cpu: &Processor) -> Outcome {
    if !cpu.flag(INSTRUCTIONS, Feature::Xsavec.flag().mask | Feature::Xsaves.flag().mask)? {
        return Ok(None);
    }
    let claimed = u64::from(cpu.register(COMPACTED_SIZE)?);
    let components = components(cpu)?;
    // Linux reads the size with the LBRs off, and with every other component that it knows on.
    let sum = |keep: fn(&Component) -> bool| {
        components
            .iter()
            .filter(|c| keep(c))
            .fold(xsave::HEADER.end as u64, |end, c| c.end_after(end))
    };
    let user = sum(|component| component.standard_end != 0);
    let possible = match cpu.enabled_components {
        Some(_) => claimed == sum(|_| true),
        None => can_add_up(&components, claimed, cpu.register(STANDARD_SIZE)?.into()),
    };
    if possible {
        return Ok(None);
    }
    let mut problem = format!(
        "{COMPACTED_SIZE} says {claimed} bytes, but the compacted components add up to {user}"
    );
    if user != sum(|_| true) {
        problem += &format!(
            ", or {} with all supervisor state, and no choice of them fits",
            sum(|_| true)
        );
    }
    broken(problem, cpu.mend(COMPACTED_SIZE, u32::MAX, u32::try_from(user).unwrap_or(u32::MAX)))
}

/// The components that may be enabled, in the order of the compacted format.
fn components(cpu: &Processor) -> Result<Vec<Component>, Location> {
    let read = |subleaf, register| {
        cpu.register(Location::new(leaf::XSAVE, subleaf, register)).map(u64::from)
    };
    let user = read(0, Edx)? << 32 | read(0, Eax)?;
    let supervisor = read(1, Edx)? << 32 | read(1, Ecx)?;
    let candidates = cpu.enabled_components.unwrap_or(user | supervisor);
    (leaf::AVX_COMPONENT..63)
        .filter(|index| candidates >> index & 1 != 0)
        .map(|index| {
            let size = read(index, Eax)?;
            Ok(Component {
                size,
                aligned: read(index, Ecx)? & u64::from(leaf::ALIGNED_COMPONENT) != 0,
                standard_end: if user >> index & 1 != 0 { read(index, Ebx)? + size } else { 0 },
            })
        })
        .collect()
}

/// Whether some choice of components takes `compacted` bytes. Where some choice also explains
/// `standard`, which follows the same XCR0, the one choice must explain both.
fn can_add_up(components: &[Component], compacted: u64, standard: u64) -> bool {
    let base = xsave::HEADER.end as u64;
    let explained = standard == base || components.iter().any(|c| c.standard_end == standard);
    // Each size that some choice has, and whether that choice fits `standard`.
    let mut sizes = BTreeSet::from([(base, !explained || standard == base)]);
    for component in components.iter().filter(|c| !explained || c.standard_end <= standard) {
        let grown: Vec<_> = (sizes.iter())
            .map(|&(end, fits)| {
                (component.end_after(end), fits || component.standard_end == standard)
            })
            .filter(|&(end, _)| end <= compacted)
            .collect();
        sizes.extend(grown);
        if sizes.len() > MAX_CANDIDATE_SIZES {
            return true;
        }
    }
    sizes.contains(&(compacted, true))
}
