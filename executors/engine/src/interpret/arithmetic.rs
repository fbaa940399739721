//! Arithmetic, logic, shifts, multiplication, division and the atomic exchanges.

use super::Outcome;
use super::alu::{self, Operation, bits, mask, sign_extend, when};
use crate::bits::gpr::{RAX, RBX, RCX, RDX};
use crate::bits::rflags::{CF, OF, STATUS, ZF};
use crate::cpu::Core;
use crate::decode::{Decoded, Place};
use crate::fault::Fault;

/// `first = operation(first, second)`.
#[inline(always)]
pub(super) fn apply(core: &mut Core, decoded: &Decoded, operation: Operation) -> Outcome {
    let (second, rflags) = (core.get(decoded, 1)?, core.state.rflags);
    core.state.rflags =
        core.modify(decoded, |first| operation(first, second, decoded.size(), rflags))?;
    Ok(())
}

/// Sets the flags as `apply` would, and drops the result.
#[inline(always)]
pub(super) fn compare(core: &mut Core, decoded: &Decoded, operation: Operation) -> Outcome {
    let (first, second) = (core.get(decoded, 0)?, core.get(decoded, 1)?);
    core.state.rflags = operation(first, second, decoded.size(), core.state.rflags).1;
    Ok(())
}

/// SHLD and SHRD.
pub(super) fn double_shift(
    core: &mut Core,
    decoded: &Decoded,
    shift: fn(u64, u64, u64, u8, u64) -> (u64, u64),
) -> Outcome {
    let (fill, count, rflags) = (core.get(decoded, 1)?, core.get(decoded, 2)?, core.state.rflags);
    core.state.rflags = core.modify(decoded, |a| shift(a, fill, count, decoded.size(), rflags))?;
    Ok(())
}

/// The double-width product, and whether it overflows `size` bytes.
fn product(a: u64, b: u64, size: u8, signed: bool) -> (u128, bool) {
    if signed {
        let product = i128::from(sign_extend(a, size)) * i128::from(sign_extend(b, size));
        (product as u128, product != sign_extend(product as u64, size).into())
    } else {
        let product = u128::from(a) * u128::from(b);
        (product, product >> bits(size) != 0)
    }
}

/// Writes AH:AL, DX:AX, EDX:EAX or RDX:RAX.
fn set_accumulators(core: &mut Core, size: u8, high: u64, low: u64) {
    if size == 1 {
        core.set_register(RAX, 2, high << 8 | low & 0xFF);
    } else {
        core.set_register(RAX, size, low);
        core.set_register(RDX, size, high);
    }
}

/// MUL, and IMUL with one operand.
pub(super) fn widening_multiply(core: &mut Core, decoded: &Decoded, signed: bool) -> Outcome {
    let size = decoded.size();
    let (product, overflow) =
        product(core.register(RAX, size), core.get(decoded, 0)?, size, signed);
    set_accumulators(core, size, (product >> bits(size)) as u64, product as u64);
    core.state.set_flags(CF | OF, when(overflow, CF | OF));
    Ok(())
}

/// IMUL with two or three operands: the last two are the factors.
pub(super) fn multiply(core: &mut Core, decoded: &Decoded) -> Outcome {
    let last = if decoded.operands[2].place == Place::Immediate { 2 } else { 1 };
    let (a, b) = (core.get(decoded, last - 1)?, core.get(decoded, last)?);
    let (product, overflow) = product(a, b, decoded.size(), true);
    core.state.set_flags(CF | OF, when(overflow, CF | OF));
    core.set(decoded, 0, product as u64)
}

pub(super) fn mulx(core: &mut Core, decoded: &Decoded) -> Outcome {
    let size = decoded.size();
    let (product, _) = product(core.register(RDX, size), core.get(decoded, 2)?, size, false);
    core.set(decoded, 1, product as u64)?;
    core.set(decoded, 0, (product >> bits(size)) as u64)
}

pub(super) fn divide(core: &mut Core, decoded: &Decoded, signed: bool) -> Outcome {
    let size = decoded.size();
    let divisor = core.get(decoded, 0)?;
    let high = if size == 1 { core.register(RAX, 2) >> 8 } else { core.register(RDX, size) };
    let low = core.register(RAX, size);
    let (quotient, remainder) = if signed {
        let dividend = i128::from(sign_extend(high, size)) << bits(size) | i128::from(low);
        let divisor = i128::from(sign_extend(divisor, size));
        let quotient = dividend.checked_div(divisor).ok_or(Fault::DE)?;
        Fault::DE.unless(quotient == sign_extend(quotient as u64, size).into())?;
        (quotient as u64, (dividend - quotient * divisor) as u64)
    } else {
        Fault::DE.unless(high < divisor)?;
        let dividend = u128::from(high) << bits(size) | u128::from(low);
        let quotient = (dividend / u128::from(divisor)) as u64;
        (quotient, (dividend as u64).wrapping_sub(quotient.wrapping_mul(divisor)))
    };
    set_accumulators(core, size, remainder, quotient);
    Ok(())
}

pub(super) fn xchg(core: &mut Core, decoded: &Decoded) -> Outcome {
    let second = core.get(decoded, 1)?;
    let first = if decoded.operands[0].place == Place::Memory {
        core.update(core.address(decoded), decoded.size(), true, |first| (second, first))?
    } else {
        core.modify(decoded, |first| (second, first))?
    };
    core.set(decoded, 1, first)
}

pub(super) fn xadd(core: &mut Core, decoded: &Decoded) -> Outcome {
    let (second, rflags) = (core.get(decoded, 1)?, core.state.rflags);
    let (first, rflags) = core.modify(decoded, |first| {
        let (sum, rflags) = alu::add(first, second, decoded.size(), rflags);
        (sum, (first, rflags))
    })?;
    core.state.rflags = rflags;
    // The sum is written last, so it wins when both operands are one register.
    if decoded.operands[0].place == decoded.operands[1].place {
        return Ok(());
    }
    core.set(decoded, 1, first)
}

pub(super) fn cmpxchg(core: &mut Core, decoded: &Decoded) -> Outcome {
    let size = decoded.size();
    let (expected, new) = (core.register(RAX, size), core.get(decoded, 1)?);
    // Memory is written either way. A register is not, so it keeps its upper half on a mismatch.
    let found = if decoded.operands[0].place == Place::Memory || core.get(decoded, 0)? == expected {
        core.modify(decoded, |found| (if found == expected { new } else { found }, found))?
    } else {
        core.get(decoded, 0)?
    };
    core.state.set_flags(STATUS, alu::sub(expected, found, size, 0).1);
    if found != expected {
        core.set_register(RAX, size, found);
    }
    Ok(())
}

/// CMPXCHG8B and CMPXCHG16B.
pub(super) fn cmpxchg_pair(core: &mut Core, decoded: &Decoded) -> Outcome {
    let half = decoded.size() / 2;
    let pair = |high, low| {
        u128::from(core.register(high, half)) << bits(half) | u128::from(core.register(low, half))
    };
    let (expected, new) = (pair(RDX, RAX), pair(RCX, RBX));
    let found = if half == 8 {
        core.compare_exchange_16(core.address(decoded), expected, new)?
    } else {
        let exchange = |found| (if found == expected as u64 { new as u64 } else { found }, found);
        core.modify(decoded, exchange)?.into()
    };
    core.state.set_flags(ZF, when(found == expected, ZF));
    if found != expected {
        set_accumulators(core, half, (found >> bits(half)) as u64, found as u64 & mask(half));
    }
    Ok(())
}
