//! What the start of an ELF file says about it: which build it is, and where its code goes.

use std::fmt;
use std::hash::Hasher;

use object::elf::{
    ELF_NOTE_GNU, ET_DYN, ET_EXEC, FileHeader32, FileHeader64, NT_GNU_BUILD_ID, PF_X, PT_LOAD,
    SectionHeader64,
};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian as LE, ReadRef};
use rustc_hash::FxHasher;

use crate::guest::{PAGE_SIZE, page_of};

pub const MAGIC: [u8; 4] = *b"\x7FELF";
const MOST_SEGMENTS: u16 = 64;
pub const MOST_SECTIONS: u16 = 4096;
const LARGEST_NOTES: u64 = 16 << 10;
/// The most that perf.data has room for.
pub const LONGEST_BUILD_ID: usize = 20;

/// What tells one build of a program from another.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Identity {
    BuildId(Box<[u8]>),
    /// A digest of the first page, for a file that has no build id there.
    Digest(u64),
}

impl Identity {
    pub fn digest(first_page: &[u8]) -> Self {
        Self::Digest(digest(first_page))
    }

    pub fn build_id(&self) -> Option<&[u8]> {
        match self {
            Self::BuildId(id) => Some(id),
            Self::Digest(_) => None,
        }
    }
}

/// The build id in hexadecimal, or nothing.
impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.build_id().into_iter().flatten().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

pub fn digest(bytes: &[u8]) -> u64 {
    let mut hasher = FxHasher::default();
    hasher.write(bytes);
    hasher.finish()
}

/// An executable segment, in whole pages, at the addresses that the file was linked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Segment {
    pub start: u64,
    pub end: u64,
    pub file_offset: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Header {
    pub identity: Identity,
    /// The linked address of the file's first byte.
    pub base: u64,
    pub code: Vec<Segment>,
    /// A debug file has the addresses of the code, and none of its bytes.
    pub has_code_bytes: bool,
}

impl Header {
    /// Reads a file, or just its first page.
    pub fn parse<'a>(data: impl ReadRef<'a>) -> Option<Self> {
        Self::parse_as::<FileHeader64<LE>>(data)
            .or_else(|| Self::parse_as::<FileHeader32<LE>>(data))
    }

    fn parse_as<'a, Elf: FileHeader<Endian = LE>>(data: impl ReadRef<'a>) -> Option<Self> {
        let header = Elf::parse(data).ok()?;
        let is_loadable = [ET_EXEC, ET_DYN].contains(&header.e_type(LE));
        (is_loadable && header.e_phnum(LE) <= MOST_SEGMENTS).then_some(())?;
        let table = header.program_headers(LE, data).ok()?;
        let loads = table.iter().filter(|part| part.p_type(LE) == PT_LOAD);
        let first = loads.clone().next()?;
        let base = page_of(first.p_vaddr(LE).into().wrapping_sub(first.p_offset(LE).into()));

        let mut executable = loads.filter(|part| part.p_flags(LE).contains(PF_X));
        let code = executable.clone().filter_map(|part| {
            let start: u64 = part.p_vaddr(LE).into();
            let end = start.checked_add(part.p_memsz(LE).into())?;
            Some(Segment {
                start: page_of(start),
                end: end.checked_next_multiple_of(PAGE_SIZE)?,
                file_offset: page_of(part.p_offset(LE).into()),
            })
        });
        let code: Vec<_> = code.collect();
        (!code.is_empty()).then_some(())?;
        let has_code_bytes =
            executable.any(|part| part.p_filesz(LE).into() > part.p_memsz(LE).into() / 2);

        let small = table.iter().filter(|part| part.p_filesz(LE).into() <= LARGEST_NOTES);
        let build_id = small
            .filter_map(|part| part.notes(LE, data).ok().flatten())
            .flat_map(|mut notes| std::iter::from_fn(move || notes.next().ok().flatten()))
            .find(|note| note.name() == ELF_NOTE_GNU && note.n_type(LE) == NT_GNU_BUILD_ID)
            .map(|note| note.desc())
            .filter(|id| (1..=2 * LONGEST_BUILD_ID).contains(&id.len()));
        let identity = match build_id {
            Some(id) => Identity::BuildId(id.into()),
            None => Identity::digest(&first_page(data)?),
        };
        Some(Self { identity, base, code, has_code_bytes })
    }

    /// The executable segment at a linked address.
    pub fn segment(&self, address: u64) -> Option<Segment> {
        self.code.iter().copied().find(|segment| (segment.start..segment.end).contains(&address))
    }
}

/// A file's first page, as it looks when mapped.
pub fn first_page<'a>(data: impl ReadRef<'a>) -> Option<Vec<u8>> {
    let mut page = data.read_bytes_at(0, data.len().ok()?.min(PAGE_SIZE)).ok()?.to_vec();
    page.resize(PAGE_SIZE as usize, 0);
    Some(page)
}

/// The header of a 64-bit file's section.
pub fn section<'a>(data: impl ReadRef<'a>, name: &str) -> Option<&'a SectionHeader64<LE>> {
    let header = FileHeader64::<LE>::parse(data).ok()?;
    (1..=MOST_SECTIONS).contains(&header.e_shnum(LE)).then_some(())?;
    Some(header.sections(LE, data).ok()?.section_by_name(LE, name.as_bytes())?.1)
}
