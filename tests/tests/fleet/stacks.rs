//! Whole stacks of code that has no frame pointers, in both rings, and the names of all that is in them.

use std::collections::HashSet;
use std::path::Path;

use perfvisor_tests::fleet::Folded;
use perfvisor_tests::{Kernel, Scratch, Series, Vm, fixture, need, tool, unpacked_tool};

use crate::run;

/// Each program's name, and a second or so of work in it.
const WORK: [(&str, &str); 4] = [
    (
        "python3",
        "/usr/bin/python3 -S -c \"import json, os
for i in range(4000): json.loads(json.dumps([{'a': x} for x in range(30)])); os.stat('/')\"",
    ),
    (
        "sqlite3",
        "sqlite3 /dev/shm/db$$ 'create table t as with recursive c(x) as (select 1 union all select \
         x + 1 from c limit 100000) select x, hex(randomblob(8)) y from c; create index i on t(y)'",
    ),
    (
        "bash",
        "bash -c 'f() { local a=${1//1/2}; echo $a >/dev/null; }; for ((i = 0; i < 12000; i++)); do \
         f $i; ((i % 1000)) || x=$(f $i); done'",
    ),
    ("stacks", "./stacks 200 callback signalled system_calls page_faults"),
];
/// Debian's sqlite3 has no symbol for `main`, so this looks for its caller. The others are where a thread
/// starts, and where the dynamic linker does.
const STARTS: [&str; 4] = ["__libc_start_main", "start_thread", "thread_start", "_dl_start"];

fn build(scratch: &Scratch, flags: &[&str]) {
    scratch.compile("stacks.c", &[&["-O2", "-g", "-fomit-frame-pointer"], flags].concat());
}

/// Whether the frames of `stack` include these, in this order.
fn has(stack: &str, frames: &str) -> bool {
    let mut rest = stack.split(';');
    frames.split(' ').all(|wanted| rest.any(|frame| frame.contains(wanted)))
}

/// Each sample's process name and user frames, the leaf first, as perf reads them from a file.
fn user_stacks(scratch: &Scratch, file: &str) -> Vec<(String, Vec<String>)> {
    let options = format!("script -i {file} -F comm,ip,dso --no-inline --max-stack 256");
    let script = run(scratch, "perf", &options).stdout().into_owned();
    let samples = script.split("\n\n").filter_map(|sample| {
        let mut lines = sample.lines().map(str::trim);
        let name = lines.next()?.to_owned();
        Some((name, lines.filter(|frame| frame.contains("(/")).map(Into::into).collect()))
    });
    samples.collect()
}

/// The share of the calls in `these` stacks of a program that are in `those` too. A call is the address
/// of one, and that of the call that led to it.
fn agreement(name: &str, [these, those]: [&[(String, Vec<String>)]; 2]) -> f64 {
    let calls = |stacks: &[(String, Vec<String>)]| -> Vec<Vec<String>> {
        let own = stacks.iter().filter(|(process, _)| process == name);
        own.flat_map(|(_, frames)| frames.windows(2).skip(1).map(Into::into)).collect()
    };
    let (these, those) = (calls(these), calls(those).into_iter().collect::<HashSet<_>>());
    these.iter().filter(|call| those.contains(*call)).count() as f64 / these.len() as f64
}

