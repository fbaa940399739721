//! The engine in the place of a hardware KVM, to test the hand-over policy on any host.
//!
//! On hardware, an XSAVES that escapes the engine silently stores no LBRs. Here it ends the run.

use std::cell::Cell;
use std::mem;

use anyhow::{Result, bail};
use cpuid::PmuModel;
use engine::{Engine, Exit, Pending, Platform, StandInState, VcpuState};
use executor::bits::dr7;
use executor::paging::Controls;
use executor::{Exits, NativeExecutor, NativeExit, NativePlatform, Stretch};
use vpmu::{GeneralProtection, Vpmu};

use crate::traps::STACK_FAULT;

/// The most instructions in a stretch. As under KVM, one usually ends at an exit or at its limit.
const STRETCH: u64 = 1 << 20;

/// A second engine, with a TLB and caches of its own, that behaves as a hardware KVM does.
pub struct StandIn {
    engine: Engine,
    /// Those that its TLB was filled under. KVM flushes when it is given others.
    controls: Option<Controls>,
    /// What the core has in place of the vPMU: no counters, no LBRs, and XSS always 0.
    no_pmu: Vpmu,
}

impl StandIn {
    /// Has `engine`, which runs no other vCPU, stand in for a host that may be AMD's.
    pub fn new(mut engine: Engine, has_amd_sysret: bool) -> Self {
        engine.stand_in = Some(StandInState { has_amd_sysret, ..StandInState::default() });
        Self { engine, controls: None, no_pmu: Vpmu::new(&PmuModel::default()) }
    }
}

impl NativeExecutor for StandIn {
    fn load(&mut self, vcpu: &mut VcpuState, flush_tlb: bool) -> Result<()> {
        // Only a miss looks for watchpoints, and the other engine may have set one.
        let has_watchpoints = vcpu.state.dr7 & dr7::ENABLES != 0;
        if flush_tlb || has_watchpoints || self.controls != Some(Controls::of(&vcpu.state)) {
            self.engine.flush_tlb();
        }
        Ok(())
    }

    fn run(
        &mut self,
        cpu: &mut VcpuState,
        platform: &mut dyn NativePlatform,
        limit: Option<u64>,
        exits: &mut Exits,
    ) -> Result<Stretch> {
        if lacks_stack(cpu) {
            cpu.pending_exception.get_or_insert(STACK_FAULT);
        }
        let start = platform.tsc();
        let (trapped, has_exited) = (Cell::new(false), Cell::new(false));
        mem::swap(&mut cpu.pmu, &mut self.no_pmu);
        let end = limit.map(|ticks| start.saturating_add(ticks));
        let mut filter = Filter {
            platform,
            pmu: &self.no_pmu,
            trapped: &trapped,
            has_exited: &has_exited,
            end,
            exits,
        };
        let exit = self.engine.run_until(cpu, &mut filter, STRETCH, &mut |cpu, _| {
            trapped.get() || has_exited.get() || cpu.state.halted || lacks_stack(cpu)
        });
        mem::swap(&mut cpu.pmu, &mut self.no_pmu);

        if let Some(address) = self.engine.stand_in.as_mut().and_then(|it| it.escaped_xsaves.take())
            && cpu.pmu.xss() != 0
        {
            bail!("XSAVES or XRSTORS of the LBRs ran in a native stretch, at {address:#x}");
        }
        let exit = match exit {
            _ if mem::take(&mut cpu.state.halted) => NativeExit::Halted,
            Exit::TripleFault => NativeExit::TripleFault,
            Exit::Budget => NativeExit::Served,
            Exit::Stopped if lacks_stack(cpu) => NativeExit::Served,
            Exit::Stopped if !trapped.get() && has_exited.get() => NativeExit::Served,
            Exit::Stopped if !trapped.get() => NativeExit::Stopped,
            // The engine will meet the instruction again, and serve or report it.
            _ => {
                cpu.pending_exception = None;
                NativeExit::Trapped
            }
        };
        Ok(Stretch { ticks: platform.tsc().saturating_sub(start), ring: cpu.state.ring(), exit })
    }

    fn show(&mut self, _: &mut VcpuState) {}

    fn store(
        &mut self,
        vcpu: &mut VcpuState,
        _: &mut dyn NativePlatform,
        _: &mut Exits,
    ) -> Result<()> {
        self.controls = Some(Controls::of(&vcpu.state));
        Ok(())
    }
}

/// Whether the next use of the stack would fault, for which the engine does not look.
fn lacks_stack(cpu: &VcpuState) -> bool {
    !cpu.state.is_64_bit() && cpu.state.has_unusable_user_stack()
}

/// The MSR filter: leaves an access to the PMU unexecuted. It counts what would exit from KVM.
struct Filter<'a> {
    platform: &'a mut dyn Platform,
    pmu: &'a Vpmu,
    trapped: &'a Cell<bool>,
    has_exited: &'a Cell<bool>,
    /// The guest's TSC at which the stretch's timer rings.
    end: Option<u64>,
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
        self.has_exited.set(true);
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
        let pending = self.platform.poll();
        let left = self.end.map(|end| end.saturating_sub(self.platform.tsc()));
        self.has_exited.set(left == Some(0) && !pending.stop);
        let timer_in = left.into_iter().chain(pending.timer_in).min();
        Pending { stop: pending.stop || left == Some(0), timer_in, ..pending }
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

    fn has_apic(&self) -> bool {
        self.platform.has_apic()
    }

    fn cr8(&mut self) -> u8 {
        self.platform.cr8()
    }

    fn set_cr8(&mut self, value: u8) {
        self.platform.set_cr8(value);
    }
}
