//! Guests that check their own PMUs, while they are moved from one process to the next.

use std::thread;
use std::time::Duration;

use perfvisor_tests::{Scratch, kvm, need};

use crate::support::{Saved, assert_kept, ctl, keeper, lbrs, perfvisor, serve, stop};

/// What came of moving a guest about.
#[derive(Default)]
struct Journey {
    /// What the guest printed, each time that it ran to its end.
    outputs: Vec<String>,
    /// The moves before which it had made progress, and those that had records in the LBRs.
    moves: usize,
    moves_with_records: usize,
}

/// Moves the built-in guest round `hosts` until it `is_enough`, and then lets it finish. A guest
/// that finishes sooner is started again. After each move, the new process must save what the old
/// one did.
fn travel(guest: &str, cmdline: &str, hosts: &[&str], is_enough: fn(&Journey) -> bool) -> Journey {
    let (scratch, mut journey) = (Scratch::new(), Journey::default());
    while !is_enough(&journey) {
        assert!(journey.outputs.len() < 200, "the guest keeps finishing before it is moved");
        // It boots on the first, whose features the others must have.
        let mut hosts = hosts.iter().cycle().map(|host| format!("{host} --paused"));
        let mut launch = |arguments: &str| {
            perfvisor(&scratch, &format!("{arguments} {}", hosts.next().unwrap()))
        };
        let mut vm = serve(&scratch, launch(guest).args(["--cmdline", cmdline]));
        let (mut output, mut last) = (String::new(), None::<Saved>);
        loop {
            // A guest can end, and take its API with it, before this is answered.
            ctl(&scratch, "resume");
            thread::sleep(Duration::from_millis(2));
            if is_enough(&journey) || !ctl(&scratch, "pause").status().success() {
                break;
            }
            ctl(&scratch, "snapshot before").success();
            output += &stop(vm);
            vm = serve(&scratch, launch("--restore before"));
            ctl(&scratch, "snapshot after").success();
            let before = Saved::read(scratch.join("before"));
            before.assert_same(&Saved::read(scratch.join("after")));

            if last.is_none_or(|last| last.states("vcpu") != before.states("vcpu")) {
                journey.moves += 1;
                let has_records = before.states("pmu").into_iter().any(|pmu| lbrs(pmu).1 != 0);
                journey.moves_with_records += usize::from(has_records);
            }
            last = Some(before);
        }
        journey.outputs.push(output + &vm.wait().success().stdout());
    }
    println!(
        "{} moves, {} with records in the LBRs; the guest printed {:?}",
        journey.moves, journey.moves_with_records, journey.outputs
    );
    journey
}

/// Each vCPU checks its call stack in the LBRs at every step, and never restores it itself.
#[test]
fn a_hundred_moves_lose_nothing() {
    let hosts = ["--accel soft", "--threads 2", "--accel stand-in", "--threads 1", "--accel auto"];
    let (guest, cmdline) = ("--vpmu lbr --cpus 3 --memory 16M", "mode=switch rounds=20000");
    let journey = travel(guest, cmdline, &hosts, |journey| journey.moves_with_records >= 100);
    for output in journey.outputs {
        assert_eq!(output.trim(), "cpus=3 steps=20000 lost=0 foreign=0");
    }
}

#[test]
fn call_stacks_move_from_kvm_to_the_engine_and_back() {
    need!(kvm());
    let hosts = ["--accel kvm", "--accel soft"];
    let (guest, cmdline) = ("--vpmu lbr --cpus 2 --memory 16M", "mode=switch rounds=20000");
    let journey = travel(guest, cmdline, &hosts, |journey| journey.moves_with_records >= 6);
    for output in journey.outputs {
        assert_eq!(output.trim(), "cpus=2 steps=20000 lost=0 foreign=0");
    }
}

/// This guest runs natively between samples. Its result would show any register that changed.
#[test]
fn a_sampled_guest_moves_from_kvm_to_the_engine_and_back() {
    need!(kvm());
    let (guest, cmdline) = ("--vpmu lbr --memory 32M", "mode=time rounds=20000 hz=1000");
    let result = |output: &str| output.split_once("result=").unwrap().1.trim().to_owned();
    let scratch = Scratch::new();
    let undisturbed =
        perfvisor(&scratch, guest).args(["--accel", "kvm", "--cmdline", cmdline]).run();
    let journey = travel(guest, cmdline, &["--accel kvm", "--accel soft"], |journey| {
        journey.moves >= 20 && journey.moves_with_records >= 4
    });
    for output in journey.outputs {
        assert_eq!(result(&output), result(&undisturbed.success().stdout()));
        assert!(output.contains(" median_depth=32 "), "{output}");
    }
}

#[test]
fn every_register_and_a_pending_pmi_are_kept_from_the_engine() {
    let scratch = Scratch::new();
    let vm = keeper(&scratch, "--cpus 2 --entropy --device sampler,basic=off");
    ctl(&scratch, "snapshot keeper.snap").success();
    stop(vm);
    for host in ["--accel soft", "--accel stand-in", "--threads 1"] {
        assert_kept(&scratch, &format!("keeper.snap {host}"));
    }
    // The guest can tell.
    let saved = Saved::read(scratch.join("keeper.snap"));
    saved.with("apic/nmi_pending", false).write(scratch.join("forgetful"));
    perfvisor(&scratch, "--restore forgetful").stdin("!").run().stdout_has("lost the PMI");
}

#[test]
fn every_register_and_a_pending_pmi_are_kept_from_kvm() {
    need!(kvm());
    let scratch = Scratch::new();
    let vm = keeper(&scratch, "--accel kvm");
    ctl(&scratch, "snapshot keeper.snap").success();
    stop(vm);
    assert_kept(&scratch, "keeper.snap --accel kvm");
    assert_kept(&scratch, "keeper.snap --accel soft");
}
