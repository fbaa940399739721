//! The sampler: each vCPU's instruction address, written to linked blocks as s390's facility does.

abi! {
    section "sampler";
    constants {
        /// The size and the alignment of a table and of a block.
        BLOCK_SIZE: u64 = 4096;
        /// Where a block's `Trailer` is. The entries come before it.
        TRAILER_OFFSET: u64 = 4032;
        /// Marks a table entry as the address of the next table, and not of a block.
        TABLE_LINK: u64 = 1;

        /// In a set of functions: basic sampling, a `BasicEntry` for each sample.
        BASIC: u32 = 1;
        /// In a set of functions: diagnostic sampling, a `DiagnosticEntry` after each basic one.
        DIAGNOSTIC: u32 = 2;

        /// The `format` of a basic entry. That of an empty slot is zero.
        FORMAT_BASIC: u16 = 1;
        /// The `format` of a diagnostic entry.
        FORMAT_DIAGNOSTIC: u16 = 0x8001;
        /// In `mode`: paging was on.
        MODE_PAGING: u8 = 1;
        /// In `mode`: the code was 64-bit.
        MODE_64_BIT: u8 = 2;
        /// In `mode`: RFLAGS.IF was set.
        MODE_INTERRUPTS: u8 = 4;

        /// In a trailer's `state`: the block is the driver's, until it clears this.
        STATE_FULL: u64 = 1;
        /// In `state`: the driver wants `ALERT_BLOCK_READY` when the block fills.
        STATE_ALERT: u64 = 2;
        /// The bits of `state` from this one up count the samples lost because the block was full.
        STATE_LOST_SHIFT: u32 = 8;

        /// The entry address is not that of a slot in the current block. This latches an error.
        ALERT_BAD_ENTRY_ADDRESS: u32 = 0x8000_0000;
        /// A table or an address in it is not valid. This latches an error.
        ALERT_BAD_TABLE_ENTRY: u32 = 0x4000_0000;
        /// A block that asked for an alert has filled.
        ALERT_BLOCK_READY: u32 = 0x2000_0000;

        /// Claims every unit, and clears their errors and totals.
        OP_RESERVE: u32 = 1;
        /// Switches every unit off, and ends the claim.
        OP_RELEASE: u32 = 2;
        /// Fills in an `Information` for the unit in `handle`, which is a vCPU's APIC ID.
        OP_QUERY: u32 = 3;
        /// Takes a `Controls` for the unit in `handle`.
        OP_SET_CONTROLS: u32 = 4;
        /// Fills in a u32 with that unit's alerts, and clears them.
        OP_TAKE_ALERTS: u32 = 5;

        /// perf's `config` for basic sampling.
        EVENT_BASIC: u64 = 0xB0000;
        /// perf's `config` for basic and diagnostic sampling, into the event's AUX buffer.
        EVENT_DIAGNOSTIC: u64 = 0xBD000;
        /// In perf's `config1`: never deliver a block that is not full.
        CONFIG1_FULL_BLOCKS: u64 = 4;
    }

    /// What a unit is to do. All zeros switch it off.
    struct Controls {
        /// The functions that are enabled. The interval runs while any is.
        enabled: u32,
        /// The functions that write entries: none, or all that are enabled.
        active: u32,
        /// The vCPU's run time from one sample to the next, in TSC cycles.
        interval: u64,
        /// The address of the table entry of the current block. It is loaded only if `active` is set.
        table_entry: u64,
        /// The address of the next slot in that block. It is loaded only if `active` is set.
        data_entry: u64,
        /// The address of a u64 to copy into each entry, or zero.
        parameter_address: u64,
        /// The MSI-X vector for alerts.
        vector: u16,
        /// Must be zero.
        reserved: [u8; 6],
    }

    /// What a unit can do and is doing.
    struct Information {
        /// The functions that the host allows.
        authorised: u32,
        /// The alert that switched the unit off, or zero. It is unavailable until the next reserve.
        error: u32,
        /// The size of a `BasicEntry`.
        basic_size: u16,
        /// The size of a `DiagnosticEntry`.
        diagnostic_size: u16,
        /// TSC cycles in a millisecond.
        cycles_per_millisecond: u32,
        /// The shortest interval.
        minimum_interval: u64,
        /// The longest.
        maximum_interval: u64,
        /// Samples taken since the reserve, the lost ones included.
        produced: u64,
        /// The controls in force, with the current addresses.
        controls: Controls,
    }

    /// One sample.
    struct BasicEntry {
        /// `FORMAT_BASIC`. The device writes it last.
        format: u16,
        /// The privilege level, from 0 to 3.
        cpl: u8,
        /// `MODE_` bits.
        mode: u8,
        /// The run time that the sample stands for, in TSC cycles, as measured.
        cycles: u32,
        /// The linear address of the next instruction.
        address: u64,
        /// The TSC.
        timestamp: u64,
        /// What `parameter_address` held. Linux's driver keeps the process ID in the high half, and
        /// the thread ID in the low one.
        parameter: u64,
    }

    /// The registers at the moment of the basic entry before it.
    struct DiagnosticEntry {
        /// `FORMAT_DIAGNOSTIC`.
        format: u16,
        /// The CS selector.
        cs: u16,
        /// Zero.
        reserved: u32,
        /// RFLAGS.
        rflags: u64,
        /// CR2.
        cr2: u64,
        /// CR3.
        cr3: u64,
        /// RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, and R8 to R15.
        gpr: [u64; 16],
    }

    /// The end of a block.
    struct Trailer {
        /// `STATE_` bits and the lost count, in one word so that one exchange hands the block back.
        state: u64,
        /// The size of the block's basic entries.
        basic_size: u16,
        /// The size of its diagnostic entries, or zero if it has none.
        diagnostic_size: u16,
        /// Zero.
        reserved: u32,
        /// The TSC when the block filled.
        timestamp: u64,
        /// The device leaves these alone.
        software: [u64; 5],
    }
}
