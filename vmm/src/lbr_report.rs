//! A vCPU's LBR stack as text, for a debugger or a crash report.

use vpmu::{BranchKind, LbrEntry, Vpmu};

/// The place of the branch's type in IA32_LBR_x_INFO.
const TYPE_SHIFT: u32 = 56;
const TYPES: [(BranchKind, &str); 6] = [
    (BranchKind::Conditional, "conditional"),
    (BranchKind::IndirectJump, "indirect jump"),
    (BranchKind::RelativeJump, "jump"),
    (BranchKind::IndirectCall, "indirect call"),
    (BranchKind::RelativeCall, "call"),
    (BranchKind::Return, "return"),
];

/// A line for each record, newest first, each after a newline.
pub fn records(pmu: &Vpmu) -> String {
    let entries = pmu.lbr().entries().enumerate();
    let lines = entries.filter(|(_, entry)| *entry != LbrEntry::default()).map(|(index, entry)| {
        let kind = TYPES.iter().find(|(kind, _)| *kind as u64 == entry.info >> TYPE_SHIFT & 0xF);
        let kind = kind.map_or("other", |(_, name)| name);
        format!("\n{index:4}  {:#018x} -> {:#018x}  {kind}", entry.from, entry.to)
    });
    lines.collect()
}

/// What to add to the report of a crash: the branches that led to it, if they were being recorded.
pub fn before_crash(pmu: &Vpmu) -> String {
    match records(pmu) {
        records if records.is_empty() || !pmu.is_recording() => String::new(),
        records => format!("; its last recorded branches, newest first:{records}"),
    }
}
