//! The GPU's speed, and what PC sampling adds to a run.

use std::fs;

use perfvisor_tests::{Kernel, Missing, Scratch, Series, Vm, workspace_root};
use serde_json::Value;

use crate::paired::{Bench, Spread};

/// Each example, and workgroups enough to keep it busy for a good part of a second.
const WORKLOADS: [(&str, &str); 2] = [("mandelbrot", "96,64"), ("matmul", "40,40")];
const MAX_SAMPLING_COST: f64 = 1.05;

pub fn run(bench: &mut Bench) -> Result<(), Missing> {
    let kernel = Kernel::find(Series::V6_12)?;
    let scratch = Scratch::new();
    for (name, groups) in WORKLOADS {
        let shader = workspace_root().join(format!("examples/gpu/{name}.wgsl"));
        scratch.write("shader.wgsl", fs::read(shader).expect("the example is there"));
        // `vprof` times the dispatch, with the reading of its samples, so one boot serves all rounds.
        let vprof =
            |action: &str| format!("vprof gpu {action} shader.wgsl --groups {groups} --json");
        let mut vm = Vm::linux(&kernel).args(["--device", "gpu-profiler"]).dir(scratch.path());
        for round in 0..bench.rounds() {
            let mut order = [("plain", "stat"), ("sampled", "record --interval 4096")];
            order.rotate_left(round % 2);
            for (side, action) in order {
                vm = vm.step(&format!("{side}-{round}"), &vprof(action));
            }
        }
        let run = vm.run();

        let report = |side: &str, round: usize| -> Value {
            let step = run.step(&format!("{side}-{round}"));
            serde_json::from_str(&step.success().stdout()).expect("vprof prints JSON")
        };
        let number = |value: &Value| value.as_f64().expect("it is a number");
        let (mut speeds, mut costs) = (Vec::new(), Vec::new());
        for round in 0..bench.rounds() {
            let (plain, sampled) = (report("plain", round), report("sampled", round));
            let instructions = number(&plain["counters"]["instructions"]);
            let missing = instructions / 4096.0 - number(&sampled["samples"]);
            assert!(missing.abs() <= 1.0, "{missing} samples were not delivered");
            speeds.push(instructions / number(&plain["seconds"]) / 1e6);
            costs.push(number(&sampled["seconds"]) / number(&plain["seconds"]));
        }
        let cost = Spread::of(costs);
        println!("\ngpu: {name}.wgsl, {groups} workgroups");
        println!("  {:<32} {} million", "wave instructions a second", Spread::of(speeds));
        println!("  {:<32} {cost}", "sampled at 1 in 4,096, to plain");
        bench.expect("ratio", cost.median, ..=MAX_SAMPLING_COST);
    }
    Ok(())
}
