//! Perfvisor's emulated devices, independent of any executor.
//!
//! Each device is a state machine with its interrupt line injected, so it can be tested with no VM.
#![cfg_attr(test, allow(clippy::disallowed_methods, reason = "tests are not confined"))]

pub mod access;
pub mod apic;
pub mod command;
pub mod fw_cfg;
pub mod gpu;
pub mod guest_log;
pub mod ioapic;
mod msi;
pub mod pci;
pub mod perfmon;
mod ram;
pub mod rtc;
pub mod sampler;
pub mod serial;
mod sync;
pub mod system_control;
pub mod traffic;
pub mod virtio;

pub use msi::{Msi, MsiSink};
pub use ram::{GuestRam, GuestRamError, WriteWatch, allocate_ram, watch_writes};
pub use sync::lock;
