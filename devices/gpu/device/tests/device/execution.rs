//! Divergence, barriers, bounds, time slices, the watchdog and the limits of memory.

use abi::gpu::*;
use abi::profiler::{HWPM_OUT_OF_BOUNDS, HWPM_RESETS, SCOPE_DEVICE};
use gpu_isa::Operand::{Literal, Register};
use gpu_isa::{Alu, Instruction, Kernel, Space};
use perfvisor_gpu_device::Errno;

use crate::support::*;

const OUT: Space = Space::Buffer(0);

fn endless() -> Kernel {
    kernel(32, vec![Instruction::Jump { target: 0 }])
}

#[test]
fn lanes_leave_a_loop_one_by_one_and_go_on_together() {
    let code = vec![
        local_index(0),
        alu(Alu::Add, 1, Register(1), Literal(1)),
        alu(Alu::LessEqualUnsigned, 2, Register(1), Register(0)),
        branch(2, true, 1),
        alu(Alu::Multiply, 0, Register(0), Literal(4)),
        Instruction::Store { address: at(OUT, 0, 0), value: Register(1) },
        Instruction::Exit,
    ];
    let mut driver = Driver::new();
    let context = driver.context();
    let dispatch = driver.submit(context, &kernel(5, code), 1, 6);
    assert_eq!(driver.finish().instructions, 1 + 5 * 3 + 3);
    assert_eq!(driver.read(context, dispatch.buffers[0], 6), [1, 2, 3, 4, 5, 0]);
}

#[test]
fn a_barrier_waits_for_slow_waves_and_not_for_ended_ones() {
    // Wave 2 exits at once. Wave 1 counts to 1000 before it writes what wave 0 reads.
    let code = vec![
        local_index(0),
        alu(Alu::ShiftRightUnsigned, 0, Register(0), Literal(5)),
        branch(0, false, 9),
        alu(Alu::Equal, 1, Register(0), Literal(2)),
        branch(1, true, 13),
        alu(Alu::Add, 2, Register(2), Literal(1)),
        alu(Alu::LessUnsigned, 1, Register(2), Literal(1000)),
        branch(1, true, 5),
        Instruction::Store { address: at(Space::Shared, 3, 0), value: Register(2) },
        Instruction::Barrier,
        branch(0, true, 13),
        Instruction::Load { destination: 2, address: at(Space::Shared, 3, 0) },
        Instruction::Store { address: at(OUT, 3, 0), value: Register(2) },
        Instruction::Exit,
    ];
    let mut driver = Driver::new();
    let context = driver.context();
    let dispatch = driver.submit(context, &kernel(96, code), 1, 1);
    driver.finish();
    assert_eq!(driver.read(context, dispatch.buffers[0], 1), [1000]);
}

#[test]
fn an_access_out_of_bounds_reads_zero_writes_nothing_and_is_counted() {
    for (space, size) in [(OUT, 8), (Space::Shared, 256), (Space::Private, 8)] {
        for (base, offset) in [(size, 0), (0, size), (2, 0), (u32::MAX - 3, 4)] {
            let code = vec![
                alu(Alu::Move, 0, Literal(base), Literal(0)),
                Instruction::Store { address: at(space, 0, offset), value: Literal(7) },
                Instruction::Load { destination: 0, address: at(space, 0, offset) },
                Instruction::Load { destination: 1, address: at(space, 3, 0) },
                alu(Alu::Or, 0, Register(0), Register(1)),
                Instruction::Store { address: at(OUT, 3, 4), value: Register(0) },
                Instruction::Exit,
            ];
            let mut driver = Driver::new();
            let (context, profiler) = (driver.context(), driver.profiler(SCOPE_DEVICE, None, 0));
            driver.start_counting(profiler);
            let dispatch = driver.submit(context, &kernel(2, code), 1, 2);
            driver.finish();
            assert_eq!(driver.read(context, dispatch.buffers[0], 2), [0, 0], "{space} {base}");
            assert_eq!(driver.chip_counter(profiler, HWPM_OUT_OF_BOUNDS), 4);
        }
    }
}

