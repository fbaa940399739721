//! Runs that cannot succeed: each gives one clear message, and its own status.

use std::fs;

use perfvisor_tests::{Kernel, Output, Scratch, Series, Vm, need};

#[track_caller]
fn assert_fails_with(output: &Output, status: i32, message: &str) {
    output.exits(status).stderr_has(message);
    assert!(output.stdout().is_empty() && output.stderr().lines().count() == 1, "{output}");
}

#[test]
fn bad_input_is_refused_before_the_guest_starts() {
    let kernel = need!(Kernel::find(Series::V6_12));
    let other_kernel = need!(Kernel::find(Series::V6_1));
    let scratch = Scratch::new();
    scratch.write("file", "");
    let vm = || Vm::linux(&kernel).dir(scratch.path()).command(["true"]);

    let cases = [
        (vm().args(["--share", "absent:ro"]), "cannot share \"absent\""),
        (vm().args(["--share", "file"]), "Not a directory"),
        (vm().args(["--share", "/proc:ro"]), "never exported"),
        (vm().dir("/sys"), "cannot share the current directory"),
        (vm().args(["--modules", "absent"]), "cannot read the --modules folder"),
        (vm().arg("--modules").arg(other_kernel.modules()), "but the kernel is 6.12"),
    ];
    for (vm, message) in cases {
        let run = vm.run();
        assert_fails_with(&run, 125, message);
        assert_eq!(run.console(), "");
    }
    Vm::new().args(["--share", "."]).run().exits(125).stderr_has("COMMAND");
    Vm::new().args(["fetch-kernel", "latest"]).run().exits(125).stderr_has("such as 6.12");
}

#[test]
fn fetch_kernel_says_what_to_do_on_a_host_without_apt() {
    let scratch = Scratch::new();
    scratch.write("perfvisor/kernels/.fetch/lists/left-by-an-interrupted-fetch", "");
    let vm = Vm::new().env("PATH", scratch.path()).env("XDG_CACHE_HOME", scratch.path());
    vm.arg("fetch-kernel").run().exits(125).stderr_has("On another distribution");
    assert!(!scratch.join("perfvisor/kernels/.fetch").exists());
}

#[test]
fn a_program_that_the_guest_cannot_see_gives_127() {
    let kernel = need!(Kernel::find(Series::V6_12));
    let scratch = Scratch::new();
    let run = Vm::linux(&kernel).dir(scratch.path()).command(["/tmp/unshared/program"]).run();
    assert_fails_with(&run, 127, "add the folder with --share");
}

#[test]
fn a_kernel_without_its_modules_says_what_it_lacks() {
    let kernel = need!(Kernel::find(Series::V6_1));
    let scratch = Scratch::new();
    fs::copy(kernel.image(), scratch.join("vmlinuz")).unwrap();
    let run = Vm::new().args(["--kernel", "vmlinuz"]).dir(scratch.path()).command(["true"]).run();
    assert_fails_with(&run, 125, "lacks CONFIG_VIRTIO_PCI");
    run.stderr_has("--modules");
}

#[test]
fn a_guest_that_panics_gives_125_and_the_cause() {
    let kernel = need!(Kernel::find(Series::V6_12));
    let scratch = Scratch::new();
    let vm = Vm::new().arg("--kernel").arg(kernel.image()).dir(scratch.path());
    let run = vm.shell("echo before; sleep 1; echo c > /proc/sysrq-trigger").run();
    run.exits(125).stderr_has("Kernel panic - not syncing: sysrq triggered crash");
    assert_eq!(run.stdout(), "before\n");
}
