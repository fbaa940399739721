//! The built-in functions, by their definitions in the WGSL specification.

use gpu_isa::Alu::{self, *};
use gpu_isa::Operand::{self, Literal};
use naga::{Expression, Handle, MathFunction as Math, ScalarKind, TypeInner};

use super::arithmetic::{SIGN_BIT, by_kind, matrix_row};
use super::{Lowerer, Result, Words};
use crate::builder::float;

const ZERO: &[Operand] = &[Literal(0)];
const ONE: &[Operand] = &[Literal(1.0_f32.to_bits())];
const ALL_ONES: &[Operand] = &[Literal(u32::MAX)];
const WORD_BITS: &[Operand] = &[Literal(32)];

/// The instruction that computes `function`, if one does.
fn instruction(function: Math, kind: ScalarKind) -> Option<Alu> {
    Some(match function {
        Math::Min => by_kind(kind, [MinUnsigned, MinSigned, MinFloat]),
        Math::Max => by_kind(kind, [MaxUnsigned, MaxSigned, MaxFloat]),
        Math::Sin => Sin,
        Math::Cos => Cos,
        Math::Tan => Tan,
        Math::Asin => Asin,
        Math::Acos => Acos,
        Math::Atan2 => Atan2,
        Math::Sinh => Sinh,
        Math::Cosh => Cosh,
        Math::Tanh => Tanh,
        Math::Asinh => Asinh,
        Math::Acosh => Acosh,
        Math::Atanh => Atanh,
        Math::Ceil => Ceiling,
        Math::Floor => Floor,
        Math::Round => Round,
        Math::Trunc => Truncate,
        Math::Exp => Exp,
        Math::Exp2 => Exp2,
        Math::Log => Log,
        Math::Log2 => Log2,
        Math::Pow => Power,
        Math::Sqrt => SquareRoot,
        Math::Fma => MultiplyAdd,
        Math::CountOneBits => CountOnes,
        Math::CountLeadingZeros => LeadingZeros,
        Math::CountTrailingZeros => TrailingZeros,
        Math::ReverseBits => ReverseBits,
        _ => return None,
    })
}

/// Evaluates a formula such as `AddFloat(a, (MultiplyFloat(b, c)))` component by component.
/// An inner operation stands in parentheses.
macro_rules! formula {
    ($lowerer:ident: ($($inner:tt)*)) => { formula!($lowerer: $($inner)*) };
    ($lowerer:ident: $operation:ident($($source:tt),*)) => {{
        let sources = [$(formula!($lowerer: $source)),*];
        $lowerer.each($operation, &sources.each_ref().map(Vec::as_slice))
    }};
    ($lowerer:ident: $value:expr) => { $value.to_vec() };
}

