//! Deliberate faults: named ways for the PMU and its CPUID leaves to be wrong.
//!
//! This module bends the table. `perfvisor-vpmu` makes the hardware act the same part.

use std::fmt;

use crate::Register::Ebx;
use crate::{CpuidTable, Feature, Location, PmuModel, Registers, leaf};

macro_rules! faults {
    ($($variant:ident $name:literal: $meaning:literal,)*) => {
        /// A way for the PMU and its CPUID leaves to be wrong, to test a guest's sanity checks.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Fault {
            $(#[doc = $meaning] $variant,)*
        }

        impl Fault {
            /// Every fault.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// The name that follows `fault=`.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// What is wrong, in a sentence.
            pub fn meaning(self) -> &'static str {
                match self {
                    $(Self::$variant => $meaning,)*
                }
            }
        }
    };
}

faults! {
    XsaveSizeSmall "xsave-size-small": "Leaf 0xD.15 says 192 bytes fewer than leaf 0x1C implies, and XSAVES stores only those.",
    XsaveSizeLarge "xsave-size-large": "Leaf 0xD.15 says 192 bytes more than leaf 0x1C implies, and XSAVES stores them all.",
    XsaveSizeZero "xsave-size-zero": "Leaf 0xD.15 says 0 bytes, and XSAVES stores none.",
    XssBitMissing "xss-bit-missing": "Leaf 0xD.15 is right, but leaf 0xD.1 lacks bit 15 and IA32_XSS refuses it.",
    NoXsaves "no-xsaves": "The LBR state is enumerated, but XSAVES, XRSTORS and IA32_XSS do not exist.",
    CompactedSizeWrong "compacted-size-wrong": "Leaf 0xD.1 gives a compacted size 64 bytes above the sum of the user components.",
    XssWriteFaults "xss-write-faults": "CPUID is right, but setting bit 15 of IA32_XSS raises #GP.",
    XsavesFaults "xsaves-faults": "CPUID is right, but XSAVES of the LBR state raises #GP.",
    XrstorsFaults "xrstors-faults": "CPUID is right, but XRSTORS of the LBR state raises #GP.",
    LbrBitMissing "lbr-bit-missing": "The LBR state is enumerated, but leaf 7 lacks Architectural LBR and its MSRs raise #GP.",
    MaxLeafLow "max-leaf-low": "The highest basic leaf is 0x1B, so leaf 0x1C returns that leaf's data.",
    DepthMaskZero "depth-mask-zero": "Leaf 0x1C allows no depth, and IA32_LBR_DEPTH accepts none.",
    DepthWriteFaults "depth-write-faults": "CPUID is right, but every write to IA32_LBR_DEPTH raises #GP.",
    Depth64 "depth-64": "The stack has 64 entries, and every leaf agrees.",
    LbrReadbackFails "lbr-readback-fails": "Writes to the FROM and TO MSRs are dropped.",
    CplFilterOnly "cpl-filter-only": "Of the three LBR filters, only the ring filter exists.",
    BranchFilterOnly "branch-filter-only": "Of the three LBR filters, only the branch-type filter exists.",
    NoFilters "no-filters": "There is no LBR filter, so every branch of every ring is recorded.",
    NoCallStack "no-call-stack": "There is no call-stack mode.",
    PerfmonVersionZero "perfmon-version-zero": "Leaf 0xA says perfmon version 0.",
    OneCounter "one-counter": "There is one general counter.",
    NoFixedCounters "no-fixed-counters": "Leaf 0xA says perfmon version 4, and there is no fixed counter.",
    CounterReadbackFails "counter-readback-fails": "Writes to the general counters are dropped.",
}

/// How far the two size faults are off: eight entries, which no allocator's padding hides.
const SIZE_ERROR: usize = xsave::lbr_size(8) - xsave::lbr_size(0);

impl Fault {
    /// Whether the fault lies in the XSAVE family or its leaf. KVM rewrites that leaf and runs those
    /// instructions natively, so it cannot stage such a fault.
    pub fn concerns_xsave(self) -> bool {
        use Fault::*;
        matches!(
            self,
            XsaveSizeSmall
                | XsaveSizeLarge
                | XsaveSizeZero
                | XssBitMissing
                | NoXsaves
                | CompactedSizeWrong
                | XssWriteFaults
                | XsavesFaults
                | XrstorsFaults
                | LbrBitMissing
        )
    }

    /// The size of the LBR state under this fault, given the right one.
    pub(crate) fn lbr_state_size(self, right: usize) -> usize {
        match self {
            Self::XsaveSizeSmall => right.saturating_sub(SIZE_ERROR),
            Self::XsaveSizeLarge => right + SIZE_ERROR,
            Self::XsaveSizeZero => 0,
            _ => right,
        }
    }

    /// Makes the changes that do not follow from the [`PmuModel`]'s own numbers.
    pub(crate) fn bend(self, table: &mut CpuidTable) {
        const VERSION: u32 = 0xFF;
        const PCONFIG: u32 = 0x1B;
        match self {
            Self::XssBitMissing => table.edit(leaf::XSAVE, 1).ecx &= !leaf::XSS_LBR,
            Self::NoXsaves => table.edit(leaf::XSAVE, 1).eax &= !Feature::Xsaves.flag().mask,
            Self::CompactedSizeWrong => {
                let size = xsave::compacted_size(table.supported_xcr0(), 0) as u32;
                table.pin(Location::new(leaf::XSAVE, 1, Ebx), size + xsave::ALIGNMENT as u32);
            }
            Self::LbrBitMissing => {
                table.edit(leaf::EXTENDED_FEATURES, 0).edx &= !leaf::HAS_ARCH_LBR
            }
            Self::MaxLeafLow => {
                table.edit(leaf::VENDOR, 0).eax = PCONFIG;
                // Taken for leaf 0x1C, this reads as a depth of 8 and a ring filter.
                *table.edit(PCONFIG, 0) = Registers { eax: 1, ebx: 1, ecx: 0, edx: 0 };
            }
            Self::PerfmonVersionZero => table.edit(leaf::PERFMON, 0).eax &= !VERSION,
            Self::NoFixedCounters => {
                let perfmon = table.edit(leaf::PERFMON, 0);
                (perfmon.eax, perfmon.edx) = (perfmon.eax & !VERSION | 4, 0);
            }
            _ => {}
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The LBR capabilities of leaf 0x1C, which only a fault takes away.
impl PmuModel {
    /// Whether IA32_LBR_CTL can select rings. If not, every ring is recorded.
    pub fn has_lbr_ring_filter(&self) -> bool {
        self.has_lbr() && !matches!(self.fault(), Some(Fault::BranchFilterOnly | Fault::NoFilters))
    }

    /// Whether IA32_LBR_CTL can select branch types. If not, every type is recorded.
    pub fn has_lbr_type_filter(&self) -> bool {
        self.has_lbr() && !matches!(self.fault(), Some(Fault::CplFilterOnly | Fault::NoFilters))
    }

    /// Whether IA32_LBR_CTL can select call-stack mode.
    pub fn has_lbr_call_stack(&self) -> bool {
        self.has_lbr_ring_filter()
            && self.has_lbr_type_filter()
            && self.fault() != Some(Fault::NoCallStack)
    }
}
