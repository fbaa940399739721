//! The translator under Linux.

use std::fs;
use std::time::Duration;

use perfvisor_tests::perf::{PerfData, assert_clean_log};
use perfvisor_tests::{Kernel, Scratch, Series, Vm, need, tool};

#[test]
fn no_mapping_is_both_writable_and_executable() {
    let kernel = need!(Kernel::find(Series::V6_12));
    let scratch = Scratch::new();
    let vm = Vm::linux(&kernel).args(["--accel", "soft"]).dir(scratch.path());
    let mut running = vm.shell("echo ready-now; sleep 600").spawn();
    running.wait_for("ready-now");

    let maps = fs::read_to_string(format!("/proc/{}/maps", running.id())).unwrap();
    let rights = |line: &str| line.split(' ').nth(1).unwrap().to_owned();
    let code: Vec<_> =
        maps.lines().filter(|line| line.contains("perfvisor-code")).map(rights).collect();
    assert!(code.contains(&"r-xs".into()) && code.contains(&"rw-s".into()), "{maps}");
    assert!(maps.lines().all(|line| !rights(line).contains("wx")), "{maps}");
}

#[test]
#[ignore = "takes ten minutes: cargo xtask stress"]
fn stress_ng_verifies_its_work_on_four_vcpus_under_perf() {
    let kernel = need!(Kernel::find(Series::V6_12));
    need!(tool("stress-ng"));
    let scratch = Scratch::new();
    let stress = "stress-ng --verify --metrics-brief --timeout 600 --temp-path /tmp \
        --cpu 1 --vm 1 --vm-bytes 64M --fork 1 --futex 1 --signal 1 --atomic 1";
    let run = Vm::linux(&kernel)
        .args(["--accel", "soft", "--vpmu", "lbr", "--cpus", "4"])
        .dir(scratch.path())
        .limit(Duration::from_secs(1200))
        .step("stress", &format!("perf record -N -b -a -F 99 -o perf.data -- {stress} 2>&1"))
        .step("log", "dmesg")
        .run();
    let report = run.step("stress");
    println!("{}", report.stdout());
    report.success().stdout_has("] successful run completed");
    assert_clean_log(&run.step("log").stdout());
    let data = PerfData::read(scratch.join("perf.data")).unwrap();
    println!("{} samples, median depth {}", data.samples.len(), data.median_depth());
    assert!(data.samples.len() > 10_000 && data.median_depth() >= 30);
}
