//! A Multiboot kernel's view of the machine, and each way in which it can end the run.

use std::process::Command;
use std::time::Duration;

use perfvisor_tests::{Vm, host, kvm, need, tool};

use crate::support::BareMetal;

#[test]
fn multiboot_fw_cfg_and_the_exit_port_match_qemu() {
    let qemu = need!(tool("qemu-system-x86_64"));
    let guest = BareMetal::build();
    let module = guest.scratch.write("module", "the module\n");
    let ours = guest
        .vm("describe")
        .args(["--cpus", "3", "--memory", "64M", "--initrd"])
        .arg(&module)
        .run();
    ours.exits(2 * 21 + 1).stdout_has("fw_cfg RAM 0x4000000\nfw_cfg CPUs 0x3\n");

    let mut qemu = Command::new(qemu);
    qemu.args(["-accel", "tcg", "-nodefaults", "-display", "none", "-serial", "stdio"]);
    qemu.args(["-smp", "3", "-m", "64M", "-device", "isa-debug-exit,iobase=0xf4,iosize=4"]);
    qemu.arg("-kernel").arg(&guest.image).args(["-append", "describe", "-initrd"]).arg(&module);
    let theirs = host(&mut qemu);
    theirs.exits(2 * 21 + 1);
    // The memory maps, after the line, differ by what QEMU's firmware keeps for itself.
    assert_eq!(ours.stdout().split("---").next(), theirs.stdout().split("---").next());
}

#[test]
fn ram_above_3_gib_moves_past_the_device_hole() {
    let run = BareMetal::build().vm("describe").args(["--memory", "5G"]).run();
    run.exits(43).stdout_has("fw_cfg RAM 0x140000000\n").stdout_has(
        "upper KiB 0x2ffc00\nRAM ends at 0x9fc00\nRAM ends at 0xc0000000\nRAM ends at 0x180000000\n",
    );
}

#[test]
fn a_power_off_or_any_reset_is_a_silent_success() {
    let guest = BareMetal::build();
    for task in ["power-off", "reset-cf9", "reset-i8042", "reset-port-92"] {
        let run = guest.vm(task).args(["--cpus", "2"]).run();
        assert_eq!((&*run.success().stdout(), &*run.stderr()), ("ready\n", ""), "{task}");
    }
}

#[test]
fn a_panic_or_a_triple_fault_is_a_failure() {
    let guest = BareMetal::build();
    guest.vm("pvpanic").run().exits(125).stderr_has("kernel panicked");
    let place = format!("triple fault on vCPU 0 at {:#x} ", guest.address_of("faulting"));
    guest.vm("triple-fault").run().exits(125).stdout_has("ready\n").stderr_has(&place);
}

#[test]
fn a_missing_instruction_is_reported_with_its_address_and_bytes() {
    let guest = BareMetal::build();
    let report = format!("lacks the instruction at {:#x}: 0f 01 c2", guest.address_of("lacking"));
    guest.vm("vmlaunch").run().exits(125).stderr_has(&report);
}

#[test]
fn cpuid_follows_the_apic_and_a_hypercall_is_refused() {
    let guest = BareMetal::build();
    for accel in ["soft", "auto"].into_iter().chain(kvm().ok().map(|()| "kvm")) {
        let run = guest.vm("probe").args(["--accel", accel]).run();
        run.exits(1).stdout_has("APIC off 0x0\nAPIC on 0x1\nhypercall 0xfffffc18\n");
    }
}

#[test]
fn the_timeout_ends_a_busy_or_a_halted_guest() {
    let guest = BareMetal::build();
    for task in ["spin", "halt"] {
        let run = guest.vm(task).args(["--cpus", "2", "--timeout", "0.3"]).run();
        run.exits(124).stderr_has("timed out after 0.3 s");
        assert!(run.elapsed() >= Duration::from_millis(300));
    }
}

#[test]
fn a_guest_that_has_halted_for_good_is_pointed_out() {
    let guest = BareMetal::build();
    let mut running = guest.vm("halt").args(["--cpus", "2"]).spawn();
    running.wait_for("the guest has halted with interrupts off");
}

#[test]
fn random_device_accesses_neither_crash_the_machine_nor_flood_its_log() {
    let guest = BareMetal::build();
    let console = guest.scratch.join("console");
    let run = guest.vm("poke").args(["-vv", "--cpus", "2", "--console"]).arg(console).run();
    run.exits(3).stderr_has("unassigned");
    let allowed = 100 * (1 + run.elapsed().as_secs() / 5);
    assert!((run.stderr().lines().count() as u64) < allowed, "{run}");
}

#[test]
fn the_most_vcpus_start_and_stop() {
    let run = BareMetal::build().vm("describe").args(["--cpus", "255"]).run();
    run.exits(43).stdout_has("fw_cfg CPUs 0xff\n");
}

#[test]
fn help_and_version_go_to_stdout() {
    Vm::new().arg("--help").run().success().stdout_has("--vpmu <PMU>").stdout_has("Exit status:");
    let version = format!("perfvisor {}\n", env!("CARGO_PKG_VERSION"));
    assert_eq!(Vm::new().arg("--version").run().success().stdout(), version);
}
