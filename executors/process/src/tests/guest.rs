//! One vCPU with page tables that a test edits.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use executor::bits::{cr0, cr4, efer, gpr, rflags, seg};
use executor::paging::entry::{ACCESSED, DIRTY, NO_EXECUTE, PRESENT, USER, WRITABLE};
use executor::paging::{FRAME, PAGE_SIZE};
use executor::watch::CodeWatch;
use executor::{
    Clock, CpuState, Exits, Flushes, NativePlatform, Pending, Platform, Segment, UserExecutor,
    UserExit, UserTask,
};
use rustix::fs::{MemfdFlags, memfd_create};
use vm_memory::{Bytes, FileOffset, GuestAddress, GuestMemoryMmap};
use vpmu::GeneralProtection;

use crate::stub::{USER_CODE, USER_DATA};
use crate::{HostProcess, ProcessVcpu, Zygote};

const RAM_SIZE: u64 = 64 << 20;
pub const CODE: u64 = 0x40_0000;
pub const DATA: u64 = 0x7000_0000_0000;
pub const AS_CODE: u64 = PRESENT | USER | ACCESSED;
pub const AS_DATA: u64 = AS_CODE | WRITABLE | DIRTY | NO_EXECUTE;
/// About a millisecond, in ticks.
pub const MOMENT: u64 = 3_000_000;

/// The host, or an early return from a test that has said why it is skipped.
macro_rules! host {
    () => {
        match crate::HostProcess::probe() {
            Ok(host) => host,
            Err(error) => return skip::because(format_args!("no stub can run here: {error:#}")),
        }
    };
}
pub(crate) use host;

pub struct Guest {
    pub vcpu: ProcessVcpu,
    pub state: CpuState,
    pub flushes: Flushes,
    pub exits: Exits,
    pub machine: Machine,
    pub ram: GuestMemoryMmap,
    pub watch: Arc<CodeWatch>,
    next_frame: u64,
}

