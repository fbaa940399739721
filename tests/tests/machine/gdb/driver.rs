//! Types commands at gdb, and checks a branch stack against gdb's own view of the guest.

use std::io::{self, BufRead, BufReader, PipeReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use perfvisor_tests::{Running, Scratch, Vm};

const DONE: &str = "@done@";

/// Starts `vm` with a stub on the socket `gdb` in `scratch`. The timeout frees a gdb that waits.
pub fn start(vm: Vm, scratch: &Scratch) -> Running {
    let mut running = vm.arg("--gdb").arg(scratch.join("gdb")).args(["--timeout", "240"]).spawn();
    running.wait_for("target remote");
    running
}

pub struct Gdb {
    process: Child,
    output: BufReader<PipeReader>,
}

/// A line of `monitor lbr`.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub from: u64,
    pub to: u64,
    pub kind: String,
}

pub fn hex(text: &str) -> u64 {
    let digits = text.trim().trim_start_matches("0x").trim_end_matches(':');
    u64::from_str_radix(digits, 16).unwrap_or_else(|_| panic!("{text:?} is no number"))
}

pub fn records(text: &str) -> Vec<Record> {
    let record = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, from, "->", to, ref kind @ ..] => {
            Some(Record { from: hex(from), to: hex(to), kind: kind.join(" ") })
        }
        _ => None,
    };
    text.lines().filter_map(record).collect()
}

impl Gdb {
    pub fn attach(program: &Path, scratch: &Scratch) -> Self {
        Self::attach_to(program, &scratch.join("gdb").display().to_string())
    }

    pub fn attach_to(program: &Path, target: &str) -> Self {
        let (output, writer) = io::pipe().unwrap();
        let mut command = Command::new(program);
        command.args(["-q", "-nx", "-iex", "set prompt", "-iex", "set remotetimeout 120"]);
        command.args(["-iex", "set confirm off", "-iex", "set disassembly-flavor intel"]);
        command.args(["-iex", "set width 0", "-iex", "set height 0"]);
        command.stdin(Stdio::piped()).stdout(writer.try_clone().unwrap()).stderr(writer);
        let mut gdb = Self { process: command.spawn().unwrap(), output: BufReader::new(output) };
        gdb.expect(&format!("target remote {target}"), " in ?? ()");
        gdb
    }

    #[track_caller]
    fn read_until(&mut self, end: &str) -> String {
        let mut text = String::new();
        while !text.contains(end) {
            assert_ne!(self.output.read_line(&mut text).unwrap(), 0, "gdb has ended:\n{text}");
        }
        text
    }

    /// What `command` prints.
    #[track_caller]
    pub fn run(&mut self, command: &str) -> String {
        writeln!(self.process.stdin.as_ref().unwrap(), "{command}\necho {DONE}\\n").unwrap();
        self.read_until(DONE).replace(DONE, "").trim().into()
    }

    #[track_caller]
    pub fn expect(&mut self, command: &str, text: &str) -> String {
        let output = self.run(command);
        assert!(output.contains(text), "`{command}` did not print {text:?}, but:\n{output}");
        output
    }

    #[track_caller]
    pub fn value(&mut self, expression: &str) -> u64 {
        hex(&self.run(&format!("printf \"%lx\", {expression}")))
    }

    /// Lets the guest run for a moment, and does what Ctrl-C does.
    #[track_caller]
    pub fn run_and_interrupt(&mut self) {
        writeln!(self.process.stdin.as_ref().unwrap(), "continue &\nshell sleep 0.05\ninterrupt")
            .unwrap();
        self.read_until("received signal SIGINT");
        self.run("echo");
    }

    /// The mnemonic and operand of the instruction at `address`, and the next one's address.
    #[track_caller]
    fn instruction(&mut self, address: u64) -> (String, String, u64) {
        let listing = self.run(&format!("x/2i {address:#x}")).replace("=>", "");
        let (first, second) = listing.split_once('\n').expect("two instructions");
        let is_prefix = |word: &&str| ["cs", "ds", "notrack", "bnd", "repz"].contains(word);
        let mut words = first.split_whitespace().skip(1).skip_while(is_prefix).map(String::from);
        let next = hex(second.split_whitespace().next().unwrap());
        (words.next().unwrap(), words.next().unwrap_or_default(), next)
    }

    /// Disassembles the way from the oldest of `stack` to the present RIP. Each record must be the
    /// branch that it says, and no other instruction on the way can be one that always branches.
    /// An interrupt may leave from anywhere.
    #[track_caller]
    pub fn assert_true(&mut self, stack: &[Record]) {
        assert!(stack.iter().filter(|record| record.kind == "other").count() < stack.len() / 2);
        let mut end = self.value("$pc");
        for record in stack {
            let mut at = record.to;
            while at != end {
                let (mnemonic, _, next) = self.instruction(at);
                let is_straight = !["jmp", "call", "ret", "iretq"].contains(&&*mnemonic);
                assert!(
                    is_straight && at < end,
                    "no way from {record:x?} to {end:#x}: {stack:#x?}"
                );
                at = next;
            }
            let (mnemonic, operand, _) = self.instruction(record.from);
            let is_direct = operand == format!("{:#x}", record.to);
            let fits = match &*record.kind {
                "conditional" => mnemonic.starts_with('j') && mnemonic != "jmp" && is_direct,
                "jump" => mnemonic == "jmp" && is_direct,
                "call" => mnemonic == "call" && is_direct,
                "indirect jump" => mnemonic == "jmp" && !operand.starts_with("0x"),
                "indirect call" => mnemonic == "call" && !operand.starts_with("0x"),
                "return" => mnemonic == "ret",
                kind => kind == "other",
            };
            assert!(fits, "{record:x?} is at `{mnemonic} {operand}`");
            end = record.from;
        }
    }

    /// Steps until `count` branches have been taken, and returns them, newest first.
    #[track_caller]
    pub fn step_through_branches(&mut self, count: usize) -> Vec<(u64, u64)> {
        let (mut taken, mut at) = (Vec::new(), self.value("$pc"));
        while taken.len() < count {
            let (.., next) = self.instruction(at);
            self.run("stepi");
            let from = std::mem::replace(&mut at, self.value("$pc"));
            assert_ne!(at, from, "the step went nowhere");
            if at != next {
                taken.insert(0, (from, at));
            }
        }
        taken
    }
}

impl Drop for Gdb {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
