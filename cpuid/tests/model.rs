//! The tables that models yield, and the spelling of a PMU model.

use fastrand::Rng;
use perfvisor_cpuid::*;

fn table(pmu: &str, features: Features) -> CpuidTable {
    CpuModel::new(pmu.parse().unwrap(), 3, 2_500_000, features).table().unwrap()
}

fn leaf(table: &CpuidTable, leaf: u32, subleaf: u32) -> [u32; 4] {
    let Registers { eax, ebx, ecx, edx } = table.query(leaf, subleaf, &Live::at_reset(0));
    [eax, ebx, ecx, edx]
}

#[test]
fn the_pmu_leaves_are_pinned() {
    let table = table("lbr", Features::all());
    assert_eq!(leaf(&table, 0x7, 0)[3], 0x2008_4000);
    assert_eq!(leaf(&table, 0xA, 0), [0x0730_0805, 0x58, 7, 0x8603]);
    assert_eq!(leaf(&table, 0xD, 0), [7, 576, 832, 0]);
    assert_eq!(leaf(&table, 0xD, 1), [0xA, 576, 0x8000, 0]);
    assert_eq!(leaf(&table, 0xD, 15), [808, 0, 1, 0]);
    assert_eq!(leaf(&table, 0x1C, 0), [0xC000_000B, 7, 4, 0]);
}

#[test]
fn each_depth_has_its_mask_and_size() {
    for (depth, mask, size) in [(8, 0x1, 232), (16, 0x3, 424), (24, 0x7, 616), (32, 0xB, 808)] {
        let table = table(&format!("lbr,depth={depth}"), Features::baseline());
        assert_eq!((leaf(&table, 0x1C, 0)[0] & 0xFF, leaf(&table, 0xD, 15)[0]), (mask, size));
    }
}

#[test]
fn without_xsave_support_the_lbrs_stay_and_their_component_goes() {
    let no_xsaves = Features::all().without(Feature::Xsaves);
    assert!(!CpuModel::new("lbr".parse().unwrap(), 1, 1_000_000, no_xsaves).pmu().has_lbr_xsave());
    for table in [table("lbr,xsave=off", Features::all()), table("lbr", no_xsaves)] {
        assert_eq!((leaf(&table, 0xD, 1)[2], leaf(&table, 0xD, 15)), (0, [0; 4]));
        assert_eq!(leaf(&table, 0x1C, 0)[0] & 0xFF, 0xB);
    }
}

#[test]
fn a_guest_without_a_pmu_sees_no_trace_of_one() {
    let table = table("off", Features::all());
    assert_eq!(leaf(&table, 0xA, 0), [0; 4]);
    assert_eq!(leaf(&table, 0x1, 0)[2] & 1 << 15, 0);
    assert_eq!(leaf(&table, 0x7, 0)[3] & 1 << 19, 0);
}

#[test]
fn some_fields_follow_the_vcpu() {
    let table = table("lbr", Features::all());
    let live = Live { apic_id: 2, osxsave: true, xcr0: 7, xss: 0 };
    assert_eq!(table.query(1, 9, &live).ebx >> 24, 2);
    assert_ne!(table.query(1, 0, &live).ecx & 1 << 27, 0);
    assert_eq!(table.query(0xB, 1, &live), Registers { eax: 2, ebx: 3, ecx: 0x201, edx: 2 });
    assert_eq!(table.query(0xB, 7, &live), Registers { eax: 0, ebx: 0, ecx: 7, edx: 2 });
    assert_eq!(table.query(0xD, 0, &live).ebx, 832);
    assert_eq!(table.query(0xD, 1, &live).ebx, 832);
    assert_eq!(table.query(0xD, 1, &Live { xss: 1 << 15, ..live }).ebx, 832 + 808);
}

#[test]
fn a_leaf_out_of_range_answers_as_the_highest_basic_one() {
    let (counters, lbr) = (table("counters", Features::all()), table("lbr", Features::all()));
    for beyond in [0x1E, 0x4000_0100, 0x8000_0009, 0x8086_0000, 0xC000_0000, u32::MAX] {
        assert_eq!(leaf(&counters, beyond, 0), [2500, 2500, 100, 0]);
        // `cpuid` would list leaves from 0x80860000 up to a large EAX.
        assert_eq!(leaf(&lbr, beyond, 0), [0; 4]);
    }
    assert_eq!(leaf(&counters, 0x14, 0), [0; 4]);
}