impl Guest {
    pub fn new(host: HostProcess) -> Self {
        let file = File::from(memfd_create("ram", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(RAM_SIZE).unwrap();
        let zygote = Zygote::start(&file).unwrap();
        let range = (GuestAddress(0), RAM_SIZE as usize, Some(FileOffset::new(file, 0)));
        let ram = GuestMemoryMmap::from_ranges_with_files([range]).unwrap();
        let watch = Arc::new(CodeWatch::new((RAM_SIZE / PAGE_SIZE) as usize));
        let mut state = CpuState {
            rflags: rflags::IF | rflags::FIXED,
            segments: [Segment::null(0, 0); 6],
            cr0: cr0::PG | cr0::PE | cr0::WP,
            cr4: cr4::PAE | cr4::OSFXSR | cr4::OSXMMEXCPT | cr4::OSXSAVE | cr4::FSGSBASE,
            efer: efer::LME | efer::LMA | efer::NXE,
            xcr0: xsave::X87 | xsave::SSE | xsave::AVX,
            ..CpuState::default()
        };
        state.segments[seg::CS] = Segment::flat_code(USER_CODE, true);
        state.segments[seg::SS] = Segment::flat_data(USER_DATA);
        let vcpu = ProcessVcpu::new(host, zygote, ram.clone(), watch.clone(), state.xcr0).unwrap();
        let (flushes, exits, machine) = Default::default();
        let mut guest = Self { vcpu, state, flushes, exits, machine, ram, watch, next_frame: 0 };
        guest.state.cr3 = guest.allocate();
        guest
    }

    /// A page of zeros.
    pub fn allocate(&mut self) -> u64 {
        self.next_frame += PAGE_SIZE;
        self.next_frame
    }

    pub fn read(&self, physical: u64) -> u64 {
        self.ram.read_obj(GuestAddress(physical)).unwrap()
    }

    /// Writes as the engine would.
    pub fn write(&self, physical: u64, bytes: &[u8]) {
        self.ram.write_slice(bytes, GuestAddress(physical)).unwrap();
        self.watch.wrote(physical, bytes.len() as u64);
    }

    /// Where the last-level entry for `linear` lies.
    pub fn entry_of(&mut self, linear: u64) -> u64 {
        let place = |table: u64, shift: u32| table + 8 * (linear >> shift & 511);
        let table = [39, 30, 21].into_iter().fold(self.state.cr3, |table, shift| {
            if self.read(place(table, shift)) == 0 {
                let entry = self.allocate() | AS_CODE | WRITABLE;
                self.write(place(table, shift), &entry.to_le_bytes());
            }
            self.read(place(table, shift)) & FRAME
        });
        place(table, 12)
    }

    /// Sets the entry for `linear`, and flushes nothing.
    pub fn map(&mut self, linear: u64, entry: u64) {
        let place = self.entry_of(linear);
        self.write(place, &entry.to_le_bytes());
    }

    /// Maps a new page that starts with `bytes`, and returns its physical address.
    pub fn add_page(&mut self, linear: u64, bytes: &[u8], rights: u64) -> u64 {
        let physical = self.allocate();
        self.write(physical, bytes);
        self.map(linear, physical | rights);
        physical
    }

    /// Runs from `rip` until anything but the timer stops it.
    pub fn run_from(&mut self, rip: u64) -> UserExit {
        self.state.rip = rip;
        std::iter::repeat_with(|| self.run(None))
            .find(|&exit| exit != UserExit::Interrupted)
            .unwrap()
    }

    pub fn run(&mut self, limit: Option<u64>) -> UserExit {
        let Self { vcpu, state, flushes, machine, exits, .. } = self;
        assert!(vcpu.accepts(state));
        vcpu.run(state, flushes, machine, UserTask { limit, recording: None }, exits).unwrap().exit
    }

    /// Puts `code` at [`CODE`], with a SYSCALL after it, and runs it.
    pub fn execute(&mut self, code: &[u8]) -> UserExit {
        self.add_page(CODE, &[code, &[0x0F, 0x05]].concat(), AS_CODE);
        self.flushes.add_page(CODE);
        self.run_from(CODE)
    }

    /// Has guest code read a quadword. An error is that of the page fault.
    pub fn load(&mut self, linear: u64) -> Result<u64, u16> {
        const MOV_RAX_FROM_RDI: &[u8] = &[0x48, 0x8B, 0x07];
        self.access(MOV_RAX_FROM_RDI, linear).map(|()| self.state.gpr[gpr::RAX])
    }

    pub fn store(&mut self, linear: u64, value: u64) -> Result<(), u16> {
        const MOV_RAX_TO_RDI: &[u8] = &[0x48, 0x89, 0x07];
        self.state.gpr[gpr::RAX] = value;
        self.access(MOV_RAX_TO_RDI, linear)
    }

    fn access(&mut self, code: &[u8], linear: u64) -> Result<(), u16> {
        self.state.gpr[gpr::RDI] = linear;
        match self.execute(code) {
            UserExit::Raised(fault) if self.state.cr2 == linear => Err(fault.error_code.unwrap()),
            exit => {
                assert_eq!((exit, self.state.rip), (UserExit::Trapped, CODE + code.len() as u64));
                Ok(())
            }
        }
    }
}

/// A machine with no devices, which another thread can tell to stop.
#[derive(Default)]
pub struct Machine {
    pub stop: Arc<AtomicBool>,
}

#[rustfmt::skip]
impl Platform for Machine {
    fn poll(&mut self) -> Pending {
        Pending { stop: self.stop.load(Ordering::SeqCst), ..Pending::default() }
    }
    fn take_interrupt(&mut self) -> Option<u8> { unreachable!() }
    fn take_nmi(&mut self) { unreachable!() }
    fn performance_interrupt(&mut self) { unreachable!() }
    fn port_read(&mut self, _: u16, _: &mut [u8]) { unreachable!() }
    fn port_write(&mut self, _: u16, _: &[u8]) { unreachable!() }
    fn mmio_read(&mut self, _: u64, _: &mut [u8]) { unreachable!() }
    fn mmio_write(&mut self, _: u64, _: &[u8]) { unreachable!() }
    fn read_msr(&mut self, _: u32) -> Result<u64, GeneralProtection> { unreachable!() }
    fn write_msr(&mut self, _: u32, _: u64) -> Result<(), GeneralProtection> { unreachable!() }
    fn tsc(&mut self) -> u64 { unreachable!() }
    fn cr8(&mut self) -> u8 { unreachable!() }
    fn set_cr8(&mut self, _: u8) { unreachable!() }
}

#[rustfmt::skip]
impl NativePlatform for Machine {
    fn clock(&self) -> Clock { Clock::ROUGH }
    fn tsc_offset(&self) -> u64 { 0 }
    fn timer_deadline(&self) -> Option<u64> { None }
}
