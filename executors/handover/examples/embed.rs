//! True branches in a VMM of one's own: `cargo run -p perfvisor-handover --example embed`.
//!
//! The VMM below owns the guest's memory and its interrupts, and runs it on KVM. The guest programs
//! a cycle counter and the LBRs, and spins in ring 3 at native speed. When the counter overflows,
//! [`Handover`] has the engine run just long enough to fill the stack, and raises the PMI. The
//! guest's handler reads the 32 records through MSRs, and sends them to a port.

use std::sync::Arc;

use anyhow::{Result, ensure};
use cpuid::CpuModel;
use engine::{Cpu, Exit, Ram, Shared};
use executor::bits::{cr0, cr4, efer, gpr, seg};
use executor::paging::PAGE_SIZE;
use executor::paging::entry::{PRESENT, USER, WRITABLE};
use executor::{
    Calibration, Clock, CpuState, DescriptorTable, Exception, NativePlatform, Pending, Platform,
    Segment,
};
use kvm::{HostKvm, KvmVcpu, Vm};
use perfvisor_handover::{Handover, Mode, Runner, Settings, Stats};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use vpmu::{GeneralProtection, Vpmu, msr};

// Guest-physical addresses. All of RAM is mapped to itself.
const PAGE_TABLES: u64 = 0x1000;
const GDT: u64 = 0x5000;
const TSS: u64 = 0x5100;
const IDT: u64 = 0x5200;
const CODE: u64 = 0x6000;
/// Where the PMI handler and the program begin, in the page of code.
const HANDLER: u64 = CODE + 0x100;
const PROGRAM: u64 = CODE + 0x200;
const KERNEL_STACK: u64 = 0x8000;
const USER_STACK: u64 = 0x9000;
const RAM_SIZE: u64 = 0x1_0000;

const KERNEL_CS: u16 = 0x08;
const DESCRIPTORS: [u64; 5] =
    [0, 0x00AF_9B00_0000_FFFF, 0x00CF_9300_0000_FFFF, 0x00CF_F300_0000_FFFF, 0x00AF_FB00_0000_FFFF];
const DEPTH: usize = 32;
/// The cycles in ring 3 before the sample.
const PERIOD: i32 = 100_000_000;

/// The guest's page of code.
#[allow(unsafe_code, reason = "the guest is assembled with this program")]
fn guest_code() -> &'static [u8] {
    let start: *const u8;
    // SAFETY: the guest goes into read-only data, padded to a page. Only the LEA runs here.
    unsafe {
        std::arch::asm!(
            ".pushsection .rodata",
            "20:",
            // Record every kind of branch in ring 3, and freeze the stack at a PMI.
            "xor edx, edx",
            "mov ecx, {lbr_ctl}; mov eax, 0x7F0005; wrmsr",
            "mov ecx, {debugctl}; mov eax, 0x800; wrmsr",
            // Count cycles in ring 3, and interrupt on overflow.
            "mov ecx, {pmc}; mov eax, -{period}; wrmsr",
            "mov ecx, {event_select}; mov eax, 0x51003C; wrmsr",
            "push 0x1B; push {user_stack}; push 0x202; push 0x23; push {program}; iretq",
            // The handler sends each record's source and target, newest first.
            ".org 20b + {handler} - {code}",
            "xor ebx, ebx",
            "21: lea ecx, [rbx + {from}]; rdmsr; out 0x10, eax",
            "lea ecx, [rbx + {to}]; rdmsr; out 0x10, eax",
            "inc ebx; cmp ebx, {depth}; jne 21b",
            "hlt",
            // The program follows Collatz sequences, and counts its steps in R8.
            ".org 20b + {program} - {code}",
            "22: inc r9; lea rax, [r9 + 1]",
            "23: call 24f; inc r8; cmp rax, 1; jne 23b; jmp 22b",
            "24: test al, 1; jnz 25f; shr rax, 1; ret",
            "25: lea rax, [2 * rax + rax + 1]; ret",
            ".org 20b + 4096",
            ".popsection",
            "lea {start}, [rip + 20b]",
            start = out(reg) start,
            lbr_ctl = const msr::IA32_LBR_CTL,
            debugctl = const msr::IA32_DEBUGCTL,
            pmc = const msr::IA32_PMC0,
            event_select = const msr::IA32_PERFEVTSEL0,
            from = const msr::IA32_LBR_0_FROM_IP,
            to = const msr::IA32_LBR_0_TO_IP,
            period = const PERIOD,
            depth = const DEPTH,
            user_stack = const USER_STACK,
            code = const CODE,
            handler = const HANDLER,
            program = const PROGRAM,
        );
        std::slice::from_raw_parts(start, PAGE_SIZE as usize)
    }
}

