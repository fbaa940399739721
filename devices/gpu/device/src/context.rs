//! A context: one client's buffers, kernels and queue.

use std::collections::VecDeque;

use abi::gpu::{
    self, DEFAULT_WATCHDOG_CYCLES, Dispatch, MAX_GROUPS, MAX_OBJECTS, MAX_QUEUED,
    MAX_WATCHDOG_CYCLES, Transfer,
};
use gpu_isa::{Instruction, Kernel};
use zerocopy::IntoBytes;

use crate::execute::Grid;
use crate::handles::Handles;
use crate::state::{ContextState, DispatchState, Restored, check, fill, invalid};
use crate::{Errno, FreeMemory, Result, require};

pub type Buffers = Handles<Vec<u32>>;

#[derive(Clone, Default)]
pub struct Context {
    pub buffers: Buffers,
    pub kernels: Handles<Kernel>,
    /// Only the first has begun.
    pub queue: VecDeque<Grid>,
    /// The watchdog has emptied the queue, and the client has not been told yet.
    pub was_reset: bool,
}

fn kernel_bytes(instructions: usize) -> u64 {
    (instructions * size_of::<Instruction>()) as u64
}

fn decode_kernel(object: &[u8]) -> Result<Kernel> {
    require(object.len() <= Kernel::MAX_BYTES, Errno::NOEXEC)?;
    let mut kernel = Kernel::decode(object).map_err(|_| Errno::NOEXEC)?;
    kernel.code.shrink_to_fit();
    Ok(kernel)
}

/// The bytes of `memory` that `transfer` names, if the command carries as many.
pub fn window<'a>(memory: &'a mut [u8], transfer: &Transfer, data: &[u8]) -> Result<&'a mut [u8]> {
    require(data.len() == transfer.size as usize, Errno::INVAL)?;
    let rest = memory.get_mut(transfer.offset as usize..).ok_or(Errno::INVAL)?;
    rest.get_mut(..data.len()).ok_or(Errno::INVAL)
}

impl Context {
    pub fn memory_bytes(&self) -> u64 {
        let buffers = self.buffers.values().map(|words| words.as_bytes().len() as u64);
        let kernels = self.kernels.values().map(|kernel| kernel_bytes(kernel.code.len()));
        buffers.chain(kernels).sum::<u64>() + self.wave_bytes()
    }

    /// Dispatches run one at a time, so the queue needs room for the waves of the largest.
    fn wave_bytes(&self) -> u64 {
        self.queue.iter().map(Grid::memory_bytes).max().unwrap_or(0)
    }

    pub fn create_buffer(&mut self, buffer: &mut gpu::Buffer, free: FreeMemory) -> Result {
        let is_whole = buffer.size != 0 && buffer.size.is_multiple_of(4);
        require(is_whole && buffer.reserved == 0, Errno::INVAL)?;
        free.check(buffer.size)?;
        buffer.handle = self.buffers.add(vec![0; buffer.size as usize / 4], MAX_OBJECTS)?;
        Ok(())
    }

    pub fn free_buffer(&mut self, handle: u32) -> Result {
        require(self.buffers.contains_key(&handle), Errno::INVAL)?;
        let is_bound = self.queue.iter().any(|grid| grid.dispatch.buffers.contains(&handle));
        require(!is_bound, Errno::BUSY)?;
        self.buffers.remove(&handle);
        Ok(())
    }

    pub fn buffer_bytes(&mut self, handle: u32) -> Result<&mut [u8]> {
        Ok(self.buffers.get_mut(&handle).ok_or(Errno::INVAL)?.as_mut_bytes())
    }

    /// The kernel is a decoded copy, so later writes to the buffer cannot get past the validator.
    pub fn load_kernel(&mut self, buffer: u32, free: FreeMemory) -> Result<u32> {
        let kernel = decode_kernel(self.buffer_bytes(buffer)?)?;
        free.check(kernel_bytes(kernel.code.len()))?;
        self.kernels.add(kernel, MAX_OBJECTS)
    }

    pub fn free_kernel(&mut self, handle: u32) -> Result {
        require(!self.queue.iter().any(|grid| grid.dispatch.kernel == handle), Errno::BUSY)?;
        self.kernels.remove(&handle).map(drop).ok_or(Errno::INVAL)
    }

    pub fn dispatch(&mut self, mut dispatch: Dispatch, free: FreeMemory) -> Result {
        require(!self.was_reset, Errno::CANCELED)?;
        let kernel = self.kernels.get(&dispatch.kernel).ok_or(Errno::INVAL)?;
        let (bound, unused) = dispatch.buffers.split_at(kernel.bindings as usize);
        let is_valid = bound.iter().all(|handle| self.buffers.contains_key(handle))
            && unused.iter().all(|&handle| handle == 0)
            && dispatch.groups.iter().all(|count| (1..=MAX_GROUPS).contains(count))
            && dispatch.watchdog_cycles <= MAX_WATCHDOG_CYCLES;
        require(is_valid, Errno::INVAL)?;
        require(self.queue.len() < MAX_QUEUED, Errno::AGAIN)?;
        if dispatch.watchdog_cycles == 0 {
            dispatch.watchdog_cycles = DEFAULT_WATCHDOG_CYCLES;
        }
        let grid = Grid::new(dispatch, kernel);
        free.check(grid.memory_bytes().saturating_sub(self.wave_bytes()))?;
        self.queue.push_back(grid);
        Ok(())
    }

    /// Reporting a reset makes the context usable again.
    pub fn wait(&mut self) -> Result {
        require(self.queue.is_empty(), Errno::AGAIN)?;
        require(!std::mem::take(&mut self.was_reset), Errno::TIMEDOUT)
    }

    pub fn save(&self) -> ContextState {
        let queue = self.queue.iter().map(|grid| {
            let Dispatch { id, kernel, groups, buffers, watchdog_cycles } = grid.dispatch;
            DispatchState { id, kernel, groups, buffers, watchdog_cycles }
        });
        ContextState {
            buffers: self.buffers.save(|words| words.as_bytes().to_vec().into()),
            kernels: self.kernels.save(|kernel| kernel.encode().into()),
            queue: queue.collect(),
            progress: self.queue.front().map(Grid::save),
            was_reset: self.was_reset,
        }
    }

    pub fn restore(saved: ContextState, free: &mut FreeMemory) -> Restored<Self> {
        let buffers = Handles::restore(saved.buffers, MAX_OBJECTS, |_, bytes| {
            free.take(bytes.len() as u64)?;
            let mut words = vec![0; (bytes.len() / 4).max(1)];
            fill(&mut words, &bytes, "a buffer").map(|()| words)
        })?;
        let kernels = Handles::restore(saved.kernels, MAX_OBJECTS, |_, object| {
            let kernel = decode_kernel(&object).map_err(|_| invalid("a kernel"))?;
            free.take(kernel_bytes(kernel.code.len())).map(|()| kernel)
        })?;
        let mut context = Self { buffers, kernels, was_reset: saved.was_reset, ..Self::default() };
        for DispatchState { id, kernel, groups, buffers, watchdog_cycles } in saved.queue {
            let dispatch = Dispatch { id, kernel, groups, buffers, watchdog_cycles };
            context.dispatch(dispatch, *free).map_err(|_| invalid("a dispatch"))?;
        }
        free.take(context.wave_bytes())?;
        check(context.queue.is_empty() == saved.progress.is_none(), "a queue")?;
        if let Some((grid, progress)) = context.queue.front_mut().zip(saved.progress) {
            grid.restore(progress, &context.kernels[&grid.dispatch.kernel])?;
        }
        Ok(context)
    }
}
