//! Reading and writing an instruction's operands and the stack.

use super::alu::mask;
use crate::bits::gpr::RSP;
use crate::bits::seg::SS;
use crate::cpu::Core;
use crate::decode::{Decoded, Operand, Place};
use crate::fault::Fault;
use crate::memory::is_canonical;
use crate::{Exception, Segment};

impl Core<'_> {
    /// The low `size` bytes of a general register.
    #[inline(always)]
    pub(crate) fn register(&self, number: usize, size: u8) -> u64 {
        self.state.gpr[number % 16] & mask(size)
    }

    /// Writes the low `size` bytes of a general register. Writing four clears the rest.
    #[inline(always)]
    pub(crate) fn set_register(&mut self, number: usize, size: u8, value: u64) {
        let register = &mut self.state.gpr[number % 16];
        let kept = if size < 4 { *register & !mask(size) } else { 0 };
        *register = kept | value & mask(size);
    }

    /// The memory operand's offset within its segment.
    #[inline(always)]
    pub(crate) fn offset(&self, decoded: &Decoded) -> u64 {
        let address = &decoded.address;
        let value = |number: Option<u8>| number.map_or(0, |n| self.state.gpr[usize::from(n) % 16]);
        let base = if address.rip_relative { self.state.rip } else { value(address.base) };
        let index = value(address.index).wrapping_mul(address.scale.into());
        base.wrapping_add(index).wrapping_add(address.displacement) & mask(address.size)
    }

    /// The memory operand's linear address.
    #[inline(always)]
    pub(crate) fn address(&self, decoded: &Decoded) -> u64 {
        self.state.linear(decoded.address.segment.into(), self.offset(decoded))
    }

    /// Operand `index`, zero-extended. An immediate comes extended as the instruction says.
    #[inline(always)]
    pub(crate) fn get(&mut self, decoded: &Decoded, index: usize) -> Result<u64, Fault> {
        let operand = decoded.operands[index];
        Ok(match operand.place {
            Place::Register(number) => self.register(number.into(), operand.size),
            Place::HighByte(number) => self.register(number.into(), 2) >> 8,
            Place::Memory => self.read(self.address(decoded), operand.size)?,
            Place::Immediate | Place::Other => decoded.immediate & mask(operand.size),
        })
    }

    #[inline(always)]
    pub(crate) fn set(&mut self, decoded: &Decoded, index: usize, value: u64) -> Result<(), Fault> {
        let operand = decoded.operands[index];
        match operand.place {
            Place::Register(number) => self.set_register(number.into(), operand.size, value),
            Place::HighByte(number) => {
                let low = self.register(number.into(), 1);
                self.set_register(number.into(), 2, value << 8 | low);
            }
            Place::Memory => self.write(self.address(decoded), operand.size, value)?,
            Place::Immediate | Place::Other => return Err(Fault::UnknownInstruction),
        }
        Ok(())
    }

    /// Replaces the first operand with the first part of `change(value)`, and returns the second.
    #[inline(always)]
    pub(crate) fn modify<T>(
        &mut self,
        decoded: &Decoded,
        change: impl Fn(u64) -> (u64, T),
    ) -> Result<T, Fault> {
        if decoded.operands[0].place == Place::Memory {
            let locked = decoded.instruction.has_lock_prefix();
            return self.update(self.address(decoded), decoded.size(), locked, change);
        }
        let (new, result) = change(self.get(decoded, 0)?);
        self.set(decoded, 0, new)?;
        Ok(result)
    }

    /// The fault of an instruction whose memory operand may be a non-canonical one through SS.
    #[cold]
    pub(crate) fn for_operand(&self, fault: Fault, decoded: &Decoded) -> Fault {
        let in_memory = decoded.operands.iter().find(|operand| operand.place == Place::Memory);
        let is_wild = |operand: &Operand| {
            let first = self.address(decoded);
            !is_canonical(first)
                || !is_canonical(first.wrapping_add((operand.size.max(1) - 1).into()))
        };
        let on_stack = usize::from(decoded.address.segment) == SS && in_memory.is_some_and(is_wild);
        if on_stack { as_stack_fault(fault) } else { fault }
    }

    /// The width of the stack pointer, in bytes.
    #[inline(always)]
    pub(crate) fn stack_size(&self) -> u8 {
        match (self.state.is_64_bit(), self.state.segments[SS].has(Segment::DB)) {
            (true, _) => 8,
            (false, true) => 4,
            (false, false) => 2,
        }
    }

    /// The linear address `distance` bytes above the top of the stack.
    #[inline(always)]
    fn stack_address(&self, distance: i64) -> u64 {
        let offset = self.state.gpr[RSP].wrapping_add_signed(distance) & mask(self.stack_size());
        self.state.linear(SS, offset)
    }

    #[inline(always)]
    pub(crate) fn read_stack(&mut self, distance: i64, size: u8) -> Result<u64, Fault> {
        self.read(self.stack_address(distance), size).map_err(as_stack_fault)
    }

    #[inline(always)]
    pub(crate) fn write_stack(&mut self, distance: i64, size: u8, value: u64) -> Result<(), Fault> {
        self.write(self.stack_address(distance), size, value).map_err(as_stack_fault)
    }

    #[inline(always)]
    pub(crate) fn move_stack(&mut self, distance: i64) {
        self.set_register(
            RSP,
            self.stack_size(),
            self.state.gpr[RSP].wrapping_add_signed(distance),
        );
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, size: u8, value: u64) -> Result<(), Fault> {
        self.push_all(size, &[value])
    }

    /// Pushes `values` in order. The stack pointer moves only if all of them were written.
    #[inline(always)]
    pub(crate) fn push_all(&mut self, size: u8, values: &[u64]) -> Result<(), Fault> {
        let mut distance = 0;
        for &value in values {
            distance -= i64::from(size);
            self.write_stack(distance, size, value)?;
        }
        self.move_stack(distance);
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn pop(&mut self, size: u8) -> Result<u64, Fault> {
        let value = self.read_stack(0, size)?;
        self.move_stack(size.into());
        Ok(value)
    }
}

/// A non-canonical stack address raises #SS in place of #GP.
fn as_stack_fault(fault: Fault) -> Fault {
    if fault == Fault::GP { Fault::with_code(Exception::SS, 0) } else { fault }
}
