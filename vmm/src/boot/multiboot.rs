//! Multiboot 1 (specification 0.6.96), the protocol of the built-in guest and of bare-metal tests.

use anyhow::Result;
use devices::GuestRam;
use engine::bits::gpr;
use vm_memory::{Bytes, GuestAddress};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::placement::{self, Segment};
use super::{Boot, Kernel, Loaded, PanicSignal, cmdline, elf, entry};
use crate::layout::{self, BOOT_INFO, KERNEL_START, LEGACY_AREA};
use crate::spec::MachineSpec;

/// The header lies within this much of the start of the file.
pub const SEARCH_LIMIT: usize = 8192;

const HEADER_MAGIC: u32 = 0x1BAD_B002;
const BOOTLOADER_MAGIC: u64 = 0x2BAD_B002;
const BOOTLOADER_NAME: &[u8] = b"Perfvisor\0";

/// A loader must refuse an image that sets one of these flags and that it does not understand.
const REQUIREMENTS: u32 = 0xFFFF;
/// Page-aligned modules, memory information, and a video mode, which is only a wish.
const KNOWN_REQUIREMENTS: u32 = 0b111;
const HAS_ADDRESS_FIELDS: u32 = 1 << 16;

const INFO_MEMORY: u32 = 1 << 0;
const INFO_CMDLINE: u32 = 1 << 2;
const INFO_MODULES: u32 = 1 << 3;
const INFO_MEMORY_MAP: u32 = 1 << 6;
const INFO_BOOTLOADER_NAME: u32 = 1 << 9;

#[derive(FromBytes)]
#[repr(C)]
struct Header {
    magic: u32,
    flags: u32,
    checksum: u32,
}

#[derive(FromBytes)]
#[repr(C)]
struct AddressFields {
    header_addr: u32,
    load_addr: u32,
    load_end_addr: u32,
    bss_end_addr: u32,
    entry_addr: u32,
}

#[derive(Default, Immutable, IntoBytes)]
#[repr(C)]
struct Info {
    flags: u32,
    mem_lower: u32,
    mem_upper: u32,
    boot_device: u32,
    cmdline: u32,
    mods_count: u32,
    mods_addr: u32,
    syms: [u32; 4],
    mmap_length: u32,
    mmap_addr: u32,
    drives_length: u32,
    drives_addr: u32,
    config_table: u32,
    boot_loader_name: u32,
    apm_and_video: [u32; 12],
}

#[derive(Immutable, IntoBytes)]
#[repr(C)]
struct Module {
    mod_start: u32,
    mod_end: u32,
    string: u32,
    reserved: u32,
}

#[derive(Immutable, IntoBytes)]
#[repr(C, packed)]
struct MapEntry {
    /// The size of the fields that follow.
    size: u32,
    base_addr: u64,
    length: u64,
    kind: u32,
}

/// The offset of the first valid header.
pub fn find_header(image: &[u8]) -> Option<usize> {
    let head = &image[..image.len().min(SEARCH_LIMIT)];
    (0..head.len()).step_by(4).find(|&offset| {
        Header::read_from_prefix(&head[offset..]).is_ok_and(|(header, _)| {
            header.magic == HEADER_MAGIC
                && header.magic.wrapping_add(header.flags).wrapping_add(header.checksum) == 0
        })
    })
}

