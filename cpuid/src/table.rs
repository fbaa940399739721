//! The CPUID table, and what the instruction returns from it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::{Index, IndexMut};

use crate::{Location, Override, leaf};

/// What CPUID returns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Registers {
    pub eax: u32,
    pub ebx: u32,
    pub ecx: u32,
    pub edx: u32,
}

/// The name of one of the [`Registers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Register {
    Eax,
    Ebx,
    Ecx,
    Edx,
}

impl Register {
    /// The four registers, in the usual order.
    pub const ALL: [Self; 4] = [Self::Eax, Self::Ebx, Self::Ecx, Self::Edx];

    pub(crate) fn named(name: &str) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|register| register.to_string().eq_ignore_ascii_case(name.trim()))
    }
}

impl fmt::Display for Register {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["eax", "ebx", "ecx", "edx"][*self as usize])
    }
}

impl Index<Register> for Registers {
    type Output = u32;

    fn index(&self, register: Register) -> &u32 {
        [&self.eax, &self.ebx, &self.ecx, &self.edx][register as usize]
    }
}

impl IndexMut<Register> for Registers {
    fn index_mut(&mut self, register: Register) -> &mut u32 {
        match register {
            Register::Eax => &mut self.eax,
            Register::Ebx => &mut self.ebx,
            Register::Ecx => &mut self.ecx,
            Register::Edx => &mut self.edx,
        }
    }
}

/// The state of one vCPU that shows in CPUID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Live {
    /// The x2APIC ID.
    pub apic_id: u32,
    /// CR4.OSXSAVE.
    pub osxsave: bool,
    /// XCR0.
    pub xcr0: u64,
    /// IA32_XSS.
    pub xss: u64,
}

impl Live {
    /// The state of a vCPU after reset.
    pub fn at_reset(apic_id: u32) -> Self {
        Self { apic_id, osxsave: false, xcr0: xsave::X87, xss: 0 }
    }
}

/// One row of a [`CpuidTable`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// EAX on input.
    pub leaf: u32,
    /// ECX on input, or `None` for a leaf that ignores it.
    pub subleaf: Option<u32>,
    /// The output.
    pub registers: Registers,
}

/// A leaf was given twice, with different values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("leaf {leaf:#x}.{subleaf} is given twice, with different values")]
pub struct DuplicateLeaf {
    leaf: u32,
    subleaf: u32,
}

/// The CPUID leaves of one processor. Every vCPU of a guest shares one table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CpuidTable {
    leaves: BTreeMap<(u32, u32), Registers>,
    /// The registers that keep their stored value whatever the vCPU's state.
    pinned: BTreeSet<Location>,
}

impl CpuidTable {
    /// Adds a leaf, unless the table holds other values for it already.
    pub fn insert(
        &mut self,
        leaf: u32,
        subleaf: u32,
        registers: Registers,
    ) -> Result<(), DuplicateLeaf> {
        if *self.leaves.entry(key(leaf, subleaf)).or_insert(registers) == registers {
            Ok(())
        } else {
            Err(DuplicateLeaf { leaf, subleaf })
        }
    }

    /// Fixes one register as [`CpuModel::with_overrides`](crate::CpuModel::with_overrides) does,
    /// for a table that is rebuilt from its leaves. No rule is checked.
    pub fn apply(&mut self, change: Override) {
        self.pin(change.at, change.value);
    }

    /// A leaf as it is stored, without the fields that follow a vCPU's state.
    pub fn get(&self, leaf: u32, subleaf: u32) -> Option<Registers> {
        self.leaves.get(&key(leaf, subleaf)).copied()
    }

    /// What CPUID returns on a vCPU in the state `live`.
    pub fn query(&self, leaf: u32, subleaf: u32, live: &Live) -> Registers {
        let leaf = match self.is_in_range(leaf) {
            true => leaf,
            false if self.is_amd() => return Registers::default(),
            // Intel processors answer for the highest basic leaf.
            false => self.stored(leaf::VENDOR, 0).eax,
        };
        self.with_live_fields(leaf, subleaf, live)
    }

    /// Every leaf in ascending order, as a vCPU in the state `live` sees it.
    pub fn entries(&self, live: &Live) -> impl Iterator<Item = Entry> {
        self.leaves.keys().filter(|(leaf, _)| self.is_in_range(*leaf)).map(
            move |&(leaf, subleaf)| Entry {
                leaf,
                subleaf: leaf::has_subleaves(leaf).then_some(subleaf),
                registers: self.with_live_fields(leaf, subleaf, live),
            },
        )
    }

