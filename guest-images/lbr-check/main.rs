//! The only process of a kernel under `check-kernel` and `doctor --test`. It samples two tasks that take
//! turns, in branch mode and then in call-stack mode, and reports through the kernel's log:
//!
//! ```text
//! lbr-check: started
//! lbr-check: branches errno=0 samples=80 true=79 empty=0 deepest=32
//! lbr-check: done
//! ```
//!
//! Each mode gives one line for each task. If there is a file `/self-test`, more checks follow.

#![no_std]
#![no_main]

#[macro_use]
mod sys;
mod event;
mod self_test;
mod workload;

use event::{Event, Mode};
use workload::{TASKS, Task};

/// How often each task runs, and so how often its LBRs are switched out and in.
const TURNS: u64 = 20;
/// A prime number of cycles, and far from any fraction of a turn, so that samples fall all over it.
const PERIOD: u64 = 8_713;

fn main() -> ! {
    report!("started");
    sample_in_turns(Mode::Branches, "branches", [0, 0]);
    sample_in_turns(Mode::CallStack, "call-stack", [0, 0]);
    if sys::exists(c"/self-test") {
        self_test::run();
    }
    report!("done");
    sys::reboot()
}

/// Runs each task on its one of `cpus`, and has it report under `name`.
fn sample_in_turns(mode: Mode, name: &str, cpus: [u32; 2]) {
    let pipes = [sys::pipe(), sys::pipe()];
    sys::write(pipes[0][1], b"!");
    for (index, task) in TASKS.iter().enumerate() {
        if sys::fork() == 0 {
            sys::run_on(cpus[index]);
            sample(task, (mode, name), pipes[index][0], pipes[1 - index][1], index == 0);
            sys::exit();
        }
    }
    TASKS.iter().for_each(|_| sys::wait());
}

/// Runs one task under its own event. It runs without one too, because the other task waits for it.
fn sample(task: &Task, (mode, name): (Mode, &str), input: i32, output: i32, goes_first: bool) {
    let event = Event::open(mode, PERIOD);
    task.run(input, output, TURNS);
    // Once this event stops, Linux no longer knows that the other task's LBRs need restoring.
    if goes_first {
        sys::read_byte(input);
    }
    let mut tally = Tally::default();
    event.iter().for_each(|event| tally.add(event, task, mode));
    tally.report(name, event.as_ref().err().map_or(0, |&errno| errno));
}

#[derive(Default)]
struct Tally {
    samples: u32,
    truthful: u32,
    empty: u32,
    deepest: usize,
}

impl Tally {
    /// Stops the event, and holds its samples against the task's code.
    fn add(&mut self, event: &Event, task: &Task, mode: Mode) {
        event.for_each_stack(|stack| {
            self.samples += 1;
            self.truthful += u32::from(match mode {
                Mode::Branches => task.is_its_loop(stack),
                Mode::CallStack => task.is_its_chain(stack),
            });
            self.empty += u32::from(stack.is_empty());
            self.deepest = stack.len().max(self.deepest);
        });
    }

    fn report(&self, name: &str, errno: i32) {
        let Self { samples, truthful, empty, deepest } = self;
        report!(
            "{name} errno={errno} samples={samples} true={truthful} empty={empty} deepest={deepest}"
        );
    }
}
