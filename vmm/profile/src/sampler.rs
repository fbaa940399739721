//! Takes one vCPU's samples, on that vCPU's thread. It never waits for a reader.

use std::sync::Arc;
use std::time::{Duration, Instant};

use vpmu::{Branch, Ring};

use crate::guest::{Registers, Space, stack};
use crate::images::Frame;
use crate::pace::Pace;
use crate::profiler::Shared;
use crate::thread_time;

/// The length of a sample's run of branches.
const BRANCHES: usize = 32;

pub struct Sample {
    pub vcpu: u32,
    pub ring: Ring,
    /// The root of the page tables.
    pub space: u64,
    pub ip: u64,
    pub time: Instant,
    /// The run time that the sample stands for.
    pub weight: Duration,
    /// The leaf, then its callers.
    pub frames: Box<[Frame]>,
    /// The branches taken from `ip` on, oldest first.
    pub branches: Vec<Branch>,
    /// What is mapped at each linear page that `ip` and `branches` touch.
    pub pages: Vec<(u64, Frame)>,
}

/// One vCPU's end of a [`Profiler`](crate::Profiler).
pub struct Sampler {
    shared: Arc<Shared>,
    vcpu: u32,
    pace: Pace,
    /// A sample that waits for its branches, and its cost so far.
    unfinished: Option<(Sample, Duration)>,
}

impl Sampler {
    pub(crate) fn new(shared: Arc<Shared>, vcpu: u32) -> Self {
        let pace = Pace::new(shared.settings.hz, shared.settings.budget);
        Self { shared, vcpu, pace, unfinished: None }
    }

    /// The run time that should pass before the next sample, or `None` while nobody is recording.
    pub fn interval(&self) -> Option<Duration> {
        self.shared.wants_samples().then(|| self.pace.interval())
    }

    /// Takes a sample that stands for `weight` of run time. Stopping the vCPU cost `interruption`.
    ///
    /// Returns how many of the coming branches [`branches`](Self::branches) must be shown, if any.
    pub fn sample(
        &mut self,
        registers: &Registers,
        weight: Duration,
        interruption: Duration,
    ) -> usize {
        let start = thread_time();
        let space = Space::new(&*self.shared.memory, registers.paging, registers.cr3);
        let mut locator = self.shared.images.locator(space);
        let frames = stack::walk(&space, registers).into_iter().map(|at| locator.locate(at));
        let sample = Sample {
            vcpu: self.vcpu,
            ring: registers.ring,
            space: space.root,
            ip: registers.rip,
            time: Instant::now(),
            weight,
            frames: frames.collect(),
            branches: Vec::new(),
            pages: Vec::new(),
        };
        let cost = interruption + thread_time().saturating_sub(start);
        if self.shared.wants_branches() {
            self.unfinished = Some((sample, cost));
            return BRANCHES;
        }
        self.submit(sample, cost);
        0
    }

    /// Completes the last sample. `registers` are from the end of the run, which `took` this long.
    pub fn branches(&mut self, registers: &Registers, branches: &[Branch], took: Duration) {
        let Some((mut sample, cost)) = self.unfinished.take() else { return };
        let start = thread_time();
        let space = Space::new(&*self.shared.memory, registers.paging, registers.cr3);
        let mut locator = self.shared.images.locator(space);
        sample.branches.extend(branches.iter().take(BRANCHES));
        for address in sample.branches.iter().flat_map(|branch| [branch.from, branch.to]) {
            locator.locate(address);
        }
        sample.pages = locator.into_pages();
        sample.pages.push((sample.ip, sample.frames[0]));
        self.submit(sample, cost + took + thread_time().saturating_sub(start));
    }

    fn submit(&mut self, sample: Sample, cost: Duration) {
        self.pace.charge(cost);
        self.shared.submit(sample, cost);
    }
}
