//! A small machine for the engine: RAM, page tables, and an IDT whose every handler halts.

use std::fs::File;
use std::sync::Arc;

use cpuid::{CpuModel, Features};
use perfvisor_engine::bits::{cr0, cr4, efer, gpr, rflags, seg};
use perfvisor_engine::{
    Cpu, CpuState, DescriptorTable, Exception, Exit, Pending, Platform, Ram, Segment, Shared,
    Translation,
};
use rustix::fs::{MemfdFlags, memfd_create};
use vm_memory::{Bytes, FileOffset, GuestAddress, GuestMemoryMmap};
use vpmu::{GeneralProtection, Vpmu};

use super::program::Program;
use super::state::{CODE, CODE_SIZE, DATA, DATA_SIZE, GS_BASE, Outcome, USER_FLAGS, UserState};

pub const PAGE: u64 = 0x1000;
pub const RAM_SIZE: u64 = 4 << 20;

// The system's structures, in the first MiB, which is mapped one to one for the kernel.
pub const GDT: u64 = 0x1000;
pub const IDT: u64 = 0x2000;
pub const HANDLERS: u64 = 0x3000;
/// A page for each vCPU: its TSS at the start, and the stack for exceptions at the end.
const PER_CPU: u64 = 0x8000;
pub const PML4: u64 = 0x2_0000;
const SYSTEM_END: u64 = 0x10_0000;

/// The frames behind `CODE`, and behind the two pages of `DATA`, which are not adjacent.
pub const CODE_FRAME: u64 = 0x10_0000;
pub const DATA_FRAMES: [u64; 2] = [0x12_3000, 0x12_1000];
/// RAM from here on is the tests' own. It starts a 2 MiB frame.
pub const FREE_FRAME: u64 = 0x20_0000;

pub const KERNEL_CS: u16 = 0x08;
pub const KERNEL_SS: u16 = 0x10;
pub const USER_CS_32: u16 = 0x1B;
pub const USER_SS: u16 = 0x23;
pub const USER_CS: u16 = 0x2B;
const DESCRIPTORS: [u64; 6] = [
    0,
    0x00AF_9B00_0000_FFFF,
    0x00CF_9300_0000_FFFF,
    0x00CF_FB00_0000_FFFF,
    0x00CF_F300_0000_FFFF,
    0x00AF_FB00_0000_FFFF,
];

/// The bits of a page-table entry.
pub mod pte {
    pub const P: u64 = 1 << 0;
    pub const RW: u64 = 1 << 1;
    pub const US: u64 = 1 << 2;
    pub const A: u64 = 1 << 5;
    pub const D: u64 = 1 << 6;
    pub const PS: u64 = 1 << 7;
    pub const G: u64 = 1 << 8;
    pub const XD: u64 = 1 << 63;
    pub const USER: u64 = P | RW | US;
}

/// A machine with nothing on its buses.
#[derive(Default)]
pub struct Board {
    pub interrupt: Option<u8>,
    pub nmi: bool,
    cr8: u8,
}

impl Platform for Board {
    fn poll(&mut self) -> Pending {
        Pending { stop: false, timer_in: None, nmi: self.nmi, interrupt: self.interrupt.is_some() }
    }

    fn take_interrupt(&mut self) -> Option<u8> {
        self.interrupt.take()
    }

    fn take_nmi(&mut self) {
        self.nmi = false;
    }

    fn performance_interrupt(&mut self) {
        self.nmi = true;
    }

    fn port_read(&mut self, _port: u16, data: &mut [u8]) {
        assert!(matches!(data.len(), 1 | 2 | 4));
        data.fill(0xFF);
    }

    fn port_write(&mut self, _port: u16, data: &[u8]) {
        assert!(matches!(data.len(), 1 | 2 | 4));
    }

    fn mmio_read(&mut self, address: u64, data: &mut [u8]) {
        assert!(address >= RAM_SIZE && data.len() <= 8);
        data.fill(0xFF);
    }

    fn mmio_write(&mut self, address: u64, data: &[u8]) {
        assert!(address >= RAM_SIZE && data.len() <= 8);
    }

    fn read_msr(&mut self, _msr: u32) -> Result<u64, GeneralProtection> {
        Err(GeneralProtection)
    }

