//! Saves that fail, and snapshots that are damaged, forged or meant for another host.

use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Command;

use ciborium::cbor;
use perfvisor_tests::{Missing, Running, Scratch, Vm, host, kvm, need};
use rustix::process::Signal;
use snapshot::Section;

use crate::support::{SOCKET, Saved, assert_kept, ctl, keeper, number, perfvisor, stop};

const BALLAST: usize = 48 << 20;

/// `keeper.c` with enough in its RAM to fill any socket's buffers, saved as `saves/vm`.
fn heavy_keeper(scratch: &Scratch) -> Running {
    scratch.write("ballast", vec![0x5A; BALLAST]);
    fs::create_dir(scratch.join("saves")).unwrap();
    let vm = keeper(scratch, "--initrd ballast --memory 256M");
    ctl(scratch, "snapshot saves/vm").success();
    vm
}

fn light_snapshot(scratch: &Scratch) -> Saved {
    let vm = keeper(scratch, "");
    ctl(scratch, "snapshot good").success();
    stop(vm);
    Saved::read(scratch.join("good"))
}

#[test]
fn a_save_that_is_killed_leaves_the_previous_snapshot() {
    let scratch = Scratch::new();
    let vm = heavy_keeper(&scratch);
    let previous = fs::read(scratch.join("saves/vm")).unwrap();
    // Through a relay, a save can be held in its middle.
    let relay = UnixListener::bind(scratch.join("relay.sock")).unwrap();
    let begin_save = || {
        let client = perfvisor(&scratch, "ctl --api relay.sock snapshot saves/vm").spawn();
        let mut near = relay.accept().unwrap().0;
        let mut far = UnixStream::connect(scratch.join(SOCKET)).unwrap();
        let mut request = [0; 1024];
        let length = near.read(&mut request).unwrap();
        far.write_all(&request[..length]).unwrap();
        let half = BALLAST as u64 / 2;
        assert_eq!(io::copy(&mut (&far).take(half), &mut near).unwrap(), half);
        (client, near, far)
    };

    let (client, near, far) = begin_save();
    client.signal(Signal::KILL);
    client.wait();
    drop((near, far));
    assert!(fs::read(scratch.join("saves/vm")).unwrap() == previous);

    // That the VM can be saved again shows that the first save has let go of it.
    let (client, mut near, mut far) = begin_save();
    vm.signal(Signal::KILL);
    vm.wait();
    io::copy(&mut far, &mut near).unwrap();
    drop(near);
    client.wait().exits(125).stderr_has("the VM stopped sending");
    assert!(fs::read(scratch.join("saves/vm")).unwrap() == previous);
    assert_kept(&scratch, "saves/vm");
}

#[test]
fn a_full_disk_leaves_the_previous_snapshot_and_the_guest_running() {
    let scratch = Scratch::new();
    let in_namespace = |script: &str| {
        let mut unshare = Command::new("unshare");
        unshare.args(["-rm", "sh", "-ec", script]).arg(perfvisor_tests::perfvisor());
        host(unshare.current_dir(scratch.path()))
    };
    let mount = "mkdir -p small; mount -t tmpfs -o size=64m none small";
    if !in_namespace(mount).status().success() {
        return Missing::on_this_host("it cannot mount a tmpfs in a user namespace").skip();
    }
    let _vm = heavy_keeper(&scratch);
    let script = format!(
        "{mount}; cp saves/vm small; \"$0\" ctl --api {SOCKET} snapshot small/vm || echo $?
         cmp saves/vm small/vm; ls -A small"
    );
    let run = in_namespace(&script);
    assert_eq!(run.success().stderr_has("No space left on device").stdout(), "125\nvm\n");
    // The guest polls the UART, so its registers keep changing.
    let registers = || {
        ctl(&scratch, "snapshot later").success();
        Saved::read(scratch.join("later")).states("vcpu")
    };
    let first = registers();
    perfvisor_tests::fleet::eventually("progress", || (registers() != first).then_some(()));
}

#[test]
fn a_damaged_snapshot_is_refused_without_being_loaded() {
    let scratch = Scratch::new();
    stop(heavy_keeper(&scratch));
    let good = fs::read(scratch.join("saves/vm")).unwrap();
    assert!(good.len() < BALLAST + (1 << 20), "RAM that holds zeros takes no room");
    let mode = fs::metadata(scratch.join("saves/vm")).unwrap().permissions().mode();
    assert_eq!(mode & 0o077, 0, "it holds the guest's secrets");

    let refuses = |bytes: &[u8], cause: &str| {
        scratch.write("bad", bytes);
        // The limit is a third of what the file holds.
        let mut shell = Command::new("sh");
        shell.args(["-c", "ulimit -d 16384; exec \"$0\" --restore bad --console log"]);
        shell.arg(perfvisor_tests::perfvisor());
        let run = Vm::with_process(shell).dir(scratch.path()).run();
        println!("{:.1?}: {}", run.elapsed(), run.stderr().trim());
        run.exits(125).stderr_has("cannot restore \"bad\": ").stderr_has(cause);
        assert!(!scratch.join("log").exists());
    };
    let last = good.len() - 1;
    refuses(b"", "not a Perfvisor snapshot");
    for length in [12, 100, good.len() / 2, last] {
        refuses(&good[..length], &format!("truncated: it stops at byte {length},"));
    }
    for (offset, cause) in [
        (0, "not a Perfvisor snapshot"),
        (8, "the header at byte 0 fails its checksum"),
        (39, "the head of the section at byte 16 fails"),
        (60, "the machine section at byte 48 fails"),
        (last - 100, "the ram section at byte"),
        (last, "the head of the section"),
    ] {
        let mut bad = good.clone();
        bad[offset] ^= 0x10;
        refuses(&bad, cause);
    }
}

