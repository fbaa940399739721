//! The searches that are too long for a vCPU to wait for.
//!
//! Linux does not copy a file's page-table entries at a fork, so a child may never map the header of
//! its own program. Its parent has it, at the same address, and may be asleep and never sampled.
//! So this looks through RAM for the guest's other address spaces, and takes the header from one
//! that has the same physical pages of code in the same place.

use std::sync::mpsc::Receiver;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use super::search::{self, Allowance, Found};
use super::{Images, PageKey};
use crate::guest::{Memory, PAGE_SIZE, Paging, Space};
use crate::thread_time;

const MOST_SPACES: usize = 65_536;
/// The page-table look-ups for one request, and for one address space within that.
const REQUEST_ALLOWANCE: u32 = 1 << 20;
const SPACE_ALLOWANCE: u32 = 1 << 17;
/// A space that has no table this near to the page is no relative.
const LARGEST_HOLE: u64 = 2 << 20;
/// Over time, the finder takes at most one part in this many of a host CPU.
const DUTY_CYCLE: u32 = 400;
/// The CPU time that it can save up.
const BURST: Duration = Duration::from_secs(1);
/// RAM is searched again for the sake of one address space only after this long.
const SEARCH_LIFETIME: Duration = Duration::from_secs(10);

/// A page of code whose header a sample did not find.
pub struct Request {
    pub root: u64,
    pub page: u64,
    pub physical: u64,
    pub key: PageKey,
}

pub struct Finder {
    images: Weak<Images>,
    memory: Arc<dyn Memory>,
    requests: Receiver<Request>,
    /// The address spaces that the last search of RAM found, and when that was.
    roots: Vec<u64>,
    searched: Option<Instant>,
}

impl Finder {
    pub(super) fn new(
        images: Weak<Images>,
        memory: Arc<dyn Memory>,
        requests: Receiver<Request>,
    ) -> Self {
        Self { images, memory, requests, roots: Vec::new(), searched: None }
    }

    /// Serves requests until the images are dropped, and reports the CPU time of each.
    pub fn run(mut self, mut spent: impl FnMut(Duration)) {
        let mut paid_off = Instant::now();
        while let Ok(request) = self.requests.recv() {
            let start = thread_time();
            self.serve(&request);
            let cost = thread_time().saturating_sub(start);
            spent(cost);
            let now = Instant::now();
            paid_off = paid_off.max(now) + cost * DUTY_CYCLE;
            thread::sleep((paid_off - now).saturating_sub(BURST * DUTY_CYCLE));
        }
    }

    fn serve(&mut self, request: &Request) -> Option<()> {
        let images = self.images.upgrade()?;
        let (memory, likely) = (self.memory.clone(), images.likely_bases(request.page));
        let space = Space::new(&*memory, Paging::FourLevel, request.root);
        let mut allowance = Allowance(REQUEST_ALLOWANCE);
        let mut among = |roots: &[u64]| {
            roots.iter().find_map(|&root| ask(&space, root, request, &likely, &mut allowance))
        };
        let is_current = self.roots.contains(&request.root)
            && self.searched.is_some_and(|then| then.elapsed() < SEARCH_LIFETIME);
        let found = among(&[request.root]).or_else(|| among(&self.roots)).or_else(|| {
            (!is_current).then_some(())?;
            (self.roots, self.searched) = (address_spaces(&space)?, Some(Instant::now()));
            among(&self.roots)
        })?;
        images.claim(request.key, request.page, found).map(drop)
    }
}

/// The header that the space at `root` has for the request's page, if it is the same file.
fn ask(
    asker: &Space,
    root: u64,
    request: &Request,
    likely: &[u64],
    total: &mut Allowance,
) -> Option<Found> {
    let other = Space::new(asker.memory, Paging::FourLevel, root);
    let has_same_page = match other.page(request.page) {
        Ok(page) if page.physical == request.physical => true,
        Err(hole) if hole.size <= LARGEST_HOLE && root != asker.root => false,
        _ => return None,
    };
    let granted = total.0.min(SPACE_ALLOWANCE);
    let mut allowance = Allowance(granted);
    let found = search::header_of(&other, request.page, likely, &mut allowance).filter(|found| {
        has_same_page || shares_code(asker, &other, found, request, &mut allowance)
    });
    total.take(granted - allowance.0);
    found
}

/// Whether two spaces have some page of `found`'s code in common.
fn shares_code(
    asker: &Space,
    other: &Space,
    found: &Found,
    request: &Request,
    allowance: &mut Allowance,
) -> bool {
    let physical = |space: &Space, page| space.page(page).ok().map(|page| page.physical);
    let code = found.header.code.iter();
    let mut pages = code
        .flat_map(|segment| (segment.start..segment.end).step_by(PAGE_SIZE as usize))
        .take_while(|_| allowance.take(1))
        .map(|linked| found.linear(linked));
    pages.any(|page| physical(asker, page).is_some_and(|own| physical(other, page) == Some(own)))
        // The asker may have ended since, and its tables be another process's.
        && physical(asker, request.page) == Some(request.physical)
}

/// Every page of RAM that maps the kernel as `space`'s top table does.
fn address_spaces(space: &Space) -> Option<Vec<u64>> {
    let entry = Some(space.kernel_entry()?);
    let pages = space.memory.ranges().into_iter().flat_map(|ram| ram.step_by(PAGE_SIZE as usize));
    let is_root =
        |&root: &u64| Space::new(space.memory, Paging::FourLevel, root).kernel_entry() == entry;
    Some(pages.filter(is_root).take(MOST_SPACES).collect())
}
