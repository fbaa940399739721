//! What a snapshot holds of the sampler. These structs are a file format, and never change.
//!
//! The tables and the blocks are the guest's, in RAM.

use serde::{Deserialize, Serialize};
use snapshot::{Bytes, State};

#[derive(Serialize, Deserialize)]
pub struct SamplerState {
    pub is_reserved: bool,
    pub units: Vec<UnitState>,
}

impl State for SamplerState {
    const KIND: &'static str = "sampler";
    const VERSION: u32 = 1;
}

#[derive(Serialize, Deserialize)]
pub struct UnitState {
    /// The ABI's `Controls`.
    pub controls: Bytes,
    pub alerts: u32,
    pub error: u32,
    pub produced: u64,
}
