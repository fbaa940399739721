//! One instruction: its forms, its 16-byte encoding and its listing.

use std::fmt;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned, little_endian};

use crate::{Alu, Atomic, INSTRUCTION_BYTES, MAX_BINDINGS};

/// A register's number. A valid kernel keeps it below its own register count.
pub type Register = u32;

/// A source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    /// Each lane's own value.
    Register(Register),
    /// The same word in every lane.
    Literal(u32),
}

impl Operand {
    /// Zero, which is also what a source that is not read must be.
    pub const ZERO: Self = Self::Literal(0);
}

/// A memory that a kernel can address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    /// The buffer that the dispatch bound to this slot.
    Buffer(u8),
    /// The workgroup's memory.
    Shared,
    /// The lane's own memory.
    Private,
}

/// The word at byte `base + offset` of a space. The sum does not wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// Which memory.
    pub space: Space,
    /// The part that may differ between lanes.
    pub base: Operand,
    /// The constant part.
    pub offset: u32,
}

/// A value that says where a lane is in its dispatch. An axis is 0, 1 or 2.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Special {
    /// The lane's place in its workgroup, along an axis.
    LocalId(u8),
    /// The workgroup's place in the dispatch, along an axis.
    GroupId(u8),
    /// The number of workgroups along an axis.
    GroupCount(u8),
    /// The lane's place in its workgroup, counted with X fastest.
    LocalIndex,
}

/// The kinds of instruction that counters and samples tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Integer arithmetic, moves, `special` and `size`.
    Integer,
    /// Floating-point arithmetic and conversions.
    Float,
    /// A load, store or atomic in a buffer.
    Buffer,
    /// The same in shared memory.
    Shared,
    /// The same in private memory.
    Private,
    /// A jump or a branch.
    Branch,
    /// `barrier`.
    Barrier,
    /// `exit`.
    Exit,
}

/// An instruction, which a wave executes in its active lanes. A target is an instruction's index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum Instruction {
    /// Ends the active lanes.
    Exit,
    /// Waits until each wave of the workgroup has reached a barrier or ended.
    Barrier,
    /// Sends the active lanes to `target`.
    Jump { target: u32 },
    /// Sends to `target` the lanes where `condition != 0` equals `when`.
    Branch { condition: Operand, when: bool, target: u32 },
    /// Reads `value`.
    Special { destination: Register, value: Special },
    /// Reads the size of `space`, in bytes.
    Size { destination: Register, space: Space },
    /// Reads the word at `address`, or 0 if that is out of bounds.
    Load { destination: Register, address: Address },
    /// Writes `value` at `address`, unless that is out of bounds.
    Store { address: Address, value: Operand },
    /// Applies `operation` at `address`, lowest lane first, and reads the old word.
    Atomic { operation: Atomic, destination: Register, address: Address, value: Operand },
    /// Computes `operation` of `sources`.
    Alu { operation: Alu, destination: Register, sources: [Operand; 3] },
}

const EXIT: u8 = 0x01;
const BARRIER: u8 = 0x02;
const JUMP: u8 = 0x03;
const BRANCH_IF_ZERO: u8 = 0x04;
const BRANCH_IF_NONZERO: u8 = 0x05;
const SPECIAL: u8 = 0x06;
const SIZE: u8 = 0x07;
const LOAD: u8 = 0x08;
const STORE: u8 = 0x09;

const SHARED: u8 = 0x80;
const PRIVATE: u8 = 0x81;

/// An instruction as a code object holds it.
#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Encoded {
    opcode: u8,
    /// Bit n is set if source n is a register.
    register_sources: u8,
    destination: u8,
    space: u8,
    sources: [little_endian::U32; 3],
}

impl Space {
    fn encode(self) -> u8 {
        match self {
            Self::Buffer(slot) => slot,
            Self::Shared => SHARED,
            Self::Private => PRIVATE,
        }
    }

    fn decode(code: u8) -> Option<Self> {
        match code {
            SHARED => Some(Self::Shared),
            PRIVATE => Some(Self::Private),
            slot => (u32::from(slot) < MAX_BINDINGS).then_some(Self::Buffer(slot)),
        }
    }
}

impl Special {
    fn encode(self) -> u32 {
        match self {
            Self::LocalId(axis) => u32::from(axis),
            Self::GroupId(axis) => 3 + u32::from(axis),
            Self::GroupCount(axis) => 6 + u32::from(axis),
            Self::LocalIndex => 9,
        }
    }

