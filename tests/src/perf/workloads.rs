//! Three programs whose behaviour is known, and what perf must say about each.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::{PerfData, Program};
use crate::{Output, Scratch};

/// Builds `branches`, which takes every type of near branch. `./branches ROUNDS` runs for about
/// 100,000 instructions a round and prints a checksum.
pub fn build_branches(scratch: &Scratch) -> PathBuf {
    scratch.compile("branches.c", &["-O2", "-g"])
}

/// Asserts that a recording of `branches` agrees with its disassembly, that under 2% of its stacks
/// are empty, and that the median stack is within two records of `depth`.
#[track_caller]
pub fn assert_true_branches(program: &Path, perf_data: &Path, depth: usize) {
    let data = PerfData::read(perf_data).unwrap();
    let checked = Program::load(program).unwrap().check_branches(&data).unwrap();
    let (samples, empty, median) = (data.samples.len(), data.empty_share(), data.median_depth());
    let summary = format!(
        "{samples} samples, {:.2}% empty, median depth {median}, {checked:?}",
        100.0 * empty
    );
    println!("{}: {summary}", perf_data.display());
    assert!(samples >= 100 && empty < 0.02 && (depth - 2..=depth).contains(&median), "{summary}");
    assert!(checked.runs > samples * median / 2 && checked.types.len() == 6, "{summary}");
}

/// Builds `chains`, without frame pointers. `./chains TURNS` forks; each process descends its own
/// chain of calls once, and then the two take turns of about 20,000 instructions.
pub fn build_chains(scratch: &Scratch) -> PathBuf {
    let flags = ["-O1", "-fomit-frame-pointer", "-fno-optimize-sibling-calls", "-Wl,-z,now"];
    scratch.compile("chains.c", &flags)
}

/// Asserts that in a `--call-graph lbr` recording of `chains`, every sample in either process's
/// innermost function has exactly that process's chain of callers.
#[track_caller]
pub fn assert_true_call_chains(program: &Path, perf_data: &Path) {
    const PARENT: &[&str] = &["parent_3", "parent_2", "parent_1", "main"];
    const CHILD: &[&str] = &["child_5", "child_4", "child_3", "child_2", "child_1", "main"];
    let (data, program) = (PerfData::read(perf_data).unwrap(), Program::load(program).unwrap());
    let mut counts = HashMap::new();
    for sample in &data.samples {
        let function = |address| program.function(&data, sample.pid, address);
        let (leaf, expected) = match function(sample.ip) {
            Some(leaf @ "parent_work") => (leaf, PARENT),
            Some(leaf @ "child_work") => (leaf, CHILD),
            _ => continue,
        };
        // Below `main` lies the C library's start-up code.
        let callers = sample.branches.iter().filter_map(|call| function(call.from));
        assert_eq!(
            callers.filter(|&name| name != "_start").collect::<Vec<_>>(),
            expected,
            "{sample:x?}"
        );
        *counts.entry((leaf, sample.pid)).or_insert(0) += 1;
    }
    println!("{}: true chains in {counts:?}", perf_data.display());
    assert!(counts.len() == 2 && counts.values().all(|&samples| samples >= 20), "{counts:?}");
}

/// The events of one round of `counted_loop`.
pub const LOOP_EVENTS: [(&str, u64); 4] =
    [("instructions:u", 8), ("branches:u", 4), ("r20c4:u", 3), ("r11c4:u", 2)];
const LOOP_ROUNDS: [u64; 3] = [1000, 1001, 235_567];

/// Builds `counted_loop`. `./counted_loop ROUNDS` takes a number of exactly eight digits.
pub fn build_counted_loop(scratch: &Scratch) -> PathBuf {
    scratch.compile("counted_loop.S", &["-nostdlib", "-static"])
}

/// A script that counts `events` over `./counted_loop`, for three numbers of rounds.
pub fn count_loop_script(events: &[(&str, u64)]) -> String {
    let events = events.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(",");
    LOOP_ROUNDS
        .map(|rounds| format!("perf stat -x, -e {events} ./counted_loop {rounds:08}\n"))
        .concat()
}

/// Asserts that in the result of [`count_loop_script`], N more rounds add exactly N times the
/// events of one.
#[track_caller]
pub fn assert_exact_counts(output: &Output, events: &[(&str, u64)]) {
    for &(event, per_round) in events {
        let counts = stat_count(&output.success().stderr(), event);
        println!("{event}: {counts:?} for {LOOP_ROUNDS:?} rounds");
        assert_eq!(counts.len(), LOOP_ROUNDS.len(), "{event}\n{output}");
        let expected = LOOP_ROUNDS.map(|rounds| counts[0] + (rounds - LOOP_ROUNDS[0]) * per_round);
        assert_eq!(counts, expected, "{event}\n{output}");
    }
}

/// Every count of `event` in the output of `perf stat -x,`.
pub fn stat_count(output: &str, event: &str) -> Vec<u64> {
    (output.lines().map(|line| line.split(',').collect::<Vec<_>>()))
        .filter(|fields| fields.get(2) == Some(&event))
        .filter_map(|fields| fields[0].parse().ok())
        .collect()
}
