//! Two processes that take turns on one CPU, for the cost of a host timer in one of them.
//!
//! Left to the scheduler, one's timer would fire in the other's turn and be charged to it. Here the
//! one that waits is stopped, so it sets no new timer. The turns are short enough for both to meet
//! the same drift in the host's speed.

use std::thread;
use std::time::Duration;

use perfvisor_tests::{Run, Running, Vm};
use rustix::process::Signal;
use rustix::thread::sched_getcpu;

use crate::paired::on_cpu;

const TURN: Duration = Duration::from_millis(100);

pub fn take_turns(sides: [Vm; 2]) -> [Run; 2] {
    let mut sides = on_cpu(sched_getcpu(), || sides.map(Vm::spawn));
    sides.iter().for_each(|side| side.signal(Signal::STOP));
    while !sides.iter_mut().all(Running::has_ended) {
        for side in &mut sides {
            if !side.has_ended() {
                side.signal(Signal::CONT);
                thread::sleep(TURN);
                side.signal(Signal::STOP);
            }
        }
    }
    sides.map(Running::wait)
}

/// The CPU time that interruptions at `hz` added to the peer's.
///
/// The first of each turn shares the exit and the cold caches that the peer pays for too. It is
/// taken to have shown nothing, which counts against us.
pub fn added_seconds([seconds, peer_seconds]: [f64; 2], hz: u32) -> f64 {
    let per_turn = f64::from(hz) * TURN.as_secs_f64();
    (seconds - peer_seconds) * per_turn / (per_turn - 1.0)
}
