//! A `perf.data` file, as `perf record -b` would have written it in the guest.
//!
//! The layout is that of `tools/perf/Documentation/perf.data-file-format.txt` in Linux.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, Write};

use super::escape;
use super::perf_samples::{Mapping, Spool};
use crate::elf::LONGEST_BUILD_ID;
use crate::images::ImageId;
use crate::profiler::Shared;
use crate::symbols::Module;

const HEADER_SIZE: u64 = 104;
/// PERF_ATTR_SIZE_VER5.
const ATTR_SIZE: u32 = 112;
/// An offset and a size.
const SECTION_SIZE: u64 = 16;
const LONGEST_PATH: usize = 4000;
const LONGEST_COMM: usize = 15;

const PERF_RECORD_MMAP: u32 = 1;
const PERF_RECORD_COMM: u32 = 3;
const PERF_RECORD_MMAP2: u32 = 10;
pub const MISC_KERNEL: u16 = 1;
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

    pub fn u32(&mut self, value: u32) -> &mut Self {
        self.bytes(&value.to_le_bytes())
    }

    pub fn u64(&mut self, value: u64) -> &mut Self {
        self.bytes(&value.to_le_bytes())
    }

    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    fn pad_to(&mut self, length: usize) -> &mut Self {
        self.0.resize(length, 0);
        self
    }

    /// Text that ends a record. perf prints it as it is, into lines that other tools parse.
    fn text(&mut self, text: &str, longest: usize) -> &mut Self {
        let text = escape(text, |_| false);
        self.bytes(&text.as_bytes()[..text.floor_char_boundary(longest)]);
        self.pad_to((self.0.len() + 1).next_multiple_of(8))
    }

    /// A `perf_header_string`.
    fn counted_text(&mut self, text: &str) -> &mut Self {
        let padded = std::mem::take(Self::default().text(text, usize::MAX));
        self.u32(padded.0.len() as u32).bytes(&padded.0)
    }

    pub fn finish(&mut self) -> Vec<u8> {
        let size = self.0.len() as u16;
        self.0[6..8].copy_from_slice(&size.to_le_bytes());
        self.take()
    }

    fn take(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.0)
    }
}

/// Samples with their runs of branches, and the mappings that they lie in.
pub struct BranchProfile {
    /// All that comes before the samples, and all that comes after.
    head: Vec<u8>,
    tail: Vec<u8>,
    records: File,
    records_size: u64,
    samples: u64,
}

impl BranchProfile {
    pub(crate) fn new(spool: &mut Spool, shared: &Shared) -> io::Result<Self> {
        let (records, processes) = spool.finish()?;
        let mut modules = BTreeMap::<ImageId, Module>::new();
        for mapping in processes.iter().flat_map(|(_, p)| &p.mappings).chain(&spool.kernel) {
            let image = shared.images.get(mapping.image);
            let module = || shared.symbols.module(image, &*shared.memory);
            modules.entry(mapping.image).or_insert_with(module);
        }
        let mut maps = Vec::new();
        maps.extend(spool.kernel.iter().flat_map(|map| kernel_map(map, &modules[&map.image])));
        for (pid, process) in &processes {
            let mapped = process.mappings.iter().map(|map| (map, &modules[&map.image]));
            let program = mapped.clone().min_by_key(|(_, module)| !module.image.is_program);
            let name = program.map_or_else(|| "[guest]".into(), |(_, module)| module.name());
            let mut comm = Record::new(PERF_RECORD_COMM, 0);
            maps.extend(comm.u32(*pid).u32(*pid).text(&name, LONGEST_COMM).finish());
            maps.extend(mapped.flat_map(|(map, module)| user_maps(*pid, map, module)));
        }

        let mut command = Record::default();
        command.u32(1 + shared.settings.labels.len() as u32).counted_text("perfvisor");
        for label in &shared.settings.labels {
            command.counted_text(&format!("--label={}={}", label.key(), label.value()));
        }
        let features = [
            (HEADER_BUILD_ID, modules.values().filter_map(build_id).flatten().collect()),
            (HEADER_ARCH, Record::default().counted_text("x86_64").take()),
            (HEADER_NRCPUS, Record::default().u32(spool.vcpus).u32(spool.vcpus).take()),
            (HEADER_CMDLINE, command.take()),
            (HEADER_BRANCH_STACK, Vec::new()),
        ];

        let records_size = records.metadata()?.len();
        let attr_entry = u64::from(ATTR_SIZE) + SECTION_SIZE;
        let (data_start, data_size) = (HEADER_SIZE + attr_entry, maps.len() as u64 + records_size);
        let mut head = Record::default();
        head.bytes(b"PERFILE2").u64(HEADER_SIZE).u64(attr_entry);
        head.u64(HEADER_SIZE).u64(attr_entry).u64(data_start).u64(data_size).u64(0).u64(0);
        head.u64(features.iter().map(|(bit, _)| 1 << bit).sum()).pad_to(HEADER_SIZE as usize);
        head.bytes(&attribute(shared.settings.hz)).pad_to(data_start as usize).bytes(&maps);

        let mut tail = Record::default();
        let mut offset = data_start + data_size + SECTION_SIZE * features.len() as u64;
        for (_, contents) in &features {
            tail.u64(offset).u64(contents.len() as u64);
            offset += contents.len() as u64;
        }
        tail.0.extend(features.into_iter().flat_map(|(_, contents)| contents));
        Ok(Self { head: head.0, tail: tail.0, records, records_size, samples: spool.samples })
    }

