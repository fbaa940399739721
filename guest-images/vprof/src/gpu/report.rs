//! PC samples as annotated source, as JSON and as CSV.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::Duration;

use abi::gpu::*;
use gpu_compiler::Compiled;
use gpu_isa::INSTRUCTION_BYTES;
use serde_json::{Value, json};

use super::printable;
use super::record::Settings;

const HOTTEST_LINES: usize = 5;

/// The samples of an instruction, or of a line.
#[derive(Clone, Copy, Default)]
struct Tally {
    samples: u64,
    active_lanes: u64,
}

pub struct Profile<'a> {
    compiled: &'a Compiled,
    source: Vec<&'a str>,
    settings: &'a Settings,
    instructions: Vec<Tally>,
    samples: u64,
    pub lost: u64,
}

fn instruction_index(sample: &Sample) -> usize {
    (sample.pc as u32 / INSTRUCTION_BYTES) as usize
}

fn source_lines(compiled: &Compiled) -> Vec<&str> {
    compiled.source.as_deref().unwrap_or_default().lines().collect()
}

fn text_of<'a>(source: &[&'a str], line: u32) -> &'a str {
    line.checked_sub(1).and_then(|index| source.get(index as usize)).unwrap_or(&"")
}

impl<'a> Profile<'a> {
    pub fn new(compiled: &'a Compiled, settings: &'a Settings) -> Self {
        let instructions = vec![Tally::default(); compiled.kernel.code.len()];
        Self {
            compiled,
            source: source_lines(compiled),
            settings,
            instructions,
            samples: 0,
            lost: 0,
        }
    }

    pub fn samples(&self) -> u64 {
        self.samples
    }

    pub fn add(&mut self, sample: &Sample) {
        let tally = &mut self.instructions[instruction_index(sample)];
        tally.samples += 1;
        tally.active_lanes += u64::from(sample.lane_mask.count_ones());
        self.samples += 1;
    }

    /// Each line that has code: its samples, and its instructions' indices.
    fn lines(&self) -> BTreeMap<u32, (Tally, Vec<usize>)> {
        let mut lines = BTreeMap::<_, (Tally, Vec<_>)>::new();
        for (index, (&line, tally)) in
            self.compiled.lines.iter().zip(&self.instructions).enumerate()
        {
            let (total, indices) = lines.entry(line).or_default();
            total.samples += tally.samples;
            total.active_lanes += tally.active_lanes;
            indices.push(index);
        }
        lines
    }

    fn hottest_first(&self) -> Vec<(u32, Tally)> {
        let lines = self.lines().into_iter().map(|(line, (tally, _))| (line, tally));
        let mut lines: Vec<_> = lines.filter(|(_, tally)| tally.samples > 0).collect();
        lines.sort_by_key(|(_, tally)| Reverse(tally.samples));
        lines
    }

    /// The percentage of all samples, and the mean number of active lanes.
    fn share_and_lanes(&self, tally: Tally) -> (f64, f64) {
        let samples = tally.samples as f64;
        (100.0 * samples / self.samples as f64, tally.active_lanes as f64 / samples)
    }

    fn columns(&self, tally: Tally) -> String {
        let (share, lanes) = self.share_and_lanes(tally);
        match tally.samples {
            0 => " ".repeat(21),
            samples => format!("{share:5.1}% {samples:8} {lanes:5.1}"),
        }
    }

    pub fn write_text(&self, lists_instructions: bool, output: &mut impl Write) -> io::Result<()> {
        const HEADING: &str = "\n share  samples lanes  line";
        let Settings { method, unit, format } = self.settings;
        let (samples, lost, interval) = (self.samples, self.lost, format.interval);
        writeln!(output, "{samples} samples, {lost} lost; {method}, one in {interval} {unit}")?;
        // Without the text, the instructions are all there is to show.
        let lists_instructions = lists_instructions || self.source.is_empty();

        writeln!(output, "{HEADING}  hottest first")?;
        for (line, tally) in self.hottest_first().into_iter().take(HOTTEST_LINES) {
            let text = printable(text_of(&self.source, line).trim());
            writeln!(output, "{} {line:5}  {text}", self.columns(tally))?;
        }

        writeln!(output, "{HEADING}")?;
        let mut lines = self.lines();
        for line in 1..=self.source.len() as u32 {
            lines.entry(line).or_default();
        }
        for (line, (tally, indices)) in lines {
            let text = printable(text_of(&self.source, line));
            writeln!(output, "{}", format!("{} {line:5}  {text}", self.columns(tally)).trim_end())?;
            for index in indices.into_iter().filter(|_| lists_instructions) {
                let columns = self.columns(self.instructions[index]);
                let offset = index as u32 * INSTRUCTION_BYTES;
                writeln!(output, "{columns}{offset:#18x}: {}", self.compiled.kernel.code[index])?;
            }
        }
        Ok(())
    }

