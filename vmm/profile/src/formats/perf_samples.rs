//! Writes perf's records to a scratch file as the samples come.
//!
//! A process's name and mappings go before its first sample. A mapping goes as a [`Note`], since its
//! file is looked for only at the end.
//!
//! Where the guest's own process ids cannot be read, each address space gets a made-up one. It keeps that
//! until its mappings contradict what is known of it: the guest has then reused the page tables.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashMap;
use vpmu::{BranchKind, Ring};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::perf_file::{
    LONGEST_COMM, MISC_KERNEL, MISC_USER, PERF_RECORD_COMM, PERF_RECORD_SAMPLE, Record,
};
use crate::guest::linux::task::{Comm, Task};
use crate::guest::{is_user_address, page_of};
use crate::images::{Frame, Image, ImageId, Images, PageKey};
use crate::recording::Sink;
use crate::sampler::Sample;

/// When it remembers more than this, it forgets everything, and so describes each process again.
const MOST_PROCESSES: usize = 512;
const MOST_OF_A_PROCESS: usize = 1024;
/// Above any of Linux's own.
pub const FIRST_MADE_UP_PID: u32 = 1 << 22;

/// What the samples of a `perf.data` file hold. BOLT cannot read a file that has both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PerfContents {
    /// A run of branches, as from `perf record -b`.
    Branches,
    /// A call stack, as from `perf record -g`.
    Stacks,
}

/// A record of the scratch file alone: a process has something mapped at an address.
#[derive(FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct Note {
    pub pid: u32,
    kind: u32,
    pub address: u64,
    owner: u64,
    place: u64,
}

impl Note {
    /// No type of perf's.
    pub const RECORD: u32 = u32::MAX;

    fn new(pid: u32, address: u64, frame: Frame) -> Self {
        let (kind, owner) = match frame {
            Frame::Known(image, _) => (0, image.0.into()),
            Frame::Pending(key, _) => (1, key.0),
            Frame::Generated(..) | Frame::Unknown(_) => (2, 0),
        };
        Self { pid, kind, address, owner, place: frame.address() }
    }

    pub fn frame(&self) -> Frame {
        match self.kind {
            0 => Frame::Known(ImageId(self.owner as u32), self.place),
            1 => Frame::Pending(PageKey(self.owner), self.place),
            _ => Frame::Generated(self.pid, self.place),
        }
    }
}

/// An image in an address space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Mapping {
    image: ImageId,
    span: (u64, u64),
    is_program: bool,
}

impl Mapping {
    /// `bias` is what to add to a linked address to get the linear one.
    fn new(id: ImageId, image: &Image, bias: u64) -> Self {
        let code = &image.header.code;
        let span = (code[0].start.wrapping_add(bias), code[code.len() - 1].end.wrapping_add(bias));
        Self { image: id, span, is_program: image.is_program() }
    }

    fn contradicts(&self, other: &Self) -> bool {
        let overlaps = self.span.0 < other.span.1 && other.span.0 < self.span.1;
        self != other
            && (self.image == other.image || overlaps || self.is_program && other.is_program)
    }
}

/// What the file has said of a process so far.
#[derive(Default)]
struct Process {
    pid: u32,
    mappings: Vec<Mapping>,
    /// The linear pages that are in no known image.
    pages: FxHashMap<u64, Frame>,
    threads: FxHashMap<u32, Comm>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key {
    Pid(u32),
    Space(u64),
}

pub struct Spool {
    pub contents: PerfContents,
    images: Arc<Images>,
    file: BufWriter<File>,
    failure: Option<io::Error>,
    started: Instant,
    processes: FxHashMap<Key, Process>,
    next_pid: u32,
    /// Each image of ring 0 that has been noted.
    ring_0: FxHashMap<ImageId, Mapping>,
    pub samples: u64,
    pub vcpus: u32,
}

impl Spool {
    pub fn new(contents: PerfContents, images: Arc<Images>, file: File) -> Self {
        Self {
            contents,
            images,
            file: BufWriter::new(file),
            failure: None,
            started: Instant::now(),
            processes: FxHashMap::default(),
            next_pid: FIRST_MADE_UP_PID,
            ring_0: FxHashMap::default(),
            samples: 0,
            vcpus: 1,
        }
    }

    /// The file of records.
    pub fn finish(&mut self) -> io::Result<File> {
        self.failure.take().map_or_else(|| self.file.flush(), Err)?;
        self.file.get_ref().try_clone()
    }

