//! A vCPU while the machine is paused.

use super::{Pauser, Vcpu};
use crate::board::Board;

/// For how many milliseconds of guest time a vCPU keeps the RDPMC trap that it had at a pause.
const TRAP_MILLISECONDS: u64 = 1000;

impl Vcpu {
    /// The vCPU's number, which is also its APIC ID.
    pub fn index(&self) -> usize {
        self.platform.index()
    }

    pub fn board(&self) -> &Board {
        self.platform.board()
    }

    /// Lends `vcpus`, whose state is all in their `Cpu`s, to `pauser` until the pause is over.
    pub(super) fn park(pauser: &Pauser, mut vcpus: Vec<Self>) -> Vec<Self> {
        vcpus.iter_mut().for_each(|vcpu| vcpu.platform.set_parked(true));
        let mut vcpus = pauser.park(vcpus);
        for vcpu in &mut vcpus {
            vcpu.platform.set_parked(false);
            vcpu.keep_trap_a_while();
        }
        vcpus
    }

    /// Gives the guest back the byte that this vCPU's RDPMC trap displaces, if it has one.
    pub fn lift_trap(&mut self) -> bool {
        self.rdpmc_trap.take().is_some()
    }

    /// Undoes [`lift_trap`](Self::lift_trap). The engine serves the trap under any executor.
    pub fn plant_trap(&mut self) {
        self.rdpmc_trap = handover::trap_rdpmc(&self.cpu);
        self.keep_trap_a_while();
    }

    /// The vCPU may have stopped with a #GP on its stack that the trap has yet to take back.
    fn keep_trap_a_while(&mut self) {
        let clock = self.board().clock;
        self.trap_until = clock.now().saturating_add(TRAP_MILLISECONDS * u64::from(clock.khz()));
    }

    pub(super) fn drop_old_trap(&mut self) {
        if self.rdpmc_trap.is_some() && self.board().clock.now() >= self.trap_until {
            self.rdpmc_trap = None;
        }
    }
}