    fn decode(code: u32) -> Option<Self> {
        let axis = (code % 3) as u8;
        match code {
            0..3 => Some(Self::LocalId(axis)),
            3..6 => Some(Self::GroupId(axis)),
            6..9 => Some(Self::GroupCount(axis)),
            9 => Some(Self::LocalIndex),
            _ => None,
        }
    }
}

impl Instruction {
    /// Which counter it adds to.
    #[inline]
    pub fn class(&self) -> Class {
        match *self {
            Self::Exit => Class::Exit,
            Self::Barrier => Class::Barrier,
            Self::Jump { .. } | Self::Branch { .. } => Class::Branch,
            Self::Special { .. } | Self::Size { .. } => Class::Integer,
            Self::Alu { operation, .. } => operation.class(),
            Self::Load { address, .. }
            | Self::Store { address, .. }
            | Self::Atomic { address, .. } => match address.space {
                Space::Buffer(_) => Class::Buffer,
                Space::Shared => Class::Shared,
                Space::Private => Class::Private,
            },
        }
    }

    /// The memory that it names.
    pub fn space(&self) -> Option<Space> {
        match *self {
            Self::Size { space, .. } => Some(space),
            Self::Load { address, .. }
            | Self::Store { address, .. }
            | Self::Atomic { address, .. } => Some(address.space),
            _ => None,
        }
    }

    /// The register that it writes.
    pub fn destination_mut(&mut self) -> Option<&mut Register> {
        match self {
            Self::Special { destination, .. }
            | Self::Size { destination, .. }
            | Self::Load { destination, .. }
            | Self::Atomic { destination, .. }
            | Self::Alu { destination, .. } => Some(destination),
            _ => None,
        }
    }

    /// The same, by value.
    pub fn destination(mut self) -> Option<Register> {
        self.destination_mut().copied()
    }

    /// Where it may send lanes, other than to the next instruction.
    pub fn target_mut(&mut self) -> Option<&mut u32> {
        match self {
            Self::Jump { target } | Self::Branch { target, .. } => Some(target),
            _ => None,
        }
    }

    /// The same, by value.
    pub fn target(mut self) -> Option<u32> {
        self.target_mut().copied()
    }

    /// Its sources. A compare-exchange also reads its destination.
    pub fn sources_mut(&mut self) -> Vec<&mut Operand> {
        match self {
            Self::Branch { condition, .. } => vec![condition],
            Self::Load { address, .. } => vec![&mut address.base],
            Self::Store { address, value } | Self::Atomic { address, value, .. } => {
                vec![&mut address.base, value]
            }
            Self::Alu { operation, sources, .. } => {
                sources.iter_mut().take(operation.arity()).collect()
            }
            _ => Vec::new(),
        }
    }

    /// The registers among its sources.
    pub fn source_registers(mut self) -> Vec<Register> {
        let register = |source: &mut Operand| match *source {
            Operand::Register(register) => Some(register),
            Operand::Literal(_) => None,
        };
        self.sources_mut().into_iter().filter_map(register).collect()
    }

    pub(crate) fn encode(self) -> Encoded {
        use Operand::Literal;
        let at = |address: Address, value| vec![address.base, Literal(address.offset), value];
        let (opcode, operands) = match self {
            Self::Exit => (EXIT, vec![]),
            Self::Barrier => (BARRIER, vec![]),
            Self::Jump { target } => (JUMP, vec![Operand::ZERO, Literal(target)]),
            Self::Branch { condition, when, target } => {
                let opcode = if when { BRANCH_IF_NONZERO } else { BRANCH_IF_ZERO };
                (opcode, vec![condition, Literal(target)])
            }
            Self::Special { value, .. } => (SPECIAL, vec![Operand::ZERO, Literal(value.encode())]),
            Self::Size { .. } => (SIZE, vec![]),
            Self::Load { address, .. } => (LOAD, at(address, Operand::ZERO)),
            Self::Store { address, value } => (STORE, at(address, value)),
            Self::Atomic { operation, address, value, .. } => (operation as u8, at(address, value)),
            Self::Alu { operation, sources, .. } => {
                (operation as u8, sources[..operation.arity()].to_vec())
            }
        };
        let mut encoded = Encoded {
            opcode,
            register_sources: 0,
            destination: self.destination().unwrap_or(0) as u8,
            space: self.space().map_or(0, Space::encode),
            sources: Default::default(),
        };
        for (index, operand) in operands.into_iter().enumerate() {
            let (Operand::Register(word) | Literal(word)) = operand;
            encoded.sources[index] = word.into();
            encoded.register_sources |= u8::from(matches!(operand, Operand::Register(_))) << index;
        }
        encoded
    }

