//! Executors that run guest code on the host's processor, where no PMU sees it.

use anyhow::Result;
use vpmu::Ring;

use crate::{Clock, Platform, VcpuState, counters};

/// Runs guest code with no PMU: it records and counts nothing, RDPMC raises #GP, and XSAVES and
/// XRSTORS ignore the LBRs.
pub trait NativeExecutor {
    /// Takes the registers from `vcpu`, which is not halted, has no exception pending and is in no
    /// interrupt shadow. `flush_tlb` says that the guest has flushed its TLB since the last call.
    fn load(&mut self, vcpu: &mut VcpuState, flush_tlb: bool) -> Result<()>;

    /// Delivers pending interrupts and runs to the next exit, for about `limit` TSC ticks at most.
    fn run(
        &mut self,
        vcpu: &mut VcpuState,
        platform: &mut dyn NativePlatform,
        limit: Option<u64>,
        exits: &mut Exits,
    ) -> Result<Stretch>;

    /// Shows `vcpu` the general and system registers, which takes no system call, and keeps them.
    fn show(&mut self, vcpu: &mut VcpuState);

    /// Gives the registers back to `vcpu`, at an instruction boundary.
    fn store(
        &mut self,
        vcpu: &mut VcpuState,
        platform: &mut dyn NativePlatform,
        exits: &mut Exits,
    ) -> Result<()>;
}

/// What a machine adds to [`Platform`] for an executor that cannot poll while the guest runs.
pub trait NativePlatform: Platform {
    /// The machine's clock.
    fn clock(&self) -> Clock;

    /// What to add to the host's TSC to get this vCPU's.
    fn tsc_offset(&self) -> u64;

    /// When the next [`poll`](Platform::poll) is needed, by the machine's clock.
    fn timer_deadline(&self) -> Option<u64>;
}

/// One unbroken piece of native execution.
pub struct Stretch {
    /// Its length, in ticks of the machine's clock.
    pub ticks: u64,
    /// The ring at its end.
    pub ring: Ring,
    /// Why it ended.
    pub exit: NativeExit,
}

/// How a [`Stretch`] ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NativeExit {
    /// Native execution can go on.
    Served,
    /// The next instruction is for the engine: it uses a PMU MSR, KVM failed to emulate it, or an
    /// event is pending that only the engine can deliver.
    Trapped,
    /// A HLT ran.
    Halted,
    /// The machine wants the vCPU back.
    Stopped,
    /// An exception could not be delivered, nor could the double fault after it.
    TripleFault,
}

counters! {
    /// Why native execution stopped.
    Exits {
        port: "  port",
        mmio: "  MMIO",
        pmu_msr: "  PMU MSR",
        other_msr: "  other MSR",
        halt: "  HLT",
        general_protection: "  #GP handler",
        interrupt_window: "  interrupt window",
        timer: "  timer",
        kick: "  kick",
        emulation_failure: "  emulation failure",
        system_call: "  system call",
        page_fault: "  page fault",
        mapping: "  mapping",
        unfit_page: "  page for the engine",
        translation: "  translation",
        full_log: "  full log",
        other: "  other",
    }
}

impl Exits {
    /// The exits of every kind.
    pub fn total(&self) -> u64 {
        self.rows().map(|(_, count)| count).sum()
    }
}
