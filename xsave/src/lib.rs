//! XSAVE area layouts and the semantics of the XSAVE instruction family, over bytes.
//!
//! The crate knows four state components: x87, SSE, AVX and Architectural LBR (component 15). The
//! first three live in an [`FpuImage`], a standard-format area such as the host's own XSAVE writes.
//! The fourth lives behind the [`LbrComponent`] trait. A processor with AVX-512 keeps that state in
//! an [`Avx512Image`], and uses [`Save::with_avx512`] and [`Restore::with_avx512`].
//!
//! An instruction runs in two steps, so that an emulator can take every page fault before it
//! changes anything. [`Save::new`] or [`Restore::new`] works out which bytes of the area the
//! instruction touches; [`Save::store`] or [`Restore::load`] then moves those bytes and no others.
//! The checks that need no area (CR4.OSXSAVE, CR0.TS, the CPL, [`ALIGNMENT`]) are the caller's.
//!
//! ```
//! use perfvisor_xsave::{self as xsave, Mode, NoLbr, Request, Restore, RestoreOp, Save, SaveOp};
//!
//! let mut fpu = xsave::INITIAL_FPU;
//! fpu[160] = 42; // the low byte of XMM0
//! fpu[xsave::HEADER.start] = xsave::SSE as u8; // SSE is in use
//!
//! let xcr0 = xsave::X87 | xsave::SSE | xsave::AVX;
//! let request = Request { mask: u64::MAX, xcr0, xss: 0, mode: Mode::RexW };
//! let save = Save::new(SaveOp::Xsavec, request, &fpu, &NoLbr);
//! assert_eq!(save.ranges().collect::<Vec<_>>(), [24..32, 160..416, 512..528]);
//! let mut area = vec![0; xsave::compacted_size(xcr0, 0)];
//! save.store(&fpu, &mut NoLbr, &mut area)?;
//!
//! let mut other = xsave::INITIAL_FPU;
//! let header = area[xsave::HEADER].try_into().unwrap();
//! Restore::new(RestoreOp::Xrstor, request, header, &NoLbr)?.load(&area, &mut other, &mut NoLbr)?;
//! assert_eq!(other, fpu);
//! # Ok::<(), xsave::Fault>(())
//! ```

#![forbid(unsafe_code)]

mod avx512;
mod layout;
mod restore;
mod save;

pub use avx512::{AVX512, AVX512_PARTS, Avx512Image, Avx512Layout};
pub use layout::{
    ALIGNMENT, AVX, AVX_AREA, COMPACTED, FPU_IMAGE_SIZE, FpuImage, HEADER, INITIAL_FPU, LBR,
    MAX_AREA_SIZE, MXCSR_MASK, SSE, X87, compacted_size, is_valid_xcr0, lbr_size, standard_size,
};
pub use restore::{Restore, RestoreOp};
pub use save::{Save, SaveOp};

/// The operands and the processor state that select what an instruction does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    /// The instruction mask, EDX:EAX.
    pub mask: u64,
    /// XCR0.
    pub xcr0: u64,
    /// IA32_XSS. Only XSAVES and XRSTORS look at it.
    pub xss: u64,
    /// The operating mode and operand size.
    pub mode: Mode,
}

impl Request {
    /// The components that are enabled for a user or a supervisor instruction.
    fn enabled(&self, supervisor: bool, has_avx512: bool) -> u64 {
        let user = self.xcr0 & (X87 | SSE | AVX | if has_avx512 { AVX512 } else { 0 });
        if supervisor { user | (self.xss & LBR) } else { user }
    }
}

/// The operating mode and operand size of an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Outside 64-bit mode: eight vector registers and 32-bit x87 pointers.
    Legacy,
    /// 64-bit mode without REX.W: sixteen vector registers and 32-bit x87 pointers.
    Long,
    /// 64-bit mode with REX.W, as in `XSAVE64`: 64-bit x87 pointers.
    RexW,
}

/// Why an instruction raises #GP(0).
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// XRSTORS was given a standard-format area.
    #[error("XRSTORS needs the compacted format, but XCOMP_BV[63] is 0")]
    NotCompacted,
    /// The header names a component that XCR0 and IA32_XSS do not enable.
    #[error("the header names a state component that is not enabled")]
    ComponentNotEnabled,
    /// XSTATE_BV names a component for which XCOMP_BV leaves no room.
    #[error("XSTATE_BV has a bit outside XCOMP_BV")]
    ComponentNotInFormat,
    /// Header bytes that must be zero are not.
    #[error("reserved bytes of the header are not zero")]
    ReservedHeaderBytes,
    /// MXCSR would get a reserved bit.
    #[error("the saved MXCSR has reserved bits")]
    ReservedMxcsrBits,
    /// An LBR MSR would get a value that WRMSR refuses.
    #[error("the saved LBR state has an unsupported value")]
    UnsupportedLbrState,
    /// The processor was told to refuse, to test the guest.
    #[error("a deliberate fault refuses the LBR state")]
    Injected,
    /// The byte slice ends before the last byte that the instruction touches.
    #[error("the area ends before the last byte that the instruction touches")]
    AreaTooShort,
}

/// State component 15, as XSAVES and XRSTORS see it.
pub trait LbrComponent {
    /// How many bytes a save stores and a restore reads right now. An area holds at most
    /// [`MAX_AREA_SIZE`] less [`FPU_IMAGE_SIZE`] of them.
    fn state_len(&self) -> usize;

    /// Fills `bytes`, which is [`state_len`](Self::state_len) long.
    fn save_state(&mut self, bytes: &mut [u8]) -> Result<(), Fault>;

    /// Loads `bytes`, or the initial state for `None`. A fault changes nothing.
    fn restore_state(&mut self, bytes: Option<&[u8]>) -> Result<(), Fault>;
}

/// The component of a processor without Architectural LBR, whose IA32_XSS never enables it.
#[derive(Clone, Copy, Debug, Default)]
pub struct NoLbr;

impl LbrComponent for NoLbr {
    fn state_len(&self) -> usize {
        0
    }

    fn save_state(&mut self, _bytes: &mut [u8]) -> Result<(), Fault> {
        Err(Fault::ComponentNotEnabled)
    }

    fn restore_state(&mut self, _bytes: Option<&[u8]>) -> Result<(), Fault> {
        Err(Fault::ComponentNotEnabled)
    }
}
