//! The programs that the speed benchmarks run, and the ways to run one: in Perfvisor, in QEMU,
//! under callgrind and natively. Every run's output is checked against the native one.

use std::fs;
use std::path::Path;
use std::process::Command;

use perfvisor_tests::perf::PerfData;
use perfvisor_tests::{Kernel, Missing, Scratch, Vm, host, tool};

use crate::qemu;

#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub name: &'static str,
    /// A shell command that writes its result to standard output.
    pub script: &'a str,
    pub cpus: u32,
    /// It is recorded with `-a`, and not by task.
    pub by_cpu: bool,
    pub is_compute_bound: bool,
    /// It is too much to pack for QEMU, or to wait for under callgrind.
    pub is_large: bool,
}

const fn job(name: &'static str, script: &'static str) -> Job<'static> {
    Job { name, script, cpus: 1, by_cpu: false, is_compute_bound: false, is_large: false }
}

const fn computing(name: &'static str, script: &'static str) -> Job<'static> {
    Job { is_compute_bound: true, ..job(name, script) }
}

const fn large(name: &'static str, script: &'static str) -> Job<'static> {
    Job { is_large: true, ..job(name, script) }
}

pub const BZIP2: Job = computing("bzip2", "/bin/busybox bzip2 -c numbers");
pub const GCC: Job = job("gcc -O2", "/usr/bin/gcc -O2 -S -o - large.i");
pub const OBJDUMP: Job =
    large("llvm-objdump -d", "/usr/lib/llvm-19/bin/llvm-objdump -d /usr/bin/perf");
pub const EXECS: Job =
    job("1,000 execs", "n=0; while [ $n -lt 1000 ]; do /bin/busybox true; n=$((n + 1)); done");

const JOBS: [Job; 18] = [
    BZIP2,
    job("gzip -9", "/bin/busybox gzip -9 < numbers"),
    job("sort -r", "/bin/busybox sort -r numbers"),
    // It reads four kibibytes at a time, which makes it heavy in system calls.
    job("sha256sum x10", "for n in 0 1 2 3 4 5 6 7 8 9; do /bin/busybox sha256sum numbers; done"),
    Job {
        is_large: true,
        ..computing("sha256sum", "/usr/bin/sha256sum $(busybox yes numbers | busybox head -n 20)")
    },
    job("awk", "/bin/busybox awk '{ sum += $1 % 7 } END { print sum }' numbers"),
    EXECS,
    // A new task gets its parent's period, and these end before Linux can adjust it to the rate.
    Job { name: "1,000 execs, -a", by_cpu: true, ..EXECS },
    GCC,
    job("sqlite3", "/usr/bin/sqlite3 < queries.sql"),
    job("python3", "/usr/bin/python3 -I -S words.py"),
    computing("xz", "/usr/bin/xz -2 -c numbers"),
    Job { is_large: true, ..computing("Lua", "/usr/bin/lua5.4 work.lua") },
    large("clang++ -O2", "/usr/lib/llvm-19/bin/clang++ -O2 -S -o - large.ii"),
    large("node", "/usr/bin/node words.js"),
    large("Java", "/usr/bin/java -cp . Words"),
    OBJDUMP,
    Job { cpus: 2, ..job("xz, two threads", "/usr/bin/xz -2 -T2 --block-size=1M -c numbers") },
];

/// The jobs that `--job` asks for.
pub fn chosen() -> Vec<&'static Job<'static>> {
    let wanted = std::env::var("PERFVISOR_BENCH_JOB").unwrap_or_default();
    let jobs: Vec<_> = JOBS.iter().filter(|job| job.name.contains(&wanted)).collect();
    assert!(
        !jobs.is_empty(),
        "no job matches {wanted:?}; there are {:?}",
        JOBS.map(|job| job.name)
    );
    jobs
}

const QUERIES: &str = "\
CREATE TABLE t(id INTEGER PRIMARY KEY, bucket INTEGER, name TEXT);
WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 200000)
  INSERT INTO t SELECT i, i * 7919 % 1000, printf('%x', i * 2654435761 % 1000003) FROM n;
CREATE INDEX by_name ON t(name);
SELECT bucket, count(*), max(name) FROM t GROUP BY bucket ORDER BY 3 LIMIT 5;
SELECT count(*) FROM t a JOIN t b ON a.name = b.name WHERE a.bucket < 500;
";

const WORDS: &str = "\
counts = {}
for n in range(1_000_000):
    word = str(n * n % 9973)[::-1]
    counts[word] = counts.get(word, 0) + len(word)
print(sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:5])
";

