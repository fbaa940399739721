//! A span of time whose samples somebody wants. Dropping a recording abandons it.

use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex};

use sync::lock;

use crate::formats::perf_data::PerfProfile;
use crate::formats::perf_samples::{PerfContents, Spool};
use crate::profiler::Shared;
use crate::sampler::Sample;
use crate::stacks::{StackCounts, StackProfile};

/// Where a recording keeps its samples.
pub trait Sink: Send {
    /// Returns false if the sample is lost.
    fn add(&mut self, sample: &Sample) -> bool;

    fn wants_branches(&self) -> bool;
}

/// A sink that is getting samples.
struct Subscription {
    shared: Arc<Shared>,
    sink: Arc<Mutex<dyn Sink>>,
}

impl Subscription {
    fn new(shared: Arc<Shared>, sink: Arc<Mutex<dyn Sink>>) -> Self {
        shared.change_sinks(|sinks| sinks.push(sink.clone()));
        Self { shared, sink }
    }

    fn end(self) -> Arc<Shared> {
        self.shared.clone()
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.shared.change_sinks(|sinks| sinks.retain(|sink| !Arc::ptr_eq(sink, &self.sink)));
    }
}

/// Call stacks, being counted.
pub struct StackRecording {
    subscription: Subscription,
    counts: Arc<Mutex<StackCounts>>,
}

impl StackRecording {
    pub(crate) fn open(shared: Arc<Shared>) -> Self {
        let counts = Arc::new(Mutex::new(StackCounts::new()));
        Self { subscription: Subscription::new(shared, counts.clone()), counts }
    }

    /// Stops recording, and looks up the names.
    pub fn finish(self) -> StackProfile {
        let shared = self.subscription.end();
        shared.in_background(|| lock(&self.counts).resolve(&shared))
    }
}

/// Samples for a `perf.data` file, being kept.
pub struct PerfRecording {
    subscription: Subscription,
    spool: Arc<Mutex<Spool>>,
}

impl PerfRecording {
    pub(crate) fn open(shared: Arc<Shared>, contents: PerfContents, file: File) -> Self {
        let spool = Arc::new(Mutex::new(Spool::new(contents, shared.images.clone(), file)));
        Self { subscription: Subscription::new(shared, spool.clone()), spool }
    }

    /// Stops recording, and looks up the files. It fails if the scratch file could not be written.
    pub fn finish(self) -> io::Result<PerfProfile> {
        let shared = self.subscription.end();
        shared.in_background(|| PerfProfile::new(&mut lock(&self.spool), &shared))
    }
}
