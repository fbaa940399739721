//! A boot to `-- true`, against QEMU TCG's boot of the same kernel.

use perfvisor_tests::{Kernel, Missing, Scratch, Series, Vm};

use crate::paired::Bench;
use crate::qemu;

const MARKER: &str = "reached-init";
const MAX_RATIO: f64 = 0.7;

pub fn run(bench: &mut Bench) -> Result<(), Missing> {
    let kernel = Kernel::find(Series::V6_12)?;
    let scratch = Scratch::new();
    // The least that QEMU can do: an init that says it has run, and powers off.
    let guest = qemu::Guest::new(&kernel, &scratch.join("root"), &format!("echo {MARKER}"))?;

    let ours = || {
        let vm = Vm::new().args(["--accel", "soft", "--vpmu", "lbr", "--memory", qemu::MEMORY]);
        let vm = vm.args(["--cpus", "1", "--kernel"]).arg(kernel.image()).dir(scratch.path());
        vm.command(["true"]).run().success().elapsed()
    };
    let peer = || guest.run(1).stdout_has(MARKER).elapsed();
    let title = format!("boot: Linux {}, one vCPU", kernel.release());
    let ratio = bench.compare(&title, ("perfvisor -- true", ours), ("QEMU TCG", peer));
    bench.expect("ratio", ratio.median, ..=MAX_RATIO);
    Ok(())
}
