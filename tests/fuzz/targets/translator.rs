//! Any bytes as translated guest code, and programs in lockstep with the interpreter.

#![no_main]
#![allow(unused, reason = "the harnesses lie among tests")]

extern crate engine as perfvisor_engine;

#[path = "../../../executors/engine/tests/translated/lockstep.rs"]
mod lockstep;
#[path = "../../../executors/engine/tests/engine/random_bytes.rs"]
mod random_bytes;
#[path = "../../../executors/engine/tests/engine/support/mod.rs"]
mod support;

use perfvisor_fuzz::{one_of, random_seeds, target};

const TRANSLATION: engine::Translation = engine::Translation::Always;

fn fuzz(input: &[u8]) {
    one_of(input, &[|input| _ = random_bytes::fuzz(input), |input| _ = lockstep::fuzz(input)]);
}

target!(random_seeds(4096), fuzz);
