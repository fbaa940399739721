//! What sampling costs a ring-3 workload on this host's KVM, against the same with no PMU.
//!
//! The differences are a few percent, so each figure comes from pairs of runs that share a CPU.
//! They are compared by the CPU time of the whole process, less that of a run that does no work.

use perfvisor_tests::builtin::{Measured, Overlap};
use perfvisor_tests::{Missing, kvm};

use crate::bare_exit;
use crate::paired::{Bench, Spread, side_by_side, slowdown};

/// About ten seconds, the usual length of a profile. The engine's first sight of the code costs as
/// much as a hundred samples, and is included.
pub const ROUNDS: u64 = 2_000_000;

struct Setup {
    arguments: String,
    hz: u32,
    /// The CPU time of starting and ending the VM.
    fixed_seconds: f64,
}

impl Setup {
    fn new(vpmu: &str, hz: u32) -> Self {
        let mut setup =
            Self { arguments: format!("--accel kvm --vpmu {vpmu}"), hz, fixed_seconds: 0.0 };
        setup.fixed_seconds = Spread::of((0..5).map(|_| setup.run(0).0)).median;
        setup
    }

    fn run(&self, rounds: u64) -> (f64, Measured) {
        let cmdline = format!("mode=time hz={} rounds={rounds}", self.hz);
        let measured = Measured::run(&self.arguments, &cmdline);
        (measured.stats.get("cpu_seconds") - self.fixed_seconds, measured)
    }
}

struct Cost {
    ratio: Spread,
    delivered: f64,
    microseconds_per_sample: Spread,
    microseconds_per_switch: Spread,
}

fn cost(bench: &Bench, title: &str, vpmu: &str, hz: u32, rounds: u64) -> Cost {
    println!("\nkvm: {title}, against --vpmu off");
    let (ours, peer) = (Setup::new(vpmu, hz), Setup::new("off", 0));
    let pairs: Vec<_> = (0..bench.rounds())
        .map(|_| {
            let ((seconds, measured), (peer_seconds, baseline)) =
                side_by_side(|| ours.run(rounds), || peer.run(rounds));
            assert_eq!(measured.value("result"), baseline.value("result"));
            assert!(hz == 0 || measured.value("median_depth") == 32);
            let (samples, stats) = (measured.value("samples") as f64, measured.stats);
            let each = (seconds - peer_seconds) / samples;
            [
                if hz == 0 { seconds / peer_seconds } else { slowdown(each, hz) },
                1e6 * each,
                1e6 * stats.get("switch_seconds") / stats.get("vcpu_switches"),
            ]
        })
        .collect();
    let [ratio, microseconds_per_sample, microseconds_per_switch] =
        std::array::from_fn(|column| Spread::of(pairs.iter().map(|pair| pair[column])));
    println!("  {:<32} {ratio} over {} pairs", "ratio of CPU times", pairs.len());
    let (seconds, alone) = ours.run(rounds);
    let delivered = alone.value("samples") as f64 / (seconds * f64::from(hz));
    Cost { ratio, delivered, microseconds_per_sample, microseconds_per_switch }
}

pub fn overhead(bench: &mut Bench) -> Result<(), Missing> {
    kvm()?;
    let idle = cost(bench, "an idle vPMU", "lbr", 0, ROUNDS / 5);
    bench.expect("ratio", idle.ratio.median, ..1.01);
    for (hz, limit, goal) in [(99, 1.02, 1.01), (1000, 1.10, 1.05)] {
        let found = cost(bench, &format!("32-deep sampling at {hz} Hz"), "lbr", hz, ROUNDS);
        println!("  {:<32} {} µs", "one sample", found.microseconds_per_sample);
        bare_exit::report(bench, hz);
        bench.expect("ratio, first target", found.ratio.median, ..=limit);
        bench.expect("ratio, second target", found.ratio.median, ..=goal);
        bench.expect("share of samples delivered", found.delivered, 0.9..);
    }
    Ok(())
}

/// At a high rate, so that the samples stand well clear of the noise.
pub fn sample_cost(bench: &mut Bench) -> Result<(), Missing> {
    kvm()?;
    for (means, vpmu) in [("XSAVES", "lbr"), ("MSRs", "lbr,xsave=off")] {
        let found = cost(bench, &format!("sampling at 5 kHz by {means}"), vpmu, 5000, ROUNDS / 20);
        println!("  {:<32} {} µs", "one sample", found.microseconds_per_sample);
        println!("  {:<32} {} µs", "one switch of executor", found.microseconds_per_switch);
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
