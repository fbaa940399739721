//! Checks branch stacks against the machine code of the program that was recorded.

use std::collections::BTreeSet;
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic};
use object::{Object, ObjectSegment, ObjectSymbol, SymbolKind};

use super::{BranchRecord, BranchType, PerfData};

/// How much of a perf.data file lay in the program, and so was checked.
#[derive(Clone, Debug, Default)]
pub struct Checked {
    /// Records whose source was decoded.
    pub branches: usize,
    /// Straight runs from one record's target to the next one's source.
    pub runs: usize,
    /// The types of those records, by the disassembly.
    pub types: BTreeSet<BranchType>,
}

/// An ELF file. Code in it is known by its offset in the file, wherever it was loaded.
pub struct Program {
    path: PathBuf,
    bytes: Vec<u8>,
    functions: Vec<(Range<u64>, String)>,
}

impl Program {
    /// Reads the file. A recording refers to it by its file name, from whichever folder.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref().canonicalize()?;
        let bytes = fs::read(&path)?;
        let file = object::File::parse(&*bytes)?;
        let offset = |address: u64| {
            let segment = file
                .segments()
                .find(|s| (s.address()..s.address() + s.size()).contains(&address))?;
            Some(address - segment.address() + segment.file_range().0)
        };
        let functions = (file.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text))
            .filter_map(|symbol| {
                let start = offset(symbol.address())?;
                Some((start..start + symbol.size(), symbol.name().ok()?.to_owned()))
            })
            .collect();
        Ok(Self { path, bytes, functions })
    }

    /// The function of this program that a process has at `address`.
    pub fn function(&self, data: &PerfData, pid: u32, address: u64) -> Option<&str> {
        let offset = self.offset(data, pid, address)?;
        self.functions.iter().find(|(range, _)| range.contains(&offset)).map(|(_, name)| &**name)
    }

    /// Checks every record that starts in this program, from a recording with no type filter:
    ///
    /// - its source is a branch, of the reported type if there is one;
    /// - if that branch is direct, the record's target is its target;
    /// - straight-line code leads to it from the target of the record before.
    pub fn check_branches(&self, data: &PerfData) -> Result<Checked> {
        let mut checked = Checked::default();
        for (index, sample) in data.samples.iter().enumerate() {
            let offset = |address| self.offset(data, sample.pid, address);
            for (depth, record) in sample.branches.iter().enumerate() {
                let Some(from) = offset(record.from) else { continue };
                let place =
                    || format!("sample {index}, record {depth}, at offset {from:#x}: {record:x?}");
                // An interrupt or a fault can leave any instruction for the kernel.
                if (record.to as i64) >= 0 {
                    checked.types.insert(self.check_record(from, record).with_context(place)?);
                    checked.branches += 1;
                }
                if let Some(older) = sample.branches.get(depth + 1) {
                    let start =
                        offset(older.to).context("the run before it starts in another file");
                    start.and_then(|start| self.check_run(start, from)).with_context(place)?;
                    checked.runs += 1;
                }
            }
        }
        Ok(checked)
    }

    fn check_record(&self, from: u64, record: &BranchRecord) -> Result<BranchType> {
        let instruction = self.decode(from, record.from)?;
        let kind =
            branch_type(&instruction).with_context(|| format!("`{instruction}` is no branch"))?;
        ensure!(
            [kind, BranchType::Unknown].contains(&record.kind),
            "`{instruction}` has another type"
        );
        if matches!(kind, BranchType::Conditional | BranchType::Jump | BranchType::Call) {
            ensure!(
                instruction.near_branch_target() == record.to,
                "`{instruction}` has another target"
            );
        }
        Ok(kind)
    }

    fn check_run(&self, start: u64, end: u64) -> Result<()> {
        let mut at = start;
        while at < end {
            let instruction = self.decode(at, at)?;
            match branch_type(&instruction) {
                None | Some(BranchType::Conditional) => at = instruction.next_ip(),
                Some(_) => bail!("`{instruction}` at offset {at:#x} was not recorded before it"),
            }
        }
        ensure!(at == end, "the run from offset {start:#x} does not lead to it");
        Ok(())
    }

    fn offset(&self, data: &PerfData, pid: u32, address: u64) -> Option<u64> {
        let (path, offset) = data.locate(pid, address)?;
        (path.file_name() == self.path.file_name()).then_some(offset)
    }

    fn decode(&self, offset: u64, ip: u64) -> Result<Instruction> {
        let code = self.bytes.get(offset as usize..).unwrap_or_default();
        let instruction = Decoder::with_ip(64, code, ip, DecoderOptions::NONE).decode();
        ensure!(!instruction.is_invalid(), "there is no instruction at offset {offset:#x}");
        Ok(instruction)
    }
}

/// The type of a branch that stays in user space. A call to the next instruction is none.
fn branch_type(instruction: &Instruction) -> Option<BranchType> {
    match instruction.flow_control() {
        _ if instruction.mnemonic() == Mnemonic::Syscall => None,
        FlowControl::Call if instruction.near_branch_target() == instruction.next_ip() => None,
        FlowControl::ConditionalBranch => Some(BranchType::Conditional),
        FlowControl::UnconditionalBranch => Some(BranchType::Jump),
        FlowControl::IndirectBranch => Some(BranchType::IndirectJump),
        FlowControl::Call => Some(BranchType::Call),
        FlowControl::IndirectCall => Some(BranchType::IndirectCall),
        FlowControl::Return => Some(BranchType::Return),
        _ => None,
    }
}
