//! Perfvisor's x86-64 executor.
//!
//! The engine sees every instruction that it runs, so the counts and branch records that it
//! feeds to the vPMU are exact. A VM has one [`Shared`], and an [`Engine`] for each vCPU, which
//! borrows the vCPU's state to run it. Everything outside the core (devices, the local APIC, time)
//! is reached through [`Platform`].

mod code;
mod code_memory;
mod counting;
mod cpu;
mod decode;
mod engine;
mod fault;
mod fpu;
mod interpret;
mod lending;
mod memory;
mod pace;
mod run;
mod stand_in;
mod stops;
mod system;
mod tap;
mod translate;

pub use counting::Timing;
pub use cpu::Cpu;
pub use engine::{Engine, Shared, Totals};
pub use executor::{
    CpuState, DescriptorTable, Exception, FpuState, Pending, Platform, Segment, VcpuState, bits,
};
pub use fault::Unsupported;
pub use memory::ram::Ram;
pub use run::{Exit, InstructionBytes};
#[cfg(feature = "testing")]
pub use stand_in::StandInState;
pub use stops::{Hit, Stops, Watchpoint};
pub use system::fault_trap::FaultTrap;
pub use tap::BranchTap;
pub use translate::{NoTranslator, Translation};
