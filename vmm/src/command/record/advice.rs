//! What a recording ends with: whether it is enough, and the commands that use it.

use std::env;
use std::path::Path;

use super::RecordOptions;
use super::tally::Tally;
use crate::command::names::{Names, quote};

/// With fewer samples of user code, there is no profile to speak of.
const FEWEST_SAMPLES: u64 = 100;
/// The share of the branch counts that may be off by chance, in a profile that is good enough.
const MOST_NOISE: f64 = 0.05;
const BOLT_OPTIONS: &str = "-reorder-blocks=ext-tsp -reorder-functions=cdsort -split-functions";

pub fn conclude(tally: &Tally, options: &RecordOptions, names: &Names) -> String {
    let (samples, data) = (tally.samples, quote(&options.output));
    let remedy = "give the program more work, or sample more often with -c";
    if tally.user_samples < FEWEST_SAMPLES {
        return format!(
            "the run was too short to give a profile: {data} has {} samples of user code, and it takes \
             thousands; {remedy}",
            tally.user_samples
        );
    }
    let noise = tally.noise();
    let chance = format!("about {:.1}% of the branch counts is chance", 100.0 * noise);
    let mut text = if noise <= MOST_NOISE {
        format!("wrote {samples} samples to {data}, which is enough: {chance}")
    } else {
        // Noise falls with the square root of the samples.
        let times = (noise / MOST_NOISE).powi(2).ceil();
        format!(
            "wrote {samples} samples to {data}, which is too few: {chance}. It takes {times} times as many; {remedy}"
        )
    };
    if tally.lost != 0 {
        text +=
            &format!("\n  The guest dropped {} more records; a larger -c avoids that", tally.lost);
    }
    text += &format!("\n  Report:  {}", names.report_command(Some(&options.output)));
    if let Some(program) = tally.busiest_program().map(Path::new) {
        let here = env::current_dir().unwrap_or_default();
        let name = Path::new(program.file_name().unwrap_or_default());
        let [fdata, bolted, profile] =
            ["fdata", "bolt", "prof"].map(|extension| quote(&name.with_added_extension(extension)));
        let program = quote(program.strip_prefix(here).unwrap_or(program));
        text += &format!(
            "\n  BOLT:    perf2bolt {program} -p {data} -o {fdata} && llvm-bolt {program} -data {fdata} -o {bolted} {BOLT_OPTIONS}\
             \n  AutoFDO: llvm-profgen --binary {program} --perfdata {data} --output {profile}"
        );
    }
    text
}