impl Lowerer<'_> {
    pub fn math(
        &mut self,
        function: Math,
        first: Handle<Expression>,
        others: [Option<Handle<Expression>>; 3],
    ) -> Result<Words> {
        let kind = self.kind(first);
        let mut arguments: [Words; 4] = Default::default();
        for (words, handle) in arguments.iter_mut().zip([Some(first)].iter().chain(&others)) {
            *words = handle.map(|handle| self.data(handle)).transpose()?.unwrap_or_default();
        }
        let arguments = arguments.each_ref().map(Vec::as_slice);
        if let Some(operation) = instruction(function, kind) {
            return Ok(self.each(operation, &arguments[..operation.arity()]));
        }
        if let (Math::Transpose, &TypeInner::Matrix { rows, .. }) = (function, self.type_of(first))
        {
            let rows = rows as usize;
            return Ok((0..rows).flat_map(|row| matrix_row(arguments[0], rows, row)).collect());
        }
        self.numeric(function, kind, arguments)
            .or_else(|| self.geometric(function, kind, arguments))
            .or_else(|| self.bitwise(function, kind, arguments))
            .ok_or_else(|| {
                self.error(format!("the GPU does not support the function {function:?}"))
            })
    }

    fn numeric(&mut self, function: Math, kind: ScalarKind, x: [&[Operand]; 4]) -> Option<Words> {
        let [a, b, c, _] = x;
        let min = by_kind(kind, [MinUnsigned, MinSigned, MinFloat]);
        let max = by_kind(kind, [MaxUnsigned, MaxSigned, MaxFloat]);
        Some(match (function, kind) {
            (Math::Abs, ScalarKind::Float) => formula!(self: And(a, [Literal(!SIGN_BIT)])),
            (Math::Abs, ScalarKind::Sint) => formula!(self: max(a, (Subtract(ZERO, a)))),
            (Math::Abs, _) => a.into(),
            (Math::Sign, ScalarKind::Float) => {
                formula!(self: SignedToFloat((Subtract((LessFloat(ZERO, a)), (LessFloat(a, ZERO))))))
            }
            (Math::Sign, _) => formula!(self: min((max(a, ALL_ONES)), [Literal(1)])),
            (Math::Clamp, _) => formula!(self: min((max(a, b)), c)),
            (Math::Saturate, _) => formula!(self: min((max(a, ZERO)), ONE)),
            (Math::Atan, _) => formula!(self: Atan2(a, ONE)),
            (Math::Radians, _) => formula!(self: MultiplyFloat(a, [float(1.0_f32.to_radians())])),
            (Math::Degrees, _) => formula!(self: MultiplyFloat(a, [float(1.0_f32.to_degrees())])),
            (Math::Fract, _) => formula!(self: SubtractFloat(a, (Floor(a)))),
            (Math::Modf, _) => {
                let whole = formula!(self: Truncate(a));
                [formula!(self: SubtractFloat(a, whole)), whole].concat()
            }
            (Math::Ldexp, _) => formula!(self: MultiplyFloat(a, (Exp2((SignedToFloat(b)))))),
            (Math::InverseSqrt, _) => formula!(self: DivideFloat(ONE, (SquareRoot(a)))),
            (Math::Step, _) => formula!(self: UnsignedToFloat((LessEqualFloat(a, b)))),
            (Math::Mix, _) => {
                let from_a = formula!(self: MultiplyFloat(a, (SubtractFloat(ONE, c))));
                formula!(self: AddFloat(from_a, (MultiplyFloat(b, c))))
            }
            (Math::SmoothStep, _) => {
                let t = formula!(self: DivideFloat((SubtractFloat(c, a)), (SubtractFloat(b, a))));
                let t = formula!(self: min((max(t, ZERO)), ONE));
                let slope = formula!(self: SubtractFloat([float(3.0)], (AddFloat(t, t))));
                formula!(self: MultiplyFloat((MultiplyFloat(t, t)), slope))
            }
            _ => return None,
        })
    }

    fn geometric(&mut self, function: Math, kind: ScalarKind, x: [&[Operand]; 4]) -> Option<Words> {
        let [a, b, c, _] = x;
        Some(match function {
            Math::Dot => vec![self.dot(kind, a, b)],
            Math::Length => self.length(a),
            Math::Distance => {
                let difference = formula!(self: SubtractFloat(a, b));
                self.length(&difference)
            }
            Math::Normalize => formula!(self: DivideFloat(a, (self.length(a)))),
            Math::Cross => {
                let [a1, b1] = [a, b].map(|v| [v[1], v[2], v[0]]);
                let [a2, b2] = [a, b].map(|v| [v[2], v[0], v[1]]);
                formula!(self: SubtractFloat((MultiplyFloat(a1, b2)), (MultiplyFloat(a2, b1))))
            }
            Math::Reflect => {
                let along = [self.dot(kind, b, a)];
                formula!(self: SubtractFloat(a, (MultiplyFloat((AddFloat(along, along)), b))))
            }
            Math::FaceForward => {
                let along = [self.dot(kind, b, c)];
                formula!(self: Select((LessFloat(along, ZERO)), a, (Xor(a, [Literal(SIGN_BIT)]))))
            }
            Math::Determinant => vec![self.determinant(a)],
            _ => return None,
        })
    }

    fn length(&mut self, vector: &[Operand]) -> Words {
        let square = [self.dot(ScalarKind::Float, vector, vector)];
        formula!(self: SquareRoot(square))
    }

    /// Expands along the first column.
    fn determinant(&mut self, matrix: &[Operand]) -> Operand {
        let size = matrix.len().isqrt();
        if size == 1 {
            return matrix[0];
        }
        let mut total = float(0.0);
        for row in 0..size {
            let kept = (size..matrix.len()).filter(|index| index % size != row);
            let minor = self.determinant(&kept.map(|index| matrix[index]).collect::<Words>());
            let term = self.code.alu(MultiplyFloat, &[matrix[row], minor]);
            total = self.code.alu([AddFloat, SubtractFloat][row % 2], &[total, term]);
        }
        total
    }

    fn bitwise(&mut self, function: Math, kind: ScalarKind, x: [&[Operand]; 4]) -> Option<Words> {
        let [a, b, c, d] = x;
        let shift_right = by_kind(kind, [ShiftRightUnsigned, ShiftRightSigned, ShiftRightUnsigned]);
        let top_bit = [Literal(31)];
        Some(match function {
            Math::FirstTrailingBit => formula!(self: Select(a, (TrailingZeros(a)), ALL_ONES)),
            Math::FirstLeadingBit if kind == ScalarKind::Sint => {
                let unlike_sign = formula!(self: Xor(a, (shift_right(a, top_bit))));
                formula!(self: Subtract(top_bit, (LeadingZeros(unlike_sign))))
            }
            Math::FirstLeadingBit => formula!(self: Subtract(top_bit, (LeadingZeros(a)))),
            Math::ExtractBits => {
                let (offset, count, spare) = self.bit_field(b, c);
                let at_top = formula!(self: ShiftLeft(a, (Subtract(spare, offset))));
                formula!(self: Select(count, (shift_right(at_top, spare)), ZERO))
            }
            Math::InsertBits => {
                let (offset, count, spare) = self.bit_field(c, d);
                let ones =
                    formula!(self: Select(count, (ShiftRightUnsigned(ALL_ONES, spare)), ZERO));
                let changes = formula!(self: Xor(a, (ShiftLeft(b, offset))));
                formula!(self: Xor(a, (And(changes, (ShiftLeft(ones, offset))))))
            }
            _ => return None,
        })
    }

    /// A field's offset and width, both cut to fit a word, and the bits that it leaves.
    fn bit_field(&mut self, offset: &[Operand], count: &[Operand]) -> (Words, Words, Words) {
        let offset = formula!(self: MinUnsigned(offset, WORD_BITS));
        let count = formula!(self: MinUnsigned(count, (Subtract(WORD_BITS, offset))));
        let spare = formula!(self: Subtract(WORD_BITS, count));
        (offset, count, spare)
    }
}
