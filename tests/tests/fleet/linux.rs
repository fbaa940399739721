//! Profiles of Linux guests: shares, callers, names and processes.

use std::collections::HashSet;
use std::process::Command;

use perfvisor_tests::fleet::Folded;
use perfvisor_tests::perf::{PerfData, Program, assert_true_branches, build_branches};
use perfvisor_tests::{Kernel, Scratch, Series, Vm, host, need, tool, unpacked_tool};

use crate::{AWKWARD, run};

/// Keeps the kernel busy in one function of its own.
const KERNEL_WORK: &str = "dd if=/dev/urandom of=/dev/null bs=1M count=30";
const KERNEL_FUNCTION: &str = "chacha_permute";

/// Builds `split.c` as `name`, with `sixty` called `leaf`. Each one lies at the same addresses.
fn build_split(scratch: &Scratch, name: &str, leaf: &str) {
    let build_id: String =
        name.bytes().cycle().take(20).map(|byte| format!("{byte:02x}")).collect();
    let link = format!("-Wl,-z,now,--build-id=0x{build_id}");
    let flags = ["-O1", "-fno-omit-frame-pointer", "-no-pie", &link];
    let program = scratch.compile("split.c", &flags);
    let mut rename = Command::new("objcopy");
    rename.arg(format!("--redefine-sym=sixty={leaf}")).arg(&program).arg(scratch.join(name));
    host(&mut rename).success();
    std::fs::remove_file(program).unwrap();
}

