//! The engine in the place of a hardware KVM, to test the hand-over policy on any host.
//!
//! On hardware, an XSAVES that escapes the engine silently stores no LBRs. Here it ends the run.

use std::cell::Cell;
use std::mem;

use anyhow::{Result, bail};
use cpuid::PmuModel;
use engine::{Cpu, Exit, Pending, Platform};
use vpmu::{GeneralProtection, Vpmu};

use super::{NativeExecutor, NativeExit, Stretch};
use crate::stats::Exits;
use crate::vcpu::VcpuPlatform;

/// Instructions in a stretch. Short, so that it ends near its limit and in the ring it ran in.
const STRETCH: u64 = 1024;

pub struct StandIn {
    /// What the core has in place of the vPMU: no counters, no LBRs, and XSS always 0.
    no_pmu: Vpmu,
}

impl StandIn {
    pub fn new() -> Self {
        Self { no_pmu: Vpmu::new(&PmuModel::default()) }
    }
}

impl NativeExecutor for StandIn {
    fn load(&mut self, _: &mut Cpu) -> Result<()> {
        Ok(())
    }

    fn run(
        &mut self,
        cpu: &mut Cpu,
        platform: &mut VcpuPlatform,
        limit: Option<u64>,
        exits: &mut Exits,
    ) -> Result<Stretch> {
        let budget = if limit.is_some() { STRETCH } else { STRETCH << 10 };
        let start = platform.tsc();
        let trapped = Cell::new(false);
        mem::swap(&mut cpu.pmu, &mut self.no_pmu);
        cpu.handover.standing_in = true;
        let accesses = cpu.handover.pmu_accesses;
        let mut filter = Filter { platform, pmu: &self.no_pmu, trapped: &trapped, exits };
        let exit = cpu.run_until(&mut filter, budget, &mut |cpu| trapped.get() || cpu.state.halted);
        // KVM does not report an RDPMC, so the policy must not hear of one.
        cpu.handover.pmu_accesses = accesses;
        cpu.handover.standing_in = false;
        mem::swap(&mut cpu.pmu, &mut self.no_pmu);

        if let Some(address) = cpu.handover.escaped_xsaves.take()
            && cpu.pmu.xss() != 0
        {
            bail!("XSAVES or XRSTORS of the LBRs ran in a native stretch, at {address:#x}");
        }
        let exit = match exit {
            _ if mem::take(&mut cpu.state.halted) => NativeExit::Halted,
            Exit::TripleFault => NativeExit::TripleFault,
            Exit::Budget => NativeExit::Served,
            Exit::Stopped if !trapped.get() => NativeExit::Stopped,
            // The engine will meet the instruction again, and serve or report it.
            _ => {
                cpu.pending_exception = None;
                NativeExit::Trapped
            }
        };
        Ok(Stretch { ticks: platform.tsc().saturating_sub(start), ring: cpu.state.ring(), exit })
    }

    fn show(&mut self, _: &mut Cpu) {}

    fn store(&mut self, _: &mut Cpu, _: &mut VcpuPlatform, _: &mut Exits) -> Result<()> {
        Ok(())
    }
}

/// The MSR filter: leaves an access to the PMU unexecuted. It counts what would exit from KVM.
struct Filter<'a> {
    platform: &'a mut VcpuPlatform,
    pmu: &'a Vpmu,
    trapped: &'a Cell<bool>,
    exits: &'a mut Exits,
}

impl Filter<'_> {
    fn admit(&mut self, msr: u32) -> Result<(), GeneralProtection> {
        if self.pmu.handles_msr(msr) {
            self.exits.pmu_msr += 1;
            self.trapped.set(true);
            return Err(GeneralProtection);
        }
        self.exits.other_msr += 1;
        Ok(())
    }
}

impl Platform for Filter<'_> {
    fn read_msr(&mut self, msr: u32) -> Result<u64, GeneralProtection> {
        self.admit(msr)?;
        self.platform.read_msr(msr)
    }

    fn write_msr(&mut self, msr: u32, value: u64) -> Result<(), GeneralProtection> {
        self.admit(msr)?;
        self.platform.write_msr(msr, value)
    }

    fn port_read(&mut self, port: u16, data: &mut [u8]) {
        self.exits.port += 1;
        self.platform.port_read(port, data);
    }

    fn port_write(&mut self, port: u16, data: &[u8]) {
        self.exits.port += 1;
        self.platform.port_write(port, data);
    }

    fn mmio_read(&mut self, address: u64, data: &mut [u8]) {
        self.exits.mmio += 1;
        self.platform.mmio_read(address, data);
    }

    fn mmio_write(&mut self, address: u64, data: &[u8]) {
        self.exits.mmio += 1;
        self.platform.mmio_write(address, data);
    }

    fn poll(&mut self) -> Pending {
        self.platform.poll()
    }

    fn take_interrupt(&mut self) -> Option<u8> {
        self.platform.take_interrupt()
    }

    fn take_nmi(&mut self) {
        self.platform.take_nmi();
    }

    fn performance_interrupt(&mut self) {
        self.platform.performance_interrupt();
    }

    fn tsc(&mut self) -> u64 {
        self.platform.tsc()
    }

    fn cr8(&mut self) -> u8 {
        self.platform.cr8()
    }

    fn set_cr8(&mut self, value: u8) {
        self.platform.set_cr8(value);
    }
}
