//! The instruction-set features that a guest may or may not get, depending on the host.

use std::fmt;

use xsave::Avx512Layout;

use crate::Register::{self, Eax, Ebx, Ecx, Edx};
use crate::{Registers, leaf};

/// Where CPUID reports a feature.
pub(crate) struct Flag {
    pub leaf: u32,
    pub subleaf: u32,
    pub register: Register,
    pub mask: u32,
}

macro_rules! features {
    ($($variant:ident $name:literal: ($leaf:ident, $subleaf:literal) $register:ident[$bit:literal],)*) => {
        /// A feature that depends on the host or on the executor.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Feature {
            $(#[doc = $name] $variant,)*
        }

        impl Feature {
            /// Every feature.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// The feature's name in the manual.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            pub(crate) fn flag(self) -> Flag {
                match self {
                    $(Self::$variant => Flag {
                        leaf: leaf::$leaf,
                        subleaf: $subleaf,
                        register: $register,
                        mask: 1 << $bit,
                    },)*
                }
            }
        }
    };
}

features! {
    Pclmulqdq "PCLMULQDQ": (FEATURES, 0) Ecx[1],
    Fma "FMA": (FEATURES, 0) Ecx[12],
    Cmpxchg16b "CMPXCHG16B": (FEATURES, 0) Ecx[13],
    Movbe "MOVBE": (FEATURES, 0) Ecx[22],
    Aes "AES": (FEATURES, 0) Ecx[25],
    Xsave "XSAVE": (FEATURES, 0) Ecx[26],
    Avx "AVX": (FEATURES, 0) Ecx[28],
    F16c "F16C": (FEATURES, 0) Ecx[29],
    Rdrand "RDRAND": (FEATURES, 0) Ecx[30],
    Fsgsbase "FSGSBASE": (EXTENDED_FEATURES, 0) Ebx[0],
    Bmi1 "BMI1": (EXTENDED_FEATURES, 0) Ebx[3],
    Avx2 "AVX2": (EXTENDED_FEATURES, 0) Ebx[5],
    Smep "SMEP": (EXTENDED_FEATURES, 0) Ebx[7],
    Bmi2 "BMI2": (EXTENDED_FEATURES, 0) Ebx[8],
    Erms "ERMS": (EXTENDED_FEATURES, 0) Ebx[9],
    Adx "ADX": (EXTENDED_FEATURES, 0) Ebx[19],
    Smap "SMAP": (EXTENDED_FEATURES, 0) Ebx[20],
    Sha "SHA": (EXTENDED_FEATURES, 0) Ebx[29],
    Rdpid "RDPID": (EXTENDED_FEATURES, 0) Ecx[22],
    Xsavec "XSAVEC": (XSAVE, 1) Eax[1],
    Xsaves "XSAVES": (XSAVE, 1) Eax[3],
    Lzcnt "LZCNT": (EXTENDED_SIGNATURE, 0) Ecx[5],
    GigabytePages "1-GByte pages": (EXTENDED_SIGNATURE, 0) Edx[26],
    Rdtscp "RDTSCP": (EXTENDED_SIGNATURE, 0) Edx[27],
    Sse4a "SSE4A": (EXTENDED_SIGNATURE, 0) Ecx[6],
    Rdseed "RDSEED": (EXTENDED_FEATURES, 0) Ebx[18],
    Clflushopt "CLFLUSHOPT": (EXTENDED_FEATURES, 0) Ebx[23],
    Clwb "CLWB": (EXTENDED_FEATURES, 0) Ebx[24],
    Gfni "GFNI": (EXTENDED_FEATURES, 0) Ecx[8],
    Vaes "VAES": (EXTENDED_FEATURES, 0) Ecx[9],
    Vpclmulqdq "VPCLMULQDQ": (EXTENDED_FEATURES, 0) Ecx[10],
    Movdiri "MOVDIRI": (EXTENDED_FEATURES, 0) Ecx[27],
    Serialize "SERIALIZE": (EXTENDED_FEATURES, 0) Edx[14],
    AvxVnni "AVX-VNNI": (EXTENDED_FEATURES, 1) Eax[4],
    AvxIfma "AVX-IFMA": (EXTENDED_FEATURES, 1) Eax[23],
    AvxVnniInt8 "AVX-VNNI-INT8": (EXTENDED_FEATURES, 1) Edx[4],
    AvxNeConvert "AVX-NE-CONVERT": (EXTENDED_FEATURES, 1) Edx[5],
    Avx512f "AVX512F": (EXTENDED_FEATURES, 0) Ebx[16],
    Avx512dq "AVX512DQ": (EXTENDED_FEATURES, 0) Ebx[17],
    Avx512Ifma "AVX512_IFMA": (EXTENDED_FEATURES, 0) Ebx[21],
    Avx512cd "AVX512CD": (EXTENDED_FEATURES, 0) Ebx[28],
    Avx512bw "AVX512BW": (EXTENDED_FEATURES, 0) Ebx[30],
    Avx512vl "AVX512VL": (EXTENDED_FEATURES, 0) Ebx[31],
    Avx512Vbmi "AVX512_VBMI": (EXTENDED_FEATURES, 0) Ecx[1],
    Avx512Vbmi2 "AVX512_VBMI2": (EXTENDED_FEATURES, 0) Ecx[6],
    Avx512Vnni "AVX512_VNNI": (EXTENDED_FEATURES, 0) Ecx[11],
    Avx512Bitalg "AVX512_BITALG": (EXTENDED_FEATURES, 0) Ecx[12],
    Avx512Vpopcntdq "AVX512_VPOPCNTDQ": (EXTENDED_FEATURES, 0) Ecx[14],
    Avx512Vp2intersect "AVX512_VP2INTERSECT": (EXTENDED_FEATURES, 0) Edx[8],
    Avx512Fp16 "AVX512_FP16": (EXTENDED_FEATURES, 0) Edx[23],
    Avx512Bf16 "AVX512_BF16": (EXTENDED_FEATURES, 1) Eax[5],
}

