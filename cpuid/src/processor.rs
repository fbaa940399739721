//! What is known of one processor's CPUID, which may be less than all of it.

use std::collections::BTreeMap;
use std::fmt;

use crate::{CpuidTable, Live, Register, Registers, leaf};

const JUDGED_LEAVES: [u32; 6] = [
    leaf::VENDOR,
    leaf::FEATURES,
    leaf::EXTENDED_FEATURES,
    leaf::PERFMON,
    leaf::XSAVE,
    leaf::ARCH_LBR,
];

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
    /// XCR0 | IA32_XSS at that moment, if known.
    pub(crate) enabled_components: Option<u64>,
    /// The compacted size as Linux added it up, and as CPUID gave it to Linux, if Linux complained.
    pub(crate) linux_sizes: Option<(u32, u32)>,
}

impl Processor {
    /// A vCPU with this table at the moment when Linux checks its XSAVE size: every user component
    /// is enabled, and the LBRs are not.
    pub fn from_table(table: &CpuidTable) -> Self {
        let live = Live { osxsave: true, xcr0: table.supported_xcr0(), ..Live::at_reset(0) };
        let mut processor =
            Self { complete: true, enabled_components: Some(live.xcr0), ..Self::default() };
        for entry in table.entries(&live) {
            processor.set_leaf(entry.leaf, entry.subleaf.unwrap_or(0), entry.registers);
        }
        processor
    }

    /// The processor that runs the calling thread. Pin the thread first.
    #[cfg(target_arch = "x86_64")]
    pub fn host() -> Self {
        let mut processor = Self { complete: true, ..Self::default() };
        let components = (1..63).map(|subleaf| (leaf::XSAVE, subleaf));
        for (leaf, subleaf) in JUDGED_LEAVES.map(|leaf| (leaf, 0)).into_iter().chain(components) {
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
        if JUDGED_LEAVES.contains(&at.leaf) && at != Location::new(leaf::FEATURES, 0, Register::Ebx)
        {
            self.registers.insert(at, bits);
        }
    }

    /// The bits of a register that `mask` selects, in place, or where they are missing.
    ///
    /// A basic leaf beyond the highest reads as zero: whatever it returns means nothing.
    pub(crate) fn bits(&self, at: Location, mask: u32) -> Result<u32, Location> {
        let is_basic = (1..leaf::HYPERVISOR).contains(&at.leaf);
        let highest = Location::new(leaf::VENDOR, 0, Register::Eax);
        if is_basic && self.register(highest).is_ok_and(|highest| at.leaf > highest) {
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
