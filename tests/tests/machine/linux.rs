//! Debian's kernels on the bare machine, through each way of loading them.

use std::fs;
use std::time::{SystemTime, UNIX_EPOCH};

use perfvisor_tests::{Kernel, Output, Scratch, Series, Vm, hosts, need, perf, tool};

use crate::support::{PAYLOAD_LENGTH, extract_vmlinux, shell_initrd};

/// The self-tests are a seventh of a boot, and say nothing about the machine.
const SKIP_CRYPTO_TESTS: &str = "cryptomgr.notests";
const LINKED_TEXT_ADDRESS: &str = "ffffffff81000000";

/// What the guest's shell printed for `fact NAME ...`.
#[track_caller]
fn fact(run: &Output, name: &str) -> String {
    let (console, prefix) = (run.console(), format!("FACT {name}="));
    let line = console.lines().find_map(|line| Some(line.split_once(&prefix)?.1));
    line.unwrap_or_else(|| panic!("the guest did not report {name}\n{run}")).trim().to_owned()
}

/// Types `script` at the guest's shell. All of it is sent before the guest has booted.
fn typing(vm: Vm, script: &str) -> Vm {
    let prelude = r#"stty -echo; dmesg -n 1; fact() { n=$1; shift; echo "FACT" "$n=$*"; }"#;
    vm.args(["--accel", "soft"]).stdin(format!("{prelude}\n{script}\n"))
}

fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

#[test]
fn a_bzimage_finds_the_whole_machine_and_powers_off() {
    let (kernel, busybox) = (need!(Kernel::find(Series::V6_12)), need!(tool("busybox")));
    let scratch = Scratch::new();
    let script = r#"
        cd /sys/devices/system
        fact cpus $(nproc)
        echo 0 > cpu/cpu2/online; fact unplugged $(cat cpu/online)
        echo 1 > cpu/cpu2/online; fact replugged $(taskset 4 cut -d' ' -f39 /proc/self/stat)
        fact vendor $(grep -om1 -E 'AuthenticAMD|GenuineIntel' /proc/cpuinfo)
        fact clocks $(cat clocksource/*0/current_clocksource clockevents/*t0/current_device)
        fact rtc $(cat /sys/class/rtc/rtc0/since_epoch)
        fact date $(date +%s)
        fact pci $(cat /sys/bus/pci/devices/*/class)
        fact top $(grep 'System RAM' /proc/iomem | tail -n 1)
        fact kaslr $(( $(od -An -tu1 -j529 -N1 /sys/kernel/boot_params/data) & 2 ))
        echo l > /proc/sysrq-trigger; fact nmis $(dmesg | grep -c 'NMI backtrace for cpu')
        fact complaints $(dmesg -r | grep -E '^<[0-3]>|unstable|Firmware Bug' | grep -v 'RDSEED32 is broken')
        dmesg; poweroff -f
    "#;
    let vm = Vm::linux(&kernel).args([
        "--cpus",
        "4",
        "--memory",
        "3200M",
        "--cmdline",
        SKIP_CRYPTO_TESTS,
    ]);
    let before = unix_time();
    let run = typing(vm.arg("--initrd").arg(shell_initrd(&scratch, &busybox)), script).run();

    run.success().console_has("physical x2apic").console_has("reboot: Power down");
    perf::assert_clean_log(run.console());
    assert_eq!(run.stderr(), "");
    assert_eq!(fact(&run, "complaints"), "");
    assert_eq!(fact(&run, "cpus"), "4");
    assert_eq!(fact(&run, "unplugged"), "0-1,3");
    assert_eq!(fact(&run, "replugged"), "2");
    let is_amd = fact(&run, "vendor") == "AuthenticAMD";
    assert_eq!(fact(&run, "clocks"), if is_amd { "tsc lapic-deadline" } else { "tsc lapic" });
    assert!((before..=unix_time()).contains(&fact(&run, "rtc").parse().unwrap()), "{run}");
    // Linux may take the RTC to be in the middle of its second.
    assert!((before - 1..=unix_time() + 1).contains(&fact(&run, "date").parse().unwrap()), "{run}");
    assert_eq!(fact(&run, "pci"), "0x060000");
    assert_eq!(fact(&run, "top"), "100000000-107ffffff : System RAM");
    assert_eq!(fact(&run, "nmis"), "4");
    assert_eq!(fact(&run, "kaslr"), "2", "KASLR_FLAG is set in the boot parameters");
}

