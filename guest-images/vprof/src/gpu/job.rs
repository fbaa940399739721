//! One run of a shader: its options, its compilation, its buffers and its dispatch.

use std::fs::{self, File};
use std::io::{self, ErrorKind, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::{Duration, Instant};

use abi::gpu::{
    DEFAULT_WATCHDOG_CYCLES, Dispatch, IOCTL_DISPATCH, IOCTL_WAIT, MAX_GROUPS, MAX_WATCHDOG_CYCLES,
};
use anyhow::{Context as _, Result, anyhow, ensure};
use clap::{Args, Parser, value_parser};
use gpu_compiler::{Compiled, Location, MAX_SHADER_BYTES};
use zerocopy::IntoBytes;

use super::context::Context;
use super::data::{Data, Pattern};
use super::printable;

/// Starts a comment in which a shader gives its own defaults.
const DEFAULTS_MARK: &str = "// vprof:";
const PROGRESS_PERIOD: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct Options {
    /// A compute shader, in WGSL or SPIR-V
    shader: PathBuf,
    #[command(flatten)]
    inputs: Inputs,
    /// The entry point, if there are several
    #[arg(long, value_name = "NAME")]
    entry: Option<String>,
    /// Set an override or a specialisation constant; may be repeated
    #[arg(long, value_name = "NAME=NUMBER", value_parser = named::<f64>)]
    set: Vec<(String, f64)>,
    /// Save a buffer's bytes afterwards; may be repeated
    #[arg(long, value_name = "NAME=FILE", value_parser = named::<PathBuf>)]
    output: Vec<(String, PathBuf)>,
    /// Give up on the kernel after this many wave instructions
    #[arg(long, value_name = "CYCLES", default_value_t = DEFAULT_WATCHDOG_CYCLES)]
    #[arg(value_parser = value_parser!(u64).range(1..=MAX_WATCHDOG_CYCLES))]
    watchdog: u64,
}

// The options that a shader may give defaults for.
#[derive(Parser)]
#[command(no_binary_name = true, disable_help_flag = true)]
struct Inputs {
    /// The number of workgroups [default: 1]
    #[arg(long, value_name = "X[,Y[,Z]]", value_parser = groups)]
    groups: Option<[u32; 3]>,
    /// Fill a buffer with zero, index or random[:COUNT], file:PATH, or numbers such as 1,2,3; may be
    /// repeated [default: zero, with an element for each invocation]
    #[arg(long, value_name = "NAME=DATA", value_parser = named::<Data>)]
    buffer: Vec<(String, Data)>,
}

fn named<T: FromStr<Err: ToString>>(text: &str) -> Result<(String, T), String> {
    let (name, value) = text.split_once('=').ok_or("it has no `=`")?;
    Ok((name.into(), value.parse().map_err(|error: T::Err| error.to_string())?))
}

fn groups(text: &str) -> Result<[u32; 3], String> {
    let mut groups = [1; 3];
    for (axis, count) in text.split(',').enumerate() {
        let count = count.parse().ok().filter(|count| (1..=MAX_GROUPS).contains(count));
        *groups.get_mut(axis).ok_or("there are only three axes")? =
            count.ok_or_else(|| format!("each must be from 1 to {MAX_GROUPS}"))?;
    }
    Ok(groups)
}

/// A shader that is ready to be dispatched.
pub struct Job<'a> {
    options: &'a Options,
    pub compiled: Compiled,
    pub context: Context,
    dispatch: Dispatch,
    buffer_sizes: Vec<usize>,
}

pub struct Outcome {
    pub elapsed: Duration,
    /// An error if the watchdog ended the kernel. What was measured until then still holds.
    pub result: Result<()>,
}

impl<'a> Job<'a> {
    pub fn prepare(options: &'a Options) -> Result<Self> {
        let compiled = compile(options)?;
        let defaults = defaults(compiled.source.as_deref().unwrap_or_default())
            .with_context(|| format!("{}: in `{DEFAULTS_MARK}`", options.shader.display()))?;
        let given = options.inputs.buffer.iter().map(|(name, _)| name);
        for name in given.chain(options.output.iter().map(|(name, _)| name)) {
            slot_of(&compiled, name)?;
        }
        let groups = options.inputs.groups.or(defaults.groups).unwrap_or([1; 3]);
        let sizes = groups.iter().chain(&compiled.kernel.workgroup_size);
        let invocations = sizes.map(|&size| u64::from(size)).product();

        let context = Context::open()?;
        let kernel = context.load_kernel(&compiled.kernel.encode())?;
        let watchdog_cycles = options.watchdog;
        let mut dispatch = Dispatch { kernel, groups, watchdog_cycles, ..Dispatch::default() };
        let mut buffer_sizes = Vec::new();
        for (slot, binding) in compiled.bindings.iter().enumerate() {
            let mut choices = defaults.buffer.iter().chain(&options.inputs.buffer);
            let data = choices.rfind(|(name, _)| *name == binding.name).map(|(_, data)| data);
            let data = data.unwrap_or(&Data::Generated(Pattern::Zero, None));
            let describe = || format!("buffer `{}`", printable(&binding.name));
            let contents =
                data.contents(binding, invocations, slot as u64).with_context(describe)?;
            dispatch.buffers[slot] =
                context.create_buffer(contents.size, &contents.bytes).with_context(describe)?;
            buffer_sizes.push(contents.size);
        }
        Ok(Self { options, compiled, context, dispatch, buffer_sizes })
    }