pub fn load(
    boot: &Boot,
    header_offset: usize,
    spec: &MachineSpec,
    ram: &GuestRam,
) -> Result<Loaded> {
    let kernel = &boot.kernel;
    let header: Header = read(kernel, header_offset)?;
    let unknown = header.flags & REQUIREMENTS & !KNOWN_REQUIREMENTS;
    if unknown != 0 {
        return Err(
            kernel.unbootable(format_args!("it requires the unknown Multiboot flags {unknown:#x}"))
        );
    }
    let (segments, entry_point) = if header.flags & HAS_ADDRESS_FIELDS != 0 {
        locate_by_address_fields(kernel, header_offset)?
    } else {
        elf::parse(kernel).map(|executable| (executable.segments, executable.entry))?
    };
    let module = placement::place(boot, &segments, u64::MAX, spec.memory, ram)?;

    // By convention the first word is the kernel's own name.
    let name = kernel.file.name.replace(char::is_whitespace, "_");
    let text = format!("{name} {}", boot.cmdline);
    let mut tables = Tables { ram, next: BOOT_INFO + size_of::<Info>() as u64 };
    let map: Vec<_> = layout::memory_map(spec.memory).map(MapEntry::from).collect();
    let mut info = Info {
        flags: INFO_MEMORY | INFO_CMDLINE | INFO_MODULES | INFO_MEMORY_MAP | INFO_BOOTLOADER_NAME,
        mem_lower: (LEGACY_AREA.start / 1024) as u32,
        mem_upper: ((layout::low_ram_end(spec.memory) - KERNEL_START) / 1024) as u32,
        cmdline: cmdline::write(ram, text.trim_end(), u64::MAX)?,
        mmap_length: map.as_bytes().len() as u32,
        mmap_addr: tables.append(map.as_bytes())?,
        boot_loader_name: tables.append(BOOTLOADER_NAME)?,
        ..Info::default()
    };
    if let Some(range) = module {
        let (mod_start, mod_end) = (range.start.try_into()?, range.end.try_into()?);
        let string = tables.append(b"initrd\0")?;
        info.mods_count = 1;
        info.mods_addr =
            tables.append(Module { mod_start, mod_end, string, reserved: 0 }.as_bytes())?;
    }
    ram.write_slice(info.as_bytes(), GuestAddress(BOOT_INFO))?;

    let mut entry = entry::protected_mode(ram, entry_point)?;
    entry.gpr[gpr::RAX] = BOOTLOADER_MAGIC;
    entry.gpr[gpr::RBX] = BOOT_INFO;
    Ok(Loaded { entry, panic_signal: PanicSignal::None })
}

/// The one segment and the entry point of an image whose header says where it loads.
fn locate_by_address_fields(
    kernel: &Kernel,
    header_offset: usize,
) -> Result<(Vec<Segment<'_>>, u64)> {
    let fields: AddressFields = read(kernel, header_offset + size_of::<Header>())?;
    let inconsistent =
        || kernel.unbootable("the addresses in its Multiboot header are out of order");
    let offset = (fields.header_addr.checked_sub(fields.load_addr))
        .and_then(|distance| (header_offset as u64).checked_sub(distance.into()))
        .ok_or_else(inconsistent)?;
    let size = match fields.load_end_addr {
        0 => kernel.file.bytes.len() as u64 - offset,
        end => end.checked_sub(fields.load_addr).ok_or_else(inconsistent)?.into(),
    };
    let start = u64::from(fields.load_addr);
    let range = start..(start + size).max(fields.bss_end_addr.into());
    if !range.contains(&fields.entry_addr.into()) {
        return Err(inconsistent());
    }
    Ok((vec![Segment { range, bytes: kernel.bytes_at(offset, size)? }], fields.entry_addr.into()))
}

fn read<T: FromBytes>(kernel: &Kernel, offset: usize) -> Result<T> {
    let bytes = kernel.bytes_at(offset as u64, size_of::<T>() as u64)?;
    Ok(T::read_from_bytes(bytes).expect("the slice has the type's size"))
}

/// The small structures that the information structure points to, laid out after it.
struct Tables<'a> {
    ram: &'a GuestRam,
    next: u64,
}

impl Tables<'_> {
    fn append(&mut self, bytes: &[u8]) -> Result<u32> {
        let address = self.next.next_multiple_of(8);
        self.ram.write_slice(bytes, GuestAddress(address))?;
        self.next = address + bytes.len() as u64;
        Ok(address as u32)
    }
}

impl From<layout::MapEntry> for MapEntry {
    fn from(layout::MapEntry { range, kind }: layout::MapEntry) -> Self {
        Self {
            size: (size_of::<Self>() - size_of::<u32>()) as u32,
            base_addr: range.start,
            length: range.end - range.start,
            kind: kind as u32,
        }
    }
}
