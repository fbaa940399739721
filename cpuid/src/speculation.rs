//! The CPUID flags that offer controls over speculative execution.

use std::fmt;

use crate::Register::{self, Ebx, Edx};
use crate::leaf::{ADDRESS_SIZES, EXTENDED_FEATURES};
use crate::{CpuidTable, Registers};

/// A flag's name, its leaf, subleaf, register and bit, and the bits of IA32_SPEC_CTRL that it offers.
type Control = (&'static str, u32, u32, Register, u32, u64);

const IBRS: u64 = 1 << 0;
const STIBP: u64 = 1 << 1;
const SSBD: u64 = 1 << 2;

/// Linux reads AMD's flags whoever the vendor is.
const CONTROLS: [Control; 14] = [
    ("IBRS_IBPB", EXTENDED_FEATURES, 0, Edx, 26, IBRS | STIBP),
    ("STIBP", EXTENDED_FEATURES, 0, Edx, 27, STIBP),
    ("SSBD", EXTENDED_FEATURES, 0, Edx, 31, SSBD),
    ("MD_CLEAR", EXTENDED_FEATURES, 0, Edx, 10, 0),
    ("PSFD", EXTENDED_FEATURES, 2, Edx, 0, 1 << 7),
    ("IPRED_CTRL", EXTENDED_FEATURES, 2, Edx, 1, 0b11 << 3),
    ("RRSBA_CTRL", EXTENDED_FEATURES, 2, Edx, 2, 0b11 << 5),
    ("DDPD_U", EXTENDED_FEATURES, 2, Edx, 3, 1 << 8),
    ("BHI_CTRL", EXTENDED_FEATURES, 2, Edx, 4, 1 << 10),
    ("AMD_IBPB", ADDRESS_SIZES, 0, Ebx, 12, 0),
    ("AMD_IBRS", ADDRESS_SIZES, 0, Ebx, 14, IBRS),
    ("AMD_STIBP", ADDRESS_SIZES, 0, Ebx, 15, STIBP),
    ("AMD_SSBD", ADDRESS_SIZES, 0, Ebx, 24, SSBD),
    ("AMD_IBPB_RET", ADDRESS_SIZES, 0, Ebx, 30, 0),
];

/// A set of such flags. It prints as their names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SpeculationControls(u16);

impl SpeculationControls {
    /// Those of the processor that answers `cpuid(leaf, subleaf)`.
    pub fn reported_by(cpuid: impl Fn(u32, u32) -> Registers) -> Self {
        Self::those(|&(_, leaf, subleaf, register, bit, _)| {
            cpuid(leaf, subleaf)[register] >> bit & 1 != 0
        })
    }

    /// Those that `table` shows.
    pub fn shown_by(table: &CpuidTable) -> Self {
        Self::reported_by(|leaf, subleaf| table.stored(leaf, subleaf))
    }

    /// The set less `other`.
    #[must_use]
    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// The set less each flag that offers IBRS.
    #[must_use]
    pub fn without_ibrs(self) -> Self {
        self.without(Self::those(|control| control.5 & IBRS != 0))
    }

    /// Whether there is no flag.
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// The bits that may be set in IA32_SPEC_CTRL. With none, there is no such MSR.
    pub fn spec_ctrl_bits(self) -> u64 {
        self.iter().fold(0, |bits, control| bits | control.5)
    }

    /// Whether IA32_SPEC_CTRL has IBRS.
    pub fn has_ibrs(self) -> bool {
        self.spec_ctrl_bits() & IBRS != 0
    }

    /// Whether there is an IA32_PRED_CMD.
    pub fn has_ibpb(self) -> bool {
        self.iter().any(|control| matches!(control.0, "IBRS_IBPB" | "AMD_IBPB"))
    }

    /// Sets the flags in `table`, with the subleaves that lead up to them.
    pub(crate) fn show(self, table: &mut CpuidTable) {
        for &(_, leaf, subleaf, register, bit, _) in self.iter() {
            table.edit(leaf, subleaf)[register] |= 1 << bit;
            if subleaf != 0 {
                (1..subleaf).for_each(|earlier| _ = table.edit(leaf, earlier));
                let highest = &mut table.edit(leaf, 0).eax;
                *highest = subleaf.max(*highest);
            }
        }
    }

    fn those(is_in: impl Fn(&Control) -> bool) -> Self {
        Self(CONTROLS.iter().rev().fold(0, |set, control| set << 1 | u16::from(is_in(control))))
    }

    fn iter(self) -> impl Iterator<Item = &'static Control> {
        (0..).zip(&CONTROLS).filter(move |(index, _)| self.0 >> index & 1 != 0).map(|it| it.1)
    }
}

impl fmt::Display for SpeculationControls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.iter().map(|control| control.0).collect::<Vec<_>>().join(" "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{CpuModel, Features, Live, PmuModel};

    #[test]
    fn a_model_shows_just_its_controls_where_a_guest_will_look() {
        let all = SpeculationControls::those(|_| true);
        for controls in [all, all.without_ibrs(), SpeculationControls::default()] {
            let model = CpuModel::new(PmuModel::default(), 1, 1_000_000, Features::baseline());
            let table = model.with_speculation_controls(controls).table().unwrap();
            let query = |leaf, subleaf| table.query(leaf, subleaf, &Live::at_reset(0));
            assert_eq!(SpeculationControls::reported_by(query), controls);
            assert_eq!(query(EXTENDED_FEATURES, 0).eax, if controls.is_empty() { 0 } else { 2 });
        }
        assert_eq!(all.spec_ctrl_bits(), 0x5FF);
        assert!(all.without_ibrs().has_ibpb() && !all.without_ibrs().has_ibrs());
    }
}
