//! How a shader's types lie in memory and in registers.

use naga::proc::IndexableLength;
use naga::{Module, ScalarKind, TypeInner};

use crate::{Binding, WordType};

pub const WORD_BYTES: u32 = 4;

/// The parts of a vector, a matrix or an array.
pub struct Elements {
    pub element: TypeInner,
    /// `None` for a runtime-sized array.
    pub count: Option<u32>,
    pub stride: u32,
}

pub fn elements(module: &Module, ty: &TypeInner) -> Option<Elements> {
    let (element, count, stride) = match *ty {
        TypeInner::Vector { size, scalar } => {
            (TypeInner::Scalar(scalar), Some(size.into()), WORD_BYTES)
        }
        TypeInner::Matrix { columns, rows, scalar } => {
            let stride = u32::from(rows).next_power_of_two() * WORD_BYTES;
            (TypeInner::Vector { size: rows, scalar }, Some(columns.into()), stride)
        }
        TypeInner::Array { base, size, stride } => {
            // The size may be an override's value.
            let count = match size.resolve(module.to_ctx()) {
                Ok(IndexableLength::Known(count)) => Some(count),
                _ => None,
            };
            (module.types[base].inner.clone(), count, stride * widening(module, ty))
        }
        _ => return None,
    };
    Some(Elements { element, count, stride })
}

/// The type and the byte offset of each member of a structure.
pub fn members<'a>(module: &'a Module, ty: &TypeInner) -> Vec<(&'a TypeInner, u32)> {
    let TypeInner::Struct { members, .. } = ty else { return Vec::new() };
    let widening = widening(module, ty);
    members
        .iter()
        .map(|member| (&module.types[member.ty].inner, member.offset * widening))
        .collect()
}

pub fn size(module: &Module, ty: &TypeInner) -> u32 {
    ty.size(module.to_ctx()).saturating_mul(widening(module, ty))
}

/// naga gives a `bool` one byte, and the GPU addresses words. No buffer can hold a `bool`, so a
/// type that has one is simply spread out.
fn widening(module: &Module, ty: &TypeInner) -> u32 {
    let is_bool = |ty: &TypeInner| ty.scalar().is_some_and(|scalar| scalar.width == 1);
    if contains(module, ty, &is_bool) { WORD_BYTES } else { 1 }
}

/// Whether `ty` or any part of it passes `test`.
pub fn contains(module: &Module, ty: &TypeInner, test: &dyn Fn(&TypeInner) -> bool) -> bool {
    let inside = |part| contains(module, &module.types[part].inner, test);
    test(ty)
        || match ty {
            TypeInner::Array { base, .. } => inside(*base),
            TypeInner::Struct { members, .. } => members.iter().any(|member| inside(member.ty)),
            _ => false,
        }
}

/// The byte offset and the kind of each scalar, in the order in which a value holds them.
/// A runtime-sized array counts as empty.
pub fn scalars(module: &Module, ty: &TypeInner) -> Vec<(u32, ScalarKind)> {
    let moved = |part: &[(u32, ScalarKind)], by: u32| -> Vec<_> {
        part.iter().map(|&(offset, kind)| (offset + by, kind)).collect()
    };
    if let TypeInner::Scalar(scalar) | TypeInner::Atomic(scalar) = ty {
        vec![(0, scalar.kind)]
    } else if let Some(Elements { element, count, stride }) = elements(module, ty) {
        let element = scalars(module, &element);
        (0..count.unwrap_or(0)).flat_map(|index| moved(&element, index * stride)).collect()
    } else {
        let members = members(module, ty).into_iter();
        members.flat_map(|(member, offset)| moved(&scalars(module, member), offset)).collect()
    }
}

/// The offset and the elements of the runtime-sized array that ends `ty`.
pub fn runtime_array(module: &Module, ty: &TypeInner) -> Option<(u32, Elements)> {
    let (last, offset) = members(module, ty).pop().unwrap_or((ty, 0));
    elements(module, last).filter(|elements| elements.count.is_none()).map(|array| (offset, array))
}

pub fn binding(module: &Module, ty: &TypeInner, name: String, is_writable: bool) -> Binding {
    let word_types = |ty: &TypeInner, bytes: u32| {
        let mut words = vec![WordType::Padding; (bytes / WORD_BYTES) as usize];
        for (offset, kind) in scalars(module, ty) {
            words[(offset / WORD_BYTES) as usize] = match kind {
                ScalarKind::Float => WordType::Float,
                ScalarKind::Sint => WordType::Signed,
                _ => WordType::Unsigned,
            };
        }
        words
    };
    let (head, element) = match runtime_array(module, ty) {
        Some((offset, array)) => (word_types(ty, offset), word_types(&array.element, array.stride)),
        None => (word_types(ty, size(module, ty)), Vec::new()),
    };
    Binding { name, is_writable, head, element }
}
