//! The fixed parts of the file: its header, and the head of each section.

/// The version of the framing. What a section holds has a version of its own.
pub const VERSION: u32 = 1;
/// The most guest memory that one section holds.
pub const MAX_RAM_RUN: usize = 1 << 20;

/// As in PNG, a transfer that takes the file for text breaks the first or the last byte.
pub(crate) const MAGIC: [u8; 8] = *b"\x89PVSNAP\n";
pub(crate) const HEADER_SIZE: usize = 16;
pub(crate) const HEAD_SIZE: usize = 32;
pub(crate) const ADDRESS_SIZE: usize = 8;
/// The most that the sections other than RAM take together. A full GPU takes a third.
pub(crate) const MAX_STATE_BYTES: u64 = 1 << 30;
/// The most of those sections. The largest machine has under 1,000.
pub(crate) const MAX_STATE_SECTIONS: usize = 4096;

const KIND_SIZE: usize = 16;

/// A section's kind, padded with zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Kind([u8; KIND_SIZE]);

impl Kind {
    pub const RAM: Self = Self::new("ram");
    pub const END: Self = Self::new("end");

    pub const fn new(name: &str) -> Self {
        let mut bytes = [0; KIND_SIZE];
        bytes.split_at_mut(name.len()).0.copy_from_slice(name.as_bytes());
        Self::from_bytes(bytes).expect("a kind has lower-case letters, digits and hyphens")
    }

    pub const fn from_bytes(bytes: [u8; KIND_SIZE]) -> Option<Self> {
        let (mut index, mut has_ended) = (0, false);
        while index < KIND_SIZE {
            match bytes[index] {
                0 if index > 0 => has_ended = true,
                b'a'..=b'z' | b'0'..=b'9' | b'-' if !has_ended => {}
                _ => return None,
            }
            index += 1;
        }
        Some(Self(bytes))
    }

    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.0).expect("a kind is ASCII").trim_end_matches('\0')
    }
}

/// The magic, the version and a checksum of both.
pub(crate) fn header(version: u32) -> [u8; HEADER_SIZE] {
    let mut header = [0; HEADER_SIZE];
    header[..8].copy_from_slice(&MAGIC);
    header[8..12].copy_from_slice(&version.to_le_bytes());
    let checksum = crc32fast::hash(&header[..12]);
    header[12..].copy_from_slice(&checksum.to_le_bytes());
    header
}

/// What comes before a section's body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Head {
    pub kind: Kind,
    pub version: u32,
    pub length: u32,
    pub body_checksum: u32,
}

impl Head {
    pub const END: Self = Self { kind: Kind::END, version: 1, length: 0, body_checksum: 0 };

    /// Reads the fields, whether or not the head's own checksum is right.
    pub fn parse(bytes: &[u8; HEAD_SIZE]) -> Option<Self> {
        let (kind, words) = bytes.split_first_chunk()?;
        let [version, length, body_checksum] =
            words.as_chunks().0.first_chunk()?.map(u32::from_le_bytes);
        Some(Self { kind: Kind::from_bytes(*kind)?, version, length, body_checksum })
    }
}

/// The checksum that ends each head. It covers the heads before it too, so that a section cannot
/// be lost, repeated or moved unnoticed.
#[derive(Default)]
pub(crate) struct Chain(crc32fast::Hasher);

impl Chain {
    /// The bytes of the next head.
    pub fn seal(&mut self, head: Head) -> [u8; HEAD_SIZE] {
        let mut bytes = [0; HEAD_SIZE];
        let (fields, checksum) = bytes.split_at_mut(HEAD_SIZE - 4);
        let words = [head.version, head.length, head.body_checksum].map(u32::to_le_bytes);
        fields[..KIND_SIZE].copy_from_slice(&head.kind.0);
        fields[KIND_SIZE..].copy_from_slice(words.as_flattened());
        self.0.update(fields);
        checksum.copy_from_slice(&self.0.clone().finalize().to_le_bytes());
        bytes
    }
}
