//! The checker's verdicts and mends, against what Debian's kernel does with the same table.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::{iter, thread};

use fastrand::Rng;
use perfvisor_tests::{Kernel, Series, Vm, need, perf};

use crate::{check, json};

/// Rules whose `Effect` says that Linux may boot without a word.
const QUIET_RULES: [&str; 3] = ["component-empty", "component-kind", "component-offset"];

/// The guest's processor: a PMU, and the registers that are set by hand.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Table {
    vpmu: &'static str,
    changes: BTreeMap<String, u32>,
}

impl Table {
    fn arguments(&self) -> Vec<String> {
        let changes = self.changes.iter().map(|(at, value)| format!("--cpuid={at}={value:#x}"));
        changes.chain([format!("--vpmu={}", self.vpmu)]).collect()
    }

    fn with(mut self, at: &str, value: u32) -> Self {
        self.changes.insert(at.into(), value);
        self
    }

    fn show() -> Vm {
        Vm::new().args(["cpuid", "show", "--raw"])
    }

    fn dump(&self) -> String {
        let run = Self::show().args(self.arguments()).arg("--allow-inconsistent").run();
        run.success().stdout().into_owned()
    }

    fn registers(&self) -> BTreeMap<String, u32> {
        let hex = |word: &str| u32::from_str_radix(word.trim_matches(':').get(2..)?, 16).ok();
        let mut registers = BTreeMap::new();
        for line in self.dump().lines().skip(1) {
            let words: Vec<_> = line.split_whitespace().collect();
            let (leaf, subleaf) = (hex(words[0]).unwrap(), hex(words[1]).unwrap());
            for (name, value) in words[2..].iter().filter_map(|word| word.split_once('=')) {
                registers.insert(format!("{leaf:#x}.{subleaf}:{name}"), hex(value).unwrap());
            }
        }
        registers
    }

    fn is_refused(&self) -> bool {
        !Self::show().args(self.arguments()).run().status().success()
    }

    /// Boots Linux. Returns its log, and whether it found fault with the processor or failed on it.
    fn boot(&self, kernel: &Kernel, parameters: &str) -> (String, bool) {
        let run = Vm::linux(kernel)
            .args(["--accel", "soft", "--memory", "128M", "--allow-inconsistent", "--cmdline"])
            .arg(format!("cryptomgr.notests oops=panic {parameters}"))
            // With a wrong offset Linux overruns its buffers unawares, and may hang.
            .args(["--timeout", "90"])
            .args(self.arguments())
            .shell(
                "trap 'dmesg -r' USR1; grep -qw xsave /proc/cpuinfo && kill -USR1 $$ || dmesg -r",
            )
            .run();
        if !run.status().success() {
            return (run.to_string(), true);
        }
        let log = perfvisor_tests::perf::without_flaw_notices(&run.stdout());
        let warnings = log.lines().filter(|line| line.get(1..2).is_some_and(|level| level <= "4"));
        let objects = warnings.map(str::to_ascii_lowercase).any(|line| {
            ["warning:", "x86/fpu", "xsave", "unchecked msr"].iter().any(|word| line.contains(word))
        });
        (log, objects)
    }
}

/// The rule and the mend of each error in a dump.
fn errors(dump: &str) -> Vec<(String, String)> {
    let result = json(&check(dump));
    let findings = result["groups"][0]["findings"].as_array().unwrap().iter();
    let text = |value: &serde_json::Value| value.as_str().unwrap().to_owned();
    let errors = findings.filter(|finding| finding["severity"] == "error");
    errors.map(|finding| (text(&finding["rule"]), text(&finding["mend"]))).collect()
}

/// A good table: with or without LBRs and compaction.
fn good_table(rng: &mut Rng) -> Table {
    let mut table = Table { vpmu: ["lbr", "off", "off"][rng.usize(..3)], changes: BTreeMap::new() };
    if table.vpmu == "off" && rng.bool() {
        table = table.with("0xd.1:eax", 0);
    }
    table
}

