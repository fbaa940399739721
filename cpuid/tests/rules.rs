//! Each rule catches its own mutation of a good table, and the value that it offers mends it.

use fastrand::Rng;
use perfvisor_cpuid::Register::{Eax, Ebx, Ecx, Edx};
use perfvisor_cpuid::*;

/// A register and its new value, given the old one and some randomness.
type Edit = (u32, u32, Register, fn(u32, &mut Rng) -> u32);

const MUTATIONS: &[(&str, &[Edit])] = &[
    ("compacted-size", &[(0xD, 1, Ebx, |old, rng| old + rng.u32(1..4096))]),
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

fn model(pmu: &str, features: Features) -> CpuModel {
    CpuModel::new(pmu.parse().unwrap(), 1, 2_000_000, features)
}

fn findings(model: &CpuModel) -> Vec<Finding> {
    Processor::from_table(&model.clone().allow_inconsistent(true).table().unwrap()).check().findings
}

fn rules(model: &CpuModel) -> Vec<&'static str> {
    findings(model).iter().map(|finding| finding.rule).collect()
}

fn with(model: CpuModel, change: &str) -> CpuModel {
    model.with_overrides([change.parse().unwrap()])
}

#[test]
fn each_rule_catches_its_own_mutation_and_mends_it() {
    let mut rng = Rng::with_seed(1);
    for &(rule, edits) in MUTATIONS.iter().cycle().take(10 * MUTATIONS.len()) {
        let features = [Features::all(), Features::baseline()][rng.usize(..2)];
        let mut model = model(&format!("lbr,depth={}", 8 * rng.u8(1..=4)), features);
        let good = model.table().unwrap();
        for &(leaf, subleaf, register, change) in edits {
            let value = change(good.get(leaf, subleaf).unwrap()[register], &mut rng);
            model = with(model, &format!("{leaf}.{subleaf}:{register}={value}"));
        }
        assert_eq!(rules(&model), [rule]);
        let finding = findings(&model).remove(0);
        let refusal = (finding.severity == Severity::Error)
            .then(|| ModelError::Inconsistent(Box::new(finding.clone())));
        assert_eq!(model.table().err(), refusal);

        // One mend may uncover another rule, as a smaller depth does with the size.
        for _ in 0..2 {
            if let Some(finding) = findings(&model).first() {
                model = with(model, finding.mend.strip_prefix("set ").unwrap());
                assert!(!rules(&model).contains(&finding.rule), "{finding}");
            }
        }
        assert_eq!(findings(&model), []);
    }
}

#[test]
fn each_fault_breaks_only_the_rule_that_it_is_about() {
    for &fault in Fault::ALL {
        let expected: &[&str] = match fault {
            Fault::XsaveSizeSmall | Fault::XsaveSizeLarge => &["lbr-xsave-size"],
            Fault::XsaveSizeZero => &["lbr-xsave-described"],
            Fault::XssBitMissing => &["lbr-xss-bit"],
            Fault::NoXsaves => &["lbr-xss-needs-xsaves"],
            Fault::CompactedSizeWrong => &["compacted-size"],
            Fault::LbrBitMissing => &["lbr-xss-needs-lbr"],
            Fault::MaxLeafLow => &["lbr-leaf-in-range"],
            Fault::DepthMaskZero => &["lbr-depth-listed"],
            Fault::Depth64 => &["lbr-depth-limit"],
            Fault::CplFilterOnly
            | Fault::BranchFilterOnly
            | Fault::NoFilters
            | Fault::NoCallStack => &["lbr-filters"],
            Fault::PerfmonVersionZero | Fault::OneCounter => &["lbr-needs-perfmon"],
            Fault::NoFixedCounters => &["fixed-counters"],
            _ => &[],
        };
        let model = model(&format!("lbr,fault={fault}"), Features::all());
        assert_eq!(model.pmu().to_string(), format!("lbr,fault={fault}"));
        assert_eq!(rules(&model), expected, "{fault}");
        assert!(model.table().is_ok(), "{fault}");
    }
}

#[test]
fn a_fault_excuses_only_its_own_inconsistency() {
    let faulty = model("lbr,fault=xsave-size-large", Features::all());
    for change in ["0xd.15:ecx=0", "0xd.15:eax=4000"] {
        assert!(
            matches!(with(faulty.clone(), change).table(), Err(ModelError::Inconsistent(_))),
            "{change}"
        );
    }
}

#[test]
fn an_override_beats_live_fields_and_the_leaf_range() {
    let model = with(with(model("lbr", Features::all()), "0xD.1:EBX=832"), "0x40000010:eax=0X7");
    let (table, live) =
        (model.table().unwrap(), Live { xcr0: 7, xss: 1 << 15, ..Live::at_reset(0) });
    assert_eq!((table.query(0xD, 1, &live).ebx, table.query(0x4000_0010, 0, &live).eax), (832, 7));
}

#[test]
fn a_bad_override_or_fault_names_the_cause() {
    for (text, cause) in [
        ("0xd.15", "write LEAF.SUB:REG=VALUE"),
        ("d.15:eax=1", "\"d\" is not a 32-bit number"),
        ("7.0:eax=0x100000000", "not a 32-bit number"),
        ("7.0:rax=1", "\"rax\" is not a register"),
        ("0x1c.1:eax=1", "leaf 0x1c has no subleaves"),
    ] {
        let message = text.parse::<Override>().unwrap_err().to_string();
        assert!(message.contains(cause), "{text}: {message}");
    }
    for (text, cause) in [
        ("lbr,fault=gremlins", "perfvisor faults"),
        ("counters,fault=depth-64", "fault does not apply"),
        ("lbr,fault=depth-64,depth=8", "cannot go with depth"),
        ("lbr,fault=no-xsaves,xsave=off", "cannot go with xsave=off"),
    ] {
        let message = text.parse::<PmuModel>().unwrap_err().to_string();
        assert!(message.contains(cause), "{text}: {message}");
    }
}
