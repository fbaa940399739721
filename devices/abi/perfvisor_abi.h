/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Generated from Perfvisor's abi crate, for the driver and for programs that call it. */
#ifndef PERFVISOR_ABI_H
#define PERFVISOR_ABI_H

#include <linux/types.h>

/* The PCI vendor ID of all three devices. */
#define PV_TRANSPORT_VENDOR_ID 0x1234U
/* The PCI device ID of `gpu-profiler`. */
#define PV_TRANSPORT_DEVICE_GPU 0x7670U
/* The PCI device ID of `perfmon`. */
#define PV_TRANSPORT_DEVICE_PERFMON 0x7671U
/* The PCI device ID of `sampler`. */
#define PV_TRANSPORT_DEVICE_SAMPLER 0x7672U
/* The PCI revision ID. It changes only if a driver for an earlier one would not work. */
#define PV_TRANSPORT_REVISION 1U
/* The BAR that holds the registers. */
#define PV_TRANSPORT_REGISTER_BAR 0U
/* A 64-bit register. Writing the physical address of a `Command` runs it, and the result is in memory when the write retires. */
#define PV_TRANSPORT_REG_COMMAND 0U
/* A 32-bit register. Any write closes every handle and stops all access to memory. */
#define PV_TRANSPORT_REG_RESET 8U
/* The most bytes that may follow a `Command`. */
#define PV_TRANSPORT_MAX_PAYLOAD 4080U

/* A request to a device. Its payload follows it, and is written back even after an error. */
struct pv_transport_command {
	/* One of the device's `OP_` constants. */
	__u32 op;
	/* What the operation acts on. One that opens something returns the new handle here. */
	__u32 handle;
	/* The size of the payload in bytes. */
	__u32 size;
	/* Out: zero, or a positive Linux error number. */
	__u32 status;
};
_Static_assert(sizeof(struct pv_transport_command) == 16, "the layout differs from the device's");

