//! Checks the classification against iced's own tables, for every instruction that it accepts.

use cpuid::{CpuModel, Features, PmuModel};
use iced_x86::{
    Code, Decoder, DecoderOptions, Instruction, InstructionInfoFactory, OpAccess,
    OpCodeOperandKind as K, OpKind, Register,
};

use super::op::{Access, Kind};
use super::{HostFpu, Op, Operand, Plain, copies_allowed, stub};
use crate::CpuState;
use crate::bits::cr4;

/// `code` with a memory operand wherever it may have one.
fn memory_form(code: Code) -> Instruction {
    let mut instruction = Instruction::default();
    instruction.set_code(code);
    for (operand, kind) in (0..).zip(code.op_code().op_kinds()) {
        let first = match kind {
            K::xmm_reg | K::xmm_rm | K::xmm_vvvv | K::xmm_is4 => Register::XMM0,
            K::ymm_reg | K::ymm_rm | K::ymm_vvvv | K::ymm_is4 => Register::YMM0,
            K::zmm_reg | K::zmm_rm | K::zmm_vvvv => Register::ZMM15,
            K::k_reg | K::k_rm | K::k_vvvv | K::kp1_reg => Register::K2,
            K::mm_reg | K::mm_rm => Register::MM0,
            K::r32_reg | K::r32_rm => Register::ESI,
            K::r64_reg | K::r64_rm => Register::RSI,
            K::st0 | K::sti_opcode => Register::ST0,
            K::imm8 if code.op_code().op_kinds()[..operand as usize].contains(kind) => {
                instruction.set_op_kind(operand, OpKind::Immediate8_2nd);
                continue;
            }
            K::imm8 => {
                instruction.set_op_kind(operand, OpKind::Immediate8);
                continue;
            }
            K::mem_vsib32x
            | K::mem_vsib32y
            | K::mem_vsib32z
            | K::mem_vsib64x
            | K::mem_vsib64y
            | K::mem_vsib64z => {
                return Instruction::default();
            }
            _ => {
                instruction.set_op_kind(operand, OpKind::Memory);
                instruction.set_memory_base(Register::RAX);
                continue;
            }
        };
        let offset = if *kind == K::st0 { 0 } else { operand };
        instruction.set_op_register(operand, first + offset);
    }
    instruction
}

#[test]
fn whatever_runs_on_the_host_has_a_stub_and_the_right_memory_operand() {
    let mut checked = 0;
    for instruction in Code::values().map(memory_form) {
        let (code, op) = (instruction.code(), Op::decode(&instruction));
        let Some(op) = op.filter(|op| matches!(op.kind, Kind::Vector | Kind::Stack)) else {
            continue;
        };
        let mut factory = InstructionInfoFactory::new();
        let expected = match factory.info(&instruction).used_memory() {
            [] => (Access::None, 0),
            [used] if used.access() == OpAccess::Read => (Access::Read, used.memory_size().size()),
            [used] if used.access() == OpAccess::Write => {
                (Access::Write, used.memory_size().size())
            }
            used => panic!("{code:?} has the accesses {used:?}"),
        };
        assert_eq!((op.operand.access, usize::from(op.operand.size)), expected, "{code:?}");
        assert!(op.operand.size <= 64 && !instruction.is_privileged(), "{code:?}");
        assert!(stub::assemble(&op, true).is_ok(), "{code:?}");
        checked += 1;
    }
    assert!(checked > 2900, "only {checked} encodings were checked");
}

#[test]
fn only_offered_vector_instructions_are_plain() {
    let model = CpuModel::new(PmuModel::default(), 1, 2_000_000, Features::baseline());
    let host = HostFpu::new(&model.table().unwrap());
    let op = |bytes| Op::decode(&Decoder::new(64, bytes, DecoderOptions::NONE).decode()).unwrap();
    let (addps, fld1) = (op(&[0x0F, 0x58, 0x00]), op(&[0xD9, 0xE8]));
    let (ldmxcsr, vaddps) = (op(&[0x0F, 0xAE, 0x10]), op(&[0xC5, 0xFC, 0x58, 0x00]));

    let operand = Operand { access: Access::Read, size: 16, alignment: 16 };
    assert_eq!(host.plain(&addps), Some(Plain { operand, level: 0 }));
    assert_eq!([fld1, ldmxcsr, vaddps].map(|op| host.plain(&op)), [None; 3]);
    assert_eq!(copies_allowed(&CpuState::default()), [false; 3]);
    assert_eq!(
        copies_allowed(&CpuState { cr4: cr4::OSFXSR, ..CpuState::default() }),
        [true, false, false]
    );
}
