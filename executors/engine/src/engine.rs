//! The engine's caches and counts for one vCPU, and what a VM's engines share.

use std::sync::Arc;

use cpuid::CpuidTable;
use executor::Flushes;

use crate::code::CodeCache;
use crate::counting::{Tally, Timing};
use crate::lending::{Lender, Shelf};
use crate::memory::tlb::Tlb;
use crate::memory::walk_log::WalkLog;
use crate::memory::watch::Watcher;
use crate::pace::Pace;
use crate::system::fault_trap::PlantedHlts;
use crate::translate::Pool;
use crate::{BranchTap, CpuState, Ram, Stops, Translation, fpu};

/// What the engines of one VM have in common.
#[derive(Clone)]
pub struct Shared {
    ram: Arc<Ram>,
    code_pool: Arc<Pool>,
    shelf: Arc<Shelf>,
    planted_hlts: Arc<PlantedHlts>,
}

impl Shared {
    /// For a new VM.
    pub fn new(ram: Arc<Ram>) -> Self {
        Self { ram, code_pool: Arc::default(), shelf: Arc::default(), planted_hlts: Arc::default() }
    }
}

/// Running totals of the instructions that matter to whoever chooses the executor.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    /// PMU MSR accesses and RDPMCs.
    pub pmu_accesses: u64,
    /// Reads of the LBRs, by MSR or XSAVES, that no PMI led to.
    pub lbr_reads: u64,
    /// RDPMCs whose #GP was taken back.
    pub stray_rdpmcs: u64,
    /// PAUSE instructions. Each one ends its slice.
    pub pauses: u64,
    /// How many HLT instructions have halted the vCPU in the engine.
    pub halts: u64,
}

/// Executes one vCPU, whose architectural state it borrows for each [`run`](Self::run_until).
pub struct Engine {
    /// What the vCPU has done here.
    pub totals: Totals,
    /// End each slice soon after the LBR stack is full.
    pub fills_stack: bool,
    /// Set to have this engine play a hardware KVM.
    #[cfg(feature = "testing")]
    pub stand_in: Option<crate::StandInState>,
    /// When code is translated. It makes no difference that the guest can count.
    pub translation: Translation,
    /// The host's own record of branches.
    pub tap: BranchTap,
    /// Where the host's debugger wants it to stop.
    pub stops: Stops,
    /// What the guest has flushed from its TLB here, and another executor has yet to.
    pub flushes: Flushes,
    /// The first few events that the guest has enabled and the PMU does not count, by unit mask and
    /// event select. Whoever reports them takes them out.
    pub uncounted_events: Vec<u16>,
    /// How time is counted. With none, every kind of cycle is an instruction.
    pub timing: Option<Timing>,
    pub(crate) cpuid: Arc<CpuidTable>,
    pub(crate) apic_id: u32,
    pub(crate) ram: Arc<Ram>,
    pub(crate) code_pool: Arc<Pool>,
    pub(crate) planted_hlts: Arc<PlantedHlts>,
    pub(crate) lender: Lender,
    pub(crate) watcher: Arc<Watcher>,
    pub(crate) tlb: Tlb,
    pub(crate) walk_log: WalkLog,
    /// Taken out while the vCPU runs, since instructions are borrowed from it.
    pub(crate) code: Option<Box<CodeCache>>,
    pub(crate) host_fpu: fpu::HostFpu,
    pub(crate) tally: Tally,
    pub(crate) pace: Pace,
    /// The slice ends when `tally.instructions` reaches this.
    pub(crate) slice_end: u64,
    /// It also ends at the first block boundary after this, so that a timer is not late.
    pub(crate) timer_at: u64,
    /// The address of the slice's last instruction, if the interpreter ran that.
    pub(crate) last_interpreted: Option<u64>,
    /// How many slow steps this slice has made. See [`Engine::slow_step`].
    pub(crate) slow_steps: u32,
    /// The value of `tally.instructions` at which interrupts are held back, by STI or MOV SS.
    pub(crate) shadow_at: Option<u64>,
    /// The last instruction loaded SS, and holds back the data breakpoints with these DR6 bits.
    pub(crate) held_traps: Option<u64>,
    /// An interrupt was pending at the last poll, so setting IF must end the slice.
    pub(crate) interrupt_waiting: bool,
    /// A serialising instruction ran: code that others wrote must be seen from here on.
    pub(crate) serialized: bool,
    /// The DR6 bits of the data breakpoints that the current instruction has hit.
    pub(crate) watchpoint_hits: u64,
    /// The value of `tally.instructions` at the last [`Engine::revalidate`].
    revalidated_at: u64,
}

