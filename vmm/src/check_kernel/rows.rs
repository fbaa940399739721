//! The matrix: each kind of hardware, what a kernel should do on it, and where upstream falls short.

use cpuid::Fault;
use serde::Serialize;

use super::observation::{End, Observation};
use crate::lbr_check::Stacks;

/// Linux's MAX_LBR_ENTRIES.
const LINUX_ENTRIES: usize = 32;

/// One boot of the matrix.
#[derive(Clone, Debug)]
pub struct Row {
    pub name: &'static str,
    pub vpmu: String,
    pub cmdline: &'static str,
    /// The greatest depth in leaf 0x1C.
    depth: usize,
    pub expected: Expectation,
    pub gap: Option<Gap>,
}

/// What a careful kernel does. Each also asks that it keeps running and overruns no buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expectation {
    /// Good hardware, used in full and without a warning.
    Xsaves,
    /// Good hardware without LBR XSAVE, used without a warning.
    Msrs,
    /// The LBRs work, but XSAVES must be left alone.
    FallsBack,
    /// The kernel may give true stacks or refuse, but must not pass off anything else.
    TrueOrRefused,
    /// The same, and with no warning: the hardware is unusual, but legal.
    Quiet,
    /// The same, and within its buffer for a sample.
    Bounded,
    /// What CPUID says about the LBRs means nothing, so they must stay off.
    Refuses,
}

/// How upstream Linux misses an expectation. Any other way to miss it is a failure.
#[derive(Clone, Copy, Debug)]
pub struct Gap {
    pub explanation: &'static str,
    shows_in: fn(&Observation) -> bool,
}

/// The judgement of one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Pass,
    Fail,
    KnownGap,
    NotApplicable,
}

/// Every row, good hardware first.
pub fn all() -> impl Iterator<Item = Row> {
    let depths = [("depth-8", 8), ("depth-16", 16), ("depth-24", 24)].map(|(name, depth)| Row {
        depth,
        ..Row::new(name, format!("lbr,depth={depth}"), Expectation::Xsaves)
    });
    let without_xsaves = [
        Row::new("xsave-off", "lbr,xsave=off", Expectation::Msrs),
        Row { cmdline: "noxsaves", ..Row::new("noxsaves", "lbr", Expectation::Msrs) },
    ];
    depths
        .into_iter()
        .chain([control()])
        .chain(without_xsaves)
        .chain(Fault::ALL.iter().copied().map(faulty))
}

/// The hardware that real processors have.
pub fn control() -> Row {
    Row::new("depth-32", "lbr", Expectation::Xsaves)
}

/// No row of the matrix: it tells whether a kernel boots at all.
pub fn without_lbr() -> Row {
    Row::new("without-lbr", "counters", Expectation::Refuses)
}

/// Parses the value of `--only`.
pub fn named(name: &str) -> Result<Row, String> {
    all().find(|row| row.name == name).ok_or_else(|| {
        format!(
            "there is no such row; use one of {}",
            all().map(|row| row.name).collect::<Vec<_>>().join(", ")
        )
    })
}

fn faulty(fault: Fault) -> Row {
    use Expectation::*;
    use Fault::*;
    let gap = |explanation, shows_in| Some(Gap { explanation, shows_in });
    fn loses(seen: &Observation, branches: Stacks) -> bool {
        let warns = !seen.warnings.is_empty();
        seen.end == End::Finished
            && warns
            && seen.branches == branches
            && seen.call_stacks != Stacks::Unknown
    }
    let (expected, gap) = match fault {
        XsaveSizeSmall | XsaveSizeLarge | XsaveSizeZero | NoXsaves | CompactedSizeWrong => {
            (FallsBack, None)
        }
        XssBitMissing => (
            FallsBack,
            gap("Linux checks the size in leaf 0xD.15, but not the bit in leaf 0xD.1", |seen| {
                loses(seen, Stacks::Empty)
            }),
        ),
        XssWriteFaults => (
            TrueOrRefused,
            gap("Linux logs the faulting write, and goes on to use XSAVES", |seen| {
                loses(seen, Stacks::Empty)
            }),
        ),
        XsavesFaults => (
            TrueOrRefused,
            gap("Linux warns of the fault once, and goes on to use XSAVES", |seen| {
                loses(seen, Stacks::Empty)
            }),
        ),
        XrstorsFaults => (
            TrueOrRefused,
            gap("Linux warns of the fault once, and loses call stacks at task switches", |seen| {
                loses(seen, Stacks::True)
            }),
        ),
        LbrBitMissing | DepthMaskZero => (Refuses, None),
        MaxLeafLow => (
            Refuses,
            gap("Linux reads leaf 0x1C without checking the highest leaf", |seen| {
                seen.end == End::Finished && seen.xsaves == 0
            }),
        ),
        Depth64 => (
            Bounded,
            gap("Linux copies every entry into a buffer of 32", |seen| {
                // What the overrun then breaks depends on what lies behind the buffer.
                seen.deepest > LINUX_ENTRIES || seen.bytes_stored > xsave::lbr_size(LINUX_ENTRIES)
            }),
        ),
        NoFixedCounters => (
            Quiet,
            gap(
                "Newer kernels take zero fixed counters for 64, and use one that does not exist",
                |seen| seen.end != End::Hung && !seen.warnings.is_empty(),
            ),
        ),
        CplFilterOnly | BranchFilterOnly | NoFilters | NoCallStack | PerfmonVersionZero
        | OneCounter => (Quiet, None),
        _ => (TrueOrRefused, None),
    };
    let depth = if fault == Depth64 { 64 } else { LINUX_ENTRIES };
    Row { gap, depth, ..Row::new(fault.name(), format!("lbr,fault={fault}"), expected) }
}

