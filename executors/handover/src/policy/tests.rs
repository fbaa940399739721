//! The policy against a real vPMU, with the test playing both executors.

use vpmu::{Branch, BranchKind, msr};

use super::*;

const SECOND: u64 = 3_000_000_000;
const SHORTEST: u64 = 60_000;
const PERIOD: u64 = 3_000_000;

// PERFEVTSEL values: enabled, interrupting, in ring 3.
const USER_CYCLES: u64 = 0x51_003C;
const ALL_CYCLES: u64 = 0x53_003C;
const USER_INSTRUCTIONS: u64 = 0x51_00C0;
// LBR_CTL values.
const USER_BRANCHES: u64 = 0x7F_0005;
const USER_CALL_STACK: u64 = 0x38_000D;

struct Guest {
    policy: Policy,
    pmu: Vpmu,
    ring: Ring,
    halted: bool,
    nmi_blocked: bool,
    instructions: u64,
    pmu_accesses: u64,
    lbr_reads: u64,
}

impl Guest {
    fn new(mode: Mode) -> Self {
        Self {
            policy: Policy::new(Settings {
                mode,
                ticks_per_second: SECOND,
                shortest_stretch: SHORTEST,
                emulates_ring_0: false,
                misses_breakpoints: false,
                hides_amd_sysret: false,
            }),
            pmu: Vpmu::new(&"lbr".parse().unwrap()),
            ring: Ring::Kernel,
            halted: false,
            nmi_blocked: false,
            instructions: 0,
            pmu_accesses: 0,
            lbr_reads: 0,
        }
    }

    /// A guest that has set up counter 0 and the LBRs, and gone to ring 3.
    fn using(mode: Mode, event: u64, period: u64, lbr_ctl: u64) -> Self {
        let mut guest = Self::new(mode);
        guest.write(msr::IA32_PERF_GLOBAL_CTRL, 0);
        guest.write(msr::IA32_A_PMC0, (1 << 48) - period);
        guest.write(msr::IA32_PERFEVTSEL0, event);
        guest.write(msr::IA32_LBR_CTL, lbr_ctl);
        guest.write(msr::IA32_PERF_GLOBAL_CTRL, 1);
        guest.ring = Ring::User;
        guest
    }

    fn sampling() -> Self {
        let mut guest = Self::using(Mode::Sampled, USER_CYCLES, PERIOD, USER_BRANCHES);
        assert_eq!(guest.run(1), Next::Native);
        guest
    }

    fn with_view<T>(&mut self, call: impl FnOnce(&mut Policy, View) -> T) -> T {
        let Self { ring, halted, nmi_blocked, instructions, pmu_accesses, .. } = *self;
        let view = View {
            pmu: &self.pmu,
            ring,
            halted,
            nmi_blocked,
            has_breakpoints: false,
            has_stops: false,
            instructions,
            pmu_accesses,
            lbr_reads: self.lbr_reads,
        };
        call(&mut self.policy, view)
    }

    /// One slice in the engine.
    fn run(&mut self, instructions: u64) -> Next {
        self.instructions += instructions;
        let _ = self.pmu.retire(self.ring, &cycles(instructions));
        self.with_view(Policy::next)
    }

    fn stays(&mut self, instructions: u64) -> bool {
        matches!(self.run(instructions), Next::Engine(_))
    }

    fn write(&mut self, msr: u32, value: u64) {
        self.pmu.write_msr(msr, value).unwrap();
        self.pmu_accesses += 1;
        assert!(self.stays(1));
    }

    /// A native stretch, and the engine's taking over. Returns whether the PMI was raised.
    fn run_natively(&mut self, ticks: u64) -> bool {
        self.policy.leave_engine(&mut self.pmu);
        let pmi = self.policy.count_native(&mut self.pmu, self.ring, ticks);
        self.with_view(|policy, view| policy.enter_engine(view, false));
        pmi
    }

    fn branch(&mut self, count: usize) {
        let (kind, from_ring, to_ring) = (BranchKind::Return, self.ring, self.ring);
        for _ in 0..count {
            self.pmu.record(&Branch { from: 0x1000, to: 0x2000, kind, from_ring, to_ring });
        }
    }

    fn counter(&self) -> u64 {
        self.pmu.rdpmc(0).unwrap()
    }
}