    fn write_msr(&mut self, _msr: u32, _value: u64) -> Result<(), GeneralProtection> {
        Err(GeneralProtection)
    }

    fn tsc(&mut self) -> u64 {
        0
    }

    fn cr8(&mut self) -> u8 {
        self.cr8
    }

    fn set_cr8(&mut self, value: u8) {
        self.cr8 = value;
    }
}

impl executor::NativePlatform for Board {
    fn clock(&self) -> executor::Clock {
        executor::Clock::ROUGH
    }

    fn tsc_offset(&self) -> u64 {
        0
    }

    fn timer_deadline(&self) -> Option<u64> {
        None
    }
}

/// One vCPU of the machine, in 64-bit mode.
pub struct Guest {
    pub cpu: Cpu,
    pub board: Board,
    memory: GuestMemoryMmap,
    pub ram: Arc<Ram>,
    shared: Shared,
    model: CpuModel,
    next_table: u64,
}

impl Guest {
    /// A new machine with all that this host lets the engine offer.
    pub fn new() -> Self {
        Self::with_features(Features::host())
    }

    pub fn with_features(features: Features) -> Self {
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), RAM_SIZE as usize)]).unwrap();
        Self::with_memory(memory, features)
    }

    /// A new machine whose RAM another process can map.
    pub fn in_file(features: Features) -> (Self, File, GuestMemoryMmap) {
        let file = File::from(memfd_create("ram", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(RAM_SIZE).unwrap();
        let place = Some(FileOffset::new(file.try_clone().unwrap(), 0));
        let memory =
            GuestMemoryMmap::from_ranges_with_files([(GuestAddress(0), RAM_SIZE as usize, place)])
                .unwrap();
        (Self::with_memory(memory.clone(), features), file, memory)
    }

    fn with_memory(memory: GuestMemoryMmap, features: Features) -> Self {
        let model = CpuModel::new("lbr".parse().unwrap(), 8, 2_000_000, features);
        let ram = Ram::new(memory.clone());
        let mut guest = Self::attach(memory, ram.clone(), Shared::new(ram), model, 0);
        for (index, descriptor) in (0..).zip(DESCRIPTORS) {
            guest.write_u64(GDT + index * 8, descriptor);
        }
        const HLT: u8 = 0xF4;
        /// A present interrupt gate that ring 0 may call, on the stack in IST1.
        const GATE: u64 = 0x8E01 << 32 | (KERNEL_CS as u64) << 16;
        for vector in 0..256 {
            guest.write_u64(IDT + vector * 16, GATE | (HANDLERS + vector));
        }
        guest.write(HANDLERS, &[HLT; 256]);
        for page in (0..SYSTEM_END).step_by(PAGE as usize) {
            guest.map(page, page | pte::P | pte::RW);
        }
        for offset in (0..CODE_SIZE as u64).step_by(PAGE as usize) {
            guest.map(CODE + offset, (CODE_FRAME + offset) | pte::USER);
        }
        guest.map(DATA, DATA_FRAMES[0] | pte::USER);
        guest.map(DATA + PAGE, DATA_FRAMES[1] | pte::USER);
        guest
    }

    /// Another vCPU of the same machine.
    pub fn sibling(&self, apic_id: u32) -> Self {
        Self::attach(
            self.memory.clone(),
            self.ram.clone(),
            self.shared.clone(),
            self.model.clone(),
            apic_id,
        )
    }

    fn attach(
        memory: GuestMemoryMmap,
        ram: Arc<Ram>,
        shared: Shared,
        model: CpuModel,
        apic_id: u32,
    ) -> Self {
        const RSP0: u64 = 4;
        const IST1: u64 = 36;
        const IO_MAP_BASE: u64 = 102;
        let table = Arc::new(model.table().unwrap());
        let xcr0 = table.supported_xcr0();
        let mut cpu = Cpu::new(&shared, table, Vpmu::new(model.pmu()), apic_id);
        cpu.engine.translation = crate::TRANSLATION;
        let tss = PER_CPU + u64::from(apic_id) * PAGE;
        cpu.state = CpuState {
            cr0: cr0::PE | cr0::MP | cr0::ET | cr0::NE | cr0::WP | cr0::PG,
            cr3: PML4,
            cr4: cr4::PAE | cr4::OSFXSR | cr4::OSXMMEXCPT | cr4::OSXSAVE,
            efer: efer::SCE | efer::LME | efer::LMA | efer::NXE,
            xcr0,
            gdtr: DescriptorTable { base: GDT, limit: size_of_val(&DESCRIPTORS) as u16 - 1 },
            idtr: DescriptorTable { base: IDT, limit: PAGE as u16 - 1 },
            tr: Segment { base: tss, limit: 0x67, ..cpu.state.tr },
            ..CpuState::default()
        };
        let mut guest = Self {
            cpu,
            board: Board::default(),
            memory,
            ram,
            shared,
            model,
            next_table: PML4 + PAGE,
        };
        guest.write_u64(tss + RSP0, tss + PAGE);
        guest.write_u64(tss + IST1, tss + PAGE);
        // Past the limit, so that there is no I/O permission bitmap.
        guest.write(tss + IO_MAP_BASE, &[0xFF; 2]);
        guest.enter(USER_CS);
        guest
    }

    pub fn read(&self, physical: u64, bytes: &mut [u8]) {
        self.memory.read_slice(bytes, GuestAddress(physical)).unwrap();
    }

    pub fn read_u64(&self, physical: u64) -> u64 {
        self.memory.read_obj(GuestAddress(physical)).unwrap()
    }

    /// Writes RAM as a device does.
    pub fn write(&self, physical: u64, bytes: &[u8]) {
        self.write_unseen(physical, bytes);
        self.ram.note_write(physical, bytes.len());
    }

    /// Writes RAM as a vCPU on KVM does.
    pub fn write_unseen(&self, physical: u64, bytes: &[u8]) {
        self.memory.write_slice(bytes, GuestAddress(physical)).unwrap();
    }

    pub fn write_u64(&self, physical: u64, value: u64) {
        self.write(physical, &value.to_le_bytes());
    }

    /// The address of the entry for `linear` at `level`, where 1 is a page table. Makes the
    /// tables above it as needed.
    pub fn entry(&mut self, linear: u64, level: u32) -> u64 {
        let index = |level: u32| (linear >> (3 + 9 * level) & 0x1FF) * 8;
        let mut table = PML4;
        for level in (level + 1..=4).rev() {
            if self.read_u64(table + index(level)) == 0 {
                self.write_u64(table + index(level), self.next_table | pte::USER);
                self.next_table += PAGE;
            }
            table = self.read_u64(table + index(level)) & !(PAGE - 1) & !pte::XD;
        }
        table + index(level)
    }

    /// Sets the page-table entry for `linear`.
    pub fn map(&mut self, linear: u64, entry: u64) {
        let address = self.entry(linear, 1);
        self.write_u64(address, entry);
        self.cpu.engine.flush_tlb();
    }

    /// Goes to the start of `CODE` in the segment `cs`, with a stack at the end of `DATA`.
    pub fn enter(&mut self, cs: u16) {
        let state = &mut self.cpu.state;
        state.segments = [segment(if cs == KERNEL_CS { KERNEL_SS } else { USER_SS }); 6];
        state.segments[seg::CS] = segment(cs);
        state.rip = CODE;
        state.rflags = USER_FLAGS;
        state.gpr[gpr::RSP] = DATA + DATA_SIZE as u64;
    }

    /// Runs `code` in the segment `cs`, up to its first exception. It has a UD2 added at its end.
    pub fn run(&mut self, cs: u16, code: &[u8]) -> Exception {
        self.load(code);
        self.enter(cs);
        self.resume()
    }

    /// As `run`, for code that must reach its end.
    #[track_caller]
    pub fn complete(&mut self, cs: u16, code: &[u8]) {
        let stop = (self.run(cs, code).vector, self.cpu.state.rip);
        assert_eq!(stop, (Exception::UD, CODE + code.len() as u64), "vector and RIP");
    }

    pub fn load(&self, code: &[u8]) {
        const UD2: [u8; 2] = [0x0F, 0x0B];
        self.write(CODE_FRAME, &[code, &UD2].concat());
    }

    /// Runs to the next exception or interrupt, and goes back to the state that it interrupted.
    #[track_caller]
    pub fn resume(&mut self) -> Exception {
        self.try_resume().unwrap_or_else(|exit| panic!("{exit:?} at {:#x}", self.cpu.state.rip))
    }

    pub fn try_resume(&mut self) -> Result<Exception, Exit> {
        self.step(1 << 32)
    }

    /// As `try_resume`, but gives up after `budget` instructions.
    pub fn step(&mut self, budget: u64) -> Result<Exception, Exit> {
        const FRAME_SIZE: u64 = 5 * 8;
        let mut exit = self.cpu.run(&mut self.board, budget);
        if exit == Exit::Budget && self.cpu.state.halted {
            exit = Exit::Halted;
        }
        let vector = u8::try_from(self.cpu.state.rip.wrapping_sub(HANDLERS + 1));
        let (Exit::Halted, Ok(vector)) = (exit, vector) else { return Err(exit) };
        let frame = self.cpu.state.tr.base + PAGE - FRAME_SIZE;
        let has_code = self.cpu.state.gpr[gpr::RSP] < frame;
        let error_code = has_code.then(|| self.read_u64(frame - 8) as u16);
        let [rip, cs, flags, rsp, ss] = [0, 8, 16, 24, 32].map(|at| self.read_u64(frame + at));
        let state = &mut self.cpu.state;
        (state.rip, state.rflags, state.gpr[gpr::RSP]) = (rip, flags & !rflags::RF, rsp);
        (state.segments[seg::CS], state.segments[seg::SS]) =
            (segment(cs as u16), segment(ss as u16));
        state.halted = false;
        Ok(Exception { vector, error_code })
    }

    /// The engine's side of [`HostCpu::run`](super::host::HostCpu::run).
    pub fn run_program(&mut self, program: &Program, start: &UserState) -> Result<Outcome, Exit> {
        self.write(CODE_FRAME, program.bytes());
        self.rerun_program(start)
    }

    /// Runs the last program again, with the engine's caches warm.
    pub fn rerun_program(&mut self, start: &UserState) -> Result<Outcome, Exit> {
        self.start_program(start);
        let vector = self.try_resume()?.vector;
        let CpuState { gpr, rip, rflags, ref fpu, .. } = self.cpu.state;
        Ok(Outcome { vector, rip, state: UserState { gpr, rflags, fpu: fpu.0, data: self.data() } })
    }

    /// Has another vCPU store `value` at the linear `address`.
    pub fn store_from_sibling(&self, address: u64, value: u32) {
        /// The last page of `CODE`, which programs do not reach.
        const OFFSET: u64 = CODE_SIZE as u64 - PAGE;
        let mut sibling = self.sibling(1);
        sibling.write(CODE_FRAME + OFFSET, super::assemble!("mov [rdi], eax", "ud2"));
        let state = &mut sibling.cpu.state;
        (state.rip, state.gpr[gpr::RDI], state.gpr[gpr::RAX]) =
            (CODE + OFFSET, address, value.into());
        sibling.cpu.engine.translation = Translation::Off;
        assert_eq!(sibling.resume().vector, Exception::UD);
    }

    /// Sets the registers and the data pages for a run of the last program.
    pub fn start_program(&mut self, start: &UserState) {
        for (frame, page) in DATA_FRAMES.into_iter().zip(start.data.chunks(PAGE as usize)) {
            self.write(frame, page);
        }
        self.enter(USER_CS);
        let state = &mut self.cpu.state;
        (state.gpr, state.rflags, state.fpu.0) = (start.gpr, start.rflags, start.fpu);
        state.segments[seg::GS].base = GS_BASE;
    }

    pub fn data(&self) -> Vec<u8> {
        let mut data = vec![0; DATA_SIZE];
        for (frame, page) in DATA_FRAMES.into_iter().zip(data.chunks_mut(PAGE as usize)) {
            self.read(frame, page);
        }
        data
    }
}

fn segment(selector: u16) -> Segment {
    Segment::from_descriptor(selector, DESCRIPTORS[usize::from(selector >> 3)])
}

/// An exception with no error code.
pub const fn exception(vector: u8) -> Exception {
    Exception { vector, error_code: None }
}

pub const fn exception_with(vector: u8, error_code: u16) -> Exception {
    Exception { vector, error_code: Some(error_code) }
}
