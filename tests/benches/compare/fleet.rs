//! What profiling from the host costs: time, memory, and a client that stops reading.

use std::io::Read;
use std::thread;
use std::time::Duration;

use perfvisor_tests::builtin::{Measured, Stats};
use perfvisor_tests::fleet::{Answer, Folded, connect, send_get};
use perfvisor_tests::{Kernel, Missing, Scratch, Series, Vm, kvm, tool};

use crate::bare_exit::{self, MOST_EXITS};
use crate::footprint::own_memory;
use crate::interrupted::{ROUNDS, Side, cost};
use crate::paired::{Bench, Spread};
use crate::turns::{added_seconds, take_turns};

/// The usual length of a profile, as scrapers ask for it.
const USUAL_RUN: Duration = Duration::from_secs(10);

pub fn overhead(bench: &mut Bench) -> Result<(), Missing> {
    const HZ: u32 = 99;
    kvm()?;
    let scratch = Scratch::new();
    let folded = scratch.join("p.folded");
    let stacks = format!("--profile {}", folded.display());
    let branches = format!("{stacks} --profile {}", scratch.join("p.data").display());
    // A late sample weighs more, so this counts the intervals that the samples stand for.
    let samples = |_: &Measured| Folded::read(&folded).seconds(|_| true) * f64::from(HZ);
    println!("\nfleet: the host's own cost at {HZ} Hz");
    let bare_exit = bare_exit::report(bench, HZ);
    for (what, ours) in [("stacks", &stacks), ("stacks and branches", &branches)] {
        println!("\nfleet: {what} at {HZ} Hz under KVM, against no profile");
        let found = cost(bench, &Side::new(ours, 0), (HZ, ROUNDS), samples);
        bench.expect("a sample, in bare exits", found.microseconds / bare_exit, ..=MOST_EXITS);
        bench.expect("share of the time sampled", found.delivered, 0.9..);
    }
    Ok(())
}

/// All of Perfvisor's threads count, though only the vCPU's holds up a guest that has a host CPU to spare.
pub fn whole_stacks(bench: &mut Bench) -> Result<(), Missing> {
    const HZ: u32 = 99;
    const WORK: &str = "import json, sys
for i in range(int(sys.argv[1])): json.loads(json.dumps([{'a': x} for x in range(300)]))";
    const TRIAL_ROUNDS: f64 = 5000.0;
    let (kernel, python) = (Kernel::find(Series::V6_12)?, tool("/usr/bin/python3")?);
    println!(
        "\nfleet: whole stacks of python3 at {HZ} Hz under the default accelerator, against no profile"
    );
    let scratch = Scratch::new();
    let seconds = |rounds: f64| {
        let sides = [("ours.json", &["--profile", "p.folded"][..]), ("peer.json", &[])];
        let vms = sides.map(|(stats, options)| {
            let vm =
                Vm::linux(&kernel).dir(scratch.path()).args(options).args(["--stats-json", stats]);
            vm.command([&*python.to_string_lossy(), "-c", WORK, &format!("{rounds:.0}")])
        });
        take_turns(vms).iter().for_each(|run| _ = run.success());
        sides.map(|(stats, _)| Stats::read(scratch.join(stats)).get("cpu_seconds"))
    };
    // The boot, and the first sight of the kernel and the program.
    let empty_runs = [(); 5].map(|()| seconds(0.0));
    let fixed = [0, 1].map(|side| Spread::of(empty_runs.iter().map(|run| run[side])).median);
    let rounds =
        TRIAL_ROUNDS * 2.0 * USUAL_RUN.as_secs_f64() / (seconds(TRIAL_ROUNDS)[1] - fixed[1]);
    let ratio = Spread::of((0..bench.rounds()).map(|_| {
        let [ours, peer] = seconds(rounds);
        let (ours, peer) = (ours - fixed[0], peer - fixed[1]);
        eprintln!("  {ours:.3} s against {peer:.3} s");
        1.0 + added_seconds([ours, peer], HZ) / peer
    }));
    let folded = Folded::read(scratch.join("p.folded"));
    let whole =
        folded.seconds(|stack| stack.starts_with("python3;") && stack.contains(";Py_BytesMain;"));
    println!("  {:<32} {ratio}", "ratio of CPU times");
    println!("  {:<32} {:.2} s", "once, with the boot", fixed[0] - fixed[1]);
    bench.expect("ratio", ratio.median, ..=1.015);
    bench.expect("share of whole stacks", whole / folded.under("python3", ""), 0.95..);
    Ok(())
}

pub fn memory(bench: &mut Bench) -> Result<(), Missing> {
    let kernel = Kernel::find(Series::V6_12)?;
    println!(
        "\nfleet: memory of a VM that forks all the time, is profiled to files and is scraped"
    );
    let scratch = Scratch::new();
    scratch.compile("split.c", &["-O1"]);
    let mut vm = Vm::linux(&kernel)
        .dir(scratch.path())
        .args("--memory 512M --profile p.pb.gz --profile p.data --api api".split(' '))
        .shell("echo started; while :; do ./split 10; ./split 10 fork; done")
        .spawn();
    vm.wait_for("started");
    let target = format!("/debug/pprof/profile?seconds={}", USUAL_RUN.as_secs());
    let sizes = [(); 11].map(|()| {
        assert_eq!(Answer::get(connect(&scratch.join("api")), &target).status, 200);
        let size = own_memory(vm.id()).expect("the VM is running");
        eprintln!("  {size:.1} MiB");
        size
    });
    // The first scrape loads the symbols.
    println!(
        "  {:<32} {:.1} MiB, then {:.1} MiB",
        "after 1 and 10 usual runs", sizes[1], sizes[10]
    );
    bench.expect("ratio", sizes[10] / sizes[1], ..=1.05);
    Ok(())
}

pub fn stalled_client(bench: &mut Bench) -> Result<(), Missing> {
    println!("\nfleet: a guest's speed while clients are stalled, against with no client");
    let scratch = Scratch::new();
    let _vm = Vm::new()
        .dir(scratch.path())
        .args("--accel soft --api api --profile-hz 5000".split(' '))
        .args(["--cmdline", "mode=time rounds=1000000000"])
        .spawn();
    let socket = scratch.join("api");
    let speed = || {
        let read = || {
            let metrics = Answer::get(connect(&socket), "/metrics");
            (metrics.metric("perfvisor_engine_instructions_total"), std::time::Instant::now())
        };
        let before = read();
        thread::sleep(Duration::from_secs(1));
        let after = read();
        (after.0 - before.0) / (after.1 - before.1).as_secs_f64()
    };
    let ratio = Spread::of((0..bench.rounds()).map(|_| {
        let alone = speed();
        // Each profile is several times what a socket holds.
        let mut clients = [(); 3].map(|()| connect(&socket));
        clients.iter_mut().for_each(|client| send_get(client, "/debug/lbr/profile?seconds=1"));
        clients.iter_mut().for_each(|client| client.read_exact(&mut [0]).unwrap());
        let _silent = connect(&socket);
        speed() / alone
    }));
    println!("  {:<32} {ratio}", "ratio");
    bench.expect("ratio", ratio.median, 0.95..);
    Ok(())
}
