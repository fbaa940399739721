//! The allow-list of instructions that the generator may hand to the host CPU.

use iced_x86::{Code, CpuidFeature as F, FlowControl, Mnemonic as M, OpCodeOperandKind as K};

/// A family of unprivileged instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Integer,
    /// With MMX, which shares its registers.
    X87,
    Sse,
    Avx,
}

impl Family {
    pub const ALL: [Self; 4] = [Self::Integer, Self::X87, Self::Sse, Self::Avx];

    /// Every encoding in the family that this host has. None of them branches.
    pub fn codes(self) -> Vec<Code> {
        Code::values().filter(|&code| Self::of(code) == Some(self)).collect()
    }

    /// The family of `code`, or `None` if it is not allowed.
    pub fn of(code: Code) -> Option<Self> {
        let info = code.op_code();
        let allowed = info.is_instruction()
            && info.mode64()
            && info.encoding() != iced_x86::EncodingKind::EVEX
            && info.intel_decoder64()
            && info.amd_decoder64()
            && info.decoder_option() == 0
            && !info.is_privileged()
            && !info.is_reserved_nop()
            && !info.fwait()
            && code.flow_control() == FlowControl::Next
            && code.cpuid_features().iter().all(|&feature| offered(feature))
            && !info.op_kinds().iter().any(|kind| is_system_register(*kind))
            && !depends_on_the_machine(code);
        let has = |feature| code.cpuid_features().contains(&feature);
        let any = |features: &[F]| features.iter().any(|&feature| has(feature));
        allowed.then(|| {
            if any(&[F::AVX, F::AVX2, F::FMA, F::F16C, F::VAES, F::VPCLMULQDQ, F::AVX_VNNI]) {
                Self::Avx
            } else if any(&[F::FPU, F::FPU287, F::FPU387, F::MMX, F::FXSR, F::XSAVE])
                || code == Code::Wait
            {
                Self::X87
            } else if any(&[F::SSE, F::SSE2, F::SSE3, F::SSSE3, F::SSE4_1, F::SSE4_2])
                || any(&[F::AES, F::PCLMULQDQ, F::SHA, F::SSE4A, F::GFNI])
            {
                Self::Sse
            } else {
                Self::Integer
            }
        })
    }
}

/// Whether both the host and the guest have `feature`.
fn offered(feature: F) -> bool {
    match feature {
        F::INTEL8086 | F::INTEL186 | F::INTEL286 | F::INTEL386 | F::INTEL486 | F::X64 => true,
        F::CMOV | F::CX8 | F::CLFSH | F::MULTIBYTENOP | F::PAUSE => true,
        F::FPU | F::FPU287 | F::FPU387 | F::MMX | F::FXSR | F::SSE | F::SSE2 => true,
        F::CMPXCHG16B => is_x86_feature_detected!("cmpxchg16b"),
        F::POPCNT => is_x86_feature_detected!("popcnt"),
        F::LZCNT => is_x86_feature_detected!("lzcnt"),
        F::MOVBE => is_x86_feature_detected!("movbe"),
        F::ADX => is_x86_feature_detected!("adx"),
        F::BMI1 => is_x86_feature_detected!("bmi1"),
        F::BMI2 => is_x86_feature_detected!("bmi2"),
        F::SSE3 => is_x86_feature_detected!("sse3"),
        F::SSSE3 => is_x86_feature_detected!("ssse3"),
        F::SSE4_1 => is_x86_feature_detected!("sse4.1"),
        F::SSE4_2 => is_x86_feature_detected!("sse4.2"),
        F::AES => is_x86_feature_detected!("aes"),
        F::PCLMULQDQ => is_x86_feature_detected!("pclmulqdq"),
        F::SHA => is_x86_feature_detected!("sha"),
        F::AVX | F::XSAVE => is_x86_feature_detected!("avx"),
        F::AVX2 => is_x86_feature_detected!("avx2"),
        F::FMA => is_x86_feature_detected!("fma"),
        F::F16C => is_x86_feature_detected!("f16c"),
        F::SSE4A => is_x86_feature_detected!("sse4a"),
        F::GFNI => is_x86_feature_detected!("gfni"),
        F::VAES => is_x86_feature_detected!("vaes"),
        F::VPCLMULQDQ => is_x86_feature_detected!("vpclmulqdq"),
        F::AVX_VNNI => is_x86_feature_detected!("avxvnni"),
        _ => false,
    }
}

fn is_system_register(kind: K) -> bool {
    matches!(kind, K::seg_reg | K::es | K::cs | K::ss | K::ds | K::fs | K::gs)
}

/// Instructions that show the host's descriptor tables or XCR0, or whose result is undefined.
fn depends_on_the_machine(code: Code) -> bool {
    code == Code::Bswap_r16
        || matches!(code.mnemonic(), M::Sgdt | M::Sidt | M::Sldt | M::Str | M::Smsw | M::Xgetbv)
        || matches!(code.mnemonic(), M::Lar | M::Lsl | M::Verr | M::Verw)
        || matches!(code.mnemonic(), M::Lss | M::Lfs | M::Lgs)
}
