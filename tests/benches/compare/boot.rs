//! A boot to `-- true`, against QEMU TCG's boot of the same kernel.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use perfvisor_tests::{Kernel, Missing, Scratch, Series, Vm, host, tool};

use crate::paired::Bench;

const MEMORY: &str = "512M";
const MARKER: &str = "reached-init";
const MAX_RATIO: f64 = 8.0;

pub fn run(bench: &mut Bench) -> Result<(), Missing> {
    let kernel = Kernel::find(Series::V6_12)?;
    let qemu = tool("qemu-system-x86_64")?;
    let scratch = Scratch::new();
    let initramfs = power_off_initramfs(&scratch)?;

    let ours = || {
        let vm = Vm::new().args(["--accel", "soft", "--vpmu", "lbr", "--memory", MEMORY]);
        let vm = vm.arg("--kernel").arg(kernel.image()).dir(scratch.path());
        vm.command(["true"]).run().success().elapsed()
    };
    let peer = || {
        let mut command = Command::new(&qemu);
        command.args(["-accel", "tcg", "-m", MEMORY, "-nodefaults", "-no-reboot"]);
        command.args(["-display", "none", "-serial", "stdio"]);
        // What `-- COMMAND` passes too, so that both kernels do the same work.
        command.args(["-append", "console=ttyS0 panic=-1 cryptomgr.notests quiet"]);
        command.arg("-kernel").arg(kernel.image()).arg("-initrd").arg(&initramfs);
        host(&mut command).success().stdout_has(MARKER).elapsed()
    };
    let title = format!("boot: Linux {}, one vCPU", kernel.release());
    let ratio = bench.compare(&title, ("perfvisor -- true", ours), ("QEMU TCG", peer));
    bench.expect("ratio", ratio.median, ..=MAX_RATIO);
    Ok(())
}

/// The least that QEMU can do: an init that says it has run, and powers off.
fn power_off_initramfs(scratch: &Scratch) -> Result<PathBuf, Missing> {
    let script = format!("#!/busybox sh\necho {MARKER}\n/busybox poweroff -f\n");
    let init = scratch.write("root/init", script);
    fs::set_permissions(init, fs::Permissions::from_mode(0o755)).expect("the file is ours");
    fs::copy(tool("busybox")?, scratch.join("root/busybox")).expect("busybox is readable");
    let mut archive = Command::new("sh");
    archive.args(["-c", "ls | ./busybox cpio -o -H newc > ../initramfs"]);
    host(archive.current_dir(scratch.join("root"))).success();
    Ok(scratch.join("initramfs"))
}
