//! Works out which image, and which place in it, a guest address belongs to.
//!
//! An address means nothing once its process has gone, so this is done as each sample is taken. Where
//! the kernel's own list of mappings can be read, that gives the file. Otherwise the page tables do, and
//! the answer is remembered by physical page: every process that runs a file maps the same pages of
//! it, including one that has never touched the file's header.

mod locator;
mod relatives;
mod search;

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex, OnceLock};

use rustc_hash::{FxBuildHasher, FxHashMap};
use sync::lock;

pub use self::locator::{Locator, Region};
pub use self::relatives::Finder;
use self::relatives::Request;
use self::search::Found;
use crate::elf::{Header, Identity, Segment};
use crate::guest::kernel::{LINKED_TEXT, Placement};
use crate::guest::linux::Linux;
use crate::guest::linux::loaded::Loaded;
use crate::guest::linux::page_cache::FileKey;
use crate::guest::{Memory, PAGE_SIZE, Space};

const MOST_IMAGES: usize = 16_384;
const MOST_KERNELS: usize = 8;
const MOST_PAGES: usize = 65_536;
const RECENT_BASES: usize = 16;
const WAITING_REQUESTS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ImageId(pub u32);

/// A program, a library, a kernel or something that a kernel has loaded.
#[derive(Debug)]
pub struct Image {
    /// Ring 0's code has no ELF header in memory. This is then made up, and lacks a build id.
    pub header: Header,
    pub kind: Kind,
}

#[derive(Debug)]
pub enum Kind {
    /// It was first seen where Linux puts a process's own program.
    Program,
    Library,
    /// With what it says of itself, once it has been examined.
    Kernel(Placement, OnceLock<Arc<Linux>>),
    Loaded(Loaded, Arc<Linux>),
}

impl Image {
    fn in_ring_0(digest: u64, Range { start, end }: Range<u64>, kind: Kind) -> Self {
        let (identity, code) =
            (Identity::Digest(digest), vec![Segment { start, end, file_offset: 0 }]);
        Self { header: Header { identity, base: start, code, has_code_bytes: true }, kind }
    }

    pub fn is_program(&self) -> bool {
        matches!(self.kind, Kind::Program)
    }

    pub fn is_in_ring_0(&self) -> bool {
        matches!(self.kind, Kind::Kernel(..) | Kind::Loaded(..))
    }
}

/// A physical page and its contents. The guest reuses pages, so the address alone will not do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PageKey(pub u64);

/// What is known of a code address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Frame {
    /// The address is the one that the image was linked for.
    Known(ImageId, u64),
    /// The page's image may yet be found.
    Pending(PageKey, u64),
    /// The process with this id has made the code itself.
    Generated(u32, u64),
    Unknown(u64),
}

impl Frame {
    pub fn address(mut self) -> u64 {
        *self.address_mut()
    }

    fn address_mut(&mut self) -> &mut u64 {
        let (Self::Known(_, it)
        | Self::Pending(_, it)
        | Self::Generated(_, it)
        | Self::Unknown(it)) = self;
        it
    }

    /// The frame `offset` bytes on.
    fn plus(mut self, offset: u64) -> Self {
        *self.address_mut() = self.address().wrapping_add(offset);
        self
    }
}

#[derive(Clone, Copy)]
enum Owner {
    Known(ImageId, u64),
    /// The address space with this root did not show whose page it is.
    NotIn(u64),
}

#[derive(Default)]
struct Tables {
    images: Vec<Arc<Image>>,
    by_header: FxHashMap<Header, ImageId>,
    kernels: Vec<(Placement, ImageId)>,
    pages: FxHashMap<PageKey, Owner>,
    /// The guest's files, each with the digest of its first page.
    files: FxHashMap<FileKey, (u64, ImageId)>,
    /// The images of ring 0 that are yet to be read.
    unread: Vec<ImageId>,
    /// Where headers were lately found. Trying these spares a large program a long search.
    recent_bases: VecDeque<(u64, ImageId)>,
}

impl Tables {
    fn add(&mut self, image: Image) -> Option<ImageId> {
        (self.images.len() < MOST_IMAGES).then(|| {
            self.images.push(Arc::new(image));
            ImageId(self.images.len() as u32 - 1)
        })
    }

    /// The image with this header, which `make` gives if there is none yet.
    fn intern(&mut self, header: &Header, make: impl FnOnce() -> Kind) -> Option<ImageId> {
        self.by_header.get(header).copied().or_else(|| {
            let image = Image { header: header.clone(), kind: make() };
            let is_in_ring_0 = image.is_in_ring_0();
            let id = self.add(image)?;
            self.by_header.insert(header.clone(), id);
            self.unread.extend(is_in_ring_0.then_some(id));
            Some(id)
        })
    }

    fn set_file(&mut self, key: FileKey, digest: u64, id: ImageId) {
        if self.files.len() >= MOST_IMAGES {
            self.files.clear();
        }
        self.files.insert(key, (digest, id));
    }

    fn set_owner(&mut self, key: PageKey, owner: Owner) {
        if self.pages.len() >= MOST_PAGES {
            self.pages.clear();
        }
        self.pages.insert(key, owner);
    }
}

/// All the images seen in one guest.
pub struct Images {
    tables: Mutex<Tables>,
    /// A guest that is one ELF file, running at the addresses that it was linked for.
    fixed: Option<(Header, ImageId)>,
    requests: SyncSender<Request>,
    has_unread: AtomicBool,
}

