//! A `perf.data` file, as `perf record -b` or `perf record -g` would have written it in the guest.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};

use rustc_hash::FxHashMap;
use zerocopy::FromBytes;

use super::perf_file::{
    self, ATTR_SIZE, LONGEST_COMM, LONGEST_PATH, MISC_KERNEL, MISC_USER, PERF_RECORD_COMM,
    PERF_RECORD_MMAP2, PERF_SAMPLE_BRANCH_STACK, Record, Summary,
};
use super::perf_samples::{FIRST_MADE_UP_PID, Note, PerfContents, Spool};
use crate::elf::Segment;
use crate::guest::linux::loaded::Loaded;
use crate::guest::{PAGE_SIZE, page_of};
use crate::images::{Frame, ImageId, Kind};
use crate::profiler::Shared;
use crate::symbols::Module;

const HEADER_SIZE: usize = 8;
/// The most pages that were identified only after they had been sampled.
const MOST_LATE_PAGES: usize = 1 << 18;

/// Samples with their branches or their stacks, and the mappings that they lie in.
pub struct PerfProfile {
    /// All that comes before the records, and all that comes after.
    head: Vec<u8>,
    tail: Vec<u8>,
    records: File,
    records_size: u64,
    descriptions: Descriptions,
    samples: u64,
}

impl PerfProfile {
    pub(crate) fn new(spool: &mut Spool, shared: &Shared) -> io::Result<Self> {
        let (records, mut descriptions) = (spool.finish()?, Descriptions::default());
        let mut records_size = 0;
        for_each_record(&records, |record, note| {
            note.inspect(|note| descriptions.learn(note, shared));
            records_size +=
                note.map_or(record.len(), |note| descriptions.expand(note).len()) as u64;
            Ok(())
        })?;

        let labels = shared.settings.labels.iter();
        let labels = labels.map(|label| format!("--label={}={}", label.key(), label.value()));
        let summary = Summary {
            build_ids: descriptions.modules.values().filter_map(build_id).flatten().collect(),
            cpus: spool.vcpus,
            command: ["perfvisor".into()].into_iter().chain(labels).collect(),
        };
        let attribute = attribute(shared.settings.hz, spool.contents);
        let (head, tail) = summary.frame(&attribute, &descriptions.ring_0_maps(), records_size);
        Ok(Self { head, tail, records, records_size, descriptions, samples: spool.samples })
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
        let mut out = BufWriter::new(out);
        out.write_all(&self.head)?;
        for_each_record(&self.records, |record, note| match note {
            Some(note) => out.write_all(&self.descriptions.expand(note)),
            None => out.write_all(record),
        })?;
        out.write_all(&self.tail)?;
        out.flush()
    }
}

fn for_each_record(
    mut file: &File,
    mut take: impl FnMut(&[u8], Option<&Note>) -> io::Result<()>,
) -> io::Result<()> {
    file.rewind()?;
    let (mut file, mut record) = (BufReader::new(file), Vec::new());
    while !file.fill_buf()?.is_empty() {
        record.resize(HEADER_SIZE, 0);
        file.read_exact(&mut record)?;
        record.resize(HEADER_SIZE.max(u16::from_le_bytes([record[6], record[7]]).into()), 0);
        file.read_exact(&mut record[HEADER_SIZE..])?;
        let is_note = record.starts_with(&Note::RECORD.to_le_bytes());
        take(
            &record,
            Note::read_from_bytes(&record[HEADER_SIZE..]).ok().filter(|_| is_note).as_ref(),
        )?;
    }
    Ok(())
}

/// The modules among `seen`, oldest first, that no later one has replaced. perf keeps one map for
/// each name and each address, and takes its symbols from a kallsyms that has only these.
fn still_loaded<'a>(seen: impl Iterator<Item = &'a Loaded>) -> Vec<&'a Loaded> {
    let mut kept = Vec::<&Loaded>::new();
    for new in seen.filter(|it| it.module.is_some() && !it.is_init) {
        let is_apart =
            |old: &Loaded| old.range.end <= new.range.start || new.range.end <= old.range.start;
        kept.retain(|old| old.name != new.name && is_apart(old));
        kept.push(new);
    }
    kept
}

