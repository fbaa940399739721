//! What recording costs a job: the same job with and without it, at once on one CPU.

use std::fs;
use std::sync::Barrier;
use std::thread::sleep;
use std::time::Duration;

use perfvisor_tests::Running;
use rustix::process::Signal;

use crate::jobs::{Job, Timing, Workshop, timings};
use crate::paired::side_by_side;

/// The CPU time that a process has had, or `None` once it has ended.
fn cpu_seconds(vm: &Running) -> Option<f64> {
    let stat = fs::read_to_string(format!("/proc/{}/stat", vm.id())).ok()?;
    let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
    let ticks = fields[11].parse::<f64>().ok()? + fields[12].parse::<f64>().ok()?;
    // USER_HZ is 100 on every x86 kernel.
    (fields[0] != "Z").then_some(ticks / 100.0)
}

/// Runs `job`, which has one vCPU, under `perf record -b` and with `--vpmu off`. Returns the recorded
/// run, and the CPU time that each VMM took from the job's start to its end.
///
/// The two start the job together, and the unrecorded one repeats it, so that the recorded one
/// never has the CPU's caches to itself. A guest's clock runs on while the other has the CPU, so
/// perf takes more samples than the job's own time calls for. Both count against recording.
pub fn measure(workshop: &Workshop, job: &Job) -> (Timing, [f64; 2]) {
    let both_ready = Barrier::new(2);
    let side = |recorded: bool| {
        let marks = ["start", "end"].map(|at| workshop.scratch.join(format!("{recorded}.{at}")));
        marks.iter().for_each(|mark| _ = fs::remove_file(mark));
        let ([start, end], work) = (marks.each_ref().map(|mark| mark.display()), &job.script);
        let mut script = format!(": > {start}\n{work}\n: > {end}\n");
        if !recorded {
            script += &format!("while :; do {work}; done > /dev/null");
        }
        let vm = workshop.vm(&[&Job { script: &script, ..*job }], job.cpus, recorded).spawn();
        let [start, end] = marks.each_ref().map(|mark| {
            while !mark.exists() && cpu_seconds(&vm).is_some() {
                sleep(Duration::from_millis(5));
            }
            let seconds = cpu_seconds(&vm);
            if *mark == marks[0] {
                vm.signal(Signal::STOP);
                both_ready.wait();
                vm.signal(Signal::CONT);
            }
            seconds
        });
        match start.zip(end) {
            Some((start, end)) => (vm, end - start),
            None => panic!("{} did not finish:\n{}", job.name, vm.wait().stderr()),
        }
    };
    let ((recorded, ours), (_off, peers)) = side_by_side(|| side(true), || side(false));
    (timings(&recorded.wait().success().stdout(), 1).remove(0), [ours, peers])
}
