//! The guest's physical address map.

use std::ops::Range;

use crate::spec::MemorySize;

/// The word in the BIOS data area that tells firmware whether a reset is warm.
pub const WARM_BOOT_FLAG: u64 = 0x472;
pub const BOOT_GDT: u64 = 0x1000;
/// Linux's `boot_params`, or the Multiboot information.
pub const BOOT_INFO: u64 = 0x2000;
pub const BOOT_STACK_TOP: u64 = 0x9000;
pub const BOOT_PAGE_TABLES: u64 = 0x9000;
pub const CMDLINE: Range<u64> = 0x2_0000..0x3_0000;
/// The EBDA, the video memory and the ROMs of a PC. It is RAM here, but the guest is told to keep off.
pub const LEGACY_AREA: Range<u64> = 0x9_FC00..KERNEL_START;
/// The start of the range in which a guest searches for the RSDP.
pub const ACPI_TABLES: u64 = 0xE_0000;
/// F000:FFF0, where real-mode code enters the firmware to restart the machine.
pub const RESET_VECTOR: u64 = 0xF_FFF0;
/// Kernels load at or above this.
pub const KERNEL_START: u64 = 0x10_0000;

/// The gibibyte in which devices take the place of RAM.
pub const DEVICE_HOLE: Range<u64> = 0xC000_0000..1 << 32;
pub const PCI_WINDOW: Range<u32> = DEVICE_HOLE.start as u32..0xE000_0000;
pub const PCI_ECAM: Range<u64> = 0xE000_0000..0xE000_0000 + devices::pci::ECAM_SIZE;
pub const GENERATION_ID: Range<u64> = 0xFEB0_0000..0xFEB0_0010;
pub const IO_APIC: Range<u64> = 0xFEC0_0000..0xFEC0_0000 + devices::ioapic::WINDOW_SIZE;

/// A range of the memory map, as the E820 and Multiboot formats both describe it.
pub struct MapEntry {
    pub range: Range<u64>,
    pub kind: MapKind,
}

/// The discriminants are those of both formats.
#[derive(Clone, Copy)]
pub enum MapKind {
    Usable = 1,
    Reserved = 2,
}

/// Where the RAM below the device hole ends.
pub fn low_ram_end(memory: MemorySize) -> u64 {
    memory.bytes().min(DEVICE_HOLE.start)
}

/// The ranges that are backed by RAM.
pub fn ram_ranges(memory: MemorySize) -> impl Iterator<Item = Range<u64>> {
    std::iter::once(0..low_ram_end(memory)).chain(high_ram(memory))
}

/// What the guest is told about the address space.
pub fn memory_map(memory: MemorySize) -> impl Iterator<Item = MapEntry> {
    [
        (0..LEGACY_AREA.start, MapKind::Usable),
        (LEGACY_AREA, MapKind::Reserved),
        (KERNEL_START..low_ram_end(memory), MapKind::Usable),
        (PCI_ECAM, MapKind::Reserved),
    ]
    .into_iter()
    .chain(high_ram(memory).map(|range| (range, MapKind::Usable)))
    .map(|(range, kind)| MapEntry { range, kind })
}

fn high_ram(memory: MemorySize) -> Option<Range<u64>> {
    let size = memory.bytes() - low_ram_end(memory);
    (size > 0).then(|| DEVICE_HOLE.end..DEVICE_HOLE.end + size)
}
