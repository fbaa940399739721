//! `auto` trusts a KVM only after the built-in guest's checks have passed on it.
//!
//! The probes try a few instructions each, and the checks try the whole hand-over. They run in a process
//! of their own, once for each host kernel, processor and build of Perfvisor.

use std::fs;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use anyhow::{Context, Result, bail};
use kvm::{Findings, HostKvm};

use crate::ending::TIMEOUT;
use crate::host::atomic_file::AtomicFile;
use crate::host::cache;

const THIS_PROGRAM: &str = "/proc/self/exe";
const SECONDS: &str = "40";
const PASSED: &str = "passed";

/// What came of a trial.
enum Verdict {
    Passed,
    Failed(String),
    /// It was cut short, which may be no fault of the KVM's.
    Open(String),
}

/// Says why this KVM is not to be trusted, if it is not.
pub fn vouch_for(host: &HostKvm) -> Result<()> {
    Record::of(host).conclude(true, || judge(&run_checks("kvm")?))
}

/// The same, whatever an earlier trial found.
pub fn retry(host: &HostKvm) -> Result<()> {
    Record::of(host).conclude(false, || judge(&run_checks("kvm")?))
}

/// Says which of the built-in guest's checks fail under another accelerator, if any do.
pub fn check(accelerator: &str) -> Result<()> {
    match judge(&run_checks(accelerator)?)? {
        Verdict::Passed => Ok(()),
        Verdict::Failed(reason) | Verdict::Open(reason) => bail!(reason),
    }
}

fn run_checks(accelerator: &str) -> Result<Output> {
    // The guest is our own, and a tool that is loaded into Perfvisor may not survive the sandbox.
    let options =
        ["--accel", accelerator, "--vpmu", "lbr", "--seccomp", "off", "--timeout", SECONDS];
    Command::new(THIS_PROGRAM)
        .args(options)
        .stdin(Stdio::null())
        .output()
        .context("cannot start the built-in guest")
}

fn judge(Output { status, stdout, stderr }: &Output) -> Result<Verdict> {
    let (stdout, stderr) = (String::from_utf8_lossy(stdout), String::from_utf8_lossy(stderr));
    let failure = stdout.lines().find_map(|line| line.trim_start().strip_prefix("FAIL "));
    let words = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    let last_words = stderr.lines().last().map(|line| line.trim_start_matches("perfvisor: "));
    let reason = failure.or(last_words).map_or_else(|| format!("it ended with {status}"), words);
    Ok(match status.code() {
        Some(0) if failure.is_none() && stdout.contains("checks passed.") => Verdict::Passed,
        Some(code) if failure.is_some() || code != i32::from(TIMEOUT) => Verdict::Failed(reason),
        _ => Verdict::Open(reason),
    })
}

/// The file that holds the verdict on one combination. With no cache, there is a trial at each start.
struct Record(Option<PathBuf>);

impl Record {
    fn of(host: &HostKvm) -> Self {
        let (system, cpu) = (rustix::system::uname(), raw_cpuid::CpuId::new());
        let build = fs::metadata(THIS_PROGRAM).ok().map(|file| (file.len(), file.mtime()));
        let combination = format!(
            "{:?}",
            (
                (system.release(), system.version()),
                (cpu.get_processor_brand_string(), raw_cpuid::cpuid!(1).eax),
                (env!("CARGO_PKG_VERSION"), build),
                // These follow the parameters of KVM's modules.
                (host.features, Findings { round_trip: Default::default(), ..host.findings }),
            )
        );
        let name = format!("{:08x}", crc32fast::hash(combination.as_bytes()));
        Self(cache::folder("kvm-trials").ok().map(|folder| folder.join(name)))
    }

    fn conclude(&self, trusts_file: bool, trial: impl FnOnce() -> Result<Verdict>) -> Result<()> {
        let earlier =
            self.0.as_ref().filter(|_| trusts_file).and_then(|it| fs::read_to_string(it).ok());
        let text = match earlier.filter(|text| !text.is_empty()) {
            Some(text) => text,
            None => {
                log::info!("trying the built-in guest's checks on this host's KVM");
                match trial()? {
                    Verdict::Passed => self.keep(PASSED.into()),
                    Verdict::Failed(reason) => self.keep(reason),
                    Verdict::Open(reason) => reason,
                }
            }
        };
        if text != PASSED {
            bail!(
                "this host's KVM has failed the built-in guest's checks ({text}); `perfvisor doctor \
                 --test` tries again"
            );
        }
        Ok(())
    }

    fn keep(&self, verdict: String) -> String {
        let write = |path: &PathBuf| {
            path.parent().map(fs::create_dir_all).transpose()?;
            AtomicFile::prepare(path)?.replace(|out| out.write_all(verdict.as_bytes())).map(drop)
        };
        if let Some(Err(error)) = self.0.as_ref().map(write) {
            log::info!("cannot remember the verdict: {error}");
        }
        verdict
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    fn ended(code: i32, stdout: &str, stderr: &str) -> Result<Verdict> {
        let status = ExitStatusExt::from_raw(code << 8);
        judge(&Output { status, stdout: stdout.into(), stderr: stderr.into() })
    }

    #[test]
    fn a_verdict_is_kept_unless_the_trial_was_cut_short() {
        let folder = tempfile::tempdir().unwrap();
        let record = Record(Some(folder.path().join("cache/host")));
        let refusal = |result: Result<()>| result.unwrap_err().to_string();
        let again = || record.conclude(true, || panic!("it was tried again"));

        assert!(
            refusal(record.conclude(true, || ended(124, "", "perfvisor: too slow")))
                .contains("(too slow)")
        );
        let failure = || ended(1, "  ok    RDPMC\n  FAIL  Task switches   3 of 100\n", "");
        assert!(refusal(record.conclude(true, failure)).contains("(Task switches 3 of 100)"));
        assert!(refusal(again()).contains("(Task switches 3 of 100)"));

        assert!(record.conclude(false, || ended(0, "", "")).is_err(), "a reset is no pass");
        record.conclude(false, || ended(0, "All 9 checks passed.", "")).unwrap();
        again().unwrap();
    }
}
