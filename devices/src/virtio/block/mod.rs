//! The block device (virtio 1.2, section 5.2), on a raw image.
//!
//! Requests are served in order. A write completes once the host's kernel has it, so it outlives
//! this process; a flush completes once `fdatasync` has returned, so it outlives the host.

mod image;

use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use snapshot::{Section, StateError, require};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_SIZE_MAX,
    VIRTIO_BLK_ID_BYTES, VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK, VIRTIO_BLK_S_UNSUPP,
    VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
};
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use image::{Image, ImageError};

use super::state::BlockState;
use super::{Chain, Description, Device, DriverError, Interest, TransportState, Virtqueue};
use crate::guest_log;

const CLASS_STORAGE_OTHER: u32 = 0x01_80_00;
const SECTOR_SIZE: u64 = 512;
const QUEUE_SIZE: u16 = 256;
/// The header and the status take a descriptor each.
const MAX_SEGMENTS: usize = QUEUE_SIZE as usize - 2;
const MAX_SEGMENT_SIZE: usize = 64 << 10;
const MAX_TRANSFER: usize = MAX_SEGMENTS * MAX_SEGMENT_SIZE;
/// Data passes through a buffer of this size, so that scattered pages cost one system call.
const BUFFER_SIZE: usize = 256 << 10;
/// A turn takes no more requests after this long: an interrupt, a reset and a pause wait for it.
const LONGEST_TURN: Duration = Duration::from_micros(500);

/// The start of `struct virtio_blk_req`.
#[derive(Default, FromBytes, IntoBytes)]
#[repr(C)]
struct Header {
    kind: u32,
    reserved: u32,
    sector: u64,
}

/// The start of `struct virtio_blk_config`.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Config {
    capacity: u64,
    size_max: u32,
    seg_max: u32,
}

