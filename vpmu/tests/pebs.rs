//! Precise records, in a debug store that is a map.

use std::collections::HashMap;

use cpuid::PmuModel;
use perfvisor_vpmu::{Branch, BranchKind, DebugStore, Events, PebsContext, Ring, Vpmu, msr};

const AREA: u64 = 0x1000;
const BUFFER: u64 = 0x2000;
const PERIOD: u64 = 100;
const WRAP: u64 = 1 << 48;
/// The basic group, the registers and two LBR entries.
const SIZE: u64 = 32 + 144 + 48;

struct Memory(HashMap<u64, u64>);

impl DebugStore for Memory {
    fn read(&mut self, linear: u64) -> Option<u64> {
        self.0.get(&linear).copied()
    }

    fn write(&mut self, linear: u64, value: u64) -> Option<()> {
        self.0.insert(linear, value);
        Some(())
    }
}

fn model() -> PmuModel {
    "lbr".parse().unwrap()
}

#[test]
fn records_fill_the_buffer_and_the_threshold_raises_the_pmi() {
    let mut pmu = Vpmu::new(&model().with_pebs(true));
    let set_up = [
        (msr::IA32_DS_AREA, AREA),
        (msr::MSR_PEBS_DATA_CFG, 1 << 24 | 0b1010),
        (msr::IA32_PEBS_ENABLE, 1 << 1),
        (msr::IA32_LBR_CTL, 0x7F_0005),
        (msr::IA32_A_PMC0 + 1, WRAP - PERIOD),
        (msr::IA32_PERFEVTSEL0 + 1, 1 << 34 | 0x41_00C0),
    ];
    set_up.into_iter().for_each(|(msr, value)| pmu.write_msr(msr, value).unwrap());
    let fields = [
        (0x28, BUFFER),
        (0x30, BUFFER + 3 * SIZE),
        (0x38, BUFFER + 2 * SIZE),
        (0x48, WRAP - PERIOD),
    ];
    let mut memory = Memory(fields.map(|(offset, value)| (AREA + offset, value)).into());
    let (from_ring, to_ring) = (Ring::User, Ring::User);
    pmu.record(&Branch { from: 0x10, to: 0x20, kind: BranchKind::Return, from_ring, to_ring });

    let context =
        PebsContext { eventing_ip: 0x24, tsc: 7, rflags: 2, rip: 0x28, gpr: &[9; 16], xmm: &[] };
    let mut overflow = || {
        assert_eq!(pmu.headroom(Ring::User).instructions, PERIOD);
        assert!(!pmu.retire(Ring::User, &Events { instructions: PERIOD, ..Events::default() }));
        assert!(pmu.is_pebs_due());
        (pmu.write_pebs(&context, &mut memory), pmu.read_msr(msr::IA32_PERF_GLOBAL_STATUS).unwrap())
    };
    // The last finds the buffer full.
    let outcomes = [(); 4].map(|()| overflow());
    assert_eq!(outcomes, [(false, 0), (true, 1 << 62), (true, 1 << 62), (true, 1 << 62 | 2)]);

    assert_eq!(memory.0[&(AREA + 0x28)], BUFFER + 3 * SIZE);
    let word = |n: u64| memory.0[&(BUFFER + SIZE + 8 * n)];
    assert_eq!(
        [0, 1, 2, 3, 4, 5, 6].map(word),
        [SIZE << 48 | 1 << 24 | 0b1010, 0x24, 2, 7, 2, 0x28, 9]
    );
    assert_eq!([22, 23, 25].map(word), [0x10, 0x20, 0]);
}

#[test]
fn a_model_without_pebs_has_none_of_it() {
    let mut pmu = Vpmu::new(&model());
    for (msr, value) in
        [(msr::IA32_DS_AREA, 0), (msr::IA32_PEBS_ENABLE, 0), (msr::IA32_PERFEVTSEL0, 1 << 34)]
    {
        assert!(pmu.write_msr(msr, value).is_err(), "{msr:#x}");
    }
}
