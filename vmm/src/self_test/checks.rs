//! Judges a [`Trip`].

use anyhow::Result;
use serde::Serialize;

use super::trip::Trip;
use crate::lbr_check::{self, Stacks, Tally};
use crate::spec::Accel;

/// A PMI's handler uses six of the PMU's MSRs or more. The engine stays on for them, so few exit.
const MOST_EXITS_PER_SAMPLE: f64 = 1.0;

#[derive(Serialize)]
pub struct Check {
    pub name: &'static str,
    pub passed: bool,
    pub finding: String,
}

impl Check {
    pub fn of_built_in_guest(result: Result<()>) -> Self {
        let (passed, failure) = (result.is_ok(), result.err().map(|error| format!("{error:#}")));
        Self {
            name: "built-in guest",
            passed,
            finding: failure.unwrap_or("all its checks pass".into()),
        }
    }
}

pub fn of(trip: &Trip, accel: Accel) -> Vec<Check> {
    let check = |name, outcome: Option<(bool, String)>| {
        let unreached =
            || format!("not reached: {}", trip.failure.as_deref().unwrap_or("see the console"));
        let (passed, finding) = outcome.unwrap_or_else(|| (false, unreached()));
        Check { name, passed, finding }
    };
    let log = &trip.log;
    let mut checks = vec![
        check("kernel log", kernel_log(log)),
        check(
            "branches",
            stacks(log, &[("branches", 2), ("seldom", 1)], "are unbroken runs of true branches"),
        ),
        check(
            "call stacks",
            stacks(
                log,
                &[("call-stack", 2), ("call-stack-apart", 2)],
                "are true across task switches",
            ),
        ),
        check("exact counts", counts(log)),
        check(
            "snapshot",
            stacks(log, &[("restored", 1)], "have the calls from before it")
                .filter(|_| trip.failure.is_none()),
        ),
    ];
    if accel != Accel::Soft {
        checks.push(check("hand-over", hand_over(&trip.statistics)));
    }
    checks.push(check("cost of sampling", cost(log)));
    checks
}

fn kernel_log(log: &str) -> Option<(bool, String)> {
    let banner = lbr_check::lines_from(log, "Performance Events:").next();
    let has_lbrs = banner
        .as_ref()
        .is_some_and(|it| it.contains("Architectural LBR") && it.contains("-deep LBR"));
    let panic = lbr_check::lines_from(log, "Kernel panic").next();
    Some(match panic.or_else(|| lbr_check::warnings(log).next()) {
        Some(warning) => (false, warning),
        None if has_lbrs => (true, "no warning, and Linux has taken the LBRs".into()),
        None => (false, format!("Linux has not taken the LBRs: {}", banner?)),
    })
}

/// Each mode has the number of tasks that report on it.
fn stacks(log: &str, modes: &[(&str, u32)], what: &str) -> Option<(bool, String)> {
    let (mut truthful, mut samples) = (0, 0);
    for &(mode, tasks) in modes {
        let tally = Tally::read(log, mode, tasks);
        match tally.stacks() {
            Stacks::Unknown => return None,
            Stacks::True => {
                (truthful, samples) = (truthful + tally.truthful, samples + tally.samples)
            }
            other => {
                return Some((
                    false,
                    format!("{mode}: {other}, with {} of {} true", tally.truthful, tally.samples),
                ));
            }
        }
    }
    Some((true, format!("{truthful} of {samples} samples {what}")))
}

fn counts(log: &str) -> Option<(bool, String)> {
    let line = lbr_check::reports(log, "counts").next()?;
    let [loops, instructions, branches] =
        ["loops", "instructions", "branches"].map(|it| line.field(it));
    let finding =
        format!("{loops} loops of two add {instructions} instructions and {branches} branches");
    Some((loops != 0 && (instructions, branches) == (loops.saturating_mul(2), loops), finding))
}

/// The other checks would also pass if the vCPUs had never left the engine.
fn hand_over(statistics: &serde_json::Value) -> Option<(bool, String)> {
    let [bursts, samples, exits] =
        ["/bursts", "/pmis", "/exits/pmu_msr"].map(|it| statistics.pointer(it)?.as_f64());
    let (bursts, each) = (bursts?, exits? / samples?.max(1.0));
    let finding =
        format!("{bursts} bursts after native runs, and {each:.2} exits for PMU MSRs a sample");
    Some((bursts > 0.0 && each <= MOST_EXITS_PER_SAMPLE, finding))
}

/// This is a measurement, and passes once it is made.
fn cost(log: &str) -> Option<(bool, String)> {
    let line = lbr_check::reports(log, "cost").next()?;
    let [plain, sampled, count] = ["plain", "sampled", "count"].map(|it| line.field(it) as f64);
    let (ratio, rate, each) =
        (sampled / plain, 1e9 * count / sampled, (sampled - plain) / count / 1e3);
    let text = match each > 0.0 {
        true => format!("{ratio:.2}× the time at {rate:.0} Hz: {each:.0} µs a sample"),
        false => format!("too small to tell from this host's drift, at {rate:.0} Hz"),
    };
    (count > 0.0).then_some((true, text))
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOOD: &str =
        "Performance Events: XSAVE Architectural LBR, 32-deep LBR, full-width counters
        lbr-check: branches errno=0 samples=90 true=90
        lbr-check: branches errno=0 samples=90 true=89
        lbr-check: call-stack errno=0 samples=91 true=91
        lbr-check: call-stack errno=0 samples=92 true=92
        lbr-check: call-stack-apart errno=0 samples=93 true=93
        lbr-check: call-stack-apart errno=0 samples=94 true=94
        lbr-check: counts instructions=200 branches=100 loops=100
        lbr-check: seldom errno=0 samples=400 true=400
        lbr-check: cost plain=1000 sampled=1100 count=80
        lbr-check: restored errno=0 samples=20 true=20";

    #[test]
    fn each_kind_of_wrong_result_fails_its_own_check() {
        let failures = |log: String, exits: u32| {
            let statistics =
                serde_json::json!({"bursts": 400, "pmis": 900, "exits": {"pmu_msr": exits}});
            let checks = of(&Trip { log, statistics, failure: None }, Accel::Kvm);
            checks
                .into_iter()
                .filter(|it| !it.passed)
                .map(|it| it.name)
                .collect::<Vec<_>>()
                .join(",")
        };
        assert_eq!(failures(GOOD.into(), 30), "");
        assert_eq!(failures(GOOD.into(), 5400), "hand-over");
        for (right, wrong, failed) in [
            ("counters", "\nunchecked MSR access error: RDMSR from 0x48", "kernel log"),
            ("32-deep LBR", "", "kernel log"),
            ("true=400", "true=300", "branches"),
            ("true=94", "true=0", "call stacks"),
            ("instructions=200", "instructions=201", "exact counts"),
            ("true=20", "true=0", "snapshot"),
            ("lbr-check: cost", "", "cost of sampling"),
        ] {
            assert_eq!(failures(GOOD.replace(right, wrong), 30), failed, "{wrong}");
        }
    }
}