impl Feature {
    /// What the engine implements by itself, on any host.
    const BASELINE: &[Self] = &[
        Self::Cmpxchg16b,
        Self::Xsave,
        Self::Xsavec,
        Self::Xsaves,
        Self::Fsgsbase,
        Self::Smep,
        Self::Smap,
        Self::Erms,
        Self::Rdpid,
        Self::Rdtscp,
        Self::GigabytePages,
    ];

    fn prerequisite(self) -> Option<Self> {
        match self {
            Self::Avx | Self::Xsavec => Some(Self::Xsave),
            Self::Xsaves => Some(Self::Xsavec),
            Self::Avx2 | Self::Fma | Self::F16c | Self::Vaes | Self::Vpclmulqdq => Some(Self::Avx),
            Self::AvxVnni | Self::AvxIfma | Self::AvxVnniInt8 | Self::AvxNeConvert => {
                Some(Self::Avx2)
            }
            Self::Avx512f => Some(Self::Avx2),
            _ if self.name().starts_with("AVX512") => Some(Self::Avx512f),
            _ => None,
        }
    }

    /// Whether the processor that answers `cpuid(leaf, subleaf)` reports this feature.
    pub fn is_reported_by(self, cpuid: impl FnOnce(u32, u32) -> Registers) -> bool {
        let flag = self.flag();
        cpuid(flag.leaf, flag.subleaf)[flag.register] & flag.mask != 0
    }
}

impl fmt::Display for Feature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// What a guest gets beyond SSE4.2 and POPCNT. No feature is ever in the set without its prerequisites.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Features(u64);

impl Features {
    /// This bit of the set says that its AVX-512 state lies as AMD has it.
    const AMD_LAYOUT: u64 = 1 << 63;

