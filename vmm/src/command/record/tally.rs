//! What a recording holds, counted as its records pass. They are the guest's, so each table is bounded.

use std::collections::{BTreeMap, HashMap};
use std::ffi::CStr;

use profile::perf_file::{MISC_USER, PERF_RECORD_COMM, PERF_RECORD_MMAP2, PERF_RECORD_SAMPLE};

const PERF_RECORD_LOST: u32 = 2;
const PERF_RECORD_FORK: u32 = 7;
const MISC_RING: u16 = 7;
const MISC_COMM_EXEC: u16 = 1 << 13;
const MISC_MMAP_BUILD_ID: u16 = 1 << 14;
// In a PERF_RECORD_MMAP2: a size, three spare bytes and the id; and the path.
const BUILD_ID_OFFSET: usize = 40;
const PATH_OFFSET: usize = 72;

const MOST_EDGES: usize = 1 << 20;
const MOST_PROCESSES: usize = 1 << 18;
const MOST_FILES: usize = 4096;
const LONGEST_PATH: usize = 4096;
const DEEPEST_FORK: usize = 64;

#[derive(Default)]
pub struct Tally {
    pub samples: u64,
    /// Those of the samples that fell in user code.
    pub user_samples: u64,
    pub lost: u64,
    /// How often each user branch was seen, in the even samples and in the odd ones.
    edges: HashMap<Edge, [u64; 2]>,
    processes: HashMap<u32, Process>,
    /// The number and the build id of each file that was mapped.
    files: BTreeMap<String, (usize, Vec<u8>)>,
}

/// A branch, wherever its file is mapped: its place in its page, and how far it goes.
#[derive(PartialEq, Eq, Hash)]
struct Edge(i64, i64);

impl Edge {
    fn new(from: i64, to: i64) -> Self {
        const PAGE: i64 = 4096;
        // The distance from one file to another changes by whole pages.
        let is_far = from.abs_diff(to) >= 1 << 30;
        Self(from % PAGE, if is_far { to % PAGE } else { to - from })
    }
}

#[derive(Default)]
struct Process {
    parent: Option<u32>,
    /// The file that it last executed, which is the first that it mapped afterwards.
    program: Option<usize>,
    samples: u64,
}

impl Tally {
    /// A record that is too short for its kind counts for nothing.
    pub fn add(&mut self, record: &[u8]) {
        self.try_add(record);
    }

    fn try_add(&mut self, record: &[u8]) -> Option<()> {
        let words = record.as_chunks().0;
        let word = |index: usize| words.get(index).copied().map(u64::from_le_bytes);
        let (kind, misc) = (word(0)? as u32, (word(0)? >> 32) as u16);
        match kind {
            PERF_RECORD_SAMPLE => {
                let (pid, branches) = (word(2)? as u32, words.get(5..)?.as_chunks().0);
                self.add_branches(branches);
                self.samples += 1;
                if misc & MISC_RING == MISC_USER {
                    self.user_samples += 1;
                    self.process(pid)?.samples += 1;
                }
            }
            PERF_RECORD_LOST => self.lost = self.lost.saturating_add(word(2)?),
            PERF_RECORD_FORK if word(1)? as u32 != (word(1)? >> 32) as u32 => {
                self.process(word(1)? as u32)?.parent = Some((word(1)? >> 32) as u32);
            }
            PERF_RECORD_COMM if misc & MISC_COMM_EXEC != 0 => {
                self.process(word(1)? as u32)?.program = None;
            }
            PERF_RECORD_MMAP2 => {
                let file = self.add_file(record, misc & MISC_MMAP_BUILD_ID != 0)?;
                self.process(word(1)? as u32)?.program.get_or_insert(file);
            }
            _ => {}
        }
        Some(())
    }

