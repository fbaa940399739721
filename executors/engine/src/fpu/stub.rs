//! Assembles the host function that carries out one guest instruction.
//!
//! A stub loads what the instruction reads, runs it with its memory operand redirected to the
//! frame, and stores what it wrote. It follows the System V ABI, and takes the FPU image in RDI,
//! the [`Frame`] in RSI, the guest's general registers in RDX and its AVX-512 state in RCX.

use std::mem::offset_of;

use iced_x86::{
    Code, Encoder, IcedError, Instruction, InstructionInfoFactory, MemoryOperand, OpAccess,
    OpCodeOperandKind, OpKind, Register,
};

use super::host::Frame;
use super::image;
use super::op::{Class, Kind, Op};

const IMAGE: Register = Register::RDI;
const FRAME: Register = Register::RSI;
/// Moved out of RDX, which PCMPESTRI reads.
const GUEST_REGISTERS: Register = Register::R8;

/// Moved out of RCX, which stands for one of the guest's.
const AVX512: Register = Register::R9;

/// A register that the instruction uses.
struct Use {
    host: Register,
    /// The number of the guest register that it stands for.
    guest: usize,
    written: bool,
}

/// Returns position-independent code for `op`, which is of `Kind::Vector` or `Kind::Stack`.
/// If the guest `has_avx512`, a VEX instruction clears the upper half of a ZMM register too.
pub(super) fn assemble(op: &Op, has_avx512: bool) -> Result<Vec<u8>, IcedError> {
    let (instruction, renamed) = host_instruction(op)?;
    let uses = register_uses(&instruction, &renamed);
    let general = || uses.iter().filter(|used| used.host.is_gpr());
    let vectors = || uses.iter().filter(|used| !used.host.is_gpr() && op.kind == Kind::Vector);
    let is_vex = op.is_vex_or_evex();
    let is_wide = is_vex && has_avx512;
    let mxcsr = frame(offset_of!(Frame, mxcsr));
    let rflags = frame(offset_of!(Frame, rflags));
    let mut code = Vec::new();

    // Registers that are only written are loaded too, so that no host value can survive in one.
    if is_wide {
        code.push(Instruction::with2(Code::Mov_r64_rm64, AVX512, Register::RCX)?);
    }
    if general().next().is_some() {
        code.push(Instruction::with2(Code::Mov_r64_rm64, GUEST_REGISTERS, Register::RDX)?);
    }
    for used in general() {
        code.push(Instruction::with2(Code::Mov_r64_rm64, used.host, guest_register(used))?);
    }
    for used in vectors() {
        load_vector(&mut code, used, is_vex)?;
    }
    if op.kind == Kind::Stack {
        code.push(Instruction::with1(Code::Fxrstor64_m512byte, image(0))?);
    } else if op.uses_mxcsr {
        code.push(Instruction::with1(Code::Ldmxcsr_m32, mxcsr)?);
    }
    // FCMOVcc reads the flags, and FCOMI keeps them if it meets an unmasked exception.
    if op.class == Class::X87 && (op.writes_flags || instruction.rflags_read() != 0) {
        code.push(Instruction::with1(Code::Push_rm64, rflags)?);
        code.push(Instruction::with(Code::Popfq));
    }

    code.push(instruction);

    if op.writes_flags {
        code.push(Instruction::with(Code::Pushfq));
        code.push(Instruction::with1(Code::Pop_rm64, rflags)?);
    }
    if op.kind == Kind::Stack {
        // Neither of these waits, so an exception that is now pending never reaches the host.
        code.push(Instruction::with1(Code::Fxsave64_m512byte, image(0))?);
        code.push(Instruction::with(Code::Fninit));
    }
    for used in vectors().filter(|used| used.written) {
        store_vector(&mut code, used, is_vex, is_wide)?;
    }
    for used in general().filter(|used| used.written) {
        code.push(Instruction::with2(Code::Mov_rm64_r64, guest_register(used), used.host)?);
    }
    if is_vex {
        code.push(Instruction::with(Code::VEX_Vzeroupper));
    }
    if op.uses_mxcsr {
        code.push(Instruction::with1(Code::Stmxcsr_m32, mxcsr)?);
    }
    if op.uses_mxcsr || op.kind == Kind::Stack {
        code.push(Instruction::with1(Code::Ldmxcsr_m32, frame(offset_of!(Frame, host_mxcsr)))?);
    }
    code.push(Instruction::with(Code::Retnq));

    let mut encoder = Encoder::new(64);
    for instruction in &code {
        encoder.encode(instruction, 0)?;
    }
    Ok(encoder.take_buffer())
}

/// Builds the instruction for the host. Its general registers become RAX and RCX, in that order;
/// the numbers of the guest registers that they stand for are returned with it.
fn host_instruction(op: &Op) -> Result<(Instruction, Vec<usize>), IcedError> {
    let mut instruction = Instruction::default();
    instruction.set_code(op.shape.code);
    op.shape.decorate(&mut instruction);
    let mut renamed = Vec::new();
    let kinds = op.shape.code.op_code().op_kinds();
    for (operand, (&kind, mut register)) in (0..).zip(kinds.iter().zip(op.shape.registers)) {
        if kind == OpCodeOperandKind::imm8 && kinds[..operand as usize].contains(&kind) {
            instruction.try_set_op_kind(operand, OpKind::Immediate8_2nd)?;
            instruction.set_immediate8_2nd(op.shape.second_immediate);
        } else if kind == OpCodeOperandKind::imm8 {
            instruction.try_set_op_kind(operand, OpKind::Immediate8)?;
            instruction.set_immediate8(op.shape.immediate);
        } else if register == Register::None {
            instruction.try_set_op_kind(operand, OpKind::Memory)?;
            instruction.set_memory_base(FRAME);
            instruction.set_memory_displacement64(offset_of!(Frame, operand) as u64);
            instruction.set_memory_displ_size(1);
        } else {
            if register.is_gpr() {
                let guest = register.full_register().number();
                register = accumulator_like(register) + renamed.len() as u32;
                renamed.push(guest);
            }
            instruction.try_set_op_kind(operand, OpKind::Register)?;
            instruction.try_set_op_register(operand, register)?;
        }
    }
    Ok((instruction, renamed))
}