    /// Whether there is KVM's paravirtual clock.
    pub fn has_kvm_clock(&self) -> bool {
        self.stored(leaf::HYPERVISOR_FEATURES, 0).eax & leaf::KVM_CLOCK == leaf::KVM_CLOCK
    }

    /// Whether the APIC timer has its TSC-deadline mode.
    pub fn has_tsc_deadline(&self) -> bool {
        self.stored(leaf::FEATURES, 0).ecx & leaf::TSC_DEADLINE != 0
    }

    /// The bits that XSETBV may set in XCR0.
    pub fn supported_xcr0(&self) -> u64 {
        let main = self.stored(leaf::XSAVE, 0);
        u64::from(main.edx) << 32 | u64::from(main.eax)
    }

    /// Where the standard format has the AVX-512 state, if XCR0 can enable that and it fits in an area.
    pub fn avx512_layout(&self) -> Option<xsave::Avx512Layout> {
        let layout =
            xsave::Avx512Layout([5, 6, 7].map(|n| self.stored(leaf::XSAVE, n).ebx as usize));
        let fits = layout.0.iter().all(|offset| offset + 1024 <= xsave::MAX_AREA_SIZE);
        (self.supported_xcr0() & xsave::AVX512 == xsave::AVX512 && fits).then_some(layout)
    }

    /// A leaf as it is stored. One that is absent reads as zero.
    pub(crate) fn stored(&self, leaf: u32, subleaf: u32) -> Registers {
        self.get(leaf, subleaf).unwrap_or_default()
    }

    /// A leaf to edit, which is added if it is absent.
    pub(crate) fn edit(&mut self, leaf: u32, subleaf: u32) -> &mut Registers {
        self.leaves.entry(key(leaf, subleaf)).or_default()
    }

    /// Fixes a register's value, and makes its leaf answer even if it is out of range.
    pub(crate) fn pin(&mut self, at: Location, value: u32) {
        self.edit(at.leaf, at.subleaf)[at.register] = value;
        self.pinned.insert(at);
    }

    /// The size of a compacted XSAVE area that holds `components`, by this table's own leaves.
    fn compacted_size(&self, components: u64) -> u64 {
        self.extended_components(components).fold(xsave::HEADER.end as u64, |offset, component| {
            let alignment =
                if component.ecx & leaf::ALIGNED_COMPONENT != 0 { xsave::ALIGNMENT } else { 1 };
            offset.next_multiple_of(alignment) + u64::from(component.eax)
        })
    }

    /// The size of a standard XSAVE area that holds `components`, by this table's own leaves.
    fn standard_size(&self, components: u64) -> u64 {
        self.extended_components(components)
            .map(|component| u64::from(component.ebx) + u64::from(component.eax))
            .fold(xsave::HEADER.end as u64, u64::max)
    }

    fn extended_components(&self, components: u64) -> impl Iterator<Item = Registers> {
        leaf::COMPONENTS
            .filter(move |index| components >> index & 1 != 0)
            .map(|index| self.stored(leaf::XSAVE, index))
    }

    fn is_in_range(&self, leaf: u32) -> bool {
        let first = leaf & 0xC000_0000;
        self.get(first, 0).is_some_and(|range| leaf <= range.eax)
            || self.pinned.iter().any(|at| at.leaf == leaf)
    }

    fn with_live_fields(&self, leaf: u32, subleaf: u32, live: &Live) -> Registers {
        let saturate = |size: u64| u32::try_from(size).unwrap_or(u32::MAX);
        let mut registers = self.stored(leaf, subleaf);
        match (leaf, subleaf) {
            (leaf::FEATURES, _) => {
                registers.ebx = registers.ebx & 0x00FF_FFFF | live.apic_id << 24;
                registers.ecx &= !leaf::OSXSAVE;
                registers.ecx |= if live.osxsave { leaf::OSXSAVE } else { 0 };
            }
            (leaf::TOPOLOGY, _) => {
                registers.ecx |= subleaf & 0xFF;
                registers.edx = live.apic_id;
            }
            (leaf::XSAVE, 0) if registers.eax != 0 => {
                registers.ebx = saturate(self.standard_size(live.xcr0));
            }
            (leaf::XSAVE, 1) if registers.eax != 0 => {
                registers.ebx = saturate(self.compacted_size(live.xcr0 | live.xss));
            }
            _ => {}
        }
        for at in self.pinned.iter().filter(|at| (at.leaf, at.subleaf) == key(leaf, subleaf)) {
            registers[at.register] = self.stored(leaf, subleaf)[at.register];
        }
        registers
    }
}

fn key(leaf: u32, subleaf: u32) -> (u32, u32) {
    (leaf, if leaf::has_subleaves(leaf) { subleaf } else { 0 })
}
