//! A virtqueue as devices use it: checked, copied in and out, and with a bound on each turn's work.

use std::ops::Range;

use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::{Queue, QueueOwnedT, QueueT};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryError};

use crate::GuestRam;

/// The flags, the index and the event field of either ring.
const RING_OVERHEAD: usize = 6;
const DESCRIPTOR_SIZE: usize = 16;
const AVAILABLE_ENTRY_SIZE: usize = 2;
const USED_ENTRY_SIZE: usize = 8;

/// A breach of the virtio specification by the guest's driver.
#[derive(Debug, thiserror::Error)]
pub enum DriverError {
    /// A ring is misaligned, has a bad size, or has a bad index.
    #[error("bad virtqueue: {0}")]
    Ring(#[from] virtio_queue::Error),
    /// A ring does not lie in RAM.
    #[error("a virtqueue lies outside RAM")]
    RingOutsideRam,
    /// A buffer does not lie in RAM.
    #[error("bad buffer: {0}")]
    Buffer(#[from] GuestMemoryError),
    /// A descriptor chain is empty, or has more descriptors than the queue.
    #[error("a descriptor chain is malformed")]
    Chain,
    /// A request is larger than the device takes.
    #[error("a request of {0} bytes is too large")]
    TooLarge(usize),
    /// A request ends before its header does.
    #[error("a request of {0} bytes is too short")]
    TooShort(usize),
    /// The buffer for a reply cannot hold it.
    #[error("a buffer is too small for a reply of {0} bytes")]
    TooSmall(usize),
}

/// Where the driver has put a queue. Nothing here is checked until the driver starts the device.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Layout {
    pub max_size: u16,
    pub size: u16,
    pub is_enabled: bool,
    pub descriptor_area: u64,
    pub driver_area: u64,
    pub device_area: u64,
}

/// The buffers of one request.
#[derive(Debug)]
pub struct Chain {
    head: u16,
    readable: Vec<(GuestAddress, usize)>,
    writable: Vec<(GuestAddress, usize)>,
}

impl Chain {
    /// How many bytes the driver has sent.
    pub fn readable_len(&self) -> usize {
        self.readable.iter().map(|(_, length)| length).sum()
    }

    /// How many bytes the device may send back.
    pub fn writable_len(&self) -> usize {
        self.writable.iter().map(|(_, length)| length).sum()
    }
}

/// One queue of a running device.
pub struct Virtqueue {
    queue: Queue,
    ram: GuestRam,
    features: u64,
    /// How many more chains this turn may take, so that a busy guest cannot keep the device.
    budget: u16,
    has_used_buffers: bool,
    is_cut_short: bool,
}

impl Virtqueue {
    // virtio-queue's own checks log with no rate limit, so ours come first, here and in `pop`.
    pub(super) fn new(layout: &Layout, features: u64, ram: GuestRam) -> Result<Self, DriverError> {
        let mut queue = Queue::new(layout.max_size)?;
        queue.set_event_idx(features & 1 << VIRTIO_RING_F_EVENT_IDX != 0);
        if layout.is_enabled {
            queue.try_set_size(layout.size)?;
            queue.try_set_desc_table_address(GuestAddress(layout.descriptor_area))?;
            queue.try_set_avail_ring_address(GuestAddress(layout.driver_area))?;
            queue.try_set_used_ring_address(GuestAddress(layout.device_area))?;
            queue.set_ready(true);

            let size = usize::from(layout.size);
            let areas = [
                (layout.descriptor_area, DESCRIPTOR_SIZE * size),
                (layout.driver_area, RING_OVERHEAD + AVAILABLE_ENTRY_SIZE * size),
                (layout.device_area, RING_OVERHEAD + USED_ENTRY_SIZE * size),
            ];
            if !areas.iter().all(|&(start, length)| ram.check_range(GuestAddress(start), length)) {
                return Err(DriverError::RingOutsideRam);
            }
        }
        Ok(Self { queue, ram, features, budget: 0, has_used_buffers: false, is_cut_short: false })
    }

    /// Whether the driver has accepted the feature with this bit number.
    pub fn has_feature(&self, bit: u32) -> bool {
        self.features >> bit & 1 != 0
    }

    /// The indices of the next request to take and of the next to hand back.
    pub(super) fn position(&self) -> (u16, u16) {
        (self.queue.next_avail(), self.queue.next_used())
    }

    /// Any values are safe: the driver's index is checked against them at each use.
    pub(super) fn at_position(mut self, next_available: u16, next_used: u16) -> Self {
        self.queue.set_next_avail(next_available);
        self.queue.set_next_used(next_used);
        self
    }

    pub(super) fn begin_turn(&mut self) {
        self.budget = self.queue.size();
        self.is_cut_short = false;
    }