    fn add_branches(&mut self, branches: &[[[u8; 8]; 3]]) {
        for [from, to, _flags] in branches.iter().map(|entry| entry.map(i64::from_le_bytes)) {
            if from > 0 && to > 0 && self.edges.len() < MOST_EDGES {
                self.edges.entry(Edge::new(from, to)).or_default()[self.samples as usize % 2] += 1;
            }
        }
    }

    fn add_file(&mut self, record: &[u8], has_build_id: bool) -> Option<usize> {
        let path = CStr::from_bytes_until_nul(record.get(PATH_OFFSET..)?).ok()?.to_string_lossy();
        let [size, _, _, _, id @ ..] = &record[BUILD_ID_OFFSET..PATH_OFFSET] else { return None };
        let id = id.get(..usize::from(*size)).filter(|_| has_build_id).unwrap_or_default();
        let number = self.files.len();
        (number < MOST_FILES && path.len() <= LONGEST_PATH && path.starts_with('/'))
            .then_some(())?;
        let (number, known_id) = self.files.entry(path.into()).or_insert((number, Vec::new()));
        // A program that was rebuilt on the way has the id of the file that is there now.
        if !id.is_empty() {
            *known_id = id.into();
        }
        Some(*number)
    }

    fn process(&mut self, pid: u32) -> Option<&mut Process> {
        (self.processes.len() < MOST_PROCESSES).then(|| self.processes.entry(pid).or_default())
    }

    pub fn build_ids(&self) -> impl Iterator<Item = (&str, &[u8])> {
        let all = self.files.iter().map(|(path, (_, id))| (path.as_str(), id.as_slice()));
        all.filter(|(_, id)| !id.is_empty())
    }

    /// The program whose processes have the most samples.
    pub fn busiest_program(&self) -> Option<&str> {
        let mut samples = vec![0; self.files.len()];
        for process in self.processes.values() {
            let parent = |child: &&Process| self.processes.get(&child.parent?);
            let mut line = std::iter::successors(Some(process), parent).take(DEEPEST_FORK);
            if let Some(program) = line.find_map(|process| process.program) {
                samples[program] += process.samples;
            }
        }
        let busiest = self.files.iter().max_by_key(|(_, (number, _))| samples[*number]);
        busiest.map(|(path, _)| path.as_str())
    }

    /// About what share of the branch counts is misplaced by chance, from 0 to 0.5.
    ///
    /// Each half of the samples has √2 times the error of the whole, and two halves differ by √2
    /// times the error of one. So the error is half of the share on which the halves disagree.
    pub fn noise(&self) -> f64 {
        let total =
            |half: usize| self.edges.values().map(|counts| counts[half]).sum::<u64>().max(1);
        let [even, odd] = [0, 1].map(|half| total(half) as f64);
        let shared = self.edges.values().map(|&[a, b]| (a as f64 / even).min(b as f64 / odd));
        ((1.0 - shared.sum::<f64>()) / 2.0).max(0.0)
    }
}

#[cfg(test)]
mod tests {
    use profile::perf_file::Record;

    use super::*;

    #[test]
    fn the_noise_that_is_estimated_is_near_the_true_one() {
        const EDGES: u64 = 500;
        let mut random = fastrand::Rng::with_seed(6);
        for samples in [2000, 20_000, 200_000] {
            let mut tally = Tally::default();
            for _ in 0..samples {
                // Each process has the program at another address.
                let from = 4096 * random.u64(1..1000) + random.u64(..EDGES);
                let mut record = Record::new(PERF_RECORD_SAMPLE, MISC_USER);
                tally.add(&record.pad_to(32).u64(1).u64(from).u64(from + 2).u64(0).finish());
            }
            let share = |[even, odd]: [u64; 2]| (even + odd) as f64 / f64::from(samples);
            let right = tally.edges.values().map(|&counts| share(counts).min(1.0 / EDGES as f64));
            let ratio = tally.noise() / (1.0 - right.sum::<f64>());
            assert!((0.8..1.2).contains(&ratio), "{ratio} for {samples} samples");
        }
    }
}
