//! Firecracker's CPU templates and fingerprints. A template names only the bits that it changes.

use serde_json::Value;

use super::json::field;
use crate::overrides::number;
use crate::processor::Bits;
use crate::{Location, Processor, Register};

pub const KEY: &str = "\"cpuid_modifiers\"";

/// The guest's processor, if `document` is a template or a fingerprint.
pub fn read(document: &Value) -> Option<Result<Processor, String>> {
    // A fingerprint lists the guest's whole table.
    let fingerprint = document.get("guest_cpu_config");
    let leaves = fingerprint.unwrap_or(document).get("cpuid_modifiers")?;
    Some(processor(leaves, fingerprint.is_some()))
}

fn processor(leaves: &Value, complete: bool) -> Result<Processor, String> {
    let leaves = leaves.as_array().ok_or("cpuid_modifiers is not a list")?;
    let mut processor =
        Processor { complete: complete && !leaves.is_empty(), ..Processor::default() };
    for entry in leaves {
        let (leaf, subleaf) = (field(entry, "leaf", number)?, field(entry, "subleaf", number)?);
        for modifier in entry["modifiers"].as_array().ok_or("a leaf has no list of modifiers")? {
            let register = field(modifier, "register", Register::named)?;
            processor.set_bits(
                Location::new(leaf, subleaf, register),
                field(modifier, "bitmap", bitmap)?,
            );
        }
    }
    Ok(processor)
}

/// Up to 32 digits, each `0`, `1` or `x` for a bit that is left as the host has it.
fn bitmap(text: &str) -> Option<Bits> {
    let text = text.trim().to_ascii_lowercase();
    let digits = text.strip_prefix("0b").unwrap_or(&text).bytes().filter(|&digit| digit != b'_');
    let mut bits = Bits { value: 0, known: 0 };
    for (position, digit) in (0..).zip(digits.rev()) {
        let mask = 1u32.checked_shl(position)?;
        match digit {
            b'0' => bits.known |= mask,
            b'1' => (bits.known, bits.value) = (bits.known | mask, bits.value | mask),
            b'x' => {}
            _ => return None,
        }
    }
    Some(bits)
}
