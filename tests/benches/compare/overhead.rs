//! Small costs: the same job in two VMs, at once on one CPU.

use std::fs;
use std::sync::Barrier;
use std::thread::sleep;
use std::time::Duration;

use perfvisor_tests::{Running, Vm};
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
    let repeat = format!("while :; do {}; done > /dev/null", job.script);
    race(workshop, job, &repeat, |recorded, job| workshop.vm(&[job], job.cpus, recorded))
}

/// Starts `job` together in our `vm` and in the peer's, which runs `afterwards` too. Returns our run,
/// and the CPU time that each VMM took from the job's start to its end.
pub fn race(
    workshop: &Workshop,
    job: &Job,
    afterwards: &str,
    vm: impl Fn(bool, &Job) -> Vm + Sync,
) -> (Timing, [f64; 2]) {
    let both_ready = Barrier::new(2);
    let side = |is_ours: bool| {
        let marks = ["start", "end"].map(|at| workshop.scratch.join(format!("{is_ours}.{at}")));
        marks.iter().for_each(|mark| _ = fs::remove_file(mark));
        let ([start, end], work) = (marks.each_ref().map(|mark| mark.display()), &job.script);
        let rest = if is_ours { "" } else { afterwards };
        let script = format!(": > {start}\n{work}\n: > {end}\n{rest}");
        let vm = vm(is_ours, &Job { script: &script, ..*job }).spawn();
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
    let ((run, ours), (_peer, peers)) = side_by_side(|| side(true), || side(false));
    (timings(&run.wait().success().stdout(), 1).remove(0), [ours, peers])
}
