//! Statements: control flow, stores, atomics and barriers.

use gpu_isa::Operand::Literal;
use gpu_isa::{Alu, Atomic, Instruction, Operand};
use naga::{
    AtomicFunction, Block, Expression, Handle, ScalarKind, Statement, SwitchCase, SwitchValue,
};

use super::memory::Place;
use super::{Lowerer, Result, Value, Words};
use crate::builder::Label;

impl<'a> Lowerer<'a> {
    pub fn block(&mut self, block: &'a Block) -> Result<()> {
        for (statement, &span) in block.span_iter() {
            self.locate(span);
            self.check_size()?;
            self.statement(statement)?;
        }
        Ok(())
    }

    /// Lowers a block, and then gives the line back to the statement that holds it.
    fn nested(&mut self, block: &'a Block) -> Result<()> {
        let span = self.span;
        self.block(block)?;
        self.locate(span);
        Ok(())
    }

    fn statement(&mut self, statement: &'a Statement) -> Result<()> {
        match *statement {
            Statement::Emit(ref expressions) => {
                for handle in expressions.clone() {
                    self.locate(self.frame.expressions.get_span(handle));
                    self.value(handle)?;
                }
            }
            Statement::Block(ref block) => self.block(block)?,
            Statement::If { condition, ref accept, ref reject } => {
                let (otherwise, end) = (self.code.label(), self.code.label());
                let condition = self.scalar(condition)?;
                self.code.branch(condition, false, otherwise);
                self.nested(accept)?;
                self.code.jump(end);
                self.code.place(otherwise);
                self.nested(reject)?;
                self.code.place(end);
            }
            Statement::Switch { selector, ref cases } => self.switch(selector, cases)?,
            Statement::Loop { ref body, ref continuing, break_if } => {
                self.repeat(body, continuing, break_if)?;
            }
            Statement::Break => self.leave(self.frame.on_break),
            Statement::Continue => self.leave(self.frame.on_continue),
            Statement::Return { value } => {
                let words = value.map(|value| self.data(value)).transpose()?.unwrap_or_default();
                for (&register, word) in self.frame.result.iter().zip(words) {
                    self.code.assign(register, word);
                }
                self.leave(self.frame.on_return);
            }
            Statement::ControlBarrier(_) => self.code.push(Instruction::Barrier),
            // Every access is visible to every lane as soon as it is made.
            Statement::MemoryBarrier(_) => {}
            Statement::Store { pointer, value } => {
                let (pointer, value) = (self.pointer(pointer)?, self.data(value)?);
                self.store(&pointer, &value)?;
            }
            Statement::Atomic { pointer, fun, value, result } => {
                let old = self.atomic(pointer, fun, value)?;
                self.set_result(result, old);
            }
            Statement::WorkGroupUniformLoad { pointer, result } => {
                let pointer = self.pointer(pointer)?;
                self.code.push(Instruction::Barrier);
                let value = self.load(&pointer)?;
                self.code.push(Instruction::Barrier);
                self.set_result(Some(result), value);
            }
            Statement::Call { function, ref arguments, result } => {
                let arguments =
                    arguments.iter().map(|&it| self.value(it)).collect::<Result<_>>()?;
                let (callee, info) =
                    (&self.module.functions[function], &self.shader.info[function]);
                let value = self.call(callee, info, arguments)?;
                self.set_result(result, value);
            }
            _ => return self.unsupported("this statement"),
        }
        Ok(())
    }

    fn set_result(&mut self, result: Option<Handle<Expression>>, value: Words) {
        self.frame.values.extend(result.map(|result| (result, Value::Data(value))));
    }

    fn leave(&mut self, to: Option<Label>) {
        self.code.jump(to.expect("naga allows it only inside what it leaves"));
    }

    fn repeat(
        &mut self,
        body: &'a Block,
        continuing: &'a Block,
        break_if: Option<Handle<Expression>>,
    ) -> Result<()> {
        let [start, next_round, end] = [(); 3].map(|()| self.code.label());
        let outer = (self.frame.on_break.replace(end), self.frame.on_continue.replace(next_round));
        self.code.place(start);
        self.nested(body)?;
        self.code.place(next_round);
        self.nested(continuing)?;
        let is_done = break_if.map_or(Ok(Operand::ZERO), |condition| self.scalar(condition))?;
        self.code.branch(is_done, false, start);
        self.code.place(end);
        (self.frame.on_break, self.frame.on_continue) = outer;
        Ok(())
    }

    fn switch(&mut self, selector: Handle<Expression>, cases: &'a [SwitchCase]) -> Result<()> {
        let selector = self.scalar(selector)?;
        let labels: Vec<_> = cases.iter().map(|_| self.code.label()).collect();
        let end = self.code.label();
        let mut default = end;
        for (case, &label) in cases.iter().zip(&labels) {
            let value = match case.value {
                SwitchValue::I32(value) => value.cast_unsigned(),
                SwitchValue::U32(value) => value,
                SwitchValue::Default => {
                    default = label;
                    continue;
                }
            };
            let matches = self.code.alu(Alu::Equal, &[selector, Literal(value)]);
            self.code.branch(matches, true, label);
        }
        self.code.jump(default);

        let outer = self.frame.on_break.replace(end);
        for (case, label) in cases.iter().zip(labels) {
            self.code.place(label);
            self.nested(&case.body)?;
            if !case.fall_through {
                self.code.jump(end);
            }
        }
        self.code.place(end);
        self.frame.on_break = outer;
        Ok(())
    }

    /// Returns the old value, and for a compare-exchange also whether it was replaced.
    fn atomic(
        &mut self,
        pointer: Handle<Expression>,
        function: AtomicFunction,
        value: Handle<Expression>,
    ) -> Result<Words> {
        let Place::Memory(address) = self.pointer(pointer)?.place else {
            return self.unsupported("atomics on a private variable");
        };
        let is_signed = self.kind(value) == ScalarKind::Sint;
        let (value, destination) = (self.scalar(value)?, self.code.register());
        let mut expected = None;
        let operation = match function {
            AtomicFunction::Add => Atomic::Add,
            AtomicFunction::Subtract => Atomic::Subtract,
            AtomicFunction::And => Atomic::And,
            AtomicFunction::InclusiveOr => Atomic::Or,
            AtomicFunction::ExclusiveOr => Atomic::Xor,
            AtomicFunction::Min if is_signed => Atomic::MinSigned,
            AtomicFunction::Min => Atomic::MinUnsigned,
            AtomicFunction::Max if is_signed => Atomic::MaxSigned,
            AtomicFunction::Max => Atomic::MaxUnsigned,
            AtomicFunction::Exchange { compare: None } => Atomic::Exchange,
            AtomicFunction::Exchange { compare: Some(compare) } => {
                let compare = *expected.insert(self.scalar(compare)?);
                self.code.assign(destination, compare);
                Atomic::CompareExchange
            }
        };
        self.code.push(Instruction::Atomic { operation, destination, address, value });
        let old = Operand::Register(destination);
        let exchanged = expected.map(|expected| self.code.alu(Alu::Equal, &[old, expected]));
        Ok([old].into_iter().chain(exchanged).collect())
    }
}
