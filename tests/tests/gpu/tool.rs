//! `vprof gpu`: the examples against the CPU, counters, profiles and messages.

use std::fs;
use std::process::Command;

use perfvisor_tests::{Kernel, Output, Scratch, Series, fixture, host, need, tool, workspace_root};
use serde_json::Value;

use crate::guest;

const HOT_LINE: u64 = 13;

fn words(scratch: &Scratch, name: &str) -> Vec<u32> {
    let bytes = fs::read(scratch.join(name)).unwrap();
    bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect()
}

fn floats(scratch: &Scratch, name: &str) -> Vec<f32> {
    words(scratch, name).into_iter().map(f32::from_bits).collect()
}

fn json(step: Output) -> Value {
    serde_json::from_str(&step.success().stdout()).unwrap()
}

fn escape_time(x: f32, y: f32) -> u32 {
    let (mut real, mut imaginary) = (0.0_f32, 0.0_f32);
    let has_escaped = |_: &u32| {
        let is_outside = real * real + imaginary * imaginary > 4.0;
        (real, imaginary) = (real * real - imaginary * imaginary + x, 2.0 * real * imaginary + y);
        is_outside
    };
    (0..500).find(has_escaped).unwrap_or(500)
}

#[test]
fn the_examples_match_the_cpu() {
    let kernel = need!(Kernel::find(Series::V6_12));
    let scratch = Scratch::new();
    for example in fs::read_dir(workspace_root().join("examples/gpu")).unwrap() {
        let example = example.unwrap();
        fs::copy(example.path(), scratch.join(example.file_name())).unwrap();
    }
    let run = guest(&kernel, &scratch, "gpu-profiler")
        .args(["--device", "perfmon"])
        .step("matmul", "vprof gpu run matmul.wgsl --output a=a --output b=b --output c=c")
        .step("reduce", "vprof gpu run reduce.wgsl")
        .step("numbers", "vprof gpu run reduce.wgsl --buffer values=1,20,300 --json")
        .step("histogram", "vprof gpu run histogram.wgsl --output data=data --output bins=bins")
        .step("file", "vprof gpu run histogram.wgsl --buffer data=file:data --output bins=again")
        .step("mandelbrot", "vprof gpu stat mandelbrot.wgsl --json --output image=image")
        .step("uncore", "vprof perfmon stat --json -- vprof gpu run mandelbrot.wgsl 2>&1")
        .run();

    run.step("matmul").success();
    let [a, b, c] = ["a", "b", "c"].map(|name| floats(&scratch, name));
    let element = |at: usize| (0..128).map(|k| a[at / 128 * 128 + k] * b[k * 128 + at % 128]).sum();
    assert!(c[0] > 0.0 && c == (0..128 * 128).map(element).collect::<Vec<f32>>());

    run.step("reduce").success().stdout_has(&format!("total: {}\n", (0..50_000).sum::<u32>()));
    assert_eq!(json(run.step("numbers"))["buffers"]["total"][0], 321);

    run.step("histogram").success();
    run.step("file").success();
    let mut bins = [0; 256];
    for byte in fs::read(scratch.join("data")).unwrap() {
        bins[usize::from(byte)] += 1;
    }
    assert!(!bins.contains(&0));
    assert_eq!([words(&scratch, "bins"), words(&scratch, "again")], [bins, bins]);

    let counters = &json(run.step("mandelbrot"))["counters"];
    let pixel = |at: u32| {
        escape_time((at % 192) as f32 / 192.0 * 3.0 - 2.0, (at / 192) as f32 / 128.0 * 2.0 - 1.0)
    };
    assert!(words(&scratch, "image") == (0..192 * 128).map(pixel).collect::<Vec<_>>());
    assert_eq!((&counters["waves"], &counters["write_bytes"]), (&768.into(), &98_304.into()));
    assert!(counters["divergent_branches"].as_u64().unwrap() > 768);
    run.step("uncore").success().stdout_has(&counters["instructions"].to_string());
}

