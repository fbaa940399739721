//! One perf event that samples the calling task's user branches.

use core::slice;

use crate::sys::{self, syscall};

const PAGE: u64 = 4096;
/// Room for every sample of a run, so that the ring never wraps.
const DATA_PAGES: u64 = 128;
/// A prime number of cycles, and far from any fraction of a turn, so that samples fall all over it.
const PERIOD: u64 = 8_713;

/// What the LBRs record.
#[derive(Clone, Copy)]
pub enum Mode {
    Branches,
    CallStack,
}

impl Mode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Branches => "branches",
            Self::CallStack => "call-stack",
        }
    }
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

pub struct Event {
    file: u64,
    ring: *const u64,
}

impl Event {
    /// Starts sampling, or gives the errno with which the kernel refused.
    pub fn open(mode: Mode) -> Result<Self, i32> {
        const SAMPLE_BRANCH_STACK: u64 = 1 << 11;
        const EXCLUDE_KERNEL_AND_HYPERVISOR: u64 = 0b11 << 5;
        const BRANCH_USER: u64 = 1 << 0;
        const BRANCH_ANY: u64 = 1 << 3;
        const BRANCH_CALL_STACK: u64 = 1 << 11;
        const NONE: u64 = u64::MAX;
        const READ_WRITE: u64 = 3;
        const SHARED: u64 = 1;

        let attributes = Attributes {
            size: size_of::<Attributes>() as u32,
            sample_period: PERIOD,
            sample_type: SAMPLE_BRANCH_STACK,
            flags: EXCLUDE_KERNEL_AND_HYPERVISOR,
            branch_sample_type: match mode {
                Mode::Branches => BRANCH_USER | BRANCH_ANY,
                Mode::CallStack => BRANCH_USER | BRANCH_CALL_STACK,
            },
            ..Attributes::default()
        };
        // SAFETY: the call reads `size` bytes of the attributes.
        let file = unsafe {
            syscall(sys::PERF_EVENT_OPEN, &[&raw const attributes as u64, 0, NONE, NONE])
        }?;
        // SAFETY: the kernel picks unused addresses for the mapping.
        let ring =
            unsafe { syscall(sys::MMAP, &[0, (1 + DATA_PAGES) * PAGE, READ_WRITE, SHARED, file]) };
        Ok(Self { file, ring: ring.expect("mmap") as *const u64 })
    }

    /// Stops sampling, and visits each sample's branch stack, newest record first.
    pub fn for_each_stack(&self, mut visit: impl FnMut(&[Record])) {
        const DISABLE: u64 = 0x2401;
        const DATA_HEAD: usize = 1024 / 8;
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
