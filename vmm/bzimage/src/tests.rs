//! A miniature kernel, through each format. The end-to-end tests boot real ones.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;

use crate::decompress::LZ4_LEGACY_MAGIC;
use crate::unpack;
use crate::vmlinux::START_KERNEL_MAP;

const LOAD_ADDRESS: u64 = 16 << 20;
const ALIGNMENT: u64 = 2 << 20;
const DATA_OFFSET: usize = 120;
const LIMIT: usize = 1 << 16;

/// An ELF file with one segment of 16 bytes, then `relocations`: offsets in it, or list separators.
fn kernel(relocations: &[Option<u64>]) -> Vec<u8> {
    let mut file = b"\x7fELF\x02\x01\x01".to_vec();
    file.resize(16, 0);
    let (data, end) = (DATA_OFFSET as u64, DATA_OFFSET as u64 + 16);
    let header = [2 | 62 << 16 | 1 << 32, LOAD_ADDRESS, 64, end, 64 << 32 | 56 << 48, 1];
    let segment = [1, data, START_KERNEL_MAP + LOAD_ADDRESS, LOAD_ADDRESS, 16, 16, ALIGNMENT];
    let contents = [START_KERNEL_MAP, 0x8100_0000_7000_0000];
    file.extend(header.iter().chain(&segment).chain(&contents).flat_map(|word| word.to_le_bytes()));
    let address = |offset| (START_KERNEL_MAP + LOAD_ADDRESS + offset) as u32;
    file.extend(relocations.iter().flat_map(|offset| offset.map_or(0, address).to_le_bytes()));
    file
}

fn payloads(file: &[u8]) -> [Vec<u8>; 3] {
    let size = (file.len() as u32).to_le_bytes();
    let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
    gzip.write_all(file).unwrap();
    let mut lz4 = LZ4_LEGACY_MAGIC.to_vec();
    for block in file.chunks(100).map(lz4_flex::compress) {
        lz4.extend((block.len() as u32).to_le_bytes().into_iter().chain(block));
    }
    let zstd = zstd::encode_all(file, 1).unwrap();
    [gzip.finish().unwrap(), [&lz4[..], &size].concat(), [&zstd[..], &size].concat()]
}

/// A kernel with every kind of relocation, and then its payload in each format.
#[cfg(feature = "fuzzing")]
pub fn fuzz_seeds() -> Vec<Vec<u8>> {
    let file = kernel(&[None, Some(0), None, Some(8), None, Some(12)]);
    std::iter::once(file.clone()).chain(payloads(&file)).collect()
}

fn relocated(relocations: &[Option<u64>], random: u64) -> [u64; 2] {
    let results = payloads(&kernel(relocations)).map(|payload| {
        let mut vmlinux = unpack(&payload, LIMIT).unwrap().unwrap();
        vmlinux.randomize(ALIGNMENT, random);
        let elf = vmlinux.into_elf();
        [0, 1].map(|index| u64::from_le_bytes(elf[DATA_OFFSET..].as_chunks().0[index]))
    });
    assert_eq!(results, [results[0]; 3]);
    results[0]
}

#[test]
fn each_kind_of_relocation_is_applied() {
    assert_eq!(relocated(&[], 3), [START_KERNEL_MAP, 0x8100_0000_7000_0000]);
    let moved = START_KERNEL_MAP + 3 * ALIGNMENT;
    assert_eq!(relocated(&[None, Some(0), None, Some(12)], 3), [moved, 0x8160_0000_7000_0000]);
    let with_inverse = [None, Some(0), None, Some(8), None, Some(12)];
    assert_eq!(relocated(&with_inverse, 3), [moved, 0x8160_0000_6FA0_0000]);
}

#[test]
fn the_kernel_stays_within_its_gibibyte() {
    let distance = |random| relocated(&[None, Some(0), None], random)[0] - START_KERNEL_MAP;
    assert_eq!(distance(503), (1 << 30) - LOAD_ADDRESS - ALIGNMENT);
    assert_eq!(distance(504), 0);
}

#[test]
fn what_is_not_understood_is_left_to_the_guest() {
    assert!(unpack(b"\xfd7zXZ\0 and so on", LIMIT).unwrap().is_none());
    for file in [b"not ELF".to_vec(), kernel(&[None, Some(12), None]), kernel(&[Some(0)])] {
        assert!(unpack(&payloads(&file)[0], LIMIT).unwrap().is_none());
    }
}

#[test]
fn damage_is_reported_and_never_panics() {
    let file = kernel(&[None, Some(0), None, Some(8), None, Some(12)]);
    let mut rng = fastrand::Rng::with_seed(7);
    let mut damage = |bytes: &[u8]| {
        let mut bytes = bytes.to_vec();
        let index = rng.usize(..bytes.len());
        bytes[index] ^= rng.u8(1..);
        bytes
    };
    for payload in payloads(&file) {
        assert!(unpack(&payload, file.len() - 1).is_err(), "it is over the limit");
        assert!((0..500).filter(|_| unpack(&damage(&payload), LIMIT).is_err()).count() > 50);
    }
    for round in 0..2000 {
        if let Some(mut vmlinux) = crate::Vmlinux::parse(damage(&file)) {
            vmlinux.randomize(ALIGNMENT, round);
        }
    }
}
