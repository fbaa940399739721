//! Integer arithmetic as pure functions: operands of `size` bytes in, a result and RFLAGS out.

use iced_x86::ConditionCode;

use crate::bits::rflags::{AF, CF, OF, PF, SF, STATUS, ZF};

/// An operation on two zero-extended operands, given the size and the old RFLAGS.
pub(crate) type Operation = fn(u64, u64, u8, u64) -> (u64, u64);

#[inline(always)]
pub(crate) fn mask(size: u8) -> u64 {
    u64::MAX.wrapping_shr(64_u32.wrapping_sub(bits(size)))
}

#[inline(always)]
pub(crate) fn bits(size: u8) -> u32 {
    8 * u32::from(size)
}

#[inline(always)]
pub(crate) fn sign_extend(value: u64, size: u8) -> i64 {
    let spare = 64_u32.wrapping_sub(bits(size));
    (value as i64).wrapping_shl(spare).wrapping_shr(spare)
}

#[inline(always)]
fn is_negative(value: u64, size: u8) -> bool {
    sign_extend(value, size) < 0
}

/// `flag` if `condition` holds, else nothing.
#[inline(always)]
pub(crate) fn when(condition: bool, flag: u64) -> u64 {
    u64::from(condition) * flag
}

/// ZF, SF and PF for `result`.
#[inline(always)]
pub(crate) fn result_flags(result: u64, size: u8) -> u64 {
    when(result & mask(size) == 0, ZF)
        | when(is_negative(result, size), SF)
        | when((result as u8).count_ones().is_multiple_of(2), PF)
}

/// Sets the flags after an addition or subtraction. Bit n of `carries` is the carry out of bit n.
#[inline(always)]
fn with_carries(result: u64, carries: u64, size: u8, rflags: u64) -> (u64, u64) {
    let flags = when(is_negative(carries, size), CF)
        | when(is_negative(carries ^ carries << 1, size), OF)
        | carries << 1 & AF;
    (result & mask(size), rflags & !STATUS | flags | result_flags(result, size))
}

#[inline(always)]
pub(crate) fn adc(a: u64, b: u64, size: u8, rflags: u64) -> (u64, u64) {
    let sum = a.wrapping_add(b).wrapping_add(rflags & CF);
    with_carries(sum, a & b | (a | b) & !sum, size, rflags)
}

#[inline(always)]
pub(crate) fn sbb(a: u64, b: u64, size: u8, rflags: u64) -> (u64, u64) {
    let difference = a.wrapping_sub(b).wrapping_sub(rflags & CF);
    with_carries(difference, !a & b | (!a | b) & difference, size, rflags)
}

#[inline(always)]
pub(crate) fn add(a: u64, b: u64, size: u8, rflags: u64) -> (u64, u64) {
    adc(a, b, size, rflags & !CF)
}

#[inline(always)]
pub(crate) fn sub(a: u64, b: u64, size: u8, rflags: u64) -> (u64, u64) {
    sbb(a, b, size, rflags & !CF)
}

#[inline(always)]
pub(crate) fn logical(result: u64, size: u8, rflags: u64) -> (u64, u64) {
    (result, rflags & !STATUS | result_flags(result, size))
}

#[inline(always)]
pub(crate) fn and(a: u64, b: u64, size: u8, rflags: u64) -> (u64, u64) {
    logical(a & b, size, rflags)
}

#[inline(always)]
pub(crate) fn or(a: u64, b: u64, size: u8, rflags: u64) -> (u64, u64) {
    logical(a | b, size, rflags)
}

#[inline(always)]
pub(crate) fn xor(a: u64, b: u64, size: u8, rflags: u64) -> (u64, u64) {
    logical(a ^ b, size, rflags)
}

pub(crate) fn inc(a: u64, _: u64, size: u8, rflags: u64) -> (u64, u64) {
    let (result, flags) = add(a, 1, size, rflags);
    (result, flags & !CF | rflags & CF)
}

pub(crate) fn dec(a: u64, _: u64, size: u8, rflags: u64) -> (u64, u64) {
    let (result, flags) = sub(a, 1, size, rflags);
    (result, flags & !CF | rflags & CF)
}

pub(crate) fn neg(a: u64, _: u64, size: u8, rflags: u64) -> (u64, u64) {
    sub(0, a, size, rflags)
}

pub(crate) fn not(a: u64, _: u64, _: u8, rflags: u64) -> (u64, u64) {
    (!a, rflags)
}

pub(crate) fn adcx(a: u64, b: u64, size: u8, rflags: u64) -> (u64, u64) {
    let (sum, flags) = adc(a, b, size, rflags);
    (sum, rflags & !CF | flags & CF)
}

pub(crate) fn adox(a: u64, b: u64, size: u8, rflags: u64) -> (u64, u64) {
    let (sum, flags) = adc(a, b, size, when(rflags & OF != 0, CF));
    (sum, rflags & !OF | when(flags & CF != 0, OF))
}

