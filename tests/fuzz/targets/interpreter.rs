//! Any bytes as guest code, in every mode, on the interpreter.

#![no_main]
#![allow(unused, reason = "the harness lies among tests")]

extern crate engine as perfvisor_engine;

#[path = "../../../executors/engine/tests/engine/random_bytes.rs"]
mod random_bytes;
#[path = "../../../executors/engine/tests/engine/support/mod.rs"]
mod support;

use perfvisor_fuzz::{random_seeds, target};

const TRANSLATION: engine::Translation = engine::Translation::Off;

target!(random_seeds(4096), random_bytes::fuzz);
