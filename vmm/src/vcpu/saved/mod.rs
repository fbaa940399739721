//! What a snapshot holds of a vCPU. None of it depends on the executor.

mod core;
mod pmu;

use anyhow::{Context, Result, anyhow};
use cpuid::{CpuidTable, PmuModel};
use engine::{CpuState, Exception};
use executor::Speculation;
use serde::{Deserialize, Serialize};
use snapshot::{Section, Sections, State};
use vpmu::Vpmu;

use self::core::{CoreState, SavedAvx512};
use super::{Msrs, Vcpu};

#[derive(Serialize, Deserialize)]
struct SavedVcpu {
    core: CoreState,
    pending_event: Option<EventState>,
    awaits_startup: bool,
    /// A fault on the stack may be one that is to be taken back, such as KVM's #GP at an RDPMC.
    traps_rdpmc: bool,
    tsc_adjust: u64,
    /// The number and value of each of the machine's MSRs that the guest can write, and of each
    /// speculation control.
    msrs: Vec<(u32, u64)>,
}

impl State for SavedVcpu {
    const KIND: &'static str = "vcpu";
    const VERSION: u32 = 1;
}

/// An exception, or an interrupt whose delivery had begun.
#[derive(Serialize, Deserialize)]
struct EventState {
    vector: u8,
    error_code: Option<u16>,
}

/// A vCPU's state, from a snapshot, that has passed every check.
pub struct Restored {
    state: CpuState,
    pending_exception: Option<Exception>,
    awaits_startup: bool,
    traps_rdpmc: bool,
    tsc_adjust: u64,
    msrs: Msrs,
    speculation: Speculation,
    pmu: Vpmu,
}

impl Restored {
    /// Takes the sections that [`Vcpu::save`] made. `msrs` and `speculation` are a new vCPU's.
    pub fn read(
        sections: &mut Sections,
        cpuid: &CpuidTable,
        model: &PmuModel,
        mut msrs: Msrs,
        mut speculation: Speculation,
    ) -> Result<Self> {
        let saved: SavedVcpu = sections.decode()?;
        let mut state = saved.core.restore()?;
        if has_avx512(cpuid) {
            sections.decode::<SavedAvx512>()?.restore_into(&mut state)?;
        }
        check(&state, cpuid)?;
        for (msr, value) in saved.msrs {
            let written = msrs.write(msr, value).or_else(|_| speculation.write(msr, value));
            written.map_err(|_| refused_msr(msr, value))?;
        }
        Ok(Self {
            state,
            pending_exception: (saved.pending_event)
                .map(|EventState { vector, error_code }| Exception { vector, error_code }),
            awaits_startup: saved.awaits_startup,
            traps_rdpmc: saved.traps_rdpmc,
            tsc_adjust: saved.tsc_adjust,
            msrs,
            speculation,
            pmu: pmu::restore(sections.decode()?, model)?,
        })
    }
}

impl Vcpu {
    /// The sections of a parked vCPU: its registers, then its PMU.
    pub fn save(&mut self) -> Result<Vec<Section>> {
        // Better no snapshot than one that would be refused.
        check(&self.cpu.state, &self.cpuid).with_context(|| format!("in vCPU {}", self.index()))?;
        let (msrs, tsc_adjust) = self.platform.registers();
        let state = SavedVcpu {
            core: CoreState::of(&self.cpu.state),
            pending_event: (self.cpu.pending_exception)
                .map(|Exception { vector, error_code }| EventState { vector, error_code }),
            awaits_startup: self.awaits_startup,
            traps_rdpmc: !self.traps.is_empty(),
            tsc_adjust: *tsc_adjust,
            msrs: msrs.writable().chain(self.cpu.speculation.registers()).collect(),
        };
        let mut sections = vec![Section::new(&state)];
        sections.extend(
            has_avx512(&self.cpuid).then(|| Section::new(&SavedAvx512::of(&self.cpu.state))),
        );
        sections.push(Section::new(&pmu::save(&mut self.cpu.pmu)));
        Ok(sections)
    }

    /// Puts a new vCPU in a saved state. RAM, its APIC and the clock have been restored.
    pub fn restore(&mut self, restored: Restored) {
        self.cpu.state = restored.state;
        self.cpu.pending_exception = restored.pending_exception;
        self.cpu.pmu = restored.pmu;
        self.cpu.speculation = restored.speculation;
        self.cpu.engine.flush_tlb();
        // The guest may be in the middle of work on its PMU, where its next XSAVES must not run
        // natively. The hand-over policy goes by this count.
        self.cpu.engine.totals.pmu_accesses += u64::from(self.cpu.pmu.model().has_counters());
        self.awaits_startup = restored.awaits_startup;
        let (msrs, tsc_adjust) = self.platform.registers();
        (*msrs, *tsc_adjust) = (restored.msrs, restored.tsc_adjust);
        // The APIC has been written behind the vCPU's back.
        self.platform.doorbell().ring();
        if restored.traps_rdpmc {
            self.plant_traps();
        }
    }
}

fn has_avx512(cpuid: &CpuidTable) -> bool {
    cpuid.supported_xcr0() & xsave::AVX512 != 0
}

fn check(state: &CpuState, cpuid: &CpuidTable) -> Result<()> {
    state.invalid_register(cpuid.supported_xcr0()).map_or(Ok(()), |name| {
        Err(anyhow!("the {name} register has a value that this processor does not allow"))
    })
}

fn refused_msr(msr: u32, value: u64) -> anyhow::Error {
    anyhow!("MSR {msr:#x} cannot hold {value:#x}")
}