/* The ID that `Sampling` must name. */
#define PV_GPU_ID 1U
/* The number of compute units. */
#define PV_GPU_UNITS 4U
/* The device memory that buffers, kernels, waves and rings share. */
#define PV_GPU_MEMORY_BYTES 0x10000000U
/* How many contexts there can be. */
#define PV_GPU_MAX_CONTEXTS 32U
/* How many buffers a context can have, and how many kernels. */
#define PV_GPU_MAX_OBJECTS 256U
/* How many dispatches a context's queue holds. */
#define PV_GPU_MAX_QUEUED 64U
/* The most workgroups along an axis of a dispatch. */
#define PV_GPU_MAX_GROUPS 0xffffU
/* How many cycles a context runs before the next one's turn. */
#define PV_GPU_TIME_SLICE_CYCLES 0x10000U
/* How many cycles a dispatch may take, unless it asks for another limit. */
#define PV_GPU_DEFAULT_WATCHDOG_CYCLES 0x20000000U
/* The highest limit that it may ask for. */
#define PV_GPU_MAX_WATCHDOG_CYCLES 0x1000000000ULL
/* Makes a context, and returns its handle. Opening `/dev/vgpu` does this. */
#define PV_GPU_OP_OPEN 64U
/* Ends a context, with its work, its objects and its traces. */
#define PV_GPU_OP_CLOSE 65U
/* Fills in a `u32` of `READY_` bits. The interrupt says that they may have changed. */
#define PV_GPU_OP_POLL 66U
/* The context's queue is empty: `POLLOUT`. */
#define PV_GPU_READY_IDLE 1U
/* One of its traces has a ring that is at least half full: `POLLIN`. */
#define PV_GPU_READY_SAMPLES 2U
/* Makes a zeroed buffer. */
#define PV_GPU_IOCTL_CREATE_BUFFER 0xc0104b01U
/* Frees the buffer whose handle is given. */
#define PV_GPU_IOCTL_FREE_BUFFER 0x40044b02U
/* Copies bytes into a buffer. */
#define PV_GPU_IOCTL_WRITE_BUFFER 0x40184b03U
/* Copies bytes out of a buffer. */
#define PV_GPU_IOCTL_READ_BUFFER 0x40184b04U
/* Takes the handle of a buffer that holds a code object, and returns a kernel's. */
#define PV_GPU_IOCTL_LOAD_KERNEL 0xc0044b05U
/* Frees the kernel whose handle is given. */
#define PV_GPU_IOCTL_FREE_KERNEL 0x40044b06U
/* Queues a dispatch. */
#define PV_GPU_IOCTL_DISPATCH 0xc0604b07U
/* Waits for the queue to empty. The device, which never waits, answers EAGAIN until then. */
#define PV_GPU_IOCTL_WAIT 0x4b08U
/* One of the `SAMPLING_` operations. The argument is copied back even on an error. */
#define PV_GPU_IOCTL_SAMPLING 0xc0284b09U
/* Takes samples out of a trace's ring. */
#define PV_GPU_IOCTL_READ_SAMPLES 0xc0204b0aU
/* Lists the formats, or the settings in force if there is any trace. */
#define PV_GPU_SAMPLING_QUERY 0U
/* Makes a stopped trace. */
#define PV_GPU_SAMPLING_CREATE 1U
/* Ends a stopped trace, and drops its unread samples. */
#define PV_GPU_SAMPLING_DESTROY 2U
/* Starts a trace. */
#define PV_GPU_SAMPLING_START 3U
/* Stops a trace. */
#define PV_GPU_SAMPLING_STOP 4U
/* In `Sampling.flags`: list the formats even if there are traces. */
#define PV_GPU_QUERY_FULL 1U
/* The version that a query returns: the major number above bit 16, the minor below. */
#define PV_GPU_SAMPLING_VERSION 0x10000U
/* The number of methods, and so the most entries that a query returns. */
#define PV_GPU_METHODS 2U
/* Samples by the host's clock. */
#define PV_GPU_METHOD_HOST_TRAP 1U
/* Samples one cycle, chosen at random, in each interval. */
#define PV_GPU_METHOD_STOCHASTIC 2U
/* The unit of a host-trap interval. */
#define PV_GPU_UNIT_MICROSECONDS 0U
/* The unit of a stochastic interval. */
#define PV_GPU_UNIT_CYCLES 1U
/* In `Format.flags`: the interval must be a power of two. */
#define PV_GPU_POWER_OF_TWO 1U
/* How many traces there can be. */
#define PV_GPU_MAX_TRACES 64U
/* The size of a trace's ring, unless another is asked for. */
#define PV_GPU_DEFAULT_RING_BYTES 0x100000U
/* In `Sample.snapshot[0]`: the snapshot is filled in. */
#define PV_GPU_SNAPSHOT_VALID 1U
/* In the same word: the wave issued the instruction. No wave stalls, so this is always set. */
#define PV_GPU_SNAPSHOT_ISSUED 2U
/* Where the four bits of a `TYPE_` lie in the same word. */
#define PV_GPU_SNAPSHOT_TYPE_SHIFT 3U
/* Arithmetic. */
#define PV_GPU_TYPE_ALU 0U
/* An access to shared memory. */
#define PV_GPU_TYPE_SHARED 4U
/* An access to a buffer or to private memory. */
#define PV_GPU_TYPE_FLAT 5U
/* A barrier. */
#define PV_GPU_TYPE_BARRIER 8U
/* A branch that no lane takes. */
#define PV_GPU_TYPE_BRANCH_NOT_TAKEN 9U
/* A branch that some lane takes. */
#define PV_GPU_TYPE_BRANCH_TAKEN 10U
/* A jump. */
#define PV_GPU_TYPE_JUMP 11U
/* An exit. */
#define PV_GPU_TYPE_OTHER 12U
/* Where the compute unit's number lies in `Sample.hardware_id`, above the wave's slot. */
#define PV_GPU_HARDWARE_UNIT_SHIFT 8U

/* A new buffer. */
struct pv_gpu_buffer {
	/* Its size in bytes, a multiple of 4. */
	__u64 size;
	/* Out: its handle. */
	__u32 handle;
	/* Zero. */
	__u32 reserved;
};
_Static_assert(sizeof(struct pv_gpu_buffer) == 16, "the layout differs from the device's");

/* A copy between a process and the device. In a command, the bytes follow it. */
struct pv_gpu_transfer {
	/* The bytes in the process. */
	__u64 pointer;
	/* Where they lie in the buffer or the stream. */
	__u64 offset;
	/* How many there are. */
	__u32 size;
	/* The buffer's handle, or zero for a stream. */
	__u32 buffer;
};
_Static_assert(sizeof(struct pv_gpu_transfer) == 24, "the layout differs from the device's");

/* A grid of workgroups to run. */
struct pv_gpu_dispatch {
	/* The kernel's handle. */
	__u32 kernel;
	/* The number of workgroups along each axis. */
	__u32 groups[3];
	/* The buffer in each of the kernel's slots, and zero in the others. */
	__u32 buffers[16];
	/* The cycles after which the context is reset, or zero for the default. */
	__u64 watchdog_cycles;
	/* Out: the number that the dispatch's samples carry. */
	__u64 id;
};
_Static_assert(sizeof(struct pv_gpu_dispatch) == 96, "the layout differs from the device's");

/* A PC sampling request. In a command, the formats follow it. */
struct pv_gpu_sampling {
	/* An array of `Format`. */
	__u64 formats;
	/* Its length. A query replaces this with the number of entries that there are. */
	__u32 format_count;
	/* One of the `SAMPLING_` operations. */
	__u32 op;
	/* `ID`. */
	__u32 gpu_id;
	/* The trace. Creating one returns it here. */
	__u32 trace_id;
	/* `QUERY_FULL` or zero. */
	__u32 flags;
	/* Out, from a query: `SAMPLING_VERSION`. */
	__u32 version;
	/* The size of a new trace's ring, a multiple of 64, or zero for the default. */
	__u64 ring_bytes;
};
_Static_assert(sizeof(struct pv_gpu_sampling) == 40, "the layout differs from the device's");

