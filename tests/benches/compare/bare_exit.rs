//! What this host charges for a timer's exit alone, with no VMM: the floor under every sample.

use std::process::Command;

use perfvisor_tests::{Scratch, host};

use crate::paired::{Bench, Spread, side_by_side, slowdown};

/// Some seconds' worth.
const TURNS: u64 = 4_000_000_000;
/// KVM swaps XCR0 at each entry and exit if the guest's is not the host's. Ours is x87, SSE and AVX.
const GUESTS: [(&str, u64); 2] = [("no XSAVE", 0), ("our XCR0", 0b111)];

pub fn report(bench: &Bench, hz: u32) {
    let scratch = Scratch::new();
    let program = scratch.compile("bare_exit.c", &["-O2"]);
    for (guest, xcr0) in GUESTS {
        let run = |hz: u32| {
            let arguments = [hz.into(), TURNS, xcr0].map(|number| number.to_string());
            let output = host(Command::new(&program).args(arguments));
            let printed = output.success().stdout();
            let mut numbers = printed.split_whitespace().map(|word| word.parse::<f64>().unwrap());
            [(); 2].map(|()| numbers.next().expect("it prints its stops and its time"))
        };
        let each = Spread::of((0..bench.rounds()).map(|_| {
            let ([stops, seconds], [_, peer_seconds]) = side_by_side(|| run(hz), || run(0));
            1e6 * (seconds - peer_seconds) / stops
        }));
        let ratio = slowdown(each.median / 1e6, hz);
        println!("  {:<32} {each} µs, a ratio of {ratio:.3}", format!("a bare exit, {guest}"));
    }
}
