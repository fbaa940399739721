//! Works out which image, and which place in it, a guest address belongs to.
//!
//! An address means nothing once its process has gone, so this is done as each sample is taken.
//! The answer is remembered by physical page: every process that runs a file maps the same pages of
//! it, including one that has never touched the file's header.

mod relatives;
mod search;

use std::collections::VecDeque;
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use sync::lock;

pub use self::relatives::Finder;
use self::relatives::Request;
use self::search::{Allowance, Found};
use crate::elf::{self, Header, Identity, Segment};
use crate::guest::kernel::{IMAGE_WINDOW, LINKED_TEXT, Placement};
use crate::guest::{Memory, PAGE_SIZE, Page, Space, page_of};

const MOST_IMAGES: usize = 16_384;
const MOST_KERNELS: usize = 8;
const MOST_PAGES: usize = 65_536;
const RECENT_BASES: usize = 16;
const WAITING_REQUESTS: usize = 256;
/// The page-table look-ups that one sample may spend on searching for headers.
const SAMPLE_ALLOWANCE: u32 = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ImageId(u32);

/// A program, a library or a kernel.
#[derive(Debug)]
pub struct Image {
    pub header: Header,
    /// A kernel has no ELF header in memory. Its `header` is made up, and lacks its build id.
    pub kernel: Option<Placement>,
    /// Whether it was first seen where Linux puts a process's own program.
    pub is_program: bool,
}

/// A physical page and its contents. The guest reuses pages, so the address alone will not do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PageKey(u64);

/// What is known of a code address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Frame {
    /// The address is the one that the image was linked for.
    Known(ImageId, u64),
    /// The page's image may yet be found.
    Pending(PageKey, u64),
    Unknown(u64),
}

impl Frame {
    /// The frame `offset` bytes into the page that this one starts.
    fn plus(self, offset: u64) -> Self {
        match self {
            Self::Known(image, page) => Self::Known(image, page | offset),
            Self::Pending(key, page) => Self::Pending(key, page | offset),
            Self::Unknown(page) => Self::Unknown(page | offset),
        }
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
}

impl Images {
    /// The finder is to be run on a thread of its own.
    pub fn new(memory: Arc<dyn Memory>, fixed: Option<Header>) -> (Arc<Self>, Finder) {
        let mut tables = Tables::default();
        let fixed = fixed.and_then(|header| {
            let id =
                tables.add(Image { header: header.clone(), kernel: None, is_program: true })?;
            Some((header, id))
        });
        let (requests, receiver) = mpsc::sync_channel(WAITING_REQUESTS);
        let images = Arc::new(Self { tables: Mutex::new(tables), fixed, requests });
        let finder = Finder::new(Arc::downgrade(&images), memory, receiver);
        (images, finder)
    }

    pub fn get(&self, id: ImageId) -> Arc<Image> {
        lock(&self.tables).images[id.0 as usize].clone()
    }

    /// Gives a pending frame its image, or gives up on it.
    pub fn settle(&self, frame: Frame) -> Frame {
        let Frame::Pending(key, address) = frame else { return frame };
        match lock(&self.tables).pages.get(&key) {
            Some(&Owner::Known(image, page)) => Frame::Known(image, page).plus(address % PAGE_SIZE),
            _ => Frame::Unknown(address),
        }
    }

    /// A locator for one sample's addresses.
    pub fn locator<'a>(&'a self, space: Space<'a>) -> Locator<'a> {
        Locator { images: self, space, seen: Vec::new(), allowance: Allowance(SAMPLE_ALLOWANCE) }
    }

