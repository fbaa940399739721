//! What one of perf's samples costs a Linux guest on KVM, and where that goes.
//!
//! With no hardware KVM this runs in the rig, whose clock ticks once for each instruction. The
//! figures are then thousands of host instructions, which show the work but no cache miss or real exit.

use perfvisor_tests::builtin::Stats;
use perfvisor_tests::rig::{self, recorded, recording};
use perfvisor_tests::{Kernel, Missing, Scratch, Series, perf};

use crate::paired::{Bench, Spread};

/// The same work is recorded at each period, so the difference is only in the number of samples.
const PERIODS: [u64; 2] = [1_000_003, 20_000_003];
const PARTS: [(&str, &str); 3] = [
    ("in all", "cpu_seconds"),
    ("in the engine", "engine_seconds"),
    ("in two moves", "switch_seconds"),
];

pub fn run(bench: &mut Bench) -> Result<(), Missing> {
    let kernel = Kernel::find(Series::V6_12)?;
    let (work, unit) =
        if rig::has_hardware_kvm() { (400_000, "µs") } else { (20_000, "thousand instructions") };
    println!("\nkvm-linux: one sample of `perf record -j any,u`, on one of two vCPUs");
    let rounds = (1..=bench.rounds()).map(|round| {
        measure(&kernel, work).inspect(|costs| eprintln!("  round {round}: {costs:.1?}"))
    });
    let rounds = rounds.collect::<Result<Vec<_>, _>>()?;
    for (column, (part, _)) in PARTS.iter().enumerate() {
        println!("  {part:<32} {} {unit}", Spread::of(rounds.iter().map(|costs| costs[column])));
    }
    Ok(())
}

/// The microseconds that one sample adds to each of the `PARTS`.
fn measure(kernel: &Kernel, work: u32) -> Result<[f64; PARTS.len()], Missing> {
    let scratch = Scratch::new();
    perf::build_branches(&scratch);
    let script = PERIODS.map(|period| {
        let vm = format!(
            "$PERFVISOR --accel kvm --vpmu lbr --cpus 2 --kernel $KERNEL --stats-json {period}.json \
             --console {period}.console \
             --cmdline quiet -- \
             perf record -N -B --no-bpf-event -e cycles:u -j any,u -c {period} -o {period}.data \
             ./branches {work}"
        );
        recording(&period.to_string(), &vm)
    });
    rig::run_on_hardware_kvm(&scratch, kernel, &script.concat())?;
    let [many, few] = PERIODS.map(|period| {
        recorded(scratch.path(), &period.to_string()).success();
        Stats::read(scratch.join(format!("{period}.json")))
    });
    let added = |key| many.get(key) - few.get(key);
    Ok(PARTS.map(|(_, key)| 1e6 * added(key) / added("pmis")))
}
