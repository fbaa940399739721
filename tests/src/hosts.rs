//! What other hosts and their KVMs answer, for `--accel stand-in` and `--accel soft`.

use crate::rig::Archive;
use crate::{Missing, Scratch, tool};

/// The variable that gives them to it.
pub const ANSWERS: &str = "PERFVISOR_TEST_KVM_ANSWERS";

/// A Cascade Lake under Linux 6.18, as the Firecracker project recorded it in
/// `tests/data/cpu_template_helper/fingerprint_INTEL_CASCADELAKE_6.18host.json`. Linux lists that
/// model as having Retbleed.
pub const CASCADE_LAKE: &str = "0.0:ebx=0x756e6547 0.0:edx=0x49656e69 0.0:ecx=0x6c65746e \
    1.0:eax=0x50657 7.0:edx=0xbc000400 0x80000008.0:ebx=0x100d000 10a=c0aa0eb retbleed";

/// A Zen 3 EPYC, as `cpuid -r` printed it in a guest of that host's KVM.
pub const MILAN: &str = "0.0:ebx=0x68747541 0.0:edx=0x69746e65 0.0:ecx=0x444d4163 \
    1.0:eax=0xa00f11 7.0:edx=0x88000010 0x80000008.0:ebx=0x131ad205 \
    0x80000021.0:eax=0x18000265 0x80000021.0:ecx=0x80";

/// Writes the file `initrd`, whose init is a shell that runs `script` with sysfs mounted.
pub fn write_initrd(scratch: &Scratch, script: &str) -> Result<(), Missing> {
    let busybox = tool("busybox")?;
    let set_up = "#!/bin/busybox sh\n/bin/busybox --install -s /bin; mount -t sysfs sys /sys";
    let mut archive = Archive::create(&scratch.join("initrd")).unwrap();
    archive.file("/init", format!("{set_up}\n{script}").as_bytes()).unwrap();
    archive.folder("/sys".as_ref()).unwrap();
    archive.program("/bin/busybox", &busybox).unwrap();
    archive.finish().unwrap();
    Ok(())
}

/// `answers` with another processor's `signature`, and more words.
pub fn relabelled(answers: &str, signature: u32, more: &str) -> String {
    format!("{answers} 1.0:eax={signature:#x} {more}")
}
