//! Carries samples from the vCPUs to the recordings that are open.

use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread::{self, Thread};
use std::time::Duration;

use sandbox::Role;
use sync::lock;

use crate::images::Images;
use crate::recording::{PerfRecording, Sink, StackRecording};
use crate::sampler::{Sample, Sampler};
use crate::unwind::{Sources, Unwinder};
use crate::{Label, Memory, PerfContents, Symbols, thread_time};

/// Samples wait in a queue of this length. Any more are lost.
const QUEUE_LENGTH: usize = 8192;
/// It is emptied after this many samples, or this much time. A wake-up costs as much as a sample.
const BATCH: u64 = 512;
/// The copies of stacks in it take at most this much. A part of that is a batch too.
const QUEUE_BYTES: usize = 32 << 20;
const BATCH_BYTES: usize = 1 << 20;
const COLLECTION_INTERVAL: Duration = Duration::from_secs(1);

/// How to sample.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Samples for each second that a vCPU runs.
    pub hz: u32,
    /// The share of its run time, from 0 to 1, that a vCPU may spend on being sampled.
    pub budget: Option<f64>,
    /// Tags for every profile.
    pub labels: Vec<Label>,
}

/// What a profiler has done so far.
#[derive(Clone, Copy, Debug)]
pub struct Totals {
    /// The samples taken.
    pub samples: u64,
    /// Those that a full queue or a full recording had no room for.
    pub lost: u64,
    /// The run time that the samples stand for.
    pub sampled_time: Duration,
    /// What taking them cost the vCPUs.
    pub vcpu_overhead: Duration,
    /// The CPU time of collecting them, unwinding them, and finding their images and names.
    pub background_overhead: Duration,
}

#[derive(Default)]
struct Counters {
    samples: AtomicU64,
    lost: AtomicU64,
    sampled_nanoseconds: AtomicU64,
    vcpu_nanoseconds: AtomicU64,
    background_nanoseconds: AtomicU64,
}

fn add_time(counter: &AtomicU64, time: Duration) {
    counter.fetch_add(time.as_nanos() as u64, Relaxed);
}

/// The far end of the queue. No vCPU ever takes its lock.
struct Outlet {
    queue: Receiver<Sample>,
    unwinder: Unwinder,
    sinks: Vec<Arc<Mutex<dyn Sink>>>,
}

pub(crate) struct Shared {
    pub memory: Arc<dyn Memory>,
    pub images: Arc<Images>,
    pub symbols: Arc<Symbols>,
    pub settings: Settings,
    counters: Arc<Counters>,
    queue: SyncSender<Sample>,
    queued_bytes: AtomicUsize,
    outlet: Mutex<Outlet>,
    wants_samples: AtomicBool,
    wants_branches: AtomicBool,
    recall: Box<dyn Fn() + Send + Sync>,
    collector: OnceLock<Thread>,
}

/// One guest's profiler. It takes samples only while a recording is open.
#[derive(Clone)]
pub struct Profiler(Arc<Shared>);

impl Profiler {
    /// Starts its threads. `recall` must have every running vCPU ask for its
    /// [`interval`](Sampler::interval) again.
    pub fn start(
        memory: Arc<dyn Memory>,
        symbols: Arc<Symbols>,
        settings: Settings,
        recall: impl Fn() + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let (images, finder) = Images::new(memory.clone(), symbols.standalone_guest());
        let (sender, queue) = mpsc::sync_channel(QUEUE_LENGTH);
        let shared = Arc::new(Shared {
            memory,
            images,
            symbols,
            settings,
            counters: Arc::default(),
            queue: sender,
            queued_bytes: 0.into(),
            outlet: Mutex::new(Outlet { queue, unwinder: Unwinder::default(), sinks: Vec::new() }),
            wants_samples: false.into(),
            wants_branches: false.into(),
            recall: Box::new(recall),
            collector: OnceLock::new(),
        });
        let (counters, weak) = (shared.counters.clone(), Arc::downgrade(&shared));
        let spent = move |time| add_time(&counters.background_nanoseconds, time);
        sandbox::spawn(Role::Compute, "profile-images", || finder.run(spent))?;
        let collector = sandbox::spawn(Role::Profiler, "profile", || collect(weak))?;
        shared.collector.get_or_init(|| collector.thread().clone());
        Ok(Self(shared))
    }

