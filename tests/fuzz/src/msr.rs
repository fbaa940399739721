//! The vPMU's MSRs, under any model and any deliberate fault, with a guest that runs in between.

use choices::Rng;
use cpuid::{Fault, PmuModel};
use vpmu::msr::*;
use vpmu::{Branch, BranchKind, Events, LbrImage, LbrStack, Ring, Vpmu};

const MODELS: [&str; 6] =
    ["lbr", "lbr,depth=8", "lbr,depth=24,xsave=off", "lbr,model=sapphirerapids", "counters", "off"];
const RDPMC_FIXED: u32 = 1 << 30;
const EVENT_SELECT_ENABLE: u64 = 1 << 22;
/// Cycles, reference cycles, instructions, and all, taken and conditional branches.
const EVENTS: [u64; 6] = [0x003C, 0x013C, 0x00C0, 0x00C4, 0x20C4, 0x11C4];
const KINDS: [BranchKind; 7] = {
    use BranchKind::*;
    [Conditional, IndirectJump, RelativeJump, IndirectCall, RelativeCall, Return, Other]
};

/// The harness. Returns the PMU as the input left it.
pub fn fuzz(input: &[u8]) -> Vpmu {
    let mut rng = Rng::from_bytes(input);
    let mut pmu = Vpmu::new(&model(&mut rng));
    while rng.has_input() {
        step(&mut rng, &mut pmu);
    }
    check_rdpmc(&pmu, rng.u32(..));
    if pmu.model().has_lbr() {
        let mut core = LbrStack::new(pmu.model());
        LbrImage::new(pmu.lbr_mut()).restore(&mut core).expect("a saved stack can be restored");
        assert_eq!(&core, pmu.lbr());
    }
    pmu
}

pub(crate) fn model(rng: &mut Rng) -> PmuModel {
    let text = match rng.u8(..4) {
        0 => format!("lbr,fault={}", rng.choice(Fault::ALL).unwrap()),
        _ => rng.choice(MODELS).unwrap().to_owned(),
    };
    text.parse().unwrap()
}

/// Does one thing that a guest can do to its PMU.
pub(crate) fn step(rng: &mut Rng, pmu: &mut Vpmu) {
    let counter = rng.u32(..8);
    match rng.u8(..16) {
        0..4 => {
            let range = pmu.msr_ranges().nth(rng.usize(..pmu.msr_ranges().count())).unwrap();
            write(pmu, rng.u32(range.start - 1..=range.end), value(rng));
        }
        4 => write(pmu, rng.u32(..), value(rng)),
        5 | 6 => {
            let (flags, threshold) = (rng.u64(..0x100) << 16, rng.u64(..3) << 24);
            let select = rng.choice(EVENTS).unwrap() | flags | threshold | EVENT_SELECT_ENABLE;
            write(pmu, IA32_PERFEVTSEL0 + counter, select);
        }
        7 => write(pmu, IA32_PMC0 + counter, rng.u64(..64).wrapping_neg()),
        8 => write(pmu, IA32_LBR_CTL, rng.u64(..0x80) << 16 | rng.u64(..0x10)),
        9 => [Vpmu::exception, Vpmu::debug_exception, Vpmu::init][rng.usize(..3)](pmu),
        10 => check_rdpmc(pmu, counter | rng.choice([0, RDPMC_FIXED]).unwrap()),
        11..14 => record(rng, pmu),
        _ => retire(rng, pmu),
    }
}

/// Mostly few bits, since most registers refuse most of them.
fn value(rng: &mut Rng) -> u64 {
    match rng.u8(..5) {
        0 => 1 << rng.u8(..64),
        1 => rng.u64(..9) * 8,
        2 => rng.u64(..0x10) << 32 | rng.u64(..0x100),
        3 => (1 << PmuModel::COUNTER_WIDTH) - rng.u64(..64),
        _ => rng.u64(..) >> rng.u8(..64),
    }
}

