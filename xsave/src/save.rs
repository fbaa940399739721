//! XSAVE, XSAVEC and XSAVES (SDM Vol. 1, 13.7, 13.10 and 13.11).

use std::ops::Range;

use crate::layout::{
    self, AVX, COMPACTED, FpuImage, INITIAL_FPU, LBR, MXCSR, MXCSR_AND_MASK, MXCSR_INITIAL,
    MXCSR_MASK, SSE, X87, XCOMP_BV, XSTATE_BV, field, set_field,
};
use crate::{Avx512Image, Avx512Layout, Fault, LbrComponent, Mode, Request, avx512};

/// An instruction that saves state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SaveOp {
    /// The standard format. It reads XSTATE_BV, and keeps the bits that were not requested.
    Xsave,
    /// The compacted format, leaving out components in their initial state.
    Xsavec,
    /// As `Xsavec`, with the supervisor components too.
    Xsaves,
}

/// One execution of a saving instruction.
///
/// Component 15 always counts as in use, which the architecture allows: Linux reads its samples
/// from a reused buffer without looking at XSTATE_BV.
#[derive(Clone, Debug)]
pub struct Save {
    compacted: bool,
    mode: Mode,
    /// The requested-feature bitmap, RFBM.
    requested: u64,
    /// RFBM & XINUSE.
    in_use: u64,
    /// The components whose bytes are written.
    stored: u64,
    lbr: Option<Range<usize>>,
    avx512: Avx512Layout,
}

impl Save {
    /// Works out what the instruction stores, given the state at hand.
    pub fn new(op: SaveOp, request: Request, fpu: &FpuImage, lbr: &impl LbrComponent) -> Self {
        Self::with_avx512(op, request, fpu, lbr, None)
    }

    /// As [`new`](Self::new), on a processor that may have AVX-512 registers. Follow
    /// [`store`](Self::store) with [`store_avx512`](Self::store_avx512).
    pub fn with_avx512(
        op: SaveOp,
        request: Request,
        fpu: &FpuImage,
        lbr: &impl LbrComponent,
        avx512: Option<(Avx512Layout, &Avx512Image)>,
    ) -> Self {
        let compacted = op != SaveOp::Xsave;
        let requested = request.mask & request.enabled(op == SaveOp::Xsaves, avx512.is_some());
        let avx512 = avx512.filter(|_| requested & avx512::AVX512 != 0);
        let mut in_use = field(fpu, XSTATE_BV) & (X87 | SSE | AVX)
            | LBR
            | avx512.map_or(0, |(_, image)| avx512::in_use(image));
        // The compacted format has no other way to carry MXCSR.
        if compacted && field(fpu, MXCSR) != u64::from(MXCSR_INITIAL) {
            in_use |= SSE;
        }
        in_use &= requested;
        Self {
            compacted,
            mode: request.mode,
            requested,
            in_use,
            stored: if compacted { in_use } else { requested },
            lbr: (requested & LBR != 0).then(|| layout::lbr_range(requested, lbr)),
            avx512: match avx512 {
                Some((standard, _)) if !compacted => standard,
                _ => Avx512Layout::compacted(requested),
            },
        }
    }

    /// The components that the instruction acts on: its mask, less what is not enabled.
    pub fn requested(&self) -> u64 {
        self.requested
    }

    /// The bytes that the instruction writes, as disjoint offsets from the start of the area.
    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let header = if self.compacted { XSTATE_BV.start..XCOMP_BV.end } else { XSTATE_BV };
        (self.stores_mxcsr().then_some(MXCSR_AND_MASK).into_iter())
            .chain(layout::register_ranges(self.stored, self.mode).map(|(_, range)| range))
            .chain([header])
            .chain(self.avx512.ranges(self.stored, self.mode).map(|(_, range, _)| range))
            .chain(self.lbr.clone())
    }

    /// The offset just past the last byte that the instruction writes.
    pub fn extent(&self) -> usize {
        self.ranges().map(|range| range.end).fold(0, usize::max)
    }

    /// Writes the [`ranges`](Self::ranges) of `area` and nothing else.
    ///
    /// For [`SaveOp::Xsave`], bytes 512 to 519 must hold the area's present XSTATE_BV. No other
    /// byte of `area` is read.
    pub fn store(
        &self,
        fpu: &FpuImage,
        lbr: &mut impl LbrComponent,
        area: &mut [u8],
    ) -> Result<(), Fault> {
        if area.len() < self.extent() {
            return Err(Fault::AreaTooShort);
        }
        if let Some(range) = self.lbr.clone() {
            lbr.save_state(&mut area[range])?;
        }
        let live = field(fpu, XSTATE_BV);
        for (component, range) in layout::register_ranges(self.stored, self.mode) {
            let source = if live & component != 0 { fpu } else { &INITIAL_FPU };
            area[range.clone()].copy_from_slice(&source[range]);
        }
        if self.stored & X87 != 0 {
            layout::narrow_x87_pointers(area, self.mode);
        }
        if self.stores_mxcsr() {
            set_field(area, MXCSR_AND_MASK, u64::from(MXCSR_MASK) << 32 | field(fpu, MXCSR));
        }
        if self.compacted {
            set_field(area, XSTATE_BV, self.in_use);
            set_field(area, XCOMP_BV, self.requested | COMPACTED);
        } else {
            set_field(area, XSTATE_BV, field(area, XSTATE_BV) & !self.requested | self.in_use);
        }
        Ok(())
    }

    /// Writes the ranges of `area` that hold AVX-512 state. [`store`](Self::store) must have succeeded.
    pub fn store_avx512(&self, image: &Avx512Image, area: &mut [u8]) {
        for (_, range, start) in self.avx512.ranges(self.stored, self.mode) {
            area[range.clone()].copy_from_slice(&image[start..][..range.len()]);
        }
    }

    fn stores_mxcsr(&self) -> bool {
        self.stored & if self.compacted { SSE } else { SSE | AVX } != 0
    }
}
