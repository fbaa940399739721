//! Source lines and inlined functions, from a file's DWARF.

use std::fs::File;
use std::io::Read;
use std::sync::Arc;

use addr2line::Context;
use gimli::{Dwarf, SectionId};
use object::elf::{ELFCOMPRESS_ZLIB, ELFCOMPRESS_ZSTD};
use object::read::ReadCache;
use object::read::elf::{CompressionHeader, SectionHeader};
use object::{LittleEndian as LE, ReadRef};
use rustc_hash::FxHashMap;

use super::demangle::{LONGEST_NAME, demangle};
use super::metered::{Meter, Metered};
use crate::elf::{self, Identity};

/// Those that lines and functions are in. The locations of variables are as large, and of no use here.
const SECTIONS: [SectionId; 10] = [
    SectionId::DebugInfo,
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];
/// The most that is read of one file, and the most that is kept of all between profiles.
const LARGEST_DWARF: u64 = 512 << 20;
const BUDGET: usize = 256 << 20;
const MOST_FILES: usize = 256;
const DEEPEST_INLINING: usize = 64;

/// A function, and a place in it.
#[derive(Debug, PartialEq)]
pub struct SourceFrame {
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: u32,
}

pub struct DebugInfo {
    context: Context<Metered>,
    meter: Arc<Meter>,
    size: usize,
}

impl DebugInfo {
    pub fn read<'a>(data: impl ReadRef<'a>) -> Option<Self> {
        elf::section(data, SectionId::DebugInfo.name())?;
        let mut room = LARGEST_DWARF;
        let mut sections = FxHashMap::default();
        for id in SECTIONS.into_iter().filter(|id| elf::section(data, id.name()).is_some()) {
            let bytes = section(data, id.name(), room)?;
            room -= bytes.len() as u64;
            sections.insert(id, bytes);
        }
        let size = (LARGEST_DWARF - room) as usize;
        let meter = Meter::new(size);
        let reader =
            |id| Metered::new(sections.get(&id).cloned().unwrap_or_default(), meter.clone());
        let dwarf = Dwarf::load(|id| Ok::<_, ()>(reader(id))).ok()?;
        Some(Self { context: Context::from_dwarf(dwarf).ok()?, meter, size })
    }

    /// The innermost function first, and the one that has a symbol last.
    pub fn frames(&self, address: u64) -> Vec<SourceFrame> {
        self.meter.enter();
        let Ok(mut found) = self.context.find_frames(address).skip_all_loads() else {
            return Vec::new();
        };
        let mut frames = Vec::new();
        loop {
            match found.next() {
                Ok(None) => return frames,
                Ok(Some(addr2line::Frame { function, location, .. }))
                    if frames.len() < DEEPEST_INLINING =>
                {
                    let file = location.as_ref().and_then(|location| location.file);
                    frames.push(SourceFrame {
                        function: function.and_then(|it| Some(demangle(&it.raw_name().ok()?))),
                        file: file
                            .map(|file| file[..file.floor_char_boundary(LONGEST_NAME)].into()),
                        line: location.and_then(|location| location.line).unwrap_or(0),
                    });
                }
                // The last would be taken for the outermost.
                _ => return Vec::new(),
            }
        }
    }
}

/// A section's contents, unpacked, unless they are larger than `room`.
fn section<'a>(data: impl ReadRef<'a>, name: &str, room: u64) -> Option<Arc<[u8]>> {
    let header = elf::section(data, name).filter(|header| header.sh_size(LE) <= room)?;
    let Some((format, offset, size)) = header.compression(LE, data).ok()? else {
        return header.data(LE, data).ok().map(Arc::from);
    };
    let (packed, mut bytes) = (data.read_bytes_at(offset, size).ok()?, Vec::new());
    let unpacker: Box<dyn Read> = match format.ch_type(LE) {
        ELFCOMPRESS_ZLIB => Box::new(flate2::bufread::ZlibDecoder::new(packed)),
        ELFCOMPRESS_ZSTD => Box::new(zstd::Decoder::with_buffer(packed).ok()?),
        _ => return None,
    };
    let size = Some(format.ch_size(LE)).filter(|&size| size <= room)?;
    unpacker.take(size).read_to_end(&mut bytes).ok()?;
    Some(bytes.into())
}

/// The files that have been read, by build.
#[derive(Default)]
pub struct SourceLines(FxHashMap<Identity, DebugInfo>);

impl SourceLines {
    /// The frames at each address. `files` gives all the files of the build.
    pub fn look_up(
        &mut self,
        build: &Identity,
        files: impl FnOnce() -> Vec<ReadCache<File>>,
        addresses: impl Iterator<Item = u64>,
    ) -> Vec<Vec<SourceFrame>> {
        let read = || files().into_iter().find_map(|file| DebugInfo::read(&file));
        let Some(info) = self.0.remove(build).or_else(read) else { return Vec::new() };
        let frames = addresses.map(|address| info.frames(address)).collect();
        let kept: usize = self.0.values().map(|info| info.size).sum();
        if kept + info.size > BUDGET || self.0.len() >= MOST_FILES {
            self.0.clear();
        }
        if info.size <= BUDGET && !info.meter.is_spent() {
            self.0.insert(build.clone(), info);
        }
        frames
    }
}
