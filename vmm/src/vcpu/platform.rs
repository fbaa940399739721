//! One vCPU's view of the machine: its local APIC, its clock and the buses.
//!
//! Every executor goes through this, and nothing here knows which one is running.

use std::sync::Arc;
use std::time::{Duration, Instant};

use devices::apic::{Broadcast, InvalidAccess, LocalApic};
use devices::guest_log;
use devices::kvm_clock::{self, Reading, SYSTEM_TIME_MSR, WALL_CLOCK_MSR};
use devices::perfmon::{Activity, Total};
use executor::{Clock, NativePlatform, Pending, Platform, ordered_host_tsc};
use vpmu::GeneralProtection;

use super::Msrs;
use super::alarm::Alarm;
use super::spinning::Spinning;
use crate::board::{Board, Doorbell, unix_time};

const IA32_TIME_STAMP_COUNTER: u32 = 0x10;
const IA32_APIC_BASE: u32 = 0x1B;
const IA32_TSC_ADJUST: u32 = 0x3B;
const IA32_TSC_DEADLINE: u32 = 0x6E0;

/// The machine's side of a vCPU.
pub struct VcpuPlatform {
    board: Arc<Board>,
    index: usize,
    msrs: Msrs,
    tsc_adjust: u64,
    /// What the APIC had pending when it was last locked. With this, a poll takes no lock.
    pending: Pending,
    timer_deadline: Option<u64>,
    has_apic: bool,
    /// When the executor must give the vCPU back for an observer.
    alarm: Option<Alarm>,
    /// Whoever has paused the machine has the vCPU, and may run it.
    is_parked: bool,
    spinning: Spinning,
}

impl VcpuPlatform {
    pub fn new(board: Arc<Board>, index: usize, msrs: Msrs) -> Self {
        Self {
            board,
            index,
            msrs,
            tsc_adjust: 0,
            pending: Pending::default(),
            timer_deadline: None,
            has_apic: true,
            alarm: None,
            is_parked: false,
            spinning: Spinning::default(),
        }
    }

    /// The vCPU's number, which is also its APIC ID.
    pub fn index(&self) -> usize {
        self.index
    }

    pub fn board(&self) -> &Board {
        &self.board
    }

    pub fn doorbell(&self) -> &Doorbell {
        &self.board.doorbells[self.index]
    }

    /// Has every poll say "stop" once the alarm has rung.
    pub(super) fn set_alarm(&mut self, alarm: Option<Alarm>) {
        self.alarm = alarm;
    }

    /// The MSRs that a snapshot holds, and IA32_TSC_ADJUST.
    pub(super) fn registers(&mut self) -> (&mut Msrs, &mut u64) {
        (&mut self.msrs, &mut self.tsc_adjust)
    }

    pub(super) fn set_parked(&mut self, is_parked: bool) {
        self.is_parked = is_parked;
    }

    pub(super) fn alarm_has_rung(&self) -> bool {
        self.alarm.as_ref().is_some_and(|alarm| alarm.rang().is_some())
    }

    /// Cancels the alarm, and says when it rang, if it did.
    pub(super) fn take_alarm(&mut self) -> Option<Instant> {
        self.alarm.take()?.rang()
    }

    /// How long until the APIC timer needs a [`poll`](Platform::poll).
    pub fn until_timer(&self) -> Option<Duration> {
        self.timer_deadline.map(|deadline| self.board.clock.until(deadline))
    }

    /// Runs `access` on the local APIC, brought up to the time that `access` is given.
    pub fn with_apic<T>(&mut self, access: impl FnOnce(&mut LocalApic, u64) -> T) -> T {
        let mut apic = self.board.apics.apic(self.index);
        let now = self.board.clock.now();
        apic.advance(now);
        let result = access(&mut apic, now);
        self.pending = Pending {
            stop: apic.has_init(),
            nmi: apic.has_nmi(),
            interrupt: apic.pending_interrupt().is_some(),
            timer_in: None,
        };
        self.timer_deadline = apic.timer_deadline();
        self.has_apic = apic.is_globally_enabled();
        result
    }

    fn activity(&self) -> &Activity {
        &self.board.activity[self.index]
    }

    fn broadcast(&self, broadcast: Option<Broadcast>) {
        match broadcast {
            Some(Broadcast::Ipi(message)) => self.board.apics.deliver(message),
            Some(Broadcast::EndOfInterrupt(vector)) => self.board.ioapic.end_of_interrupt(vector),
            None => {}
        }
    }

    fn apic_page_offset(&self, address: u64) -> Option<u64> {
        self.board.apics.apic(self.index).page_offset(address)
    }
}

impl Platform for VcpuPlatform {
    fn poll(&mut self) -> Pending {
        let now = self.board.clock.now();
        let is_due = |deadline| now >= deadline;
        if self.doorbell().answer() || self.timer_deadline.is_some_and(is_due) {
            self.with_apic(|_, _| ());
        }
        let stop = self.pending.stop
            || self.board.stopper.is_stopped()
            || self.board.is_pausing() && !self.is_parked
            || self.doorbell().is_exit_requested()
            || self.alarm.as_mut().is_some_and(|alarm| alarm.poll(now));
        let timer_in = self.timer_deadline().map(|deadline| deadline.saturating_sub(now));
        Pending { stop, timer_in, ..self.pending }
    }

