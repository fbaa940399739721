//! The counters through their MSRs, and batches against a cycle-by-cycle reference.

use fastrand::Rng;
use perfvisor_vpmu::Ring::{Kernel, User};
use perfvisor_vpmu::msr::*;
use perfvisor_vpmu::*;

const USR: u64 = 1 << 16;
const OS: u64 = 1 << 17;
const EDGE: u64 = 1 << 18;
const INT: u64 = 1 << 20;
const EN: u64 = 1 << 22;
const INV: u64 = 1 << 23;
const LIMIT: u64 = 1 << 48;
/// In the order of the fields of `Events`.
const ENCODINGS: [u64; 6] = [0x003C, 0x013C, 0x00C0, 0x00C4, 0x20C4, 0x11C4];

fn pmu(model: &str, writes: &[(u32, u64)]) -> Vpmu {
    let mut pmu = Vpmu::new(&model.parse().unwrap());
    writes.iter().for_each(|&(msr, value)| pmu.write_msr(msr, value).unwrap());
    pmu
}

fn events(counts: [u64; 6]) -> Events {
    let [cycles, reference_cycles, instructions, branches, taken_branches, conditional_branches] =
        counts;
    Events {
        cycles,
        reference_cycles,
        instructions,
        branches,
        taken_branches,
        conditional_branches,
    }
}

fn fields(e: Events) -> [u64; 6] {
    [
        e.cycles,
        e.reference_cycles,
        e.instructions,
        e.branches,
        e.taken_branches,
        e.conditional_branches,
    ]
}

fn writable_bits(pmu: &mut Vpmu, msr: u32) -> u64 {
    (0..64).filter(|bit| pmu.write_msr(msr, 1 << bit).is_ok()).fold(0, |mask, bit| mask | 1 << bit)
}

#[test]
fn reserved_bits_and_read_only_msrs_fault() {
    let mut pmu = pmu("lbr", &[]);
    for (msr, bits) in [
        (IA32_PERFEVTSEL0 + 7, 0xFFFF_FFFF),
        (IA32_A_PMC0, LIMIT - 1),
        (IA32_FIXED_CTR0 + 2, LIMIT - 1),
        (IA32_FIXED_CTR0 + 3, 0),
        (IA32_FIXED_CTR_CTRL, 0xFFF),
        (IA32_PERF_GLOBAL_CTRL, 0x7_0000_00FF),
        (IA32_PERF_GLOBAL_STATUS_RESET, 0xEC00_0007_0000_00FF),
        (IA32_PERF_GLOBAL_STATUS, 0),
        (IA32_PERF_GLOBAL_INUSE, 0),
        (IA32_PERF_CAPABILITIES, 0),
        (IA32_DEBUGCTL, 0x1803),
        (IA32_XSS, 0x8000),
    ] {
        assert_eq!(writable_bits(&mut pmu, msr), bits, "MSR {msr:#x}");
    }
    pmu.write_msr(IA32_DEBUGCTL, 1).unwrap();
    assert_eq!(pmu.read_msr(IA32_DEBUGCTL), Ok(0));
}

#[test]
fn a_model_has_only_its_own_msrs() {
    let readable = |model| {
        let pmu = pmu(model, &[]);
        pmu.msr_ranges().flatten().filter(|&msr| pmu.read_msr(msr).is_ok()).collect::<Vec<_>>()
    };
    assert_eq!(readable("off"), [IA32_DEBUGCTL, IA32_XSS]);
    assert_eq!(readable("lbr").len() - readable("counters").len(), 2 + 3 + 3 * 32);
    let extra = readable("lbr,model=sapphirerapids")
        .into_iter()
        .filter(|msr| !readable("lbr").contains(msr));
    assert_eq!(extra.collect::<Vec<_>>(), [0x1A6, 0x1A7, 0x3F6, 0x3F7]);
    assert_eq!(pmu("lbr", &[]).read_msr(IA32_PERF_CAPABILITIES), Ok(0x203F));
    assert_eq!(pmu("counters", &[]).read_msr(IA32_PERF_CAPABILITIES), Ok(0x2000));
    assert_eq!(writable_bits(&mut pmu("lbr,xsave=off", &[]), IA32_XSS), 0);
}

#[test]
fn the_filter_ranges_are_the_handled_msrs() {
    let pmu = pmu("lbr", &[]);
    assert!(pmu.msr_ranges().flatten().eq((0..0x2000).filter(|&msr| pmu.handles_msr(msr))));
}

