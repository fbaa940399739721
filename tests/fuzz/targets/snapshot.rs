//! The snapshot reader, and the restoring of a whole machine, which then runs in the engine.

#![no_main]

use perfvisor_fuzz::{random_seeds, target};

target!(random_seeds(256), perfvisor::fuzz::snapshot);
