//! Finds the segments and the entry point of an ELF kernel.

use anyhow::Result;
use object::elf::{
    ELFMAG, EM_386, EM_X86_64, ET_EXEC, FileHeader32, FileHeader64, PT_INTERP, PT_LOAD, PT_TLS,
};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{FileKind, LittleEndian as LE};

use super::Kernel;
use super::image::FORMATS;
use super::placement::Segment;

/// An ELF kernel, by physical address.
pub struct Executable<'a> {
    pub segments: Vec<Segment<'a>>,
    pub entry: u64,
    pub is_64_bit: bool,
}

pub fn is_elf(head: &[u8]) -> bool {
    head.starts_with(&ELFMAG)
}

pub fn parse(kernel: &Kernel) -> Result<Executable<'_>> {
    match FileKind::parse(kernel.bytes_at(0, size_of::<FileHeader64<LE>>() as u64)?) {
        Ok(FileKind::Elf32) => parse_class::<FileHeader32<LE>>(kernel),
        Ok(FileKind::Elf64) => parse_class::<FileHeader64<LE>>(kernel),
        _ => Err(kernel.unbootable("it has no valid ELF header")),
    }
}

fn parse_class<Header: FileHeader<Endian = LE>>(kernel: &Kernel) -> Result<Executable<'_>> {
    let bytes = &*kernel.file.bytes;
    let malformed =
        |error| kernel.unbootable(format_args!("its ELF headers are corrupt ({error})"));
    let header = Header::parse(bytes).map_err(malformed)?;
    if !header.is_little_endian() || ![EM_386, EM_X86_64].contains(&header.e_machine(LE)) {
        return Err(kernel.unbootable("it is built for a processor other than x86"));
    }
    let table_size = u64::from(header.e_phnum(LE)) * u64::from(header.e_phentsize(LE));
    kernel.bytes_at(header.e_phoff(LE).into(), table_size)?;
    let table = header.program_headers(LE, bytes).map_err(malformed)?;

    let needs_an_os = table.iter().any(|entry| [PT_INTERP, PT_TLS].contains(&entry.p_type(LE)));
    anyhow::ensure!(
        header.e_type(LE) == ET_EXEC && !needs_an_os,
        "{} is not a kernel: it is a program or a library; --kernel takes {FORMATS}",
        kernel.file.name
    );

    let entry: u64 = header.e_entry(LE).into();
    let (mut segments, mut translated_entry) = (Vec::new(), None);
    for part in table.iter().filter(|part| part.p_type(LE) == PT_LOAD) {
        let (start, size): (u64, u64) = (part.p_paddr(LE).into(), part.p_memsz(LE).into());
        let bytes = kernel.bytes_at(part.p_offset(LE).into(), part.p_filesz(LE).into())?;
        if let Some(offset) = entry.checked_sub(part.p_vaddr(LE).into()).filter(|&at| at < size) {
            translated_entry = start.checked_add(offset);
        }
        if size > 0 {
            segments.push(Segment { range: start..start.saturating_add(size), bytes });
        }
    }
    // Linux gives a physical entry point, and most other kernels a virtual one.
    let is_physical = segments.iter().any(|segment| segment.range.contains(&entry));
    let entry = is_physical.then_some(entry).or(translated_entry);
    let entry =
        entry.ok_or_else(|| kernel.unbootable("its entry point is in none of its segments"))?;
    Ok(Executable { segments, entry, is_64_bit: header.is_class_64() })
}
