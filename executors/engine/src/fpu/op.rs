//! Sorts decoded instructions into the few ways in which the FPU executes them.

use iced_x86::{
    Code, CpuidFeature, EncodingKind, Instruction, Mnemonic as M, OpKind, Register, RflagsBits,
    RoundingControl,
};

use super::features::Features;
use super::opmask::Masking;

/// All that execution needs to know about an instruction, worked out once.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Op {
    pub(super) kind: Kind,
    pub(super) class: Class,
    pub(super) needs: Features,
    pub(super) operand: Operand,
    pub(super) masking: Option<Masking>,
    pub(super) shape: Shape,
    /// Rounds by MXCSR or may raise SIMD floating-point exceptions.
    pub(super) uses_mxcsr: bool,
    pub(super) writes_flags: bool,
}

/// How an instruction is carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// On the host, with only the XMM, YMM and general registers that it names.
    Vector,
    /// On the host, with the whole x87 state: x87 arithmetic and MMX.
    Stack,
    X87Control(X87Control),
    LoadMxcsr,
    StoreMxcsr,
    ZeroUpper,
    ZeroAll,
    /// MASKMOVQ and MASKMOVDQU.
    MaskedByteStore,
    /// VMASKMOV and VPMASKMOV, with the size of an element.
    MaskedMove(u8),
    Gather,
    /// AVX-512's.
    GatherOrScatter,
    Management(Management),
}

/// The x87 instructions that leave the last-instruction pointers alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum X87Control {
    Wait,
    /// FNENI, FNDISI and FNSETPM, which have done nothing since the 387.
    Obsolete,
    Init,
    ClearExceptions,
    LoadControlWord,
    StoreControlWord,
    StoreStatusWord,
    LoadEnvironment,
    StoreEnvironment,
    Restore,
    Save,
}

/// The instructions that manage the state as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Management {
    Fxsave,
    Fxrstor,
    Xsave,
    Xsavec,
    Xsaves,
    Xrstor,
    Xrstors,
    Xgetbv,
    Xsetbv,
}

/// Which control-register bits an instruction obeys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    /// CRC32: none.
    Integer,
    Wait,
    /// x87, FXSAVE and FXRSTOR.
    X87,
    Mmx,
    Sse,
    Avx,
    /// EVEX encodings, and the opmask instructions.
    Avx512,
    Xsave,
    /// XGETBV and XSETBV.
    Xcr,
}

/// What an instruction does with memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Operand {
    pub(crate) access: Access,
    /// In bytes; 0 where there is no operand or its size is not fixed.
    pub(crate) size: u8,
    /// An address that is not a multiple of this raises #GP(0).
    pub(crate) alignment: u8,
}

/// No instruction here both reads and writes its memory operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    None,
    Read,
    Write,
}

/// An instruction without its prefixes and addressing mode. Host code is made from this alone.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub(super) code: Code,
    /// By operand; `Register::None` stands for memory or the immediate.
    pub(super) registers: [Register; 4],
    pub(super) immediate: u8,
    pub(super) second_immediate: u8,
    opmask: Register,
    rounding: RoundingControl,
    /// Zeroing, broadcast and the suppression of exceptions, from the lowest bit up.
    flags: u8,
}

impl Shape {
    fn of(instruction: &Instruction) -> Self {
        let mut shape = Self {
            code: instruction.code(),
            registers: [Register::None; 4],
            immediate: 0,
            second_immediate: 0,
            opmask: instruction.op_mask(),
            rounding: instruction.rounding_control(),
            flags: u8::from(instruction.zeroing_masking())
                | u8::from(instruction.is_broadcast()) << 1
                | u8::from(instruction.suppress_all_exceptions()) << 2,
        };
        for (operand, register) in (0..instruction.op_count()).zip(&mut shape.registers) {
            match instruction.op_kind(operand) {
                OpKind::Register => *register = instruction.op_register(operand),
                OpKind::Immediate8 => shape.immediate = instruction.immediate8(),
                OpKind::Immediate8_2nd => shape.second_immediate = instruction.immediate8_2nd(),
                _ => {}
            }
        }
        shape
    }

