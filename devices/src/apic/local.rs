//! One local APIC: its modes, its priorities, and what it has pending for its CPU.

use super::message::{DeliveryMode, Destination, Kind};
use super::registers::InvalidAccess;
use super::timer::{CrystalRatio, Timer};
use super::vector_set::VectorSet;

/// Where the xAPIC's page lies after a reset.
pub const DEFAULT_BASE: u32 = 0xFEE0_0000;

const BASE_BSP: u64 = 1 << 8;
const BASE_EXTD: u64 = 1 << 10;
const BASE_EN: u64 = 1 << 11;
/// The page's address, for a CPU with 40 physical address bits.
const BASE_ADDRESS: u64 = 0xFF_FFFF_F000;
const PAGE_SIZE: u64 = 0x1000;

pub(super) const SVR_ENABLE: u32 = 1 << 8;
pub(super) const LVT_MASKED: u32 = 1 << 16;
pub(super) const LVT_TIMER_PERIODIC: u32 = 1 << 17;
pub(super) const LVT_TIMER_DEADLINE: u32 = 1 << 18;
pub(super) const ESR_SEND_ILLEGAL_VECTOR: u32 = 1 << 5;
const ESR_RECEIVE_ILLEGAL_VECTOR: u32 = 1 << 6;
pub(super) const ESR_BITS: u32 = ESR_SEND_ILLEGAL_VECTOR | ESR_RECEIVE_ILLEGAL_VECTOR;
pub(super) const DFR_FLAT: u32 = 0xF << 28;
pub(super) const FIRST_LEGAL_VECTOR: u8 = 16;
const PRIORITY_CLASS: u8 = 0xF0;

/// Indexes into the local vector table, which is in the order of its registers.
pub(super) mod lvt {
    pub const TIMER: usize = 0;
    pub const THERMAL: usize = 1;
    pub const PERFORMANCE_COUNTERS: usize = 2;
    pub const LINT0: usize = 3;
    pub const LINT1: usize = 4;
    pub const ERROR: usize = 5;
    pub const COUNT: usize = 6;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mode {
    Disabled,
    XApic,
    X2Apic,
}

/// A local APIC. The one with ID 0 belongs to the bootstrap processor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalApic {
    pub(super) id: u32,
    pub(super) mode: Mode,
    page: u64,
    pub(super) has_deadline_mode: bool,
    pub(super) registers: Registers,
    pub(super) nmi_pending: bool,
    pub(super) init_pending: bool,
    pub(super) startup: Startup,
}

/// All that INIT resets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Registers {
    pub tpr: u8,
    pub ldr: u32,
    pub dfr: u32,
    pub svr: u32,
    pub isr: VectorSet,
    pub tmr: VectorSet,
    pub irr: VectorSet,
    pub esr: u32,
    /// Errors since the last write to the ESR, which the next write makes visible.
    pub new_errors: u32,
    pub icr: u64,
    pub lvt: [u32; lvt::COUNT],
    pub timer: Timer,
}

/// How far the CPU is through the INIT-SIPI protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Startup {
    Waiting,
    Received { page: u8 },
    Done,
}

impl Registers {
    fn new(ratio: CrystalRatio) -> Self {
        Self {
            tpr: 0,
            ldr: 0,
            dfr: u32::MAX,
            svr: 0xFF,
            isr: VectorSet::default(),
            tmr: VectorSet::default(),
            irr: VectorSet::default(),
            esr: 0,
            new_errors: 0,
            icr: 0,
            lvt: [LVT_MASKED; lvt::COUNT],
            timer: Timer::new(ratio),
        }
    }
}

impl LocalApic {
    /// An APIC in its power-up state.
    pub fn new(id: u32, ratio: CrystalRatio) -> Self {
        Self {
            id,
            mode: Mode::XApic,
            page: DEFAULT_BASE.into(),
            has_deadline_mode: false,
            registers: Registers::new(ratio),
            nmi_pending: false,
            init_pending: false,
            startup: if id == 0 { Startup::Done } else { Startup::Waiting },
        }
    }

    /// Reads IA32_APIC_BASE.
    pub fn base_msr(&self) -> u64 {
        let mode = match self.mode {
            Mode::Disabled => 0,
            Mode::XApic => BASE_EN,
            Mode::X2Apic => BASE_EN | BASE_EXTD,
        };
        self.page | mode | if self.id == 0 { BASE_BSP } else { 0 }
    }

