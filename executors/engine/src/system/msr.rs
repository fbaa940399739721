//! MSRs, and the instructions that read counters.

use vpmu::GeneralProtection;

use crate::bits::gpr::{RAX, RCX, RDX};
use crate::bits::{cr0, cr4, efer, msr, seg};
use crate::cpu::Core;
use crate::decode::Decoded;
use crate::fault::Fault;
use crate::interpret::Outcome;
use crate::memory::is_canonical;
use crate::{Cpu, CpuState, Platform};

const X2APIC_MSRS: std::ops::Range<u32> = 0x800..0x900;

impl CpuState {
    /// The register behind one of the MSRs in [`bits::msr`](crate::bits::msr).
    fn core_msr(&mut self, index: u32) -> Option<&mut u64> {
        Some(match index {
            msr::SYSENTER_CS => &mut self.sysenter_cs,
            msr::SYSENTER_ESP => &mut self.sysenter_esp,
            msr::SYSENTER_EIP => &mut self.sysenter_eip,
            msr::PAT => &mut self.pat,
            msr::EFER => &mut self.efer,
            msr::STAR => &mut self.star,
            msr::LSTAR => &mut self.lstar,
            msr::CSTAR => &mut self.cstar,
            msr::FMASK => &mut self.fmask,
            msr::FS_BASE => &mut self.segments[seg::FS].base,
            msr::GS_BASE => &mut self.segments[seg::GS].base,
            msr::KERNEL_GS_BASE => &mut self.kernel_gs_base,
            msr::TSC_AUX => &mut self.tsc_aux,
            _ => return None,
        })
    }

    /// Whether a core MSR may be given `value`.
    pub(super) fn accepts(&self, index: u32, value: u64) -> bool {
        match index {
            msr::STAR | msr::SYSENTER_CS => true,
            msr::FMASK | msr::TSC_AUX => value >> 32 == 0,
            msr::PAT => value.to_le_bytes().iter().all(|kind| matches!(kind, 0 | 1 | 4..=7)),
            msr::EFER => {
                let switches_mode = (self.efer ^ value) & efer::LME != 0;
                value & !(efer::SCE | efer::LME | efer::LMA | efer::NXE) == 0
                    && !(switches_mode && self.cr0 & cr0::PG != 0)
            }
            _ => is_canonical(value),
        }
    }
}

impl Cpu {
    /// Reads an MSR as RDMSR would, from the core, the PMU or the platform.
    pub fn read_msr(
        &mut self,
        platform: &mut dyn Platform,
        index: u32,
    ) -> Result<u64, GeneralProtection> {
        let is_pmu = self.reaches_pmu(index);
        match self.state.core_msr(index) {
            Some(register) => Ok(*register),
            None if is_pmu => self.pmu.read_msr(index),
            None => platform.read_msr(index),
        }
    }

    /// Writes an MSR as WRMSR would.
    pub fn write_msr(
        &mut self,
        platform: &mut dyn Platform,
        index: u32,
        value: u64,
    ) -> Result<(), GeneralProtection> {
        let (accepted, old_efer) = (self.state.accepts(index, value), self.state.efer);
        let is_pmu = self.reaches_pmu(index);
        match self.state.core_msr(index) {
            Some(_) if !accepted => return Err(GeneralProtection),
            Some(register) => *register = value,
            None if is_pmu => self.pmu.write_msr(index, value)?,
            None => platform.write_msr(index, value)?,
        }
        self.state.efer = self.state.efer & !efer::LMA | old_efer & efer::LMA;
        if (self.state.efer ^ old_efer) & efer::NXE != 0 {
            self.flush_guest_tlb();
        }
        Ok(())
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
    let value = core.cpu.read_msr(core.platform, index)?;
    set_edx_eax(core, value)
}

pub(super) fn wrmsr(core: &mut Core, _: &Decoded) -> Outcome {
    core.require_ring_0()?;
    core.settle_pmu();
    let (index, value) =
        (core.state.gpr[RCX] as u32, core.state.gpr[RDX] << 32 | core.register(RAX, 4));
    // The x2APIC's registers do not serialise, and here nor do the PMU's: beside vCPUs on KVM, each
    // of the six writes in a PMI handler would have all of its code compared again.
    if X2APIC_MSRS.contains(&index) || core.pmu.handles_msr(index) {
        core.end_slice();
    } else {
        core.serialize();
    }
    Ok(core.cpu.write_msr(core.platform, index, value)?)
}

pub(super) fn rdpmc(core: &mut Core, _: &Decoded) -> Outcome {
    Fault::GP.unless(core.state.cpl() == 0 || core.state.cr4 & cr4::PCE != 0)?;
    core.settle_pmu();
    core.handover.pmu_accesses += 1;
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