/// The second has none of our parameters, and on a Zen CPUID does not tell it the rate either.
#[test]
fn a_kernel_that_is_started_by_kexec_finds_its_tscs_rate() {
    let (kernel, scratch) = (need!(Kernel::find(Series::V6_12)), Scratch::new());
    scratch.compile("kexec.c", &[]);
    fs::copy(kernel.image(), scratch.join("vmlinuz")).unwrap();
    need!(hosts::write_initrd(&scratch, "poweroff -f"));
    for answers in [hosts::MILAN, hosts::CASCADE_LAKE] {
        let vm = Vm::linux(&kernel).args(["--accel", "soft", "--timeout", "60"]);
        let script = "dmesg | grep 'tsc: Detected'; ./kexec vmlinuz initrd console=ttyS0";
        let run = vm.env(hosts::ANSWERS, answers).dir(scratch.path());
        let run = run.command(["sh", "-c", script]).run();
        run.exits(125).console_has("reboot: Power down");
        let [first, second] = [&*run.stdout(), run.console()].map(|log| {
            let rate = log.rsplit_once("tsc: Detected ").unwrap().1.split(' ').next();
            rate.unwrap().parse::<f64>().unwrap()
        });
        assert!((second / first - 1.0).abs() < 1e-6, "{first} MHz, and then {second}");
    }
}

#[test]
fn a_vmlinux_runs_on_the_xapic_and_reboots() {
    let kernel = need!(Kernel::find(Series::V6_12));
    let (busybox, zstd) = (need!(tool("busybox")), need!(tool("zstd")));
    let scratch = Scratch::new();
    let script = r#"
        fact text $(grep -m1 ' _text$' /proc/kallsyms)
        fact second $(taskset 2 cut -d' ' -f39 /proc/self/stat)
        dmesg; reboot -f
    "#;
    let vm = Vm::linux(&kernel)
        .args(["--cpus", "2", "--cmdline", &format!("nox2apic {SKIP_CRYPTO_TESTS}"), "--kernel"])
        .arg(extract_vmlinux(&scratch, &zstd, &kernel.image()))
        .arg("--initrd")
        .arg(shell_initrd(&scratch, &busybox));
    let run = typing(vm, script).run();

    run.success().console_has("reboot: Restarting system");
    perf::assert_clean_log(run.console());
    assert!(!run.console().contains("x2apic enabled"), "{run}");
    assert_eq!(fact(&run, "text"), format!("{LINKED_TEXT_ADDRESS} T _text"));
    assert_eq!(fact(&run, "second"), "1");
}

#[test]
fn each_way_to_reset_ends_the_run_and_a_panic_is_told_from_a_reboot() {
    let (kernel, busybox) = (need!(Kernel::find(Series::V6_12)), need!(tool("busybox")));
    let scratch = Scratch::new();
    let initrd = shell_initrd(&scratch, &busybox);
    let panic = "echo c > /proc/sysrq-trigger";
    // With no reboot=, Linux tries EFI and then jumps to the firmware. The ports have tests of their own.
    for (cmdline, script, status) in [
        ("panic=-1", "reboot -f", 0),
        ("reboot=triple,warm", "reboot -f", 0),
        ("panic=1 reboot=bios,warm", panic, 125),
        ("reboot=triple", panic, 125),
    ] {
        let vm = Vm::linux(&kernel).arg("--cmdline").arg(format!("{SKIP_CRYPTO_TESTS} {cmdline}"));
        let run = typing(vm.arg("--initrd").arg(&initrd), script).run();
        run.exits(status);
        assert_eq!(run.stderr().contains("kernel panicked"), status != 0, "{run}");
    }
}

#[test]
fn a_kernel_can_unpack_itself_and_its_panic_is_a_failure() {
    let kernel = need!(Kernel::find(Series::V6_1));
    let scratch = Scratch::new();
    // With no payload in the header, the image is treated as one in an unknown format.
    let mut image = fs::read(kernel.image()).unwrap();
    image[PAYLOAD_LENGTH..][..4].fill(0);
    let run = Vm::linux(&kernel)
        .args(["--accel", "soft", "-v", "--cmdline", SKIP_CRYPTO_TESTS, "--kernel"])
        .arg(scratch.write("vmlinuz", image))
        .run();
    run.exits(125).stderr_has("the kernel will unpack itself").stderr_has("kernel panicked");
    run.console_has("Kernel panic - not syncing: VFS: Unable to mount root fs");
}