/// Writes the guest and its tables into `memory`, and returns the state in which it starts.
fn load_guest(memory: &GuestMemoryMmap) -> Result<CpuState> {
    let put = |address, value: u64| memory.write_obj(value, GuestAddress(address));
    let last_level = PAGE_TABLES + 3 * PAGE_SIZE;
    for table in (PAGE_TABLES..last_level).step_by(PAGE_SIZE as usize) {
        put(table, (table + PAGE_SIZE) | PRESENT | WRITABLE | USER)?;
    }
    for page in 0..RAM_SIZE / PAGE_SIZE {
        put(last_level + 8 * page, (page * PAGE_SIZE) | PRESENT | WRITABLE | USER)?;
    }
    memory.write_obj(DESCRIPTORS, GuestAddress(GDT))?;
    // RSP0.
    put(TSS + 4, KERNEL_STACK)?;
    // The trap on RDPMC needs a #GP handler, although this guest never raises one.
    for (vector, handler) in [(Exception::NMI, HANDLER), (Exception::GP, CODE + PAGE_SIZE - 1)] {
        const INTERRUPT_GATE: u64 = 0x8E << 40;
        put(IDT + 16 * u64::from(vector), INTERRUPT_GATE | u64::from(KERNEL_CS) << 16 | handler)?;
    }
    memory.write_slice(guest_code(), GuestAddress(CODE))?;

    let mut state = CpuState {
        rip: CODE,
        segments: [Segment::flat_data(KERNEL_CS + 8); 6],
        gdtr: DescriptorTable { base: GDT, limit: size_of_val(&DESCRIPTORS) as u16 - 1 },
        idtr: DescriptorTable { base: IDT, limit: 0x1FF },
        cr0: cr0::PG | cr0::NE | cr0::ET | cr0::PE,
        cr3: PAGE_TABLES,
        cr4: cr4::PAE,
        efer: efer::LME | efer::LMA,
        ..CpuState::default()
    };
    state.segments[seg::CS] = Segment::flat_code(KERNEL_CS, true);
    (state.tr.base, state.tr.limit) = (TSS, 0x67);
    state.gpr[gpr::RSP] = KERNEL_STACK;
    Ok(state)
}

/// The whole machine: one port, a clock, and a latch that turns the PMI into an NMI.
struct Board {
    clock: Clock,
    nmi: bool,
    received: Vec<u64>,
}

impl Platform for Board {
    fn poll(&mut self) -> Pending {
        Pending { nmi: self.nmi, ..Pending::default() }
    }

    fn performance_interrupt(&mut self) {
        self.nmi = true;
    }

    fn take_nmi(&mut self) {
        self.nmi = false;
    }

    fn take_interrupt(&mut self) -> Option<u8> {
        None
    }

    fn port_write(&mut self, _port: u16, data: &[u8]) {
        self.received.extend(data.try_into().map(|word| u64::from(u32::from_le_bytes(word))));
    }

    fn port_read(&mut self, _port: u16, data: &mut [u8]) {
        data.fill(0xFF);
    }

    fn mmio_read(&mut self, _address: u64, data: &mut [u8]) {
        data.fill(0xFF);
    }

    fn mmio_write(&mut self, _address: u64, _data: &[u8]) {}

    fn read_msr(&mut self, _msr: u32) -> Result<u64, GeneralProtection> {
        Err(GeneralProtection)
    }

    fn write_msr(&mut self, _msr: u32, _value: u64) -> Result<(), GeneralProtection> {
        Err(GeneralProtection)
    }

