//! Perfmon and the sampler, through their Linux driver. The C programs hold most of the checks.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use perfvisor_tests::{
    Kernel, Output, Scratch, Series, Vm, host, need, perf, rig, tool, workspace_root,
};
use serde_json::Value;

const DEVICES: [&str; 4] = ["--device", "perfmon", "--device", "sampler"];
/// The shell starts two programs at once, so a sample could be given to the wrong one.
const RECORD: &str = "perf record -N -B --no-bpf-event -e vsf/basic/ -o hot.data -- \
    sh -c './hot 100 & ./cold 20; wait'";
const REPORT: &str = "perf report -i hot.data --stdio --sort comm,sym -t, -q -F period,comm,sym";
const LOOP_ROUNDS: u64 = 30_000_000;
const STAT: &str = "vprof perfmon stat --json -- ./counted_loop 30000000";

/// A guest's folder, with the programs in it. The C tests are built on what `guest-tools` writes.
struct Guest {
    scratch: Scratch,
    driver: PathBuf,
}

impl Guest {
    fn new() -> Self {
        let scratch = Scratch::new();
        let run = Vm::new().arg("guest-tools").arg(scratch.join("tools")).run();
        let driver = PathBuf::from(run.success().stdout().lines().last().expect("two paths"));
        Self { scratch, driver }
    }

    fn compile(&self, name: &str) -> PathBuf {
        let include = format!("-I{}", self.driver.display());
        self.scratch.compile(&format!("devices/{name}.c"), &["-O1", &include])
    }

    fn build_workloads(&self) {
        perf::build_counted_loop(&self.scratch);
        fs::copy(self.compile("hot"), self.scratch.join("cold")).expect("the program is copied");
    }

    fn vm(&self, kernel: &Kernel) -> Vm {
        Vm::linux(kernel).args(["--accel", "soft"]).dir(self.scratch.path())
    }
}

/// `hot` does five times the work of `cold`, and three quarters of each is in the function `hot`.
#[track_caller]
fn assert_profile(report: &Output) {
    let text = report.success().stdout();
    let rows = text.lines().filter_map(|line| {
        let [period, process, symbol] = line.split(',').map(str::trim).collect::<Vec<_>>()[..]
        else {
            return None;
        };
        Some((period.parse::<f64>().ok()?, process, symbol))
    });
    let mut rows: Vec<_> = rows.collect();
    rows.sort_by(|left, right| right.0.total_cmp(&left.0));
    assert_eq!(rows.first().map(|row| (row.1, row.2)), Some(("hot", "[.] hot")), "{text}");

    let period = |process, symbol| {
        rows.iter().find(|row| (row.1, row.2) == (process, symbol)).map_or(0.0, |row| row.0)
    };
    let over_warm = period("hot", "[.] hot") / period("hot", "[.] warm");
    let over_cold = period("hot", "[.] hot") / period("cold", "[.] hot");
    println!("hot is {over_warm:.2} times warm, and {over_cold:.2} times the other process");
    assert!((1.5..6.0).contains(&over_warm) && (2.0..12.0).contains(&over_cold), "{text}");
}

/// Looks up totals in the output of `vprof perfmon stat --json`.
#[track_caller]
fn totals(stat: &Output) -> impl Fn(&str) -> u64 + use<> {
    let json: Value = serde_json::from_slice(stat.success().stdout_bytes()).expect("it is JSON");
    println!("{json}");
    move |event| json["events"][event]["total"].as_u64().expect("the event has a total")
}

