//! Perfvisor's x86-64 executor.
//!
//! The engine sees every instruction that it runs, so the counts and branch records that it
//! feeds to the vPMU are exact. A VM has one [`Ram`] and a [`Cpu`] for each vCPU. Everything
//! outside the core (devices, the local APIC, time) is reached through [`Platform`].

pub mod bits;
mod code;
mod code_memory;
mod counting;
mod cpu;
mod decode;
mod fault;
mod fpu;
mod interpret;
mod memory;
mod platform;
mod run;
mod state;
mod stops;
mod system;
mod tap;
mod translate;

pub use cpu::Cpu;
pub use fault::{Exception, Unsupported};
pub use memory::ram::Ram;
pub use platform::{Pending, Platform};
pub use run::{Exit, InstructionBytes};
pub use state::{CpuState, DescriptorTable, FpuState, Segment};
pub use stops::{Hit, Stops, Watchpoint};
pub use system::handover::{Handover, RdpmcTrap};
pub use tap::BranchTap;
pub use translate::Translation;
