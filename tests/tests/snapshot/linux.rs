//! Linux, moved while perf records.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use perfvisor_tests::builtin::Stats;
use perfvisor_tests::rig::{self, Archive};
use perfvisor_tests::{Kernel, Missing, Scratch, Series, host, need, perf, stubs, tool};

use crate::support::{Saved, ctl, lbrs, perfvisor, serve, stop};

const CALL_STACK: u64 = 1 << 3;
const CMDLINE: &str = "quiet cryptomgr.notests";

/// The guest has no way out but its console, so its results go there as an archive in base64.
fn build_initrd(scratch: &Scratch, turns: u32, period: u32) -> Result<PathBuf, Missing> {
    let init = format!(
        "#!/bin/busybox sh
        /bin/busybox --install -s /bin; export PATH=/bin
        mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev; cd /tmp
        perf record -N -B --no-bpf-event -e cycles:u -c {period} --call-graph lbr -o chains.data \
            chains {turns} & perf=$!
        until pidof chains | grep -q ' '; do sleep 0.1; done
        for tick in $(seq 1000); do echo tick $tick.; usleep 50000; done & ticker=$!
        wait $perf; echo status $?; kill $ticker
        dmesg > dmesg; dmesg -n 1
        echo results; tar c chains.data dmesg | gzip | base64; echo end of results
        poweroff -f"
    );
    let (busybox, perf, path) = (tool("busybox")?, tool("perf")?, scratch.join("initrd"));
    let mut archive = Archive::create(&path).unwrap();
    archive.file("/init", init.as_bytes()).unwrap();
    for folder in ["/proc", "/sys", "/dev", "/tmp"] {
        archive.folder(folder.as_ref()).unwrap();
    }
    archive.program("/bin/busybox", &busybox).unwrap();
    archive.program("/bin/perf", &perf).unwrap();
    archive.program("/bin/chains", &perf::build_chains(scratch)).unwrap();
    archive.finish().unwrap();
    Ok(path)
}

/// Checks all that the guest printed, across every process that ran it.
#[track_caller]
fn check_results(scratch: &Scratch, console: &str) {
    let console = console.replace('\r', "");
    let (log, rest) = console.split_once("results\n").expect(&console);
    assert!(log.contains("status 0\n"), "{log}");
    let ticks: Vec<_> = log.lines().filter(|line| line.starts_with("tick ")).collect();
    let expected: Vec<_> = (1..=ticks.len()).map(|tick| format!("tick {tick}.")).collect();
    assert_eq!(ticks, expected);

    scratch.write("results", rest.split_once("end of").unwrap().0);
    let unpack = ["-ec", "base64 -d results | tar xz"];
    host(Command::new("sh").args(unpack).current_dir(scratch.path())).success();
    perf::assert_true_call_chains(&scratch.join("chains"), &scratch.join("chains.data"));
    let dmesg = fs::read_to_string(scratch.join("dmesg")).unwrap();
    perf::assert_clean_log(&dmesg);
    assert!(!dmesg.contains("unstable") && !dmesg.contains("soft lockup"), "{dmesg}");
}

fn is_recording_calls(snapshot: PathBuf) -> bool {
    let is_deep = |(control, records)| control & CALL_STACK != 0 && records >= 4;
    Saved::read(snapshot).states("pmu").into_iter().map(lbrs).any(is_deep)
}

