//! A reader for DWARF that fails once it has been made to work too hard.
//!
//! The guest can write the files. Their units can share one huge table, which multiplies a reader's
//! time and memory, and their inlined functions can nest without end, on which addr2line recurses.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use gimli::{EndianArcSlice, Error, LittleEndian, Reader, ReaderOffsetId, Result};

/// The reads, and the bytes searched or copied, that one file may take.
const MOST_WORK: usize = 128 << 20;
/// How much of the thread's stack its readers may use.
const DEEPEST_STACK: usize = 512 << 10;

/// One thread uses it at a time.
#[derive(Debug)]
pub struct Meter {
    work_left: AtomicUsize,
    stack_floor: AtomicUsize,
}

fn stack_pointer() -> usize {
    let local = 0u8;
    std::ptr::from_ref(std::hint::black_box(&local)).addr()
}

impl Meter {
    /// For sections of this size in all. A sound file is read a few times over at most.
    pub fn new(size: usize) -> Arc<Self> {
        let work_left = size.saturating_mul(64).saturating_add(1 << 16).min(MOST_WORK).into();
        let meter = Self { work_left, stack_floor: 0.into() };
        meter.enter();
        meter.into()
    }

    /// Measures the stack from the caller's frame.
    pub fn enter(&self) {
        self.stack_floor.store(stack_pointer().saturating_sub(DEEPEST_STACK), Relaxed);
    }

    pub fn is_spent(&self) -> bool {
        self.work_left.load(Relaxed) == 0
    }

    fn charge(&self, work: usize) -> Result<()> {
        let is_too_deep = stack_pointer() < self.stack_floor.load(Relaxed);
        let left = if is_too_deep { 0 } else { self.work_left.load(Relaxed).saturating_sub(work) };
        self.work_left.store(left, Relaxed);
        if left == 0 { Err(Error::TooManyIterations) } else { Ok(()) }
    }
}

#[derive(Clone, Debug)]
pub struct Metered {
    inner: EndianArcSlice<LittleEndian>,
    meter: Arc<Meter>,
}

impl Metered {
    pub fn new(bytes: Arc<[u8]>, meter: Arc<Meter>) -> Self {
        Self { inner: EndianArcSlice::new(bytes, LittleEndian), meter }
    }
}

impl Reader for Metered {
    type Endian = LittleEndian;
    type Offset = usize;

    fn endian(&self) -> LittleEndian {
        LittleEndian
    }

    fn len(&self) -> usize {
        self.inner.len()
    }

    fn empty(&mut self) {
        self.inner.empty();
    }

    fn truncate(&mut self, length: usize) -> Result<()> {
        self.inner.truncate(length)
    }

    fn offset_from(&self, base: &Self) -> usize {
        self.inner.offset_from(&base.inner)
    }

    fn offset_id(&self) -> ReaderOffsetId {
        self.inner.offset_id()
    }

    fn lookup_offset_id(&self, id: ReaderOffsetId) -> Option<usize> {
        self.inner.lookup_offset_id(id)
    }

    fn find(&self, byte: u8) -> Result<usize> {
        self.meter.charge(1)?;
        let found = memchr::memchr(byte, self.inner.bytes());
        self.meter.charge(found.unwrap_or(self.len()) / 16)?;
        found.ok_or(Error::UnexpectedEof(self.offset_id()))
    }

    fn skip(&mut self, length: usize) -> Result<()> {
        self.meter.charge(1)?;
        self.inner.skip(length)
    }

    fn split(&mut self, length: usize) -> Result<Self> {
        Ok(Self { inner: self.inner.split(length)?, meter: self.meter.clone() })
    }

    fn to_slice(&self) -> Result<Cow<'_, [u8]>> {
        self.meter.charge(self.len())?;
        self.inner.to_slice()
    }

    fn to_string(&self) -> Result<Cow<'_, str>> {
        self.meter.charge(self.len())?;
        Reader::to_string(&self.inner)
    }

    fn to_string_lossy(&self) -> Result<Cow<'_, str>> {
        self.meter.charge(self.len())?;
        self.inner.to_string_lossy()
    }

    fn read_slice(&mut self, buffer: &mut [u8]) -> Result<()> {
        self.meter.charge(1)?;
        self.inner.read_slice(buffer)
    }
}