    fn tsc(&mut self) -> u64 {
        self.clock.now()
    }

    fn cr8(&mut self) -> u8 {
        0
    }

    fn set_cr8(&mut self, _value: u8) {}
}

impl NativePlatform for Board {
    fn clock(&self) -> Clock {
        self.clock
    }

    fn tsc_offset(&self) -> u64 {
        self.clock.offset()
    }

    fn timer_deadline(&self) -> Option<u64> {
        None
    }
}

/// One sample, as the guest reported it, and how it came about.
struct Sample {
    /// The source and the target of each branch, newest first.
    stack: Vec<[u64; 2]>,
    /// How many steps the program had made, each of several instructions.
    steps: u64,
    engine_instructions: u64,
}

fn run(host: &HostKvm) -> Result<Sample> {
    let clock = Calibration::start().finish().without_offset();
    let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), RAM_SIZE as usize)])?;

    // One model gives the CPUID table and the PMU, so they agree.
    let model = CpuModel::new("lbr".parse()?, 1, clock.khz(), host.features);
    let cpuid = Arc::new(model.table()?);
    let shared = Shared::new(Ram::new(memory.clone()));
    let mut cpu = Cpu::new(&shared, cpuid.clone(), Vpmu::new(model.pmu()), 0);
    cpu.state = load_guest(&memory)?;

    // With no other thread to interrupt the vCPU, nobody needs its kicker.
    let vcpu = KvmVcpu::new(Arc::new(Vm::new(&host.kvm, memory)?), 0, &cpuid, Arc::default())?;
    let round_trip = host.findings.round_trip;
    let settings = Settings {
        emulates_ring_0: !host.findings.native_ring_0,
        ..Settings::new(Mode::Sampled, clock, round_trip)
    };
    let mut handover = Handover::new(Box::new(vcpu), &mut cpu, settings, round_trip);

    let mut board = Board { clock, nmi: false, received: Vec::new() };
    let exit = handover.run(&mut cpu, &mut board, &mut Stats::default(), &mut |_, _, _| false)?;
    ensure!(exit == Exit::Halted, "the guest stopped with {exit:?} at {:#x}", cpu.state.rip);
    Ok(Sample {
        stack: board.received.as_chunks().0.to_vec(),
        steps: cpu.state.gpr[8],
        engine_instructions: cpu.instructions(),
    })
}

fn main() -> Result<()> {
    let Sample { stack, steps, engine_instructions } = run(&HostKvm::open()?)?;
    for [from, to] in stack {
        println!("{from:#x} -> {to:#x}");
    }
    eprintln!("The guest made {steps} steps. The engine ran {engine_instructions} instructions.");
    Ok(())
}

#[test]
fn the_stack_is_one_unbroken_path_through_the_guests_code() {
    use iced_x86::{Decoder, DecoderOptions, FlowControl};

    let host = match HostKvm::open() {
        Ok(host) => host,
        Err(reason) => return skip::because(reason),
    };
    let Sample { mut stack, steps, engine_instructions } = run(&host).unwrap();
    assert_eq!(stack.len(), DEPTH);
    assert!(steps > engine_instructions, "KVM ran too little: {steps} and {engine_instructions}");

    let decode = |address: u64| {
        let code = &guest_code()[(address - CODE) as usize..];
        Decoder::with_ip(64, code, address, DecoderOptions::NONE).decode()
    };
    stack.reverse();
    let (mut address, mut return_address) = (stack[0][0], None);
    for [from, to] in stack {
        while address != from {
            let passed = decode(address);
            let flow = passed.flow_control();
            assert!(matches!(flow, FlowControl::Next | FlowControl::ConditionalBranch), "{passed}");
            address = passed.next_ip();
        }
        let branch = decode(from);
        match branch.flow_control() {
            FlowControl::Return => assert_eq!(to, return_address.take().unwrap_or(to)),
            _ => assert_eq!(to, branch.near_branch_target(), "{branch}"),
        }
        if branch.flow_control() == FlowControl::Call {
            return_address = Some(branch.next_ip());
        }
        address = to;
    }
}
