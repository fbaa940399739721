//! virtio-fs (virtio 1.2, section 5.11): the host's files, served to the guest by FUSE.
//!
//! The guest's kernel is not trusted, so every rule is enforced here. They rest on three habits:
//!
//! - The host resolves one name at a time, relative to a descriptor, and never follows a symbolic
//!   link or `..`. The guest resolves those within what it has been shown.
//! - Every node belongs to one area, known by the identity of its folder and not by its path.
//! - A file is examined through an `O_PATH` descriptor, and that very file is then opened, so the
//!   host never opens a device, a FIFO or a socket.

mod abi;
mod attributes;
mod cache;
mod code;
mod exports;
mod files;
mod host;
mod listing;
mod locks;
mod mappings;
mod names;
mod nodes;
mod overlay;
mod privacy;
mod server;
mod stamp;
mod stdio;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod tests;
mod waits;
mod xattrs;

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use rustix::event::PollFlags;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use snapshot::{Section, StateError};
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;

pub use exports::{Base, ExportError, Exports, Overlay, RUN, Share};
pub use server::Limits;
use server::Server;
pub use stdio::Stdio;
use waits::{Ticket, Waits};

use super::{Chain, Description, Device, DriverError, Interest, TransportState, Virtqueue};

const UNSAVABLE: &str =
    "the guest holds the host's files open through virtio-fs; boot it from a --disk instead";
const CLASS_STORAGE_OTHER: u32 = 0x01_80_00;
const TAG_SIZE: usize = 36;
const HIGH_PRIORITY_QUEUE_SIZE: u16 = 64;
/// A request has a descriptor for each page, and hundreds of requests may be waiting for locks.
const REQUEST_QUEUE_SIZE: u16 = 1024;
const MAX_REQUEST_QUEUES: u32 = 8;

/// What the user should hear of. Each has a path on the host.
#[derive(Debug, PartialEq, Eq)]
pub enum Event {
    /// The guest was denied a file outside the shares, which "other" users cannot read.
    Denied {
        /// The file.
        path: PathBuf,
        /// Whether it is a folder.
        is_folder: bool,
    },
    /// The guest was kept from a file that a host process has mapped for writing.
    Busy(PathBuf),
    /// Both sides have changed a file that the guest has mapped. The host's version stands, and the
    /// run should end.
    Conflict(PathBuf),
    /// The host has overwritten a program that the guest is running. The run should end.
    Overwritten(PathBuf),
}

/// The device.
pub struct FileSystem {
    tag: &'static str,
    request_queues: u32,
    server: Server,
    request: Vec<u8>,
    reply: Vec<u8>,
    /// The requests that the server has set aside, each with the number of its queue.
    waiting: HashMap<Ticket, (usize, Chain)>,
    timer: Arc<OwnedFd>,
    /// When the timer ends, if it runs.
    retry_at: Option<Instant>,
}

impl FileSystem {
    /// Serves `exports` to a guest that mounts `tag`.
    pub fn new(tag: &'static str, exports: Exports, limits: Limits) -> io::Result<Self> {
        assert!(tag.len() <= TAG_SIZE, "the tag {tag:?} is too long");
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        Ok(Self {
            tag,
            request_queues: 1,
            server: Server::new(exports, limits),
            request: Vec::new(),
            reply: Vec::new(),
            waiting: HashMap::new(),
            timer: Arc::new(timer),
            retry_at: None,
        })
    }

    /// Also serves these standard streams.
    pub fn with_stdio(mut self, stdio: Stdio) -> Self {
        self.server.stdio = stdio;
        self
    }

    /// Offers a queue for each vCPU, so that an answer need not wake another than the one that asked.
    pub fn with_cpus(mut self, cpus: u32) -> Self {
        self.request_queues = cpus.clamp(1, MAX_REQUEST_QUEUES);
        self
    }

    /// Shows `watch` each existing file that the guest opens.
    pub fn on_open(&mut self, watch: impl Fn(std::os::fd::BorrowedFd<'_>) + Send + 'static) {
        self.server.on_open = Box::new(watch);
    }

    /// Tells `listener` of each event, before the guest gets its answer.
    pub fn on_event(&mut self, listener: impl Fn(Event) + Send + 'static) {
        self.server.on_event = Box::new(listener);
    }

    fn answer_the_waiting(&mut self, queues: &mut [Virtqueue]) -> Result<(), DriverError> {
        while let Some(ticket) = self.server.resume(&mut self.reply) {
            if let Some((queue, chain)) = self.waiting.remove(&ticket) {
                queues[queue].complete(chain, &self.reply)?;
            }
        }
        Ok(())
    }

    /// Sets the timer, if a request is waiting for the host.
    fn await_retry(&mut self) -> Option<Interest> {
        let interval = self.server.waits.interval()?;
        if self.retry_at.is_none_or(|time| time > Instant::now() + interval) {
            self.retry_at = Some(Instant::now() + interval);
            let (it_interval, it_value) = (Timespec::default(), interval.try_into().ok()?);
            let setting = Itimerspec { it_interval, it_value };
            rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting)
                .ok()?;
        }
        Some(Interest { fd: Arc::clone(&self.timer), events: PollFlags::IN })
    }
}

impl Device for FileSystem {
    fn role(&self) -> sandbox::Role {
        sandbox::Role::FileServer
    }

    fn describe(&self) -> Description {
        let mut queue_sizes = vec![HIGH_PRIORITY_QUEUE_SIZE];
        queue_sizes.resize(1 + self.request_queues as usize, REQUEST_QUEUE_SIZE);
        let mut config = self.tag.as_bytes().to_vec();
        config.resize(TAG_SIZE, 0);
        config.extend(self.request_queues.to_le_bytes());
        Description {
            name: "virtio-fs",
            id: VIRTIO_ID_FS as u16,
            class: CLASS_STORAGE_OTHER,
            features: 0,
            queue_sizes,
            config,
        }
    }

    fn process(&mut self, queues: &mut [Virtqueue]) -> Result<Option<Interest>, DriverError> {
        if self.retry_at.take_if(|time| *time <= Instant::now()).is_some() {
            self.server.waits.wake();
            self.answer_the_waiting(queues)?;
        }
        for index in 0..queues.len() {
            while let Some(chain) = queues[index].pop()? {
                queues[index].read(&chain, server::MAX_REQUEST, &mut self.request)?;
                match self.server.serve(&self.request, &mut self.reply) {
                    Some(ticket) => drop(self.waiting.insert(ticket, (index, chain))),
                    None => queues[index].complete(chain, &self.reply)?,
                }
                self.answer_the_waiting(queues)?;
            }
        }
        Ok(self.await_retry())
    }

    fn reset(&mut self) {
        self.server.reset();
        self.server.waits = Waits::default();
        self.waiting.clear();
    }

    fn save(&mut self, _: TransportState) -> Result<Section, StateError> {
        Err(StateError::new(UNSAVABLE))
    }

    fn restore(&mut self, _: &Section) -> Result<TransportState, StateError> {
        Err(StateError::new(UNSAVABLE))
    }
}
