//! Perfvisor's snapshot file, which `docs/snapshots.md` describes. It knows nothing of machines.
//!
//! Each part of a machine saves itself as a [`State`], which becomes one [`Section`] of the file.

#![forbid(unsafe_code)]

mod frame;
mod read;
mod section;
#[cfg(feature = "tamper")]
mod tamper;
#[cfg(test)]
mod tests;
mod write;

pub use frame::{MAX_RAM_RUN, VERSION};
pub use read::{FormatError, Reader, verify};
pub use section::{Section, Sections, State, StateError, require};
/// A field of bytes, which is saved as one string and not as a list of numbers.
pub use serde_bytes::ByteBuf as Bytes;
pub use write::{Writer, file_size};
