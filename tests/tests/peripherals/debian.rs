//! A debootstrapped Debian, from its login prompt through a snapshot to its power-off.
//!
//! Booting it is the costly part, so this is one test.

use std::fs::{self, File};
use std::io::{self, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command};
use std::thread;

use perfvisor_tests::fleet::eventually;
use perfvisor_tests::perf::{self, PerfData};
use perfvisor_tests::{
    Debian, Kernel, Namespace, Scratch, Series, Terminal, Vm, fixture, host, need, perfvisor, tool,
};
use serde_json::Value;

const PORT: u16 = 4000;
/// What a restore has to be given again.
const HOST_SIDE: [&str; 6] = ["--disk", "disk", "--net", "tap=tap0", "--accel", "soft"];
/// Of `gpu_hot_line.wgsl`.
const HOT_LINE: u64 = 13;
/// Seconds of work for the GPU.
const GROUPS: u64 = 1024;
const INTERVAL: u64 = 65_536;

#[test]
fn debian_boots_talks_profiles_and_survives_a_snapshot() {
    let (kernel, scratch) = (need!(Kernel::find(Series::V6_12)), Scratch::new());
    let (make, e2fsck) = (need!(tool("make")), need!(tool("e2fsck")));
    need!(Namespace::run(|_| ()));
    let debian = need!(Debian::find(&kernel));
    debian.copy_disk(&scratch.join("disk"));
    let (branches, chains) = (perf::build_branches(&scratch), perf::build_chains(&scratch));
    build_gpu_tools(&scratch, &kernel, &make);

    need!(Namespace::run(|_| {
        let listener = TcpListener::bind((Namespace::HOST, PORT)).unwrap();
        let mut guest = boot(&scratch, &kernel, &debian);
        send_files(&mut guest, &listener, &scratch);
        guest.run("insmod perfvisor.ko");
        guest.run("perf record -N -e cycles:u -c 50021 -b -o branches.data ./branches 200");
        guest.run("./vprof gpu stat hot.wgsl --json --groups 1 > stat.json");

        // This connection stays open across the snapshot.
        let connection = connect(&mut guest, &listener);
        start_profilers(&mut guest);
        control(&scratch, &["pause"]);
        control(&scratch, &["snapshot", "snapshot"]);
        drop(guest);

        let mut guest = Guest::start(&scratch, &["--restore", "snapshot"]);
        finish_profilers(&mut guest);
        receive_files(&mut guest, connection, &scratch);
        guest.terminal.type_in("poweroff\n");
        guest.expect("reboot: Power down");
        assert!(guest.process.wait().unwrap().success());
        assert!(!guest.terminal.screen().contains("perfvisor:"), "{}", guest.terminal.screen());
    }));

    perf::assert_clean_log(&scratch.read("dmesg"));
    perf::assert_true_branches(&branches, &scratch.join("branches.data"), 32);
    assert_chains_span_the_snapshot(&scratch, &chains);
    assert_sampler_spans_the_snapshot(&scratch);
    assert_gpu_run_spans_the_snapshot(&scratch);
    host(Command::new(e2fsck).arg("-fn").arg(scratch.join("disk"))).success();
}

/// A VM with its console on a terminal. Dropping it is `kill -9`.
struct Guest {
    terminal: Terminal,
    process: Child,
    commands: u32,
}

impl Guest {
    fn start(scratch: &Scratch, arguments: &[&str]) -> Self {
        let (terminal, mut command) = (Terminal::open(), Command::new(perfvisor()));
        command.args(HOST_SIDE).args(arguments).current_dir(scratch.path());
        Self { process: terminal.spawn(&mut command), terminal, commands: 0 }
    }

    #[track_caller]
    fn expect(&mut self, text: &str) {
        self.terminal.expect_while(text, || self.process.try_wait().unwrap().is_none());
    }