/// The bits of a shift count that the processor uses.
#[inline(always)]
pub(crate) fn shift_count(count: u64, size: u8) -> u32 {
    count as u32 & if size == 8 { 63 } else { 31 }
}

/// Finishes a shift by `count`. A count of zero changes no flag.
#[inline(always)]
fn shifted(a: u64, result: u64, carry: bool, count: u32, size: u8, rflags: u64) -> (u64, u64) {
    if count == 0 {
        return (a, rflags);
    }
    let flags = when(carry, CF) | when(is_negative(a ^ result, size), OF);
    (result, rflags & !STATUS | flags | result_flags(result, size))
}

/// SHLD: shifts `a` left, filling from `fill`.
#[inline(always)]
pub(crate) fn shld(a: u64, fill: u64, count: u64, size: u8, rflags: u64) -> (u64, u64) {
    let (count, width) = (shift_count(count, size), bits(size));
    let joined = u128::from(a) << width | u128::from(fill);
    let carry = u128::from(a) << count >> width & 1 != 0;
    shifted(a, (joined << count >> width) as u64, carry, count, size, rflags)
}

/// SHRD: shifts `a` right, filling from `fill`.
#[inline(always)]
pub(crate) fn shrd(a: u64, fill: u64, count: u64, size: u8, rflags: u64) -> (u64, u64) {
    let count = shift_count(count, size);
    let joined = u128::from(fill) << bits(size) | u128::from(a);
    shifted(a, (joined >> count) as u64, joined << 1 >> count & 1 != 0, count, size, rflags)
}

pub(crate) fn shl(a: u64, count: u64, size: u8, rflags: u64) -> (u64, u64) {
    shld(a, 0, count, size, rflags)
}

pub(crate) fn shr(a: u64, count: u64, size: u8, rflags: u64) -> (u64, u64) {
    shrd(a, 0, count, size, rflags)
}

pub(crate) fn sar(a: u64, count: u64, size: u8, rflags: u64) -> (u64, u64) {
    shrd(a, (sign_extend(a, size) >> 63) as u64, count, size, rflags)
}

/// Rotates the low `width` bits of `value` left by `count`.
fn rotate(value: u128, count: u32, width: u32) -> u128 {
    let count = count % width;
    (value << count | value >> (width - count)) & ((1 << width) - 1)
}

/// Finishes a rotation, which changes only CF and OF.
fn rotated(a: u64, result: u64, carry: bool, count: u32, size: u8, rflags: u64) -> (u64, u64) {
    let (result, flags) = shifted(a, result, carry, count, size, rflags);
    (result, rflags & !(CF | OF) | flags & (CF | OF))
}

pub(crate) fn rol(a: u64, count: u64, size: u8, rflags: u64) -> (u64, u64) {
    let count = shift_count(count, size);
    let result = rotate(a.into(), count, bits(size)) as u64;
    rotated(a, result, result & 1 != 0, count, size, rflags)
}

pub(crate) fn ror(a: u64, count: u64, size: u8, rflags: u64) -> (u64, u64) {
    let (count, width) = (shift_count(count, size), bits(size));
    let result = rotate(a.into(), width - count % width, width) as u64;
    rotated(a, result, is_negative(result, size), count, size, rflags)
}

fn rotate_through_carry(a: u64, count: u64, size: u8, rflags: u64, left: bool) -> (u64, u64) {
    let (count, width) = (shift_count(count, size), bits(size) + 1);
    let joined = u128::from(rflags & CF) << bits(size) | u128::from(a);
    let result = rotate(joined, if left { count } else { width - count % width }, width);
    rotated(a, result as u64, result >> bits(size) != 0, count, size, rflags)
}

pub(crate) fn rcl(a: u64, count: u64, size: u8, rflags: u64) -> (u64, u64) {
    rotate_through_carry(a, count, size, rflags, true)
}

pub(crate) fn rcr(a: u64, count: u64, size: u8, rflags: u64) -> (u64, u64) {
    rotate_through_carry(a, count, size, rflags, false)
}

/// Whether the condition of a Jcc, SETcc or CMOVcc holds.
#[inline(always)]
pub(crate) fn holds(condition: ConditionCode, rflags: u64) -> bool {
    let set = |flags: u64| rflags & flags != 0;
    let less = set(SF) != set(OF);
    match condition {
        ConditionCode::None => true,
        ConditionCode::o => set(OF),
        ConditionCode::no => !set(OF),
        ConditionCode::b => set(CF),
        ConditionCode::ae => !set(CF),
        ConditionCode::e => set(ZF),
        ConditionCode::ne => !set(ZF),
        ConditionCode::be => set(CF | ZF),
        ConditionCode::a => !set(CF | ZF),
        ConditionCode::s => set(SF),
        ConditionCode::ns => !set(SF),
        ConditionCode::p => set(PF),
        ConditionCode::np => !set(PF),
        ConditionCode::l => less,
        ConditionCode::ge => !less,
        ConditionCode::le => less || set(ZF),
        ConditionCode::g => !less && !set(ZF),
    }
}
