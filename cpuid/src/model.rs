//! The guest's processor, and the CPUID leaves that follow from it, one function a leaf.

use std::ops::RangeInclusive;

use crate::features::Flag;
use crate::{
    CpuidTable, Feature, Features, Finding, Identity, Microarchitecture, Override, PmuModel,
    Processor, Registers, Severity, SpeculationControls, identity, leaf,
};

/// The core crystal clock of leaf 0x15. A guest takes it for the rate of the APIC timer.
pub const CRYSTAL_HZ: u32 = 1_000_000_000;
/// MAXPHYADDR.
pub const PHYSICAL_ADDRESS_BITS: u32 = 40;
/// The width of a linear address.
pub const LINEAR_ADDRESS_BITS: u32 = 48;
/// The most vCPUs that a model describes: their APIC IDs run from 0 and stay below the broadcast ID.
pub const MAX_VCPUS: u32 = 255;

const TSC_KHZ_RANGE: RangeInclusive<u32> = 10_000..=60_000_000;
/// Family 6, model 0xF0, stepping 1. No kernel knows this model, so none expects its quirks.
const GENERIC_SIGNATURE: u32 = 0x000F_0601;
/// Family 6, model 0x8F, stepping 8.
const SAPPHIRE_RAPIDS_SIGNATURE: u32 = 0x0008_06F8;
const BRAND: &str = "Perfvisor Virtual CPU";
const CACHE_LINE: u32 = 64;
const L1_KIB: u32 = 32;
const L1_WAYS: u32 = 8;
const L2_KIB: u32 = 1024;
const L3_KIB: u32 = 16 * 1024;
/// As leaf 0x80000006 encodes that.
const SIXTEEN_WAYS: u32 = 8;

/// Why a model yields no table.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ModelError {
    /// The number of vCPUs is out of range.
    #[error("a guest cannot have {0} vCPUs; use 1 to {MAX_VCPUS}")]
    Vcpus(u32),
    /// The TSC rate is out of range.
    #[error("CPUID cannot describe a TSC of {0} kHz; the range is 10 MHz to 60 GHz")]
    TscRate(u32),
    /// The table breaks a rule.
    #[error("the CPUID table breaks the rule {0}")]
    Inconsistent(Box<Finding>),
}

/// A guest's processor: one package of single-threaded cores, whose APIC IDs count from 0.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CpuModel {
    pmu: PmuModel,
    vcpus: u32,
    tsc_khz: u32,
    features: Features,
    speculation_controls: SpeculationControls,
    identity: Option<Identity>,
    overrides: Vec<Override>,
    allow_inconsistent: bool,
}

impl CpuModel {
    /// Describes a processor. Without [`Feature::Xsaves`], the LBRs are reached through MSRs alone.
    pub fn new(pmu: PmuModel, vcpus: u32, tsc_khz: u32, features: Features) -> Self {
        let pmu = if features.has(Feature::Xsaves) { pmu } else { pmu.without_lbr_xsave() };
        Self {
            pmu,
            vcpus,
            tsc_khz,
            features,
            speculation_controls: SpeculationControls::default(),
            identity: None,
            overrides: Vec::new(),
            allow_inconsistent: false,
        }
    }

    /// Shows these controls, where there would be none. Whoever runs the guest must serve their MSRs.
    #[must_use]
    pub fn with_speculation_controls(self, speculation_controls: SpeculationControls) -> Self {
        Self { speculation_controls, ..self }
    }

    /// Shows a real processor's vendor and model, unless there is a PMU. Linux picks its driver for
    /// that by them, so a PMU needs our own.
    #[must_use]
    pub fn with_identity(self, identity: Option<Identity>) -> Self {
        Self { identity: identity.filter(|_| !self.pmu.has_counters()), ..self }
    }

    /// Sets registers by hand, after everything else. This changes what CPUID says, and not what the
    /// PMU does.
    #[must_use]
    pub fn with_overrides(mut self, overrides: impl IntoIterator<Item = Override>) -> Self {
        self.overrides.extend(overrides);
        self
    }

