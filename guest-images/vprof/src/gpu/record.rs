//! `vprof gpu record`: samples a run's PCs.

use std::io::{self, Write};

use abi::gpu::*;
use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use clap::{Args, ValueEnum};
use rustix::io::Errno;
use zerocopy::FromZeros;

use super::job::{self, Job};
use super::report::{CsvWriter, Profile};
use crate::node::Node;

const RING_BYTES: u64 = 8 << 20;
const SAMPLES_PER_READ: usize = 4096;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    job: job::Options,
    /// How to sample
    #[arg(long, value_enum, default_value_t = Method::Stochastic)]
    method: Method,
    /// The distance between samples [default: 4096 cycles, or 100 microseconds]
    #[arg(long, value_name = "N")]
    interval: Option<u64>,
    /// List each line's instructions under it
    #[arg(long, group = "format")]
    instructions: bool,
    /// Print CSV, with a row for each sample
    #[arg(long, group = "format")]
    csv: bool,
    /// Print JSON, with the samples of each line and each instruction
    #[arg(long, group = "format")]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Method {
    /// By cycles; the interval is a power of two
    Stochastic,
    /// By microseconds of the host's clock
    HostTrap,
}

/// What a trace was asked for.
pub struct Settings {
    pub method: &'static str,
    pub unit: &'static str,
    pub format: Format,
}

impl Settings {
    fn of(options: &Options) -> Self {
        let (names, method, unit, default) = match options.method {
            Method::Stochastic => (("stochastic", "cycles"), METHOD_STOCHASTIC, UNIT_CYCLES, 4096),
            Method::HostTrap => {
                (("host-trap", "microseconds"), METHOD_HOST_TRAP, UNIT_MICROSECONDS, 100)
            }
        };
        let interval = options.interval.unwrap_or(default);
        let format = Format { interval, method, unit, ..Format::default() };
        Self { method: names.0, unit: names.1, format }
    }
}

/// Closing the context ends it.
struct Trace<'a> {
    node: &'a Node,
    id: u32,
    samples: Vec<Sample>,
}

fn request(node: &Node, op: u32, trace_id: u32, formats: &mut [Format]) -> io::Result<u32> {
    let mut request = Sampling {
        formats: formats.as_mut_ptr() as u64,
        format_count: formats.len() as u32,
        op,
        gpu_id: ID,
        trace_id,
        flags: QUERY_FULL,
        version: 0,
        ring_bytes: RING_BYTES,
    };
    node.call(IOCTL_SAMPLING, &mut request).map(|()| request.trace_id)
}

fn check_interval(node: &Node, Settings { method, unit, format }: &Settings) -> Result<()> {
    let mut offers = [Format::default(); METHODS];
    request(node, SAMPLING_QUERY, 0, &mut offers).map_err(|error| {
        let hint = "PC sampling needs CAP_PERFMON or CAP_SYS_ADMIN, and a host that has not set \
                    pc-sampling=off";
        let is_forbidden = Errno::from_io_error(&error) == Some(Errno::ACCESS);
        Error::new(error).context(if is_forbidden { hint } else { "cannot query the GPU" })
    })?;
    let offer = offers.iter().find(|offer| offer.method == format.method);
    let Format { minimum, maximum, flags, .. } =
        *offer.ok_or_else(|| anyhow!("the GPU has no {method} sampling"))?;
    let kind = if flags & POWER_OF_TWO != 0 { "a power of two " } else { "" };
    ensure!(
        (minimum..=maximum).contains(&format.interval)
            && (kind.is_empty() || format.interval.is_power_of_two()),
        "a {method} --interval must be {kind}from {minimum} to {maximum} {unit}"
    );
    Ok(())
}

impl<'a> Trace<'a> {
    fn start(node: &'a Node, settings: &Settings) -> Result<Self> {
        check_interval(node, settings)?;
        let mut formats = [settings.format];
        let id = match request(node, SAMPLING_CREATE, 0, &mut formats) {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::EXIST) => bail!(
                "another process has the {} sampler; share it with --interval {}",
                settings.method,
                formats[0].interval
            ),
            outcome => outcome.context("cannot make a trace")?,
        };
        request(node, SAMPLING_START, id, &mut []).context("cannot start the trace")?;
        Ok(Self { node, id, samples: vec![Sample::new_zeroed(); SAMPLES_PER_READ] })
    }

    /// Some of the unread samples, and how many have been lost so far.
    fn read(&mut self) -> Result<(&[Sample], u64)> {
        let (samples, count) = (self.samples.as_mut_ptr() as u64, self.samples.len() as u32);
        let mut read = ReadSamples { samples, count, trace_id: self.id, produced: 0, lost: 0 };
        self.node.call(IOCTL_READ_SAMPLES, &mut read).context("cannot read the samples")?;
        Ok((&self.samples[..read.count as usize], read.lost))
    }
}

pub fn run(options: &Options, output: &mut impl Write) -> Result<()> {
    let job = Job::prepare(&options.job)?;
    let settings = Settings::of(options);
    let mut trace = Trace::start(&job.context.node, &settings)?;
    let mut profile = Profile::new(&job.compiled, &settings);
    let csv =
        options.csv.then(|| CsvWriter::start(&job.compiled, &settings, output)).transpose()?;

    let outcome = job.run(|| {
        loop {
            let (samples, lost) = trace.read()?;
            profile.lost = lost;
            for sample in samples {
                profile.add(sample);
                csv.as_ref().map(|csv| csv.write(sample, output)).transpose()?;
            }
            if samples.len() < SAMPLES_PER_READ {
                return Ok(());
            }
        }
    })?;

    if options.json {
        writeln!(output, "{}", profile.json(outcome.elapsed))?;
    } else if !options.csv {
        writeln!(output, "{}", job.summary(&outcome))?;
        profile.write_text(options.instructions, output)?;
    }
    output.flush()?;
    if profile.lost > 0 {
        eprintln!("vprof: {} samples were lost; raise --interval", profile.lost);
    } else if profile.samples() == 0 {
        eprintln!("vprof: the kernel ended before any sample; lower --interval, or raise --groups");
    }
    outcome.result
}
