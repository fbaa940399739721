//! One stub's translations: the pages that they were made from, and the links between them.

mod points;
mod stale;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, btree_map};

use executor::paging::{PAGE_MASK, PAGE_SIZE};
use rustc_hash::FxHashMap;
use vpmu::BranchKind;
use zerocopy::IntoBytes;

use super::log::{Entry, Logging};
use super::point::Link;
use super::trace::{Builder, HLT};
use super::transfer::{BEFORE_CHECK, CHECK_SIZE, JUMP_SIZE, LANDING_SIZE, bucket};
use crate::mapping::{Mapper, read_page};
use crate::stub::layout::{CODE, HUGE_PAGE, LOG, RETURNS, Region, SPILLS, TARGETS};
use crate::stub::{Call, Slot};

/// A miss costs as much as translating about this many traces, so that many are made ahead.
const AHEAD: usize = 32;
/// So many more may follow, if each can then fall into the next.
const MOST_IN_LINE: usize = 32;
/// More than the code and the exits that one miss adds.
const LARGEST_CODE: u32 = 1 << 19;
const MOST_EXITS: usize = 1 << 10;
/// The most pages of guest code that are copied.
const MOST_PAGES: usize = 1 << 14;
/// How much of a huge page the code fills before it asks for one.
const WORTH_HUGE: u64 = 1 << 17;
const LONGEST_INSTRUCTION: usize = 15;
/// A HLT, at which every chain of checks ends.
const NO_TARGET: u32 = CODE.start as u32;

/// How code came to want a translation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    FromOutside,
    /// By a link that is not made yet.
    Linked(Link),
    /// By an indirect branch, which could not find it.
    Indirect,
}

impl Arrival {
    fn head(self) -> Head {
        match self {
            Self::Indirect => Head::Check,
            Self::Linked(Link { is_call: true, .. }) => Head::Landing,
            _ => Head::None,
        }
    }
}

/// What comes before a trace's body, as its size.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
enum Head {
    None = 0,
    /// For direct calls.
    Landing = LANDING_SIZE as u8,
    /// For indirect branches.
    Check = (BEFORE_CHECK + CHECK_SIZE) as u8,
}

struct Page {
    frame: u64,
    /// A copy, with the start of the next page if an instruction has needed that.
    bytes: Vec<u8>,
    traces: Vec<u32>,
}

/// A piece of host code. They lie in the order in which they were made.
#[derive(Clone, Copy)]
struct Trace {
    rip: u64,
    /// Where its body begins.
    start: u32,
    first_exit: u32,
    head: Head,
    /// Otherwise the body is only a link to the real trace.
    is_live: bool,
}

#[derive(Clone, Copy)]
enum Target {
    Translated(u32),
    /// The latest of the links that wait for it, in `waiting`.
    Awaited(u32),
}

pub struct Translations {
    pub(super) region: Region,
    /// Buffers for the end of the log, and for a piece of the rest.
    pub(super) entries: Vec<Entry>,
    pub(super) older: Vec<Entry>,
    builder: Builder,
    pages: BTreeMap<u64, Page>,
    traces: Vec<Trace>,
    /// Each exit's trace, its distance from the start of that, and its kind.
    exits: Vec<(u32, u16, Option<BranchKind>)>,
    /// By the guest's address, and whether it is for calls.
    targets: FxHashMap<(u64, bool), Target>,
    /// Lists of links: a site, and the one before it.
    waiting: Vec<(u32, Option<u32>)>,
    end: u32,
}

impl Translations {
    /// Starts afresh in `slot`.
    pub fn new(region: Region, slot: &Slot, logging: Logging) -> Self {
        slot.erase(SPILLS.start..CODE.end);
        let mut builder = Builder::new(logging);
        builder.begin(NO_TARGET, 0);
        builder.code.push(HLT);
        builder.finish_return(0);
        slot.write(NO_TARGET.into(), &builder.code);
        Self {
            region,
            entries: Vec::new(),
            older: Vec::new(),
            end: builder.position(),
            builder,
            pages: BTreeMap::new(),
            traces: Vec::new(),
            exits: vec![(0, 0, None)],
            targets: FxHashMap::default(),
            waiting: Vec::new(),
        }
    }

    /// What the stub whose slot has this `number` must map to run them.
    pub fn mappings(region: Region, number: usize) -> [Call; 4] {
        use libc::{PROT_EXEC, PROT_READ, PROT_WRITE};
        [
            (SPILLS.start..RETURNS.end, PROT_WRITE),
            (LOG, PROT_WRITE),
            (TARGETS, 0),
            (CODE, PROT_EXEC),
        ]
        .map(|(part, more)| Call::map_own(region, number, part, PROT_READ | more))
    }

