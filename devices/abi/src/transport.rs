//! How a driver finds a profiler device and gives it commands.

abi! {
    section "transport";
    constants {
        /// The PCI vendor ID of all three devices.
        VENDOR_ID: u16 = 0x1234;
        /// The PCI device ID of `gpu-profiler`.
        DEVICE_GPU: u16 = 0x7670;
        /// The PCI device ID of `perfmon`.
        DEVICE_PERFMON: u16 = 0x7671;
        /// The PCI device ID of `sampler`.
        DEVICE_SAMPLER: u16 = 0x7672;
        /// The PCI revision ID. It changes only if a driver for an earlier one would not work.
        REVISION: u8 = 1;
        /// The BAR that holds the registers.
        REGISTER_BAR: usize = 0;
        /// A 64-bit register. Writing the physical address of a `Command` runs it, and the result is
        /// in memory when the write retires.
        REG_COMMAND: u64 = 0;
        /// A 32-bit register. Any write closes every handle and stops all access to memory.
        REG_RESET: u64 = 8;
        /// The most bytes that may follow a `Command`.
        MAX_PAYLOAD: usize = 4080;
    }

    /// A request to a device. Its payload follows it, and is written back even after an error.
    struct Command {
        /// One of the device's `OP_` constants.
        op: u32,
        /// What the operation acts on. One that opens something returns the new handle here.
        handle: u32,
        /// The size of the payload in bytes.
        size: u32,
        /// Out: zero, or a positive Linux error number.
        status: u32,
    }
}
