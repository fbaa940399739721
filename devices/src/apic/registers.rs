//! The local APIC's register file, as the xAPIC's page and as the x2APIC's MSRs.

use std::ops::RangeInclusive;

use super::local::{
    DFR_FLAT, ESR_SEND_ILLEGAL_VECTOR, FIRST_LEGAL_VECTOR, LVT_MASKED, LVT_TIMER_DEADLINE,
    LVT_TIMER_PERIODIC, LocalApic, Mode, SVR_ENABLE, lvt,
};
use super::message::{Kind, Message};
use crate::access;

// Register numbers: the offset in the page over 16, or the MSR's distance from 0x800.
pub(super) const ID: u32 = 0x02;
pub(super) const VERSION: u32 = 0x03;
pub(super) const TPR: u32 = 0x08;
pub(super) const PPR: u32 = 0x0A;
pub(super) const EOI: u32 = 0x0B;
pub(super) const LDR: u32 = 0x0D;
pub(super) const DFR: u32 = 0x0E;
pub(super) const SVR: u32 = 0x0F;
pub(super) const ISR: u32 = 0x10;
pub(super) const TMR: u32 = 0x18;
pub(super) const IRR: u32 = 0x20;
pub(super) const ESR: u32 = 0x28;
pub(super) const ICR: u32 = 0x30;
pub(super) const ICR_HIGH: u32 = 0x31;
pub(super) const LVT: u32 = 0x32;
pub(super) const INITIAL_COUNT: u32 = 0x38;
pub(super) const CURRENT_COUNT: u32 = 0x39;
pub(super) const DIVIDE_CONFIGURATION: u32 = 0x3E;
pub(super) const SELF_IPI: u32 = 0x3F;

const REGISTER_STRIDE: u64 = 16;
const INTEGRATED_APIC_VERSION: u32 = 0x14;
const XAPIC_ID_SHIFT: u32 = 24;
pub(super) const XAPIC_ID_BITS: u32 = 0xFF << XAPIC_ID_SHIFT;
const SVR_BITS: u32 = SVR_ENABLE | VECTOR;
/// Vector, delivery mode, destination mode, level, trigger mode and shorthand.
const ICR_COMMAND_BITS: u32 = 0x000C_CFFF;
const ICR_DELIVERY_STATUS: u32 = 1 << 12;

const VECTOR: u32 = 0xFF;
const LVT_DELIVERY_MODE: u32 = 0b111 << 8;
const LVT_POLARITY: u32 = 1 << 13;
const LVT_TRIGGER_LEVEL: u32 = 1 << 15;

/// The access is not allowed. Through an MSR, it raises #GP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InvalidAccess;

/// What a register write puts on the APIC bus. The caller passes it on after it unlocks the APIC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Broadcast {
    /// An IPI, for [`ApicBus::deliver`](super::ApicBus::deliver).
    Ipi(Message),
    /// The end of the level-triggered interrupt with this vector, for the I/O APIC.
    EndOfInterrupt(u8),
}

impl LocalApic {
    /// The MSRs that belong to the x2APIC, assigned or not.
    pub const X2APIC_MSRS: RangeInclusive<u32> = 0x800..=0x8FF;

    /// Serves a read at `offset` in the xAPIC's page.
    pub fn read_page(&self, offset: u64, data: &mut [u8], now: u64) {
        let value = match (offset / REGISTER_STRIDE) as u32 {
            ID => self.id << XAPIC_ID_SHIFT,
            DFR => self.registers.dfr,
            ICR => self.registers.icr as u32,
            ICR_HIGH => (self.registers.icr >> 32) as u32,
            register => self.read_common(register, now).unwrap_or(0),
        };
        access::read_from(&value.to_le_bytes(), offset % REGISTER_STRIDE, data);
    }

    /// Serves a write at `offset` in the xAPIC's page. Only aligned 32-bit writes have an effect.
    #[must_use]
    pub fn write_page(&mut self, offset: u64, data: &[u8], now: u64) -> Option<Broadcast> {
        if data.len() != 4 || !offset.is_multiple_of(REGISTER_STRIDE) {
            return None;
        }
        let value = access::value_of(data) as u32;
        let (icr_low, icr_high) = (self.registers.icr as u32, (self.registers.icr >> 32) as u32);
        match (offset / REGISTER_STRIDE) as u32 {
            LDR => self.registers.ldr = value & XAPIC_ID_BITS,
            DFR => self.registers.dfr = value | !DFR_FLAT,
            ICR_HIGH => self.set_icr(value & XAPIC_ID_BITS, icr_low),
            ICR => return self.send_ipi(icr_high, value),
            register => return self.write_common(register, value, now).unwrap_or(None),
        }
        None
    }

    /// Reads one of [`X2APIC_MSRS`](Self::X2APIC_MSRS).
    pub fn read_msr(&self, msr: u32, now: u64) -> Result<u64, InvalidAccess> {
        match self.x2apic_register(msr)? {
            ID => Ok(self.id.into()),
            ICR => Ok(self.registers.icr),
            register => self.read_common(register, now).map(u64::from),
        }
    }