    /// Whether IA32_APIC_BASE leaves it on.
    pub fn is_globally_enabled(&self) -> bool {
        self.mode != Mode::Disabled
    }

    /// Writes IA32_APIC_BASE ("x2APIC State Transitions").
    pub fn set_base_msr(&mut self, value: u64) -> Result<(), InvalidAccess> {
        if value & !(BASE_ADDRESS | BASE_EN | BASE_EXTD | BASE_BSP) != 0 {
            return Err(InvalidAccess);
        }
        self.mode = match (value & BASE_EN != 0, value & BASE_EXTD != 0, self.mode) {
            (false, false, _) => Mode::Disabled,
            (true, false, Mode::Disabled | Mode::XApic) => Mode::XApic,
            (true, true, Mode::XApic | Mode::X2Apic) => Mode::X2Apic,
            _ => return Err(InvalidAccess),
        };
        self.page = value & BASE_ADDRESS;
        if self.mode == Mode::Disabled {
            self.reset_registers();
        }
        Ok(())
    }

    /// The offset of `address` in the xAPIC's page, if the APIC decodes it.
    pub fn page_offset(&self, address: u64) -> Option<u64> {
        address.checked_sub(self.page).filter(|&at| at < PAGE_SIZE && self.mode == Mode::XApic)
    }

    /// Reads CR8, the task-priority class.
    pub fn cr8(&self) -> u8 {
        self.registers.tpr >> 4
    }

    /// Writes CR8.
    pub fn set_cr8(&mut self, class: u8) {
        self.registers.tpr = class << 4;
    }

    /// The vector that the CPU would take now if it had interrupts enabled.
    pub fn pending_interrupt(&self) -> Option<u8> {
        let requested = self.registers.irr.highest()?;
        (requested & PRIORITY_CLASS > self.ppr() & PRIORITY_CLASS).then_some(requested)
    }

    /// Hands the pending interrupt to the CPU. It is in service until the next EOI.
    pub fn acknowledge_interrupt(&mut self) -> Option<u8> {
        let vector = self.pending_interrupt()?;
        self.registers.irr.set(vector, false);
        self.registers.isr.set(vector, true);
        Some(vector)
    }

    /// Whether an NMI waits for the CPU.
    pub fn has_nmi(&self) -> bool {
        self.nmi_pending
    }

    /// Hands a pending NMI to the CPU.
    pub fn take_nmi(&mut self) -> bool {
        std::mem::take(&mut self.nmi_pending)
    }

    /// Whether an INIT waits for the CPU.
    pub fn has_init(&self) -> bool {
        self.init_pending
    }

    /// Hands a pending INIT to the CPU. The APIC reset itself when the INIT arrived.
    pub fn take_init(&mut self) -> bool {
        std::mem::take(&mut self.init_pending)
    }

    /// Hands the CPU the page at which a SIPI asks it to start, once it has taken the INIT.
    pub fn take_startup(&mut self) -> Option<u8> {
        let Startup::Received { page } = self.startup else { return None };
        (!self.init_pending).then(|| {
            self.startup = Startup::Done;
            page
        })
    }

    /// Signals a counter overflow through LVTPC, which masks itself when it delivers.
    pub fn raise_pmi(&mut self) {
        self.raise_local(lvt::PERFORMANCE_COUNTERS);
        self.registers.lvt[lvt::PERFORMANCE_COUNTERS] |= LVT_MASKED;
    }

    /// Runs the timer up to `now`. The CPU calls this before anything else that it asks of its APIC.
    pub fn advance(&mut self, now: u64) {
        let is_periodic = self.registers.lvt[lvt::TIMER] & LVT_TIMER_PERIODIC != 0;
        if self.registers.timer.expire(now, is_periodic) {
            self.raise_local(lvt::TIMER);
        }
    }

    /// When [`advance`](Self::advance) will next request an interrupt.
    ///
    /// An expiry that would change nothing is left out, so that a fast periodic timer cannot keep
    /// the host busy on behalf of a halted CPU.
    pub fn timer_deadline(&self) -> Option<u64> {
        let entry = self.registers.lvt[lvt::TIMER];
        let has_effect = entry & LVT_MASKED == 0
            && entry as u8 >= FIRST_LEGAL_VECTOR
            && !self.registers.irr.contains(entry as u8);
        self.registers.timer.expiry.filter(|_| has_effect)
    }

    /// Gives the timer its TSC-deadline mode, for a CPU whose CPUID offers that.
    pub fn add_deadline_mode(&mut self) {
        self.has_deadline_mode = true;
    }

