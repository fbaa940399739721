//! Linux's x86 selftests and `perf test`. Each result that is not a pass needs its reason here.

use std::time::Duration;
use std::{env, fs};

use perfvisor_tests::{Kernel, Scratch, Series, Vm, need, tool};

const LIMIT: Duration = Duration::from_secs(3600);

/// The selftests for features that CPUID does not offer, with the words in which each says so.
const NOT_OFFERED: [(&str, &str); 3] = [
    ("amx_64", "no AMX support"),
    ("lam_64", "Unsupported LAM feature"),
    ("test_shadow_stack_64", "Could not enable Shadow stack"),
];

#[test]
#[ignore = "cargo xtask selftests"]
fn linuxs_x86_selftests_pass() {
    let kernel = need!(Kernel::find(Series::V6_12));
    let folder = env::var("PERFVISOR_SELFTESTS").expect("run `cargo xtask selftests`");
    let mut names: Vec<_> = (fs::read_dir(&folder).unwrap())
        .filter_map(|entry| entry.unwrap().file_name().into_string().ok())
        .filter(|name| name.ends_with("_32") || name.ends_with("_64"))
        .collect();
    names.sort();
    assert!(
        ["mov_ss_trap_32", "mov_ss_trap_64"].iter().all(|name| names.contains(&(*name).into()))
    );

    for accel in ["soft", "auto"] {
        // `ldt_gdt` skips its test of invalidation across CPUs on one.
        let vm =
            Vm::linux(&kernel).args(["--accel", accel, "--cpus", "2"]).dir(&folder).limit(LIMIT);
        let run = names.iter().fold(vm, |vm, name| vm.step(name, &format!("./{name}"))).run();
        let mut failures = Vec::new();
        for name in &names {
            let result = run.step(name);
            let is_skipped =
                NOT_OFFERED.iter().any(|(test, why)| test == name && result.stdout().contains(why));
            if !is_skipped && (!result.status().success() || result.stdout().contains("[FAIL]")) {
                failures.push(result.to_string());
            }
        }
        println!("--accel {accel}: {} programs, {} failed", names.len(), failures.len());
        assert!(failures.is_empty(), "--accel {accel}\n{}", failures.join("\n"));
    }
}

const EXIT_EVENTS: &str = "Number of exit events";
const CONTENTION: &str = "kernel lock contention";

/// The tests of Debian 12's perf 6.1 that are left out of the main run, and why.
const LEFT_OUT: [(&str, &str); 6] = [
    ("Check branch stack sampling", "it is slow, and has a test of its own"),
    ("Setup struct perf_event_attr", "it fails on any host: it expects an older sample_type"),
    ("Test dwarf unwind", "it fails on any host: Debian strips the symbols that it looks for"),
    (
        "perf record tests",
        "it wants a sample of `true`, which ends within the 125,000 instructions that Linux first waits",
    ),
    (
        EXIT_EVENTS,
        "it samples `true` at every cycle, and gives up after 1,000 wake-ups. Only Linux's throttle \
         lets the program advance, by some hundreds of samples a tick, and here it spans more ticks \
         than on hardware. Later versions use a dummy event. It is run below with a lower limit",
    ),
    (
        CONTENTION,
        "it fails if no lock happens to be contended. We offer no paravirtual spinlocks, so Linux uses \
         plain ones that have no tracepoint, and its other locks are contended only a few times in a \
         run. It is run below, with several tries",
    ),
];

/// Words in the names of the tests that may skip, by what they lack.
const MAY_SKIP: [(&str, &[&str]); 4] = [
    (
        "hardware that we do not offer",
        &[
            "hybrid",
            "aliased events",
            "Read Only Watchpoint",
            "Arm",
            "CoreSight",
            "Intel PT",
            "data symbol",
        ],
    ),
    ("the kernel's debugging symbols", &["vmlinux symtab", "vfs_getname"]),
    (
        "a feature that Debian's perf is built without",
        &[
            "builtin clang",
            "pfm-events",
            "PE file",
            "SDT",
            "offcpu",
            "bpf-counters",
            "build id cache",
        ],
    ),
    (
        "a program that may not be installed",
        &["BPF", "kbuild", "java", "inet_pton", "python", "different CU"],
    ),
];

#[test]
#[ignore = "cargo xtask perf-test"]
fn perf_test_passes_in_the_engine() {
    perf_test("soft");
}

#[test]
#[ignore = "cargo xtask perf-test"]
fn perf_test_passes_by_default() {
    perf_test("auto");
}

fn perf_test(accel: &str) {
    let (kernel, _) = (need!(Kernel::find(Series::V6_12)), need!(tool("perf")));
    let scratch = Scratch::new();
    let left_out = LEFT_OUT.map(|(name, _)| format!("-e '{name}'")).join(" ");
    let numbers = format!("perf test list 2>&1 | grep {left_out} | cut -d: -f1 | xargs | tr ' ' ,");
    let throttled = format!(
        "cd /proc/sys/kernel; echo 25 >perf_cpu_time_max_percent; echo 1000 >perf_event_max_sample_rate
         perf test '{EXIT_EVENTS}' 2>&1"
    );
    let contended = format!(
        "for try in $(seq 8); do perf test '{CONTENTION}' 2>&1 | grep ': Ok' && exit; done"
    );
    // The test of lock contention needs a second CPU to contend with.
    let run = Vm::linux(&kernel)
        .args(["--accel", accel, "--vpmu", "lbr", "--cpus", "2", "--memory", "2G"])
        .dir(scratch.path())
        .limit(LIMIT)
        // With pyenv's wrapper for `python3`, the linter of `perf stat`'s JSON sometimes fails.
        .env("PYTHON", "/usr/bin/python3")
        .step("all", &format!("perf test -s $({numbers}) 2>&1"))
        .step("contended", &contended)
        .step("throttled", &throttled)
        .run();
    let all = run.step("all").stdout().into_owned();
    let may_skip = |line: &str| {
        let mut words = MAY_SKIP.iter().flat_map(|(_, words)| *words);
        line.contains("user override") || words.any(|word| line.contains(word))
    };
    let unexplained: Vec<_> = (all.lines())
        .filter(|line| line.contains("FAILED") || line.contains(": Skip") && !may_skip(line))
        .collect();
    let passed = all.matches(": Ok").count();
    print!("{all}");
    println!("--accel {accel}: {passed} passed, {} skipped", all.matches(": Skip").count());
    assert!(passed > 80 && unexplained.is_empty(), "--accel {accel}: {unexplained:#?}");
    run.step("contended").stdout_has(": Ok");
    run.step("throttled").stdout_has(": Ok");
}
