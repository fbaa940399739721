//! The fields of the FPU's state image (SDM Vol. 1, "FXSAVE Area").

use std::ops::Range;

use iced_x86::Register;

use crate::{CpuState, FpuState};

const FCW: usize = 0;
const FSW: usize = 2;
const ABRIDGED_FTW: usize = 4;
const FOP: usize = 6;
const FIP: usize = 8;
const FDP: usize = 16;
/// ST(0) to ST(7), in stack order.
const STACK: Range<usize> = 32..160;
/// The room that each register takes.
const SLOT: usize = 16;

/// FOP, FIP, FDP, MXCSR and MXCSR_MASK: what the host's FXSAVE fills with values of its own.
pub(super) const HOST_DEPENDENT: Range<usize> = FOP..STACK.start;
/// The size of an x87 register.
pub(super) const EXTENDED_SIZE: usize = 10;
/// The bits of FOP.
pub(super) const OPCODE_MASK: u32 = 0x7FF;

/// The exception flags of FSW and MXCSR, and the masks of FCW.
pub(super) mod exceptions {
    pub const INVALID: u16 = 1 << 0;
    pub const DENORMAL: u16 = 1 << 1;
    pub const ZERO_DIVIDE: u16 = 1 << 2;
    pub const UNDERFLOW: u16 = 1 << 4;
    pub const PRECISION: u16 = 1 << 5;
    pub const ALL: u16 = 0x3F;
}

pub(super) mod fsw {
    pub const SF: u16 = 1 << 6;
    pub const ES: u16 = 1 << 7;
    pub const TOP_SHIFT: u32 = 11;
    pub const TOP: u16 = 7 << TOP_SHIFT;
    pub const B: u16 = 1 << 15;
}

pub(super) mod fcw {
    pub const INITIAL: u16 = 0x037F;
    pub const WRITABLE: u16 = 0x1F3F;
    pub const FIXED: u16 = 1 << 6;
}

pub(super) mod mxcsr {
    pub const FLAGS: u32 = 0x3F;
    pub const MASKS_SHIFT: u32 = 7;
    pub const MASKS: u32 = FLAGS << MASKS_SHIFT;
    pub const FTZ: u32 = 1 << 15;
    pub const VALID: u32 = xsave::MXCSR_MASK;
    pub const INITIAL: u32 = MASKS;
}

/// The last x87 instruction that was not a control instruction, and its memory operand.
#[derive(Clone, Copy, Default)]
pub(super) struct LastInstruction {
    pub opcode: u16,
    pub ip: u64,
    pub data: u64,
}

/// The contents of an MMX, XMM, YMM or ZMM register, zero-extended.
pub(super) type Vector = [u8; 64];

/// Where the AVX-512 state has the upper half of one of ZMM0 to ZMM15, or all of a later register.
pub(crate) const fn zmm_offset(number: usize) -> usize {
    if number < 16 { 64 + 32 * number } else { 576 + 64 * (number - 16) }
}

pub(super) const fn xmm_offset(number: usize) -> usize {
    FpuState::XMM + number * SLOT
}

pub(super) const fn ymm_upper_offset(number: usize) -> usize {
    FpuState::YMM_HIGH + number * SLOT
}

#[easy_ext::ext(Fields)]
impl FpuState {
    pub(super) fn get<const N: usize>(&self, offset: usize) -> [u8; N] {
        std::array::from_fn(|index| self.0[offset + index])
    }

