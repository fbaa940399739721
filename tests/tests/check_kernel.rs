//! `perfvisor check-kernel`. The whole matrix and the kernels with bugs have xtasks of their own.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use perfvisor_tests::{Kernel, Missing, Run, Scratch, Series, Vm, need};
use serde_json::Value;

/// What upstream Linux does not guard.
const KNOWN_GAPS: [&str; 7] = [
    "xss-bit-missing",
    "xss-write-faults",
    "xsaves-faults",
    "xrstors-faults",
    "max-leaf-low",
    "depth-64",
    "no-fixed-counters",
];

fn check(kernel: &Path, options: &str) -> Vm {
    Vm::new()
        .arg("check-kernel")
        .arg(kernel)
        .args(options.split_whitespace())
        .limit(Duration::from_secs(3600))
}

fn rows(run: &Run) -> Vec<Value> {
    let report: Value =
        serde_json::from_slice(run.stdout_bytes()).unwrap_or_else(|error| panic!("{error}\n{run}"));
    report["rows"].as_array().unwrap().clone()
}

#[test]
fn linux_6_12_guards_the_size_and_not_the_xss_bit() {
    let (kernel, scratch) = (need!(Kernel::find(Series::V6_12)), Scratch::new());
    let options = "--only depth-32,xsave-size-large --only xss-bit-missing --strict --json --junit report.xml --logs logs";
    let run = check(&kernel.image(), options).dir(scratch.path()).run();
    run.exits(1).stderr_has("[3/3]");
    let facts: Vec<_> = (rows(&run).iter())
        .map(|row| {
            format!(
                "{} {} {} {}",
                row["name"],
                row["verdict"],
                row["seen"]["bytes_stored"],
                row["seen"]["call_stacks"]
            )
        })
        .collect();
    let expected = [
        r#""depth-32" "pass" 808 "true""#,
        r#""xsave-size-large" "pass" 0 "true""#,
        r#""xss-bit-missing" "known-gap" 0 "empty""#,
    ];
    assert_eq!(facts, expected, "{run}");
    assert!(scratch.read("logs/xsave-size-large.log").contains("intel_pmu_arch_lbr_init"));
    let junit = scratch.read("report.xml");
    assert!(
        junit.contains(r#"tests="3" failures="1""#)
            && junit.contains("--only xss-bit-missing --strict"),
        "{junit}"
    );
}

#[test]
fn a_kernel_that_cannot_be_judged_exits_125() {
    let (kernel, scratch) = (need!(Kernel::find(Series::V6_12)), Scratch::new());
    let image = fs::read(kernel.image()).unwrap();
    check(&scratch.join("absent"), "").run().exits(125).stderr_has("cannot read the kernel");
    check(&scratch.write("text", "hello"), "--json").run().exits(125).stdout_has("is not a kernel");
    check(&scratch.write("half", &image[..image.len() / 2]), "")
        .run()
        .exits(125)
        .stderr_has("truncated");
    check(&kernel.image(), "--timeout 0.01")
        .run()
        .exits(125)
        .stderr_has("does not boot: timed out");
    check(&kernel.image(), "--only gremlins").run().exits(125).stderr_has("use one of depth-8");
}

#[test]
fn a_host_that_refuses_seccomp_can_do_as_the_error_says() {
    let kernel = need!(Kernel::find(Series::V6_12));
    let check = |seccomp| {
        let vm = Vm::traced(["-o/dev/null", "--trace=seccomp", "--inject=seccomp:error=EINVAL"])?;
        let options = ["check-kernel", "--only", "depth-32", "--seccomp", seccomp];
        Ok(vm.args(options).arg(kernel.image()).run())
    };
    need!(check("on")).exits(125).stderr_has("--seccomp off");
    need!(check("off")).success();
}

#[test]
#[ignore = "boots each kernel 29 times: run `cargo xtask kernel-matrix`"]
fn debians_kernels_go_through_the_whole_matrix() {
    for series in Series::ALL {
        let run = check(&need!(Kernel::find(series)).image(), "--json").run();
        let rows = rows(&run);
        println!("Linux {series}");
        for row in &rows {
            let [name, verdict, summary] =
                ["name", "verdict", "summary"].map(|key| row[key].as_str().unwrap());
            println!("  {name:<24}{verdict:<12}{summary}");
        }
        run.success();
        let gaps = rows
            .iter()
            .filter(|row| row["verdict"] != "pass")
            .map(|row| row["name"].as_str().unwrap());
        // Linux 6.1 counts fixed counters, where 6.12 makes a mask of the count.
        let expected = &KNOWN_GAPS[..KNOWN_GAPS.len() - usize::from(series == Series::V6_1)];
        assert_eq!(gaps.collect::<Vec<_>>(), expected);
    }
}

fn built_kernel(name: &str) -> Result<PathBuf, Missing> {
    let folder = env::var_os("PERFVISOR_BROKEN_KERNEL").map(PathBuf::from);
    let missing = || Missing::on_this_host("`cargo xtask broken-kernel` builds its kernel");
    Ok(folder.ok_or_else(missing)?.join(name))
}

#[test]
#[ignore = "needs a kernel build: run `cargo xtask broken-kernel`"]
fn a_built_kernel_without_the_size_comparison_fails() {
    check(&need!(built_kernel("intact")), "--only xsave-size-large").run().success();
    let run = check(&need!(built_kernel("broken")), "--only xsave-size-large").run();
    println!("{}", run.stdout());
    run.exits(1)
        .stdout_has("XSAVES stored 1000 bytes of 808: an overrun of 192 bytes")
        .stdout_has("To reproduce: perfvisor check-kernel");
}

#[test]
#[ignore = "needs a kernel build: run `cargo xtask broken-kernel`"]
fn a_built_kernel_that_hangs_fails() {
    let run = check(&need!(built_kernel("hanging")), "--only xsave-size-large --timeout 20").run();
    run.exits(1).stdout_has("it hung");
}

#[test]
#[ignore = "needs a kernel build: run `cargo xtask broken-kernel`"]
fn a_built_kernel_without_lbrs_cannot_be_judged() {
    let run = check(&need!(built_kernel("without-lbr")), "--json").run();
    run.exits(125).stderr_has("has no Architectural LBR");
    let rows = rows(&run);
    assert!(rows.len() > 20 && rows.iter().all(|row| row["verdict"] == "not-applicable"), "{run}");
}
