//! The allow-list: which instruction-set extensions may run on the host for this guest.

use bitflags::bitflags;
use cpuid::{CpuidTable, Feature, Live};
use iced_x86::CpuidFeature;

bitflags! {
    /// The optional extensions. x87, MMX, FXSR, SSE and SSE2 are part of x86-64 and need no bit.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(super) struct Features: u64 {
        const SSE3 = 1 << 0;
        const SSSE3 = 1 << 1;
        const SSE4_1 = 1 << 2;
        const SSE4_2 = 1 << 3;
        const AES = 1 << 4;
        const PCLMULQDQ = 1 << 5;
        const SHA = 1 << 6;
        const AVX = 1 << 7;
        const AVX2 = 1 << 8;
        const FMA = 1 << 9;
        const F16C = 1 << 10;
        const XSAVE = 1 << 11;
        const XSAVEC = 1 << 12;
        const XSAVES = 1 << 13;
        /// One bit for each of [`NEWER`].
        const NEWER = u64::MAX << 14;
    }
}

/// The extensions that a host is as likely to lack as to have.
const NEWER: [(CpuidFeature, Feature); 22] = {
    use {CpuidFeature as F, Feature::*};
    [
        (F::SSE4A, Sse4a),
        (F::GFNI, Gfni),
        (F::VAES, Vaes),
        (F::VPCLMULQDQ, Vpclmulqdq),
        (F::AVX_VNNI, AvxVnni),
        (F::AVX_IFMA, AvxIfma),
        (F::AVX_VNNI_INT8, AvxVnniInt8),
        (F::AVX_NE_CONVERT, AvxNeConvert),
        (F::AVX512F, Avx512f),
        (F::AVX512DQ, Avx512dq),
        (F::AVX512CD, Avx512cd),
        (F::AVX512BW, Avx512bw),
        (F::AVX512VL, Avx512vl),
        (F::AVX512_IFMA, Avx512Ifma),
        (F::AVX512_VBMI, Avx512Vbmi),
        (F::AVX512_VBMI2, Avx512Vbmi2),
        (F::AVX512_VNNI, Avx512Vnni),
        (F::AVX512_BITALG, Avx512Bitalg),
        (F::AVX512_VPOPCNTDQ, Avx512Vpopcntdq),
        (F::AVX512_VP2INTERSECT, Avx512Vp2intersect),
        (F::AVX512_FP16, Avx512Fp16),
        (F::AVX512_BF16, Avx512Bf16),
    ]
};

impl Features {
    /// What an instruction needs, or `None` if it belongs to an extension that is not listed here.
    pub(super) fn needed_for(features: &[CpuidFeature]) -> Option<Self> {
        use CpuidFeature as F;
        let needed = |feature: &F| match feature {
            F::FPU | F::FPU287 | F::FPU387 | F::MMX | F::FXSR | F::SSE | F::SSE2 => {
                Some(Self::empty())
            }
            // FCMOVcc and FCOMI, but not the integer CMOVcc.
            F::CMOV if features.contains(&F::FPU) => Some(Self::empty()),
            F::SSE3 => Some(Self::SSE3),
            F::SSSE3 => Some(Self::SSSE3),
            F::SSE4_1 => Some(Self::SSE4_1),
            F::SSE4_2 => Some(Self::SSE4_2),
            F::AES => Some(Self::AES),
            F::PCLMULQDQ => Some(Self::PCLMULQDQ),
            F::SHA => Some(Self::SHA),
            F::AVX => Some(Self::AVX),
            F::AVX2 => Some(Self::AVX | Self::AVX2),
            F::FMA => Some(Self::AVX | Self::FMA),
            F::F16C => Some(Self::AVX | Self::F16C),
            F::XSAVE => Some(Self::XSAVE),
            F::XSAVEC => Some(Self::XSAVEC),
            F::XSAVES => Some(Self::XSAVES),
            _ => NEWER.iter().position(|(newer, _)| newer == feature).map(Self::newer),
        };
        features.iter().map(needed).collect()
    }

    fn newer(index: usize) -> Self {
        Self::from_bits_retain(1 << (Self::NEWER.bits().trailing_zeros() as usize + index))
    }

    /// What `table` shows the guest and this host can also run.
    pub(super) fn available(table: &CpuidTable) -> Self {
        let live = Live { apic_id: 0, osxsave: false, xcr0: 1, xss: 0 };
        let leaf_1_ecx = table.query(1, 0, &live).ecx;
        let leaf_7_ebx = table.query(7, 0, &live).ebx;
        let leaf_d_1_eax = table.query(0xD, 1, &live).eax;
        let host = cpuid::Features::host_with_avx512();
        let is_offered = |&index: &usize| {
            let feature = NEWER[index].1;
            host.has(feature)
                && feature.is_reported_by(|leaf, subleaf| table.query(leaf, subleaf, &live))
        };
        [
            (Self::SSE3, leaf_1_ecx, 0, is_x86_feature_detected!("sse3")),
            (Self::PCLMULQDQ, leaf_1_ecx, 1, is_x86_feature_detected!("pclmulqdq")),
            (Self::SSSE3, leaf_1_ecx, 9, is_x86_feature_detected!("ssse3")),
            (Self::FMA, leaf_1_ecx, 12, is_x86_feature_detected!("fma")),
            (Self::SSE4_1, leaf_1_ecx, 19, is_x86_feature_detected!("sse4.1")),
            (Self::SSE4_2, leaf_1_ecx, 20, is_x86_feature_detected!("sse4.2")),
            (Self::AES, leaf_1_ecx, 25, is_x86_feature_detected!("aes")),
            (Self::AVX, leaf_1_ecx, 28, is_x86_feature_detected!("avx")),
            (Self::F16C, leaf_1_ecx, 29, is_x86_feature_detected!("f16c")),
            (Self::AVX2, leaf_7_ebx, 5, is_x86_feature_detected!("avx2")),
            (Self::SHA, leaf_7_ebx, 29, is_x86_feature_detected!("sha")),
            // The XSAVE family is emulated, so it asks nothing of the host.
            (Self::XSAVE, leaf_1_ecx, 26, true),
            (Self::XSAVEC, leaf_d_1_eax, 1, true),
            (Self::XSAVES, leaf_d_1_eax, 3, true),
        ]
        .into_iter()
        .filter(|&(_, register, bit, on_host)| on_host && register & (1 << bit) != 0)
        .map(|(feature, ..)| feature)
        .chain((0..NEWER.len()).filter(is_offered).map(Self::newer))
        .collect()
    }
}
