//! The producer's walk over the guest's tables and blocks.
//!
//! The guest can rewrite them at any time, so every address is checked as it is used, and one sample
//! reads at most three table entries however they are linked.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU64, Ordering};

use abi::sampler::*;
use vm_memory::bitmap::Bitmap;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, VolatileMemory};
use zerocopy::IntoBytes;

use crate::GuestRam;

const TABLE_ENTRY_SIZE: u64 = 8;
const FORMAT_SIZE: usize = size_of::<u16>();

/// A fault in the guest's structures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("the guest's entry address is not a slot of the current block")]
    EntryAddress,
    #[error("the guest's table of blocks is not valid")]
    TableEntry,
}

impl Fault {
    pub fn alert(self) -> u32 {
        match self {
            Self::EntryAddress => ALERT_BAD_ENTRY_ADDRESS,
            Self::TableEntry => ALERT_BAD_TABLE_ENTRY,
        }
    }
}

/// Appends a sample at the position in `controls`, and moves that on. Returns whether a block that
/// asked for an alert has filled.
pub fn append(
    ram: &GuestRam,
    controls: &mut Controls,
    basic: &BasicEntry,
    diagnostic: Option<&DiagnosticEntry>,
) -> Result<bool, Fault> {
    let diagnostic = diagnostic.map_or(&[][..], IntoBytes::as_bytes);
    let size = (size_of::<BasicEntry>() + diagnostic.len()) as u64;
    let block = Block::named_by(ram, controls.table_entry)?;
    let offset = controls.data_entry.wrapping_sub(block.address);
    if !offset.is_multiple_of(size) || offset > TRAILER_OFFSET - size {
        return Err(Fault::EntryAddress);
    }

    if block.is_full()? {
        block.change_state(|state| state.fetch_add(1 << STATE_LOST_SHIFT, Ordering::Relaxed))?;
        return Ok(false);
    }
    block.write(offset + FORMAT_SIZE as u64, &basic.as_bytes()[FORMAT_SIZE..])?;
    block.write(offset + size_of::<BasicEntry>() as u64, diagnostic)?;
    ram.store(basic.format, GuestAddress(controls.data_entry), Ordering::Release)
        .map_err(|_| Fault::EntryAddress)?;
    if offset + 2 * size <= TRAILER_OFFSET {
        controls.data_entry += size;
        return Ok(false);
    }

    let wants_alert = block.close(diagnostic.len() as u16, basic.timestamp)?;
    controls.table_entry = next_table_entry(ram, controls.table_entry)?;
    controls.data_entry = Block::named_by(ram, controls.table_entry)?.address;
    Ok(wants_alert)
}

/// What follows the valid `entry`, after at most one link.
fn next_table_entry(ram: &GuestRam, entry: u64) -> Result<u64, Fault> {
    let next = entry + TABLE_ENTRY_SIZE;
    if next.is_multiple_of(BLOCK_SIZE) {
        // The table had no link.
        return Err(Fault::TableEntry);
    }
    match read_table_entry(ram, next)? {
        block if block & TABLE_LINK == 0 => Ok(next),
        link if link % BLOCK_SIZE == TABLE_LINK => Ok(link - TABLE_LINK),
        _ => Err(Fault::TableEntry),
    }
}

fn read_table_entry(ram: &GuestRam, entry: u64) -> Result<u64, Fault> {
    // This refuses an address that is not aligned.
    ram.load(GuestAddress(entry), Ordering::Acquire).map_err(|_| Fault::TableEntry)
}

/// A block that lies wholly in RAM.
struct Block<'a> {
    ram: &'a GuestRam,
    address: u64,
}

impl<'a> Block<'a> {
    /// A link is not aligned as a block is, so it is a fault here.
    fn named_by(ram: &'a GuestRam, table_entry: u64) -> Result<Self, Fault> {
        let address = read_table_entry(ram, table_entry)?;
        let is_valid = address.is_multiple_of(BLOCK_SIZE)
            && ram.get_slice(GuestAddress(address), BLOCK_SIZE as usize).is_ok();
        is_valid.then_some(Self { ram, address }).ok_or(Fault::TableEntry)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), Fault> {
        let address = GuestAddress(self.address + offset);
        self.ram.write_slice(bytes, address).map_err(|_| Fault::TableEntry)
    }

    fn is_full(&self) -> Result<bool, Fault> {
        let state = self.ram.load(GuestAddress(self.address + TRAILER_OFFSET), Ordering::Acquire);
        state.map(|state: u64| state & STATE_FULL != 0).map_err(|_| Fault::TableEntry)
    }

    /// The driver may change the state from another vCPU, so only atomic operations touch it.
    fn change_state(&self, operation: impl FnOnce(&AtomicU64) -> u64) -> Result<u64, Fault> {
        let (address, size) = (GuestAddress(self.address + TRAILER_OFFSET), size_of::<u64>());
        let slice = self.ram.get_slice(address, size).map_err(|_| Fault::TableEntry)?;
        let old = operation(slice.get_atomic_ref(0).map_err(|_| Fault::TableEntry)?);
        slice.bitmap().mark_dirty(0, size);
        Ok(old)
    }

    /// Stamps the trailer, and only then hands the block over. Returns whether it wants an alert.
    fn close(&self, diagnostic_size: u16, timestamp: u64) -> Result<bool, Fault> {
        let basic_size = size_of::<BasicEntry>() as u16;
        let trailer = Trailer { basic_size, diagnostic_size, timestamp, ..Trailer::default() };
        let stamp = offset_of!(Trailer, basic_size)..offset_of!(Trailer, software);
        self.write(TRAILER_OFFSET + stamp.start as u64, &trailer.as_bytes()[stamp])?;
        let old = self.change_state(|state| state.fetch_or(STATE_FULL, Ordering::Release))?;
        Ok(old & STATE_ALERT != 0)
    }
}
