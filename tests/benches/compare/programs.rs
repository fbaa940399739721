//! Real programs under `perf record -b` in the engine, against the engine with no PMU, QEMU TCG
//! recording nothing, and callgrind recording jumps.

use perfvisor_tests::{Kernel, Missing, Series, tool};

use crate::jobs::{JOBS, Job, SAMPLE_HZ, Timing, Workshop};
use crate::paired::{Bench, Spread};

const CALLGRIND: &str = "valgrind -q --tool=callgrind --collect-jumps=yes --trace-children=yes \
    --callgrind-out-file=/dev/null";

/// One job's runs, a round at a time.
#[derive(Default)]
struct Runs {
    recorded: Vec<f64>,
    off: Vec<f64>,
    qemu: Vec<f64>,
    delivered: Vec<f64>,
    depth: Vec<f64>,
}

impl Runs {
    fn against(&self, peer: &[f64]) -> Spread {
        Spread::of(self.recorded.iter().zip(peer).map(|(ours, peer)| ours / peer))
    }
}

pub fn run(bench: &mut Bench) -> Result<(), Missing> {
    let workshop = Workshop::new(Kernel::find(Series::V6_12)?)?;

    let jobs: Vec<&Job> = JOBS.iter().collect();
    let native = workshop.natively(&jobs, "");
    let mut runs: Vec<Runs> = jobs.iter().map(|_| Runs::default()).collect();
    let seconds = |n: usize, timing: &Timing| {
        assert_eq!(timing.digest, native[n].digest, "{} gave another result", JOBS[n].name);
        timing.seconds
    };

    for round in 1..=bench.rounds() {
        eprintln!("  programs: round {round}");
        for cpus in [1, 2] {
            let chosen: Vec<_> = (0..JOBS.len()).filter(|&n| JOBS[n].cpus == cpus).collect();
            let group: Vec<_> = chosen.iter().map(|&n| jobs[n]).collect();
            let off = workshop.in_perfvisor(&group, cpus, false);
            let recorded = workshop.in_perfvisor(&group, cpus, true);
            let qemu = workshop.in_qemu(&group, cpus)?;
            for (place, &n) in chosen.iter().enumerate() {
                let data = workshop.samples(place);
                let asked = recorded[place].cpu_seconds * SAMPLE_HZ;
                runs[n].recorded.push(seconds(n, &recorded[place]));
                runs[n].off.push(seconds(n, &off[place]));
                runs[n].qemu.push(seconds(n, &qemu[place]));
                runs[n].delivered.push(data.samples.len() as f64 / asked);
                runs[n].depth.push(data.median_depth() as f64);
            }
        }
    }

    println!("\nprograms: under perf record -b -F {SAMPLE_HZ} in the engine");
    println!(
        "  {:<16} {:>8} {:>8}  {:<24}{:<24}{:>7}",
        "", "native s", "ours s", "against QEMU TCG", "against --vpmu off", "samples"
    );
    let mut rows = Vec::new();
    for (n, runs) in runs.iter().enumerate() {
        let ours = Spread::of(runs.recorded.iter().copied()).median;
        let (qemu, off) = (runs.against(&runs.qemu), runs.against(&runs.off));

        let least = |values: &[f64]| Spread::of(values.iter().copied()).min;
        let (name, native, delivered) = (JOBS[n].name, native[n].seconds, least(&runs.delivered));
        println!("  {name:<16} {native:>8.2} {ours:>8.2}  {qemu}  {off}  {delivered:>7.2}");
        rows.push([qemu.median, off.median, delivered, least(&runs.depth)]);
    }
    let column = |n: usize| rows.iter().map(move |row| row[n]);
    let mean = |n| geometric_mean(&column(n).collect::<Vec<_>>());
    bench.expect("against QEMU, geometric mean", mean(0), ..=0.6);
    bench.expect("against QEMU, worst", Spread::of(column(0)).max, ..=1.0);
    bench.expect("against --vpmu off, geometric mean", mean(1), ..=1.3);
    bench.expect("against --vpmu off, worst", Spread::of(column(1)).max, ..=1.3);
    bench.expect("share of samples delivered, worst run", Spread::of(column(2)).min, 0.9..);
    bench.expect("median stack depth, worst run", Spread::of(column(3)).min, 30.0..);
    Ok(())
}

/// Callgrind is so slow that this has one round.
pub fn callgrind(bench: &mut Bench) -> Result<(), Missing> {
    let workshop = Workshop::new(Kernel::find(Series::V6_12)?)?;
    tool("valgrind")?;
    println!("\ncallgrind: its time with --collect-jumps, against ours under perf record -b");
    let ratios = JOBS.each_ref().map(|job| {
        let ours = workshop.in_perfvisor(&[job], job.cpus, true).remove(0);
        let peer = workshop.natively(&[job], CALLGRIND).remove(0);
        assert_eq!(ours.digest, peer.digest, "{} gave another result", job.name);
        let ratio = peer.seconds / ours.seconds;
        println!("  {:<16} {:>7.2} s {:>7.2} s {ratio:>6.1}", job.name, peer.seconds, ours.seconds);
        ratio
    });
    bench.expect("times faster, geometric mean", geometric_mean(&ratios), 5.0..);
    Ok(())
}

fn geometric_mean(values: &[f64]) -> f64 {
    (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp()
}
