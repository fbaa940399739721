//! The named rules that a CPUID table must keep for a guest's LBRs and XSAVE to work.

mod components;
mod layout;
mod lbr;
mod lbr_state;
mod totals;

use std::fmt;

use crate::component::KNOWN;
use crate::{Location, Processor, leaf};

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
        check: lbr_state::lbr_size,
    },
    Rule {
        name: "lbr-xsave-described",
        severity: Severity::Error,
        consequence: "Linux sets IA32_XSS[15], but silently falls back to the LBR MSRs",
        check: lbr_state::lbr_described,
    },
    Rule {
        name: "lbr-xss-bit",
        severity: Severity::Error,
        consequence: "Linux announces XSAVE support anyway, warns on first use, and returns empty branch stacks",
        check: lbr_state::xss_bit,
    },
    Rule {
        name: "lbr-xss-needs-lbr",
        severity: Severity::Error,
        consequence: "Linux ignores the state component, and has no LBRs",
        check: lbr_state::xss_needs_lbr,
    },
    Rule {
        name: "lbr-xss-needs-xsaves",
        severity: Severity::Error,
        consequence: "Linux writes IA32_XSS anyway, logs the fault if there is one, and falls back to the LBR MSRs",
        check: lbr_state::xss_needs_xsaves,
    },
    Rule {
        name: "lbr-supervisor-state",
        severity: Severity::Error,
        consequence: "Linux does not look at this flag for the LBRs, but software that does will misplace their state",
        check: lbr_state::supervisor_state,
    },
    Rule {
        name: "xsave-leaf-in-range",
        severity: Severity::Error,
        consequence: "Linux says so and turns XSAVE off, and AVX with it",
        check: components::leaf_in_range,
    },
    Rule {
        name: "legacy-state",
        severity: Severity::Error,
        consequence: "Linux reports \"FP/SSE not present\" and turns XSAVE off, and AVX with it",
        check: components::legacy_state,
    },
    Rule {
        name: "component-dependencies",
        severity: Severity::Error,
        consequence: "Linux gives XSETBV a set of components that it refuses, and stops before it has a console",
        check: components::dependencies,
    },
    Rule {
        name: "component-size",
        severity: Severity::Error,
        consequence: "Linux warns at boot, and then turns XSAVE off or uses buffers of the wrong size",
        check: components::size,
    },
    Rule {
        name: "component-empty",
        severity: Severity::Error,
        consequence: "Linux 6.12 leaves the component off and says nothing, but software that enables it has no room for it",
        check: components::empty,
    },
    Rule {
        name: "component-kind",
        severity: Severity::Error,
        consequence: "Linux goes by the flag and may misplace the state, or turn XSAVE off; other software goes by the mask",
        check: components::kind,
    },
    Rule {
        name: "component-offset",
        severity: Severity::Error,
        consequence: "Linux reports \"misordered xstate\" if the offsets descend; otherwise it says nothing, and ptrace mixes up the registers",
        check: components::offset,
    },
    Rule {
        name: "component-alignment",
        severity: Severity::Error,
        consequence: "Linux looks for the state in the wrong place, or finds the total wrong and turns XSAVE off",
        check: components::alignment,
    },
    Rule {
        name: "tile-palette",
        severity: Severity::Error,
        consequence: "Linux logs an error at boot, and older kernels turn XSAVE off",
        check: components::tile_palette,
    },
    Rule {
        name: "standard-size",
        severity: Severity::Error,
        consequence: "Linux reports \"XSAVE consistency problem\" and turns XSAVE off, and AVX with it",
        check: totals::standard_size,
    },
    Rule {
        name: "compacted-size",
        severity: Severity::Error,
        consequence: "Linux reports \"XSAVE consistency problem\" and turns XSAVE off, and AVX with it",
        check: totals::compacted_size,
    },
    Rule {
        name: "fixed-counters",
        severity: Severity::Error,
        consequence: "Linux 6.12 takes zero fixed counters for 64, warns at boot, and oopses when it reads one",
        check: lbr::fixed_counters,
    },
    Rule {
        name: "standard-size-unchecked",
        severity: Severity::Note,
        consequence: "Linux checks only the compacted size here, but sizes ptrace's buffers by this one, and programs size theirs",
        check: totals::unchecked_standard_size,
    },
    Rule {
        name: "largest-size",
        severity: Severity::Note,
        consequence: "Linux does not read it, but a program that sizes its XSAVE area by it overruns that area",
        check: totals::largest_size,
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
        if !self.complaints.is_empty() && !has_error(&findings) {
            findings.push(Finding {
                rule: "linux-complaint",
                severity: Severity::Error,
                problem: "Linux found fault with leaf 0xd, and this log does not show where".into(),
                consequence: "Linux warns at boot, and may turn XSAVE off",
                mend: "run `cpuid -r` in that guest, and check that".into(),
            });
        }
        let has_lbr = lbr::is_present(self);
        // Without LBRs, a format that never lists all of leaf 0xD is enough. A dump that lost a
        // part of it is not.
        if has_lbr == Ok(false) {
            missing.retain(|at| at.leaf == leaf::XSAVE && Some(at.subleaf) == self.lost_subleaf);
        }
        missing.sort();
        missing.dedup();
        let verdict = if has_error(&findings) {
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
            lbr_state_size: lbr_state::lbr_state_size(self).ok().filter(|&size| size != 0),
        }
    }

    /// The bits that Linux sets in XCR0 and in IA32_XSS, beyond the legacy state and the LBRs.
    pub(crate) fn components_that_linux_enables(&self) -> (u64, u64) {
        let enabled = KNOWN.iter().filter(|known| layout::linux_enables(self, known) == Ok(true));
        let bits = |supervisor| {
            let of_kind = enabled.clone().filter(|known| known.is_supervisor() == supervisor);
            of_kind.map(|known| 1 << known.index).sum()
        };
        (bits(false), bits(true))
    }

    /// Words the change of the bits in `mask` to `value`: as a whole register, where that is known.
    fn mend(&self, at: Location, mask: u32, value: u32) -> String {
        match if mask == u32::MAX { Ok(0) } else { self.bits(at, !mask) } {
            Ok(others) => set(at, others | value),
            Err(_) => format!("set the bits {mask:#x} of {at} to {value:#x}"),
        }
    }
}

fn has_error(findings: &[Finding]) -> bool {
    findings.iter().any(|finding| finding.severity == Severity::Error)
}

fn set(at: Location, value: u32) -> String {
    format!("set {at}={value:#x}")
}

/// Two mends as one: `set A and B`.
fn both(first: String, second: String) -> String {
    format!("{first} and {}", second.strip_prefix("set ").unwrap_or(&second))
}

fn broken(problem: impl Into<String>, mend: String) -> Outcome {
    Ok(Some(Broken { problem: problem.into(), mend }))
}
