//! An instruction in the form that the interpreter runs: a handler and flattened operands.

use iced_x86::{
    CodeSize, Decoder, DecoderError, DecoderOptions, FlowControl, Instruction, OpKind, Register,
};

use crate::cpu::Core;
use crate::fault::Fault;
use crate::{fpu, interpret};

pub(crate) const MAX_LENGTH: usize = 15;

pub(crate) type Handler = fn(&mut Core, &Decoded) -> Result<(), Fault>;

/// Where an operand is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// A general register, by number.
    Register(u8),
    /// AH, CH, DH or BH, by the number of the register that holds it.
    HighByte(u8),
    Memory,
    /// `Decoded::immediate`; for a relative branch, that is the distance from the next instruction.
    Immediate,
    /// No operand, or one that the handler takes from `Decoded::instruction`.
    Other,
}

impl Place {
    /// The place of a general register.
    pub fn of_register(register: Register) -> Option<Self> {
        let is_high = (Register::AH..=Register::BH).contains(&register);
        general_register(register).map(if is_high { Self::HighByte } else { Self::Register })
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Operand {
    pub place: Place,
    /// In bytes.
    pub size: u8,
}

impl Operand {
    fn new(instruction: &Instruction, index: u32) -> Self {
        let (place, size) = match instruction.op_kind(index) {
            _ if index >= instruction.op_count() => (Place::Other, 0),
            OpKind::Register => {
                let register = instruction.op_register(index);
                (Place::of_register(register).unwrap_or(Place::Other), register.size())
            }
            OpKind::Memory => (Place::Memory, instruction.memory_size().size()),
            OpKind::Immediate8 => (Place::Immediate, 1),
            OpKind::NearBranch16 | OpKind::Immediate16 | OpKind::Immediate8to16 => {
                (Place::Immediate, 2)
            }
            OpKind::NearBranch32 | OpKind::Immediate32 | OpKind::Immediate8to32 => {
                (Place::Immediate, 4)
            }
            OpKind::NearBranch64
            | OpKind::Immediate64
            | OpKind::Immediate8to64
            | OpKind::Immediate32to64 => (Place::Immediate, 8),
            _ => (Place::Other, instruction.memory_size().size()),
        };
        Self { place, size: size.try_into().unwrap_or(u8::MAX) }
    }
}

/// The number of the 64-bit register that `register` is a part of.
pub(crate) fn general_register(register: Register) -> Option<u8> {
    register.is_gpr().then(|| register.full_register().number() as u8)
}

/// The parts of a memory operand's address.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Address {
    pub displacement: u64,
    pub base: Option<u8>,
    pub index: Option<u8>,
    pub scale: u8,
    /// The displacement counts from the next instruction.
    pub rip_relative: bool,
    /// The address size, in bytes.
    pub size: u8,
    pub segment: u8,
}

impl Address {
    fn new(instruction: &Instruction) -> Self {
        let (base, index) = (instruction.memory_base(), instruction.memory_index());
        let rip_relative = instruction.is_ip_rel_memory_operand();
        let string_size = instruction.op_kinds().find_map(|kind| match kind {
            OpKind::MemorySegSI | OpKind::MemorySegDI | OpKind::MemoryESDI => Some(2),
            OpKind::MemorySegESI | OpKind::MemorySegEDI | OpKind::MemoryESEDI => Some(4),
            OpKind::MemorySegRSI | OpKind::MemorySegRDI | OpKind::MemoryESRDI => Some(8),
            _ => None,
        });
        let size = match (string_size, instruction.memory_displ_size(), instruction.code_size()) {
            (Some(size), ..) => size,
            _ if base != Register::None => base.size() as u8,
            _ if index.is_gpr() => index.size() as u8,
            (_, size @ (2 | 4 | 8), _) => size as u8,
            (.., CodeSize::Code64) => 8,
            _ => 4,
        };
        let origin = if rip_relative { instruction.next_ip() } else { 0 };
        Self {
            displacement: instruction.memory_displacement64().wrapping_sub(origin),
            base: general_register(base),
            index: general_register(index),
            scale: instruction.memory_index_scale() as u8,
            rip_relative,
            size,
            segment: instruction.memory_segment().number() as u8,
        }
    }
}

/// A decoded instruction. Nothing in it depends on the address at which it runs.
#[derive(Clone, Copy)]
pub(crate) struct Decoded {
    pub handler: Handler,
    pub operands: [Operand; 3],
    pub address: Address,
    pub immediate: u64,
    pub length: u8,
    /// The next instruction in memory need not be the next to run.
    pub ends_block: bool,
    /// Set for the instructions that are the FPU's.
    pub fpu: Option<fpu::Op>,
    /// As decoded at address zero.
    pub instruction: Instruction,
}

impl Decoded {
    pub fn new(instruction: &Instruction) -> Self {
        let operands = [0, 1, 2].map(|index| Operand::new(instruction, index));
        let immediate = match operands.iter().position(|operand| operand.place == Place::Immediate)
        {
            None => 0,
            Some(index) => instruction.try_immediate(index as u32).unwrap_or_else(|_| {
                instruction.near_branch_target().wrapping_sub(instruction.next_ip())
            }),
        };
        let fpu = fpu::Op::decode(instruction);
        let handler = match fpu {
            Some(_) => Some(fpu::execute as Handler),
            None => interpret::handler(instruction, &operands),
        };
        Self {
            handler: handler.unwrap_or(|_, _| Err(Fault::UnknownInstruction)),
            operands,
            address: Address::new(instruction),
            immediate,
            length: instruction.len().max(1) as u8,
            ends_block: instruction.flow_control() != FlowControl::Next
                || instruction.code() == iced_x86::Code::Hlt,
            fpu,
            instruction: *instruction,
        }
    }

    /// Bytes that are no instruction. `bytes` starts with them.
    pub fn invalid(instruction: &Instruction, bytes: &[u8], bitness: u32) -> Self {
        let handler: Handler =
            match bytes.get(..MAX_LENGTH).filter(|_| instruction.len() == MAX_LENGTH) {
                Some(bytes) if goes_on(bytes, bitness) => |_, _| Err(Fault::GP),
                _ => |_, _| Err(Fault::UD),
            };
        Self { handler, ..Self::new(instruction) }
    }

    /// The size of the first operand, which is the operation's size for most instructions.
    #[inline(always)]
    pub fn size(&self) -> u8 {
        self.operands[0].size
    }
}

/// Whether an instruction is longer than `bytes`, which are as many as one may have.
///
/// The decoder calls that invalid, like a bad opcode in the last byte. So it is asked again without
/// one prefix that changes no length.
fn goes_on(bytes: &[u8], bitness: u32) -> bool {
    let is_spare = |at: usize| match bytes[at] {
        0x26 | 0x2E | 0x36 | 0x3E | 0x64 | 0x65 | 0xF0 | 0xF2 | 0xF3 => Some(true),
        0x66 | 0x67 => Some(bytes[at + 1] == bytes[at]),
        0x40..=0x4F if bitness == 64 => Some(bytes[at + 1] & 0xF0 == 0x40),
        _ => None,
    };
    (0..bytes.len() - 1).map_while(is_spare).position(|spare| spare).is_none_or(|at| {
        let shorter = [&bytes[..at], &bytes[at + 1..]].concat();
        let mut decoder = Decoder::new(bitness, &shorter, DecoderOptions::NONE);
        decoder.decode().is_invalid() && decoder.last_error() == DecoderError::NoMoreBytes
    })
}
