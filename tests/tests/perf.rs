//! Debian's kernels and perf on the engine's PMU. Each test is one boot.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use perfvisor_tests::perf::{self, BranchType, PerfData, Program};
use perfvisor_tests::{Kernel, Run, Scratch, Series, Vm, host, need, tool};

/// A fixed period gives the same number of samples on a fast host and a slow one.
const RECORD: &str =
    "perf record -e cycles:u -c 50021 -j any,u,save_type -o branches.data ./branches 200";
const RECORD_CHAINS: &str =
    "taskset 1 perf record -e cycles:u -c 50021 --call-graph lbr -o chains.data ./chains 300";
const LLVM: &str = "/usr/lib/llvm-19/bin";

/// A guest's folder, with the workloads in it.
struct Workloads {
    scratch: Scratch,
    branches: PathBuf,
    chains: PathBuf,
}

impl Workloads {
    fn build() -> Self {
        let scratch = Scratch::new();
        perf::build_counted_loop(&scratch);
        Self {
            branches: perf::build_branches(&scratch),
            chains: perf::build_chains(&scratch),
            scratch,
        }
    }

    fn vm(&self, kernel: &Kernel, vpmu: &str, cpus: u32) -> Vm {
        Vm::linux(kernel)
            .args(["--accel", "soft", "--vpmu", vpmu, "--cpus", &cpus.to_string()])
            .dir(self.scratch.path())
    }

    #[track_caller]
    fn assert_branches(&self, run: &Run, depth: usize) {
        run.step("record").success();
        perf::assert_true_branches(&self.branches, &self.scratch.join("branches.data"), depth);
    }

    #[track_caller]
    fn assert_chains(&self, run: &Run) {
        run.step("chains").success();
        perf::assert_true_call_chains(&self.chains, &self.scratch.join("chains.data"));
    }
}

/// Runs the steps, then checks the kernel's log and returns it with the run.
#[track_caller]
fn finish(vm: Vm) -> (Run, String) {
    let run = vm.step("dmesg", "dmesg").run();
    run.success();
    let log = run.step("dmesg").success().stdout().into_owned();
    perf::assert_clean_log(&log);
    let banner = perf::banner(&log).to_owned();
    println!("{banner}");
    (run, banner)
}

#[track_caller]
fn assert_banner(banner: &str, depth: usize) {
    for part in ["XSAVE Architectural LBR, ", &format!(" {depth}-deep LBR, "), "Intel PMU driver."]
    {
        assert!(banner.contains(part), "no {part:?} in {banner:?}");
    }
}

fn records_true_branches(series: Series, cpus: u32, depth: usize) {
    let (kernel, _) = (need!(Kernel::find(series)), need!(tool("perf")));
    let workloads = Workloads::build();
    let vm = workloads.vm(&kernel, &format!("lbr,depth={depth}"), cpus);
    // The last CPU, so that with several it is one that was started late.
    let (run, banner) = finish(vm.step("record", &format!("taskset -c {} {RECORD}", cpus - 1)));
    assert_banner(&banner, depth);
    workloads.assert_branches(&run, depth);
}

#[test]
fn linux_6_12_with_4_vcpus() {
    records_true_branches(Series::V6_12, 4, 32);
}

#[test]
fn linux_6_1_with_4_vcpus() {
    records_true_branches(Series::V6_1, 4, 32);
}

#[test]
fn depth_8() {
    records_true_branches(Series::V6_12, 1, 8);
}

#[test]
fn depth_16() {
    records_true_branches(Series::V6_1, 1, 16);
}

#[test]
fn depth_24() {
    records_true_branches(Series::V6_12, 1, 24);
}

#[test]
fn xsave_off_records_just_as_well() {
    let (kernel, _) = (need!(Kernel::find(Series::V6_12)), need!(tool("perf")));
    let workloads = Workloads::build();
    let vm = workloads.vm(&kernel, "lbr,xsave=off", 1);
    let (run, banner) = finish(vm.step("record", RECORD).step("chains", RECORD_CHAINS));
    assert!(
        banner.contains(": Architectural LBR, ") && banner.contains(" 32-deep LBR, "),
        "{banner}"
    );
    workloads.assert_branches(&run, 32);
    workloads.assert_chains(&run);
}

