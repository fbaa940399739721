//! The numbers of the CPUID leaves, and the bits that more than one module reads.

pub const VENDOR: u32 = 0x0;
pub const FEATURES: u32 = 0x1;
pub const CACHE_DESCRIPTORS: u32 = 0x2;
pub const CACHES: u32 = 0x4;
pub const POWER: u32 = 0x6;
pub const EXTENDED_FEATURES: u32 = 0x7;
pub const PERFMON: u32 = 0xA;
pub const TOPOLOGY: u32 = 0xB;
pub const XSAVE: u32 = 0xD;
pub const TSC: u32 = 0x15;
pub const FREQUENCY: u32 = 0x16;
pub const ARCH_LBR: u32 = 0x1C;
pub const TILES: u32 = 0x1D;
pub const HYPERVISOR: u32 = 0x4000_0000;
pub const HYPERVISOR_FEATURES: u32 = 0x4000_0001;
pub const EXTENDED: u32 = 0x8000_0000;
pub const EXTENDED_SIGNATURE: u32 = 0x8000_0001;
pub const BRAND: u32 = 0x8000_0002;
pub const L1_CACHES: u32 = 0x8000_0005;
pub const L2_CACHE: u32 = 0x8000_0006;
pub const INVARIANT_TSC: u32 = 0x8000_0007;
pub const ADDRESS_SIZES: u32 = 0x8000_0008;
pub const EXTENDED_FEATURES_2: u32 = 0x8000_0021;

/// The subleaves of leaf 0xD that describe a state component.
pub const COMPONENTS: std::ops::Range<u32> = 2..63;
/// The subleaf of leaf 0xD for the AVX component.
pub const AVX_COMPONENT: u32 = 2;
/// The subleaf of leaf 0xD for the LBR component.
pub const LBR_COMPONENT: u32 = 15;

/// 1:ECX, IA32_PERF_CAPABILITIES exists.
pub const PDCM: u32 = 1 << 15;
/// 1:ECX, the APIC timer has that mode.
pub const TSC_DEADLINE: u32 = 1 << 24;
/// 1:ECX, a mirror of CR4.OSXSAVE.
pub const OSXSAVE: u32 = 1 << 27;
/// 1:ECX.
pub const HYPERVISOR_PRESENT: u32 = 1 << 31;
/// In EAX of [`HYPERVISOR_FEATURES`]: KVM's clock, and that it agrees between CPUs.
pub const KVM_CLOCK: u32 = 1 << 3 | 1 << 24;
/// 7.0:EDX.
pub const HAS_ARCH_LBR: u32 = 1 << 19;
/// 0xD.1:ECX, IA32_XSS may enable the LBR component.
pub const XSS_LBR: u32 = 1 << LBR_COMPONENT;
/// 0xD.n:ECX, the component is enabled in IA32_XSS, not XCR0.
pub const SUPERVISOR_COMPONENT: u32 = 1 << 0;
/// 0xD.n:ECX, the component starts on a 64-byte boundary in the compacted format.
pub const ALIGNED_COMPONENT: u32 = 1 << 1;
/// 0x1C:EBX.
pub const LBR_CPL_FILTER: u32 = 1 << 0;
/// 0x1C:EBX.
pub const LBR_BRANCH_FILTER: u32 = 1 << 1;
/// 0x1C:EBX.
pub const LBR_CALL_STACK: u32 = 1 << 2;
/// 0x1C:EBX, all three.
pub const LBR_FILTERS: u32 = LBR_CPL_FILTER | LBR_BRANCH_FILTER | LBR_CALL_STACK;
/// 0x1C:EAX, where bit n allows a depth of 8 x (n + 1).
pub const LBR_DEPTH_MASK: u32 = 0xFF;

/// Whether ECX selects a subleaf of `leaf`.
pub fn has_subleaves(leaf: u32) -> bool {
    matches!(
        leaf,
        0x4 | 0x7 | 0xB | 0xD | 0xF | 0x10 | 0x12 | 0x14 | 0x17 | 0x18 | 0x1B | 0x1D
            ..=0x20 | 0x23 | 0x24 | 0x8000_001D | 0x8000_0020 | 0x8000_0026
    )
}