impl Engine {
    /// An engine with empty caches.
    pub fn new(shared: &Shared, cpuid: Arc<CpuidTable>, apic_id: u32) -> Self {
        let Shared { ram, code_pool, shelf, planted_hlts } = shared.clone();
        Self {
            totals: Totals::default(),
            fills_stack: false,
            #[cfg(feature = "testing")]
            stand_in: None,
            translation: Translation::default(),
            tap: BranchTap::default(),
            stops: Stops::default(),
            flushes: Flushes::default(),
            uncounted_events: Vec::new(),
            last_interpreted: None,
            timing: None,
            timer_at: u64::MAX,
            host_fpu: fpu::HostFpu::new(&cpuid),
            cpuid,
            apic_id,
            lender: Lender::new(shelf),
            watcher: ram.watch.register(None),
            tlb: Tlb::new(ram.pages()),
            walk_log: WalkLog::default(),
            ram,
            code_pool,
            planted_hlts,
            code: None,
            tally: Tally::default(),
            pace: Pace::new(),
            slice_end: 0,
            slow_steps: 0,
            shadow_at: None,
            held_traps: None,
            interrupt_waiting: false,
            serialized: false,
            watchpoint_hits: 0,
            revalidated_at: 0,
        }
    }

    /// Another engine for the same vCPU, with empty caches.
    #[cfg(feature = "testing")]
    pub fn twin(&self) -> Self {
        let (code_pool, planted_hlts) = (self.code_pool.clone(), self.planted_hlts.clone());
        let shared = Shared { code_pool, planted_hlts, ..Shared::new(self.ram.clone()) };
        Self::new(&shared, self.cpuid.clone(), self.apic_id)
    }

    /// The VM's RAM.
    pub fn ram(&self) -> &Ram {
        &self.ram
    }

    /// Forgets every cached address translation, and has other executors do the same.
    pub fn flush_tlb(&mut self) {
        self.reclaim();
        self.tlb.flush_all();
        self.flushes.add_all();
    }

    /// Has code that other vCPUs have changed be seen from here on, as a serialising instruction does.
    pub fn fence_code(&mut self) {
        self.serialized = true;
    }

    /// Has cached code checked against memory, page by page, before it next runs.
    ///
    /// Call it after guest RAM may have changed without [`Ram::note_write`], as under KVM.
    pub fn distrust_code(&mut self) {
        self.reclaim();
        if let Some(code) = &mut self.code {
            code.distrust(&mut self.tlb);
        }
    }

    /// Catches up with whatever another executor has done to this vCPU's registers and to memory.
    ///
    /// This is [`flush_tlb`](Self::flush_tlb) and [`distrust_code`](Self::distrust_code), but it
    /// keeps what it can quickly show to be unchanged since the last call.
    pub fn revalidate(&mut self, state: &CpuState) {
        self.reclaim();
        // This is the check that the IRET at the end of the last sample asked for.
        self.serialized = false;
        let now = self.tally.instructions;
        let last_run = now - std::mem::replace(&mut self.revalidated_at, now);
        if !self.walk_log.holds(state) {
            self.tlb.flush_all();
            self.walk_log.begin(state);
            self.distrust_code();
        } else if let Some(code) = &mut self.code {
            code.recheck(&self.ram, &mut self.tlb, last_run);
        }
    }

    /// How many instructions the engine has retired on this vCPU.
    pub fn instructions(&self) -> u64 {
        self.tally.instructions
    }

    /// How many of those ran within translated code.
    pub fn translated_instructions(&self) -> u64 {
        self.tally.translated
    }

    /// How many branches, taken or not, the engine has retired on this vCPU.
    pub fn branches(&self) -> u64 {
        self.tally.branches
    }

    /// Whether the engine is running only to collect a few branches, and should stop soon after.
    #[inline]
    pub(crate) fn is_collecting(&self) -> bool {
        self.fills_stack || self.tap.is_open()
    }

    /// Makes the current instruction the last before events are looked at again.
    pub(crate) fn end_slice(&mut self) {
        self.slice_end = 0;
    }

    /// Notes work that takes far longer than an instruction should, such as copying a page, and
    /// ends the slice after enough of it. Returns whether the slice goes on.
    pub(crate) fn slow_step(&mut self) -> bool {
        const PER_SLICE: u32 = 256;
        self.slow_steps += 1;
        if self.slow_steps >= PER_SLICE {
            self.end_slice();
        }
        self.slice_end != 0
    }

    /// Marks the current instruction as serialising.
    pub(crate) fn serialize(&mut self) {
        self.serialized = true;
        self.end_slice();
    }
}
