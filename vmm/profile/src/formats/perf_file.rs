//! The parts of a `perf.data` file that has one event.
//!
//! The layout is that of `tools/perf/Documentation/perf.data-file-format.txt` in Linux.

use super::escape;
use crate::elf::LONGEST_BUILD_ID;

/// What the file starts with.
pub const MAGIC: &[u8; 8] = b"PERFILE2";
const HEADER_SIZE: u64 = 104;
/// The size of the event's attributes: PERF_ATTR_SIZE_VER5.
pub const ATTR_SIZE: u32 = 112;
const SAMPLE_TYPE_OFFSET: usize = 24;
pub(super) const PERF_SAMPLE_BRANCH_STACK: u64 = 1 << 11;
/// An offset and a size.
const SECTION_SIZE: u64 = 16;
pub(super) const LONGEST_PATH: usize = 4000;
pub(super) const LONGEST_COMM: usize = 15;

const PERF_RECORD_MMAP: u32 = 1;
/// The record that names a thread.
pub const PERF_RECORD_COMM: u32 = 3;
/// The record of a sample.
pub const PERF_RECORD_SAMPLE: u32 = 9;
/// The record that maps a file in a process.
pub const PERF_RECORD_MMAP2: u32 = 10;
/// In a record's header: it is of ring 0.
pub const MISC_KERNEL: u16 = 1;
/// In a record's header: it is of ring 3.
pub const MISC_USER: u16 = 2;
const MISC_BUILD_ID_SIZE: u16 = 1 << 15;
/// The process id of what belongs to none.
const NO_PID: u32 = u32::MAX;

const HEADER_BUILD_ID: u32 = 2;
const HEADER_ARCH: u32 = 6;
const HEADER_NRCPUS: u32 = 7;
const HEADER_CMDLINE: u32 = 11;
const HEADER_BRANCH_STACK: u32 = 15;

/// Little-endian fields, one after another.
#[derive(Default)]
pub struct Record(Vec<u8>);

impl Record {
    /// Starts with a `perf_event_header`, whose size [`finish`](Self::finish) fills in.
    pub fn new(kind: u32, misc: u16) -> Self {
        let mut record = Self::default();
        record.u32(kind).u32(misc.into());
        record
    }

    /// Adds a field.
    pub fn u32(&mut self, value: u32) -> &mut Self {
        self.bytes(&value.to_le_bytes())
    }

    /// Adds a field.
    pub fn u64(&mut self, value: u64) -> &mut Self {
        self.bytes(&value.to_le_bytes())
    }

    /// Adds bytes as they are.
    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    /// Adds zeros, up to `length` bytes in all.
    pub fn pad_to(&mut self, length: usize) -> &mut Self {
        self.0.resize(length, 0);
        self
    }

    /// Text that ends a record. perf prints it as it is, into lines that other tools parse.
    pub fn text(&mut self, text: &str, longest: usize) -> &mut Self {
        let text = escape(text, |_| false);
        self.bytes(&text.as_bytes()[..text.floor_char_boundary(longest)]);
        self.pad_to((self.0.len() + 1).next_multiple_of(8))
    }

    /// A `perf_header_string`.
    fn counted_text(&mut self, text: &str) -> &mut Self {
        let padded = std::mem::take(Self::default().text(text, usize::MAX));
        self.u32(padded.0.len() as u32).bytes(&padded.0)
    }

    /// The whole record.
    pub fn finish(&mut self) -> Vec<u8> {
        let size = self.0.len() as u16;
        self.0[6..8].copy_from_slice(&size.to_le_bytes());
        self.take()
    }

    /// The fields, which have no header.
    pub fn take(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.0)
    }
}

/// What a file says of its recording as a whole.
#[derive(Default)]
pub struct Summary {
    /// What [`build_id`] gives, for each file.
    pub build_ids: Vec<u8>,
    /// How many CPUs the machine has.
    pub cpus: u32,
    /// The command line that made the recording.
    pub command: Vec<String>,
}

impl Summary {
    /// All that comes before `records_size` bytes of records, ending in `maps`, and all that comes
    /// after them.
    pub fn frame(self, attribute: &[u8], maps: &[u8], records_size: u64) -> (Vec<u8>, Vec<u8>) {
        let mut command = Record::default();
        command.u32(self.command.len() as u32);
        self.command.iter().for_each(|word| _ = command.counted_text(word));
        let mut features = vec![
            (HEADER_BUILD_ID, self.build_ids),
            (HEADER_ARCH, Record::default().counted_text("x86_64").take()),
            (HEADER_NRCPUS, Record::default().u32(self.cpus).u32(self.cpus).take()),
            (HEADER_CMDLINE, command.take()),
        ];
        let sample_type = attribute.get(SAMPLE_TYPE_OFFSET..).and_then(|rest| rest.first_chunk());
        if sample_type.is_some_and(|&bits| u64::from_le_bytes(bits) & PERF_SAMPLE_BRANCH_STACK != 0)
        {
            features.push((HEADER_BRANCH_STACK, Vec::new()));
        }

        let attr_entry = attribute.len() as u64 + SECTION_SIZE;
        let (data_start, data_size) = (HEADER_SIZE + attr_entry, maps.len() as u64 + records_size);
        let mut head = Record::default();
        head.bytes(MAGIC).u64(HEADER_SIZE).u64(attr_entry);
        head.u64(HEADER_SIZE).u64(attr_entry).u64(data_start).u64(data_size).u64(0).u64(0);
        head.u64(features.iter().map(|(bit, _)| 1 << bit).sum()).pad_to(HEADER_SIZE as usize);
        head.bytes(attribute).pad_to(data_start as usize).bytes(maps);

        let mut tail = Record::default();
        let mut offset = data_start + data_size + SECTION_SIZE * features.len() as u64;
        for (_, contents) in &features {
            tail.u64(offset).u64(contents.len() as u64);
            offset += contents.len() as u64;
        }
        tail.0.extend(features.into_iter().flat_map(|(_, contents)| contents));
        (head.0, tail.0)
    }
}

/// Begins the record that maps a kernel. perf works out the KASLR offset from the symbol in its name,
/// and that symbol's address in the place of the file offset.
pub fn kernel_map(file: &str, text: u64, size: u64) -> Record {
    ring_0_map(&format!("{file}_text"), text, size, text)
}

/// Begins the record that maps a kernel module.
pub fn module_map(file: &str, start: u64, size: u64) -> Record {
    ring_0_map(file, start, size, 0)
}

fn ring_0_map(name: &str, start: u64, size: u64, offset: u64) -> Record {
    let mut record = Record::new(PERF_RECORD_MMAP, MISC_KERNEL);
    record.u32(NO_PID).u32(0).u64(start).u64(size).u64(offset).text(name, LONGEST_PATH);
    record
}

/// An entry in the table of build ids. `misc` is the ring in which the file runs.
pub fn build_id(file: &str, id: &[u8], misc: u16) -> Vec<u8> {
    let id = &id[..id.len().min(LONGEST_BUILD_ID)];
    let mut record = Record::new(0, misc | MISC_BUILD_ID_SIZE);
    record.u32(NO_PID).bytes(id).bytes(&[0; LONGEST_BUILD_ID][id.len()..]).u32(id.len() as u32);
    record.text(file, LONGEST_PATH).finish()
}
