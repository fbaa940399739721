//! Reads the samples and executable mappings of a perf.data file that holds one kind of sample.

use std::collections::HashMap;
use std::ffi::{CStr, OsStr};
use std::fs;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

const RECORD_MMAP: u32 = 1;
const RECORD_COMM: u32 = 3;
const RECORD_FORK: u32 = 7;
const RECORD_SAMPLE: u32 = 9;
const RECORD_MMAP2: u32 = 10;

const SAMPLE_IP: u64 = 1 << 0;
const SAMPLE_TID: u64 = 1 << 1;
const SAMPLE_TIME: u64 = 1 << 2;
const SAMPLE_READ: u64 = 1 << 4;
const SAMPLE_CALLCHAIN: u64 = 1 << 5;
/// ADDR, ID, CPU, PERIOD and STREAM_ID: one word each, between the time and the call chain.
const SAMPLE_WORDS: u64 = 1 << 3 | 1 << 6 | 1 << 7 | 1 << 8 | 1 << 9;
const SAMPLE_RAW: u64 = 1 << 10;
const SAMPLE_BRANCH_STACK: u64 = 1 << 11;
const SAMPLE_IDENTIFIER: u64 = 1 << 16;
/// ID, CPU, STREAM_ID and IDENTIFIER, which follow the time at the end of any other record.
const IDS_AFTER_TIME: u64 = 1 << 6 | 1 << 7 | 1 << 9 | SAMPLE_IDENTIFIER;
const COMM_EXEC: u64 = 1 << (32 + 13);
const BRANCH_HW_INDEX: u64 = 1 << 17;

/// The type that perf gives a branch under `save_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum BranchType {
    /// No type was asked for.
    Unknown,
    Conditional,
    Jump,
    IndirectJump,
    Call,
    IndirectCall,
    Return,
    /// A system call, an interrupt, or a return from either.
    Far,
}

/// One entry of a branch stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BranchRecord {
    /// The address of the branch.
    pub from: u64,
    /// The address of its target.
    pub to: u64,
    /// Its type.
    pub kind: BranchType,
}

/// One sample.
#[derive(Clone, Debug)]
pub struct Sample {
    /// The process.
    pub pid: u32,
    /// Where it was interrupted.
    pub ip: u64,
    /// When, in nanoseconds of the recording's clock, if it has times.
    pub time: Option<u64>,
    /// The branch stack, newest first.
    pub branches: Vec<BranchRecord>,
}

#[derive(Clone, Debug)]
struct Mapping {
    addresses: Range<u64>,
    offset: u64,
    path: PathBuf,
}

/// A perf.data file.
#[derive(Debug, Default)]
pub struct PerfData {
    /// Every sample, in the order of the file.
    pub samples: Vec<Sample>,
    mappings: HashMap<u32, Vec<Mapping>>,
    parents: HashMap<u32, u32>,
    /// When each process last called exec.
    execs: HashMap<u32, u64>,
}