    /// Whether [`table`](Self::table) lets overrides break the rules.
    #[must_use]
    pub fn allow_inconsistent(self, allow_inconsistent: bool) -> Self {
        Self { allow_inconsistent, ..self }
    }

    /// The PMU that the table describes. Build each vCPU's PMU from this.
    pub fn pmu(&self) -> &PmuModel {
        &self.pmu
    }

    /// The features that the table reports.
    pub fn features(&self) -> Features {
        self.features
    }

    /// The CPUID table, once it has passed every rule but those that the PMU's fault breaks.
    pub fn table(&self) -> Result<CpuidTable, ModelError> {
        if !(1..=MAX_VCPUS).contains(&self.vcpus) {
            return Err(ModelError::Vcpus(self.vcpus));
        }
        if !TSC_KHZ_RANGE.contains(&self.tsc_khz) {
            return Err(ModelError::TscRate(self.tsc_khz));
        }
        let mut table = CpuidTable::default();
        self.vendor(&mut table);
        self.basic_features(&mut table);
        self.caches(&mut table);
        power(&mut table);
        self.extended_features(&mut table);
        self.perfmon(&mut table);
        self.topology(&mut table);
        self.xsave(&mut table);
        self.clocks(&mut table);
        self.arch_lbr(&mut table);
        hypervisor(&mut table);
        extended(&mut table);
        for flag in self.features.iter().map(Feature::flag) {
            table.edit(flag.leaf, flag.subleaf)[flag.register] |= flag.mask;
        }
        self.speculation_controls.show(&mut table);
        if let Some(identity) = self.identity {
            identity.show(&mut table);
        }
        if table.is_amd() {
            self.amd_caches_and_cores(&mut table);
            // Linux then ignores leaf 0x15, and would time the APIC timer, wrongly on a busy host.
            table.edit(leaf::FEATURES, 0).ecx |= leaf::TSC_DEADLINE;
            // And it would have nothing to time the TSC against.
            table.edit(leaf::HYPERVISOR_FEATURES, 0).eax |= leaf::KVM_CLOCK;
        }
        let mut intended = Vec::new();
        if let Some(fault) = self.pmu.fault() {
            fault.bend(&mut table);
            intended = errors(&table);
        }
        self.overrides.iter().for_each(|&change| table.apply(change));
        match errors(&table).into_iter().find(|finding| !intended.contains(finding)) {
            Some(finding) if !self.allow_inconsistent => {
                Err(ModelError::Inconsistent(Box::new(finding)))
            }
            _ => Ok(table),
        }
    }

    fn vendor(&self, table: &mut CpuidTable) {
        let [ebx, edx, ecx] = words(identity::INTEL);
        // Leaves out of range return the highest one, which must be empty: tools that probe for other
        // vendors' ranges would take the large EAX of leaf 0x1C for a count of leaves.
        let eax = if self.pmu.has_lbr() { leaf::ARCH_LBR + 1 } else { leaf::FREQUENCY };
        *table.edit(leaf::VENDOR, 0) = Registers { eax, ebx, ecx, edx };
    }

    fn basic_features(&self, table: &mut CpuidTable) {
        // SSE3, SSSE3, SSE4.1, SSE4.2, x2APIC, POPCNT.
        const ECX: u32 = bits(&[0, 9, 19, 20, 21, 23]);
        // FPU, DE, PSE, TSC, MSR, PAE, MCE, CX8, APIC, SEP, MTRR, PGE, MCA, CMOV, PAT, CLFSH, MMX,
        // FXSR, SSE, SSE2.
        const EDX: u32 =
            bits(&[0, 2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 13, 14, 15, 16, 19, 23, 24, 25, 26]);
        const HTT: u32 = 1 << 28;
        const DTES64: u32 = 1 << 2;
        const DEBUG_STORE: u32 = 1 << 21;
        *table.edit(leaf::FEATURES, 0) = Registers {
            eax: match self.pmu.microarchitecture() {
                Microarchitecture::Generic => GENERIC_SIGNATURE,
                Microarchitecture::SapphireRapids => SAPPHIRE_RAPIDS_SIGNATURE,
            },
            ebx: self.apic_ids().min(0xFF) << 16 | (CACHE_LINE / 8) << 8,
            ecx: ECX
                | leaf::HYPERVISOR_PRESENT
                | flag(self.pmu.has_counters(), leaf::PDCM)
                | flag(self.pmu.has_pebs(), DTES64),
            edx: EDX | flag(self.vcpus > 1, HTT) | flag(self.pmu.has_pebs(), DEBUG_STORE),
        };
    }

