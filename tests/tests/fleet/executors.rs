//! Sampling the built-in guest under each executor, and the files at each kind of ending.

use std::os::unix::process::ExitStatusExt;

use perfvisor_tests::builtin::{Measured, Stats};
use perfvisor_tests::fleet::{Answer, Folded, connect, eventually};
use perfvisor_tests::perf::PerfData;
use perfvisor_tests::{Scratch, Vm, kvm, need};
use rustix::process::Signal;

use crate::busy_guest;

/// Has the guest check its own PMU, and then work, while the host samples it fast.
fn both_profile_at_once(executor: &str) {
    let scratch = Scratch::new();
    let guest = |cmdline| {
        let options = "--vpmu lbr --profile-hz 5000 --profile p.folded --profile p.data";
        let vm = Vm::new().dir(scratch.path()).args(executor.split(' ')).args(options.split(' '));
        vm.args(["--cmdline", cmdline]).run()
    };
    guest("mode=check").success();
    guest("mode=time hz=1000 rounds=20000").success().stdout_has("median_depth=32");

    let folded = Folded::read(scratch.join("p.folded"));
    let named = folded.seconds(|stack| stack.contains("interpreter"));
    assert!(named > 0.0 && folded.under("guest", "") > 0.9 * folded.seconds(|_| true), "{folded}");
    let data = PerfData::read(scratch.join("p.data")).unwrap();
    assert!(data.samples.len() > 50 && data.median_depth() == 32, "{}", data.samples.len());
    // The code from each target to the next branch runs straight on, so it is short and forwards.
    for pair in data.samples.iter().flat_map(|sample| sample.branches.windows(2)) {
        assert!(pair[0].from.wrapping_sub(pair[1].to) < 4096, "{pair:x?}");
    }
}

#[test]
fn the_engine_is_sampled_beside_the_guests_pmu() {
    both_profile_at_once("--accel soft");
    both_profile_at_once("--accel soft --cpus 2 --threads 1");
}

#[test]
fn the_stand_in_for_kvm_is_sampled_beside_the_guests_pmu() {
    both_profile_at_once("--accel stand-in");
}

#[test]
fn a_host_process_is_sampled_beside_the_guests_pmu() {
    need!(perfvisor_tests::stubs());
    both_profile_at_once("--accel process");
}

#[test]
fn kvm_is_sampled_beside_the_guests_pmu() {
    need!(kvm());
    both_profile_at_once("--accel kvm");
}

#[test]
fn a_sample_with_no_branches_leaves_the_vcpu_on_kvm() {
    need!(kvm());
    let scratch = Scratch::new();
    let folded = scratch.join("p.folded");
    let options = format!("--accel kvm --profile-hz 1000 --profile {}", folded.display());
    let stats = Measured::run(&options, "mode=time rounds=50000").stats;
    let folded = Folded::read(folded);
    let named = folded.seconds(|stack| stack.contains("interpreter"));
    assert!(named > 0.5 * folded.seconds(|_| true), "{folded}");
    assert!(stats.get("exits/timer") > 2.0 * stats.get("vcpu_switches"), "{stats}");
}

#[test]
fn a_signal_still_gets_whole_files_and_a_kill_keeps_the_old_ones() {
    for signal in [Signal::INT, Signal::TERM, Signal::KILL] {
        let scratch = Scratch::new();
        let files = ["p.folded", "p.svg", "p.data", "p.pb.gz"];
        files.iter().for_each(|file| drop(scratch.write(file, "old")));
        let outputs = files.iter().flat_map(|file| ["--profile", file]);
        let vm = busy_guest(&scratch).args(outputs).args(["--api", "api"]).spawn();
        eventually("samples", || {
            let metrics = Answer::get(connect(&scratch.join("api")), "/metrics");
            (metrics.metric("perfvisor_profile_samples_total") >= 5.0).then_some(())
        });
        vm.signal(signal);
        assert_eq!(vm.wait().status().signal(), Some(signal.as_raw()));
        if signal == Signal::KILL {
            assert!(files.iter().all(|file| scratch.read(file) == "old"));
            // The socket that it has left does not stop the next.
            Vm::new().dir(scratch.path()).args(["--api", "api"]).run().success();
        } else {
            assert!(Folded::read(scratch.join("p.folded")).under("guest", "") > 0.0);
            assert!(PerfData::read(scratch.join("p.data")).unwrap().samples.len() >= 5);
            assert!(scratch.read("p.svg").trim_end().ends_with("</svg>"));
        }
        assert_eq!(std::fs::read_dir(scratch.path()).unwrap().count(), files.len());
    }
}

