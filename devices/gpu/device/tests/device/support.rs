//! A driver for the tests, and a few words of assembly.

use std::cell::Cell;

use abi::gpu::*;
use abi::ioctl;
use abi::profiler::{self, BindContext, RegOp, RegOps, Reserve};
use gpu_isa::Operand::{Literal, Register};
use gpu_isa::{Address, Alu, Instruction, Kernel, Operand, Space, Special};
use perfvisor_gpu_device::{Gpu, Policy, Progress, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const ALLOW_ALL: Policy = Policy { pc_sampling: true, device_scope: true };
/// How far the clock moves each time that it is read.
const CLOCK_STEP_NS: u64 = 3000;

pub struct Driver {
    pub gpu: Gpu,
    now: Cell<u64>,
}

/// The command of an ioctl of either group.
pub fn op(request: u32) -> u32 {
    let is_profiler = request >> 8 & 0xff == u32::from(b'P');
    ioctl::number(request) + if is_profiler { profiler::OP_BASE } else { 0 }
}

impl Driver {
    pub fn new() -> Self {
        Self { gpu: Gpu::new(1, ALLOW_ALL), now: Cell::new(0) }
    }

    pub fn command(&mut self, op: u32, mut handle: u32, payload: &mut [u8]) -> Result<u32> {
        self.gpu.execute(op, &mut handle, payload, self.now.get()).map(|()| handle)
    }

    pub fn call_with<T, U>(
        &mut self,
        request: u32,
        handle: u32,
        head: T,
        tail: &mut [U],
    ) -> Result<T>
    where
        T: FromBytes + IntoBytes + Immutable,
        U: FromBytes + IntoBytes + Immutable,
    {
        let mut payload = [head.as_bytes(), tail.as_bytes()].concat();
        self.command(op(request), handle, &mut payload)?;
        let (head, rest) = T::read_from_prefix(&payload).ok().unwrap();
        tail.as_mut_bytes().copy_from_slice(rest);
        Ok(head)
    }

    pub fn call<T>(&mut self, request: u32, handle: u32, argument: T) -> Result<T>
    where
        T: FromBytes + IntoBytes + Immutable,
    {
        self.call_with::<T, u8>(request, handle, argument, &mut [])
    }

    pub fn context(&mut self) -> u32 {
        self.command(OP_OPEN, 0, &mut []).unwrap()
    }

    pub fn buffer(&mut self, context: u32, size: u64) -> Result<u32> {
        Ok(self.call(IOCTL_CREATE_BUFFER, context, Buffer { size, ..Buffer::default() })?.handle)
    }

    pub fn read(&mut self, context: u32, buffer: u32, count: usize) -> Vec<u32> {
        let mut words = vec![0; count];
        let transfer = Transfer { buffer, size: count as u32 * 4, ..Transfer::default() };
        self.call_with(IOCTL_READ_BUFFER, context, transfer, &mut words).unwrap();
        words
    }

    pub fn load(&mut self, context: u32, mut object: Vec<u8>) -> Result<u32> {
        let buffer = self.buffer(context, object.len() as u64)?;
        let transfer = Transfer { buffer, size: object.len() as u32, ..Transfer::default() };
        self.call_with(IOCTL_WRITE_BUFFER, context, transfer, &mut object)?;
        let kernel = self.call(IOCTL_LOAD_KERNEL, context, buffer);
        self.call(IOCTL_FREE_BUFFER, context, buffer).and(kernel)
    }

    /// A dispatch of `groups` workgroups, with a new buffer of `words` in slot 0.
    pub fn prepare(&mut self, context: u32, kernel: &Kernel, groups: u32, words: u64) -> Dispatch {
        let kernel = self.load(context, kernel.encode()).unwrap();
        let mut dispatch = Dispatch { kernel, groups: [groups, 1, 1], ..Dispatch::default() };
        dispatch.buffers[0] = self.buffer(context, words * 4).unwrap();
        dispatch
    }

    pub fn submit(&mut self, context: u32, kernel: &Kernel, groups: u32, words: u64) -> Dispatch {
        let dispatch = self.prepare(context, kernel, groups, words);
        self.call(IOCTL_DISPATCH, context, dispatch).unwrap()
    }

    pub fn run(&mut self, budget: u64) -> Progress {
        self.gpu.run(budget, &|| self.now.replace(self.now.get() + CLOCK_STEP_NS))
    }

    pub fn finish(&mut self) -> Progress {
        self.run(u64::MAX)
    }

    /// A profiler that holds both resources.
    pub fn profiler(&mut self, mut scope: u32, context: Option<u32>, flags: u32) -> u32 {
        let handle = self.command(profiler::OP_OPEN, 0, scope.as_mut_bytes()).unwrap();
        let descriptor = if context.is_some() { 0 } else { -1 };
        let request = BindContext { descriptor, handle: context.unwrap_or(0) };
        self.call(profiler::IOCTL_BIND_CONTEXT, handle, request).unwrap();
        for resource in [profiler::RESOURCE_HWPM, profiler::RESOURCE_SMPC] {
            self.call(profiler::IOCTL_RESERVE, handle, Reserve { resource, flags }).unwrap();
        }
        handle
    }

    pub fn register(&mut self, handle: u32, op: u8, offset: u32, value: u64) -> Result<u64> {
        let mut ops = [RegOp { op, offset, value, ..RegOp::default() }];
        let batch = RegOps { count: 1, ..RegOps::default() };
        self.call_with(profiler::IOCTL_EXEC_REG_OPS, handle, batch, &mut ops).map(|_| ops[0].value)
    }

    pub fn start_counting(&mut self, handle: u32) {
        self.call(profiler::IOCTL_BIND_RESOURCES, handle, ()).unwrap();
        for control in [profiler::REG_HWPM_CONTROL, profiler::REG_SMPC_CONTROL] {
            self.register(handle, profiler::WRITE_32, control, 1).unwrap();
        }
    }

    pub fn chip_counter(&mut self, handle: u32, number: usize) -> u64 {
        let offset = profiler::REG_HWPM_COUNTERS + number as u32 * 8;
        self.register(handle, profiler::READ_64, offset, 0).unwrap()
    }

    pub fn unit_counters(&mut self, handle: u32, number: usize) -> [u64; UNITS] {
        std::array::from_fn(|unit| {
            let first = profiler::REG_SMPC_COUNTERS + unit as u32 * profiler::REG_SMPC_STRIDE;
            self.register(handle, profiler::READ_64, first + number as u32 * 8, 0).unwrap()
        })
    }

    pub fn sampling(&mut self, context: u32, op: u32, trace_id: u32) -> Result {
        let request = Sampling { op, trace_id, gpu_id: ID, ..Sampling::default() };
        self.call(IOCTL_SAMPLING, context, request).map(drop)
    }

    /// A running trace with room for `samples`.
    pub fn trace(&mut self, context: u32, method: u32, interval: u64, samples: u64) -> u32 {
        let unit = if method == METHOD_STOCHASTIC { UNIT_CYCLES } else { UNIT_MICROSECONDS };
        let mut formats = [Format { method, unit, interval, ..Format::default() }];
        let (op, ring_bytes) = (SAMPLING_CREATE, samples * size_of::<Sample>() as u64);
        let request =
            Sampling { op, gpu_id: ID, format_count: 1, ring_bytes, ..Sampling::default() };
        let id = self.call_with(IOCTL_SAMPLING, context, request, &mut formats).unwrap().trace_id;
        self.sampling(context, SAMPLING_START, id).unwrap();
        id
    }

    pub fn samples(
        &mut self,
        context: u32,
        trace_id: u32,
        count: u32,
    ) -> (Vec<Sample>, ReadSamples) {
        let mut samples = vec![Sample::default(); count as usize];
        let read = ReadSamples { trace_id, count, ..ReadSamples::default() };
        let read = self.call_with(IOCTL_READ_SAMPLES, context, read, &mut samples).unwrap();
        samples.truncate(read.count as usize);
        (samples, read)
    }
}

pub fn kernel(lanes: u32, code: Vec<Instruction>) -> Kernel {
    let workgroup_size = [lanes, 1, 1];
    Kernel { workgroup_size, registers: 4, bindings: 1, shared_bytes: 256, private_bytes: 8, code }
}

pub fn alu(operation: Alu, destination: u32, a: Operand, b: Operand) -> Instruction {
    Instruction::Alu { operation, destination, sources: [a, b, Operand::ZERO] }
}

pub fn local_index(destination: u32) -> Instruction {
    Instruction::Special { destination, value: Special::LocalIndex }
}

pub fn at(space: Space, register: u32, offset: u32) -> Address {
    Address { space, base: Register(register), offset }
}

pub fn branch(register: u32, when: bool, target: u32) -> Instruction {
    Instruction::Branch { condition: Register(register), when, target }
}

/// One wave that goes `rounds` times through four instructions, and then exits.
pub fn counted_loop(rounds: u32) -> Kernel {
    kernel(
        32,
        vec![
            alu(Alu::Add, 0, Register(0), Literal(1)),
            Instruction::Store { address: at(Space::Buffer(0), 3, 0), value: Register(0) },
            alu(Alu::LessUnsigned, 1, Register(0), Literal(rounds)),
            branch(1, true, 0),
            Instruction::Exit,
        ],
    )
}