/* A way to sample. */
struct pv_gpu_format {
	/* The distance between samples. It is zero in the list of formats. */
	__u64 interval;
	/* Out: the least interval. */
	__u64 minimum;
	/* Out: the greatest interval. */
	__u64 maximum;
	/* Out: `POWER_OF_TWO` or zero. */
	__u64 flags;
	/* A `METHOD_`. */
	__u32 method;
	/* A `UNIT_`. */
	__u32 unit;
};
_Static_assert(sizeof(struct pv_gpu_format) == 40, "the layout differs from the device's");

/* A read of a trace's ring. In a command, the samples follow it. */
struct pv_gpu_read_samples {
	/* An array of `Sample`. */
	__u64 samples;
	/* Its length, replaced by the number read. */
	__u32 count;
	/* The trace. */
	__u32 trace_id;
	/* Out: how many samples the trace has been given in all, kept or not. */
	__u64 produced;
	/* Out: how many of those were dropped because the ring was full. */
	__u64 lost;
};
_Static_assert(sizeof(struct pv_gpu_read_samples) == 32, "the layout differs from the device's");

/* A wave, just as it issued an instruction. */
struct pv_gpu_sample {
	/* The kernel's handle in the high half, and the instruction's byte offset in the low. */
	__u64 pc;
	/* The active lanes. */
	__u64 lane_mask;
	/* The workgroup's place in the dispatch. */
	__u32 workgroup[3];
	/* The wave's place in its workgroup. */
	__u32 wave_in_group;
	/* The wave's slot and its compute unit. */
	__u32 hardware_id;
	/* Stochastic only: the `SNAPSHOT_` word, the number of live waves on the unit, and zero. */
	__u32 snapshot[3];
	/* Nanoseconds since the device was made. */
	__u64 timestamp;
	/* The dispatch's `id`. */
	__u64 correlation_id;
};
_Static_assert(sizeof(struct pv_gpu_sample) == 64, "the layout differs from the device's");

