//! virtio-fs (virtio 1.2, section 5.11): the host's files, served to the guest by FUSE.
//!
//! The guest's kernel is not trusted, so every rule is enforced here. They rest on three habits:
//!
//! - The host resolves one name at a time, relative to a descriptor, and never follows a symbolic
//!   link or `..`. The guest resolves those within what it has been shown.
//! - Every node belongs to one share, known by the identity of its folder and not by its path.
//! - A file is examined through an `O_PATH` descriptor, and that very file is then opened, so the
//!   host never opens a device, a FIFO or a socket.

mod abi;
mod attributes;
mod exports;
mod files;
mod names;
mod nodes;
mod server;
mod stdio;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod tests;

use snapshot::{Section, StateError};
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;

pub use exports::{ExportError, Exports, NEVER_EXPORTED, PRIVATE, Share};
pub use server::Limits;
use server::Server;
pub use stdio::Stdio;

use super::{Description, Device, DriverError, Interest, TransportState, Virtqueue};

const UNSAVABLE: &str =
    "the guest holds the host's files open through virtio-fs; boot it from a --disk instead";
const CLASS_STORAGE_OTHER: u32 = 0x01_80_00;
const TAG_SIZE: usize = 36;
/// The high-priority queue, then one request queue. A request has a descriptor for each page.
const QUEUE_SIZES: [u16; 2] = [64, 256];

/// The device.
pub struct FileSystem {
    tag: &'static str,
    server: Server,
    request: Vec<u8>,
    reply: Vec<u8>,
}

impl FileSystem {
    /// Serves `exports` to a guest that mounts `tag`.
    pub fn new(tag: &'static str, exports: Exports, limits: Limits) -> Self {
        assert!(tag.len() <= TAG_SIZE, "the tag {tag:?} is too long");
        Self { tag, server: Server::new(exports, limits), request: Vec::new(), reply: Vec::new() }
    }

    /// Also serves these standard streams.
    pub fn with_stdio(mut self, stdio: Stdio) -> Self {
        self.server.stdio = stdio;
        self
    }

    /// Shows `watch` each existing file that the guest opens.
    pub fn on_open(&mut self, watch: impl Fn(std::os::fd::BorrowedFd<'_>) + Send + 'static) {
        self.server.on_open = Box::new(watch);
    }
}

impl Device for FileSystem {
    fn role(&self) -> sandbox::Role {
        sandbox::Role::FileServer
    }

    fn describe(&self) -> Description {
        let num_request_queues = QUEUE_SIZES.len() as u32 - 1;
        let mut config = self.tag.as_bytes().to_vec();
        config.resize(TAG_SIZE, 0);
        config.extend(num_request_queues.to_le_bytes());
        Description {
            name: "virtio-fs",
            id: VIRTIO_ID_FS as u16,
            class: CLASS_STORAGE_OTHER,
            features: 0,
            queue_sizes: QUEUE_SIZES.into(),
            config,
        }
    }

    fn process(&mut self, queues: &mut [Virtqueue]) -> Result<Option<Interest>, DriverError> {
        for queue in queues {
            while let Some(chain) = queue.pop()? {
                queue.read(&chain, server::MAX_REQUEST, &mut self.request)?;
                self.server.serve(&self.request, &mut self.reply);
                queue.complete(chain, &self.reply)?;
            }
        }
        Ok(None)
    }

    fn reset(&mut self) {
        self.server.reset();
    }

    fn save(&mut self, _: TransportState) -> Result<Section, StateError> {
        Err(StateError::new(UNSAVABLE))
    }

    fn restore(&mut self, _: &Section) -> Result<TransportState, StateError> {
        Err(StateError::new(UNSAVABLE))
    }
}
