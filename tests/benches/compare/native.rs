//! Real programs under the default accelerator, against their native runs.

use perfvisor_tests::perf::Program;
use perfvisor_tests::{Kernel, Missing, Series, tool};

use crate::jobs::{self, Job, SAMPLE_HZ, Timing, Workshop};
use crate::paired::{Bench, Spread, geometric_mean};

/// A program that makes more system calls than this a second is held against the engine instead.
const MOST_CALLS: f64 = 10_000.0;
/// One that ends sooner is over before Linux has found the period for its rate.
const LONG_LIVED: f64 = 0.3;

/// One way to run a job: the VM's options, and what goes before the job in the guest.
pub type Way = (&'static str, &'static str);

pub const SAMPLED: Way = ("--vpmu lbr", "perf record -q -N -b -F 1000 -o DATA --");
const UNWATCHED: Way = ("--vpmu off", "");
const IN_THE_ENGINE: Way = ("--vpmu lbr --accel soft", SAMPLED.1);
pub const RECORDED: Way =
    ("--vpmu lbr,mode=exact", "perf record -q -N -e r20c4:u -c 200003 -b -o DATA --");
const COUNTED: Way = ("--vpmu lbr,mode=exact", "perf stat -o /dev/null -e instructions:u --");

struct Subject<'a> {
    workshop: &'a Workshop,
    job: &'a Job<'a>,
    digest: String,
    /// Its system calls a second, natively.
    calls: f64,
}

impl<'a> Subject<'a> {
    fn new(workshop: &'a Workshop, job: &'a Job<'a>) -> Self {
        workshop.natively(&[job], "strace -f -c -U calls -o ../calls");
        let total = workshop.on_host("busybox tail -n 1 calls");
        let calls: f64 =
            total.split_whitespace().next().and_then(|it| it.parse().ok()).expect("strace's total");
        let native = workshop.natively(&[job], "").remove(0);
        Self { workshop, job, calls: calls / native.seconds, digest: native.digest }
    }

    fn is_heavy(&self) -> bool {
        self.calls >= MOST_CALLS
    }

    fn run(&self, way: Option<Way>) -> Timing {
        let timing = match way {
            Some((options, wrapper)) => self.workshop.in_guest(self.job, options, wrapper),
            None => self.workshop.natively(&[self.job], "").remove(0),
        };
        assert_eq!(timing.digest, self.digest, "{} gave another result", self.job.name);
        timing
    }

    /// The ratios of its time in `way` to that in `peer`, or else natively. `check` sees each of ours.
    fn against(
        &self,
        bench: &Bench,
        way: Way,
        peer: Option<Way>,
        mut check: impl FnMut(&Timing),
    ) -> Spread {
        Spread::of((0..bench.rounds()).map(|_| {
            let (theirs, ours) = (self.run(peer), self.run(Some(way)));
            eprintln!("  {}: {:.2} s against {:.2} s", self.job.name, ours.seconds, theirs.seconds);
            check(&ours);
            ours.seconds / theirs.seconds
        }))
    }

    /// The share of its samples that the last run delivered, and their median depth.
    fn check_samples(&self, timing: &Timing) -> [f64; 2] {
        let mut data = self.workshop.samples(0);
        data.drop_samples_before_exec();
        let mut paths = self.job.script.split(' ').filter(|word| word.starts_with('/'));
        let program =
            Program::load(paths.next().expect("a job names its program")).expect("it is ELF");
        program.check_branches(&data).expect("the records agree with the disassembly");
        [data.samples.len() as f64 / (timing.cpu_seconds * SAMPLE_HZ), data.median_depth() as f64]
    }
}

fn subjects(workshop: &Workshop) -> Vec<Subject<'_>> {
    let jobs = jobs::chosen().into_iter().filter(|job| job.cpus == 1 && !job.by_cpu);
    jobs.map(|job| Subject::new(workshop, job)).collect()
}

fn workshop() -> Result<Workshop, Missing> {
    tool("strace")?;
    Workshop::new(Kernel::find(Series::V6_12)?)
}

fn worst(values: &[f64]) -> f64 {
    values.iter().copied().fold(0.0, f64::max)
}

pub fn programs(bench: &mut Bench) -> Result<(), Missing> {
    let workshop = workshop()?;
    println!("\nprograms: under perf record -b -F {SAMPLE_HZ}, against the native run");
    println!(
        "  {:<16} {:>8}  {:<24}{:<24}against --accel soft",
        "", "calls/s", "recorded", "--vpmu off"
    );
    let [mut light, mut computing, mut unwatched, mut heavy, mut delivered, mut depths] =
        [const { Vec::new() }; 6];
    for subject in subjects(&workshop) {
        let recorded = subject.against(bench, SAMPLED, None, |timing| {
            let [share, depth] = subject.check_samples(timing);
            if !subject.is_heavy() && timing.seconds > LONG_LIVED {
                delivered.push(share);
                depths.push(depth);
            }
        });
        let off =
            subject.job.is_compute_bound.then(|| subject.against(bench, UNWATCHED, None, |_| ()));
        let soft = subject
            .is_heavy()
            .then(|| subject.against(bench, SAMPLED, Some(IN_THE_ENGINE), |_| ()));
        let [off_text, soft_text] =
            [off, soft].map(|it| it.map_or_else(String::new, |it| it.to_string()));
        println!(
            "  {:<16} {:>8.0}  {recorded}  {off_text:<24}{soft_text}",
            subject.job.name, subject.calls
        );
        light.extend(soft.is_none().then_some(recorded.median));
        computing.extend(off.map(|_| recorded.median));
        unwatched.extend(off.map(|it| it.median));
        heavy.extend(soft.map(|it| it.median));
    }
    bench.expect("compute-bound programs, worst", worst(&computing), ..=1.2);
    bench.expect("the same with --vpmu off, worst", worst(&unwatched), ..=1.05);
    bench.expect("programs with few system calls, geometric mean", geometric_mean(&light), ..=1.5);
    bench.expect("the same, worst", worst(&light), ..=2.2);
    bench.expect("programs with many, against --accel soft, worst", worst(&heavy), ..=1.1);
    let least = |values: &[f64]| values.iter().copied().fold(f64::INFINITY, f64::min);
    bench.expect("share of samples delivered, worst run", least(&delivered), 0.9..);
    bench.expect("median stack depth, worst run", least(&depths), 30.0..);
    Ok(())
}

pub fn exact(bench: &mut Bench) -> Result<(), Missing> {
    let workshop = workshop()?;
    println!("\nexact: under mode=exact, against the native run");
    println!("  {:<16} {:<24}perf stat -e instructions:u", "", "-e r20c4:u -c 200003 -b");
    let (mut recorded, mut counted) = (Vec::new(), Vec::new());
    for subject in subjects(&workshop).iter().filter(|subject| !subject.is_heavy()) {
        let record =
            subject.against(bench, RECORDED, None, |timing| _ = subject.check_samples(timing));
        let count = subject.against(bench, COUNTED, None, |_| ());
        println!("  {:<16} {record}  {count}", subject.job.name);
        recorded.push(record.median);
        counted.push(count.median);
    }
    bench.expect("recorded, geometric mean", geometric_mean(&recorded), ..=3.0);
    bench.expect("recorded, worst", worst(&recorded), ..=5.0);
    bench.expect("counted, geometric mean", geometric_mean(&counted), ..=2.5);
    Ok(())
}