fn write(pmu: &mut Vpmu, msr: u32, value: u64) {
    assert_eq!(pmu.handles_msr(msr), pmu.msr_ranges().any(|range| range.contains(&msr)));
    let before = pmu.clone();
    if pmu.write_msr(msr, value).is_err() {
        return assert_eq!(*pmu, before, "a refused write of {value:#x} to {msr:#x} had an effect");
    }
    // What a guest saves it can put back, but for the short writes that sign-extend.
    let read = pmu.read_msr(msr).expect("what can be written can be read");
    if !(IA32_PMC0..IA32_PMC0 + 8).contains(&msr) {
        let mut again = pmu.clone();
        assert_eq!(again.write_msr(msr, read).and(again.read_msr(msr)), Ok(read), "{msr:#x}");
    }
}

fn check_rdpmc(pmu: &Vpmu, ecx: u32) {
    let (first, count) = match ecx & RDPMC_FIXED {
        0 => (IA32_A_PMC0, pmu.model().general_counters()),
        _ => (IA32_FIXED_CTR0, pmu.model().fixed_counters()),
    };
    let index = ecx & !RDPMC_FIXED;
    let expected = ((index as usize) < count).then(|| pmu.read_msr(first + index).unwrap());
    assert_eq!(pmu.rdpmc(ecx).ok(), expected, "RDPMC {ecx:#x}");
    assert!(expected.is_none_or(|value| value >> PmuModel::COUNTER_WIDTH == 0));
}

fn record(rng: &mut Rng, pmu: &mut Vpmu) {
    let [from_ring, to_ring] = [(); 2].map(|()| Ring::from_cpl(rng.u8(..2)));
    let (from, to, kind) = (rng.u16(..).into(), rng.u16(..).into(), rng.choice(KINDS).unwrap());
    let (before, is_recorded) = (pmu.lbr().clone(), pmu.records(to_ring, kind));
    pmu.record(&Branch { from, to, kind, from_ring, to_ring });
    if !is_recorded {
        assert_eq!(pmu.lbr(), &before);
    } else if kind != BranchKind::Return || !pmu.call_stack_mode() {
        assert_eq!(pmu.lbr().entries().next().unwrap().to, to);
        assert!(pmu.lbr().entries().skip(1).eq(before.entries().take(before.depth() - 1)));
    }
}

/// A batch that keeps within the headroom must count as its instructions do one by one.
fn retire(rng: &mut Rng, pmu: &mut Vpmu) {
    let ring = Ring::from_cpl(rng.u8(..2));
    let (headroom, mut stepped) = (numbers(pmu.headroom(ring)), pmu.clone());
    assert!(!headroom.contains(&0));
    let (mut batch, mut interrupts) = ([0; 6], false);
    for _ in 0..rng.u8(1..32) {
        assert!(!interrupts, "a PMI came before the end of the headroom");
        let [branch, taken, conditional] =
            [[0, 0, 0], [1, 1, 0], [1, 1, 1], [1, 0, 1]][rng.usize(..4)];
        let one = [1, 1, 1, branch, taken, conditional];
        interrupts = stepped.retire(ring, &events(one));
        batch = std::array::from_fn(|event| batch[event] + one[event]);
        if batch.iter().zip(headroom).any(|(&count, limit)| count == limit) {
            break;
        }
    }
    assert_eq!(pmu.retire(ring, &events(batch)), interrupts);
    assert_eq!(*pmu, stepped);
}

fn numbers(events: Events) -> [u64; 6] {
    let Events { cycles, reference_cycles, instructions, branches, .. } = events;
    let (taken, conditional) = (events.taken_branches, events.conditional_branches);
    [cycles, reference_cycles, instructions, branches, taken, conditional]
}

fn events(numbers: [u64; 6]) -> Events {
    let [cycles, reference_cycles, instructions, branches, taken_branches, conditional_branches] =
        numbers;
    Events {
        cycles,
        reference_cycles,
        instructions,
        branches,
        taken_branches,
        conditional_branches,
    }
}

#[test]
fn random_guests_break_no_rule() {
    let ends: Vec<_> = choices::inputs(200, 4096).map(|input| fuzz(&input)).collect();
    let with_pmis = ends.iter().filter(|pmu| pmu.statistics().pmis > 0).count();
    let with_records = ends.iter().filter(|pmu| !pmu.lbr().is_initial()).count();
    assert!(with_pmis > 50 && with_records > 50, "{with_pmis} and {with_records}");
}
