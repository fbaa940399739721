//! The modes that tests and benchmarks use. They print `key=value` pairs.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicU64, AtomicUsize};

use crate::boot;
use crate::call_stack::Climber;
use crate::interpreter::Interpreter;
use crate::lbr::{self, Area};
use crate::options::Options;
use crate::pmu::{self, Pmu};
use crate::profile::{self, PROFILE};
use crate::sampler::{self, Sampler};
use crate::tables::{MAX_CPUS, Processor};
use crate::trap::in_ring_3;
use crate::x86::{self, msr};

/// Makes the interpreter, with a heap far larger than any cache if it is to be memory-bound.
pub fn interpreter(cpu: &mut Processor, options: &Options, memory_end: usize) -> Interpreter {
    const HEAP_START: usize = 16 << 20;
    const HEAP_SIZE: usize = 128 << 20;
    const WORDS_PER_PAGE: usize = 512;
    let size = if options.memory_bound { HEAP_SIZE } else { 0 };
    assert!(size == 0 || HEAP_START + size <= memory_end, "bound=memory needs --memory 144M");
    // SAFETY: this RAM exists, is mapped, lies above the image, and has no other user.
    let heap = unsafe { core::slice::from_raw_parts_mut(HEAP_START as *mut u64, size / 8) };
    in_ring_3(cpu, || {
        // Pages that were never written would all share one frame on the host.
        heap.iter_mut().step_by(WORDS_PER_PAGE).zip(1..).for_each(|(word, page)| *word = page);
        Interpreter::new(heap)
    })
}

/// Runs the interpreter for a fixed amount of work, sampled if a rate is given.
pub fn time(cpu: &mut Processor, pmu: Pmu, options: &Options, mut interpreter: Interpreter) {
    let profile = PROFILE.take();
    let mut ticks = 0;
    let work = || {
        let start = x86::rdtsc();
        (0..options.rounds).for_each(|_| interpreter.round());
        ticks = x86::rdtsc() - start;
    };
    if let Some(period) = pmu::tsc_hz().checked_div(options.hz) {
        let mut sampler = Sampler::on_cycles(&pmu, period);
        let last_samples = sampler.run(cpu, work);
        in_ring_3(cpu, || profile.add_stacks(last_samples));
    } else {
        in_ring_3(cpu, work);
    }
    println!(
        "microseconds={} samples={} median_depth={} result={}",
        ticks * 1000 / (pmu::tsc_hz() / 1000),
        sampler::taken(),
        profile.median_depth(),
        interpreter.result(),
    );
}

/// Prints how often each branch was seen. Returns whether all of them match the code.
pub fn profile(cpu: &mut Processor, pmu: Pmu, options: &Options, mut program: Interpreter) -> bool {
    assert!(pmu.lbr_depth != 0, "mode=profile needs --vpmu lbr");
    let profile = PROFILE.take();
    let mut sampler = match pmu::tsc_hz().checked_div(options.hz) {
        Some(period) => Sampler::on_cycles(&pmu, period),
        None => Sampler::every_branch(&pmu),
    };
    let mut rounds_left = options.rounds;
    while rounds_left != 0 {
        let samples = sampler.run(cpu, || {
            while rounds_left != 0 && sampler::taken() < sampler::SLOTS / 2 {
                program.round();
                rounds_left -= 1;
            }
        });
        in_ring_3(cpu, || profile.add_stacks(samples));
    }
    println!("samples={} median_depth={}", profile.samples(), profile.median_depth());
    let edges = in_ring_3(cpu, || profile.ranked());
    for edge in edges {
        println!("edge={:x}-{:x} count={}", edge.record.from, edge.record.to, edge.count);
    }
    edges.iter().all(|edge| profile::matches_code(&edge.record))
}

static STEPS_EACH: AtomicU64 = AtomicU64::new(0);
static FINISHED: AtomicUsize = AtomicUsize::new(0);
static LOST: AtomicUsize = AtomicUsize::new(0);
static FOREIGN: AtomicUsize = AtomicUsize::new(0);

/// Has every processor keep a call stack of its own. Returns whether all stayed intact.
pub fn switch(cpu: &mut Processor, pmu: Pmu, options: &Options) -> bool {
    let count = boot::processor_count();
    assert!(pmu.lbr_depth != 0, "mode=switch needs --vpmu lbr");
    assert!(count <= MAX_CPUS, "mode=switch takes at most {MAX_CPUS} vCPUs");
    STEPS_EACH.store(options.rounds, SeqCst);
    boot::start_other_processors();
    keep_call_stack(cpu, 0);
    while FINISHED.load(SeqCst) < count {
        core::hint::spin_loop();
    }
    let (lost, foreign) = (LOST.load(SeqCst), FOREIGN.load(SeqCst));
    println!("cpus={count} steps={} lost={lost} foreign={foreign}", options.rounds);
    (lost, foreign) == (0, 0)
}

/// One processor's part in [`switch`]. It never restores its stack: only the VMM can keep it.
pub fn keep_call_stack(cpu: &mut Processor, index: usize) {
    let pmu = Pmu::detect();
    let mut climber = Climber::new(cpu, 0, index, pmu.lbr_depth - index % 4);
    let mut stack = Area::new();
    lbr::reset(&pmu);
    x86::wrmsr(msr::LBR_CTL, lbr::CTL_USER_CALL_STACK);
    for _ in 0..STEPS_EACH.load(SeqCst) {
        climber.step(cpu);
        stack.save(&pmu);
        let (lost, foreign) = climber.lost_and_foreign(&stack);
        LOST.fetch_add(lost, SeqCst);
        FOREIGN.fetch_add(foreign, SeqCst);
    }
    FINISHED.fetch_add(1, SeqCst);
}
