//! The network device (virtio 1.2, section 5.1), on a tap.
//!
//! A tap speaks the device's own header, so checksums and TCP segmentation are left to whichever
//! kernel needs them. The host's kernel checks the header of each frame that it is given.

mod mac;
mod tap;

use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::event::PollFlags;
use rustix::io::Errno;
use snapshot::{Section, StateError, require};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::{
    VIRTIO_NET_F_CSUM, VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_GUEST_TSO4, VIRTIO_NET_F_GUEST_TSO6,
    VIRTIO_NET_F_HOST_TSO4, VIRTIO_NET_F_HOST_TSO6, VIRTIO_NET_F_MAC, VIRTIO_NET_HDR_F_NEEDS_CSUM,
    VIRTIO_NET_HDR_GSO_NONE, VIRTIO_NET_HDR_GSO_TCPV4, VIRTIO_NET_HDR_GSO_TCPV6,
};
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;

pub use mac::Mac;
pub use tap::{TapError, open_tap};

use super::state::NetState;
use super::{Description, Device, DriverError, Interest, TransportState, Virtqueue};
use crate::guest_log;

const CLASS_ETHERNET: u32 = 0x02_00_00;
const RECEIVE_QUEUE: usize = 0;
const TRANSMIT_QUEUE: usize = 1;
const QUEUE_SIZES: [u16; 2] = [256, 256];
const FEATURES: [u32; 8] = [
    VIRTIO_NET_F_MAC,
    VIRTIO_NET_F_CSUM,
    VIRTIO_NET_F_HOST_TSO4,
    VIRTIO_NET_F_HOST_TSO6,
    VIRTIO_NET_F_GUEST_CSUM,
    VIRTIO_NET_F_GUEST_TSO4,
    VIRTIO_NET_F_GUEST_TSO6,
    VIRTIO_RING_F_EVENT_IDX,
];

// `struct virtio_net_hdr`.
const FLAGS: usize = 0;
const GSO_TYPE: usize = 1;
const NUM_BUFFERS: usize = 10;
const HEADER_SIZE: usize = 12;
/// The largest IP packet, with room to spare for the headers in front of it.
const MAX_FRAME: usize = (64 << 10) + 128;

/// The device.
pub struct Net {
    tap: Arc<OwnedFd>,
    mac: Mac,
    /// Whether a snapshot with another address is refused. Otherwise its address is taken.
    is_mac_fixed: bool,
    /// The `TUN_F_` flags that the tap was last given.
    offloads: libc::c_uint,
    is_tap_gone: bool,
    frame: Vec<u8>,
}

impl Net {
    /// A device on `tap`, which is from [`open_tap`] or acts like one and does not block.
    pub fn new(tap: OwnedFd, mac: Mac) -> Self {
        Self {
            tap: Arc::new(tap),
            mac,
            is_mac_fixed: false,
            offloads: 0,
            is_tap_gone: false,
            frame: vec![0; MAX_FRAME],
        }
    }

    /// Marks the address as the user's choice, which a snapshot may not override.
    pub fn with_fixed_mac(self) -> Self {
        Self { is_mac_fixed: true, ..self }
    }

    /// Has the host send only what this driver can take.
    fn follow_features(&mut self, queue: &Virtqueue) {
        let flag = |feature, flag| if queue.has_feature(feature) { flag } else { 0 };
        let segmentation = flag(VIRTIO_NET_F_GUEST_TSO4, libc::TUN_F_TSO4)
            | flag(VIRTIO_NET_F_GUEST_TSO6, libc::TUN_F_TSO6);
        let offloads = flag(VIRTIO_NET_F_GUEST_CSUM, libc::TUN_F_CSUM | segmentation);
        if std::mem::replace(&mut self.offloads, offloads) != offloads
            && let Err(error) = tap::set_offloads(&self.tap, offloads)
        {
            guest_log!(Warn, "the tap of {} refuses its offloads: {error}", self.mac);
        }
    }

    /// Moves frames from the guest to the tap. Returns true if the tap is full.
    fn transmit(&mut self, queue: &mut Virtqueue) -> Result<bool, DriverError> {
        while let Some(chain) = queue.pop()? {
            let length = chain.readable_len();
            let frame = self.frame.get_mut(..length).ok_or(DriverError::TooLarge(length))?;
            queue.read_at(&chain, 0, frame)?;
            match rustix::io::write(&self.tap, frame) {
                Ok(_) => {}
                Err(Errno::AGAIN | Errno::INTR) => {
                    queue.put_back(chain);
                    return Ok(true);
                }
                // The tap is down or the frame is malformed, and a wire would lose it too.
                Err(error) => guest_log!(Debug, "dropped a frame from {}: {error}", self.mac),
            }
            queue.hand_back(chain, 0)?;
        }
        Ok(false)
    }

