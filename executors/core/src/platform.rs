//! The machine, as one vCPU's core sees it.

use vpmu::GeneralProtection;

/// What is waiting for a core's attention.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pending {
    /// The machine wants the vCPU back (INIT, shutdown, a pause): `run` returns at once.
    pub stop: bool,
    /// An NMI is latched.
    pub nmi: bool,
    /// The local APIC has an interrupt above the processor's priority.
    pub interrupt: bool,
    /// How many ticks there are until a timer is due, if one is set.
    pub timer_in: Option<u64>,
}

/// Everything outside the core: buses, the local APIC and time.
pub trait Platform {
    /// Reports what is waiting, and fires the APIC timer if it is due.
    ///
    /// This is called every few thousand instructions, more often as a timer nears, at each ring
    /// change and after each port, MMIO or MSR access. It should be cheap when nothing is waiting.
    fn poll(&mut self) -> Pending;

    /// Acknowledges the APIC's highest pending interrupt and returns its vector.
    fn take_interrupt(&mut self) -> Option<u8>;

    /// Clears the latched NMI, which the core is about to deliver.
    fn take_nmi(&mut self);

    /// Raises the PMU's interrupt, through LVTPC.
    fn performance_interrupt(&mut self);

    /// Reads one, two or four bytes from a port.
    fn port_read(&mut self, port: u16, data: &mut [u8]);

    /// Writes one, two or four bytes to a port.
    fn port_write(&mut self, port: u16, data: &[u8]);

    /// Reads up to eight bytes from a physical address that is not RAM.
    fn mmio_read(&mut self, address: u64, data: &mut [u8]);

    /// Writes up to eight bytes to a physical address that is not RAM.
    fn mmio_write(&mut self, address: u64, data: &[u8]);

    /// Reads an MSR that belongs to neither the core nor the PMU.
    fn read_msr(&mut self, msr: u32) -> Result<u64, GeneralProtection>;

    /// Writes an MSR that belongs to neither the core nor the PMU.
    fn write_msr(&mut self, msr: u32, value: u64) -> Result<(), GeneralProtection>;

    /// The guest's time-stamp counter.
    fn tsc(&mut self) -> u64;

    /// Ring 0 has run PAUSE. The machine may let the host run another vCPU for a moment.
    fn spin(&mut self) {}

    /// Whether IA32_APIC_BASE leaves the local APIC on. If not, CPUID hides it.
    fn has_apic(&self) -> bool {
        true
    }

    /// CR8: bits 7:4 of the APIC's task priority.
    fn cr8(&mut self) -> u8;

    /// Sets CR8.
    fn set_cr8(&mut self, value: u8);
}
