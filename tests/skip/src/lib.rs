//! Lets a test that cannot run on this host say so where it will be seen.

use std::fmt::Display;
use std::io::{self, Write};

/// Says that the calling test is skipped, and why.
pub fn because(reason: impl Display) {
    let thread = std::thread::current();
    // Unlike `eprintln!`, this is not captured, so it shows although the test passes.
    let _ = writeln!(io::stderr(), "SKIPPED {}: {reason}", thread.name().unwrap_or("test"));
}