    pub(super) fn put(&mut self, offset: usize, bytes: &[u8]) {
        self.0[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    pub(super) fn mxcsr(&self) -> u32 {
        u32::from_le_bytes(self.get(Self::MXCSR))
    }

    pub(super) fn set_mxcsr(&mut self, value: u32) {
        self.put(Self::MXCSR, &value.to_le_bytes());
    }

    pub(super) fn control_word(&self) -> u16 {
        u16::from_le_bytes(self.get(FCW))
    }

    pub(super) fn status_word(&self) -> u16 {
        u16::from_le_bytes(self.get(FSW))
    }

    /// Sets FCW and FSW as the hardware loads them: ES and B follow from the flags and the masks.
    pub(super) fn set_control_and_status(&mut self, control: u16, status: u16) {
        let pending = status & !control & exceptions::ALL != 0;
        let summary = if pending { fsw::ES | fsw::B } else { 0 };
        let status = status & !(fsw::ES | fsw::B) | summary;
        // The image is in stack order, and the registers do not move with TOP.
        let old_top = self.top();
        self.put(FCW, &(control & fcw::WRITABLE | fcw::FIXED).to_le_bytes());
        self.put(FSW, &status.to_le_bytes());
        let moved_by = (self.top() + 8 - old_top) % 8;
        self.0[STACK].rotate_left(moved_by * SLOT);
    }

    /// Makes FCW and FSW consistent, after they were copied in from memory.
    pub(super) fn normalize_x87(&mut self) {
        self.set_control_and_status(self.control_word(), self.status_word());
    }

    /// Drops the bits of a restored x87 image that no register holds.
    pub(super) fn clear_x87_padding(&mut self) {
        self.0[ABRIDGED_FTW + 1] = 0;
        self.0[FOP + 1] &= (OPCODE_MASK >> 8) as u8;
        self.0[STACK].chunks_exact_mut(SLOT).for_each(|slot| slot[EXTENDED_SIZE..].fill(0));
    }

    /// Makes the header say what is always so here: that the bytes of every register are valid.
    pub(super) fn mark_in_use(&mut self) {
        self.put(xsave::HEADER.start, &(xsave::X87 | xsave::SSE | xsave::AVX).to_le_bytes());
    }

    /// The x87 exceptions that are flagged and unmasked, which the next waiting instruction takes.
    pub(super) fn pending_x87_exceptions(&self) -> u16 {
        self.status_word() & !self.control_word() & exceptions::ALL
    }

    /// The number of the physical register that is ST(0).
    pub(super) fn top(&self) -> usize {
        usize::from((self.status_word() & fsw::TOP) >> fsw::TOP_SHIFT)
    }

    /// Bit n is set if physical register n is not empty.
    pub(super) fn occupied(&self) -> u8 {
        self.0[ABRIDGED_FTW]
    }

    pub(super) fn set_occupied(&mut self, registers: u8) {
        self.0[ABRIDGED_FTW] = registers;
    }

    pub(super) fn st(&self, index: usize) -> [u8; EXTENDED_SIZE] {
        self.get(STACK.start + index * SLOT)
    }

    pub(super) fn set_st(&mut self, index: usize, value: &[u8]) {
        self.put(STACK.start + index * SLOT, value);
    }

    pub(super) fn last_instruction(&self) -> LastInstruction {
        LastInstruction {
            opcode: u16::from_le_bytes(self.get(FOP)),
            ip: u64::from_le_bytes(self.get(FIP)),
            data: u64::from_le_bytes(self.get(FDP)),
        }
    }

    pub(super) fn set_last_instruction(&mut self, last: LastInstruction) {
        self.put(FOP, &last.opcode.to_le_bytes());
        self.put(FIP, &last.ip.to_le_bytes());
        self.put(FDP, &last.data.to_le_bytes());
    }

    /// What every MMX instruction does to the x87 state.
    pub(super) fn enter_mmx(&mut self) {
        self.set_control_and_status(self.control_word(), self.status_word() & !fsw::TOP);
        self.set_occupied(0xFF);
    }
}

#[easy_ext::ext(Registers)]
impl CpuState {
    pub(super) fn vector(&self, register: Register) -> Vector {
        let (number, fpu, mut value) = (register.number(), &self.fpu, [0; _]);
        if register.is_mm() {
            value[..8].copy_from_slice(&fpu.st((number + 8 - fpu.top()) % 8)[..8]);
        } else if number < 16 {
            value[..SLOT].copy_from_slice(&fpu.get::<SLOT>(xmm_offset(number)));
            value[SLOT..2 * SLOT].copy_from_slice(&fpu.get::<SLOT>(ymm_upper_offset(number)));
            value[2 * SLOT..].copy_from_slice(&self.avx512.0[zmm_offset(number)..][..2 * SLOT]);
        } else {
            value.copy_from_slice(&self.avx512.0[zmm_offset(number)..][..4 * SLOT]);
        }
        value[register.size()..].fill(0);
        value
    }

    /// Sets all of a ZMM register.
    pub(super) fn set_vector(&mut self, number: usize, value: &Vector) {
        let rest = if number < 16 { &value[2 * SLOT..] } else { value };
        self.avx512.0[zmm_offset(number)..][..rest.len()].copy_from_slice(rest);
        if number < 16 {
            self.fpu.put(xmm_offset(number), &value[..SLOT]);
            self.fpu.put(ymm_upper_offset(number), &value[SLOT..2 * SLOT]);
        }
    }

    pub(super) fn opmask(&self, register: Register) -> u64 {
        u64::from_le_bytes(self.avx512.0.as_chunks().0[register.number()])
    }

    pub(super) fn set_opmask(&mut self, register: Register, value: u64) {
        self.avx512.0.as_chunks_mut().0[register.number()] = value.to_le_bytes();
    }
}
