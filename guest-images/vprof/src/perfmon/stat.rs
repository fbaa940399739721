//! `vprof perfmon stat`: programs the sources, runs the command, and takes the differences.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Instant;

use abi::perfmon::{Attribute, Name};
use anyhow::{Context, Result, bail};
use clap::Args;

use super::catalog::{EventInfo, SOURCES, SourceInfo, find_event};
use super::report::{Count, Report};
use super::source::{Source, text};

// The statuses that a shell gives.
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;
const SIGNAL_BASE: i32 = 128;

#[derive(Args)]
pub struct Options {
    /// Count only these events [default: all]
    #[arg(short, long = "event", value_name = "NAME,...")]
    #[arg(value_delimiter = ',', value_parser = find_event)]
    events: Vec<&'static EventInfo>,

    /// Set an attribute, which filters events; may be repeated
    #[arg(long = "attribute", value_name = "NAME=VALUE", value_parser = parse_attribute)]
    attributes: Vec<Attribute>,

    /// Add a column for each vCPU
    #[arg(long, conflicts_with = "json")]
    per_cpu: bool,

    /// Print JSON
    #[arg(long)]
    json: bool,

    /// Write the counts to FILE, apart from the command's output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// The command, whose exit status becomes vprof's
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn parse_attribute(argument: &str) -> Result<Attribute, &'static str> {
    let parse = || {
        let (name, value) = argument.split_once('=')?;
        let value = match value.strip_prefix("0x") {
            Some(digits) => u64::from_str_radix(digits, 16),
            None => value.parse(),
        };
        Some(Attribute { name: Name::new(name)?, value: value.ok()? })
    };
    parse().ok_or("expected an attribute and a number, such as PMCR2=0x8")
}

/// A source that is counting.
struct Session {
    info: &'static SourceInfo,
    source: Source,
    /// Each event, and the counter that has it.
    events: Vec<(&'static EventInfo, u16)>,
}

impl Session {
    /// Starts the source's share of the events, if it has any, and takes its share of `attributes`.
    fn start(
        info: &'static SourceInfo,
        chosen: &[&EventInfo],
        attributes: &mut Vec<Attribute>,
    ) -> Result<Option<Self>> {
        let is_chosen =
            |event: &EventInfo| chosen.is_empty() || chosen.iter().any(|it| it.name == event.name);
        // No source has more events than counters, so each event has a counter of its own.
        let events: Vec<_> = info.events.iter().zip(0..).filter(|(it, _)| is_chosen(it)).collect();
        if events.is_empty() {
            return Ok(None);
        }

        let source = Source::open(info, true)?;
        for &(event, counter) in &events {
            if counter >= source.layout().fixed_count {
                source.add_event(event, counter)?;
            }
        }
        let names = source.attribute_names()?;
        for attribute in attributes.extract_if(.., |it| names.contains(&text(&it.name))) {
            source.set_attribute(attribute)?;
        }
        source.configure()?;
        Ok(Some(Self { info, source, events }))
    }

    fn counts(&self, before: &[Vec<u64>], after: &[Vec<u64>]) -> Vec<Count> {
        let count = |&(event, counter): &(&'static EventInfo, u16)| {
            let counter = usize::from(counter);
            let units = before.iter().zip(after);
            let units = units.map(|(before, after)| after[counter].wrapping_sub(before[counter]));
            Count { source: self.info.name, event, units: units.collect() }
        };
        self.events.iter().map(count).collect()
    }
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let mut attributes = options.attributes.clone();
    let mut sessions = Vec::new();
    for info in &SOURCES {
        sessions.extend(Session::start(info, &options.events, &mut attributes)?);
    }
    if let Some(unknown) = attributes.first() {
        let name = text(&unknown.name);
        bail!("no source of these events has an attribute {name:?}; see `vprof perfmon list`");
    }
    let mut output: Box<dyn Write> = match &options.output {
        Some(path) => {
            Box::new(File::create(path).with_context(|| format!("cannot create {path:?}"))?)
        }
        None => Box::new(io::stdout()),
    };

    let sample = || sessions.iter().map(|it| it.source.counters()).collect::<Result<Vec<_>>>();
    let (program, arguments) = options.command.split_first().context("there is no command")?;
    outlive_interrupts();
    let (start, before) = (Instant::now(), sample()?);
    let status = match Command::new(program).args(arguments).status() {
        Ok(status) => status,
        Err(error) => {
            eprintln!("vprof: cannot run {program:?}: {error}");
            let is_absent = error.kind() == ErrorKind::NotFound;
            return Ok(ExitCode::from(if is_absent { NOT_FOUND } else { CANNOT_EXECUTE }));
        }
    };
    let (after, elapsed) = (sample()?, start.elapsed());

    let samples = sessions.iter().zip(before.iter().zip(&after));
    let counts = samples.flat_map(|(session, (before, after))| session.counts(before, after));
    let report = Report { counts: counts.collect(), elapsed };
    let text = if options.json { report.json() } else { report.table(options.per_cpu) };
    output.write_all(text.as_bytes()).context("cannot write the counts")?;
    let code = status.code().or(status.signal().map(|signal| SIGNAL_BASE + signal));
    Ok(ExitCode::from(code.unwrap_or_default() as u8))
}

/// Lets Ctrl-C end the command alone, so that the counts are still printed. A handler is needed,
/// since a signal that is ignored would stay so in the command.
#[allow(unsafe_code, reason = "signal takes a raw function")]
fn outlive_interrupts() {
    extern "C" fn do_nothing(_signal: libc::c_int) {}
    // SAFETY: the handler does nothing, which is sound at any moment.
    unsafe { libc::signal(libc::SIGINT, do_nothing as *const () as libc::sighandler_t) };
}
