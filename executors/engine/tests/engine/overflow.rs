//! A branch counter overflows on its very branch, and the way there is not cut into crumbs.

use perfvisor_engine::bits::gpr::RAX;
use vpmu::msr;

use crate::support::assemble;
use crate::support::guest::{Guest, USER_CS};
use crate::support::state::CODE;

#[test]
fn a_slice_near_a_branch_counters_overflow_still_has_whole_blocks() {
    const TAKEN_IN_RING_3_WITH_PMI: u64 = 0x51_20C4;
    const PERIOD: u64 = 10;
    let mut guest = Guest::new();
    guest.load(assemble!("2:", ".rept 50", "inc eax", ".endr", "jmp 2b"));
    guest.enter(USER_CS);
    let Guest { cpu, board, .. } = &mut guest;
    cpu.state.gpr[RAX] = 0;
    cpu.pmu.write_msr(msr::IA32_PMC0, PERIOD.wrapping_neg()).unwrap();
    cpu.pmu.write_msr(msr::IA32_PERFEVTSEL0, TAKEN_IN_RING_3_WITH_PMI).unwrap();

    let mut slices = 0;
    cpu.engine.run_until(&mut cpu.vcpu, board, 10_000, &mut |vcpu, _| {
        slices += 1;
        vcpu.pmu.statistics().pmis != 0
    });
    assert_eq!((cpu.state.rip, cpu.state.gpr[RAX], slices), (CODE, 50 * PERIOD, PERIOD));
}
