//! The `abi!` macro, which defines Rust items and describes them for the other renderings.

/// One module's items.
pub struct Section {
    /// `name` in `PV_NAME_CONSTANT` and `struct pv_name_structure`.
    pub name: &'static str,
    pub constants: &'static [Constant],
    pub structures: &'static [Structure],
}

pub struct Constant {
    pub name: &'static str,
    pub doc: &'static str,
    pub value: u64,
}

pub struct Structure {
    pub name: &'static str,
    pub doc: &'static str,
    pub size: usize,
    pub fields: &'static [Field],
}

pub struct Field {
    pub name: &'static str,
    pub doc: &'static str,
    pub shape: Shape,
}

/// A field's type.
pub enum Shape {
    /// By the name that Linux gives it, less the leading underscores.
    Integer(&'static str),
    Structure {
        section: &'static str,
        name: &'static str,
    },
    Array(&'static Shape, usize),
}

/// A type that a field may have.
pub trait Wire {
    const SHAPE: Shape;
}

macro_rules! integers {
    ($($rust:ty => $c:literal),*) => {
        $(impl Wire for $rust {
            const SHAPE: Shape = Shape::Integer($c);
        })*
    };
}

integers!(u8 => "u8", u16 => "u16", u32 => "u32", u64 => "u64", i32 => "s32", i64 => "s64");

impl<T: Wire, const N: usize> Wire for [T; N] {
    const SHAPE: Shape = Shape::Array(&T::SHAPE, N);
}

/// Defines a module's constants and structures. A structure with padding does not compile.
macro_rules! abi {
    (
        section $section:literal;
        constants {
            $($(#[doc = $constant_doc:literal])+ $constant:ident: $kind:ty = $value:expr;)*
        }
        $(
            $(#[doc = $doc:literal])+
            struct $name:ident {
                $($(#[doc = $field_doc:literal])+ $field:ident: $field_kind:ty,)+
            }
        )*
    ) => {
        $($(#[doc = $constant_doc])+ pub const $constant: $kind = $value;)*

        $(
            $(#[doc = $doc])+
            #[repr(C)]
            #[derive(Clone, Copy, Debug, PartialEq, Eq)]
            #[derive(zerocopy::FromBytes, zerocopy::IntoBytes)]
            #[derive(zerocopy::Immutable, zerocopy::KnownLayout)]
            pub struct $name {
                $($(#[doc = $field_doc])+ pub $field: $field_kind,)+
            }

            impl Default for $name {
                fn default() -> Self {
                    zerocopy::FromZeros::new_zeroed()
                }
            }

            impl $crate::define::Wire for $name {
                const SHAPE: $crate::define::Shape =
                    $crate::define::Shape::Structure { section: $section, name: stringify!($name) };
            }
        )*

        pub(crate) const SECTION: $crate::define::Section = $crate::define::Section {
            name: $section,
            constants: &[$($crate::define::Constant {
                name: stringify!($constant),
                doc: concat!($($constant_doc),+),
                value: $constant as u64,
            }),*],
            structures: &[$($crate::define::Structure {
                name: stringify!($name),
                doc: concat!($($doc),+),
                size: size_of::<$name>(),
                fields: &[$($crate::define::Field {
                    name: stringify!($field),
                    doc: concat!($($field_doc),+),
                    shape: <$field_kind as $crate::define::Wire>::SHAPE,
                }),+],
            }),*],
        };
    };
}
