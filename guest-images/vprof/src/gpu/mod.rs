//! `vprof gpu`: compiles a compute shader, runs it on the virtual GPU, and profiles it.

mod context;
mod data;
mod job;
mod record;
mod report;
mod stat;

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Subcommand};
use serde_json::{Map, json};

use self::job::Job;

/// The name that `--device` has for the GPU.
const DEVICE: &str = "gpu-profiler";
/// How many values of each buffer `run` shows.
const PREVIEW_WORDS: usize = 8;

#[derive(Subcommand)]
pub enum Action {
    /// Run a shader, and show the buffers that it writes
    Run(RunOptions),
    /// Run a shader, and print the GPU's counters
    Stat(stat::Options),
    /// Run a shader, and annotate its source with each line's share of the PC samples
    Record(record::Options),
}

#[derive(Args)]
pub struct RunOptions {
    #[command(flatten)]
    job: job::Options,
    /// Print JSON, with every value of those buffers
    #[arg(long)]
    json: bool,
}

pub fn run(action: Action) -> Result<ExitCode> {
    let mut output = BufWriter::new(io::stdout().lock());
    match action {
        Action::Run(options) => run_shader(&options, &mut output)?,
        Action::Stat(options) => stat::run(&options, &mut output)?,
        Action::Record(options) => record::run(&options, &mut output)?,
    }
    output.flush()?;
    Ok(ExitCode::SUCCESS)
}

fn run_shader(options: &RunOptions, output: &mut impl Write) -> Result<()> {
    let job = Job::prepare(&options.job)?;
    let outcome = job.run(|| Ok(()))?;
    let mut buffers = Map::new();
    if !options.json {
        writeln!(output, "{}", job.summary(&outcome))?;
    }
    for (slot, binding) in job.compiled.bindings.iter().enumerate() {
        if !binding.is_writable {
            continue;
        }
        if options.json {
            let values = data::values(binding, &job.read_buffer(slot, usize::MAX)?);
            buffers.insert(binding.name.clone(), values.iter().map(data::Value::json).collect());
        } else {
            let values = data::values(binding, &job.read_buffer(slot, PREVIEW_WORDS)?);
            let values: Vec<_> = values.iter().map(ToString::to_string).collect();
            let words = job.buffer_words(slot);
            let rest =
                if words > PREVIEW_WORDS { format!(" ... ({words} words)") } else { "".into() };
            writeln!(output, "{}: {}{rest}", printable(&binding.name), values.join(" "))?;
        }
    }
    if options.json {
        let seconds = outcome.elapsed.as_secs_f64();
        let report = json!({ "kernel": job.compiled.name, "seconds": seconds, "buffers": buffers });
        writeln!(output, "{report}")?;
    }
    outcome.result
}

/// A shader's text, made safe to send to a terminal. Each character stays one character.
fn printable(text: &str) -> String {
    let is_safe = |character: char| character == '\t' || !character.is_control();
    text.chars().map(|character| if is_safe(character) { character } else { '\u{fffd}' }).collect()
}
