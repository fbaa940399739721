//! A register that the user sets by hand.

use std::fmt;
use std::str::FromStr;

use crate::{Location, Register, leaf};

/// A fixed value for one register of one leaf.
///
/// It parses from, and prints as, `LEAF.SUB:REG=VALUE`, such as `0xd.15:eax=0x328`. A number is
/// hexadecimal after `0x`, and otherwise decimal. `.SUB` may be left out for subleaf 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Override {
    pub(crate) at: Location,
    pub(crate) value: u32,
}

impl Override {
    /// Sets the register `at` to `value`. Fails for a subleaf of a leaf that has none.
    pub fn new(at: Location, value: u32) -> Result<Self, ParseOverrideError> {
        if at.subleaf != 0 && !leaf::has_subleaves(at.leaf) {
            return Err(ParseOverrideError::NoSubleaves(at.leaf));
        }
        Ok(Self { at, value })
    }

    /// The register that it sets.
    pub fn location(&self) -> Location {
        self.at
    }

    /// What it sets the register to.
    pub fn value(&self) -> u32 {
        self.value
    }

    /// Whether the register follows XCR0 or IA32_XSS. KVM rewrites those, whatever it is given.
    pub fn is_xsave_size(&self) -> bool {
        matches!(self.at, Location { leaf: leaf::XSAVE, subleaf: 0 | 1, register: Register::Ebx })
    }
}

/// Why a string is not an [`Override`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ParseOverrideError {
    /// The parts are not there.
    #[error("write LEAF.SUB:REG=VALUE, such as 0xd.15:eax=808")]
    Shape,
    /// A part is no number.
    #[error("{0:?} is not a 32-bit number; write hexadecimal after 0x, or decimal")]
    Number(String),
    /// The register does not exist.
    #[error("{0:?} is not a register; use eax, ebx, ecx or edx")]
    Register(String),
    /// A subleaf was given for a leaf that ignores ECX.
    #[error("leaf {0:#x} has no subleaves; write {0:#x}.0")]
    NoSubleaves(u32),
}

impl FromStr for Override {
    type Err = ParseOverrideError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (place, rest) = text.split_once(':').ok_or(ParseOverrideError::Shape)?;
        let (name, value) = rest.split_once('=').ok_or(ParseOverrideError::Shape)?;
        let (leaf, subleaf) = place.split_once('.').unwrap_or((place, "0"));
        let number = |text| number(text).ok_or_else(|| ParseOverrideError::Number(text.to_owned()));
        let (leaf, subleaf, value) = (number(leaf)?, number(subleaf)?, number(value)?);
        let register =
            Register::named(name).ok_or_else(|| ParseOverrideError::Register(name.to_owned()))?;
        Self::new(Location::new(leaf, subleaf, register), value)
    }
}

impl fmt::Display for Override {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={:#x}", self.at, self.value)
    }
}

/// Reads a number in decimal, or in another base after `0x` or `0b`.
pub(crate) fn number(text: &str) -> Option<u32> {
    let text = text.trim();
    match text.split_at_checked(2) {
        Some(("0x" | "0X", digits)) => u32::from_str_radix(digits, 16).ok(),
        Some(("0b", digits)) => u32::from_str_radix(digits, 2).ok(),
        _ => text.parse().ok(),
    }
}
