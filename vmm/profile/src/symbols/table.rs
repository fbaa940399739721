//! Functions by address, from an ELF file's symbols or from a kernel's list.
//!
//! A table is a copy. A guest can truncate a shared file, and a read of a mapping of it would then
//! kill the VMM.

use std::sync::Arc;

use object::elf::{
    FileHeader32, FileHeader64, SHT_DYNSYM, SHT_SYMTAB, STT_FUNC, STT_GNU_IFUNC, STT_NOTYPE, Sym64,
};
use object::read::elf::{FileHeader, SectionHeader, Sym};
use object::{LittleEndian as LE, ReadRef};

use super::SymbolsError;
use super::demangle::{LONGEST_NAME, demangle};
use crate::elf::{Header, MOST_SECTIONS};
use crate::guest::kallsyms::Symbol;
use crate::guest::kernel::LINKED_TEXT;

const LARGEST_TABLE: usize = 256 << 20;

/// A function's code, and the place of its name.
struct Entry {
    start: u64,
    /// Zero if the function runs on to the next.
    size: u32,
    name: std::ops::Range<u32>,
}

#[derive(Clone)]
pub struct Table {
    entries: Arc<[Entry]>,
    names: Arc<str>,
    /// Whether it has the local functions too.
    pub is_complete: bool,
    /// The address of the first code, as the table has it.
    text: u64,
    /// What to add to a profile's address to get the table's.
    shift: u64,
}

impl Table {
    /// Takes each function's address, size and name. Of several names for one address, the one with
    /// a size and the fewest leading underscores is kept, and then the last.
    pub fn new<'a>(functions: impl Iterator<Item = (u64, u64, &'a [u8])>) -> Self {
        let (mut entries, mut names) = (Vec::new(), String::new());
        for (start, size, name) in functions.filter(|(.., name)| !name.is_empty()) {
            if names.len() + size_of_val(&*entries) > LARGEST_TABLE {
                break;
            }
            let first = names.len() as u32;
            names += &String::from_utf8_lossy(&name[..name.len().min(LONGEST_NAME)]);
            let size = size.try_into().unwrap_or(u32::MAX);
            entries.push(Entry { start, size, name: first..names.len() as u32 });
        }
        entries.reverse();
        entries.sort_by_key(|entry| {
            let name = names[entry.name.start as usize..entry.name.end as usize].bytes();
            (entry.start, entry.size == 0, name.take(4).take_while(|&byte| byte == b'_').count())
        });
        entries.dedup_by_key(|entry| entry.start);
        Self { entries: entries.into(), names: names.into(), is_complete: true, text: 0, shift: 0 }
    }

    pub fn of_elf<'a>(data: impl ReadRef<'a>) -> Option<Self> {
        Self::read::<FileHeader64<LE>>(data).or_else(|| Self::read::<FileHeader32<LE>>(data))
    }

    fn read<'a, E: FileHeader<Endian = LE>>(data: impl ReadRef<'a>) -> Option<Self> {
        let (layout, header) = (Header::parse(data)?, E::parse(data).ok()?);
        (1..=MOST_SECTIONS).contains(&header.e_shnum(LE)).then_some(())?;
        let sections = header.section_headers(LE, data).ok()?;
        let of_type = |kind| sections.iter().find(|section| section.sh_type(LE) == kind);
        let symbols = of_type(SHT_SYMTAB).or_else(|| of_type(SHT_DYNSYM))?;
        let strings = sections.get(symbols.sh_link(LE) as usize)?;
        let is_small = |part: &&E::SectionHeader| part.sh_size(LE).into() <= LARGEST_TABLE as u64;
        [symbols, strings].iter().all(is_small).then_some(())?;

        let strings = strings.data(LE, data).ok()?;
        let functions = symbols.data_as_array::<E::Sym, _>(LE, data).ok()?.iter();
        let functions = functions.filter_map(|symbol| {
            let (start, size) = (symbol.st_value(LE).into(), symbol.st_size(LE).into());
            let is_code = match symbol.st_type() {
                STT_FUNC | STT_GNU_IFUNC => true,
                kind => kind == STT_NOTYPE && size != 0,
            };
            (is_code && !symbol.is_undefined(LE) && layout.segment(start).is_some())
                .then(|| (start, size, name_at(strings, symbol.st_name(LE))))
        });
        let is_complete = symbols.sh_type(LE) == SHT_SYMTAB;
        Some(Self { is_complete, text: layout.code[0].start, ..Self::new(functions) })
    }

    /// The functions in a kernel module's `code`, from its symbols as the kernel has relocated them.
    pub fn of_module(symbols: &[u8], strings: &[u8], code: &std::ops::Range<u64>) -> Option<Self> {
        let count = symbols.len() / size_of::<Sym64<LE>>();
        let (symbols, _) = object::pod::slice_from_bytes::<Sym64<LE>>(symbols, count).ok()?;
        let functions =
            symbols.iter().filter(|it| it.st_size(LE) != 0 && code.contains(&it.st_value(LE)));
        let named =
            functions.map(|it| (it.st_value(LE), it.st_size(LE), name_at(strings, it.st_name(LE))));
        Some(Self::new(named))
    }

    /// What to add to a profile's address to get the file's.
    pub fn shift(&self) -> u64 {
        self.shift
    }

    /// The same table, for addresses that count from [`LINKED_TEXT`].
    pub fn for_vmlinux(self) -> Self {
        Self { shift: self.text.wrapping_sub(LINKED_TEXT), ..self }
    }

    pub fn size(&self) -> u64 {
        (size_of_val(&*self.entries) + self.names.len()) as u64
    }

    pub fn name(&self, address: u64) -> Option<String> {
        let address = address.wrapping_add(self.shift);
        let entry = self.entries[..self.entries.partition_point(|e| e.start <= address)].last()?;
        let is_inside = match entry.size {
            0 => self.is_complete,
            size => address - entry.start < size.into(),
        };
        is_inside.then(|| demangle(&self.names[entry.name.start as usize..entry.name.end as usize]))
    }
}

