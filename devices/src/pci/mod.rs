//! One PCI bus, with memory BARs and MSI-X.
//!
//! A device builds a [`ConfigSpace`] and serves its own BARs. The bus does the rest: it places the
//! BARs, follows the guest when it moves them, and serves the MSI-X table. There are no I/O BARs
//! and no INTx lines.

mod bus;
mod config;
mod msix;
mod state;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod tests;

use std::sync::{Arc, Mutex};

use snapshot::{Section, StateError};

pub use bus::{CONFIG_PORTS, ECAM_SIZE, PciBus, PciError};
pub use config::{ConfigSpace, Identity};
pub use msix::Msix;

/// A single-function PCI device.
///
/// The guest chooses every offset, size and value. The bus only promises that a BAR access lies
/// within that BAR.
pub trait PciDevice: Send {
    /// The device's configuration space.
    fn config(&self) -> &ConfigSpace;

    /// The same, for the bus to write to.
    fn config_mut(&mut self) -> &mut ConfigSpace;

    /// Serves a read from a BAR made by [`ConfigSpace::add_bar`]. `data` starts out as zeros.
    fn read_bar(&mut self, bar: usize, offset: u64, data: &mut [u8]);

    /// Serves a write to a BAR made by [`ConfigSpace::add_bar`].
    fn write_bar(&mut self, bar: usize, offset: u64, data: &[u8]);

    /// Stops the device's own threads. From when it is [no longer busy](Self::is_busy) until
    /// [`resume`](Self::resume), the device writes no guest memory, sends no interrupt and changes
    /// none of its state by itself.
    ///
    /// No vCPU runs meanwhile, except for a debugger's single steps, whose BAR accesses must not
    /// wait for the pause to end.
    fn pause(&mut self);

    /// Whether a paused device has yet to finish work that depends on the host.
    fn is_busy(&self) -> bool {
        false
    }

    /// Ends a pause, and takes up whatever work is waiting.
    fn resume(&mut self);

    /// The paused device's state, or why it cannot be saved. The device can go on either way.
    ///
    /// The bus saves the configuration space and the MSI-X table.
    fn save(&mut self) -> Result<Section, StateError>;

    /// Gives a new, paused device the state that one like it saved. RAM, the configuration space
    /// and the MSI-X table are in place by then.
    ///
    /// `section` comes from a file, and is trusted no more than the guest is.
    fn restore(&mut self, section: &Section) -> Result<(), StateError>;
}

/// A device as the bus holds it. The device's own threads may hold it too.
pub type SharedPciDevice = Arc<Mutex<dyn PciDevice>>;

/// Writes to a device's MSI-X table, for tests that have no bus.
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) fn write_msix_table(config: &ConfigSpace, bar: usize, offset: u64, value: u64) {
    config.msix_in(bar).expect("the BAR holds the table").write_bar(offset, &value.to_le_bytes());
}