    /// Nominal caches. C libraries size their copy loops by them, and misbehave without any.
    fn caches(&self, table: &mut CpuidTable) {
        const USE_LEAF_4: u32 = 0xFF01;
        const SELF_INITIALIZING: u32 = 1 << 8;
        const DATA: u32 = 1;
        const INSTRUCTION: u32 = 2;
        const UNIFIED: u32 = 3;

        table.edit(leaf::CACHE_DESCRIPTORS, 0).eax = USE_LEAF_4;
        let cores = self.apic_ids().min(64);
        let caches = [
            (DATA, 1, L1_KIB, L1_WAYS, 1),
            (INSTRUCTION, 1, L1_KIB, L1_WAYS, 1),
            (UNIFIED, 2, L2_KIB, 16, 1),
            (UNIFIED, 3, L3_KIB, 16, self.apic_ids()),
        ];
        for (subleaf, (kind, level, kib, ways, sharers)) in (0..).zip(caches) {
            *table.edit(leaf::CACHES, subleaf) = Registers {
                eax: (cores - 1) << 26
                    | (sharers - 1) << 14
                    | SELF_INITIALIZING
                    | level << 5
                    | kind,
                ebx: (ways - 1) << 22 | (CACHE_LINE - 1),
                ecx: kib * 1024 / (ways * CACHE_LINE) - 1,
                edx: 0,
            };
        }
        *table.edit(leaf::CACHES, caches.len() as u32) = Registers::default();
        table.edit(leaf::L2_CACHE, 0).ecx = L2_KIB << 16 | SIXTEEN_WAYS << 12 | CACHE_LINE;
    }

    /// What leaves 4 and 0xB say, where software looks for it on AMD's processors.
    fn amd_caches_and_cores(&self, table: &mut CpuidTable) {
        const LINES: u32 = 1 << 8 | CACHE_LINE;
        let l1 = L1_KIB << 24 | L1_WAYS << 16 | LINES;
        *table.edit(leaf::L1_CACHES, 0) = Registers { eax: 0, ebx: 0, ecx: l1, edx: l1 };
        let outer = table.edit(leaf::L2_CACHE, 0);
        outer.ecx |= LINES;
        outer.edx = (L3_KIB / 512) << 18 | SIXTEEN_WAYS << 12 | LINES;
        table.edit(leaf::ADDRESS_SIZES, 0).ecx = self.apic_ids().ilog2() << 12 | (self.vcpus - 1);
    }

    fn extended_features(&self, table: &mut CpuidTable) {
        const TSC_ADJUST: u32 = 1 << 1;
        const FCS_FDS_DEPRECATED: u32 = 1 << 13;
        const ARCH_CAPABILITIES: u32 = 1 << 29;
        let registers = table.edit(leaf::EXTENDED_FEATURES, 0);
        let is_here = |flag: &Flag| flag.leaf == leaf::EXTENDED_FEATURES;
        let subleaves =
            self.features.iter().map(Feature::flag).filter(is_here).map(|flag| flag.subleaf);
        registers.eax = subleaves.max().unwrap_or(0);
        registers.ebx = TSC_ADJUST | FCS_FDS_DEPRECATED;
        registers.edx = ARCH_CAPABILITIES | flag(self.pmu.has_lbr(), leaf::HAS_ARCH_LBR);
    }

