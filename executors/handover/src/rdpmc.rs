//! Catches the RDPMCs that raise #GP under KVM, by a HLT planted in the guest's #GP handler.

use engine::bits::cr4;
use engine::bits::gpr::RSP;
use engine::{Cpu, Exception, RdpmcTrap};
use executor::host_tsc;
use vpmu::Ring;

/// Keeps the trap planted while the PMU is in use, and for a second after.
pub struct RdpmcGuard {
    ticks_per_second: u64,
    trap: Option<RdpmcTrap>,
    /// The count of PMU accesses when it was last seen to move, and the host's TSC then.
    last_access: (u64, Option<u64>),
}

impl RdpmcGuard {
    pub fn new(ticks_per_second: u64) -> Self {
        Self { ticks_per_second, trap: None, last_access: (0, None) }
    }

    /// Call this before native execution. Returns false if a counter is running and there is
    /// nowhere to plant the trap.
    pub fn guard(&mut self, cpu: &Cpu) -> bool {
        let (now, accesses) = (host_tsc(), cpu.engine.totals.pmu_accesses);
        if accesses != self.last_access.0 {
            self.last_access = (accesses, Some(now));
        }
        let is_recent = |then: u64| now.saturating_sub(then) < self.ticks_per_second;
        let is_wanted = cpu.pmu.model().has_counters()
            && (cpu.pmu.is_counting()
                || cpu.state.cr4 & cr4::PCE != 0
                || self.last_access.1.is_some_and(is_recent));
        self.trap = if is_wanted { trap_rdpmc(cpu) } else { None };
        self.trap.is_some() || !cpu.pmu.is_counting()
    }

    pub fn take_trap(&mut self) -> Option<RdpmcTrap> {
        self.trap.take()
    }
}

/// Makes this vCPU's #GP handler exit from KVM. That takes long mode and a mapped handler.
pub fn trap_rdpmc(cpu: &Cpu) -> Option<RdpmcTrap> {
    const GATE: u16 = 16 * Exception::GP as u16;
    let idt = cpu.state.idtr;
    let [low, high] =
        cpu.engine.ram().peek_words(&cpu.state, idt.base.wrapping_add(GATE.into()))?;
    let is_usable = cpu.state.long_mode() && idt.limit >= GATE + 15 && low >> 47 & 1 != 0;
    cpu.plant_trap(is_usable.then_some(high << 32 | low >> 48 << 16 | low & 0xFFFF)?)
}

/// Whether the HLT that has just run natively was a planted one.
pub fn is_after_trap(cpu: &Cpu) -> bool {
    cpu.state.is_64_bit() && cpu.has_had_trap(cpu.state.rip.wrapping_sub(1))
}

/// If the HLT that has just run natively was a planted one, goes back to it for the engine, and
/// returns the ring in which the #GP was raised.
pub fn rewind_to_trap(cpu: &mut Cpu) -> Option<Ring> {
    if !is_after_trap(cpu) {
        return None;
    }
    cpu.state.rip = cpu.state.rip.wrapping_sub(1);
    let frame = cpu.engine.ram().peek_words(&cpu.state, cpu.state.gpr[RSP]);
    let [_error_code, _rip, cs] = frame.unwrap_or_default();
    Some(if cs & 3 == 0 { Ring::Kernel } else { Ring::User })
}

/// Drops a #GP that native execution has raised at an RDPMC, so that the engine can try it.
pub fn cancel_fault(cpu: &mut Cpu) -> bool {
    let is_stray = cpu.pending_exception.is_some_and(|event| event.vector == Exception::GP)
        && cpu.is_at_rdpmc();
    if is_stray {
        cpu.pending_exception = None;
        cpu.engine.totals.stray_rdpmcs += 1;
    }
    is_stray
}