    /// The features that need nothing from the host: CMPXCHG16B, the XSAVE family and the system features.
    pub fn baseline() -> Self {
        Feature::BASELINE.iter().fold(Self(0), |set, &feature| set.with(feature))
    }

    /// Every feature that a model can offer, apart from AVX-512.
    pub fn all() -> Self {
        Self::all_with_avx512().without(Feature::Avx512f)
    }

    /// Every feature that a model can offer, with Intel's layout of the AVX-512 state.
    pub fn all_with_avx512() -> Self {
        Feature::ALL.iter().fold(Self(0), |set, &feature| set.with(feature))
    }

    /// As [`host`](Self::host), with AVX-512 too if this host has all of x86-64-v4. Whoever emulates
    /// XSAVE must then know of that state.
    #[cfg(target_arch = "x86_64")]
    pub fn host_with_avx512() -> Self {
        let layout = Avx512Layout([5, 6, 7].map(|n| host_cpuid(leaf::XSAVE, n).ebx as usize));
        let is_v4 = is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        let found = Self::host().0 | Self::all_with_avx512().supported_by(host_cpuid).0;
        match layout {
            Avx512Layout::INTEL if is_v4 => Self(found),
            Avx512Layout::AMD if is_v4 => Self(found | Self::AMD_LAYOUT),
            _ => Self::host(),
        }
    }

    /// Where the standard format has the AVX-512 state, if the set has that.
    pub fn avx512_layout(self) -> Option<Avx512Layout> {
        let is_amd = self.0 & Self::AMD_LAYOUT != 0;
        self.has(Feature::Avx512f).then_some(if is_amd {
            Avx512Layout::AMD
        } else {
            Avx512Layout::INTEL
        })
    }

    /// The baseline, and the features whose instructions this host can run for the guest, apart from
    /// AVX-512.
    #[cfg(target_arch = "x86_64")]
    pub fn host() -> Self {
        let mut host = Self::all().supported_by(host_cpuid);
        // The processor's own flag does not say whether the host's kernel saves AVX state.
        if !std::arch::is_x86_feature_detected!("avx") {
            host = host.without(Feature::Avx);
        }
        Self(host.0 | Self::baseline().0)
    }

    /// Whether the set holds `feature`.
    pub fn has(self, feature: Feature) -> bool {
        self.0 >> feature as u32 & 1 != 0
    }

    /// The set less `feature` and all that builds on it.
    #[must_use]
    pub fn without(self, feature: Feature) -> Self {
        let dependents = self.iter().filter(|other| other.prerequisite() == Some(feature));
        dependents.fold(Self(self.0 & !(1 << feature as u32)), Self::without)
    }

    /// The set less what `cpuid(leaf, subleaf)` does not report, such as `KVM_GET_SUPPORTED_CPUID`.
    #[must_use]
    pub fn supported_by(self, cpuid: impl Fn(u32, u32) -> Registers) -> Self {
        self.iter().filter(|feature| !feature.is_reported_by(&cpuid)).fold(self, Self::without)
    }

    /// The features in the set.
    pub fn iter(self) -> impl Iterator<Item = Feature> {
        Feature::ALL.iter().copied().filter(move |&feature| self.has(feature))
    }

    fn with(self, feature: Feature) -> Self {
        Self(self.0 | 1 << feature as u32)
    }
}

impl fmt::Debug for Features {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.iter()).finish()
    }
}

/// Runs CPUID on the host. A leaf out of range reads as zero.
#[cfg(target_arch = "x86_64")]
pub(crate) fn host_cpuid(leaf: u32, subleaf: u32) -> Registers {
    if leaf > raw_cpuid::cpuid!(leaf & 0xC000_0000).eax {
        return Registers::default();
    }
    let raw_cpuid::CpuIdResult { eax, ebx, ecx, edx } = raw_cpuid::cpuid!(leaf, subleaf);
    Registers { eax, ebx, ecx, edx }
}