#[test]
fn the_watchdog_resets_an_endless_context_and_no_other() {
    let mut driver = Driver::new();
    let (stuck, other) = (driver.context(), driver.context());
    let profiler = driver.profiler(SCOPE_DEVICE, None, 0);
    driver.start_counting(profiler);
    let watchdog_cycles = 5 * TIME_SLICE_CYCLES;
    let dispatch = Dispatch { watchdog_cycles, ..driver.prepare(stuck, &endless(), 9, 1) };
    driver.call(IOCTL_DISPATCH, stuck, dispatch).unwrap();
    let behind = driver.submit(stuck, &counted_loop(10), 1, 1);
    let beside = driver.submit(other, &counted_loop(10), 1, 1);

    assert!(driver.run(2 * TIME_SLICE_CYCLES).wants_interrupt);
    assert_eq!(driver.call(IOCTL_WAIT, other, ()), Ok(()));
    assert_eq!(driver.read(other, beside.buffers[0], 1), [10]);
    assert_eq!(driver.call(IOCTL_WAIT, stuck, ()), Err(Errno::AGAIN));

    assert!(driver.finish().wants_interrupt);
    assert_eq!(driver.chip_counter(profiler, HWPM_RESETS), 1);
    assert_eq!(driver.read(stuck, behind.buffers[0], 1), [0]);
    assert_eq!(driver.call(IOCTL_DISPATCH, stuck, behind), Err(Errno::CANCELED));
    assert_eq!(driver.call(IOCTL_WAIT, stuck, ()), Err(Errno::TIMEDOUT));
    driver.call(IOCTL_DISPATCH, stuck, behind).unwrap();
    driver.finish();
    assert_eq!(driver.read(stuck, behind.buffers[0], 1), [10]);
}

#[test]
fn a_kernel_that_ends_on_its_last_cycle_is_not_reset() {
    for (watchdog_cycles, outcome) in [(41, Ok(())), (40, Err(Errno::TIMEDOUT))] {
        let mut driver = Driver::new();
        let context = driver.context();
        let dispatch = driver.prepare(context, &counted_loop(10), 1, 1);
        driver.call(IOCTL_DISPATCH, context, Dispatch { watchdog_cycles, ..dispatch }).unwrap();
        assert_eq!(driver.finish().instructions, watchdog_cycles);
        assert_eq!(driver.call(IOCTL_WAIT, context, ()), outcome);
    }
}

#[test]
fn waves_take_device_memory_and_a_reset_gives_everything_back() {
    let mut driver = Driver::new();
    let context = driver.context();
    let heavy = Kernel { registers: 256, private_bytes: 4096, ..kernel(1024, endless().code) };
    let dispatch = driver.prepare(context, &heavy, MAX_GROUPS, 1);
    let hog = driver.buffer(context, MEMORY_BYTES - (1 << 20)).unwrap();
    assert_eq!(driver.call(IOCTL_DISPATCH, context, dispatch), Err(Errno::NOMEM));
    driver.call(IOCTL_FREE_BUFFER, context, hog).unwrap();
    driver.call(IOCTL_DISPATCH, context, dispatch).unwrap();
    assert_eq!(driver.buffer(context, MEMORY_BYTES - (1 << 20)), Err(Errno::NOMEM));
    // Setting up a workgroup this large uses up the budget.
    assert_eq!(driver.run(1000).instructions, 64);

    driver.profiler(SCOPE_DEVICE, None, 0);
    driver.trace(context, METHOD_STOCHASTIC, 256, 8);
    driver.gpu.reset();
    assert!(!driver.gpu.is_busy());
    assert_eq!(driver.call(IOCTL_WAIT, context, ()), Err(Errno::BADF));
    let context = driver.context();
    let hog = driver.buffer(context, MEMORY_BYTES).unwrap();
    driver.call(IOCTL_FREE_BUFFER, context, hog).unwrap();
    driver.profiler(SCOPE_DEVICE, None, 0);
    driver.trace(context, METHOD_STOCHASTIC, 512, 8);
}