#[test]
fn the_pmu_state_picks_the_executor() {
    use Mode::{Exact, Sampled};
    for (mode, event, period, lbr_ctl, native) in [
        (Sampled, 0, PERIOD, 0, true),
        (Exact, 0, PERIOD, 0, true),
        (Sampled, USER_CYCLES, 1 << 47, 0, true),
        (Sampled, USER_CYCLES, PERIOD, USER_BRANCHES, true),
        (Sampled, USER_CYCLES, 2 * SECOND, USER_BRANCHES, false),
        (Sampled, USER_CYCLES, NEAR_OVERFLOW, USER_BRANCHES, false),
        (Sampled, USER_CYCLES, PERIOD, USER_CALL_STACK, false),
        (Sampled, USER_INSTRUCTIONS, PERIOD, 0, false),
        (Sampled, 0, PERIOD, USER_BRANCHES, false),
        (Exact, USER_CYCLES, PERIOD, 0, false),
    ] {
        let next = Guest::using(mode, event, period, lbr_ctl).run(1);
        assert_eq!(next == Next::Native, native, "{mode:?} {event:#x} {period} {lbr_ctl:#x}");
    }
}

#[test]
fn a_stretch_ends_at_the_overflow_but_is_never_too_short() {
    let guest = Guest::new(Mode::Sampled);
    assert_eq!(guest.policy.native_ticks(&guest.pmu, Ring::User), None);
    let guest = Guest::using(Mode::Sampled, ALL_CYCLES, PERIOD, 0);
    assert_eq!(guest.policy.native_ticks(&guest.pmu, Ring::User), Some(PERIOD - 1));
    let mut guest = Guest::using(Mode::Sampled, USER_CYCLES, 5, 0);
    guest.run(0);
    assert_eq!(guest.policy.native_ticks(&guest.pmu, Ring::User), Some(SHORTEST));
    guest.ring = Ring::Kernel;
    guest.run(0);
    assert_eq!(guest.policy.native_ticks(&guest.pmu, Ring::Kernel), Some(8 * SHORTEST));
}

#[test]
fn code_that_exits_from_ring_0_keeps_its_share_of_ring_3() {
    // Each piece runs in ring 3, and then for a tenth as long in ring 0, where it exits.
    const PIECE: u64 = SECOND / 9001;
    let mut guest = Guest::using(Mode::Sampled, USER_CYCLES, 1 << 40, 0);
    let (before, pieces) = (guest.counter(), 20_000);
    for _ in 0..pieces {
        let mut at = 0;
        while at < PIECE + PIECE / 10 {
            let limit = guest.policy.native_ticks(&guest.pmu, guest.ring).unwrap();
            let ticks = limit.min(PIECE + PIECE / 10 - at);
            at += ticks;
            guest.ring = if at < PIECE { Ring::User } else { Ring::Kernel };
            assert!(!guest.run_natively(ticks));
        }
    }
    let share = (guest.counter() - before) as f64 / (pieces * PIECE) as f64;
    assert!((0.95..1.05).contains(&share), "{share}");
}

#[test]
fn a_guest_that_reads_its_lbrs_outside_a_pmi_has_them_kept_whole() {
    let mut guest = Guest::sampling();
    guest.lbr_reads += 1;
    assert_eq!(guest.run(1), Next::Recorded);

    // A task switch reads a call stack, and the boot reads what was never on.
    for lbr_ctl in [USER_CALL_STACK, 0] {
        let mut guest = Guest::using(Mode::Sampled, USER_CYCLES, PERIOD, lbr_ctl);
        guest.lbr_reads += 1;
        guest.write(msr::IA32_LBR_CTL, USER_BRANCHES);
        assert_eq!(guest.run(SHORT_WHILE), Next::Native);
    }
}

#[test]
fn without_lbrs_the_pmi_comes_at_once() {
    let mut guest = Guest::using(Mode::Sampled, USER_CYCLES, PERIOD, 0);
    assert!(guest.run_natively(PERIOD));
    assert!(guest.stays(0));
}

#[test]
fn a_burst_holds_the_pmi_until_the_stack_is_full_and_loses_no_cycle() {
    let mut guest = Guest::sampling();
    assert!(!guest.run_natively(PERIOD + 500));
    guest.branch(31);
    assert_eq!(guest.run(64), Next::Engine(BURST_LIMIT - 64));
    guest.branch(1);
    assert_eq!(guest.run(64), Next::EndBurst);
    assert!(guest.policy.end_burst(&mut guest.pmu));
    assert_eq!(guest.counter(), 1 + 500 + 2 * 64);
}

