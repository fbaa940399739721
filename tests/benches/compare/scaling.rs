//! How time and memory grow: with vCPUs, with a run's length and with the code's size.

use std::fmt::Write;
use std::thread::sleep;
use std::time::{Duration, Instant};

use perfvisor_tests::{Kernel, Missing, Series, Vm, kvm};

use crate::footprint::own_memory;
use crate::jobs::{BZIP2, GCC, Job, Timing, Workshop, timings};
use crate::native::{RECORDED, SAMPLED, Way};
use crate::paired::{Bench, Spread};

const MEMORY_LIMIT: f64 = 128.0;

/// Runs `vm`, and returns its output and the most memory of its own that it was seen to hold.
fn watch(vm: Vm) -> (String, f64) {
    let running = vm.spawn();
    let mut peak = 0.0_f64;
    while let Some(mib) = own_memory(running.id()) {
        peak = peak.max(mib);
        sleep(Duration::from_millis(100));
    }
    (running.wait().success().stdout().to_string(), peak)
}

fn measure(vm: Vm) -> (Timing, f64) {
    let (output, peak) = watch(vm);
    (timings(&output, 1).remove(0), peak)
}

pub fn vcpus(bench: &mut Bench) -> Result<(), Missing> {
    let workshop = Workshop::new(Kernel::find(Series::V6_12)?)?;
    let twice = Job {
        script: "busybox bzip2 -c numbers > other & busybox bzip2 -c numbers; wait",
        ..BZIP2
    };
    let run = |job: &Job, cpus: u32, (options, wrapper): Way| {
        workshop.in_guest(job, &format!("--cpus {cpus} {options}"), wrapper)
    };
    let time = |cpus| Duration::from_secs_f64(run(&twice, cpus, SAMPLED).seconds);
    let title = "vcpus: two copies of bzip2 at once, under perf record -b";
    let ratio = bench.compare(title, ("one vCPU", || time(1)), ("two vCPUs", || time(2)));
    bench.expect("times the work", ratio.median, 1.7..);

    // The guest's own figure would include the time for which the host ran the other vCPUs.
    let cpu_time = |script, cpus| {
        let cost = |script| {
            let before = children_cpu_time();
            run(&Job { script, ..GCC }, cpus, RECORDED);
            children_cpu_time() - before
        };
        cost(script).saturating_sub(cost("true"))
    };
    let four = "for n in 1 2 3 4; do /usr/bin/gcc -O2 -S -o $n.s large.i & done; wait";
    let ratio = bench.compare(
        "vcpus: the host's CPU time for gcc -O2 under mode=exact, less the boot",
        ("four on four vCPUs", || cpu_time(four, 4)),
        ("four times one", || 4 * cpu_time(GCC.script, 1)),
    );
    bench.expect("ratio", ratio.median, ..=1.2);
    Ok(())
}

/// The CPU time of all the processes that have been waited for, and of theirs.
fn children_cpu_time() -> Duration {
    let stat = std::fs::read_to_string("/proc/self/stat").expect("this is Linux");
    let fields = stat.rsplit(") ").next().unwrap_or_default().split(' ');
    let ticks: u64 = fields.skip(13).take(2).map(|it| it.parse::<u64>().expect("ticks")).sum();
    Duration::from_millis(10 * ticks)
}

/// A program that calls each of `count` functions 400 times, so that its work is as its size.
fn large_program(count: u32) -> String {
    let mut text =
        String::from(".intel_syntax noprefix\n.globl main\nmain: push rbx; mov ebx, 400\n1:\n");
    for n in 0..count {
        let _ = writeln!(text, "call f{n}");
    }
    text += "dec ebx; jnz 1b; pop rbx; xor eax, eax; ret\n";
    for n in 0..count {
        let _ =
            writeln!(text, "f{n}: mov [rsp - 8], rax; imul rax, rax, {n}; add rax, [rsp - 8]; ret");
    }
    text + ".section .note.GNU-stack\n"
}

pub fn growth(bench: &mut Bench) -> Result<(), Missing> {
    let workshop = Workshop::new(Kernel::find(Series::V6_12)?)?;
    for (name, count) in [("small", 5_000), ("large", 50_000)] {
        workshop.write_input(&format!("{name}.s"), &large_program(count));
        workshop.on_host(&format!("gcc -o input/{name} input/{name}.s"));
    }
    let job = |script| Job { script, ..BZIP2 };
    let exactly = |job: &Job| measure(workshop.guest(job, RECORDED.0, RECORDED.1));
    let long = job("for n in 0 1 2 3 4 5 6 7 8 9; do busybox bzip2 -c numbers; done");
    for (what, base, tenfold) in
        [("run length", BZIP2, long), ("code size", job("./small"), job("./large"))]
    {
        println!("\ngrowth: ten times the {what}, under mode=exact");
        let pairs: Vec<_> = (0..bench.rounds()).map(|_| [&base, &tenfold].map(exactly)).collect();
        let time =
            Spread::of(pairs.iter().map(|[base, tenfold]| tenfold.0.seconds / base.0.seconds));
        let memory = Spread::of(pairs.iter().map(|[base, tenfold]| tenfold.1 / base.1));
        println!("  {:<32} {time}\n  {:<32} {memory}", "ratio of times", "ratio of memory");
        // The host's own caches are outgrown too.
        let native = Spread::of((0..bench.rounds()).map(|_| {
            let [base, tenfold] = [&base, &tenfold].map(|job| {
                let start = Instant::now();
                workshop.on_host(&format!("cd input; ({}) > /dev/null", job.script));
                start.elapsed()
            });
            tenfold.div_duration_f64(base)
        }));
        println!("  {:<32} {native}", "ratio of times on the host");
        bench.expect("growth against the host's", time.median / native.median, ..=1.5);
        bench.expect("ratio of memory", memory.median, ..=10.0);
    }
    Ok(())
}

pub fn memory(bench: &mut Bench) -> Result<(), Missing> {
    let workshop = Workshop::new(Kernel::find(Series::V6_12)?)?;
    println!("\nmemory: the VMM's own, beyond guest RAM, at its highest");
    // Every cache is full well before the time is up.
    let script =
        "for n in 1 2 3 4; do /usr/bin/timeout 25 /usr/bin/gcc -O2 -S -o $n.s large.i & done; wait";
    for job in [GCC, Job { name: "four of those", script, cpus: 4, ..GCC }] {
        let what = format!("MiB for {} under perf record -b, {} vCPUs", job.name, job.cpus);
        bench.expect(&what, measure(workshop.vm(&[&job], job.cpus, true)).1, ..=MEMORY_LIMIT);
    }
    kvm()?;
    let vm = Vm::new().args(["--accel", "kvm", "--vpmu", "lbr"]);
    let peak = watch(vm.args(["--cmdline", "mode=time hz=1000 rounds=500000"])).1;
    bench.expect("MiB for the built-in guest, sampling on KVM", peak, ..=16.0);
    Ok(())
}
