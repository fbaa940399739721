//! Masked moves and gathers, which touch, and fault on, only the elements that a mask selects.

use std::ops::Range;

use iced_x86::{Instruction, Register};

use super::image::{Fields, Registers, Vector};
use super::op::{Access, Op};
use crate::cpu::Core;
use crate::decode::Decoded;
use crate::fault::Fault;

/// The byte ranges of the elements of `mask` whose sign bit is set.
fn selected(mask: Vector, element: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let elements = (0..mask.len()).step_by(element).map(move |start| start..start + element);
    elements.filter(move |bytes| mask[bytes.end - 1] & 0x80 != 0)
}

impl Core<'_> {
    /// MASKMOVQ and MASKMOVDQU.
    pub(super) fn masked_byte_store(&mut self, instruction: &Instruction) -> Result<(), Fault> {
        let (source, mask) = (instruction.op1_register(), instruction.op2_register());
        if source.is_mm() {
            self.wait()?;
        }
        let address = self.element_address(instruction, 0, 0)?;
        self.store_selected(address, source, mask, 1)?;
        if source.is_mm() {
            self.state.fpu.enter_mmx();
        }
        Ok(())
    }

    /// VMASKMOV and VPMASKMOV.
    pub(super) fn masked_move(
        &mut self,
        op: &Op,
        decoded: &Decoded,
        element: usize,
    ) -> Result<(), Fault> {
        let [destination, mask, source, _] = op.shape.registers;
        let address = self.address(decoded);
        if op.operand.access == Access::Write {
            return self.store_selected(address, source, mask, element);
        }
        let mut value = [0; _];
        for bytes in selected(self.state.vector(mask), element) {
            self.read_bytes(address.wrapping_add(bytes.start as u64), &mut value[bytes])?;
        }
        self.state.set_vector(destination.number(), &value);
        Ok(())
    }

    /// A fault leaves the elements before it loaded and their mask elements clear, so that the
    /// instruction goes on from there when it runs again.
    pub(super) fn gather(&mut self, instruction: &Instruction) -> Result<(), Fault> {
        let (destination, mask) = (instruction.op0_register(), instruction.op2_register());
        let element = instruction.memory_size().size();
        let index_size = if instruction.is_vsib64() { 8 } else { 4 };
        let indices = instruction.memory_index().size() / index_size;
        let used = destination.size().min(indices * element);

        let mut value = self.state.vector(destination);
        let mut remaining = self.state.vector(mask);
        remaining[used..].fill(0);
        for bytes in selected(remaining, element) {
            let address = self.element_address(instruction, 1, bytes.start / element)?;
            self.read_bytes(address, &mut value[bytes.clone()])?;
            remaining[bytes].fill(0);
            self.state.set_vector(destination.number(), &value);
            self.state.set_vector(mask.number(), &remaining);
        }
        value[used..].fill(0);
        self.state.set_vector(destination.number(), &value);
        self.state.set_vector(mask.number(), &[0; _]);
        Ok(())
    }

    /// Stores all the selected elements, or none.
    fn store_selected(
        &mut self,
        address: u64,
        source: Register,
        mask: Register,
        element: usize,
    ) -> Result<(), Fault> {
        let value = self.state.vector(source);
        self.write_elements(address, &value, selected(self.state.vector(mask), element))
    }

    /// Stores all of these `elements` of `value`, or none.
    pub(super) fn write_elements(
        &mut self,
        address: u64,
        value: &[u8],
        elements: impl Iterator<Item = Range<usize>> + Clone,
    ) -> Result<(), Fault> {
        for bytes in elements.clone() {
            self.check_write(address.wrapping_add(bytes.start as u64), bytes.len())?;
        }
        for bytes in elements {
            self.write_bytes(address.wrapping_add(bytes.start as u64), &value[bytes])?;
        }
        Ok(())
    }

    /// The linear address of an implicit operand, or of one element of a gather.
    pub(super) fn element_address(
        &self,
        instruction: &Instruction,
        operand: u32,
        element: usize,
    ) -> Result<u64, Fault> {
        let offset = instruction.virtual_address(operand, element, |register, element, size| {
            Some(if register.is_gpr() {
                self.state.gpr[register.full_register().number()]
            } else if register.is_vector_register() {
                let mut index = [0; 8];
                let indices = self.state.vector(register);
                index[..size].copy_from_slice(indices.get(element * size..)?.get(..size)?);
                u64::from_le_bytes(index)
            } else {
                // The segment's base, which depends on the mode, is added below.
                0
            })
        });
        let offset = offset.ok_or(Fault::UnknownInstruction)?;
        Ok(self.state.linear(instruction.memory_segment().number(), offset))
    }
}
