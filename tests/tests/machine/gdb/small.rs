//! The stub's features one by one, on a small Multiboot kernel.

use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use perfvisor_tests::{Missing, host, need, tool};

use super::driver::{Gdb, records, start};
use crate::support::BareMetal;

#[test]
fn breakpoints_and_watchpoints_stop_a_guest_that_cannot_see_them() {
    let (program, guest) = (need!(tool("gdb")), BareMetal::build());
    let running = start(guest.vm("count"), &guest.scratch);
    let mut gdb = Gdb::attach(&program, &guest.scratch);
    assert_eq!(gdb.value("$pc"), guest.address_of("_start"));
    gdb.expect("monitor lbr", "use --vpmu lbr");
    gdb.expect("monitor lbr 1", "No such vCPU");
    gdb.expect("monitor bogus", "No such command");

    let (tick, ticks) = (guest.address_of("tick"), guest.address_of("ticks"));
    let ticks = format!("*(int *){ticks:#x}");
    gdb.run(&format!("hbreak *{tick:#x}\nignore 1 2"));
    gdb.expect("continue", "Breakpoint 1, ");
    assert_eq!((gdb.value("$pc"), gdb.value(&ticks)), (tick, 2));

    gdb.run(&format!("delete\nwatch {ticks}"));
    gdb.expect("continue", "Old value = 2\nNew value = 3");
    gdb.run(&format!("delete\nrwatch {ticks}"));
    gdb.expect("continue", "Value = 3");

    // What no core could hold is refused, and changes nothing.
    let before = gdb.run("info all-registers");
    for change in ["$mxcsr = -1", "$cr0 = 0", "$cs = 0", "$rip = 1ul << 62", "$eflags = 1 << 17"] {
        gdb.expect(&format!("set {change}"), "Could not write");
    }
    gdb.run("maintenance flush register-cache");
    assert_eq!(gdb.run("info all-registers"), before);
    gdb.expect("set *(int *)0xF0000000 = 1", "Cannot access memory");

    // The guest sums its own code before it counts and after, with this breakpoint in it.
    gdb.run(&format!("delete\nbreak *{:#x}", guest.address_of("counted")));
    gdb.expect("continue", "Breakpoint 4, ");
    gdb.run("set $rax = $rax + 5");
    gdb.expect("continue", "exited with code 013");
    running.wait().exits(2 * 5 + 1);
}

#[test]
fn a_stop_keeps_an_interrupt_shadow_and_a_step_ends_a_halt() {
    let (program, guest) = (need!(tool("gdb")), BareMetal::build());
    let (halt, woken) = (guest.address_of("halting"), guest.address_of("woken"));
    let stop_at_halt = || {
        let running = start(guest.vm("wake"), &guest.scratch);
        let mut gdb = Gdb::attach(&program, &guest.scratch);
        gdb.run(&format!("tbreak *{halt:#x}"));
        gdb.expect("continue", "Temporary breakpoint 1, ");
        (running, gdb)
    };

    // Had the interrupt come before the HLT, the guest would sleep after it.
    let (running, mut gdb) = stop_at_halt();
    gdb.run(&format!("break *{woken:#x}"));
    gdb.expect("continue", "Breakpoint 2, ");
    assert_eq!(gdb.value("*(unsigned *)$rsp"), halt + 1);
    drop((running, gdb));

    let (_running, mut gdb) = stop_at_halt();
    gdb.run("stepi");
    assert_eq!(gdb.value("$pc"), halt + 1);
    gdb.expect("info threads", "vCPU 0, halted");
    gdb.run("stepi");
    assert_eq!(gdb.value("$pc"), woken);
}

#[test]
fn a_triple_fault_stops_in_gdb_and_is_reported_with_its_branches() {
    let guest = BareMetal::build();
    let vm = |task| guest.vm(task).args(["--vpmu", "lbr"]);
    let run = vm("recorded-fault").run();
    run.exits(125).stderr_has("its last recorded branches, newest first:");
    let stack = records(&run.stderr());
    let kinds: Vec<_> = stack.iter().map(|record| &*record.kind).collect();
    assert_eq!(kinds, ["indirect jump", "return", "call"], "{run}");
    assert_eq!([stack[0].to, stack[2].to], ["astray", "tick"].map(|name| guest.address_of(name)));
    assert!(!vm("triple-fault").run().exits(125).stderr().contains("branches"));

    let program = need!(tool("gdb"));
    let running = start(vm("recorded-fault"), &guest.scratch);
    let mut gdb = Gdb::attach(&program, &guest.scratch);
    gdb.expect("continue", "received signal SIGSEGV");
    assert_eq!(gdb.value("$pc"), guest.address_of("astray"));
    assert_eq!(records(&gdb.run("monitor lbr")), stack);
    gdb.expect("continue", "exited with code 0175");
    running.wait().exits(125).stderr_has("triple fault on vCPU 0");
}

#[test]
fn the_guest_waits_through_a_stray_client_and_outlives_a_dead_gdb() {
    let (program, guest) = (need!(tool("gdb")), BareMetal::build());
    let mut running = start(guest.vm("count"), &guest.scratch);
    assert_eq!(fs::metadata(guest.scratch.join("gdb")).unwrap().mode() & 0o777, 0o600);
    let mut stray = UnixStream::connect(guest.scratch.join("gdb")).unwrap();
    stray.write_all(b"POST / HTTP/1.1\r\n\r\n$c#63").unwrap();
    let _ = stray.read_to_end(&mut Vec::new());
    running.wait_for("dropped gdb's connection");

    let mut gdb = Gdb::attach(&program, &guest.scratch);
    assert_eq!(gdb.value("$pc"), guest.address_of("_start"));
    let tick = guest.address_of("tick");
    gdb.run(&format!("set breakpoint always-inserted on\nbreak *{tick:#x}"));
    gdb.expect("continue", "Breakpoint 1, ");
    drop(gdb);
    running.wait().exits(1);
}

fn free_address() -> String {
    TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().to_string()
}

#[test]
fn tcp_is_for_loopback_alone() {
    let (program, guest) = (need!(tool("gdb")), BareMetal::build());
    guest.vm("count").args(["--gdb", "0.0.0.0:0"]).run().exits(125).stderr_has("is not loopback");
    let address = free_address();
    let mut running = guest.vm("count").args(["--gdb", &address]).spawn();
    running.wait_for(&format!("waiting for gdb: target remote {address}\n"));
    Gdb::attach_to(&program, &address).expect("detach", "detached");
    running.wait().exits(1);
}

#[test]
fn another_user_is_turned_away() {
    const NOBODY: u32 = 65534;
    let is_root = rustix::process::geteuid().is_root();
    need!(is_root.then_some(()).ok_or(Missing::on_this_host("only root can be another user")));
    let (program, guest, address) = (need!(tool("gdb")), BareMetal::build(), free_address());
    let mut running = guest.vm("count").args(["--gdb", &address]).spawn();
    running.wait_for("target remote");
    let mut gdb = Command::new(program);
    gdb.args(["-batch", "-nx", "-ex", &format!("target remote {address}"), "-ex", "print $pc"]);
    host(gdb.uid(NOBODY).gid(NOBODY).current_dir("/")).stderr_has("No registers");
    running.wait_for("is not a live connection of this user's");
}
