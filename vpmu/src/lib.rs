//! An Intel PMU with Architectural LBR, as a plain state machine.
//!
//! A [`Vpmu`] is one vCPU's perfmon version 5 counters, branch records and their MSRs. It has no
//! clock and no interrupt controller. Whoever executes the guest forwards MSR accesses and RDPMC,
//! reports what retired, and raises the PMI through LVTPC when [`Vpmu::retire`] says so. For XSAVES
//! and XRSTORS, a `Vpmu` is the [`xsave::LbrComponent`].
//!
//! ```
//! use perfvisor_vpmu::{Branch, BranchKind, Events, Ring, Vpmu, msr};
//!
//! let mut pmu = Vpmu::new(&"lbr".parse()?);
//!
//! // The guest records every user branch, and asks for a PMI after 1,000 user instructions.
//! pmu.write_msr(msr::IA32_LBR_CTL, 0x7F_0005)?;
//! pmu.write_msr(msr::IA32_PERFEVTSEL0, 0x51_00C0)?;
//! pmu.write_msr(msr::IA32_PMC0, -1000_i64 as u64)?;
//!
//! // The executor runs that far and reports back.
//! let instructions = pmu.headroom(Ring::User).instructions;
//! assert_eq!(instructions, 1000);
//! let (from_ring, to_ring) = (Ring::User, Ring::User);
//! pmu.record(&Branch { from: 0x1000, to: 0x2000, kind: BranchKind::Return, from_ring, to_ring });
//! assert!(pmu.retire(Ring::User, &Events { instructions, ..Events::default() }));
//!
//! assert_eq!(pmu.read_msr(msr::IA32_PERF_GLOBAL_STATUS)?, 1);
//! assert_eq!(pmu.read_msr(msr::IA32_LBR_0_TO_IP)?, 0x2000);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod branch;
mod counter;
mod events;
mod extra;
mod faults;
mod image;
mod lbr;
pub mod msr;
mod pebs;
mod perfmon;
mod pmu;

pub use branch::{Branch, BranchKind, Ring};
pub use events::Events;
pub use image::LbrImage;
pub use lbr::{LbrEntry, LbrStack};
pub use pebs::{DebugStore, PebsContext};
pub use pmu::{Statistics, Vpmu};

/// The access raises #GP(0) in the guest, and changes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("general-protection fault")]
pub struct GeneralProtection;

/// Passes `value` on, unless it has a bit outside `valid`.
fn checked(value: u64, valid: u64) -> Result<u64, GeneralProtection> {
    if value & !valid == 0 { Ok(value) } else { Err(GeneralProtection) }
}

fn flag(condition: bool, mask: u64) -> u64 {
    if condition { mask } else { 0 }
}
