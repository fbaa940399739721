//! The HTTP server's guards and limits.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;

use perfvisor_tests::fleet::{Answer, connect, eventually, send_get};
use perfvisor_tests::{Missing, Scratch};
use rustix::process::{Signal, Uid};

use crate::busy_guest;
use crate::scraping::targets;

#[test]
fn limits_hold_and_stalled_clients_do_not_pause_the_guest() {
    let scratch = Scratch::new();
    let socket = scratch.join("api");
    let vm =
        busy_guest(&scratch).args("--accel soft --api api --profile-hz 10000".split(' ')).spawn();
    let get = |target| Answer::get(connect(&socket), target);
    assert_eq!(get("/healthz").text(), "ok\n");
    assert_eq!(socket.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(get("/metrics").metric("perfvisor_profile_samples_total"), 0.0);

    let long_header = format!("GET /metrics HTTP/1.1\r\nA: {}\r\n\r\n", "a".repeat(20_000));
    for (request, status) in [
        ("GET /debug/pprof/profile?seconds=0 HTTP/1.1\r\n\r\n", 400),
        ("GET /debug/lbr/profile?seconds=301 HTTP/1.1\r\n\r\n", 400),
        ("GET /debug/pprof/profile?seconds=soon HTTP/1.1\r\n\r\n", 400),
        ("GET /debug/pprof/profile?labels=some HTTP/1.1\r\n\r\n", 400),
        ("GET /absent HTTP/1.1\r\n\r\n", 404),
        ("HEAD /metrics HTTP/1.1\r\n\r\n", 200),
        ("DELETE /metrics HTTP/1.1\r\n\r\n", 405),
        ("POST /debug/pprof/symbol HTTP/1.1\r\nContent-Length: 3\r\n\r\n0x1", 200),
        ("POST /debug/pprof/symbol HTTP/1.1\r\nContent-Length: 9999999999\r\n\r\n", 413),
        ("\u{1}\u{2}\r\n\r\n", 400),
        (&long_header, 431),
    ] {
        assert_eq!(Answer::to(connect(&socket), request).status, status, "{request:.60}");
    }

    // One client takes a byte of a profile that overfills its socket. Another never ends its request.
    let mut reader = connect(&socket);
    send_get(&mut reader, "/debug/lbr/profile?seconds=3");
    reader.read_exact(&mut [0]).unwrap();
    let mut writer = connect(&socket);
    writer.write_all(b"GET /metr").unwrap();
    let progress = || get("/metrics").metric("perfvisor_engine_instructions_total");
    let before = progress();
    eventually("the guest to run on", || (progress() > before + 1e8).then_some(()));
    drop(reader);
    assert_eq!(Answer::read(writer).status, 408);

    // Of five profiles at once, one is refused. The end of the run answers the rest.
    let answers = std::thread::scope(|scope| {
        let ask = || scope.spawn(|| get("/debug/pprof/profile?seconds=300"));
        let clients = [(); 5].map(|()| ask());
        eventually("a refusal", || clients.iter().any(|client| client.is_finished()).then_some(()));
        let idle: Vec<_> = (0..100).map(|_| connect(&socket)).collect();
        assert_eq!([get("/healthz").status, get("/metrics").status], [200; 2]);
        drop(idle);
        vm.signal(Signal::TERM);
        clients.map(|client| client.join().unwrap())
    });
    let gzipped = |answer: &&Answer| answer.status == 200 && answer.body.starts_with(b"\x1F\x8B");
    assert_eq!(answers.iter().filter(gzipped).count(), 4, "{answers:?}");
    assert!(answers.iter().any(|answer| answer.status == 429));
    vm.wait();
    assert!(!socket.exists());
}

#[test]
fn tcp_needs_the_token_or_a_local_name() {
    const TOKEN: &str = "0123456789abcdef";
    let scratch = Scratch::new();
    scratch.write("token", format!("{TOKEN}\n"));
    let start = |extra: &[&str]| {
        let known = targets(scratch.path());
        let vm = busy_guest(&scratch).args(["--api", "127.0.0.1:0", "--discovery-dir", "."]);
        let vm = vm.args(extra).spawn();
        let is_new = |target: &String| !known.contains(target);
        (vm, eventually("its entry", || targets(scratch.path()).into_iter().find(is_new)))
    };
    let status = |address: &str, path: &str, header: &str| {
        let request = format!("GET {path} HTTP/1.1\r\n{header}\r\n\r\n");
        Answer::to(TcpStream::connect(address).unwrap(), &request).status
    };

    let (vm, address) = start(&["--api-token-file", "token"]);
    assert_eq!(status(&address, "/healthz", "Host: vm"), 200);
    assert_eq!(status(&address, "/metrics", &format!("Authorization: Bearer {TOKEN}")), 200);
    for wrong in
        ["Host: localhost", "Authorization: Bearer 0123456789abcde", "Authorization: Bearer"]
    {
        for path in
            ["/metrics", "/debug/pprof/profile", "/debug/lbr/profile", "/debug/perf/profile"]
        {
            assert_eq!(status(&address, path, wrong), 401, "{path} with {wrong}");
        }
    }
    vm.signal(Signal::KILL);
    vm.wait();

    let (_vm, address) = start(&[]);
    assert_eq!(targets(scratch.path()), [address.as_str()], "the killed VM's entry has gone");
    assert_eq!(status(&address, "/metrics", "Host: localhost:1"), 200);
    assert_eq!(status(&address, "/metrics", "Host: site.invalid"), 403);
    assert_eq!(status(&address, "/debug/pprof/profile?seconds=1", "Host: localhost"), 200);

    let as_somebody_else = || {
        let is_allowed = rustix::thread::set_thread_uid(Uid::from_raw(54321)).is_ok();
        let paths = [
            "/healthz",
            "/metrics",
            "/debug/pprof/profile",
            "/debug/lbr/profile",
            "/debug/perf/profile",
        ];
        is_allowed.then(|| paths.map(|path| status(&address, path, "Host: localhost")))
    };
    match std::thread::scope(|scope| scope.spawn(as_somebody_else).join().unwrap()) {
        Some(statuses) => assert_eq!(statuses, [200, 200, 403, 403, 403]),
        None => Missing::on_this_host("only root can connect as another user").skip(),
    }
}
