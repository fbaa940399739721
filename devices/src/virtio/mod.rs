//! Virtio 1.2 devices on the modern PCI transport.
//!
//! [`VirtioPci`] serves the registers on the vCPU's thread. Each [`Device`] runs on a thread of its
//! own, so that slow host I/O never holds up a vCPU.

pub mod block;
mod console;
mod entropy;
mod file_time;
pub mod fs;
pub mod net;
mod pci;
mod queue;
mod state;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod tests;
mod worker;

use std::os::fd::OwnedFd;
use std::sync::Arc;

pub use console::Port;
pub use entropy::Entropy;
pub use pci::VirtioPci;
pub use queue::{Chain, DriverError, Virtqueue};
use rustix::event::PollFlags;
use snapshot::{Section, StateError};
pub use state::TransportState;

/// What the transport tells the guest about a device.
#[derive(Clone, Debug)]
pub struct Description {
    /// The name of the device's thread, and of the device in messages.
    pub name: &'static str,
    /// The virtio device ID.
    pub id: u16,
    /// The PCI class code.
    pub class: u32,
    /// The device's own feature bits. The transport adds those that it implements.
    pub features: u64,
    /// The largest size of each queue, a power of two.
    pub queue_sizes: Vec<u16>,
    /// The device-specific configuration, which the guest can only read.
    pub config: Vec<u8>,
}

/// A host descriptor that a device waits on.
pub struct Interest {
    /// The descriptor.
    pub fd: Arc<OwnedFd>,
    /// What to wait for.
    pub events: PollFlags,
}

/// The device-specific half of a virtio device.
pub trait Device: Send + 'static {
    /// Which system calls its thread may make.
    fn role(&self) -> sandbox::Role;

    /// Describes the device. Only [`restore`](Self::restore) may change the answer, and only its
    /// configuration.
    fn describe(&self) -> Description;

    /// Does what can be done without waiting, and says what else should wake the device.
    ///
    /// Called after the guest notifies any queue. An error stops the device until it is reset.
    fn process(&mut self, queues: &mut [Virtqueue]) -> Result<Option<Interest>, DriverError>;

    /// Drops whatever belongs to the driver that has just reset the device.
    fn reset(&mut self);

    /// Makes a section of `transport` and the paused device's own state, or says why it cannot.
    fn save(&mut self, transport: TransportState) -> Result<Section, StateError>;

    /// Takes its own state from an untrusted section, and returns the transport's.
    fn restore(&mut self, section: &Section) -> Result<TransportState, StateError>;
}