/* Makes a profiler with the `SCOPE_` in its `u32` payload, and returns its handle. */
#define PV_PROFILER_OP_OPEN 320U
/* Ends a profiler, and releases all that it holds. */
#define PV_PROFILER_OP_CLOSE 321U
/* What to add to an ioctl's number to get its command. */
#define PV_PROFILER_OP_BASE 256U
/* The scope of `/dev/vgpu-prof-dev`. */
#define PV_PROFILER_SCOPE_DEVICE 0U
/* The scope of `/dev/vgpu-prof-ctx`. */
#define PV_PROFILER_SCOPE_CONTEXT 1U
/* How many profilers there can be. */
#define PV_PROFILER_MAX_PROFILERS 64U
/* Names the context to profile, or none. */
#define PV_PROFILER_IOCTL_BIND_CONTEXT 0x40085001U
/* Reserves a resource. */
#define PV_PROFILER_IOCTL_RESERVE 0x40085002U
/* Releases the `RESOURCE_` given. */
#define PV_PROFILER_IOCTL_RELEASE 0x40045003U
/* Reserves the stream, with a ring of the size given: a multiple of 32 bytes. */
#define PV_PROFILER_IOCTL_ALLOC_STREAM 0x40085004U
/* Frees the ring and releases the stream. */
#define PV_PROFILER_IOCTL_FREE_STREAM 0x5005U
/* Sets up every resource held, with its registers at zero. */
#define PV_PROFILER_IOCTL_BIND_RESOURCES 0x5006U
/* Undoes that. The reservations stay. */
#define PV_PROFILER_IOCTL_UNBIND_RESOURCES 0x5007U
/* Gives bytes of the ring back, and reports on it. */
#define PV_PROFILER_IOCTL_UPDATE_GET_PUT 0xc0305008U
/* Reads and writes registers. */
#define PV_PROFILER_IOCTL_EXEC_REG_OPS 0xc0185009U
/* Releases everything, and forgets the context. */
#define PV_PROFILER_IOCTL_UNBIND_CONTEXT 0x500aU
/* Copies bytes out of the ring. */
#define PV_PROFILER_IOCTL_READ_STREAM 0x4018500bU
/* The counters of the whole chip. */
#define PV_PROFILER_RESOURCE_HWPM 0U
/* The counters of each compute unit. */
#define PV_PROFILER_RESOURCE_SMPC 1U
/* In `Reserve.flags`: count only while the profiler's context runs. */
#define PV_PROFILER_RESERVE_SWITCHED 1U
/* The device memory that binding takes for each switched resource. */
#define PV_PROFILER_SAVE_AREA_BYTES 4096U
/* The size of the largest ring. */
#define PV_PROFILER_MAX_STREAM_BYTES 0x4000000U
/* In `GetPut.flags`: a record has been dropped since the resources were bound. */
#define PV_PROFILER_STREAM_OVERFLOW 8U
/* The most operations in one call. */
#define PV_PROFILER_MAX_REG_OPS 128U
/* If one operation is invalid, none runs and the call fails. */
#define PV_PROFILER_MODE_ALL_OR_NONE 0U
/* Invalid operations are skipped. */
#define PV_PROFILER_MODE_CONTINUE 1U
/* In `RegOps.flags`: every operation ran. */
#define PV_PROFILER_ALL_PASSED 1U
/* In `RegOps.flags`: no resource was switched out with its context. */
#define PV_PROFILER_LIVE 2U
/* Reads a register. */
#define PV_PROFILER_READ_32 0U
/* Writes a register. */
#define PV_PROFILER_WRITE_32 1U
/* Reads two registers as one value. */
#define PV_PROFILER_READ_64 2U
/* Writes two registers as one value. */
#define PV_PROFILER_WRITE_64 3U
/* Not supported. */
#define PV_PROFILER_READ_8 4U
/* Not supported. */
#define PV_PROFILER_WRITE_8 5U
/* In `RegOp.status`: there is no such operation. */
#define PV_PROFILER_STATUS_BAD_OP 1U
/* In `RegOp.status`: no resource that is bound has this register. */
#define PV_PROFILER_STATUS_BAD_OFFSET 4U
/* In `RegOp.status`: an 8-bit operation, or a write to the timer. */
#define PV_PROFILER_STATUS_UNSUPPORTED 8U
/* In `RegOp.status`: a 32-bit write whose mask or value is wider. */
#define PV_PROFILER_STATUS_BAD_MASK 16U
/* 64 bits: nanoseconds since the device was made. */
#define PV_PROFILER_REG_TIMER 0U
/* Bit 0 lets HWPM count. */
#define PV_PROFILER_REG_HWPM_CONTROL 4096U
/* Only with a stream: HWPM's cycles from one record to the next, or zero for no records. */
#define PV_PROFILER_REG_STREAM_INTERVAL 0x1004U
/* HWPM's 64-bit counters, in the order of the `HWPM_` numbers. */
#define PV_PROFILER_REG_HWPM_COUNTERS 0x1100U
/* Bit 0 lets SMPC count. */
#define PV_PROFILER_REG_SMPC_CONTROL 0x2000U
/* SMPC's 64-bit counters, in the order of the `SMPC_` numbers, for each unit in turn. */
#define PV_PROFILER_REG_SMPC_COUNTERS 0x2100U
/* The distance between two units' counters. */
#define PV_PROFILER_REG_SMPC_STRIDE 256U
/* Cycles. In each, one unit issues one instruction of one wave. */
#define PV_PROFILER_HWPM_CYCLES 0U
/* Dispatches begun. */
#define PV_PROFILER_HWPM_DISPATCHES 1U
/* Times that a context took the GPU from another. */
#define PV_PROFILER_HWPM_CONTEXT_SWITCHES 2U
/* Bytes that lanes read from buffers, atomics included. */
#define PV_PROFILER_HWPM_READ_BYTES 3U
/* Bytes that lanes wrote to buffers, atomics included. */
#define PV_PROFILER_HWPM_WRITE_BYTES 4U
/* Accesses by a lane that were misaligned or outside their memory. */
#define PV_PROFILER_HWPM_OUT_OF_BOUNDS 5U
/* Contexts that the watchdog reset. */
#define PV_PROFILER_HWPM_RESETS 6U
/* The number of HWPM's counters. */
#define PV_PROFILER_HWPM_COUNTERS 7U
/* Workgroups begun. */
#define PV_PROFILER_SMPC_WORKGROUPS 0U
/* Waves begun. */
#define PV_PROFILER_SMPC_WAVES 1U
/* Wave instructions. */
#define PV_PROFILER_SMPC_INSTRUCTIONS 2U
/* The active lanes of those instructions. */
#define PV_PROFILER_SMPC_LANE_INSTRUCTIONS 3U
/* Wave instructions of integer arithmetic, moves included. */
#define PV_PROFILER_SMPC_INTEGER 4U
/* Wave instructions of floating-point arithmetic. */
#define PV_PROFILER_SMPC_FLOAT 5U
/* Wave instructions that access a buffer. */
#define PV_PROFILER_SMPC_BUFFER 6U
/* Wave instructions that access shared memory. */
#define PV_PROFILER_SMPC_SHARED 7U
/* Wave instructions that access private memory. */
#define PV_PROFILER_SMPC_PRIVATE 8U
/* Those of the accesses that are atomic. */
#define PV_PROFILER_SMPC_ATOMICS 9U
/* Jumps and branches. */
#define PV_PROFILER_SMPC_BRANCHES 10U
/* Branches that some active lanes took and others did not. */
#define PV_PROFILER_SMPC_DIVERGENT_BRANCHES 11U
/* Barriers, once for each wave. */
#define PV_PROFILER_SMPC_BARRIERS 12U
/* The number of each unit's counters. */
#define PV_PROFILER_SMPC_COUNTERS 13U

