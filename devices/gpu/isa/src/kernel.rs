//! A kernel, its code object, and the rules that make one safe to run.

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::instruction::Encoded;
use crate::{
    INSTRUCTION_BYTES, Instruction, MAX_BINDINGS, MAX_INSTRUCTIONS, MAX_PRIVATE_BYTES,
    MAX_REGISTERS, MAX_SHARED_BYTES, MAX_WORKGROUP_LANES, Space,
};

const MAGIC: [u8; 4] = *b"VGPU";
const VERSION: u16 = 1;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Header {
    magic: [u8; 4],
    version: U16,
    bindings: U16,
    registers: U32,
    workgroup_size: [U32; 3],
    shared_bytes: U32,
    private_bytes: U32,
}

/// A program, and what each of its workgroups needs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kernel {
    /// The invocations of a workgroup, along each axis.
    pub workgroup_size: [u32; 3],
    /// The registers of each lane.
    pub registers: u32,
    /// The buffers that a dispatch must bind.
    pub bindings: u32,
    /// The size of each workgroup's shared memory.
    pub shared_bytes: u32,
    /// The size of each lane's private memory.
    pub private_bytes: u32,
    /// The instructions. Every lane starts at the first.
    pub code: Vec<Instruction>,
}

/// Why a kernel may not run.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum InvalidKernel {
    #[error("this is not a version {VERSION} code object")]
    Format,
    #[error("the kernel needs {needed} {what}, and the GPU has {limit}")]
    TooLarge { what: &'static str, needed: u64, limit: u64 },
    #[error("the workgroup is empty")]
    EmptyWorkgroup,
    #[error("a memory's size is not a multiple of 4")]
    PartialWord,
    #[error("instruction {index} {problem}")]
    Instruction { index: usize, problem: &'static str },
    #[error("the code does not end with an exit or a jump")]
    RunsOffTheEnd,
}

impl Kernel {
    /// The size of the largest code object.
    pub const MAX_BYTES: usize =
        size_of::<Header>() + MAX_INSTRUCTIONS * INSTRUCTION_BYTES as usize;

    /// The invocations of a workgroup.
    pub fn workgroup_lanes(&self) -> u32 {
        self.workgroup_size.iter().fold(1, |lanes, &size| lanes.saturating_mul(size))
    }

    /// The code object of a valid kernel.
    pub fn encode(&self) -> Vec<u8> {
        let header = Header {
            magic: MAGIC,
            version: VERSION.into(),
            bindings: (self.bindings as u16).into(),
            registers: self.registers.into(),
            workgroup_size: self.workgroup_size.map(Into::into),
            shared_bytes: self.shared_bytes.into(),
            private_bytes: self.private_bytes.into(),
        };
        let code: Vec<_> = self.code.iter().map(|instruction| instruction.encode()).collect();
        [header.as_bytes(), code.as_bytes()].concat()
    }

    /// Reads and validates an untrusted code object.
    pub fn decode(bytes: &[u8]) -> Result<Self, InvalidKernel> {
        let (header, code) = Header::ref_from_prefix(bytes).map_err(|_| InvalidKernel::Format)?;
        if header.magic != MAGIC || header.version != VERSION {
            return Err(InvalidKernel::Format);
        }
        let code = <[Encoded]>::ref_from_bytes(code).map_err(|_| InvalidKernel::Format)?;
        let code = code.iter().enumerate().map(|(index, &encoded)| {
            Instruction::decode(encoded)
                .ok_or(InvalidKernel::Instruction { index, problem: "is not a valid encoding" })
        });
        let kernel = Self {
            workgroup_size: header.workgroup_size.map(U32::get),
            registers: header.registers.get(),
            bindings: header.bindings.get().into(),
            shared_bytes: header.shared_bytes.get(),
            private_bytes: header.private_bytes.get(),
            code: code.collect::<Result<_, _>>()?,
        };
        kernel.validate().map(|()| kernel)
    }

    /// Checks all that can be known before the kernel runs. Only addresses are left to the device.
    pub fn validate(&self) -> Result<(), InvalidKernel> {
        for (what, needed, limit) in [
            ("instructions", self.code.len() as u64, MAX_INSTRUCTIONS as u32),
            ("registers", self.registers.into(), MAX_REGISTERS),
            ("buffers", self.bindings.into(), MAX_BINDINGS),
            ("invocations in a workgroup", self.workgroup_lanes().into(), MAX_WORKGROUP_LANES),
            ("bytes of shared memory", self.shared_bytes.into(), MAX_SHARED_BYTES),
            ("bytes of private memory", self.private_bytes.into(), MAX_PRIVATE_BYTES),
        ] {
            if needed > limit.into() {
                return Err(InvalidKernel::TooLarge { what, needed, limit: limit.into() });
            }
        }
        if self.workgroup_lanes() == 0 {
            return Err(InvalidKernel::EmptyWorkgroup);
        }
        if !self.shared_bytes.is_multiple_of(4) || !self.private_bytes.is_multiple_of(4) {
            return Err(InvalidKernel::PartialWord);
        }
        for (index, &instruction) in self.code.iter().enumerate() {
            if let Some(problem) = self.problem_with(instruction) {
                return Err(InvalidKernel::Instruction { index, problem });
            }
        }
        match self.code.last() {
            Some(Instruction::Exit | Instruction::Jump { .. }) => Ok(()),
            _ => Err(InvalidKernel::RunsOffTheEnd),
        }
    }

    fn problem_with(&self, instruction: Instruction) -> Option<&'static str> {
        let mut registers =
            instruction.source_registers().into_iter().chain(instruction.destination());
        if registers.any(|register| register >= self.registers) {
            return Some("names a register that the header does not declare");
        }
        if instruction.target().is_some_and(|target| target as usize >= self.code.len()) {
            return Some("leads outside the code");
        }
        match instruction.space() {
            Some(Space::Buffer(slot)) if u32::from(slot) >= self.bindings => {
                Some("names a buffer that the header does not declare")
            }
            _ => None,
        }
    }
}
