//! Turns sampling on for a part of every few milliseconds.
//!
//! Counting branches slows a guest down, and sampling by time favours slow code. Sampling on
//! branches inside short windows costs little, and gives each branch nearly the same chance.

use std::thread::sleep;
use std::time::Duration;

use super::ring::Switch;

/// Microseconds of each window, and on average of each gap.
const WINDOW: u64 = 1300;
const GAP: u64 = 2700;

/// Runs for the guest's life.
pub fn alternate(events: &[Switch]) {
    preempt_the_command();
    // The gaps vary, so that the windows keep step with no periodic work.
    for round in 0_u64.. {
        let gap = GAP / 2 + (round.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) % GAP;
        for (time, is_on) in [(WINDOW, false), (gap, true)] {
            sleep(Duration::from_micros(time));
            events.iter().for_each(|event| _ = event.set(is_on));
        }
    }
}

/// Otherwise a window would last until the scheduler's next tick.
#[allow(unsafe_code, reason = "rustix sets no scheduling policy")]
fn preempt_the_command() {
    let priority = libc::sched_param { sched_priority: 1 };
    // SAFETY: the call only reads `priority`.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_FIFO, &priority) };
}
