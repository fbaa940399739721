//! MSRs, and the instructions that read counters.

use vpmu::GeneralProtection;

use crate::bits::gpr::{RAX, RCX, RDX};
use crate::bits::{cr4, efer};
use crate::cpu::Core;
use crate::decode::Decoded;
use crate::fault::Fault;
use crate::interpret::Outcome;

const X2APIC_MSRS: std::ops::Range<u32> = 0x800..0x900;

impl Core<'_> {
    /// Reads an MSR as RDMSR would, from the core, the PMU or the platform.
    fn read_msr(&mut self, index: u32) -> Result<u64, GeneralProtection> {
        let is_pmu = self.reaches_pmu(index);
        match self.state.core_msr(index) {
            Some(register) => Ok(*register),
            None if is_pmu => {
                if index == vpmu::msr::IA32_LBR_0_FROM_IP {
                    self.note_lbr_read();
                }
                self.pmu.read_msr(index)
            }
            None if self.speculation.has(index) => self.speculation.read(index),
            None => self.platform.read_msr(index),
        }
    }

    pub(crate) fn note_lbr_read(&mut self) {
        let status = self.pmu.read_msr(vpmu::msr::IA32_PERF_GLOBAL_STATUS);
        self.totals.lbr_reads += u64::from(!self.state.nmi_blocked && status == Ok(0));
    }

    /// Writes an MSR as WRMSR would.
    fn write_msr(&mut self, index: u32, value: u64) -> Result<(), GeneralProtection> {
        let (accepted, old_efer) = (self.state.accepts(index, value), self.state.efer);
        let is_pmu = self.reaches_pmu(index);
        match self.state.core_msr(index) {
            Some(_) if !accepted => return Err(GeneralProtection),
            Some(register) => *register = value,
            None if is_pmu => {
                self.pmu.write_msr(index, value)?;
                let event = self.pmu.uncounted_event(index, value);
                let events = &mut self.engine.uncounted_events;
                events.extend(event.filter(|event| events.len() < 64 && !events.contains(event)));
            }
            None if self.speculation.has(index) => self.speculation.write(index, value)?,
            None => self.platform.write_msr(index, value)?,
        }
        self.state.efer = self.state.efer & !efer::LMA | old_efer & efer::LMA;
        if (self.state.efer ^ old_efer) & efer::NXE != 0 {
            self.flush_tlb();
        }
        Ok(())
    }

    /// Whether an access to `msr` is the vPMU's to serve. It is counted if so.
    fn reaches_pmu(&mut self, msr: u32) -> bool {
        let reaches = self.pmu.handles_msr(msr) && !self.is_standing_in();
        self.totals.pmu_accesses += u64::from(reaches);
        reaches
    }
}

fn set_edx_eax(core: &mut Core, value: u64) -> Outcome {
    core.set_register(RAX, 4, value);
    core.set_register(RDX, 4, value >> 32);
    Ok(())
}

pub(super) fn rdmsr(core: &mut Core, _: &Decoded) -> Outcome {
    core.require_ring_0()?;
    core.settle_pmu();
    core.end_slice();
    let index = core.state.gpr[RCX] as u32;
    let value = core.read_msr(index)?;
    set_edx_eax(core, value)
}

pub(super) fn wrmsr(core: &mut Core, _: &Decoded) -> Outcome {
    core.require_ring_0()?;
    core.settle_pmu();
    let (index, value) =
        (core.state.gpr[RCX] as u32, core.state.gpr[RDX] << 32 | core.register(RAX, 4));
    // The x2APIC's registers and the speculation controls do not serialise, and here nor do the PMU's:
    // beside vCPUs on KVM, each of the six writes in a PMI handler would have its code compared again.
    if X2APIC_MSRS.contains(&index) || core.pmu.handles_msr(index) || core.speculation.has(index) {
        core.end_slice();
    } else {
        core.serialize();
    }
    Ok(core.write_msr(index, value)?)
}

pub(super) fn rdpmc(core: &mut Core, _: &Decoded) -> Outcome {
    Fault::GP.unless(core.state.cpl() == 0 || core.state.cr4 & cr4::PCE != 0)?;
    core.settle_pmu();
    core.totals.pmu_accesses += 1;
    let value = core.pmu.rdpmc(core.state.gpr[RCX] as u32)?;
    set_edx_eax(core, value)
}

pub(super) fn rdtsc(core: &mut Core, _: &Decoded) -> Outcome {
    Fault::GP.unless(core.state.cpl() == 0 || core.state.cr4 & cr4::TSD == 0)?;
    let tsc = core.platform.tsc();
    set_edx_eax(core, tsc)
}

pub(super) fn rdtscp(core: &mut Core, decoded: &Decoded) -> Outcome {
    rdtsc(core, decoded)?;
    core.set_register(RCX, 4, core.state.tsc_aux);
    Ok(())
}