    /// Moves frames from the tap to the guest. Returns true if the guest has room for more.
    ///
    /// While it has none, frames wait in the tap's own queue, whose length the host sets.
    fn receive(&mut self, queue: &mut Virtqueue) -> Result<bool, DriverError> {
        while !self.is_tap_gone
            && let Some(chain) = queue.pop()?
        {
            match rustix::io::read(&self.tap, &mut self.frame[..]) {
                Ok(length @ HEADER_SIZE..MAX_FRAME)
                    if length <= chain.writable_len() && self.adapt_header() =>
                {
                    queue.complete(chain, &self.frame[..length])?;
                    continue;
                }
                Err(Errno::AGAIN | Errno::INTR) => {
                    queue.put_back(chain);
                    return Ok(true);
                }
                // The tap says EINVAL of a frame that its header cannot describe.
                Ok(_) | Err(Errno::INVAL) => {
                    guest_log!(Debug, "dropped a frame that {} cannot take", self.mac);
                }
                Err(error) => {
                    log::warn!("{} is cut off, because its tap is gone: {error}", self.mac);
                    self.is_tap_gone = true;
                }
            }
            queue.put_back(chain);
        }
        Ok(false)
    }

    /// Finishes a received frame's header. Returns false if the frame needs an offload that is off,
    /// as one that was queued for an earlier driver may.
    fn adapt_header(&mut self) -> bool {
        let header = &mut self.frame[..HEADER_SIZE];
        header[NUM_BUFFERS..].copy_from_slice(&1u16.to_le_bytes());
        let needs_checksum = u32::from(header[FLAGS]) & VIRTIO_NET_HDR_F_NEEDS_CSUM != 0;
        if self.offloads == 0 {
            header[FLAGS] = 0;
        }
        let needed = match header[GSO_TYPE].into() {
            VIRTIO_NET_HDR_GSO_NONE if needs_checksum => libc::TUN_F_CSUM,
            VIRTIO_NET_HDR_GSO_NONE => 0,
            VIRTIO_NET_HDR_GSO_TCPV4 => libc::TUN_F_TSO4,
            VIRTIO_NET_HDR_GSO_TCPV6 => libc::TUN_F_TSO6,
            _ => return false,
        };
        needed & !self.offloads == 0
    }
}

impl Device for Net {
    fn role(&self) -> sandbox::Role {
        sandbox::Role::Network
    }

    fn describe(&self) -> Description {
        Description {
            name: "virtio-net",
            id: VIRTIO_ID_NET as u16,
            class: CLASS_ETHERNET,
            features: FEATURES.iter().map(|bit| 1 << bit).sum(),
            queue_sizes: QUEUE_SIZES.into(),
            config: self.mac.0.into(),
        }
    }

    fn process(&mut self, queues: &mut [Virtqueue]) -> Result<Option<Interest>, DriverError> {
        self.follow_features(&queues[RECEIVE_QUEUE]);
        let mut events = PollFlags::empty();
        events.set(PollFlags::OUT, self.transmit(&mut queues[TRANSMIT_QUEUE])?);
        events.set(PollFlags::IN, self.receive(&mut queues[RECEIVE_QUEUE])?);
        Ok((!events.is_empty()).then(|| Interest { fd: Arc::clone(&self.tap), events }))
    }

    fn reset(&mut self) {}

    /// Frames that wait in the tap are left there, as on a wire.
    fn save(&mut self, transport: TransportState) -> Result<Section, StateError> {
        Ok(Section::new(&NetState { transport, mac: self.mac.to_string() }))
    }

    fn restore(&mut self, section: &Section) -> Result<TransportState, StateError> {
        let NetState { transport, mac } = section.decode()?;
        let mac = mac.parse().map_err(|_| StateError::new("its MAC address is not valid"))?;
        require(
            mac == self.mac || !self.is_mac_fixed,
            format_args!("its guest has the address {mac}, not {}; leave out mac=", self.mac),
        )?;
        self.mac = mac;
        Ok(transport)
    }
}