    /// Runs the kernel to its end, and calls `collect` whenever there may be samples.
    pub fn run(&self, mut collect: impl FnMut() -> Result<()>) -> Result<Outcome> {
        let node = &self.context.node;
        let start = Instant::now();
        node.call(IOCTL_DISPATCH, &mut { self.dispatch }).context("cannot dispatch the kernel")?;
        let mut seconds_shown = 0;
        while !self.context.sleep(PROGRESS_PERIOD)? {
            collect()?;
            if start.elapsed().as_secs() > seconds_shown && io::stderr().is_terminal() {
                seconds_shown = start.elapsed().as_secs();
                eprint!("running for {seconds_shown} s\r");
            }
        }
        collect()?;
        let elapsed = start.elapsed();
        if seconds_shown > 0 {
            eprint!("\x1b[K");
        }
        let result = match node.call(IOCTL_WAIT, &mut ()) {
            Ok(()) => self.save_outputs(),
            Err(error) if error.kind() == ErrorKind::TimedOut => Err(anyhow!(
                "the kernel had not ended after {} cycles, so the GPU reset its context; look for \
                 an endless loop with `vprof gpu record`, or raise --watchdog",
                self.options.watchdog
            )),
            Err(error) => Err(error.into()),
        };
        Ok(Outcome { elapsed, result })
    }

    fn save_outputs(&self) -> Result<()> {
        for (name, path) in &self.options.output {
            let words = self.read_buffer(slot_of(&self.compiled, name)?, usize::MAX)?;
            fs::write(path, words.as_bytes())
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }

    pub fn buffer_words(&self, slot: usize) -> usize {
        self.buffer_sizes[slot] / 4
    }

    /// Up to `limit` words from the start of a buffer.
    pub fn read_buffer(&self, slot: usize, limit: usize) -> Result<Vec<u32>> {
        let mut words = vec![0; self.buffer_words(slot).min(limit)];
        self.context.read_buffer(self.dispatch.buffers[slot], words.as_mut_bytes())?;
        Ok(words)
    }

    pub fn summary(&self, outcome: &Outcome) -> String {
        let shape = |sizes: [u32; 3]| sizes.map(|size| size.to_string()).join("x");
        format!(
            "{}: {} workgroups of {} in {:.3} s",
            printable(&self.compiled.name),
            shape(self.dispatch.groups),
            shape(self.compiled.kernel.workgroup_size),
            outcome.elapsed.as_secs_f64()
        )
    }
}

fn slot_of(compiled: &Compiled, name: &str) -> Result<usize> {
    let names: Vec<_> = compiled.bindings.iter().map(|binding| binding.name.as_str()).collect();
    names.iter().position(|&known| known == name).with_context(|| {
        format!("the kernel uses no buffer `{name}`; it uses: {}", printable(&names.join(", ")))
    })
}

fn defaults(source: &str) -> Result<Inputs> {
    let comments = source.lines().filter_map(|line| line.trim_start().strip_prefix(DEFAULTS_MARK));
    let inputs = Inputs::try_parse_from(comments.flat_map(str::split_whitespace));
    let inputs = inputs.map_err(|error| {
        let message = error.to_string();
        anyhow!(printable(message.lines().next().unwrap_or_default().trim_start_matches("error: ")))
    })?;
    let names_a_file = inputs.buffer.iter().any(|(_, data)| matches!(data, Data::File(_)));
    ensure!(!names_a_file, "only the command line may name a file");
    Ok(inputs)
}

fn compile(options: &Options) -> Result<Compiled> {
    let mut shader = Vec::new();
    File::open(&options.shader)
        .and_then(|file| file.take(MAX_SHADER_BYTES as u64 + 1).read_to_end(&mut shader))
        .with_context(|| format!("cannot read {}", options.shader.display()))?;
    let choices = gpu_compiler::Options {
        entry_point: options.entry.clone(),
        overrides: options.set.clone(),
    };
    gpu_compiler::compile(&shader, &choices).map_err(|error| diagnostic(&options.shader, error))
}

/// `FILE:LINE:COLUMN: reason`, and under it the line with a mark at the column.
fn diagnostic(path: &Path, error: gpu_compiler::Error) -> anyhow::Error {
    let (path, reason) = (path.display(), printable(&error.message.replace('\n', " ")));
    let Some(Location { line, column, text }) = error.location else {
        return anyhow!("{path}: {reason}");
    };
    let place = column.map_or(format!("{line}"), |column| format!("{line}:{column}"));
    let mut message = format!("{path}:{place}: {reason}");
    if let Some(text) = text {
        message += &format!("\n    {}", printable(&text));
        if let Some(column) = column {
            let before = text.chars().take(column as usize - 1);
            let indent: String = before.map(|it| if it == '\t' { it } else { ' ' }).collect();
            message += &format!("\n    {indent}^");
        }
    }
    anyhow!(message)
}
