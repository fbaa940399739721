//! `--publish` and `--forward`.

use std::io::{self, ErrorKind};
use std::net::TcpListener;
use std::thread;
use std::time::{Duration, Instant};

use perfvisor_tests::{Kernel, Scratch, Series, Vm, need, tool};

use crate::site::{CROWD, Site, send_pattern};

#[test]
fn crowds_and_bulk_get_past_peers_that_have_stalled() {
    let site = need!(Site::start(&[]));
    let _deaf_client = site.send_head("/endless", 0).unwrap();
    let to_deaf_server = site.send_head("/deaf", 1 << 40).unwrap();
    to_deaf_server.set_write_timeout(Some(Duration::from_secs(1))).unwrap();
    let stall = send_pattern(&to_deaf_server, 1 << 30).unwrap_err();
    assert_eq!(stall.kind(), ErrorKind::WouldBlock);

    thread::scope(|scope| {
        for (number, site) in (0..CROWD).map(|number| (number.to_string(), &site)) {
            scope.spawn(move || assert_eq!(site.get(&format!("/meet/{number}")).unwrap(), number));
        }
    });
    site.exchange(8 << 20);
}

#[test]
#[ignore = "moves four gigabytes: run `cargo xtask bulk`"]
fn a_gigabyte_arrives_intact_each_way_through_each_kind_of_port() {
    let (site, start) = (need!(Site::start(&[])), Instant::now());
    site.exchange(1 << 30);
    println!("it took {:.1?}", start.elapsed());
}

#[test]
fn what_a_command_sends_as_it_ends_arrives() {
    let (kernel, bash) = (need!(Kernel::find(Series::V6_1)), need!(tool("bash")));
    let (scratch, server) = (Scratch::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let port = server.local_addr().unwrap().port();
    // The host's own number for the port leads nowhere.
    let script = format!("! echo >/dev/tcp/127.0.0.1/{port} && seq 200000 >/dev/tcp/127.0.0.1/7");
    let vm = Vm::linux(&kernel).dir(scratch.path()).args(["--forward", &format!("7:{port}")]);
    let received = thread::spawn(move || io::read_to_string(server.accept()?.0));
    vm.command([bash.to_str().unwrap(), "-c", &script]).run().success().stderr_has("refused");
    let sent: String = (1..=200_000).map(|number| format!("{number}\n")).collect();
    assert!(received.join().unwrap().unwrap() == sent);
}

#[test]
fn bad_ports_are_refused_before_the_boot() {
    let (scratch, owner) = (Scratch::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let taken = owner.local_addr().unwrap();
    for (arguments, message) in [
        (
            format!("--publish {}:80", taken.port()),
            format!("cannot listen on {taken}; give --publish"),
        ),
        ("--publish 80".into(), "expected [ADDR:]HOSTPORT:GUESTPORT".into()),
        ("--forward 80:localhost:80".into(), "expected GUESTPORT:HOSTPORT".into()),
        ("--forward 80:1 --forward 80:2".into(), "port 80 twice".into()),
    ] {
        let vm =
            Vm::new().dir(scratch.path()).args(["--kernel", "absent"]).args(arguments.split(' '));
        vm.command(["true"]).run().exits(125).stderr_has(&message);
    }
}