fn mutate(table: Table, rng: &mut Rng) -> Table {
    let registers = table.registers();
    let get = |at: &str| registers.get(at).copied().unwrap_or(0);
    let mut table = table;
    if rng.bool() {
        // A hypervisor whose totals do not follow the components.
        let lbr = get("0xd.15:eax");
        table = table.with("0xd.0:ebx", get("0xd.0:ebx"));
        table = table.with("0xd.1:ebx", get("0xd.1:ebx").saturating_sub(lbr));
    }
    let announced = (2..32).filter(|index| get("0xd.0:eax") >> index & 1 != 0);
    let component = rng.choice(announced.collect::<Vec<_>>()).unwrap_or(2);
    let field = |register: &str| format!("0xd.{component}:{register}");
    // No choice of components is off by an odd multiple of four, so a dump can tell it from a state.
    let step = 4 + 8 * rng.u32(..24);
    let off = |rng: &mut Rng, value: u32| match rng.u8(..5) {
        0 => 0,
        1 | 2 => value.saturating_sub(step),
        _ => value + step,
    };
    let (at, value) = match rng.u8(..12) {
        0 | 1 => (field("eax"), off(rng, get(&field("eax")))),
        2 => return table.with(&field("eax"), 0).with(&field("ebx"), 0),
        3 | 4 => (field("ebx"), off(rng, get(&field("ebx")))),
        5 => (field("ecx"), get(&field("ecx")) ^ 1 << rng.u8(..2)),
        6 => ("0xd.0:ebx".into(), off(rng, get("0xd.0:ebx"))),
        7 => ("0xd.0:ecx".into(), off(rng, get("0xd.0:ecx"))),
        8 => ("0xd.1:ebx".into(), off(rng, get("0xd.1:ebx"))),
        9 => ("0xd.0:eax".into(), get("0xd.0:eax") ^ 1 << [0, 1, 9, 17, 20][rng.usize(..5)]),
        10 if table.vpmu == "lbr" => ("0xd.15:eax".into(), get("0xd.15:eax") + step),
        _ => ("0xd.1:eax".into(), get("0xd.1:eax") ^ 2),
    };
    table.with(&at, value)
}

fn mutation(seed: u64) -> Table {
    let mut rng = Rng::with_seed(seed);
    mutate(good_table(&mut rng), &mut rng)
}

fn mended(mut table: Table, errors: &[(String, String)]) -> Table {
    for (_, mend) in errors {
        for (at, value) in mend.split(' ').filter_map(|word| word.split_once("=0x")) {
            table = table.with(at, u32::from_str_radix(value, 16).unwrap());
        }
    }
    table
}

/// Returns how many mutations each rule was the first to catch.
fn judge(kernel: &Kernel, seeds: impl IntoIterator<Item = u64>) -> BTreeMap<String, usize> {
    let (mut caught, mut booted) = (BTreeMap::new(), BTreeSet::new());
    for seed in seeds {
        let table = mutation(seed);
        let errors = errors(&table.dump());
        let case = format!("seed {seed}: {}\n{errors:?}", table.arguments().join(" "));
        assert_eq!(table.is_refused(), !errors.is_empty(), "{case}");

        // After this warning Linux may overrun its buffers, and then hang.
        let overruns = errors.iter().any(|(rule, _)| rule == "component-size");
        let (log, objects) = table.boot(kernel, if overruns { "panic_on_warn=1" } else { "" });
        let is_loud = |(rule, _): &(String, String)| !QUIET_RULES.contains(&rule.as_str());
        let Some(first) = errors.first() else {
            assert!(!objects, "Linux objects to a table that passed\n{case}\n{log}");
            *caught.entry("(passed)".to_owned()).or_default() += 1;
            continue;
        };
        assert!(objects || !is_loud(first), "Linux accepts a table that failed\n{case}\n{log}");
        let name = first.0.clone() + if objects { "" } else { " (Linux is quiet)" };
        *caught.entry(name).or_default() += 1;
        if log.contains("CPUID[0d, 1b]") {
            check(log).exits(1);
        }

        let table = mended(table, &errors);
        assert!(!table.is_refused(), "the mend does not pass\n{case}");
        let mut registers = table.registers();
        registers.retain(|at, _| ["0x0.", "0x7.", "0xd."].iter().any(|leaf| at.starts_with(leaf)));
        if booted.insert(registers) {
            let (log, objects) = table.boot(kernel, "");
            assert!(!objects, "Linux objects to the mended table\n{case}\n{log}");
            perf::assert_clean_log(&log);
        }
    }
    caught
}

#[test]
fn linux_agrees_with_the_verdict_and_boots_with_the_mend() {
    // The first seed for each of four results, whatever table this host gives.
    let mut results = BTreeSet::new();
    let first_rule = |seed| errors(&mutation(seed).dump()).into_iter().next().map(|error| error.0);
    let seeds = (0..100).filter(|&seed| results.insert(first_rule(seed))).take(4);
    assert_eq!(judge(&need!(Kernel::find(Series::V6_12)), seeds).len(), 4);
}

#[test]
#[ignore = "cargo xtask cpuid-advice"]
fn linux_agrees_on_many_mutations() {
    let range = std::env::var("PERFVISOR_SEEDS").unwrap_or_else(|_| "0..300".into());
    let (start, end) = range.split_once("..").expect("PERFVISOR_SEEDS is START..END");
    let kernel = need!(Kernel::find(Series::V6_12));
    let seeds = Mutex::new(start.parse().unwrap()..end.parse().unwrap());
    let next = || seeds.lock().unwrap().next().inspect(|seed| eprintln!("seed {seed} of {range}"));
    let mut caught = BTreeMap::<_, usize>::new();
    thread::scope(|scope| {
        let judges: Vec<_> = (0..thread::available_parallelism().unwrap().get())
            .map(|_| scope.spawn(|| judge(&kernel, iter::from_fn(&next))))
            .collect();
        for (rule, count) in judges.into_iter().flat_map(|judge| judge.join().unwrap()) {
            *caught.entry(rule).or_default() += count;
        }
    });
    println!("{caught:#?}");
}
