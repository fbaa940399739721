//! What Perfvisor and its guest init say to each other, over one byte stream.
//!
//! The init says [`Message::Ready`], the host answers with a [`Job`], and the init ends with
//! [`Message::Exit`]. In between, the command's standard streams share the link with any
//! [`Connection`]s. Both ends come from one build, so the format has no version.

mod blocking;
mod connection;
mod flaws;
mod flow;
mod link;
mod message;
#[cfg(test)]
mod tests;
mod wire;

pub use blocking::Blocking;
pub use connection::{Connection, MAX_CONNECTIONS};
pub use flaws::{FLAWS_FOLDER, HostFlaws};
pub use link::Link;
pub use message::{
    Carrier, Job, KernelLayout, LoadedModule, Message, Mount, ResourceLimit, Stream, Target,
    WindowSize,
};

/// The virtio-fs tag of the host's files.
pub const FILE_SYSTEM_TAG: &str = "perfvisor";
/// The folder of the initramfs whose kernel modules the init loads, in the order of their names.
pub const MODULE_FOLDER: &str = "/modules";
/// The folder of the initramfs that holds programs for the command.
pub const TOOL_FOLDER: &str = "/tools";
/// Where the command finds those programs. No share can cover `/dev`.
pub const TOOL_PATH: &str = "/dev/perfvisor-tools";
/// Starts the line that the init prints on the console when it fails before the link is up.
pub const CONSOLE_PREFIX: &str = "perfvisor-init: ";
