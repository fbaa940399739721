//! What the counters and the stream report.

use abi::gpu::{self, MEMORY_BYTES, TIME_SLICE_CYCLES, Transfer};
use abi::profiler::*;
use gpu_isa::Operand::{Literal, Register};
use gpu_isa::{Alu, Atomic, Instruction, Space};
use perfvisor_gpu_device::Errno;

use crate::support::*;

#[test]
fn the_counters_equal_a_count_by_hand() {
    // A workgroup is a wave of 32 lanes and a wave of 8. Only lanes 0 to 9 run instructions 3 and 4.
    let (operation, value) = (Atomic::Add, Literal(1));
    let code = vec![
        local_index(0),
        alu(Alu::LessUnsigned, 1, Register(0), Literal(10)),
        branch(1, false, 5),
        alu(Alu::AddFloat, 2, Register(2), Literal(0)),
        Instruction::Atomic {
            operation,
            destination: 2,
            address: at(Space::Buffer(0), 3, 0),
            value,
        },
        Instruction::Store { address: at(Space::Shared, 3, 0), value },
        Instruction::Barrier,
        Instruction::Store { address: at(Space::Private, 3, 0), value },
        alu(Alu::Multiply, 0, Register(0), Literal(4)),
        Instruction::Load { destination: 2, address: at(Space::Buffer(0), 0, 0) },
        Instruction::Exit,
    ];
    let mut driver = Driver::new();
    let context = driver.context();
    let profiler = driver.profiler(SCOPE_CONTEXT, Some(context), 0);
    driver.start_counting(profiler);
    // The buffer is too short for the loads of the last 4 lanes.
    driver.submit(context, &kernel(40, code), 3, 36);
    let progress = driver.finish();

    for (counter, each) in [
        (SMPC_WORKGROUPS, 1),
        (SMPC_WAVES, 2),
        (SMPC_INSTRUCTIONS, 11 + 9),
        (SMPC_LANE_INSTRUCTIONS, 9 * 40 + 2 * 10),
        (SMPC_INTEGER, 3 + 3),
        (SMPC_FLOAT, 1),
        (SMPC_BUFFER, 2 + 1),
        (SMPC_SHARED, 2),
        (SMPC_PRIVATE, 2),
        (SMPC_ATOMICS, 1),
        (SMPC_BRANCHES, 2),
        (SMPC_DIVERGENT_BRANCHES, 1),
        (SMPC_BARRIERS, 2),
    ] {
        assert_eq!(driver.unit_counters(profiler, counter), [each, each, each, 0], "{counter}");
    }
    for (counter, total) in [
        (HWPM_CYCLES, 3 * 20),
        (HWPM_DISPATCHES, 1),
        (HWPM_CONTEXT_SWITCHES, 0),
        (HWPM_READ_BYTES, 3 * (10 + 36) * 4),
        (HWPM_WRITE_BYTES, 3 * 10 * 4),
        (HWPM_OUT_OF_BOUNDS, 3 * 4),
        (HWPM_RESETS, 0),
    ] {
        assert_eq!(driver.chip_counter(profiler, counter), total, "{counter}");
    }
    let traffic = (progress.dispatches, progress.read_bytes, progress.write_bytes);
    assert_eq!((progress.instructions, traffic), (60, (1, 552, 120)));
}

