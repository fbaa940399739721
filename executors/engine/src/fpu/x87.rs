//! The x87 control instructions (SDM Vol. 1, "x87 FPU Control Instructions").

use iced_x86::OpKind;

use super::image::Fields;
use super::image::{EXTENDED_SIZE, LastInstruction, OPCODE_MASK, exceptions, fcw, fsw};
use super::op::X87Control;
use crate::FpuState;
use crate::bits::gpr;
use crate::cpu::Core;
use crate::decode::Decoded;
use crate::fault::Fault;

/// The environment has seven fields, of two or four bytes each.
const FIELDS: usize = 7;
const REGISTERS_SIZE: usize = 8 * EXTENDED_SIZE;
const LARGEST_IMAGE: usize = FIELDS * 4 + REGISTERS_SIZE;
/// What the unused half of a four-byte field reads as.
const FILLER: u32 = 0xFFFF_0000;

const TAG_VALID: u32 = 0;
const TAG_ZERO: u32 = 1;
const TAG_SPECIAL: u32 = 2;
const TAG_EMPTY: u32 = 3;

impl Core<'_> {
    pub(super) fn x87_control(
        &mut self,
        instruction: X87Control,
        decoded: &Decoded,
    ) -> Result<(), Fault> {
        let (control, status) = (self.state.fpu.control_word(), self.state.fpu.status_word());
        match instruction {
            X87Control::Wait => self.wait()?,
            X87Control::Obsolete => {}
            X87Control::Init => initialize(&mut self.state.fpu),
            X87Control::ClearExceptions => {
                let cleared = status & !(exceptions::ALL | fsw::SF);
                self.state.fpu.set_control_and_status(control, cleared);
            }
            X87Control::LoadControlWord => {
                self.wait()?;
                let mut word = [0; 2];
                self.read_bytes(self.address(decoded), &mut word)?;
                self.state.fpu.set_control_and_status(u16::from_le_bytes(word), status);
            }
            X87Control::StoreControlWord => {
                self.write_bytes(self.address(decoded), &control.to_le_bytes())?;
            }
            X87Control::StoreStatusWord if decoded.instruction.op0_kind() == OpKind::Memory => {
                self.write_bytes(self.address(decoded), &status.to_le_bytes())?;
            }
            X87Control::StoreStatusWord => {
                self.state.gpr[gpr::RAX] = self.state.gpr[gpr::RAX] & !0xFFFF | u64::from(status);
            }
            X87Control::LoadEnvironment => self.load_x87_image(decoded, 0)?,
            X87Control::Restore => self.load_x87_image(decoded, REGISTERS_SIZE)?,
            X87Control::StoreEnvironment => {
                self.store_x87_image(decoded, 0)?;
                self.state.fpu.set_control_and_status(control | exceptions::ALL, status);
            }
            X87Control::Save => {
                self.store_x87_image(decoded, REGISTERS_SIZE)?;
                initialize(&mut self.state.fpu);
            }
        }
        Ok(())
    }

    /// Stores the environment, followed by `registers_size` bytes of the stack.
    fn store_x87_image(&mut self, decoded: &Decoded, registers_size: usize) -> Result<(), Fault> {
        let size = decoded.instruction.memory_size().size();
        let mut image = [0; LARGEST_IMAGE];
        let (fields, registers) = image[..size].split_at_mut(size - registers_size);
        let width = fields.len() / FIELDS;
        let values = environment(&self.state.fpu, self.state.protected_mode());
        for (field, value) in fields.chunks_exact_mut(width).zip(values) {
            field.copy_from_slice(&value.to_le_bytes()[..width]);
        }
        for (index, register) in registers.chunks_exact_mut(EXTENDED_SIZE).enumerate() {
            register.copy_from_slice(&self.state.fpu.st(index));
        }
        self.write_bytes(self.address(decoded), &image[..size])
    }

    fn load_x87_image(&mut self, decoded: &Decoded, registers_size: usize) -> Result<(), Fault> {
        self.wait()?;
        let size = decoded.instruction.memory_size().size();
        let mut image = [0; LARGEST_IMAGE];
        self.read_bytes(self.address(decoded), &mut image[..size])?;
        let (fields, registers) = image[..size].split_at(size - registers_size);
        let width = fields.len() / FIELDS;
        let values = std::array::from_fn(|index| {
            let mut value = [0; 4];
            value[..width].copy_from_slice(&fields[index * width..][..width]);
            u32::from_le_bytes(value)
        });
        let protected_mode = self.state.protected_mode();
        set_environment(&mut self.state.fpu, values, protected_mode);
        for (index, register) in registers.chunks_exact(EXTENDED_SIZE).enumerate() {
            self.state.fpu.set_st(index, register);
        }
        Ok(())
    }
}

/// FNINIT, which empties the registers but keeps their contents.
fn initialize(fpu: &mut FpuState) {
    fpu.set_control_and_status(fcw::INITIAL, 0);
    fpu.set_occupied(0);
    fpu.set_last_instruction(LastInstruction::default());
}

/// The fields of the 32-bit format. The 16-bit format holds their low halves. The selectors are
/// zero, as on every core that has deprecated FCS and FDS.
fn environment(fpu: &FpuState, protected_mode: bool) -> [u32; FIELDS] {
    let control = FILLER | u32::from(fpu.control_word());
    let status = FILLER | u32::from(fpu.status_word());
    let tags = (0..8).fold(FILLER, |tags, register| tags | tag(fpu, register) << (2 * register));
    let last = fpu.last_instruction();
    let (ip, data) = (last.ip as u32, last.data as u32);
    let opcode = u32::from(last.opcode) & OPCODE_MASK;
    if protected_mode {
        [control, status, tags, ip, opcode << 16, data, FILLER]
    } else {
        let high = |pointer: u32| pointer >> 16 << 12;
        [control, status, tags, FILLER | ip, high(ip) | opcode, FILLER | data, high(data)]
    }
}

fn set_environment(fpu: &mut FpuState, fields: [u32; FIELDS], protected_mode: bool) {
    let [control, status, tags, ip, after_ip, data, after_data] = fields;
    fpu.set_control_and_status(control as u16, status as u16);
    let occupied = (0..8).filter(|register| tags >> (2 * register) & 3 != TAG_EMPTY);
    fpu.set_occupied(occupied.fold(0, |bits, register| bits | 1 << register));
    let (opcode, ip, data) = if protected_mode {
        (after_ip >> 16, ip, data)
    } else {
        let join = |low: u32, high: u32| low & 0xFFFF | high >> 12 << 16;
        (after_ip, join(ip, after_ip), join(data, after_data))
    };
    let opcode = (opcode & OPCODE_MASK) as u16;
    fpu.set_last_instruction(LastInstruction { opcode, ip: ip.into(), data: data.into() });
}

/// The two-bit tag of a physical register, which follows from its contents.
fn tag(fpu: &FpuState, register: usize) -> u32 {
    const LARGEST_EXPONENT: u16 = 0x7FFF;
    if fpu.occupied() & 1 << register == 0 {
        return TAG_EMPTY;
    }
    let [significand @ .., low, high] = fpu.st((register + 8 - fpu.top()) % 8);
    let significand = u64::from_le_bytes(significand);
    match u16::from_le_bytes([low, high]) & LARGEST_EXPONENT {
        0 if significand == 0 => TAG_ZERO,
        0 | LARGEST_EXPONENT => TAG_SPECIAL,
        _ if significand >> 63 == 0 => TAG_SPECIAL,
        _ => TAG_VALID,
    }
}
