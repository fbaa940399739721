//! The files that other tools read.

mod folded;
pub mod perf_data;
pub mod perf_file;
pub mod perf_samples;
pub mod pprof;

use std::fmt::Write;

/// The stack that holds the weight of the samples for which a profile had no room.
const LOST: &str = "[lost]";

/// Writes control characters, and those that `is_special` picks, as `\x0a` and the like.
fn escape(text: &str, is_special: impl Fn(char) -> bool) -> String {
    let mut escaped = String::new();
    for c in text.chars() {
        // XML has no way to write the last two.
        let is_plain = !(c.is_control() || is_special(c) || matches!(c, '\u{FFFE}' | '\u{FFFF}'));
        let _ = match u32::from(c) {
            _ if is_plain => escaped.write_char(c),
            code @ ..0x80 => write!(escaped, "\\x{code:02x}"),
            code => write!(escaped, "\\u{code:04x}"),
        };
    }
    escaped
}
