//! `perfvisor doctor --test`, and the trial that `--accel auto` gives a KVM.

use perfvisor_tests::rig::{self, recorded, recording};
use perfvisor_tests::{Kernel, Scratch, Series, Vm, need};
use serde_json::Value;

fn doctor(kernel: &Kernel) -> Vm {
    Vm::new().args(["doctor", "--test", "--kernel"]).arg(kernel.image())
}

/// The names of the accelerators that a report has tested.
#[track_caller]
fn tested(json: &[u8]) -> Vec<String> {
    let report: Value = serde_json::from_slice(json).unwrap();
    assert_eq!(report["passed"], true, "{report:#}");
    let sections = report["accelerators"].as_array().unwrap().iter();
    let sections = sections.filter(|section| section["skipped"].is_null());
    sections
        .inspect(|section| assert!(section["checks"].as_array().unwrap().len() >= 7, "{section:#}"))
        .map(|section| section["name"].as_str().unwrap().into())
        .collect()
}

#[test]
fn every_accelerator_of_this_host_passes() {
    let kernel = need!(Kernel::find(Series::V6_12));
    let run = doctor(&kernel).arg("--json").run();
    let tested = tested(run.success().stdout_bytes());
    let said = Vm::new().arg("doctor").run().stdout().into_owned();
    let is_picked = |name: &String| said.contains(&format!("--accel auto picks {name}"));
    assert!(tested.iter().any(is_picked) && tested.contains(&"soft".into()), "{tested:?}\n{said}");
}

#[test]
fn a_guest_that_does_not_boot_is_a_failure_and_bad_input_is_refused() {
    let (kernel, scratch) = (need!(Kernel::find(Series::V6_12)), Scratch::new());
    let mut image = std::fs::read(kernel.image()).unwrap();
    image[1 << 20..].fill(0);
    let test =
        |options: &str| Vm::new().dir(scratch.path()).arg("doctor").args(options.split(' ')).run();
    scratch.write("damaged", image);
    test("--test --accel soft --kernel damaged")
        .exits(1)
        .stdout_has("ok    built-in guest")
        .stdout_has("FAIL  branches          not reached: ");
    test("--test --kernel absent").exits(125).stderr_has("absent");
    test("--test --accel auto").exits(125).stderr_has("leave --accel out");
    test("--json").exits(125).stderr_has("--test");
}

#[test]
#[ignore = "takes minutes in the rig; run `cargo xtask kvm-self-test`"]
fn a_hardware_kvm_passes_and_is_used_only_while_it_does() {
    let (kernel, scratch) = (need!(Kernel::find(Series::V6_12)), Scratch::new());
    let auto = "$PERFVISOR -v --cmdline mode=time";
    let script = [
        ("first", auto.into()),
        ("second", auto.into()),
        (
            "failed",
            format!(
                "printf 'Exact counts' >cache/perfvisor/kvm-trials/$(ls cache/perfvisor/kvm-trials); {auto}"
            ),
        ),
        ("doctor", "$PERFVISOR doctor --test --json --kernel $KERNEL".into()),
        ("mended", auto.into()),
    ];
    let script = script.map(|(name, step): (_, String)| recording(name, &step)).concat();
    need!(rig::run_on_hardware_kvm(
        &scratch,
        &kernel,
        &format!("export XDG_CACHE_HOME=$PWD/cache\n{script}")
    ));
    let step = |name| recorded(scratch.path(), name);
    println!("{}", step("doctor").stdout());
    step("first")
        .success()
        .stderr_has("trying the built-in guest's checks")
        .stderr_has("using --accel kvm");
    assert!(!step("second").success().stderr_has("using --accel kvm").stderr().contains("trying"));
    assert!(
        !step("failed")
            .success()
            .stderr_has("checks (Exact counts)")
            .stderr()
            .contains("using --accel kvm")
    );
    assert!(tested(step("doctor").success().stdout_bytes()).contains(&"kvm".into()));
    step("mended").success().stderr_has("using --accel kvm");
}