    pub fn logging(&self) -> Logging {
        self.builder.logging
    }

    /// The guest's code from `rip` on, as it was translated.
    pub(super) fn code_at(&self, rip: u64) -> Option<&[u8]> {
        Some(&self.pages.get(&(rip & !PAGE_MASK))?.bytes[(rip & PAGE_MASK) as usize..])
    }

    /// The bytes of host code.
    pub fn size(&self) -> usize {
        (self.end - NO_TARGET) as usize
    }

    /// The translation of `rip`, which it is `arrival`'s way to from now on. `None` if the guest
    /// cannot fetch from there, or its page cannot be watched.
    pub fn enter(
        &mut self,
        slot: &Slot,
        mapper: &mut Mapper,
        rip: u64,
        mut arrival: Arrival,
    ) -> Option<u32> {
        let is_full = u64::from(self.end + LARGEST_CODE) > CODE.end
            || self.exits.len() + MOST_EXITS > Entry::MOST_EXITS
            || self.pages.len() >= MOST_PAGES;
        if is_full || self.pages.is_empty() && !self.traces.is_empty() {
            (*self, arrival) = (Self::new(self.region, slot, self.logging()), Arrival::FromOutside);
        }
        let head = arrival.head();
        let start = match self.translated(rip, false) {
            Some(start) => {
                if head == Head::Check || self.translated(rip, head == Head::Landing).is_none() {
                    self.add_alias(slot, rip, head, start);
                }
                start
            }
            None => self.translate_from(slot, mapper, rip, head)?,
        };
        if let Arrival::Linked(Link { site, is_call }) = arrival {
            make_link(slot, site, self.translated(rip, is_call)?);
        }
        Some(start)
    }

    fn translated(&self, rip: u64, is_call: bool) -> Option<u32> {
        match self.targets.get(&(rip, is_call))? {
            Target::Translated(start) => Some(*start),
            Target::Awaited(_) => None,
        }
    }

    /// Translates `rip`, and what it leads to nearby, in the order of their addresses.
    fn translate_from(
        &mut self,
        slot: &Slot,
        mapper: &mut Mapper,
        rip: u64,
        head: Head,
    ) -> Option<u32> {
        let page = rip & !PAGE_MASK;
        self.copy_page(mapper, page)?;
        let (mut queue, first) = (BinaryHeap::new(), self.traces.len());
        let last = first + AHEAD + MOST_IN_LINE;
        if self.add_line(slot, rip, head, last, &mut queue).is_none() {
            let tail = self.copy_page(mapper, page + PAGE_SIZE)?[..LONGEST_INSTRUCTION].to_vec();
            self.pages.get_mut(&page)?.bytes.splice(PAGE_SIZE as usize.., tail);
            self.add_line(slot, rip, head, last, &mut queue)?;
        }
        while self.traces.len() < first + AHEAD
            && let Some(Reverse(target)) = queue.pop()
        {
            if self.translated(target, false).is_none() {
                self.add_line(slot, target, Head::None, last, &mut queue);
            }
        }
        Some(self.traces[first].start)
    }

    fn copy_page(&mut self, mapper: &mut Mapper, page: u64) -> Option<&[u8]> {
        if let btree_map::Entry::Vacant(vacant) = self.pages.entry(page) {
            let frame = mapper.watch_code(page)?;
            let mut bytes = Vec::with_capacity(PAGE_SIZE as usize + LONGEST_INSTRUCTION);
            bytes.extend(read_page(mapper.space.ram, frame));
            vacant.insert(Page { frame, bytes, traces: Vec::new() });
        }
        Some(&self.pages[&page].bytes)
    }

    /// Begins a piece of code for `rip`, and returns its record.
    fn begin(&mut self, slot: &Slot, rip: u64, head: Head) -> Trace {
        let region = self.region;
        self.builder.wanted = 0;
        self.builder.begin(self.end, self.exits.len());
        self.add_head(rip, head, || {
            let mut first = 0u64;
            slot.read(bucket(rip), first.as_mut_bytes());
            if first == 0 { NO_TARGET } else { (first - region.at(0)) as u32 }
        });
        let (start, first_exit) = (self.builder.position(), self.exits.len() as u32);
        Trace { rip, start, first_exit, head, is_live: false }
    }

