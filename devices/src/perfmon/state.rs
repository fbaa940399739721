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

#[cfg(test)]
mod tests {
    use super::*;

    /// The snapshot in `tests/fixtures` pins the rest, but has no owner.
    #[test]
    fn an_owner_keeps_its_encoding() {
        let source = |owner| SourceState { is_open: Vec::new(), owner, counts: Bytes::new() };
        let (events, attributes) = (Bytes::from([2]), Bytes::from([3]));
        let owner = OwnerState { slot: 1, events, attributes, is_frozen: true };
        let state = PerfmonState { sources: [source(None), source(Some(owner))] };
        let owner = b"\xA4\x64slot\x01\x66events\x41\x02\x6Aattributes\x41\x03\x69is_frozen\xF5";
        let end = [&owner[..], b"\x66counts\x40"].concat();
        assert!(snapshot::Section::new(&state).body().ends_with(&end));
    }
}