/// The part of RAX that `register` is of its own full register.
fn accumulator_like(register: Register) -> Register {
    match register.size() {
        1 if (Register::AH..=Register::BH).contains(&register) => Register::AH,
        1 => Register::AL,
        2 => Register::AX,
        4 => Register::EAX,
        _ => Register::RAX,
    }
}

/// Lists the general and vector registers that `instruction` uses, implicit ones included. No
/// instruction here has both named and implicit general registers.
fn register_uses(instruction: &Instruction, renamed: &[usize]) -> Vec<Use> {
    let mut uses: Vec<Use> = Vec::new();
    for used in InstructionInfoFactory::new().info(instruction).used_registers() {
        let register = used.register();
        let number = register.full_register().number();
        let (host, guest) = if register.is_gpr() && register != FRAME {
            (register.full_register(), renamed.get(number).copied().unwrap_or(number))
        } else if register.is_vector_register() {
            let named = (0..instruction.op_count()).map(|n| instruction.op_register(n));
            let same = named.filter(|named| named.full_register() == register.full_register());
            (
                same.max_by_key(|named| named.size()).unwrap_or(Register::XMM0 + number as u32),
                number,
            )
        } else if register.is_k() {
            (register, number)
        } else {
            continue;
        };
        let written = !matches!(used.access(), OpAccess::Read | OpAccess::CondRead);
        match uses.iter_mut().find(|other| other.host == host) {
            Some(other) => other.written |= written,
            None => uses.push(Use { host, guest, written }),
        }
    }
    uses
}

fn load_vector(code: &mut Vec<Instruction>, used: &Use, is_vex: bool) -> Result<(), IcedError> {
    let zmm = || Register::ZMM0 + used.guest as u32;
    if used.host.is_k() {
        return Instruction::with2(Code::VEX_Kmovq_kr_km64, used.host, avx512(used))
            .map(|it| code.push(it));
    } else if used.guest >= 16 {
        let load = Code::EVEX_Vmovaps_zmm_k1z_zmmm512;
        return Instruction::with2(load, zmm(), avx512(used)).map(|it| code.push(it));
    }
    let load = if is_vex { Code::VEX_Vmovaps_xmm_xmmm128 } else { Code::Movaps_xmm_xmmm128 };
    let xmm = Register::XMM0 + used.guest as u32;
    code.push(Instruction::with2(load, xmm, image(image::xmm_offset(used.guest)))?);
    if !used.host.is_xmm() {
        let insert = Code::VEX_Vinsertf128_ymm_ymm_xmmm128_imm8;
        let upper = image(image::ymm_upper_offset(used.guest));
        let ymm = Register::YMM0 + used.guest as u32;
        code.push(Instruction::with4(insert, ymm, ymm, upper, 1)?);
    }
    if used.host.is_zmm() {
        let insert = Code::EVEX_Vinsertf64x4_zmm_k1z_zmm_ymmm256_imm8;
        code.push(Instruction::with4(insert, zmm(), zmm(), avx512(used), 1)?);
    }
    Ok(())
}

/// A VEX instruction writes the whole register, and a legacy one leaves its upper part alone.
fn store_vector(
    code: &mut Vec<Instruction>,
    used: &Use,
    is_vex: bool,
    is_wide: bool,
) -> Result<(), IcedError> {
    let zmm = Register::ZMM0 + used.guest as u32;
    if used.host.is_k() {
        return Instruction::with2(Code::VEX_Kmovq_m64_kr, avx512(used), used.host)
            .map(|it| code.push(it));
    } else if used.guest >= 16 {
        let store = Code::EVEX_Vmovaps_zmmm512_k1z_zmm;
        return Instruction::with2(store, avx512(used), zmm).map(|it| code.push(it));
    } else if is_wide {
        code.push(Instruction::with3(
            Code::EVEX_Vextractf64x4_ymmm256_k1z_zmm_imm8,
            avx512(used),
            zmm,
            1,
        )?);
    }
    let store = if is_vex { Code::VEX_Vmovaps_xmmm128_xmm } else { Code::Movaps_xmmm128_xmm };
    let xmm = Register::XMM0 + used.guest as u32;
    code.push(Instruction::with2(store, image(image::xmm_offset(used.guest)), xmm)?);
    if is_vex {
        let extract = Code::VEX_Vextractf128_xmmm128_ymm_imm8;
        let upper = image(image::ymm_upper_offset(used.guest));
        code.push(Instruction::with3(extract, upper, Register::YMM0 + used.guest as u32, 1)?);
    }
    Ok(())
}

fn image(offset: usize) -> MemoryOperand {
    MemoryOperand::with_base_displ(IMAGE, offset as i64)
}

/// The place of an opmask register, or of what AVX-512 adds to a vector register.
fn avx512(used: &Use) -> MemoryOperand {
    let offset = if used.host.is_k() { 8 * used.guest } else { image::zmm_offset(used.guest) };
    MemoryOperand::with_base_displ(AVX512, offset as i64)
}

fn frame(offset: usize) -> MemoryOperand {
    MemoryOperand::with_base_displ(FRAME, offset as i64)
}

fn guest_register(used: &Use) -> MemoryOperand {
    MemoryOperand::with_base_displ(GUEST_REGISTERS, (used.guest * size_of::<u64>()) as i64)
}
