//! `perfvisor ctl exec`.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use perfvisor_tests::fleet::{connect, eventually};
use perfvisor_tests::perf::{PerfData, Program};
use perfvisor_tests::{Kernel, Scratch, Series, Terminal, Vm, need, perfvisor, tool};
use rustix::process::Signal;

use crate::site::Site;

const EXEC: [&str; 4] = ["ctl", "--api", "vm.sock", "exec"];

fn exec(scratch: &Scratch) -> Vm {
    Vm::new().dir(scratch.path()).args(EXEC)
}

/// The steps of docs/command.md.
#[test]
fn perf_attaches_to_a_server_that_is_under_load() {
    need!(tool("perf"));
    let site = need!(Site::start(&["--vpmu", "lbr", "--api", "vm.sock"]));
    let attach = "exec perf record -N -e cycles:u -c 20011 -j any,u,save_type -o nginx.data \
        -p $(cat nginx.pid) -- sh -c 'echo attached; exec sleep 600'";
    let mut perf = exec(&site.scratch).shell(attach).spawn();
    perf.wait_for("attached");
    for _ in 0..300 {
        assert_eq!(site.get("/hello").unwrap(), "hello");
    }
    perf.signal(Signal::INT);
    perf.wait().stderr_has("Captured and wrote");

    let data = PerfData::read(site.scratch.join("nginx.data")).unwrap();
    let checked = Program::load(site.scratch.join("nginx")).unwrap().check_branches(&data).unwrap();
    println!("{} samples, median depth {}, {checked:?}", data.samples.len(), data.median_depth());
    assert!(checked.runs > 500 && checked.types.len() == 6, "{checked:?}");

    // The command that ends the server still gets to say so.
    let stop = exec(&site.scratch).shell("kill $(cat nginx.pid); sleep 0.2; echo stopped").run();
    assert_eq!(stop.success().stdout(), "stopped\n");
    site.vm.wait().success();
}

#[test]
fn a_second_command_has_its_streams_terminal_signals_and_status() {
    let (kernel, setsid) = (need!(Kernel::find(Series::V6_1)), need!(tool("setsid")));
    let scratch = Scratch::new();
    let vm =
        Vm::linux(&kernel).dir(scratch.path()).args(["--api", "vm.sock"]).env("OWNER", "first");
    let vm = vm.command(["sleep", "600"]).spawn();
    connect(&scratch.join("vm.sock"));

    // This one comes while the guest boots.
    let bytes: Vec<u8> = (0..1_000_000u32).map(|index| (index % 251) as u8).collect();
    let run = exec(&scratch).stdin(bytes.clone()).shell("cat; echo $OWNER $PWD >&2; exit 7").run();
    assert!(run.exits(7).stdout_bytes() == bytes);
    assert_eq!(run.stderr(), format!("first {}\n", scratch.path().display()));
    exec(&scratch).arg("absent").run().exits(127).stderr_has("cannot run \"absent\"");

    let waiting = |traps: &str| {
        let mut run =
            exec(&scratch).shell(&format!("{traps}; echo ready; sleep 600 & wait")).spawn();
        run.wait_for("ready");
        run
    };
    let signalled = waiting("trap 'kill $!; exit 9' TERM");
    signalled.signal(Signal::TERM);
    signalled.wait().exits(9);
    drop(waiting("trap 'touch hung-up' HUP"));
    eventually("the hang-up", || scratch.join("hung-up").exists().then_some(()));

    let mut terminal = Terminal::open();
    terminal.resize(30, 100);
    let (before, mut command) = (terminal.settings(), Command::new(setsid));
    command.arg("--ctty").arg(perfvisor()).args(EXEC).current_dir(scratch.path());
    let mut client = terminal.spawn(command.args(["sh", "-c", "stty size; exec cat"]));
    terminal.expect("30 100\r\n");
    terminal.type_in("\x03");
    assert_eq!(client.wait().unwrap().code(), Some(130), "{:?}", terminal.screen());
    assert_eq!(terminal.settings(), before);

    let outliving = waiting("trap 'echo finished; exit 0' TERM");
    vm.signal(Signal::TERM);
    outliving.wait().success().stdout_has("finished");
    assert_eq!(vm.wait().status().signal(), Some(Signal::TERM.as_raw()));
}

#[test]
fn it_needs_the_socket_or_the_token_and_a_guest_with_a_command() {
    let scratch = Scratch::new();
    scratch.write("token", "0123456789abcdef\n");
    let token = ["--api-token-file", "token"];
    for (server, client, message) in [
        (&[][..], &[][..], "does not control the VM"),
        (&token, &[], "wants its token"),
        (&token, &token, "only a guest that runs a COMMAND"),
    ] {
        let vm = Vm::new().dir(scratch.path()).args([
            "--cmdline",
            "mode=time rounds=1000000000000",
            "--api",
            "127.0.0.1:0",
        ]);
        let mut vm = vm.args(server).spawn();
        let address = vm.wait_for_line("the API is at http://");
        let ctl = Vm::new().dir(scratch.path()).args(["ctl", "--api", &address]).args(client);
        ctl.args(["exec", "true"]).run().exits(125).stderr_has(message);
    }
}
