//! The rules on the LBR state component of leaf 0xD.

use super::layout::{INSTRUCTIONS, has_xsaves};
use super::{Outcome, broken, lbr};
use crate::Register::{Eax, Ecx};
use crate::{Location, Processor, leaf};

const XSS_BITS: Location = Location::new(leaf::XSAVE, 1, Ecx);
const LBR_SIZE: Location = Location::new(leaf::XSAVE, leaf::LBR_COMPONENT, Eax);
const LBR_FLAGS: Location = Location::new(leaf::XSAVE, leaf::LBR_COMPONENT, Ecx);

fn has_xss_bit(cpu: &Processor) -> Result<bool, Location> {
    cpu.flag(XSS_BITS, leaf::XSS_LBR)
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
