//! `--disk`: what reaches the image, when, and who else may open it.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use perfvisor_tests::{Kernel, LoopDevice, Missing, Scratch, Series, Vm, need};
use rustix::process::Signal;

use crate::noise;

const BLOCK: u64 = 4096;

fn sparse_image(scratch: &Scratch, size: u64) -> PathBuf {
    let path = scratch.join("disk");
    File::create(&path).unwrap().set_len(size).unwrap();
    path
}

/// Linux 6.1 has every driver as a module.
#[test]
fn a_command_gets_its_disks_in_order_and_entropy() {
    let (kernel, scratch) = (need!(Kernel::find(Series::V6_1)), Scratch::new());
    let (data, last_sector) = (noise(3 << 20), (3 << 31) - 1);
    let disk = File::open(sparse_image(&scratch, (last_sector + 1) * 512)).unwrap();
    scratch.write("a,b", &data);
    let run = Vm::linux(&kernel)
        .args(["--disk", "disk", "--disk", "a,b,ro"])
        .dir(scratch.path())
        .step("serials", "cat /sys/block/vda/serial /sys/block/vdb/serial")
        .step("copy", "dd if=/dev/vdb of=/dev/vda bs=3M iflag=direct oflag=direct")
        .step("last", &format!("dd if=/dev/vdb of=/dev/vda count=1 seek={last_sector} conv=fsync"))
        .step("read-only", "echo changed > /dev/vdb")
        .step("source", "cat /sys/class/misc/hw_random/rng_current")
        .step("entropy", "head -c 8192 /dev/hwrng")
        .run();
    assert_eq!(run.success().stderr(), "");
    assert_eq!(run.step("serials").success().stdout(), "disk0disk1");
    for (step, offset, length) in [("copy", 0, data.len()), ("last", last_sector * 512, 512)] {
        run.step(step).success();
        let mut found = vec![0; length];
        disk.read_exact_at(&mut found, offset).unwrap();
        assert!(found == data[..length], "{step}");
    }
    assert!(!run.step("read-only").status().success());
    assert!(fs::read(scratch.join("a,b")).unwrap() == data);
    run.step("source").stdout_has("virtio_rng");
    let entropy = run.step("entropy");
    assert!((0..=u8::MAX).all(|byte| entropy.stdout_bytes().contains(&byte)));
}

#[test]
fn every_flushed_write_outlives_kill_9_and_the_lock_does_not() {
    let (kernel, scratch) = (need!(Kernel::find(Series::V6_12)), Scratch::new());
    let (program, image) = (scratch.compile("flushes.c", &[]), sparse_image(&scratch, 4 << 30));
    let with_disk = |option: &str| Vm::new().args(["--disk", option]).dir(scratch.path());
    let vm = with_disk("disk").arg("--kernel").arg(kernel.image());
    let mut vm = vm.command([program.to_str().unwrap(), "/dev/vda", "1000000"]).spawn();
    vm.wait_for("flushed 200;");
    for option in ["disk", "disk,ro"] {
        with_disk(option).run().exits(125).stderr_has("it is locked");
    }
    vm.signal(Signal::KILL);

    let run = vm.wait();
    let flushed = run.stdout().matches("flushed").count() as u64;
    assert!(!run.stdout().contains("error") && run.status().code().is_none(), "{run}");
    let (image, mut block) = (File::open(image).unwrap(), [0; BLOCK as usize]);
    for number in 0..flushed {
        image.read_exact_at(&mut block, number * BLOCK).unwrap();
        let word = (number as u32 + 1).to_le_bytes();
        assert!(block.as_chunks().0.iter().all(|found| *found == word), "block {number}");
    }
    println!("all {flushed} flushed blocks are in the image");
    with_disk("disk").run().success();
}

