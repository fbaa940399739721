//! Builds lbr-check, for `check-kernel`: a freestanding Linux program, so that it needs next to
//! nothing from the kernel under test.

use super::program;

pub fn build() {
    program::compile(
        "lbr-check",
        &[
            "-Clto",
            "-Crelocation-model=static",
            "-Cstrip=symbols",
            "-Clink-arg=-nostdlib",
            "-Clink-arg=-static",
        ],
    );
}