    /// How many samples it holds.
    pub fn samples(&self) -> u64 {
        self.samples
    }

    /// The length of the file.
    pub fn size(&self) -> u64 {
        (self.head.len() + self.tail.len()) as u64 + self.records_size
    }

    /// Writes the file.
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        out.write_all(&self.head)?;
        (&self.records).rewind()?;
        io::copy(&mut (&self.records).take(self.records_size), out)?;
        out.write_all(&self.tail)
    }
}

/// The `perf_event_attr` of `cpu-clock` with branch stacks.
fn attribute(hz: u32) -> Vec<u8> {
    const PERF_TYPE_SOFTWARE: u32 = 1;
    const PERF_COUNT_SW_CPU_CLOCK: u64 = 0;
    /// IP, TID, TIME, CPU, PERIOD and BRANCH_STACK.
    const SAMPLE_TYPE: u64 = 1 | 1 << 1 | 1 << 2 | 1 << 7 | 1 << 8 | 1 << 11;
    /// `mmap`, `comm`, `freq` and `mmap2`.
    const FLAGS: u64 = 1 << 8 | 1 << 9 | 1 << 10 | 1 << 23;
    /// USER, KERNEL, ANY, NO_FLAGS, NO_CYCLES and TYPE_SAVE.
    const BRANCH_SAMPLE_TYPE: u64 = 1 | 1 << 1 | 1 << 3 | 1 << 14 | 1 << 15 | 1 << 16;
    const BRANCH_SAMPLE_TYPE_OFFSET: usize = 72;
    let mut attr = Record::default();
    attr.u32(PERF_TYPE_SOFTWARE).u32(ATTR_SIZE).u64(PERF_COUNT_SW_CPU_CLOCK).u64(hz.into());
    attr.u64(SAMPLE_TYPE).u64(0).u64(FLAGS).pad_to(BRANCH_SAMPLE_TYPE_OFFSET);
    attr.u64(BRANCH_SAMPLE_TYPE).pad_to(ATTR_SIZE as usize).take()
}

/// perf works out the KASLR offset from the symbol in the name, and its address as the file offset.
fn kernel_map(mapping: &Mapping, module: &Module) -> Vec<u8> {
    let segment = module.image.header.code[0];
    let text = segment.start.wrapping_add(mapping.bias);
    let mut record = Record::new(PERF_RECORD_MMAP, MISC_KERNEL);
    record.u32(NO_PID).u32(0).u64(text).u64(segment.end - segment.start).u64(text);
    record.text(&format!("{}_text", module.file()), LONGEST_PATH).finish()
}

fn user_maps(pid: u32, mapping: &Mapping, module: &Module) -> Vec<u8> {
    const PROT_READ_AND_EXEC: u32 = 5;
    const MAP_PRIVATE: u32 = 2;
    /// The device, inode and generation, which mean nothing outside the guest.
    const NO_INODE: [u8; 24] = [0; _];
    let records = module.image.header.code.iter().flat_map(|segment| {
        let mut record = Record::new(PERF_RECORD_MMAP2, MISC_USER);
        record.u32(pid).u32(pid).u64(segment.start.wrapping_add(mapping.bias));
        record.u64(segment.end - segment.start).u64(segment.file_offset).bytes(&NO_INODE);
        record.u32(PROT_READ_AND_EXEC).u32(MAP_PRIVATE).text(&module.file(), LONGEST_PATH).finish()
    });
    records.collect()
}

fn build_id(module: &Module) -> Option<Vec<u8>> {
    let id = module.identity.build_id()?;
    let id = &id[..id.len().min(LONGEST_BUILD_ID)];
    let misc = if module.image.kernel.is_some() { MISC_KERNEL } else { MISC_USER };
    let mut record = Record::new(0, misc | MISC_BUILD_ID_SIZE);
    record.u32(NO_PID).bytes(id).bytes(&[0; LONGEST_BUILD_ID][id.len()..]).u32(id.len() as u32);
    Some(record.text(&module.file(), LONGEST_PATH).finish())
}
