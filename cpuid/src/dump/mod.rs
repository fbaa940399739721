//! Reads anyone's CPUID dump, and judges every processor in it.

mod cloud_hypervisor;
mod firecracker;
mod json;
mod line;
mod rows;

use std::collections::BTreeMap;
use std::fmt;

use crate::{Finding, Processor, Report, Severity, Verdict};

/// The tool that wrote a dump.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// `cpuid -r`.
    CpuidRaw,
    /// An AIDA64 CPUID report.
    Aida64,
    /// A Firecracker fingerprint or CPU template.
    Firecracker,
    /// The leaves that Linux prints after "XSAVE consistency problem".
    LinuxLog,
    /// The CPUID instruction itself.
    Live,
    /// `kcpuid -r`, from Linux's tools.
    Kcpuid,
    /// `xen-cpuid -p`.
    Xen,
    /// A raw file of libcpuid, as `cpuid_tool --save` and CPU-X write it.
    Libcpuid,
    /// A CPU profile of Cloud Hypervisor.
    CloudHypervisor,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::CpuidRaw => "cpuid -r",
            Self::Aida64 => "AIDA64",
            Self::Firecracker => "Firecracker",
            Self::LinuxLog => "Linux log",
            Self::Live => "CPUID instruction",
            Self::Kcpuid => "kcpuid -r",
            Self::Xen => "xen-cpuid -p",
            Self::Libcpuid => "libcpuid",
            Self::CloudHypervisor => "Cloud Hypervisor",
        })
    }
}

/// Why bytes are not a dump.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DumpError {
    /// Nothing in the input looks like CPUID.
    #[error(
        "it holds no CPUID leaves; give the output of `cpuid -r`, `kcpuid -r` or `xen-cpuid -p`, a \
         dump from AIDA64, libcpuid, Firecracker or Cloud Hypervisor, or Linux's log with \
         \"XSAVE consistency problem\""
    )]
    NoLeaves,
    /// The input is what `cpuid` prints without `-r`.
    #[error(
        "it is the decoded output of `cpuid`, which lacks the registers; run `cpuid -r` and give that"
    )]
    Decoded,
    /// The input is past [`Dump::MAX_BYTES`].
    #[error("it is larger than {} MiB; cut it down to the dump itself", Dump::MAX_BYTES >> 20)]
    TooLarge,
    /// The input is past [`Dump::MAX_PROCESSORS`].
    #[error("it has more than {} CPUs; split it", Dump::MAX_PROCESSORS)]
    TooManyProcessors,
    /// One processor has two values for a leaf.
    #[error(
        "line {line} gives leaf {leaf:#x}.{subleaf} again with other values; remove one of the two"
    )]
    #[allow(missing_docs)]
    Conflict { line: usize, leaf: u32, subleaf: u32 },
    /// The input has Firecracker's keys, but not its syntax.
    #[error("it is not valid Firecracker JSON: {0}")]
    Firecracker(String),
    /// The input has the keys of a Cloud Hypervisor profile, but not its syntax.
    #[error("it is not a valid CPU profile of Cloud Hypervisor: {0}")]
    CloudHypervisor(String),
}

/// The processors of a dump.
///
/// ```
/// use perfvisor_cpuid::{Dump, Verdict};
///
/// let log = "[    0.09] XSAVE consistency problem: size 832 != kernel_size 896";
/// let groups = Dump::parse(log.as_bytes())?.check();
/// assert_eq!(groups[0].report.verdict, Verdict::Inconsistent);
/// assert_eq!(groups[0].report.findings[0].mend, "set 0xd.1:ebx=0x340");
/// # Ok::<(), perfvisor_cpuid::DumpError>(())
/// ```
#[derive(Clone, Debug)]
pub struct Dump {
    format: Format,
    /// Each with its number: the dump's own, or else its position.
    processors: Vec<(u32, Processor)>,
    /// The names of those that are Xen's policies.
    policies: BTreeMap<u32, String>,
    damaged_lines: Vec<usize>,
}

/// The processors of a dump that got the same report.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Group {
    /// Their numbers.
    pub cpus: Vec<u32>,
    /// The report.
    pub report: Report,
}