    /// Gives `instruction` what EVEX adds to its operands.
    pub(super) fn decorate(&self, instruction: &mut Instruction) {
        instruction.set_op_mask(self.opmask);
        instruction.set_rounding_control(self.rounding);
        instruction.set_zeroing_masking(self.flags & 1 != 0);
        instruction.set_is_broadcast(self.flags & 2 != 0);
        instruction.set_suppress_all_exceptions(self.flags & 4 != 0);
    }

    /// Numbers that no other shape has.
    pub(super) fn key(&self) -> (u64, u32) {
        let registers = u32::from_le_bytes(self.registers.map(|register| register as u8));
        let rest = [self.second_immediate, self.opmask as u8, self.rounding as u8, self.flags];
        (
            (self.code as u64) << 40 | u64::from(self.immediate) << 32 | u64::from(registers),
            u32::from_le_bytes(rest),
        )
    }
}

impl Op {
    pub(super) fn is_vex_or_evex(&self) -> bool {
        matches!(self.class, Class::Avx | Class::Avx512)
    }

    /// Returns `None` for an instruction that is not the FPU's, or is of an extension that no
    /// guest is offered. The guest's own CPUID table is consulted at execution.
    pub(crate) fn decode(instruction: &Instruction) -> Option<Self> {
        let needs = match instruction.mnemonic() {
            M::Wait => Features::empty(),
            _ => Features::needed_for(instruction.cpuid_features())?,
        };
        let shape = Shape::of(instruction);
        let class = class(instruction, &shape)?;
        let kind = special_kind(instruction).unwrap_or(
            if class == Class::X87 || touches_mmx_state(&shape) {
                Kind::Stack
            } else {
                Kind::Vector
            },
        );
        // There are too many of the newer instructions to list, and their names are regular.
        let name =
            needs.intersects(Features::NEWER).then(|| format!("{:?}", instruction.mnemonic()));
        let is_exact = |name: &String| {
            ["Vp", "Vmov", "K", "Vaes", "Vgf", "Vextract"].iter().any(|it| name.starts_with(it))
        };
        Some(Self {
            kind,
            masking: name.as_ref().and_then(|name| Masking::of(instruction, name)),
            class,
            needs,
            operand: operand(instruction, class),
            shape,
            uses_mxcsr: needs.intersects(Features::FMA | Features::F16C)
                || uses_mxcsr(instruction.mnemonic())
                || name.is_some_and(|name| name.starts_with('V') && !is_exact(&name)),
            writes_flags: instruction.rflags_modified() & ARITHMETIC_FLAGS != 0,
        })
    }
}

const ARITHMETIC_FLAGS: u32 = RflagsBits::OF
    | RflagsBits::SF
    | RflagsBits::ZF
    | RflagsBits::AF
    | RflagsBits::PF
    | RflagsBits::CF;

fn touches_mmx_state(shape: &Shape) -> bool {
    shape.code == Code::Emms || shape.registers.iter().any(|register| register.is_mm())
}

