//! The profiler's readers of `.eh_frame` and DWARF.

#![no_main]

use perfvisor_fuzz::target;
use profile::fuzz::{call_frames, dwarf, elf_seeds};

fn fuzz(input: &[u8]) {
    call_frames(input);
    dwarf(input);
}

target!(elf_seeds(), fuzz);
