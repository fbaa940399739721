//! The three AVX-512 components, which lie apart from the others and differently for each vendor.

use std::ops::Range;

use crate::Mode;
use crate::layout::standard_size;

/// The bits of the three components, which XCR0 has all or none of.
pub const AVX512: u64 = 0b111 << 5;
/// The three components, with no gaps between them.
pub type Avx512Image = [u8; 1600];
/// The bit of each, and where an [`Avx512Image`] has it: the opmask registers, the upper halves of
/// ZMM0 to ZMM15, and ZMM16 to ZMM31.
pub const AVX512_PARTS: [(u64, Range<usize>); 3] =
    [(1 << 5, 0..64), (1 << 6, 64..576), (1 << 7, 576..1600)];

/// The offset of each of the three components in the standard format, as CPUID leaf 0xD gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Avx512Layout(pub [usize; 3]);

impl Avx512Layout {
    /// Intel's leaves room for MPX.
    pub const INTEL: Self = Self([1088, 1152, 1664]);
    /// AMD's does not.
    pub const AMD: Self = Self([832, 896, 1408]);

    /// That of a compacted area that holds `components`.
    pub(crate) fn compacted(components: u64) -> Self {
        Self(AVX512_PARTS.map(|(bit, _)| standard_size(components) + size(components & (bit - 1))))
    }

    /// For each of `components`: its bit, its bytes in an area, and where they begin in an image.
    pub(crate) fn ranges(
        self,
        components: u64,
        mode: Mode,
    ) -> impl Iterator<Item = (u64, Range<usize>, usize)> {
        // Outside 64-bit mode there are only eight vector registers.
        let lengths = if mode == Mode::Legacy { [64, 256, 0] } else { [64, 512, 1024] };
        let parts = AVX512_PARTS.into_iter().zip(self.0).zip(lengths);
        let parts =
            parts.map(|(((bit, part), start), length)| (bit, start..start + length, part.start));
        parts.filter(move |(bit, bytes, _)| components & bit != 0 && !bytes.is_empty())
    }
}

/// The bytes that those of the three which are among `components` take.
pub(crate) const fn size(components: u64) -> usize {
    let has = components as usize >> 5;
    (has & 1) * 64 + (has >> 1 & 1) * 512 + (has >> 2 & 1) * 1024
}

/// The components of `image` that are not in their initial state, which is all zeros.
pub(crate) fn in_use(image: &Avx512Image) -> u64 {
    let is_used =
        |part: &Range<usize>| image[part.clone()].iter().fold(0, |all, byte| all | byte) != 0;
    AVX512_PARTS.iter().filter(|(_, part)| is_used(part)).map(|(bit, _)| bit).sum()
}