/* The context that a profiler is for. */
struct pv_profiler_bind_context {
	/* A descriptor of `/dev/vgpu`, or a negative number for none. */
	__s32 descriptor;
	/* The driver puts that context's handle here, or zero if the descriptor is not one. */
	__u32 handle;
};
_Static_assert(sizeof(struct pv_profiler_bind_context) == 8, "the layout differs from the device's");

/* A request for a resource. */
struct pv_profiler_reserve {
	/* A `RESOURCE_`. */
	__u32 resource;
	/* `RESERVE_SWITCHED` or zero. Context scope implies it. */
	__u32 flags;
};
_Static_assert(sizeof(struct pv_profiler_reserve) == 8, "the layout differs from the device's");

/* The state of a stream's ring. */
struct pv_profiler_get_put {
	/* The bytes read since the last call, a multiple of 32. */
	__u64 consumed;
	/* Out: the bytes still unread. They end at `put`. */
	__u64 available;
	/* Out: the offset at which the next record goes. */
	__u64 put;
	/* Out: the records made since the resources were bound, kept or not. */
	__u64 produced;
	/* Out: how many of those were dropped because the ring was full. */
	__u64 lost;
	/* Out: `STREAM_OVERFLOW` or zero. */
	__u32 flags;
	/* Zero. */
	__u32 reserved;
};
_Static_assert(sizeof(struct pv_profiler_get_put) == 48, "the layout differs from the device's");

/* A record of the stream. It holds totals, so a lost record loses no counts. */
struct pv_profiler_record {
	/* Nanoseconds since the device was made. */
	__u64 timestamp;
	/* The counter `HWPM_CYCLES`. */
	__u64 cycles;
	/* The counter `HWPM_READ_BYTES`. */
	__u64 read_bytes;
	/* The counter `HWPM_WRITE_BYTES`. */
	__u64 write_bytes;
};
_Static_assert(sizeof(struct pv_profiler_record) == 32, "the layout differs from the device's");

/* A batch of register operations. In a command, they follow it. */
struct pv_profiler_reg_ops {
	/* An array of `RegOp`. */
	__u64 ops;
	/* Its length. */
	__u32 count;
	/* A `MODE_`. */
	__u32 mode;
	/* Out: `ALL_PASSED` and `LIVE`. */
	__u32 flags;
	/* Zero. */
	__u32 reserved;
};
_Static_assert(sizeof(struct pv_profiler_reg_ops) == 24, "the layout differs from the device's");

/* One register operation. */
struct pv_profiler_reg_op {
	/* A `READ_` or a `WRITE_`. */
	__u8 op;
	/* Out: `STATUS_` bits, or zero if it is valid. */
	__u8 status;
	/* Zero. */
	__u16 reserved;
	/* The register, a multiple of 4. */
	__u32 offset;
	/* What was read, or the bits to set. */
	__u64 value;
	/* The bits to clear before those are set. */
	__u64 clear_mask;
};
_Static_assert(sizeof(struct pv_profiler_reg_op) == 24, "the layout differs from the device's");

