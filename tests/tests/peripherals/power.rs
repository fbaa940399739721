//! What a signal does to a guest that has a disk to lose.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::thread;
use std::time::Duration;

use perfvisor_tests::rig::Archive;
use perfvisor_tests::{Kernel, Scratch, Series, Vm, need, tool};
use rustix::process::Signal;

const MODULES: [&str; 3] = ["acpi/button", "input/evdev", "block/virtio_blk"];
/// Once the button is pressed, it writes to its disk and powers off, unless it has been told not to.
const INIT: &str = "#!/bin/busybox sh
    /bin/busybox --install -s /bin; mount -t devtmpfs dev /dev
    for module in /*.ko.xz; do unxz $module; insmod ${module%.xz}; done
    exec 3< /dev/input/event0 4> /dev/vda; echo ready
    dd bs=24 count=1 of=/dev/null <&3 2> /dev/null; echo pressed
    [ -z $stubborn ] || sleep 600
    echo saved >&4; exec 4>&-; poweroff -f";

#[test]
fn the_first_signal_presses_the_power_button_and_the_second_cuts_the_power() {
    let (kernel, scratch) = (need!(Kernel::find(Series::V6_12)), Scratch::new());
    let mut archive = Archive::create(&scratch.join("initrd")).unwrap();
    archive.file("/init", INIT.as_bytes()).unwrap();
    archive.program("/bin/busybox", &need!(tool("busybox"))).unwrap();
    for (number, name) in MODULES.iter().enumerate() {
        let module = fs::read(kernel.modules().join(format!("kernel/drivers/{name}.ko.xz")));
        archive.file(format!("/{number}.ko.xz"), &module.unwrap()).unwrap();
    }
    archive.finish().unwrap();
    scratch.write("disk", [0; 4096]);
    let press = |option: &str, signal| {
        let vm = Vm::new().args(["--disk", "disk", "--initrd", "initrd", "--kernel"]);
        let vm = vm.arg(kernel.image()).arg(format!("--cmdline=quiet cryptomgr.notests {option}"));
        let mut vm = vm.dir(scratch.path()).spawn();
        vm.wait_for("ready");
        vm.signal(signal);
        vm.wait_for("pressed\r");
        vm
    };

    let mut stubborn = press("stubborn=1", Signal::INT);
    // One that follows too closely is taken for the first one's echo.
    while !stubborn.has_ended() {
        stubborn.signal(Signal::INT);
        thread::sleep(Duration::from_millis(100));
    }
    let run = stubborn.wait();
    assert_eq!(run.status().signal(), Some(Signal::INT.as_raw()));
    assert!(!run.stderr().contains("has not powered off"), "{run}");

    let run = press("", Signal::TERM).wait();
    assert_eq!(run.stdout_has("Power down").status().signal(), Some(Signal::TERM.as_raw()));
    assert!(scratch.read("disk").starts_with("saved\n"));
}
