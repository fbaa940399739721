//! A vCPU's state joined to its engine: at rest, and while it runs.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use cpuid::CpuidTable;
use vpmu::Vpmu;

use crate::{CpuState, Engine, Exception, Exit, Platform, Shared, VcpuState};

/// A vCPU's state, to which this dereferences, and the engine that can run it.
pub struct Cpu {
    /// What any executor may borrow.
    pub vcpu: VcpuState,
    /// The engine's own part.
    pub engine: Engine,
}

impl Cpu {
    /// A vCPU in its reset state.
    pub fn new(shared: &Shared, cpuid: Arc<CpuidTable>, pmu: Vpmu, apic_id: u32) -> Self {
        Self { vcpu: VcpuState::new(pmu), engine: Engine::new(shared, cpuid, apic_id) }
    }

    /// Runs the guest in the engine for at most `budget` instructions.
    pub fn run(&mut self, platform: &mut dyn Platform, budget: u64) -> Exit {
        self.engine.run_until(&mut self.vcpu, platform, budget, &mut |_, _| false)
    }

    /// How many instructions the engine has retired on this vCPU.
    pub fn instructions(&self) -> u64 {
        self.engine.instructions()
    }

    /// Reads RAM by linear address, as a debugger does. Returns how many bytes were mapped.
    pub fn peek(&self, linear: u64, data: &mut [u8]) -> usize {
        self.engine.ram.peek(&self.state, linear, data)
    }

    /// Writes RAM by linear address, even if it is read-only. Returns how many bytes were mapped.
    pub fn poke(&self, linear: u64, data: &[u8]) -> usize {
        self.engine.ram.poke(&self.state, linear, data)
    }
}

impl Deref for Cpu {
    type Target = VcpuState;

    fn deref(&self) -> &VcpuState {
        &self.vcpu
    }
}

impl DerefMut for Cpu {
    fn deref_mut(&mut self) -> &mut VcpuState {
        &mut self.vcpu
    }
}

/// An [`Engine`], to which this dereferences, with the state and the machine that it has borrowed.
pub(crate) struct Core<'a> {
    pub state: &'a mut CpuState,
    pub pmu: &'a mut Vpmu,
    pub speculation: &'a mut executor::Speculation,
    pub pending_exception: &'a mut Option<Exception>,
    pub engine: &'a mut Engine,
    pub platform: &'a mut dyn Platform,
}

impl<'a> Core<'a> {
    pub fn new(
        engine: &'a mut Engine,
        vcpu: &'a mut VcpuState,
        platform: &'a mut dyn Platform,
    ) -> Self {
        let VcpuState { state, pmu, speculation, pending_exception } = vcpu;
        Self { state, pmu, speculation, pending_exception, engine, platform }
    }
}

impl Deref for Core<'_> {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        self.engine
    }
}

impl DerefMut for Core<'_> {
    fn deref_mut(&mut self) -> &mut Engine {
        self.engine
    }
}