fn counts_and_samples(series: Series) {
    let (kernel, _) = (need!(Kernel::find(series)), need!(tool("perf")));
    let workloads = Workloads::build();
    let vm = (workloads.vm(&kernel, "lbr", 1))
        .step("record", RECORD)
        .step("chains", RECORD_CHAINS)
        .step("stat", &perf::count_loop_script(&perf::LOOP_EVENTS))
        .step(
            "kernel",
            "perf record -N -e cycles:k -c 20011 -j any,k,save_type -a -o kernel.data ./chains 100",
        )
        .step(
            "every",
            "perf record -N -e instructions:u -c 20011 -b -o every.data ./counted_loop 05000000",
        )
        .step("nobody", "setpriv --reuid 65534 perf stat -a -e instructions:k true")
        .step("kallsyms", "cat /proc/kallsyms");
    let (run, banner) = finish(vm);
    assert_banner(&banner, 32);
    workloads.assert_branches(&run, 32);
    workloads.assert_chains(&run);
    perf::assert_exact_counts(&run.step("stat"), &perf::LOOP_EVENTS);
    run.step("every").success();
    let samples = PerfData::read(workloads.scratch.join("every.data")).unwrap().samples.len();
    let due = 5_000_000 * perf::LOOP_EVENTS[0].1 as usize / 20011;
    assert!(samples.abs_diff(due) * 100 <= due, "{samples} samples of {due}");
    run.step("nobody").success().stderr_has("instructions:k");
    run.step("kernel").success();
    assert_kernel_branches(&workloads.scratch.join("kernel.data"), &run.step("kallsyms").stdout());
    assert_forgeries_are_caught(&workloads.branches, &workloads.scratch.join("branches.data"));
}

#[test]
fn linux_6_12_counts_and_samples() {
    counts_and_samples(Series::V6_12);
}

#[test]
fn linux_6_1_counts_and_samples() {
    counts_and_samples(Series::V6_1);
}

#[test]
fn sapphire_rapids_events_work_by_name() {
    const EVENTS: [(&str, u64); 5] = [
        ("br_inst_retired.near_taken:u", 3),
        ("br_inst_retired.cond:u", 2),
        ("br_inst_retired.all_branches:u", 4),
        ("inst_retired.any:u", 8),
        ("L1-dcache-loads", 0),
    ];
    let (kernel, _) = (need!(Kernel::find(Series::V6_12)), need!(tool("perf")));
    let workloads = Workloads::build();
    let vm = (workloads.vm(&kernel, "lbr,model=sapphirerapids", 1))
        .step("stat", &perf::count_loop_script(&EVENTS))
        .step("defaults", "perf stat -d ./counted_loop 00001000")
        .step("record", "perf record -e br_inst_retired.near_taken:u -c 10007 -b -o branches.data ./branches 200")
        .step("precise", "perf record -e br_inst_retired.near_taken:upp -b -o precise.data true");
    let (run, banner) = finish(vm);
    assert_banner(&banner, 32);
    assert!(banner.contains("Sapphire Rapids events"), "{banner}");
    perf::assert_exact_counts(&run.step("stat"), &EVENTS);
    run.step("defaults").success().stderr_has("instructions");
    workloads.assert_branches(&run, 32);
    run.step("precise").success();
}

/// Every record ends in the kernel, and every call at the start of one of its functions.
fn assert_kernel_branches(perf_data: &Path, kallsyms: &str) {
    let symbols: HashSet<u64> = kallsyms
        .lines()
        .filter_map(|line| u64::from_str_radix(line.split(' ').next()?, 16).ok())
        .collect();
    let data = PerfData::read(perf_data).unwrap();
    let mut called = BTreeSet::new();
    for record in data.samples.iter().flat_map(|sample| &sample.branches) {
        assert!((record.to as i64) < 0, "{record:x?} ends in user space");
        if matches!(record.kind, BranchType::Call | BranchType::IndirectCall) {
            called.insert(record.to);
        }
    }
    // A few entry points, such as the interrupt stubs, have no symbol of their own.
    let known = called.iter().filter(|address| symbols.contains(address)).count();
    let (samples, median) = (data.samples.len(), data.median_depth());
    let summary = format!(
        "{samples} samples, median depth {median}, {known} of {} callees known",
        called.len()
    );
    println!("kernel: {summary}");
    assert!(known >= 50 && known * 100 >= called.len() * 95 && median >= 30, "{summary}");
}