pub const LUA: &str = "
local function tree(depth) return depth == 0 and {} or {tree(depth - 1), tree(depth - 1)} end
local function size(node) return node[1] and 1 + size(node[1]) + size(node[2]) or 1 end
local function fibonacci(n) return n < 2 and n or fibonacci(n - 1) + fibonacci(n - 2) end
local total = 0
for round = 1, 60 do
  local words, counts, sieve = {}, {}, {}
  for n = 1, 15000 do words[n] = string.format('%x', n * round * 7919 % 100003):reverse() end
  table.sort(words)
  for word in table.concat(words, ' '):gmatch('%w+') do counts[word] = (counts[word] or 0) + 1 end
  for word, count in pairs(counts) do total = total + #word * count end
  for n = 2, 100000 do
    if not sieve[n] then
      total = total + 1
      for multiple = n * n, 100000, n do sieve[multiple] = true end
    end
  end
  total = total + size(tree(14)) + fibonacci(25)
end
print(total)
";

const WORDS_JS: &str = "\
const counts = new Map();
for (let n = 0; n < 6e6; n++) {
  const word = [...String(n * n % 9973)].reverse().join('');
  counts.set(word, (counts.get(word) ?? 0) + word.length);
}
console.log([...counts].sort((a, b) => b[1] - a[1] || a[0].localeCompare(b[0])).slice(0, 5));
";

const WORDS_JAVA: &str = "\
public class Words { public static void main(String[] arguments) {
  var counts = new java.util.TreeMap<String, Integer>();
  for (long n = 0; n < 10_000_000; n++) {
    var word = new StringBuilder(Long.toString(n * n % 9973)).reverse().toString();
    counts.merge(word, word.length(), Integer::sum);
  }
  System.out.println(counts.hashCode());
} }
";

const LARGE_CPP: &str = "\
#include <regex>
bool matches(const std::string &text, const char *pattern) { return std::regex_search(text, std::regex(pattern)); }
";

/// Five thousand lines of real C, from Debian's libstb-dev.
const LARGE_C: &str = "#define STB_TRUETYPE_IMPLEMENTATION\n#include <stb/stb_truetype.h>\n";

/// Where a guest's jobs run: in its RAM, as a host's do in its cache.
const WORK: &str = "/dev/shm/work";

pub const SAMPLE_HZ: f64 = 1000.0;

/// A folder with every job's input.
pub struct Workshop {
    pub kernel: Kernel,
    pub scratch: Scratch,
}

/// One run of one job.
pub struct Timing {
    pub seconds: f64,
    /// The time for which the job's threads ran, summed.
    pub cpu_seconds: f64,
    pub digest: String,
}

impl Workshop {
    pub fn new(kernel: Kernel) -> Result<Self, Missing> {
        for name in [
            "busybox",
            "gcc",
            "sqlite3",
            "xz",
            "perf",
            "lua5.4",
            "node",
            "javac",
            "/usr/lib/llvm-19/bin/clang++",
        ] {
            tool(name)?;
        }
        let scratch = Scratch::new();
        scratch.write("input/queries.sql", QUERIES);
        scratch.write("input/words.py", WORDS);
        scratch.write("input/large.c", LARGE_C);
        scratch.write("input/large.cpp", LARGE_CPP);
        scratch.write("input/work.lua", LUA);
        scratch.write("input/words.js", WORDS_JS);
        scratch.write("input/Words.java", WORDS_JAVA);
        let workshop = Self { kernel, scratch };
        workshop.on_host(
            "cd input; javac Words.java; /usr/lib/llvm-19/bin/clang++ -E large.cpp > large.ii",
        );
        workshop
            .on_host("busybox seq 1 1500000 > input/numbers; gcc -E input/large.c > input/large.i");
        Ok(workshop)
    }

    pub fn on_host(&self, script: &str) -> String {
        let mut shell = Command::new("busybox");
        shell.args(["sh", "-ec", script]).current_dir(self.scratch.path());
        host(&mut shell).success().stdout().to_string()
    }

    /// A script that runs `jobs` on a copy of the input in `work`, and prints a line for each.
    ///
    /// `outer` goes before the clock and `inner` after it, each given the job's number. So `outer`
    /// is not charged for starting and stopping, only for slowing the job down.
    fn script(
        &self,
        jobs: &[&Job],
        work: &str,
        outer: impl Fn(usize) -> String,
        inner: &str,
    ) -> String {
        let input = self.scratch.join("input");
        let mut script = format!("set -e\nbusybox cp -r {} {work}\ncd {work}\n", input.display());
        for (number, job) in jobs.iter().enumerate() {
            script += &format!("busybox cat > job <<'END'\n{}\nEND\n", job.script);
            let clock = "busybox time -f '%e %U %S' -o time";
            script += &format!("{} {clock} {inner} /bin/busybox sh job > output\n", outer(number));
            script += "echo timing $(busybox cat time) $(busybox md5sum < output)\n";
        }
        script + &format!("cd /; busybox rm -r {work}\n")
    }

