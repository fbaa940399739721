//! The vPMU's MSRs, and those that only hold a value.

#![no_main]

use perfvisor_fuzz::{msr, one_of, random_seeds, target};

fn fuzz(input: &[u8]) {
    let pmu = |input: &[u8]| _ = msr::fuzz(input);
    one_of(input, &[pmu, pmu, pmu, |input| _ = perfvisor::fuzz::plain_msrs(input)]);
}

target!(random_seeds(2048), fuzz);
