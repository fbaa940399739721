//! The GPU's commands, its profilers, its code objects and its saved state.

#![no_main]
#![allow(unused, reason = "the harnesses lie among tests")]

extern crate gpu_device as perfvisor_gpu_device;

#[path = "../../../devices/gpu/device/tests/device/random.rs"]
mod random;
#[path = "../../../devices/gpu/device/tests/device/snapshots.rs"]
mod snapshots;
#[path = "../../../devices/gpu/device/tests/device/support.rs"]
mod support;

use perfvisor_fuzz::{one_of, random_seeds, target};

fn fuzz(input: &[u8]) {
    one_of(
        input,
        &[
            |it| _ = random::fuzz_commands(it),
            |it| _ = random::fuzz_code_object(it),
            |it| _ = snapshots::fuzz(it),
        ],
    );
}

target!(random_seeds(2048), fuzz);
