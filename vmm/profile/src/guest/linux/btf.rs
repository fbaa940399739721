//! The layouts of a kernel's structures, from the BTF in its image.
//!
//! The format is that of `Documentation/bpf/btf.rst` in Linux.

/// The magic number, and version 1.
const SIGNATURE: [u8; 3] = [0x9F, 0xEB, 1];
const MOST_TYPES: usize = 1 << 20;
/// The members and aliases that one question may look at. Types can contain themselves.
const MOST_STEPS: u32 = 4096;
const DEEPEST_NESTING: u32 = 8;

const INT: u32 = 1;
const ARRAY: u32 = 3;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const TYPEDEF: u32 = 8;
const RESTRICT: u32 = 11;
const FUNC_PROTO: u32 = 13;
const VAR: u32 = 14;
const DATASEC: u32 = 15;
const DECL_TAG: u32 = 17;
const TYPE_TAG: u32 = 18;
const ENUM64: u32 = 19;

type Word = [u8; 4];

struct Type<'a> {
    name: u32,
    kind: u32,
    /// Whether a member's offset has the width of a bit field in its top byte.
    has_bit_fields: bool,
    /// A size, or another type.
    size: u32,
    rest: &'a [Word],
}

pub struct Btf<'a> {
    /// Type 1 comes first.
    types: Vec<Type<'a>>,
    strings: &'a [u8],
}

impl<'a> Btf<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let header = bytes.strip_prefix(&SIGNATURE)?.get(1..)?.as_chunks().0.first_chunk()?;
        let [size, types_at, types_size, strings_at, strings_size] =
            header.map(|word| u32::from_le_bytes(word) as usize);
        let strings = bytes.get(size + strings_at..)?.get(..strings_size)?;
        let mut words = bytes.get(size + types_at..)?.get(..types_size)?.as_chunks().0;
        let mut types = Vec::new();
        while let Some((fixed, after)) = words.split_first_chunk()
            && types.len() < MOST_TYPES
        {
            let [name, info, size] = fixed.map(u32::from_le_bytes);
            let (kind, count) = (info >> 24 & 0x1F, info as u16 as usize);
            let length = match kind {
                INT | VAR | DECL_TAG => 1,
                ARRAY => 3,
                STRUCT | UNION | DATASEC | ENUM64 => 3 * count,
                ENUM | FUNC_PROTO => 2 * count,
                _ => 0,
            };
            let rest;
            (rest, words) = after.split_at_checked(length)?;
            types.push(Type { name, kind, has_bit_fields: info >> 31 != 0, size, rest });
        }
        Some(Self { types, strings })
    }

    /// The size of a structure.
    pub fn size(&self, name: &str) -> Option<u64> {
        self.find(STRUCT, name).map(|found| found.size.into())
    }

    /// The offset in bytes of `structure.member.member`.
    pub fn offset(&self, path: &str) -> Option<u64> {
        let mut names = path.split('.');
        let (mut outer, mut bits) = (self.find(STRUCT, names.next()?), 0);
        let mut steps = MOST_STEPS;
        for name in names {
            let (offset, id) = self.member(outer?, name, DEEPEST_NESTING, &mut steps)?;
            (outer, bits) = (self.resolve(id, &mut steps), bits + offset);
        }
        bits.is_multiple_of(8).then_some(bits / 8)
    }

    /// The value of `enumeration.constant`.
    pub fn constant(&self, path: &str) -> Option<u64> {
        let (enumeration, constant) = path.split_once('.')?;
        let constants = self.find(ENUM, enumeration)?.rest.as_chunks().0.iter();
        constants
            .map(|words| words.map(u32::from_le_bytes))
            .find_map(|[name, value]| self.is_named(name, constant).then_some(value.into()))
    }

    fn is_named(&self, string: u32, name: &str) -> bool {
        let rest = self.strings.get(string as usize..).unwrap_or_default();
        rest.strip_prefix(name.as_bytes()).is_some_and(|after| after.first() == Some(&0))
    }

    fn find(&self, kind: u32, name: &str) -> Option<&Type<'a>> {
        self.types.iter().find(|it| it.kind == kind && self.is_named(it.name, name))
    }

    /// The structure or union behind any aliases and qualifiers.
    fn resolve(&self, mut id: u32, steps: &mut u32) -> Option<&Type<'a>> {
        loop {
            *steps = steps.checked_sub(1)?;
            let found = self.types.get(id.checked_sub(1)? as usize)?;
            match found.kind {
                TYPEDEF..=RESTRICT | TYPE_TAG => id = found.size,
                kind => return matches!(kind, STRUCT | UNION).then_some(found),
            }
        }
    }

    /// A member's offset in bits, and its type. It may lie within members that have no name.
    fn member(
        &self,
        outer: &Type,
        wanted: &str,
        depth: u32,
        steps: &mut u32,
    ) -> Option<(u64, u32)> {
        for words in outer.rest.as_chunks().0 {
            *steps = steps.checked_sub(1)?;
            let [name, id, offset] = words.map(u32::from_le_bytes);
            let offset = u64::from(if outer.has_bit_fields { offset & 0xFF_FFFF } else { offset });
            if self.is_named(name, wanted) {
                return Some((offset, id));
            }
            if name == 0
                && depth != 0
                && let Some(inner) = self.resolve(id, steps)
                && let Some((within, id)) = self.member(inner, wanted, depth - 1, steps)
            {
                return Some((offset + within, id));
            }
        }
        None
    }
}