    pub(crate) fn decode(encoded: Encoded) -> Option<Self> {
        let mut sources = [0, 1, 2].map(|index| match encoded.register_sources >> index & 1 {
            0 => Operand::Literal(encoded.sources[index].get()),
            _ => Operand::Register(encoded.sources[index].get()),
        });
        let [first, _, value] = sources;
        let constant = encoded.sources[1].get();
        let destination = encoded.destination.into();
        let space = Space::decode(encoded.space)?;
        let address = Address { space, base: first, offset: constant };
        let instruction = match encoded.opcode {
            EXIT => Self::Exit,
            BARRIER => Self::Barrier,
            JUMP => Self::Jump { target: constant },
            BRANCH_IF_ZERO => Self::Branch { condition: first, when: false, target: constant },
            BRANCH_IF_NONZERO => Self::Branch { condition: first, when: true, target: constant },
            SPECIAL => Self::Special { destination, value: Special::decode(constant)? },
            SIZE => Self::Size { destination, space },
            LOAD => Self::Load { destination, address },
            STORE => Self::Store { address, value },
            opcode => match Atomic::ALL.iter().find(|&&atomic| atomic as u8 == opcode) {
                Some(&operation) => Self::Atomic { operation, destination, address, value },
                None => {
                    let operation = *Alu::ALL.iter().find(|&&alu| alu as u8 == opcode)?;
                    sources[operation.arity()..].fill(Operand::ZERO);
                    Self::Alu { operation, destination, sources }
                }
            },
        };
        // A field that the instruction does not use must be zero, so that it can get a use later.
        (instruction.encode() == encoded).then_some(instruction)
    }
}

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Register(register) => write!(f, "r{register}"),
            Self::Literal(word @ 0..0x1_0000) => write!(f, "{word}"),
            Self::Literal(word) => write!(f, "{word:#x}"),
        }
    }
}

impl fmt::Display for Space {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Buffer(slot) => write!(f, "buffer{slot}"),
            Self::Shared => f.write_str("shared"),
            Self::Private => f.write_str("private"),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self { space, base, offset: 0 } => write!(f, "{space}[{base}]"),
            Self { space, base: Operand::ZERO, offset } => write!(f, "{space}[{offset}]"),
            Self { space, base, offset } => write!(f, "{space}[{base} + {offset}]"),
        }
    }
}

impl fmt::Display for Special {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, axis) = match *self {
            Self::LocalId(axis) => ("local_id", axis),
            Self::GroupId(axis) => ("group_id", axis),
            Self::GroupCount(axis) => ("group_count", axis),
            Self::LocalIndex => return f.write_str("local_index"),
        };
        write!(f, "{name}.{}", char::from(b'x' + axis))
    }
}

/// Targets are listed as byte offsets, which is how samples give the PC.
impl fmt::Display for Instruction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let offset = |target: u32| u64::from(target) * u64::from(INSTRUCTION_BYTES);
        match *self {
            Self::Exit => f.write_str("exit"),
            Self::Barrier => f.write_str("barrier"),
            Self::Jump { target } => write!(f, "jump {:#x}", offset(target)),
            Self::Branch { condition, when, target } => {
                let mnemonic = if when { "bnz" } else { "bz" };
                write!(f, "{mnemonic} {condition}, {:#x}", offset(target))
            }
            Self::Special { destination, value } => write!(f, "special r{destination}, {value}"),
            Self::Size { destination, space } => write!(f, "size r{destination}, {space}"),
            Self::Load { destination, address } => write!(f, "load r{destination}, {address}"),
            Self::Store { address, value } => write!(f, "store {address}, {value}"),
            Self::Atomic { operation, destination, address, value } => {
                write!(f, "atomic.{} r{destination}, {address}, {value}", operation.mnemonic())
            }
            Self::Alu { operation, destination, sources } => {
                write!(f, "{} r{destination}", operation.mnemonic())?;
                sources[..operation.arity()].iter().try_for_each(|source| write!(f, ", {source}"))
            }
        }
    }
}
