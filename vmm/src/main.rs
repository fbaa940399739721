//! A VMM whose guests get an Intel PMU with Architectural LBR on any x86-64 Linux host.

fn main() {}
