//! Reads a snapshot, which may have been damaged or made to do harm.

use std::io::{self, BufRead, ErrorKind, Read, Seek, SeekFrom};

use crate::Section;
use crate::frame::{
    ADDRESS_SIZE, Chain, HEAD_SIZE, HEADER_SIZE, Head, Kind, MAGIC, MAX_RAM_RUN, MAX_STATE_BYTES,
    MAX_STATE_SECTIONS, VERSION, header,
};

/// Why a file is no snapshot that can be used.
#[derive(Debug, thiserror::Error)]
pub enum FormatError {
    /// The file could not be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The magic is wrong.
    #[error("it is not a Perfvisor snapshot")]
    NotASnapshot,
    /// A later release wrote it.
    #[error("it has format version {0}, and this Perfvisor reads {VERSION}; upgrade it")]
    Version(u32),
    /// It ends too soon.
    #[error("it is truncated: it stops at byte {0}, before its end mark; copy or save it again")]
    Truncated(u64),
    /// A checksum does not match.
    #[error("it is corrupt: {part} at byte {offset} fails its checksum; copy or save it again")]
    Corrupt {
        /// What the checksum covers.
        part: String,
        /// Where that starts.
        offset: u64,
    },
    /// The checksums match, and the format's rules are broken.
    #[error("it is malformed at byte {offset}: {reason}")]
    Malformed {
        /// The rule.
        reason: &'static str,
        /// Where it is broken.
        offset: u64,
    },
}

/// Checks a whole file without keeping any of it, and goes back to its start.
pub fn verify(file: &mut (impl BufRead + Seek)) -> Result<(), FormatError> {
    let size = file.seek(SeekFrom::End(0))?;
    let mut tail = [0; HEAD_SIZE];
    if let Some(last) = size.checked_sub(HEAD_SIZE as u64) {
        file.seek(SeekFrom::Start(last))?;
        file.read_exact(&mut tail)?;
    }
    file.rewind()?;
    let mut reader = Reader::new(&mut *file)?;
    if Head::parse(&tail) != Some(Head::END) {
        // The file is bad. The heads alone say how, without gigabytes being read.
        while let Some(head) = reader.head()? {
            reader.offset = reader.input.seek(SeekFrom::Current(head.length.into()))?.min(size);
        }
        // They do not, so the file is changing.
        return Err(FormatError::Truncated(size));
    }
    reader.skip_to_end()?;
    Ok(file.rewind()?)
}

/// Goes through a snapshot from front to back. It yields nothing that has failed its checksum.
pub struct Reader<R> {
    input: R,
    offset: u64,
    chain: Chain,
    state_bytes: u64,
    state_sections: usize,
    has_seen_ram: bool,
    /// A head that has been read, and whose body has not.
    peeked: Option<Option<Head>>,
    run: Vec<u8>,
}

impl<R: BufRead> Reader<R> {
    /// Reads the header.
    pub fn new(mut input: R) -> Result<Self, FormatError> {
        let mut found = Vec::new();
        input.by_ref().take(HEADER_SIZE as u64).read_to_end(&mut found)?;
        if found.is_empty() || found.iter().zip(MAGIC).any(|(&found, magic)| found != magic) {
            return Err(FormatError::NotASnapshot);
        }
        let Some([_, _, version, _]) = found.as_chunks().0.first_chunk() else {
            return Err(FormatError::Truncated(found.len() as u64));
        };
        match u32::from_le_bytes(*version) {
            version if found != header(version) => Err(corrupt("the header", 0)),
            VERSION => Ok(Self {
                input,
                offset: HEADER_SIZE as u64,
                chain: Chain::default(),
                state_bytes: 0,
                state_sections: 0,
                has_seen_ram: false,
                peeked: None,
                run: Vec::new(),
            }),
            version => Err(FormatError::Version(version)),
        }
    }

    /// The sections that come before the RAM, which are all the others.
    pub fn state(&mut self) -> Result<Vec<Section>, FormatError> {
        let mut sections = Vec::new();
        loop {
            match self.head()? {
                Some(head) if head.kind != Kind::RAM => {
                    let mut body = Vec::new();
                    self.body(head, |part| body.extend_from_slice(part))?;
                    sections.push(Section { kind: head.kind, version: head.version, body });
                }
                next => {
                    self.peeked = Some(next);
                    return Ok(sections);
                }
            }
        }
    }

