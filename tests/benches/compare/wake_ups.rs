//! The VMM's system calls when two vCPUs on KVM wake each other, against the last release's.
//!
//! This always runs in the rig, where it is root and can count them with a tracepoint.

use std::process::Command;

use perfvisor_tests::rig::{self, recorded, recording};
use perfvisor_tests::{Kernel, Missing, Scratch, Series, host, perf, tool};

use crate::paired::Bench;
use crate::release;

const ROUND_TRIPS: u32 = 2000;
const EVENT: &str = "raw_syscalls:sys_enter";
const MAX_RATIO: f64 = 0.5;

pub fn run(bench: &mut Bench) -> Result<(), Missing> {
    let (kernel, scratch) = (Kernel::find(Series::V6_12)?, Scratch::new());
    scratch.compile("ping_pong.c", &["-O1"]);
    let mut strip = Command::new(tool("strip")?);
    host(strip.arg("-o").arg(scratch.join("release")).arg(release::binary()?)).success();
    let sides = [("ours", "$PERFVISOR"), ("theirs", "./release")];
    let script = sides.map(|(name, binary)| {
        let count = format!(
            "mkfifo /run/{name}.in /run/{name}.out
            {binary} --accel kvm --cpus 2 --memory 256M --kernel $KERNEL --console {name}.console \
                --cmdline 'quiet cryptomgr.notests' -- ./ping_pong {ROUND_TRIPS} \
                </run/{name}.in >/run/{name}.out &
            exec 3>/run/{name}.in 4</run/{name}.out; read line <&4
            perf stat -x, -e {EVENT} -p $! -- sh -c 'echo >&3; read line <&4'
            echo >&3; wait $!"
        );
        recording(name, &count)
    });
    let script =
        format!("mount -t tracefs none /sys/kernel/tracing\n{}rm release", script.concat());
    rig::run_in_rig(&scratch, &kernel, rig::Host::default(), &script)?;

    let [ours, theirs] = sides.map(|(name, _)| {
        let counts = perf::stat_count(&recorded(scratch.path(), name).success().stderr(), EVENT);
        counts[0] as f64 / f64::from(ROUND_TRIPS)
    });
    println!("\nkvm-wake-ups: system calls for a round trip through two pipes, in the rig");
    println!("  {ours:.1}, and {theirs:.1} in the last release");
    bench.expect("ratio", ours / theirs, ..=MAX_RATIO);
    Ok(())
}
