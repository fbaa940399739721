//! Catches the faults that native execution raises and the guest's processor would not, by a HLT
//! planted in the guest's handler: #GP at an RDPMC, and #SS after AMD's SYSRET.

use engine::bits::gpr::RSP;
use engine::bits::{cr4, seg};
use engine::{Cpu, Exception, FaultTrap};
use executor::host_tsc;
use vpmu::Ring;

use crate::Settings;

/// What 32-bit code gets from an unusable SS.
pub const STACK_FAULT: Exception = Exception { vector: Exception::SS, error_code: Some(0) };

/// One vCPU's traps. That for RDPMC is planted while the PMU is in use, and for a second after.
pub struct Traps {
    settings: Settings,
    rdpmc: Option<FaultTrap>,
    stack: Option<FaultTrap>,
    /// The count of PMU accesses when it was last seen to move, and the host's TSC then.
    last_access: (u64, Option<u64>),
    has_been_in_ring_3: bool,
}

impl Traps {
    pub fn new(settings: Settings) -> Self {
        let last_access = (0, None);
        Self { settings, rdpmc: None, stack: None, last_access, has_been_in_ring_3: false }
    }

    /// Call this before native execution. Returns false if a counter is running and there is
    /// nowhere to plant the trap for RDPMC.
    pub fn plant(&mut self, cpu: &Cpu) -> bool {
        let (now, accesses) = (host_tsc(), cpu.engine.totals.pmu_accesses);
        if accesses != self.last_access.0 {
            self.last_access = (accesses, Some(now));
        }
        let is_recent = |then: u64| now.saturating_sub(then) < self.settings.ticks_per_second;
        let is_wanted = cpu.pmu.model().has_counters()
            && (cpu.pmu.is_counting()
                || cpu.state.cr4 & cr4::PCE != 0
                || self.last_access.1.is_some_and(is_recent));
        self.rdpmc = if is_wanted { trap_rdpmc(cpu) } else { None };
        // Until either, Linux may have yet to patch its handlers.
        let has_booted = self.has_been_in_ring_3 || accesses != 0;
        let is_wanted = self.settings.hides_amd_sysret && has_booted;
        self.stack = if is_wanted { trap_stack_faults(cpu) } else { None };
        self.rdpmc.is_some() || !cpu.pmu.is_counting()
    }

    /// Notes the ring of a native exit, and says whether that calls for a new [`plant`](Self::plant).
    pub fn become_due_in(&mut self, ring: Ring) -> bool {
        ring == Ring::User
            && self.settings.hides_amd_sysret
            && !std::mem::replace(&mut self.has_been_in_ring_3, true)
    }

    /// Gives ring 3 the SS that Intel's SYSRET would have, and drops a fault for the lack of it.
    pub fn mend_stack(&self, cpu: &mut Cpu) {
        if self.settings.hides_amd_sysret && cpu.state.has_unusable_user_stack() {
            cpu.state.segments[seg::SS] = cpu.state.sysret_stack();
            cpu.pending_exception.take_if(|event| *event == STACK_FAULT);
        }
    }

    pub fn take(&mut self) -> Vec<FaultTrap> {
        self.rdpmc.take().into_iter().chain(self.stack.take()).collect()
    }
}

/// Plants every trap, for a vCPU that may have stopped on its way to one.
pub fn plant_all_traps(cpu: &Cpu) -> Vec<FaultTrap> {
    trap_rdpmc(cpu).into_iter().chain(trap_stack_faults(cpu)).collect()
}

fn trap_rdpmc(cpu: &Cpu) -> Option<FaultTrap> {
    cpu.plant_trap(Exception::GP, handler(cpu, Exception::GP)?)
}

/// In a handler that #GP shares, the two faults could not be told apart.
fn trap_stack_faults(cpu: &Cpu) -> Option<FaultTrap> {
    let own = handler(cpu, Exception::SS).filter(|&own| Some(own) != handler(cpu, Exception::GP));
    cpu.plant_trap(Exception::SS, own?)
}

/// The address in the guest's gate for `vector`, which takes long mode.
fn handler(cpu: &Cpu, vector: u8) -> Option<u64> {
    let (idt, gate) = (cpu.state.idtr, 16 * u16::from(vector));
    let [low, high] =
        cpu.engine.ram().peek_words(&cpu.state, idt.base.wrapping_add(gate.into()))?;
    let is_usable = cpu.state.long_mode() && idt.limit >= gate + 15 && low >> 47 & 1 != 0;
    is_usable.then_some(high << 32 | low >> 48 << 16 | low & 0xFFFF)
}

/// If the HLT that has just run natively was a planted one, the exception that it is for.
pub fn trap_just_run(cpu: &Cpu) -> Option<u8> {
    cpu.trapped_vector(cpu.state.rip.wrapping_sub(1)).filter(|_| cpu.state.is_64_bit())
}

/// Goes back to that HLT for the engine, and returns the ring in which the fault was raised.
pub fn rewind_to_trap(cpu: &mut Cpu) -> Ring {
    cpu.state.rip = cpu.state.rip.wrapping_sub(1);
    let frame = cpu.engine.ram().peek_words(&cpu.state, cpu.state.gpr[RSP]);
    let [_error_code, _rip, cs] = frame.unwrap_or_default();
    if cs & 3 == 0 { Ring::Kernel } else { Ring::User }
}

/// Drops a #GP that native execution has raised at an RDPMC, so that the engine can try it.
pub fn cancel_rdpmc_fault(cpu: &mut Cpu) -> bool {
    let is_stray = cpu.pending_exception.is_some_and(|event| event.vector == Exception::GP)
        && cpu.is_at_rdpmc();
    if is_stray {
        cpu.pending_exception = None;
        cpu.engine.totals.stray_rdpmcs += 1;
    }
    is_stray
}
