//! A guest's CPUID table, derived from one CPU and PMU model and checked for consistency.
//!
//! One [`PmuModel`] yields leaves 7, 0xA, 0xD and 0x1C here, and the MSRs and the XSAVE size in
//! `perfvisor-vpmu`, so they cannot disagree by accident. A [`Fault`] or an [`Override`] makes
//! them disagree on purpose, and a [`Dump`] applies the same rules to anyone else's table.
//!
//! ```
//! use perfvisor_cpuid::{CpuModel, Features, Live};
//!
//! let model = CpuModel::new("lbr,depth=16".parse()?, 2, 2_500_000, Features::baseline());
//! let table = model.table()?;
//!
//! // Depths 8 and 16 are allowed, and the LBR state takes 40 + 24 x 16 bytes.
//! let live = Live::at_reset(0);
//! assert_eq!(table.query(0x1C, 0, &live).eax & 0xFF, 0b11);
//! assert_eq!(table.query(0xD, 15, &live).eax, 424);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod component;
mod dump;
mod fault;
mod features;
mod identity;
mod leaf;
mod model;
mod overrides;
mod pmu_model;
mod processor;
mod rules;
mod speculation;
mod table;

pub use dump::{Dump, DumpError, Format, Group};
pub use fault::Fault;
pub use features::{Feature, Features};
pub use identity::Identity;
pub use model::{
    CRYSTAL_HZ, CpuModel, LINEAR_ADDRESS_BITS, MAX_VCPUS, ModelError, PHYSICAL_ADDRESS_BITS,
};
pub use overrides::{Override, ParseOverrideError};
pub use pmu_model::{Microarchitecture, ParsePmuModelError, PmuModel};
pub use processor::{Location, Processor};
pub use rules::{Finding, Report, Severity, Verdict};
pub use speculation::SpeculationControls;
pub use table::{CpuidTable, DuplicateLeaf, Entry, Live, Register, Registers};