/// All that it takes to turn notes into records, and to get the same each time.
#[derive(Default)]
struct Descriptions {
    modules: BTreeMap<ImageId, Module>,
    settled: FxHashMap<Frame, Frame>,
    /// The last kernel, and the address of its text.
    kernel: Option<(ImageId, u64)>,
}

impl Descriptions {
    fn learn(&mut self, note: &Note, shared: &Shared) {
        let frame = note.frame();
        if matches!(frame, Frame::Pending(..)) && self.settled.len() < MOST_LATE_PAGES {
            self.settled.entry(frame).or_insert_with(|| shared.images.settle(frame));
        }
        if let &Frame::Known(id, _) = self.settled.get(&frame).unwrap_or(&frame) {
            let module = || shared.symbols.module(shared.images.get(id), &*shared.memory);
            if let Kind::Kernel(placement, _) =
                self.modules.entry(id).or_insert_with(module).image.kind
            {
                self.kernel = Some((id, placement.text));
            }
        }
    }

    /// These go first: perf reads kallsyms once, and drops the symbols of modules that it has not met.
    fn ring_0_maps(&self) -> Vec<u8> {
        let kernel = self.kernel.map(|(id, text)| {
            let (kernel, code) = (&self.modules[&id], self.modules[&id].image.header.code[0]);
            perf_file::kernel_map(&kernel.file(), text, code.end - code.start)
        });
        let loaded = self.modules.values().filter_map(|it| match &it.image.kind {
            Kind::Loaded(loaded, _) => Some(loaded),
            _ => None,
        });
        let modules = still_loaded(loaded).into_iter().map(|Loaded { name, range, .. }| {
            perf_file::module_map(&format!("[{name}]"), range.start, range.end - range.start)
        });
        kernel.into_iter().chain(modules).flat_map(|mut map| map.finish()).collect()
    }

    fn expand(&self, note: &Note) -> Vec<u8> {
        let (frame, pid) = (note.frame(), note.pid);
        let (module, bias) = match *self.settled.get(&frame).unwrap_or(&frame) {
            Frame::Known(id, linked) => (&self.modules[&id], note.address.wrapping_sub(linked)),
            // Under this name, perf looks for the process's perf map file.
            Frame::Generated(_, address) => {
                let start = page_of(address);
                let page =
                    Segment { start, end: start.wrapping_add(PAGE_SIZE), file_offset: start };
                return user_map(pid, &page, 0, "//anon");
            }
            Frame::Pending(..) | Frame::Unknown(_) => return Vec::new(),
        };
        let (file, code) = (module.file(), &module.image.header.code);
        let (start, size) = (code[0].start.wrapping_add(bias), code[0].end - code[0].start);
        match &module.image.kind {
            Kind::Kernel(..) | Kind::Loaded(Loaded { module: Some(_), .. }, _) => Vec::new(),
            Kind::Loaded(program, _) => bpf_symbol(&program.name, start, size),
            Kind::Program | Kind::Library => {
                let mut records: Vec<_> =
                    code.iter().flat_map(|it| user_map(pid, it, bias, &file)).collect();
                if pid >= FIRST_MADE_UP_PID && module.image.is_program() {
                    let mut comm = Record::new(PERF_RECORD_COMM, 0);
                    records
                        .extend(comm.u32(pid).u32(pid).text(&module.name(), LONGEST_COMM).finish());
                }
                records
            }
        }
    }
}

