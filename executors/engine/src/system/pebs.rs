//! Writes the PMU's precise records to the guest's debug store.

use vpmu::{DebugStore, PebsContext};

use crate::FpuState;
use crate::cpu::Core;
use crate::memory::Privilege;

impl DebugStore for Core<'_> {
    fn read(&mut self, linear: u64) -> Option<u64> {
        self.read_as(linear, 8, Privilege::Implicit).ok()
    }

    fn write(&mut self, linear: u64, value: u64) -> Option<()> {
        self.write_as(linear, 8, value, Privilege::Implicit).ok()
    }
}

impl Core<'_> {
    /// Call it when a record is due, before any event is delivered.
    ///
    /// The instruction that makes a count overflow is always interpreted. Time runs out between
    /// instructions, and is then put down to the one that is about to run.
    #[cold]
    pub(crate) fn write_pebs(&mut self) {
        let (state, hits) = (self.state.clone(), self.watchpoint_hits);
        let context = PebsContext {
            eventing_ip: self.last_interpreted.unwrap_or(state.rip),
            tsc: self.platform.tsc(),
            rflags: state.rflags,
            rip: state.rip,
            gpr: &state.gpr,
            xmm: &state.fpu.0[FpuState::XMM..][..256],
        };
        let mut pmu = self.pmu.clone();
        if pmu.write_pebs(&context, self) {
            self.platform.performance_interrupt();
        }
        // The guest sees no fault and no breakpoint of these accesses.
        (*self.pmu, self.state.cr2, self.watchpoint_hits) = (pmu, state.cr2, hits);
    }
}
