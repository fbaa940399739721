//! The file server, on a made-up host tree in a temporary folder.

#![no_main]

use perfvisor_fuzz::{random_seeds, target};

target!(random_seeds(4096), devices::fuzz::file_system);