#[test]
fn a_forged_snapshot_is_checked_as_a_guest_is() {
    let scratch = Scratch::new();
    let good = light_snapshot(&scratch);
    let refuses = |saved: Saved, cause: &str| {
        saved.write(scratch.join("bad"));
        perfvisor(&scratch, "--restore bad --timeout 60").run().exits(125).stderr_has(cause);
    };
    let no_pmu = cbor!({ "has_counters" => false, "has_pebs" => false, "lbr" => null, "model" => "generic" }).unwrap();
    let modem = cbor!([{ "name" => "modem", "denied" => [] }]).unwrap();
    let disk = cbor!([{ "name" => "good", "is_read_only" => false }]).unwrap();
    for (path, value, cause) in [
        ("machine/cpus", 0.into(), "saved with --cpus \"0\""),
        ("machine/cpus", 2.into(), "in vCPU 1: it has serial where vcpu belongs"),
        ("machine/memory_mib", u64::MAX.into(), "saved with --memory"),
        ("machine/tsc_khz", 0.into(), "a TSC of 0 kHz"),
        ("machine/vpmu", no_pmu, "MSR 0x186 cannot hold"),
        ("machine/devices", modem, "\"modem\" is no device"),
        ("machine/has_entropy", true.into(), "its guest has 1 PCI devices"),
        ("machine/disks", disk, "its guest had --disk good; give those"),
        ("vcpu/core/cr0", (1_u64 << 31).into(), "the CR0 register"),
        ("vcpu/core/efer", 0x400.into(), "register has a value"),
        ("vcpu/core/xcr0", 0.into(), "the XCR0 register"),
        ("vcpu/core/fpu", vec![0xFF_u8; 832].into(), "the MXCSR register"),
        ("vcpu/core/fpu", vec![0_u8; 8].into(), "image has 8 bytes"),
        ("vcpu/core/rip", "far".into(), "its vcpu section is malformed"),
        ("vcpu/msrs/0/1", u64::MAX.into(), "MSR 0x200 cannot hold"),
        ("pmu/msrs/1/1", (1_u64 << 48).into(), "MSR 0x4c1 cannot hold"),
        ("pmu/lbr_image", vec![0xFF_u8; 1000].into(), "XRSTORS refuses"),
        ("apic/timer_expiry", 1.into(), "a local APIC has a value"),
        ("apic/irr/0", 1.into(), "a local APIC has a value"),
        ("ioapic/entries/3", (1_u64 << 40).into(), "the I/O APIC has reserved bits"),
        ("rtc/index", 128.into(), "the real-time clock"),
        ("serial/fifo", vec![0_u8; 65].into(), "more input than it can hold"),
        ("pci/slots/0/registers", vec![0_u8; 256].into(), "slot 0, the guest had another device"),
    ] {
        refuses(good.with(path, value), cause);
    }
    let mut stray = good.clone();
    stray.ram.push((4 << 20, vec![1]));
    refuses(stray, "memory at 0x400000, where its machine has none");
    let mut newer = good.clone();
    newer.sections.push(Section::from_parts("tpm", 1, Vec::new()));
    refuses(newer, "no place for its tpm section");
}

#[test]
fn mistakes_lose_nothing() {
    let scratch = Scratch::new();
    let _vm = keeper(&scratch, "");
    ctl(&scratch, "snapshot good").success();
    scratch.write("notes", "mine");
    ctl(&scratch, "snapshot notes").exits(125).stderr_has("not a snapshot; name another");
    ctl(&scratch, "snapshot none/vm").exits(125).stderr_has("No such file");
    ctl(&scratch, "snapshot .").exits(125);
    assert_eq!(scratch.read("notes"), "mine");
    for (arguments, cause) in [
        ("good --console good", "would overwrite good"),
        ("good --stats-json good", "would overwrite good"),
        ("good --cpus 2", "cannot be used with"),
        ("good --kernel keeper", "cannot be used with"),
        ("good --disk notes", "leave out --disk"),
        ("missing", "No such file"),
        (".", "not a regular file"),
    ] {
        perfvisor(&scratch, &format!("--restore {arguments}")).run().exits(125).stderr_has(cause);
    }
    assert_kept(&scratch, "good");
}

#[test]
fn another_tsc_rate_takes_the_engine() {
    let scratch = Scratch::new();
    let good = light_snapshot(&scratch);
    let khz = number(&mut good.states("machine")[0], "tsc_khz");
    good.with("machine/tsc_khz", khz / 2).write(scratch.join("slow"));
    assert_kept(&scratch, "slow");
    need!(kvm());
    let run = perfvisor(&scratch, "--restore slow --accel kvm").run();
    run.exits(125).stderr_has("only the engine scales it; use --accel soft");
}
