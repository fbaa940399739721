//! The sampler and perfmon, through the command transport.

#![no_main]

use devices::fuzz::{perfmon, sampler};
use perfvisor_fuzz::{one_of, random_seeds, target};

fn fuzz(input: &[u8]) {
    one_of(input, &[|input| _ = sampler(input), |input| _ = perfmon(input)]);
}

target!(random_seeds(2048), fuzz);
