//! The benchmarks' ring-3 program: a bytecode interpreter with hundreds of hot branches.
//!
//! Its 64 operations differ in cost: some multiply, some divide, each loops its own number of
//! times. In the memory-bound variant a quarter of them also miss the cache on every turn.

use core::hint::black_box;

const PROGRAM_LENGTH: usize = 256;

type Operation = fn(&mut Interpreter);

pub struct Interpreter {
    accumulator: u64,
    program: [u8; PROGRAM_LENGTH],
    /// Empty, or a power of two in length.
    heap: &'static [u64],
}

macro_rules! operations {
    ($($row:literal)*) => { [$(operations!(@row $row: 0 1 2 3 4 5 6 7)),*] };
    (@row $row:literal: $($column:literal)*) => { [$(operation::<$row, $column>),*] };
}

static OPERATIONS: [[Operation; 8]; 8] = operations!(0 1 2 3 4 5 6 7);

impl Interpreter {
    pub fn new(heap: &'static [u64]) -> Self {
        let mut random = 1;
        let program = core::array::from_fn(|_| {
            random = scramble(random);
            (random >> 58) as u8
        });
        Self { accumulator: 1, program, heap }
    }

    /// Runs the program once: some 1,500 taken branches.
    #[inline(never)]
    pub fn round(&mut self) {
        for index in 0..PROGRAM_LENGTH {
            let opcode = usize::from(self.program[index]);
            OPERATIONS[opcode / 8 % 8][opcode % 8](self);
        }
    }

    pub fn result(&self) -> u64 {
        self.accumulator
    }
}

fn scramble(value: u64) -> u64 {
    (value ^ value >> 29).wrapping_mul(0x9E37_79B9_7F4A_7C15).wrapping_add(1)
}

fn operation<const ROW: u64, const COLUMN: u64>(interpreter: &mut Interpreter) {
    let mut value = scramble(interpreter.accumulator ^ (ROW * 8 + COLUMN));
    for _ in 0..black_box(1 + COLUMN % 4) {
        if value >> 61 <= ROW {
            value = black_box(value.rotate_left(7) ^ COLUMN);
        } else if COLUMN == 7 {
            value ^= value / black_box(ROW + 3);
        }
        if ROW < 2 && !interpreter.heap.is_empty() {
            value ^= interpreter.heap[(value >> 32) as usize & (interpreter.heap.len() - 1)];
        }
        value = scramble(value);
    }
    interpreter.accumulator = value;
}
