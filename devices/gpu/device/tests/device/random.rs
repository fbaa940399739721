//! Seeded random commands and code objects, which must neither panic nor hang the device.

use abi::gpu::{self, Dispatch, MEMORY_BYTES, METHOD_HOST_TRAP, METHOD_STOCHASTIC};
use abi::{ioctl, profiler};
use choices::Rng;
use gpu_isa::{Address, Alu, Atomic, Instruction, Kernel, Operand, Space, Special};
use zerocopy::IntoBytes;

use crate::support::*;

const REQUESTS: [u32; 21] = [
    gpu::IOCTL_CREATE_BUFFER,
    gpu::IOCTL_FREE_BUFFER,
    gpu::IOCTL_WRITE_BUFFER,
    gpu::IOCTL_READ_BUFFER,
    gpu::IOCTL_LOAD_KERNEL,
    gpu::IOCTL_FREE_KERNEL,
    gpu::IOCTL_DISPATCH,
    gpu::IOCTL_WAIT,
    gpu::IOCTL_SAMPLING,
    gpu::IOCTL_READ_SAMPLES,
    profiler::IOCTL_BIND_CONTEXT,
    profiler::IOCTL_RESERVE,
    profiler::IOCTL_RELEASE,
    profiler::IOCTL_ALLOC_STREAM,
    profiler::IOCTL_FREE_STREAM,
    profiler::IOCTL_BIND_RESOURCES,
    profiler::IOCTL_UNBIND_RESOURCES,
    profiler::IOCTL_UPDATE_GET_PUT,
    profiler::IOCTL_EXEC_REG_OPS,
    profiler::IOCTL_UNBIND_CONTEXT,
    profiler::IOCTL_READ_STREAM,
];

/// Mostly the small numbers that get past the first check, and the edges of the range.
fn word(random: &mut Rng) -> u32 {
    match random.u8(..16) {
        0..6 => 0,
        6..9 => 1,
        9..12 => random.u32(..6),
        12 => 1 << random.u32(..32),
        13 => u32::MAX - random.u32(..8),
        14 => 0x1000 * random.u32(1..3) + 0x100 * random.u32(..2) + 4 * random.u32(..4),
        _ => random.u32(..),
    }
}

fn instruction(random: &mut Rng, length: u32) -> Instruction {
    let sources = [(); 3].map(|()| match random.bool() {
        true => Operand::Register(random.u32(..4)),
        false => Operand::Literal(word(random)),
    });
    let space = random.choice([Space::Buffer(0), Space::Shared, Space::Private]).unwrap();
    let address = Address { space, base: sources[0], offset: word(random) };
    let (destination, value, target) = (random.u32(..4), sources[1], random.u32(..length));
    match random.u8(..16) {
        0 => Instruction::Exit,
        1 => Instruction::Barrier,
        2 => Instruction::Jump { target },
        3..6 => Instruction::Branch { condition: value, when: random.bool(), target },
        6 | 7 => Instruction::Special { destination, value: Special::LocalId(random.u8(..3)) },
        8 => Instruction::Size { destination, space },
        9 => Instruction::Load { destination, address },
        10 => Instruction::Store { address, value },
        11 => {
            let operation = *random.choice(Atomic::ALL).unwrap();
            Instruction::Atomic { operation, destination, address, value }
        }
        _ => {
            Instruction::Alu { operation: *random.choice(Alu::ALL).unwrap(), destination, sources }
        }
    }
}

fn code_object(random: &mut Rng) -> Vec<u8> {
    let length = random.u32(1..24);
    let code =
        (0..length).map(|_| instruction(random, length)).chain([Instruction::Exit]).collect();
    let workgroup_size = [random.u32(1..20), random.u32(1..5), random.u32(1..3)];
    let mut object = Kernel { workgroup_size, ..kernel(1, code) }.encode();
    for _ in 0..random.usize(..3) {
        let index = random.usize(..object.len());
        object[index] ^= 1 << random.u8(..8);
    }
    object
}

