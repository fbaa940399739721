//! What profiling from the host costs: time, memory, and a client that stops reading.

use std::io::Read;
use std::thread;
use std::time::Duration;

use perfvisor_tests::builtin::Measured;
use perfvisor_tests::fleet::{Answer, Folded, connect, send_get};
use perfvisor_tests::{Kernel, Missing, Scratch, Series, Vm, kvm};

use crate::footprint::own_memory;
use crate::interrupted::{ROUNDS, Side, cost};
use crate::paired::{Bench, Spread};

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
    for (what, ours) in [("stacks", &stacks), ("stacks and branches", &branches)] {
        println!("\nfleet: {what} at {HZ} Hz under KVM, against no profile");
        let found = cost(bench, &Side::new(ours, 0), (HZ, ROUNDS), samples);
        bench.expect("ratio", found.ratio, ..=1.01);
        bench.expect("share of the time sampled", found.delivered, 0.9..);
    }
    Ok(())
}

pub fn memory(bench: &mut Bench) -> Result<(), Missing> {
    let kernel = Kernel::find(Series::V6_12)?;
    println!("\nfleet: memory of a VM that starts processes, is profiled to files and is scraped");
    let scratch = Scratch::new();
    scratch.compile("split.c", &["-O1", "-fno-omit-frame-pointer"]);
    let mut vm = Vm::linux(&kernel)
        .dir(scratch.path())
        .args("--memory 512M --profile p.pb.gz --profile p.data --api api".split(' '))
        .shell("echo started; while :; do ./split 300; ./split 300 fork; done")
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
