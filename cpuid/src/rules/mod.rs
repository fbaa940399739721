//! The named rules that a CPUID table must keep for a guest's LBRs and XSAVE to work.

mod lbr;
mod sizes;

use std::fmt;

use crate::{Location, Processor};

/// How much a finding matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Severity {
    /// The table contradicts itself, or misleads Linux.
    Error,
    /// The table is legal, but Linux gets less from it than one might expect.
    Note,
}

/// A rule that a table breaks.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// The rule's name, such as `lbr-xsave-size`.
    pub rule: &'static str,
    /// Whether the table is inconsistent for it.
    pub severity: Severity,
    /// What is wrong, with the numbers.
    pub problem: String,
    /// What a Linux guest will do.
    pub consequence: &'static str,
    /// The change that mends it.
    pub mend: String,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}: {}. {}. To mend it, {}.",
            self.rule, self.problem, self.consequence, self.mend
        )
    }
}

/// What the rules make of a processor, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    /// There is no Architectural LBR, and no rule is broken.
    NoArchLbr,
    /// There is Architectural LBR, and no rule is broken.
    Consistent,
    /// No rule is known to be broken, but one needs a register that is missing.
    Incomplete,
    /// A rule is broken.
    Inconsistent,
}

/// The result of applying every rule to one processor.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// The overall result.
    pub verdict: Verdict,
    /// The broken rules.
    pub findings: Vec<Finding>,
    /// The registers for want of which a rule could not be applied.
    pub missing: Vec<Location>,
    /// The LBR depths that leaf 0x1C allows, ascending.
    pub lbr_depths: Vec<usize>,
    /// The size of the LBR state in leaf 0xD.15, if there is one.
    pub lbr_state_size: Option<u32>,
}

/// The numbers of a broken rule.
struct Broken {
    problem: String,
    mend: String,
}

/// Whether a rule is broken, or the register that it would need.
type Outcome = Result<Option<Broken>, Location>;

struct Rule {
    name: &'static str,
    severity: Severity,
    consequence: &'static str,
    check: fn(&Processor) -> Outcome,
}

const RULES: &[Rule] = &[
    Rule {
        name: "lbr-vendor",
        severity: Severity::Error,
        consequence: "Linux picks its PMU driver by vendor, and never looks for the LBRs",
        check: lbr::vendor,
    },
    Rule {
        name: "lbr-leaf-in-range",
        severity: Severity::Error,
        consequence: "Linux reads leaf 0x1c anyway, and takes another leaf's data for the LBRs' capabilities",
        check: lbr::leaf_in_range,
    },
    Rule {
        name: "lbr-depth-listed",
        severity: Severity::Error,
        consequence: "Linux turns the LBRs off, and newer kernels warn as they do",
        check: lbr::depth_listed,
    },
    Rule {
        name: "lbr-depth-limit",
        severity: Severity::Error,
        consequence: "Linux accepts the depth, and a full stack overruns its 32-entry sample buffer",
        check: lbr::depth_limit,
    },
    Rule {
        name: "lbr-xsave-size",
        severity: Severity::Error,
        consequence: "Linux warns at boot and falls back to the LBR MSRs; a kernel without that check gives XSAVES a buffer of the wrong size",
        check: sizes::lbr_size,
    },
    Rule {
        name: "lbr-xsave-described",
        severity: Severity::Error,
        consequence: "Linux sets IA32_XSS[15], but silently falls back to the LBR MSRs",
        check: sizes::lbr_described,
    },
    Rule {
        name: "lbr-xss-bit",
        severity: Severity::Error,
        consequence: "Linux announces XSAVE support anyway, warns on first use, and returns empty branch stacks",
        check: sizes::xss_bit,
    },
    Rule {
        name: "lbr-xss-needs-lbr",
        severity: Severity::Error,
        consequence: "Linux ignores the state component, and has no LBRs",
        check: sizes::xss_needs_lbr,
    },
    Rule {
        name: "lbr-xss-needs-xsaves",
        severity: Severity::Error,
        consequence: "Linux writes IA32_XSS anyway, logs the fault if there is one, and falls back to the LBR MSRs",
        check: sizes::xss_needs_xsaves,
    },
    Rule {
        name: "lbr-supervisor-state",
        severity: Severity::Error,
        consequence: "Linux does not look at this flag for the LBRs, but software that does will misplace their state",
        check: sizes::supervisor_state,
    },
    Rule {
        name: "compacted-size",
        severity: Severity::Error,
        consequence: "Linux reports \"XSAVE consistency problem\" and turns XSAVE off, and AVX with it",
        check: sizes::compacted_size,
    },
    Rule {
        name: "fixed-counters",
        severity: Severity::Error,
        consequence: "Linux 6.12 takes zero fixed counters for 64, warns at boot, and oopses when it reads one",
        check: lbr::fixed_counters,
    },
    Rule {
        name: "lbr-needs-perfmon",
        severity: Severity::Note,
        consequence: "Linux loads no PMU driver, so perf cannot reach the LBRs",
        check: lbr::needs_perfmon,
    },
    Rule {
        name: "lbr-filters",
        severity: Severity::Note,
        consequence: "Linux refuses call-stack mode, and with just one of the two filters it refuses `perf record -b` too",
        check: lbr::filters,
    },
];

impl Processor {
    /// Applies every rule.
    pub fn check(&self) -> Report {
        let (mut findings, mut missing) = (Vec::new(), Vec::new());
        for &Rule { name: rule, severity, consequence, check } in RULES {
            match check(self) {
                Ok(None) => {}
                Ok(Some(Broken { problem, mend })) => {
                    findings.push(Finding { rule, severity, problem, consequence, mend });
                }
                Err(location) if severity == Severity::Error => missing.push(location),
                Err(_) => {}
            }
        }
        let has_lbr = lbr::is_present(self);
        // What else a dump lacks cannot matter to LBRs that are not there.
        if has_lbr == Ok(false) {
            missing.clear();
        }
        missing.sort();
        missing.dedup();
        let verdict = if findings.iter().any(|finding| finding.severity == Severity::Error) {
            Verdict::Inconsistent
        } else if !missing.is_empty() {
            Verdict::Incomplete
        } else if has_lbr == Ok(true) {
            Verdict::Consistent
        } else {
            Verdict::NoArchLbr
        };
        Report {
            verdict,
            findings,
            missing,
            lbr_depths: lbr::depths(self).unwrap_or_default(),
            lbr_state_size: sizes::lbr_state_size(self).ok().filter(|&size| size != 0),
        }
    }

    /// Words the change of the bits in `mask` to `value`: as a whole register, where that is known.
    fn mend(&self, at: Location, mask: u32, value: u32) -> String {
        match if mask == u32::MAX { Ok(0) } else { self.bits(at, !mask) } {
            Ok(others) => format!("set {at}={:#x}", others | value),
            Err(_) => format!("set the bits {mask:#x} of {at} to {value:#x}"),
        }
    }
}

fn broken(problem: impl Into<String>, mend: String) -> Outcome {
    Ok(Some(Broken { problem: problem.into(), mend }))
}