/// A fuzz harness. Returns whether the code object ran.
pub fn fuzz_code_object(input: &[u8]) -> bool {
    let mut random = Rng::from_bytes(input);
    let mut driver = Driver::new();
    let context = driver.context();
    let Ok(kernel) = driver.load(context, code_object(&mut random)) else { return false };
    let groups = [(); 3].map(|()| random.choice([1, 2, gpu::MAX_GROUPS]).unwrap());
    let mut dispatch = Dispatch { kernel, groups, watchdog_cycles: 2000, ..Dispatch::default() };
    dispatch.buffers[0] = driver.buffer(context, 64).unwrap();
    driver.trace(context, METHOD_STOCHASTIC, 256, 4);
    let ran = driver.call(gpu::IOCTL_DISPATCH, context, dispatch).is_ok();
    assert!(driver.finish().instructions <= 2000 && !driver.gpu.is_busy());
    ran
}

#[test]
fn random_code_objects_are_refused_or_end() {
    let ran = choices::inputs(3000, 512).filter(|input| fuzz_code_object(input)).count();
    assert!((1000..2900).contains(&ran), "{ran} ran");
}

/// Two contexts at work, with every kind of observer.
fn busy_device() -> Driver {
    let mut driver = Driver::new();
    for method in [METHOD_STOCHASTIC, METHOD_HOST_TRAP] {
        let context = driver.context();
        let handle = driver.profiler(profiler::SCOPE_CONTEXT, Some(context), 0);
        driver.call(profiler::IOCTL_ALLOC_STREAM, handle, 128_u64).unwrap();
        driver.start_counting(handle);
        driver.register(handle, profiler::WRITE_32, profiler::REG_STREAM_INTERVAL, 50).unwrap();
        driver.trace(context, method, 256, 4);
        driver.submit(context, &counted_loop(500), 2, 64);
    }
    driver
}

/// A fuzz harness. Returns how many commands got past their checks.
pub fn fuzz_commands(input: &[u8]) -> u32 {
    let other_ops =
        [gpu::OP_OPEN, gpu::OP_POLL, profiler::OP_OPEN, gpu::OP_CLOSE, profiler::OP_CLOSE];
    let mut random = Rng::from_bytes(input);
    let mut driver = busy_device();
    let (mut accepted, mut handles) = (0, vec![1, 2]);
    while random.has_input() {
        let request = random.choice(REQUESTS).unwrap();
        let (op, size) = match random.u8(..40) {
            0 => (word(&mut random), random.usize(..64)),
            1 | 2 => (random.choice(other_ops).unwrap(), 4 * random.usize(..2)),
            _ => (op(request), ioctl::size(request)),
        };
        let size = size + random.choice([0, 0, 0, 4, 24, 40, 64]).unwrap();
        let mut words: Vec<_> = (0..size.div_ceil(4)).map(|_| word(&mut random)).collect();
        let handle = random.u32(1..4);
        if let Ok(handle) = driver.command(op, handle, &mut words.as_mut_bytes()[..size]) {
            accepted += 1;
            handles.push(handle);
        }
        let (op, offset) = (random.u8(..7), word(&mut random));
        let value = u64::from(word(&mut random)) << random.choice([0, 32]).unwrap();
        let _ = driver.register(handle, op, offset, value);
        let _ = driver.sampling(handle, random.u32(..6), random.u32(..4));
        driver.run(random.u64(..60));
    }

    for handle in handles {
        let _ = driver.command(gpu::OP_CLOSE, handle, &mut []);
        let _ = driver.command(profiler::OP_CLOSE, handle, &mut []);
    }
    let context = driver.context();
    assert!(driver.buffer(context, MEMORY_BYTES).is_ok(), "device memory has leaked");
    driver.profiler(profiler::SCOPE_DEVICE, None, 0);
    accepted
}

#[test]
fn random_commands_leak_nothing() {
    let accepted: u32 = choices::inputs(400, 8192).map(|input| fuzz_commands(&input)).sum();
    assert!(accepted > 2000, "only {accepted} commands got past their checks");
}
