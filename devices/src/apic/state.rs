//! What a snapshot holds of a local APIC.

use serde::{Deserialize, Serialize};
use snapshot::{Section, State, StateError, require};

use super::local::{DFR_FLAT, ESR_BITS, FIRST_LEGAL_VECTOR, LocalApic, Mode, Startup, lvt};
use super::registers::XAPIC_ID_BITS;
use super::vector_set::VectorSet;

#[derive(PartialEq, Serialize, Deserialize)]
struct ApicState {
    base_msr: u64,
    tpr: u8,
    ldr: u32,
    dfr: u32,
    svr: u32,
    isr: [u32; 8],
    tmr: [u32; 8],
    irr: [u32; 8],
    esr: u32,
    new_errors: u32,
    icr: u64,
    lvt: [u32; lvt::COUNT],
    initial_count: u32,
    divide_configuration: u32,
    /// The machine's TSC at which the count reaches zero.
    timer_expiry: Option<u64>,
    /// This is where a PMI waits, unless LVTPC gives it a vector.
    nmi_pending: bool,
    init_pending: bool,
    awaits_startup: bool,
    /// The page in a start-up IPI that the CPU has yet to take.
    startup_page: Option<u8>,
}

impl State for ApicState {
    const KIND: &'static str = "apic";
    const VERSION: u32 = 1;
}

impl LocalApic {
    /// The APIC's section of a snapshot.
    pub fn save(&self) -> Section {
        Section::new(&self.state())
    }

    /// Gives a new APIC the state in `section`. The machine's TSC has moved by `jump` since the
    /// save, and the timer is not to notice.
    pub fn restore(&mut self, section: &Section, jump: i64) -> Result<(), StateError> {
        const IMPOSSIBLE: &str = "a local APIC has a value that no guest could have given it";
        let state: ApicState = section.decode()?;
        self.set_base_msr(state.base_msr).map_err(|_| StateError::new(IMPOSSIBLE))?;
        self.set_svr(state.svr);
        state.lvt.iter().enumerate().for_each(|(source, &entry)| self.set_lvt(source, entry));
        self.set_icr((state.icr >> 32) as u32, state.icr as u32);

        let has_deadline = self.is_in_deadline_mode();
        let registers = &mut self.registers;
        registers.tpr = state.tpr;
        (registers.ldr, registers.dfr) = (state.ldr & XAPIC_ID_BITS, state.dfr | !DFR_FLAT);
        (registers.esr, registers.new_errors) = (state.esr & ESR_BITS, state.new_errors & ESR_BITS);
        [registers.isr, registers.tmr, registers.irr] =
            [state.isr, state.tmr, state.irr].map(|mut words| {
                words[0] &= u32::MAX << FIRST_LEGAL_VECTOR;
                VectorSet(words)
            });
        registers.timer.set_divide_configuration(state.divide_configuration, 0);
        registers.timer.initial_count = if has_deadline { 0 } else { state.initial_count };
        registers.timer.expiry =
            state.timer_expiry.filter(|_| has_deadline || state.initial_count != 0);
        if self.mode == Mode::Disabled {
            self.reset_registers();
        }
        (self.nmi_pending, self.init_pending) = (state.nmi_pending, state.init_pending);
        self.startup = match state.startup_page {
            Some(page) => Startup::Received { page },
            None if state.awaits_startup => Startup::Waiting,
            None => Startup::Done,
        };
        // Each value went in as the guest's write would, so one that did not stay is impossible.
        require(self.state() == state, IMPOSSIBLE)?;
        let expiry = &mut self.registers.timer.expiry;
        *expiry = expiry.map(|expiry| expiry.saturating_add_signed(jump));
        Ok(())
    }

    fn state(&self) -> ApicState {
        let registers = &self.registers;
        ApicState {
            base_msr: self.base_msr(),
            tpr: registers.tpr,
            ldr: registers.ldr,
            dfr: registers.dfr,
            svr: registers.svr,
            isr: registers.isr.0,
            tmr: registers.tmr.0,
            irr: registers.irr.0,
            esr: registers.esr,
            new_errors: registers.new_errors,
            icr: registers.icr,
            lvt: registers.lvt,
            initial_count: registers.timer.initial_count,
            divide_configuration: registers.timer.divide_configuration,
            timer_expiry: registers.timer.expiry,
            nmi_pending: self.nmi_pending,
            init_pending: self.init_pending,
            awaits_startup: self.startup == Startup::Waiting,
            startup_page: match self.startup {
                Startup::Received { page } => Some(page),
                Startup::Waiting | Startup::Done => None,
            },
        }
    }
}
