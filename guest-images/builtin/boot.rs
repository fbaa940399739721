//! Starting the first processor and the others, and what the boot loader tells us.

use core::ffi::CStr;

use crate::tables::{self, MAX_CPUS};
use crate::x86::{self, msr};

core::arch::global_asm!(
    include_str!("boot.s"),
    KERNEL_CODE = const tables::KERNEL_CODE,
    KERNEL_DATA = const tables::KERNEL_DATA,
    KERNEL_CODE_DESCRIPTOR = const tables::KERNEL_CODE_DESCRIPTOR,
    KERNEL_DATA_DESCRIPTOR = const tables::KERNEL_DATA_DESCRIPTOR,
    MAX_CPUS = const MAX_CPUS,
    STACK_SIZE = const 32 * 1024,
    start = sym crate::start,
);

unsafe extern "C" {
    static trampoline_start: u8;
    static trampoline_end: u8;
}

/// The start of the Multiboot information structure.
#[repr(C)]
pub struct MultibootInfo {
    flags: u32,
    mem_lower: u32,
    mem_upper: u32,
    boot_device: u32,
    cmdline: u32,
}

impl MultibootInfo {
    pub fn command_line(&self) -> &str {
        const HAS_CMDLINE: u32 = 1 << 2;
        if self.flags & HAS_CMDLINE == 0 {
            return "";
        }
        // SAFETY: with that flag, the loader left a C string at this identity-mapped address.
        let text = unsafe { CStr::from_ptr(self.cmdline as usize as *const _) };
        text.to_str().unwrap_or("")
    }

    /// The address at which the RAM above 1 MiB ends.
    pub fn memory_end(&self) -> usize {
        (1024 + self.mem_upper as usize) * 1024
    }
}

/// Asks fw_cfg how many processors the machine has.
pub fn processor_count() -> usize {
    const SELECTOR: u16 = 0x510;
    const DATA: u16 = 0x511;
    const FW_CFG_NB_CPUS: u16 = 5;
    x86::out16(SELECTOR, FW_CFG_NB_CPUS);
    u16::from_le_bytes([x86::in8(DATA), x86::in8(DATA)]).into()
}

/// Switches this processor's local APIC on, in x2APIC mode.
pub fn enable_apic() {
    const EN_EXTD: u64 = 0b11 << 10;
    const SOFTWARE_ENABLE: u64 = 1 << 8;
    const SPURIOUS_VECTOR: u64 = 0xFF;
    x86::wrmsr(msr::APIC_BASE, x86::rdmsr(msr::APIC_BASE) | EN_EXTD);
    x86::wrmsr(msr::X2APIC_SVR, SOFTWARE_ENABLE | SPURIOUS_VECTOR);
}

/// Sends every other processor to [`crate::start`]. This overwrites the loader's information.
pub fn start_other_processors() {
    const TRAMPOLINE: usize = 0x8000;
    const ALL_BUT_SELF: u64 = 0b11 << 18;
    const INIT: u64 = 0x4500;
    const START_UP: u64 = 0x4600;
    let (start, end) = (&raw const trampoline_start, &raw const trampoline_end);
    // SAFETY: the source is the trampoline, and nothing of ours lives below 1 MiB.
    unsafe { start.copy_to_nonoverlapping(TRAMPOLINE as *mut u8, end.addr() - start.addr()) };
    enable_apic();
    x86::wrmsr(msr::X2APIC_ICR, ALL_BUT_SELF | INIT);
    x86::wrmsr(msr::X2APIC_ICR, ALL_BUT_SELF | START_UP | (TRAMPOLINE >> 12) as u64);
}
