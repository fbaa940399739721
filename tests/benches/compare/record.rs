//! `perfvisor record` against `llvm-bolt -instrument`: the time that each takes, how alike their edge
//! counts are, and how good a program BOLT makes from each.

use std::collections::HashMap;
use std::process::Command;
use std::time::Duration;

use perfvisor_tests::perf::stat_count;
use perfvisor_tests::{Kernel, Missing, Output, Scratch, Series, Vm, host, tool, workspace_root};

use crate::jobs::LUA;
use crate::paired::{Bench, Spread};

const LLVM: &str = "/usr/lib/llvm-19/bin";
const LAYOUT: &str = "-reorder-blocks=ext-tsp -reorder-functions=cdsort -split-functions";

const SQL: &str = "
CREATE TABLE t(id INTEGER PRIMARY KEY, bucket INTEGER, name TEXT);
WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 700000)
  INSERT INTO t SELECT i, i * 7919 % 1000, printf('%x', i * 2654435761 % 1000003) FROM n;
CREATE INDEX by_name ON t(name);
SELECT bucket, count(*), max(name) FROM t GROUP BY bucket ORDER BY 3 LIMIT 5;
SELECT count(*) FROM t a JOIN t b ON a.name = b.name WHERE a.bucket < 500;
UPDATE t SET name = upper(name) || bucket WHERE name LIKE '%a%f%';
DELETE FROM t WHERE bucket % 7 = 0;
SELECT count(DISTINCT substr(name, 2, 3)), sum(length(name)) FROM t;
";

/// Each program, its arguments, and what the file `input` holds.
const PROGRAMS: [(&str, &[&str], &str); 2] = [
    ("lua", &["input"], LUA),
    ("sqlite3", &[":memory:", "PRAGMA temp_store=2", ".read input"], SQL),
];

/// A function, a block, and one of its successors.
type Edge = (String, String, String);

struct Subject<'a> {
    kernel: &'a Kernel,
    scratch: Scratch,
    arguments: &'a [&'a str],
    /// What the program prints.
    result: String,
}

impl Subject<'_> {
    fn llvm(&self, line: &str) {
        let (name, arguments) = line.split_once(' ').expect("a tool and its arguments");
        let mut command = Command::new(format!("{LLVM}/{name}"));
        host(command.args(arguments.split(' ')).current_dir(self.scratch.path())).success();
    }

    fn natively(&self, program: &str) -> Output {
        let mut command = Command::new(self.scratch.join(program));
        host(command.args(self.arguments).current_dir(self.scratch.path()))
    }

    fn checked(&self, output: &Output) -> Duration {
        assert_eq!(output.success().stdout(), self.result);
        output.elapsed()
    }

    fn recorder(&self) -> Vm {
        Vm::new().dir(self.scratch.path()).args(["record", "--kernel"]).arg(self.kernel.image())
    }

    /// Makes `recorded.fdata`, and returns the time that the recording took, with no boot.
    fn record(&self, options: &[&str]) -> Duration {
        let idle = self.recorder().args(options).arg("true").run().success().elapsed();
        let run = self.recorder().args(options).arg("./program").args(self.arguments).run();
        eprintln!("  {}", run.stderr().lines().next().unwrap_or_default());
        self.llvm("perf2bolt program -p perf.data -o recorded.fdata");
        self.checked(&run).saturating_sub(idle)
    }

    /// Each edge's share of the counts, as BOLT has them once it has read `NAME.fdata`.
    fn edges(&self, name: &str) -> HashMap<Edge, f64> {
        self.llvm(&format!("llvm-bolt program -data {name}.fdata -w {name}.yaml -o /dev/null"));
        let yaml = self.scratch.read(format!("{name}.yaml"));
        let mut words = yaml.split([' ', '\n', ',']).filter(|word| !word.is_empty());
        let (mut function, mut block, mut successor, mut last) = ("", "", None, "");
        let mut edges = HashMap::new();
        while let Some(word) = words.next() {
            match (std::mem::replace(&mut last, word), word) {
                ("-", "name:") => function = words.next().unwrap(),
                ("-", "bid:") => block = words.next().unwrap(),
                ("{", "bid:") => successor = words.next(),
                // Calls have counts too.
                (_, "cnt:") if let Some(successor) = successor.take() => {
                    let count: f64 = words.next().unwrap().parse().unwrap();
                    *edges.entry((function.into(), block.into(), successor.into())).or_default() +=
                        count;
                }
                _ => {}
            }
        }
        let total: f64 = edges.values().sum();
        assert!(edges.len() > 500, "BOLT's {name}.yaml has {} edges", edges.len());
        edges.into_iter().map(|(edge, count)| (edge, count / total)).collect()
    }

    fn overlap(&self, exact: &HashMap<Edge, f64>) -> f64 {
        let shared =
            |(edge, share): (&Edge, &f64)| exact.get(edge).map_or(0.0, |it| it.min(*share));
        self.edges("recorded").iter().map(shared).sum()
    }

    /// The taken branches of the program that BOLT makes from `NAME.fdata`, counted in the engine.
    fn taken_after_bolt(&self, name: &str) -> f64 {
        self.llvm(&format!("llvm-bolt program -data {name}.fdata -o bolted {LAYOUT}"));
        let stat = ["perf", "stat", "-x,", "-e", "r20c4:u", "./bolted"];
        let vm = Vm::linux(self.kernel).args(["--accel", "soft", "--vpmu", "counters"]);
        let run = vm.dir(self.scratch.path()).command(stat.iter().chain(self.arguments)).run();
        self.checked(&run);
        stat_count(&run.stderr(), "r20c4:u")[0] as f64
    }
}

