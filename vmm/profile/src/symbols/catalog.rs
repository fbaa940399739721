//! The host's ELF files, by build. They are indexed only once an image is in want of one.

use std::fs::{self, File};
use std::ops::ControlFlow;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use object::read::ReadCache;
use rustc_hash::FxHashMap;
use rustix::fs::{FileType, Mode, OFlags, Stat};
use sync::lock;

use super::table::Table;
use crate::elf::{self, Header, Identity, MAGIC};

const MOST_OPENED_FILES: usize = 16_384;
const MOST_BUILDS: usize = 1 << 18;
const MOST_FILES_OF_A_BUILD: usize = 8;
/// The size of all the symbol tables that are kept between profiles.
const TABLE_BUDGET: u64 = 256 << 20;
/// A missing file has the folders searched again, but no more often than this.
const SEARCH_INTERVAL: Duration = Duration::from_secs(60);
/// Where a distribution's debug packages put their files.
const DEBUG_FILES: &str = "/usr/lib/debug/.build-id";

type Inode = (u64, u64);

fn inode(status: &Stat) -> Inode {
    (status.st_dev, status.st_ino)
}

fn link_to(file: &impl AsRawFd) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

/// The ELF files that the guest has opened since the catalog last looked.
#[derive(Default)]
pub struct OpenedFiles(Mutex<FxHashMap<PathBuf, Inode>>);

impl OpenedFiles {
    pub fn note(&self, file: BorrowedFd<'_>) {
        let mut magic = [0; MAGIC.len()];
        if rustix::io::pread(file, &mut magic, 0).is_ok()
            && magic == MAGIC
            && let (Ok(path), Ok(status)) = (fs::read_link(link_to(&file)), rustix::fs::fstat(file))
        {
            let mut files = lock(&self.0);
            if files.len() < MOST_OPENED_FILES {
                files.insert(path, inode(&status));
            }
        }
    }
}

#[derive(Clone, PartialEq)]
struct Entry {
    path: PathBuf,
    inode: Inode,
    has_code_bytes: bool,
}

impl Entry {
    fn open(&self, identity: &Identity) -> Option<ReadCache<File>> {
        let data = ReadCache::new(open(&self.path, Some(self.inode))?.0);
        // The file may have been rewritten since it was indexed.
        identify(&data)?.1.contains(identity).then_some(data)
    }
}

/// The best that the host has for a build.
#[derive(Clone, Default)]
pub struct Found {
    pub path: Option<PathBuf>,
    pub table: Option<Table>,
}

/// How far a search of the folders has come.
#[derive(Clone, Copy, Debug)]
pub struct SearchProgress {
    /// How many of their entries it has looked at.
    pub files: u64,
    /// How long it has taken.
    pub elapsed: Duration,
}

pub type SearchWatcher = Box<dyn FnMut(SearchProgress) -> ControlFlow<()> + Send>;

#[derive(Default)]
pub struct Catalog {
    pub watcher: Option<SearchWatcher>,
    folders: Vec<PathBuf>,
    searched: Option<Instant>,
    files: FxHashMap<Identity, Vec<Entry>>,
    found: FxHashMap<Identity, Found>,
}

impl Catalog {
    pub fn add_folder(&mut self, path: PathBuf) {
        self.folders.push(path);
    }

    /// Returns `None` if it is no program, library or debug file.
    pub fn add_file(&mut self, path: &Path) -> Option<()> {
        self.index(path, None)
    }

    fn index(&mut self, path: &Path, expected: Option<Inode>) -> Option<()> {
        let (file, inode) = open(path, expected)?;
        let (header, identities) = identify(&ReadCache::new(file))?;
        let entry = Entry { path: path.into(), inode, has_code_bytes: header.has_code_bytes };
        for identity in identities {
            if self.files.len() >= MOST_BUILDS {
                break;
            }
            let entries = self.files.entry(identity.clone()).or_default();
            if !entries.contains(&entry) {
                entries.truncate(MOST_FILES_OF_A_BUILD - 1);
                entries.push(entry.clone());
                // It may have more names than the file that was used so far.
                self.found.retain(|build, found| *build != identity || is_complete(found));
            }
        }
        Some(())
    }

