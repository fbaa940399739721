//! Saving and restoring, at any cycle and from any file.

use abi::gpu::{self, MEMORY_BYTES, METHOD_HOST_TRAP, METHOD_STOCHASTIC};
use abi::profiler::{self, GetPut, HWPM_CYCLES, SMPC_INSTRUCTIONS};
use gpu_isa::Operand::{Literal, Register};
use gpu_isa::{Alu, Atomic, Instruction, Kernel, Space};
use perfvisor_gpu_device::{Gpu, Policy};
use snapshot::Section;

use crate::support::*;

const CONTEXTS: [u32; 2] = [1, 2];
/// A context's code object was its first buffer.
const OUTPUT: u32 = 2;
/// What the device of [`at_work`] saved after 690 cycles, in the release that wrote version 1.
const VERSION_1: &str = include_str!("gpu-profiler-1.hex");

/// Each lane loops once more than the last, through private and shared memory. After a barrier it
/// adds the workgroup's total to a word of its own.
fn diverging(lanes: u32) -> Kernel {
    let add = |address, value| {
        let value = Register(value);
        Instruction::Atomic { operation: Atomic::Add, destination: 2, address, value }
    };
    let code = vec![
        local_index(0),
        Instruction::Load { destination: 1, address: at(Space::Private, 3, 0) },
        alu(Alu::Add, 1, Register(1), Literal(1)),
        Instruction::Store { address: at(Space::Private, 3, 0), value: Register(1) },
        add(at(Space::Shared, 3, 0), 1),
        alu(Alu::LessUnsigned, 2, Register(0), Register(1)),
        branch(2, false, 1),
        Instruction::Barrier,
        Instruction::Load { destination: 1, address: at(Space::Shared, 3, 0) },
        alu(Alu::Add, 0, Register(0), Register(0)),
        alu(Alu::Add, 0, Register(0), Register(0)),
        add(at(Space::Buffer(0), 0, 0), 1),
        Instruction::Exit,
    ];
    Kernel { shared_bytes: 4, private_bytes: 4, ..kernel(lanes, code) }
}

/// Two contexts with two dispatches each, and every kind of observer.
fn at_work() -> Driver {
    let mut driver = Driver::new();
    for (method, interval, groups) in [(METHOD_STOCHASTIC, 256, 2), (METHOD_HOST_TRAP, 16, 5)] {
        let context = driver.context();
        let handle = driver.profiler(profiler::SCOPE_CONTEXT, Some(context), 0);
        driver.call(profiler::IOCTL_ALLOC_STREAM, handle, 128_u64).unwrap();
        driver.start_counting(handle);
        driver.register(handle, profiler::WRITE_32, profiler::REG_STREAM_INTERVAL, 300).unwrap();
        driver.trace(context, method, interval, 6);
        let dispatch = driver.submit(context, &diverging(40), groups, 40);
        driver.call(gpu::IOCTL_DISPATCH, context, dispatch).unwrap();
    }
    driver
}

/// All that the guest can find out, once the work is done.
fn outcome(driver: &mut Driver) -> impl PartialEq + std::fmt::Debug + use<> {
    CONTEXTS.map(|handle| {
        let stream = driver.call(profiler::IOCTL_UPDATE_GET_PUT, handle, GetPut::default());
        let mut records = [0_u64; 16];
        let transfer = gpu::Transfer { size: 128, ..gpu::Transfer::default() };
        driver.call_with(profiler::IOCTL_READ_STREAM, handle, transfer, &mut records).unwrap();
        let counters = driver.unit_counters(handle, SMPC_INSTRUCTIONS);
        let samples = driver.samples(handle, handle, 8);
        (driver.read(handle, OUTPUT, 40), stream, records, counters, samples)
    })
}

#[test]
fn moving_to_another_gpu_at_every_step_changes_nothing() {
    for step in [1, 37, 1000] {
        let (mut steady, mut moved) = (at_work(), at_work());
        for vm in 2.. {
            let section = moved.gpu.save(vm.into());
            moved.gpu = Gpu::new(vm, ALLOW_ALL);
            assert_eq!(moved.gpu.restore(&section), Ok(vm.into()));
            assert_eq!(moved.run(step), steady.run(step));
            if !steady.gpu.is_busy() {
                break;
            }
        }
        assert_eq!(outcome(&mut moved), outcome(&mut steady));
    }
}

#[test]
fn version_1_opens_and_runs_to_the_right_result() {
    let digits: Vec<_> = VERSION_1.chars().filter_map(|digit| digit.to_digit(16)).collect();
    let body = digits.chunks(2).map(|pair| (pair[0] << 4 | pair[1]) as u8).collect();
    let (mut driver, mut steady) = (Driver::new(), at_work());
    driver.gpu.restore(&Section::from_parts("gpu-profiler", 1, body)).unwrap();
    assert_eq!(driver.finish().instructions + 690, steady.finish().instructions);
    let total: u32 = (1..=40).map(|rounds| rounds * (rounds + 1) / 2).sum();
    for (handle, groups) in CONTEXTS.into_iter().zip([2, 5]) {
        assert_eq!(driver.read(handle, OUTPUT, 40), [2 * groups * total; 40]);
        assert_eq!(
            driver.chip_counter(handle, HWPM_CYCLES),
            steady.chip_counter(handle, HWPM_CYCLES)
        );
    }
    assert_eq!(driver.samples(1, 1, 8).1, steady.samples(1, 1, 8).1);
}

#[test]
fn a_state_that_the_policy_forbids_is_refused() {
    let mut profiled = Driver::new();
    profiled.profiler(profiler::SCOPE_DEVICE, None, 0);
    for (driver, policy) in [
        (at_work(), Policy { pc_sampling: false, ..ALLOW_ALL }),
        (profiled, Policy { device_scope: false, ..ALLOW_ALL }),
    ] {
        assert!(Gpu::new(1, ALLOW_ALL).restore(&driver.gpu.save(0)).is_ok());
        assert!(Gpu::new(1, policy).restore(&driver.gpu.save(0)).is_err());
    }
}

#[test]
fn a_tampered_state_is_refused_or_runs_and_leaks_nothing() {
    let mut original = at_work();
    original.run(700);
    let (accepted, refused): (Vec<_>, _) =
        original.gpu.save(0).tampered().partition(is_restored_and_sound);
    let (accepted, refused) = (accepted.len(), refused.len());
    assert!(accepted > 200 && refused > 200, "{accepted} accepted, {refused} refused");
}

/// Whether `section` is restored. If it is, it must run, save and leak nothing.
fn is_restored_and_sound(section: &Section) -> bool {
    let mut driver = Driver::new();
    if driver.gpu.restore(section).is_err() {
        return false;
    }
    driver.run(20_000);
    assert_eq!(Gpu::new(1, ALLOW_ALL).restore(&driver.gpu.save(0)), Ok(0));
    driver.gpu.reset();
    let context = driver.context();
    assert!(driver.buffer(context, MEMORY_BYTES).is_ok());
    true
}

/// A fuzz harness: several changes at once, to the state at any cycle.
pub fn fuzz(input: &[u8]) -> bool {
    let (mut original, mut random) = (at_work(), choices::Rng::from_bytes(input));
    original.run(random.u64(..2000));
    let count = random.u8(1..5);
    let change = |section: Section, _| section.mutated(|| random.u64(..));
    is_restored_and_sound(&(0..count).fold(original.gpu.save(0), change))
}

#[test]
fn a_randomly_changed_state_is_refused_or_runs() {
    let restored = choices::inputs(100, 64).filter(|input| fuzz(input)).count();
    assert!((5..95).contains(&restored), "{restored} were restored");
}
