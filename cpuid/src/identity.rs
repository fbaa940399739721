//! A real processor's vendor and model, by which Linux knows its errata and many of its flaws.

use crate::Register::{self, Eax, Ebx, Ecx};
use crate::leaf::{self, ADDRESS_SIZES, EXTENDED_FEATURES_2};
use crate::model::words;
use crate::{CpuidTable, Registers};

pub(crate) const INTEL: &str = "GenuineIntel";
const AMD: &str = "AuthenticAMD";
/// For older families of AMD's, Linux wants MSRs and a north bridge that no guest of ours has.
const ZEN_1_AND_2: u32 = 0x17;

const VERW_CLEAR: u32 = 1 << 5;
const IBPB_BRTYPE: u32 = 1 << 28;
/// TSA_SQ_NO, TSA_L1_NO and TSA_FILL_NO.
const NO_TSA: u32 = 1 << 1 | 1 << 2 | 1 << 7;

/// The flags of AMD's that describe the processor, and promise no MSR or instruction.
const AMD_DESCRIPTIONS: [(u32, Register, u32); 3] = [
    // XSaveErPtr, StibpAlwaysOn, SsbdNotRequired, BTC_NO.
    (ADDRESS_SIZES, Ebx, 1 << 2 | 1 << 17 | 1 << 26 | 1 << 29),
    // LFenceAlwaysSerializing, NullSelectClearsBase, SRSO_NO and SRSO_USER_KERNEL_NO.
    (EXTENDED_FEATURES_2, Eax, 1 << 2 | VERW_CLEAR | 1 << 6 | IBPB_BRTYPE | 0b11 << 29),
    (EXTENDED_FEATURES_2, Ecx, NO_TSA),
];

/// A processor that a guest can be told it is running on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    /// The family, model and stepping.
    signature: u32,
    /// Its flags among [`AMD_DESCRIPTIONS`], if it is AMD's.
    amd: Option<[u32; 3]>,
}

impl Identity {
    /// That of the processor that answers `cpuid(leaf, subleaf)`, if it is Intel's or a Zen.
    pub fn reported_by(cpuid: impl Fn(u32, u32) -> Registers) -> Option<Self> {
        let (vendor, signature) = (cpuid(leaf::VENDOR, 0), cpuid(leaf::FEATURES, 0).eax);
        let family = (signature >> 8 & 0xF) + (signature >> 20 & 0xFF);
        if names(vendor, AMD) && family >= ZEN_1_AND_2 {
            let mut amd =
                AMD_DESCRIPTIONS.map(|(leaf, register, all)| cpuid(leaf, 0)[register] & all);
            if family == ZEN_1_AND_2 {
                // With it, Linux takes their SRSO to be cured by its own lack of SMT, though a core's
                // threads may run two of its vCPUs. A host with no SMT lists SRSO_NO.
                amd[1] &= !IBPB_BRTYPE;
            }
            return Some(Self { signature, amd: Some(amd) });
        }
        names(vendor, INTEL).then_some(Self { signature, amd: None })
    }

    /// That of this host's processor.
    #[cfg(target_arch = "x86_64")]
    pub fn host() -> Option<Self> {
        Self::reported_by(crate::features::host_cpuid)
    }

    /// For a guest whose VERW is emulated, and so clears no buffer.
    #[must_use]
    pub fn without_verw_clear(self) -> Self {
        Self { amd: self.amd.map(|[ebx, eax, ecx]| [ebx, eax & !VERW_CLEAR, ecx]), ..self }
    }

    /// For a processor that is free of TSA. Most leave it to the hypervisor to say so.
    #[must_use]
    pub fn free_of_tsa(self) -> Self {
        Self { amd: self.amd.map(|[ebx, eax, ecx]| [ebx, eax, ecx | NO_TSA]), ..self }
    }

    /// Whether `table` shows this processor, and says nothing in its favour that this does not.
    pub fn is_shown_by(self, table: &CpuidTable) -> bool {
        let shown = Self::reported_by(|leaf, subleaf| table.stored(leaf, subleaf));
        shown.is_some_and(|shown| {
            let mut flags = shown.amd.iter().flatten().zip(self.amd.iter().flatten());
            (shown.signature, shown.is_amd()) == (self.signature, self.is_amd())
                && flags.all(|(shown, own)| shown & !own == 0)
        })
    }

