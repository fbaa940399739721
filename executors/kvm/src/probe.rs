//! Finds out what this host's KVM really does, by running a few instructions in a tiny VM.
//!
//! Capability flags do not tell: a KVM with no hardware support, or one nested in an emulator,
//! reports the same ones as any other.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use cpuid::{CpuModel, Feature, Features};
use executor::bits::{cr0, cr4, efer, gpr, seg};
use executor::{CpuState, DescriptorTable, Exception, Segment};
use kvm_ioctls::{Kvm, VcpuExit, VcpuFd};
use rustix::time::{ClockId, clock_gettime};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::registers::Registers;
use super::vm::{self, Vm};

// Guest-physical addresses. The first 64 KiB are mapped to themselves.
const PAGE_TABLES: u64 = 0x1000;
const LAST_LEVEL: u64 = 0x4000;
const GDT: u64 = 0x5000;
const IDT: u64 = 0x5100;
const HANDLERS: u64 = 0x6000;
const CODE: u64 = 0x7000;
const DATA: u64 = 0x8000;
const OTHER_DATA: u64 = 0x9000;
const STACK_TOP: u64 = 0x1_0000;
const RAM_SIZE: u64 = 1 << 20;

const PRESENT_WRITABLE_DIRTY: u64 = 0x63;
const CODE_SELECTOR: u16 = 8;
const HLT: u8 = 0xF4;

/// What the probes found.
#[derive(Clone, Copy, Debug)]
pub struct Findings {
    /// Whether ring 0 runs on the processor, and not in KVM's instruction emulator.
    pub native_ring_0: bool,
    /// Whether a TLB flush shows the guest a page-table entry that the VMM wrote, as it does with
    /// nested paging. Shadow paging only notices the guest's own writes.
    pub sees_page_table_writes: bool,
    /// Whether a guest's CPUID shows Architectural LBR when the table that KVM was given does.
    pub shows_lbr: bool,
    /// Whether KVM learns of the guest's XSETBV. Nested in an emulator, it may not.
    pub follows_xcr0: bool,
    /// Whether the guest's debug registers work.
    pub runs_watchpoints: bool,
    /// What XSAVES does in ring 0.
    pub xsaves: Outcome,
    /// What RDPMC does in ring 0.
    pub rdpmc: Outcome,
    /// The CPU time of one exit to the VMM and back.
    pub round_trip: Duration,
}

/// What became of an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It retired.
    Ran,
    /// The guest got the exception with this vector.
    Exception(u8),
    /// KVM tried to emulate it, and could not.
    EmulationFailure,
    /// It exited for an MSR.
    MsrExit,
}

pub fn run(kvm: &Kvm, features: Features) -> Result<Findings> {
    const RDMSR_LBR_CTL: &[u8] = &[0xB9, 0xCE, 0x14, 0x00, 0x00, 0x0F, 0x32];
    const ADDPS: &[u8] = &[0x0F, 0x58, 0xC0];
    const RDPMC: &[u8] = &[0x0F, 0x33];
    const XSAVES_AT_RDI: &[u8] = &[0x0F, 0xC7, 0x2F];

    let mut guest = TinyGuest::new(kvm, features)?;
    match guest.execute(RDMSR_LBR_CTL)? {
        Outcome::MsrExit => {}
        outcome => bail!("KVM's MSR filter does not work ({outcome:?})"),
    }
    // KVM's emulator knows no arithmetic on SSE registers.
    let native_ring_0 = guest.execute(ADDPS)? == Outcome::Ran;
    Ok(Findings {
        native_ring_0,
        shows_lbr: guest.shows_lbr()?,
        follows_xcr0: guest.follows_xcr0()?,
        runs_watchpoints: guest.runs_watchpoints()?,
        xsaves: guest.execute(XSAVES_AT_RDI)?,
        rdpmc: guest.execute(RDPMC)?,
        // An emulated load walks the guest's tables, whatever kind of paging ring 3 gets.
        sees_page_table_writes: native_ring_0 && guest.sees_page_table_writes()?,
        round_trip: guest.round_trip()?,
    })
}

/// One vCPU in ring 0 of long mode. Each exception's handler is a HLT.
struct TinyGuest {
    vcpu: VcpuFd,
    _vm: Vm,
    ram: GuestMemoryMmap,
    registers: Registers,
    start: CpuState,
    end: CpuState,
}

