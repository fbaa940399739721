//! The kernel loaders: bzImage with its decompressors, ELF and Multiboot.

#![no_main]

use perfvisor::fuzz::{kernel, kernel_seeds};
use perfvisor_fuzz::target;

target!(kernel_seeds(&bzimage::fuzz_seeds()), kernel);
