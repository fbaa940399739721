//! Turns Rust and C++ symbols into the names that their authors wrote.

use std::fmt::{self, Write};

/// A short C++ symbol can stand for a name of any length, so output stops here.
pub const LONGEST_NAME: usize = 2048;

struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let fitting = text.floor_char_boundary(LONGEST_NAME - self.0.len());
        self.0.push_str(&text[..fitting]);
        if fitting == text.len() { Ok(()) } else { Err(fmt::Error) }
    }
}

pub fn demangle(symbol: &str) -> String {
    let symbol = &symbol[..symbol.floor_char_boundary(LONGEST_NAME)];
    let mut name = Bounded(String::new());
    let result = if let Ok(rust) = rustc_demangle::try_demangle(symbol) {
        write!(name, "{rust:#}")
    } else if symbol.starts_with("_Z")
        && let Ok(cpp) = cpp_demangle::Symbol::new(symbol)
    {
        let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
        cpp.structured_demangle(&mut name, &options)
    } else {
        Err(fmt::Error)
    };
    if result.is_ok() && !name.0.is_empty() { name.0 } else { symbol.into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rust_and_cpp_are_demangled_and_c_is_not() {
        assert_eq!(demangle("_ZN4core3fmt5write17h0123456789abcdefE"), "core::fmt::write");
        assert_eq!(demangle("_ZN3Map4findIiEEvT_"), "Map::find<int>");
        assert_eq!(demangle("i"), "i");
        assert_eq!(demangle(&"é".repeat(LONGEST_NAME)).len(), LONGEST_NAME);
    }
}
