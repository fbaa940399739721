//! What a snapshot holds of each virtio device. These structs are a file format, and never change.
//!
//! A device is paused between two requests, so all that is under way lies in its rings, in RAM.

use serde::{Deserialize, Serialize};
use snapshot::State;

/// The transport's part of a device's saved state.
#[derive(Serialize, Deserialize)]
pub struct TransportState {
    pub(super) device_features: u64,
    pub(super) driver_features: u64,
    pub(super) device_feature_select: u32,
    pub(super) driver_feature_select: u32,
    /// As the driver reads it.
    pub(super) status: u8,
    pub(super) config_vector: u16,
    pub(super) queue_select: u16,
    pub(super) queues: Vec<QueueState>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct QueueState {
    pub size: u16,
    pub is_enabled: bool,
    pub vector: u16,
    pub descriptor_area: u64,
    pub driver_area: u64,
    pub device_area: u64,
    pub next_available: u16,
    pub next_used: u16,
}

#[derive(Serialize, Deserialize)]
pub(super) struct BlockState {
    pub transport: TransportState,
    pub size: u64,
    pub is_read_only: bool,
    /// When a regular file was last written, in seconds and nanoseconds since 1970.
    pub modified: Option<(i64, i64)>,
}

impl State for BlockState {
    const KIND: &'static str = "virtio-blk";
    const VERSION: u32 = 1;
}

#[derive(Serialize, Deserialize)]
pub(super) struct NetState {
    pub transport: TransportState,
    pub mac: String,
}

impl State for NetState {
    const KIND: &'static str = "virtio-net";
    const VERSION: u32 = 1;
}

#[derive(Serialize, Deserialize)]
pub(super) struct EntropyState {
    pub transport: TransportState,
}

impl State for EntropyState {
    const KIND: &'static str = "virtio-rng";
    const VERSION: u32 = 1;
}
