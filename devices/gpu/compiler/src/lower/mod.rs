//! Lowers naga's tree to a list of instructions: the entry point, its variables and its calls.
//!
//! Code is laid out in the order of the source. The GPU runs a wave's lowest PC first, so lanes
//! that part at an `if` or a `break` meet again just after the construct.

mod arithmetic;
mod expression;
mod math;
mod memory;
mod statement;

use std::collections::HashMap;

use gpu_isa::Operand::Literal;
use gpu_isa::{Alu, Instruction, MAX_INSTRUCTIONS, Operand, Register, Special};
use naga::valid::FunctionInfo;
use naga::{
    AddressSpace, Arena, BuiltIn, Expression, Function, GlobalVariable, Handle, LocalVariable,
    Module, ScalarKind, Span, StorageAccess, Type, TypeInner,
};

use self::memory::Pointer;
use crate::builder::{Builder, Label, Step};
use crate::front::Shader;
use crate::{Binding, Error, layout};

/// Inlining can make a short shader huge. This bounds the instructions before they are optimised,
/// and also the statements visited.
const MAX_WORK: usize = 4 * MAX_INSTRUCTIONS;

type Result<T> = std::result::Result<T, Error>;

/// The scalars of a value, in order.
type Words = Vec<Operand>;

pub struct Program {
    pub code: Vec<Step>,
    pub bindings: Vec<Binding>,
    pub shared_bytes: u32,
    pub private_bytes: u32,
}

#[derive(Clone)]
enum Value {
    Data(Words),
    Pointer(Pointer),
}

/// One inlined call, or the module's constant expressions.
struct Frame<'a> {
    expressions: &'a Arena<Expression>,
    /// `None` for the module's constants.
    info: Option<&'a FunctionInfo>,
    values: HashMap<Handle<Expression>, Value>,
    arguments: Vec<Value>,
    locals: HashMap<Handle<LocalVariable>, Pointer>,
    result: Vec<Register>,
    on_return: Option<Label>,
    on_break: Option<Label>,
    on_continue: Option<Label>,
}

impl<'a> Frame<'a> {
    fn new(expressions: &'a Arena<Expression>, info: Option<&'a FunctionInfo>) -> Self {
        Self {
            expressions,
            info,
            values: HashMap::new(),
            arguments: Vec::new(),
            locals: HashMap::new(),
            result: Vec::new(),
            on_return: None,
            on_break: None,
            on_continue: None,
        }
    }
}

struct Lowerer<'a> {
    shader: &'a Shader,
    module: &'a Module,
    code: Builder,
    frame: Frame<'a>,
    globals: HashMap<Handle<GlobalVariable>, Pointer>,
    bindings: Vec<Binding>,
    shared_bytes: u32,
    /// The private memory in use by the calls under way, and the most that has been.
    private_top: u32,
    private_bytes: u32,
    /// What is being lowered.
    span: Span,
    work: usize,
}

pub fn lower(shader: &Shader) -> Result<Program> {
    let mut lowerer = Lowerer {
        shader,
        module: &shader.module,
        code: Builder::default(),
        frame: Frame::new(&shader.module.global_expressions, None),
        globals: HashMap::new(),
        bindings: Vec::new(),
        shared_bytes: 0,
        private_top: 0,
        private_bytes: 0,
        span: Span::UNDEFINED,
        work: 0,
    };
    lowerer.entry_point()?;
    let Lowerer { code, bindings, shared_bytes, private_bytes, .. } = lowerer;
    Ok(Program { code: code.finish(), bindings, shared_bytes, private_bytes })
}

impl<'a> Lowerer<'a> {
    fn error(&self, message: impl ToString) -> Error {
        self.shader.source.error(message, self.span)
    }

    fn unsupported<T>(&self, what: &str) -> Result<T> {
        Err(self.error(format!("the GPU does not support {what}")))
    }

    /// Blames `span` for the instructions and the errors that follow.
    fn locate(&mut self, span: Span) {
        if let Some(line) = self.shader.source.line(span) {
            (self.span, self.code.line) = (span, line);
        }
    }

    fn check_size(&mut self) -> Result<()> {
        self.work += 1;
        if self.work.max(self.code.instructions()) > MAX_WORK {
            return Err(self.error("the kernel is too large once its calls are inlined"));
        }
        Ok(())
    }

