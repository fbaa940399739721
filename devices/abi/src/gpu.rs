//! The GPU: contexts, buffers, kernels and dispatches, and PC sampling as amdkfd has it.
//!
//! An ioctl's number is also its command's `op`.

use crate::ioctl;

const GROUP: u8 = b'K';

abi! {
    section "gpu";
    constants {
        /// The ID that `Sampling` must name.
        ID: u32 = 1;
        /// The number of compute units.
        UNITS: usize = 4;
        /// The device memory that buffers, kernels, waves and rings share.
        MEMORY_BYTES: u64 = 256 << 20;
        /// How many contexts there can be.
        MAX_CONTEXTS: usize = 32;
        /// How many buffers a context can have, and how many kernels.
        MAX_OBJECTS: usize = 256;
        /// How many dispatches a context's queue holds.
        MAX_QUEUED: usize = 64;
        /// The most workgroups along an axis of a dispatch.
        MAX_GROUPS: u32 = 65535;
        /// How many cycles a context runs before the next one's turn.
        TIME_SLICE_CYCLES: u64 = 1 << 16;
        /// How many cycles a dispatch may take, unless it asks for another limit.
        DEFAULT_WATCHDOG_CYCLES: u64 = 1 << 29;
        /// The highest limit that it may ask for.
        MAX_WATCHDOG_CYCLES: u64 = 1 << 36;

        /// Makes a context, and returns its handle. Opening `/dev/vgpu` does this.
        OP_OPEN: u32 = 0x40;
        /// Ends a context, with its work, its objects and its traces.
        OP_CLOSE: u32 = 0x41;
        /// Fills in a `u32` of `READY_` bits. The interrupt says that they may have changed.
        OP_POLL: u32 = 0x42;
        /// The context's queue is empty: `POLLOUT`.
        READY_IDLE: u32 = 1;
        /// One of its traces has a ring that is at least half full: `POLLIN`.
        READY_SAMPLES: u32 = 2;

        /// Makes a zeroed buffer.
        IOCTL_CREATE_BUFFER: u32 = ioctl::read_write::<Buffer>(GROUP, 1);
        /// Frees the buffer whose handle is given.
        IOCTL_FREE_BUFFER: u32 = ioctl::write::<u32>(GROUP, 2);
        /// Copies bytes into a buffer.
        IOCTL_WRITE_BUFFER: u32 = ioctl::write::<Transfer>(GROUP, 3);
        /// Copies bytes out of a buffer.
        IOCTL_READ_BUFFER: u32 = ioctl::write::<Transfer>(GROUP, 4);
        /// Takes the handle of a buffer that holds a code object, and returns a kernel's.
        IOCTL_LOAD_KERNEL: u32 = ioctl::read_write::<u32>(GROUP, 5);
        /// Frees the kernel whose handle is given.
        IOCTL_FREE_KERNEL: u32 = ioctl::write::<u32>(GROUP, 6);
        /// Queues a dispatch.
        IOCTL_DISPATCH: u32 = ioctl::read_write::<Dispatch>(GROUP, 7);
        /// Waits for the queue to empty. The device, which never waits, answers EAGAIN until then.
        IOCTL_WAIT: u32 = ioctl::none(GROUP, 8);
        /// One of the `SAMPLING_` operations. The argument is copied back even on an error.
        IOCTL_SAMPLING: u32 = ioctl::read_write::<Sampling>(GROUP, 9);
        /// Takes samples out of a trace's ring.
        IOCTL_READ_SAMPLES: u32 = ioctl::read_write::<ReadSamples>(GROUP, 10);

        /// Lists the formats, or the settings in force if there is any trace.
        SAMPLING_QUERY: u32 = 0;
        /// Makes a stopped trace.
        SAMPLING_CREATE: u32 = 1;
        /// Ends a stopped trace, and drops its unread samples.
        SAMPLING_DESTROY: u32 = 2;
        /// Starts a trace.
        SAMPLING_START: u32 = 3;
        /// Stops a trace.
        SAMPLING_STOP: u32 = 4;
        /// In `Sampling.flags`: list the formats even if there are traces.
        QUERY_FULL: u32 = 1;
        /// The version that a query returns: the major number above bit 16, the minor below.
        SAMPLING_VERSION: u32 = 1 << 16;
        /// The number of methods, and so the most entries that a query returns.
        METHODS: usize = 2;
        /// Samples by the host's clock.
        METHOD_HOST_TRAP: u32 = 1;
        /// Samples one cycle, chosen at random, in each interval.
        METHOD_STOCHASTIC: u32 = 2;
        /// The unit of a host-trap interval.
        UNIT_MICROSECONDS: u32 = 0;
        /// The unit of a stochastic interval.
        UNIT_CYCLES: u32 = 1;
        /// In `Format.flags`: the interval must be a power of two.
        POWER_OF_TWO: u64 = 1;
        /// How many traces there can be.
        MAX_TRACES: usize = 64;
        /// The size of a trace's ring, unless another is asked for.
        DEFAULT_RING_BYTES: u64 = 1 << 20;

        /// In `Sample.snapshot[0]`: the snapshot is filled in.
        SNAPSHOT_VALID: u32 = 1;
        /// In the same word: the wave issued the instruction. No wave stalls, so this is always set.
        SNAPSHOT_ISSUED: u32 = 2;
        /// Where the four bits of a `TYPE_` lie in the same word.
        SNAPSHOT_TYPE_SHIFT: u32 = 3;
        /// Arithmetic.
        TYPE_ALU: u32 = 0;
        /// An access to shared memory.
        TYPE_SHARED: u32 = 4;
        /// An access to a buffer or to private memory.
        TYPE_FLAT: u32 = 5;
        /// A barrier.
        TYPE_BARRIER: u32 = 8;
        /// A branch that no lane takes.
        TYPE_BRANCH_NOT_TAKEN: u32 = 9;
        /// A branch that some lane takes.
        TYPE_BRANCH_TAKEN: u32 = 10;
        /// A jump.
        TYPE_JUMP: u32 = 11;
        /// An exit.
        TYPE_OTHER: u32 = 12;
        /// Where the compute unit's number lies in `Sample.hardware_id`, above the wave's slot.
        HARDWARE_UNIT_SHIFT: u32 = 8;
    }

    /// A new buffer.
    struct Buffer {
        /// Its size in bytes, a multiple of 4.
        size: u64,
        /// Out: its handle.
        handle: u32,
        /// Zero.
        reserved: u32,
    }

    /// A copy between a process and the device. In a command, the bytes follow it.
    struct Transfer {
        /// The bytes in the process.
        pointer: u64,
        /// Where they lie in the buffer or the stream.
        offset: u64,
        /// How many there are.
        size: u32,
        /// The buffer's handle, or zero for a stream.
        buffer: u32,
    }

    /// A grid of workgroups to run.
    struct Dispatch {
        /// The kernel's handle.
        kernel: u32,
        /// The number of workgroups along each axis.
        groups: [u32; 3],
        /// The buffer in each of the kernel's slots, and zero in the others.
        buffers: [u32; 16],
        /// The cycles after which the context is reset, or zero for the default.
        watchdog_cycles: u64,
        /// Out: the number that the dispatch's samples carry.
        id: u64,
    }

    /// A PC sampling request. In a command, the formats follow it.
    struct Sampling {
        /// An array of `Format`.
        formats: u64,
        /// Its length. A query replaces this with the number of entries that there are.
        format_count: u32,
        /// One of the `SAMPLING_` operations.
        op: u32,
        /// `ID`.
        gpu_id: u32,
        /// The trace. Creating one returns it here.
        trace_id: u32,
        /// `QUERY_FULL` or zero.
        flags: u32,
        /// Out, from a query: `SAMPLING_VERSION`.
        version: u32,
        /// The size of a new trace's ring, a multiple of 64, or zero for the default.
        ring_bytes: u64,
    }

    /// A way to sample.
    struct Format {
        /// The distance between samples. It is zero in the list of formats.
        interval: u64,
        /// Out: the least interval.
        minimum: u64,
        /// Out: the greatest interval.
        maximum: u64,
        /// Out: `POWER_OF_TWO` or zero.
        flags: u64,
        /// A `METHOD_`.
        method: u32,
        /// A `UNIT_`.
        unit: u32,
    }

    /// A read of a trace's ring. In a command, the samples follow it.
    struct ReadSamples {
        /// An array of `Sample`.
        samples: u64,
        /// Its length, replaced by the number read.
        count: u32,
        /// The trace.
        trace_id: u32,
        /// Out: how many samples the trace has been given in all, kept or not.
        produced: u64,
        /// Out: how many of those were dropped because the ring was full.
        lost: u64,
    }

    /// A wave, just as it issued an instruction.
    struct Sample {
        /// The kernel's handle in the high half, and the instruction's byte offset in the low.
        pc: u64,
        /// The active lanes.
        lane_mask: u64,
        /// The workgroup's place in the dispatch.
        workgroup: [u32; 3],
        /// The wave's place in its workgroup.
        wave_in_group: u32,
        /// The wave's slot and its compute unit.
        hardware_id: u32,
        /// Stochastic only: the `SNAPSHOT_` word, the number of live waves on the unit, and zero.
        snapshot: [u32; 3],
        /// Nanoseconds since the device was made.
        timestamp: u64,
        /// The dispatch's `id`.
        correlation_id: u64,
    }
}