/// A guest that writes and flushes five blocks, while strace does `tampering` to an `fdatasync`.
fn flush_five_times(scratch: &Scratch, tampering: &str) -> Result<Vm, Missing> {
    let kernel = Kernel::find(Series::V6_12)?;
    let (program, image) = (scratch.compile("flushes.c", &[]), sparse_image(scratch, 1 << 20));
    let inject = format!("--inject=fdatasync:{tampering}");
    let options = ["-ocalls", "--trace=pwrite64,fdatasync", &inject, "-P", image.to_str().unwrap()];
    let vm = Vm::traced(options)?.args(["--disk", "disk", "--api", "api", "--kernel"]);
    let vm = vm.arg(kernel.image()).dir(scratch.path());
    Ok(vm.command([program.to_str().unwrap(), "/dev/vda", "5"]))
}

/// The host's page cache outlives the process, so only the call itself shows that a flush is
/// honoured. strace fails one, and the guest must hear of that at the very same flush.
#[test]
fn a_flush_waits_for_fdatasync_and_reports_its_failure() {
    let scratch = Scratch::new();
    let run = need!(flush_five_times(&scratch, "error=EIO:when=4")).run();

    let expected = "flushed 0;\nflushed 1;\nflushed 2;\nerror 5;\nerror 5;\n";
    assert_eq!(run.success().stderr_has("an earlier flush failed").stdout(), expected);
    let log = scratch.read("calls");
    let calls = log.lines().filter_map(|line| line.split_once('(')?.0.rsplit(' ').next());
    assert_eq!(calls.collect::<Vec<_>>(), ["pwrite64", "fdatasync"].repeat(5), "{log}");
}

#[test]
fn a_pause_gives_up_on_a_stalled_disk_and_the_guest_goes_on() {
    let scratch = Scratch::new();
    let mut vm = need!(flush_five_times(&scratch, "delay_enter=25s:when=2")).spawn();
    // strace logs a call before it delays it.
    let calls = || fs::read_to_string(scratch.join("calls")).unwrap_or_default();
    while calls().matches("fdatasync(").count() < 2 && !vm.has_ended() {
        thread::sleep(Duration::from_millis(10));
    }
    let pause = Vm::new().args(["ctl", "--api", "api", "pause"]).dir(scratch.path()).run();
    pause.exits(125).stderr_has("check the host's storage");
    assert_eq!(vm.wait().success().stdout().matches("flushed").count(), 5);
}

#[test]
fn a_block_device_serves_as_a_disk() {
    let (kernel, scratch) = (need!(Kernel::find(Series::V6_12)), Scratch::new());
    let image = sparse_image(&scratch, 2 << 20);
    let device = need!(LoopDevice::attach(&image));
    let twice = Vm::new().args(["--disk", device.path(), "--disk", device.path()]).run();
    twice.exits(125).stderr_has("the block device is in use");
    let run = Vm::linux(&kernel)
        .args(["--disk", device.path()])
        .shell("cat /sys/block/vda/size; echo written | dd of=/dev/vda conv=fsync")
        .dir(scratch.path())
        .run();
    assert_eq!(run.success().stdout(), "4096\n");
    assert!(fs::read(image).unwrap().starts_with(b"written\n"));
}

#[test]
fn a_bad_disk_is_refused_and_no_output_replaces_one() {
    let scratch = Scratch::new();
    let contents = noise(512);
    scratch.write("disk", &contents);
    scratch.write("ragged", [0; 1000]);
    let too_many = ["--disk", "disk,ro"].repeat(32);
    let cases: [(&[&str], &str); 9] = [
        (&["--disk", "absent"], "cannot use the disk absent: No such file"),
        (&["--disk", "."], "neither a regular file nor a block device"),
        (&["--disk", "ragged"], "truncate -s %512"),
        (&["--disk", "disk,readonly"], "use ro"),
        (&["--disk", "disk", "--disk", "./disk,ro"], "it is locked"),
        (&["--disk", "disk", "--console", "disk"], "--console would overwrite disk"),
        (&["--disk", "disk,ro", "--stats-json", "disk"], "--stats-json would overwrite disk"),
        (&["--disk", "disk", "--net", "tap=a b"], "no space"),
        (&too_many, "the PCI bus is full"),
    ];
    for (arguments, hint) in cases {
        Vm::new().args(arguments).dir(scratch.path()).run().exits(125).stderr_has(hint);
    }
    assert_eq!(fs::read(scratch.join("disk")).unwrap(), contents);
}
