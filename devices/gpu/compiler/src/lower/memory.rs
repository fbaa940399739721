//! Variables, pointers into them, loads and stores.

use gpu_isa::Operand::Literal;
use gpu_isa::{
    Address, Alu, Instruction, MAX_BINDINGS, MAX_PRIVATE_BYTES, MAX_SHARED_BYTES, Operand,
    Register, Space,
};
use naga::{Expression, GlobalVariable, Handle, TypeInner};

use super::{Lowerer, Result, Words};
use crate::layout::{self, Elements};

const TRUE: Operand = Literal(1);
/// The fixed-size part of a buffer is described word by word, so it has a limit.
const MAX_BUFFER_TYPE_BYTES: u32 = 64 << 20;

#[derive(Clone)]
pub struct Pointer {
    pub ty: TypeInner,
    pub place: Place,
}

#[derive(Clone)]
pub enum Place {
    Memory(Address),
    /// Registers cannot be indexed. After an index that is not constant there are several
    /// candidates, each with the condition under which it is the one.
    Registers(Vec<(Operand, Vec<Register>)>),
}

fn start_of(space: Space, offset: u32, ty: &TypeInner) -> Pointer {
    Pointer { ty: ty.clone(), place: Place::Memory(Address { space, base: Operand::ZERO, offset }) }
}

fn advanced(address: Address, bytes: u32) -> Address {
    Address { offset: address.offset.saturating_add(bytes), ..address }
}

