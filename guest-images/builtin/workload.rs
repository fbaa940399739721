//! The ring-3 program that the checks profile, and its symbols.

use core::fmt;
use core::hint::black_box;

/// Defines functions that stay out of line, in a section of their own, and lists their names.
macro_rules! symbols {
    ($($(#[$doc:meta])* $vis:vis fn $name:ident $parameters:tt -> $result:ty $body:block)*) => {
        $(
            $(#[$doc])*
            #[inline(never)]
            #[unsafe(link_section = ".text.workload")]
            $vis fn $name $parameters -> $result $body
        )*

        fn symbols() -> impl Iterator<Item = (u64, &'static str)> {
            [$(($name as *const () as u64, stringify!($name))),*].into_iter()
        }
    };
}

symbols! {
    /// Calls the exercises through a table, in an order that depends on their results.
    pub fn run_exercises(seed: u64) -> u64 {
        let exercises: [fn(u64) -> u64; 4] = black_box([collatz, gcd, fibonacci, count_primes]);
        let mut state = seed;
        for _ in 0..black_box(256) {
            state = next_random(state);
            state += exercises[(state >> 30) as usize % 4](state >> 8 & 0xFF_FFFF);
        }
        state
    }

    fn next_random(state: u64) -> u64 {
        state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1) >> 16
    }

    fn collatz(input: u64) -> u64 {
        let (mut n, mut steps) = (input % 32 + 1, 0);
        while n != 1 {
            n = if n.is_multiple_of(2) { n / 2 } else { black_box(3 * n + 1) };
            steps += 1;
        }
        steps
    }

    fn gcd(input: u64) -> u64 {
        let (mut a, mut b) = (input, 832_040);
        while b != 0 {
            (a, b) = (b, a % b);
        }
        a
    }

    fn fibonacci(input: u64) -> u64 {
        match input % 8 {
            n @ (0 | 1) => n,
            n => fibonacci(n - 1) + black_box(fibonacci(n - 2)),
        }
    }

    fn count_primes(input: u64) -> u64 {
        let mut primes = 0;
        for n in 2..input % 16 {
            primes += u64::from(is_prime(n));
        }
        primes
    }

    fn is_prime(n: u64) -> bool {
        let mut divisor = 2;
        while divisor * divisor <= n {
            if n.is_multiple_of(divisor) {
                return false;
            }
            divisor += 1;
        }
        true
    }
}

unsafe extern "C" {
    static workload_start: u8;
    static workload_end: u8;
}

/// A place in the workload.
#[derive(Clone, Copy)]
pub struct Symbol {
    pub name: &'static str,
    pub start: u64,
    pub offset: u64,
}

impl Symbol {
    /// Returns `None` for an address outside the workload.
    pub fn at(address: u64) -> Option<Self> {
        let section = &raw const workload_start as u64..&raw const workload_end as u64;
        let before = symbols().filter(|&(start, _)| start <= address);
        let (start, name) = before.max_by_key(|&(start, _)| start)?;
        section.contains(&address).then_some(Self { name, start, offset: address - start })
    }
}

impl fmt::Display for Symbol {
    /// Pads on the right to the width asked for.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut length = self.name.len();
        f.write_str(self.name)?;
        if self.offset != 0 {
            write!(f, "+{:#x}", self.offset)?;
            length += "+0x".len() + self.offset.ilog2() as usize / 4 + 1;
        }
        write!(f, "{:1$}", "", f.width().unwrap_or(0).saturating_sub(length))
    }
}