    /// Writes one of [`X2APIC_MSRS`](Self::X2APIC_MSRS).
    pub fn write_msr(
        &mut self,
        msr: u32,
        value: u64,
        now: u64,
    ) -> Result<Option<Broadcast>, InvalidAccess> {
        let (high, low) = ((value >> 32) as u32, value as u32);
        match self.x2apic_register(msr)? {
            ICR if low & !(ICR_COMMAND_BITS | ICR_DELIVERY_STATUS) != 0 => Err(InvalidAccess),
            ICR => Ok(self.send_ipi(high, low)),
            _ if high != 0 => Err(InvalidAccess),
            EOI | ESR if low != 0 => Err(InvalidAccess),
            TPR | SELF_IPI if low > VECTOR => Err(InvalidAccess),
            SELF_IPI => {
                self.accept(Kind::edge(low as u8));
                Ok(None)
            }
            register => self.write_common(register, low, now),
        }
    }

    fn x2apic_register(&self, msr: u32) -> Result<u32, InvalidAccess> {
        if self.mode == Mode::X2Apic && Self::X2APIC_MSRS.contains(&msr) {
            Ok(msr - Self::X2APIC_MSRS.start())
        } else {
            Err(InvalidAccess)
        }
    }

    /// Reads a register that is the same in both modes.
    fn read_common(&self, register: u32, now: u64) -> Result<u32, InvalidAccess> {
        let registers = &self.registers;
        Ok(match register {
            VERSION => (lvt::COUNT as u32 - 1) << 16 | INTEGRATED_APIC_VERSION,
            TPR => registers.tpr.into(),
            PPR => self.ppr().into(),
            LDR => self.ldr(),
            SVR => registers.svr,
            ISR..TMR => registers.isr.word(register - ISR),
            TMR..IRR => registers.tmr.word(register - TMR),
            IRR..ESR => registers.irr.word(register - IRR),
            ESR => registers.esr,
            LVT..INITIAL_COUNT => registers.lvt[(register - LVT) as usize],
            INITIAL_COUNT => registers.timer.initial_count,
            CURRENT_COUNT => registers.timer.current_count(now),
            DIVIDE_CONFIGURATION => registers.timer.divide_configuration,
            _ => return Err(InvalidAccess),
        })
    }

    /// Writes a register that is the same in both modes.
    fn write_common(
        &mut self,
        register: u32,
        value: u32,
        now: u64,
    ) -> Result<Option<Broadcast>, InvalidAccess> {
        match register {
            TPR => self.registers.tpr = value as u8,
            EOI => return Ok(self.end_interrupt()),
            SVR => self.set_svr(value),
            ESR => self.registers.esr = std::mem::take(&mut self.registers.new_errors),
            LVT..INITIAL_COUNT => self.set_lvt((register - LVT) as usize, value),
            INITIAL_COUNT if self.is_in_deadline_mode() => {}
            INITIAL_COUNT => self.registers.timer.set_initial_count(value, now),
            DIVIDE_CONFIGURATION => self.registers.timer.set_divide_configuration(value, now),
            _ => return Err(InvalidAccess),
        }
        Ok(None)
    }

    pub(super) fn set_svr(&mut self, value: u32) {
        self.registers.svr = value & SVR_BITS;
        if !self.is_software_enabled() {
            self.registers.lvt.iter_mut().for_each(|entry| *entry |= LVT_MASKED);
        }
    }

    pub(super) fn set_lvt(&mut self, source: usize, value: u32) {
        let own_bits = match source {
            lvt::TIMER if self.has_deadline_mode && value & LVT_TIMER_DEADLINE != 0 => {
                LVT_TIMER_DEADLINE
            }
            lvt::TIMER => LVT_TIMER_PERIODIC,
            lvt::THERMAL | lvt::PERFORMANCE_COUNTERS => LVT_DELIVERY_MODE,
            lvt::LINT0 | lvt::LINT1 => LVT_DELIVERY_MODE | LVT_POLARITY | LVT_TRIGGER_LEVEL,
            _ => 0,
        };
        let forced = if self.is_software_enabled() { 0 } else { LVT_MASKED };
        let was_in_deadline_mode = self.is_in_deadline_mode();
        self.registers.lvt[source] = value & (VECTOR | LVT_MASKED | own_bits) | forced;
        if self.is_in_deadline_mode() != was_in_deadline_mode {
            self.registers.timer.stop();
        }
    }

    pub(super) fn set_icr(&mut self, high: u32, low: u32) {
        self.registers.icr = u64::from(high) << 32 | u64::from(low & ICR_COMMAND_BITS);
    }

    fn send_ipi(&mut self, high: u32, low: u32) -> Option<Broadcast> {
        self.set_icr(high, low);
        let message = Message::from_icr(self.registers.icr, self.id, self.mode == Mode::X2Apic)?;
        if matches!(message.kind, Kind::Vectored { vector, .. } if vector < FIRST_LEGAL_VECTOR) {
            self.report_error(ESR_SEND_ILLEGAL_VECTOR);
        }
        Some(Broadcast::Ipi(message))
    }

    fn end_interrupt(&mut self) -> Option<Broadcast> {
        let vector = self.registers.isr.highest()?;
        self.registers.isr.set(vector, false);
        self.registers.tmr.contains(vector).then_some(Broadcast::EndOfInterrupt(vector))
    }
}
