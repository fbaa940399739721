//! Bad input gets one message that names the cause, and status 125.

use std::fs;
use std::path::Path;

use perfvisor_tests::{Kernel, Scratch, Series, Vm, need, perfvisor, tool};

use crate::support::{BareMetal, extract_vmlinux, payload_range};

#[track_caller]
fn assert_refused(vm: Vm, message: &str) {
    let run = vm.args(["--accel", "soft", "--timeout", "60"]).run();
    run.exits(125).stderr_has(message);
    let stderr = run.stderr();
    // A usage error goes on to point at `--help`.
    let lines = stderr.lines().take_while(|line| !line.is_empty()).count();
    assert!(run.stdout().is_empty() && stderr.starts_with("perfvisor: ") && lines <= 2, "{run}");
    assert_eq!(stderr.matches("perfvisor: ").count(), 1, "{run}");
}

fn with_kernel(path: impl AsRef<Path>) -> Vm {
    Vm::new().arg("--kernel").arg(path.as_ref())
}

#[test]
fn bad_option_values() {
    let cases = [
        ("--vpmu", "fast", "use off, counters or lbr"),
        ("--vpmu", "lbr,depth=12", "depth cannot be \"12\""),
        ("--accel", "gpu", "invalid value 'gpu' for '--accel"),
        ("--cpus", "0", "from 1 to 255"),
        ("--cpus", "256", "from 1 to 255"),
        ("--cpus", "-1", "from 1 to 255"),
        ("--memory", "lots", "such as 512M"),
        ("--memory", "1M", "too little memory"),
        ("--memory", "4096G", "the most is 1023G"),
        ("--timeout", "0", "seconds above zero"),
        ("--timeout", "soon", "seconds above zero"),
        ("--initrd", "file", "--kernel <FILE>"),
        ("--colour", "red", "unexpected argument '--colour'"),
    ];
    for (option, value, message) in cases {
        assert_refused(Vm::new().args([option, value]), message);
    }
}

#[test]
fn files_that_are_not_kernels() {
    let busybox = need!(tool("busybox"));
    let scratch = Scratch::new();
    let cases = [
        (scratch.join("absent"), "absent: No such file or directory"),
        (scratch.join("two\nlines\x1b[2J"), "two\\nlines\\u{1b}[2J: No such file"),
        (scratch.path().into(), "Is a directory"),
        (scratch.write("empty", ""), "empty is not a kernel: it is empty"),
        (scratch.write("text", "Dear kernel,\n"), "text is not a kernel: its format is unknown"),
        ("/dev/zero".into(), "/dev/zero is not a kernel"),
        (perfvisor().into(), "is not a kernel: it is a program"),
        (busybox, "is not a kernel: it is a program"),
    ];
    for (path, message) in cases {
        assert_refused(with_kernel(path), message);
    }
}

#[test]
fn truncated_and_damaged_kernels() {
    let (kernel, zstd) = (need!(Kernel::find(Series::V6_12)), need!(tool("zstd")));
    let guest = BareMetal::build();
    let scratch = &guest.scratch;
    let mut bzimage = fs::read(kernel.image()).unwrap();
    let vmlinux = fs::read(extract_vmlinux(scratch, &zstd, &kernel.image())).unwrap();
    let multiboot = fs::read(&guest.image).unwrap();

    let cuts = [
        (&bzimage, vec![100, 0x210, 4096, bzimage.len() / 2, payload_range(&bzimage).end]),
        (&vmlinux, vec![10, 100, 4096, vmlinux.len() / 2]),
        (&multiboot, vec![0x1100]),
    ];
    for (image, lengths) in cuts {
        for length in lengths {
            assert_refused(with_kernel(scratch.write("cut", &image[..length])), "is truncated");
        }
    }

    let middle = bzimage.len() / 2;
    bzimage[middle] ^= 1;
    assert_refused(with_kernel(scratch.write("damaged", bzimage)), "payload is corrupt");
}

#[test]
fn what_does_not_fit() {
    let kernel = need!(Kernel::find(Series::V6_1));
    let scratch = Scratch::new();
    let linux = || with_kernel(kernel.image());
    let initrd = scratch.join("initrd");
    fs::File::create(&initrd).unwrap().set_len(100 << 20).unwrap();

    assert_refused(Vm::new().args(["--memory", "2M"]), "too little memory");
    assert_refused(linux().args(["--memory", "32M"]), "and the guest has 32M; raise --memory");
    assert_refused(linux().args(["--memory", "128M", "--initrd"]).arg(&initrd), "with its initrd");
    assert_refused(linux().args(["--memory", "96M", "--initrd", "/dev/zero"]), "larger than 96M");
    assert_refused(linux().args(["--initrd", "absent"]), "cannot read the initrd absent");
    assert_refused(linux().args(["--cmdline", &"x".repeat(3000)]), "shorten --cmdline");
}

#[test]
fn a_bad_run_destroys_no_file() {
    let guest = BareMetal::build();
    let image = fs::read(&guest.image).unwrap();
    let log = guest.scratch.write("log", "an earlier run");

    assert_refused(guest.vm("spin").arg("--console").arg(&guest.image), "would overwrite");
    assert_refused(with_kernel("absent").arg("--console").arg(log), "cannot read the kernel");
    assert_refused(guest.vm("spin").args(["--console", "absent/log"]), "cannot create the console");
    assert_eq!(fs::read(&guest.image).unwrap(), image);
    assert_eq!(guest.scratch.read("log"), "an earlier run");
}