/* The source with one unit for each vCPU. */
#define PV_PERFMON_SOURCE_CORE 0U
/* The source with one unit for the whole machine. */
#define PV_PERFMON_SOURCE_UNCORE 1U
/* How many opens a source can have at once. */
#define PV_PERFMON_MAX_OPENS 4U
/* How many events a config can hold. */
#define PV_PERFMON_MAX_EVENTS 16U
/* How many attributes a config can hold. */
#define PV_PERFMON_MAX_ATTRIBUTES 32U
/* How many registers a unit can have. */
#define PV_PERFMON_MAX_REGISTERS 32U
/* Core: nanoseconds in which the vCPU was not halted. Counter 0 is fixed to it. */
#define PV_PERFMON_CORE_RUN_TIME 1U
/* Core: instructions retired in the engine. Counter 1 is fixed to it. */
#define PV_PERFMON_CORE_INSTRUCTIONS 2U
/* Core: branch instructions retired in the engine. */
#define PV_PERFMON_CORE_BRANCHES 3U
/* Core: the nanoseconds of run time that were spent in the engine. */
#define PV_PERFMON_CORE_ENGINE_TIME 4U
/* Core: instructions that the machine had to serve. The attribute PMCR2 filters them. */
#define PV_PERFMON_CORE_EXITS 5U
/* Core: returns from KVM_RUN. */
#define PV_PERFMON_CORE_KVM_EXITS 6U
/* Core: maskable interrupts taken. The attribute OPMAT0 filters them. */
#define PV_PERFMON_CORE_INTERRUPTS 7U
/* Core: halts. */
#define PV_PERFMON_CORE_HALTS 8U
/* Core: NMIs taken. */
#define PV_PERFMON_CORE_NMIS 9U
/* PMCR2: leave out port accesses. */
#define PV_PERFMON_PMCR2_NO_PORT 1U
/* PMCR2: leave out accesses to device memory. */
#define PV_PERFMON_PMCR2_NO_MMIO 2U
/* PMCR2: leave out accesses to the MSRs of the APIC and the rest of the machine. */
#define PV_PERFMON_PMCR2_NO_MSR 4U
/* PMCR2: leave out halts. */
#define PV_PERFMON_PMCR2_NO_HALT 8U
/* Uncore: port accesses. The attribute UPMECM0 filters them. */
#define PV_PERFMON_UNCORE_PORT_ACCESSES 1U
/* Uncore: accesses to device memory, the local APICs' aside. UPMECM0 filters them. */
#define PV_PERFMON_UNCORE_MMIO_ACCESSES 2U
/* Uncore: bytes that devices wrote to RAM. */
#define PV_PERFMON_UNCORE_DMA_WRITE_BYTES 3U
/* Uncore: MSI-X messages. */
#define PV_PERFMON_UNCORE_DEVICE_INTERRUPTS 4U
/* Uncore: commands given to the profiler devices. */
#define PV_PERFMON_UNCORE_PROFILER_COMMANDS 5U
/* Uncore: dispatches that the GPU began. */
#define PV_PERFMON_UNCORE_GPU_DISPATCHES 6U
/* Uncore: wave instructions that the GPU executed. */
#define PV_PERFMON_UNCORE_GPU_INSTRUCTIONS 7U
/* Uncore: bytes that GPU kernels read from buffers. */
#define PV_PERFMON_UNCORE_GPU_READ_BYTES 8U
/* Uncore: bytes that GPU kernels wrote to buffers. */
#define PV_PERFMON_UNCORE_GPU_WRITE_BYTES 9U
/* UPMECM0: leave out reads. */
#define PV_PERFMON_UPMECM0_NO_READ 1U
/* UPMECM0: leave out writes. */
#define PV_PERFMON_UPMECM0_NO_WRITE 2U
/* Takes an `Open`, and returns a handle. */
#define PV_PERFMON_OP_OPEN 1U
/* Frees the handle. The owner's also stops its config. */
#define PV_PERFMON_OP_CLOSE 2U
/* Fills in a `Description`. */
#define PV_PERFMON_OP_DESCRIBE 3U
/* Fills in a `Registers` for the unit that it names. */
#define PV_PERFMON_OP_SAMPLE 4U
/* Takes an `Event`. */
#define PV_PERFMON_OP_ADD_EVENT 5U
/* Takes an `Attribute`. */
#define PV_PERFMON_OP_SET_ATTRIBUTE 6U
/* Freezes the config, and starts counting. */
#define PV_PERFMON_OP_CONFIGURE 7U
/* Fills in a `Config`. */
#define PV_PERFMON_OP_SPECIFY 8U
/* Takes the u32 number of the calling vCPU, and no handle. By the vCPU's next instruction, its times, instructions, branches and KVM exits are up to date. */
#define PV_PERFMON_OP_SYNC 9U
/* Fills in a `Layout`. */
#define PV_PERFMON_IOC_GET_LAYOUT 0x800c5000U
/* Fills in a `Name` for each attribute. */
#define PV_PERFMON_IOC_LIST_ATTRS 0x5001U
/* Fills in a `Name` for each register. */
#define PV_PERFMON_IOC_LIST_REGS 0x5002U
/* Fills in a u64 for each register of each unit, a unit at a time. */
#define PV_PERFMON_IOC_SAMPLE_REGS 0x5003U
/* Takes an `Event`. */
#define PV_PERFMON_IOC_ADD_EVENT 0x40305005U
/* Takes an `Attribute`. */
#define PV_PERFMON_IOC_SET_ATTR 0x40185006U
/* Freezes the config, and starts counting. */
#define PV_PERFMON_IOC_CONFIGURE 0x5007U
/* Fills in the lists that a `Spec` points to. */
#define PV_PERFMON_IOC_SPECIFY 0xc018500aU

/* Which source to open, and how. */
struct pv_perfmon_open {
	/* A `SOURCE_` constant. */
	__u32 source;
	/* 1 to become the source's owner, 0 to look only. */
	__u32 writable;
};
_Static_assert(sizeof(struct pv_perfmon_open) == 8, "the layout differs from the device's");

/* The shape of a source. */
struct pv_perfmon_layout {
	/* Counters in each unit. They are its last registers. */
	__u16 counter_count;
	/* The first counter whose event is fixed. */
	__u16 fixed_offset;
	/* How many are fixed. */
	__u16 fixed_count;
	/* Units. */
	__u16 unit_count;
	/* Registers in each unit. */
	__u16 register_count;
	/* Attributes. */
	__u16 attribute_count;
};
_Static_assert(sizeof(struct pv_perfmon_layout) == 12, "the layout differs from the device's");

