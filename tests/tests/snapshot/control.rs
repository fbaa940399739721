//! `perfvisor ctl`: who may use it, and what a pause stops.

use std::thread;
use std::time::Duration;

use perfvisor_tests::{Kernel, Scratch, Series, Vm, need};

use crate::support::{Saved, assert_kept, ctl, keeper, number, perfvisor, serve, stop};

const ENDLESS: &str = "mode=time rounds=1000000000000";

fn tsc(saved: &Saved) -> u64 {
    number(&mut saved.states("clock")[0], "tsc")
}

#[test]
fn a_pause_stops_the_guest_and_its_clock() {
    const PAUSE_MILLISECONDS: u64 = 1500;
    let scratch = Scratch::new();
    let guest = perfvisor(&scratch, "--accel soft --memory 32M").args(["--cmdline", ENDLESS]);
    let vm = serve(&scratch, guest);
    let look = || {
        ctl(&scratch, "snapshot look").success();
        Saved::read(scratch.join("look"))
    };
    ctl(&scratch, "pause").success();
    ctl(&scratch, "pause").success();
    let first = look();
    thread::sleep(Duration::from_millis(PAUSE_MILLISECONDS));
    let second = look();
    first.assert_same(&second);
    let khz = number(&mut first.states("machine")[0], "tsc_khz");
    assert!(tsc(&second) - tsc(&first) < PAUSE_MILLISECONDS * khz);

    // Pauses do not nest, and a snapshot of a running guest leaves it running.
    ctl(&scratch, "resume").success();
    let third = look();
    perfvisor_tests::fleet::eventually("progress", || (look().ram != third.ram).then_some(()));
    ctl(&scratch, "resume").success();

    ctl(&scratch, "pause").success();
    stop(vm);
    ctl(&scratch, "resume").exits(125).stderr_has("cannot reach \"vm.sock\"");
}

#[test]
fn a_paused_vm_still_times_out() {
    let scratch = Scratch::new();
    for host in ["--accel soft", "--threads 1"] {
        let arguments = format!("{host} --cpus 2 --paused --api vm.sock --timeout 0.2");
        assert_eq!(perfvisor(&scratch, &arguments).run().exits(124).stdout(), "");
    }
}

#[test]
fn a_port_needs_the_token_even_on_loopback() {
    let scratch = Scratch::new();
    scratch.write("token", "0123456789abcdef\n");
    scratch.write("guess", "fedcba9876543210\n");
    let listen = |arguments: &str| {
        let arguments = format!("--accel soft --memory 32M --api 127.0.0.1:0 {arguments}");
        let mut vm = perfvisor(&scratch, &arguments).args(["--cmdline", ENDLESS]).spawn();
        let address = vm.wait_for_line("the API is at http://");
        (vm, move |arguments: String| format!("ctl --api {address} {arguments}"))
    };
    let (_open, at_open) = listen("");
    let (_guarded, at_guarded) = listen("--api-token-file token");
    let run = |arguments: String| perfvisor(&scratch, &arguments).run();
    for action in ["pause", "resume", "snapshot taken"] {
        run(at_open(action.into())).exits(125).stderr_has("add --api-token-file");
        run(at_guarded(action.into())).exits(125).stderr_has("wants its token");
        run(at_guarded(format!("--api-token-file guess {action}"))).exits(125);
        assert!(!scratch.join("taken").exists());
        run(at_guarded(format!("--api-token-file token {action}"))).success();
    }
    run("--paused --api 127.0.0.1:0".into()).exits(125).stderr_has("nobody could resume");
}

#[test]
fn a_vm_with_a_deliberate_fault_is_refused_and_goes_on() {
    let scratch = Scratch::new();
    let vm = keeper(&scratch, "");
    ctl(&scratch, "snapshot old").success();
    stop(vm);

    let guest = perfvisor(&scratch, "--accel soft --vpmu lbr,fault=xsaves-faults --paused");
    let vm = serve(&scratch, guest.args(["--cmdline", "mode=time rounds=10"]));
    ctl(&scratch, "snapshot old").exits(125).stderr_has("the deliberate fault xsaves-faults");
    ctl(&scratch, "resume");
    vm.wait().success().stdout_has("result=");
    assert_kept(&scratch, "old");
}

#[test]
fn a_vm_that_runs_a_command_is_refused_and_goes_on() {
    let (kernel, scratch) = (need!(Kernel::find(Series::V6_12)), Scratch::new());
    let script = "echo started; until test -e go; do sleep 0.1; done; echo finished";
    let guest = Vm::linux(&kernel).args(["--accel", "soft"]).dir(scratch.path()).shell(script);
    let mut vm = serve(&scratch, guest);
    vm.wait_for("started\n");
    ctl(&scratch, "pause").success();
    ctl(&scratch, "resume").success();
    ctl(&scratch, "snapshot taken").exits(125).stderr_has("this VM cannot be saved: ");
    assert!(!scratch.join("taken").exists());
    scratch.write("go", "");
    vm.wait().success().stdout_has("finished");
}
