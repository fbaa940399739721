//! Perfvisor's emulated devices, independent of any executor.
//!
//! Each device is a state machine with its interrupt line injected, so it can be tested with no VM.

pub mod access;
pub mod guest_log;
mod msi;
pub mod pci;
mod ram;
mod sync;

pub use msi::{Msi, MsiSink};
pub use ram::{GuestRam, GuestRamError, WriteWatch, allocate_ram, watch_writes};
pub use sync::lock;