    pub fn find(&mut self, identity: &Identity, opened: &OpenedFiles) -> Found {
        if !self.found.get(identity).is_some_and(is_complete) {
            self.catch_up(identity, opened);
        }
        if let Some(found) = self.found.get(identity) {
            return found.clone();
        }
        let entries = self.files.get(identity).map_or(&[][..], Vec::as_slice);
        let tables = entries.iter().filter_map(|entry| Table::of_elf(&entry.open(identity)?));
        let found = Found {
            path: entries.iter().min_by_key(|entry| !entry.has_code_bytes).map(|e| e.path.clone()),
            table: tables.max_by_key(|table| (table.is_complete, table.size())),
        };
        let tables = self.found.values().filter_map(|found| found.table.as_ref());
        if tables.map(Table::size).sum::<u64>() > TABLE_BUDGET {
            self.found.clear();
        }
        self.found.insert(identity.clone(), found.clone());
        found
    }

    /// A file of the build that has its code, and so its unwind tables.
    pub fn code_file(&mut self, identity: &Identity, opened: &OpenedFiles) -> Option<File> {
        let first = |this: &Self| {
            let mut entries = this.files.get(identity)?.iter().filter(|it| it.has_code_bytes);
            entries.find_map(|entry| entry.open(identity)).map(ReadCache::into_inner)
        };
        first(self).or_else(|| {
            self.catch_up(identity, opened);
            first(self)
        })
    }

    /// Every file of a build that [`find`](Self::find) has been asked for.
    pub fn files(&self, identity: &Identity) -> Vec<ReadCache<File>> {
        self.files.get(identity).into_iter().flatten().filter_map(|it| it.open(identity)).collect()
    }

    fn catch_up(&mut self, wanted: &Identity, opened: &OpenedFiles) {
        if self.searched.is_none_or(|then| then.elapsed() >= SEARCH_INTERVAL) {
            self.search_folders();
            self.searched = Some(Instant::now());
        }
        let opened = std::mem::take(&mut *lock(&opened.0));
        for (path, inode) in opened {
            self.index(&path, Some(inode));
        }
        if let Some((folder, name)) = wanted.to_string().split_at_checked(2) {
            self.index(Path::new(&format!("{DEBUG_FILES}/{folder}/{name}.debug")), None);
        }
    }

    /// Links to files are followed. Links to folders are not, since they can form a loop.
    fn search_folders(&mut self) {
        let (mut folders, started, mut files) = (self.folders.clone(), Instant::now(), 0);
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                let progress = SearchProgress { files, elapsed: started.elapsed() };
                if self.watcher.as_mut().is_some_and(|watch| watch(progress).is_break()) {
                    return;
                }
                files += 1;
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    folders.push(entry.path());
                } else {
                    self.index(&entry.path(), None);
                }
            }
        }
    }
}

fn is_complete(found: &Found) -> bool {
    found.table.as_ref().is_some_and(|table| table.is_complete)
}

/// Opens a regular file. The guest may be able to put a FIFO, or a link to anything, in its place.
fn open(path: &Path, expected: Option<Inode>) -> Option<(File, Inode)> {
    let handle = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let status = rustix::fs::fstat(&handle).ok()?;
    let is_regular = FileType::from_raw_mode(status.st_mode) == FileType::RegularFile;
    (is_regular && expected.is_none_or(|expected| expected == inode(&status))).then_some(())?;
    Some((File::open(link_to(&handle)).ok()?, inode(&status)))
}

/// A file's header, and each identity that it could have in a guest, where only one page is read.
fn identify(data: &ReadCache<File>) -> Option<(Header, Vec<Identity>)> {
    let header = Header::parse(data)?;
    let in_guest = Header::parse(&elf::first_page(data)?[..]).map(|header| header.identity);
    let mut identities: Vec<_> = in_guest.into_iter().chain([header.identity.clone()]).collect();
    identities.dedup();
    Some((header, identities))
}
