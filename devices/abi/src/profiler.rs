//! The GPU's profiler objects, as nvgpu has them, and the registers that they give access to.
//!
//! An ioctl's `op` is its number plus `OP_BASE`.

use crate::gpu::Transfer;
use crate::ioctl;

const GROUP: u8 = b'P';

abi! {
    section "profiler";
    constants {
        /// Makes a profiler with the `SCOPE_` in its `u32` payload, and returns its handle.
        OP_OPEN: u32 = 0x140;
        /// Ends a profiler, and releases all that it holds.
        OP_CLOSE: u32 = 0x141;
        /// What to add to an ioctl's number to get its command.
        OP_BASE: u32 = 0x100;
        /// The scope of `/dev/vgpu-prof-dev`.
        SCOPE_DEVICE: u32 = 0;
        /// The scope of `/dev/vgpu-prof-ctx`.
        SCOPE_CONTEXT: u32 = 1;
        /// How many profilers there can be.
        MAX_PROFILERS: usize = 64;

        /// Names the context to profile, or none.
        IOCTL_BIND_CONTEXT: u32 = ioctl::write::<BindContext>(GROUP, 1);
        /// Reserves a resource.
        IOCTL_RESERVE: u32 = ioctl::write::<Reserve>(GROUP, 2);
        /// Releases the `RESOURCE_` given.
        IOCTL_RELEASE: u32 = ioctl::write::<u32>(GROUP, 3);
        /// Reserves the stream, with a ring of the size given: a multiple of 32 bytes.
        IOCTL_ALLOC_STREAM: u32 = ioctl::write::<u64>(GROUP, 4);
        /// Frees the ring and releases the stream.
        IOCTL_FREE_STREAM: u32 = ioctl::none(GROUP, 5);
        /// Sets up every resource held, with its registers at zero.
        IOCTL_BIND_RESOURCES: u32 = ioctl::none(GROUP, 6);
        /// Undoes that. The reservations stay.
        IOCTL_UNBIND_RESOURCES: u32 = ioctl::none(GROUP, 7);
        /// Gives bytes of the ring back, and reports on it.
        IOCTL_UPDATE_GET_PUT: u32 = ioctl::read_write::<GetPut>(GROUP, 8);
        /// Reads and writes registers.
        IOCTL_EXEC_REG_OPS: u32 = ioctl::read_write::<RegOps>(GROUP, 9);
        /// Releases everything, and forgets the context.
        IOCTL_UNBIND_CONTEXT: u32 = ioctl::none(GROUP, 10);
        /// Copies bytes out of the ring.
        IOCTL_READ_STREAM: u32 = ioctl::write::<Transfer>(GROUP, 11);

        /// The counters of the whole chip.
        RESOURCE_HWPM: u32 = 0;
        /// The counters of each compute unit.
        RESOURCE_SMPC: u32 = 1;
        /// In `Reserve.flags`: count only while the profiler's context runs.
        RESERVE_SWITCHED: u32 = 1;
        /// The device memory that binding takes for each switched resource.
        SAVE_AREA_BYTES: u64 = 4096;
        /// The size of the largest ring.
        MAX_STREAM_BYTES: u64 = 64 << 20;
        /// In `GetPut.flags`: a record has been dropped since the resources were bound.
        STREAM_OVERFLOW: u32 = 8;

        /// The most operations in one call.
        MAX_REG_OPS: usize = 128;
        /// If one operation is invalid, none runs and the call fails.
        MODE_ALL_OR_NONE: u32 = 0;
        /// Invalid operations are skipped.
        MODE_CONTINUE: u32 = 1;
        /// In `RegOps.flags`: every operation ran.
        ALL_PASSED: u32 = 1;
        /// In `RegOps.flags`: no resource was switched out with its context.
        LIVE: u32 = 2;
        /// Reads a register.
        READ_32: u8 = 0;
        /// Writes a register.
        WRITE_32: u8 = 1;
        /// Reads two registers as one value.
        READ_64: u8 = 2;
        /// Writes two registers as one value.
        WRITE_64: u8 = 3;
        /// Not supported.
        READ_8: u8 = 4;
        /// Not supported.
        WRITE_8: u8 = 5;
        /// In `RegOp.status`: there is no such operation.
        STATUS_BAD_OP: u8 = 1;
        /// In `RegOp.status`: no resource that is bound has this register.
        STATUS_BAD_OFFSET: u8 = 4;
        /// In `RegOp.status`: an 8-bit operation, or a write to the timer.
        STATUS_UNSUPPORTED: u8 = 8;
        /// In `RegOp.status`: a 32-bit write whose mask or value is wider.
        STATUS_BAD_MASK: u8 = 0x10;

        /// 64 bits: nanoseconds since the device was made.
        REG_TIMER: u32 = 0;
        /// Bit 0 lets HWPM count.
        REG_HWPM_CONTROL: u32 = 0x1000;
        /// Only with a stream: HWPM's cycles from one record to the next, or zero for no records.
        REG_STREAM_INTERVAL: u32 = 0x1004;
        /// HWPM's 64-bit counters, in the order of the `HWPM_` numbers.
        REG_HWPM_COUNTERS: u32 = 0x1100;
        /// Bit 0 lets SMPC count.
        REG_SMPC_CONTROL: u32 = 0x2000;
        /// SMPC's 64-bit counters, in the order of the `SMPC_` numbers, for each unit in turn.
        REG_SMPC_COUNTERS: u32 = 0x2100;
        /// The distance between two units' counters.
        REG_SMPC_STRIDE: u32 = 0x100;

        /// Cycles. In each, one unit issues one instruction of one wave.
        HWPM_CYCLES: usize = 0;
        /// Dispatches begun.
        HWPM_DISPATCHES: usize = 1;
        /// Times that a context took the GPU from another.
        HWPM_CONTEXT_SWITCHES: usize = 2;
        /// Bytes that lanes read from buffers, atomics included.
        HWPM_READ_BYTES: usize = 3;
        /// Bytes that lanes wrote to buffers, atomics included.
        HWPM_WRITE_BYTES: usize = 4;
        /// Accesses by a lane that were misaligned or outside their memory.
        HWPM_OUT_OF_BOUNDS: usize = 5;
        /// Contexts that the watchdog reset.
        HWPM_RESETS: usize = 6;
        /// The number of HWPM's counters.
        HWPM_COUNTERS: usize = 7;

        /// Workgroups begun.
        SMPC_WORKGROUPS: usize = 0;
        /// Waves begun.
        SMPC_WAVES: usize = 1;
        /// Wave instructions.
        SMPC_INSTRUCTIONS: usize = 2;
        /// The active lanes of those instructions.
        SMPC_LANE_INSTRUCTIONS: usize = 3;
        /// Wave instructions of integer arithmetic, moves included.
        SMPC_INTEGER: usize = 4;
        /// Wave instructions of floating-point arithmetic.
        SMPC_FLOAT: usize = 5;
        /// Wave instructions that access a buffer.
        SMPC_BUFFER: usize = 6;
        /// Wave instructions that access shared memory.
        SMPC_SHARED: usize = 7;
        /// Wave instructions that access private memory.
        SMPC_PRIVATE: usize = 8;
        /// Those of the accesses that are atomic.
        SMPC_ATOMICS: usize = 9;
        /// Jumps and branches.
        SMPC_BRANCHES: usize = 10;
        /// Branches that some active lanes took and others did not.
        SMPC_DIVERGENT_BRANCHES: usize = 11;
        /// Barriers, once for each wave.
        SMPC_BARRIERS: usize = 12;
        /// The number of each unit's counters.
        SMPC_COUNTERS: usize = 13;
    }

    /// The context that a profiler is for.
    struct BindContext {
        /// A descriptor of `/dev/vgpu`, or a negative number for none.
        descriptor: i32,
        /// The driver puts that context's handle here, or zero if the descriptor is not one.
        handle: u32,
    }

    /// A request for a resource.
    struct Reserve {
        /// A `RESOURCE_`.
        resource: u32,
        /// `RESERVE_SWITCHED` or zero. Context scope implies it.
        flags: u32,
    }

    /// The state of a stream's ring.
    struct GetPut {
        /// The bytes read since the last call, a multiple of 32.
        consumed: u64,
        /// Out: the bytes still unread. They end at `put`.
        available: u64,
        /// Out: the offset at which the next record goes.
        put: u64,
        /// Out: the records made since the resources were bound, kept or not.
        produced: u64,
        /// Out: how many of those were dropped because the ring was full.
        lost: u64,
        /// Out: `STREAM_OVERFLOW` or zero.
        flags: u32,
        /// Zero.
        reserved: u32,
    }

    /// A record of the stream. It holds totals, so a lost record loses no counts.
    struct Record {
        /// Nanoseconds since the device was made.
        timestamp: u64,
        /// The counter `HWPM_CYCLES`.
        cycles: u64,
        /// The counter `HWPM_READ_BYTES`.
        read_bytes: u64,
        /// The counter `HWPM_WRITE_BYTES`.
        write_bytes: u64,
    }

    /// A batch of register operations. In a command, they follow it.
    struct RegOps {
        /// An array of `RegOp`.
        ops: u64,
        /// Its length.
        count: u32,
        /// A `MODE_`.
        mode: u32,
        /// Out: `ALL_PASSED` and `LIVE`.
        flags: u32,
        /// Zero.
        reserved: u32,
    }

    /// One register operation.
    struct RegOp {
        /// A `READ_` or a `WRITE_`.
        op: u8,
        /// Out: `STATUS_` bits, or zero if it is valid.
        status: u8,
        /// Zero.
        reserved: u16,
        /// The register, a multiple of 4.
        offset: u32,
        /// What was read, or the bits to set.
        value: u64,
        /// The bits to clear before those are set.
        clear_mask: u64,
    }
}