impl Images {
    /// The finder is to be run on a thread of its own.
    pub fn new(memory: Arc<dyn Memory>, fixed: Option<Header>) -> (Arc<Self>, Finder) {
        let mut tables = Tables::default();
        let fixed = fixed.and_then(|header| {
            let id = tables.add(Image { header: header.clone(), kind: Kind::Program })?;
            Some((header, id))
        });
        let (requests, receiver) = mpsc::sync_channel(WAITING_REQUESTS);
        let images = Arc::new(Self {
            tables: Mutex::new(tables),
            fixed,
            requests,
            has_unread: false.into(),
        });
        let finder = Finder::new(Arc::downgrade(&images), memory, receiver);
        (images, finder)
    }

    pub fn get(&self, id: ImageId) -> Arc<Image> {
        lock(&self.tables).images[id.0 as usize].clone()
    }

    /// Whether the guest is one ELF file, and so has no Linux.
    pub fn is_fixed(&self) -> bool {
        self.fixed.is_some()
    }

    /// Gives a pending frame its image, if that has been found.
    pub fn settle_if_known(&self, frame: Frame) -> Frame {
        let Frame::Pending(key, address) = frame else { return frame };
        match lock(&self.tables).pages.get(&key) {
            Some(&Owner::Known(image, page)) => Frame::Known(image, page).plus(address % PAGE_SIZE),
            _ => frame,
        }
    }

    /// Gives a pending frame its image, or gives up on it.
    pub fn settle(&self, frame: Frame) -> Frame {
        match self.settle_if_known(frame) {
            Frame::Pending(_, address) => Frame::Unknown(address),
            frame => frame,
        }
    }

    /// Whether a kernel or a module has been seen since [`take_unread`](Self::take_unread).
    pub fn has_unread(&self) -> bool {
        self.has_unread.load(SeqCst)
    }

    pub fn take_unread(&self) -> Vec<Arc<Image>> {
        self.has_unread.store(false, SeqCst);
        let unread = std::mem::take(&mut lock(&self.tables).unread);
        unread.into_iter().map(|id| self.get(id)).collect()
    }

    /// The known kernel that `space` maps.
    fn kernel_in(&self, space: &Space) -> Option<(Placement, ImageId)> {
        let is_mapped = |&(it, _): &(Placement, _)| space.physical(it.text) == Some(it.physical);
        lock(&self.tables).kernels.iter().rev().copied().find(is_mapped)
    }

    fn add_kernel(&self, placement: Placement) -> Option<(Placement, ImageId)> {
        (lock(&self.tables).kernels.len() < MOST_KERNELS).then_some(())?;
        let digest = FxBuildHasher.hash_one((placement.text, placement.physical));
        let kind = Kind::Kernel(placement, OnceLock::new());
        let code = LINKED_TEXT..LINKED_TEXT + placement.length;
        let kernel = (placement, self.add_ring_0(Image::in_ring_0(digest, code, kind))?);
        let mut tables = lock(&self.tables);
        tables.kernels.retain(|known| *known != kernel);
        tables.kernels.push(kernel);
        Some(kernel)
    }

    fn add_loaded(&self, loaded: Loaded, linux: &Arc<Linux>) -> Option<ImageId> {
        let (digest, range) = (FxBuildHasher.hash_one(&loaded), loaded.range.clone());
        self.add_ring_0(Image::in_ring_0(digest, range, Kind::Loaded(loaded, linux.clone())))
    }

    fn add_ring_0(&self, Image { header, kind }: Image) -> Option<ImageId> {
        let mut tables = lock(&self.tables);
        let id = tables.intern(&header, || kind);
        self.has_unread.store(!tables.unread.is_empty(), SeqCst);
        id
    }

    /// The image of a file that is mapped at `base`.
    fn add_file(&self, header: &Header, base: u64) -> Option<ImageId> {
        // Linux maps libraries near the top of the address space, and programs well below.
        const LIBRARIES: [Range<u64>; 2] = [0xE000_0000..1 << 32, 0x7000 << 32..1 << 47];
        let is_library = LIBRARIES.iter().any(|range| range.contains(&base));
        lock(&self.tables).intern(header, || if is_library { Kind::Library } else { Kind::Program })
    }

    /// Notes that the linear `page`, known by `key`, is part of what was `found`.
    fn claim(&self, key: PageKey, page: u64, found: Found) -> Option<Frame> {
        let (linked, Found { base, header }) = (found.linked(page), found);
        let id = self.add_file(&header, base)?;
        let mut tables = lock(&self.tables);
        if !tables.recent_bases.contains(&(base, id)) {
            tables.recent_bases.truncate(RECENT_BASES - 1);
            tables.recent_bases.push_front((base, id));
        }
        tables.set_owner(key, Owner::Known(id, linked));
        Some(Frame::Known(id, linked))
    }

    /// The recent bases at which an image would have code at `page`.
    fn likely_bases(&self, page: u64) -> Vec<u64> {
        let tables = lock(&self.tables);
        let covers = |&&(base, id): &&(u64, ImageId)| {
            let header = &tables.images[id.0 as usize].header;
            header.segment(page.wrapping_sub(base).wrapping_add(header.base)).is_some()
        };
        tables.recent_bases.iter().filter(covers).map(|&(base, _)| base).collect()
    }
}