    /// Types `line` at the shell, and waits for it to succeed.
    #[track_caller]
    fn run(&mut self, line: &str) {
        self.commands += 1;
        let number = self.commands;
        self.terminal.type_in(&format!("{line}; echo \"status $? of command\" {number}.\n"));
        self.expect(&format!("of command {number}."));
        let screen = self.terminal.screen();
        assert!(screen.contains(&format!("status 0 of command {number}.")), "{screen}");
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn boot(scratch: &Scratch, kernel: &Kernel, debian: &Debian) -> Guest {
    let (image, initrd) = (kernel.image(), debian.initrd());
    let arguments = [
        &["--kernel", image.to_str().unwrap(), "--initrd", initrd.to_str().unwrap()][..],
        &["--cmdline", "root=/dev/vda rw cryptomgr.notests", "--cpus", "2", "--vpmu", "lbr"],
        &["--device", "gpu-profiler", "--device", "perfmon", "--device", "sampler"],
        &["--api", "./api"],
    ];
    let mut guest = Guest::start(scratch, &arguments.concat());
    guest.expect("guest login: ");
    guest.terminal.type_in("root\n");
    guest.expect("root@guest:~# ");
    guest.run("systemctl is-system-running --wait || { systemctl --failed --no-pager; false; }");
    guest.run("/lib/systemd/systemd-networkd-wait-online --ipv4 --timeout 400");
    guest.run("grep virtio_rng /sys/class/misc/hw_random/rng_current");
    guest
}

/// Builds the driver as for any guest of the user's own.
fn build_gpu_tools(scratch: &Scratch, kernel: &Kernel, make: &Path) {
    let tools = Vm::new().arg("guest-tools").arg(scratch.path()).run();
    let source = tools.success().stdout().lines().last().expect("two paths").to_owned();
    let mut make = Command::new(make);
    make.current_dir(&source).env("KDIR", kernel.modules().join("build"));
    host(make.args(["-j2", "CONFIG_DEBUG_INFO_BTF_MODULES=", "KCFLAGS=-g0"])).success();
    fs::rename(Path::new(&source).join("perfvisor.ko"), scratch.join("perfvisor.ko")).unwrap();
    fs::copy(fixture("gpu_hot_line.wgsl"), scratch.join("hot.wgsl")).unwrap();
}

/// Has the shell connect its descriptor 3 to the host.
fn connect(guest: &mut Guest, listener: &TcpListener) -> TcpStream {
    guest.run(&format!("exec 3<> /dev/tcp/{}/{PORT}", Namespace::HOST));
    let (stream, peer) = listener.accept().unwrap();
    assert_eq!(peer.ip().to_string(), Debian::ADDRESS);
    stream
}

fn send_files(guest: &mut Guest, listener: &TcpListener, scratch: &Scratch) {
    let files = ["branches", "chains", "vprof", "perfvisor.ko", "hot.wgsl"];
    let archive = host(Command::new("tar").arg("-c").args(files).current_dir(scratch.path()));
    let archive = archive.success().stdout_bytes().to_vec();
    let mut stream = connect(guest, listener);
    let sender = thread::spawn(move || stream.write_all(&archive));
    guest.run("tar -x --ignore-zeros --touch <&3");
    sender.join().unwrap().unwrap();
}

/// The results go to the disk and come back from it before they cross the network.
fn receive_files(guest: &mut Guest, mut connection: TcpStream, scratch: &Scratch) {
    let mut archive = File::create(scratch.join("results.tar")).unwrap();
    let receiver = thread::spawn(move || io::copy(&mut connection, &mut archive));
    guest.run("dmesg > dmesg && sync && echo 3 > /proc/sys/vm/drop_caches");
    guest.run("tar -c *.data *.json out sampler dmesg restored >&3 && exec 3>&-");
    receiver.join().unwrap().unwrap();
    host(Command::new("tar").args(["-xf", "results.tar"]).current_dir(scratch.path())).success();
}

fn control(scratch: &Scratch, words: &[&str]) {
    Vm::new().args(["ctl", "--api", "./api"]).args(words).dir(scratch.path()).run().success();
}

/// Waits until perf has written more than its buffers hold.
fn await_samples(guest: &mut Guest) {
    guest.run("size() { stat -c %s chains.data; }; goal=$(($(size) + 300000))");
    guest.run("while kill -0 $perf && (($(size) < goal)); do sleep 0.2; done");
}

/// Returns with all in mid-run. `chains` goes on until it is stopped.
fn start_profilers(guest: &mut Guest) {
    guest.run(
        "touch chains.data; taskset 1 perf record -N -k mono -m 16 -e cycles:u -c 200003 \
         --call-graph lbr -o chains.data ./chains 2000000000 3>&- & perf=$!",
    );
    guest.run("perf record -N -B --no-bpf-event -k mono -e vsf/basic/ -C 0 -o sampler.data 3>&- & sampler=$!");
    guest.run("while kill -0 $sampler && ! [ -s sampler.data ]; do sleep 0.2; done");
    await_samples(guest);
    let before = gpu_ticks(guest);
    guest.run(&format!(
        "./vprof perfmon stat --json -o perfmon.json -- \
         ./vprof gpu record hot.wgsl --json --groups {GROUPS} --interval {INTERVAL} \
         --output out=out > record.json 3>&- & gpu=$!"
    ));
    eventually("the GPU to get going", || (gpu_ticks(guest) > before + 10).then_some(()));
}

/// The CPU time of the VMM's GPU thread, in hundredths of a second.
fn gpu_ticks(guest: &Guest) -> u64 {
    let tasks = fs::read_dir(format!("/proc/{}/task", guest.process.id())).unwrap().flatten();
    let mut stats = tasks.filter_map(|task| fs::read_to_string(task.path().join("stat")).ok());
    let stat = stats.find(|stat| stat.contains(" (gpu) ")).expect("the GPU has a thread");
    stat.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum()
}

fn finish_profilers(guest: &mut Guest) {
    guest.run("cut -d ' ' -f 1 /proc/uptime > restored");
    await_samples(guest);
    guest.run("kill -INT $sampler $perf && { wait $sampler $perf; wait $gpu; }");
    guest.run("perf script -i sampler.data -F comm,time > sampler");
}

/// Each chain was entered once, before the snapshot, so only restored LBRs can show it afterwards.
fn assert_chains_span_the_snapshot(scratch: &Scratch, chains: &Path) {
    perf::assert_true_call_chains(chains, &scratch.join("chains.data"));
    let restored = (scratch.read("restored").trim().parse::<f64>().unwrap() * 1e9) as u64;
    let samples = PerfData::read(scratch.join("chains.data")).unwrap().samples;
    let later = samples.iter().filter(|sample| sample.time > Some(restored)).count();
    println!("{later} of {} call chains were sampled after the restore", samples.len());
    assert!(later >= 200 && samples.len() - later >= 200);
}

fn assert_sampler_spans_the_snapshot(scratch: &Scratch) {
    let restored: f64 = scratch.read("restored").trim().parse().unwrap();
    let time =
        |line: &str| line.trim().strip_prefix("chains")?.trim_matches([' ', ':']).parse().ok();
    let times: Vec<f64> = scratch.read("sampler").lines().filter_map(time).collect();
    let later = times.iter().filter(|&&time| time > restored).count();
    println!("{later} of the sampler's {} samples were taken after the restore", times.len());
    assert!(0 < later && later < times.len());
}

/// How many samples the GPU's one trace had been given, by the snapshot.
fn samples_in_snapshot(scratch: &Scratch) -> u64 {
    let file = BufReader::new(File::open(scratch.join("snapshot")).unwrap());
    let sections = snapshot::Reader::new(file).unwrap().state().unwrap();
    let gpu = sections.iter().find(|section| section.kind() == "gpu-profiler").unwrap();
    let state: ciborium::Value = ciborium::from_reader(gpu.body()).unwrap();
    let state = serde_json::to_value(state).unwrap();
    state["sampling"]["traces"]["objects"][0][1]["produced"].as_u64().unwrap()
}

fn assert_gpu_run_spans_the_snapshot(scratch: &Scratch) {
    let json = |name| serde_json::from_str::<Value>(&scratch.read(name)).unwrap();
    let (profile, before) = (json("record.json"), samples_in_snapshot(scratch));
    let (samples, hottest) = (profile["samples"].as_u64().unwrap(), &profile["lines"][0]);
    println!("{before} of {samples} PC samples were taken before the snapshot; {hottest}");
    assert!(0 < before && before < samples && profile["lost"] == 0 && hottest["line"] == HOT_LINE);
    // There is one sample in each interval, so no cycle was lost or run twice.
    let cycles = json("stat.json")["counters"]["instructions"].as_u64().unwrap() * GROUPS;
    assert!((cycles / INTERVAL..=cycles.div_ceil(INTERVAL)).contains(&samples), "{cycles} cycles");
    // Nor did perfmon lose a count, or take the time before the restore for time after it.
    let perfmon = json("perfmon.json");
    let busy = perfmon["events"]["run-time"]["units"][0].as_f64().unwrap() / 1e9;
    assert_eq!(perfmon["events"]["gpu-instructions"]["total"], cycles);
    assert!(0.0 < busy && busy < 1.1 * perfmon["seconds"].as_f64().unwrap(), "{perfmon}");

    let expected = |lane: u32| {
        (0..8000).fold(lane, |x, round| {
            let step = |x: u32, factor, term| x.wrapping_mul(factor).wrapping_add(term);
            let x = x.wrapping_add(round);
            let x = step(step(step(x, 3, 1) ^ (x >> 7), 5, 2) ^ (x << 3), 7, 3);
            x ^ x >> 11
        })
    };
    // One lane of each wave, so that those which were cut in two are among them.
    let out = fs::read(scratch.join("out")).unwrap();
    for lane in (0..GROUPS as u32 * 64).step_by(31) {
        assert_eq!(u32::from_le_bytes(out.as_chunks().0[lane as usize]), expected(lane), "{lane}");
    }
}
