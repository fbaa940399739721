//! What is known of one processor's CPUID, which may be less than all of it.

use std::collections::BTreeMap;
use std::fmt;

use crate::{CpuidTable, Live, Register, Registers, leaf};

pub const HIGHEST_LEAF: Location = Location::new(leaf::VENDOR, 0, Register::Eax);

/// The leaves that the rules read, each with its number of subleaves.
const JUDGED_LEAVES: [(u32, u32); 7] = [
    (leaf::VENDOR, 1),
    (leaf::FEATURES, 1),
    (leaf::EXTENDED_FEATURES, 1),
    (leaf::PERFMON, 1),
    (leaf::XSAVE, leaf::COMPONENTS.end),
    (leaf::ARCH_LBR, 1),
    (leaf::TILES, 4),
];

/// Each leaf and subleaf that the rules read, ascending.
pub fn judged_subleaves() -> impl Iterator<Item = (u32, u32)> {
    JUDGED_LEAVES.into_iter().flat_map(|(leaf, count)| (0..count).map(move |index| (leaf, index)))
}

/// What Linux's XSAVE set-up said of a processor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Complaint {
    /// A component lies below the one before it.
    Order,
    /// A component's size is not that of Linux's structure.
    Structure { index: u32, size: u32 },
    /// A message that names no register.
    Other,
    /// The size of the area as Linux added it up, and as CPUID gave it.
    Total { sum: u32, claimed: u32 },
    /// The wording of older kernels for every fault but a structure's size.
    Unnumbered,
}

impl Complaint {
    /// Whether one boot can make this complaint after `earlier`.
    pub fn can_follow(&self, earlier: &Self) -> bool {
        let rank = |complaint: &Self| match *complaint {
            Self::Order => 0,
            Self::Structure { index, .. } => index,
            Self::Other => u32::MAX - 1,
            Self::Total { .. } | Self::Unnumbered => u32::MAX,
        };
        rank(self) > rank(earlier)
    }
}

/// One register of one leaf. It prints as `0xd.15:eax`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Location {
    /// EAX on input.
    pub leaf: u32,
    /// ECX on input.
    pub subleaf: u32,
    /// The output register.
    pub register: Register,
}

impl Location {
    pub(crate) const fn new(leaf: u32, subleaf: u32, register: Register) -> Self {
        Self { leaf, subleaf, register }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}.{}:{}", self.leaf, self.subleaf, self.register)
    }
}

/// Some of the bits of a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Bits {
    pub value: u32,
    pub known: u32,
}

/// One processor's CPUID at one moment, as the rules see it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Processor {
    pub(crate) registers: BTreeMap<Location, Bits>,
    /// Whether a leaf that is not listed reads as zero. Otherwise it is unknown.
    pub(crate) complete: bool,
    /// Whether XCR0 and IA32_XSS are as Linux has them when it checks the size of the XSAVE area.
    pub(crate) is_at_linux_check: bool,
    /// Whether the sizes that follow XCR0 and IA32_XSS are left for a hypervisor to work out.
    pub(crate) omits_live_sizes: bool,
    /// The subleaf of leaf 0xD that the dump's tool failed to record.
    pub(crate) lost_subleaf: Option<u32>,
    pub(crate) complaints: Vec<Complaint>,
}

impl Processor {
    /// A vCPU with this table at the moment when Linux checks its XSAVE size: the components that
    /// it keeps for a task are enabled, and the LBRs are not.
    pub fn from_table(table: &CpuidTable) -> Self {
        let at_reset = Live { osxsave: true, ..Live::at_reset(0) };
        let xcr0 = at_reset.xcr0 | xsave::SSE;
        let (user, xss) = Self::in_state(table, &at_reset).components_that_linux_enables();
        let live = Live { xcr0: xcr0 | user, xss, ..at_reset };
        Self { is_at_linux_check: true, ..Self::in_state(table, &live) }
    }

    fn in_state(table: &CpuidTable, live: &Live) -> Self {
        let mut processor = Self { complete: true, ..Self::default() };
        for entry in table.entries(live) {
            processor.set_leaf(entry.leaf, entry.subleaf.unwrap_or(0), entry.registers);
        }
        processor
    }

    /// The processor that runs the calling thread. Pin the thread first.
    #[cfg(target_arch = "x86_64")]
    pub fn host() -> Self {
        let mut processor = Self { complete: true, ..Self::default() };
        for (leaf, subleaf) in judged_subleaves() {
            processor.set_leaf(leaf, subleaf, crate::features::host_cpuid(leaf, subleaf));
        }
        processor
    }

    pub(crate) fn set_leaf(&mut self, leaf: u32, subleaf: u32, registers: Registers) {
        for register in Register::ALL {
            let bits = Bits { value: registers[register], known: u32::MAX };
            self.set_bits(Location::new(leaf, subleaf, register), bits);
        }
    }

    /// Keeps only what a rule reads, so that like processors compare equal despite their APIC IDs.
    pub(crate) fn set_bits(&mut self, at: Location, bits: Bits) {
        let is_judged =
            JUDGED_LEAVES.iter().any(|&(leaf, count)| leaf == at.leaf && at.subleaf < count);
        if is_judged && at != Location::new(leaf::FEATURES, 0, Register::Ebx) {
            self.registers.insert(at, bits);
        }
    }

    /// The bits of a register that `mask` selects, in place, or where they are missing.
    ///
    /// A basic leaf beyond the highest reads as zero: whatever it returns means nothing.
    pub(crate) fn bits(&self, at: Location, mask: u32) -> Result<u32, Location> {
        let is_basic = (1..leaf::HYPERVISOR).contains(&at.leaf);
        if is_basic && self.register(HIGHEST_LEAF).is_ok_and(|highest| at.leaf > highest) {
            return Ok(0);
        }
        match self.registers.get(&at) {
            Some(bits) if bits.known & mask == mask => Ok(bits.value & mask),
            None if self.complete => Ok(0),
            _ => Err(at),
        }
    }

    pub(crate) fn register(&self, at: Location) -> Result<u32, Location> {
        self.bits(at, u32::MAX)
    }

    pub(crate) fn flag(&self, at: Location, mask: u32) -> Result<bool, Location> {
        Ok(self.bits(at, mask)? != 0)
    }
}
