//! All of a vCPU's state that the guest can see, apart from its local APIC.

use vpmu::Vpmu;

use crate::bits::seg;
use crate::{CpuState, Exception, Speculation};

/// One vCPU's architectural state. It rests here, and an executor borrows it to run the vCPU.
pub struct VcpuState {
    /// The core's registers.
    pub state: CpuState,
    /// The core's PMU.
    pub pmu: Vpmu,
    /// The core's speculation controls.
    pub speculation: Speculation,
    /// An exception to deliver before the next instruction.
    pub pending_exception: Option<Exception>,
}

impl VcpuState {
    /// A vCPU in its reset state.
    pub fn new(pmu: Vpmu) -> Self {
        Self {
            state: CpuState::default(),
            pmu,
            speculation: Speculation::default(),
            pending_exception: None,
        }
    }

    /// Applies INIT: as a reset, but the FPU and most MSRs keep their values. Flush the TLB after it.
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
    }

    /// Applies a start-up IPI, after [`init`](Self::init): real mode, at page `vector`.
    pub fn startup(&mut self, vector: u8) {
        let cs = &mut self.state.segments[seg::CS];
        cs.selector = u16::from(vector) << 8;
        cs.base = u64::from(vector) << 12;
        self.state.rip = 0;
    }
}