    /// Reads IA32_TSC_DEADLINE, on a CPU whose TSC is `tsc_adjust` ahead of the machine's.
    pub fn tsc_deadline(&self, tsc_adjust: u64) -> Result<u64, InvalidAccess> {
        let expiry = self.registers.timer.expiry.filter(|_| self.is_in_deadline_mode());
        let deadline = expiry.map_or(0, |expiry| expiry.wrapping_add(tsc_adjust));
        self.has_deadline_mode.then_some(deadline).ok_or(InvalidAccess)
    }

    /// Writes it, likewise. That has no effect in the timer's other modes.
    pub fn set_tsc_deadline(
        &mut self,
        deadline: u64,
        tsc_adjust: u64,
        now: u64,
    ) -> Result<(), InvalidAccess> {
        if self.is_in_deadline_mode() {
            let left = deadline.saturating_sub(now.wrapping_add(tsc_adjust));
            self.registers.timer.expiry = (deadline != 0).then(|| now.saturating_add(left));
            self.advance(now);
        }
        self.has_deadline_mode.then_some(()).ok_or(InvalidAccess)
    }

    pub(super) fn is_in_deadline_mode(&self) -> bool {
        self.registers.lvt[lvt::TIMER] & LVT_TIMER_DEADLINE != 0
    }

    /// The processor priority.
    pub(super) fn ppr(&self) -> u8 {
        self.registers.tpr.max(self.registers.isr.highest().unwrap_or(0) & PRIORITY_CLASS)
    }

    /// The logical ID, which in x2APIC mode follows from the physical one.
    pub(super) fn ldr(&self) -> u32 {
        match self.mode {
            Mode::X2Apic => (self.id / 16) << 16 | 1 << (self.id % 16),
            _ => self.registers.ldr,
        }
    }

    pub(super) fn is_software_enabled(&self) -> bool {
        self.registers.svr & SVR_ENABLE != 0
    }

    pub(super) fn is_addressed_by(&self, destination: Destination) -> bool {
        self.mode != Mode::Disabled
            && match destination {
                Destination::All => true,
                Destination::AllExcept(sender) => self.id != sender,
                Destination::Physical(id) => self.id == id,
                Destination::Logical(set) => self.is_in_logical_set(set),
            }
    }

    fn is_in_logical_set(&self, set: u32) -> bool {
        let (logical_id, member_bits) = match self.mode {
            Mode::X2Apic => (self.ldr(), 0xFFFF),
            _ if self.registers.dfr & DFR_FLAT == DFR_FLAT => (self.ldr() >> 24, 0xFF),
            _ => (self.ldr() >> 24, 0x0F),
        };
        let is_same_cluster = logical_id & !member_bits == set & !member_bits;
        is_same_cluster && logical_id & set & member_bits != 0
    }

    pub(super) fn accept(&mut self, kind: Kind) {
        match kind {
            Kind::Vectored { .. } if !self.is_software_enabled() => {}
            Kind::Vectored { vector, .. } if vector < FIRST_LEGAL_VECTOR => {
                self.report_error(ESR_RECEIVE_ILLEGAL_VECTOR);
            }
            Kind::Vectored { vector, is_level_triggered } => {
                self.registers.irr.set(vector, true);
                self.registers.tmr.set(vector, is_level_triggered);
            }
            Kind::Nmi => self.nmi_pending |= self.startup != Startup::Waiting,
            Kind::Init => {
                self.reset_registers();
                self.nmi_pending = false;
                self.init_pending = true;
                self.startup = Startup::Waiting;
            }
            Kind::Startup { page } if self.startup == Startup::Waiting => {
                self.startup = Startup::Received { page };
            }
            Kind::Startup { .. } => {}
        }
    }

    pub(super) fn report_error(&mut self, error: u32) {
        // Only a new error interrupts, or an illegal vector in the error LVT would recurse for ever.
        if self.registers.new_errors & error == 0 {
            self.registers.new_errors |= error;
            self.raise_local(lvt::ERROR);
        }
    }

    fn raise_local(&mut self, source: usize) {
        let entry = self.registers.lvt[source];
        match DeliveryMode::of(entry) {
            _ if entry & LVT_MASKED != 0 => {}
            DeliveryMode::Fixed => self.accept(Kind::edge(entry as u8)),
            DeliveryMode::Nmi => self.accept(Kind::Nmi),
            _ => {}
        }
    }

    pub(super) fn reset_registers(&mut self) {
        self.registers = Registers::new(self.registers.timer.ratio);
    }
}
