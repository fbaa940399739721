//! Runs the built-in guest's measuring modes, and reads what they and `--stats-json` report.

use std::collections::HashMap;
use std::path::Path;

use crate::{Run, Scratch, Vm};

/// The contents of a `--stats-json` file.
pub struct Stats(serde_json::Value);

impl Stats {
    /// Reads the file.
    #[track_caller]
    pub fn read(path: impl AsRef<Path>) -> Self {
        let text = std::fs::read(path).expect("the statistics were written");
        Self(serde_json::from_slice(&text).expect("the statistics are JSON"))
    }

    /// The number at a path such as `pmis` or `exits/timer`.
    #[track_caller]
    pub fn get(&self, path: &str) -> f64 {
        let number = self.0.pointer(&format!("/{path}")).and_then(serde_json::Value::as_f64);
        number.unwrap_or_else(|| panic!("no {path} in {self}"))
    }
}

impl std::fmt::Display for Stats {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(formatter)
    }
}

/// A finished run of the built-in guest.
pub struct Measured {
    /// What it printed, and its status.
    pub run: Run,
    /// What the executors did.
    pub stats: Stats,
}

impl Measured {
    /// Runs `perfvisor` with space-separated `arguments`, and the guest with `cmdline`.
    #[track_caller]
    pub fn run(arguments: &str, cmdline: &str) -> Self {
        let (vm, read) = Self::prepare(arguments, cmdline);
        read(vm.run())
    }

    /// The same VM, for the caller to run, and what reads the result.
    pub fn prepare(arguments: &str, cmdline: &str) -> (Vm, impl FnOnce(Run) -> Self + use<>) {
        const FILE: &str = "stats.json";
        let scratch = Scratch::new();
        let vm = Vm::new().args(arguments.split(' ')).args(["--cmdline", cmdline]);
        (vm.arg("--stats-json").arg(scratch.join(FILE)), move |run: Run| {
            run.success();
            Self { run, stats: Stats::read(scratch.join(FILE)) }
        })
    }

    /// The number that the guest printed after `key=`.
    #[track_caller]
    pub fn value(&self, key: &str) -> u64 {
        let stdout = self.run.stdout();
        let mut pairs = stdout.split_whitespace().filter_map(|word| word.split_once('='));
        let value = pairs.find(|pair| pair.0 == key).and_then(|pair| pair.1.parse().ok());
        value.unwrap_or_else(|| panic!("the guest printed no {key}\n{}", self.run))
    }

    /// Each branch's share of the records, from `mode=profile`.
    pub fn edge_shares(&self) -> HashMap<String, f64> {
        let stdout = self.run.stdout();
        let counts = stdout.lines().filter_map(|line| {
            let (edge, count) = line.strip_prefix("edge=")?.split_once(" count=")?;
            Some((edge.to_owned(), count.trim().parse::<f64>().ok()?))
        });
        let total: f64 = counts.clone().map(|(_, count)| count).sum();
        counts.map(|(edge, count)| (edge, count / total)).collect()
    }
}

/// How well sampling on KVM reproduces the true branch frequencies of the guest's interpreter.
#[derive(Debug)]
pub struct Overlap {
    /// The sum, over all branches, of the smaller of the two shares.
    pub overlap: f64,
    /// The branches that make up a thousandth of all or more.
    pub hot_edges: usize,
    /// How many samples were taken.
    pub samples: u64,
    /// The median number of records in a sample.
    pub median_depth: u64,
}

impl Overlap {
    /// Samples `rounds` of the `compute`- or `memory`-bound variant at 4 kHz, and compares that with
    /// a count of every branch in the engine.
    pub fn measure(bound: &str, rounds: u64) -> Self {
        let cmdline = format!("mode=profile bound={bound}");
        let exact = Measured::run("--accel soft --vpmu lbr", &format!("{cmdline} rounds=500"));
        let sampled = format!("{cmdline} rounds={rounds} hz=4000");
        let sampled = Measured::run("--accel kvm --vpmu lbr", &sampled);
        let (truth, estimate) = (exact.edge_shares(), sampled.edge_shares());
        let common =
            |(edge, share): (&String, &f64)| share.min(*estimate.get(edge).unwrap_or(&0.0));
        Self {
            overlap: truth.iter().map(common).sum(),
            hot_edges: truth.values().filter(|&&share| share >= 0.001).count(),
            samples: sampled.value("samples"),
            median_depth: sampled.value("median_depth"),
        }
    }
}
