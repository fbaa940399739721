//! The formats with one leaf a line: gathers the lines into processors.

use std::collections::{BTreeMap, BTreeSet};

use super::line::{Line, classify};
use super::{Dump, DumpError, Format};
use crate::processor::{Complaint, judged_subleaves};
use crate::{Processor, Registers, leaf};

/// Older AIDA64 versions label no subleaf, and skip some. Only the first three can be told.
const UNLABELLED_SUBLEAVES: u32 = 3;

/// A leaf and a subleaf.
type Key = (u32, u32);
const FIRST: Key = (leaf::VENDOR, 0);

/// The processor whose lines are being read.
struct Section {
    format: Format,
    number: Option<u32>,
    policy: Option<String>,
    first: Option<Key>,
    leaves: BTreeMap<Key, Registers>,
    /// The leaves that were printed with no subleaf.
    unlabelled: BTreeSet<u32>,
    /// The last leaf ahead of the first line that was damaged or left out.
    gap_after: Option<Key>,
    complaints: Vec<Complaint>,
}

#[derive(Default)]
struct Reader {
    sections: Vec<Section>,
    damaged_lines: Vec<usize>,
    heading: Option<u32>,
    policy: Option<String>,
    /// The leaf of the last line, and how many lines of that leaf came before it.
    run: Option<(u32, u32)>,
    /// The leaf whose subleaves kcpuid is listing.
    parent: Option<u32>,
    /// Whether this is `cpuid`'s decoded output, which has raw lines for the leaves it does not know.
    in_decoded: bool,
}

pub fn parse(text: &str) -> Result<Dump, DumpError> {
    let mut reader = Reader::default();
    for (number, line) in (1..).zip(text.lines()) {
        reader.take(number, classify(line))?;
        if reader.sections.len() > Dump::MAX_PROCESSORS {
            return Err(DumpError::TooManyProcessors);
        }
    }
    let Reader { mut sections, damaged_lines, in_decoded, .. } = reader;

    // One line by itself, ahead of a whole dump, is a quotation.
    if let [quoted, _, ..] = &sections[..]
        && quoted.leaves.len() == 1
        && quoted.first != Some(FIRST)
        && quoted.complaints.is_empty()
    {
        sections.remove(0);
    }
    let nothing = if in_decoded { DumpError::Decoded } else { DumpError::NoLeaves };
    let mut dump = Dump { damaged_lines, ..Dump::empty(sections.first().ok_or(nothing)?.format) };
    for mut section in sections {
        let position = dump.processors.len() as u32;
        dump.policies.extend(section.policy.take().map(|name| (position, name)));
        dump.push(section.number, section.finish())?;
    }
    Ok(dump)
}

impl Reader {
    fn take(&mut self, number: usize, line: Line) -> Result<(), DumpError> {
        match line {
            Line::Other => {}
            Line::Decoded => self.in_decoded = true,
            Line::Omission => self.note_gap(),
            Line::Heading(cpu) => (self.heading, self.run) = (Some(cpu), None),
            Line::Policy(name) => self.policy = Some(name),
            Line::Subleaves(leaf) => self.parent = Some(leaf),
            Line::Complaint(complaint) => self.complain(complaint),
            Line::Subleaf(subleaf, registers) => {
                if let Some(leaf) = self.parent {
                    let (format, subleaf) = (Format::Kcpuid, Some(subleaf));
                    self.take(number, Line::Leaf { format, leaf, subleaf, registers })?;
                }
            }
            Line::Leaf { registers: None, .. } => {
                self.damaged_lines.push(number);
                self.note_gap();
            }
            Line::Leaf { format, leaf, subleaf, registers: Some(registers) } => {
                self.in_decoded &= leaf != leaf::VENDOR;
                self.parent = self.parent.filter(|&parent| parent == leaf);
                if self.in_decoded && format == Format::CpuidRaw {
                    return Ok(());
                }
                let Some(index) = self.subleaf(leaf, subleaf, registers) else { return Ok(()) };
                let section = self.section_for(format, (leaf, index));
                if subleaf.is_none() {
                    section.unlabelled.insert(leaf);
                }
                if section
                    .leaves
                    .insert((leaf, index), registers)
                    .is_some_and(|old| old != registers)
                {
                    return Err(DumpError::Conflict { line: number, leaf, subleaf: index });
                }
            }
        }
        Ok(())
    }