    fn perfmon(&self, table: &mut CpuidTable) {
        const VERSION: u32 = 5;
        const ARCHITECTURAL_EVENTS: u32 = 7;
        // Last-level cache references and misses, and branch misses.
        const UNAVAILABLE_EVENTS: u32 = bits(&[3, 4, 6]);
        const ANYTHREAD_DEPRECATED: u32 = 1 << 15;
        const WIDTH: u32 = PmuModel::COUNTER_WIDTH;

        let registers = table.edit(leaf::PERFMON, 0);
        if self.pmu.has_counters() {
            let (general, fixed) =
                (self.pmu.general_counters() as u32, self.pmu.fixed_counters() as u32);
            *registers = Registers {
                eax: ARCHITECTURAL_EVENTS << 24 | WIDTH << 16 | general << 8 | VERSION,
                ebx: UNAVAILABLE_EVENTS,
                ecx: (1 << fixed) - 1,
                edx: ANYTHREAD_DEPRECATED | WIDTH << 5 | fixed,
            };
        }
    }

    fn topology(&self, table: &mut CpuidTable) {
        const THREAD: u32 = 1 << 8;
        const CORE: u32 = 2 << 8;
        let levels = [(0, 1, THREAD), (self.apic_ids().ilog2(), self.vcpus, CORE), (0, 0, 0)];
        for (subleaf, (shift, processors, kind)) in (0..).zip(levels) {
            *table.edit(leaf::TOPOLOGY, subleaf) =
                Registers { eax: shift, ebx: processors, ecx: kind | subleaf, edx: 0 };
        }
    }

    fn xsave(&self, table: &mut CpuidTable) {
        if !self.features.has(Feature::Xsave) {
            return;
        }
        let mut xcr0 = xsave::X87 | xsave::SSE;
        if self.features.has(Feature::Avx) {
            xcr0 |= xsave::AVX;
            let avx = table.edit(leaf::XSAVE, leaf::AVX_COMPONENT);
            (avx.eax, avx.ebx) = (xsave::AVX_AREA.len() as u32, xsave::AVX_AREA.start as u32);
        }
        let mut size = xsave::standard_size(xcr0) as u32;
        if let Some(layout) = self.features.avx512_layout() {
            for ((component, bytes), offset) in xsave::AVX512_PARTS.into_iter().zip(layout.0) {
                let part = table.edit(leaf::XSAVE, component.ilog2());
                (part.eax, part.ebx) = (bytes.len() as u32, offset as u32);
                (xcr0, size) = (xcr0 | component, part.ebx + part.eax);
            }
        }
        let compacted = xsave::compacted_size(xcr0, 0) as u32;
        *table.edit(leaf::XSAVE, 0) = Registers { eax: xcr0 as u32, ebx: size, ecx: size, edx: 0 };
        table.edit(leaf::XSAVE, 1).ebx = flag(self.features.has(Feature::Xsavec), compacted);
        if self.pmu.has_lbr_xsave() {
            table.edit(leaf::XSAVE, 1).ecx = leaf::XSS_LBR;
            let lbr = table.edit(leaf::XSAVE, leaf::LBR_COMPONENT);
            lbr.eax = self.pmu.lbr_state_size(self.pmu.lbr_depth()) as u32;
            lbr.ecx = leaf::SUPERVISOR_COMPONENT;
        }
    }

    fn clocks(&self, table: &mut CpuidTable) {
        const BUS_MHZ: u32 = 100;
        let (numerator, denominator) = tsc_ratio(self.tsc_khz);
        *table.edit(leaf::TSC, 0) =
            Registers { eax: denominator, ebx: numerator, ecx: CRYSTAL_HZ, edx: 0 };
        let mhz = (self.tsc_khz + 500) / 1000;
        *table.edit(leaf::FREQUENCY, 0) = Registers { eax: mhz, ebx: mhz, ecx: BUS_MHZ, edx: 0 };
    }

