//! The entropy device (virtio 1.2, section 5.4): bytes from the host kernel's generator.

use rustix::io::retry_on_intr;
use rustix::rand::{GetRandomFlags, getrandom};
use snapshot::{Section, StateError};
use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use super::state::EntropyState;
use super::{Description, Device, DriverError, Interest, TransportState, Virtqueue};
use crate::guest_log;

const CLASS_OTHER: u32 = 0xFF_00_00;
const QUEUE_SIZE: u16 = 8;
/// The device may fill less than a whole buffer.
const MAX_REPLY: usize = 4096;

/// The device. It keeps no bytes, so two guests restored from one snapshot get different ones.
pub struct Entropy;

impl Device for Entropy {
    fn role(&self) -> sandbox::Role {
        sandbox::Role::Stream
    }

    fn describe(&self) -> Description {
        Description {
            name: "virtio-rng",
            id: VIRTIO_ID_RNG as u16,
            class: CLASS_OTHER,
            features: 0,
            queue_sizes: vec![QUEUE_SIZE],
            config: Vec::new(),
        }
    }

    fn process(&mut self, queues: &mut [Virtqueue]) -> Result<Option<Interest>, DriverError> {
        let (queue, mut bytes) = (&mut queues[0], [0; MAX_REPLY]);
        while let Some(chain) = queue.pop()? {
            let wanted = chain.writable_len().min(MAX_REPLY);
            let length = retry_on_intr(|| getrandom(&mut bytes[..wanted], GetRandomFlags::empty()))
                .inspect_err(|error| guest_log!(Warn, "the host gives no entropy: {error}"));
            queue.complete(chain, &bytes[..length.unwrap_or(0)])?;
        }
        Ok(None)
    }

    fn reset(&mut self) {}

    fn save(&mut self, transport: TransportState) -> Result<Section, StateError> {
        Ok(Section::new(&EntropyState { transport }))
    }

    fn restore(&mut self, section: &Section) -> Result<TransportState, StateError> {
        section.decode().map(|EntropyState { transport }| transport)
    }
}
