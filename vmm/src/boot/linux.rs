//! Linux's 64-bit boot protocol (Documentation/arch/x86/boot.rst), for a bzImage and for a vmlinux.

use anyhow::{Context, Result};
use devices::GuestRam;
use engine::bits::gpr;
use linux_loader::bootparam::{
    KASLR_FLAG, LOADED_HIGH, XLF_KERNEL_64, boot_e820_entry, boot_params, setup_header,
};
use rustix::rand::{GetRandomFlags, getrandom};
use vm_memory::{ByteValued, Bytes, GuestAddress};

use super::placement::{self, Segment};
use super::{Boot, Kernel, Loaded, PanicSignal, cmdline, elf, entry};
use crate::layout::{self, ACPI_TABLES, BOOT_INFO};
use crate::spec::MachineSpec;

const SETUP_HEADER_OFFSET: u64 = 0x1F1;
const MAGIC_OFFSET: usize = 0x202;
const MAGIC: [u8; 4] = *b"HdrS";
const BOOT_FLAG: u16 = 0xAA55;
/// Version 2.12, of Linux 3.8, was the first to announce a 64-bit entry point.
const MIN_VERSION: u16 = 0x020C;
const SECTOR_SIZE: u64 = 512;
const PARAGRAPH_SIZE: u64 = 16;
const ENTRY_64_OFFSET: u64 = 0x200;
const LOADER_UNDEFINED: u8 = 0xFF;
/// No x86-64 kernel can be larger in memory.
const MAX_UNPACKED_SIZE: u32 = 1 << 30;

// A vmlinux has no setup header to say these, and they have not changed in years.
const VMLINUX_CMDLINE_SIZE: u32 = 2047;
const VMLINUX_INITRD_ADDR_MAX: u32 = 0x7FFF_FFFF;

pub fn is_bzimage(head: &[u8]) -> bool {
    head.get(MAGIC_OFFSET..).is_some_and(|rest| rest.starts_with(&MAGIC))
}

pub fn load_bzimage(boot: &Boot, spec: &MachineSpec, ram: &GuestRam) -> Result<Loaded> {
    let kernel = &boot.kernel;
    let mut header = setup_header::default();
    let header_bytes = kernel.bytes_at(SETUP_HEADER_OFFSET, size_of::<setup_header>() as u64)?;
    header.as_mut_slice().copy_from_slice(header_bytes);
    if header.version < MIN_VERSION
        || header.loadflags & LOADED_HIGH == 0
        || header.xloadflags & XLF_KERNEL_64 == 0
    {
        return Err(
            kernel.unbootable("it has no 64-bit entry point; use an x86-64 Linux, 3.8 or later")
        );
    }

    let setup_sectors = if header.setup_sects == 0 { 4 } else { u64::from(header.setup_sects) };
    let offset = (1 + setup_sectors) * SECTOR_SIZE;
    let size = u64::from(header.syssize) * PARAGRAPH_SIZE;
    // The size is rounded up to a paragraph, and the file may not be.
    let available = (kernel.file.bytes.len() as u64).saturating_sub(offset);
    let size =
        if size.saturating_sub(available) < PARAGRAPH_SIZE { size.min(available) } else { size };
    let bytes = kernel.bytes_at(offset, size.max(ENTRY_64_OFFSET + 1))?;

    if let Some(vmlinux) = unpack(boot, bytes, &mut header)? {
        let executable = elf::parse(&vmlinux)?;
        return load(boot, header, &executable.segments, executable.entry, spec, ram);
    }
    log::info!("the kernel will unpack itself; a gzip, LZ4 or Zstandard one boots sooner");
    // It does so within `init_size` of where it would like to be.
    let start = header.pref_address;
    let end = start.saturating_add(u64::from(header.init_size).max(bytes.len() as u64));
    let segments = [Segment { range: start..end, bytes }];
    load(boot, header, &segments, start.saturating_add(ENTRY_64_OFFSET), spec, ram)
}

/// Does the work of the decompressor in `code`, where we know how: unpacking, and KASLR.
fn unpack(boot: &Boot, code: &[u8], header: &mut setup_header) -> Result<Option<Kernel>> {
    let payload = code.get(header.payload_offset as usize..).unwrap_or_default();
    let payload = payload.get(..header.payload_length as usize).unwrap_or_default();
    let vmlinux = bzimage::unpack(payload, header.init_size.min(MAX_UNPACKED_SIZE) as usize)
        .map_err(|error| {
            boot.kernel.unbootable(format_args!("{error}; download or build it again"))
        })?;
    let Some(mut vmlinux) = vmlinux else { return Ok(None) };

    if !cmdline::parameters(&boot.cmdline).any(|word| word == "nokaslr") {
        let mut random = [0; 8];
        getrandom(&mut random, GetRandomFlags::empty()).context("cannot get a seed for KASLR")?;
        if vmlinux.randomize(header.kernel_alignment.into(), u64::from_le_bytes(random)).is_some() {
            header.loadflags |= KASLR_FLAG;
        }
    }
    Kernel::from_bytes(&boot.kernel.file.name, vmlinux.into_elf().into()).map(Some)
}

pub fn load_vmlinux(boot: &Boot, spec: &MachineSpec, ram: &GuestRam) -> Result<Loaded> {
    let executable = elf::parse(&boot.kernel)?;
    if !executable.is_64_bit {
        return Err(boot.kernel.unbootable("it is a 32-bit ELF file with no Multiboot header"));
    }
    let header = setup_header {
        boot_flag: BOOT_FLAG,
        header: u32::from_le_bytes(MAGIC),
        version: MIN_VERSION,
        loadflags: LOADED_HIGH,
        cmdline_size: VMLINUX_CMDLINE_SIZE,
        initrd_addr_max: VMLINUX_INITRD_ADDR_MAX,
        ..setup_header::default()
    };
    load(boot, header, &executable.segments, executable.entry, spec, ram)
}

fn load(
    boot: &Boot,
    header: setup_header,
    segments: &[Segment<'_>],
    entry_point: u64,
    spec: &MachineSpec,
    ram: &GuestRam,
) -> Result<Loaded> {
    let initrd_limit = u64::from(header.initrd_addr_max) + 1;
    let initrd =
        placement::place(boot, segments, initrd_limit, spec.memory, ram)?.unwrap_or_default();
    let text = cmdline::with_linux_defaults(&boot.cmdline);

    let hdr = setup_header {
        type_of_loader: LOADER_UNDEFINED,
        cmd_line_ptr: cmdline::write(ram, &text, header.cmdline_size.into())?,
        ramdisk_image: initrd.start.try_into()?,
        ramdisk_size: (initrd.end - initrd.start).try_into()?,
        ..header
    };
    let mut params = boot_params { hdr, acpi_rsdp_addr: ACPI_TABLES, ..boot_params::default() };
    for (index, entry) in layout::memory_map(spec.memory).enumerate() {
        let (addr, size) = (entry.range.start, entry.range.end - entry.range.start);
        params.e820_table[index] = boot_e820_entry { addr, size, r#type: entry.kind as u32 };
        params.e820_entries += 1;
    }
    ram.write_obj(params, GuestAddress(BOOT_INFO))?;

    let mut entry = entry::long_mode(ram, entry_point)?;
    entry.gpr[gpr::RSI] = BOOT_INFO;
    Ok(Loaded { entry, panic_signal: PanicSignal::WarmReset })
}
