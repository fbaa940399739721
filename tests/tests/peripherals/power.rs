//! What a signal does to a guest that has a disk to lose.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::thread;
use std::time::{Duration, Instant};

use perfvisor_tests::rig::Archive;
use perfvisor_tests::{Kernel, Missing, Running, Scratch, Series, Vm, need, tool};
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

/// A guest with a writable disk, which listens to its power button.
struct Guest {
    kernel: Kernel,
    scratch: Scratch,
}

impl Guest {
    fn new() -> Result<Self, Missing> {
        let (kernel, scratch) = (Kernel::find(Series::V6_12)?, Scratch::new());
        let mut archive = Archive::create(&scratch.join("initrd")).unwrap();
        archive.file("/init", INIT.as_bytes()).unwrap();
        archive.program("/bin/busybox", &tool("busybox")?).unwrap();
        for (number, name) in MODULES.iter().enumerate() {
            let module = fs::read(kernel.modules().join(format!("kernel/drivers/{name}.ko.xz")));
            archive.file(format!("/{number}.ko.xz"), &module.unwrap()).unwrap();
        }
        archive.finish().unwrap();
        scratch.write("disk", [0; 4096]);
        Ok(Self { kernel, scratch })
    }

    fn boot(&self, option: &str) -> Running {
        let vm = Vm::new().args(["--disk", "disk", "--initrd", "initrd", "--kernel"]);
        let vm = vm.arg(self.kernel.image()).dir(self.scratch.path());
        let mut vm = vm.arg(format!("--cmdline=quiet cryptomgr.notests {option}")).spawn();
        vm.wait_for("ready");
        vm
    }
}

fn press(mut vm: Running, signal: Signal) -> Running {
    vm.signal(signal);
    vm.wait_for("pressed\r");
    vm
}

#[test]
fn the_first_signal_presses_the_power_button_and_the_second_cuts_the_power() {
    let guest = need!(Guest::new());
    let mut stubborn = press(guest.boot("stubborn=1"), Signal::INT);
    // One that follows too closely is taken for the first one's echo.
    while !stubborn.has_ended() {
        stubborn.signal(Signal::INT);
        thread::sleep(Duration::from_millis(100));
    }
    let run = stubborn.wait();
    assert_eq!(run.status().signal(), Some(Signal::INT.as_raw()));
    assert!(!run.stderr().contains("has not powered off"), "{run}");

    let run = press(guest.boot(""), Signal::TERM).wait();
    assert_eq!(run.stdout_has("Power down").status().signal(), Some(Signal::TERM.as_raw()));
    assert!(guest.scratch.read("disk").starts_with("saved\n"));
}

#[test]
#[ignore = "waits for half a minute: run `cargo xtask sharing`"]
fn so_does_the_stated_wait() {
    let guest = need!(Guest::new());
    let stubborn = guest.boot("stubborn=1");
    let start = Instant::now();
    let run = press(stubborn, Signal::TERM).wait();
    assert!((30..60).contains(&start.elapsed().as_secs()), "{:?}", start.elapsed());
    run.stderr_has("or 30s, cuts the power").stderr_has("has not powered off");
    assert_eq!(run.status().signal(), Some(Signal::TERM.as_raw()));
}
