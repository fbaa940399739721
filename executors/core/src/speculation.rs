//! The MSRs that control speculative execution. Only KVM gives them an effect; the engine keeps
//! their values for it.

use cpuid::SpeculationControls;
use vpmu::GeneralProtection;

use crate::bits::arch_capabilities;
use crate::bits::msr::{PRED_CMD, SPEC_CTRL, TSX_CTRL};

/// RTM_DISABLE and TSX_CPUID_CLEAR.
const TSX_CTRL_BITS: u64 = 0b11;

/// One of them. With no bits, it does not exist.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Msr {
    index: u32,
    bits: u64,
    value: u64,
}

/// One vCPU's IA32_SPEC_CTRL, IA32_TSX_CTRL and IA32_PRED_CMD. By default it has none of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Speculation([Msr; 3]);

impl Speculation {
    /// The command in IA32_PRED_CMD for a barrier to branch prediction.
    pub const IBPB: u64 = 1;

    /// Those that a processor with these flags and this IA32_ARCH_CAPABILITIES has, at reset.
    pub fn new(controls: SpeculationControls, capabilities: u64) -> Self {
        let has_tsx_ctrl = capabilities & arch_capabilities::TSX_CTRL != 0;
        let msrs = [
            (SPEC_CTRL, controls.spec_ctrl_bits()),
            (TSX_CTRL, if has_tsx_ctrl { TSX_CTRL_BITS } else { 0 }),
            (PRED_CMD, if controls.has_ibpb() { Self::IBPB } else { 0 }),
        ];
        Self(msrs.map(|(index, bits)| Msr { index, bits, value: 0 }))
    }

    /// Whether `msr` is one that this vCPU has.
    pub fn has(&self, msr: u32) -> bool {
        self.present().any(|it| it.index == msr)
    }

    /// The MSRs of which `host` has every bit that this vCPU has.
    pub fn msrs_within(&self, host: &Self) -> Vec<u32> {
        let is_within = |ours: &&Msr| {
            host.present().any(|it| it.index == ours.index && ours.bits & !it.bits == 0)
        };
        self.present().filter(is_within).map(|it| it.index).collect()
    }

    /// The number and value of each that can be read.
    pub fn registers(&self) -> impl Iterator<Item = (u32, u64)> {
        self.present().filter(|it| it.index != PRED_CMD).map(|it| (it.index, it.value))
    }

    /// As RDMSR.
    pub fn read(&self, msr: u32) -> Result<u64, GeneralProtection> {
        self.registers().find(|it| it.0 == msr).map(|it| it.1).ok_or(GeneralProtection)
    }

    /// As WRMSR. A barrier waits for [`take_barrier`](Self::take_barrier).
    pub fn write(&mut self, msr: u32, value: u64) -> Result<(), GeneralProtection> {
        let target = self.find(msr).filter(|it| value & !it.bits == 0).ok_or(GeneralProtection)?;
        target.value = if msr == PRED_CMD { target.value | value } else { value };
        Ok(())
    }

    /// Takes a value from a processor, which may have let the guest set bits that it was not offered.
    pub fn adopt(&mut self, msr: u32, value: u64) {
        if let Some(target) = self.find(msr) {
            target.value = value & target.bits;
        }
    }

    /// Whether the guest has asked for a barrier since the last call.
    pub fn take_barrier(&mut self) -> bool {
        self.find(PRED_CMD).is_some_and(|it| std::mem::take(&mut it.value) != 0)
    }

    fn present(&self) -> impl Iterator<Item = &Msr> {
        self.0.iter().filter(|it| it.bits != 0)
    }

    fn find(&mut self, msr: u32) -> Option<&mut Msr> {
        self.0.iter_mut().find(|it| it.index == msr && it.bits != 0)
    }
}

impl Default for Speculation {
    fn default() -> Self {
        Self::new(SpeculationControls::default(), 0)
    }
}

#[cfg(test)]
mod tests {
    use cpuid::Registers;

    use super::*;

    fn with_leaf_7(edx: u32, capabilities: u64) -> Speculation {
        let cpuid = |leaf, subleaf| Registers {
            edx: if (leaf, subleaf) == (7, 0) { edx } else { 0 },
            ..Registers::default()
        };
        Speculation::new(SpeculationControls::reported_by(cpuid), capabilities)
    }

    #[test]
    fn only_what_is_offered_can_be_set_and_a_barrier_is_kept_until_it_is_made() {
        let mut ibrs = with_leaf_7(1 << 26, 0);
        assert_eq!(ibrs.write(SPEC_CTRL, 1), Ok(()));
        assert_eq!(ibrs.write(SPEC_CTRL, 4), Err(GeneralProtection));
        assert_eq!(ibrs.write(TSX_CTRL, 0), Err(GeneralProtection));
        assert_eq!([1, 0].map(|command| ibrs.write(PRED_CMD, command)), [Ok(()); 2]);
        assert_eq!([SPEC_CTRL, PRED_CMD].map(|it| ibrs.read(it)), [Ok(1), Err(GeneralProtection)]);
        assert_eq!([ibrs.take_barrier(), ibrs.take_barrier()], [true, false]);
        ibrs.adopt(SPEC_CTRL, 6);
        assert_eq!(ibrs.read(SPEC_CTRL), Ok(2));

        let more = with_leaf_7(1 << 26 | 1 << 31, arch_capabilities::TSX_CTRL);
        assert_eq!(ibrs.msrs_within(&more), [SPEC_CTRL, PRED_CMD]);
        assert_eq!(more.msrs_within(&ibrs), [PRED_CMD]);
    }
}