#[test]
fn a_native_stretch_empties_a_stack_that_is_recording_and_no_other() {
    let mut guest = Guest::sampling();
    guest.branch(32);
    guest.run_natively(1);
    assert_eq!(guest.pmu.read_msr(msr::IA32_LBR_0_FROM_IP), Ok(0));
    guest.branch(32);
    guest.write(msr::IA32_LBR_CTL, 0);
    guest.run_natively(1);
    assert!(guest.pmu.lbr().is_full());
}

#[test]
fn a_burst_with_few_branches_ends_at_the_real_overflow() {
    let mut guest = Guest::sampling();
    assert!(!guest.run_natively(PERIOD));
    assert!(guest.stays(BURST_RESERVE));
    assert_eq!(guest.pmu.statistics().pmis, 1);
    assert!(!guest.policy.is_bursting());
}

#[test]
fn an_interrupted_burst_postpones_the_sample() {
    let interruptions: [fn(&mut Guest); 3] = [
        |guest| guest.halted = true,
        |guest| guest.pmu_accesses += 1,
        |guest| guest.instructions += BURST_LIMIT,
    ];
    for interrupt in interruptions {
        let mut guest = Guest::sampling();
        assert!(!guest.run_natively(PERIOD));
        guest.ring = Ring::Kernel;
        interrupt(&mut guest);
        guest.run(1);
        assert!(!guest.policy.is_bursting());
        assert_eq!(cycles_left(&guest.pmu, Ring::User), BURST_RESERVE);
    }
}

#[test]
fn the_engine_stays_until_the_pmi_handler_returns() {
    let mut guest = Guest::using(Mode::Sampled, USER_CYCLES, PERIOD, 0);
    assert!(guest.run_natively(PERIOD) && guest.stays(0));
    (guest.ring, guest.nmi_blocked) = (Ring::Kernel, true);
    assert!(guest.stays(10) && guest.stays(100 * SHORT_WHILE));
    guest.nmi_blocked = false;
    assert_eq!(guest.run(1), Next::Native);
}

#[test]
fn the_engine_stays_while_global_ctrl_is_zero() {
    let endings: [fn(&mut Guest); 4] = [
        |guest| guest.ring = Ring::User,
        |guest| guest.halted = true,
        |guest| guest.instructions += LONG_WHILE,
        |guest| {
            guest.write(msr::IA32_PERF_GLOBAL_CTRL, 1);
            guest.instructions += SHORT_WHILE;
        },
    ];
    for end in endings {
        let mut guest = Guest::new(Mode::Sampled);
        guest.write(msr::IA32_PERF_GLOBAL_CTRL, 0);
        assert!(guest.stays(100 * SHORT_WHILE));
        end(&mut guest);
        assert_eq!(guest.run(1), Next::Native);
    }
}

#[test]
fn an_rdpmc_that_is_taken_back_into_ring_3_gets_to_run() {
    let mut guest = Guest::sampling();
    guest.ring = Ring::Kernel;
    guest.with_view(|policy, view| policy.enter_engine(view, true));
    (guest.ring, guest.pmu_accesses) = (Ring::User, guest.pmu_accesses + 1);
    assert!(guest.stays(1));
}

#[test]
fn the_engine_runs_ring_0_for_a_kvm_that_would_emulate_it() {
    let mut guest = Guest::new(Mode::Sampled);
    guest.policy.settings.emulates_ring_0 = true;
    assert!(guest.stays(LONG_WHILE));
    guest.ring = Ring::User;
    assert_eq!(guest.run(1), Next::Native);
}

#[test]
fn the_engine_runs_the_breakpoints_that_kvm_would_miss() {
    let mut guest = Guest::new(Mode::Sampled);
    let debug =
        |policy: &mut Policy, view: View| policy.next(View { has_breakpoints: true, ..view });
    assert_eq!(guest.with_view(debug), Next::Native);
    guest.policy.settings.misses_breakpoints = true;
    assert_ne!(guest.with_view(debug), Next::Native);
    assert_eq!(guest.run(1), Next::Native);
}

#[test]
fn the_engine_stays_a_short_while_after_a_trap() {
    let mut guest = Guest::sampling();
    guest.with_view(|policy, view| policy.enter_engine(view, true));
    assert_eq!(guest.run(SHORT_WHILE - 1), Next::Engine(1));
    assert_eq!(guest.run(1), Next::Native);
}
