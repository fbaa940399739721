//! Perfmon: counters of what the vCPUs and the machine do, configured as XNU's are.

use crate::ioctl;

const GROUP: u8 = b'P';

abi! {
    section "perfmon";
    constants {
        /// The source with one unit for each vCPU.
        SOURCE_CORE: u32 = 0;
        /// The source with one unit for the whole machine.
        SOURCE_UNCORE: u32 = 1;
        /// How many opens a source can have at once.
        MAX_OPENS: usize = 4;
        /// How many events a config can hold.
        MAX_EVENTS: usize = 16;
        /// How many attributes a config can hold.
        MAX_ATTRIBUTES: usize = 32;
        /// How many registers a unit can have.
        MAX_REGISTERS: usize = 32;

        /// Core: nanoseconds in which the vCPU was not halted. Counter 0 is fixed to it.
        CORE_RUN_TIME: u64 = 1;
        /// Core: instructions retired in the engine. Counter 1 is fixed to it.
        CORE_INSTRUCTIONS: u64 = 2;
        /// Core: branch instructions retired in the engine.
        CORE_BRANCHES: u64 = 3;
        /// Core: the nanoseconds of run time that were spent in the engine.
        CORE_ENGINE_TIME: u64 = 4;
        /// Core: instructions that the machine had to serve. The attribute PMCR2 filters them.
        CORE_EXITS: u64 = 5;
        /// Core: returns from KVM_RUN.
        CORE_KVM_EXITS: u64 = 6;
        /// Core: maskable interrupts taken. The attribute OPMAT0 filters them.
        CORE_INTERRUPTS: u64 = 7;
        /// Core: halts.
        CORE_HALTS: u64 = 8;
        /// Core: NMIs taken.
        CORE_NMIS: u64 = 9;
        /// PMCR2: leave out port accesses.
        PMCR2_NO_PORT: u64 = 1;
        /// PMCR2: leave out accesses to device memory.
        PMCR2_NO_MMIO: u64 = 2;
        /// PMCR2: leave out accesses to the MSRs of the APIC and the rest of the machine.
        PMCR2_NO_MSR: u64 = 4;
        /// PMCR2: leave out halts.
        PMCR2_NO_HALT: u64 = 8;

        /// Uncore: port accesses. The attribute UPMECM0 filters them.
        UNCORE_PORT_ACCESSES: u64 = 1;
        /// Uncore: accesses to device memory, the local APICs' aside. UPMECM0 filters them.
        UNCORE_MMIO_ACCESSES: u64 = 2;
        /// Uncore: bytes that devices wrote to RAM.
        UNCORE_DMA_WRITE_BYTES: u64 = 3;
        /// Uncore: MSI-X messages.
        UNCORE_DEVICE_INTERRUPTS: u64 = 4;
        /// Uncore: commands given to the profiler devices.
        UNCORE_PROFILER_COMMANDS: u64 = 5;
        /// Uncore: dispatches that the GPU began.
        UNCORE_GPU_DISPATCHES: u64 = 6;
        /// Uncore: wave instructions that the GPU executed.
        UNCORE_GPU_INSTRUCTIONS: u64 = 7;
        /// Uncore: bytes that GPU kernels read from buffers.
        UNCORE_GPU_READ_BYTES: u64 = 8;
        /// Uncore: bytes that GPU kernels wrote to buffers.
        UNCORE_GPU_WRITE_BYTES: u64 = 9;
        /// UPMECM0: leave out reads.
        UPMECM0_NO_READ: u64 = 1;
        /// UPMECM0: leave out writes.
        UPMECM0_NO_WRITE: u64 = 2;

        /// Takes an `Open`, and returns a handle.
        OP_OPEN: u32 = 1;
        /// Frees the handle. The owner's also stops its config.
        OP_CLOSE: u32 = 2;
        /// Fills in a `Description`.
        OP_DESCRIBE: u32 = 3;
        /// Fills in a `Registers` for the unit that it names.
        OP_SAMPLE: u32 = 4;
        /// Takes an `Event`.
        OP_ADD_EVENT: u32 = 5;
        /// Takes an `Attribute`.
        OP_SET_ATTRIBUTE: u32 = 6;
        /// Freezes the config, and starts counting.
        OP_CONFIGURE: u32 = 7;
        /// Fills in a `Config`.
        OP_SPECIFY: u32 = 8;
        /// Takes the u32 number of the calling vCPU, and no handle. By the vCPU's next instruction,
        /// its times, instructions, branches and KVM exits are up to date.
        OP_SYNC: u32 = 9;

        /// Fills in a `Layout`.
        IOC_GET_LAYOUT: u32 = ioctl::read::<Layout>(GROUP, 0);
        /// Fills in a `Name` for each attribute.
        IOC_LIST_ATTRS: u32 = ioctl::none(GROUP, 1);
        /// Fills in a `Name` for each register.
        IOC_LIST_REGS: u32 = ioctl::none(GROUP, 2);
        /// Fills in a u64 for each register of each unit, a unit at a time.
        IOC_SAMPLE_REGS: u32 = ioctl::none(GROUP, 3);
        /// Takes an `Event`.
        IOC_ADD_EVENT: u32 = ioctl::write::<Event>(GROUP, 5);
        /// Takes an `Attribute`.
        IOC_SET_ATTR: u32 = ioctl::write::<Attribute>(GROUP, 6);
        /// Freezes the config, and starts counting.
        IOC_CONFIGURE: u32 = ioctl::none(GROUP, 7);
        /// Fills in the lists that a `Spec` points to.
        IOC_SPECIFY: u32 = ioctl::read_write::<Spec>(GROUP, 10);
    }

    /// Which source to open, and how.
    struct Open {
        /// A `SOURCE_` constant.
        source: u32,
        /// 1 to become the source's owner, 0 to look only.
        writable: u32,
    }

    /// The shape of a source.
    struct Layout {
        /// Counters in each unit. They are its last registers.
        counter_count: u16,
        /// The first counter whose event is fixed.
        fixed_offset: u16,
        /// How many are fixed.
        fixed_count: u16,
        /// Units.
        unit_count: u16,
        /// Registers in each unit.
        register_count: u16,
        /// Attributes.
        attribute_count: u16,
    }

    /// The name of a register or an attribute.
    struct Name {
        /// NUL-padded text.
        text: [u8; 16],
    }

    /// All that is constant about a source.
    struct Description {
        /// Its shape.
        layout: Layout,
        /// Its registers, in order.
        registers: [Name; MAX_REGISTERS],
        /// Its attributes.
        attributes: [Name; MAX_ATTRIBUTES],
    }

    /// One unit's registers.
    struct Registers {
        /// In: the unit.
        unit: u64,
        /// Out: their values, in order.
        values: [u64; MAX_REGISTERS],
    }

    /// What a counter is to count.
    struct Event {
        /// A label of the caller's choosing.
        name: [u8; 32],
        /// A `CORE_` or `UNCORE_` constant.
        number: u64,
        /// The counter.
        counter: u16,
        /// Ignored.
        padding: [u8; 6],
    }

    /// A value for a register that filters events.
    struct Attribute {
        /// The register.
        name: Name,
        /// Its value.
        value: u64,
    }

    /// The owner's events and attributes, in the order of their adding.
    struct Config {
        /// How many of `events` are in use.
        event_count: u32,
        /// How many of `attributes` are in use.
        attribute_count: u32,
        /// The events.
        events: [Event; MAX_EVENTS],
        /// The attributes.
        attributes: [Attribute; MAX_ATTRIBUTES],
    }

    /// Where a process wants a config's lists.
    struct Spec {
        /// The address of an array of `Event`, or zero.
        events: u64,
        /// The address of an array of `Attribute`, or zero.
        attributes: u64,
        /// In: the room in `events`. Out: how many the config has.
        event_count: u16,
        /// In: the room in `attributes`. Out: how many the config has.
        attribute_count: u16,
        /// Ignored.
        padding: u32,
    }
}

impl Name {
    /// The name `text`, unless that is too long to end in a NUL.
    pub fn new(text: &str) -> Option<Self> {
        let mut name = Self::default();
        let (_, room) = name.text.split_last_mut()?;
        room.get_mut(..text.len())?.copy_from_slice(text.as_bytes());
        Some(name)
    }

    /// What comes before the first NUL.
    pub fn trimmed(&self) -> &[u8] {
        self.text.split(|&byte| byte == 0).next().unwrap_or_default()
    }
}
