//! Runs a guest's ring 3 on the host's processor, in confined processes, with no KVM.
//!
//! A *stub* is a host process that holds one guest address space of one vCPU. It maps pages of
//! guest RAM at their guest addresses, and is in effect a tagged TLB. Each system call, fault and
//! kick becomes a signal, whose handler wakes the vCPU's thread and waits. `docs/process.md`
//! describes the whole.

mod host;
mod mapping;
mod memory;
mod stub;
#[cfg(test)]
mod tests;
mod traps;
mod vcpu;

pub use host::HostProcess;
pub use stub::Zygote;
pub use vcpu::{Kicker, ProcessVcpu};
