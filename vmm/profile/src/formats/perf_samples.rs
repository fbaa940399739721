//! Writes perf's sample records to a scratch file as they come, and notes what each process maps.
//!
//! The host cannot see process ids, so it makes its own. An address space keeps one until its
//! mappings contradict what is known of it: the guest has then reused the page tables.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashMap;
use vpmu::{BranchKind, Ring};

use super::perf_file::{MISC_KERNEL, MISC_USER, PERF_RECORD_SAMPLE, Record};
use crate::guest::page_of;
use crate::images::{Frame, Image, ImageId, Images};
use crate::recording::Sink;
use crate::sampler::Sample;

/// The most processes, mappings and unidentified pages that one file describes, together.
const MOST_NOTES: usize = 1 << 18;
const MOST_MAPPINGS_OF_A_PROCESS: usize = 1024;
const FIRST_PID: u32 = 1000;

/// An image in an address space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub image: ImageId,
    /// What to add to a linked address to get the linear one.
    pub bias: u64,
    span: (u64, u64),
    is_program: bool,
}

impl Mapping {
    fn new(id: ImageId, image: &Image, bias: u64) -> Self {
        let code = &image.header.code;
        let span = (code[0].start.wrapping_add(bias), code[code.len() - 1].end.wrapping_add(bias));
        Self { image: id, bias, span, is_program: image.is_program }
    }

    fn contradicts(&self, other: &Self) -> bool {
        let overlaps = self.span.0 < other.span.1 && other.span.0 < self.span.1;
        self != other
            && (self.image == other.image || overlaps || self.is_program && other.is_program)
    }
}

#[derive(Default)]
pub struct Process {
    pub mappings: Vec<Mapping>,
    /// The linear pages whose images may yet be found.
    pending: FxHashMap<u64, Frame>,
}

impl Process {
    fn add(&mut self, mapping: Mapping) -> bool {
        let is_new = self.mappings.len() < MOST_MAPPINGS_OF_A_PROCESS
            && !self.mappings.iter().any(|known| *known == mapping || known.contradicts(&mapping));
        self.mappings.extend(is_new.then_some(mapping));
        is_new
    }
}

pub struct Spool {
    images: Arc<Images>,
    file: BufWriter<File>,
    failure: Option<io::Error>,
    started: Instant,
    notes: usize,
    current: FxHashMap<u64, usize>,
    processes: Vec<Process>,
    pub kernel: Option<Mapping>,
    pub samples: u64,
    pub vcpus: u32,
}

impl Spool {
    pub fn new(images: Arc<Images>, file: File) -> Self {
        Self {
            images,
            file: BufWriter::new(file),
            failure: None,
            started: Instant::now(),
            notes: 0,
            current: FxHashMap::default(),
            processes: Vec::new(),
            kernel: None,
            samples: 0,
            vcpus: 1,
        }
    }

    /// The file of sample records, and each process by its id.
    pub fn finish(&mut self) -> io::Result<(File, Vec<(u32, Process)>)> {
        self.failure.take().map_or_else(|| self.file.flush(), Err)?;
        let mut processes = std::mem::take(&mut self.processes);
        for process in &mut processes {
            for (page, frame) in std::mem::take(&mut process.pending) {
                if let Some(mapping) = self.user_mapping(page, frame) {
                    process.add(mapping);
                }
            }
        }
        Ok((self.file.get_ref().try_clone()?, (FIRST_PID..).zip(processes).collect()))
    }

    /// The mapping that puts `frame` at `address`. The kernel's is noted instead.
    fn user_mapping(&mut self, address: u64, frame: Frame) -> Option<Mapping> {
        let Frame::Known(id, linked) = self.images.settle(frame) else { return None };
        let image = self.images.get(id);
        let mapping = Mapping::new(id, &image, page_of(address).wrapping_sub(page_of(linked)));
        if image.kernel.is_some() {
            self.kernel = Some(mapping);
            return None;
        }
        Some(mapping)
    }

    fn pid(&mut self, sample: &Sample) -> Option<u32> {
        let mappings = sample.pages.iter().filter_map(|&(at, frame)| self.user_mapping(at, frame));
        let mappings: Vec<_> = mappings.collect();
        let agrees = |&index: &usize| {
            let known = &self.processes[index].mappings;
            !known.iter().any(|known| mappings.iter().any(|new| known.contradicts(new)))
        };
        let has_room = self.notes < MOST_NOTES;
        let index = self.current.get(&sample.space).copied().filter(agrees).or_else(|| {
            has_room.then_some(())?;
            self.current.insert(sample.space, self.processes.len());
            self.processes.push(Process::default());
            self.notes += 1;
            Some(self.processes.len() - 1)
        })?;
        if has_room {
            let process = &mut self.processes[index];
            self.notes += mappings.into_iter().filter(|&mapping| process.add(mapping)).count();
            for &(at, frame) in sample.pages.iter().filter(|p| matches!(p.1, Frame::Pending(..))) {
                self.notes += usize::from(process.pending.insert(page_of(at), frame).is_none());
            }
        }
        Some(FIRST_PID + index as u32)
    }
}

impl Sink for Spool {
    fn add(&mut self, sample: &Sample) -> bool {
        // This one was taken just before the recording began, with no run of branches.
        if sample.pages.is_empty() {
            return true;
        }
        let Some(pid) = self.pid(sample).filter(|_| self.failure.is_none()) else { return false };
        let misc = if sample.ring == Ring::User { MISC_USER } else { MISC_KERNEL };
        let time = sample.time.saturating_duration_since(self.started);
        let mut record = Record::new(PERF_RECORD_SAMPLE, misc);
        record.u64(sample.ip).u32(pid).u32(pid).u64(time.as_nanos() as u64);
        record.u32(sample.vcpu).u32(0).u64(sample.weight.as_nanos() as u64);
        record.u64(sample.branches.len() as u64);
        for branch in sample.branches.iter().rev() {
            record.u64(branch.from).u64(branch.to).u64(flags(branch.kind));
        }
        (self.samples, self.vcpus) = (self.samples + 1, self.vcpus.max(sample.vcpu + 1));
        self.failure = self.file.write_all(&record.finish()).err();
        self.failure.is_none()
    }

    fn wants_branches(&self) -> bool {
        true
    }
}

/// The flags of a `perf_branch_entry`. Only its type is known: nothing is predicted or timed.
fn flags(kind: BranchKind) -> u64 {
    const TYPE_SHIFT: u32 = 20;
    const PERF_BR_UNKNOWN: u64 = 0;
    const PERF_BR_COND: u64 = 1;
    const PERF_BR_UNCOND: u64 = 2;
    const PERF_BR_IND: u64 = 3;
    const PERF_BR_CALL: u64 = 4;
    const PERF_BR_IND_CALL: u64 = 5;
    const PERF_BR_RET: u64 = 6;
    let kind = match kind {
        BranchKind::Conditional => PERF_BR_COND,
        BranchKind::RelativeJump => PERF_BR_UNCOND,
        BranchKind::IndirectJump => PERF_BR_IND,
        BranchKind::RelativeCall => PERF_BR_CALL,
        BranchKind::IndirectCall => PERF_BR_IND_CALL,
        BranchKind::Return => PERF_BR_RET,
        BranchKind::Other => PERF_BR_UNKNOWN,
    };
    kind << TYPE_SHIFT
}
