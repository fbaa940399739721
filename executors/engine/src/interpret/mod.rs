//! The interpreter for integer instructions, and the table that picks each instruction's handler.

pub(crate) mod alu;
mod arithmetic;
mod bitwise;
mod branch;
mod operands;
mod string;
mod transfer;

use iced_x86::{ConditionCode, FlowControl, Instruction, Mnemonic};

use self::alu::shift_count;
use self::arithmetic::{apply, compare};
use self::bitwise::{with_flags, without_flags};
use self::string::Kind;
pub(crate) use self::transfer::stack_operand_size;
use crate::bits::rflags::{CF, DF};
use crate::cpu::Core;
use crate::decode::{Handler, Operand, Place};
use crate::fault::Fault;
use crate::system;

/// Whether an instruction retired.
pub(crate) type Outcome = Result<(), Fault>;

/// The handler of an integer or system instruction.
pub(crate) fn handler(instruction: &Instruction, operands: &[Operand; 3]) -> Option<Handler> {
    if instruction.is_string_instruction() {
        return string_handler(instruction.mnemonic());
    }
    system::handler(instruction)
        .or_else(|| branch_handler(instruction, operands[0].place == Place::Immediate))
        .or_else(|| arithmetic_handler(instruction))
        .or_else(|| bitwise_handler(instruction.mnemonic()))
        .or_else(|| transfer_handler(instruction))
}

fn string_handler(mnemonic: Mnemonic) -> Option<Handler> {
    use Mnemonic::*;
    Some(match mnemonic {
        Movsb | Movsw | Movsd | Movsq => |c, d| string::execute(c, d, Kind::Movs),
        Stosb | Stosw | Stosd | Stosq => |c, d| string::execute(c, d, Kind::Stos),
        Lodsb | Lodsw | Lodsd | Lodsq => |c, d| string::execute(c, d, Kind::Lods),
        Cmpsb | Cmpsw | Cmpsd | Cmpsq => |c, d| string::execute(c, d, Kind::Cmps),
        Scasb | Scasw | Scasd | Scasq => |c, d| string::execute(c, d, Kind::Scas),
        Insb | Insw | Insd => |c, d| string::execute(c, d, Kind::Ins),
        Outsb | Outsw | Outsd => |c, d| string::execute(c, d, Kind::Outs),
        _ => return None,
    })
}

fn branch_handler(instruction: &Instruction, relative: bool) -> Option<Handler> {
    use Mnemonic::*;
    Some(match instruction.mnemonic() {
        _ if instruction.is_jcc_short_or_near() => branch::jcc,
        Jmp if relative => branch::jump,
        Jmp => branch::jump_indirect,
        Call if relative => branch::call,
        Call => branch::call_indirect,
        Ret => branch::ret,
        Loop | Loope | Loopne => branch::count_down,
        Jcxz => |c, d| branch::jump_if_zero_count(c, d, 2),
        Jecxz => |c, d| branch::jump_if_zero_count(c, d, 4),
        Jrcxz => |c, d| branch::jump_if_zero_count(c, d, 8),
        _ => return None,
    })
}

fn arithmetic_handler(instruction: &Instruction) -> Option<Handler> {
    use Mnemonic::*;
    Some(match instruction.mnemonic() {
        Add => |c, d| apply(c, d, alu::add),
        Adc => |c, d| apply(c, d, alu::adc),
        Sub => |c, d| apply(c, d, alu::sub),
        Sbb => |c, d| apply(c, d, alu::sbb),
        And => |c, d| apply(c, d, alu::and),
        Or => |c, d| apply(c, d, alu::or),
        Xor => |c, d| apply(c, d, alu::xor),
        Inc => |c, d| apply(c, d, alu::inc),
        Dec => |c, d| apply(c, d, alu::dec),
        Neg => |c, d| apply(c, d, alu::neg),
        Not => |c, d| apply(c, d, alu::not),
        Adcx => |c, d| apply(c, d, alu::adcx),
        Adox => |c, d| apply(c, d, alu::adox),
        Shl | Sal => |c, d| apply(c, d, alu::shl),
        Shr => |c, d| apply(c, d, alu::shr),
        Sar => |c, d| apply(c, d, alu::sar),
        Rol => |c, d| apply(c, d, alu::rol),
        Ror => |c, d| apply(c, d, alu::ror),
        Rcl => |c, d| apply(c, d, alu::rcl),
        Rcr => |c, d| apply(c, d, alu::rcr),
        Cmp => |c, d| compare(c, d, alu::sub),
        Test => |c, d| compare(c, d, alu::and),
        Shld => |c, d| arithmetic::double_shift(c, d, alu::shld),
        Shrd => |c, d| arithmetic::double_shift(c, d, alu::shrd),
        Mul => |c, d| arithmetic::widening_multiply(c, d, false),
        Imul if instruction.op_count() == 1 => |c, d| arithmetic::widening_multiply(c, d, true),
        Imul => arithmetic::multiply,
        Mulx => arithmetic::mulx,
        Div => |c, d| arithmetic::divide(c, d, false),
        Idiv => |c, d| arithmetic::divide(c, d, true),
        Xchg => arithmetic::xchg,
        Xadd => arithmetic::xadd,
        Cmpxchg => arithmetic::cmpxchg,
        Cmpxchg8b | Cmpxchg16b => arithmetic::cmpxchg_pair,
        _ => return None,
    })
}