#[test]
fn switched_counters_see_one_context_and_global_ones_see_both() {
    // The first context needs two time slices and the second three, so they switch three times.
    let rounds = [TIME_SLICE_CYCLES as u32 * 3 / 8, TIME_SLICE_CYCLES as u32 * 5 / 8];
    let [first, second] = rounds.map(|rounds| u64::from(rounds) * 4 + 1);
    let counted_by = |wanted: &[(u32, Option<usize>, u32)]| -> Vec<(u64, u64)> {
        let mut driver = Driver::new();
        let contexts = [driver.context(), driver.context()];
        let mut profilers = Vec::new();
        for &(scope, context, flags) in wanted {
            profilers.push(driver.profiler(scope, context.map(|index| contexts[index]), flags));
            driver.start_counting(profilers[profilers.len() - 1]);
        }
        for (context, rounds) in contexts.into_iter().zip(rounds) {
            driver.submit(context, &counted_loop(rounds), 1, 1);
        }
        driver.finish();
        let read = |profiler| {
            let cycles = driver.chip_counter(profiler, HWPM_CYCLES);
            assert_eq!(driver.unit_counters(profiler, SMPC_INSTRUCTIONS), [cycles, 0, 0, 0]);
            (cycles, driver.chip_counter(profiler, HWPM_CONTEXT_SWITCHES))
        };
        profilers.into_iter().map(read).collect()
    };
    let one_each = [(SCOPE_CONTEXT, Some(0), 0), (SCOPE_CONTEXT, Some(1), 0)];
    assert_eq!(counted_by(&one_each), [(first, 1), (second, 2)]);
    assert_eq!(counted_by(&[(SCOPE_DEVICE, None, 0)]), [(first + second, 3)]);
    assert_eq!(counted_by(&[(SCOPE_DEVICE, Some(0), 0)]), [(first + second, 3)]);
    assert_eq!(counted_by(&[(SCOPE_DEVICE, Some(0), RESERVE_SWITCHED)]), [(first, 1)]);
}

#[test]
fn a_bind_that_cannot_set_up_its_second_resource_sets_up_neither() {
    let mut driver = Driver::new();
    let context = driver.context();
    let profiler = driver.profiler(SCOPE_CONTEXT, Some(context), 0);
    let hog = driver.buffer(context, MEMORY_BYTES - SAVE_AREA_BYTES).unwrap();
    assert_eq!(driver.call(IOCTL_BIND_RESOURCES, profiler, ()), Err(Errno::NOMEM));
    assert_eq!(driver.register(profiler, READ_32, REG_HWPM_CONTROL, 0), Err(Errno::INVAL));
    // The room for one save area is still there.
    driver.buffer(context, SAVE_AREA_BYTES).unwrap();
    driver.call(gpu::IOCTL_FREE_BUFFER, context, hog).unwrap();
    driver.start_counting(profiler);
}

#[test]
fn a_slow_reader_of_the_stream_can_account_for_every_record() {
    const RING_BYTES: u64 = 7 * 32;
    const INTERVAL: u64 = 100;
    let mut driver = Driver::new();
    let (context, other) = (driver.context(), driver.context());
    let profiler = driver.profiler(SCOPE_CONTEXT, Some(context), 0);
    driver.call(IOCTL_ALLOC_STREAM, profiler, RING_BYTES).unwrap();
    driver.start_counting(profiler);
    driver.register(profiler, WRITE_32, REG_STREAM_INTERVAL, INTERVAL).unwrap();
    driver.submit(context, &counted_loop(25_000), 1, 1);
    driver.submit(other, &counted_loop(25_000), 1, 1);

    let mut random = fastrand::Rng::with_seed(1);
    let (mut delivered, mut state) = (Vec::new(), GetPut::default());
    while driver.gpu.is_busy() || state.available > 0 {
        driver.run(random.u64(1..1000));
        let available = driver.call(IOCTL_UPDATE_GET_PUT, profiler, GetPut::default()).unwrap();
        let consumed = available.available.min(3 * 32);
        for read in (0..consumed).step_by(32) {
            let offset = (available.put + RING_BYTES - available.available + read) % RING_BYTES;
            let (transfer, mut record) =
                (Transfer { offset, size: 32, ..Transfer::default() }, [Record::default()]);
            driver.call_with(IOCTL_READ_STREAM, profiler, transfer, &mut record).unwrap();
            delivered.extend(record);
        }
        let update = GetPut { consumed, ..GetPut::default() };
        state = driver.call(IOCTL_UPDATE_GET_PUT, profiler, update).unwrap();
    }

    assert!(state.lost > 0 && state.flags == STREAM_OVERFLOW);
    assert_eq!((delivered.len() as u64 + state.lost, state.produced), (1000, 1000));
    assert!(delivered.is_sorted_by(|a, b| a.cycles < b.cycles && a.timestamp < b.timestamp));
    for record in delivered {
        // Each round of four cycles stores a word in each of 32 lanes.
        assert_eq!((record.cycles % INTERVAL, record.write_bytes), (0, record.cycles * 32));
    }
}
