//! MSI-X: a device's vector table and pending bits.

use std::sync::{Arc, Mutex};

use snapshot::{Bytes, StateError, require};
use sync::lock;

use super::state::MsixState;
use crate::{Msi, MsiSink, access};

const MAX_VECTORS: u16 = 2048;
const ENTRY_SIZE: usize = 16;
const MESSAGE_DATA: usize = 8;
const VECTOR_CONTROL: usize = 12;
const VECTOR_MASKED: u8 = 1;

const CONTROL_FUNCTION_MASK: u16 = 1 << 14;
const CONTROL_ENABLE: u16 = 1 << 15;

/// A handle on a device's MSI-X vectors. Clones share them, and work from any thread.
#[derive(Clone)]
pub struct Msix {
    count: u16,
    state: Arc<Mutex<State>>,
    sink: Arc<dyn MsiSink>,
}

struct State {
    control: u16,
    table: Vec<u8>,
    pending_bits: Vec<u8>,
}

impl Msix {
    pub(super) const CONTROL_WRITABLE: u16 = CONTROL_ENABLE | CONTROL_FUNCTION_MASK;

    pub(super) fn new(count: u16, sink: Arc<dyn MsiSink>) -> Self {
        assert!((1..=MAX_VECTORS).contains(&count), "MSI-X cannot have {count} vectors");
        let mut entry = [0; ENTRY_SIZE];
        entry[VECTOR_CONTROL] = VECTOR_MASKED;
        let state = State {
            control: 0,
            table: entry.repeat(count.into()),
            pending_bits: vec![0; usize::from(count).div_ceil(8)],
        };
        Self { count, state: Arc::new(Mutex::new(state)), sink }
    }

    /// How many vectors there are.
    pub fn count(&self) -> u16 {
        self.count
    }

    /// Sends `vector`'s message, or holds it while the vector is masked.
    ///
    /// Nothing happens while MSI-X is off, or if there is no such vector.
    pub fn signal(&self, vector: u16) {
        let mut state = lock(&self.state);
        if vector < self.count && state.control & CONTROL_ENABLE != 0 {
            state.pending_bits[usize::from(vector / 8)] |= 1 << (vector % 8);
            state.send_if_due(vector.into(), &*self.sink);
        }
    }

    /// The table fills the first half of the BAR, and the pending bits start the second.
    fn pending_bits_offset(&self) -> u32 {
        (u32::from(self.count) * ENTRY_SIZE as u32).next_power_of_two().max(0x800)
    }

    pub(super) fn bar_size(&self) -> u32 {
        2 * self.pending_bits_offset()
    }

    /// Message Control, Table Offset/BIR and PBA Offset/BIR.
    pub(super) fn capability_body(&self, bar: usize) -> Vec<u8> {
        let table = bar as u32;
        let pending_bits = self.pending_bits_offset() | bar as u32;
        [&(self.count - 1).to_le_bytes()[..], &table.to_le_bytes(), &pending_bits.to_le_bytes()]
            .concat()
    }

    pub(super) fn set_control(&self, control: u16) {
        let mut state = lock(&self.state);
        state.control = control;
        for vector in 0..self.count {
            state.send_if_due(vector.into(), &*self.sink);
        }
    }

    pub(super) fn save(&self) -> MsixState {
        let state = lock(&self.state);
        let [table, pending_bits] = [&state.table, &state.pending_bits].map(Vec::clone);
        MsixState { table: Bytes::from(table), pending_bits: Bytes::from(pending_bits) }
    }

    /// Message Control is restored with the configuration space.
    pub(super) fn restore(&self, saved: &MsixState) -> Result<(), StateError> {
        let mut state = lock(&self.state);
        require(
            (saved.table.len(), saved.pending_bits.len())
                == (state.table.len(), state.pending_bits.len()),
            "the guest had a device with another number of MSI-X vectors",
        )?;
        state.table.copy_from_slice(&saved.table);
        state.pending_bits.copy_from_slice(&saved.pending_bits);
        Ok(())
    }

    pub(super) fn read_bar(&self, offset: u64, data: &mut [u8]) {
        let state = lock(&self.state);
        match offset.checked_sub(self.pending_bits_offset().into()) {
            Some(offset) => access::read_from(&state.pending_bits, offset, data),
            None => access::read_from(&state.table, offset, data),
        }
    }

    pub(super) fn write_bar(&self, offset: u64, data: &[u8]) {
        let offset = offset as usize;
        if !matches!(data.len(), 4 | 8) || !offset.is_multiple_of(data.len()) {
            return;
        }
        let mut state = lock(&self.state);
        if let Some(field) = state.table.get_mut(offset..offset + data.len()) {
            field.copy_from_slice(data);
            state.send_if_due(offset / ENTRY_SIZE, &*self.sink);
        }
    }
}

impl State {
    /// Sends `vector`'s message if it is pending and nothing masks it.
    fn send_if_due(&mut self, vector: usize, sink: &dyn MsiSink) {
        let entry = &self.table[vector * ENTRY_SIZE..][..ENTRY_SIZE];
        let (pending, bit) = (&mut self.pending_bits[vector / 8], 1 << (vector % 8));
        let is_open = self.control & Msix::CONTROL_WRITABLE == CONTROL_ENABLE
            && entry[VECTOR_CONTROL] & VECTOR_MASKED == 0;
        if is_open && *pending & bit != 0 {
            *pending &= !bit;
            sink.send(Msi {
                address: access::value_of(&entry[..MESSAGE_DATA]),
                data: access::value_of(&entry[MESSAGE_DATA..VECTOR_CONTROL]) as u32,
            });
        }
    }
}
