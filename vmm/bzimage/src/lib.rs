//! Unpacks and relocates the kernel inside a Linux bzImage, as its own decompressor would.
//!
//! Left to the guest, that work is over a third of all the instructions in a boot.

#![forbid(unsafe_code)]
// The fuzz target links the tests for their kernels, and leaves the rest of them unused.
#![cfg_attr(feature = "fuzzing", allow(unused))]

mod decompress;
#[cfg(any(test, feature = "fuzzing"))]
mod tests;
mod vmlinux;

#[cfg(feature = "fuzzing")]
pub use tests::fuzz_seeds;
pub use vmlinux::Vmlinux;

/// The payload is in a known format, and is damaged.
#[derive(Debug, thiserror::Error)]
#[error("its compressed payload is corrupt ({0})")]
pub struct Corrupt(String);

impl Corrupt {
    fn because(reason: impl ToString) -> Self {
        Self(reason.to_string())
    }
}

/// Unpacks the `payload` that a bzImage's setup header points to, into at most `limit` bytes.
///
/// Returns `None` for a payload that is best left to the image's own decompressor: one that is not
/// gzip, LZ4 or Zstandard, or that does not hold a vmlinux laid out as this crate knows it.
pub fn unpack(payload: &[u8], limit: usize) -> Result<Option<Vmlinux>, Corrupt> {
    Ok(decompress::decompress(payload, limit)?.and_then(Vmlinux::parse))
}
