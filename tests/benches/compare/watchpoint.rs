//! The hits of a guest's watchpoint, against as many signals from INT3.

use std::time::Duration;

use perfvisor_tests::{Kernel, Missing, Scratch, Series, Vm};

use crate::paired::Bench;

const MAX_RATIO: f64 = 5.0;

pub fn run(bench: &mut Bench) -> Result<(), Missing> {
    let kernel = Kernel::find(Series::V6_12)?;
    let scratch = Scratch::new();
    scratch.compile("watched.c", &["-O1"]);
    let time = |command: &str| {
        let run = Vm::linux(&kernel).dir(scratch.path()).shell(command).run();
        Duration::from_nanos(run.success().stdout().trim().parse().unwrap())
    };
    let ratio = bench.compare(
        "watchpoint: 2,000 signals",
        ("from a watchpoint", || time("./watched")),
        ("from INT3", || time("./watched int3")),
    );
    bench.expect("ratio", ratio.median, ..=MAX_RATIO);
    Ok(())
}
