//! x87, MMX, SSE and AVX, and the instructions that save and restore their state.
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
mod op;
mod stub;
mod x87;

pub(crate) use self::host::Host;
use self::image::mxcsr;
pub(crate) use self::op::Op;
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

impl Core<'_> {
    #[inline]
    fn execute_fpu(&mut self, op: &Op, decoded: &Decoded) -> Result<(), Fault> {
        Fault::UD.unless(self.host_fpu.allows(op))?;
        check_enabled(&self.state, op.class)?;
        match op.kind {
            Kind::Vector => self.vector_arithmetic(op, decoded),
            Kind::Stack => self.stack_arithmetic(op, decoded),
            Kind::X87Control(control) => self.x87_control(control, decoded),
            Kind::LoadMxcsr => self.load_mxcsr(decoded),
            Kind::StoreMxcsr => {
                self.write_bytes(self.address(decoded), &self.state.fpu.mxcsr().to_le_bytes())
            }
            Kind::ZeroUpper => {
                self.zero_vectors(image::ymm_upper_offset);
                Ok(())
            }
            Kind::ZeroAll => {
                self.zero_vectors(image::ymm_upper_offset);
                self.zero_vectors(image::xmm_offset);
                Ok(())
            }
            Kind::MaskedByteStore => self.masked_byte_store(&decoded.instruction),
            Kind::MaskedMove(element) => self.masked_move(op, decoded, element.into()),
            Kind::Gather => self.gather(&decoded.instruction),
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
        Class::Avx => {
            let enabled = osxsave && state.xcr0 & XCR0_SSE_AVX == XCR0_SSE_AVX;
            (enabled && state.protected_mode(), switched)
        }
        Class::Xsave => (osxsave, switched),
        Class::Xcr => (osxsave, false),
    };
    Fault::UD.unless(defined)?;
    Fault::vector(Exception::NM).unless(!unavailable)
}
