//! The guests that these tests boot.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use object::{Object, ObjectSymbol};
use perfvisor_tests::{Scratch, Vm, host};

// Fields of a bzImage's setup header.
const SETUP_SECTS: usize = 0x1F1;
const PAYLOAD_OFFSET: usize = 0x248;
pub const PAYLOAD_LENGTH: usize = 0x24C;

/// `tests/fixtures/bare_metal.c`, built in a scratch folder.
pub struct BareMetal {
    pub scratch: Scratch,
    pub image: PathBuf,
}

impl BareMetal {
    pub fn build() -> Self {
        let scratch = Scratch::new();
        Self { image: scratch.compile_multiboot("bare_metal.c"), scratch }
    }

    /// The arguments that have it do `task`.
    pub fn arguments(&self, task: &str) -> Vec<String> {
        let image = self.image.to_str().unwrap();
        ["--accel", "soft", "--kernel", image, "--cmdline", task].map(String::from).into()
    }

    pub fn vm(&self, task: &str) -> Vm {
        Vm::new().args(self.arguments(task)).limit(Duration::from_secs(120))
    }

    pub fn address_of(&self, symbol: &str) -> u64 {
        let bytes = fs::read(&self.image).unwrap();
        object::File::parse(&*bytes).unwrap().symbol_by_name(symbol).unwrap().address()
    }
}

/// An initramfs whose init is a busybox shell on the console.
pub fn shell_initrd(scratch: &Scratch, busybox: &Path) -> PathBuf {
    const INIT: &str = "#!/bin/busybox sh
        /bin/busybox --install -s /bin
        mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev
        export PS1='guest> '
        exec setsid cttyhack sh";
    scratch.write("root/init", INIT);
    let pack =
        "mkdir bin proc sys dev; cp \"$0\" bin; chmod +x init; find . | \"$0\" cpio -o -H newc";
    let mut shell = Command::new("sh");
    let archive = host(shell.args(["-ec", pack]).arg(busybox).current_dir(scratch.join("root")));
    scratch.write("initrd", archive.success().stdout_bytes())
}

/// Where the compressed kernel lies in a bzImage.
pub fn payload_range(bzimage: &[u8]) -> std::ops::Range<usize> {
    let field = |at: usize| u32::from_le_bytes(*bzimage[at..].first_chunk().unwrap()) as usize;
    let start = (usize::from(bzimage[SETUP_SECTS]) + 1) * 512 + field(PAYLOAD_OFFSET);
    start..start + field(PAYLOAD_LENGTH)
}

/// The ELF kernel inside a Zstandard bzImage, as the `zstd` program unpacks it.
pub fn extract_vmlinux(scratch: &Scratch, zstd: &Path, bzimage: &Path) -> PathBuf {
    let bytes = fs::read(bzimage).unwrap();
    let (stream, _size) = bytes[payload_range(&bytes)].split_last_chunk::<4>().unwrap();
    host(Command::new(zstd).args(["-d", "-q"]).arg(scratch.write("vmlinux.zst", stream))).success();
    scratch.join("vmlinux")
}
