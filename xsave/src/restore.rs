//! XRSTOR and XRSTORS (SDM Vol. 1, 13.8 and 13.12).

use std::ops::Range;

use crate::layout::{
    self, AVX, COMPACTED, FpuImage, INITIAL_FPU, LBR, MXCSR, MXCSR_INITIAL, MXCSR_MASK, SSE, X87,
    XSTATE_BV, field, set_field,
};
use crate::{Avx512Image, Avx512Layout, Fault, LbrComponent, Mode, Request};

/// An instruction that restores state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RestoreOp {
    /// User components, from either format.
    Xrstor,
    /// User and supervisor components, from the compacted format.
    Xrstors,
}

/// One execution of a restoring instruction.
#[derive(Clone, Debug)]
pub struct Restore {
    mode: Mode,
    /// The requested-feature bitmap, RFBM.
    requested: u64,
    /// The components that come from the area. The rest of RFBM is initialised.
    loaded: u64,
    loads_mxcsr: bool,
    lbr: Option<Range<usize>>,
    avx512: Avx512Layout,
}

impl Restore {
    /// Checks the area's [`HEADER`](crate::HEADER) and works out which other bytes are read.
    pub fn new(
        op: RestoreOp,
        request: Request,
        header: &[u8; 64],
        lbr: &impl LbrComponent,
    ) -> Result<Self, Fault> {
        Self::with_avx512(op, request, header, lbr, None)
    }

    /// As [`new`](Self::new), on a processor that may have AVX-512 registers. Follow
    /// [`load`](Self::load) with [`load_avx512`](Self::load_avx512).
    pub fn with_avx512(
        op: RestoreOp,
        request: Request,
        header: &[u8; 64],
        lbr: &impl LbrComponent,
        avx512: Option<Avx512Layout>,
    ) -> Result<Self, Fault> {
        let (xstate_bv, xcomp_bv) = (field(header, 0..8), field(header, 8..16));
        let enabled = request.enabled(op == RestoreOp::Xrstors, avx512.is_some());
        let compacted = xcomp_bv & COMPACTED != 0;
        let format = if compacted { xcomp_bv & !COMPACTED } else { xstate_bv };
        let reserved = if compacted { &header[16..] } else { &header[8..24] };

        if op == RestoreOp::Xrstors && !compacted {
            return Err(Fault::NotCompacted);
        }
        if format & !enabled != 0 {
            return Err(Fault::ComponentNotEnabled);
        }
        if xstate_bv & !format != 0 {
            return Err(Fault::ComponentNotInFormat);
        }
        if reserved.iter().any(|&byte| byte != 0) {
            return Err(Fault::ReservedHeaderBytes);
        }

        let requested = request.mask & enabled;
        let loaded = requested & xstate_bv;
        Ok(Self {
            mode: request.mode,
            requested,
            loaded,
            loads_mxcsr: if compacted { loaded & SSE != 0 } else { requested & (SSE | AVX) != 0 },
            lbr: (loaded & LBR != 0).then(|| layout::lbr_range(format, lbr)),
            avx512: avx512.filter(|_| !compacted).unwrap_or(Avx512Layout::compacted(format)),
        })
    }

    /// The components that the instruction acts on: its mask, less what is not enabled.
    pub fn requested(&self) -> u64 {
        self.requested
    }

    /// The bytes that the instruction reads besides the header, as disjoint offsets from the start
    /// of the area.
    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        (self.loads_mxcsr.then_some(MXCSR).into_iter())
            .chain(layout::register_ranges(self.loaded, self.mode).map(|(_, range)| range))
            .chain(self.avx512.ranges(self.loaded, self.mode).map(|(_, range, _)| range))
            .chain(self.lbr.clone())
    }

    /// The offset just past the last of the [`ranges`](Self::ranges).
    pub fn extent(&self) -> usize {
        self.ranges().map(|range| range.end).fold(0, usize::max)
    }

    /// Loads the state from the [`ranges`](Self::ranges) of `area`. A fault changes nothing.
    pub fn load(
        &self,
        area: &[u8],
        fpu: &mut FpuImage,
        lbr: &mut impl LbrComponent,
    ) -> Result<(), Fault> {
        if area.len() < self.extent() {
            return Err(Fault::AreaTooShort);
        }
        let mxcsr = if self.loads_mxcsr { field(area, MXCSR) } else { MXCSR_INITIAL.into() };
        if mxcsr & !u64::from(MXCSR_MASK) != 0 {
            return Err(Fault::ReservedMxcsrBits);
        }
        if self.requested & LBR != 0 {
            lbr.restore_state(self.lbr.clone().map(|range| &area[range]))?;
        }
        if self.loads_mxcsr || self.requested & SSE != 0 {
            set_field(fpu, MXCSR, mxcsr);
        }
        self.load_registers(area, fpu);
        Ok(())
    }

    /// Loads the AVX-512 state from `area`. [`load`](Self::load) must have succeeded.
    pub fn load_avx512(&self, area: &[u8], image: &mut Avx512Image) {
        for (component, range, start) in self.avx512.ranges(self.requested, self.mode) {
            let registers = &mut image[start..][..range.len()];
            match self.loaded & component {
                0 => registers.fill(0),
                _ => registers.copy_from_slice(&area[range]),
            }
        }
    }

    fn load_registers(&self, area: &[u8], fpu: &mut FpuImage) {
        let was_live = field(fpu, XSTATE_BV);
        let mut live = was_live & !self.requested | self.loaded & (X87 | SSE | AVX);
        if self.mode == Mode::Legacy {
            // Vector registers 8 to 15 keep their values, which stale bytes must not replace.
            for (_, range) in layout::register_ranges(self.requested & !was_live, Mode::Long) {
                fpu[range.clone()].copy_from_slice(&INITIAL_FPU[range]);
            }
            live |= was_live & (SSE | AVX);
        }
        for (component, range) in layout::register_ranges(self.requested, self.mode) {
            let source = if self.loaded & component != 0 { area } else { &INITIAL_FPU };
            fpu[range.clone()].copy_from_slice(&source[range]);
        }
        if self.loaded & X87 != 0 {
            layout::narrow_x87_pointers(fpu, self.mode);
        }
        set_field(fpu, XSTATE_BV, live);
    }
}
