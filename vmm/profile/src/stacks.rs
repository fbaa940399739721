//! Counts call stacks in bounded memory, and gives their frames names.

use std::collections::BTreeMap;
use std::hash::Hash;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use rustc_hash::FxHashMap;
use vpmu::Ring;

use crate::guest::linux::task::Comm;
use crate::images::{Frame, ImageId};
use crate::profiler::Shared;
use crate::recording::Sink;
use crate::sampler::Sample;
use crate::symbols::Module;

/// Once this many distinct stacks or frames are held, a new stack is counted by its leaf alone.
const MOST_STACKS: usize = 100_000;
const MOST_FRAMES: usize = 2_000_000;
/// Once those fill this too, a new leaf is lost, and only its weight is kept.
const MOST_ENTRIES: usize = 2 * MOST_STACKS;
/// After this many origins a new one has no ids, and after as many again no names either.
const MOST_ORIGINS: usize = 4096;

/// Where a sample was taken.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Origin {
    pub vcpu: u32,
    pub is_user: bool,
    pub space: Option<u64>,
    pub pid: Option<u32>,
    pub process: Option<Process>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Process {
    pub name: Comm,
    pub is_kernel_thread: bool,
    pub cgroup: Option<Arc<str>>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Weight {
    pub samples: u64,
    pub time: Duration,
}

impl Weight {
    fn add(&mut self, other: Self) {
        self.samples += other.samples;
        self.time += other.time;
    }
}

/// Gives each distinct value the next number.
struct Numbers<T>(FxHashMap<T, u32>);

impl<T> Default for Numbers<T> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<T: Hash + Eq> Numbers<T> {
    fn get(&mut self, value: T, may_add: bool) -> Option<u32> {
        let next = self.0.len() as u32;
        if may_add {
            Some(*self.0.entry(value).or_insert(next))
        } else {
            self.0.get(&value).copied()
        }
    }

    fn in_order(&self) -> Vec<&T> {
        let mut values: Vec<_> = self.0.iter().collect();
        values.sort_unstable_by_key(|&(_, number)| number);
        values.into_iter().map(|(value, _)| value).collect()
    }
}

/// What the outermost frame has for its caller.
const NO_CALLER: u32 = u32::MAX;

pub struct StackCounts {
    started: (SystemTime, Instant),
    origins: Numbers<Origin>,
    frames: Numbers<Frame>,
    /// A tree, since stacks share most of their callers: each node is its caller's node, and a frame.
    nodes: Numbers<(u32, u32)>,
    /// By origin and leaf.
    counts: FxHashMap<(u32, u32), Weight>,
    /// The sum of those stacks' depths.
    depth: usize,
    lost: Weight,
}

impl Sink for StackCounts {
    fn add(&mut self, sample: &Sample) -> bool {
        let (origin, weight) = (self.origin(sample), Weight { samples: 1, time: sample.weight });
        let has_room = self.counts.len() < MOST_STACKS && self.depth < MOST_FRAMES;
        let count = |this: &mut Self, stack: &[(u64, Frame)], may_add| {
            let leaf = stack.iter().rev().try_fold(NO_CALLER, |caller, &(_, frame)| {
                this.nodes.get((caller, this.frames.get(frame, may_add)?), may_add)
            })?;
            if may_add && !this.counts.contains_key(&(origin, leaf)) {
                this.depth += stack.len();
                this.counts.insert((origin, leaf), Weight::default());
            }
            this.counts.get_mut(&(origin, leaf)).map(|count| count.add(weight))
        };
        let is_counted = count(self, &sample.stack, has_room)
            .or_else(|| count(self, &sample.stack[..1], self.counts.len() < MOST_ENTRIES))
            .is_some();
        if !is_counted {
            self.lost.add(weight);
        }
        is_counted
    }

    fn wants_branches(&self) -> bool {
        false
    }
}

impl StackCounts {
    pub fn new() -> Self {
        let (origins, frames, nodes, counts, lost) = Default::default();
        let started = (SystemTime::now(), Instant::now());
        Self { started, origins, frames, nodes, counts, depth: 0, lost }
    }

    fn origin(&mut self, sample: &Sample) -> u32 {
        let task = sample.task.as_ref();
        let process = task.map(|task| Process {
            name: task.process_name,
            is_kernel_thread: task.is_kernel_thread,
            cgroup: task.cgroup.clone(),
        });
        let (vcpu, is_user, held) = (sample.vcpu, sample.ring == Ring::User, self.origins.0.len());
        let bare = Origin { vcpu, is_user, space: None, pid: None, process: None };
        let named = Origin { process, ..bare.clone() };
        let whole =
            Origin { space: Some(sample.space), pid: task.map(|it| it.pid), ..named.clone() };
        let mut choices =
            [(whole, MOST_ORIGINS), (named, 2 * MOST_ORIGINS), (bare, usize::MAX)].into_iter();
        choices.find_map(|(origin, most)| self.origins.get(origin, held < most)).unwrap_or(0)
    }

    pub fn resolve(&self, shared: &Arc<Shared>) -> StackProfile {
        let duration = self.started.1.elapsed();
        let mut settled = Numbers::default();
        let frames = self.frames.in_order().into_iter().map(|&frame| shared.images.settle(frame));
        let indices: Vec<_> = frames.filter_map(|frame| settled.get(frame, true)).collect();
        let (origins, nodes) = (self.origins.in_order(), self.nodes.in_order());
        let stacks = self.counts.iter().map(|(&(origin, leaf), &weight)| {
            let node = |number: u32| nodes.get(number as usize).copied();
            let path = std::iter::successors(node(leaf), |&&(caller, _)| node(caller));
            let locations = path.map(|&(_, frame)| indices[frame as usize] as usize).collect();
            Stack { origin: origins[origin as usize].clone(), locations, weight }
        });
        let (locations, modules) = name(&settled.in_order(), shared);
        StackProfile {
            started: self.started.0,
            duration,
            shared: shared.clone(),
            stacks: stacks.collect(),
            locations,
            modules,
            lost: self.lost,
        }
    }
}

fn name(frames: &[&Frame], shared: &Shared) -> (Vec<Location>, Vec<Module>) {
    let unnamed = |frame: &&Frame| Location { address: frame.address(), module: None, name: None };
    let mut locations: Vec<_> = frames.iter().map(unnamed).collect();
    let mut by_image = BTreeMap::<ImageId, Vec<usize>>::new();
    let mut by_process = BTreeMap::<u32, Vec<usize>>::new();
    for (index, frame) in frames.iter().enumerate() {
        match **frame {
            Frame::Known(image, _) => by_image.entry(image).or_default().push(index),
            Frame::Generated(pid, _) => by_process.entry(pid).or_default().push(index),
            Frame::Pending(..) | Frame::Unknown(_) => {}
        }
    }
    let mut modules = Vec::new();
    for (image, members) in by_image {
        let module = shared.symbols.module(shared.images.get(image), &*shared.memory);
        for index in members {
            let location = &mut locations[index];
            location.module = Some(modules.len());
            location.name = module.function(location.address);
        }
        modules.push(module);
    }
    for (pid, members) in by_process {
        let addresses: Vec<_> = members.iter().map(|&index| locations[index].address).collect();
        let mut names = shared.symbols.generated_names(pid, &addresses);
        for (index, address) in members.into_iter().zip(addresses) {
            locations[index].name = names.remove(&address);
        }
    }
    (locations, modules)
}

pub struct Stack {
    pub origin: Origin,
    /// Indices of locations, the leaf first.
    pub locations: Vec<usize>,
    pub weight: Weight,
}

pub struct Location {
    /// Within a module, the address that it was linked for.
    pub address: u64,
    pub module: Option<usize>,
    pub name: Option<String>,
}

/// Where a guest spent its CPU time, by call stack.
pub struct StackProfile {
    pub(crate) started: SystemTime,
    pub(crate) duration: Duration,
    pub(crate) shared: Arc<Shared>,
    pub(crate) stacks: Vec<Stack>,
    pub(crate) locations: Vec<Location>,
    pub(crate) modules: Vec<Module>,
    pub(crate) lost: Weight,
}

impl StackProfile {
    /// How many samples it holds.
    pub fn samples(&self) -> u64 {
        self.stacks.iter().map(|stack| stack.weight.samples).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endless_new_stacks_fill_a_bounded_table_and_keep_their_weight() {
        let (mut counts, total) = (StackCounts::new(), MOST_ENTRIES as u64 + 1000);
        let kept = (0..total).filter(|&address| {
            counts.add(&Sample {
                vcpu: 0,
                ring: Ring::User,
                space: address,
                ip: address,
                time: Instant::now(),
                weight: Duration::from_millis(1),
                task: None,
                stack: vec![(address, Frame::Unknown(address)); 25],
                snapshot: None,
                branches: None,
                places: Vec::new(),
            })
        });
        assert_eq!(kept.count(), MOST_ENTRIES);
        assert!(counts.nodes.0.len() <= MOST_FRAMES + MOST_ENTRIES);
        assert_eq!(counts.origins.0.len(), MOST_ORIGINS + 1);
        let time: Duration = counts.counts.values().map(|weight| weight.time).sum();
        assert_eq!(time + counts.lost.time, Duration::from_millis(total));
    }
}
