//! What a kernel did in one boot: by its log, by lbr-check's report, and by the PMU's own counts.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::ending::TIMEOUT;
use crate::lbr_check::{self, Stacks, Tally};

/// lbr-check's two tasks each report on each mode.
const TASKS: u32 = 2;

/// What the PMU saw, from `--stats-json`.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct Statistics {
    guest_xsaves: u64,
    largest_xsaves_bytes: usize,
}

/// How the boot ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum End {
    /// lbr-check ran to its end.
    Finished,
    Panicked,
    Hung,
    /// A triple fault, a reset before lbr-check's end, or the like.
    Crashed,
}

/// All that is known of one boot.
#[derive(Clone, Debug, Serialize)]
pub struct Observation {
    pub end: End,
    #[serde(skip)]
    pub reached_init: bool,
    /// The number of XSAVES instructions that stored or tried to store the LBR state.
    pub xsaves: u64,
    /// The most bytes that one of them stored.
    pub bytes_stored: usize,
    pub branches: Stacks,
    pub call_stacks: Stacks,
    /// The most records in one sample.
    pub deepest: usize,
    /// What follows "Performance Events:" in the log.
    pub banner: Option<String>,
    /// The first line of each warning and faulting MSR access.
    pub warnings: Vec<String>,
    #[serde(skip)]
    pub duration: Duration,
    #[serde(skip)]
    names_arch_lbr: bool,
    #[serde(skip)]
    /// Whether the log gives a depth, as it does once the kernel has accepted the LBRs.
    pub announces_depth: bool,
    /// The panic message, or else what Perfvisor said of the end.
    #[serde(skip)]
    cause: Option<String>,
}

impl Observation {
    pub fn new(
        log: &str,
        status: Option<i32>,
        cause: Option<String>,
        statistics: Statistics,
        duration: Duration,
    ) -> Self {
        let from = |mark| lbr_check::lines_from(log, mark);
        let said = |word| lbr_check::reports(log, word).next().is_some();
        let panic = from("Kernel panic").next();
        let end = match status {
            _ if panic.is_some() => End::Panicked,
            Some(0) if said("done") => End::Finished,
            Some(status) if status == i32::from(TIMEOUT) => End::Hung,
            _ => End::Crashed,
        };
        let [branches, call_stacks] =
            ["branches", "call-stack"].map(|mode| Tally::read(log, mode, TASKS));
        Self {
            end,
            reached_init: said("started"),
            xsaves: statistics.guest_xsaves,
            bytes_stored: statistics.largest_xsaves_bytes,
            branches: branches.stacks(),
            call_stacks: call_stacks.stacks(),
            deepest: branches.deepest.max(call_stacks.deepest),
            banner: from("Performance Events:").next(),
            warnings: lbr_check::warnings(log).collect(),
            duration,
            names_arch_lbr: log.contains("Architectural LBR"),
            announces_depth: log.contains("-deep LBR"),
            cause: panic.or(from("lbr-check: failed").next()).or(cause),
        }
    }

    /// For a boot on good hardware: whether the kernel neither names nor uses the LBRs.
    pub fn lacks_arch_lbr(&self) -> bool {
        self.branches == Stacks::Refused && self.xsaves == 0 && !self.names_arch_lbr
    }

    /// Why the boot ended early.
    pub fn last_words(&self) -> &str {
        self.cause.as_deref().unwrap_or("it reset the machine")
    }

    /// A summary, given the size that leaf 0x1C implies for the LBR state.
    pub fn describe(&self, implied: usize) -> String {
        let mut parts = vec![match (self.xsaves, self.bytes_stored) {
            (0, _) => "no XSAVES".to_owned(),
            (_, 0) => "XSAVES stored nothing".to_owned(),
            (_, stored) if stored > implied => {
                format!(
                    "XSAVES stored {stored} bytes of {implied}: an overrun of {} bytes",
                    stored - implied
                )
            }
            (_, stored) => format!("XSAVES stored {stored} bytes of {implied}"),
        }];
        for (mode, stacks) in [("branches", self.branches), ("call stacks", self.call_stacks)] {
            if stacks != Stacks::Unknown {
                parts.push(format!("{mode} {stacks}"));
            }
        }
        if self.branches == Stacks::True {
            parts.push(format!("{} deep", self.deepest));
        }
        if !self.warnings.is_empty() {
            parts.push("a warning".to_owned());
        }
        match self.end {
            End::Finished => {}
            End::Hung => parts.push("it hung".to_owned()),
            End::Panicked | End::Crashed => parts.push(self.last_words().to_owned()),
        }
        parts.join("; ")
    }
}
