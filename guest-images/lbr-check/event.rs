//! perf events that sample a task's user branches, or count what it does in ring 3.

use core::slice;

use crate::sys::{self, syscall};

const PAGE: u64 = 4096;
/// Room for every sample of a run, so that the ring never wraps.
const DATA_PAGES: u64 = 128;
const DATA_HEAD: usize = 1024 / 8;
const EXCLUDE_KERNEL_AND_HYPERVISOR: u64 = 0b11 << 5;

/// What the LBRs record.
#[derive(Clone, Copy)]
pub enum Mode {
    Branches,
    CallStack,
}

/// `struct perf_branch_entry`: source, target and flags.
pub type Record = [u64; 3];

/// The first ten words of `struct perf_event_attr`. All zero, type and config mean CPU cycles.
#[derive(Default)]
#[repr(C)]
struct Attributes {
    kind: u32,
    size: u32,
    config: u64,
    sample_period: u64,
    sample_type: u64,
    read_format: u64,
    flags: u64,
    unused: [u64; 3],
    branch_sample_type: u64,
}

impl Attributes {
    /// Opens the event on the task with this id, or on this one for 0.
    fn open(self, task: u64) -> Result<u64, i32> {
        const NONE: u64 = u64::MAX;
        let size = size_of::<Self>() as u32;
        let attributes = Self { size, flags: EXCLUDE_KERNEL_AND_HYPERVISOR, ..self };
        // SAFETY: the call reads `size` bytes of the attributes.
        unsafe { syscall(sys::PERF_EVENT_OPEN, &[&raw const attributes as u64, task, NONE, NONE]) }
    }
}

/// An event of this task's that only counts.
pub struct Counter(i32);

impl Counter {
    pub const INSTRUCTIONS: u64 = 1;
    pub const BRANCHES: u64 = 4;

    pub fn open(config: u64) -> Self {
        Self(Attributes { config, ..Attributes::default() }.open(0).expect("perf_event_open") as i32)
    }

    pub fn read(&self) -> u64 {
        let mut count = [0; 8];
        sys::read(self.0, &mut count);
        u64::from_le_bytes(count)
    }
}

impl Drop for Counter {
    fn drop(&mut self) {
        sys::close(self.0 as u64);
    }
}

/// A sampling event, and its samples from the time that it was mapped.
pub struct Event {
    file: u64,
    ring: *const u64,
}

impl Event {
    /// Starts sampling this task, or gives the errno with which the kernel refused.
    pub fn open(mode: Mode, period: u64) -> Result<Self, i32> {
        Self::watch(0, mode, period).map(Self::map)
    }

    /// Starts sampling a task, and keeps nothing until the result is mapped.
    pub fn watch(task: u64, mode: Mode, period: u64) -> Result<u64, i32> {
        const SAMPLE_BRANCH_STACK: u64 = 1 << 11;
        const BRANCH_USER: u64 = 1 << 0;
        const BRANCH_ANY: u64 = 1 << 3;
        const BRANCH_CALL_STACK: u64 = 1 << 11;
        let attributes = Attributes {
            sample_period: period,
            sample_type: SAMPLE_BRANCH_STACK,
            branch_sample_type: match mode {
                Mode::Branches => BRANCH_USER | BRANCH_ANY,
                Mode::CallStack => BRANCH_USER | BRANCH_CALL_STACK,
            },
            ..Attributes::default()
        };
        attributes.open(task)
    }

    pub fn map(file: u64) -> Self {
        const READ_WRITE: u64 = 3;
        const SHARED: u64 = 1;
        // SAFETY: the kernel picks unused addresses for the mapping.
        let ring =
            unsafe { syscall(sys::MMAP, &[0, (1 + DATA_PAGES) * PAGE, READ_WRITE, SHARED, file]) };
        Self { file, ring: ring.expect("mmap") as *const u64 }
    }

    pub fn close(self) {
        sys::close(self.file);
    }

    /// The bytes of samples so far.
    pub fn size(&self) -> u64 {
        // SAFETY: the word lies in the mapping's first page.
        unsafe { self.ring.add(DATA_HEAD).read_volatile() }
    }

    /// Stops sampling, and visits each sample's branch stack, newest record first.
    pub fn for_each_stack(&self, mut visit: impl FnMut(&[Record])) {
        const DISABLE: u64 = 0x2401;
        const RECORD_SAMPLE: u32 = 9;

        // SAFETY: the call touches no memory.
        unsafe { syscall(sys::IOCTL, &[self.file, DISABLE]) }.expect("ioctl");
        // SAFETY: this is the whole mapping, and the kernel writes no more to a disabled event's.
        let ring =
            unsafe { slice::from_raw_parts(self.ring, ((1 + DATA_PAGES) * PAGE / 8) as usize) };
        let (control, data) = ring.split_at(PAGE as usize / 8);
        let mut rest = data.get(..control[DATA_HEAD] as usize / 8).unwrap_or(data);
        while let Some(&header) = rest.first() {
            let words = (header >> 48) as usize / 8;
            let Some((record, later)) = rest.split_at_checked(words.max(1)) else { break };
            if let (RECORD_SAMPLE, [_header, _count, records @ ..]) = (header as u32, record) {
                visit(records.as_chunks().0);
            }
            rest = later;
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: nothing else points into the mapping.
        let _ = unsafe { syscall(sys::MUNMAP, &[self.ring as u64, (1 + DATA_PAGES) * PAGE]) };
    }
}
