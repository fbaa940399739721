//! What a snapshot holds of the bus. Each device's own section follows it.

use serde::{Deserialize, Serialize};
use snapshot::{Bytes, State};

#[derive(Serialize, Deserialize)]
pub(super) struct BusState {
    pub config_address: u32,
    pub slots: Vec<ConfigState>,
}

impl State for BusState {
    const KIND: &'static str = "pci";
    const VERSION: u32 = 1;
}

#[derive(Serialize, Deserialize)]
pub(super) struct ConfigState {
    pub registers: Bytes,
    pub msix: Option<MsixState>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct MsixState {
    pub table: Bytes,
    pub pending_bits: Bytes,
}

#[derive(Serialize, Deserialize)]
pub(super) struct HostBridgeState {}

impl State for HostBridgeState {
    const KIND: &'static str = "host-bridge";
    const VERSION: u32 = 1;
}
