//! Runs a guest's ring 3 on the host's processor, in confined processes, with no KVM.
//!
//! A *stub* is a host process that holds one guest address space of one vCPU. It maps pages of
//! guest RAM at their guest addresses, and is in effect a tagged TLB. Each system call, fault and
//! kick becomes a signal, whose handler wakes the vCPU's thread and waits. `docs/process.md`
//! describes the whole.

#![cfg_attr(feature = "fuzzing", allow(unused))]

mod host;
mod mapping;
mod memory;
mod record;
mod stub;
#[cfg(any(test, feature = "fuzzing"))]
mod tests;
mod traps;
mod vcpu;

pub use host::HostProcess;
pub use stub::Zygote;
#[cfg(feature = "fuzzing")]
pub use vcpu::hostile::fuzz;
pub use vcpu::{Kicker, ProcessVcpu};
