//! Decodes commands, and routes each to the part that serves it.
//!
//! A payload is an argument, and then the array that the argument points to in the process. The
//! driver leaves the array out if it cannot read it, so that EFAULT comes in its turn.

use abi::{gpu, ioctl, profiler};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::context::{Context, window};
use crate::{Errno, Gpu, Result, require};

/// The command of each ioctl, as a constant to match on.
macro_rules! ops {
    ($module:ident + $base:expr => $($op:ident = $ioctl:ident),* $(,)?) => {
        $(const $op: u32 = $base + ioctl::number($module::$ioctl);)*
    };
}

ops! { gpu + 0 =>
    CREATE_BUFFER = IOCTL_CREATE_BUFFER,
    FREE_BUFFER = IOCTL_FREE_BUFFER,
    WRITE_BUFFER = IOCTL_WRITE_BUFFER,
    READ_BUFFER = IOCTL_READ_BUFFER,
    LOAD_KERNEL = IOCTL_LOAD_KERNEL,
    FREE_KERNEL = IOCTL_FREE_KERNEL,
    DISPATCH = IOCTL_DISPATCH,
    WAIT = IOCTL_WAIT,
    SAMPLING = IOCTL_SAMPLING,
    READ_SAMPLES = IOCTL_READ_SAMPLES,
}

ops! { profiler + profiler::OP_BASE =>
    BIND_CONTEXT = IOCTL_BIND_CONTEXT,
    RESERVE = IOCTL_RESERVE,
    RELEASE = IOCTL_RELEASE,
    ALLOC_STREAM = IOCTL_ALLOC_STREAM,
    FREE_STREAM = IOCTL_FREE_STREAM,
    BIND_RESOURCES = IOCTL_BIND_RESOURCES,
    UNBIND_RESOURCES = IOCTL_UNBIND_RESOURCES,
    UPDATE_GET_PUT = IOCTL_UPDATE_GET_PUT,
    EXEC_REG_OPS = IOCTL_EXEC_REG_OPS,
    UNBIND_CONTEXT = IOCTL_UNBIND_CONTEXT,
    READ_STREAM = IOCTL_READ_STREAM,
}

fn argument<T: FromBytes>(payload: &[u8]) -> Result<T> {
    T::read_from_bytes(payload).map_err(|_| Errno::INVAL)
}

/// Runs `operation` on the argument and what follows it, and keeps its changes whatever the outcome.
fn update<T>(payload: &mut [u8], operation: impl FnOnce(&mut T, &mut [u8]) -> Result) -> Result
where
    T: FromBytes + IntoBytes + Immutable,
{
    let (head, array) = payload.split_at_mut_checked(size_of::<T>()).ok_or(Errno::INVAL)?;
    let mut value = argument(head)?;
    let outcome = operation(&mut value, array);
    head.copy_from_slice(value.as_bytes());
    outcome
}

impl Gpu {
    /// Runs a command at time `now`, in nanoseconds. One that opens something sets `handle`.
    pub fn execute(&mut self, op: u32, handle: &mut u32, payload: &mut [u8], now: u64) -> Result {
        match op {
            gpu::OP_OPEN => *handle = self.contexts.add(Context::default(), gpu::MAX_CONTEXTS)?,
            profiler::OP_OPEN => *handle = self.profilers.open(argument(payload)?, self.policy)?,
            ..profiler::OP_BASE => self.context_command(op, *handle, payload, now)?,
            _ => self.profiler_command(op, *handle, payload, now)?,
        }
        Ok(())
    }

    fn context_command(&mut self, op: u32, handle: u32, payload: &mut [u8], now: u64) -> Result {
        let free = self.free_memory();
        let context = self.contexts.get_mut(&handle).ok_or(Errno::BADF)?;
        match op {
            gpu::OP_CLOSE => {
                self.profilers.forget_context(handle);
                self.samplers.forget_context(handle);
                self.contexts.remove(&handle);
                Ok(())
            }
            gpu::OP_POLL => update(payload, |ready: &mut u32, _| {
                *ready = (u32::from(context.queue.is_empty()) * gpu::READY_IDLE)
                    | (u32::from(self.samplers.is_readable(handle)) * gpu::READY_SAMPLES);
                Ok(())
            }),
            CREATE_BUFFER => update(payload, |buffer, _| context.create_buffer(buffer, free)),
            FREE_BUFFER => context.free_buffer(argument(payload)?),
            WRITE_BUFFER | READ_BUFFER => update(payload, |transfer: &mut gpu::Transfer, data| {
                let bytes = window(context.buffer_bytes(transfer.buffer)?, transfer, data)?;
                let (from, to) = if op == READ_BUFFER { (bytes, data) } else { (data, bytes) };
                to.copy_from_slice(from);
                Ok(())
            }),
            LOAD_KERNEL => update(payload, |handle: &mut u32, _| {
                context.load_kernel(*handle, free).map(|kernel| *handle = kernel)
            }),
            FREE_KERNEL => context.free_kernel(argument(payload)?),
            DISPATCH => update(payload, |dispatch: &mut gpu::Dispatch, _| {
                dispatch.id = self.scheduler.last_dispatch_id + 1;
                context.dispatch(*dispatch, free)?;
                self.scheduler.last_dispatch_id = dispatch.id;
                Ok(())
            }),
            WAIT => context.wait(),
            SAMPLING | READ_SAMPLES if !self.policy.pc_sampling => Err(Errno::ACCESS),
            SAMPLING => update(payload, |request, formats| {
                self.samplers.request(handle, request, formats, free, now)
            }),
            READ_SAMPLES => update(payload, |read, out| self.samplers.read(handle, read, out)),
            _ => Err(Errno::NOTTY),
        }
    }

    fn profiler_command(&mut self, op: u32, handle: u32, payload: &mut [u8], now: u64) -> Result {
        let free = self.free_memory();
        if op == BIND_CONTEXT {
            let request: profiler::BindContext = argument(payload)?;
            let context = (request.descriptor >= 0).then_some(request.handle);
            require(context.is_none_or(|it| self.contexts.contains_key(&it)), Errno::INVAL)?;
            return self.profilers.bind_context(handle, context);
        }
        if op == profiler::OP_CLOSE {
            return self.profilers.close(handle);
        }
        let (profiler, table) = self.profilers.get(handle)?;
        match op {
            RESERVE => profiler.reserve(table, argument(payload)?),
            RELEASE => profiler.release(table, argument(payload)?),
            ALLOC_STREAM => profiler.allocate_stream(table, argument(payload)?, free),
            FREE_STREAM => profiler.free_stream(table),
            BIND_RESOURCES => profiler.bind(free),
            UNBIND_RESOURCES => profiler.unbind_resources(),
            UNBIND_CONTEXT => profiler.unbind_context(table),
            UPDATE_GET_PUT => update(payload, |state, _| profiler.stream()?.update(state)),
            READ_STREAM => update(payload, |transfer, out| profiler.stream()?.read(transfer, out)),
            EXEC_REG_OPS => update(payload, |batch, ops| {
                profiler.register_ops(batch, ops, self.scheduler.resident(), now)
            }),
            _ => Err(Errno::NOTTY),
        }
    }
}
