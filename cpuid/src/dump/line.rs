//! What one line of a dump says.
//!
//! A line is matched by its words, wherever they start, so a log's prefix needs no syntax of its own.

use super::Format;
use crate::component::KNOWN;
use crate::processor::Complaint;
use crate::{Registers, leaf};

pub enum Line {
    /// A leaf. Its registers are `None` if the line is cut short or damaged.
    Leaf {
        format: Format,
        leaf: u32,
        subleaf: Option<u32>,
        registers: Option<Registers>,
    },
    /// kcpuid's heading for the subleaves of a leaf.
    Subleaves(u32),
    /// One of those subleaves.
    Subleaf(u32, Option<Registers>),
    /// A heading that numbers the processor below it.
    Heading(u32),
    /// A heading that names the Xen policy below it.
    Policy(String),
    Complaint(Complaint),
    /// A line of what `cpuid` prints without `-r`.
    Decoded,
    /// A mark that lines were left out.
    Omission,
    Other,
}

pub fn classify(line: &str) -> Line {
    let line = line.to_ascii_lowercase();
    let words: Vec<_> =
        line.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let mut tails = (0..words.len()).map(|start| &words[start..]);
    if let Some(found) = tails.clone().find_map(|words| leaf(&line, words)) {
        found
    } else if let Some(complaint) = tails.clone().find_map(|words| complaint(&line, words)) {
        Line::Complaint(complaint)
    } else if ["(1/eax)", "(7/ebx)", "(0xd/0)"].iter().any(|mark| line.contains(mark)) {
        Line::Decoded
    } else if let Some(name) = tails.clone().find_map(policy) {
        Line::Policy(name)
    } else if let Some(["cpu", number, ..]) = tails.rfind(|words| matches!(words, ["cpu", _, ..])) {
        number.parse().map_or(Line::Other, Line::Heading)
    } else if line.contains("...") || line.contains('…') || words.contains(&"snip") {
        Line::Omission
    } else {
        Line::Other
    }
}

fn leaf(line: &str, words: &[&str]) -> Option<Line> {
    /// Xen's subleaf for a leaf that has none.
    const NO_SUBLEAF: u32 = u32::MAX;
    let row = |format, leaf, subleaf, registers| Line::Leaf { format, leaf, subleaf, registers };
    // Only kcpuid puts commas between the registers.
    let has_commas = || line.split_once("eax=").is_some_and(|(_, rest)| rest.contains(','));
    Some(match *words {
        ["cpuid", "0d", subleaf, "eax", ref rest @ ..] => {
            row(Format::LinuxLog, leaf::XSAVE, Some(hex(subleaf)?), named_registers(rest))
        }
        ["basic", "cpuid", leaf, ref rest @ ..] if line.contains("]=") => {
            row(Format::Libcpuid, leaf.parse().ok()?, Some(0), registers(rest))
        }
        ["cpuid", leaf, ref rest @ ..] if rest.first().is_some_and(|eax| full(eax).is_some()) => {
            let label = rest.windows(2).find(|pair| pair[0] == "sl").and_then(|pair| hex(pair[1]));
            row(Format::Aida64, full(leaf)?, label, registers(rest))
        }
        [leaf, "subleafs", ..] => Line::Subleaves(prefixed(leaf)?),
        [leaf, subleaf, "eax", ref rest @ ..] if let Some(leaf) = prefixed(leaf) => {
            row(Format::CpuidRaw, leaf, Some(hex(subleaf)?), named_registers(rest))
        }
        [leaf, "eax", ref rest @ ..] if let Some(leaf) = prefixed(leaf) => {
            let format = if has_commas() { Format::Kcpuid } else { Format::CpuidRaw };
            row(format, leaf, None, named_registers(rest))
        }
        [subleaf, "eax", ref rest @ ..] if has_commas() => {
            Line::Subleaf(subleaf.parse().ok()?, named_registers(rest))
        }
        [leaf, subleaf, ref rest @ ..]
            if let (Some(number), Some(index)) = (full(leaf), full(subleaf))
                && line.contains("->")
                && line.contains(&format!("{leaf}:{subleaf}")) =>
        {
            row(Format::Xen, number, Some(index).filter(|&n| n != NO_SUBLEAF), registers(rest))
        }
        _ => return None,
    })
}

/// The messages of Linux's XSAVE set-up, from 4.x on.
fn complaint(line: &str, words: &[&str]) -> Option<Complaint> {
    Some(match *words {
        ["consistency", "problem", "size", sum, "kernel", "size", claimed, ..] => {
            Complaint::Total { sum: sum.parse().ok()?, claimed: claimed.parse().ok()? }
        }
        ["consistency", "problem", "dumping", "leaves", ..] => Complaint::Unnumbered,
        ["struct", "is", _, "bytes", "cpu", "state", size, "bytes", ..]
        | ["calculated", "size", "is", _, "bytes", "cpu", "state", size, "bytes", ..] => {
            let line = line.replace(char::is_whitespace, " ");
            let known = KNOWN.iter().find(|known| {
                let [name, old_name] = known.log_names;
                line.contains(&format!("[{name}]:")) || line.contains(&format!("{old_name}:"))
            });
            Complaint::Structure { index: known?.index, size: size.parse().ok()? }
        }
        ["misordered", "xstate", "at", ..] => Complaint::Order,
        ["consistency", "problem", "got" | "no", "supervisor" | "structure", ..]
        | ["struct", "is", _, "bytes", "cpu", "xtile", ..]
        | ["fp", "sse", "not", "present", "amongst", ..] => Complaint::Other,
        _ => return None,
    })
}

fn policy(words: &[&str]) -> Option<String> {
    let name = |word: &str| match word {
        "pv" | "hvm" => word.to_ascii_uppercase(),
        _ => word[..1].to_ascii_uppercase() + &word[1..],
    };
    match *words {
        [kind @ ("raw" | "host" | "pv" | "hvm"), "policy", _, "leaves", ..] => Some(name(kind)),
        [kind @ ("pv" | "hvm" | "domain"), which, "policy", _, "leaves", ..] => {
            Some(format!("{} {:.10}", name(kind), name(which)))
        }
        _ => None,
    }
}

/// The words that follow `eax`.
fn named_registers(words: &[&str]) -> Option<Registers> {
    match *words {
        [eax, "ebx", ebx, "ecx", ecx, "edx", edx, ..] => registers(&[eax, ebx, ecx, edx]),
        _ => None,
    }
}

fn registers(words: &[&str]) -> Option<Registers> {
    let &[eax, ebx, ecx, edx] = words.first_chunk()?;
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