    pub fn json(&self, elapsed: Duration) -> Value {
        let line = |(line, tally): (u32, Tally)| {
            let (share, lanes) = self.share_and_lanes(tally);
            json!({
                "line": line,
                "text": text_of(&self.source, line),
                "samples": tally.samples,
                "share": share,
                "lanes": lanes,
            })
        };
        let instruction = |(index, tally): (usize, &Tally)| {
            json!({
                "offset": index as u32 * INSTRUCTION_BYTES,
                "text": self.compiled.kernel.code[index].to_string(),
                "line": self.compiled.lines[index],
                "samples": tally.samples,
            })
        };
        json!({
            "kernel": self.compiled.name,
            "seconds": elapsed.as_secs_f64(),
            "method": self.settings.method,
            "unit": self.settings.unit,
            "interval": self.settings.format.interval,
            "samples": self.samples,
            "lost": self.lost,
            "lines": self.hottest_first().into_iter().map(line).collect::<Value>(),
            "instructions": self.instructions.iter().enumerate().map(instruction).collect::<Value>(),
        })
    }
}

/// Writes samples in the columns of AMD's rocprofv3.
pub struct CsvWriter {
    /// The two cells that describe each instruction.
    descriptions: Vec<String>,
}

impl CsvWriter {
    pub fn start(
        compiled: &Compiled,
        settings: &Settings,
        output: &mut impl Write,
    ) -> io::Result<Self> {
        write!(output, "Sample_Timestamp,Exec_Mask,Dispatch_Id,Instruction,Instruction_Comment,")?;
        write!(output, "Correlation_Id")?;
        if settings.format.method == METHOD_STOCHASTIC {
            write!(output, ",Wave_Issued_Instruction,Instruction_Type,Stall_Reason,Wave_Count")?;
        }
        writeln!(output)?;
        let source = source_lines(compiled);
        // The line's number comes first, so a spreadsheet cannot take the text for a formula.
        let describe = |(instruction, &line)| {
            let text = printable(text_of(&source, line).trim()).replace('"', "\"\"");
            format!("\"{instruction}\",\"{line}: {text}\"")
        };
        let code = compiled.kernel.code.iter().zip(&compiled.lines);
        Ok(Self { descriptions: code.map(describe).collect() })
    }

    pub fn write(&self, sample: &Sample, output: &mut impl Write) -> io::Result<()> {
        let Sample { timestamp, lane_mask, correlation_id: id, snapshot, .. } = *sample;
        let description = &self.descriptions[instruction_index(sample)];
        write!(output, "{timestamp},{lane_mask},{id},{description},{id}")?;
        let [state, waves, _] = snapshot;
        if state & SNAPSHOT_VALID != 0 {
            let has_issued = u8::from(state & SNAPSHOT_ISSUED != 0);
            let kind = type_name(state >> SNAPSHOT_TYPE_SHIFT & 0xf);
            write!(output, ",{has_issued},{kind},,{waves}")?;
        }
        writeln!(output)
    }
}

fn type_name(kind: u32) -> &'static str {
    match kind {
        TYPE_ALU => "VALU",
        TYPE_SHARED => "LDS",
        TYPE_FLAT => "FLAT",
        TYPE_BARRIER => "BARRIER",
        TYPE_BRANCH_NOT_TAKEN => "BRANCH_NOT_TAKEN",
        TYPE_BRANCH_TAKEN => "BRANCH_TAKEN",
        TYPE_JUMP => "JUMP",
        _ => "OTHER",
    }
}
