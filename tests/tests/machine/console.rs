//! The serial console on pipes, files and terminals, and the signals that end a run.

use std::io::Read;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use perfvisor_tests::{Terminal, need, perfvisor, tool};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::BareMetal;

/// The timeout only ends a run that a failed test has left behind.
fn launch(guest: &BareMetal, task: &str, wrapper: &[&Path]) -> Command {
    let mut words = wrapper.iter().copied().chain([perfvisor()]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words).args(guest.arguments(task)).args(["--timeout", "120"]);
    command
}

#[track_caller]
fn assert_dies_of(mut child: Child, signal: Signal) {
    assert_eq!(child.wait().unwrap().signal(), Some(signal.as_raw()));
}

#[test]
fn piped_input_and_output_pass_byte_for_byte() {
    let input: Vec<u8> = (0..=255).filter(|&byte| byte != 4).cycle().take(20_000).collect();
    let echoed = input.iter().flat_map(|&byte| [b'[', byte, b']']);
    let expected: Vec<u8> = b"ready\n".iter().copied().chain(echoed).collect();
    let run = BareMetal::build().vm("echo").stdin([&input[..], &[4]].concat()).run();
    assert!(run.exits(1).stdout_bytes() == expected, "{run}");
}

#[test]
fn a_console_file_takes_the_place_of_stdout() {
    let guest = BareMetal::build();
    let log = guest.scratch.write("log", "an earlier and longer run");
    let run = guest.vm("power-off").arg("--console").arg(log).run();
    assert_eq!((&*run.success().stdout(), &*guest.scratch.read("log")), ("", "ready\n"));

    let full = guest.vm("power-off").args(["--console", "/dev/full"]).run();
    full.exits(125).stderr_has("cannot write the guest's console: No space left");
}

#[test]
fn a_reader_that_stalls_or_leaves_does_not_hang_the_run() {
    let guest = BareMetal::build();
    let flood = |timeout| {
        let mut command = launch(&guest, "flood", &[]);
        command.args(["--timeout", timeout]).stdin(Stdio::null()).stderr(Stdio::null());
        command.stdout(Stdio::piped()).spawn().unwrap()
    };
    assert_eq!(flood("1").wait().unwrap().code(), Some(124));

    let mut child = flood("120");
    child.stdout.take().unwrap().read_exact(&mut [0; 100]).unwrap();
    assert_dies_of(child, Signal::PIPE);
}

#[test]
fn ctrl_c_ends_the_vm_and_restores_the_terminal() {
    let setsid = need!(tool("setsid"));
    let guest = BareMetal::build();
    // As a controlling terminal, which sends a signal, and as any other, which does not.
    for wrapper in [&[&*setsid, Path::new("--ctty")][..], &[]] {
        let mut terminal = Terminal::open();
        let before = terminal.settings();
        let child = terminal.spawn(&mut launch(&guest, "echo", wrapper));
        terminal.expect("ready\r\n");
        assert_ne!(terminal.settings(), before);

        // No Enter is needed, and Ctrl-Z and Ctrl-\ are the guest's.
        terminal.type_in("a\x1a\x1c");
        terminal.expect("ready\r\n[a][\x1a][\x1c]");
        terminal.type_in("\x03");
        assert_dies_of(child, Signal::INT);
        assert_eq!(terminal.settings(), before);
        terminal.expect("[\x1c]\r\n");
    }
}

#[test]
fn every_other_ending_restores_the_terminal_too() {
    let guest = BareMetal::build();
    let terminal = Terminal::open();
    let before = terminal.settings();
    for (task, timeout, status) in
        [("power-off", "120", 0), ("spin", "0.1", 124), ("triple-fault", "120", 125)]
    {
        let mut child = terminal.spawn(launch(&guest, task, &[]).args(["--timeout", timeout]));
        assert_eq!(child.wait().unwrap().code(), Some(status));
        assert_eq!(terminal.settings(), before, "after {task}");
    }
    for signal in [Signal::TERM, Signal::INT] {
        let mut terminal = Terminal::open();
        let child = terminal.spawn(&mut launch(&guest, "spin", &[]));
        terminal.expect("ready");
        kill_process(Pid::from_child(&child), signal).unwrap();
        assert_dies_of(child, signal);
        assert_eq!(terminal.settings(), before, "after {signal:?}");
    }
}

#[test]
fn a_background_job_leaves_the_terminal_alone() {
    // `timeout` runs its command in a process group of its own, which is not in the foreground.
    let (setsid, timeout) = (need!(tool("setsid")), need!(tool("timeout")));
    let guest = BareMetal::build();
    let shell = ["--ctty", "sh", "-c", "\"$@\"; exit", "sh"].map(Path::new);
    let wrapper = [&[&*setsid][..], &shell, &[&timeout, Path::new("60")]].concat();
    let terminal = Terminal::open();
    let mut child = terminal.spawn(&mut launch(&guest, "power-off", &wrapper));
    assert_eq!(child.wait().unwrap().code(), Some(0));
}
