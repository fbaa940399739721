//! Near branches.

use iced_x86::Code;
use vpmu::BranchKind;

use super::Outcome;
use super::alu::{holds, mask};
use crate::bits::gpr::RCX;
use crate::cpu::Core;
use crate::decode::Decoded;
use crate::fault::Fault;
use crate::memory::is_canonical;

#[inline(always)]
fn take(core: &mut Core, decoded: &Decoded, target: u64, kind: BranchKind) -> Outcome {
    let from = core.state.rip.wrapping_sub(decoded.length.into());
    core.state.rip = target;
    core.retire_near_branch(from, kind);
    Ok(())
}

#[inline(always)]
fn relative_target(core: &Core, decoded: &Decoded) -> u64 {
    core.state.rip.wrapping_add(decoded.immediate) & mask(decoded.size())
}

#[inline(always)]
fn take_if(core: &mut Core, decoded: &Decoded, condition: bool) -> Outcome {
    core.tally.conditional_branches += 1;
    if condition {
        return take(core, decoded, relative_target(core, decoded), BranchKind::Conditional);
    }
    core.tally.branches += 1;
    Ok(())
}

pub(super) fn jcc(core: &mut Core, decoded: &Decoded) -> Outcome {
    take_if(core, decoded, holds(decoded.instruction.condition_code(), core.state.rflags))
}

/// JCXZ, JECXZ and JRCXZ.
pub(super) fn jump_if_zero_count(core: &mut Core, decoded: &Decoded, size: u8) -> Outcome {
    take_if(core, decoded, core.register(RCX, size) == 0)
}

/// LOOP, LOOPE and LOOPNE.
pub(super) fn count_down(core: &mut Core, decoded: &Decoded) -> Outcome {
    use Code::*;
    let size = match decoded.instruction.code() {
        Loop_rel8_16_CX | Loop_rel8_32_CX | Loope_rel8_16_CX | Loope_rel8_32_CX => 2,
        Loopne_rel8_16_CX | Loopne_rel8_32_CX => 2,
        Loop_rel8_16_RCX | Loop_rel8_64_RCX | Loope_rel8_16_RCX | Loope_rel8_64_RCX => 8,
        Loopne_rel8_16_RCX | Loopne_rel8_64_RCX => 8,
        _ => 4,
    };
    core.set_register(RCX, size, core.state.gpr[RCX].wrapping_sub(1));
    let condition = holds(decoded.instruction.condition_code(), core.state.rflags);
    take_if(core, decoded, condition && core.register(RCX, size) != 0)
}

pub(super) fn jump(core: &mut Core, decoded: &Decoded) -> Outcome {
    take(core, decoded, relative_target(core, decoded), BranchKind::RelativeJump)
}

/// A branch to a non-canonical address faults itself, so it is neither counted nor recorded.
#[inline(always)]
fn canonical(target: u64) -> Result<u64, Fault> {
    Fault::GP.unless(is_canonical(target)).map(|()| target)
}

pub(super) fn jump_indirect(core: &mut Core, decoded: &Decoded) -> Outcome {
    let target = canonical(core.get(decoded, 0)?)?;
    take(core, decoded, target, BranchKind::IndirectJump)
}

pub(super) fn call(core: &mut Core, decoded: &Decoded) -> Outcome {
    core.push(decoded.size(), core.state.rip)?;
    if decoded.immediate & mask(decoded.size()) == 0 {
        // A call to the next instruction only fetches RIP, and is left out of the LBRs.
        core.count_taken_branch();
        return Ok(());
    }
    take(core, decoded, relative_target(core, decoded), BranchKind::RelativeCall)
}

pub(super) fn call_indirect(core: &mut Core, decoded: &Decoded) -> Outcome {
    let target = canonical(core.get(decoded, 0)?)?;
    core.push(decoded.size(), core.state.rip)?;
    take(core, decoded, target, BranchKind::IndirectCall)
}

pub(super) fn ret(core: &mut Core, decoded: &Decoded) -> Outcome {
    let size = match decoded.instruction.code() {
        Code::Retnw | Code::Retnw_imm16 => 2,
        Code::Retnd | Code::Retnd_imm16 => 4,
        _ => 8,
    };
    let target = canonical(core.read_stack(0, size)?)?;
    core.move_stack(i64::from(size) + decoded.immediate as i64);
    take(core, decoded, target, BranchKind::Return)
}