fn stacks_are_whole(series: Series, extra: &str) {
    let kernel = need!(Kernel::find(series));
    let pprof = need!(unpacked_tool("pprof"));
    for name in ["busybox", "perf", "sqlite3", "/usr/bin/python3"] {
        need!(tool(name));
    }
    let scratch = Scratch::new();
    // The host has no file of this one, which also lacks `.eh_frame_hdr`.
    build(&scratch, &["-static", "-Wl,--no-eh-frame-hdr"]);
    run(&scratch, "mv", "stacks hidden");
    run(&scratch, "gzip", "-1 hidden");
    build(&scratch, &[]);
    scratch.write("work", WORK.map(|(_, command)| command).join("\n"));
    let outputs = "--profile p.folded --profile p.pb.gz --profile p.stacks.data --profile-hz 1000";
    // The work is sized for the engine. Its shell is static, since perf takes a parent's C library
    // for the child's, and then cannot unwind through it.
    let boot = Vm::linux(&kernel)
        .args(["--accel", "soft"])
        .dir(scratch.path())
        .args(outputs.split(' ').chain(extra.split_terminator(',')))
        .step(
            "work",
            "perf record -N -B --no-bpf-event -e cpu-clock -F 400 --call-graph dwarf,16384 \
             -o guest.data busybox sh -e work",
        )
        .step(
            "kinds",
            "cd /sys/fs/cgroup; mkdir -p shop/till; cd - >/dev/null; cp stacks kinds
             sh -c 'echo $$ | tee /sys/fs/cgroup/shop/till/cgroup.procs
                    exec ./kinds 60 deep clocks files generated bpf forks threads'
             gunzip <hidden.gz >/dev/shm/hidden; chmod +x /dev/shm/hidden; /dev/shm/hidden 60 deep
             cat /proc/kallsyms >kallsyms",
        )
        .run();
    boot.step("work").success();
    let pid = boot.step("kinds").success().stdout().trim().to_owned();

    let folded = Folded::read(scratch.join("p.folded"));
    let (ours, perfs) =
        (user_stacks(&scratch, "p.stacks.data"), user_stacks(&scratch, "guest.data"));
    for (name, _) in WORK {
        let own = |stack: &str| stack.split(';').next() == Some(name);
        let is_whole = |stack: &str| own(stack) && STARTS.iter().any(|start| has(stack, start));
        let whole = folded.seconds(is_whole) / folded.seconds(own);
        let in_kernel = folded.seconds(|it| is_whole(it) && has(it, "do_syscall_64"));
        let agreed = [agreement(name, [&ours, &perfs]), agreement(name, [&perfs, &ours])];
        println!("{series} {name}: {whole:.3} whole, agreement with perf {agreed:.3?}");
        assert!(
            whole >= 0.95 && in_kernel > 0.0,
            "{name}: {whole}\n{}",
            folded.only(|it| own(it) && !is_whole(it))
        );
        assert!(agreed.iter().all(|&share| share >= 0.9), "{name}: {agreed:?}");
    }

    let expected = [
        "stacks main callback qsort compare burn",
        "stacks main signalled signal handler burn",
        "stacks main system_calls getppid entry_SYSCALL_64 do_syscall_64 sys_getppid",
        "stacks main page_faults asm_exc_page_fault exc_page_fault handle_mm_fault",
        "kinds __libc_start_main main forks burn",
        "kinds thread_start burn",
        "kinds main clocks clock_gettime clock_gettime",
        "kinds main bpf syscall bpf_prog_test_run_skb _count_down",
        // That is a module in 6.1.
        "kinds main files do_sys_openat2 fuse_",
        "[kworker/ kthread worker_thread",
    ];
    for frames in expected {
        assert!(
            folded.seconds(|it| has(it, frames)) > 0.0,
            "no {frames}\n{}",
            folded.only(|it| has(it, "main"))
        );
    }
    let deep = format!(";main;deep;{}burn", "descend;".repeat(151));
    assert!(folded.under("kinds", &deep) > 0.0, "{folded}");
    let is_deep = |stack: &str| stack.starts_with("hidden;") && stack.split(';').count() > 155;
    assert!(folded.seconds(is_deep) > 0.5 * folded.under("hidden", ""), "{folded}");
    assert!(folded.under("kinds", ";main;generated;made at run time;burn") > 0.0, "{folded}");

    let report = "script -i p.stacks.data --kallsyms kallsyms --comm kinds -F pid,ip,sym";
    let report = run(&scratch, "perf", report);
    report.stdout_has(&format!("{pid} \n")).stdout_has(" fuse_").stdout_has("_count_down");
    lines_and_labels_are_in_pprof(&scratch, &pprof, &pid);
}

fn lines_and_labels_are_in_pprof(scratch: &Scratch, pprof: &Path, pid: &str) {
    let source = std::fs::read_to_string(fixture("stacks.c")).unwrap();
    let line = 1 + source.lines().position(|line| line.contains("The hot line")).unwrap();
    let focus = format!("-symbolize=none -tagfocus=pid=^{pid}$ -tagignore=comm=^sh$");
    let top = run(scratch, pprof, &format!("{focus} -lines -top p.pb.gz")).stdout().into_owned();
    run(scratch, pprof, "-symbolize=none -raw p.pb.gz").stdout_has(" [vdso] ");
    let wanted = format!("stacks.c:{line} (inline)");
    assert!(top.lines().any(|it| it.contains(" inlined ") && it.ends_with(&wanted)), "{top}");
    run(scratch, pprof, &format!("{focus} -tags p.pb.gz"))
        .stdout_has("): kinds")
        .stdout_has("): /shop/till");
}

#[test]
fn stacks_are_whole_under_linux_6_12() {
    stacks_are_whole(Series::V6_12, "");
}

#[test]
fn stacks_are_whole_under_linux_6_1_with_page_table_isolation() {
    stacks_are_whole(Series::V6_1, "--cpus,2,--cmdline,pti=on");
}