fn check_both_devices(series: Series) {
    let kernel = need!(Kernel::find(series));
    need!(tool("perf").and(tool("busybox")));
    let guest = Guest::new();
    guest.build_workloads();
    guest.compile("perfmon");
    guest.compile("sampler");
    let run = guest
        .vm(&kernel)
        .args(DEVICES)
        .args(["--cpus", "2"])
        .step("perfmon", "./perfmon all")
        .step("sampler", "./sampler all")
        .step("record", RECORD)
        .step("report", REPORT)
        .step("list", "vprof perfmon list")
        .step("stat", STAT)
        .step("idle", "vprof perfmon stat --json -e halts,interrupts -- sleep 0.2")
        .step("table", "vprof perfmon stat --per-cpu -e exits -- sh -c 'exit 3'")
        .step("owned", "vprof perfmon stat -e halts -- vprof perfmon stat -- true")
        .step("attribute", "vprof perfmon stat --attribute PMCR9=1 -- true")
        .step("absent", "vprof perfmon stat -- no-such-program")
        .step("unload", "busybox rmmod perfvisor; test ! -e /dev/perfmon_core")
        .step("dmesg", "dmesg")
        .run();
    run.success();
    perf::assert_clean_log(&run.step("dmesg").stdout());
    for step in ["perfmon", "sampler", "record", "unload"] {
        run.step(step).success();
    }
    assert_profile(&run.step("report"));

    run.step("list").success().stdout_has("core: units 2, counters 10").stdout_has("UPMECM0");
    // A round has 8 instructions and 4 branches. The rest is the kernel's, which a slow host adds to.
    let total = totals(&run.step("stat"));
    assert!((8 * LOOP_ROUNDS..12 * LOOP_ROUNDS).contains(&total("instructions")));
    assert!((4 * LOOP_ROUNDS..5 * LOOP_ROUNDS).contains(&total("branches")));
    assert!(
        total("run-time") > 0 && total("dma-write-bytes") > 0 && total("device-interrupts") > 0
    );
    assert_eq!((total("kvm-exits"), total("gpu-dispatches")), (0, 0));
    let total = totals(&run.step("idle"));
    assert!(total("halts") > 0 && total("interrupts") > 0);
    run.step("table").exits(3).stdout_has("vCPU 1");
    run.step("owned").exits(125).stderr_has("another process owns /dev/perfmon_core");
    run.step("attribute").exits(125).stderr_has("vprof perfmon list");
    run.step("absent").exits(127).stderr_has("no-such-program");
}

#[test]
fn both_devices_work_under_linux_6_12() {
    check_both_devices(Series::V6_12);
}

#[test]
fn both_devices_work_under_linux_6_1() {
    check_both_devices(Series::V6_1);
}

#[test]
fn the_host_can_forbid_attributes_and_diagnostic_sampling() {
    let kernel = need!(Kernel::find(Series::V6_1));
    let guest = Guest::new();
    guest.compile("perfmon");
    guest.compile("sampler");
    // In 6.1 the core's PMU and the sampler could contend for perf's one hardware context.
    let run = guest
        .vm(&kernel)
        .args(["--vpmu", "lbr", "--device", "perfmon,attributes=off"])
        .args(["--device", "sampler,diagnostic=off"])
        .step("perfmon", "./perfmon forbidden")
        .step("vprof", "vprof perfmon stat --attribute PMCR2=1 -- true")
        .step("sampler", "./sampler diagnostic; ls /sys/bus/event_source/devices/vsf/events")
        .step("dmesg", "dmesg")
        .run();
    perf::assert_clean_log(&run.step("dmesg").stdout());
    run.step("perfmon").success();
    run.step("vprof").exits(125).stderr_has("attributes=off");
    assert_eq!(run.step("sampler").success().stdout(), "basic\n");
}

#[test]
fn the_host_can_forbid_basic_sampling() {
    let kernel = need!(Kernel::find(Series::V6_12));
    let guest = Guest::new();
    guest.compile("sampler");
    let run = guest
        .vm(&kernel)
        .args(["--device", "sampler,basic=off"])
        .step("sampler", "./sampler basic")
        .step("vprof", "vprof perfmon list")
        .run();
    run.step("sampler").success();
    run.step("vprof").exits(125).stderr_has("--device perfmon");
}

