//! The formats with one leaf a line: `cpuid -r`, AIDA64 and Linux's log.
//!
//! A line is matched by its words, wherever they start, so a log's prefix needs no syntax of its own.

use std::collections::BTreeMap;

use super::{Dump, DumpError, Format};
use crate::{Processor, Registers, leaf};

/// Older AIDA64 versions label no subleaf, and skip some. Only the first three are surely in order.
const UNLABELLED_SUBLEAVES: u32 = 3;

enum Line {
    Leaf {
        format: Format,
        leaf: u32,
        subleaf: Option<u32>,
        registers: Registers,
    },
    Damaged,
    /// A heading that numbers the processor below it.
    Heading(u32),
    /// Linux's complaint, with its own sum and CPUID's.
    Complaint(u32, u32),
    Other,
}

/// The processor whose lines are being read.
struct Section {
    format: Format,
    number: Option<u32>,
    first: Option<(u32, u32)>,
    leaves: BTreeMap<(u32, u32), Registers>,
    complaint: Option<(u32, u32)>,
}

pub fn parse(text: &str) -> Result<Dump, DumpError> {
    let mut sections: Vec<Section> = Vec::new();
    let mut damaged_lines = Vec::new();
    let mut heading = None;
    // The leaf of the last unlabelled line, and how many such lines came before it.
    let mut run = None;
    for (line, content) in (1..).zip(text.lines()) {
        match classify(&content.to_ascii_lowercase()) {
            Line::Other => {}
            Line::Damaged => damaged_lines.push(line),
            Line::Heading(number) => (heading, run) = (Some(number), None),
            Line::Complaint(sum, claimed) => {
                sections.push(Section {
                    complaint: Some((sum, claimed)),
                    ..Section::new(Format::LinuxLog, None)
                });
            }
            Line::Leaf { format, leaf, subleaf, registers } => {
                let position =
                    run.filter(|&(last, _)| last == leaf).map_or(0, |(_, before)| before + 1);
                run = Some((leaf, position));
                let subleaf = match subleaf {
                    Some(subleaf) => subleaf,
                    None if !leaf::has_subleaves(leaf) => 0,
                    None if position < UNLABELLED_SUBLEAVES => position,
                    None => continue,
                };
                // In Linux's log, a line about a CPU is some other message.
                let number = heading.take().filter(|_| format != Format::LinuxLog);
                let key = (leaf, subleaf);
                if !sections.last().is_some_and(|section| section.goes_on_with(format, key, number))
                {
                    sections.push(Section::new(format, number));
                }
                if let Some(section) = sections.last_mut() {
                    section.first.get_or_insert(key);
                    if section.leaves.insert(key, registers).is_some_and(|old| old != registers) {
                        return Err(DumpError::Conflict { line, leaf, subleaf });
                    }
                }
            }
        }
        if sections.len() > Dump::MAX_PROCESSORS {
            return Err(DumpError::TooManyProcessors);
        }
    }

    // One line by itself, ahead of a whole dump, is a quotation.
    if sections.len() > 1
        && sections[0].leaves.len() == 1
        && sections[0].first != Some((leaf::VENDOR, 0))
    {
        sections.remove(0);
    }
    let format = sections.first().ok_or(DumpError::NoLeaves)?.format;
    let mut dump = Dump { damaged_lines, ..Dump::empty(format) };
    for section in sections {
        let mut processor = Processor { linux_sizes: section.complaint, ..Processor::default() };
        for ((leaf, subleaf), registers) in section.leaves {
            processor.set_leaf(leaf, subleaf, registers);
        }
        dump.push(section.number, processor)?;
    }
    Ok(dump)
}

impl Section {
    fn new(format: Format, number: Option<u32>) -> Self {
        Self { format, number, first: None, leaves: BTreeMap::new(), complaint: None }
    }

    /// A processor ends where the leaves start over, or repeat under a new heading.
    fn goes_on_with(&self, format: Format, key: (u32, u32), heading: Option<u32>) -> bool {
        let starts_over = key == (leaf::VENDOR, 0) || self.first == Some(key);
        format == self.format
            && !starts_over
            && !(heading.is_some() && self.leaves.contains_key(&key))
    }
}

fn classify(line: &str) -> Line {
    let words: Vec<_> =
        line.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let mut heading = None;
    for start in 0..words.len() {
        let row = |format, leaf, subleaf, registers: Option<_>| {
            registers.map_or(Line::Damaged, |registers| Line::Leaf {
                format,
                leaf,
                subleaf,
                registers,
            })
        };
        match words[start..] {
            ["cpuid", "0d", subleaf, "eax", ref rest @ ..] if let Some(subleaf) = hex(subleaf) => {
                return row(Format::LinuxLog, leaf::XSAVE, Some(subleaf), named_registers(rest));
            }
            ["cpuid", leaf, eax, ref rest @ ..]
                if let (Some(leaf), Some(_)) = (full(leaf), full(eax)) =>
            {
                let label =
                    rest.windows(2).find(|pair| pair[0] == "sl").and_then(|pair| hex(pair[1]));
                let values =
                    rest.first_chunk().and_then(|&[ebx, ecx, edx]| registers([eax, ebx, ecx, edx]));
                return row(Format::Aida64, leaf, label, values);
            }
            [leaf, subleaf, "eax", ref rest @ ..]
                if let (Some(leaf), Some(subleaf)) = (prefixed(leaf), hex(subleaf)) =>
            {
                return row(Format::CpuidRaw, leaf, Some(subleaf), named_registers(rest));
            }
            [leaf, "eax", ref rest @ ..] if let Some(leaf) = prefixed(leaf) => {
                return row(Format::CpuidRaw, leaf, None, named_registers(rest));
            }
            ["consistency", "problem", "size", sum, "kernel", "size", claimed, ..] => {
                if let (Ok(sum), Ok(claimed)) = (sum.parse(), claimed.parse()) {
                    return Line::Complaint(sum, claimed);
                }
            }
            ["cpu", number, ..] => heading = number.parse().ok(),
            _ => {}
        }
    }
    heading.map_or(Line::Other, Line::Heading)
}

/// The words that follow `eax`.
fn named_registers(words: &[&str]) -> Option<Registers> {
    match *words {
        [eax, "ebx", ebx, "ecx", ecx, "edx", edx, ..] => registers([eax, ebx, ecx, edx]),
        _ => None,
    }
}

fn registers([eax, ebx, ecx, edx]: [&str; 4]) -> Option<Registers> {
    Some(Registers { eax: full(eax)?, ebx: full(ebx)?, ecx: full(ecx)?, edx: full(edx)? })
}

fn hex(word: &str) -> Option<u32> {
    u32::from_str_radix(word.strip_prefix("0x").unwrap_or(word), 16).ok()
}

/// A number of all eight digits. Fewer mean that the line was cut.
fn full(word: &str) -> Option<u32> {
    hex(word).filter(|_| word.strip_prefix("0x").unwrap_or(word).len() == 8)
}

fn prefixed(word: &str) -> Option<u32> {
    full(word).filter(|_| word.starts_with("0x"))
}
