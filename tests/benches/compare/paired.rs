//! Paired runs, and their ratio with its spread.
//!
//! Times mean little on a shared machine. Two runs back to back meet much the same load, so each
//! pair gives one ratio, and the median of those is the result.

use std::fmt;
use std::ops::{Bound, RangeBounds};
use std::thread;
use std::time::Duration;

use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

/// The median and the extremes of some measurements.
#[derive(Clone, Copy)]
pub struct Spread {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        let median = (values[last / 2] + values[last.div_ceil(2)]) / 2.0;
        Self { median, min: values[0], max: values[last] }
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:.3} ({:.3} to {:.3})", self.median, self.min, self.max)
    }
}

pub fn geometric_mean(values: &[f64]) -> f64 {
    (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp()
}

pub struct Bench {
    rounds: usize,
    missed_targets: usize,
}

impl Bench {
    pub fn new(rounds: usize) -> Self {
        println!("{}; each figure is the median (and range) of {rounds} rounds", hardware());
        Self { rounds, missed_targets: 0 }
    }

    /// How often to repeat a measurement.
    pub fn rounds(&self) -> usize {
        self.rounds
    }

    /// Times both sides, prints their times, and returns the ratio of ours to the peer's.
    ///
    /// Each side has a name, and a function that does the work once, checks it, and says how long it
    /// took.
    pub fn compare(
        &self,
        title: &str,
        (our_name, mut ours): (&str, impl FnMut() -> Duration),
        (peer_name, mut peer): (&str, impl FnMut() -> Duration),
    ) -> Spread {
        println!("\n{title}");
        let mut pairs = Vec::new();
        for round in 1..=self.rounds {
            // Taking turns to go first evens out warm caches and a drifting load.
            let (our_time, peer_time) = if round % 2 == 0 {
                (ours(), peer())
            } else {
                let peer_time = peer();
                (ours(), peer_time)
            };
            eprintln!("  round {round}: {our_time:.2?} against {peer_time:.2?}");
            pairs.push((our_time.as_secs_f64(), peer_time.as_secs_f64()));
        }
        println!("  {our_name:<32} {} s", Spread::of(pairs.iter().map(|pair| pair.0)));
        println!("  {peer_name:<32} {} s", Spread::of(pairs.iter().map(|pair| pair.1)));
        let ratio = Spread::of(pairs.iter().map(|(ours, peer)| ours / peer));
        println!("  {:<32} {ratio}", "ratio");
        ratio
    }

    /// Prints whether `value` meets its target, such as `..=8.0`. A miss fails the whole run.
    pub fn expect(&mut self, what: &str, value: f64, target: impl RangeBounds<f64>) {
        let describe = |words, bound| match bound {
            Bound::Included(limit) | Bound::Excluded(limit) => format!(", {words} {limit}"),
            Bound::Unbounded => String::new(),
        };
        let least = describe("at least", target.start_bound());
        let most = describe("at most", target.end_bound());
        let is_met = target.contains(&value);
        println!("  {what}{least}{most}: {value:.3}, {}", if is_met { "met" } else { "MISSED" });
        self.missed_targets += usize::from(!is_met);
    }

    pub fn has_met_every_target(&self) -> bool {
        self.missed_targets == 0
    }
}

/// Runs both at once on one CPU, for a comparison of their CPU times.
///
/// A shared host's speed drifts by a tenth from one second to the next, which would drown a cost of
/// one percent. Processes that take turns every few milliseconds meet the same drift.
///
/// The cost of a host timer needs [`crate::turns`] instead.
pub fn side_by_side<A: Send, B: Send>(
    first: impl FnOnce() -> A + Send,
    second: impl FnOnce() -> B + Send,
) -> (A, B) {
    let cpu = sched_getcpu();
    thread::scope(|scope| {
        let first = scope.spawn(|| on_cpu(cpu, first));
        let second = scope.spawn(|| on_cpu(cpu, second));
        (first.join().expect("the run succeeds"), second.join().expect("the run succeeds"))
    })
}

/// Runs `work` with this thread on one CPU. The processes that it starts stay there.
pub fn on_cpu<T>(cpu: usize, work: impl FnOnce() -> T) -> T {
    let allowed = sched_getaffinity(None).expect("this thread exists");
    let mut one = CpuSet::new();
    one.set(cpu);
    sched_setaffinity(None, &one).expect("this CPU is allowed");
    let result = work();
    sched_setaffinity(None, &allowed).expect("they were allowed before");
    result
}

fn hardware() -> String {
    let cpuinfo = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name\t: "));
    let cores = thread::available_parallelism().map_or(1, usize::from);
    format!("{}, {cores} CPUs", model.unwrap_or("an unknown CPU"))
}
