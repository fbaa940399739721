//! The instructions that run on the host: their memory operands and their exceptions.

use iced_x86::{Encoder, Instruction, Mnemonic};

use super::host::Frame;
use super::image::{Fields, Registers, exceptions, mxcsr};
use super::op::{Access, Class, Op};
use crate::bits::{cr4, rflags};
use crate::cpu::Core;
use crate::decode::Decoded;
use crate::fault::Fault;
use crate::{Exception, FpuState};
use executor::Avx512State;

/// The exceptions that are found in the operands. An unmasked one hides those of the results.
const PRE_COMPUTATION: u32 =
    (exceptions::INVALID | exceptions::DENORMAL | exceptions::ZERO_DIVIDE) as u32;
const UNDERFLOW: u32 = exceptions::UNDERFLOW as u32;

/// An instruction's results, made on copies of the registers so that it can still fault.
struct Trial {
    fpu: FpuState,
    /// A copy is made only for the instructions that can change it.
    avx512: Option<Avx512State>,
    gpr: [u64; 16],
    frame: Frame,
}

impl Core<'_> {
    /// Executes an SSE or AVX instruction.
    #[inline]
    pub(super) fn vector_arithmetic(&mut self, op: &Op, decoded: &Decoded) -> Result<(), Fault> {
        let mut frame = Frame::new(self.state.rflags, self.state.fpu.mxcsr());
        let address = self.fetch_operand(op, decoded, &mut frame)?;
        let stores = op.operand.access == Access::Write;
        if op.uses_mxcsr && (stores || frame.mxcsr & mxcsr::MASKS != mxcsr::MASKS) {
            let trial = self.try_instruction(op, frame)?;
            if stores {
                self.store_operand(op, address, &trial.frame)?;
            }
            self.commit(op, &trial);
            return Ok(());
        }

        // Either nothing can fault from here on, or the store is the instruction's only effect.
        let crate::CpuState { fpu, avx512, gpr, .. } = self.state;
        self.engine.host_fpu.run(op, fpu, Some(avx512), gpr, &mut frame)?;
        if stores {
            return self.store_operand(op, address, &frame);
        }
        if op.uses_mxcsr {
            self.state.fpu.set_mxcsr(frame.mxcsr);
        }
        if op.writes_flags {
            self.state.set_flags(rflags::STATUS, frame.rflags);
        }
        Ok(())
    }

    /// Executes an MMX instruction, or an x87 instruction that is not a control instruction.
    pub(super) fn stack_arithmetic(&mut self, op: &Op, decoded: &Decoded) -> Result<(), Fault> {
        self.wait()?;
        let mut frame = Frame::new(self.state.rflags, self.state.fpu.mxcsr());
        let address = self.fetch_operand(op, decoded, &mut frame)?;
        let mut trial = self.try_instruction(op, frame)?;
        let pending = trial.fpu.pending_x87_exceptions();
        if op.operand.access == Access::Write {
            // Any unmasked exception but an inexact result leaves the destination as it was.
            if pending & !exceptions::PRECISION == 0 {
                self.write_bytes(address, &trial.frame.operand[..op.operand.size.into()])?;
            } else {
                self.check_write(address, op.operand.size.into())?;
            }
        }
        if op.class == Class::X87 {
            let mut last = trial.fpu.last_instruction();
            last.ip = self.state.rip.wrapping_sub(decoded.length.into());
            if op.operand.access != Access::None {
                last.data = self.offset(decoded);
            }
            // Like Intel's cores since the Pentium 4, note the opcode only for a handler.
            if pending != 0 {
                last.opcode = x87_opcode(&decoded.instruction, self.state.bitness()).unwrap_or(0);
            }
            trial.fpu.set_last_instruction(last);
        }
        self.commit(op, &trial);
        Ok(())
    }

    /// Returns the memory operand's address, after copying it to `frame` if it is a source.
    #[inline]
    fn fetch_operand(
        &mut self,
        op: &Op,
        decoded: &Decoded,
        frame: &mut Frame,
    ) -> Result<u64, Fault> {
        if op.operand.access == Access::None {
            return Ok(0);
        }
        let address = self.address(decoded);
        Fault::GP.unless(address & (u64::from(op.operand.alignment) - 1) == 0)?;
        if op.operand.access == Access::Read {
            let data = &mut frame.operand[..op.operand.size.into()];
            match op.masking {
                Some(masking) => self.read_masked(masking, address, data)?,
                None => self.read_bytes(address, data)?,
            }
        }
        Ok(address)
    }

    #[inline]
    fn store_operand(&mut self, op: &Op, address: u64, frame: &Frame) -> Result<(), Fault> {
        let data = &frame.operand[..op.operand.size.into()];
        match op.masking {
            Some(masking) => self.write_masked(masking, address, data),
            None => self.write_bytes(address, data),
        }
    }

    /// Works out an instruction's results, or raises the unmasked SIMD exception that it meets.
    fn try_instruction(&mut self, op: &Op, mut frame: Frame) -> Result<Trial, Fault> {
        let before = frame.mxcsr;
        let unmasked = if op.uses_mxcsr { !before >> mxcsr::MASKS_SHIFT & mxcsr::FLAGS } else { 0 };
        frame.mxcsr &= !mxcsr::FLAGS;
        let mut raised = 0;
        if unmasked & UNDERFLOW != 0 {
            raised |= self.unmasked_underflow(op, &frame)?;
            frame.mxcsr &= !mxcsr::FTZ;
        }
        let mut trial = self.run_on_copy(op, frame)?;
        raised |= trial.frame.mxcsr & mxcsr::FLAGS;
        if raised & unmasked == 0 {
            trial.fpu.set_mxcsr(before | raised);
            return Ok(trial);
        }

        if raised & unmasked & PRE_COMPUTATION != 0 {
            raised &= PRE_COMPUTATION;
        }
        self.state.fpu.set_mxcsr(before | raised);
        if op.shape.registers.iter().any(|register| register.is_mm()) {
            self.state.fpu.enter_mmx();
        }
        let handled = self.state.cr4 & cr4::OSXMMEXCPT != 0;
        Err(if handled { Fault::vector(Exception::XM) } else { Fault::UD })
    }

    /// Returns the underflow flag if a result is tiny.
    ///
    /// Unmasked, that alone is an underflow. Masked, as it is on the host, the result must be
    /// inexact too, which flushing it to zero makes it.
    fn unmasked_underflow(&mut self, op: &Op, frame: &Frame) -> Result<u32, Fault> {
        if op.shape.code.mnemonic() == Mnemonic::Vcvtps2ph {
            // It never flushes, so look for the values that become denormal halves exactly.
            const SMALLEST_HALF: f32 = 1.0 / (1 << 24) as f32;
            let source = self.state.vector(op.shape.registers[1]);
            let tiny = source.as_chunks().0.iter().any(|&lane| {
                let units = f32::from_le_bytes(lane).abs() / SMALLEST_HALF;
                (1.0..1024.0).contains(&units) && units.fract() == 0.0
            });
            return Ok(if tiny { UNDERFLOW } else { 0 });
        }
        let flushing = Frame { mxcsr: frame.mxcsr | mxcsr::FTZ, ..frame.clone() };
        Ok(self.run_on_copy(op, flushing)?.frame.mxcsr & UNDERFLOW)
    }

    #[inline]
    fn run_on_copy(&mut self, op: &Op, frame: Frame) -> Result<Trial, Fault> {
        let avx512 = op.is_vex_or_evex().then(|| self.state.avx512.clone());
        let mut trial = Trial { fpu: self.state.fpu.clone(), avx512, gpr: self.state.gpr, frame };
        let Trial { fpu, avx512, gpr, frame } = &mut trial;
        self.host_fpu.run(op, fpu, avx512.as_mut(), gpr, frame)?;
        Ok(trial)
    }

    fn commit(&mut self, op: &Op, trial: &Trial) {
        self.state.fpu.0 = trial.fpu.0;
        trial.avx512.iter().for_each(|avx512| self.state.avx512.0 = avx512.0);
        self.state.gpr = trial.gpr;
        if op.writes_flags {
            self.state.set_flags(rflags::STATUS, trial.frame.rflags);
        }
    }
}

/// The low three bits of an x87 instruction's escape byte, and its ModR/M byte.
#[cold]
fn x87_opcode(instruction: &Instruction, bitness: u32) -> Option<u16> {
    const ESCAPES: std::ops::RangeInclusive<u8> = 0xD8..=0xDF;
    let mut encoder = Encoder::try_new(bitness).ok()?;
    encoder.encode(instruction, instruction.ip()).ok()?;
    let bytes = encoder.take_buffer();
    let opcode = bytes.windows(2).find(|pair| ESCAPES.contains(&pair[0]))?;
    Some(u16::from_be_bytes([opcode[0] & 7, opcode[1]]))
}
