//! Moving data between registers, memory and the stack.

use std::hash::{BuildHasher, RandomState};

use iced_x86::Code;

use super::Outcome;
use super::alu::{bits, holds, mask, sign_extend};
use crate::bits::gpr::{RAX, RBP, RBX, RDX, RSP};
use crate::bits::rflags::{CF, OF, STATUS};
use crate::cpu::Core;
use crate::decode::Decoded;

/// MOV and MOVZX.
pub(super) fn mov(core: &mut Core, decoded: &Decoded) -> Outcome {
    let value = core.get(decoded, 1)?;
    core.set(decoded, 0, value)
}

pub(super) fn movsx(core: &mut Core, decoded: &Decoded) -> Outcome {
    let value = sign_extend(core.get(decoded, 1)?, decoded.operands[1].size);
    core.set(decoded, 0, value as u64)
}

pub(super) fn lea(core: &mut Core, decoded: &Decoded) -> Outcome {
    core.set(decoded, 0, core.offset(decoded))
}

/// MOVBE, with `source` 1, and BSWAP, with `source` 0.
pub(super) fn swap_bytes(core: &mut Core, decoded: &Decoded, source: usize) -> Outcome {
    let value = core.get(decoded, source)?.swap_bytes() >> (64 - bits(decoded.size()));
    core.set(decoded, 0, value)
}

pub(super) fn cmov(core: &mut Core, decoded: &Decoded) -> Outcome {
    // The source is read, and the destination zero-extended, whatever the condition.
    let (old, new) = (core.get(decoded, 0)?, core.get(decoded, 1)?);
    let taken = holds(decoded.instruction.condition_code(), core.state.rflags);
    core.set(decoded, 0, if taken { new } else { old })
}

pub(super) fn setcc(core: &mut Core, decoded: &Decoded) -> Outcome {
    core.set(decoded, 0, holds(decoded.instruction.condition_code(), core.state.rflags).into())
}

/// CBW, CWDE and CDQE, which give a result of `size` bytes.
pub(super) fn widen_accumulator(core: &mut Core, size: u8) -> Outcome {
    core.set_register(RAX, size, sign_extend(core.state.gpr[RAX], size / 2) as u64);
    Ok(())
}

/// CWD, CDQ and CQO.
pub(super) fn spread_sign(core: &mut Core, size: u8) -> Outcome {
    core.set_register(RDX, size, (sign_extend(core.state.gpr[RAX], size) >> 63) as u64);
    Ok(())
}

pub(super) fn xlat(core: &mut Core, decoded: &Decoded) -> Outcome {
    let offset =
        core.state.gpr[RBX].wrapping_add(core.register(RAX, 1)) & mask(decoded.address.size);
    let value = core.read(core.state.linear(decoded.address.segment.into(), offset), 1)?;
    core.set_register(RAX, 1, value);
    Ok(())
}

pub(super) fn lahf(core: &mut Core, _: &Decoded) -> Outcome {
    core.set_register(RAX, 2, core.state.rflags << 8 | core.register(RAX, 1));
    Ok(())
}

pub(super) fn sahf(core: &mut Core, _: &Decoded) -> Outcome {
    let ah = core.state.gpr[RAX] >> 8;
    core.state.set_flags(STATUS & !OF, ah);
    Ok(())
}

/// RDRAND and RDSEED. Each `RandomState` is SipHash under a fresh key, seeded by the host kernel.
pub(super) fn random(core: &mut Core, decoded: &Decoded) -> Outcome {
    core.state.set_flags(STATUS, CF);
    core.set(decoded, 0, RandomState::new().hash_one(()))
}

/// How many bytes a PUSH, POP or near CALL moves the stack pointer by.
#[inline(always)]
pub(crate) fn stack_operand_size(decoded: &Decoded) -> u8 {
    decoded.instruction.stack_pointer_increment().unsigned_abs() as u8
}

pub(super) fn push(core: &mut Core, decoded: &Decoded) -> Outcome {
    let value = core.get(decoded, 0)?;
    core.push(decoded.size(), value)
}

pub(super) fn pop(core: &mut Core, decoded: &Decoded) -> Outcome {
    let rsp = core.state.gpr[RSP];
    let value = core.pop(decoded.size())?;
    // A destination in memory is addressed with the new RSP.
    core.set(decoded, 0, value).inspect_err(|_| core.state.gpr[RSP] = rsp)
}

pub(super) fn pusha(core: &mut Core, decoded: &Decoded) -> Outcome {
    let registers = core.state.gpr;
    core.push_all(stack_operand_size(decoded) / 8, &registers[..8])
}

pub(super) fn popa(core: &mut Core, decoded: &Decoded) -> Outcome {
    let size = stack_operand_size(decoded) / 8;
    let mut values = [0; 8];
    for (slot, value) in (0..).zip(values.iter_mut().rev()) {
        *value = core.read_stack(slot * i64::from(size), size)?;
    }
    for (number, value) in values.into_iter().enumerate().filter(|&(number, _)| number != RSP) {
        core.set_register(number, size, value);
    }
    core.move_stack(8 * i64::from(size));
    Ok(())
}

fn frame_operand_size(decoded: &Decoded) -> u8 {
    match decoded.instruction.code() {
        Code::Enterw_imm16_imm8 | Code::Leavew => 2,
        Code::Enterd_imm16_imm8 | Code::Leaved => 4,
        _ => 8,
    }
}

pub(super) fn enter(core: &mut Core, decoded: &Decoded) -> Outcome {
    let size = frame_operand_size(decoded);
    let (rsp, rbp) = (core.state.gpr[RSP], core.state.gpr[RBP]);
    let frame = rsp.wrapping_sub(size.into());
    let level = decoded.instruction.immediate8_2nd() % 32;
    let (level, step) = (i64::from(level), i64::from(size));
    // Each outer frame pointer is read after the push before it, since the two may overlap.
    for slot in 0..=level {
        let value = match slot {
            0 => rbp,
            _ if slot == level => frame,
            _ => core.read_stack((rbp.wrapping_sub(rsp) as i64).wrapping_sub(slot * step), size)?,
        };
        core.write_stack(-(slot + 1) * step, size, value)?;
    }
    core.set_register(RBP, size, frame);
    core.move_stack(-(level + 1) * step - i64::from(decoded.instruction.immediate16()));
    Ok(())
}

pub(super) fn leave(core: &mut Core, decoded: &Decoded) -> Outcome {
    let size = frame_operand_size(decoded);
    let to_frame = core.state.gpr[RBP].wrapping_sub(core.state.gpr[RSP]) as i64;
    let saved = core.read_stack(to_frame, size)?;
    core.move_stack(to_frame.wrapping_add(size.into()));
    core.set_register(RBP, size, saved);
    Ok(())
}
