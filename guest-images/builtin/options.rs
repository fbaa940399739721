//! The kernel command line, which picks the modes that tests and benchmarks use.

#[derive(Clone, Copy)]
pub enum Mode {
    /// Check the PMU and show a profile.
    Check,
    /// Time the interpreter while it is sampled.
    Time,
    /// Print the interpreter's branch frequencies.
    Profile,
    /// Keep a call stack on every processor.
    Switch,
}

#[derive(Clone, Copy)]
pub struct Options {
    pub mode: Mode,
    /// How much work to do.
    pub rounds: u64,
    /// Samples a second. With 0, `time` takes none and `profile` counts every branch.
    pub hz: u64,
    /// Whether the interpreter misses the cache.
    pub memory_bound: bool,
}

impl Options {
    pub fn parse(command_line: &str) -> Self {
        let mut options = Self { mode: Mode::Check, rounds: 1000, hz: 0, memory_bound: false };
        // Loaders put the image's name first; it has no equals sign.
        for (key, value) in command_line.split(' ').filter_map(|word| word.split_once('=')) {
            match (key, value, value.parse()) {
                ("mode", "check", _) => options.mode = Mode::Check,
                ("mode", "time", _) => options.mode = Mode::Time,
                ("mode", "profile", _) => options.mode = Mode::Profile,
                ("mode", "switch", _) => options.mode = Mode::Switch,
                ("bound", "compute", _) => options.memory_bound = false,
                ("bound", "memory", _) => options.memory_bound = true,
                ("rounds", _, Ok(rounds)) => options.rounds = rounds,
                ("hz", _, Ok(hz @ ..=1_000_000)) => options.hz = hz,
                _ => panic!(
                    "`{key}={value}` is not one of mode=check|time|profile|switch, \
                     bound=compute|memory, rounds=N and hz=N (up to a million)"
                ),
            }
        }
        options
    }
}