    /// Notes that the linear `page`, known by `key`, is part of what was `found`.
    fn claim(&self, key: PageKey, page: u64, found: Found) -> Option<Frame> {
        // Linux maps libraries near the top of the address space, and programs well below.
        const LIBRARIES: [std::ops::Range<u64>; 2] = [0xE000_0000..1 << 32, 0x7000 << 32..1 << 47];
        let (linked, Found { base, header }) = (found.linked(page), found);
        let mut tables = lock(&self.tables);
        let id = match tables.by_header.get(&header) {
            Some(&id) => id,
            None => {
                let is_program = !LIBRARIES.iter().any(|range| range.contains(&base));
                let id = tables.add(Image { header: header.clone(), kernel: None, is_program })?;
                tables.by_header.insert(header, id);
                id
            }
        };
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

/// Locates addresses in a space that is standing still, with a bound on the work.
pub struct Locator<'a> {
    images: &'a Images,
    space: Space<'a>,
    seen: Vec<(u64, Frame)>,
    allowance: Allowance,
}

impl Locator<'_> {
    pub fn locate(&mut self, address: u64) -> Frame {
        let page = page_of(address);
        let frame = match self.seen.iter().find(|seen| seen.0 == page) {
            Some(&(_, frame)) => frame,
            None => {
                let frame = self.locate_page(page).unwrap_or(Frame::Unknown(page));
                self.seen.push((page, frame));
                frame
            }
        };
        frame.plus(address % PAGE_SIZE)
    }

    /// Each linear page that was asked about, and its frame.
    pub fn into_pages(self) -> Vec<(u64, Frame)> {
        self.seen
    }

    fn locate_page(&mut self, page: u64) -> Option<Frame> {
        if let Some((header, id)) = &self.images.fixed
            && header.segment(page).is_some()
        {
            return Some(Frame::Known(*id, page));
        }
        let mapped = self.space.page(page).ok()?;
        if IMAGE_WINDOW.contains(&page) {
            self.locate_in_kernel(page, mapped)
        } else if mapped.is_user && !mapped.is_writable {
            self.locate_in_file(page, mapped)
        } else {
            None
        }
    }

    fn locate_in_kernel(&mut self, page: u64, mapped: Page) -> Option<Frame> {
        let mut tables = lock(&self.images.tables);
        let known = tables.kernels.iter().rev().find(|known| known.0.holds(page, mapped.physical));
        let (placement, id) = match known {
            Some(&known) => known,
            None if tables.kernels.len() < MOST_KERNELS && self.allowance.take_all() => {
                let placement = Placement::find(&self.space)?;
                placement.holds(page, mapped.physical).then_some(())?;
                let (start, end) = (LINKED_TEXT, LINKED_TEXT + placement.length);
                let header = Header {
                    identity: Identity::Digest(placement.text),
                    base: start,
                    code: vec![Segment { start, end, file_offset: 0 }],
                    has_code_bytes: true,
                };
                let id =
                    tables.add(Image { header, kernel: Some(placement), is_program: false })?;
                tables.kernels.push((placement, id));
                (placement, id)
            }
            None => return None,
        };
        Some(Frame::Known(id, page - placement.text + LINKED_TEXT))
    }

    fn locate_in_file(&mut self, page: u64, mapped: Page) -> Option<Frame> {
        let mut contents = [0; PAGE_SIZE as usize];
        self.space.memory.read(mapped.physical, &mut contents).then_some(())?;
        let key = PageKey(elf::digest(&contents) ^ mapped.physical);
        let (pending, root) = (Some(Frame::Pending(key, page)), self.space.root);
        match lock(&self.images.tables).pages.get(&key) {
            Some(&Owner::Known(image, linked)) => return Some(Frame::Known(image, linked)),
            Some(&Owner::NotIn(tried)) if tried == root => return pending,
            _ => {}
        }
        let likely = self.images.likely_bases(page);
        if let Some(found) = search::header_of(&self.space, page, &likely, &mut self.allowance) {
            return self.images.claim(key, page, found);
        }
        // Under the lock, so that this cannot overwrite the finder's answer.
        let mut tables = lock(&self.images.tables);
        let request = Request { root, page, physical: mapped.physical, key };
        let is_known = matches!(tables.pages.get(&key), Some(Owner::Known(..)));
        if !is_known && self.images.requests.try_send(request).is_ok() {
            tables.set_owner(key, Owner::NotIn(root));
        }
        pending
    }
}
