//! Runs the engine on a little, from where it noticed that a sample was due to where that is taken.

use std::time::{Duration, Instant};

use engine::{Cpu, Exit};
use handover::{Runner, Stats};

use super::VcpuPlatform;

/// Asking for the CPU time often has a busy host preempt the thread, and the guest's timer interrupt
/// is then the next thing to run. After such a gap the guest runs for one to four times this long, to
/// get well clear of it. A count of instructions would lead out of slow code and into fast code.
const SKID_AFTER_GAP: Duration = Duration::from_micros(200);
/// The most instructions between two looks at the clock in that time.
const LONGEST_PIECE: u64 = 4096;
/// What a step that retires nothing counts as, so that a guest which only faults is still sampled.
const UNRETIRED_COST: u64 = 64;

pub fn skid_after_gap(
    executor: &mut dyn Runner<VcpuPlatform>,
    cpu: &mut Cpu,
    platform: &mut VcpuPlatform,
    stats: &mut Stats,
) -> Exit {
    let (mut left, mut exit) = (SKID_AFTER_GAP.mul_f32(1.0 + 3.0 * fastrand::f32()), Exit::Budget);
    while exit == Exit::Budget && !left.is_zero() {
        let start = Instant::now();
        exit = step(&mut fastrand::u64(1..LONGEST_PIECE), executor, cpu, platform, stats, |_| true);
        // Another gap is no run time.
        left = left.saturating_sub(start.elapsed().min(SKID_AFTER_GAP / 4));
    }
    exit
}

/// Runs the engine for the `left` instructions, while `goes_on` holds.
pub fn step(
    left: &mut u64,
    executor: &mut dyn Runner<VcpuPlatform>,
    cpu: &mut Cpu,
    platform: &mut VcpuPlatform,
    stats: &mut Stats,
    goes_on: impl Fn(&Cpu) -> bool,
) -> Exit {
    let mut exit = Exit::Budget;
    while exit == Exit::Budget && *left != 0 && goes_on(cpu) {
        let before = cpu.instructions();
        exit = executor.step(cpu, platform, *left, stats);
        let retired = cpu.instructions() - before;
        *left = left.saturating_sub(if retired == 0 { UNRETIRED_COST } else { retired });
    }
    exit
}
