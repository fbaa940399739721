//! Expressions: constants, composites and access to their parts.

use gpu_isa::Operand::Literal;
use gpu_isa::{Alu, Operand};
use naga::{Expression, Handle, ScalarKind, TypeInner};

use super::memory::Pointer;
use super::{Frame, Lowerer, Result, Value, Words};
use crate::layout;

impl<'a> Lowerer<'a> {
    pub fn type_of(&self, handle: Handle<Expression>) -> &'a TypeInner {
        let resolution = match self.frame.info {
            Some(info) => &info[handle].ty,
            None => &self.shader.info[handle],
        };
        resolution.inner_with(&self.module.types)
    }

    /// The kind of a scalar, or of the scalars in a vector or a matrix.
    pub fn kind(&self, handle: Handle<Expression>) -> ScalarKind {
        self.type_of(handle).scalar_kind().unwrap_or(ScalarKind::Uint)
    }

    /// An expression's value. It is computed the first time, which for all but constants and
    /// variables is at its `Emit` statement.
    pub fn value(&mut self, handle: Handle<Expression>) -> Result<Value> {
        if let Some(value) = self.frame.values.get(&handle) {
            return Ok(value.clone());
        }
        self.check_size()?;
        self.check_width(self.type_of(handle))?;
        let value = self.evaluate(&self.frame.expressions[handle])?;
        self.frame.values.insert(handle, value.clone());
        Ok(value)
    }

    pub fn data(&mut self, handle: Handle<Expression>) -> Result<Words> {
        match self.value(handle)? {
            Value::Data(words) => Ok(words),
            Value::Pointer(_) => self.unsupported("pointers as values"),
        }
    }

    pub fn scalar(&mut self, handle: Handle<Expression>) -> Result<Operand> {
        Ok(self.data(handle)?[0])
    }

    pub fn pointer(&mut self, handle: Handle<Expression>) -> Result<Pointer> {
        match self.value(handle)? {
            Value::Pointer(pointer) => Ok(pointer),
            Value::Data(_) => self.unsupported("values as pointers"),
        }
    }

    fn evaluate(&mut self, expression: &Expression) -> Result<Value> {
        Ok(Value::Data(match *expression {
            Expression::FunctionArgument(index) => {
                return Ok(self.frame.arguments[index as usize].clone());
            }
            Expression::LocalVariable(local) => {
                return Ok(Value::Pointer(self.frame.locals[&local].clone()));
            }
            Expression::GlobalVariable(global) => {
                // A shader may take a pointer into a variable that it then never uses.
                if !self.globals.contains_key(&global) {
                    let pointer = self.late_global(global)?;
                    self.globals.insert(global, pointer);
                }
                return Ok(Value::Pointer(self.globals[&global].clone()));
            }
            Expression::AccessIndex { base, index } => return self.access(base, Literal(index)),
            Expression::Access { base, index } => {
                let index = self.scalar(index)?;
                return self.access(base, index);
            }

            Expression::Literal(literal) => vec![Literal(match literal {
                naga::Literal::U32(value) => value,
                naga::Literal::I32(value) => value.cast_unsigned(),
                naga::Literal::F32(value) => value.to_bits(),
                naga::Literal::Bool(value) => value.into(),
                _ => return self.unsupported("this literal"),
            })],
            Expression::Constant(constant) => {
                let initializer = self.module.constants[constant].init;
                self.among_constants(|lowerer| lowerer.data(initializer))?
            }
            Expression::ZeroValue(ty) => vec![Operand::ZERO; self.word_count(self.inner(ty))?],
            Expression::Compose { ty, ref components } => {
                self.word_count(self.inner(ty))?;
                let components = components.iter().map(|&component| self.data(component));
                components.collect::<Result<Vec<_>>>()?.concat()
            }
            Expression::Splat { size, value } => vec![self.scalar(value)?; size as usize],
            Expression::Swizzle { size, vector, pattern } => {
                let vector = self.data(vector)?;
                pattern[..size as usize].iter().map(|&part| vector[part as usize]).collect()
            }
            Expression::Load { pointer } => {
                let pointer = self.pointer(pointer)?;
                self.load(&pointer)?
            }
            Expression::ArrayLength(pointer) => {
                let pointer = self.pointer(pointer)?;
                vec![self.array_length(&pointer)?]
            }

            Expression::Unary { op, expr } => self.unary(op, expr)?,
            Expression::Binary { op, left, right } => self.binary(op, left, right)?,
            Expression::Select { condition, accept, reject } => {
                let sources = [self.data(condition)?, self.data(accept)?, self.data(reject)?];
                self.each(Alu::Select, &sources.each_ref().map(Vec::as_slice))
            }
            Expression::Relational { fun, argument } => self.relational(fun, argument)?,
            Expression::Math { fun, arg, arg1, arg2, arg3 } => {
                self.math(fun, arg, [arg1, arg2, arg3])?
            }
            Expression::As { expr, target } => self.convert(expr, target.kind)?,
            Expression::Bitcast { expr, .. } => self.data(expr)?,
            _ => return self.unsupported("this expression"),
        }))
    }

    fn late_global(&mut self, global: Handle<naga::GlobalVariable>) -> Result<Pointer> {
        self.among_constants(|lowerer| lowerer.global(&lowerer.module.global_variables[global]))
    }

    /// Does `work` with the module's expressions in place of the function's.
    fn among_constants<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let constants = Frame::new(&self.module.global_expressions, None);
        let function = std::mem::replace(&mut self.frame, constants);
        let result = work(self);
        self.frame = function;
        result
    }

    fn access(&mut self, base: Handle<Expression>, index: Operand) -> Result<Value> {
        let whole = self.value(base)?;
        let ty = match &whole {
            Value::Pointer(pointer) => &pointer.ty,
            Value::Data(_) => self.type_of(base),
        };
        let is_structure = matches!(ty, TypeInner::Struct { .. });
        Ok(match (layout::elements(self.module, ty), whole, index) {
            (Some(array), Value::Pointer(pointer), _) => {
                Value::Pointer(self.element(pointer.place, array, index)?)
            }
            (Some(array), Value::Data(words), _) => {
                let mut chosen = Words::new();
                for (position, element) in (0..).zip(words.chunks(self.word_count(&array.element)?))
                {
                    let is_here = self.code.alu(Alu::Equal, &[index, Literal(position)]);
                    chosen = self.choose(is_here, element.into(), chosen);
                }
                Value::Data(chosen)
            }
            (None, Value::Pointer(pointer), Literal(member)) if is_structure => {
                Value::Pointer(self.member(pointer, member as usize)?)
            }
            (None, Value::Data(words), Literal(member)) if is_structure => {
                Value::Data(words[self.member_words(self.type_of(base), member as usize)?].into())
            }
            _ => return self.unsupported("indexing this type"),
        })
    }
}
