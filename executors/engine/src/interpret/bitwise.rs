//! Bit tests, scans and counts, and the BMI instructions.

use super::Outcome;
use super::alu::{self, bits, mask, shift_count, sign_extend, when};
use crate::bits::rflags::{CF, STATUS, ZF};
use crate::cpu::Core;
use crate::decode::{Decoded, Place};

/// BT, and with `change` BTS, BTR and BTC. `change` takes the operand and the bit's mask.
pub(super) fn test(
    core: &mut Core,
    decoded: &Decoded,
    change: Option<fn(u64, u64) -> u64>,
) -> Outcome {
    let (size, position) = (decoded.size(), core.get(decoded, 1)?);
    let bit = 1 << (position % u64::from(bits(size)));
    let [target, source, _] = decoded.operands;
    let old = if target.place == Place::Memory && source.place != Place::Immediate {
        // A register's position is signed, and reaches beyond the operand.
        let words = sign_extend(position, size) >> bits(size).trailing_zeros();
        let offset = core.offset(decoded).wrapping_add_signed(words * i64::from(size));
        let linear =
            core.state.linear(decoded.address.segment.into(), offset & mask(decoded.address.size));
        let locked = decoded.instruction.has_lock_prefix();
        match change {
            Some(change) => core.update(linear, size, locked, |old| (change(old, bit), old))?,
            None => core.read(linear, size)?,
        }
    } else {
        match change {
            Some(change) => core.modify(decoded, |old| (change(old, bit), old))?,
            None => core.get(decoded, 0)?,
        }
    };
    core.state.set_flags(CF, when(old & bit != 0, CF));
    Ok(())
}

/// BSF and BSR. With no bit set, the destination is left alone, as on every real processor.
pub(super) fn scan(core: &mut Core, decoded: &Decoded, find: fn(u64) -> u32) -> Outcome {
    let source = core.get(decoded, 1)?;
    core.state.set_flags(ZF, when(source == 0, ZF));
    if source == 0 { Ok(()) } else { core.set(decoded, 0, find(source).into()) }
}

/// TZCNT and LZCNT. `count` takes the operand and its width.
pub(super) fn count_zeros(
    core: &mut Core,
    decoded: &Decoded,
    count: fn(u64, u32) -> u32,
) -> Outcome {
    let source = core.get(decoded, 1)?;
    let zeros = count(source, bits(decoded.size()));
    core.state.set_flags(CF | ZF, when(source == 0, CF) | when(zeros == 0, ZF));
    core.set(decoded, 0, zeros.into())
}

pub(super) fn popcnt(core: &mut Core, decoded: &Decoded) -> Outcome {
    let source = core.get(decoded, 1)?;
    core.state.set_flags(STATUS, when(source == 0, ZF));
    core.set(decoded, 0, source.count_ones().into())
}

/// A BMI instruction that sets flags. `operation` takes the sources and the size, and gives the
/// result and CF.
pub(super) fn with_flags(
    core: &mut Core,
    decoded: &Decoded,
    operation: fn(u64, u64, u8) -> (u64, bool),
) -> Outcome {
    let (result, carry) = operation(core.get(decoded, 1)?, core.get(decoded, 2)?, decoded.size());
    core.state.rflags = alu::logical(result, decoded.size(), core.state.rflags).1 | when(carry, CF);
    core.set(decoded, 0, result)
}

/// A BMI instruction that leaves the flags alone.
pub(super) fn without_flags(
    core: &mut Core,
    decoded: &Decoded,
    operation: fn(u64, u64, u8) -> u64,
) -> Outcome {
    let result = operation(core.get(decoded, 1)?, core.get(decoded, 2)?, decoded.size());
    core.set(decoded, 0, result)
}

fn low_bits(value: u64, count: u8) -> u64 {
    value & !u64::MAX.unbounded_shl(count.into())
}

pub(super) fn bextr(source: u64, control: u64, _: u8) -> (u64, bool) {
    (low_bits(source.unbounded_shr((control as u8).into()), (control >> 8) as u8), false)
}

pub(super) fn bzhi(source: u64, index: u64, size: u8) -> (u64, bool) {
    (low_bits(source, index as u8), u32::from(index as u8) >= bits(size))
}

pub(super) fn sarx(source: u64, count: u64, size: u8) -> u64 {
    (sign_extend(source, size) >> shift_count(count, size)) as u64
}

/// The positions of the bits set in `selector`, lowest first, each with its rank.
fn selected(selector: u64) -> impl Iterator<Item = (usize, u32)> {
    (0..64).filter(move |position| selector >> position & 1 != 0).enumerate()
}

pub(super) fn pdep(source: u64, selector: u64, _: u8) -> u64 {
    selected(selector).fold(0, |result, (rank, position)| result | (source >> rank & 1) << position)
}

pub(super) fn pext(source: u64, selector: u64, _: u8) -> u64 {
    selected(selector).fold(0, |result, (rank, position)| result | (source >> position & 1) << rank)
}