#[test]
fn a_feature_takes_its_dependents_with_it() {
    let features = Features::all().without(Feature::Xsave);
    for gone in [Feature::Avx, Feature::Avx2, Feature::Fma, Feature::Xsavec, Feature::Xsaves] {
        assert!(!features.has(gone), "{gone}");
    }
    assert!(features.has(Feature::Bmi2));
}

#[test]
fn a_table_refuses_a_conflicting_leaf() {
    let mut table = CpuidTable::default();
    let (one, two) = (Registers { eax: 1, ..Registers::default() }, Registers::default());
    assert!(
        table.insert(7, 0, one).is_ok()
            && table.insert(7, 0, one).is_ok()
            && table.insert(7, 1, two).is_ok()
    );
    assert!(table.insert(7, 0, two).is_err());
    assert_eq!(table.get(7, 0), Some(one));
}

#[test]
fn impossible_models_are_refused() {
    let table =
        |vcpus, khz| CpuModel::new(PmuModel::default(), vcpus, khz, Features::all()).table();
    assert_eq!(table(0, 1_000_000), Err(ModelError::Vcpus(0)));
    assert_eq!(table(256, 1_000_000), Err(ModelError::Vcpus(256)));
    assert_eq!(table(1, 0), Err(ModelError::TscRate(0)));
}

#[test]
fn a_bad_spelling_names_the_cause() {
    for (text, cause) in [
        ("", "use off, counters or lbr"),
        ("LBR", "\"LBR\" is not a kind"),
        ("lbr,depth=12", "depth cannot be \"12\"; use 8, 16, 24 or 32"),
        ("lbr,depth", "depth cannot be \"\""),
        ("lbr,xsave=yes", "use on or off"),
        ("lbr,deep=8", "no option \"deep\""),
        ("lbr,depth=8,depth=16", "depth is given twice"),
        ("counters,depth=8", "depth does not apply"),
        ("off,model=generic", "model does not apply"),
        ("lbr,model=skylake", "use generic or sapphirerapids"),
    ] {
        let message = text.parse::<PmuModel>().unwrap_err().to_string();
        assert!(message.contains(cause), "{text}: {message}");
    }
}

#[test]
fn every_valid_model_gives_a_table_that_passes() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..300 {
        let lbr =
            format!("lbr,depth={},xsave={}", 8 * rng.u8(1..=4), ["on", "off"][rng.usize(..2)]);
        let pmu: PmuModel = ["off", "counters", "counters,model=sapphirerapids", &lbr, &lbr]
            [rng.usize(..5)]
        .parse()
        .unwrap();
        assert_eq!(pmu.to_string().parse(), Ok(pmu));
        let features = Features::all()
            .iter()
            .filter(|_| rng.u8(..8) == 0)
            .fold(Features::all(), Features::without);
        let tsc_khz = rng.u32(800_000..6_000_000);
        let model = CpuModel::new(pmu, rng.u32(1..=MAX_VCPUS), tsc_khz, features);
        let table = model.table().unwrap();

        let report = Processor::from_table(&table).check();
        let expected = if pmu.has_lbr() { Verdict::Consistent } else { Verdict::NoArchLbr };
        assert_eq!((report.verdict, report.findings), (expected, vec![]), "{model:?}");
        let query = |leaf, subleaf| table.query(leaf, subleaf, &Live::at_reset(0));
        assert_eq!(Features::all().supported_by(query), features);

        // As Linux works it out, in 32 bits.
        let [denominator, numerator, crystal_hz, _] = leaf(&table, 0x15, 0);
        let guest_khz = (crystal_hz / 1000).checked_mul(numerator).unwrap() / denominator;
        assert!(guest_khz.abs_diff(tsc_khz) < tsc_khz / 8000, "{guest_khz} for {tsc_khz}");
    }
}
