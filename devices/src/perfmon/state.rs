//! What a snapshot holds of the perfmon device. These structs are a file format, and never change.

use serde::{Deserialize, Serialize};
use snapshot::{Bytes, State};

#[derive(Serialize, Deserialize)]
pub struct PerfmonState {
    /// By `SOURCE_` number.
    pub sources: [SourceState; 2],
}

impl State for PerfmonState {
    const KIND: &'static str = "perfmon";
    const VERSION: u32 = 1;
}

#[derive(Serialize, Deserialize)]
pub struct SourceState {
    /// By slot.
    pub is_open: Vec<bool>,
    pub owner: Option<OwnerState>,
    /// Each counter's value, as 64 little-endian bits: by unit, then by counter.
    pub counts: Bytes,
}

#[derive(Serialize, Deserialize)]
pub struct OwnerState {
    pub slot: usize,
    /// The ABI's `Event`s.
    pub events: Bytes,
    /// The ABI's `Attribute`s.
    pub attributes: Bytes,
    pub is_frozen: bool,
}
