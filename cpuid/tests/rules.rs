//! Each rule catches its own mutation of a good table.

use fastrand::Rng;
use perfvisor_cpuid::Register::{Eax, Ebx, Ecx, Edx};
use perfvisor_cpuid::*;

/// A register and its new value, given the old one and some randomness.
type Edit = (u32, u32, Register, fn(u32, &mut Rng) -> u32);

const MUTATIONS: &[(&str, &[Edit])] = &[
    ("lbr-vendor", &[(0, 0, Ebx, |old, rng| old ^ rng.u32(1..))]),
    ("lbr-leaf-in-range", &[(0, 0, Eax, |_, rng| rng.u32(0xD..0x1C))]),
    ("lbr-depth-listed", &[(0x1C, 0, Eax, |old, _| old & !0xFF)]),
    ("lbr-depth-limit", &[(0x1C, 0, Eax, |old, _| old | 0x80), (0xD, 15, Eax, |_, _| 1576)]),
    ("lbr-xsave-size", &[(0xD, 15, Eax, |old, rng| old + rng.u32(1..4096))]),
    ("lbr-xsave-size", &[(0xD, 15, Eax, |old, rng| rng.u32(1..old))]),
    ("lbr-xsave-described", &[(0xD, 15, Eax, |_, _| 0)]),
    ("lbr-xss-bit", &[(0xD, 1, Ecx, |_, _| 0)]),
    ("lbr-xss-needs-lbr", &[(7, 0, Edx, |old, _| old & !(1 << 19))]),
    ("lbr-xss-needs-xsaves", &[(0xD, 1, Eax, |old, _| old & !8)]),
    ("lbr-supervisor-state", &[(0xD, 15, Ecx, |_, _| 0)]),
    (
        "fixed-counters",
        &[(0xA, 0, Eax, |old, rng| old & !0xFF | rng.u32(2..=4)), (0xA, 0, Edx, |_, _| 0)],
    ),
    ("lbr-needs-perfmon", &[(0xA, 0, Eax, |old, _| old & !0xFF)]),
    ("lbr-needs-perfmon", &[(0xA, 0, Eax, |old, _| old & !0xFF00 | 0x100)]),
    ("lbr-filters", &[(0x1C, 0, Ebx, |_, rng| rng.u32(0..7))]),
];

fn edited(table: &CpuidTable, at: Location, value: u32) -> CpuidTable {
    let mut edited = CpuidTable::default();
    for mut entry in table.entries(&Live::at_reset(0)) {
        let subleaf = entry.subleaf.unwrap_or(0);
        if (entry.leaf, subleaf) == (at.leaf, at.subleaf) {
            entry.registers[at.register] = value;
        }
        edited.insert(entry.leaf, subleaf, entry.registers).unwrap();
    }
    edited
}

#[test]
fn each_rule_catches_its_own_mutation() {
    let mut rng = Rng::with_seed(1);
    for &(rule, edits) in MUTATIONS.iter().cycle().take(20 * MUTATIONS.len()) {
        let pmu = format!("lbr,depth={}", 8 * rng.u8(1..=4)).parse().unwrap();
        let features = [Features::all(), Features::baseline()][rng.usize(..2)];
        let mut table = CpuModel::new(pmu, 1, 2_000_000, features).table().unwrap();
        for &(leaf, subleaf, register, change) in edits {
            let old = table.get(leaf, subleaf).unwrap()[register];
            table = edited(&table, Location { leaf, subleaf, register }, change(old, &mut rng));
        }
        let report = Processor::from_table(&table).check();
        let broken: Vec<_> = report.findings.iter().map(|finding| finding.rule).collect();
        assert_eq!(broken, [rule]);
        assert_eq!(
            report.verdict == Verdict::Inconsistent,
            report.findings[0].severity == Severity::Error
        );
    }
}