    /// The sample's process id, and the records for what is new about that process.
    fn introduce(&mut self, sample: &Sample) -> (u32, Vec<u8>) {
        let places = sample.stack.iter().chain(&sample.places).map(|&(address, frame)| {
            let frame = self.images.settle_if_known(frame);
            let Frame::Known(id, linked) = frame else { return (address, frame, None) };
            (
                address,
                frame,
                Some(Mapping::new(id, &self.images.get(id), address.wrapping_sub(linked))),
            )
        });
        let places: Vec<_> = places.collect();

        let key = sample.task.as_ref().map_or(Key::Space(sample.space), |task| Key::Pid(task.pid));
        let agrees = |process: &Process| {
            let mut new = places.iter().filter_map(|place| place.2.as_ref());
            process.mappings.len() + process.pages.len() + process.threads.len() < MOST_OF_A_PROCESS
                && !new.any(|new| process.mappings.iter().any(|known| known.contradicts(new)))
        };
        if self.processes.len() > MOST_PROCESSES {
            self.processes.clear();
        }
        let mut process = self.processes.remove(&key).filter(agrees).unwrap_or_else(|| {
            self.next_pid = self.next_pid.wrapping_add(1).max(FIRST_MADE_UP_PID);
            Process {
                pid: if let Key::Pid(pid) = key { pid } else { self.next_pid },
                ..Process::default()
            }
        });

        let (pid, mut records) = (process.pid, Vec::new());
        if let Some(&Task { tid, process_name, thread_name, .. }) = sample.task.as_ref() {
            for (tid, name) in [(tid, thread_name), (pid, process_name)] {
                if process.threads.insert(tid, name) != Some(name) {
                    let mut record = Record::new(PERF_RECORD_COMM, 0);
                    records
                        .extend(record.u32(pid).u32(tid).text(&name.text(), LONGEST_COMM).finish());
                }
            }
        }
        for (address, frame, mapping) in places {
            let is_new = match (frame, mapping) {
                (Frame::Unknown(_), _) => false,
                (_, Some(mapping)) if !is_user_address(address) => {
                    self.ring_0.insert(mapping.image, mapping) != Some(mapping)
                }
                (_, Some(mapping)) => {
                    let is_new = !process.mappings.contains(&mapping);
                    process.mappings.extend(is_new.then_some(mapping));
                    is_new
                }
                (_, None) => process.pages.insert(page_of(address), frame).is_none(),
            };
            if is_new {
                let note = Note::new(pid, address, frame);
                records.extend(Record::new(Note::RECORD, 0).bytes(note.as_bytes()).finish());
            }
        }
        self.processes.insert(key, process);
        (pid, records)
    }
}

impl Sink for Spool {
    fn add(&mut self, sample: &Sample) -> bool {
        // This one was taken just before the recording began, with no run of branches.
        if self.wants_branches() && sample.branches.is_none() {
            return true;
        }
        if self.failure.is_some() {
            return false;
        }
        let (pid, mut records) = self.introduce(sample);
        let tid = sample.task.as_ref().map_or(pid, |task| task.tid);
        let misc = if sample.ring == Ring::User { MISC_USER } else { MISC_KERNEL };
        let time = sample.time.saturating_duration_since(self.started);
        let mut record = Record::new(PERF_RECORD_SAMPLE, misc);
        record.u64(sample.ip).u32(pid).u32(tid).u64(time.as_nanos() as u64);
        record.u32(sample.vcpu).u32(0).u64(sample.weight.as_nanos() as u64);
        match sample.branches.as_ref().filter(|_| self.wants_branches()) {
            Some(branches) => {
                record.u64(branches.len() as u64);
                for branch in branches.iter().rev() {
                    record.u64(branch.from).u64(branch.to).u64(flags(branch.kind));
                }
            }
            None => {
                let chain = call_chain(sample);
                record.u64(chain.len() as u64).bytes(chain.as_bytes());
            }
        }
        records.extend(record.finish());
        (self.samples, self.vcpus) = (self.samples + 1, self.vcpus.max(sample.vcpu + 1));
        self.failure = self.file.write_all(&records).err();
        self.failure.is_none()
    }

    fn wants_branches(&self) -> bool {
        self.contents == PerfContents::Branches
    }
}

/// The stack's addresses, with a mark before those of each ring.
fn call_chain(sample: &Sample) -> Vec<u64> {
    const PERF_CONTEXT_KERNEL: u64 = -128i64 as u64;
    const PERF_CONTEXT_USER: u64 = -512i64 as u64;
    let mut chain = Vec::new();
    for run in sample.stack.chunk_by(|a, b| is_user_address(a.0) == is_user_address(b.0)) {
        chain.push(if is_user_address(run[0].0) { PERF_CONTEXT_USER } else { PERF_CONTEXT_KERNEL });
        chain.extend(run.iter().map(|&(address, _)| address));
    }
    chain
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
