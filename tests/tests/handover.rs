//! Linux on a vCPU that moves between a native executor and the engine. Each test is one boot.

use perfvisor_tests::builtin::Stats;
use perfvisor_tests::fleet::Folded;
use perfvisor_tests::rig::{self, recorded, recording};
use perfvisor_tests::{Kernel, Scratch, Series, Vm, hosts, need, perf, tool};

const HAZARDS: [&str; 5] = ["read", "rdpmc", "gp", "debugger", "sysret"];

/// A guest's folder, with its programs and the script `guest.sh` in it.
fn prepare(branch_rounds: u32, period: u32, hazards: &[&str], more: &str) -> Scratch {
    let scratch = Scratch::new();
    perf::build_branches(&scratch);
    perf::build_chains(&scratch);
    perf::build_counted_loop(&scratch);
    perf::build_stalls(&scratch);
    scratch.compile("hazards.c", &["-O1"]);
    let record = "perf record -N -B --no-bpf-event -e cycles:u";
    let mut script = [
        ("record", format!("{record} -c {period} -j any,u,save_type -o branches.data ./branches {branch_rounds}")),
        ("chains", format!("taskset 1 {record} -c 20011 --call-graph lbr -o chains.data ./chains 50")),
        ("exact", perf::count_loop_script(&perf::LOOP_EVENTS[..2])),
        ("cycles", "perf stat -x, -e cycles ./branches 10".to_owned()),
    ]
    .map(|(name, step)| recording(name, &step))
    .concat();
    script.extend(hazards.iter().map(|name| recording(name, &format!("./hazards {name}"))));
    scratch.write("guest.sh", script + more + &recording("dmesg", "dmesg"));
    scratch
}

/// Checks what `guest.sh` and `--stats-json` left, and returns the kernel's PMU banner.
#[track_caller]
fn check(scratch: &Scratch, hazards: &[&str]) -> (String, Stats) {
    let step = |name: &str| recorded(scratch.path(), name);
    let log = step("dmesg").success().stdout().into_owned();
    perf::assert_clean_log(&log);
    for name in ["record", "chains"].iter().chain(hazards) {
        step(name).success();
    }
    perf::assert_true_branches(&scratch.join("branches"), &scratch.join("branches.data"), 32);
    perf::assert_true_call_chains(&scratch.join("chains"), &scratch.join("chains.data"));
    perf::assert_exact_counts(&step("exact"), &perf::LOOP_EVENTS[..2]);
    let cycles = perf::stat_count(&step("cycles").success().stderr(), "cycles");
    assert!(cycles[0] > 100_000, "{cycles:?}");

    // The checks above would also pass if the vCPU had never left the engine.
    let stats = Stats::read(scratch.join("stats.json"));
    println!("{}\n{stats}", perf::banner(&log));
    assert!(stats.get("bursts") >= 100.0 && stats.get("stray_rdpmcs") >= 30.0, "{stats}");
    assert!(stats.get("exits/general_protection") > stats.get("stray_rdpmcs"), "{stats}");
    (perf::banner(&log).to_owned(), stats)
}

fn on_hardware_kvm(cpus: u32) {
    let kernel = need!(Kernel::find(Series::V6_12));
    let rounds = if rig::has_hardware_kvm() { 4000 } else { 400 };
    let blocking = recording("blocking", &perf::blocking_script(1500, 200_003));
    let scratch = prepare(rounds, 200_003, &HAZARDS, &blocking);
    let vm = format!(
        "$PERFVISOR --accel kvm --vpmu lbr --cpus {cpus} --kernel $KERNEL --console vm.console \
         --cmdline 'quiet cryptomgr.notests' --stats-json stats.json --profile host.folded \
         -- sh guest.sh"
    );
    need!(rig::run_on_hardware_kvm(&scratch, &kernel, &recording("vm", &vm)));
    recorded(scratch.path(), "vm").success();
    let (banner, _) = check(&scratch, &HAZARDS);
    assert!(
        banner.contains("Architectural LBR, ") && banner.contains(" 32-deep LBR, "),
        "{banner}"
    );
    perf::assert_blocking_is_fair(&recorded(scratch.path(), "blocking"));
    // The host was sampling too. Only this program runs for long enough to be sure of samples.
    let folded = Folded::read(scratch.join("host.folded"));
    assert!(folded.under("stalls", "whole") > 0.05, "{folded}");
}