#[test]
fn legacy_writes_sign_extend_and_rdpmc_reads_both_kinds() {
    let pmu = pmu(
        "counters",
        &[(IA32_PMC0, 0x12_8000_0000), (IA32_A_PMC0 + 1, 0x12_8000_0000), (IA32_FIXED_CTR0 + 2, 5)],
    );
    assert_eq!(
        [0, 1, 1 << 30 | 2].map(|ecx| pmu.rdpmc(ecx).unwrap()),
        [0xFFFF_8000_0000, 0x12_8000_0000, 5]
    );
    for absent in [8, 64, 1 << 30 | 3, 1 << 29, 1 << 31] {
        assert_eq!(pmu.rdpmc(absent), Err(GeneralProtection));
    }
}

#[test]
fn fixed_counters_need_their_global_bit_and_their_ring() {
    let mut pmu = pmu("counters", &[(IA32_FIXED_CTR_CTRL, 0x321)]);
    let batch = events([10, 20, 30, 0, 0, 0]);
    assert!(!pmu.is_counting() && !pmu.retire(User, &batch));
    pmu.write_msr(IA32_PERF_GLOBAL_CTRL, 7 << 32).unwrap();
    assert!(!pmu.retire(User, &batch) && !pmu.retire(Kernel, &batch));
    assert_eq!([0, 1, 2].map(|n| pmu.rdpmc(1 << 30 | n).unwrap()), [30, 10, 40]);
    assert_eq!(pmu.read_msr(IA32_PERF_GLOBAL_INUSE), Ok(7 << 32));
}

#[test]
fn an_overflow_without_the_interrupt_bit_sets_only_the_status() {
    let mut pmu =
        pmu("counters", &[(IA32_PERFEVTSEL0 + 1, EN | USR | 0xC0), (IA32_A_PMC0 + 1, LIMIT - 2)]);
    assert_eq!(pmu.headroom(User), Events::UNLIMITED);
    assert!(!pmu.retire(User, &events([3; 6])));
    assert_eq!((pmu.rdpmc(1), pmu.read_msr(IA32_PERF_GLOBAL_STATUS)), (Ok(1), Ok(2)));
}

#[test]
fn a_pmi_can_freeze_the_counters() {
    let select = EN | USR | INT | 0xC0;
    let mut pmu = pmu(
        "counters",
        &[(IA32_DEBUGCTL, 1 << 12), (IA32_PERFEVTSEL0, select), (IA32_PMC0, u64::MAX)],
    );
    assert!(pmu.retire(User, &events([1; 6])) && !pmu.retire(User, &events([5; 6])));
    assert_eq!((pmu.rdpmc(0), pmu.read_msr(IA32_PERF_GLOBAL_STATUS)), (Ok(0), Ok(1 << 59 | 1)));
    pmu.write_msr(IA32_PERF_GLOBAL_STATUS_RESET, 1 << 59).unwrap();
    assert!(!pmu.retire(User, &events([5; 6])));
    assert_eq!((pmu.rdpmc(0), pmu.statistics().pmis), (Ok(5), 1));
}

#[test]
fn an_event_that_cannot_be_measured_counts_nothing() {
    for select in [0x412E, 0x00C5, 1 << 24 | INV | 0x00C5] {
        let mut pmu = pmu("counters", &[(IA32_PERFEVTSEL0, EN | USR | OS | select)]);
        assert!(!pmu.is_counting() && !pmu.retire(User, &events([9; 6])));
        assert_eq!(pmu.rdpmc(0), Ok(0));
    }
}

#[test]
fn a_hand_over_policy_can_tell_what_a_clock_could_count() {
    let mut pmu = pmu("lbr", &[(IA32_PERFEVTSEL0, EN | USR | 0x3C), (IA32_PMC0, -500_i64 as u64)]);
    assert!(pmu.is_counting() && pmu.counts_only_cycles() && !pmu.is_globally_disabled());
    assert_eq!(pmu.cycles_until_pmi(), None);
    pmu.write_msr(IA32_PERFEVTSEL0, EN | OS | INT | 0x13C).unwrap();
    assert_eq!(pmu.cycles_until_pmi(), Some(500));
    for select in [0xC0, EDGE | 0x3C] {
        pmu.write_msr(IA32_PERFEVTSEL0 + 1, EN | USR | select).unwrap();
        assert!(!pmu.counts_only_cycles());
    }
    pmu.write_msr(IA32_PERF_GLOBAL_CTRL, 0).unwrap();
    assert!(!pmu.is_counting() && pmu.is_globally_disabled() && pmu.cycles_until_pmi().is_none());
}