/// The check against the disassembly notices each kind of wrong record.
fn assert_forgeries_are_caught(program: &Path, perf_data: &Path) {
    let program = Program::load(program).unwrap();
    type Forgery = fn(&mut Vec<perf::BranchRecord>, usize);
    let forgeries: [(&str, Forgery); 3] = [
        ("has another type", |stack, call| stack[call].kind = BranchType::Jump),
        ("has another target", |stack, call| {
            stack.splice(..=call, [perf::BranchRecord { to: 1, ..stack[call] }]).for_each(drop)
        }),
        ("record", |stack, call| _ = stack.remove(call)),
    ];
    for (complaint, forge) in forgeries {
        let mut data = PerfData::read(perf_data).unwrap();
        for sample in &mut data.samples {
            if let Some(call) =
                sample.branches.iter().position(|record| record.kind == BranchType::Call)
            {
                forge(&mut sample.branches, call);
            }
        }
        let error = format!("{:#}", program.check_branches(&data).unwrap_err());
        assert!(error.contains(complaint), "{error}");
    }
}

/// The commands of docs/bolt-autofdo.md.
#[test]
fn bolt_and_autofdo_accept_the_recording() {
    let (kernel, _) = (need!(Kernel::find(Series::V6_12)), need!(tool("perf")));
    for name in ["perf2bolt", "llvm-bolt", "llvm-profgen"] {
        need!(tool(&format!("{LLVM}/{name}")));
    }
    let scratch = Scratch::new();
    let flags = "-O2 -g -fno-pie -no-pie -fno-reorder-blocks-and-partition -Wl,--emit-relocs";
    let program = scratch.compile("branches.c", &flags.split(' ').collect::<Vec<_>>());
    let run = (Vm::linux(&kernel).args(["--accel", "soft", "--vpmu", "lbr"]).dir(scratch.path()))
        .shell("perf record -e cycles:u -c 100003 -j any,u -o perf.data ./branches 500")
        .run();
    run.success();
    perf::assert_true_branches(&program, &scratch.join("perf.data"), 32);
    let llvm = |line: &str| {
        let (name, arguments) = line.split_once(' ').unwrap();
        let mut command = Command::new(format!("{LLVM}/{name}"));
        let output = host(command.args(arguments.split(' ')).current_dir(scratch.path()));
        println!("{}", output.success());
        output
    };

    llvm("perf2bolt -p perf.data -o branches.fdata branches")
        .stdout_has("traces mismatching disassembled function contents: 0 (");
    assert!(scratch.read("branches.fdata").contains("fibonacci"));
    let bolt = llvm(
        "llvm-bolt branches -o branches.bolt -data branches.fdata -reorder-blocks=ext-tsp -reorder-functions=cdsort -split-functions",
    );
    bolt.stdout_has("modified layout of ");
    assert!(!bolt.stdout().contains("modified layout of 0 functions"), "{bolt}");
    let optimised = host(Command::new(scratch.join("branches.bolt")).arg("500"));
    assert_eq!(optimised.success().stdout(), run.success().stdout());

    let profgen = llvm(
        "llvm-profgen --binary branches --perfdata perf.data --format text --output branches.prof",
    );
    // It words each kind of trace that contradicts the binary as "of samples are from ranges that".
    assert!(!profgen.stderr().contains("from ranges"), "{profgen}");
    assert!(scratch.read("branches.prof").lines().any(|line| line.starts_with("execute:")));
}

#[test]
#[ignore = "starts a process for each record: run `cargo xtask perf-test`"]
fn perfs_own_branch_stack_test_passes() {
    let (kernel, _) = (need!(Kernel::find(Series::V6_12)), need!(tool("perf")));
    let scratch = Scratch::new();
    for options in [&[][..], &["--accel", "soft"]] {
        let run = (Vm::linux(&kernel).args(["--vpmu", "lbr", "--memory", "1G"]).args(options))
            .dir(scratch.path())
            .limit(Duration::from_secs(3600))
            .env("TEMPDIR", "/tmp")
            .shell(r#"perf test -v "Check branch stack sampling" 2>&1"#)
            .run();
        println!("{run}");
        run.success().stdout_has("Check branch stack sampling: Ok");
    }
}
