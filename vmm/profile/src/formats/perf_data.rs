//! A `perf.data` file, as `perf record -b` would have written it in the guest.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, Write};

use super::perf_file::{
    self, ATTR_SIZE, LONGEST_PATH, MISC_KERNEL, MISC_USER, PERF_RECORD_COMM, PERF_RECORD_MMAP2,
    Record, Summary,
};
use super::perf_samples::{Mapping, Spool};
use crate::images::ImageId;
use crate::profiler::Shared;
use crate::symbols::Module;

const LONGEST_COMM: usize = 15;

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

        let labels = shared.settings.labels.iter();
        let labels = labels.map(|label| format!("--label={}={}", label.key(), label.value()));
        let summary = Summary {
            build_ids: modules.values().filter_map(build_id).flatten().collect(),
            cpus: spool.vcpus,
            command: ["perfvisor".into()].into_iter().chain(labels).collect(),
        };
        let records_size = records.metadata()?.len();
        let (head, tail) = summary.frame(&attribute(shared.settings.hz), &maps, records_size);
        Ok(Self { head, tail, records, records_size, samples: spool.samples })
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

fn kernel_map(mapping: &Mapping, module: &Module) -> Vec<u8> {
    let segment = module.image.header.code[0];
    let text = segment.start.wrapping_add(mapping.bias);
    perf_file::kernel_map(&module.file(), text, segment.end - segment.start).finish()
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
    let misc = if module.image.kernel.is_some() { MISC_KERNEL } else { MISC_USER };
    Some(perf_file::build_id(&module.file(), module.identity.build_id()?, misc))
}