    /// Whether its vendor is AMD.
    pub fn is_amd(self) -> bool {
        self.amd.is_some()
    }

    /// Puts it in `table`, in place of the model's own.
    pub(crate) fn show(self, table: &mut CpuidTable) {
        table.edit(leaf::FEATURES, 0).eax = self.signature;
        let Some(descriptions) = self.amd else { return };
        let [ebx, edx, ecx] = words(AMD);
        let eax = table.stored(leaf::VENDOR, 0).eax;
        *table.edit(leaf::VENDOR, 0) = Registers { eax, ebx, ecx, edx };
        *table.edit(leaf::EXTENDED, 0) = Registers { eax: EXTENDED_FEATURES_2, ebx, ecx, edx };
        table.edit(leaf::EXTENDED_SIGNATURE, 0).eax = self.signature;
        for ((leaf, register, _), flags) in AMD_DESCRIPTIONS.into_iter().zip(descriptions) {
            table.edit(leaf, 0)[register] |= flags;
        }
    }
}

impl CpuidTable {
    /// Whether the vendor is AMD.
    pub fn is_amd(&self) -> bool {
        names(self.stored(leaf::VENDOR, 0), AMD)
    }
}

fn names(Registers { ebx, ecx, edx, .. }: Registers, vendor: &str) -> bool {
    [ebx, edx, ecx] == words(vendor)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{CpuModel, Features, Live};

    /// A processor with every flag.
    fn identity(vendor: &str, signature: u32) -> Option<Identity> {
        let [ebx, edx, ecx] = words(vendor);
        Identity::reported_by(|leaf, _| match leaf {
            leaf::VENDOR => Registers { eax: 0x10, ebx, ecx, edx },
            leaf::FEATURES => Registers { eax: signature, ..Registers::default() },
            _ => Registers { eax: u32::MAX, ebx: u32::MAX, ecx: u32::MAX, edx: u32::MAX },
        })
    }

    fn table(pmu: &str, identity: Identity) -> CpuidTable {
        let model = CpuModel::new(pmu.parse().unwrap(), 3, 1_000_000, Features::baseline());
        model.with_identity(Some(identity)).table().unwrap()
    }

    #[test]
    fn only_a_guest_with_no_pmu_is_told_of_the_processor() {
        for (vendor, signature) in [(INTEL, 0x5_0657), (AMD, 0xA0_0F11)] {
            let identity = identity(vendor, signature).unwrap();
            let shown = table("off", identity);
            let query = |leaf, subleaf| shown.query(leaf, subleaf, &Live::at_reset(0));
            assert_eq!(Identity::reported_by(query), Some(identity));
            assert_eq!(shown.is_amd(), vendor == AMD);
            assert!(!identity.is_shown_by(&table("counters", identity)));
        }
        assert_eq!([identity(AMD, 0x60_0F12), identity("HygonGenuine", 0x90_0F01)], [None; 2]);
    }

    #[test]
    fn a_processor_fits_a_guest_that_was_promised_less_but_not_more() {
        let mended = identity(AMD, 0xA0_0F11).unwrap();
        let unmended = mended.without_verw_clear();
        assert!(mended.is_shown_by(&table("off", unmended)));
        assert!(!unmended.is_shown_by(&table("off", mended)));
        assert!(!identity(INTEL, 0xA0_0F11).unwrap().is_shown_by(&table("off", mended)));
    }

    #[test]
    fn no_flag_that_promises_an_msr_comes_with_it() {
        const AUTOMATIC_IBRS_AND_SBPB: u32 = 1 << 8 | 1 << 27;
        let shown = table("off", identity(AMD, 0xB0_0F21).unwrap());
        assert_eq!(shown.stored(EXTENDED_FEATURES_2, 0).eax & AUTOMATIC_IBRS_AND_SBPB, 0);
        assert!(crate::SpeculationControls::shown_by(&shown).is_empty());
    }
}
