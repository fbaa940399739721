//! Snapshots from earlier releases, which must open for ever. Never regenerate one: add another.

use std::fs;

use perfvisor_tests::{Scratch, fixture};

use crate::support::assert_kept;

/// Each line of the listing is an offset and the bytes there. What it leaves out is zeros.
fn unpack(listing: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    for line in listing.lines().filter(|line| !line.starts_with('#')) {
        let (offset, digits) = line.split_once(": ").unwrap();
        bytes.resize(usize::from_str_radix(offset, 16).unwrap(), 0);
        let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
        bytes.extend((0..digits.len()).step_by(2).map(byte));
    }
    bytes
}

#[test]
fn a_snapshot_of_version_1_still_runs() {
    let scratch = Scratch::new();
    scratch.write("old", unpack(&fs::read_to_string(fixture("snapshot-v1.hex")).unwrap()));
    assert_kept(&scratch, "old --accel soft");
}