    /// Runs the jobs on the host, behind `wrapper`.
    pub fn natively(&self, jobs: &[&Job], wrapper: &str) -> Vec<Timing> {
        let work = self.scratch.join("work").display().to_string();
        let run =
            |job: &&Job| self.on_host(&self.script(&[job], &work, |_| String::new(), wrapper));
        jobs.iter().flat_map(|job| timings(&run(job), 1)).collect()
    }

    /// A VM that runs the jobs, under `perf record -b` if `recorded`.
    pub fn vm(&self, jobs: &[&Job], cpus: u32, recorded: bool) -> Vm {
        let vpmu = if recorded { "lbr" } else { "off" };
        let vm = Vm::linux(&self.kernel).dir(self.scratch.path());
        let vm = vm.args(["--accel", "soft", "--vpmu", vpmu, "--cpus", &cpus.to_string()]);
        self.with_jobs(vm, jobs, recorded)
    }

    /// Gives `vm` the jobs as its command.
    pub fn with_jobs(&self, vm: Vm, jobs: &[&Job], recorded: bool) -> Vm {
        let perf = |number: usize| match recorded {
            true => {
                let (scope, data) =
                    (if jobs[number].by_cpu { "-a" } else { "" }, self.data(number));
                format!("perf record -q -N -b -F {SAMPLE_HZ} {scope} -o {} --", data.display())
            }
            false => String::new(),
        };
        vm.command(["busybox", "sh", "-c", &self.script(jobs, WORK, perf, "")])
    }

    /// A VM that runs `job` behind `wrapper`, in which DATA stands for the file of its samples.
    pub fn guest(&self, job: &Job, options: &str, wrapper: &str) -> Vm {
        let vm = Vm::new().arg("--kernel").arg(self.kernel.image());
        let vm = vm.dir(self.scratch.path()).args(options.split(' '));
        self.with_job(vm, job, wrapper)
    }

    pub fn with_job(&self, vm: Vm, job: &Job, wrapper: &str) -> Vm {
        let wrapper = |_| wrapper.replace("DATA", &self.data(0).to_string_lossy());
        vm.command(["busybox", "sh", "-c", &self.script(&[job], WORK, wrapper, "")])
    }

    pub fn in_guest(&self, job: &Job, options: &str, wrapper: &str) -> Timing {
        timings(&self.guest(job, options, wrapper).run().success().stdout(), 1).remove(0)
    }

    pub fn in_perfvisor(&self, jobs: &[&Job], cpus: u32, recorded: bool) -> Vec<Timing> {
        timings(&self.vm(jobs, cpus, recorded).run().success().stdout(), jobs.len())
    }

    fn data(&self, number: usize) -> std::path::PathBuf {
        self.scratch.join(format!("{number}.data"))
    }

    /// The samples of job `number` in the last recorded run.
    pub fn samples(&self, number: usize) -> PerfData {
        PerfData::read(self.data(number)).expect("perf wrote its file")
    }

    /// QEMU gets the same programs, with their libraries, in an initramfs.
    pub fn in_qemu(&self, jobs: &[&Job], cpus: u32) -> Result<Vec<Timing>, Missing> {
        let root = self.scratch.join("root");
        if !root.exists() {
            let programs = "/usr/bin/gcc $(gcc -print-prog-name=cc1) /usr/bin/sqlite3 /usr/bin/python3 /usr/bin/xz";
            let python = "$(/usr/bin/python3 -I -S -c 'import os, encodings; print(os.__file__, *encodings.__path__)')";
            self.on_host(&format!(
                "mkdir -p root/dev; /bin/cp -rL --parents {programs} {python} $PWD/input \
                 $(ldd {programs} | grep -o '/[^ ]*\\.so[^ ]*' | sort -u) root"
            ));
        }
        // Python wants /dev/urandom.
        let devices = "busybox mount -t devtmpfs none /dev\n".to_owned();
        let script = devices + &self.script(jobs, "/work", |_| String::new(), "");
        let output = qemu::Guest::new(&self.kernel, &root, &script)?.run(cpus);
        Ok(timings(&output.stdout(), jobs.len()))
    }

    pub fn write_input(&self, name: &str, contents: &str) {
        fs::write(self.scratch.join(Path::new("input").join(name)), contents)
            .expect("the folder is ours");
    }
}

pub fn timings(output: &str, expected: usize) -> Vec<Timing> {
    let parse = |line: &str| {
        let words: Vec<_> = line.strip_prefix("timing ")?.split_whitespace().collect();
        let number = |n: usize| words.get(n)?.parse::<f64>().ok();
        Some(Timing {
            seconds: number(0)?,
            cpu_seconds: number(1)? + number(2)?,
            digest: words[3].into(),
        })
    };
    let timings: Vec<_> = output.lines().filter_map(parse).collect();
    assert_eq!(timings.len(), expected, "not every job finished:\n{output}");
    timings
}