    /// The next run of guest memory and its address, or `None` at the end of the file. This skips
    /// any [`state`](Self::state) that has not been read.
    pub fn ram(&mut self) -> Result<Option<(u64, &[u8])>, FormatError> {
        while let Some(head) = self.head()? {
            if head.kind == Kind::RAM {
                let mut run = std::mem::take(&mut self.run);
                run.clear();
                self.body(head, |part| run.extend_from_slice(part))?;
                self.run = run;
                let (address, bytes) = self.run.split_first_chunk().expect("`head` has checked");
                return Ok(Some((u64::from_le_bytes(*address), bytes)));
            }
            self.body(head, |_| ())?;
        }
        Ok(None)
    }

    /// Checks the rest of the file, and keeps none of it.
    pub fn skip_to_end(mut self) -> Result<(), FormatError> {
        while let Some(head) = self.head()? {
            self.body(head, |_| ())?;
        }
        Ok(())
    }

    /// The next head, or `None` from the end mark on.
    fn head(&mut self) -> Result<Option<Head>, FormatError> {
        match self.peeked {
            Some(None) => return Ok(None),
            Some(head) => return Ok(self.peeked.take().and(head)),
            None => {}
        }
        let (offset, mut bytes) = (self.offset, Vec::with_capacity(HEAD_SIZE));
        self.pass(HEAD_SIZE, |part| bytes.extend_from_slice(part))?;
        let head = bytes.first_chunk().and_then(Head::parse);
        let head = head.filter(|&head| self.chain.seal(head) == *bytes);
        let head = head.ok_or_else(|| corrupt("the head of the section", offset))?;
        let rule = |is_kept: bool, reason| {
            if is_kept { Ok(()) } else { Err(FormatError::Malformed { reason, offset }) }
        };
        if head.kind == Kind::END {
            rule(head == Head::END, "the end mark is not empty")?;
            rule(self.input.fill_buf()?.is_empty(), "more follows the end mark")?;
            self.peeked = Some(None);
            return Ok(None);
        }
        if head.kind == Kind::RAM {
            self.has_seen_ram = true;
            rule(head.version == 1, "the RAM is in a later release's form; upgrade Perfvisor")?;
            let lengths = ADDRESS_SIZE..=ADDRESS_SIZE + MAX_RAM_RUN;
            rule(lengths.contains(&(head.length as usize)), "a run of RAM has a bad length")?;
        } else {
            self.state_bytes += u64::from(head.length);
            self.state_sections += 1;
            rule(!self.has_seen_ram, "state follows the RAM")?;
            rule(self.state_bytes <= MAX_STATE_BYTES, "there is over 1 GiB of state")?;
            rule(self.state_sections <= MAX_STATE_SECTIONS, "there are too many sections")?;
        }
        Ok(Some(head))
    }

    fn body(&mut self, head: Head, mut take: impl FnMut(&[u8])) -> Result<(), FormatError> {
        let (offset, mut checksum) = (self.offset, crc32fast::Hasher::new());
        self.pass(head.length as usize, |part| {
            checksum.update(part);
            take(part);
        })?;
        if checksum.finalize() != head.body_checksum {
            return Err(corrupt(&format!("the {} section", head.kind.as_str()), offset));
        }
        Ok(())
    }

    /// Shows `take` the next `length` bytes as they arrive, so that a false length costs nothing.
    fn pass(&mut self, mut length: usize, mut take: impl FnMut(&[u8])) -> Result<(), FormatError> {
        while length > 0 {
            let part = match self.input.fill_buf() {
                Ok([]) => return Err(FormatError::Truncated(self.offset)),
                Ok(part) => &part[..part.len().min(length)],
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => return Err(error.into()),
            };
            take(part);
            let count = part.len();
            self.input.consume(count);
            self.offset += count as u64;
            length -= count;
        }
        Ok(())
    }
}

fn corrupt(part: &str, offset: u64) -> FormatError {
    FormatError::Corrupt { part: part.into(), offset }
}
