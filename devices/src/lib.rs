//! Perfvisor's emulated devices, independent of any executor.
//!
//! Each device is a state machine with its interrupt line injected, so it can be tested with no VM.
#![cfg_attr(test, allow(clippy::disallowed_methods, reason = "tests are not confined"))]
// Fuzz targets link the test modules for their harnesses, and leave the rest of them unused.
#![cfg_attr(feature = "fuzzing", allow(unused))]

pub mod access;
pub mod apic;
pub mod fw_cfg;
pub mod gpu;
pub mod guest_log;
pub mod ioapic;
pub mod kvm_clock;
pub mod mailbox;
mod msi;
pub mod pci;
pub mod perfmon;
mod ram;
pub mod rtc;
pub mod sampler;
pub mod serial;
pub mod system_control;
pub mod traffic;
pub mod virtio;

pub use msi::{Msi, MsiSink};
pub use ram::{
    GuestRam, GuestRamError, WriteWatch, allocate_ram, allocate_shared_ram, watch_writes,
};

/// The fuzz harnesses, which lie among each device's tests.
#[cfg(feature = "fuzzing")]
pub mod fuzz {
    pub use crate::apic::tests::fuzz as apic;
    pub use crate::fw_cfg::tests::fuzz as fw_cfg;
    pub use crate::ioapic::tests::fuzz as ioapic;
    pub use crate::pci::tests::fuzz as pci;
    pub use crate::perfmon::tests::fuzz as perfmon;
    pub use crate::rtc::tests::fuzz as rtc;
    pub use crate::sampler::tests::fuzz as sampler;
    pub use crate::serial::tests::fuzz as serial;
    pub use crate::virtio::fs::tests::random::fuzz as file_system;
    pub use crate::virtio::tests::random::{
        fuzz_block as block, fuzz_console as console, fuzz_entropy as entropy, fuzz_net as net,
        fuzz_transport as virtio_transport,
    };
}
