//! Reports what the executors did in a run, for `--stats` and `--stats-json`.

use std::fmt;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use executor::Exits;
use handover::{Counts, Stats};
use rustix::time::{ClockId, clock_gettime};
use serde::Serialize;

/// Where the user wants the figures.
#[derive(Default)]
pub struct StatsOutput {
    to_stderr: bool,
    json: Option<File>,
}

impl StatsOutput {
    /// Creates the file now, so that a bad name does not come to light only after a long run.
    pub fn open(to_stderr: bool, json: Option<&Path>) -> Result<Self> {
        let json = json.map(|path| {
            File::create(path)
                .with_context(|| format!("cannot create {} for --stats-json", path.display()))
        });
        Ok(Self { to_stderr, json: json.transpose()? })
    }

    /// Writes the sum of the threads' figures.
    pub fn write(self, threads: impl Iterator<Item = Stats>, tsc_khz: u32) -> Result<()> {
        let mut total = Stats::default();
        threads.for_each(|stats| total += stats);
        let report = Report::new(&total, tsc_khz);
        if self.to_stderr {
            // With stderr gone, there is nobody left to tell.
            let _ = write!(io::stderr(), "{report}");
        }
        if let Some(mut file) = self.json {
            let text = serde_json::to_string_pretty(&report)?;
            writeln!(file, "{text}").context("cannot write the file for --stats-json")?;
        }
        Ok(())
    }
}

/// The figures of a whole run, as the user gets them.
#[derive(Serialize)]
struct Report {
    exits: Exits,
    msr_traps: u64,
    #[serde(flatten)]
    counts: Counts,
    largest_xsaves_bytes: usize,
    engine_seconds: f64,
    native_seconds: f64,
    switch_seconds: f64,
    /// The engine's part of the three times above, from 0 to 1.
    engine_share: f64,
    /// The CPU time of the process and its stubs. The other times go on while a thread is preempted.
    cpu_seconds: f64,
}

impl Report {
    fn new(stats: &Stats, tsc_khz: u32) -> Self {
        let seconds = |ticks: u64| ticks as f64 / (f64::from(tsc_khz) * 1e3);
        let total = stats.engine_ticks + stats.native_ticks + stats.switch_ticks;
        let cpu_time = clock_gettime(ClockId::ProcessCPUTime);
        Self {
            cpu_seconds: cpu_time.tv_sec as f64
                + cpu_time.tv_nsec as f64 / 1e9
                + stats.delegated.as_secs_f64(),
            exits: stats.exits,
            msr_traps: stats.exits.pmu_msr + stats.exits.other_msr,
            counts: stats.counts,
            largest_xsaves_bytes: stats.largest_xsaves_bytes,
            engine_seconds: seconds(stats.engine_ticks),
            native_seconds: seconds(stats.native_ticks),
            switch_seconds: seconds(stats.switch_ticks),
            engine_share: stats.engine_ticks as f64 / total.max(1) as f64,
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let exits = [("exits", self.exits.total())];
        let reasons = self.exits.rows().filter(|&(_, count)| count != 0);
        let traps = [("MSR traps", self.msr_traps)];
        for (label, count) in
            exits.into_iter().chain(reasons).chain(traps).chain(self.counts.rows())
        {
            writeln!(f, "{label:<30}{count:>12}")?;
        }
        writeln!(f, "{:<28}{:>14.3} s", "time in native execution", self.native_seconds)?;
        writeln!(f, "{:<28}{:>14.3} s", "time in vCPU switches", self.switch_seconds)?;
        let share = 100.0 * self.engine_share;
        writeln!(f, "{:<28}{:>14.3} s ({share:.1}%)", "time in the engine", self.engine_seconds)?;
        writeln!(f, "{:<28}{:>14.3} s", "CPU time of the process", self.cpu_seconds)
    }
}
