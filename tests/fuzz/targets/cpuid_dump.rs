//! The readers of CPUID dumps, and the rules that judge what they read.

#![no_main]
#![allow(unused, reason = "the harness lies among tests")]

extern crate cpuid as perfvisor_cpuid;

#[path = "../../../cpuid/tests/dumps.rs"]
mod dumps;

use perfvisor_fuzz::target;

target!(dumps::samples().map(String::into_bytes), dumps::fuzz);
