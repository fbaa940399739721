//! What PC samples say, who gets them, and how they are lost.

use abi::gpu::*;
use gpu_isa::Operand::{Literal, Register};
use gpu_isa::{Alu, INSTRUCTION_BYTES, Instruction, Special};

use crate::support::*;

fn index_of(sample: &Sample) -> usize {
    (sample.pc as u32 / INSTRUCTION_BYTES) as usize
}

#[test]
fn a_loop_whose_length_divides_the_interval_is_sampled_evenly() {
    for (method, interval) in [(METHOD_STOCHASTIC, 256), (METHOD_HOST_TRAP, 16)] {
        let mut driver = Driver::new();
        let context = driver.context();
        let trace = driver.trace(context, method, interval, 20_000);
        driver.submit(context, &counted_loop(1 << 20), 1, 1);
        driver.finish();
        let (samples, read) = driver.samples(context, trace, 20_000);
        assert!(samples.len() > 3000 && read.lost == 0, "{read:?}");
        for index in 0..4 {
            let hits = samples.iter().filter(|sample| index_of(sample) == index).count();
            let share = 100.0 * hits as f64 / samples.len() as f64;
            assert!((share - 25.0).abs() < 3.0, "method {method}, instruction {index}: {share}");
        }
        let has_snapshot = method == METHOD_STOCHASTIC;
        assert!(samples.iter().all(|sample| (sample.snapshot != [0; 3]) == has_snapshot));
    }
}

#[test]
fn a_sample_has_the_true_lanes_and_workgroup() {
    // In workgroup g, only the lane with local index 32 + g runs instructions 5 to 7.
    let code = vec![
        local_index(0),
        Instruction::Special { destination: 1, value: Special::GroupId(0) },
        alu(Alu::Subtract, 0, Register(0), Register(1)),
        alu(Alu::Equal, 0, Register(0), Literal(32)),
        branch(0, false, 8),
        alu(Alu::Add, 2, Register(2), Literal(1)),
        alu(Alu::LessUnsigned, 1, Register(2), Literal(2000)),
        branch(1, true, 5),
        Instruction::Exit,
    ];
    let mut driver = Driver::new();
    let context = driver.context();
    let trace = driver.trace(context, METHOD_STOCHASTIC, 256, 1000);
    driver.submit(context, &counted_loop(1), 1, 1);
    let dispatch = driver.submit(context, &kernel(64, code), 9, 1);
    driver.finish();

    let (mut samples, _) = driver.samples(context, trace, 1000);
    samples.retain(|sample| (5..8).contains(&index_of(sample)));
    assert!((0..9).all(|group| samples.iter().any(|sample| sample.workgroup == [group, 0, 0])));
    for sample in samples {
        let group = sample.workgroup[0];
        assert_eq!((sample.lane_mask, sample.wave_in_group), (1 << group, 1));
        assert_eq!((sample.pc >> 32, sample.correlation_id), (dispatch.kernel.into(), dispatch.id));
        assert_eq!(sample.hardware_id, (group % UNITS as u32) << HARDWARE_UNIT_SHIFT | 1);
        let kind = sample.snapshot[0] >> SNAPSHOT_TYPE_SHIFT;
        let is_branch = [TYPE_BRANCH_TAKEN, TYPE_BRANCH_NOT_TAKEN].contains(&kind);
        assert!(if index_of(&sample) == 7 { is_branch } else { kind == TYPE_ALU });
    }
}

#[test]
fn a_trace_gets_only_its_own_waves_and_only_while_it_runs() {
    let mut driver = Driver::new();
    let contexts = [driver.context(), driver.context()];
    let traces = contexts.map(|context| driver.trace(context, METHOD_STOCHASTIC, 256, 2000));
    let sibling = driver.trace(contexts[0], METHOD_STOCHASTIC, 256, 2000);
    driver.sampling(contexts[0], SAMPLING_STOP, sibling).unwrap();
    let ids = contexts.map(|context| driver.submit(context, &counted_loop(64_000), 1, 1).id);
    driver.finish();

    assert_eq!(driver.samples(contexts[0], sibling, 1).1.produced, 0);
    for ((context, trace), id) in contexts.into_iter().zip(traces).zip(ids) {
        // Unread samples outlast a stop.
        driver.sampling(context, SAMPLING_STOP, trace).unwrap();
        let (samples, _) = driver.samples(context, trace, 2000);
        assert!(samples.len().abs_diff(1000) <= 4, "{}", samples.len());
        assert!(samples.iter().all(|sample| sample.correlation_id == id));
    }
}

#[test]
fn a_slow_reader_can_account_for_every_sample() {
    let mut driver = Driver::new();
    let context = driver.context();
    let trace = driver.trace(context, METHOD_STOCHASTIC, 256, 8);
    driver.submit(context, &counted_loop(64_000), 1, 1);
    assert!(!driver.run(3 * 256).wants_interrupt);
    assert!(driver.run(2 * 256).wants_interrupt, "the ring is half full");
    let mut delivered = 0;
    while driver.gpu.is_busy() {
        driver.run(2000);
        delivered += driver.samples(context, trace, 3).0.len() as u64;
    }
    let (rest, read) = driver.samples(context, trace, 8);
    assert!(read.lost > 0);
    assert_eq!(delivered + rest.len() as u64 + read.lost, read.produced);
    // There are 1000 whole windows, and the exit is in one more.
    assert!((1000..=1001).contains(&read.produced));
}

#[test]
fn a_host_trap_interval_is_not_cut_to_32_bits() {
    let mut driver = Driver::new();
    let context = driver.context();
    let trace = driver.trace(context, METHOD_HOST_TRAP, (1 << 32) + 16, 8);
    driver.submit(context, &counted_loop(10_000), 1, 1);
    driver.run(10_000);
    assert_eq!(driver.samples(context, trace, 8).1.produced, 0);
    driver.gpu.run(10_000, &|| ((1 << 32) + 16) * 1000);
    assert_eq!(driver.samples(context, trace, 8).1.produced, 1);
}
