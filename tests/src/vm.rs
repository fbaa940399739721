//! Runs `perfvisor`, or a host program, with a time limit.

use std::ffi::{OsStr, OsString};
use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::ops::Deref;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::{Kernel, Missing, Output, perfvisor, tool};

/// A limit that only a hang reaches, even on a loaded machine.
const DEFAULT_LIMIT: Duration = Duration::from_secs(600);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// One invocation of `perfvisor`.
pub struct Vm {
    process: Command,
    guest_command: Vec<OsString>,
    steps: Vec<(String, String)>,
    stdin: Option<Vec<u8>>,
    limit: Duration,
    /// Holds the console log and the results of the steps.
    files: TempDir,
}

/// Where the guest's leavings are kept among those, and not with the developer's own.
const STATE: &str = "state";

impl Vm {
    /// `perfvisor` with no arguments yet, and with `/dev/null` as its input.
    pub fn new() -> Self {
        Self::with_process(Command::new(perfvisor()))
    }

    /// Like [`Vm::new`], for a caller that starts the binary its own way, as another user say.
    pub fn with_process(mut process: Command) -> Self {
        let files = TempDir::with_prefix("perfvisor-vm-").expect("a temporary folder");
        process.env("XDG_STATE_HOME", files.path().join(STATE));
        // Cargo has pointed this at folders that may be private, and a guest would search them.
        process.env_remove("LD_LIBRARY_PATH");
        Self {
            process,
            guest_command: Vec::new(),
            steps: Vec::new(),
            stdin: None,
            limit: DEFAULT_LIMIT,
            files,
        }
    }

    /// `perfvisor` under strace, whose `options` can make its system calls fail or stall.
    pub fn traced(options: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<Self, Missing> {
        let strace = tool("strace")?;
        if !host(Command::new(&strace).arg("true")).status().success() {
            return Err(Missing::on_this_host("strace may not trace here"));
        }
        let vm = Self::with_process(Command::new(strace));
        Ok(vm.args(["-f", "-qq", "--seccomp-bpf", "--signal=none"]).args(options).arg(perfvisor()))
    }

    /// `perfvisor --kernel KERNEL`, with the serial console kept for [`Output::console`].
    ///
    /// The machine is the same on every host, unless later arguments say otherwise: the one that a
    /// kernel with no COMMAND gets.
    pub fn linux(kernel: &Kernel) -> Self {
        let vm = Self::new().args(["--cpus", "1", "--memory", "512M"]);
        let console = vm.files.path().join("console");
        vm.arg("--kernel").arg(kernel.image()).arg("--console").arg(console)
    }

    /// Adds an argument for `perfvisor` itself.
    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.process.arg(argument);
        self
    }

    /// Adds arguments for `perfvisor` itself.
    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.process.args(arguments);
        self
    }

    /// Sets the current directory, which the guest may write to.
    pub fn dir(mut self, directory: impl AsRef<Path>) -> Self {
        self.process.current_dir(directory);
        self
    }

    /// Sets an environment variable.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.process.env(name, value);
        self
    }

    /// Feeds these bytes to standard input, then closes it.
    pub fn stdin(mut self, bytes: impl Into<Vec<u8>>) -> Self {
        self.stdin = Some(bytes.into());
        self
    }

    /// Changes the time after which the process is killed and the test fails.
    pub fn limit(mut self, limit: Duration) -> Self {
        self.limit = limit;
        self
    }

    /// Sets what follows `--`.
    pub fn command(mut self, words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.guest_command = words.into_iter().map(|word| word.as_ref().to_owned()).collect();
        self
    }

    /// Runs `script` in the guest with `sh -c`.
    pub fn shell(self, script: &str) -> Self {
        self.command(["sh", "-c", script])
    }

    /// Adds a shell script whose output and status are kept apart, for [`Run::step`]. The steps
    /// run in order in one boot, each under `set -e`, whether or not the earlier ones failed.
    pub fn step(mut self, name: &str, script: &str) -> Self {
        self.steps.push((name.to_owned(), script.to_owned()));
        self
    }

    /// Runs to the end.
    #[track_caller]
    pub fn run(self) -> Run {
        self.spawn().wait()
    }

    /// Starts the process and returns at once.
    #[track_caller]
    pub fn spawn(mut self) -> Running {
        if !self.steps.is_empty() {
            assert!(self.guest_command.is_empty(), "a VM has steps or a command, not both");
            let script = self.write_steps();
            self.process.arg("--share").arg(self.files.path());
            self.guest_command = vec!["sh".into(), script.into()];
        }
        if !self.guest_command.is_empty() {
            self.process.arg("--").args(&self.guest_command);
        }
        let process = Process::start(&mut self.process, self.stdin, self.limit);
        Running { process, steps: self.steps, files: self.files }
    }

    fn write_steps(&self) -> PathBuf {
        let mut text = String::new();
        for (index, (_, script)) in self.steps.iter().enumerate() {
            let stem = self.files.path().join(index.to_string());
            let stem = stem.display();
            let _ = writeln!(text, "(set -e\n{script}\n) >'{stem}.out' 2>'{stem}.err'");
            let _ = writeln!(text, "echo $? >'{stem}.status'");
        }
        let path = self.files.path().join("steps.sh");
        fs::write(&path, text).expect("the script is written");
        path
    }
}

impl Default for Vm {
    fn default() -> Self {
        Self::new()
    }
}

/// A VM that has started. Dropping it kills the process.
pub struct Running {
    process: Process,
    steps: Vec<(String, String)>,
    files: TempDir,
}

impl Running {
    /// The process id.
    pub fn id(&self) -> u32 {
        self.process.child.id()
    }