fn class(instruction: &Instruction, shape: &Shape) -> Option<Class> {
    use CpuidFeature::{FPU, FPU287, FPU387, FXSR, XSAVE, XSAVEC, XSAVES};
    let feature = instruction.cpuid_features().first()?;
    Some(match instruction.mnemonic() {
        M::Crc32 => Class::Integer,
        M::Wait => Class::Wait,
        M::Xgetbv | M::Xsetbv => Class::Xcr,
        M::Ldmxcsr | M::Stmxcsr => Class::Sse,
        // The assembler's names for WAIT and a control instruction, which decode as two.
        M::Fstenv | M::Fstcw | M::Feni | M::Fdisi | M::Fclex | M::Finit => return None,
        M::Fsetpm | M::Fsave | M::Fstsw => return None,
        _ if matches!(feature, XSAVE | XSAVEC | XSAVES) => Class::Xsave,
        _ if matches!(feature, FPU | FPU287 | FPU387 | FXSR) => Class::X87,
        _ if instruction.encoding() == EncodingKind::EVEX => Class::Avx512,
        _ if shape.registers.iter().any(|register| register.is_k()) => Class::Avx512,
        _ if instruction.encoding() == EncodingKind::VEX => Class::Avx,
        _ if shape.registers.iter().any(|register| register.is_xmm()) => Class::Sse,
        // These convert from memory under MXCSR, although they name no XMM register.
        M::Cvtss2si | M::Cvttss2si | M::Cvtsd2si | M::Cvttsd2si => Class::Sse,
        M::Cvtps2pi | M::Cvttps2pi | M::Cvtpd2pi | M::Cvttpd2pi => Class::Sse,
        _ if touches_mmx_state(shape) => Class::Mmx,
        // Fences, prefetches and MOVNTI came with SSE but are integer instructions.
        _ => return None,
    })
}

/// The instructions that cannot simply run on the host: they would show it the guest's control
/// state, show the guest the host's addresses, or touch only parts of their memory operand.
fn special_kind(instruction: &Instruction) -> Option<Kind> {
    Some(match instruction.mnemonic() {
        M::Wait => Kind::X87Control(X87Control::Wait),
        M::Fneni | M::Fndisi | M::Fnsetpm => Kind::X87Control(X87Control::Obsolete),
        M::Fninit => Kind::X87Control(X87Control::Init),
        M::Fnclex => Kind::X87Control(X87Control::ClearExceptions),
        M::Fldcw => Kind::X87Control(X87Control::LoadControlWord),
        M::Fnstcw => Kind::X87Control(X87Control::StoreControlWord),
        M::Fnstsw => Kind::X87Control(X87Control::StoreStatusWord),
        M::Fldenv => Kind::X87Control(X87Control::LoadEnvironment),
        M::Fnstenv => Kind::X87Control(X87Control::StoreEnvironment),
        M::Frstor => Kind::X87Control(X87Control::Restore),
        M::Fnsave => Kind::X87Control(X87Control::Save),
        M::Ldmxcsr | M::Vldmxcsr => Kind::LoadMxcsr,
        M::Stmxcsr | M::Vstmxcsr => Kind::StoreMxcsr,
        M::Vzeroupper => Kind::ZeroUpper,
        M::Vzeroall => Kind::ZeroAll,
        M::Maskmovq | M::Maskmovdqu | M::Vmaskmovdqu => Kind::MaskedByteStore,
        M::Vmaskmovps | M::Vpmaskmovd => Kind::MaskedMove(4),
        M::Vmaskmovpd | M::Vpmaskmovq => Kind::MaskedMove(8),
        M::Fxsave | M::Fxsave64 => Kind::Management(Management::Fxsave),
        M::Fxrstor | M::Fxrstor64 => Kind::Management(Management::Fxrstor),
        M::Xsave | M::Xsave64 => Kind::Management(Management::Xsave),
        M::Xsavec | M::Xsavec64 => Kind::Management(Management::Xsavec),
        M::Xsaves | M::Xsaves64 => Kind::Management(Management::Xsaves),
        M::Xrstor | M::Xrstor64 => Kind::Management(Management::Xrstor),
        M::Xrstors | M::Xrstors64 => Kind::Management(Management::Xrstors),
        M::Xgetbv => Kind::Management(Management::Xgetbv),
        M::Xsetbv => Kind::Management(Management::Xsetbv),
        _ if instruction.is_vsib() && instruction.has_op_mask() => Kind::GatherOrScatter,
        _ if instruction.is_vsib() => Kind::Gather,
        _ => return None,
    })
}

