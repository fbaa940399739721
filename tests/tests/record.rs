//! `perfvisor record`, and what the host's tools make of a guest's recording.

use std::collections::HashSet;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use perfvisor_tests::perf::{self, PerfData, Program};
use perfvisor_tests::{Kernel, Output, Scratch, Series, Vm, host, need, tool};
use rustix::process::Signal;

const LLVM: &str = "/usr/lib/llvm-19/bin";
/// Works in the kernel and its virtio-fs driver, and then in code that is made at run time.
const KERNEL_AND_JIT: &str = "find /usr/include >/dev/null; ./jit 400000000";

fn record(kernel: &Kernel, scratch: &Scratch) -> Vm {
    let vm = Vm::new().args(["record", "--kernel"]).arg(kernel.image()).dir(scratch.path());
    vm.env("XDG_STATE_HOME", scratch.join("state"))
}

/// Runs the command that follows `label` in what Perfvisor has printed.
#[track_caller]
fn follow_advice(run: &Output, label: &str, scratch: &Scratch) -> Output {
    let stderr = run.stderr_has(label).stderr();
    let advice = stderr.split_once(label).unwrap().1.lines().next().unwrap();
    let mut shell = Command::new("sh");
    shell
        .args(["-c", advice])
        .env("PATH", format!("{LLVM}:/usr/bin:/bin"))
        .env("HOME", scratch.path());
    host(shell.current_dir(scratch.path())).success().clone()
}

#[test]
fn the_printed_commands_make_a_whole_round_with_bolt() {
    let (kernel, _) = (need!(Kernel::find(Series::V6_12)), need!(tool("perf")));
    need!(tool(&format!("{LLVM}/llvm-bolt")).and(tool(&format!("{LLVM}/llvm-profgen"))));
    let scratch = Scratch::new();
    let flags = "-O2 -g -fno-pie -no-pie -fno-reorder-blocks-and-partition -Wl,--emit-relocs";
    let program = scratch.compile("branches.c", &flags.split(' ').collect::<Vec<_>>());
    let run = record(&kernel, &scratch)
        .args(["--cpus", "2", "-o", "it's $(here).data"])
        .shell("./branches 16000 >/dev/null & ./branches 16000; wait; exit 3")
        .run();
    println!("{}", run.exits(3).stderr_has("which is enough"));

    let data = PerfData::read(scratch.join("it's $(here).data")).unwrap();
    let program = Program::load(program).unwrap();
    let checked = program.check_branches(&data).unwrap();
    assert!(
        checked.runs > 3000 && checked.types.len() == 6 && data.median_depth() >= 30,
        "{checked:?}"
    );
    let in_program =
        data.samples.iter().filter(|it| program.function(&data, it.pid, it.ip).is_some());
    assert_eq!(in_program.map(|sample| sample.pid).collect::<HashSet<_>>().len(), 2);
    run.stderr_has(&format!("wrote {} samples", data.samples.len()));

    let bolt = follow_advice(&run, "BOLT:", &scratch);
    bolt.stdout_has("mismatching disassembled function contents: 0 (")
        .stdout_has("modified layout of ");
    assert!(!bolt.stdout().contains("modified layout of 0 functions"), "{bolt}");
    let optimised = host(Command::new(scratch.join("branches.bolt")).arg("16000"));
    assert_eq!(optimised.success().stdout(), run.stdout());

    follow_advice(&run, "AutoFDO:", &scratch);
    let mut show = Command::new(format!("{LLVM}/llvm-profdata"));
    host(show.args(["show", "--sample"]).arg(scratch.join("branches.prof")))
        .stdout_has("Function: execute:");
}

#[test]
fn exact_recordings_repeat() {
    let kernel = need!(Kernel::find(Series::V6_12));
    let scratch = Scratch::new();
    let program = perf::build_branches(&scratch);
    let [first, second] = [(); 2].map(|()| {
        record(&kernel, &scratch).args(["--exact", "./branches", "1000"]).run().success();
        perf::assert_true_branches(&program, &scratch.join("perf.data"), 32);
        PerfData::read(scratch.join("perf.data")).unwrap().samples
    });
    assert_eq!(first.len(), second.len());
    // Linux never resumes a counter with less than 2 left, so a task switch on the last branch of a
    // period makes that sample one branch late. Its stack is then nearly empty.
    for (a, b) in first.iter().zip(&second).filter(|(a, b)| a.ip != b.ip) {
        println!("moved, with {} and {} records", a.branches.len(), b.branches.len());
        assert!(a.branches.len().min(b.branches.len()) <= 4, "{a:x?}\n{b:x?}");
    }
    // An interrupt takes a place in the stack, and a switch of tasks empties it.
    let pairs = first.iter().zip(&second).flat_map(|(a, b)| a.branches.iter().zip(&b.branches));
    let (all, same) = (pairs.clone().count(), pairs.filter(|(a, b)| a == b).count());
    assert!(same * 100 >= all * 98, "{same} of {all}");
}