pub fn run(bench: &mut Bench) -> Result<(), Missing> {
    let kernel = &Kernel::find(Series::V6_12)?;
    tool("perf").and(tool(&format!("{LLVM}/llvm-bolt")))?;
    for (name, arguments, input) in PROGRAMS {
        let built = workspace_root().join("target/bolt-programs").join(name);
        let mut subject =
            Subject { kernel, scratch: Scratch::new(), arguments, result: String::new() };
        std::fs::copy(built, subject.scratch.join("program"))
            .map_err(|_| Missing::on_this_host(format!("{name} is built only on Debian 12")))?;
        subject.scratch.write("input", input);
        subject.result = subject.natively("program").success().stdout().into();
        compare(bench, name, &subject);
    }
    Ok(())
}

fn compare(bench: &mut Bench, name: &str, subject: &Subject) {
    println!("\nrecord: {name} under perfvisor record, and under llvm-bolt -instrument");
    subject
        .llvm("llvm-bolt program -instrument -instrumentation-file=counted.fdata -o instrumented");
    subject.checked(&subject.natively("instrumented"));
    let exact = subject.edges("counted");

    let round = |_| {
        let ours = subject.record(&[]).as_secs_f64();
        let [native, peer] = ["program", "instrumented"]
            .map(|program| subject.checked(&subject.natively(program)).as_secs_f64());
        [native, ours / native, peer / native, ours / peer, subject.overlap(&exact)]
    };
    let rounds: Vec<_> = (0..bench.rounds()).map(round).collect();
    let titles = [
        "native, s",
        "recorded, against native",
        "instrumented, against native",
        "recorded, against instrumented",
        "overlap",
    ];
    let [_, against_native, _, against_peer, overlap] = std::array::from_fn(|column| {
        let spread = Spread::of(rounds.iter().map(|round| round[column]));
        println!("  {:<32} {spread}", titles[column]);
        spread.median
    });
    bench.expect("time against native", against_native, ..=1.5);
    bench.expect("time against instrumented", against_peer, ..1.0);
    bench.expect("overlap", overlap, 0.95..);
    let taken = subject.taken_after_bolt("recorded") / subject.taken_after_bolt("counted");
    bench.expect(
        "taken branches after BOLT, against the instrumented profile's",
        taken,
        0.98..=1.02,
    );

    let seconds = subject.record(&["--exact"]).as_secs_f64();
    println!("  {:<32} {:.3}", "--exact, against native", seconds / rounds[0][0]);
    bench.expect("overlap with --exact", subject.overlap(&exact), 0.98..);

    let perf = "perf record -q -N -e r20c4:u -c 200003 -b -o exact.data --".split(' ');
    let clock = "busybox time -f %e -o time ./program".split(' ');
    let command: Vec<_> = perf.chain(clock).chain(subject.arguments.iter().copied()).collect();
    let exactly = || {
        let vm = Vm::linux(subject.kernel).args(["--vpmu", "lbr,mode=exact"]);
        subject.checked(&vm.dir(subject.scratch.path()).command(&command).run());
        Duration::from_secs_f64(subject.scratch.read("time").trim().parse().expect("seconds"))
    };
    let ratio = bench.compare(
        &format!("record: {name} under mode=exact and perf record -e r20c4:u -c 200003 -b"),
        ("recorded", exactly),
        ("instrumented", || subject.checked(&subject.natively("instrumented"))),
    );
    bench.expect("ratio", ratio.median, ..=1.1);
}
