//! Real programs under `perf record -b` in the engine, against the engine with no PMU, QEMU TCG
//! recording nothing, and callgrind recording jumps.

use perfvisor_tests::perf::PerfData;
use perfvisor_tests::{Kernel, Missing, Series, tool};

use crate::jobs::{self, SAMPLE_HZ, Timing, Workshop};
use crate::overhead;
use crate::paired::{Bench, Spread, geometric_mean};

const CALLGRIND: &str = "valgrind -q --tool=callgrind --collect-jumps=yes --trace-children=yes \
    --callgrind-out-file=/dev/null";

/// One job's runs, a round at a time.
#[derive(Default)]
struct Runs {
    seconds: Vec<f64>,
    against_qemu: Vec<f64>,
    against_off: Vec<f64>,
    delivered: Vec<f64>,
    depth: Vec<f64>,
}

impl Runs {
    /// Notes the samples of a recorded run that took `cpu_seconds`.
    fn add_samples(&mut self, data: &PerfData, cpu_seconds: f64) {
        self.delivered.push(data.samples.len() as f64 / (cpu_seconds * SAMPLE_HZ));
        self.depth.push(data.median_depth() as f64);
    }
}

pub fn run(bench: &mut Bench) -> Result<(), Missing> {
    let workshop = Workshop::new(Kernel::find(Series::V6_12)?)?;

    let mut jobs = jobs::chosen();
    jobs.retain(|job| !job.is_large);
    let native = workshop.natively(&jobs, "");
    let mut runs: Vec<Runs> = jobs.iter().map(|_| Runs::default()).collect();
    let seconds = |n: usize, timing: &Timing| {
        assert_eq!(timing.digest, native[n].digest, "{} gave another result", jobs[n].name);
        timing.seconds
    };

    for round in 1..=bench.rounds() {
        eprintln!("  engine: round {round}");
        for cpus in [1, 2] {
            let chosen: Vec<_> = (0..jobs.len()).filter(|&n| jobs[n].cpus == cpus).collect();
            let group: Vec<_> = chosen.iter().map(|&n| jobs[n]).collect();
            if group.is_empty() {
                continue;
            }
            // vCPUs that take turns on a CPU spin while they wait for each other, so these cannot
            // be compared side by side.
            let off = (cpus > 1).then(|| workshop.in_perfvisor(&group, cpus, false));
            let recorded = workshop.in_perfvisor(&group, cpus, true);
            let qemu = workshop.in_qemu(&group, cpus)?;
            for (place, &n) in chosen.iter().enumerate() {
                let ours = seconds(n, &recorded[place]);
                runs[n].seconds.push(ours);
                runs[n].against_qemu.push(ours / seconds(n, &qemu[place]));
                runs[n].against_off.extend(off.as_ref().map(|off| ours / seconds(n, &off[place])));
                runs[n].add_samples(&workshop.samples(place), recorded[place].cpu_seconds);
            }
        }
        for (n, job) in jobs.iter().enumerate().filter(|(_, job)| job.cpus == 1) {
            let (recorded, [ours, off]) = overhead::measure(&workshop, job);
            seconds(n, &recorded);
            runs[n].against_off.push(ours / off);
            runs[n].add_samples(&workshop.samples(0), ours);
        }
    }

    println!("\nengine: under perf record -b -F {SAMPLE_HZ} in the engine");
    println!(
        "  {:<16} {:>8} {:>8}  {:<24}{:<24}{:>7}",
        "", "native s", "ours s", "against QEMU TCG", "against --vpmu off", "samples"
    );
    let mut rows = Vec::new();
    for (n, runs) in runs.iter().enumerate() {
        let [ours, qemu, off] = [&runs.seconds, &runs.against_qemu, &runs.against_off]
            .map(|values| Spread::of(values.iter().copied()));
        let ours = ours.median;

        let least = |values: &[f64]| Spread::of(values.iter().copied()).min;
        let (name, native, delivered) = (jobs[n].name, native[n].seconds, least(&runs.delivered));
        println!("  {name:<16} {native:>8.2} {ours:>8.2}  {qemu}  {off}  {delivered:>7.2}");
        rows.push([qemu.median, off.median, delivered, least(&runs.depth)]);
    }
    let column = |n: usize| rows.iter().map(move |row| row[n]);
    // A job that is recorded in both ways counts once.
    let counted = || rows.iter().zip(&jobs).filter(|(_, job)| !job.by_cpu || jobs.len() == 1);
    let mean = |n: usize| geometric_mean(&counted().map(|(row, _)| row[n]).collect::<Vec<_>>());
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
    let ratios = jobs::chosen().into_iter().filter(|job| !job.by_cpu && !job.is_large).map(|job| {
        let ours = workshop.in_perfvisor(&[job], job.cpus, true).remove(0);
        let peer = workshop.natively(&[job], CALLGRIND).remove(0);
        assert_eq!(ours.digest, peer.digest, "{} gave another result", job.name);
        let ratio = peer.seconds / ours.seconds;
        println!("  {:<16} {:>7.2} s {:>7.2} s {ratio:>6.1}", job.name, peer.seconds, ours.seconds);
        ratio
    });
    bench.expect(
        "times faster, geometric mean",
        geometric_mean(&ratios.collect::<Vec<_>>()),
        5.0..,
    );
    Ok(())
}
