//! Runs the C programs that hold the driver and the device to each state and error code.

use perfvisor_tests::perf::assert_clean_log;
use perfvisor_tests::{Kernel, Scratch, Series, need};

use crate::guest;

const PROGRAMS: [&str; 3] = ["gpu_context", "gpu_profiler", "gpu_sampling"];

fn compile(scratch: &Scratch, program: &str) {
    scratch.write("perfvisor_abi.h", abi::c_header());
    let include = format!("-I{}", scratch.path().display());
    scratch.compile(&format!("{program}.c"), &[&include, "-pthread"]);
}

fn every_request_has_its_checks(series: Series, cpus: &str) {
    let kernel = need!(Kernel::find(series));
    let scratch = Scratch::new();
    let mut vm = guest(&kernel, &scratch, "gpu-profiler").args(["--cpus", cpus]);
    for program in PROGRAMS {
        compile(&scratch, program);
        vm = vm.step(program, &format!("./{program}"));
    }
    let run = vm.step("unload", "busybox rmmod perfvisor && ! test -e /dev/vgpu");
    let run = run.step("log", "dmesg").run();
    for step in PROGRAMS.into_iter().chain(["unload"]) {
        run.step(step).success();
    }
    assert_clean_log(&run.step("log").success().stdout());
}

#[test]
fn every_request_has_its_checks_on_6_12() {
    every_request_has_its_checks(Series::V6_12, "1");
}

#[test]
fn every_request_has_its_checks_on_6_1() {
    every_request_has_its_checks(Series::V6_1, "2");
}

#[test]
fn the_host_can_forbid_sampling_and_device_scope_even_to_root() {
    let kernel = need!(Kernel::find(Series::V6_12));
    let scratch = Scratch::new();
    compile(&scratch, "gpu_sampling");
    scratch.write("empty.wgsl", "@compute @workgroup_size(1) fn main() {}");
    let run = guest(&kernel, &scratch, "gpu-profiler,pc-sampling=off,device-scope=off")
        .step("sampling", "./gpu_sampling forbidden")
        .step("record", "vprof gpu record empty.wgsl")
        .step("device", "vprof gpu stat --scope device empty.wgsl")
        .step("context", "vprof gpu stat empty.wgsl")
        .run();
    run.step("sampling").success();
    run.step("record").exits(125).stderr_has("pc-sampling=off").stderr_has("Permission denied");
    run.step("device").exits(125).stderr_has("device-scope=off").stderr_has("Permission denied");
    run.step("context").success().stdout_has("1.0 of 32 lanes");
}