#[test]
fn a_run_that_is_cut_short_leaves_a_whole_recording() {
    let kernel = need!(Kernel::find(Series::V6_12));
    let scratch = Scratch::new();
    let program = Program::load(perf::build_branches(&scratch)).unwrap();
    let start = |script: &str| {
        let mut vm = record(&kernel, &scratch).shell(script).spawn();
        vm.wait_for("warm");
        vm
    };
    let assert_whole = || {
        let checked = program.check_branches(&PerfData::read(scratch.join("perf.data")).unwrap());
        assert!(checked.unwrap().runs > 1000);
    };

    let vm = start("./branches 3000; echo warm; exec sleep 600");
    assert!(!scratch.join("perf.data").exists());
    vm.signal(Signal::INT);
    assert_eq!(vm.wait().status().signal(), Some(Signal::INT.as_raw()));
    assert_whole();

    let earlier = fs::read(scratch.join("perf.data")).unwrap();
    let vm = start("echo warm; exec sleep 600");
    vm.signal(Signal::KILL);
    vm.wait();
    assert!(fs::read(scratch.join("perf.data")).unwrap() == earlier);

    fs::remove_file(scratch.join("perf.data")).unwrap();
    let crash = "./branches 3000; sleep 2; echo c > /proc/sysrq-trigger";
    record(&kernel, &scratch).shell(crash).run().exits(125).stderr_has("panicked");
    assert_whole();
}

#[test]
fn each_failure_gets_one_clear_message() {
    let kernel = need!(Kernel::find(Series::V6_12));
    let scratch = Scratch::new();
    scratch.write("notes", "not a recording");
    scratch.compile("counted_loop.S", &["-nostdlib", "-static"]);
    for (arguments, status, message) in [
        ("-- ./absent", 127, "cannot run \"./absent\" in the guest: No such file"),
        ("-o absent/perf.data true", 125, "give -o a path in a writable folder"),
        ("-o notes true", 125, "\"notes\" is not a recording"),
        ("--vpmu counters true", 125, "needs LBRs"),
        ("-o short.data ./counted_loop 00000001", 0, "too short to give a profile"),
    ] {
        let run = record(&kernel, &scratch).args(arguments.split(' ')).run();
        assert_eq!(run.exits(status).stderr_has(message).stderr().lines().count(), 1, "{run}");
    }
    assert_eq!(scratch.read("notes"), "not a recording");
    assert!(!scratch.join("perf.data").exists());
}

#[test]
fn the_hosts_perf_names_the_kernel_its_modules_and_jit_code() {
    let (kernel, _) = (need!(Kernel::find(Series::V6_1)), need!(tool("perf")));
    let scratch = Scratch::new();
    scratch.compile("jit.c", &["-pthread"]);
    let run = record(&kernel, &scratch).shell(KERNEL_AND_JIT).run();
    follow_advice(run.success(), "Report:", &scratch)
        .stdout_has("[k] do_syscall_64")
        .stdout_has("[k] fuse_")
        .stdout_has("jitted_countdown");
    fs::remove_file(run.stdout().trim()).unwrap();
}

#[test]
fn the_hosts_perf_names_jit_code_that_the_guests_perf_recorded() {
    let (kernel, _) = (need!(Kernel::find(Series::V6_12)), need!(tool("perf")));
    let scratch = Scratch::new();
    scratch.compile("jit.c", &["-pthread"]);
    // With another process number than in the test above, since the maps go to the host's /tmp.
    let script = "echo 30000 > /proc/sys/kernel/ns_last_pid
        perf record -q -e cycles:u -o perf.data ./jit 100000000";
    let run = Vm::linux(&kernel).args(["--vpmu", "lbr"]).dir(scratch.path()).shell(script).run();
    follow_advice(run.success(), "to name JIT code:", &scratch).stdout_has("jitted_countdown");
    fs::remove_file(run.stdout().trim()).unwrap();
}