impl PerfData {
    /// Reads a file that `perf record` wrote with branch stacks.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let parse = || Self::parse(&fs::read(path)?);
        parse().with_context(|| format!("cannot read {}", path.display()))
    }

    /// The share of samples whose branch stack is empty.
    pub fn empty_share(&self) -> f64 {
        let empty = self.samples.iter().filter(|sample| sample.branches.is_empty()).count();
        empty as f64 / self.samples.len() as f64
    }

    /// The median number of records in a branch stack.
    pub fn median_depth(&self) -> usize {
        let mut depths: Vec<_> = self.samples.iter().map(|sample| sample.branches.len()).collect();
        depths.sort_unstable();
        depths.get(depths.len() / 2).copied().unwrap_or(0)
    }

    /// The file that a process has mapped at `address`, and the offset in it.
    pub fn locate(&self, pid: u32, address: u64) -> Option<(&Path, u64)> {
        // A child that has not called exec has its parent's mappings.
        std::iter::successors(Some(pid), |pid| self.parents.get(pid).copied())
            .take(self.parents.len() + 1)
            .filter_map(|pid| self.mappings.get(&pid))
            .flat_map(|mappings| mappings.iter().rev())
            .find(|mapping| mapping.addresses.contains(&address))
            .map(|mapping| (&*mapping.path, address - mapping.addresses.start + mapping.offset))
    }

    /// Drops what each process ran before its last exec, whose addresses may be mapped anew.
    pub fn drop_samples_before_exec(&mut self) {
        self.samples.retain(|sample| sample.time >= self.execs.get(&sample.pid).copied());
    }

    fn parse(file: &[u8]) -> Result<Self> {
        let word = |at: u64| Reader(file).skip(at)?.u64();
        ensure!(file.starts_with(b"PERFILE2"), "it is not a perf.data file");
        let (attributes, data_start, data_len) = (word(24)?, word(40)?, word(48)?);
        let (sample_type, branch_type) = (word(attributes + 24)?, word(attributes + 72)?);
        let needed = SAMPLE_IP | SAMPLE_TID | SAMPLE_BRANCH_STACK;
        ensure!(sample_type & needed == needed, "its samples have no branch stacks");
        ensure!(
            sample_type & (SAMPLE_READ | SAMPLE_RAW) == 0,
            "its samples have fields of unknown size"
        );

        let mut data = Self::default();
        let mut records = Reader(file).skip(data_start)?.take(data_len)?;
        while !records.0.is_empty() {
            let header = records.u64()?;
            let mut body =
                records.take((header >> 48).checked_sub(8).context("a record is too short")?)?;
            match header as u32 {
                RECORD_SAMPLE => data.samples.push(body.sample(sample_type, branch_type)?),
                kind @ (RECORD_MMAP | RECORD_MMAP2) => {
                    let (pid, start, len, offset) =
                        (body.u64()? as u32, body.u64()?, body.u64()?, body.u64()?);
                    let name = body.skip(if kind == RECORD_MMAP2 { 32 } else { 0 })?.0;
                    let path =
                        OsStr::from_bytes(CStr::from_bytes_until_nul(name)?.to_bytes()).into();
                    let mapping =
                        Mapping { addresses: start..start.saturating_add(len), offset, path };
                    data.mappings.entry(pid).or_default().push(mapping);
                }
                RECORD_COMM if header & COMM_EXEC != 0 && sample_type & SAMPLE_TIME != 0 => {
                    let after = 8 * (1 + (sample_type & IDS_AFTER_TIME).count_ones() as usize);
                    let at = body.0.len().saturating_sub(after) as u64;
                    let time = Reader(body.0).skip(at)?.u64()?;
                    let latest = data.execs.entry(body.u64()? as u32).or_default();
                    *latest = time.max(*latest);
                }
                RECORD_FORK => {
                    let pids = body.u64()?;
                    let (child, parent) = (pids as u32, (pids >> 32) as u32);
                    if child != parent {
                        data.parents.insert(child, parent);
                    }
                }
                _ => {}
            }
        }
        Ok(data)
    }
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn take(&mut self, len: u64) -> Result<Self> {
        let (taken, rest) = self.0.split_at_checked(len as usize).context("it is cut short")?;
        self.0 = rest;
        Ok(Self(taken))
    }

    fn skip(mut self, len: u64) -> Result<Self> {
        self.take(len)?;
        Ok(self)
    }

    fn u64(&mut self) -> Result<u64> {
        Ok(u64::from_le_bytes(self.take(8)?.0.try_into()?))
    }

    fn sample(&mut self, sample_type: u64, branch_type: u64) -> Result<Sample> {
        let words = |fields: u64| 8 * u64::from(fields.count_ones());
        self.take(words(sample_type & SAMPLE_IDENTIFIER))?;
        let (ip, pid) = (self.u64()?, self.u64()? as u32);
        let time = (sample_type & SAMPLE_TIME != 0).then(|| self.u64()).transpose()?;
        self.take(words(sample_type & SAMPLE_WORDS))?;
        if sample_type & SAMPLE_CALLCHAIN != 0 {
            let frames = self.u64()?;
            self.take(frames.saturating_mul(8))?;
        }
        let count = self.u64()?;
        self.take(words(branch_type & BRANCH_HW_INDEX))?;
        let branches = (0..count).map(|_| self.branch()).collect::<Result<_>>()?;
        Ok(Sample { pid, ip, time, branches })
    }

    fn branch(&mut self) -> Result<BranchRecord> {
        use BranchType::*;
        const TYPES: [BranchType; 7] =
            [Unknown, Conditional, Jump, IndirectJump, Call, IndirectCall, Return];
        let (from, to, flags) = (self.u64()?, self.u64()?, self.u64()?);
        Ok(BranchRecord {
            from,
            to,
            kind: *TYPES.get((flags >> 20 & 0xF) as usize).unwrap_or(&Far),
        })
    }
}
