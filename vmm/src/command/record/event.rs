//! The event that a recording samples on, and how often.

use std::num::NonZeroU32;

use profile::perf_file::{ATTR_SIZE, Record};

/// Samples a second, of code that runs natively.
const RATE: u64 = 3001;
/// Taken branches between samples. A prime keeps the samples out of step with loops.
const BRANCH_PERIOD: u64 = 50_021;
/// With less, a guest would do little but take samples.
const SHORTEST_PERIOD: u32 = 1000;
/// The recorder is woken for this many bytes of records.
const WATERMARK: u32 = 192 << 10;

/// IP, TID, TIME and BRANCH_STACK, which the tally reads in this order.
const SAMPLE_TYPE: u64 = 1 | 1 << 1 | 1 << 2 | 1 << 11;
/// The TID and the TIME, which end every other record.
pub const SAMPLE_ID: [u8; 16] = [0; _];

#[derive(Clone, Copy)]
pub enum Event {
    /// The only event that leaves the guest to run natively between samples.
    Cycles { khz: u64 },
    /// Every branch has the same chance to be seen, and in the engine counting them costs nothing.
    Branches,
    /// The same without the kernel, whose work depends on the time.
    UserBranches,
}

pub fn parse_period(text: &str) -> Result<NonZeroU32, String> {
    let period = text.parse().ok().filter(|period: &NonZeroU32| period.get() >= SHORTEST_PERIOD);
    period.ok_or_else(|| format!("expected a number from {SHORTEST_PERIOD} to {}", u32::MAX))
}

impl Event {
    /// Its `perf_event_attr`.
    pub fn attribute(self, period: Option<NonZeroU32>) -> Vec<u8> {
        const CYCLES: (u32, u64) = (0, 0);
        const TAKEN_BRANCHES: (u32, u64) = (4, 0x20C4);
        /// `disabled`, `inherit` and `enable_on_exec`: the program and its descendants.
        const FOLLOW: u64 = 1 | 1 << 1 | 1 << 12;
        /// `mmap`, `comm`, `task`, `sample_id_all`, `mmap2`, `comm_exec` and `build_id`.
        const DESCRIBE: u64 = 1 << 8 | 1 << 9 | 1 << 13 | 1 << 18 | 1 << 23 | 1 << 24 | 1 << 34;
        const USE_WATERMARK: u64 = 1 << 14;
        const EXCLUDE_KERNEL: u64 = 1 << 5;
        const BRANCH_USER_ANY: u64 = 1 | 1 << 3;
        const BRANCH_KERNEL: u64 = 1 << 1;
        const BRANCH_SAMPLE_TYPE_OFFSET: usize = 72;

        let ((kind, config), usual) = match self {
            Self::Cycles { khz } => (CYCLES, 1000 * khz / RATE),
            Self::Branches | Self::UserBranches => (TAKEN_BRANCHES, BRANCH_PERIOD),
        };
        let (excluded, branches) = match self {
            Self::UserBranches => (EXCLUDE_KERNEL, BRANCH_USER_ANY),
            _ => (0, BRANCH_USER_ANY | BRANCH_KERNEL),
        };
        let mut attr = Record::default();
        attr.u32(kind).u32(ATTR_SIZE).u64(config).u64(period.map_or(usual, |n| n.get().into()));
        attr.u64(SAMPLE_TYPE).u64(0).u64(FOLLOW | DESCRIBE | USE_WATERMARK | excluded);
        attr.u32(WATERMARK).pad_to(BRANCH_SAMPLE_TYPE_OFFSET).u64(branches);
        attr.pad_to(ATTR_SIZE as usize).take()
    }
}