impl Lowerer<'_> {
    /// Where a variable of type `ty` ends, if it starts at `start` of a memory of `limit` bytes.
    fn fit(&self, ty: &TypeInner, start: u32, limit: u32, memory: &str) -> Result<u32> {
        self.check_width(ty)?;
        let end = start.saturating_add(layout::size(self.module, ty));
        if end > limit {
            return Err(self.error(format!("this takes {memory} past its {limit} bytes")));
        }
        Ok(end)
    }

    pub fn bind_buffer(&mut self, global: &GlobalVariable, is_writable: bool) -> Result<Pointer> {
        let (ty, slot) = (self.inner(global.ty), self.bindings.len() as u32);
        if slot == MAX_BINDINGS {
            return self.unsupported(&format!("more than {MAX_BINDINGS} buffers"));
        }
        self.fit(ty, 0, MAX_BUFFER_TYPE_BYTES, "a buffer's fixed-size part")?;
        let name = global.name.clone().filter(|name| !name.is_empty());
        let numbers = global.binding.as_ref().map(|at| format!("{}.{}", at.group, at.binding));
        let name = name.or(numbers).unwrap_or_default();
        self.bindings.push(layout::binding(self.module, ty, name, is_writable));
        Ok(start_of(Space::Buffer(slot as u8), 0, ty))
    }

    /// The device zeroes shared memory for each workgroup.
    pub fn shared_variable(&mut self, ty: &TypeInner) -> Result<Pointer> {
        let start = self.shared_bytes;
        self.shared_bytes = self.fit(ty, start, MAX_SHARED_BYTES, "workgroup memory")?;
        Ok(start_of(Space::Shared, start, ty))
    }

    /// Makes a variable of one lane, and sets it. Only arrays go to memory.
    pub fn private_variable(
        &mut self,
        ty: &TypeInner,
        initializer: Option<Handle<Expression>>,
    ) -> Result<Pointer> {
        let is_array = |part: &TypeInner| matches!(part, TypeInner::Array { .. });
        let pointer = if layout::contains(self.module, ty, &is_array) {
            let start = self.private_top;
            self.private_top = self.fit(ty, start, MAX_PRIVATE_BYTES, "private memory")?;
            self.private_bytes = self.private_bytes.max(self.private_top);
            start_of(Space::Private, start, ty)
        } else {
            let registers = (0..self.word_count(ty)?).map(|_| self.code.register()).collect();
            Pointer { ty: ty.clone(), place: Place::Registers(vec![(TRUE, registers)]) }
        };
        let value = match initializer {
            Some(initializer) => self.data(initializer)?,
            None => vec![Operand::ZERO; self.word_count(ty)?],
        };
        self.store(&pointer, &value)?;
        Ok(pointer)
    }

    /// Where member `index` of a structure lies among the structure's words.
    pub fn member_words(&self, ty: &TypeInner, index: usize) -> Result<std::ops::Range<usize>> {
        let mut range = 0..0;
        for (member, _) in &layout::members(self.module, ty)[..=index] {
            range = range.end..range.end + self.word_count(member)?;
        }
        Ok(range)
    }

    pub fn member(&mut self, whole: Pointer, index: usize) -> Result<Pointer> {
        let (ty, offset) = layout::members(self.module, &whole.ty)[index];
        let place = match whole.place {
            Place::Memory(address) => Place::Memory(advanced(address, offset)),
            Place::Registers(mut candidates) => {
                let words = self.member_words(&whole.ty, index)?;
                for (_, registers) in &mut candidates {
                    *registers = registers[words.clone()].into();
                }
                Place::Registers(candidates)
            }
        };
        Ok(Pointer { ty: ty.clone(), place })
    }

    /// An index past a fixed size is clamped, which keeps it out of the next variable. The device
    /// bounds the others.
    pub fn element(&mut self, whole: Place, array: Elements, index: Operand) -> Result<Pointer> {
        let index = match array.count {
            Some(count) => self.code.alu(Alu::MinUnsigned, &[index, Literal(count - 1)]),
            None => index,
        };
        let place = match (whole, index) {
            (Place::Memory(address), Literal(index)) => {
                Place::Memory(advanced(address, index.saturating_mul(array.stride)))
            }
            (Place::Memory(address), _) => {
                let base = self.code.alu(Alu::Index, &[index, Literal(array.stride), address.base]);
                Place::Memory(Address { base, ..address })
            }
            (Place::Registers(candidates), _) => {
                let words = self.word_count(&array.element)?;
                let mut narrowed = Vec::new();
                for (condition, registers) in candidates {
                    for (position, element) in (0..).zip(registers.chunks(words)) {
                        let is_here = self.code.alu(Alu::Equal, &[index, Literal(position)]);
                        let both = self.code.alu(Alu::Select, &[is_here, condition, Operand::ZERO]);
                        if both != Operand::ZERO {
                            narrowed.push((both, element.to_vec()));
                        }
                    }
                }
                Place::Registers(narrowed)
            }
        };
        Ok(Pointer { ty: array.element, place })
    }

    fn addresses(&self, start: Address, ty: &TypeInner) -> Result<Vec<Address>> {
        self.word_count(ty)?;
        let scalars = layout::scalars(self.module, ty).into_iter();
        Ok(scalars.map(|(offset, _)| advanced(start, offset)).collect())
    }

    pub fn load(&mut self, pointer: &Pointer) -> Result<Words> {
        let mut value = Words::new();
        match &pointer.place {
            Place::Memory(start) => {
                for address in self.addresses(*start, &pointer.ty)? {
                    value.push(
                        self.code.define(|destination| Instruction::Load { destination, address }),
                    );
                }
            }
            Place::Registers(candidates) => {
                for (condition, registers) in candidates {
                    let words = registers.iter().map(|&word| self.code.copy(word)).collect();
                    value = self.choose(*condition, words, value);
                }
            }
        }
        Ok(value)
    }

    /// `candidate` where `condition` holds, or where there is no `other` yet.
    pub fn choose(&mut self, condition: Operand, candidate: Words, other: Words) -> Words {
        if other.is_empty() {
            return candidate;
        }
        self.each(Alu::Select, &[&[condition], &candidate, &other])
    }

    pub fn store(&mut self, pointer: &Pointer, value: &[Operand]) -> Result<()> {
        match &pointer.place {
            Place::Memory(start) => {
                for (address, &value) in self.addresses(*start, &pointer.ty)?.into_iter().zip(value)
                {
                    self.code.push(Instruction::Store { address, value });
                }
            }
            Place::Registers(candidates) => {
                for (condition, registers) in candidates {
                    for (&register, &word) in registers.iter().zip(value) {
                        let old = Operand::Register(register);
                        let new = self.code.alu(Alu::Select, &[*condition, word, old]);
                        self.code.assign(register, new);
                    }
                }
            }
        }
        Ok(())
    }

    pub fn array_length(&mut self, pointer: &Pointer) -> Result<Operand> {
        let (Place::Memory(address), Some((offset, array))) =
            (&pointer.place, layout::runtime_array(self.module, &pointer.ty))
        else {
            return self.unsupported("the length of this array");
        };
        let (space, start) = (address.space, Literal(address.offset + offset));
        let mut bytes = self.code.define(|destination| Instruction::Size { destination, space });
        if start != Operand::ZERO {
            let end = self.code.alu(Alu::MaxUnsigned, &[bytes, start]);
            bytes = self.code.alu(Alu::Subtract, &[end, start]);
        }
        Ok(self.code.alu(Alu::DivideUnsigned, &[bytes, Literal(array.stride)]))
    }
}
