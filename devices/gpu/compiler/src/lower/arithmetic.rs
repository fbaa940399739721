//! Operators and conversions, on scalars, vectors and matrices.

use gpu_isa::Operand::Literal;
use gpu_isa::{Alu, Operand};
use naga::{
    BinaryOperator, Expression, Handle, RelationalFunction, ScalarKind, TypeInner, UnaryOperator,
};

use super::{Lowerer, Result, Words};
use crate::builder::float;

pub const SIGN_BIT: u32 = 1 << 31;

/// The form of an operation that suits `kind`.
pub fn by_kind(kind: ScalarKind, [unsigned, signed, float]: [Alu; 3]) -> Alu {
    match kind {
        ScalarKind::Float => float,
        ScalarKind::Sint => signed,
        _ => unsigned,
    }
}

/// Row `row` of a matrix with `rows` rows, whose words are in column order.
pub fn matrix_row(matrix: &[Operand], rows: usize, row: usize) -> Words {
    matrix.iter().skip(row).step_by(rows).copied().collect()
}

impl Lowerer<'_> {
    /// Applies `operation` component by component. A scalar source serves every component.
    pub fn each(&mut self, operation: Alu, sources: &[&[Operand]]) -> Words {
        let length = sources.iter().map(|source| source.len()).max().unwrap_or(0);
        let component = |index| {
            let sources: Words = sources.iter().map(|words| words[index % words.len()]).collect();
            self.code.alu(operation, &sources)
        };
        (0..length).map(component).collect()
    }

    pub fn reduce(&mut self, operation: Alu, words: Words) -> Operand {
        let total = words.into_iter().reduce(|a, b| self.code.alu(operation, &[a, b]));
        total.expect("no value is empty")
    }

    pub fn dot(&mut self, kind: ScalarKind, a: &[Operand], b: &[Operand]) -> Operand {
        let multiply = by_kind(kind, [Alu::Multiply, Alu::Multiply, Alu::MultiplyFloat]);
        let products = self.each(multiply, &[a, b]);
        self.reduce(by_kind(kind, [Alu::Add, Alu::Add, Alu::AddFloat]), products)
    }

    pub fn unary(&mut self, operator: UnaryOperator, operand: Handle<Expression>) -> Result<Words> {
        let value = self.data(operand)?;
        let flipped_bits = match operator {
            UnaryOperator::Negate if self.kind(operand) == ScalarKind::Float => SIGN_BIT,
            UnaryOperator::Negate => return Ok(self.each(Alu::Subtract, &[&[Literal(0)], &value])),
            UnaryOperator::LogicalNot => 1,
            UnaryOperator::BitwiseNot => u32::MAX,
        };
        Ok(self.each(Alu::Xor, &[&value, &[Literal(flipped_bits)]]))
    }

    pub fn binary(
        &mut self,
        operator: BinaryOperator,
        left: Handle<Expression>,
        right: Handle<Expression>,
    ) -> Result<Words> {
        use {Alu::*, BinaryOperator as Operator};
        let (mut a, mut b) = (self.data(left)?, self.data(right)?);
        if operator == Operator::Multiply
            && let Some(product) = self.matrix_product((left, &a), (right, &b))
        {
            return Ok(product);
        }
        if matches!(operator, Operator::Greater | Operator::GreaterEqual) {
            std::mem::swap(&mut a, &mut b);
        }
        let forms = match operator {
            Operator::Add => [Add, Add, AddFloat],
            Operator::Subtract => [Subtract, Subtract, SubtractFloat],
            Operator::Multiply => [Multiply, Multiply, MultiplyFloat],
            Operator::Divide => [DivideUnsigned, DivideSigned, DivideFloat],
            Operator::Modulo => [RemainderUnsigned, RemainderSigned, RemainderFloat],
            Operator::Equal => [Equal, Equal, EqualFloat],
            Operator::NotEqual => [NotEqual, NotEqual, NotEqualFloat],
            Operator::Less | Operator::Greater => [LessUnsigned, LessSigned, LessFloat],
            Operator::LessEqual | Operator::GreaterEqual => {
                [LessEqualUnsigned, LessEqualSigned, LessEqualFloat]
            }
            Operator::And | Operator::LogicalAnd => [And; 3],
            Operator::InclusiveOr | Operator::LogicalOr => [Or; 3],
            Operator::ExclusiveOr => [Xor; 3],
            Operator::ShiftLeft => [ShiftLeft; 3],
            Operator::ShiftRight => [ShiftRightUnsigned, ShiftRightSigned, ShiftRightUnsigned],
        };
        Ok(self.each(by_kind(self.kind(left), forms), &[&a, &b]))
    }

    /// The product, unless it is one that goes component by component.
    fn matrix_product(
        &mut self,
        (left, a): (Handle<Expression>, &[Operand]),
        (right, b): (Handle<Expression>, &[Operand]),
    ) -> Option<Words> {
        use TypeInner::{Matrix, Vector};
        let rows = match (self.type_of(left), self.type_of(right)) {
            (&Matrix { rows, .. }, Matrix { .. } | Vector { .. }) => rows as usize,
            (Vector { .. }, Matrix { .. }) => 1,
            _ => return None,
        };
        let mut product = Words::new();
        for column in b.chunks(a.len() / rows) {
            for row in 0..rows {
                product.push(self.dot(ScalarKind::Float, &matrix_row(a, rows, row), column));
            }
        }
        Some(product)
    }

    pub fn relational(
        &mut self,
        function: RelationalFunction,
        argument: Handle<Expression>,
    ) -> Result<Words> {
        let value = self.data(argument)?;
        Ok(match function {
            RelationalFunction::All => vec![self.reduce(Alu::And, value)],
            RelationalFunction::Any => vec![self.reduce(Alu::Or, value)],
            RelationalFunction::IsNan => self.each(Alu::NotEqualFloat, &[&value, &value]),
            RelationalFunction::IsInf => {
                let magnitude = self.each(Alu::And, &[&value, &[Literal(!SIGN_BIT)]]);
                self.each(Alu::Equal, &[&magnitude, &[float(f32::INFINITY)]])
            }
        })
    }

    pub fn convert(&mut self, operand: Handle<Expression>, to: ScalarKind) -> Result<Words> {
        use ScalarKind::{Bool, Float, Sint, Uint};
        let value = self.data(operand)?;
        Ok(match (self.kind(operand), to) {
            (Float, Bool) => self.each(Alu::NotEqualFloat, &[&value, &[float(0.0)]]),
            (Uint | Sint, Bool) => self.each(Alu::NotEqual, &[&value, &[Operand::ZERO]]),
            (Float, Uint) => self.each(Alu::FloatToUnsigned, &[&value]),
            (Float, Sint) => self.each(Alu::FloatToSigned, &[&value]),
            (Uint | Bool, Float) => self.each(Alu::UnsignedToFloat, &[&value]),
            (Sint, Float) => self.each(Alu::SignedToFloat, &[&value]),
            _ => value,
        })
    }
}
