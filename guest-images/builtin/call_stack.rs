//! Ring-3 tasks whose call stack is known at every moment, to hold the LBRs against.

use core::hint::{black_box, spin_loop};

use crate::lbr::Area;
use crate::tables::{MAX_CPUS, Processor};
use crate::trap::{Task, TaskEntry, yield_to_kernel};

type Descend = extern "C" fn(usize, usize);

macro_rules! programs {
    ($($id:literal)*) => { [$((climb::<$id>, descend::<$id>)),*] };
}

/// Copies of one program at different addresses, so that a record names its owner.
static PROGRAMS: [(TaskEntry, Descend); MAX_CPUS] =
    programs!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);

extern "C" fn climb<const ID: usize>(deepest: usize) -> ! {
    loop {
        descend::<ID>(1, deepest);
    }
}

/// Reports its depth to the kernel on the way down, and again on the way up.
#[inline(never)]
extern "C" fn descend<const ID: usize>(depth: usize, deepest: usize) {
    // Keeps the compiler from merging the copies.
    black_box(ID);
    // PAUSE invites the VMM to run another vCPU on this thread.
    spin_loop();
    yield_to_kernel(depth);
    if depth < deepest {
        descend::<ID>(depth + 1, deepest);
        yield_to_kernel(depth);
    }
}

/// A task that calls itself down to some depth and returns, over and over.
pub struct Climber {
    task: Task,
    callee: u64,
    depth: usize,
}

impl Climber {
    pub fn new(cpu: &mut Processor, stack: usize, program: usize, deepest: usize) -> Self {
        let (entry, descend) = PROGRAMS[program];
        let task = Task::new(cpu, stack, entry, deepest);
        Self { task, callee: descend as usize as u64, depth: 0 }
    }

    /// Runs the task for one call or return.
    pub fn step(&mut self, cpu: &mut Processor) {
        self.depth = self.task.resume(cpu);
    }

    /// How many of the task's open calls `stack` lacks, and how many records are not its own.
    pub fn lost_and_foreign(&self, stack: &Area) -> (usize, usize) {
        let own = stack.records().iter().filter(|record| record.to == self.callee).count();
        let found = own.min(self.depth);
        (self.depth - found, stack.records().len() - found)
    }
}