#[test]
fn kvm_with_1_vcpu() {
    on_hardware_kvm(1);
}

#[test]
fn kvm_with_2_vcpus() {
    on_hardware_kvm(2);
}

/// Its KVM answers RDPMC, and its processor is AMD's. It is told to withdraw AES, as for an erratum.
/// It cannot start a second CPU while QEMU counts time in instructions.
#[test]
fn linux_6_1_as_the_host_runs_guests_without_a_pmu_and_names_a_kernel_for_the_rest() {
    let (kernel, scratch) = (need!(Kernel::find(Series::V6_1)), Scratch::new());
    scratch.compile_multiboot("bare_metal.c");
    let script = [
        recording("doctor", "$PERFVISOR doctor"),
        recording("lbr", "$PERFVISOR --accel kvm --vpmu lbr --kernel $KERNEL --timeout 1"),
        recording("plain", "$PERFVISOR -v --accel kvm --kernel $KERNEL --timeout 0.01"),
        recording(
            "probe",
            "$PERFVISOR --accel kvm --kernel bare_metal --cmdline probe --timeout 1",
        ),
        recording(
            "interrupts",
            "$PERFVISOR --accel kvm --kernel bare_metal --cmdline interrupts --stats-json stats.json",
        ),
    ];
    let host = rig::Host { parameters: "maxcpus=1", withdrawn: &["aes"], is_zen: false };
    need!(rig::run_in_rig(&scratch, &kernel, host, &script.concat()));
    let step = |name| recorded(scratch.path(), name);
    let doctor = step("doctor");
    let withheld =
        doctor.stdout().lines().any(|l| l.contains("withheld") && l.contains(" CMPXCHG16B AES"));
    assert!(withheld, "{doctor}");
    doctor.stdout_has("a newer kernel, such as 6.12");
    step("lbr").exits(125).stderr_has("a newer kernel, such as 6.12");
    step("plain").exits(124).stderr_has(" vdso32=0");
    step("probe").exits(1).stdout_has("APIC off 0x0\nAPIC on 0x1\nhypercall 0xfffffc18\n");

    // Each interrupt comes once, and a halt that it ends at once leaves the vCPU's state in KVM.
    step("interrupts").stdout_has("interrupts 0x400\nwith IF clear 0x0\n");
    let stats = Stats::read(scratch.join("stats.json"));
    assert!(stats.get("exits/halt") == 1024.0 && stats.get("vcpu_switches") < 20.0, "{stats}");
}

/// An XSAVES or XRSTORS of the LBRs in a native stretch ends the run with status 125.
fn with_the_stand_in(series: Series, cpus: &str, answers: &str) {
    let (kernel, _) = (need!(Kernel::find(series)), need!(tool("perf")));
    let hazards = [HAZARDS.as_slice(), &["snapshot"]].concat();
    let scratch = prepare(1200, 1_000_003, &hazards, "");
    Vm::linux(&kernel)
        .args(["--accel", "stand-in", "--vpmu", "lbr", "--cpus", cpus])
        .args(["--stats-json", "stats.json"])
        .env(hosts::ANSWERS, answers)
        .dir(scratch.path())
        .command(["sh", "guest.sh"])
        .run()
        .success();
    let (banner, stats) = check(&scratch, &hazards);
    assert!(banner.contains("XSAVE Architectural LBR, "), "{banner}");
    assert!(stats.get("guest_xsaves") > stats.get("bursts"), "{stats}");
    assert!(stats.get("guest_xrstors") >= 50.0, "{stats}");
    // Beside the real #SS, some were taken back.
    assert!(answers != hosts::MILAN || stats.get("exits/other") > 1.0, "{stats}");
}

#[test]
fn stand_in_with_linux_6_12() {
    with_the_stand_in(Series::V6_12, "1", hosts::MILAN);
}

#[test]
fn stand_in_with_linux_6_1() {
    with_the_stand_in(Series::V6_1, "2", hosts::CASCADE_LAKE);
}