    /// The sampler for a vCPU.
    pub fn sampler(&self, vcpu: u32) -> Sampler {
        Sampler::new(self.0.clone(), vcpu)
    }

    /// Starts counting call stacks.
    pub fn record_stacks(&self) -> StackRecording {
        StackRecording::open(self.0.clone())
    }

    /// Starts keeping samples for a `perf.data` file. They wait in `spool`, an empty scratch file.
    pub fn record_for_perf(&self, contents: PerfContents, spool: File) -> PerfRecording {
        PerfRecording::open(self.0.clone(), contents, spool)
    }

    /// The totals over all recordings.
    pub fn totals(&self) -> Totals {
        let counters = &self.0.counters;
        let time = |counter: &AtomicU64| Duration::from_nanos(counter.load(Relaxed));
        Totals {
            samples: counters.samples.load(Relaxed),
            lost: counters.lost.load(Relaxed),
            sampled_time: time(&counters.sampled_nanoseconds),
            vcpu_overhead: time(&counters.vcpu_nanoseconds),
            background_overhead: time(&counters.background_nanoseconds),
        }
    }
}

fn collect(shared: Weak<Shared>) {
    while let Some(shared) = shared.upgrade() {
        shared.in_background(|| shared.deliver(&mut lock(&shared.outlet)));
        let is_active = shared.wants_samples();
        drop(shared);
        if is_active { thread::park_timeout(COLLECTION_INTERVAL) } else { thread::park() }
    }
}

impl Shared {
    pub fn wants_samples(&self) -> bool {
        self.wants_samples.load(SeqCst)
    }

    pub fn wants_branches(&self) -> bool {
        self.wants_branches.load(SeqCst)
    }

    /// Whether the queue can take one more copy of a stack.
    pub fn has_room(&self) -> bool {
        self.queued_bytes.load(Relaxed) < QUEUE_BYTES
    }

    pub fn submit(&self, sample: Sample, cost: Duration) {
        let earlier = self.counters.samples.fetch_add(1, Relaxed);
        add_time(&self.counters.sampled_nanoseconds, sample.weight);
        add_time(&self.counters.vcpu_nanoseconds, cost);
        let size = sample.size();
        let waiting = self.queued_bytes.fetch_add(size, Relaxed) + size;
        if self.queue.try_send(sample).is_err() {
            self.queued_bytes.fetch_sub(size, Relaxed);
            self.counters.lost.fetch_add(1, Relaxed);
        }
        if earlier % BATCH == BATCH - 1 || waiting >= BATCH_BYTES || self.images.has_unread() {
            self.collector.get().inspect(|collector| collector.unpark());
        }
    }

    /// Does `work`, and counts its CPU time as overhead.
    pub fn in_background<T>(&self, work: impl FnOnce() -> T) -> T {
        let (start, result) = (thread_time(), work());
        add_time(&self.counters.background_nanoseconds, thread_time().saturating_sub(start));
        result
    }

    /// Changes the open recordings, once those that were open have had all the samples so far.
    pub fn change_sinks(&self, change: impl FnOnce(&mut Vec<Arc<Mutex<dyn Sink>>>)) {
        let mut outlet = lock(&self.outlet);
        self.deliver(&mut outlet);
        change(&mut outlet.sinks);
        let wants_branches = outlet.sinks.iter().any(|sink| lock(sink).wants_branches());
        self.wants_branches.store(wants_branches, SeqCst);
        self.wants_samples.store(!outlet.sinks.is_empty(), SeqCst);
        (self.recall)();
        self.collector.get().inspect(|collector| collector.unpark());
    }

    fn deliver(&self, outlet: &mut Outlet) {
        for image in self.images.take_unread() {
            self.symbols.read_from_guest(&image, &*self.memory);
        }
        let sources =
            Sources { memory: &*self.memory, images: &self.images, symbols: &self.symbols };
        for mut sample in outlet.queue.try_iter().take(QUEUE_LENGTH) {
            self.queued_bytes.fetch_sub(sample.size(), Relaxed);
            if let Some(snapshot) = sample.snapshot.take() {
                outlet.unwinder.unwind(&snapshot, &sources, &mut sample.stack);
            }
            let refusals = outlet.sinks.iter().filter(|sink| !lock(sink).add(&sample)).count();
            self.counters.lost.fetch_add((refusals != 0).into(), Relaxed);
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.collector.get().inspect(|collector| collector.unpark());
    }
}
