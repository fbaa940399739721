//! Counts call stacks in bounded memory, and gives their frames names.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use rustc_hash::FxHashMap;
use vpmu::Ring;

use crate::Label;
use crate::images::{Frame, ImageId};
use crate::profiler::Shared;
use crate::recording::Sink;
use crate::sampler::Sample;
use crate::symbols::Module;

/// Once this many distinct stacks or frames are held, a new stack is counted by its leaf alone.
const MOST_STACKS: usize = 100_000;
const MOST_FRAMES: usize = 1_000_000;
/// Once those fill this too, a new leaf is lost, and only its weight is kept.
const MOST_ENTRIES: usize = 2 * MOST_STACKS;

/// Where a sample was taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Origin {
    pub vcpu: u32,
    pub is_user: bool,
    pub space: u64,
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

pub struct StackCounts {
    started: (SystemTime, Instant),
    counts: FxHashMap<(Origin, Box<[Frame]>), Weight>,
    frames: usize,
    lost: Weight,
}

impl Sink for StackCounts {
    fn add(&mut self, sample: &Sample) -> bool {
        let origin =
            Origin { vcpu: sample.vcpu, is_user: sample.ring == Ring::User, space: sample.space };
        let weight = Weight { samples: 1, time: sample.weight };
        let mut key = (origin, sample.frames.clone());
        let is_full = self.counts.len() >= MOST_STACKS || self.frames >= MOST_FRAMES;
        if is_full && !self.counts.contains_key(&key) {
            key.1 = sample.frames[..1].into();
        }
        if let Some(count) = self.counts.get_mut(&key) {
            count.add(weight);
        } else if self.counts.len() < MOST_ENTRIES {
            self.frames += key.1.len();
            self.counts.insert(key, weight);
        } else {
            self.lost.add(weight);
            return false;
        }
        true
    }

    fn wants_branches(&self) -> bool {
        false
    }
}

impl StackCounts {
    pub fn new() -> Self {
        let started = (SystemTime::now(), Instant::now());
        Self { started, counts: FxHashMap::default(), frames: 0, lost: Weight::default() }
    }

    pub fn resolve(&self, shared: &Shared) -> StackProfile {
        let duration = self.started.1.elapsed();
        let (mut locations, mut indices) = (Vec::new(), FxHashMap::default());
        let mut by_image = BTreeMap::<ImageId, Vec<usize>>::new();
        let mut index_of = |frame: &Frame| {
            let frame = shared.images.settle(*frame);
            *indices.entry(frame).or_insert_with(|| {
                let (Frame::Known(_, address)
                | Frame::Pending(_, address)
                | Frame::Unknown(address)) = frame;
                if let Frame::Known(image, _) = frame {
                    by_image.entry(image).or_default().push(locations.len());
                }
                locations.push(Location { address, module: None, name: None });
                locations.len() - 1
            })
        };
        let stacks = self.counts.iter().map(|((origin, frames), &weight)| Stack {
            origin: *origin,
            locations: frames.iter().map(&mut index_of).collect(),
            weight,
        });
        let mut stacks: Vec<_> = stacks.collect();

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
        let is_unreliable = |&index: &usize| {
            locations[index].module.is_some_and(|module| modules[module].lacks_frame_pointers)
        };
        for stack in stacks.iter_mut().filter(|stack| stack.locations.iter().any(is_unreliable)) {
            stack.locations.truncate(1);
        }
        StackProfile {
            started: self.started.0,
            duration,
            period: Duration::from_secs(1) / shared.settings.hz,
            labels: shared.settings.labels.clone(),
            stacks,
            locations,
            modules,
            lost: self.lost,
        }
    }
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
    pub(crate) period: Duration,
    pub(crate) labels: Vec<Label>,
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
                space: 0,
                ip: address,
                time: Instant::now(),
                weight: Duration::from_millis(1),
                frames: [Frame::Unknown(address); 20].into(),
                branches: Vec::new(),
                pages: Vec::new(),
            })
        });
        assert_eq!(kept.count(), MOST_ENTRIES);
        assert!(counts.frames <= MOST_FRAMES + MOST_ENTRIES);
        let time: Duration = counts.counts.values().map(|weight| weight.time).sum();
        assert_eq!(time + counts.lost.time, Duration::from_millis(total));
    }
}