    /// `next` gives the check that comes after this one in its chain.
    fn add_head(&mut self, rip: u64, head: Head, next: impl FnOnce() -> u32) {
        match head {
            Head::None => {}
            Head::Landing => self.builder.landing(rip),
            Head::Check => self.builder.check(rip, next()),
        }
    }

    fn finish(&mut self, slot: &Slot, trace: Trace) {
        slot.write(self.end.into(), &self.builder.code);
        match trace.head {
            Head::None => {}
            Head::Landing => self.publish(slot, (trace.rip, true), self.end),
            Head::Check => {
                let check = self.region.at((self.end + BEFORE_CHECK).into());
                slot.write(bucket(trace.rip), check.as_bytes());
            }
        }
        // A large program's code outruns the host's instruction TLB.
        let [old, new] = [self.end, self.builder.position()].map(|end| u64::from(end) - WORTH_HUGE);
        if old / HUGE_PAGE != new / HUGE_PAGE {
            slot.make_huge(new / HUGE_PAGE * HUGE_PAGE);
        }
        self.end = self.builder.position();
        self.traces.push(trace);
    }

    /// Has the links that wait for `target`, and all later ones, lead to `offset`.
    fn publish(&mut self, slot: &Slot, target: (u64, bool), offset: u32) {
        if let Some(Target::Awaited(latest)) =
            self.targets.insert(target, Target::Translated(offset))
        {
            let links = std::iter::successors(Some(latest), |&link| self.waiting[link as usize].1);
            links.for_each(|link| make_link(slot, self.waiting[link as usize].0, offset));
        }
    }

    /// Gives the trace at `start` another way in.
    fn add_alias(&mut self, slot: &Slot, rip: u64, head: Head, start: u32) {
        let alias = self.begin(slot, rip, head);
        self.builder.jump_to(start);
        self.finish(slot, alias);
    }

    /// Adds the trace at `rip`, and each that can be fallen into, up to the one numbered `last`.
    fn add_line(
        &mut self,
        slot: &Slot,
        mut rip: u64,
        mut head: Head,
        last: usize,
        queue: &mut BinaryHeap<Reverse<u64>>,
    ) -> Option<()> {
        loop {
            let (trace, number) = (self.begin(slot, rip, head), self.traces.len());
            let page = self.pages.get_mut(&(rip & !PAGE_MASK))?;
            self.builder.trace(rip, &page.bytes).then_some(())?;
            page.traces.push(number as u32);
            let exits = self.builder.exits.iter();
            self.exits.extend(exits.map(|it| (number as u32, (it.from - rip) as u16, it.kind)));
            self.publish(slot, (rip, false), trace.start);
            let next = if number < last { self.drop_last_jump(trace) } else { None };
            self.link_successors(queue);
            self.finish(slot, Trace { is_live: true, ..trace });
            let Some(next) = next else { return Some(()) };
            (rip, head) = (next, Head::None);
        }
    }

    /// Takes the jump off the end of the new `trace`, if its target is sure to be translated
    /// in its place, and returns that.
    fn drop_last_jump(&mut self, trace: Trace) -> Option<u64> {
        let &(target, link) = self.builder.successors.last()?;
        let is_fit = link.site == self.builder.position()
            && link.site >= trace.start + 2 * JUMP_SIZE
            && target.wrapping_sub(trace.rip & !PAGE_MASK)
                <= PAGE_SIZE - LONGEST_INSTRUCTION as u64
            && self.translated(target, false).is_none();
        is_fit.then(|| {
            self.builder.successors.pop();
            self.builder.code.truncate((link.site - JUMP_SIZE - self.end) as usize);
            target
        })
    }

    /// Makes the new trace's links, or has them wait.
    fn link_successors(&mut self, queue: &mut BinaryHeap<Reverse<u64>>) {
        for &(target, Link { site, is_call }) in &self.builder.successors {
            let before = match self.targets.get(&(target, is_call)) {
                Some(&Target::Translated(offset)) => {
                    let distance = &mut self.builder.code[(site - 4 - self.end) as usize..][..4];
                    distance.copy_from_slice(offset.wrapping_sub(site).as_bytes());
                    continue;
                }
                Some(&Target::Awaited(link)) => Some(link),
                None => None,
            };
            self.targets.insert((target, is_call), Target::Awaited(self.waiting.len() as u32));
            self.waiting.push((site, before));
            queue.extend((!is_call).then_some(Reverse(target)));
        }
    }
}

fn make_link(slot: &Slot, site: u32, target: u32) {
    slot.write(u64::from(site) - 4, target.wrapping_sub(site).as_bytes());
}