/// Why a request was not carried out.
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Driver(#[from] DriverError),
    #[error(transparent)]
    Host(#[from] io::Error),
    #[error("it is too large, or not for whole sectors of the disk")]
    Range,
    #[error("the disk is read-only")]
    ReadOnly,
    #[error("it is of an unknown type")]
    Unsupported,
}

/// The device.
pub struct Block {
    image: Image,
    serial: [u8; VIRTIO_BLK_ID_BYTES as usize],
    buffer: Vec<u8>,
    is_vouched_for: bool,
}

impl Block {
    /// Serves `image`, with as much of `serial` as the device's 20 bytes hold.
    pub fn new(image: Image, serial: &str) -> Self {
        let serial = std::array::from_fn(|at| serial.as_bytes().get(at).copied().unwrap_or(0));
        Self { image, serial, buffer: vec![0; BUFFER_SIZE], is_vouched_for: false }
    }

    /// With `true`, a restore takes the user's word that the image holds what the saved disk did.
    pub fn vouched_for(self, is_vouched_for: bool) -> Self {
        Self { is_vouched_for, ..self }
    }

    fn serve(&mut self, queue: &mut Virtqueue, chain: Chain) -> Result<(), DriverError> {
        let mut header = Header::default();
        queue.read_at(&chain, 0, header.as_mut_bytes())?;
        let room = chain.writable_len().checked_sub(1).ok_or(DriverError::TooSmall(1))?;
        let outcome = match header.kind {
            VIRTIO_BLK_T_IN => self.read(queue, &chain, header.sector, room).map(|()| room),
            VIRTIO_BLK_T_OUT => self.write(queue, &chain, header.sector).map(|()| 0),
            VIRTIO_BLK_T_FLUSH => self.image.flush().map(|()| 0).map_err(Failure::from),
            VIRTIO_BLK_T_GET_ID => {
                let serial = &self.serial[..room.min(self.serial.len())];
                queue.write_at(&chain, 0, serial).map(|()| serial.len()).map_err(Failure::from)
            }
            _ => Err(Failure::Unsupported),
        };
        let (status, length) = match outcome {
            Ok(length) => (VIRTIO_BLK_S_OK, length),
            Err(Failure::Driver(error)) => return Err(error),
            Err(Failure::Unsupported) => (VIRTIO_BLK_S_UNSUPP, 0),
            Err(failure) => {
                guest_log!(Warn, "a request to {} failed: {failure}", self.image.path.display());
                (VIRTIO_BLK_S_IOERR, 0)
            }
        };
        queue.write_at(&chain, room, &[status as u8])?;
        // The count may only cover bytes that were written, from the first on.
        queue.hand_back(chain, if length == room { room + 1 } else { length })
    }

    fn read(
        &mut self,
        queue: &Virtqueue,
        chain: &Chain,
        sector: u64,
        length: usize,
    ) -> Result<(), Failure> {
        let start = self.locate(sector, length)?;
        for done in (0..length).step_by(BUFFER_SIZE) {
            let part = &mut self.buffer[..BUFFER_SIZE.min(length - done)];
            self.image.file.read_exact_at(part, start + done as u64)?;
            queue.write_at(chain, done, part)?;
        }
        Ok(())
    }

    fn write(&mut self, queue: &Virtqueue, chain: &Chain, sector: u64) -> Result<(), Failure> {
        if self.image.is_read_only {
            return Err(Failure::ReadOnly);
        }
        let length = chain.readable_len() - size_of::<Header>();
        let start = self.locate(sector, length)?;
        for done in (0..length).step_by(BUFFER_SIZE) {
            let part = &mut self.buffer[..BUFFER_SIZE.min(length - done)];
            queue.read_at(chain, size_of::<Header>() + done, part)?;
            self.image.file.write_all_at(part, start + done as u64)?;
        }
        // A driver that cannot flush is promised that each write is stable (section 5.2.6.2).
        if !queue.has_feature(VIRTIO_BLK_F_FLUSH) {
            self.image.flush()?;
        }
        Ok(())
    }

    /// The offset of a transfer in the image, which no request may grow.
    fn locate(&self, sector: u64, length: usize) -> Result<u64, Failure> {
        let start = sector.saturating_mul(SECTOR_SIZE);
        let is_valid = length <= MAX_TRANSFER
            && (length as u64).is_multiple_of(SECTOR_SIZE)
            && start.saturating_add(length as u64) <= self.image.size;
        is_valid.then_some(start).ok_or(Failure::Range)
    }
}

impl Device for Block {
    fn role(&self) -> sandbox::Role {
        sandbox::Role::Disk
    }

    fn describe(&self) -> Description {
        let access = if self.image.is_read_only { VIRTIO_BLK_F_RO } else { VIRTIO_BLK_F_FLUSH };
        let features =
            [VIRTIO_BLK_F_SIZE_MAX, VIRTIO_BLK_F_SEG_MAX, VIRTIO_RING_F_EVENT_IDX, access];
        let config = Config {
            capacity: self.image.size / SECTOR_SIZE,
            size_max: MAX_SEGMENT_SIZE as u32,
            seg_max: MAX_SEGMENTS as u32,
        };
        Description {
            name: "virtio-blk",
            id: VIRTIO_ID_BLOCK as u16,
            class: CLASS_STORAGE_OTHER,
            features: features.iter().map(|bit| 1 << bit).sum(),
            queue_sizes: vec![QUEUE_SIZE],
            config: config.as_bytes().into(),
        }
    }

    fn process(&mut self, queues: &mut [Virtqueue]) -> Result<Option<Interest>, DriverError> {
        let (queue, began) = (&mut queues[0], Instant::now());
        while let Some(chain) = queue.pop()? {
            self.serve(queue, chain)?;
            if began.elapsed() > LONGEST_TURN {
                queue.yield_turn();
            }
        }
        Ok(None)
    }

    fn reset(&mut self) {}

    /// The image is no part of the snapshot, but it is made as durable.
    fn save(&mut self, transport: TransportState) -> Result<Section, StateError> {
        let image = &mut self.image;
        image.flush().map_err(|error| {
            StateError::new(format_args!("cannot flush the disk {}: {error}", image.path.display()))
        })?;
        image.outwait_clock();
        let (size, is_read_only, modified) = (image.size, image.is_read_only, image.modified());
        Ok(Section::new(&BlockState { transport, size, is_read_only, modified }))
    }

    fn restore(&mut self, section: &Section) -> Result<TransportState, StateError> {
        let BlockState { transport, size, is_read_only, modified } = section.decode()?;
        let (image, path) = (&self.image, self.image.path.display());
        require(
            size == image.size,
            format_args!(
                "its disk had {size} bytes, and {path} has {}; give the same disks in the same order",
                image.size
            ),
        )?;
        let (was, next_step) =
            if is_read_only { ("read-only", "add") } else { ("writable", "drop") };
        require(
            is_read_only == image.is_read_only,
            format_args!("its disk was {was}; {next_step} the `,ro` after {path}"),
        )?;
        let doubt = match modified.zip(image.modified()) {
            _ if self.is_vouched_for => return Ok(transport),
            Some((then, now)) if then == now => return Ok(transport),
            Some(_) => "was written after the snapshot, or copied without `cp -p`",
            None if is_read_only => return Ok(transport),
            None => "cannot be shown unchanged, since a block device has no time of modification",
        };
        require(
            is_read_only,
            format_args!(
                "{path} {doubt}, and the guest would corrupt a disk that has changed. Give --disk a \
                 copy from the time of the snapshot, or boot this one afresh; if it does hold just \
                 what it held then, add --disks-unchanged"
            ),
        )?;
        log::warn!("{path} {doubt}; if it has changed, the guest will misread it");
        Ok(transport)
    }
}