fn bitwise_handler(mnemonic: Mnemonic) -> Option<Handler> {
    use Mnemonic::*;
    Some(match mnemonic {
        Bt => |c, d| bitwise::test(c, d, None),
        Bts => |c, d| bitwise::test(c, d, Some(|value, bit| value | bit)),
        Btr => |c, d| bitwise::test(c, d, Some(|value, bit| value & !bit)),
        Btc => |c, d| bitwise::test(c, d, Some(|value, bit| value ^ bit)),
        Bsf => |c, d| bitwise::scan(c, d, u64::trailing_zeros),
        Bsr => |c, d| bitwise::scan(c, d, u64::ilog2),
        Tzcnt => |c, d| bitwise::count_zeros(c, d, |x, width| x.trailing_zeros().min(width)),
        Lzcnt => |c, d| bitwise::count_zeros(c, d, |x, width| x.leading_zeros() - (64 - width)),
        Popcnt => bitwise::popcnt,
        Andn => |c, d| with_flags(c, d, |a, b, _| (!a & b, false)),
        Blsi => |c, d| with_flags(c, d, |x, _, _| (x & x.wrapping_neg(), x != 0)),
        Blsr => |c, d| with_flags(c, d, |x, _, _| (x & x.wrapping_sub(1), x == 0)),
        Blsmsk => |c, d| with_flags(c, d, |x, _, _| (x ^ x.wrapping_sub(1), x == 0)),
        Bextr => |c, d| with_flags(c, d, bitwise::bextr),
        Bzhi => |c, d| with_flags(c, d, bitwise::bzhi),
        Shlx => |c, d| without_flags(c, d, |x, count, size| x << shift_count(count, size)),
        Shrx => |c, d| without_flags(c, d, |x, count, size| x >> shift_count(count, size)),
        Sarx => |c, d| without_flags(c, d, bitwise::sarx),
        Rorx => |c, d| without_flags(c, d, |x, count, size| alu::ror(x, count, size, 0).0),
        Pdep => |c, d| without_flags(c, d, bitwise::pdep),
        Pext => |c, d| without_flags(c, d, bitwise::pext),
        _ => return None,
    })
}

fn transfer_handler(instruction: &Instruction) -> Option<Handler> {
    use Mnemonic::*;
    let conditional = is_conditional_move_or_set(instruction);
    Some(match instruction.mnemonic() {
        _ if is_no_op(instruction) => |_, _| Ok(()),
        _ if conditional && instruction.op_count() == 1 => transfer::setcc,
        _ if conditional => transfer::cmov,
        Mov | Movzx | Movnti | Movdiri => transfer::mov,
        Serialize => |c, _| {
            c.serialize();
            Ok(())
        },
        Movsx | Movsxd => transfer::movsx,
        Lea => transfer::lea,
        Movbe => |c, d| transfer::swap_bytes(c, d, 1),
        Bswap => |c, d| transfer::swap_bytes(c, d, 0),
        Cbw => |c, _| transfer::widen_accumulator(c, 2),
        Cwde => |c, _| transfer::widen_accumulator(c, 4),
        Cdqe => |c, _| transfer::widen_accumulator(c, 8),
        Cwd => |c, _| transfer::spread_sign(c, 2),
        Cdq => |c, _| transfer::spread_sign(c, 4),
        Cqo => |c, _| transfer::spread_sign(c, 8),
        Xlatb => transfer::xlat,
        Lahf => transfer::lahf,
        Sahf => transfer::sahf,
        Rdrand | Rdseed => transfer::random,
        Push => transfer::push,
        Pop => transfer::pop,
        Pusha | Pushad => transfer::pusha,
        Popa | Popad => transfer::popa,
        Enter => transfer::enter,
        Leave => transfer::leave,
        Clc => |c, _| change_flags(c, |rflags| rflags & !CF),
        Stc => |c, _| change_flags(c, |rflags| rflags | CF),
        Cmc => |c, _| change_flags(c, |rflags| rflags ^ CF),
        Cld => |c, _| change_flags(c, |rflags| rflags & !DF),
        Std => |c, _| change_flags(c, |rflags| rflags | DF),
        // Translated code makes non-temporal stores as such, so SFENCE has work to do too.
        Mfence | Sfence => |_, _| {
            std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
            Ok(())
        },
        Clflush | Clflushopt | Clwb => |c, d| c.read(c.address(d), 1).map(drop),
        Ud0 | Ud1 | Ud2 => |_, _| Err(Fault::UD),
        _ => return None,
    })
}

/// Whether an integer instruction is a CMOVcc or a SETcc.
pub(crate) fn is_conditional_move_or_set(instruction: &Instruction) -> bool {
    instruction.condition_code() != ConditionCode::None
        && instruction.flow_control() == FlowControl::Next
        && instruction.encoding() == iced_x86::EncodingKind::Legacy
}

fn change_flags(core: &mut Core, change: fn(u64) -> u64) -> Outcome {
    core.state.rflags = change(core.state.rflags);
    Ok(())
}

/// Whether the instruction does nothing here: NOPs, hints, the fence that the host's own
/// ordering already gives, and what features that we lack have carved out of the NOP space.
pub(crate) fn is_no_op(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    matches!(
        instruction.mnemonic(),
        Nop | Reservednop
            | Lfence
            | Endbr32
            | Endbr64
            | Rdsspd
            | Rdsspq
            | Cldemote
            | Prefetch
            | Prefetchw
            | Prefetchwt1
            | Prefetchnta
            | Prefetcht0
            | Prefetcht1
            | Prefetcht2
            | Prefetchit0
            | Prefetchit1
    )
}
