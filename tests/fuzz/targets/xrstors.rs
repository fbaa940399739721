//! XRSTORS and XRSTOR on damaged images.

#![no_main]

use perfvisor_fuzz::{random_seeds, target, xrstors};

target!(random_seeds(512), xrstors::fuzz);
