//! The peer: QEMU with TCG, its default machine and its default CPU.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use perfvisor_tests::{Kernel, Missing, Output, host, tool};

/// Perfvisor's default.
pub const MEMORY: &str = "512M";

/// A kernel and an initramfs whose init runs a script and powers off.
pub struct Guest {
    qemu: PathBuf,
    image: PathBuf,
    initramfs: PathBuf,
}

impl Guest {
    /// Packs the folder `root`, with busybox and an init added.
    pub fn new(kernel: &Kernel, root: &Path, script: &str) -> Result<Self, Missing> {
        let qemu = tool("qemu-system-x86_64")?;
        fs::create_dir_all(root.join("bin")).expect("the folder is ours");
        fs::copy(tool("busybox")?, root.join("bin/busybox")).expect("busybox is readable");
        let init = root.join("init");
        fs::write(&init, format!("#!/bin/busybox sh\n{script}\nbusybox poweroff -f\n"))
            .expect("the folder is ours");
        fs::set_permissions(init, fs::Permissions::from_mode(0o755)).expect("the file is ours");
        let mut archive = Command::new("sh");
        archive.args(["-c", "find . | bin/busybox cpio -o -H newc > ../initramfs"]);
        host(archive.current_dir(root)).success();
        Ok(Self { qemu, image: kernel.image(), initramfs: root.with_file_name("initramfs") })
    }

    pub fn run(&self, cpus: u32) -> Output {
        let mut command = Command::new(&self.qemu);
        command.args(["-accel", "tcg", "-m", MEMORY, "-smp", &cpus.to_string()]);
        command.args(["-nodefaults", "-no-reboot", "-display", "none", "-serial", "stdio"]);
        // What `-- COMMAND` passes too, so that both kernels do the same work.
        command.args(["-append", "console=ttyS0 panic=-1 cryptomgr.notests quiet"]);
        let output =
            host(command.arg("-kernel").arg(&self.image).arg("-initrd").arg(&self.initramfs));
        output.success();
        output
    }
}