/// A general counter as the manual describes it, one cycle at a time.
struct Reference {
    event: usize,
    select: u64,
    value: u64,
    asserted: bool,
}

impl Reference {
    /// Tells whether the cycle raises a PMI.
    fn cycle(&mut self, ring: Ring, occurred: &[u64; 6]) -> bool {
        let count = occurred[self.event];
        let condition = match self.select >> 24 {
            0 => count != 0,
            threshold => (count >= threshold) != (self.select & INV != 0),
        };
        let asserted = condition && self.select & if ring == User { USR } else { OS } != 0;
        let counts = asserted && !(self.select & EDGE != 0 && self.asserted);
        self.asserted = asserted;
        self.value = (self.value + u64::from(counts)) % LIMIT;
        counts && self.value == 0 && self.select & INT != 0
    }
}

/// Batches as long as the headroom allows give the same counts, and PMIs on the same instructions.
#[test]
fn batches_match_the_reference_with_any_cmask_inv_and_edge() {
    let mut rng = Rng::with_seed(1);
    let mut pmis = 0;
    for _ in 0..2000 {
        let mut pmu = pmu("counters", &[]);
        let mut references = Vec::new();
        for n in 0..rng.u32(1..4) {
            let event = rng.usize(..6);
            let flags = rng.u64(..) & (USR | OS | EDGE | INT | INV) | rng.u64(..3) << 24;
            let (select, value) = (EN | flags | ENCODINGS[event], LIMIT - rng.u64(1..60));
            pmu.write_msr(IA32_PERFEVTSEL0 + n, select).unwrap();
            pmu.write_msr(IA32_A_PMC0 + n, value).unwrap();
            references.push(Reference { event, select, value, asserted: false });
        }
        for _ in 0..40 {
            let ring = Ring::from_cpl(rng.u8(..2));
            let headroom = fields(pmu.headroom(ring));
            let (mut batch, mut expected) = ([0; 6], false);
            for _ in 0..rng.usize(1..20) {
                assert!(!expected, "the headroom let a batch run past a PMI");
                let branch = [[0, 0, 0], [1, 1, 0], [1, 1, 1], [1, 0, 1]][rng.usize(..4)];
                let occurred = [1, 1, 1, branch[0], branch[1], branch[2]];
                references
                    .iter_mut()
                    .for_each(|reference| expected |= reference.cycle(ring, &occurred));
                batch.iter_mut().zip(occurred).for_each(|(total, count)| *total += count);
                if batch.iter().zip(headroom).any(|(&count, limit)| count >= limit) {
                    break;
                }
            }
            assert_eq!(pmu.retire(ring, &events(batch)), expected);
            pmis += usize::from(expected);
            for (n, reference) in (0..).zip(&references) {
                assert_eq!(pmu.rdpmc(n), Ok(reference.value), "select {:#x}", reference.select);
            }
        }
    }
    assert!(pmis > 300, "only {pmis} PMIs were tried");
}

#[test]
fn no_access_panics_and_a_fault_changes_nothing() {
    let mut rng = Rng::with_seed(2);
    for model in ["off", "counters", "lbr", "lbr,depth=24,xsave=off"] {
        let mut pmu = pmu(model, &[]);
        let ranges: Vec<_> = pmu.msr_ranges().collect();
        for _ in 0..20_000 {
            let range = &ranges[rng.usize(..ranges.len())];
            let msr = rng.u32(range.start - 1..=range.end);
            let before = pmu.clone();
            if pmu.write_msr(msr, rng.u64(..) >> rng.u32(..64)).is_err() {
                assert_eq!(pmu, before, "MSR {msr:#x}");
            }
            let _ = (pmu.read_msr(msr), pmu.rdpmc(rng.u32(..)));
            let _ = pmu.retire(User, &events([(); 6].map(|()| rng.u64(..) >> rng.u32(..64))));
            assert!(fields(pmu.headroom(Kernel)).iter().all(|&limit| limit >= 1));
        }
    }
}
