//! A restored vCPU, until its guest has taken the new generation ID: the kernel runs, and ring 3 waits.

use engine::{Exit, Platform};

use super::Vcpu;

const TURN: u64 = 100_000;

impl Vcpu {
    /// Whether the vCPU may do nothing until an interrupt comes.
    pub(super) fn awaits_reseed(&mut self) -> bool {
        if !self.board().generation.holds_ring_3() || self.cpu.state.cpl() != 3 {
            return false;
        }
        !self.platform.poll().interrupt
    }

    /// Runs the kernel in the engine, which alone can stop at the return to ring 3. Returns `None`
    /// once there is no need to.
    pub(super) fn run_before_reseed(&mut self) -> Option<Exit> {
        if !self.board().generation.holds_ring_3() {
            return None;
        }
        let index = self.index();
        self.board().set_busy_reseeding(index, true);
        // From ring 3, that is the first instruction of the interrupt's handler.
        let budget = if self.cpu.state.cpl() == 3 { 1 } else { TURN };
        let (engine, vcpu) = (&mut self.cpu.engine, &mut self.cpu.vcpu);
        let exit = engine
            .run_until(vcpu, &mut self.platform, budget, &mut |vcpu, _| vcpu.state.cpl() == 3);
        let is_busy = vcpu.state.cpl() != 3 && !vcpu.state.halted;
        self.board().set_busy_reseeding(index, is_busy);
        Some(exit)
    }
}
