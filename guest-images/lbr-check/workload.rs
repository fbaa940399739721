//! Two copies of one piece of code whose every branch is known, so that a record from the other
//! task is as wrong as one that is made up.

use crate::event::Record;

/// No file: a task's reads and writes fail at once.
pub const NOBODY: i32 = -1;

/// A source and a target.
type Edge = [u64; 2];

/// One copy, as the assembly below lays it out.
#[repr(C)]
pub struct Task {
    entry: extern "C" fn(input: i32, output: i32, turns: u64, rounds: u64),
    /// The branches of the inner loop, each followed by the one before it in time.
    round: [Edge; 3],
    /// The calls that lead to the loop, innermost first.
    chain: [Edge; 3],
}

core::arch::global_asm!(
    ".pushsection .rodata.tasks, \"a\"",
    ".balign 8",
    ".global TASKS",
    "TASKS:",
    ".popsection",
    ".rept 2",
    "2:  movq xmm0, rcx", // SYSCALL changes RCX.
    "23: call 3f",
    "    ret",
    "3:  call 4f",
    "    ret",
    "4:  call 5f",
    "    ret",
    "5:  mov r8d, edi",
    "    mov r9d, esi",
    "    mov r10, rdx",
    "    lea rsi, [rsp - 16]", // The token that the tasks pass to each other.
    "    mov edx, 1",
    "6:  mov edi, r8d",
    "    xor eax, eax", // read
    "    syscall",
    "    movq rcx, xmm0",
    "7:  call 22f",
    "8:  dec ecx",
    "9:  jnz 7b",
    "    mov edi, r9d",
    "    mov eax, 1", // write
    "    syscall",
    "    dec r10",
    "    jnz 6b",
    "    ret",
    "22: ret",
    ".pushsection .rodata.tasks, \"a\"",
    ".quad 2b",
    ".quad 9b, 7b, 22b, 8b, 7b, 22b",
    ".quad 4b, 5b, 3b, 4b, 23b, 3b",
    ".popsection",
    ".endr",
);

// SAFETY: the assembly above defines two of these, in read-only memory.
unsafe extern "C" {
    pub safe static TASKS: [Task; 2];
}

impl Task {
    /// Waits for a byte on `input`, loops, and passes the byte to `output`, `turns` times.
    pub fn run(&self, input: i32, output: i32, turns: u64) {
        (self.entry)(input, output, turns, 10_000);
    }

    /// Only loops, `rounds` times.
    pub fn spin(&self, rounds: u64) {
        (self.entry)(NOBODY, NOBODY, 1, rounds);
    }

    /// Whether the stack is an unbroken run of this task's loop.
    pub fn is_its_loop(&self, stack: &[Record]) -> bool {
        let follows =
            |phase| edges(stack).eq(self.round.into_iter().cycle().skip(phase).take(stack.len()));
        stack.len() >= self.round.len() && (0..self.round.len()).any(follows)
    }

    /// Whether the stack starts with this task's chain of calls, with or without the loop's own.
    pub fn is_its_chain(&self, stack: &[Record]) -> bool {
        let in_leaf = edges(stack).next() == Some(self.round[2]);
        edges(stack).skip(in_leaf.into()).take(self.chain.len()).eq(self.chain)
    }
}

fn edges(stack: &[Record]) -> impl Iterator<Item = Edge> {
    stack.iter().map(|&[from, to, _flags]| [from, to])
}