    /// The subleaf of a line, if that can be told.
    fn subleaf(&mut self, leaf: u32, label: Option<u32>, registers: Registers) -> Option<u32> {
        let mut position =
            self.run.filter(|&(last, _)| last == leaf).map_or(0, |(_, before)| before + 1);
        // Some versions go from subleaf 0 straight to the AVX state.
        let avx = (xsave::AVX_AREA.len() as u32, xsave::AVX_AREA.start as u32);
        if (leaf, position) == (leaf::XSAVE, 1) && (registers.eax, registers.ebx) == avx {
            position = leaf::AVX_COMPONENT;
        }
        self.run = Some((leaf, position));
        match label {
            None if !leaf::has_subleaves(leaf) => Some(0),
            None => (position < UNLABELLED_SUBLEAVES).then_some(position),
            label => label,
        }
    }

    /// A processor ends where the leaves start over, or repeat under a new heading.
    fn section_for(&mut self, format: Format, key: Key) -> &mut Section {
        // In the formats that number no CPU, a line about a CPU is some other message.
        let number = self
            .heading
            .take()
            .filter(|_| !matches!(format, Format::LinuxLog | Format::Xen | Format::Kcpuid));
        let policy = self.policy.take().filter(|_| format == Format::Xen);
        let goes_on = self.sections.last().is_some_and(|section| {
            let starts_over = key == FIRST || section.first == Some(key) || policy.is_some();
            let repeats = number.is_some() && section.leaves.contains_key(&key);
            format == section.format && !starts_over && !repeats
        });
        if !goes_on {
            self.sections.push(Section { number, policy, ..Section::new(format) });
        }
        let last = self.sections.len() - 1;
        self.sections[last].first.get_or_insert(key);
        &mut self.sections[last]
    }

    /// One boot makes its complaints in a fixed order, and prints the leaves after the first.
    fn complain(&mut self, complaint: Complaint) {
        match self.sections.last_mut() {
            Some(section)
                if section.format == Format::LinuxLog
                    && section.complaints.last().is_none_or(|last| complaint.can_follow(last)) =>
            {
                section.complaints.push(complaint);
            }
            _ => (self.sections)
                .push(Section { complaints: vec![complaint], ..Section::new(Format::LinuxLog) }),
        }
    }

    fn note_gap(&mut self) {
        if let Some(section) = self.sections.last_mut() {
            section.gap_after = section.gap_after.or(section.leaves.keys().next_back().copied());
        }
    }
}

impl Section {
    fn new(format: Format) -> Self {
        Self {
            format,
            number: None,
            policy: None,
            first: None,
            leaves: BTreeMap::new(),
            unlabelled: BTreeSet::new(),
            gap_after: None,
            complaints: Vec::new(),
        }
    }

    fn finish(mut self) -> Processor {
        let mut processor = Processor::default();
        match self.format {
            Format::Kcpuid | Format::Xen => self.restore_empty_leaves(),
            Format::Aida64 => processor.lost_subleaf = self.drop_blanked_subleaf(),
            _ => {}
        }
        processor.omits_live_sizes = self.format == Format::Xen;
        processor.complaints = self.complaints;
        for ((leaf, subleaf), registers) in self.leaves {
            processor.set_leaf(leaf, subleaf, registers);
        }
        processor
    }

    /// kcpuid and Xen leave out what is all zeros. Past a cut, that cannot be told from a loss.
    fn restore_empty_leaves(&mut self) {
        let end = self.gap_after.or(self.leaves.keys().next_back().copied());
        let Some(end) = end.filter(|_| self.first == Some(FIRST)) else { return };
        for key @ (leaf, _) in judged_subleaves().filter(|&key| key < end) {
            if !self.unlabelled.contains(&leaf) {
                self.leaves.entry(key).or_default();
            }
        }
    }

    /// Some versions of AIDA64 print zeros for the last subleaf of leaf 0xD that they list.
    fn drop_blanked_subleaf(&mut self) -> Option<u32> {
        let (&key, &registers) =
            self.leaves.range((leaf::XSAVE, 0)..=(leaf::XSAVE, u32::MAX)).next_back()?;
        (registers == Registers::default()).then(|| {
            self.leaves.remove(&key);
            key.1
        })
    }
}
