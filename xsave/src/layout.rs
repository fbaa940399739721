//! Where each state component lies in an XSAVE area (SDM Vol. 1, 13.4 and 13.5).

use std::ops::Range;

use crate::avx512::{self, AVX512};
use crate::{LbrComponent, Mode};

/// The x87 component's bit in XCR0 and in the header's bitmaps.
pub const X87: u64 = 1 << 0;
/// The SSE component's bit.
pub const SSE: u64 = 1 << 1;
/// The AVX component's bit.
pub const AVX: u64 = 1 << 2;
/// The Architectural LBR component's bit, in IA32_XSS.
pub const LBR: u64 = 1 << 15;
/// The bit of XCOMP_BV that marks the compacted format.
pub const COMPACTED: u64 = 1 << 63;

/// An area that is not aligned to this many bytes raises #GP.
pub const ALIGNMENT: u64 = 64;
/// The XSAVE header: XSTATE_BV, XCOMP_BV and 48 reserved bytes.
pub const HEADER: Range<usize> = 512..576;
/// The upper halves of the YMM registers. They come first after the header in both formats.
pub const AVX_AREA: Range<usize> = 576..832;
/// The size of an [`FpuImage`].
pub const FPU_IMAGE_SIZE: usize = AVX_AREA.end;
/// No instruction touches a byte at or beyond this offset.
pub const MAX_AREA_SIZE: usize = 4096;
/// The bits of MXCSR that may be set.
pub const MXCSR_MASK: u32 = 0xFFFF;

/// The x87, SSE and AVX registers as a standard-format area with 64-bit x87 pointers.
///
/// Its XSTATE_BV stands for XINUSE: a component whose bit is clear is in its initial state,
/// whatever its bytes hold. MXCSR always counts. After a [`Restore`](crate::Restore), the image
/// is as valid an operand for the host's own XRSTOR as it was before.
pub type FpuImage = [u8; FPU_IMAGE_SIZE];

/// Every component in its initial state.
pub const INITIAL_FPU: FpuImage = {
    let mut image = [0; FPU_IMAGE_SIZE];
    [image[0], image[1]] = FCW_INITIAL.to_le_bytes();
    [image[MXCSR.start], image[MXCSR.start + 1], _, _] = MXCSR_INITIAL.to_le_bytes();
    [image[MXCSR.end], image[MXCSR.end + 1], _, _] = MXCSR_MASK.to_le_bytes();
    image
};

const FCW_INITIAL: u16 = 0x037F;
pub(crate) const MXCSR_INITIAL: u32 = 0x1F80;

const X87_ENVIRONMENT: Range<usize> = 0..24;
/// Bits 63:32 of FIP and FDP. Without REX.W, FCS and FDS lie here, which we save as zero.
const X87_POINTER_TOPS: [Range<usize>; 2] = [12..16, 20..24];
pub(crate) const MXCSR: Range<usize> = 24..28;
pub(crate) const MXCSR_AND_MASK: Range<usize> = 24..32;
const X87_REGISTERS: Range<usize> = 32..160;
const XMM_REGISTERS: Range<usize> = 160..416;
pub(crate) const XSTATE_BV: Range<usize> = 512..520;
pub(crate) const XCOMP_BV: Range<usize> = 520..528;

/// The size of component 15 at an LBR depth: CTL, DEPTH, three LER fields, and three fields an entry.
pub const fn lbr_size(depth: usize) -> usize {
    40 + 24 * depth
}

/// The size of a standard-format area: what CPUID.(0DH,0):EBX reports for this XCR0, if it has no
/// AVX-512 state.
pub const fn standard_size(xcr0: u64) -> usize {
    if xcr0 & AVX != 0 { AVX_AREA.end } else { HEADER.end }
}

/// The size of a compacted area that holds `components`, where component 15 takes `lbr_size` bytes.
pub const fn compacted_size(components: u64, lbr_size: usize) -> usize {
    standard_size(components)
        + avx512::size(components)
        + if components & LBR != 0 { lbr_size } else { 0 }
}

/// Whether XSETBV accepts `value` on a processor whose CPUID.(0DH,0):EDX:EAX is `supported`.
pub const fn is_valid_xcr0(value: u64, supported: u64) -> bool {
    value & !supported == 0
        && value & X87 != 0
        && (value & AVX == 0 || value & SSE != 0)
        && (value & AVX512 == 0 || value & (AVX512 | AVX) == AVX512 | AVX)
}

/// The bytes of component 15 in a compacted area of this format.
pub(crate) fn lbr_range(format: u64, lbr: &impl LbrComponent) -> Range<usize> {
    let start = compacted_size(format & !LBR, 0);
    start..start + lbr.state_len().min(MAX_AREA_SIZE - start.max(FPU_IMAGE_SIZE))
}

/// The bytes of the registers of `components`, each with its component. MXCSR is not among them.
pub(crate) fn register_ranges(
    components: u64,
    mode: Mode,
) -> impl Iterator<Item = (u64, Range<usize>)> {
    let vectors = |all: Range<usize>| match mode {
        Mode::Legacy => all.start..all.start + all.len() / 2,
        Mode::Long | Mode::RexW => all,
    };
    [
        (X87, X87_ENVIRONMENT),
        (X87, X87_REGISTERS),
        (SSE, vectors(XMM_REGISTERS)),
        (AVX, vectors(AVX_AREA)),
    ]
    .into_iter()
    .filter(move |(component, _)| components & component != 0)
}

/// Cuts the x87 pointers in `area` to 32 bits, unless the instruction has REX.W.
pub(crate) fn narrow_x87_pointers(area: &mut [u8], mode: Mode) {
    if mode != Mode::RexW {
        for top in X87_POINTER_TOPS {
            area[top].fill(0);
        }
    }
}

/// Reads a little-endian field of at most eight bytes.
pub(crate) fn field(bytes: &[u8], range: Range<usize>) -> u64 {
    let mut value = [0; 8];
    value[..range.len()].copy_from_slice(&bytes[range]);
    u64::from_le_bytes(value)
}

/// Writes a little-endian field of at most eight bytes.
pub(crate) fn set_field(bytes: &mut [u8], range: Range<usize>, value: u64) {
    let len = range.len();
    bytes[range].copy_from_slice(&value.to_le_bytes()[..len]);
}
