//! Takes one vCPU's samples, on that vCPU's thread. It never waits for a reader.

use std::sync::Arc;
use std::time::{Duration, Instant};

use vpmu::{Branch, Ring};

use crate::guest::linux::orc::OrcCache;
use crate::guest::linux::task::{CgroupPaths, Task};
use crate::guest::{Paging, Registers, Space, is_user_address, stack};
use crate::images::{Frame, Locator};
use crate::pace::Pace;
use crate::profiler::Shared;
use crate::thread_time;
use crate::unwind::Snapshot;

/// The length of a sample's run of branches.
const BRANCHES: usize = 32;
/// A vCPU that finds no kernel looks again after this many samples.
const KERNEL_SEARCH_INTERVAL: u32 = 64;

pub struct Sample {
    pub vcpu: u32,
    pub ring: Ring,
    /// The root of the page tables.
    pub space: u64,
    pub ip: u64,
    pub time: Instant,
    /// The run time that the sample stands for.
    pub weight: Duration,
    pub task: Option<Task>,
    /// The leaf, then its callers, each with its linear address.
    pub stack: Vec<(u64, Frame)>,
    /// The user code's part of the stack, until that has been unwound.
    pub snapshot: Option<Box<Snapshot>>,
    /// The branches taken from `ip` on, oldest first, if they were asked for.
    pub branches: Option<Vec<Branch>>,
    /// A linear address in each stretch of code that `branches` touch, and what is mapped there.
    pub places: Vec<(u64, Frame)>,
}

impl Sample {
    /// The memory that its snapshot takes.
    pub fn size(&self) -> usize {
        self.snapshot.as_ref().map_or(0, |snapshot| snapshot.size())
    }
}

/// One vCPU's end of a [`Profiler`](crate::Profiler).
pub struct Sampler {
    shared: Arc<Shared>,
    vcpu: u32,
    pace: Pace,
    /// A sample that waits for its branches, and its cost so far.
    unfinished: Option<(Sample, Duration)>,
    memos: Memos,
}

/// What spares a vCPU from reading the same things at each sample.
#[derive(Default)]
struct Memos {
    samples: u32,
    orc: OrcCache,
    cgroups: CgroupPaths,
}

impl Memos {
    /// A locator for the vCPU's addresses, and its task.
    fn look<'a>(
        &mut self,
        shared: &'a Shared,
        registers: &Registers,
    ) -> (Locator<'a>, Option<Task>) {
        let space = Space::new(&*shared.memory, registers.paging, registers.cr3);
        let seeks_kernel = self.samples.is_multiple_of(KERNEL_SEARCH_INTERVAL)
            && registers.paging == Paging::FourLevel
            && !shared.images.is_fixed();
        let mut locator = Locator::new(&shared.images, space, seeks_kernel);
        let tasks = locator.linux().and_then(|linux| linux.tasks.as_ref());
        let task = tasks
            .and_then(|it| it.current(&locator.kernel_space, registers.tss, &mut self.cgroups));
        task.iter().for_each(|task| locator.enter(task));
        (locator, task)
    }

    /// The kernel's part of a stack, and the registers of the user code that is below it.
    fn unwind_kernel(
        &mut self,
        locator: &mut Locator,
        registers: &Registers,
        task: Option<&Task>,
    ) -> (Vec<u64>, Option<Registers>) {
        if registers.ring == Ring::User {
            return (Vec::new(), Some(*registers));
        }
        // This is how a new kernel comes to light.
        locator.locate(registers.rip);
        match locator.linux() {
            _ if is_user_address(registers.rip) || !locator.has_kernel() => {
                (stack::walk(&locator.space, registers), None)
            }
            Some(linux) => {
                let stack = linux.unwind(&locator.kernel_space, registers, task, &mut self.orc);
                (stack.addresses, stack.user)
            }
            // Whether it keeps frame pointers is not known yet.
            None => (vec![registers.rip], None),
        }
    }
}

impl Sampler {
    pub(crate) fn new(shared: Arc<Shared>, vcpu: u32) -> Self {
        let pace = Pace::new(shared.settings.hz, shared.settings.budget);
        Self { shared, vcpu, pace, unfinished: None, memos: Memos::default() }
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
        let (mut locator, task) = self.memos.look(&self.shared, registers);
        self.memos.samples = self.memos.samples.wrapping_add(1);
        let root = locator.space.root;
        let (mut addresses, user) =
            self.memos.unwind_kernel(&mut locator, registers, task.as_ref());
        let mut snapshot = None;
        if let Some(user) = user {
            let space = locator.space.running(user.rip);
            locator.space = space;
            let has_tables = user.is_64_bit && user.paging == Paging::FourLevel;
            if has_tables && !self.shared.images.is_fixed() && self.shared.has_room() {
                snapshot = Some(user);
            } else {
                addresses.extend(stack::walk(&space, &user));
                addresses.truncate(stack::DEEPEST);
            }
        }
        let sample = Sample {
            vcpu: self.vcpu,
            ring: registers.ring,
            space: root,
            ip: registers.rip,
            time: Instant::now(),
            weight,
            task,
            stack: addresses.into_iter().map(|at| (at, locator.locate(at))).collect(),
            snapshot: snapshot.map(|user| Snapshot::take(&user, &mut locator).into()),
            branches: None,
            places: Vec::new(),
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
        let (mut locator, task) = self.memos.look(&self.shared, registers);
        let branches = &branches[..branches.len().min(BRANCHES)];
        // After a switch, what is mapped says nothing of the sample's process.
        let is_same = task.map(|task| task.pid) == sample.task.as_ref().map(|task| task.pid);
        let addresses = branches.iter().flat_map(|branch| [branch.from, branch.to]);
        for address in addresses.filter(|&address| is_same || !is_user_address(address)) {
            locator.locate(address);
        }
        sample.places = locator.code().iter().map(|it| (it.range.start, it.start)).collect();
        sample.branches = Some(branches.into());
        self.submit(sample, cost + took + thread_time().saturating_sub(start));
    }

    fn submit(&mut self, sample: Sample, cost: Duration) {
        self.pace.charge(cost);
        self.shared.submit(sample, cost);
    }
}
