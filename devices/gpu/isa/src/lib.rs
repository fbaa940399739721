//! The instruction set and the code objects of Perfvisor's virtual GPU.
//!
//! The compiler writes a [`Kernel`] with [`Kernel::encode`], and the device reads it back with
//! [`Kernel::decode`], which is also the validator. `docs/device-abi.md` is the reference.

mod alu;
mod instruction;
mod kernel;
#[cfg(test)]
mod tests;

pub use alu::{Alu, Atomic};
pub use instruction::{Address, Class, Instruction, Operand, Register, Space, Special};
pub use kernel::{InvalidKernel, Kernel};

/// The lanes of a wave.
pub const WAVE_LANES: usize = 32;
/// The size of every instruction.
pub const INSTRUCTION_BYTES: u32 = 16;
/// The most instructions in a kernel.
pub const MAX_INSTRUCTIONS: usize = 1 << 16;
/// The most registers that a lane can have.
pub const MAX_REGISTERS: u32 = 256;
/// The most invocations in a workgroup.
pub const MAX_WORKGROUP_LANES: u32 = 1024;
/// The most buffers that a kernel can bind.
pub const MAX_BINDINGS: u32 = 16;
/// The most shared memory that a workgroup can have.
pub const MAX_SHARED_BYTES: u32 = 64 << 10;
/// The most private memory that a lane can have.
pub const MAX_PRIVATE_BYTES: u32 = 4 << 10;

/// One register of a wave: a word for each lane.
pub type Lanes = [u32; WAVE_LANES];
