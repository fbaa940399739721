//! What this host charges for a timer's exit alone, with no VMM: the floor under every sample.

use std::process::Command;

use perfvisor_tests::{Run, Scratch, Vm};

use crate::paired::{Bench, Spread};
use crate::turns::{added_seconds, take_turns};

/// Some seconds' worth.
const COUNT: u64 = 4_000_000_000;
/// KVM swaps XCR0 at each entry and exit if the guest's is not the host's. Ours is x87, SSE and AVX.
const GUESTS: [(&str, u64); 2] = [("no XSAVE", 0), ("our XCR0", 0b111)];

/// The most that a sample may cost, in bare exits. A host's own cost decides any share of the run time.
pub const MOST_EXITS: f64 = 2.5;

/// Prints the costs, and returns the microseconds of an exit with our XCR0.
pub fn report(bench: &Bench, hz: u32) -> f64 {
    let scratch = Scratch::new();
    let program = scratch.compile("bare_exit.c", &["-O2"]);
    let [_, ours] = GUESTS.map(|(guest, xcr0)| {
        let side = |hz: u32| {
            let arguments = [hz.into(), COUNT, xcr0].map(|number| number.to_string());
            Vm::with_process(Command::new(&program)).args(arguments)
        };
        let (each, ratios): (Vec<_>, Vec<_>) = (0..bench.rounds())
            .map(|_| {
                let [[stops, seconds], [_, peer_seconds]] = take_turns([hz, 0].map(side)).map(read);
                let added = added_seconds([seconds, peer_seconds], hz);
                (1e6 * added / stops, 1.0 + added / peer_seconds)
            })
            .unzip();
        let (each, ratio) = (Spread::of(each), Spread::of(ratios).median);
        println!("  {:<32} {each} µs, a ratio of {ratio:.3}", format!("a bare exit, {guest}"));
        each.median
    });
    ours
}

fn read(run: Run) -> [f64; 2] {
    let printed = run.success().stdout();
    let mut numbers = printed.split_whitespace().map(|word| word.parse::<f64>().unwrap());
    [(); 2].map(|()| numbers.next().expect("it prints its stops and its time"))
}