    fn take_interrupt(&mut self) -> Option<u8> {
        let vector = self.with_apic(|apic, _| apic.acknowledge_interrupt());
        vector.inspect(|&vector| self.activity().count_interrupt(vector))
    }

    fn take_nmi(&mut self) {
        self.activity().count(Total::Nmis);
        self.with_apic(|apic, _| apic.take_nmi());
    }

    fn performance_interrupt(&mut self) {
        self.with_apic(|apic, _| apic.raise_pmi());
    }

    fn port_read(&mut self, port: u16, data: &mut [u8]) {
        self.activity().count(Total::PortAccesses);
        self.board.read_port(port, data);
    }

    fn port_write(&mut self, port: u16, data: &[u8]) {
        self.activity().count(Total::PortAccesses);
        self.board.write_port(port, data);
    }

    fn mmio_read(&mut self, address: u64, data: &mut [u8]) {
        self.activity().count(Total::MmioAccesses);
        match self.apic_page_offset(address) {
            Some(offset) => self.with_apic(|apic, now| apic.read_page(offset, data, now)),
            None => self.board.read_mmio(address, data),
        }
    }

    fn mmio_write(&mut self, address: u64, data: &[u8]) {
        self.activity().count(Total::MmioAccesses);
        match self.apic_page_offset(address) {
            Some(offset) => {
                let broadcast = self.with_apic(|apic, now| apic.write_page(offset, data, now));
                self.broadcast(broadcast);
            }
            None => self.board.write_mmio(address, data),
        }
    }

    fn read_msr(&mut self, msr: u32) -> Result<u64, GeneralProtection> {
        self.activity().count(Total::MsrAccesses);
        match msr {
            IA32_TIME_STAMP_COUNTER => Ok(self.tsc()),
            IA32_TSC_ADJUST => Ok(self.tsc_adjust),
            IA32_APIC_BASE => Ok(self.with_apic(|apic, _| apic.base_msr())),
            IA32_TSC_DEADLINE => {
                let adjust = self.tsc_adjust;
                self.with_apic(|apic, _| apic.tsc_deadline(adjust)).map_err(general_protection)
            }
            _ if LocalApic::X2APIC_MSRS.contains(&msr) => {
                self.with_apic(|apic, now| apic.read_msr(msr, now)).map_err(general_protection)
            }
            _ => self.msrs.read(msr),
        }
        .inspect_err(|_| guest_log!(Debug, "RDMSR of {msr:#x} raised #GP"))
    }

    fn write_msr(&mut self, msr: u32, value: u64) -> Result<(), GeneralProtection> {
        self.activity().count(Total::MsrAccesses);
        match msr {
            IA32_TIME_STAMP_COUNTER => {
                self.tsc_adjust = value.wrapping_sub(self.board.clock.now());
                Ok(())
            }
            IA32_TSC_ADJUST => {
                self.tsc_adjust = value;
                Ok(())
            }
            IA32_TSC_DEADLINE => {
                let adjust = self.tsc_adjust;
                self.with_apic(|apic, now| apic.set_tsc_deadline(value, adjust, now))
                    .map_err(general_protection)
            }
            IA32_APIC_BASE => {
                self.with_apic(|apic, _| apic.set_base_msr(value)).map_err(general_protection)
            }
            _ if LocalApic::X2APIC_MSRS.contains(&msr) => self
                .with_apic(|apic, now| apic.write_msr(msr, value, now))
                .map(|broadcast| self.broadcast(broadcast))
                .map_err(general_protection),
            WALL_CLOCK_MSR | SYSTEM_TIME_MSR => self.msrs.write(msr, value).map(|()| {
                let (tsc, khz) = (self.tsc(), self.board.clock.khz());
                let now = Reading { tsc, khz, unix_time: unix_time() };
                kvm_clock::publish(&self.board.ram, msr, value, now);
            }),
            _ => self.msrs.write(msr, value),
        }
        .inspect_err(|_| guest_log!(Debug, "WRMSR of {value:#x} to {msr:#x} raised #GP"))
    }

    fn tsc(&mut self) -> u64 {
        self.board.clock.scale(ordered_host_tsc()).wrapping_add(self.tsc_offset())
    }

    fn spin(&mut self) {
        if self.board.doorbells.len() > 1 {
            self.spinning.pause(Instant::now(), |nap| {
                self.board.doorbells[self.index].sleep(nap);
                Instant::now()
            });
        }
    }

    fn has_apic(&self) -> bool {
        self.has_apic
    }

    fn cr8(&mut self) -> u8 {
        self.with_apic(|apic, _| apic.cr8())
    }

    fn set_cr8(&mut self, value: u8) {
        self.with_apic(|apic, _| apic.set_cr8(value));
    }
}

impl NativePlatform for VcpuPlatform {
    fn clock(&self) -> Clock {
        self.board.clock
    }

    /// It changes by an MSR write or a pause.
    fn tsc_offset(&self) -> u64 {
        self.board.clock.offset().wrapping_add(self.tsc_adjust)
    }

    /// That of the APIC timer, or of the alarm.
    fn timer_deadline(&self) -> Option<u64> {
        self.timer_deadline.into_iter().chain(self.alarm.as_ref().map(Alarm::deadline)).min()
    }
}

fn general_protection(_: InvalidAccess) -> GeneralProtection {
    GeneralProtection
}
