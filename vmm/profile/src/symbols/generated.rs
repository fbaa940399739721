//! Names for the code that a JIT compiler has made, from its `perf-PID.map`.
//!
//! The guest writes the file, so it may be a link, a FIFO or endless.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::fd::OwnedFd;

use rustc_hash::FxHashMap;
use rustix::fs::{Mode, OFlags};

use super::demangle::LONGEST_NAME;

const LARGEST_MAP: u64 = 256 << 20;
const LONGEST_LINE: u64 = 64 << 10;
/// How often one file may give an address a name. Its lines can all cover every address.
const MOST_NAMINGS: usize = 1 << 20;

pub fn names(folder: &OwnedFd, pid: u32, addresses: &[u64]) -> Option<FxHashMap<u64, String>> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = rustix::fs::openat(folder, format!("perf-{pid}.map"), flags, Mode::empty()).ok()?;
    let file = File::from(file);
    file.metadata().ok()?.is_file().then(|| read(BufReader::new(file.take(LARGEST_MAP)), addresses))
}

/// Each line is a start and a size in hexadecimal, and a name. Where code has been replaced, the last wins.
fn read(mut map: impl BufRead, addresses: &[u64]) -> FxHashMap<u64, String> {
    let addresses = BTreeSet::from_iter(addresses.iter().copied());
    let (mut names, mut namings, mut line) = (FxHashMap::default(), 0..MOST_NAMINGS, Vec::new());
    while (&mut map).take(LONGEST_LINE).read_until(b'\n', &mut line).is_ok_and(|size| size != 0) {
        if let Some((start, end, name)) = parse(&String::from_utf8_lossy(&line)) {
            let name = &name[..name.floor_char_boundary(LONGEST_NAME)];
            names.extend(
                addresses.range(start..end).zip(&mut namings).map(|(&at, _)| (at, name.into())),
            );
        }
        line.clear();
        if namings.is_empty() {
            break;
        }
    }
    names
}

fn parse(line: &str) -> Option<(u64, u64, &str)> {
    let mut rest = line.trim_start_matches('\u{FEFF}').trim();
    let mut number = || {
        let (word, after) = rest.split_once([' ', '\t'])?;
        rest = after.trim_start();
        u64::from_str_radix(word.trim_start_matches("0x"), 16).ok()
    };
    let (start, size) = (number()?, number()?);
    Some((start, start.checked_add(size)?, rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_line_for_an_address_names_it() {
        let map = "1000 20 old\nnonsense\n0x1010 0x8 JS:*new f.js:1\r\nffffffffffffffff 2 wraps\n2000 1 cut";
        let names = read(map.as_bytes(), &[0xFFF, 0x100F, 0x1010, 0x1020, 0x2000, u64::MAX]);
        let expected = [(0x100F, "old"), (0x1010, "JS:*new f.js:1"), (0x2000, "cut")];
        assert_eq!(names, expected.into_iter().map(|(at, name)| (at, name.into())).collect());
    }

    #[test]
    fn a_link_or_a_fifo_is_not_read() {
        let scratch = tempfile::tempdir().unwrap();
        std::fs::write(scratch.path().join("perf-1.map"), "0 9 real\n").unwrap();
        let folder = OwnedFd::from(File::open(scratch.path()).unwrap());
        rustix::fs::symlinkat("perf-1.map", &folder, "perf-2.map").unwrap();
        rustix::fs::mkfifoat(&folder, "perf-3.map", Mode::RWXU).unwrap();
        assert_eq!(
            [1, 2, 3].map(|pid| names(&folder, pid, &[1]).map(|it| it.len())),
            [Some(1), None, None]
        );
    }
}