#[test]
fn programs_and_the_kernel_are_named_with_nothing_in_the_guest() {
    let kernel = need!(Kernel::find(Series::V6_12));
    let (pprof, perf) = (need!(unpacked_tool("pprof")), need!(tool("perf")));
    let scratch = Scratch::new();
    for (name, leaf) in [
        ("server", "sixty"),
        ("forker", "sixty"),
        ("left", "left_leaf"),
        ("right", "right_leaf"),
        ("awkward", AWKWARD),
        ("hidden", "sixty"),
    ] {
        build_split(&scratch, name, leaf);
    }
    // The host has nothing for `hidden` but its debug file, and for `unknown` not even that.
    run(&scratch, "objcopy", "--only-keep-debug hidden hidden.debug");
    scratch.write("debug/deep/x", std::fs::read(scratch.join("hidden.debug")).unwrap());
    run(&scratch, "strip", "hidden");
    build_split(&scratch, "unknown", "sixty");

    let outputs = "--profile p.folded --profile p.svg --profile p.pb.gz --profile p.data";
    Vm::linux(&kernel)
        .dir(scratch.path())
        .args(outputs.split(' '))
        .args(["--profile-hz", "2500", "--symbols", "debug", "--label", &format!("note={AWKWARD}")])
        .shell(&format!(
            "set -e; ./server 10000; ./forker 1000 fork; ./left 500 & ./right 500; wait
             ./awkward 300; ./hidden 300; mv unknown /dev/shm; /dev/shm/unknown 300
             {KERNEL_WORK}; cat /proc/kallsyms > kallsyms"
        ))
        .run()
        .success();

    let folded = Folded::read(scratch.join("p.folded"));
    let is_in_user_code = |stack: &str| {
        stack.starts_with("server;") && !stack.contains(";asm_") && !stack.contains(";entry_")
    };
    for (tail, expected) in [("parse;sixty", 60.0), ("plan;thirty", 30.0), ("reply;ten", 10.0)] {
        let time = folded.under("server", &format!(";main;serve;{tail}"));
        let share = 100.0 * time / folded.seconds(is_in_user_code);
        println!("main;serve;{tail}: {share:.1}%");
        assert!((share - expected).abs() <= 3.0, "{tail} has {share:.1}%\n{folded}");
    }
    let forked = folded.under("forker", ";main;worker");
    assert!(forked > 0.5 * folded.under("server", "") / 10.0, "{folded}");
    for (root, own, other) in
        [("left", "left_leaf", "right_leaf"), ("right", "right_leaf", "left_leaf")]
    {
        assert!(folded.under(root, own) > 0.0 && folded.under(root, other) == 0.0, "{folded}");
    }
    assert!(folded.under("hidden", ";parse;sixty") > 0.0, "{folded}");
    assert!(folded.under("dd", KERNEL_FUNCTION) > 0.0, "{folded}");

    // An unknown frame has all that it takes to find its name later.
    let build_id = "756e6b6e6f776e756e6b6e6f776e756e6b6e6f77";
    let unknown = folded.0.iter().filter(|(stack, _)| stack.starts_with("unknown;"));
    let last_frames = unknown.filter_map(|(stack, _)| stack.rsplit_once(&format!(";{build_id}+")));
    let offsets: HashSet<_> = last_frames.filter_map(|(_, rest)| rest.split(';').next()).collect();
    let offsets = Vec::from_iter(offsets).join(" ");
    run(&scratch, "addr2line", &format!("-f -e server {offsets}")).stdout_has("sixty");

    assert!(
        folded.under("awkward", r#";parse;a"b'<i>&amp\x3b\x3b\x5cc\x0ad\x207"#) > 0.0,
        "{folded}"
    );
    let svg = scratch.read("p.svg");
    assert!(svg.contains(r"&lt;i&gt;&amp;amp;;\x5cc\x0ad\x207") && !svg.contains("<i>"));

    let raw = run(&scratch, &pprof, "-symbolize=none -raw p.pb.gz");
    raw.stdout_has(&format!("note:[{AWKWARD}]")).stdout_has(&format!(" {AWKWARD} :0"));
    raw.stdout_has(&format!("/guest/{build_id} {build_id}")).stdout_has("ring:[kernel]");
    run(&scratch, &pprof, "-top p.pb.gz").stdout_has("sixty").stdout_has(KERNEL_FUNCTION);
    let spaces = |focus: &str| -> HashSet<String> {
        let traces =
            run(&scratch, &pprof, &format!("-symbolize=none -traces -focus={focus} p.pb.gz"));
        traces
            .stdout()
            .lines()
            .filter(|line| line.contains("address_space"))
            .map(Into::into)
            .collect()
    };
    let (left, right) = (spaces("left_leaf"), spaces("right_leaf"));
    assert!(left.len() == 1 && right.len() == 1 && left != right, "{left:?}, {right:?}");

    let report = "report -i p.data --stdio --no-branch-stack --kallsyms kallsyms --sort comm,sym";
    let report = run(&scratch, &perf, report);
    for row in
        [["server", "sixty"], ["forker", "worker"], ["right", "right_leaf"], ["", KERNEL_FUNCTION]]
    {
        let has_row =
            report.stdout().lines().any(|line| row.iter().all(|word| line.contains(word)));
        assert!(has_row, "no {row:?}\n{report}");
    }
    let header = run(&scratch, &perf, "report -i p.data --header-only");
    header.stdout_has("--label=note=a\"b").stdout_has(r"<i>&amp;;\c\x0ad 7");

    a_later_boot_is_named_from_this_kallsyms_while_it_runs_perf(&kernel, &scratch);
}

fn a_later_boot_is_named_from_this_kallsyms_while_it_runs_perf(kernel: &Kernel, scratch: &Scratch) {
    // The new name shows that it came from the file.
    let earlier = scratch.read("kallsyms");
    scratch.write("earlier", earlier.replace(KERNEL_FUNCTION, "named_by_the_file"));
    let program = build_branches(scratch);
    let options =
        "--vpmu lbr --symbols earlier --profile q.folded --profile q.data --profile-hz 1000";
    let boot = Vm::linux(kernel)
        .dir(scratch.path())
        .args(options.split(' '))
        .step("work", KERNEL_WORK)
        .step("text", "grep -m1 ' _text$' /proc/kallsyms")
        .step(
            "perf",
            "perf record -e cycles:u -c 200003 -j any,u,save_type -o guest.data ./branches 1000",
        )
        .run();
    boot.step("perf").success();
    let first = earlier.lines().find(|line| line.ends_with(" _text")).unwrap();
    let second = boot.step("text").stdout().trim().to_owned();
    println!("{first}, then {second}");
    assert!([first, &second] != ["ffffffff81000000 T _text"; 2], "KASLR is off");
    let folded = Folded::read(scratch.join("q.folded"));
    assert!(folded.under("dd", ";named_by_the_file") > 0.0, "{folded}");

    assert_true_branches(&program, &scratch.join("guest.data"), 32);
    let from_host = PerfData::read(scratch.join("q.data")).unwrap();
    let checked = Program::load(&program).unwrap().check_branches(&from_host).unwrap();
    println!("from the host: {checked:?}");
    assert!(checked.runs > 500 && from_host.median_depth() == 32, "{checked:?}");
}

#[test]
fn a_kernel_that_crashes_leaves_a_profile_named_from_its_memory() {
    let kernel = need!(Kernel::find(Series::V6_1));
    let scratch = Scratch::new();
    scratch.write("other", "ffffffff81000000 T _text\nffffffff81000100 D linux_banner\n");
    Vm::linux(&kernel)
        .dir(scratch.path())
        .args("--cpus 2 --profile p.folded --profile-hz 1000 --symbols other".split(' '))
        .shell(&format!("{KERNEL_WORK}; echo c > /proc/sysrq-trigger"))
        .run()
        .exits(125)
        .stderr_has("is from another kernel");
    let folded = Folded::read(scratch.join("p.folded"));
    assert!(folded.under("dd", KERNEL_FUNCTION) > 0.0, "{folded}");
}
