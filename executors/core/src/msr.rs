//! The MSRs that belong to a core's own state.

use crate::CpuState;
use crate::bits::{cr0, efer, msr, seg};
use crate::paging::is_canonical;

impl CpuState {
    /// The register behind an MSR, if that is part of this state.
    pub fn core_msr(&mut self, index: u32) -> Option<&mut u64> {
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
    pub fn accepts(&self, index: u32, value: u64) -> bool {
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