fn operand(instruction: &Instruction, class: Class) -> Operand {
    let Some(position) = instruction.op_kinds().position(|kind| kind == OpKind::Memory) else {
        return Operand { access: Access::None, size: 0, alignment: 1 };
    };
    let size = u8::try_from(instruction.memory_size().size()).unwrap_or(0);
    let mnemonic = instruction.mnemonic();
    let writes = match class {
        Class::X87 => {
            matches!(mnemonic, M::Fst | M::Fstp | M::Fbstp)
                || matches!(mnemonic, M::Fist | M::Fistp | M::Fisttp)
        }
        _ => position == 0 && !matches!(mnemonic, M::Ldmxcsr | M::Vldmxcsr),
    };
    let alignment = match mnemonic {
        M::Vmovaps | M::Vmovapd | M::Vmovdqa | M::Vmovdqa32 | M::Vmovdqa64 => size,
        M::Vmovntps | M::Vmovntpd | M::Vmovntdq | M::Vmovntdqa => size,
        M::Movups | M::Movupd | M::Movdqu | M::Lddqu => 1,
        M::Pcmpestri | M::Pcmpestri64 | M::Pcmpestrm | M::Pcmpestrm64 => 1,
        M::Pcmpistri | M::Pcmpistrm => 1,
        _ if class == Class::Sse && size == 16 => 16,
        _ => 1,
    };
    Operand { access: if writes { Access::Write } else { Access::Read }, size, alignment }
}

/// Apart from FMA and F16C, all of which do.
#[rustfmt::skip]
fn uses_mxcsr(mnemonic: M) -> bool {
    use M::*;
    matches!(
        mnemonic,
        Addps | Addpd | Addss | Addsd | Vaddps | Vaddpd | Vaddss | Vaddsd
        | Subps | Subpd | Subss | Subsd | Vsubps | Vsubpd | Vsubss | Vsubsd
        | Mulps | Mulpd | Mulss | Mulsd | Vmulps | Vmulpd | Vmulss | Vmulsd
        | Divps | Divpd | Divss | Divsd | Vdivps | Vdivpd | Vdivss | Vdivsd
        | Minps | Minpd | Minss | Minsd | Vminps | Vminpd | Vminss | Vminsd
        | Maxps | Maxpd | Maxss | Maxsd | Vmaxps | Vmaxpd | Vmaxss | Vmaxsd
        | Cmpps | Cmppd | Cmpss | Cmpsd | Vcmpps | Vcmppd | Vcmpss | Vcmpsd
        | Sqrtps | Sqrtpd | Sqrtss | Sqrtsd | Vsqrtps | Vsqrtpd | Vsqrtss | Vsqrtsd
        | Roundps | Roundpd | Roundss | Roundsd | Vroundps | Vroundpd | Vroundss | Vroundsd
        | Comiss | Comisd | Ucomiss | Ucomisd | Vcomiss | Vcomisd | Vucomiss | Vucomisd
        | Haddps | Haddpd | Hsubps | Hsubpd | Vhaddps | Vhaddpd | Vhsubps | Vhsubpd
        | Addsubps | Addsubpd | Vaddsubps | Vaddsubpd | Dpps | Dppd | Vdpps | Vdppd
        | Cvtps2pd | Cvtpd2ps | Cvtss2sd | Cvtsd2ss | Vcvtps2pd | Vcvtpd2ps | Vcvtss2sd | Vcvtsd2ss
        | Cvtdq2ps | Cvtps2dq | Cvttps2dq | Vcvtdq2ps | Vcvtps2dq | Vcvttps2dq
        | Cvtpd2dq | Cvttpd2dq | Vcvtpd2dq | Vcvttpd2dq
        | Cvtsi2ss | Cvtss2si | Cvttss2si | Vcvtsi2ss | Vcvtss2si | Vcvttss2si
        | Cvtsi2sd | Cvtsd2si | Cvttsd2si | Vcvtsi2sd | Vcvtsd2si | Vcvttsd2si
        | Cvtpi2ps | Cvtps2pi | Cvttps2pi | Cvtpd2pi | Cvttpd2pi
    )
}
