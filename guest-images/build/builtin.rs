//! Builds the built-in guest: a freestanding Multiboot kernel.

use super::program;

pub fn build() {
    let script = format!("-Clink-arg=-T{}", program::source("builtin/link.ld").display());
    program::compile(
        "builtin",
        &[
            "-Clto",
            "-Cno-redzone",
            "-Crelocation-model=static",
            "-Crelro-level=off",
            "-Clink-arg=-nostdlib",
            "-Clink-arg=-static",
            "-Clink-arg=-Wl,--build-id=none",
            &script,
        ],
    );
}