/* The name of a register or an attribute. */
struct pv_perfmon_name {
	/* NUL-padded text. */
	__u8 text[16];
};
_Static_assert(sizeof(struct pv_perfmon_name) == 16, "the layout differs from the device's");

/* All that is constant about a source. */
struct pv_perfmon_description {
	/* Its shape. */
	struct pv_perfmon_layout layout;
	/* Its registers, in order. */
	struct pv_perfmon_name registers[32];
	/* Its attributes. */
	struct pv_perfmon_name attributes[32];
};
_Static_assert(sizeof(struct pv_perfmon_description) == 1036, "the layout differs from the device's");

/* One unit's registers. */
struct pv_perfmon_registers {
	/* In: the unit. */
	__u64 unit;
	/* Out: their values, in order. */
	__u64 values[32];
};
_Static_assert(sizeof(struct pv_perfmon_registers) == 264, "the layout differs from the device's");

/* What a counter is to count. */
struct pv_perfmon_event {
	/* A label of the caller's choosing. */
	__u8 name[32];
	/* A `CORE_` or `UNCORE_` constant. */
	__u64 number;
	/* The counter. */
	__u16 counter;
	/* Ignored. */
	__u8 padding[6];
};
_Static_assert(sizeof(struct pv_perfmon_event) == 48, "the layout differs from the device's");

/* A value for a register that filters events. */
struct pv_perfmon_attribute {
	/* The register. */
	struct pv_perfmon_name name;
	/* Its value. */
	__u64 value;
};
_Static_assert(sizeof(struct pv_perfmon_attribute) == 24, "the layout differs from the device's");

/* The owner's events and attributes, in the order of their adding. */
struct pv_perfmon_config {
	/* How many of `events` are in use. */
	__u32 event_count;
	/* How many of `attributes` are in use. */
	__u32 attribute_count;
	/* The events. */
	struct pv_perfmon_event events[16];
	/* The attributes. */
	struct pv_perfmon_attribute attributes[32];
};
_Static_assert(sizeof(struct pv_perfmon_config) == 1544, "the layout differs from the device's");

/* Where a process wants a config's lists. */
struct pv_perfmon_spec {
	/* The address of an array of `Event`, or zero. */
	__u64 events;
	/* The address of an array of `Attribute`, or zero. */
	__u64 attributes;
	/* In: the room in `events`. Out: how many the config has. */
	__u16 event_count;
	/* In: the room in `attributes`. Out: how many the config has. */
	__u16 attribute_count;
	/* Ignored. */
	__u32 padding;
};
_Static_assert(sizeof(struct pv_perfmon_spec) == 24, "the layout differs from the device's");

/* The size and the alignment of a table and of a block. */
#define PV_SAMPLER_BLOCK_SIZE 4096U
/* Where a block's `Trailer` is. The entries come before it. */
#define PV_SAMPLER_TRAILER_OFFSET 4032U
/* Marks a table entry as the address of the next table, and not of a block. */
#define PV_SAMPLER_TABLE_LINK 1U
/* In a set of functions: basic sampling, a `BasicEntry` for each sample. */
#define PV_SAMPLER_BASIC 1U
/* In a set of functions: diagnostic sampling, a `DiagnosticEntry` after each basic one. */
#define PV_SAMPLER_DIAGNOSTIC 2U
/* The `format` of a basic entry. That of an empty slot is zero. */
#define PV_SAMPLER_FORMAT_BASIC 1U
/* The `format` of a diagnostic entry. */
#define PV_SAMPLER_FORMAT_DIAGNOSTIC 0x8001U
/* In `mode`: paging was on. */
#define PV_SAMPLER_MODE_PAGING 1U
/* In `mode`: the code was 64-bit. */
#define PV_SAMPLER_MODE_64_BIT 2U
/* In `mode`: RFLAGS.IF was set. */
#define PV_SAMPLER_MODE_INTERRUPTS 4U
/* In a trailer's `state`: the block is the driver's, until it clears this. */
#define PV_SAMPLER_STATE_FULL 1U
/* In `state`: the driver wants `ALERT_BLOCK_READY` when the block fills. */
#define PV_SAMPLER_STATE_ALERT 2U
/* The bits of `state` from this one up count the samples lost because the block was full. */
#define PV_SAMPLER_STATE_LOST_SHIFT 8U
/* The entry address is not that of a slot in the current block. This latches an error. */
#define PV_SAMPLER_ALERT_BAD_ENTRY_ADDRESS 0x80000000U
/* A table or an address in it is not valid. This latches an error. */
#define PV_SAMPLER_ALERT_BAD_TABLE_ENTRY 0x40000000U
/* A block that asked for an alert has filled. */
#define PV_SAMPLER_ALERT_BLOCK_READY 0x20000000U
/* Claims every unit, and clears their errors and totals. */
#define PV_SAMPLER_OP_RESERVE 1U
/* Switches every unit off, and ends the claim. */
#define PV_SAMPLER_OP_RELEASE 2U
/* Fills in an `Information` for the unit in `handle`, which is a vCPU's APIC ID. */
#define PV_SAMPLER_OP_QUERY 3U
/* Takes a `Controls` for the unit in `handle`. */
#define PV_SAMPLER_OP_SET_CONTROLS 4U
/* Fills in a u32 with that unit's alerts, and clears them. */
#define PV_SAMPLER_OP_TAKE_ALERTS 5U
/* perf's `config` for basic sampling. */
#define PV_SAMPLER_EVENT_BASIC 0xb0000U
/* perf's `config` for basic and diagnostic sampling, into the event's AUX buffer. */
#define PV_SAMPLER_EVENT_DIAGNOSTIC 0xbd000U
/* In perf's `config1`: never deliver a block that is not full. */
#define PV_SAMPLER_CONFIG1_FULL_BLOCKS 4U

