//! What a snapshot is restored onto, and how its clones differ.

use std::fs;
use std::process::Command;

use perfvisor_tests::rig::Archive;
use perfvisor_tests::{Kernel, LoopDevice, Scratch, Series, host, need};

use crate::support::{Saved, assert_kept, ctl, keeper, perfvisor, serve, stop};

/// What `first_draw.c` has in memory while it spins.
const MARK: [u8; 8] = (!0x1122_3344_5566_7788_u64).to_le_bytes();

#[test]
fn a_writable_disk_that_may_have_changed_is_refused() {
    let scratch = Scratch::new();
    scratch.write("disk", [1; 512]);
    let vm = keeper(&scratch, "--disk disk");
    ctl(&scratch, "snapshot saved").success();
    stop(vm);
    let copy = ["-ec", "cp -p disk faithful; cp disk plain"];
    host(Command::new("sh").args(copy).current_dir(scratch.path())).success();
    assert_kept(&scratch, "saved --disk disk");

    scratch.write("disk", [2; 512]);
    for disk in ["disk", "plain"] {
        let run = perfvisor(&scratch, &format!("--restore saved --disk {disk}")).run();
        run.exits(125).stderr_has(&format!("{disk} was written after the snapshot"));
        assert_eq!(run.stderr_has("--disks-unchanged").stdout(), "");
    }
    assert_eq!(fs::read(scratch.join("disk")).unwrap(), [2; 512]);
    assert_kept(&scratch, "saved --disk faithful");
    assert_kept(&scratch, "saved --disk plain --disks-unchanged");
}

#[test]
fn so_is_a_block_device_which_cannot_tell() {
    let scratch = Scratch::new();
    let device = need!(LoopDevice::attach(&scratch.write("disk", [1; 512])));
    let device = device.path();
    let vm = keeper(&scratch, &format!("--disk {device}"));
    ctl(&scratch, "snapshot saved").success();
    stop(vm);

    for disk in [device, "disk"] {
        let run = perfvisor(&scratch, &format!("--restore saved --disk {disk}")).run();
        run.exits(125).stderr_has(&format!("{disk} cannot be shown unchanged"));
        assert_eq!(run.stderr_has("--disks-unchanged").stdout(), "");
    }
    assert_kept(&scratch, &format!("saved --disk {device} --disks-unchanged"));
}

#[test]
fn each_clone_has_reseeded_before_its_first_user_instruction() {
    let (kernel, scratch) = (need!(Kernel::find(Series::V6_12)), Scratch::new());
    let init = fs::read(scratch.compile("first_draw.c", &["-O1", "-static"])).unwrap();
    let mut archive = Archive::create(&scratch.join("initrd")).unwrap();
    archive.file("/init", &init).unwrap();
    archive.finish().unwrap();
    let boot = perfvisor(&scratch, "--accel soft --cpus 2 --memory 128M --initrd initrd --cmdline");
    let boot = boot.args(["quiet cryptomgr.notests irqaffinity=1", "--kernel"]).arg(kernel.image());
    let mut vm = serve(&scratch, boot);
    vm.wait_for("spinning");
    ctl(&scratch, "snapshot saved").success();
    stop(vm);

    let mut saved = Saved::read(scratch.join("saved"));
    let words = saved.ram.iter_mut().flat_map(|(_, bytes)| bytes.as_chunks_mut().0);
    assert_ne!(words.filter(|word| **word == MARK).map(|word| word.fill(0)).count(), 0);
    saved.write(scratch.join("saved"));
    let mut numbers = ["", "--accel soft", "--accel soft", "--threads 1"].map(|host| {
        let run = perfvisor(&scratch, &format!("--restore saved {host}")).run();
        assert!(!run.success().stderr().contains("warning"), "{run}");
        run.stdout_has("drew ").stdout().split_once("drew ").unwrap().1[..16].to_owned()
    });
    numbers.sort();
    assert!(numbers.windows(2).all(|pair| pair[0] != pair[1]), "{numbers:?}");
}
