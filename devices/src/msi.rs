//! Message-signalled interrupts: the one way in which a device reaches the local APICs.

/// An interrupt message, as a write to the 0xFEEx_xxxx range (SDM vol. 3, "Message Signalled
/// Interrupts").
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Msi {
    /// The message address: the destination and its mode.
    pub address: u64,
    /// The message data: the vector, the delivery mode and the trigger mode.
    pub data: u32,
}

/// Takes interrupt messages, from any thread.
pub trait MsiSink: Send + Sync {
    /// Delivers `message`. It takes no device's lock, so a device may call it with its own held.
    fn send(&self, message: Msi);
}

/// A sink that keeps what it is sent, for tests.
impl MsiSink for std::sync::Mutex<Vec<Msi>> {
    fn send(&self, message: Msi) {
        sync::lock(self).push(message);
    }
}
