//! When stubs can exist, and when they end.

use std::fs;

use perfvisor_tests::fleet::eventually;
use perfvisor_tests::{Vm, need, rig, stubs};
use rustix::process::Signal;

/// The state and the parent of the process `pid`.
fn status(pid: u32) -> Option<(char, u32)> {
    let text = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = text.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.parse().ok()?, fields.next()?.parse().ok()?))
}

fn children(parents: &[u32]) -> Vec<u32> {
    let names = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
    let pids = names.filter_map(|name| name.to_str()?.parse().ok());
    pids.filter(|&pid| status(pid).is_some_and(|(_, parent)| parents.contains(&parent))).collect()
}

#[test]
fn no_stub_outlives_the_vmm() {
    need!(stubs());
    for signal in [Signal::KILL, Signal::TERM] {
        let vm = Vm::new().args(["--accel", "process", "--cpus", "2", "--cmdline"]);
        let vm = vm.arg("mode=time rounds=100000000").spawn();
        let family = eventually("a stub that runs guest code", || {
            let zygotes = children(&[vm.id()]);
            let stubs = children(&zygotes);
            let is_running = |&pid: &u32| status(pid).is_some_and(|(state, _)| state == 'R');
            (zygotes.len() == 2 && stubs.iter().any(is_running)).then(|| [zygotes, stubs].concat())
        });
        vm.signal(signal);
        vm.wait();
        let has_ended = |&pid: &u32| status(pid).is_none_or(|(state, _)| state == 'Z');
        eventually("the end of every stub", || family.iter().all(has_ended).then_some(()));
    }
}

#[test]
fn a_host_that_refuses_stubs_gets_the_engine_and_the_reason() {
    let refusing = || {
        Vm::traced(["-o", "/dev/null", "--trace=close_range", "--inject=close_range:error=EPERM"])
    };
    let reason = "refuses a process its own seccomp listener";
    need!(refusing()).arg("doctor").run().success().stdout_has(reason);
    need!(refusing()).args(["--accel", "process"]).run().exits(125).stderr_has(reason);
    if !rig::has_hardware_kvm() {
        need!(refusing()).run().success().stderr_has("using --accel soft: ").stderr_has(reason);
    }
}
