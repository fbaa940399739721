//! Writes the guest's records to a `perf.data` as they come, and the rest of the file at the end.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use link::KernelLayout;
use profile::kallsyms::Symbol;
use profile::perf_file::{self, MISC_KERNEL, MISC_USER, Summary};

use super::event::SAMPLE_ID;
use super::tally::Tally;

const KERNEL_FILE: &str = "[kernel.kallsyms]";
const HEADER_SIZE: usize = 8;

/// What perf must know of the kernel to name its functions.
#[derive(Default)]
pub struct KernelImage<'a> {
    text: u64,
    size: u64,
    build_id: Option<&'a [u8]>,
}

impl<'a> KernelImage<'a> {
    pub fn new(image: &'a [u8], symbols: &[Symbol]) -> Self {
        let text = symbols.iter().find(|symbol| symbol.name == "_text").map(|it| it.address);
        let (text, size) = text.map_or((0, 0), |text| (text, image.len() as u64));
        Self { text, size, build_id: profile::kernel_build_id(image) }
    }
}

pub struct Spool {
    file: File,
    attribute: Vec<u8>,
    module_paths: HashMap<String, PathBuf>,
    /// Present once the program has started.
    kernel: Option<KernelLayout>,
    /// Where the guest's records start in the file, and how many bytes of them are there.
    start: u64,
    size: u64,
    /// The start of a record whose end has not come.
    partial: Vec<u8>,
    tally: Tally,
}

impl Spool {
    pub fn new(file: File, attribute: Vec<u8>, module_paths: HashMap<String, PathBuf>) -> Self {
        let (partial, tally) = Default::default();
        Self { file, attribute, module_paths, kernel: None, start: 0, size: 0, partial, tally }
    }

    /// Leaves room for the file's head, whose size is known now.
    pub fn begin(&mut self, kernel: KernelLayout) {
        self.kernel = Some(kernel);
        self.start = self.frame(Summary::default(), &KernelImage::default()).0.len() as u64;
    }

    /// Leaves nothing to finish.
    pub fn abandon(&mut self) {
        self.kernel = None;
    }

    pub fn kernel(&self) -> Option<&KernelLayout> {
        self.kernel.as_ref()
    }

    pub fn tally(&self) -> &Tally {
        &self.tally
    }

    pub fn finish(&self, kernel: &KernelImage, cpus: u32, command: Vec<String>) -> io::Result<()> {
        let programs = self.tally.build_ids().map(|(file, id)| (file, id, MISC_USER));
        let all = programs.chain(kernel.build_id.map(|id| (KERNEL_FILE, id, MISC_KERNEL)));
        let build_ids =
            all.flat_map(|(file, id, misc)| perf_file::build_id(file, id, misc)).collect();
        let (head, tail) = self.frame(Summary { build_ids, cpus, command }, kernel);
        self.file.write_all_at(&head, 0)?;
        self.file.write_all_at(&tail, self.start + self.size)
    }

    fn frame(&self, summary: Summary, kernel: &KernelImage) -> (Vec<u8>, Vec<u8>) {
        let modules = self.kernel.iter().flat_map(|kernel| &kernel.modules).filter_map(|module| {
            let path = self.module_paths.get(&module.name)?.to_string_lossy();
            Some(perf_file::module_map(&path, module.address, module.size))
        });
        let maps = [perf_file::kernel_map(KERNEL_FILE, kernel.text, kernel.size)].into_iter();
        let maps = maps.chain(modules).flat_map(|mut map| map.bytes(&SAMPLE_ID).finish());
        summary.frame(&self.attribute, &maps.collect::<Vec<_>>(), self.size)
    }
}

impl Write for Spool {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.partial.extend_from_slice(bytes);
        let mut rest = &self.partial[..];
        while let Some(&[.., low, high]) = rest.first_chunk::<HEADER_SIZE>()
            && let Some(record) = rest.split_off(..usize::from(u16::from_le_bytes([low, high])))
        {
            if record.len() < HEADER_SIZE {
                return Err(io::Error::new(
                    ErrorKind::InvalidData,
                    "the guest sent a broken record",
                ));
            }
            self.tally.add(record);
        }
        let whole = self.partial.len() - rest.len();
        self.file.write_all_at(&self.partial[..whole], self.start + self.size)?;
        self.size += whole as u64;
        self.partial.drain(..whole);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use profile::perf_file::Record;

    use super::*;

    #[test]
    fn random_records_in_random_pieces_are_kept_up_to_the_last_whole_one() {
        let mut random = fastrand::Rng::with_seed(16);
        let mut spool = Spool::new(tempfile::tempfile().unwrap(), vec![0; 112], HashMap::new());
        spool.begin(KernelLayout::default());
        let mut whole = Vec::new();
        for _ in 0..20_000 {
            let mut record = Record::new(random.u32(..12), random.u16(..));
            for _ in 0..random.usize(..14) {
                record.u64(if random.bool() { random.u64(..4) } else { random.u64(..) });
            }
            whole.extend(record.finish());
        }
        let sent = [&whole[..], &[9, 0, 0, 0, 0, 0, 16, 0, 1]].concat();
        let mut rest = &sent[..];
        while let Some(piece) = rest.split_off(..random.usize(1..500).min(rest.len().max(1))) {
            spool.write_all(piece).unwrap();
        }
        spool.finish(&KernelImage::default(), 1, Vec::new()).unwrap();
        let _ = (spool.tally().noise(), spool.tally().busiest_program());

        let mut kept = vec![0; spool.size as usize];
        spool.file.read_exact_at(&mut kept, spool.start).unwrap();
        assert!(kept == whole);
        assert!(spool.write_all(&[0; 15]).is_err());
    }
}