/// The `perf_event_attr` of `cpu-clock`.
fn attribute(hz: u32, contents: PerfContents) -> Vec<u8> {
    const PERF_TYPE_SOFTWARE: u32 = 1;
    const PERF_COUNT_SW_CPU_CLOCK: u64 = 0;
    /// IP, TID, TIME, CPU and PERIOD.
    const SAMPLE_TYPE: u64 = 1 | 1 << 1 | 1 << 2 | 1 << 7 | 1 << 8;
    const PERF_SAMPLE_CALLCHAIN: u64 = 1 << 5;
    /// `mmap`, `comm`, `freq` and `mmap2`.
    const FLAGS: u64 = 1 << 8 | 1 << 9 | 1 << 10 | 1 << 23;
    /// USER, KERNEL, ANY, NO_FLAGS, NO_CYCLES and TYPE_SAVE.
    const BRANCH_SAMPLE_TYPE: u64 = 1 | 1 << 1 | 1 << 3 | 1 << 14 | 1 << 15 | 1 << 16;
    const BRANCH_SAMPLE_TYPE_OFFSET: usize = 72;
    let (field, branches) = match contents {
        PerfContents::Branches => (PERF_SAMPLE_BRANCH_STACK, BRANCH_SAMPLE_TYPE),
        PerfContents::Stacks => (PERF_SAMPLE_CALLCHAIN, 0),
    };
    let mut attr = Record::default();
    attr.u32(PERF_TYPE_SOFTWARE).u32(ATTR_SIZE).u64(PERF_COUNT_SW_CPU_CLOCK).u64(hz.into());
    attr.u64(SAMPLE_TYPE | field).u64(0).u64(FLAGS).pad_to(BRANCH_SAMPLE_TYPE_OFFSET);
    attr.u64(branches).pad_to(ATTR_SIZE as usize).take()
}

fn user_map(pid: u32, segment: &Segment, bias: u64, file: &str) -> Vec<u8> {
    const PROT_READ_AND_EXEC: u32 = 5;
    const MAP_PRIVATE: u32 = 2;
    /// The device, inode and generation, which mean nothing outside the guest.
    const NO_INODE: [u8; 24] = [0; _];
    let mut record = Record::new(PERF_RECORD_MMAP2, MISC_USER);
    record.u32(pid).u32(pid).u64(segment.start.wrapping_add(bias));
    record.u64(segment.end.wrapping_sub(segment.start)).u64(segment.file_offset).bytes(&NO_INODE);
    record.u32(PROT_READ_AND_EXEC).u32(MAP_PRIVATE).text(file, LONGEST_PATH).finish()
}

fn bpf_symbol(name: &str, start: u64, size: u64) -> Vec<u8> {
    const PERF_RECORD_KSYMBOL: u32 = 17;
    /// The type, and then no flags.
    const KSYMBOL_TYPE_BPF: u32 = 1;
    const LONGEST_KSYMBOL: usize = 255;
    let mut record = Record::new(PERF_RECORD_KSYMBOL, 0);
    record.u64(start).u32(size as u32).u32(KSYMBOL_TYPE_BPF).text(name, LONGEST_KSYMBOL).finish()
}

fn build_id(module: &Module) -> Option<Vec<u8>> {
    let misc = if module.image.is_in_ring_0() { MISC_KERNEL } else { MISC_USER };
    Some(perf_file::build_id(&module.file(), module.identity.build_id()?, misc))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn perf_is_shown_one_module_for_each_name_and_address() {
        let module = |name: &str, range, is_init| Loaded {
            name: name.into(),
            range,
            module: Some(1),
            is_init,
        };
        let seen = [
            module("console", 0x1000..0x2000, false),
            module("console", 0x2000..0x3000, true),
            module("unloaded", 0x5000..0x6000, false),
            module("reloaded", 0x7000..0x8000, false),
            module("fuse", 0x2000..0x6000, false),
            module("fuse", 0x6000..0x7000, true),
            module("reloaded", 0x8000..0x9000, false),
        ];
        assert_eq!(still_loaded(seen.iter()), [&seen[0], &seen[4], &seen[6]]);
    }
}
