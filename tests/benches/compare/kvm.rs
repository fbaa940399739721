//! What sampling costs a ring-3 workload on this host's KVM, against the same with no PMU.

use perfvisor_tests::builtin::{Measured, Overlap};
use perfvisor_tests::{Missing, kvm};

use crate::bare_exit::{self, MOST_EXITS};
use crate::interrupted::{ROUNDS, Side, cost};
use crate::paired::{Bench, Spread, side_by_side};

fn samples(measured: &Measured) -> f64 {
    assert_eq!(measured.value("median_depth"), 32);
    measured.value("samples") as f64
}

pub fn overhead(bench: &mut Bench) -> Result<(), Missing> {
    kvm()?;
    println!("\nkvm: an idle vPMU, against --vpmu off");
    let (idle, peer) = (Side::new("--vpmu lbr", 0), Side::plain());
    let ratio = Spread::of((0..bench.rounds()).map(|_| {
        let (run, peer_run) = side_by_side(|| idle.run(ROUNDS / 5), || peer.run(ROUNDS / 5));
        assert_eq!(run.value("result"), peer_run.value("result"));
        idle.seconds(&run) / peer.seconds(&peer_run)
    }));
    println!("  {:<32} {ratio}", "ratio of CPU times");
    bench.expect("ratio", ratio.median, ..1.01);
    for hz in [99, 1000] {
        println!("\nkvm: 32-deep sampling at {hz} Hz, against --vpmu off");
        let found = cost(bench, &Side::new("--vpmu lbr", hz), (hz, ROUNDS), samples);
        let exits = found.microseconds / bare_exit::report(bench, hz);
        bench.expect("a sample, in bare exits", exits, ..=MOST_EXITS);
        bench.expect("share of samples delivered", found.delivered, 0.9..);
    }
    Ok(())
}

/// At a high rate, so that the samples stand well clear of the noise.
pub fn sample_cost(bench: &mut Bench) -> Result<(), Missing> {
    const HZ: u32 = 5000;
    kvm()?;
    for (means, vpmu) in [("XSAVES", "--vpmu lbr"), ("MSRs", "--vpmu lbr,xsave=off")] {
        println!("\nkvm: sampling at 5 kHz by {means}, against --vpmu off");
        cost(bench, &Side::new(vpmu, HZ), (HZ, ROUNDS / 10), |measured| {
            let stats = &measured.stats;
            let switch = 1e6 * stats.get("switch_seconds") / stats.get("vcpu_switches");
            println!("  {:<32} {switch:.3} µs", "one switch of executor");
            samples(measured)
        });
    }
    Ok(())
}

pub fn switch_cost(bench: &mut Bench) -> Result<(), Missing> {
    println!("\nswitch: 8 vCPUs in call-stack mode on one thread of the engine");
    let nanoseconds = Spread::of((0..bench.rounds()).map(|_| {
        let arguments = "--accel soft --vpmu lbr --cpus 8 --threads 1";
        let stats = Measured::run(arguments, "mode=switch rounds=20000").stats;
        1e9 * stats.get("switch_seconds") / stats.get("vcpu_switches")
    }));
    println!("  {:<32} {nanoseconds} ns", "one XSAVES and one XRSTORS");
    Ok(())
}

pub fn overlap(bench: &mut Bench) -> Result<(), Missing> {
    kvm()?;
    for (bound, rounds) in [("compute", 1_000_000), ("memory", 200_000)] {
        println!("\noverlap: sampled against exact branch frequencies, {bound}-bound");
        let Overlap { overlap, hot_edges, samples, median_depth } = Overlap::measure(bound, rounds);
        println!(
            "  {overlap:.3} from {samples} samples; {hot_edges} hot edges, depth {median_depth}"
        );
        if bound == "compute" {
            bench.expect("overlap", overlap, 0.95..);
        }
    }
    Ok(())
}