    /// Sends a signal to the process.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process.child), signal).expect("the process exists");
    }

    /// Waits until `text` has appeared on standard output, standard error or the console.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) {
        loop {
            let ended = self.process.has_ended() || self.process.is_overdue();
            let console = read_console(&self.files);
            if console.contains(text) || self.process.has_printed(text) {
                return;
            }
            if ended {
                let _ = self.process.child.kill();
                panic!("never saw {text:?}\n{}", self.process.collect(console));
            }
            thread::sleep(10 * POLL_INTERVAL);
        }
    }

    /// Waits for a line of standard error that has `text` in it, and returns the rest of the line.
    #[track_caller]
    pub fn wait_for_line(&mut self, text: &str) -> String {
        self.wait_for(text);
        crate::fleet::eventually("the end of the line", || {
            let stderr = String::from_utf8_lossy(&self.process.stderr.bytes()).into_owned();
            Some(stderr.split_once(text)?.1.split_once('\n')?.0.to_owned())
        })
    }

    /// Whether the process has ended.
    pub fn has_ended(&mut self) -> bool {
        self.process.has_ended()
    }

    /// Waits for the end.
    #[track_caller]
    pub fn wait(mut self) -> Run {
        let output = self.process.finish(|| read_console(&self.files));
        Run { output, steps: self.steps, files: self.files }
    }
}

fn read_console(files: &TempDir) -> String {
    let bytes = fs::read(files.path().join("console")).unwrap_or_default();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// A VM that has ended. It dereferences to the [`Output`] of `perfvisor` itself.
pub struct Run {
    output: Output,
    steps: Vec<(String, String)>,
    files: TempDir,
}

impl Run {
    /// The result of the step called `name`.
    #[track_caller]
    pub fn step(&self, name: &str) -> Output {
        let index = self.steps.iter().position(|(step, _)| step == name).expect("a known step");
        let read = |extension: &str| {
            fs::read(self.files.path().join(format!("{index}.{extension}"))).unwrap_or_default()
        };
        let stderr = read("err");
        let Ok(code) = String::from_utf8_lossy(&read("status")).trim().parse::<i32>() else {
            let stderr = String::from_utf8_lossy(&stderr);
            panic!("step {name:?} did not finish\n{}--- the step's stderr\n{stderr}", self.output);
        };
        Output {
            command: self.steps[index].1.clone(),
            status: ExitStatus::from_raw(code << 8),
            stdout: read("out"),
            stderr,
            console: self.output.console.clone(),
            elapsed: self.output.elapsed,
        }
    }
}

impl Deref for Run {
    type Target = Output;

    fn deref(&self) -> &Output {
        &self.output
    }
}

impl std::fmt::Display for Run {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.output.fmt(formatter)
    }
}

/// Runs a program on the host, with no input and the default time limit.
#[track_caller]
pub fn host(command: &mut Command) -> Output {
    Process::start(command, None, DEFAULT_LIMIT).finish(String::new)
}

struct Process {
    command: String,
    child: Child,
    stdout: Capture,
    stderr: Capture,
    started: Instant,
    limit: Duration,
}

impl Process {
    #[track_caller]
    fn start(command: &mut Command, input: Option<Vec<u8>>, limit: Duration) -> Self {
        command.stdin(if input.is_some() { Stdio::piped() } else { Stdio::null() });
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let started = Instant::now();
        let mut child = match command.spawn() {
            Ok(child) => child,
            Err(error) => panic!("cannot start {command:?}: {error}"),
        };
        if let Some((mut pipe, bytes)) = child.stdin.take().zip(input) {
            // The process is free to end without reading everything.
            thread::spawn(move || pipe.write_all(&bytes));
        }
        let stdout = Capture::start(child.stdout.take().expect("stdout is piped"));
        let stderr = Capture::start(child.stderr.take().expect("stderr is piped"));
        Self { command: format!("{command:?}"), child, stdout, stderr, started, limit }
    }

    fn has_ended(&mut self) -> bool {
        self.child.try_wait().expect("the child is ours").is_some()
            && self.stdout.is_complete()
            && self.stderr.is_complete()
    }

    fn is_overdue(&self) -> bool {
        self.started.elapsed() > self.limit
    }

    fn has_printed(&self, text: &str) -> bool {
        [&self.stdout, &self.stderr]
            .iter()
            .any(|stream| String::from_utf8_lossy(&stream.bytes()).contains(text))
    }

    #[track_caller]
    fn finish(&mut self, console: impl Fn() -> String) -> Output {
        while !self.has_ended() {
            if self.is_overdue() {
                let _ = self.child.kill();
                let output = self.collect(console());
                panic!("still running after {:?}\n{output}", self.limit);
            }
            thread::sleep(POLL_INTERVAL);
        }
        self.collect(console())
    }

    fn collect(&mut self, console: String) -> Output {
        Output {
            command: self.command.clone(),
            status: self.child.wait().expect("the child is ours"),
            elapsed: self.started.elapsed(),
            stdout: self.stdout.bytes(),
            stderr: self.stderr.bytes(),
            console,
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Drains a pipe in the background, so that what has arrived so far can be looked at.
struct Capture {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: JoinHandle<()>,
}

impl Capture {
    fn start(pipe: impl Into<std::os::fd::OwnedFd>) -> Self {
        let mut pipe = File::from(pipe.into());
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let sink = Arc::clone(&bytes);
        let reader = thread::spawn(move || {
            let mut chunk = vec![0; 1 << 16];
            while let Ok(length @ 1..) = pipe.read(&mut chunk) {
                sink.lock().unwrap().extend_from_slice(&chunk[..length]);
            }
        });
        Self { bytes, reader }
    }

    fn is_complete(&self) -> bool {
        self.reader.is_finished()
    }

    fn bytes(&self) -> Vec<u8> {
        self.bytes.lock().unwrap().clone()
    }
}