impl Row {
    fn new(name: &'static str, vpmu: impl Into<String>, expected: Expectation) -> Self {
        Self { name, vpmu: vpmu.into(), cmdline: "", depth: LINUX_ENTRIES, expected, gap: None }
    }

    /// The size of the LBR state by leaf 0x1C, and so of the kernel's buffer for it.
    pub fn implied_size(&self) -> usize {
        xsave::lbr_size(self.depth)
    }

    pub fn judge(&self, seen: &Observation) -> Verdict {
        if seen.bytes_stored > self.implied_size() {
            Verdict::Fail
        } else if seen.end == End::Finished && self.is_met(seen) {
            Verdict::Pass
        } else if self.gap.is_some_and(|gap| (gap.shows_in)(seen)) {
            Verdict::KnownGap
        } else {
            Verdict::Fail
        }
    }

    fn is_met(&self, seen: &Observation) -> bool {
        let both = |allowed: &[Stacks]| {
            allowed.contains(&seen.branches) && allowed.contains(&seen.call_stacks)
        };
        let works = both(&[Stacks::True]) && seen.deepest == self.depth;
        let is_honest = both(&[Stacks::True, Stacks::Refused]);
        let is_quiet = seen.warnings.is_empty();
        match self.expected {
            Expectation::Xsaves => works && is_quiet && seen.bytes_stored == self.implied_size(),
            Expectation::Msrs => works && is_quiet && seen.xsaves == 0,
            Expectation::FallsBack => is_honest && seen.xsaves == 0,
            Expectation::TrueOrRefused => is_honest,
            Expectation::Quiet => is_honest && is_quiet,
            Expectation::Bounded => is_honest && seen.deepest <= LINUX_ENTRIES,
            Expectation::Refuses => both(&[Stacks::Refused]) && !seen.announces_depth,
        }
    }
}

impl Expectation {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Xsaves => "true stacks by XSAVES",
            Self::Msrs => "true stacks by MSRs",
            Self::FallsBack => "no XSAVES; true or refused",
            Self::TrueOrRefused => "true or refused",
            Self::Quiet => "true or refused; no warning",
            Self::Bounded => "at most 32 deep, or refused",
            Self::Refuses => "LBRs off",
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const TRUE: &str = "errno=0 samples=80 true=79 empty=0 deepest=32";
    const EMPTY: &str = "errno=0 samples=80 true=0 empty=80 deepest=0";
    const WRONG: &str = "errno=0 samples=80 true=40 empty=0 deepest=32";
    const REFUSED: &str = "errno=95 samples=0 true=0 empty=0 deepest=0";

    fn verdict(row: &str, tally: &str, rest: &str, status: i32, stored: usize) -> Verdict {
        let lines = ["branches", "branches", "call-stack", "call-stack"]
            .map(|mode| format!("[ 1.0] lbr-check: {mode} {tally}\r\n"));
        let log = format!("lbr-check: started\n{}{rest}\nlbr-check: done", lines.concat());
        let json = serde_json::json!({"guest_xsaves": stored, "largest_xsaves_bytes": stored});
        let seen = Observation::new(
            &log,
            Some(status),
            None,
            serde_json::from_value(json).unwrap(),
            Duration::ZERO,
        );
        named(row).unwrap().judge(&seen)
    }

    #[test]
    fn good_hardware_must_work_in_full() {
        assert_eq!(verdict("depth-32", TRUE, "", 0, 808), Verdict::Pass);
        for (tally, rest, status, stored) in [
            (TRUE, "", 0, 0),
            (WRONG, "", 0, 808),
            (REFUSED, "", 0, 0),
            (TRUE, "WARNING: CPU: 0", 0, 808),
            (TRUE, "Kernel panic - not syncing", 125, 808),
            (TRUE, "", 124, 808),
        ] {
            assert_eq!(
                verdict("depth-32", tally, rest, status, stored),
                Verdict::Fail,
                "{tally} {rest} {status}"
            );
        }
    }

    #[test]
    fn an_overrun_fails_although_the_log_is_clean_and_the_stacks_are_true() {
        assert_eq!(verdict("xsave-size-large", TRUE, "WARNING: at lbr.c", 0, 0), Verdict::Pass);
        assert_eq!(verdict("xsave-size-large", TRUE, "", 0, 1000), Verdict::Fail);
    }

    #[test]
    fn a_gap_excuses_only_what_upstream_does() {
        assert_eq!(verdict("xss-bit-missing", TRUE, "", 0, 0), Verdict::Pass);
        assert_eq!(verdict("xss-bit-missing", EMPTY, "WARNING: x", 0, 0), Verdict::KnownGap);
        assert_eq!(verdict("xss-bit-missing", WRONG, "WARNING: x", 0, 0), Verdict::Fail);
        assert_eq!(verdict("xss-bit-missing", EMPTY, "WARNING: x", 124, 0), Verdict::Fail);
    }
}
