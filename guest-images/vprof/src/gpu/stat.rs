//! `vprof gpu stat`: counts a run with a profiler object.

use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, AsRawFd};

use abi::gpu::UNITS;
use abi::profiler::*;
use anyhow::{Context, Result, anyhow};
use clap::{Args, ValueEnum};
use gpu_isa::WAVE_LANES;
use serde_json::{Map, json};

use super::job::{self, Job};
use crate::node::Node;

const CHIP_COUNTERS: [(&str, usize); HWPM_COUNTERS] = [
    ("cycles", HWPM_CYCLES),
    ("dispatches", HWPM_DISPATCHES),
    ("context_switches", HWPM_CONTEXT_SWITCHES),
    ("read_bytes", HWPM_READ_BYTES),
    ("write_bytes", HWPM_WRITE_BYTES),
    ("out_of_bounds", HWPM_OUT_OF_BOUNDS),
    ("resets", HWPM_RESETS),
];

const UNIT_COUNTERS: [(&str, usize); SMPC_COUNTERS] = [
    ("workgroups", SMPC_WORKGROUPS),
    ("waves", SMPC_WAVES),
    ("instructions", SMPC_INSTRUCTIONS),
    ("lane_instructions", SMPC_LANE_INSTRUCTIONS),
    ("integer", SMPC_INTEGER),
    ("float", SMPC_FLOAT),
    ("buffer_accesses", SMPC_BUFFER),
    ("shared_accesses", SMPC_SHARED),
    ("private_accesses", SMPC_PRIVATE),
    ("atomics", SMPC_ATOMICS),
    ("branches", SMPC_BRANCHES),
    ("divergent_branches", SMPC_DIVERGENT_BRANCHES),
    ("barriers", SMPC_BARRIERS),
];

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    job: job::Options,
    /// Whose work to count
    #[arg(long, value_enum, default_value_t = Scope::Context)]
    scope: Scope,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Scope {
    /// This shader's
    Context,
    /// Every process's, while this shader runs
    Device,
}

struct Profiler(Node);

impl Profiler {
    /// A profiler with both resources bound, which does not count yet.
    fn open(scope: Scope, job: &Job<'_>) -> Result<Self> {
        let (path, descriptor) = match scope {
            Scope::Context => ("/dev/vgpu-prof-ctx", job.context.node.as_fd().as_raw_fd()),
            Scope::Device => ("/dev/vgpu-prof-dev", -1),
        };
        let node = Node::open(path, super::DEVICE, true).map_err(|error| {
            match error.downcast_ref().map(io::Error::kind) {
                Some(ErrorKind::PermissionDenied) => error.context(
                    "device scope needs root, and a host that has not set device-scope=off",
                ),
                _ => error,
            }
        })?;
        node.call(IOCTL_BIND_CONTEXT, &mut BindContext { descriptor, handle: 0 })?;
        for resource in [RESOURCE_HWPM, RESOURCE_SMPC] {
            node.call(IOCTL_RESERVE, &mut Reserve { resource, flags: 0 }).map_err(|error| {
                anyhow!("cannot reserve the counters: {error}; wait for the other profiler to end")
            })?;
        }
        node.call(IOCTL_BIND_RESOURCES, &mut ()).context("cannot set the counters up")?;
        Ok(Self(node))
    }

    fn execute(&self, op: u8, offsets: &[u32], value: u64) -> Result<Vec<u64>> {
        let op = |&offset| RegOp { op, offset, value, clear_mask: 1, ..RegOp::default() };
        let mut ops: Vec<_> = offsets.iter().map(op).collect();
        let (pointer, count) = (ops.as_mut_ptr() as u64, ops.len() as u32);
        let mut batch = RegOps { ops: pointer, count, mode: MODE_ALL_OR_NONE, ..RegOps::default() };
        self.0.call(IOCTL_EXEC_REG_OPS, &mut batch).context("cannot reach the counters")?;
        Ok(ops.iter().map(|op| op.value).collect())
    }

    /// One batch switches both resources, so they count the same cycles.
    fn set_counting(&self, is_on: bool) -> Result<()> {
        self.execute(WRITE_32, &[REG_HWPM_CONTROL, REG_SMPC_CONTROL], is_on.into()).map(drop)
    }

    /// Each counter's name and its values: one for the chip, or one for each unit.
    fn read(&self) -> Result<Vec<(&'static str, Vec<u64>)>> {
        let chip = CHIP_COUNTERS.map(|counter| (counter, REG_HWPM_COUNTERS, 1));
        let units = UNIT_COUNTERS.map(|counter| (counter, REG_SMPC_COUNTERS, UNITS as u32));
        let read = |((name, number), start, copies): ((_, usize), u32, u32)| {
            let first = start + (number * size_of::<u64>()) as u32;
            let offsets: Vec<_> = (0..copies).map(|unit| first + unit * REG_SMPC_STRIDE).collect();
            Ok((name, self.execute(READ_64, &offsets, 0)?))
        };
        chip.into_iter().chain(units).map(read).collect()
    }
}

pub fn run(options: &Options, output: &mut impl Write) -> Result<()> {
    let job = Job::prepare(&options.job)?;
    let profiler = Profiler::open(options.scope, &job)?;
    profiler.set_counting(true)?;
    let outcome = job.run(|| Ok(()))?;
    profiler.set_counting(false)?;
    let counters = profiler.read()?;

    let total = |values: &[u64]| values.iter().sum::<u64>();
    let (chip, units) = counters.split_at(HWPM_COUNTERS);
    if options.json {
        let totals = counters.iter().map(|(name, values)| (name.to_string(), total(values).into()));
        let units = units.iter().map(|(name, values)| (name.to_string(), json!(values)));
        let report = json!({
            "kernel": job.compiled.name,
            "seconds": outcome.elapsed.as_secs_f64(),
            "counters": totals.collect::<Map<_, _>>(),
            "units": units.collect::<Map<_, _>>(),
        });
        writeln!(output, "{report}")?;
        return outcome.result;
    }

    writeln!(output, "{}\n", job.summary(&outcome))?;
    for (name, values) in chip {
        writeln!(output, "{name:<20}{:>14}", total(values))?;
    }
    let headings: String = (0..UNITS).map(|unit| format!("{:>11}{unit}", "unit ")).collect();
    writeln!(output, "\n{:>34}{headings}", "all")?;
    for (name, values) in units {
        let columns: String = values.iter().map(|value| format!(" {value:>11}")).collect();
        writeln!(output, "{name:<20}{:>14}{columns}", total(values))?;
    }
    let [instructions, lanes] =
        [SMPC_INSTRUCTIONS, SMPC_LANE_INSTRUCTIONS].map(|number| total(&units[number].1) as f64);
    writeln!(output, "\n{:.1} of {WAVE_LANES} lanes active on average", lanes / instructions)?;
    outcome.result
}
