//! x87, MMX, SSE, AVX and AVX-512, and the instructions that save and restore their state.
//!
//! Host and guest share an instruction set, so arithmetic is not modelled here. Each allowed
//! instruction is encoded afresh for the host and run on the guest's registers, which makes it
//! bit-exact. Everything that could fault is checked first, or masked and looked at afterwards.

mod arithmetic;
mod features;
mod host;
mod image;
mod management;
mod masked;
pub(crate) mod op;
mod opmask;
mod stub;
#[cfg(test)]
mod tests;
mod x87;

pub(crate) use self::host::HostFpu;
use self::image::Fields;
use self::image::mxcsr;
pub(crate) use self::image::zmm_offset;
pub(crate) use self::op::{Access, Op, Operand};
use self::op::{Class, Kind};
use crate::bits::{cr0, cr4};
use crate::cpu::Core;
use crate::decode::Decoded;
use crate::fault::Fault;
use crate::{CpuState, Exception};

/// The XCR0 bits that enable AVX instructions: SSE and AVX state.
const XCR0_SSE_AVX: u64 = xsave::SSE | xsave::AVX;

/// The handler of every instruction for which [`Op::decode`] has an answer.
pub(crate) fn execute(core: &mut Core, decoded: &Decoded) -> Result<(), Fault> {
    core.execute_fpu(decoded.fpu.as_ref().ok_or(Fault::UnknownInstruction)?, decoded)
}

/// An SSE, AVX or CRC32 instruction that the host can run as it is, given the guest's registers
/// and an address for its operand. It touches no x87 state, and all of its operand or none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]

pub(crate) struct Plain {
    pub operand: Operand,
    /// Which of the answers of [`copies_allowed`] it needs.
    pub level: usize,
}

impl HostFpu {
    /// `None` if `op` needs the interpreter, or a feature that this guest or this host lacks.
    /// The answer does not cover CR0, CR4 and XCR0: see [`copies_allowed`].
    pub fn plain(&self, op: &Op) -> Option<Plain> {
        (matches!(op.kind, Kind::Vector | Kind::ZeroUpper) && self.allows(op)).then_some(Plain {
            operand: op.operand,
            level: usize::from(op.is_vex_or_evex()) + usize::from(op.class == Class::Avx512),
        })
    }
}

/// Whether the plain SSE, AVX and AVX-512 instructions can run on the host with no further
/// check: the control registers allow them and MXCSR is valid and masks every exception.
pub(crate) fn copies_allowed(state: &CpuState) -> [bool; 3] {
    let masked = state.fpu.mxcsr() & (mxcsr::MASKS | !mxcsr::VALID) == mxcsr::MASKS;
    let sse = masked && check_enabled(state, Class::Sse).is_ok();
    [
        sse,
        sse && check_enabled(state, Class::Avx).is_ok(),
        sse && check_enabled(state, Class::Avx512).is_ok(),
    ]
}

impl Op {
    /// Whether this saves, restores or enables the state as a whole, the LBRs perhaps included.
    pub fn manages_state(&self) -> bool {
        matches!(self.kind, Kind::Management(_))
    }
}

impl Core<'_> {
    #[inline]
    fn execute_fpu(&mut self, op: &Op, decoded: &Decoded) -> Result<(), Fault> {
        let is_newer = op.needs.intersects(features::Features::NEWER);
        let lacking = if is_newer { Fault::UnknownInstruction } else { Fault::UD };
        lacking.unless(self.host_fpu.allows(op))?;
        check_enabled(self.state, op.class)?;
        match op.kind {
            Kind::Vector => self.vector_arithmetic(op, decoded),
            Kind::Stack => self.stack_arithmetic(op, decoded),
            Kind::X87Control(control) => self.x87_control(control, decoded),
            Kind::LoadMxcsr => self.load_mxcsr(decoded),
            Kind::StoreMxcsr => {
                self.write_bytes(self.address(decoded), &self.state.fpu.mxcsr().to_le_bytes())
            }
            Kind::ZeroUpper => {
                self.zero_upper_parts();
                Ok(())
            }
            Kind::ZeroAll => {
                self.zero_upper_parts();
                self.zero_vectors(image::xmm_offset);
                Ok(())
            }
            Kind::MaskedByteStore => self.masked_byte_store(&decoded.instruction),
            Kind::MaskedMove(element) => self.masked_move(op, decoded, element.into()),
            Kind::Gather => self.gather(&decoded.instruction),
            Kind::GatherOrScatter => self.gather_or_scatter(decoded),
            Kind::Management(management) => self.manage_state(management, decoded),
        }
    }

    fn load_mxcsr(&mut self, decoded: &Decoded) -> Result<(), Fault> {
        let mut bytes = [0; 4];
        self.read_bytes(self.address(decoded), &mut bytes)?;
        let value = u32::from_le_bytes(bytes);
        Fault::GP.unless(value & !mxcsr::VALID == 0)?;
        self.state.fpu.set_mxcsr(value);
        Ok(())
    }

    fn zero_upper_parts(&mut self) {
        let count = if self.state.is_64_bit() { 16 } else { 8 };
        self.state.avx512.0[zmm_offset(0)..zmm_offset(count)].fill(0);
        self.zero_vectors(image::ymm_upper_offset);
    }

    /// Zeroes one half of each YMM register that this mode can name.
    fn zero_vectors(&mut self, offset_of_half: impl Fn(usize) -> usize) {
        let count = if self.state.is_64_bit() { 16 } else { 8 };
        self.state.fpu.0[offset_of_half(0)..offset_of_half(count)].fill(0);
    }

    /// Raises the x87 exception that an earlier instruction left pending, if any.
    ///
    /// As under KVM, this is #MF whatever CR0.NE says: the machine has no FERR# line.
    fn wait(&self) -> Result<(), Fault> {
        Fault::vector(Exception::MF).unless(self.state.fpu.pending_x87_exceptions() == 0)
    }
}

/// Raises #UD or #NM if the control registers forbid instructions of `class`.
#[inline]
fn check_enabled(state: &CpuState, class: Class) -> Result<(), Fault> {
    let emulated = state.cr0 & cr0::EM != 0;
    let switched = state.cr0 & cr0::TS != 0;
    let osxsave = state.cr4 & cr4::OSXSAVE != 0;
    let (defined, unavailable) = match class {
        Class::Integer => (true, false),
        Class::Wait => (true, switched && state.cr0 & cr0::MP != 0),
        Class::X87 => (true, switched || emulated),
        Class::Mmx => (!emulated, switched),
        Class::Sse => (!emulated && state.cr4 & cr4::OSFXSR != 0, switched),
        Class::Avx | Class::Avx512 => {
            let needed = XCR0_SSE_AVX | if class == Class::Avx512 { xsave::AVX512 } else { 0 };
            let enabled = osxsave && state.xcr0 & needed == needed;
            (enabled && state.protected_mode(), switched)
        }
        Class::Xsave => (osxsave, switched),
        Class::Xcr => (osxsave, false),
    };
    Fault::UD.unless(defined)?;
    Fault::vector(Exception::NM).unless(!unavailable)
}
