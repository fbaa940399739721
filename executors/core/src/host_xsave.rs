//! Moves a core's vector registers to and from the host's own XSAVE images.

use std::arch::x86_64::__cpuid_count;
use std::ops::Range;
use std::sync::LazyLock;

use xsave::{AVX, AVX_AREA, AVX512_PARTS, HEADER, SSE, X87};

use crate::{CpuState, FpuState};

const X87_RANGES: [Range<usize>; 2] = [0..FpuState::MXCSR, 32..FpuState::XMM];
const MXCSR: Range<usize> = FpuState::MXCSR..FpuState::MXCSR + 4;
const XMM: Range<usize> = FpuState::XMM..FpuState::XMM + 256;

/// Where this host's standard format has each part of the AVX-512 state. Vendors differ.
static AVX512_OFFSETS: LazyLock<[usize; 3]> = LazyLock::new(|| {
    AVX512_PARTS.map(|(component, _)| __cpuid_count(0xD, component.ilog2()).ebx as usize)
});

fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().fold(0, |all, byte| all | byte) == 0
}

impl CpuState {
    /// Writes the registers of `components`, which the host has, to a standard-format `image`, and
    /// sets its XSTATE_BV to those that are in use.
    ///
    /// A component that is all zeros is left unused, since SSE code is slow on some processors
    /// while the upper halves of the registers count as in use.
    pub fn write_host_xsave(&self, components: u64, image: &mut [u8]) {
        image[..XMM.end].copy_from_slice(&self.fpu.0[..XMM.end]);
        let mut in_use = X87 | SSE;
        let mut write = |component: u64, offset: usize, bytes: &[u8]| {
            if components & component != 0 && !is_zero(bytes) {
                image[offset..][..bytes.len()].copy_from_slice(bytes);
                in_use |= component;
            }
        };
        write(AVX, AVX_AREA.start, &self.fpu.0[AVX_AREA]);
        if components & xsave::AVX512 != 0 {
            for ((component, part), offset) in AVX512_PARTS.into_iter().zip(*AVX512_OFFSETS) {
                write(component, offset, &self.avx512.0[part]);
            }
        }
        image[HEADER][..8].copy_from_slice(&in_use.to_le_bytes());
    }

    /// Takes the registers of `components` from an `image` that the host has written.
    pub fn read_host_xsave(&mut self, components: u64, image: &[u8]) {
        let in_use = u64::from(image[HEADER.start]) & components;
        let mut read = |component: u64, range: Range<usize>| {
            let source = if in_use & component != 0 { image } else { &xsave::INITIAL_FPU };
            self.fpu.0[range.clone()].copy_from_slice(&source[range]);
        };
        X87_RANGES.into_iter().for_each(|range| read(X87, range));
        read(SSE, XMM);
        read(AVX, AVX_AREA);
        self.fpu.0[MXCSR].copy_from_slice(&image[MXCSR]);
        // AMD's processors have a bit more than ours, for misaligned operands.
        self.fpu.0[MXCSR.start + 2..MXCSR.end].fill(0);
        if components & xsave::AVX512 != 0 {
            for ((component, part), offset) in AVX512_PARTS.into_iter().zip(*AVX512_OFFSETS) {
                let registers = &mut self.avx512.0[part];
                match in_use & component {
                    0 => registers.fill(0),
                    _ => registers.copy_from_slice(&image[offset..][..registers.len()]),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn upper_halves_are_in_use_only_while_one_is_not_zero() {
        let (mut state, mut image) = (CpuState::default(), [0; FpuState::SIZE]);
        state.fpu.0[XMM].fill(7);
        state.write_host_xsave(X87 | SSE | AVX, &mut image);
        assert_eq!(u64::from(image[HEADER.start]), X87 | SSE);

        state.fpu.0[AVX_AREA.end - 1] = 1;
        state.write_host_xsave(X87 | SSE | AVX, &mut image);
        let mut other = CpuState::default();
        other.read_host_xsave(X87 | SSE | AVX, &image);
        assert_eq!(other.fpu, state.fpu);

        // The bytes of a component that is not in use mean nothing.
        image[HEADER.start] = (X87 | SSE) as u8;
        other.read_host_xsave(X87 | SSE | AVX, &image);
        assert!(is_zero(&other.fpu.0[AVX_AREA]));
    }
}
