//! The further checks of `perfvisor doctor --test`. Each gives a line:
//!
//! ```text
//! lbr-check: counts instructions=200000 branches=100000 loops=100000
//! lbr-check: cost plain=61000000 sampled=63000000 count=85
//! lbr-check: holding
//! ```
//!
//! It holds until a byte comes on the console, so that the host can move the VM through a snapshot.

use core::arch::asm;
use core::hint::black_box;

use crate::event::{Counter, Event, Mode};
use crate::workload::{NOBODY, TASKS};
use crate::{Tally, sys};

/// About as many cycles as `perf record` leaves between samples, so that the vCPU runs natively between.
const LONG_PERIOD: u64 = 2_000_003;
/// Each timed run lasts at least this many nanoseconds, and the fastest of so many counts.
const SHORTEST_RUN: u64 = 40_000_000;
const RUNS: usize = 5;

pub fn run() {
    crate::sample_in_turns(Mode::CallStack, "call-stack-apart", [0, 1]);
    sys::run_on(0);
    count();
    sample_seldom();
    hold();
}

/// The difference between two loops' counts is that of the loops alone.
fn count() {
    const LOOPS: u64 = 100_000;
    let [instructions, branches] = [Counter::INSTRUCTIONS, Counter::BRANCHES].map(|what| {
        let counter = Counter::open(what);
        let [short, long] =
            [LOOPS, 2 * LOOPS].map(|loops| counted_loop(&counter, black_box(loops)));
        long.wrapping_sub(short)
    });
    report!("counts instructions={instructions} branches={branches} loops={LOOPS}");
}

#[inline(never)]
fn counted_loop(counter: &Counter, loops: u64) -> u64 {
    let before = counter.read();
    // SAFETY: touches one scratch register.
    unsafe { asm!("2: dec {0}", "jnz 2b", inout(reg) loops => _, options(nomem, nostack)) };
    counter.read() - before
}

fn sample_seldom() {
    let task = &TASKS[0];
    let time = |rounds| {
        let start = sys::now();
        task.spin(rounds);
        sys::now() - start
    };
    // The time of a run may be mostly the host's, so it is taken twice.
    let mut rounds = 1 << 22;
    while time(rounds).min(time(rounds)) < SHORTEST_RUN && rounds < 1 << 28 {
        rounds *= 2;
    }
    let (mut tally, mut plain, mut best) = (Tally::default(), u64::MAX, (u64::MAX, 0));
    for _ in 0..RUNS {
        plain = plain.min(time(rounds));
        let event = Event::open(Mode::Branches, LONG_PERIOD).expect("perf_event_open");
        let (sampled, before) = (time(rounds), tally.samples);
        tally.add(&event, task, Mode::Branches);
        event.close();
        best = best.min((sampled, tally.samples - before));
    }
    tally.report("seldom", 0);
    report!("cost plain={plain} sampled={} count={}", best.0, best.1);
}

/// A task enters its chain of calls once, before the snapshot, and its samples after that must have it.
fn hold() {
    const ENOUGH_BYTES: u64 = 4 << 10;
    const PATIENCE_IN_NAPS: u32 = 2000;
    let (task, go) = (&TASKS[1], sys::pipe());
    let child = sys::fork();
    if child == 0 {
        sys::run_on(1);
        sys::read_byte(go[0]);
        task.run(NOBODY, NOBODY, u64::MAX);
    }
    let file = Event::watch(child, Mode::CallStack, LONG_PERIOD).expect("perf_event_open");
    let wait_for_samples = |event: &Event| {
        (0..PATIENCE_IN_NAPS).take_while(|_| event.size() < ENOUGH_BYTES).for_each(|_| sys::nap());
    };
    sys::write(go[1], b"!");
    wait_for_samples(&Event::map(file));
    report!("holding");
    sys::read_byte(0);

    let (event, mut tally) = (Event::map(file), Tally::default());
    wait_for_samples(&event);
    tally.add(&event, task, Mode::CallStack);
    tally.report("restored", 0);
}
