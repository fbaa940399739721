//! Profiles are right as people type them: time is time, precise is precise, and a zero is explained.

use std::process::Command;

use perfvisor_tests::builtin::Stats;
use perfvisor_tests::fleet::Folded;
use perfvisor_tests::perf::{self, PerfData};
use perfvisor_tests::{Kernel, Scratch, Series, Vm, host, need, shared, stubs, tool};

/// With this, `auto` falls back on the engine.
const FALLBACK: &str = "--threads 1";
const LLVM: &str = "/usr/lib/llvm-19/bin";

/// Profiles `command` in four ways at once. Returns its output, and the share that each way gives
/// the first of `functions` beside the second.
fn shares(
    kernel: &Kernel,
    scratch: &Scratch,
    options: &str,
    command: &str,
    functions: [&str; 2],
) -> (String, Vec<(&'static str, f64)>) {
    let events = ["cycles", "cpu-clock", "vsf/basic/"];
    let options =
        format!("--vpmu lbr --device sampler --profile host.folded --profile-hz 500 {options}");
    let run = (Vm::linux(kernel).args(options.split_whitespace()).dir(scratch.path()))
        .step("run", &format!("perf record -q -F 997 -e {} {command}", events.join(" -e ")))
        .step("samples", "perf script -F event,period,ip,sym")
        .run();
    let samples = run.step("samples").success().stdout().into_owned();
    let share = |[first, second]: [f64; 2]| first / (first + second);
    let weight = |event: &str, function: &str| -> f64 {
        let lines = samples.lines().filter(|line| line.contains(event) && line.ends_with(function));
        lines.map(|line| line.split_whitespace().next().unwrap().parse::<f64>().unwrap()).sum()
    };
    let mut found =
        events.map(|event| (event, share(functions.map(|it| weight(event, it))))).to_vec();
    let folded = Folded::read(scratch.join("host.folded"));
    let seconds = functions.map(|function| folded.seconds(|stack| stack.ends_with(function)));
    let interrupted = folded.seconds(|stack| {
        stack.contains("apic_timer") && functions.iter().any(|it| stack.contains(it))
    });
    // What a timer interrupt costs depends on the host, so the guest's own NMIs are the measure.
    let own: f64 = functions.iter().map(|it| weight("cycles", it)).sum();
    let (ours, guests) =
        (interrupted / seconds.iter().sum::<f64>(), weight("cycles", "") / own - 1.0);
    println!("timer interrupts add {ours:.3}; by the guest's cycles, all else adds {guests:.3}");
    assert!(ours < guests + 0.05, "{ours} against {guests}\n{folded}");
    found.push(("--profile", share(seconds)));
    (run.step("run").success().stdout().into_owned(), found)
}

#[track_caller]
fn assert_within_five_points(own: f64, found: &[(&str, f64)]) {
    println!("its own clock: {own:.3}; {found:.3?}");
    assert!(found.iter().all(|(_, share)| (share - own).abs() <= 0.05), "{own} against {found:?}");
}

#[test]
fn every_way_of_sampling_agrees_with_a_programs_own_clock() {
    let (kernel, scratch, _) =
        (need!(Kernel::find(Series::V6_12)), Scratch::new(), need!(tool("perf")));
    perf::build_stalls(&scratch);
    for options in ["", FALLBACK] {
        let (own, found) =
            shares(&kernel, &scratch, options, "./stalls shares 5000", ["stalled", "flowing"]);
        assert_within_five_points(own.trim().parse().unwrap(), &found);
    }
}

#[test]
#[ignore = "takes a minute, and needs a quiet host: cargo xtask shares"]
fn so_does_it_for_code_that_misses_the_cache() {
    let (kernel, scratch, _) =
        (need!(Kernel::find(Series::V6_12)), Scratch::new(), need!(tool("perf")));
    let mut compile = Command::new("cc");
    compile.args(["-O2", "-g", "-fno-omit-frame-pointer", "-o"]).arg(scratch.join("two"));
    host(compile.arg(need!(shared("cases/two.c")))).success();
    for options in ["", FALLBACK] {
        let (own, found) =
            shares(&kernel, &scratch, options, "./two", ["memory_bound", "compute_bound"]);
        let seconds: Vec<f64> = own.split(' ').filter_map(|word| word.parse().ok()).collect();
        assert_within_five_points(seconds[0] / (seconds[0] + seconds[1]), &found);
    }
}

#[test]
#[ignore = "equal work takes equal time only on a quiet host: cargo xtask shares"]
fn the_stand_in_is_fair_to_code_that_blocks() {
    let (kernel, scratch, _) =
        (need!(Kernel::find(Series::V6_12)), Scratch::new(), need!(tool("perf")));
    perf::build_stalls(&scratch);
    let vm = Vm::linux(&kernel).args(["--accel", "stand-in", "--vpmu", "lbr"]).dir(scratch.path());
    perf::assert_blocking_is_fair(&vm.shell(&perf::blocking_script(6000, 1_000_003)).run());
}

#[test]
fn a_host_process_counts_exactly_and_is_fair_to_code_that_blocks() {
    let (kernel, scratch) = (need!(Kernel::find(Series::V6_12)), Scratch::new());
    let _ = (need!(stubs()), need!(tool("perf")));
    perf::build_stalls(&scratch);
    perf::build_counted_loop(&scratch);
    let (branches, chains) = (perf::build_branches(&scratch), perf::build_chains(&scratch));
    let run = (Vm::linux(&kernel).args("--accel process --vpmu lbr --stats-json stats.json".split(' ')).dir(scratch.path()))
        .step("blocking", &perf::blocking_script(1500, 500_009))
        .step("stat", &perf::count_loop_script(&perf::LOOP_EVENTS))
        .step("long", "perf stat -x, -e instructions:u ./counted_loop 00001000; perf stat -x, -e instructions:u ./counted_loop 90001000")
        .step("every", "perf record -N -e instructions:u -c 1000003 -b -o every.data ./counted_loop 90000000")
        .step("taken", "perf record -N -e r20c4:u -c 200003 -j any,u,save_type -o taken.data ./branches 4000")
        .step("chains", "taskset 1 perf record -e cycles:u -c 200003 --call-graph lbr -o chains.data ./chains 2000")
        .step("execs", "perf stat -e instructions:u sh -c 'for n in $(seq 300); do /bin/true; done'")
        .step("unknown", "perf stat -e r412e,r412e:u true")
        .run();
    perf::assert_blocking_is_fair(&run.step("blocking"));
    perf::assert_exact_counts(&run.step("stat"), &perf::LOOP_EVENTS);
    let counts = perf::stat_count(&run.step("long").stderr(), "instructions:u");
    assert_eq!(counts[1] - counts[0], 90_000_000 * perf::LOOP_EVENTS[0].1);
    // Short programs share the engine's translations, where each would make its own in a stub.
    run.step("execs").success();
    let stats = Stats::read(scratch.join("stats.json"));
    assert!(stats.get("exits/translation") < 15_000.0, "{stats}");
    let samples = PerfData::read(scratch.join("every.data")).unwrap().samples.len();
    assert!(samples.abs_diff(720) <= 7, "{samples} samples of 720");
    perf::assert_true_branches(&branches, &scratch.join("taken.data"), 32);
    perf::assert_true_call_chains(&chains, &scratch.join("chains.data"));
    let stats = Stats::read(scratch.join("stats.json"));
    assert!(stats.get("recorded_instructions") > 1e9, "{stats}");
    assert_eq!(
        run.stderr().matches("r412e (cache-misses), which this PMU cannot").count(),
        1,
        "{}",
        *run
    );
}

/// Clang's commands are those of its manual, and the second recording is that of Linux's.
#[test]
fn the_autofdo_recipes_run_as_they_are_printed() {
    let (kernel, scratch, _) =
        (need!(Kernel::find(Series::V6_12)), Scratch::new(), need!(tool("perf")));
    let clang = need!(tool(&format!("{LLVM}/clang")));
    std::fs::copy(perfvisor_tests::fixture("branches.c"), scratch.join("code.c")).unwrap();
    let on_host =
        |line: &str| host(Command::new("sh").args(["-c", line]).current_dir(scratch.path()));
    let compile = format!(
        "{} -O2 -gline-tables-only -fdebug-info-for-profiling -funique-internal-linkage-names code.c",
        clang.display()
    );
    on_host(&format!("{compile} -o code")).success();

    let run = (Vm::linux(&kernel).args(["--vpmu", "lbr,model=sapphirerapids", "--stats-json", "stats.json"]).dir(scratch.path()))
        .step("clang", "perf record -b -e BR_INST_RETIRED.NEAR_TAKEN:uppp ./code 6000")
        .step("linux", "perf record -e BR_INST_RETIRED.NEAR_TAKEN:k -a -N -b -c 500009 -o kernel.data -- dd if=/dev/zero of=/dev/null count=100000")
        .step("cycles", "perf record -N -b -e cycles:pp -c 500009 -o cycles.data ./code 6000")
        .step("dmesg", "dmesg")
        .run();
    perf::assert_clean_log(&run.step("dmesg").stdout());
    let read = |step: &str, name: &str| {
        run.step(step).success();
        PerfData::read(scratch.join(name)).unwrap()
    };
    let (program, precise) =
        (perf::Program::load(scratch.join("code")).unwrap(), read("clang", "perf.data"));
    for data in [&precise, &read("cycles", "cycles.data")] {
        assert!(program.check_branches(data).unwrap().branches > 3000 && data.median_depth() >= 30);
    }
    // The instruction that made the counter overflow is the newest branch, which has been checked.
    assert!(precise.samples.iter().all(|sample| sample.ip == sample.branches[0].from));
    let kernels = read("linux", "kernel.data");
    // Linux drops the record of a branch from user code.
    assert!(kernels.samples.len() > 10 && kernels.median_depth() >= 30);
    assert!(Stats::read(scratch.join("stats.json")).get("pebs_records") > 200.0);

    on_host(&format!(
        "{LLVM}/llvm-profgen --binary=./code --output=code.prof --perfdata=perf.data"
    ))
    .success();
    on_host(&format!(
        "{compile} -fprofile-sample-use=code.prof -Rpass-analysis=sample-profile -o better"
    ))
    .success()
    .stderr_has("samples from profile");
    assert_eq!(on_host("./better 6000").success().stdout(), run.step("clang").stdout());
}

#[test]
fn a_perf_that_fails_for_want_of_a_pmu_gets_the_option() {
    let (kernel, scratch, _) =
        (need!(Kernel::find(Series::V6_12)), Scratch::new(), need!(tool("perf")));
    let run =
        Vm::linux(&kernel).dir(scratch.path()).command(["perf", "record", "-b", "true"]).run();
    assert!(!run.stderr_has("add --vpmu lbr\n").status().success());
}
