//! What the executors did with a vCPU.

use std::ops::AddAssign;
use std::time::Duration;

use engine::Cpu;
use executor::{Exits, counters};

counters! {
    /// What the PMU and its LBR state went through.
    Counts {
        pmis: "PMIs",
        pebs_records: "PEBS records",
        bursts: "bursts",
        /// Bursts whose PMI came before the stack was full.
        short_stacks: "short stacks",
        stray_rdpmcs: "stray RDPMCs",
        guest_xsaves: "XSAVES by the guest",
        guest_xrstors: "XRSTORS by the guest",
        host_xsaves: "XSAVES by the host",
        host_xrstors: "XRSTORS by the host",
        vcpu_switches: "vCPU switches",
        engine_instructions: "instructions in the engine",
        recorded_instructions: "instructions counted in stubs",
    }
}

/// One vCPU's figures, or the sum of several.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stats {
    /// Why native execution stopped.
    pub exits: Exits,
    /// What the PMU went through.
    pub counts: Counts,
    /// Spent in the engine, in ticks of the host's TSC.
    pub engine_ticks: u64,
    /// Spent in the native executor.
    pub native_ticks: u64,
    /// Spent moving registers and LBR state.
    pub switch_ticks: u64,
    /// The CPU time of the other processes that ran guest code.
    pub delegated: Duration,
    /// The most bytes of LBR state that one XSAVES of the guest stored.
    pub largest_xsaves_bytes: usize,
}

impl Stats {
    /// Brings one vCPU's figures up to what its core and PMU have counted themselves.
    pub fn read_core(&mut self, cpu: &Cpu) {
        let (counts, pmu) = (&mut self.counts, cpu.pmu.statistics());
        (counts.pmis, counts.pebs_records) = (pmu.pmis, pmu.pebs_records);
        self.largest_xsaves_bytes = pmu.largest_save;
        counts.guest_xsaves = pmu.xsaves;
        counts.guest_xrstors = pmu.xrstors;
        counts.stray_rdpmcs = cpu.engine.totals.stray_rdpmcs;
        counts.engine_instructions = cpu.instructions();
    }
}

impl AddAssign for Stats {
    fn add_assign(&mut self, other: Self) {
        self.exits += other.exits;
        self.counts += other.counts;
        self.engine_ticks += other.engine_ticks;
        self.native_ticks += other.native_ticks;
        self.switch_ticks += other.switch_ticks;
        self.delegated += other.delegated;
        self.largest_xsaves_bytes = self.largest_xsaves_bytes.max(other.largest_xsaves_bytes);
    }
}
