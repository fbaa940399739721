//! Fills a stub's address space from the guest's page tables, as a processor fills its TLB.

mod disguises;
mod frames;
mod sensitive;
mod shadow;

use executor::paging::entry::{NO_EXECUTE, USER, WRITABLE};
use executor::paging::{FRAME, PAGE_MASK, PAGE_SIZE, is_canonical};

use self::disguises::Disguise;
pub use self::disguises::{Abilities, Disguises};
pub use self::frames::{Frames, Revocations, read_page};
pub use self::sensitive::{CPUID, READS_TSC, kind as sensitive_kind};
pub use self::shadow::Shadow;
use self::shadow::index_of;
use crate::memory::{EXECUTE, READ, RIGHTS, Space, TABLE_PAGES, WRITE, frame_of};
use crate::stub::layout::Region;

/// A miss also maps the pages around it, in an aligned window of this many. Linux's own is 16.
const WINDOW: usize = 32;

/// What came of an access that a stub could not make.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Miss {
    /// It can now.
    Mapped,
    /// The guest's page tables forbid it.
    Fault { is_present: bool },
    /// It is for the engine: it is to a device, to code, or to an address that the host keeps.
    Unmappable,
    /// It is a fetch from a page with a sensitive instruction.
    Unfit,
}

/// Maps pages for one stub.
pub struct Mapper<'a> {
    pub space: Space<'a>,
    pub region: Region,
    pub frames: &'a mut Frames,
    pub shadow: &'a mut Shadow,
    /// The stub's number among its vCPU's.
    pub stub: usize,
}

impl Mapper<'_> {
    /// Serves an access at `linear` that needs `right`.
    pub fn miss(&mut self, linear: u64, right: u64) -> Miss {
        if let Err(miss) = self.access(linear, right) {
            return miss;
        }
        let (page, index) = (linear & !PAGE_MASK, index_of(linear));
        let mut grants = [0; TABLE_PAGES];
        self.space.allowed_in_table(linear, &mut grants);
        let allowed = grants[index];
        let wanted = self.grantable(page, allowed, right == EXECUTE);
        let granted = self.shadow.table(linear)[index];
        // A patched copy stays, although the engine then has to make each read of the page.
        if granted & right != 0 || granted & RIGHTS == EXECUTE {
            return Miss::Unmappable;
        }
        if wanted & right == 0 {
            let is_unfit = right == EXECUTE && wanted != 0 && wanted & EXECUTE == 0;
            return if is_unfit { self.disguise(page, wanted) } else { Miss::Unmappable };
        }

        // The window grows for as long as its ends cost no further call.
        let mapped = *self.shadow.table(linear);
        let joins = |n: usize, next: usize| {
            grants[n] + PAGE_SIZE == grants[next] && mapped[n] | mapped[next] == 0
        };
        let window = if self.shadow.has_overflowed { 1 } else { WINDOW };
        let (mut first, mut last) = (index / window * window, index | (window - 1));
        while first > 0 && joins(first - 1, first) {
            first -= 1;
        }
        while last + 1 < TABLE_PAGES && joins(last, last + 1) {
            last += 1;
        }
        let start = page - (index - first) as u64 * PAGE_SIZE;
        for (n, page) in (first..=last).zip((start..).step_by(PAGE_SIZE as usize)) {
            grants[n] = match (mapped[n], grants[n]) {
                _ if n == index => wanted,
                (0, allowed @ 1..) => self.grantable(page, allowed, false),
                _ => 0,
            };
        }
        self.shadow.grant(start, &grants[first..=last]);
        Miss::Mapped
    }

    /// Watches `page` as code and returns its frame, if the guest can fetch from it.
    pub fn watch_code(&mut self, page: u64) -> Option<u64> {
        self.access(page, EXECUTE).ok().filter(|()| is_canonical(page))?;
        let physical = self.space.controls.walk(&self.space, page).ok()?.physical;
        self.space.ram.holds(physical, 1).then_some(())?;
        self.frames.watch_code(self.space.ram, frame_of(physical)).map(|_| frame_of(physical))
    }

    /// Maps a page that is being fetched from, if the sensitive instructions in it can be made to trap.
    fn disguise(&mut self, page: u64, readable: u64) -> Miss {
        let frame = frame_of(readable);
        if !self.frames.is_code(frame) || self.has_sensitive_edge(page) {
            return Miss::Unfit;
        }
        match self.frames.disguise(self.space.ram, frame) {
            Disguise::Traps(kinds) => {
                self.shadow.trap(kinds);
                self.shadow.grant(page, &[readable | EXECUTE]);
            }
            Disguise::Copy(offset) => self.shadow.grant_copy(page, readable & FRAME, offset),
            Disguise::None => return Miss::Unfit,
        }
        Miss::Mapped
    }

    /// Checks an access as the processor would, and sets the accessed and dirty bits.
    fn access(&self, linear: u64, right: u64) -> Result<(), Miss> {
        let Space { ram, controls } = self.space;
        let mut walk =
            controls.walk(&self.space, linear).map_err(|hole| match hole.is_reserved {
                true => Miss::Unmappable,
                false => Miss::Fault { is_present: false },
            })?;
        let is_allowed = walk.rights & USER != 0
            && (right != WRITE || walk.rights & WRITABLE != 0)
            && (right != EXECUTE || walk.rights & NO_EXECUTE == 0);
        if !is_allowed {
            return Err(Miss::Fault { is_present: true });
        }
        let is_set = walk.set_accessed(right == WRITE, |at, old, new| ram.exchange(at, old, new));
        if is_set { Ok(()) } else { Err(Miss::Unmappable) }
    }

    /// What the stub can be given of what is `allowed` for `page`. One that the guest may both write
    /// and execute is code if `is_fetched` or if it was before, and data otherwise.
    fn grantable(&mut self, page: u64, allowed: u64, is_fetched: bool) -> u64 {
        let (physical, frame) = (allowed & FRAME, frame_of(allowed));
        if allowed == 0 || !self.region.leaves_free(page) || !self.space.ram.holds(physical, 1) {
            return 0;
        }
        let is_code = is_fetched || allowed & WRITE == 0 || self.frames.is_code(frame);
        let more = if allowed & EXECUTE != 0 && is_code {
            let is_fit = self.frames.watch_code(self.space.ram, frame) == Some(true);
            u64::from(is_fit && !self.has_sensitive_edge(page)) * EXECUTE
        } else {
            u64::from(allowed & WRITE != 0 && self.frames.allow_writing(frame, self.stub)) * WRITE
        };
        physical | READ | more
    }

    /// An opcode that straddles two pages needs both, so it is enough to look as each is mapped.
    fn has_sensitive_edge(&self, page: u64) -> bool {
        [page, page + PAGE_SIZE].into_iter().any(|edge| {
            let before = self.space.peek(edge - 2).filter(|bytes| bytes.contains(&0x0F));
            before.is_some_and(|before| {
                self.space.peek(edge).is_some_and(|after| sensitive::straddles(before, after))
            })
        })
    }
}
