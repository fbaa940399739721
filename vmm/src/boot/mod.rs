//! What firmware and a boot loader would do: load the guest, describe the machine to it, and set up
//! the first vCPU to enter it.

mod acpi;
mod cmdline;
mod elf;
mod entry;
mod image;
mod linux;
mod multiboot;
mod placement;
pub mod release;
mod reset;
#[cfg(any(test, feature = "fuzzing"))]
pub mod tests;

use anyhow::Result;
use devices::GuestRam;
use engine::CpuState;

pub use cmdline::without_idle_mitigations;
pub use image::{Format, Kernel, Payload};
pub use reset::PanicSignal;

use crate::spec::MachineSpec;

/// A guest to boot.
pub struct Boot {
    pub kernel: Kernel,
    /// Linux's initrd, or a Multiboot kernel's one module.
    pub initrd: Option<Payload>,
    /// Linux also gets a console and a reboot on panic, unless this says otherwise.
    pub cmdline: String,
}

/// What kind of guest a machine runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guest {
    Builtin,
    Multiboot,
    Linux,
}

impl Guest {
    pub fn of(kernel: &Kernel) -> Self {
        match kernel.format() {
            Format::BzImage | Format::Vmlinux => Self::Linux,
            Format::Multiboot { .. } if kernel.bytes() == guest_images::BUILTIN => Self::Builtin,
            Format::Multiboot { .. } => Self::Multiboot,
        }
    }
}

/// A guest that is ready to run.
pub struct Loaded {
    /// The state of the first vCPU.
    pub entry: CpuState,
    pub panic_signal: PanicSignal,
}

/// Loads `boot` into fresh, zeroed `ram`.
pub fn load(boot: &Boot, spec: &MachineSpec, ram: &GuestRam) -> Result<Loaded> {
    acpi::write_tables(ram, spec.cpus)?;
    reset::install(ram)?;
    match boot.kernel.format() {
        Format::BzImage => linux::load_bzimage(boot, spec, ram),
        Format::Vmlinux => linux::load_vmlinux(boot, spec, ram),
        Format::Multiboot { header_offset } => multiboot::load(boot, header_offset, spec, ram),
    }
}
