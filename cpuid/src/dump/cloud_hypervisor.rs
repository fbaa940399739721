//! Cloud Hypervisor's CPU profiles. A register becomes `host & mask | replacements`, by the first
//! adjustment that names it. One that none names becomes zero.

use serde_json::Value;

use super::json::field;
use crate::overrides::number;
use crate::processor::{Bits, judged_subleaves};
use crate::{Location, Processor, Register};

pub const KEY: &str = "\"adjustments\"";

/// The guest's processor, if `document` is a profile.
pub fn read(document: &Value) -> Option<Result<Processor, String>> {
    document.get("adjustments").map(processor)
}

fn processor(adjustments: &Value) -> Result<Processor, String> {
    let adjustments = adjustments.as_array().filter(|list| !list.is_empty());
    let mut processor =
        Processor { complete: true, omits_live_sizes: true, ..Processor::default() };
    for adjustment in adjustments.ok_or("it lists no adjustments")?.iter().rev() {
        let (place, change) = (&adjustment[0], &adjustment[1]);
        let leaf = integer(place, "leaf")?;
        let range = &place["sub_leaf"];
        let subleaves = integer(range, "start")?..=integer(range, "end")?;
        let register = field(place, "register", Register::named)?;
        let value = integer(change, "replacements")?;
        let bits = Bits { value, known: !integer(change, "mask")? | value };
        for (_, subleaf) in judged_subleaves().filter(|k| k.0 == leaf && subleaves.contains(&k.1)) {
            processor.set_bits(Location::new(leaf, subleaf, register), bits);
        }
    }
    Ok(processor)
}

/// Versions differ in which numbers they write as hexadecimal strings.
fn integer(object: &Value, name: &str) -> Result<u32, String> {
    match object[name].as_u64() {
        Some(value) => u32::try_from(value).map_err(|_| format!("{name} cannot be {value}")),
        None => field(object, name, number),
    }
}