/// The text at `offset` of a string table, which need not end where it should.
pub fn name_at(strings: &[u8], offset: u32) -> &[u8] {
    let rest = strings.get(offset as usize..).unwrap_or_default();
    let rest = &rest[..rest.len().min(LONGEST_NAME)];
    &rest[..memchr::memchr(0, rest).unwrap_or(rest.len())]
}

/// A kernel's functions, from any boot of it.
pub struct Kallsyms {
    pub table: Table,
    /// The distance from `_text` to `linux_banner`.
    banner: Option<u64>,
}

impl Kallsyms {
    /// Reads a copy of `/proc/kallsyms`, or a System.map.
    pub fn parse(bytes: &[u8]) -> Result<Self, SymbolsError> {
        let text = String::from_utf8_lossy(bytes);
        let symbols = text.lines().filter_map(|line| {
            // A module's symbols have a fourth word. It is loaded somewhere else at each boot.
            let mut words = line.split_ascii_whitespace();
            let [Some(address), Some(kind), Some(name), None] = [(); 4].map(|()| words.next())
            else {
                return None;
            };
            let address = u64::from_str_radix(address, 16).ok()?;
            Some(Symbol { address, kind: kind.as_bytes()[0], name: name.into() })
        });
        Self::new(&symbols.collect::<Vec<_>>()).map_err(|error| match error {
            SymbolsError::Format if text.contains("The real System.map") => SymbolsError::Stub,
            error => error,
        })
    }

    pub fn new(symbols: &[Symbol]) -> Result<Self, SymbolsError> {
        let named = |name| symbols.iter().find(|symbol| symbol.name == name).map(|s| s.address);
        let text = match named("_text").or_else(|| named("_stext")) {
            Some(0) => return Err(SymbolsError::Hidden),
            text => text.ok_or(SymbolsError::Format)?,
        };
        let functions = symbols.iter().filter(|symbol| symbol.is_function());
        let table = Table::new(functions.map(|s| (s.address, 0, s.name.as_bytes())));
        let banner = named("linux_banner").map(|at| at.wrapping_sub(text));
        Ok(Self { table: Table { text, ..table }.for_vmlinux(), banner })
    }

    /// Whether a kernel's image has its banner where this says. With none listed, any image fits.
    pub fn fits(&self, image: &[u8]) -> bool {
        let is_banner = |rest: &[u8]| rest.starts_with(b"Linux version ");
        self.banner.is_none_or(|offset| image.get(offset as usize..).is_some_and(is_banner))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_ends_at_its_size_or_else_at_the_next() {
        let functions = [(32, 0, "open"), (16, 4, "__read"), (16, 4, "read"), (16, 0, "label")];
        let table = Table::new(functions.iter().map(|&(at, size, name)| (at, size, name.as_ref())));
        let names = [15, 16, 19, 20, 99].map(|address| table.name(address).unwrap_or_default());
        assert_eq!(names, ["", "read", "read", "", "open"]);
    }
}