    /// Has [`pop`](Self::pop) leave the other requests for another turn, so that the driver hears
    /// of those that are complete.
    pub fn yield_turn(&mut self) {
        self.budget = 0;
    }

    /// Whether the turn has earned the driver an interrupt.
    pub(super) fn end_turn(&mut self) -> bool {
        std::mem::take(&mut self.has_used_buffers)
            && self.queue.needs_notification(&self.ram).unwrap_or(true)
    }

    /// Whether the turn may have left requests, of which the driver will not notify us again.
    pub(super) fn is_cut_short(&self) -> bool {
        self.is_cut_short
    }

    /// Takes the next request.
    pub fn pop(&mut self) -> Result<Option<Chain>, DriverError> {
        if !self.queue.ready() {
            return Ok(None);
        }
        if self.budget == 0 {
            self.is_cut_short = true;
            return Ok(None);
        }
        let size = self.queue.size();
        let Some(descriptors) = self.queue.iter(&self.ram)?.next() else {
            // A request may arrive just before the driver can see that we want to be notified.
            self.is_cut_short |=
                self.queue.event_idx_enabled() && self.queue.enable_notification(&self.ram)?;
            return Ok(None);
        };
        self.budget -= 1;

        let head = descriptors.head_index();
        let mut chain = Chain { head, readable: Vec::new(), writable: Vec::new() };
        let mut is_terminated = false;
        for descriptor in descriptors.take(self.queue.max_size().into()) {
            let list =
                if descriptor.is_write_only() { &mut chain.writable } else { &mut chain.readable };
            list.push((descriptor.addr(), descriptor.len() as usize));
            is_terminated = !descriptor.has_next();
        }
        if is_terminated && head < size { Ok(Some(chain)) } else { Err(DriverError::Chain) }
    }

    /// Undoes the last [`pop`](Self::pop).
    pub fn put_back(&mut self, _chain: Chain) {
        self.queue.go_to_previous_position();
    }

    /// Replaces `request` with what the driver sent, which may be `limit` bytes at most.
    ///
    /// Working on a copy keeps the guest from changing a request after it has been checked.
    pub fn read(
        &self,
        chain: &Chain,
        limit: usize,
        request: &mut Vec<u8>,
    ) -> Result<(), DriverError> {
        let length = chain.readable_len();
        if length > limit {
            return Err(DriverError::TooLarge(length));
        }
        request.resize(length, 0);
        self.read_at(chain, 0, request)
    }

    /// Fills `bytes` with what the driver sent, from `offset` on.
    pub fn read_at(
        &self,
        chain: &Chain,
        offset: usize,
        bytes: &mut [u8],
    ) -> Result<(), DriverError> {
        if offset + bytes.len() > chain.readable_len() {
            return Err(DriverError::TooShort(chain.readable_len()));
        }
        pieces(&chain.readable, offset, bytes.len())
            .try_for_each(|(address, part)| Ok(self.ram.read_slice(&mut bytes[part], address)?))
    }

    /// Writes part of a reply, from `offset` on.
    pub fn write_at(&self, chain: &Chain, offset: usize, bytes: &[u8]) -> Result<(), DriverError> {
        if offset + bytes.len() > chain.writable_len() {
            return Err(DriverError::TooSmall(offset + bytes.len()));
        }
        pieces(&chain.writable, offset, bytes.len())
            .try_for_each(|(address, part)| Ok(self.ram.write_slice(&bytes[part], address)?))
    }

    /// Hands the chain back to the driver, with the first `written` bytes of its reply in place.
    pub fn hand_back(&mut self, chain: Chain, written: usize) -> Result<(), DriverError> {
        self.queue.add_used(&self.ram, chain.head, written as u32)?;
        self.has_used_buffers = true;
        Ok(())
    }

    /// Writes `reply` to the chain and hands the chain back to the driver.
    pub fn complete(&mut self, chain: Chain, reply: &[u8]) -> Result<(), DriverError> {
        self.write_at(&chain, 0, reply)?;
        self.hand_back(chain, reply.len())
    }
}

/// Where the `length` bytes at `offset` in a row of `buffers` lie, and which of them each piece has.
fn pieces(
    buffers: &[(GuestAddress, usize)],
    offset: usize,
    length: usize,
) -> impl Iterator<Item = (GuestAddress, Range<usize>)> {
    let mut position = 0;
    buffers.iter().filter_map(move |&(address, size)| {
        let start = position;
        position += size;
        let (from, to) = (start.max(offset), position.min(offset + length));
        // An address that saturates is not in RAM.
        (from < to).then(|| {
            let address = address.0.saturating_add((from - start) as u64);
            (GuestAddress(address), from - offset..to - offset)
        })
    })
}
