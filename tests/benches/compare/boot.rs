//! A boot to `-- true`, against the engine's alone and QEMU TCG's boot of the same kernel.

use perfvisor_tests::{Kernel, Missing, Scratch, Series, Vm};

use crate::paired::Bench;
use crate::qemu;

const MARKER: &str = "reached-init";

pub fn run(bench: &mut Bench) -> Result<(), Missing> {
    let kernel = Kernel::find(Series::V6_12)?;
    let scratch = Scratch::new();
    // The least that QEMU can do: an init that says it has run, and powers off.
    let guest = qemu::Guest::new(&kernel, &scratch.join("root"), &format!("echo {MARKER}"))?;

    let ours = |accel| {
        let vm = Vm::new().args(["--accel", accel, "--vpmu", "lbr", "--memory", qemu::MEMORY]);
        let vm = vm.args(["--cpus", "1", "--kernel"]).arg(kernel.image()).dir(scratch.path());
        vm.command(["true"]).run().success().elapsed()
    };
    let title = format!("boot: Linux {}, one vCPU", kernel.release());
    let default = ("perfvisor -- true", || ours("auto"));
    let ratio = bench.compare(&title, default, ("--accel soft", || ours("soft")));
    bench.expect("ratio", ratio.median, ..=1.1);
    let peer = || guest.run(1).stdout_has(MARKER).elapsed();
    let ratio = bench.compare(&title, default, ("QEMU TCG", peer));
    bench.expect("ratio", ratio.median, ..=0.7);
    Ok(())
}