/* What a unit is to do. All zeros switch it off. */
struct pv_sampler_controls {
	/* The functions that are enabled. The interval runs while any is. */
	__u32 enabled;
	/* The functions that write entries: none, or all that are enabled. */
	__u32 active;
	/* The vCPU's run time from one sample to the next, in TSC cycles. */
	__u64 interval;
	/* The address of the table entry of the current block. It is loaded only if `active` is set. */
	__u64 table_entry;
	/* The address of the next slot in that block. It is loaded only if `active` is set. */
	__u64 data_entry;
	/* The address of a u64 to copy into each entry, or zero. */
	__u64 parameter_address;
	/* The MSI-X vector for alerts. */
	__u16 vector;
	/* Must be zero. */
	__u8 reserved[6];
};
_Static_assert(sizeof(struct pv_sampler_controls) == 48, "the layout differs from the device's");

/* What a unit can do and is doing. */
struct pv_sampler_information {
	/* The functions that the host allows. */
	__u32 authorised;
	/* The alert that switched the unit off, or zero. It is unavailable until the next reserve. */
	__u32 error;
	/* The size of a `BasicEntry`. */
	__u16 basic_size;
	/* The size of a `DiagnosticEntry`. */
	__u16 diagnostic_size;
	/* TSC cycles in a millisecond. */
	__u32 cycles_per_millisecond;
	/* The shortest interval. */
	__u64 minimum_interval;
	/* The longest. */
	__u64 maximum_interval;
	/* Samples taken since the reserve, the lost ones included. */
	__u64 produced;
	/* The controls in force, with the current addresses. */
	struct pv_sampler_controls controls;
};
_Static_assert(sizeof(struct pv_sampler_information) == 88, "the layout differs from the device's");

/* One sample. */
struct pv_sampler_basic_entry {
	/* `FORMAT_BASIC`. The device writes it last. */
	__u16 format;
	/* The privilege level, from 0 to 3. */
	__u8 cpl;
	/* `MODE_` bits. */
	__u8 mode;
	/* The run time that the sample stands for, in TSC cycles, as measured. */
	__u32 cycles;
	/* The linear address of the next instruction. */
	__u64 address;
	/* The TSC. */
	__u64 timestamp;
	/* What `parameter_address` held. Linux's driver keeps the process ID in the high half, and the thread ID in the low one. */
	__u64 parameter;
};
_Static_assert(sizeof(struct pv_sampler_basic_entry) == 32, "the layout differs from the device's");

/* The registers at the moment of the basic entry before it. */
struct pv_sampler_diagnostic_entry {
	/* `FORMAT_DIAGNOSTIC`. */
	__u16 format;
	/* The CS selector. */
	__u16 cs;
	/* Zero. */
	__u32 reserved;
	/* RFLAGS. */
	__u64 rflags;
	/* CR2. */
	__u64 cr2;
	/* CR3. */
	__u64 cr3;
	/* RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, and R8 to R15. */
	__u64 gpr[16];
};
_Static_assert(sizeof(struct pv_sampler_diagnostic_entry) == 160, "the layout differs from the device's");

/* The end of a block. */
struct pv_sampler_trailer {
	/* `STATE_` bits and the lost count, in one word so that one exchange hands the block back. */
	__u64 state;
	/* The size of the block's basic entries. */
	__u16 basic_size;
	/* The size of its diagnostic entries, or zero if it has none. */
	__u16 diagnostic_size;
	/* Zero. */
	__u32 reserved;
	/* The TSC when the block filled. */
	__u64 timestamp;
	/* The device leaves these alone. */
	__u64 software[5];
};
_Static_assert(sizeof(struct pv_sampler_trailer) == 64, "the layout differs from the device's");

#endif
