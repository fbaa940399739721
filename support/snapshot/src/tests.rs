use std::io::Cursor;

use serde::{Deserialize, Serialize};

use super::*;
use crate::frame::{Chain, Head, Kind, header};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Lamp {
    is_on: bool,
    memory: Bytes,
}

impl State for Lamp {
    const KIND: &'static str = "lamp";
    const VERSION: u32 = 1;
}

fn lamp() -> Lamp {
    Lamp { is_on: true, memory: Bytes::from([1, 2, 3]) }
}

fn file() -> Vec<u8> {
    let mut writer = Writer::new(Vec::new(), &[Section::new(&lamp())]).unwrap();
    writer.ram(0x1000, &[7; 40]).unwrap();
    writer.ram(0x9000, &[8; 40]).unwrap();
    writer.finish().unwrap()
}

/// Why `bytes` are refused. A stream of them is refused for the same cause.
fn refusal(bytes: &[u8]) -> String {
    let cause = verify(&mut Cursor::new(bytes)).unwrap_err().to_string();
    assert_eq!(Reader::new(bytes).and_then(Reader::skip_to_end).unwrap_err().to_string(), cause);
    cause
}

#[test]
fn what_is_written_is_read() {
    let file = file();
    assert_eq!(file_size(&[Section::new(&lamp())], [40, 40].into_iter()), Ok(file.len() as u64));
    let mut input = Cursor::new(file);
    verify(&mut input).unwrap();
    let mut reader = Reader::new(input).unwrap();
    let mut sections = Sections::from(reader.state().unwrap());
    assert_eq!(sections.decode(), Ok(lamp()));
    assert_eq!(sections.finish(), Ok(()));
    assert_eq!(reader.ram().unwrap(), Some((0x1000, &[7; 40][..])));
    assert_eq!(reader.ram().unwrap(), Some((0x9000, &[8; 40][..])));
    assert_eq!(reader.ram().unwrap(), None);
    assert_eq!(reader.ram().unwrap(), None);
}

#[test]
fn every_truncation_is_refused_as_one() {
    let file = file();
    for length in 1..file.len() {
        let cause = refusal(&file[..length]);
        assert!(cause.contains(&format!("truncated: it stops at byte {length},")), "{cause}");
    }
    assert!(refusal(&[]).contains("not a Perfvisor snapshot"));
    assert!(refusal(&[file, vec![0]].concat()).contains("more follows"));
}

#[test]
fn every_flipped_bit_is_refused() {
    let good = file();
    for bit in 0..8 * good.len() {
        let mut file = good.clone();
        file[bit / 8] ^= 1 << (bit % 8);
        let expected = if bit < 64 { "not a Perfvisor snapshot" } else { "fails its checksum" };
        assert!(refusal(&file).contains(expected), "bit {bit}: {}", refusal(&file));
    }
}

#[test]
fn a_section_cannot_be_lost_or_moved() {
    let file = file();
    let (state, rest) = file.split_at(file.len() - 2 * 80 - 32);
    let (first, second, end) = (&rest[..80], &rest[80..160], &rest[160..]);
    for parts in [[state, first, end, &[]], [state, second, first, end]] {
        assert!(refusal(&parts.concat()).contains("the head of the section"));
    }
}

#[test]
fn a_later_version_is_named() {
    assert!(refusal(&header(2)).contains("format version 2"));
    let section = Section::from_parts("lamp", 2, Vec::new());
    assert!(section.decode::<Lamp>().unwrap_err().to_string().contains("has version 2"));
    let unknown = Sections::from(vec![section]).finish().unwrap_err();
    assert!(unknown.to_string().contains("no place for its lamp"));
}

#[test]
fn a_false_length_is_refused_before_anything_is_read() {
    for (kind, length) in [("ram", 7), ("ram", 9 + (1 << 20)), ("lamp", u32::MAX), ("end", 1)] {
        let head = Head { kind: Kind::new(kind), version: 1, length, body_checksum: 0 };
        let file = [&header(VERSION)[..], &Chain::default().seal(head)].concat();
        assert!(refusal(&file).contains("malformed at byte 16"), "{kind}: {}", refusal(&file));
    }
    // A map whose `memory` claims 2^62 bytes.
    let body = [&b"\xA1\x66memory\x5B"[..], &(1_u64 << 62).to_be_bytes()].concat();
    assert!(Section::from_parts("lamp", 1, body).decode::<Lamp>().is_err());
}
