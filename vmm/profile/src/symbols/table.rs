//! A private copy of a file's symbols, and look-ups in it through blazesym.
//!
//! blazesym maps the files that it reads. A guest can truncate a shared file, and a read of the
//! mapping would then kill the VMM. So it is only ever shown a copy in memory.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use blazesym::MaybeDefault;
use blazesym::symbolize::source::{Elf, Kernel, Source};
use blazesym::symbolize::{Input, Symbolizer};
use object::elf::{FileHeader32, FileHeader64, SHT_DYNSYM, SHT_SYMTAB};
use object::read::elf::{FileHeader, SectionHeader};
use object::{LittleEndian as LE, ReadRef};
use rustix::fs::{MemfdFlags, memfd_create};

use super::SymbolsError;
use super::demangle::demangle;
use crate::elf::Header;
use crate::guest::kernel::LINKED_TEXT;

const LARGEST_TABLE: u64 = 256 << 20;
const MOST_SECTIONS: u64 = 4096;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// An ELF file with only the symbols that it exports.
    Stripped,
    Elf,
    Kallsyms,
}

#[derive(Clone)]
pub struct Table {
    copy: Arc<File>,
    size: u64,
    kind: Kind,
    /// The address of the first code, as the table has it.
    text: u64,
    /// What to add to a profile's address to get the table's.
    shift: u64,
}

fn scratch_file() -> io::Result<File> {
    Ok(memfd_create("symbols", MemfdFlags::CLOEXEC)?.into())
}

impl Table {
    /// Copies the headers and the symbol tables to the same places in a file that is all holes.
    pub fn of_elf<'a>(data: impl ReadRef<'a>) -> Option<Self> {
        Self::copy::<FileHeader64<LE>>(data).or_else(|| Self::copy::<FileHeader32<LE>>(data))
    }

    fn copy<'a, E: FileHeader<Endian = LE>>(data: impl ReadRef<'a>) -> Option<Self> {
        let text = Header::parse(data)?.code[0].start;
        let header = E::parse(data).ok()?;
        let count = u64::from(header.e_shnum(LE));
        (1..=MOST_SECTIONS).contains(&count).then_some(())?;
        let sections = header.section_headers(LE, data).ok()?;
        let of_type = |kind| sections.iter().find(|section| section.sh_type(LE) == kind);
        let symbols = [of_type(SHT_SYMTAB), of_type(SHT_DYNSYM)].into_iter().flatten();
        let strings = symbols.clone().map(|section| section.sh_link(LE));
        let strings = strings.chain(header.shstrndx(LE, data).ok());
        let tables = symbols.chain(strings.filter_map(|index| sections.get(index as usize)));

        let segments = u64::from(header.e_phnum(LE)) * size_of::<E::ProgramHeader>() as u64;
        let mut parts = vec![
            (0, size_of::<E>() as u64),
            (header.e_phoff(LE).into(), segments),
            (header.e_shoff(LE).into(), size_of_val(sections) as u64),
        ];
        parts.extend(tables.filter_map(|section| section.file_range(LE)));
        let size = parts.iter().try_fold(0, |sum: u64, part| sum.checked_add(part.1))?;
        (size <= LARGEST_TABLE).then_some(())?;

        let copy = scratch_file().ok()?;
        copy.set_len(data.len().ok()?).ok()?;
        for (offset, length) in parts {
            copy.write_all_at(data.read_bytes_at(offset, length).ok()?, offset).ok()?;
        }
        let kind = if of_type(SHT_SYMTAB).is_some() { Kind::Elf } else { Kind::Stripped };
        Some(Self { copy: Arc::new(copy), size, kind, text, shift: 0 })
    }

    /// The same table, for addresses that count from [`LINKED_TEXT`].
    pub fn for_vmlinux(self) -> Self {
        Self { shift: self.text.wrapping_sub(LINKED_TEXT), ..self }
    }

    /// Whether it has the local functions too.
    pub fn is_complete(&self) -> bool {
        self.kind != Kind::Stripped
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn names(&self, addresses: &[u64]) -> Option<Vec<Option<String>>> {
        let path = format!("/proc/self/fd/{}", self.copy.as_raw_fd());
        let addresses: Vec<_> = addresses.iter().map(|at| at.wrapping_add(self.shift)).collect();
        let (source, input) = if self.kind == Kind::Kallsyms {
            // By default it would also read the host's own kernel.
            let kernel = Kernel {
                kallsyms: MaybeDefault::Some(path.into()),
                vmlinux: MaybeDefault::None,
                kaslr_offset: Some(0),
                debug_syms: false,
                ..Kernel::default()
            };
            (Source::Kernel(kernel), Input::AbsAddr(&addresses[..]))
        } else {
            let elf = Elf { debug_syms: false, ..Elf::new(path) };
            (Source::Elf(elf), Input::VirtOffset(&addresses[..]))
        };
        let symbolizer = Symbolizer::builder().enable_demangling(false).build();
        let symbols = symbolizer.symbolize(&source, input);
        let symbols = symbols.inspect_err(|error| log::debug!("no symbols: {error:#}")).ok()?;
        let names = symbols.iter().map(|symbol| {
            symbol.as_sym().filter(|sym| !sym.name.is_empty()).map(|sym| demangle(&sym.name))
        });
        Some(names.collect())
    }
}

/// A copy of `/proc/kallsyms` or a System.map, from any boot of a kernel.
pub struct Kallsyms {
    pub table: Table,
    /// The distance from `_text` to `linux_banner`.
    banner: Option<u64>,
}

impl Kallsyms {
    pub fn parse(bytes: &[u8]) -> Result<Self, SymbolsError> {
        let (mut functions, mut text, mut banner) = (Vec::new(), None, None);
        let lines = String::from_utf8_lossy(bytes);
        for line in lines.lines() {
            // A module's symbols have a fourth word. It is loaded somewhere else at each boot.
            let mut words = line.split_ascii_whitespace();
            let [Some(address), Some(kind), Some(name), None] = [(); 4].map(|()| words.next())
            else {
                continue;
            };
            let Ok(address) = u64::from_str_radix(address, 16) else { continue };
            match name {
                "_text" | "_stext" => text = Some(text.unwrap_or(address).min(address)),
                "linux_banner" => banner = Some(address),
                // The padding before each function has a symbol of its own.
                _ if name.starts_with("__pfx_") => {}
                _ if matches!(kind, "t" | "T" | "w" | "W") => writeln!(functions, "{line}")?,
                _ => {}
            }
        }
        let text = match text {
            Some(0) => return Err(SymbolsError::Hidden),
            Some(text) => text,
            None if lines.contains("The real System.map") => return Err(SymbolsError::Stub),
            None => return Err(SymbolsError::Format),
        };
        let mut copy = scratch_file()?;
        copy.write_all(&functions)?;
        let size = functions.len() as u64;
        let table = Table { copy: Arc::new(copy), size, kind: Kind::Kallsyms, text, shift: 0 };
        Ok(Self { table: table.for_vmlinux(), banner: banner.map(|at| at.wrapping_sub(text)) })
    }

    /// Whether a kernel's image has its banner where this says. With none listed, any image fits.
    pub fn fits(&self, image: &[u8]) -> bool {
        let is_banner = |rest: &[u8]| rest.starts_with(b"Linux version ");
        self.banner.is_none_or(|offset| image.get(offset as usize..).is_some_and(is_banner))
    }
}