/// Each move is made while a vCPU has a call stack in its LBRs.
#[test]
fn perf_records_true_call_chains_across_moves() {
    let (kernel, scratch) = (need!(Kernel::find(Series::V6_12)), Scratch::new());
    need!(build_initrd(&scratch, 10_000, 1_000_003));
    let boot =
        perfvisor(&scratch, "--accel soft --vpmu lbr --cpus 3 --memory 256M --initrd initrd");
    let boot = boot.args(["--cmdline", CMDLINE, "--kernel"]).arg(kernel.image());
    let (mut vm, mut console) = (serve(&scratch, boot), String::new());
    for host in ["--threads 2", "--accel stand-in", "--accel auto", "--accel soft"] {
        // A timer interrupt has come in this process, and so has the console's.
        vm.wait_for("tick ");
        loop {
            ctl(&scratch, "pause").success();
            ctl(&scratch, "snapshot linux").success();
            if is_recording_calls(scratch.join("linux")) {
                break;
            }
            ctl(&scratch, "resume").success();
        }
        console += &stop(vm);
        vm = serve(&scratch, perfvisor(&scratch, &format!("--restore linux {host}")));
    }
    assert!(!console.contains("status"), "perf had finished before the last move\n{console}");
    check_results(&scratch, &(console + &vm.wait().success().stdout()));
}

#[test]
fn hot_code_in_a_stub_sees_the_guests_processor_after_a_restore() {
    let (kernel, scratch) = (need!(Kernel::find(Series::V6_12)), Scratch::new());
    let (busybox, _) = (need!(tool("busybox")), need!(stubs()));
    let program = scratch.compile("native.c", &["-O2", "-mxsave", "-lm"]);
    let init = "#!/bin/busybox sh
        /bin/busybox mount -t sysfs sys /sys
        while /bin/native identity 32 > /sum; do echo passed; done; echo failed; /bin/busybox poweroff -f";
    let mut archive = Archive::create(&scratch.join("initrd")).unwrap();
    archive.file("/init", init.as_bytes()).unwrap();
    archive.folder("/sys".as_ref()).unwrap();
    archive.program("/bin/busybox", &busybox).unwrap();
    archive.program("/bin/native", &program).unwrap();
    archive.finish().unwrap();

    let boot = perfvisor(&scratch, "--accel soft --cpus 2 --memory 256M --initrd initrd");
    let mut vm = serve(&scratch, boot.args(["--cmdline", CMDLINE, "--kernel"]).arg(kernel.image()));
    for _ in 0..2 {
        vm.wait_for("passed");
        ctl(&scratch, "snapshot linux").success();
        assert!(!stop(vm).contains("failed"));
        let restore = "--restore linux --accel process --stats-json stats.json";
        vm = serve(&scratch, perfvisor(&scratch, restore));
        // The first may have been nearly done.
        vm.wait_for("passed\r\npassed");
    }
    assert!(!stop(vm).contains("failed"));
    let stats = Stats::read(scratch.join("stats.json"));
    assert!(stats.get("native_seconds") > 0.01, "{stats}");
}

#[test]
#[ignore = "takes minutes in the rig; run it with `cargo xtask kvm-snapshots`"]
fn perf_records_true_call_chains_from_kvm_to_the_engine_and_back() {
    let (kernel, scratch) = (need!(Kernel::find(Series::V6_12)), Scratch::new());
    let turns = if rig::has_hardware_kvm() { 40_000 } else { 2000 };
    need!(build_initrd(&scratch, turns, 100 * turns + 3));
    let script = format!(
        r#"guest="--kernel $KERNEL --initrd initrd --vpmu lbr --cpus 2 --memory 256M"
        set -- $guest --cmdline '{CMDLINE}'
        for accel in kvm kvm soft; do
            : > part; $PERFVISOR --accel $accel --api vm.sock "$@" > part & vm=$!
            until grep -q 'tick ' part; do kill -0 $vm; sleep 0.02; done
            $PERFVISOR ctl --api vm.sock pause; $PERFVISOR ctl --api vm.sock snapshot linux
            kill $vm; wait $vm || true; cat part >> early
            set -- --restore linux
        done
        $PERFVISOR --accel kvm "$@" > late
        rm linux initrd"#
    );
    need!(rig::run_on_hardware_kvm(&scratch, &kernel, &rig::recording("vm", &script)));
    rig::recorded(scratch.path(), "vm").success();
    let early = scratch.read("early");
    assert!(!early.contains("status"), "perf had finished before the last move\n{early}");
    check_results(&scratch, &(early + &scratch.read("late")));
}
