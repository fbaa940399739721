//! The only process of a kernel under `check-kernel`. It samples two tasks that take turns, in
//! branch mode and then in call-stack mode, and reports through the kernel's log:
//!
//! ```text
//! lbr-check: started
//! lbr-check: branches errno=0 samples=80 true=79 empty=0 deepest=32
//! lbr-check: done
//! ```
//!
//! Each mode gives one line for each task.

#![no_std]
#![no_main]

#[macro_use]
mod sys;
mod event;
mod workload;

use event::{Event, Mode};
use workload::{TASKS, Task};

/// How often each task runs, and so how often its LBRs are switched out and in.
const TURNS: u64 = 20;

fn main() -> ! {
    report!("started");
    for mode in [Mode::Branches, Mode::CallStack] {
        let pipes = [sys::pipe(), sys::pipe()];
        sys::write(pipes[0][1], b"!");
        for (index, task) in TASKS.iter().enumerate() {
            if sys::fork() == 0 {
                sample(task, mode, pipes[index][0], pipes[1 - index][1], index == 0);
                sys::exit();
            }
        }
        TASKS.iter().for_each(|_| sys::wait());
    }
    report!("done");
    sys::reboot()
}

/// Runs one task under its own event. It runs without one too, because the other task waits for it.
fn sample(task: &Task, mode: Mode, input: i32, output: i32, goes_first: bool) {
    let event = Event::open(mode);
    task.run(input, output, TURNS);
    // Once this event stops, Linux no longer knows that the other task's LBRs need restoring.
    if goes_first {
        sys::read_byte(input);
    }
    let (mut samples, mut truthful, mut empty, mut deepest) = (0, 0, 0, 0);
    if let Ok(event) = &event {
        event.for_each_stack(|stack| {
            samples += 1;
            truthful += u32::from(match mode {
                Mode::Branches => task.is_its_loop(stack),
                Mode::CallStack => task.is_its_chain(stack),
            });
            empty += u32::from(stack.is_empty());
            deepest = stack.len().max(deepest);
        });
    }
    let (name, errno) = (mode.name(), event.err().unwrap_or(0));
    report!(
        "{name} errno={errno} samples={samples} true={truthful} empty={empty} deepest={deepest}"
    );
}