impl TinyGuest {
    fn new(kvm: &Kvm, features: Features) -> Result<Self> {
        let ram = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), RAM_SIZE as usize)])?;
        let put = |address, value: u64| ram.write_obj(value, GuestAddress(address));
        for table in (PAGE_TABLES..LAST_LEVEL).step_by(0x1000) {
            put(table, (table + 0x1000) | PRESENT_WRITABLE_DIRTY)?;
        }
        for page in 0..STACK_TOP >> 12 {
            put(LAST_LEVEL + 8 * page, page << 12 | PRESENT_WRITABLE_DIRTY)?;
        }
        put(GDT + u64::from(CODE_SELECTOR), 0x00AF_9B00_0000_FFFF)?;
        for vector in 0..32 {
            const INTERRUPT_GATE: u64 = 0x8E << 40;
            let gate = INTERRUPT_GATE | u64::from(CODE_SELECTOR) << 16 | (HANDLERS + vector);
            put(IDT + 16 * vector, gate)?;
        }
        ram.write_slice(&[HLT; 32], GuestAddress(HANDLERS))?;

        let has_xsave = features.has(Feature::Xsave);
        let mut start = CpuState {
            rip: CODE,
            segments: [Segment::flat_data(0x10); 6],
            gdtr: DescriptorTable { base: GDT, limit: 0xFF },
            idtr: DescriptorTable { base: IDT, limit: 0x1FF },
            cr0: cr0::PG | cr0::NE | cr0::ET | cr0::PE,
            cr3: PAGE_TABLES,
            cr4: cr4::PAE | cr4::OSFXSR | if has_xsave { cr4::OSXSAVE } else { 0 },
            efer: efer::LME | efer::LMA,
            ..CpuState::default()
        };
        start.segments[seg::CS] = Segment::flat_code(CODE_SELECTOR, true);
        (start.gpr[gpr::RSP], start.gpr[gpr::RDI]) = (STACK_TOP, DATA);

        let table = CpuModel::new("lbr".parse()?, 1, 1_000_000, features).table()?;
        let vm = Vm::new(kvm, ram.clone())?;
        let mut vcpu = vm.create_vcpu(0, &table)?;
        vm::set_tsc_offset(&vcpu, 0)?;
        let registers = Registers::new(&mut vcpu, table.supported_xcr0(), &[])?;
        Ok(Self { vcpu, _vm: vm, ram, registers, end: start.clone(), start })
    }

    fn load(&mut self, code: &[u8]) -> Result<()> {
        self.ram.write_slice(&[code, &[HLT]].concat(), GuestAddress(CODE))?;
        self.registers.load(&mut self.vcpu, &mut self.start, &mut Default::default(), true)
    }

    fn enter(&mut self) -> Result<Option<Outcome>> {
        Ok(match self.vcpu.run() {
            Ok(VcpuExit::Hlt) => Some(Outcome::Ran),
            Ok(VcpuExit::InternalError) => Some(Outcome::EmulationFailure),
            Ok(VcpuExit::X86Rdmsr(_)) => Some(Outcome::MsrExit),
            Ok(VcpuExit::IoOut(..)) => None,
            Err(error) if error.errno() == libc::EINTR => None,
            Ok(exit) => bail!("KVM stopped a test VM with {exit:x?}"),
            Err(error) => return Err(error).context("KVM cannot run a test VM"),
        })
    }

    fn execute(&mut self, code: &[u8]) -> Result<Outcome> {
        self.load(code)?;
        let outcome = loop {
            if let Some(outcome) = self.enter()? {
                break outcome;
            }
        };
        self.vcpu.set_kvm_immediate_exit(1);
        self.enter()?;
        self.vcpu.set_kvm_immediate_exit(0);
        self.registers.store(&mut self.vcpu, &mut self.end, &mut Default::default())?;
        Ok(match self.end.rip.wrapping_sub(HANDLERS + 1) {
            vector @ 0..32 => Outcome::Exception(vector as u8),
            _ => outcome,
        })
    }

    fn shows_lbr(&mut self) -> Result<bool> {
        const CPUID_LEAF_7: &[u8] = &[0xB0, 0x07, 0x0F, 0xA2];
        const ARCH_LBR: u64 = 1 << 19;
        self.execute(CPUID_LEAF_7)?;
        Ok(self.end.gpr[gpr::RDX] & ARCH_LBR != 0)
    }

    fn follows_xcr0(&mut self) -> Result<bool> {
        const XSETBV_3: &[u8] = &[0xB0, 0x03, 0x0F, 0x01, 0xD1];
        self.execute(XSETBV_3)?;
        Ok(self.end.xcr0 == 3)
    }

    fn runs_watchpoints(&mut self) -> Result<bool> {
        const STORE_AL_AT_RDI: &[u8] = &[0x88, 0x07];
        const ON_WRITE_AT_DR0: u64 = 0x1_0001;
        self.start.dr[0] = DATA;
        self.start.dr7 |= ON_WRITE_AT_DR0;
        let outcome = self.execute(STORE_AL_AT_RDI)?;
        self.start.dr7 &= !ON_WRITE_AT_DR0;
        Ok(outcome == Outcome::Exception(Exception::DB))
    }

    fn sees_page_table_writes(&mut self) -> Result<bool> {
        const LOAD_RAX_FROM_RDI: &[u8] = &[0x48, 0x8B, 0x07];
        const MARK: u64 = 0x5EE_7AB1E;
        self.execute(LOAD_RAX_FROM_RDI)?;
        self.ram.write_obj(MARK, GuestAddress(OTHER_DATA))?;
        let entry = GuestAddress(LAST_LEVEL + 8 * (DATA >> 12));
        self.ram.write_obj(OTHER_DATA | PRESENT_WRITABLE_DIRTY, entry)?;
        self.execute(LOAD_RAX_FROM_RDI)?;
        Ok(self.end.gpr[gpr::RAX] == MARK)
    }

    fn round_trip(&mut self) -> Result<Duration> {
        const OUT_FOR_EVER: &[u8] = &[0xE6, 0x80, 0xEB, 0xFC];
        const EXITS: u32 = 64;
        let cpu_time = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime));
        self.load(OUT_FOR_EVER)?;
        self.enter()?;
        let start = cpu_time()?;
        for _ in 0..EXITS {
            self.enter()?;
        }
        Ok((cpu_time()? - start) / EXITS)
    }
}