    /// No mispredict flag and no cycle counts: nothing here could measure them.
    fn arch_lbr(&self, table: &mut CpuidTable) {
        // Set as on Intel's processors, and true here too: a stretch of native execution clears the
        // entries. Linux then looks whether they are gone before it skips a restore.
        const MAY_BE_CLEARED: u32 = 1 << 30;
        const LINEAR_IPS: u32 = 1 << 31;
        const BRANCH_TYPE_FIELD: u32 = 1 << 2;
        if self.pmu.has_lbr() {
            *table.edit(leaf::ARCH_LBR, 0) = Registers {
                eax: LINEAR_IPS | MAY_BE_CLEARED | u32::from(self.pmu.lbr_depth_mask()),
                ebx: flag(self.pmu.has_lbr_ring_filter(), leaf::LBR_CPL_FILTER)
                    | flag(self.pmu.has_lbr_type_filter(), leaf::LBR_BRANCH_FILTER)
                    | flag(self.pmu.has_lbr_call_stack(), leaf::LBR_CALL_STACK),
                ecx: BRANCH_TYPE_FIELD,
                edx: 0,
            };
        }
    }

    /// How many APIC IDs the package spans.
    fn apic_ids(&self) -> u32 {
        self.vcpus.next_power_of_two()
    }
}

fn errors(table: &CpuidTable) -> Vec<Finding> {
    let mut findings = Processor::from_table(table).check().findings;
    findings.retain(|finding| finding.severity == Severity::Error);
    findings
}

fn power(table: &mut CpuidTable) {
    const ARAT: u32 = 1 << 2;
    table.edit(leaf::POWER, 0).eax = ARAT;
}

/// KVM's signature with no paravirtual feature. Without it Linux turns x2APIC off, and its NMI
/// watchdog holds a counter for good.
fn hypervisor(table: &mut CpuidTable) {
    let [ebx, ecx, edx] = words("KVMKVMKVM");
    *table.edit(leaf::HYPERVISOR, 0) = Registers { eax: leaf::HYPERVISOR_FEATURES, ebx, ecx, edx };
    *table.edit(leaf::HYPERVISOR_FEATURES, 0) = Registers::default();
}

fn extended(table: &mut CpuidTable) {
    // LAHF in 64-bit mode, PREFETCHW.
    const ECX: u32 = bits(&[0, 8]);
    // SYSCALL, NX, long mode.
    const EDX: u32 = bits(&[11, 20, 29]);
    const INVARIANT: u32 = 1 << 8;

    table.edit(leaf::EXTENDED, 0).eax = leaf::ADDRESS_SIZES;
    *table.edit(leaf::EXTENDED_SIGNATURE, 0) = Registers { eax: 0, ebx: 0, ecx: ECX, edx: EDX };
    let brand: [u32; 12] = words(BRAND);
    for (leaf, &[eax, ebx, ecx, edx]) in (leaf::BRAND..).zip(brand.as_chunks().0) {
        *table.edit(leaf, 0) = Registers { eax, ebx, ecx, edx };
    }
    table.edit(leaf::INVARIANT_TSC, 0).edx = INVARIANT;
    table.edit(leaf::ADDRESS_SIZES, 0).eax = LINEAR_ADDRESS_BITS << 8 | PHYSICAL_ADDRESS_BITS;
}

/// The TSC's rate over the crystal's, as nearly as leaf 0x15 can say it.
///
/// Linux multiplies the crystal's kHz by the numerator in 32 bits, which bounds the numerator.
fn tsc_ratio(tsc_khz: u32) -> (u32, u32) {
    let (tsc, crystal) = (u64::from(tsc_khz), u64::from(CRYSTAL_HZ / 1000));
    (1..=u64::from(u32::MAX) / crystal)
        .map(|numerator| (numerator, ((numerator * crystal + tsc / 2) / tsc).max(1)))
        .min_by_key(|(numerator, denominator)| (crystal * numerator / denominator).abs_diff(tsc))
        .map_or((0, 0), |(numerator, denominator)| (numerator as u32, denominator as u32))
}

/// Packs text into registers, padded with zeros.
pub(crate) fn words<const N: usize>(text: &str) -> [u32; N] {
    let mut bytes = text.bytes();
    [(); N].map(|()| u32::from_le_bytes([(); 4].map(|()| bytes.next().unwrap_or(0))))
}

const fn bits(positions: &[u32]) -> u32 {
    match positions {
        [] => 0,
        [first, rest @ ..] => 1 << *first | bits(rest),
    }
}

fn flag(condition: bool, mask: u32) -> u32 {
    if condition { mask } else { 0 }
}
