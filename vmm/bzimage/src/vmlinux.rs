//! An unpacked kernel: an ELF file, followed by the list of its absolute addresses if it supports KASLR.

use object::LittleEndian as LE;
use object::elf::{FileHeader64, PT_LOAD};
use object::read::elf::{FileHeader, ProgramHeader};

/// The virtual address at which an unrelocated kernel maps physical address zero.
pub(crate) const START_KERNEL_MAP: u64 = 0xFFFF_FFFF_8000_0000;
/// A kernel that supports KASLR may lie anywhere within this much of [`START_KERNEL_MAP`].
const KERNEL_IMAGE_SIZE: u64 = 1 << 30;

/// An unpacked kernel.
pub struct Vmlinux {
    elf: Vec<u8>,
    /// Where the last segment ends in physical memory.
    physical_end: u64,
    relocations: Vec<Relocation>,
}

/// A field that depends on the kernel's virtual address.
struct Relocation {
    file_offset: usize,
    kind: Kind,
}

#[derive(Clone, Copy)]
enum Kind {
    Absolute64,
    /// The distance from code that moves to a per-CPU variable, which does not.
    Inverse32,
    Absolute32,
}

struct Segment {
    physical_start: u64,
    file_offset: u64,
    file_size: u64,
}

impl Vmlinux {
    pub(crate) fn parse(mut bytes: Vec<u8>) -> Option<Self> {
        let header = FileHeader64::<LE>::parse(&*bytes).ok()?;
        let (mut segments, mut physical_end) = (Vec::new(), 0);
        let table = header.program_headers(LE, &*bytes).ok()?;
        for part in table.iter().filter(|part| part.p_type(LE) == PT_LOAD) {
            part.data(LE, &*bytes).ok()?;
            let (physical_start, (file_offset, file_size)) =
                (part.p_paddr(LE), part.file_range(LE));
            physical_end = physical_start.checked_add(part.p_memsz(LE))?.max(physical_end);
            segments.push(Segment { physical_start, file_offset, file_size });
        }

        // The section headers are the last thing in the ELF file.
        let table_size = u64::from(header.e_shnum(LE)) * u64::from(header.e_shentsize(LE));
        let elf_size = header.e_shoff(LE).checked_add(table_size)?.try_into().ok()?;
        let relocations = parse_relocations(bytes.get(elf_size..)?, &segments)?;
        if segments.iter().any(|segment| segment.file_offset + segment.file_size > elf_size as u64)
        {
            return None;
        }
        bytes.truncate(elf_size);
        Some(Self { elf: bytes, physical_end, relocations })
    }

    /// Moves the kernel's virtual addresses up by a multiple of `alignment` that `random` selects,
    /// and returns the distance. A kernel built without KASLR stays put, and yields `None`.
    pub fn randomize(&mut self, alignment: u64, random: u64) -> Option<u64> {
        if self.relocations.is_empty() {
            return None;
        }
        let room = KERNEL_IMAGE_SIZE.checked_sub(self.physical_end)?;
        let distance = random % (room.checked_div(alignment)? + 1) * alignment;
        for Relocation { file_offset, kind } in self.relocations.drain(..) {
            let field = &mut self.elf[file_offset..][..kind.size()];
            let mut value = [0; 8];
            value[..field.len()].copy_from_slice(field);
            let moved = match kind {
                Kind::Absolute64 | Kind::Absolute32 => {
                    u64::from_le_bytes(value).wrapping_add(distance)
                }
                Kind::Inverse32 => u64::from_le_bytes(value).wrapping_sub(distance),
            };
            field.copy_from_slice(&moved.to_le_bytes()[..kind.size()]);
        }
        Some(distance)
    }

    /// The ELF file. Its segments load at their physical addresses.
    pub fn into_elf(self) -> Vec<u8> {
        self.elf
    }
}

impl Kind {
    fn size(self) -> usize {
        match self {
            Self::Absolute64 => 8,
            Self::Inverse32 | Self::Absolute32 => 4,
        }
    }
}

/// The table is a list for each kind, each after a zero, of the low halves of virtual addresses.
fn parse_relocations(table: &[u8], segments: &[Segment]) -> Option<Vec<Relocation>> {
    let (words, []) = table.as_chunks::<4>() else { return None };
    let lists: Vec<_> = words.split(|word| *word == [0; 4]).take(5).collect();
    let lists = match lists[..] {
        [[]] => vec![],
        [[], wide, narrow] => vec![(Kind::Absolute64, wide), (Kind::Absolute32, narrow)],
        [[], wide, inverse, narrow] => {
            vec![(Kind::Absolute64, wide), (Kind::Inverse32, inverse), (Kind::Absolute32, narrow)]
        }
        _ => return None,
    };
    let locate = |kind: Kind, word: [u8; 4]| {
        let physical =
            (i64::from(i32::from_le_bytes(word)) as u64).checked_sub(START_KERNEL_MAP)?;
        segments.iter().find_map(|segment| {
            let offset = physical.checked_sub(segment.physical_start)?;
            (offset + kind.size() as u64 <= segment.file_size)
                .then(|| Relocation { file_offset: (segment.file_offset + offset) as usize, kind })
        })
    };
    lists
        .into_iter()
        .flat_map(|(kind, list)| list.iter().map(move |&word| locate(kind, word)))
        .collect()
}
