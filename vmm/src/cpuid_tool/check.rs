//! `perfvisor cpuid check`: the rules, applied to a dump or to this host.

use std::fmt::Write;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use cpuid::{Dump, DumpError, Group, Processor, Severity, Verdict};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde_json::{Value, json};

use crate::diagnostics;
use crate::ending::Ending;

const INCONSISTENT: u8 = 1;
const UNREADABLE: u8 = 2;
const INCOMPLETE: u8 = 3;

const AFTER_HELP: &str = "\
Exit status:
  0  Consistent, or no Architectural LBR
  1  Inconsistent
  2  Unreadable
  3  Too incomplete to judge";

#[derive(Debug, Args)]
#[command(after_help = AFTER_HELP)]
pub struct Options {
    /// The output of `cpuid -r`, `kcpuid -r` or `xen-cpuid -p`, a dump from AIDA64, libcpuid,
    /// Firecracker or Cloud Hypervisor, or a kernel log with "XSAVE consistency problem"; - for standard input
    #[arg(required_unless_present = "host", conflicts_with = "host")]
    file: Option<PathBuf>,

    /// Check every CPU that this process may run on
    #[arg(long)]
    host: bool,

    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<Ending> {
    let dump = match options.file.as_deref().map_or_else(ask_host, read) {
        Ok(dump) => dump,
        Err(error) => {
            diagnostics::report(format_args!("{error:#}"));
            let result = json!({"verdict": "unreadable", "error": format!("{error:#}")});
            return super::print(
                &if options.json { format!("{result:#}\n") } else { String::new() },
                UNREADABLE,
            );
        }
    };
    if let [first, more @ ..] = dump.damaged_lines() {
        let more =
            if more.is_empty() { String::new() } else { format!(" and {} more", more.len()) };
        log::warn!(
            "skipped line {first}{more}: it starts like a leaf, but is cut short or damaged"
        );
    }
    let groups = dump.check();
    let verdict =
        groups.iter().map(|group| group.report.verdict).max().unwrap_or(Verdict::Incomplete);
    let text = if options.json {
        let groups: Vec<_> = groups.iter().map(|group| group_json(&dump, group)).collect();
        format!(
            "{:#}\n",
            json!({"verdict": names(verdict).0, "format": dump.format().to_string(), "groups": groups})
        )
    } else {
        describe(&dump, &groups, verdict)?
    };
    let status = match verdict {
        Verdict::NoArchLbr | Verdict::Consistent => 0,
        Verdict::Inconsistent => INCONSISTENT,
        Verdict::Incomplete => INCOMPLETE,
    };
    super::print(&text, status)
}

fn read(path: &Path) -> Result<Dump> {
    let is_stdin = path == Path::new("-");
    let load = || {
        let source: Box<dyn Read> = if is_stdin {
            Box::new(io::stdin())
        } else {
            let file = File::open(path)?;
            ensure!(file.metadata()?.len() <= Dump::MAX_BYTES as u64, DumpError::TooLarge);
            Box::new(file)
        };
        let mut bytes = Vec::new();
        source.take(Dump::MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        anyhow::Ok(Dump::parse(&bytes)?)
    };
    let name = if is_stdin { Path::new("standard input") } else { path };
    load().with_context(|| format!("cannot read {}", name.display()))
}

/// Visits each CPU on a thread of its own, so that the caller's affinity stays as it is.
fn ask_host() -> Result<Dump> {
    let visit = || {
        let allowed = sched_getaffinity(None)?;
        let ask = |cpu| {
            let mut only = CpuSet::new();
            only.set(cpu);
            sched_setaffinity(None, &only)?;
            Ok((cpu as u32, Processor::host()))
        };
        (0..CpuSet::MAX_CPU)
            .filter(|&cpu| allowed.is_set(cpu))
            .map(ask)
            .collect::<io::Result<Vec<_>>>()
    };
    #[allow(clippy::disallowed_methods, reason = "this tool runs no guest")]
    let processors = thread::spawn(visit).join().map_err(|_| anyhow!("a thread panicked"))?;
    Ok(Dump::live(
        processors.context("cannot move to each CPU; check the output of `cpuid -r` instead")?,
    ))
}

/// A verdict in JSON and in prose.
fn names(verdict: Verdict) -> (&'static str, &'static str) {
    match verdict {
        Verdict::NoArchLbr => ("no-arch-lbr", "no Arch LBR"),
        Verdict::Consistent => ("consistent", "consistent"),
        Verdict::Incomplete => ("incomplete", "incomplete"),
        Verdict::Inconsistent => ("inconsistent", "inconsistent"),
    }
}

fn severity_name(severity: Severity) -> &'static str {
    if severity == Severity::Error { "error" } else { "note" }
}

/// The names of those of `cpus` that are Xen's policies.
fn policies<'a>(dump: &'a Dump, cpus: &[u32]) -> Vec<&'a str> {
    cpus.iter().filter_map(|&cpu| dump.policy(cpu)).collect()
}

fn group_json(dump: &Dump, Group { cpus, report, .. }: &Group) -> Value {
    let findings = report.findings.iter().map(|finding| {
        json!({
            "rule": finding.rule,
            "severity": severity_name(finding.severity),
            "problem": finding.problem,
            "consequence": finding.consequence,
            "mend": finding.mend,
        })
    });
    json!({
        "cpus": cpus,
        "policies": policies(dump, cpus),
        "verdict": names(report.verdict).0,
        "lbr_depths": report.lbr_depths,
        "lbr_state_size": report.lbr_state_size,
        "findings": findings.collect::<Vec<_>>(),
        "missing": report.missing.iter().map(ToString::to_string).collect::<Vec<_>>(),
    })
}

fn describe(dump: &Dump, groups: &[Group], verdict: Verdict) -> Result<String> {
    let count: usize = groups.iter().map(|group| group.cpus.len()).sum();
    let mut text =
        format!("Read {count} CPU{} ({}).\n", if count == 1 { "" } else { "s" }, dump.format());
    for Group { cpus, report, .. } in groups {
        match policies(dump, cpus) {
            named if named.len() == cpus.len() => write!(text, "Policy {}", joined(named))?,
            _ => write!(text, "CPU {}", ranges(cpus))?,
        }
        write!(text, ": {}", names(report.verdict).1)?;
        if !report.lbr_depths.is_empty() {
            write!(text, "; depths {}", joined(&report.lbr_depths))?;
        }
        match report.lbr_state_size {
            Some(size) => writeln!(text, "; {size} bytes of LBR state")?,
            None if report.verdict == Verdict::Consistent => {
                writeln!(text, "; LBRs through MSRs only")?
            }
            None => writeln!(text)?,
        }
        for finding in &report.findings {
            writeln!(
                text,
                "  {} [{}]: {}.",
                severity_name(finding.severity),
                finding.rule,
                finding.problem
            )?;
            writeln!(text, "    Effect: {}.\n    To mend: {}.", finding.consequence, finding.mend)?;
        }
        if report.verdict == Verdict::Incomplete {
            writeln!(
                text,
                "  The dump lacks {}. `cpuid -r` takes a whole one.",
                joined(&report.missing)
            )?;
        }
    }
    writeln!(text, "Verdict: {}", names(verdict).1)?;
    Ok(text)
}

pub fn joined(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// Numbers as Linux lists CPUs: `0-3, 8`.
fn ranges(numbers: &[u32]) -> String {
    joined(numbers.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        single => joined(single),
    }))
}
