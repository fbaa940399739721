//! Collects instructions, over as many registers as they like, and folds constants on the way.

use gpu_isa::Operand::Literal;
use gpu_isa::{Alu, Instruction, Operand, Register};

/// An instruction and its line.
#[derive(Clone, Copy)]
pub struct Step {
    pub instruction: Instruction,
    pub line: u32,
}

/// A place in the code, which may be jumped to before it is known.
#[derive(Clone, Copy)]
pub struct Label(u32);

#[derive(Default)]
pub struct Builder {
    code: Vec<Step>,
    /// The index of the instruction at each label.
    labels: Vec<u32>,
    registers: Register,
    /// The line that new instructions get.
    pub line: u32,
}

pub fn float(value: f32) -> Operand {
    Literal(value.to_bits())
}

impl Builder {
    pub fn instructions(&self) -> usize {
        self.code.len()
    }

    pub fn register(&mut self) -> Register {
        self.registers += 1;
        self.registers - 1
    }

    pub fn push(&mut self, instruction: Instruction) {
        self.code.push(Step { instruction, line: self.line });
    }

    /// Adds an instruction that writes a new register.
    pub fn define(&mut self, instruction: impl FnOnce(Register) -> Instruction) -> Operand {
        let destination = self.register();
        self.push(instruction(destination));
        Operand::Register(destination)
    }

    /// Computes a value. It may turn out to be a literal, or one of the sources.
    pub fn alu(&mut self, operation: Alu, given: &[Operand]) -> Operand {
        let mut sources = [Operand::ZERO; 3];
        sources[..given.len()].copy_from_slice(given);
        match (operation, sources) {
            (_, [Literal(a), Literal(b), Literal(c)]) => Literal(operation.evaluate([a, b, c])),
            (Alu::Select, [Operand::ZERO, _, value] | [Literal(_), value, _])
            | (Alu::Add, [Operand::ZERO, value, _] | [value, Operand::ZERO, _])
            | (Alu::Multiply, [Literal(1), value, _] | [value, Literal(1), _]) => value,
            _ => self.define(|destination| Instruction::Alu { operation, destination, sources }),
        }
    }

    /// Writes a register that may be written elsewhere too.
    pub fn assign(&mut self, destination: Register, value: Operand) {
        let sources = [value, Operand::ZERO, Operand::ZERO];
        self.push(Instruction::Alu { operation: Alu::Move, destination, sources });
    }

    /// The present value of such a register.
    pub fn copy(&mut self, variable: Register) -> Operand {
        self.alu(Alu::Move, &[Operand::Register(variable)])
    }

    pub fn label(&mut self) -> Label {
        self.labels.push(0);
        Label(self.labels.len() as u32 - 1)
    }

    /// Puts `label` at the next instruction.
    pub fn place(&mut self, label: Label) {
        self.labels[label.0 as usize] = self.code.len() as u32;
    }

    pub fn jump(&mut self, label: Label) {
        self.push(Instruction::Jump { target: label.0 });
    }

    pub fn branch(&mut self, condition: Operand, when: bool, label: Label) {
        match condition {
            Literal(value) if (value != 0) == when => self.jump(label),
            Literal(_) => {}
            _ => self.push(Instruction::Branch { condition, when, target: label.0 }),
        }
    }

    pub fn finish(mut self) -> Vec<Step> {
        for target in self.code.iter_mut().filter_map(|step| step.instruction.target_mut()) {
            *target = self.labels[*target as usize];
        }
        self.code
    }
}
