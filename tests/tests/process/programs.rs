//! Programs give their native output, and perf its true records.

use std::process::Command;
use std::time::Duration;

use perfvisor_tests::builtin::Stats;
use perfvisor_tests::perf::{self, PerfData};
use perfvisor_tests::{Kernel, Run, Scratch, Series, Vm, host, need, stubs, tool};

const JAVA: &str = "public class Primes { public static void main(String[] words) {
    var counts = new java.util.TreeMap<String, Integer>();
    for (int n = 0; n < 300000; n++) counts.merge(Integer.toString(n * 7919 % 1009, 7), n, Integer::sum);
    System.out.println(counts.hashCode());
} }";
const NODE: &str = "const seen = new Map(); let x = 0.5;
    for (let n = 0; n < 2e6; n++) { x = 3.99 * x * (1 - x); seen.set(n % 5003, [x, `${n}`]); }
    console.log(x, seen.get(7));";

fn build_native(scratch: &Scratch) {
    scratch.compile("native.c", &["-O3", "-march=native", "-mxsave", "-lm"]);
}

fn guest(kernel: &Kernel, scratch: &Scratch) -> Vm {
    Vm::linux(kernel).args(["--accel", "process", "--stats-json", "stats.json"]).dir(scratch.path())
}

/// Runs each of `programs` under `wrapper` in `vm`, and compares its output with the host's.
#[track_caller]
fn run_as_on_the_host(vm: Vm, scratch: &Scratch, wrapper: &str, programs: &[&str]) -> Run {
    let add = |vm: Vm, program: &&str| vm.step(program, &format!("{wrapper} {program}"));
    let run = programs.iter().fold(vm, add).step("log", "dmesg").run();
    for program in programs {
        let native = host(Command::new("sh").args(["-c", program]).current_dir(scratch.path()));
        assert!(!native.success().stdout().is_empty());
        assert_eq!(run.step(program).success().stdout(), native.stdout(), "{program}");
    }
    perf::assert_clean_log(&run.step("log").stdout());
    run
}

#[test]
fn programs_give_their_native_output_under_perf() {
    let (kernel, scratch) = (need!(Kernel::find(Series::V6_12)), Scratch::new());
    let _ = (need!(stubs()), need!(tool("perf")), need!(tool("javac")), need!(tool("node")));
    build_native(&scratch);
    scratch.compile("compat.c", &["-O2", "-m32", "-nostdlib", "-static", "-fno-stack-protector"]);
    let branches = perf::build_branches(&scratch);
    scratch.write("logistic.js", NODE);
    host(Command::new("javac").arg(scratch.write("Primes.java", JAVA))).success();

    let vm = (guest(&kernel, &scratch).args(["--vpmu", "lbr", "--cpus", "2", "--memory", "1G"]))
        .step(
            "record",
            "perf record -e cycles:u -c 500009 -j any,u,save_type -o b.data ./branches 8000",
        );
    let programs = [
        "./native signals 100",
        "./native scattered 64",
        "./native processes 200",
        "./compat",
        "java -cp . Primes",
        "node logistic.js",
    ];
    let run = run_as_on_the_host(
        vm,
        &scratch,
        "perf record -q -N -B -b -F 1000 -o /dev/null --",
        &programs,
    );
    run.step("record").success();
    perf::assert_true_branches(&branches, &scratch.join("b.data"), 32);
    let stats = Stats::read(scratch.join("stats.json"));
    assert!(stats.get("bursts") > 500.0 && stats.get("exits/page_fault") > 500.0, "{stats}");
}

#[test]
fn hot_code_sees_the_guests_processor() {
    let (kernel, scratch) = (need!(Kernel::find(Series::V6_1)), Scratch::new());
    need!(stubs());
    build_native(&scratch);
    for lacks in ["", "cpuid-faulting,execute-only"] {
        let vm = guest(&kernel, &scratch).env("PERFVISOR_TEST_HOST_LACKS", lacks);
        vm.args(["--cpus", "3"]).shell("./native identity 100").run().success();
        let stats = Stats::read(scratch.join("stats.json"));
        let is_patched = Vm::new().arg("doctor").run().stdout().contains("patched copy");
        let trapped = stats.get("exits/other");
        assert!(!(is_patched && lacks.is_empty()) || trapped > 500.0, "{stats}");
    }
}

#[test]
#[ignore = "takes minutes and 6 GB: cargo xtask stress"]
fn a_large_scattered_working_set_is_followed() {
    let (kernel, scratch) = (need!(Kernel::find(Series::V6_12)), Scratch::new());
    need!(stubs());
    build_native(&scratch);
    let vm = guest(&kernel, &scratch).args(["--memory", "6G"]);
    let programs = [
        "./native scattered 410",
        "./native scattered 4096",
        "./native processes 20",
        "./native processes 200",
    ];
    let run = run_as_on_the_host(vm, &scratch, "busybox time -f %e", &programs);
    programs.iter().for_each(|name| println!("{name}: {} s", run.step(name).stderr().trim()));
}

/// `options` are those of the VM, and `event` is perf's.
fn stress(options: &str, event: &str) {
    let (kernel, scratch) = (need!(Kernel::find(Series::V6_12)), Scratch::new());
    let _ = (need!(stubs()), need!(tool("stress-ng")));
    let stress = "stress-ng --verify --metrics-brief --timeout 600 --temp-path /tmp \
        --cpu 1 --vm 1 --vm-bytes 64M --fork 1 --futex 1 --signal 1 --atomic 1";
    let run = (guest(&kernel, &scratch).args(options.split(' ')).args(["--cpus", "4"]))
        .limit(Duration::from_secs(1200))
        .step(
            "stress",
            &format!("perf record -N -b -a {event} -F 99 -o perf.data -- {stress} 2>&1"),
        )
        .step("log", "dmesg")
        .run();
    let report = run.step("stress");
    println!("{}\n{}", report.stdout(), Stats::read(scratch.join("stats.json")));
    report.success().stdout_has("] successful run completed");
    perf::assert_clean_log(&run.step("log").stdout());
    let data = PerfData::read(scratch.join("perf.data")).unwrap();
    println!("{} samples, median depth {}", data.samples.len(), data.median_depth());
    assert!(data.samples.len() > 10_000 && data.median_depth() >= 30);
}

#[test]
#[ignore = "takes ten minutes: cargo xtask stress"]
fn stress_ng_verifies_its_work_while_sampled() {
    stress("--vpmu lbr", "-e cycles");
}

#[test]
#[ignore = "takes ten minutes: cargo xtask stress"]
fn stress_ng_verifies_its_work_in_exact_mode() {
    stress("--vpmu lbr,mode=exact", "-e r20c4");
}