#[test]
fn a_budget_lowers_the_rate_and_the_weights_stay_right() {
    let scratch = Scratch::new();
    let options =
        "--accel soft --profile p.folded --profile-hz 10000 --profile-budget 0.5 --api api";
    let vm = busy_guest(&scratch).args(options.split(' ')).args(["--stats-json", "stats"]).spawn();
    let metrics = eventually("two seconds of samples", || {
        let metrics = Answer::get(connect(&scratch.join("api")), "/metrics");
        (metrics.metric("perfvisor_profile_sampled_seconds_total") >= 2.0).then_some(metrics)
    });
    vm.signal(Signal::TERM);
    vm.wait();
    let sampled = metrics.metric("perfvisor_profile_sampled_seconds_total");
    let rate = metrics.metric("perfvisor_profile_samples_total") / sampled;
    let overhead =
        metrics.metric("perfvisor_profile_overhead_seconds_total{thread=\"vcpu\"") / sampled;
    // All of these are CPU times, which the host's load does not stretch.
    let weight = Folded::read(scratch.join("p.folded")).seconds(|_| true);
    let process = Stats::read(scratch.join("stats")).get("cpu_seconds");
    let summary =
        format!("{rate:.0} Hz, {:.2}%, {weight:.2} s of {process:.2} s", 100.0 * overhead);
    println!("{summary}");
    assert!(rate < 5000.0 && (0.002..0.008).contains(&overhead), "{summary}");
    assert!((0.8..=1.0).contains(&(weight / process)), "{summary}");
}

#[test]
fn bad_options_are_refused_before_the_guest_starts() {
    let scratch = Scratch::new();
    scratch.write("folder.svg/file", "");
    scratch.write("short", "secret");
    scratch.write("hidden", "0000000000000000 T _text\n");
    scratch.write("stub", "ffffffffffffffff B The real System.map is in the -dbg package\n");
    for (options, cause) in [
        ("--profile out.txt", "end it in .pb.gz"),
        ("--profile absent/p.svg", "No such file"),
        ("--profile /proc/p.svg", "writable folder"),
        ("--profile folder.svg", "not a regular file"),
        ("--profile p.svg --profile-hz 0", "from 1 to 10000"),
        ("--profile p.svg --profile-budget -1", "above 0"),
        ("--profile-hz 10", "--profile <OUT>"),
        ("--profile p.svg --label a-b=c", "letters, digits"),
        ("--profile p.svg --label a=1 --label a=2", "given twice"),
        ("--profile p.svg --symbols absent", "No such file"),
        ("--profile p.svg --symbols short", "not a program"),
        ("--profile p.svg --symbols hidden", "as root"),
        ("--profile p.svg --symbols stub", "is a stub"),
        ("--api 6060", "IP:PORT"),
        ("--api short", "in use"),
        ("--api 192.0.2.1:6060", "add --api-token-file"),
        ("--api api --api-token-file short", "16 to 4096"),
        ("--api api --discovery-dir .", "cannot scrape a Unix socket"),
        ("--api 127.0.0.1:0 --discovery-dir absent", "No such file"),
    ] {
        let run = Vm::new().dir(scratch.path()).args(options.split(' ')).run();
        assert!(run.exits(125).stderr_has(cause).stdout().is_empty(), "{run}");
    }
    assert_eq!(std::fs::read_dir(scratch.path()).unwrap().count(), 4);
}
