//! A virtio console (virtio 1.2, section 5.3) with one plain port: a byte stream to a host socket.
//!
//! The port is no terminal, so the guest's kernel neither changes its bytes nor adds its own.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::event::PollFlags;
use rustix::io::Errno;
use snapshot::{Section, StateError};
use virtio_bindings::virtio_ids::VIRTIO_ID_CONSOLE;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Description, Device, DriverError, Interest, TransportState, Virtqueue};

const UNSAVABLE: &str = "a guest that runs a COMMAND is tied to the host's streams and open files; boot it from a \
    --disk instead";
const CLASS_COMMUNICATION_OTHER: u32 = 0x07_80_00;
const VIRTIO_CONSOLE_F_MULTIPORT: u64 = 1 << 1;

const RECEIVE_QUEUE: usize = 0;
const TRANSMIT_QUEUE: usize = 1;
const CONTROL_RECEIVE_QUEUE: usize = 2;
const CONTROL_TRANSMIT_QUEUE: usize = 3;
/// Linux fills each receive queue with pages while it boots, so they are short.
const QUEUE_SIZES: [u16; 4] = [64, 64, 4, 4];
/// The most that is moved through one chain.
const MAX_TRANSFER: usize = 1 << 20;

const DEVICE_READY: u16 = 0;
const DEVICE_ADD: u16 = 1;
const PORT_READY: u16 = 3;
const PORT_OPEN: u16 = 6;

/// `struct virtio_console_control`.
#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Control {
    id: u32,
    event: u16,
    value: u16,
}

/// `struct virtio_console_config`.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct Config {
    cols: u16,
    rows: u16,
    max_nr_ports: u32,
    emerg_wr: u32,
}

/// The device. Linux shows its port as `/dev/vport*p0`.
pub struct Port {
    socket: Arc<OwnedFd>,
    /// Linux throws away what arrives while nobody has the port open.
    is_open_in_guest: bool,
    is_socket_closed: bool,
    control_replies: VecDeque<Control>,
    /// What the guest has sent and the socket has not taken yet.
    unsent: Vec<u8>,
    buffer: Vec<u8>,
}

impl Port {
    /// Makes the device, and the host's end of its stream.
    pub fn new() -> io::Result<(Self, UnixStream)> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let port = Self {
            socket: Arc::new(ours.into()),
            is_open_in_guest: false,
            is_socket_closed: false,
            control_replies: VecDeque::new(),
            unsent: Vec::new(),
            buffer: Vec::new(),
        };
        Ok((port, theirs))
    }

    fn read_control(&mut self, queue: &mut Virtqueue) -> Result<(), DriverError> {
        while let Some(chain) = queue.pop()? {
            queue.read(&chain, size_of::<Control>(), &mut self.buffer)?;
            queue.complete(chain, &[])?;
            let Ok(message) = Control::read_from_bytes(&self.buffer) else { continue };
            match message {
                Control { event: DEVICE_READY, value: 1, .. } => self.reply(DEVICE_ADD),
                Control { id: 0, event: PORT_READY, value: 1 } => self.reply(PORT_OPEN),
                Control { id: 0, event: PORT_OPEN, value } => self.is_open_in_guest = value != 0,
                _ => {}
            }
        }
        Ok(())
    }

    fn reply(&mut self, event: u16) {
        let message = Control { id: 0, event, value: 1 };
        if !self.control_replies.contains(&message) {
            self.control_replies.push_back(message);
        }
    }

    fn write_control(&mut self, queue: &mut Virtqueue) -> Result<(), DriverError> {
        while let Some(message) = self.control_replies.front()
            && let Some(chain) = queue.pop()?
        {
            queue.complete(chain, message.as_bytes())?;
            self.control_replies.pop_front();
        }
        Ok(())
    }

    /// Moves bytes from the guest to the socket. Returns true if the socket is full.
    fn transmit(&mut self, queue: &mut Virtqueue) -> Result<bool, DriverError> {
        loop {
            while !self.unsent.is_empty() {
                match rustix::io::write(&self.socket, &self.unsent) {
                    Ok(length) => drop(self.unsent.drain(..length)),
                    Err(Errno::AGAIN | Errno::INTR) => return Ok(true),
                    Err(_) => self.unsent.clear(),
                }
            }
            let Some(chain) = queue.pop()? else { return Ok(false) };
            queue.read(&chain, MAX_TRANSFER, &mut self.unsent)?;
            queue.complete(chain, &[])?;
        }
    }

    /// Moves bytes from the socket to the guest. Returns true if the guest has room for more.
    fn receive(&mut self, queue: &mut Virtqueue) -> Result<bool, DriverError> {
        while self.is_open_in_guest
            && !self.is_socket_closed
            && let Some(chain) = queue.pop()?
        {
            self.buffer.resize(chain.writable_len().clamp(1, MAX_TRANSFER), 0);
            match rustix::io::read(&self.socket, &mut self.buffer[..]) {
                Ok(length @ 1..) => queue.complete(chain, &self.buffer[..length])?,
                Err(Errno::AGAIN | Errno::INTR) => {
                    queue.put_back(chain);
                    return Ok(true);
                }
                Ok(0) | Err(_) => {
                    queue.put_back(chain);
                    self.is_socket_closed = true;
                }
            }
        }
        Ok(false)
    }
}

impl Device for Port {
    fn role(&self) -> sandbox::Role {
        sandbox::Role::Stream
    }

    fn describe(&self) -> Description {
        Description {
            name: "virtio-console",
            id: VIRTIO_ID_CONSOLE as u16,
            class: CLASS_COMMUNICATION_OTHER,
            features: VIRTIO_CONSOLE_F_MULTIPORT,
            queue_sizes: QUEUE_SIZES.into(),
            config: Config { max_nr_ports: 1, ..Config::default() }.as_bytes().into(),
        }
    }

    fn process(&mut self, queues: &mut [Virtqueue]) -> Result<Option<Interest>, DriverError> {
        self.read_control(&mut queues[CONTROL_TRANSMIT_QUEUE])?;
        self.write_control(&mut queues[CONTROL_RECEIVE_QUEUE])?;
        let mut events = PollFlags::empty();
        events.set(PollFlags::OUT, self.transmit(&mut queues[TRANSMIT_QUEUE])?);
        events.set(PollFlags::IN, self.receive(&mut queues[RECEIVE_QUEUE])?);
        Ok((!events.is_empty()).then(|| Interest { fd: Arc::clone(&self.socket), events }))
    }

    fn reset(&mut self) {
        self.is_open_in_guest = false;
        self.control_replies.clear();
    }

    fn save(&mut self, _: TransportState) -> Result<Section, StateError> {
        Err(StateError::new(UNSAVABLE))
    }

    fn restore(&mut self, _: &Section) -> Result<TransportState, StateError> {
        Err(StateError::new(UNSAVABLE))
    }
}
