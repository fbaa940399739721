//! Checks on what Linux and its perf made of the PMU, whichever executor ran the guest.
//!
//! ```no_run
//! use perfvisor_tests::perf::{PerfData, Program};
//!
//! let data = PerfData::read("perf.data")?;
//! let checked = Program::load("prog")?.check_branches(&data)?;
//! assert!(checked.branches > 10_000 && data.median_depth() >= 30);
//! # anyhow::Ok(())
//! ```

mod data;
mod disassembly;
mod shares;
mod workloads;

pub use data::{BranchRecord, BranchType, PerfData, Sample};
pub use disassembly::{Checked, Program};
pub use shares::{assert_blocking_is_fair, blocking_script, build_stalls};
pub use workloads::{
    LOOP_EVENTS, assert_exact_counts, assert_true_branches, assert_true_call_chains,
    build_branches, build_chains, build_counted_loop, count_loop_script, stat_count,
};

/// Asserts that a kernel log shows no warning, no faulting MSR access and no lost NMI.
#[track_caller]
pub fn assert_clean_log(log: &str) {
    const SYMPTOMS: [&str; 6] = [
        "WARNING",
        "unchecked MSR access",
        "BUG:",
        "Oops",
        "irq loop stuck",
        "NMI received for unknown reason",
    ];
    assert!(log.contains("Linux version"), "this is not a whole kernel log:\n{log}");
    let log = without_flaw_notices(log);
    if let Some(at) = SYMPTOMS.iter().filter_map(|symptom| log.find(symptom)).min() {
        panic!(
            "the kernel complains:\n{}",
            log[at..].lines().take(40).collect::<Vec<_>>().join("\n")
        );
    }
}

/// The line in which Linux says what PMU it found.
#[track_caller]
pub fn banner(log: &str) -> &str {
    let line = log.lines().find(|line| line.contains("Performance Events:"));
    line.unwrap_or_else(|| panic!("the kernel did not look for a PMU:\n{log}"))
}

/// A kernel log, less what it rightly says of a host that has Retbleed, or no microcode against SRSO.
pub fn without_flaw_notices(log: &str) -> String {
    const SRSO_NOTICE: &str =
        "WARNING: See https://kernel.org/doc/html/latest/admin-guide/hw-vuln/srso";
    log.replace(RETBLEED_NOTICE, "").replace(SRSO_NOTICE, "")
}

/// What Linux rightly says on a host that has Retbleed, where it is given no IBRS.
pub const RETBLEED_NOTICE: &str =
    "WARNING: Spectre v2 mitigation leaves CPU vulnerable to RETBleed";
