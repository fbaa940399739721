//! Gets each image's unwind tables, from a file on the host or else from the guest's memory.

use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::Snapshot;
use super::call_frames::CallFrames;
use crate::elf::Header;
use crate::guest::{Memory, PAGE_SIZE, Paging, Space};
use crate::images::{ImageId, Images, Region};
use crate::symbols::Symbols;

/// The size of all the tables that are kept.
const BUDGET: usize = 256 << 20;
/// Tables that are missing or have gaps are sought again after this long, and then ever more seldom.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(64);

/// Where tables come from.
pub struct Sources<'a> {
    pub memory: &'a dyn Memory,
    pub images: &'a Images,
    pub symbols: &'a Symbols,
}

/// Where an image was seen, and what to add to its linked addresses to get those that it had there.
type Sighting<'a> = (&'a Snapshot, &'a Region, u64);

#[derive(Default)]
struct Entry {
    frames: Option<CallFrames>,
    is_final: bool,
    last_try: Option<(Instant, Duration)>,
    /// Its size when it was last counted.
    size: usize,
}

#[derive(Default)]
pub struct Tables {
    entries: FxHashMap<ImageId, Entry>,
    size: usize,
    /// The entry that was lent out last, and may have grown.
    lent: Option<ImageId>,
}

impl Tables {
    pub fn get(&mut self, id: ImageId, seen: Sighting, from: &Sources) -> Option<&mut CallFrames> {
        self.count();
        let entry = self.entries.entry(id).or_default();
        let is_due = || entry.last_try.is_none_or(|(then, pause)| then.elapsed() >= pause);
        if !entry.is_final && self.size <= BUDGET && is_due() {
            entry.seek(&from.images.get(id).header, seen, from);
            let pause = entry.last_try.map_or(FIRST_PAUSE, |last| LONGEST_PAUSE.min(2 * last.1));
            entry.last_try = Some((Instant::now(), pause));
        }
        self.lent = Some(id);
        entry.frames.as_mut()
    }

    /// Forgets everything, if that is too much.
    pub fn trim(&mut self) {
        self.count();
        if self.size > BUDGET {
            *self = Self::default();
        }
    }

    fn count(&mut self) {
        if let Some(entry) = self.lent.take().and_then(|id| self.entries.get_mut(&id)) {
            let size = entry.frames.as_ref().map_or(0, CallFrames::size);
            self.size = self.size + size - std::mem::replace(&mut entry.size, size);
        }
    }
}

impl Entry {
    fn seek(&mut self, header: &Header, (snapshot, region, bias): Sighting, from: &Sources) {
        let vdso = snapshot.linux.as_ref().and_then(|linux| linux.vdso.as_ref());
        if let Some(vdso) = vdso.filter(|vdso| vdso.header == *header) {
            (self.frames, self.is_final) = (from_bytes(header.base, &vdso.bytes), true);
            return;
        }
        if let Some(file) = from.symbols.code_file(&header.identity) {
            let pages =
                |offset, _, page: &mut [u8]| file.read_at(page, offset).is_ok_and(|n| n != 0);
            let frames = CallFrames::read(header.base, &pages);
            (self.frames, self.is_final) = (frames, true);
            return;
        }

        let process = Space::new(from.memory, Paging::FourLevel, snapshot.root);
        let cached = |offset| {
            let linux = snapshot.linux.as_ref()?;
            linux.page_cache.as_ref()?.page(&linux.own_space(from.memory)?, region.cache?, offset)
        };
        let pages = |offset, linked: u64, page: &mut [u8]| match region.cache {
            Some(_) => cached(offset).is_some_and(|physical| from.memory.read(physical, page)),
            None => process.read(linked.wrapping_add(bias), page),
        };
        // The file or the process may have gone since the sample, and another have its place.
        let is_there = || {
            let mut page = vec![0; PAGE_SIZE as usize];
            pages(0, header.base, &mut page) && Header::parse(&page[..]).as_ref() == Some(header)
        };
        if !is_there() {
            return;
        }
        match &mut self.frames {
            Some(frames) => frames.fill(&pages),
            None => self.frames = CallFrames::read(header.base, &pages),
        }
        self.frames.take_if(|_| !is_there());
        self.is_final = self.frames.as_ref().is_some_and(CallFrames::is_whole);
    }
}

/// The tables of a file that is in memory.
pub fn from_bytes(base: u64, file: &[u8]) -> Option<CallFrames> {
    CallFrames::read(base, &|offset, _, page| {
        let rest = file.get(offset as usize..).unwrap_or_default();
        let length = rest.len().min(page.len());
        page[..length].copy_from_slice(&rest[..length]);
        length != 0
    })
}
