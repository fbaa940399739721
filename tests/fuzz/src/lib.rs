//! What the fuzz targets share, and the harnesses that span several crates.
//!
//! The other harnesses lie among the tests of what they fuzz. See `docs/contributing/testing.md`.

#![forbid(unsafe_code)]

pub mod msr;
pub mod xrstors;

use std::path::Path;
use std::{env, fs};

/// Defines a target from its seeds and a harness.
#[macro_export]
macro_rules! target {
    ($seeds:expr, $harness:expr $(,)?) => {
        libfuzzer_sys::fuzz_target!(init: $crate::write_seeds(|| $seeds), |input: &[u8]| {
            $harness(input);
        });
    };
}

/// Puts the seeds in the folder that `PERFVISOR_FUZZ_CORPUS` names, before libFuzzer reads it.
pub fn write_seeds<I: IntoIterator<Item = Vec<u8>>>(seeds: impl FnOnce() -> I) {
    let Some(corpus) = env::var_os("PERFVISOR_FUZZ_CORPUS") else { return };
    for (index, seed) in seeds().into_iter().enumerate() {
        let path = Path::new(&corpus).join(format!("seed-{index}"));
        fs::write(&path, seed).unwrap_or_else(|error| panic!("cannot write {path:?}: {error}"));
    }
}

/// Seeds for a harness that draws choices: short ones that run fast, and a few that run long.
pub fn random_seeds(longest: usize) -> impl Iterator<Item = Vec<u8>> {
    choices::inputs(64, longest).enumerate().map(move |(index, mut input)| {
        input.truncate(longest >> (index / 16));
        input
    })
}

/// Lets several harnesses share a target. The first byte picks one, which gets the rest.
pub fn one_of(input: &[u8], harnesses: &[fn(&[u8])]) {
    if let Some((&first, rest)) = input.split_first() {
        harnesses[usize::from(first) % harnesses.len()](rest);
    }
}
