//! One vCPU: its architectural state, its PMU, and the engine's caches for it.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use cpuid::CpuidTable;
use vpmu::Vpmu;

use crate::bits::seg;
use crate::code::CodeCache;
use crate::counting::Tally;
use crate::memory::evidence::Evidence;
use crate::memory::tlb::Tlb;
use crate::memory::watch::Watcher;
use crate::{BranchTap, CpuState, Exception, Handover, Platform, Ram, Stops, Translation, fpu};

/// One vCPU. Its state rests here under either executor; [`run`](Self::run) executes it.
pub struct Cpu {
    /// The core's registers.
    pub state: CpuState,
    /// The core's PMU. It is up to date whenever `run` is not running.
    pub pmu: Vpmu,
    /// An exception to deliver before the next instruction.
    pub pending_exception: Option<Exception>,
    /// What a VMM with another executor needs to know.
    pub handover: Handover,
    /// When code is translated. It makes no difference that the guest can count.
    pub translation: Translation,
    /// The host's own record of branches.
    pub tap: BranchTap,
    /// Where the host's debugger wants it to stop.
    pub stops: Stops,
    pub(crate) cpuid: Arc<CpuidTable>,
    pub(crate) apic_id: u32,
    pub(crate) ram: Arc<Ram>,
    pub(crate) watcher: Arc<Watcher>,
    pub(crate) tlb: Tlb,
    pub(crate) evidence: Evidence,
    /// Taken out while the vCPU runs, since instructions are borrowed from it.
    pub(crate) code: Option<Box<CodeCache>>,
    pub(crate) host_fpu: fpu::Host,
    pub(crate) tally: Tally,
    /// The slice ends when `tally.instructions` reaches this.
    pub(crate) slice_end: u64,
    /// How many slow steps this slice has made. See [`Cpu::slow_step`].
    pub(crate) slow_steps: u32,
    /// The value of `tally.instructions` at which interrupts are held back, by STI or MOV SS.
    pub(crate) shadow_at: Option<u64>,
    /// An interrupt was pending at the last poll, so setting IF must end the slice.
    pub(crate) interrupt_waiting: bool,
    /// A serialising instruction ran: code that others wrote must be seen from here on.
    pub(crate) serialized: bool,
    /// The DR6 bits of the data breakpoints that the current instruction has hit.
    pub(crate) watchpoint_hits: u64,
    /// How often the guest has flushed all or part of its TLB.
    pub(crate) tlb_flushes: u64,
    /// The value of `tally.instructions` at the last [`Cpu::revalidate`].
    revalidated_at: u64,
}

impl Cpu {
    /// A vCPU in its reset state.
    pub fn new(ram: Arc<Ram>, cpuid: Arc<CpuidTable>, pmu: Vpmu, apic_id: u32) -> Self {
        Self {
            state: CpuState::default(),
            pmu,
            pending_exception: None,
            translation: Translation::default(),
            handover: Handover::default(),
            tap: BranchTap::default(),
            stops: Stops::default(),
            host_fpu: fpu::Host::new(&cpuid),
            cpuid,
            apic_id,
            watcher: ram.watch.register(),
            tlb: Tlb::new(ram.pages()),
            evidence: Evidence::default(),
            ram,
            code: None,
            tally: Tally::default(),
            slice_end: 0,
            slow_steps: 0,
            shadow_at: None,
            interrupt_waiting: false,
            serialized: false,
            watchpoint_hits: 0,
            tlb_flushes: 0,
            revalidated_at: 0,
        }
    }

    /// Applies INIT: as a reset, but the FPU and most MSRs keep their values.
    pub fn init(&mut self) {
        let reset = CpuState::default();
        self.state = CpuState {
            gpr: reset.gpr,
            rip: reset.rip,
            rflags: reset.rflags,
            segments: reset.segments,
            tr: reset.tr,
            ldtr: reset.ldtr,
            gdtr: reset.gdtr,
            idtr: reset.idtr,
            cr0: reset.cr0,
            cr2: 0,
            cr3: 0,
            cr4: 0,
            efer: 0,
            dr: reset.dr,
            dr6: reset.dr6,
            dr7: reset.dr7,
            interrupt_shadow: false,
            nmi_blocked: false,
            halted: false,
            ..self.state.clone()
        };
        self.pending_exception = None;
        self.pmu.init();
        self.flush_tlb();
    }

    /// Applies a start-up IPI, after [`init`](Self::init): real mode, at page `vector`.
    pub fn startup(&mut self, vector: u8) {
        let cs = &mut self.state.segments[seg::CS];
        cs.selector = u16::from(vector) << 8;
        cs.base = u64::from(vector) << 12;
        self.state.rip = 0;
    }

    /// Forgets every cached address translation.
    pub fn flush_tlb(&mut self) {
        self.tlb.flush_all();
    }

    /// Has cached code checked against memory, page by page, before it next runs.
    ///
    /// Call it after guest RAM may have changed without [`Ram::note_write`], as under KVM.
    pub fn distrust_code(&mut self) {
        if let Some(code) = &mut self.code {
            code.distrust(&mut self.tlb);
        }
    }

    /// Catches up with whatever another executor has done to this vCPU's registers and to memory.
    ///
    /// This is [`flush_tlb`](Self::flush_tlb) and [`distrust_code`](Self::distrust_code), but it
    /// keeps what it can quickly show to be unchanged since the last call.
    pub fn revalidate(&mut self) {
        // This is the check that the IRET at the end of the last sample asked for.
        self.serialized = false;
        let now = self.tally.instructions;
        let last_run = now - std::mem::replace(&mut self.revalidated_at, now);
        if !self.evidence.holds(&self.state) {
            self.flush_tlb();
            self.evidence.begin(&self.state);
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

    /// How often the guest has flushed all or part of its TLB in the engine.
    ///
    /// If this moved, another executor's TLB for the vCPU is stale.
    pub fn tlb_flushes(&self) -> u64 {
        self.tlb_flushes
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

/// A [`Cpu`] while it runs, joined to its machine.
pub(crate) struct Core<'a> {
    pub cpu: &'a mut Cpu,
    pub platform: &'a mut dyn Platform,
}

impl Deref for Core<'_> {
    type Target = Cpu;

    fn deref(&self) -> &Cpu {
        self.cpu
    }
}

impl DerefMut for Core<'_> {
    fn deref_mut(&mut self) -> &mut Cpu {
        self.cpu
    }
}
