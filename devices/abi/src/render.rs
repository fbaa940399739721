//! Renders the definitions as a C header.

use crate::SECTIONS;
use crate::define::{Constant, Field, Section, Shape, Structure};

const HEADER_START: &str = "\
/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Generated from Perfvisor's abi crate, for the driver and for programs that call it. */
#ifndef PERFVISOR_ABI_H
#define PERFVISOR_ABI_H

#include <linux/types.h>
";

/// The text of `perfvisor_abi.h`.
pub fn c_header() -> String {
    let mut text = String::from(HEADER_START);
    for section in SECTIONS {
        text += "\n";
        for constant in section.constants {
            text += &c_constant(section, constant);
        }
        for structure in section.structures {
            text += &c_structure(section, structure);
        }
    }
    text + "\n#endif\n"
}

fn c_constant(section: &Section, Constant { name, doc, value }: &Constant) -> String {
    let suffix = if u32::try_from(*value).is_ok() { "U" } else { "ULL" };
    let prefix = section.name.to_uppercase();
    format!("/*{doc} */\n#define PV_{prefix}_{name} {}{suffix}\n", number(*value))
}

fn c_structure(section: &Section, Structure { name, doc, size, fields }: &Structure) -> String {
    let name = c_structure_name(section.name, name);
    let field = |Field { name, doc, shape }: &Field| {
        format!("\t/*{doc} */\n\t{};\n", c_declaration(shape, name))
    };
    let fields: String = fields.iter().map(field).collect();
    format!(
        "\n/*{doc} */\n{name} {{\n{fields}}};\n\
         _Static_assert(sizeof({name}) == {size}, \"the layout differs from the device's\");\n"
    )
}

fn c_declaration(shape: &Shape, declarator: &str) -> String {
    match shape {
        Shape::Integer(integer) => format!("__{integer} {declarator}"),
        Shape::Structure { section, name } => {
            format!("{} {declarator}", c_structure_name(section, name))
        }
        Shape::Array(element, length) => c_declaration(element, &format!("{declarator}[{length}]")),
    }
}

fn c_structure_name(section: &str, name: &str) -> String {
    let mut text = format!("struct pv_{section}");
    for letter in name.chars() {
        text.extend(letter.is_ascii_uppercase().then_some('_'));
        text.push(letter.to_ascii_lowercase());
    }
    text
}

/// Sizes and counts read best in decimal; IDs, masks and request numbers in hexadecimal.
fn number(value: u64) -> String {
    if value <= 4096 { value.to_string() } else { format!("{value:#x}") }
}

#[cfg(test)]
mod tests {
    use std::{env, fs};

    #[test]
    fn the_header_in_the_repository_is_current() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/perfvisor_abi.h");
        if env::var_os("PERFVISOR_BLESS").is_some() {
            fs::write(path, super::c_header()).unwrap();
        }
        assert!(
            fs::read_to_string(path).unwrap() == super::c_header(),
            "the header is stale; run `PERFVISOR_BLESS=1 cargo test -p perfvisor-abi`"
        );
    }
}
