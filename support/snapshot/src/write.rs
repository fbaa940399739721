//! Writes a snapshot from front to back, so that it can go down a socket.

use std::io::{self, Write};

use crate::frame::{
    ADDRESS_SIZE, Chain, HEAD_SIZE, HEADER_SIZE, Head, Kind, MAX_RAM_RUN, MAX_STATE_BYTES,
    MAX_STATE_SECTIONS, VERSION, header,
};
use crate::{Section, StateError, require};

/// The size of a file with these `sections` and runs of RAM. Fails if no reader would take it.
pub fn file_size(
    sections: &[Section],
    run_lengths: impl Iterator<Item = usize>,
) -> Result<u64, StateError> {
    let state: u64 = sections.iter().map(|section| section.body.len() as u64).sum();
    require(
        state <= MAX_STATE_BYTES && sections.len() <= MAX_STATE_SECTIONS,
        "the devices hold more state than a snapshot can",
    )?;
    let ram: u64 = run_lengths.map(|length| (HEAD_SIZE + ADDRESS_SIZE + length) as u64).sum();
    Ok((HEADER_SIZE + (sections.len() + 1) * HEAD_SIZE) as u64 + state + ram)
}

/// A snapshot whose state has been written, and whose RAM is to follow.
pub struct Writer<W> {
    out: W,
    chain: Chain,
}

impl<W: Write> Writer<W> {
    /// Writes the header and `sections`.
    pub fn new(mut out: W, sections: &[Section]) -> io::Result<Self> {
        out.write_all(&header(VERSION))?;
        let mut writer = Self { out, chain: Chain::default() };
        for section in sections {
            writer.section(section.kind, section.version, &[&section.body])?;
        }
        Ok(writer)
    }

    /// Writes a run of guest memory, of at most [`MAX_RAM_RUN`] bytes.
    pub fn ram(&mut self, address: u64, bytes: &[u8]) -> io::Result<()> {
        assert!(bytes.len() <= MAX_RAM_RUN, "a run of {} bytes is too long", bytes.len());
        self.section(Kind::RAM, 1, &[&address.to_le_bytes(), bytes])
    }

    /// Ends the file.
    pub fn finish(mut self) -> io::Result<W> {
        self.out.write_all(&self.chain.seal(Head::END))?;
        self.out.flush()?;
        Ok(self.out)
    }

    fn section(&mut self, kind: Kind, version: u32, parts: &[&[u8]]) -> io::Result<()> {
        let mut checksum = crc32fast::Hasher::new();
        parts.iter().for_each(|part| checksum.update(part));
        let length: usize = parts.iter().map(|part| part.len()).sum();
        let length = length.try_into().map_err(io::Error::other)?;
        let head = Head { kind, version, length, body_checksum: checksum.finalize() };
        self.out.write_all(&self.chain.seal(head))?;
        parts.iter().try_for_each(|part| self.out.write_all(part))
    }
}
