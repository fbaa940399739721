//! The seccomp filters of the real binary, met by a library that is preloaded into it.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use perfvisor_tests::fleet::eventually;
use perfvisor_tests::{Kernel, Running, Series, Terminal, Vm, kvm, need, perfvisor};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process};

use crate::support::BareMetal;

struct Thread {
    id: Pid,
    name: String,
    is_confined: bool,
}

fn threads(process: u32) -> Vec<Thread> {
    let tasks = fs::read_dir(format!("/proc/{process}/task")).unwrap();
    let thread = |task: fs::DirEntry| {
        let status = fs::read_to_string(task.path().join("status")).ok()?;
        let field = |name| Some(status.lines().find_map(|line| line.strip_prefix(name))?.trim());
        Some(Thread {
            id: Pid::from_raw(field("Pid:")?.parse().ok()?)?,
            name: field("Name:")?.into(),
            is_confined: filters(&status) > own_filters(),
        })
    };
    tasks.flatten().filter_map(thread).collect()
}

fn filters(status: &str) -> u32 {
    let count = status.lines().find_map(|line| line.strip_prefix("Seccomp_filters:"));
    count.expect("Linux 5.9 or later").trim().parse().unwrap()
}

/// A container may have given the tests a filter of its own.
fn own_filters() -> u32 {
    filters(&fs::read_to_string("/proc/self/status").unwrap())
}

/// Linux gives a signal that is sent to a thread's id to that thread, if it can take it.
fn intrude(process: u32, thread: &str) {
    let found = threads(process).into_iter().find(|found| found.name == thread);
    kill_process(found.expect("the thread exists").id, Signal::USR1).unwrap();
}

struct Target {
    guest: BareMetal,
    intruder: PathBuf,
}

impl Target {
    fn build() -> Self {
        let guest = BareMetal::build();
        Self { intruder: guest.scratch.compile("intruder.c", &["-shared", "-fPIC"]), guest }
    }

    #[track_caller]
    fn attempt(&self, arguments: &[&str], thread: &str, task: &str) -> Running {
        let vm = self.guest.vm("halt").args(arguments).dir(self.guest.scratch.path());
        let mut running = vm.env("LD_PRELOAD", &self.intruder).env("INTRUDER", task).spawn();
        running.wait_for("ready\n");
        intrude(running.id(), thread);
        running
    }

    #[track_caller]
    fn assert_stopped(&self, arguments: &[&str], thread: &str, task: &str, call: &str) {
        let run = self.attempt(arguments, thread, task).wait();
        run.exits(125).stderr_has("the sandbox stopped system call");
        run.stderr_has(&format!(", {call}(")).stderr_has(&format!("on thread {thread};"));
        assert!(!run.stderr().contains("intruder:"), "{run}");
    }
}

fn outcome(errno: Errno) -> String {
    format!("intruder: errno {}\n", errno.raw_os_error())
}

#[test]
fn a_forbidden_call_ends_the_run_and_is_named() {
    let target = Target::build();
    for call in ["socket", "execve", "clone", "tgkill", "mmap", "mprotect"] {
        target.assert_stopped(&[], "vcpu0", call, call);
    }
    target.assert_stopped(&[], "vcpu0", "type", "ioctl");
    target.assert_stopped(&[], "vcpu0", "kvm-run", "ioctl");
    for thread in ["vcpu0", "console", "perfvisor"] {
        target.assert_stopped(&[], thread, "write-file", "openat");
    }
    // The API starts threads, but no processes. The profiler reads files, but writes none.
    target.assert_stopped(&["--api", "./api"], "api", "clone", "clone");
    target.assert_stopped(&["--api", "./api"], "api", "socket", "socket");
    target.assert_stopped(&["--api", "./api"], "profile", "write-file", "openat");
}

#[test]
fn a_kvm_vcpu_may_run_but_not_remap_memory() {
    need!(kvm());
    let (target, kvm) = (Target::build(), ["--accel", "kvm"]);
    target.attempt(&kvm, "vcpu0", "kvm-run").wait_for(&outcome(Errno::BADF));
    target.assert_stopped(&kvm, "vcpu0", "kvm-memory", "ioctl");
}

#[test]
fn the_c_librarys_look_at_a_file_only_fails() {
    let target = Target::build();
    target.attempt(&[], "vcpu0", "read-file").wait_for(&outcome(Errno::NOSYS));
}

#[test]
fn log_and_off_let_the_call_through() {
    let target = Target::build();
    for (mode, is_confined) in [("log", true), ("off", false)] {
        let mut running = target.attempt(&["--seccomp", mode], "vcpu0", "socket");
        running.wait_for("intruder: errno 0\n");
        let threads = threads(running.id());
        assert!(threads.iter().all(|thread| thread.is_confined == is_confined), "{mode}");
    }
}

#[test]
fn the_terminal_is_restored_after_a_forbidden_call() {
    let (target, mut terminal) = (Target::build(), Terminal::open());
    let before = terminal.settings();
    let mut command = Command::new(perfvisor());
    command.args(target.guest.arguments("halt")).args(["--timeout", "120"]);
    let mut child =
        terminal.spawn(command.env("LD_PRELOAD", &target.intruder).env("INTRUDER", "socket"));
    terminal.expect("ready");
    assert_ne!(terminal.settings(), before);
    intrude(child.id(), "keyboard");
    assert_eq!(child.wait().unwrap().code(), Some(125));
    terminal.expect("on thread keyboard;");
    assert_eq!(terminal.settings(), before);
}

#[test]
fn every_thread_is_confined_before_the_guest_prints() {
    let kernel = need!(Kernel::find(Series::V6_12));
    let scratch = perfvisor_tests::Scratch::new();
    let vm = Vm::linux(&kernel).args(["--accel", "soft", "--cpus", "2", "--api", "./api"]);
    let mut running = vm.dir(scratch.path()).command(["sleep", "600"]).spawn();
    running.wait_for("Linux version");
    let _client = perfvisor_tests::fleet::connect(&scratch.join("api"));
    let threads = eventually("the API has a client", || {
        Some(threads(running.id())).filter(|all| all.iter().any(|it| it.name == "api-client"))
    });
    assert!(threads.len() >= 10);
    for Thread { name, is_confined, .. } in threads {
        assert!(is_confined, "{name} has no filter");
    }
}