/// The driver here is built from `guest-tools`, as for a guest of the user's own.
#[test]
fn the_devices_work_under_kvm() {
    let kernel = need!(Kernel::find(Series::V6_12));
    let make = need!(tool("make"));
    let guest = Guest::new();
    guest.build_workloads();
    guest.compile("perfmon");
    let mut make = Command::new(make);
    make.current_dir(&guest.driver).env("KDIR", kernel.modules().join("build"));
    host(make.args(["-j2", "CONFIG_DEBUG_INFO_BTF_MODULES=", "KCFLAGS=-g0"])).success();
    fs::rename(guest.driver.join("perfvisor.ko"), guest.scratch.join("perfvisor.ko")).unwrap();
    // The rig sends the whole folder back through a serial port.
    fs::remove_dir_all(guest.scratch.join("tools")).unwrap();

    let shader = workspace_root().join("examples/gpu/reduce.wgsl");
    fs::copy(shader, guest.scratch.join("reduce.wgsl")).unwrap();
    let gpu = "vprof gpu run reduce.wgsl; vprof gpu record reduce.wgsl --interval 256";
    for module in ["block/virtio_blk.ko.xz", "char/hw_random/virtio-rng.ko.xz"] {
        let module = kernel.modules().join("kernel/drivers").join(module);
        fs::copy(&module, guest.scratch.join(module.file_name().unwrap())).unwrap();
    }
    guest.scratch.write("image", [[b'1'; 512], [b'2'; 512]].concat());
    let disk = "dd if=/dev/vda of=/dev/vda count=1 seek=1 conv=fsync";
    let steps = [
        ("perfmon", "./perfmon all"),
        ("stat", STAT),
        ("record", RECORD),
        ("gpu", gpu),
        ("disk", disk),
    ];
    guest.scratch.write("steps", steps.map(|(name, script)| rig::recording(name, script)).concat());
    // The rig's CPUs share one clock, so a second vCPU would be charged for the first's work.
    let vm = format!(
        "$PERFVISOR --accel kvm --kernel $KERNEL --modules . --cmdline cryptomgr.notests {} \
         --cpus 1 --device gpu-profiler --disk image -- sh steps",
        DEVICES.join(" ")
    );
    need!(rig::run_on_hardware_kvm(&guest.scratch, &kernel, &rig::recording("vm", &vm)));

    let step = |name| rig::recorded(guest.scratch.path(), name);
    step("vm").success();
    step("perfmon").success();
    step("record").success();
    step("disk").success();
    assert_eq!(guest.scratch.read("image"), "1".repeat(1024));
    let sum = format!("total: {}\n", (0..50_000).sum::<u32>());
    step("gpu").success().stdout_has(&sum).stdout_has("hottest first");
    // The rig is slow, and the host can read the guest's file as well.
    let mut report = Command::new("sh");
    assert_profile(&host(report.args(["-c", REPORT]).current_dir(guest.scratch.path())));
    let total = totals(&step("stat"));
    assert!(total("kvm-exits") > 0 && total("engine-time") < total("run-time"));
    assert!(total("instructions") < 8 * LOOP_ROUNDS, "the loop did not run natively");
}

#[test]
fn the_drivers_arithmetic_is_right() {
    host(&mut Command::new(Guest::new().compile("sampler_rates"))).success();
}

#[test]
fn guest_tools_writes_what_a_guest_needs_and_overwrites_nothing() {
    let Guest { scratch, driver } = Guest::new();
    let write = |folder: &Path| Vm::new().arg("guest-tools").arg(folder).run();
    host(Command::new(scratch.join("tools/vprof")).arg("--help")).success().stdout_has("perfmon");
    let dkms = scratch.read(driver.join("dkms.conf"));
    assert!(dkms.contains(&format!("PACKAGE_VERSION=\"{}\"", env!("CARGO_PKG_VERSION"))));
    write(&scratch.join("tools")).success();

    fs::remove_file(driver.join("Kbuild")).unwrap();
    scratch.write(driver.join("main.c"), "changed");
    write(&scratch.join("tools")).exits(125).stderr_has("main.c");
    assert_eq!(scratch.read(driver.join("main.c")), "changed");
    assert!(!driver.join("Kbuild").exists());
    write(&workspace_root().join("Cargo.toml")).exits(125).stderr_has("name another folder");
}

#[test]
fn a_bad_device_is_refused() {
    let run = |arguments: &[&str]| Vm::new().args(arguments).run();
    run(&["--device", "gpu"]).exits(125).stderr_has("the devices are");
    run(&["--device", "sampler,basic"]).exits(125).stderr_has("basic=on or basic=off");
    run(&["--device", "sampler", "--device", "sampler"]).exits(125).stderr_has("given twice");

    let (kernel, empty) = (need!(Kernel::find(Series::V6_12)), Scratch::new());
    let vm = Vm::linux(&kernel).args(DEVICES).arg("--modules").arg(empty.path());
    vm.command(["true"]).run().exits(125).stderr_has("install the kernel's headers");
}
