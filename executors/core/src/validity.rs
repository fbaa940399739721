//! Whether registers that come from outside hold values that a guest could have put there.

use crate::bits::{cr0, cr4, efer, msr, rflags, seg};
use crate::paging::PHYSICAL_BITS;
use crate::{CpuState, FpuState};

const RFLAGS_DEFINED: u64 = 0x3F_7FD7;
/// VME and PVI, which KVM lets a guest set whatever CPUID says.
const CR4_VIRTUAL_8086: u64 = 0b11;
const SEGMENT_LIMIT_NIBBLE: u16 = 0x0F00;

impl CpuState {
    /// The name of a register whose value no guest could have given it, if there is one.
    pub fn invalid_register(&self, supported_xcr0: u64) -> Option<&'static str> {
        let in_cr0 = |bit| self.cr0 & bit != 0;
        let mxcsr = u32::from_le_bytes(std::array::from_fn(|n| self.fpu.0[FpuState::MXCSR + n]));
        let mut segments = self.segments.iter().chain([&self.tr, &self.ldtr]);
        let rules = [
            ("RFLAGS", self.rflags & !RFLAGS_DEFINED == 0 && self.flag(rflags::FIXED)),
            ("CR0", self.cr0 & !(cr0::WRITABLE | cr0::ET) == 0),
            ("CR0", in_cr0(cr0::PE) || !in_cr0(cr0::PG)),
            ("CR0", in_cr0(cr0::CD) || !in_cr0(cr0::NW)),
            ("CR3", self.cr3 >> PHYSICAL_BITS == 0),
            ("CR4", self.cr4 & !(cr4::WRITABLE | CR4_VIRTUAL_8086) == 0),
            ("CR4", self.cr4 & cr4::PAE != 0 || !self.long_mode()),
            ("EFER", self.accepts(msr::EFER, self.efer)),
            ("EFER", self.long_mode() == (self.efer & efer::LME != 0 && in_cr0(cr0::PG))),
            ("XCR0", xsave::is_valid_xcr0(self.xcr0, supported_xcr0 | xsave::X87)),
            ("MXCSR", mxcsr & !xsave::MXCSR_MASK == 0),
            ("DR6", self.dr6 >> 32 == 0),
            ("DR7", self.dr7 >> 32 == 0),
            ("segment", segments.all(|segment| segment.attributes & SEGMENT_LIMIT_NIBBLE == 0)),
            ("FS base", self.accepts(msr::FS_BASE, self.segments[seg::FS].base)),
            ("GS base", self.accepts(msr::GS_BASE, self.segments[seg::GS].base)),
            ("KERNEL_GS_BASE", self.accepts(msr::KERNEL_GS_BASE, self.kernel_gs_base)),
            ("LSTAR", self.accepts(msr::LSTAR, self.lstar)),
            ("CSTAR", self.accepts(msr::CSTAR, self.cstar)),
            ("FMASK", self.accepts(msr::FMASK, self.fmask)),
            ("SYSENTER_ESP", self.accepts(msr::SYSENTER_ESP, self.sysenter_esp)),
            ("SYSENTER_EIP", self.accepts(msr::SYSENTER_EIP, self.sysenter_eip)),
            ("PAT", self.accepts(msr::PAT, self.pat)),
            ("TSC_AUX", self.accepts(msr::TSC_AUX, self.tsc_aux)),
        ];
        rules.into_iter().find(|&(_, is_kept)| !is_kept).map(|(name, _)| name)
    }
}