    fn inner(&self, ty: Handle<Type>) -> &'a TypeInner {
        &self.module.types[ty].inner
    }

    fn entry_point(&mut self) -> Result<()> {
        let (function, info) = (&self.shader.entry_point().function, self.shader.entry_info());
        for (handle, global) in self.module.global_variables.iter() {
            if !info[handle].is_empty() {
                self.locate(self.module.global_variables.get_span(handle));
                let pointer = self.global(global)?;
                self.globals.insert(handle, pointer);
            }
        }
        self.locate(self.shader.entry_span());
        let mut arguments = Vec::new();
        for (index, argument) in function.arguments.iter().enumerate() {
            let mut expressions = function.expressions.iter();
            let this = Expression::FunctionArgument(index as u32);
            if let Some((handle, _)) = expressions.find(|&(_, other)| *other == this) {
                self.locate(function.expressions.get_span(handle));
            }
            arguments.push(Value::Data(self.input(argument.ty, argument.binding.as_ref())?));
        }
        self.call(function, info, arguments)?;
        self.code.push(Instruction::Exit);
        Ok(())
    }

    fn global(&mut self, global: &GlobalVariable) -> Result<Pointer> {
        let ty = self.inner(global.ty);
        match global.space {
            AddressSpace::Uniform => self.bind_buffer(global, false),
            AddressSpace::Storage { access } => {
                self.bind_buffer(global, access.contains(StorageAccess::STORE))
            }
            AddressSpace::WorkGroup => self.shared_variable(ty),
            AddressSpace::Private => self.private_variable(ty, global.init),
            _ => self.unsupported("textures, samplers or immediate data"),
        }
    }

    /// The value of an argument of the entry point.
    fn input(&mut self, ty: Handle<Type>, binding: Option<&naga::Binding>) -> Result<Words> {
        match (binding, self.inner(ty)) {
            (Some(&naga::Binding::BuiltIn(built_in)), _) => self.built_in(built_in),
            (None, TypeInner::Struct { members, .. }) => {
                let members = members.iter().map(|it| self.input(it.ty, it.binding.as_ref()));
                Ok(members.collect::<Result<Vec<_>>>()?.concat())
            }
            _ => self.unsupported("inputs other than built-in values"),
        }
    }

    fn built_in(&mut self, built_in: BuiltIn) -> Result<Words> {
        let size = self.shader.entry_point().workgroup_size.map(Literal);
        let mut special =
            |value| self.code.define(|destination| Instruction::Special { destination, value });
        let mut vector = |value: fn(u8) -> Special| [0, 1, 2].map(|axis| special(value(axis)));
        Ok(match built_in {
            BuiltIn::LocalInvocationId => vector(Special::LocalId).into(),
            BuiltIn::WorkGroupId => vector(Special::GroupId).into(),
            BuiltIn::NumWorkGroups => vector(Special::GroupCount).into(),
            BuiltIn::WorkGroupSize => size.into(),
            BuiltIn::LocalInvocationIndex => vec![special(Special::LocalIndex)],
            BuiltIn::GlobalInvocationId => {
                let (group, local) = (vector(Special::GroupId), vector(Special::LocalId));
                self.each(Alu::Index, &[&group, &size, &local])
            }
            other => return self.unsupported(&format!("the built-in value {other:?}")),
        })
    }

    /// Inlines a call, and returns its result.
    fn call(
        &mut self,
        function: &'a Function,
        info: &'a FunctionInfo,
        arguments: Vec<Value>,
    ) -> Result<Words> {
        let (call_site, private_top) = (self.span, self.private_top);
        let mut frame = Frame::new(&function.expressions, Some(info));
        let end = self.code.label();
        (frame.arguments, frame.on_return) = (arguments, Some(end));
        if let Some(result) = &function.result {
            let words = self.word_count(self.inner(result.ty))?;
            frame.result = (0..words).map(|_| self.code.register()).collect();
        }
        let caller = std::mem::replace(&mut self.frame, frame);

        for (handle, local) in function.local_variables.iter() {
            self.locate(function.local_variables.get_span(handle));
            let pointer = self.private_variable(self.inner(local.ty), local.init)?;
            self.frame.locals.insert(handle, pointer);
        }
        self.block(&function.body)?;
        self.code.place(end);

        let callee = std::mem::replace(&mut self.frame, caller);
        self.private_top = private_top;
        self.locate(call_site);
        Ok(callee.result.into_iter().map(Operand::Register).collect())
    }

    fn check_width(&self, ty: &TypeInner) -> Result<()> {
        let is_odd = |part: &TypeInner| {
            part.scalar().is_some_and(|it| it.kind != ScalarKind::Bool && it.width != 4)
        };
        if layout::contains(self.module, ty, &is_odd) {
            return self.unsupported("numbers that are not 32 bits wide");
        }
        Ok(())
    }

    /// The scalars in a value of type `ty`, if it is small enough to be handled whole.
    fn word_count(&self, ty: &TypeInner) -> Result<usize> {
        const MAX_VALUE_BYTES: u32 = 16 << 10;
        self.check_width(ty)?;
        if layout::size(self.module, ty) > MAX_VALUE_BYTES {
            return Err(self.error("this value is too large to copy whole; use its elements"));
        }
        Ok(layout::scalars(self.module, ty).len())
    }
}
