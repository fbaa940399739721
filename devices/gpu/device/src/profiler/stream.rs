//! The PMA stream: a ring of counter records, which keeps the old ones when it is full.

use abi::gpu::Transfer;
use abi::profiler::{
    GetPut, HWPM_CYCLES, HWPM_READ_BYTES, HWPM_WRITE_BYTES, MAX_STREAM_BYTES, Record,
    STREAM_OVERFLOW,
};
use zerocopy::IntoBytes;

use crate::context::window;
use crate::counts::ChipCounts;
use crate::state::{COUNT_LIMIT, Restored, StreamState, check};
use crate::{Errno, FreeMemory, Result, require};

const RECORD_BYTES: u64 = size_of::<Record>() as u64;

#[derive(Clone, Default)]
pub struct Stream {
    ring: Vec<u8>,
    put: u64,
    unread: u64,
    produced: u64,
    lost: u64,
    has_overflowed: bool,
}

impl Stream {
    pub fn new(size: u64, free: FreeMemory) -> Result<Self> {
        let is_valid = (1..=MAX_STREAM_BYTES).contains(&size) && size.is_multiple_of(RECORD_BYTES);
        require(is_valid, Errno::INVAL)?;
        free.check(size)?;
        Ok(Self { ring: vec![0; size as usize], ..Self::default() })
    }

    pub fn size_bytes(&self) -> u64 {
        self.ring.len() as u64
    }

    pub fn restart(&mut self) {
        *self = Self { ring: std::mem::take(&mut self.ring), ..Self::default() };
    }

    pub fn clear_overflow(&mut self) {
        self.has_overflowed = false;
    }

    pub fn push(&mut self, counters: &ChipCounts, timestamp: u64) {
        self.produced += 1;
        if self.unread == self.size_bytes() {
            self.lost += 1;
            self.has_overflowed = true;
            return;
        }
        let record = Record {
            timestamp,
            cycles: counters[HWPM_CYCLES],
            read_bytes: counters[HWPM_READ_BYTES],
            write_bytes: counters[HWPM_WRITE_BYTES],
        };
        self.ring[self.put as usize..][..size_of::<Record>()].copy_from_slice(record.as_bytes());
        self.put = (self.put + RECORD_BYTES) % self.size_bytes();
        self.unread += RECORD_BYTES;
    }

    pub fn update(&mut self, state: &mut GetPut) -> Result {
        let is_valid = state.consumed <= self.unread && state.consumed.is_multiple_of(RECORD_BYTES);
        require(is_valid && state.reserved == 0, Errno::INVAL)?;
        self.unread -= state.consumed;
        *state = GetPut {
            available: self.unread,
            put: self.put,
            produced: self.produced,
            lost: self.lost,
            flags: if self.has_overflowed { STREAM_OVERFLOW } else { 0 },
            ..*state
        };
        Ok(())
    }

    pub fn read(&mut self, transfer: &Transfer, out: &mut [u8]) -> Result {
        require(transfer.buffer == 0, Errno::INVAL)?;
        let bytes = window(&mut self.ring, transfer, out)?;
        out.copy_from_slice(bytes);
        Ok(())
    }

    pub fn save(&self) -> StreamState {
        let Self { ref ring, put, unread, produced, lost, has_overflowed } = *self;
        StreamState { ring: ring.clone().into(), put, unread, produced, lost, has_overflowed }
    }

    /// Fills in a stream that was made with the saved one's size.
    pub fn restore(&mut self, saved: &StreamState) -> Restored {
        let StreamState { ref ring, put, unread, produced, lost, has_overflowed } = *saved;
        let is_valid = put < self.size_bytes()
            && unread <= self.size_bytes()
            && [put, unread].iter().all(|bytes| bytes.is_multiple_of(RECORD_BYTES))
            && lost <= produced
            && produced < COUNT_LIMIT;
        check(is_valid, "a stream")?;
        *self = Self { ring: ring.to_vec(), put, unread, produced, lost, has_overflowed };
        Ok(())
    }
}
