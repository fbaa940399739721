//! A vCPU while the machine is paused.

use super::{Pauser, Vcpu};
use crate::board::Board;

/// For how many milliseconds of guest time a vCPU keeps the traps that it had at a pause.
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
            vcpu.keep_traps_a_while();
        }
        vcpus
    }

    /// Gives the guest back the bytes that this vCPU's traps displace, if it has any.
    pub fn lift_traps(&mut self) -> bool {
        !std::mem::take(&mut self.traps).is_empty()
    }

    /// Undoes [`lift_traps`](Self::lift_traps). The engine serves a trap under any executor.
    pub fn plant_traps(&mut self) {
        self.traps = handover::plant_all_traps(&self.cpu);
        self.keep_traps_a_while();
    }

    /// The vCPU may have stopped with a fault on its stack that a trap has yet to take back.
    fn keep_traps_a_while(&mut self) {
        let clock = self.board().clock;
        self.traps_until = clock.now().saturating_add(TRAP_MILLISECONDS * u64::from(clock.khz()));
    }

    pub(super) fn drop_old_traps(&mut self) {
        if !self.traps.is_empty() && self.board().clock.now() >= self.traps_until {
            self.traps.clear();
        }
    }
}
