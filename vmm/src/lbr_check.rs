//! The host's side of lbr-check, the guest program: its initramfs, and what it and its kernel have logged.

use std::{fmt, io};

use initramfs::Initramfs;
use serde::Serialize;

/// Fewer samples than this say nothing.
const LEAST_SAMPLES: u64 = 10;
/// The rest falls where lbr-check's loop starts or ends.
const TRUE_PERCENT: u64 = 90;

/// lbr-check as init, and the device through which it writes to the kernel's log.
pub fn initramfs(is_self_test: bool) -> io::Result<Vec<u8>> {
    const KMSG: (u32, u32) = (1, 11);
    let mut archive = Initramfs::new(Vec::new());
    archive.file("/init", guest_images::LBR_CHECK)?;
    archive.device("/kmsg", KMSG)?;
    if is_self_test {
        archive.file("/self-test", b"")?;
    }
    archive.finish()
}

/// The `NAME=NUMBER` words of one of lbr-check's lines.
pub struct Fields<'a>(&'a str);

impl Fields<'_> {
    /// Zero, if there is none.
    pub fn field(&self, name: &str) -> u64 {
        let mut pairs = self.0.split_ascii_whitespace().filter_map(|word| word.split_once('='));
        pairs.find(|pair| pair.0 == name).and_then(|pair| pair.1.parse().ok()).unwrap_or(0)
    }
}

/// lbr-check's lines that start with `word`.
pub fn reports<'a>(log: &'a str, word: &'a str) -> impl Iterator<Item = Fields<'a>> {
    let lines = log.lines().filter_map(|line| Some(line.split_once("lbr-check: ")?.1));
    lines.filter(move |line| line.split_ascii_whitespace().next() == Some(word)).map(Fields)
}

/// Each line that has `mark`, from there on.
pub fn lines_from<'a>(log: &'a str, mark: &'a str) -> impl Iterator<Item = String> {
    log.lines().filter_map(move |line| Some(printable(&line[line.find(mark)?..])))
}

/// The first lines of the first few warnings, and of faulting MSR accesses.
pub fn warnings(log: &str) -> impl Iterator<Item = String> {
    let marks = ["WARNING:", "unchecked MSR access", "BUG:"];
    // That one is Linux's verdict on the host's processor.
    let is_fault = |line: &String| !line.contains("leaves CPU vulnerable to RETBleed");
    marks.into_iter().flat_map(move |mark| lines_from(log, mark).filter(is_fault).take(3))
}

/// What came of sampling in one mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stacks {
    /// The tasks' true branches came back.
    True,
    /// `perf_event_open` failed.
    Refused,
    Empty,
    Wrong,
    NoSamples,
    /// lbr-check did not get this far.
    Unknown,
}

impl fmt::Display for Stacks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::True => "true",
            Self::Refused => "refused",
            Self::Empty => "empty",
            Self::Wrong => "wrong",
            Self::NoSamples => "not sampled",
            Self::Unknown => "unknown",
        })
    }
}

/// The sum of lbr-check's lines for one mode.
#[derive(Default)]
pub struct Tally {
    /// The tasks that should have reported, and those that have.
    expected: u32,
    tasks: u32,
    refusals: u32,
    pub samples: u64,
    pub truthful: u64,
    empty: u64,
    pub deepest: usize,
}

impl Tally {
    pub fn read(log: &str, mode: &str, expected: u32) -> Self {
        let mut tally = Self { expected, ..Self::default() };
        for line in reports(log, mode).take(expected as usize) {
            let field = |name| line.field(name).min(u32::MAX.into());
            tally.tasks += 1;
            tally.refusals += u32::from(field("errno") != 0);
            tally.samples += field("samples");
            tally.truthful += field("true");
            tally.empty += field("empty");
            tally.deepest = tally.deepest.max(field("deepest") as usize);
        }
        tally
    }

    pub fn stacks(&self) -> Stacks {
        let most = |count: u64| 100 * count >= TRUE_PERCENT * self.samples;
        match self {
            _ if self.tasks < self.expected => Stacks::Unknown,
            _ if self.refusals == self.expected => Stacks::Refused,
            _ if self.refusals != 0 => Stacks::Wrong,
            _ if self.samples < LEAST_SAMPLES => Stacks::NoSamples,
            _ if most(self.truthful) => Stacks::True,
            _ if most(self.empty) => Stacks::Empty,
            _ => Stacks::Wrong,
        }
    }
}

/// The start of a line from the guest, without what could steer a terminal or break XML.
pub fn printable(line: &str) -> String {
    line.trim_end()
        .chars()
        .take(200)
        .map(|c| if c == ' ' || c.is_ascii_graphic() { c } else { '?' })
        .collect()
}
