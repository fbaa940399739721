//! The built-in guest on each executor, and the choice between them.

use std::process::Command;

use perfvisor_tests::builtin::{Measured, Overlap};
use perfvisor_tests::{Kernel, Missing, Series, Vm, host, kvm, need, perfvisor, rig, stubs};

fn passes_with_every_pmu(accel: &str) {
    for (vpmu, shows) in [
        ("lbr", "32 deep"),
        ("lbr,depth=8", "8 deep"),
        ("lbr,depth=24,xsave=off", "24 deep, through MSRs"),
        ("lbr,mode=exact", "Hottest branches"),
        ("counters", "Hottest functions"),
        ("off", "PMU   none"),
    ] {
        let run = Vm::new().args(["--accel", accel, "--vpmu", vpmu]).run();
        run.success().stdout_has(shows).stdout_has("checks passed.");
        if vpmu != "off" {
            run.stdout_has("collatz").stdout_has("gcd");
        }
    }
}

#[test]
fn passes_in_the_engine() {
    passes_with_every_pmu("soft");
}

#[test]
fn passes_on_kvm() {
    need!(kvm());
    passes_with_every_pmu("kvm");
}

#[test]
fn passes_in_a_host_process() {
    need!(stubs());
    passes_with_every_pmu("process");
}

#[test]
fn passes_on_the_stand_in() {
    passes_with_every_pmu("stand-in");
}

#[test]
fn a_failure_in_the_guest_is_a_failing_status() {
    let run = Vm::new().args(["--accel", "soft", "--cmdline", "mode=dance"]).run();
    run.exits(3).stdout_has("`mode=dance` is not one of");
}

#[test]
fn the_mode_decides_how_much_runs_in_the_engine() {
    need!(kvm());
    let run = |vpmu| Measured::run(&format!("--accel kvm --vpmu {vpmu}"), "mode=time hz=1000");
    let (sampled, exact) = (run("lbr,mode=sampled"), run("lbr,mode=exact"));
    assert_eq!(sampled.value("result"), exact.value("result"));
    let instructions = |run: &Measured| run.stats.get("engine_instructions");
    assert!(sampled.stats.get("bursts") > 0.0 && exact.stats.get("bursts") == 0.0);
    assert!(10.0 * instructions(&sampled) < instructions(&exact), "{}", sampled.stats);
}

#[test]
fn sampled_branch_frequencies_are_the_true_ones() {
    need!(kvm());
    let found = Overlap::measure("compute", 400_000);
    println!("{found:?}");
    assert!(found.overlap >= 0.95 && found.hot_edges >= 200 && found.median_depth >= 30);
}

#[test]
fn vcpus_that_share_threads_keep_their_own_call_stacks() {
    for threads in [1, 2] {
        let arguments = format!("--accel soft --vpmu lbr --cpus 8 --threads {threads}");
        let found = Measured::run(&arguments, "mode=switch rounds=40000");
        println!("{}{}", found.run.stdout(), found.stats);
        assert_eq!(["cpus", "lost", "foreign"].map(|key| found.value(key)), [8, 0, 0]);
        for key in ["vcpu_switches", "host_xsaves", "host_xrstors"] {
            assert!(found.stats.get(key) >= 100_000.0, "{}", found.stats);
        }
    }
}

#[test]
fn kvm_starts_every_vcpu() {
    need!(kvm());
    let found = Measured::run("--accel kvm --vpmu lbr --cpus 3", "mode=switch rounds=200");
    assert_eq!(["cpus", "lost", "foreign"].map(|key| found.value(key)), [3, 0, 0]);
}

#[test]
fn stats_go_to_stderr() {
    let run = Vm::new().args(["--accel", "soft", "--vpmu", "lbr", "--stats"]).run();
    run.success().stderr_has("XSAVES by the guest").stderr_has("(100.0%)");
    assert!(!run.stdout().contains("XSAVES by the guest"));
}

fn best_without_kvm() -> &'static str {
    if stubs().is_ok() { "process" } else { "soft" }
}

#[test]
fn auto_picks_what_doctor_says() {
    let accel = if rig::has_hardware_kvm() { "kvm" } else { best_without_kvm() };
    Vm::new().arg("doctor").run().stdout_has(&format!("--accel auto picks {accel}"));
    Vm::new().run().success().stderr_has(&format!("--accel {accel}"));
}

#[test]
fn linux_is_refused_by_a_kvm_that_emulates_ring_0() {
    let kernel = need!(Kernel::find(Series::V6_12));
    if !Vm::new().arg("doctor").run().stdout().contains("emulates ring 0") {
        return Missing::on_this_host("there is no KVM here that emulates ring 0").skip();
    }
    let run = Vm::linux(&kernel).args(["--accel", "kvm"]).run();
    run.exits(125).stderr_has("will not work well").stderr_has("--accel soft");
}

/// `perfvisor`, in a mount namespace of its own in which /dev is empty.
fn without_kvm() -> Result<Vm, Missing> {
    let hiding = |program: &std::path::Path| {
        let mut command = Command::new("unshare");
        let script = r#"mount -t tmpfs none /dev && exec "$0" "$@""#;
        command.args(["--map-root-user", "--mount", "sh", "-c", script]).arg(program);
        command
    };
    if kvm().is_err() {
        Ok(Vm::new())
    } else if host(&mut hiding("true".as_ref())).status().success() {
        Ok(Vm::with_process(hiding(perfvisor())))
    } else {
        Err(Missing::on_this_host("/dev/kvm cannot be hidden without user namespaces"))
    }
}

#[test]
fn works_without_dev_kvm() {
    let run = need!(without_kvm()).args(["--vpmu", "lbr"]).run();
    run.success().stdout_has("Hottest branches").stderr_has("/dev/kvm");
    let run = need!(without_kvm()).arg("doctor").run();
    run.success().stdout_has("/dev/kvm").stdout_has(&format!("auto picks {}", best_without_kvm()));
    let run = need!(without_kvm()).args(["--accel", "kvm"]).run();
    run.exits(125).stderr_has("/dev/kvm").stderr_has("--accel soft");
}
