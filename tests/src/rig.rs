//! A place to run `perfvisor` on a KVM that can boot Linux.
//!
//! That is this host if its KVM has hardware support. Otherwise it is the rig: QEMU emulates a
//! processor with SVM, Debian's kernel loads `kvm_amd` on it, and `perfvisor` runs there.

use std::fs::{self, File};
use std::io::{self, BufWriter};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use initramfs::Initramfs;

use crate::{Kernel, Missing, Output, Scratch, Vm, host, perfvisor, tool};

/// The rig is two levels of emulation deep, and a loaded host makes it slower still.
const LIMIT: Duration = Duration::from_secs(1500);

const KVM_MODULES: [&str; 3] =
    ["virt/lib/irqbypass.ko", "arch/x86/kvm/kvm.ko", "arch/x86/kvm/kvm-amd.ko"];

/// The rig's first process. The scratch folder comes back as an archive on the second serial port.
const INIT: &str = r#"#!/bin/busybox sh
/bin/busybox --install -s /bin
export PATH=/bin:/usr/bin
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev
unxz /modules/*.xz
for module in /modules/*; do insmod "$module"; done
cd "$(cat /folder)" && sh /script
stty -F /dev/ttyS1 raw
tar c . | gzip | cat > /dev/ttyS1
poweroff -f
"#;

/// Whether this host's own KVM can run Linux, going by `perfvisor doctor`.
pub fn has_hardware_kvm() -> bool {
    Vm::new().arg("doctor").run().success().stdout().contains("--accel auto picks kvm")
}

/// Runs a shell script in `scratch`, on a KVM with hardware support.
///
/// The script finds the binary in `$PERFVISOR` and the 6.12 `kernel`'s image in `$KERNEL`. It, and
/// the guests it starts, can count on perf and on the programs that BusyBox has.
pub fn run_on_hardware_kvm(
    scratch: &Scratch,
    kernel: &Kernel,
    script: &str,
) -> Result<Output, Missing> {
    if !has_hardware_kvm() {
        return run_in_rig(scratch, kernel, Host::default(), script);
    }
    tool("perf")?;
    let script = with_paths(perfvisor(), kernel, script);
    Ok(host(Command::new("sh").args(["-c", &script]).current_dir(scratch.path())))
}

fn with_paths(binary: &Path, kernel: &Kernel, script: &str) -> String {
    format!("PERFVISOR='{}' KERNEL='{}'\n{script}", binary.display(), kernel.image().display())
}

/// How one rig differs from another.
#[derive(Clone, Copy, Default)]
pub struct Host {
    /// For its kernel.
    pub parameters: &'static str,
    /// The flags in `/proc/cpuinfo` of more features for that kernel to withdraw.
    pub withdrawn: &'static [&'static str],
    /// Whether its processor has a Zen 3's family and model, and not those of QEMU's own.
    pub is_zen: bool,
}

/// As [`run_on_hardware_kvm`], but always in the rig, which boots `kernel` too.
pub fn run_in_rig(
    scratch: &Scratch,
    kernel: &Kernel,
    Host { parameters, withdrawn, is_zen }: Host,
    script: &str,
) -> Result<Output, Missing> {
    let (perf, image) = (tool("perf")?, kernel.image());
    let (qemu, busybox) = (tool("qemu-system-x86_64")?, tool("busybox")?);
    let files = Scratch::new();
    let (initrd, stripped) = (files.join("initrd"), files.join("perfvisor"));
    host(Command::new(tool("strip")?).arg("-o").arg(&stripped).arg(perfvisor())).success();
    let pack = || -> io::Result<()> {
        let mut archive = Archive::create(&initrd)?;
        archive.file("/init", INIT.as_bytes())?;
        archive.file(
            "/script",
            with_paths("/usr/bin/perfvisor".as_ref(), kernel, script).as_bytes(),
        )?;
        archive.file("/folder", scratch.path().as_os_str().as_bytes())?;
        for folder in ["/proc", "/sys", "/dev", "/run", "/root", "/tmp"] {
            archive.folder(folder.as_ref())?;
        }
        archive.folder(scratch.path())?;
        archive.program("/bin/busybox", &busybox)?;
        archive.program("/usr/bin/perf", &perf)?;
        archive.program("/usr/bin/perfvisor", &stripped)?;
        for (order, module) in KVM_MODULES.iter().enumerate() {
            let path = kernel.modules().join("kernel").join(module);
            let packed = path.with_extension("ko.xz");
            let (path, extension) = if packed.exists() { (packed, "ko.xz") } else { (path, "ko") };
            archive.file(format!("/modules/{order}.{extension}"), &fs::read(path)?)?;
        }
        for folder in [&kernel.root().join("boot"), &kernel.modules(), scratch.path()] {
            archive.files_in(folder)?;
        }
        archive.finish()
    };
    pack().expect("the rig's initramfs is written");

    // QEMU 7.2's CMPXCHG16B can leave an earlier instruction's operand in RFLAGS. Linux's slab
    // allocator would meet that now and then, and panic. KVM withholds what its kernel has withdrawn.
    let withdrawn = [&["cx16"], withdrawn].concat().join(",");
    let results = files.join("results.tar.gz");
    let run = Vm::with_process(Command::new(qemu))
        .args("-accel tcg -smp 2 -m 1536 -nodefaults -display none -no-reboot".split(' '))
        // QEMU is slow at copying by the byte, and at walking five levels of nested page tables.
        .args(["-cpu", &format!("max,-erms,-la57{}", if is_zen { ",family=25,model=1" } else { "" })])
        // Time is counted in instructions, so the rig is a 1 GHz machine however loaded the host is.
        // By the real clock, serving the guest's timer tick would leave it no time to run.
        .args(["-icount", "shift=0,sleep=off"])
        .args(["-serial", "stdio", "-serial", &format!("file:{}", results.display())])
        .args(["-kernel".as_ref(), image.as_os_str(), "-initrd".as_ref(), initrd.as_os_str()])
        // If Linux took QEMU's TSC for unstable, KVM would keep adjusting it.
        .args([
            "-append",
            &format!("console=ttyS0 quiet panic=-1 tsc=reliable mitigations=off cryptomgr.notests clearcpuid={withdrawn} {parameters}"),
        ])
        .limit(LIMIT)
        .run();
    assert!(fs::metadata(&results).is_ok_and(|file| file.len() != 0), "the rig failed\n{run}");
    host(Command::new("tar").arg("-xzf").arg(results).current_dir(scratch.path())).success();
    Ok(Output::clone(&run))
}

/// A shell command that runs `script` under `set -e`, and leaves its result for [`recorded`].
pub fn recording(name: &str, script: &str) -> String {
    format!("(set -e\n{script}\n) >{name}.out 2>{name}.err; echo $? >{name}.status\n")
}

/// The result of a [`recording`] that ran in `folder`.
#[track_caller]
pub fn recorded(folder: &Path, name: &str) -> Output {
    let read = |extension| fs::read(folder.join(format!("{name}.{extension}"))).unwrap_or_default();
    let Ok(code) = String::from_utf8_lossy(&read("status")).trim().parse::<i32>() else {
        panic!("{name} did not finish\n{}", String::from_utf8_lossy(&read("err")));
    };
    Output {
        command: name.to_owned(),
        status: ExitStatus::from_raw(code << 8),
        stdout: read("out"),
        stderr: read("err"),
        console: String::from_utf8_lossy(&read("console")).into_owned(),
        elapsed: Duration::ZERO,
    }
}

/// An initramfs that takes files from the host.
pub struct Archive(Initramfs<BufWriter<File>>);

impl Archive {
    /// An empty archive at `path`.
    pub fn create(path: &Path) -> io::Result<Self> {
        Ok(Self(Initramfs::new(BufWriter::new(File::create(path)?))))
    }

    /// Adds a folder.
    pub fn folder(&mut self, path: &Path) -> io::Result<()> {
        self.0.folder(path)
    }

    /// Adds an executable file.
    pub fn file(&mut self, path: impl AsRef<Path>, bytes: &[u8]) -> io::Result<()> {
        self.0.file(path, bytes)
    }

    /// The files directly in a host's folder, under the same paths.
    fn files_in(&mut self, folder: &Path) -> io::Result<()> {
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            if path.is_file() {
                self.file(&path, &fs::read(&path)?)?;
            }
        }
        Ok(())
    }

    /// A host's program, with the libraries that it loads.
    pub fn program(&mut self, path: &str, source: &Path) -> io::Result<()> {
        self.file(path, &fs::read(source)?)?;
        let libraries = host(Command::new("ldd").arg(source));
        for library in libraries.stdout().split_whitespace().filter(|word| word.starts_with('/')) {
            self.file(library, &fs::read(library)?)?;
        }
        Ok(())
    }

    /// Ends the archive.
    pub fn finish(self) -> io::Result<()> {
        self.0.finish().map(drop)
    }
}