impl Dump {
    /// The largest input.
    pub const MAX_BYTES: usize = 64 << 20;
    /// The most processors in one input, which is also the most that Linux supports.
    pub const MAX_PROCESSORS: usize = 8192;

    /// Reads a dump in any [`Format`], in UTF-8 or UTF-16. Text around it, and a log's prefix on
    /// each line, are skipped.
    pub fn parse(bytes: &[u8]) -> Result<Self, DumpError> {
        if bytes.len() > Self::MAX_BYTES {
            return Err(DumpError::TooLarge);
        }
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        let text = anstream::adapter::strip_str(&text).to_string();
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        match (rows::parse(&text), json::parse(&text)) {
            (Err(DumpError::Decoded), Ok(json)) => Ok(json),
            (Err(DumpError::NoLeaves), json) => json,
            (Ok(mut dump), Ok(json)) => {
                json.processors
                    .into_iter()
                    .try_for_each(|(_, processor)| dump.push(None, processor))?;
                Ok(dump)
            }
            (rows, _) => rows,
        }
    }

    /// A dump of processors that were asked directly, each with its number.
    pub fn live(processors: impl IntoIterator<Item = (u32, Processor)>) -> Self {
        Self { processors: processors.into_iter().collect(), ..Self::empty(Format::Live) }
    }

    /// The format. For a mixed input, that of its first processor.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The name of the processor with this number, such as `HVM Default`, if it is one of Xen's
    /// policies.
    pub fn policy(&self, cpu: u32) -> Option<&str> {
        self.policies.get(&cpu).map(String::as_str)
    }

    /// The lines, counted from 1, that begin like a leaf and could not be read.
    pub fn damaged_lines(&self) -> &[usize] {
        &self.damaged_lines
    }

    /// Applies the rules to every processor, and compares each with the first.
    pub fn check(&self) -> Vec<Group> {
        let mut groups: Vec<Group> = Vec::new();
        let mut previous: Option<(&Processor, Report)> = None;
        for (number, processor) in &self.processors {
            let mut report = match previous {
                Some((same, report)) if same == processor => report,
                _ => processor.check(),
            };
            previous = Some((processor, report.clone()));
            // Xen's policies are for different guests.
            let first = groups.first().filter(|_| self.format != Format::Xen);
            if let Some(finding) = first.and_then(|first| unlike(first, &report)) {
                report.findings.push(finding);
                report.verdict = Verdict::Inconsistent;
            }
            match groups.iter_mut().find(|group| group.report == report) {
                Some(group) => group.cpus.push(*number),
                None => groups.push(Group { cpus: vec![*number], report }),
            }
        }
        groups
    }

    fn empty(format: Format) -> Self {
        Self {
            format,
            processors: Vec::new(),
            policies: BTreeMap::new(),
            damaged_lines: Vec::new(),
        }
    }

    fn push(&mut self, number: Option<u32>, processor: Processor) -> Result<(), DumpError> {
        if self.processors.len() == Self::MAX_PROCESSORS {
            return Err(DumpError::TooManyProcessors);
        }
        self.processors.push((number.unwrap_or(self.processors.len() as u32), processor));
        Ok(())
    }
}

/// The one rule that spans processors. It applies to those that are sound by themselves.
fn unlike(first: &Group, report: &Report) -> Option<Finding> {
    let sound = |report: &Report| report.verdict <= Verdict::Consistent;
    let describe = |report: &Report| match (report.lbr_depths.last(), report.lbr_state_size) {
        (None, _) => "no LBRs".to_owned(),
        (Some(depth), None) => format!("{depth} LBRs and no XSAVE state for them"),
        (Some(depth), Some(size)) => format!("{depth} LBRs in {size} bytes"),
    };
    let (expected, seen) = (describe(&first.report), describe(report));
    (sound(&first.report) && sound(report) && expected != seen).then(|| Finding {
        rule: "same-on-every-cpu",
        severity: Severity::Error,
        problem: format!("this CPU has {seen}, but CPU {} has {expected}", first.cpus[0]),
        consequence: "Linux asks only the boot CPU, and uses its depth and buffer size on all of them",
        mend: format!("give it the leaves 7, 0xd and 0x1c of CPU {}", first.cpus[0]),
    })
}