#[test]
fn record_finds_the_hot_line_and_mistakes_are_explained() {
    let kernel = need!(Kernel::find(Series::V6_12));
    let scratch = Scratch::new();
    let shader = fs::read_to_string(fixture("gpu_hot_line.wgsl")).unwrap();
    let cold: Vec<_> = shader.lines().filter(|line| !line.ends_with("// hot")).collect();
    scratch.write("hot.wgsl", &shader);
    scratch.write("cold.wgsl", cold.join("\n"));
    scratch
        .write("wrong.wgsl", "@compute @workgroup_size(1) fn main() {\n  let x = y; // \x1b[2J\n}");
    scratch.write("endless.wgsl", "@compute @workgroup_size(1) fn main() {\n  loop {}\n}");
    let run = guest(&kernel, &scratch, "gpu-profiler")
        .step("all", "vprof gpu stat hot.wgsl --json")
        .step("rest", "vprof gpu stat cold.wgsl --json --scope device")
        .step("stochastic", "vprof gpu record hot.wgsl --json --interval 256")
        .step(
            "host-trap",
            "vprof gpu record hot.wgsl --json --method host-trap --interval 16 --groups 64",
        )
        .step("text", "vprof gpu record hot.wgsl --instructions")
        .step("csv", "vprof gpu record hot.wgsl --csv")
        .step("wrong", "vprof gpu run wrong.wgsl")
        .step("endless", "vprof gpu record endless.wgsl --watchdog 409600")
        .step("interval", "vprof gpu record hot.wgsl --interval 1000")
        .step("name", "vprof gpu run hot.wgsl --buffer in=zero")
        .step("size", "vprof gpu run hot.wgsl --buffer out=random:99999999999")
        .run();

    // The counters give the exact share: the instructions that go when the line is taken out.
    let [all, rest] = ["all", "rest"]
        .map(|step| json(run.step(step))["counters"]["instructions"].as_f64().unwrap());
    let exact = 100.0 * (all - rest) / all;
    for method in ["stochastic", "host-trap"] {
        let profile = json(run.step(method));
        let (hottest, samples) = (&profile["lines"][0], &profile["samples"]);
        let share = hottest["share"].as_f64().unwrap();
        println!("{method}: {share:.2}% of {samples} samples; exactly {exact:.2}%");
        assert!(hottest["line"] == HOT_LINE && (share - exact).abs() < 3.0, "{hottest}, {exact}");
    }

    let text = run.step("text").success().stdout().into_owned();
    let mut after_heading =
        text.lines().skip_while(|line| !line.ends_with("hottest first")).skip(1);
    assert!(
        after_heading.next().unwrap().ends_with("// hot") && text.contains(": xor r"),
        "{text}"
    );
    let csv = run.step("csv").success().stdout().into_owned();
    assert!(csv.starts_with("Sample_Timestamp,Exec_Mask,") && csv.contains("// hot\","));
    assert!(((csv.lines().count() - 1) as f64 - all / 4096.0).abs() <= 1.0);

    let wrong = run.step("wrong");
    wrong.exits(125).stderr_has("wrong.wgsl:2:11: no definition in scope for identifier: `y`");
    assert!(!wrong.stderr().contains('\x1b'));
    let endless = run.step("endless");
    endless.exits(125).stderr_has("reset its context").stdout_has("100.0%      100   1.0     2");
    run.step("interval").exits(125).stderr_has("a power of two from 256");
    run.step("name").exits(125).stderr_has("no buffer `in`; it uses: out");
    run.step("size").exits(125).stderr_has("larger than the GPU's 256 MiB");
}

#[test]
fn spirv_runs_and_keeps_its_lines() {
    let kernel = need!(Kernel::find(Series::V6_12));
    let glslang = need!(tool("glslangValidator"));
    let scratch = Scratch::new();
    for (name, flag) in [("debug.spv", "-g"), ("bare.spv", "-g0")] {
        let mut command = Command::new(&glslang);
        command.args(["-V", flag, "-o"]).arg(scratch.join(name)).arg(fixture("gpu_squares.comp"));
        host(&mut command).success();
    }
    let run = guest(&kernel, &scratch, "gpu-profiler")
        .step("run", "vprof gpu run bare.spv --groups 2 --json")
        .step("record", "vprof gpu record debug.spv --groups 64 --json")
        .run();
    let squares: Value = (0..64).map(|n| n * n).collect();
    assert_eq!(json(run.step("run"))["buffers"]["0.0"], squares);
    let hottest = &json(run.step("record"))["lines"][0];
    assert!(hottest["line"] == 8 && hottest["text"].as_str().unwrap().contains("total +="));
}
