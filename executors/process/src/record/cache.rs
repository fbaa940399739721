//! One stub's translations: the pages that they were made from, and the links between them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, btree_map};

use executor::paging::{FRAME, PAGE_MASK, PAGE_SHIFT, PAGE_SIZE};
use rustc_hash::FxHashMap;
use vpmu::BranchKind;
use zerocopy::IntoBytes;

use super::log::{Entry, Exit, Padding};
use super::trace::{self, Builder, CHECK_SIZE, HLT, LINK_SIZE, Place, Point, Successor};
use crate::mapping::{Mapper, read_page};
use crate::memory::{EXECUTE, Space, TABLE_PAGES, TABLE_SHIFT};
use crate::stub::layout::{CODE, HUGE_PAGE, LOG, Region, SPILLS, TARGETS};
use crate::stub::{Call, Slot};

/// A miss costs as much as translating about this many traces, so that many are made ahead.
const AHEAD: usize = 32;
/// More than the code and the exits that one miss adds.
const LARGEST_CODE: u32 = 1 << 18;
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
    /// By the link at this offset, which is not made yet.
    Linked(u32),
    /// By an indirect branch, which could not find it.
    Indirect,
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
    /// Where its body begins. A check may come before that.
    start: u32,
    first_exit: u32,
    has_check: bool,
    /// Otherwise the body is only a link to the real trace, or a trap where that will be.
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
    targets: FxHashMap<u64, Target>,
    /// Lists of links: a site, and the one before it.
    waiting: Vec<(u32, Option<u32>)>,
    end: u32,
}

impl Translations {
    /// Starts afresh in `slot`.
    pub fn new(region: Region, slot: &Slot, padding: Padding) -> Self {
        slot.erase(SPILLS.start..CODE.end);
        slot.write(NO_TARGET.into(), &[HLT]);
        Self {
            region,
            entries: Vec::new(),
            older: Vec::new(),
            builder: Builder::new(padding),
            pages: BTreeMap::new(),
            traces: Vec::new(),
            exits: vec![(0, 0, None)],
            targets: FxHashMap::default(),
            waiting: Vec::new(),
            end: NO_TARGET + 1,
        }
    }

    /// What the stub whose slot has this `number` must map to run them.
    pub fn mappings(region: Region, number: usize) -> [Call; 4] {
        use libc::{PROT_EXEC, PROT_READ, PROT_WRITE};
        [(SPILLS, PROT_WRITE), (LOG, PROT_WRITE), (TARGETS, 0), (CODE, PROT_EXEC)]
            .map(|(part, more)| Call::map_own(region, number, part, PROT_READ | more))
    }

    pub fn padding(&self) -> Padding {
        self.builder.padding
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
            (*self, arrival) = (Self::new(self.region, slot, self.padding()), Arrival::FromOutside);
        }
        let start = match self.translated(rip) {
            Some(start) if arrival == Arrival::Indirect => {
                self.add_alias(slot, rip, start);
                start
            }
            Some(start) => start,
            None => self.translate_from(slot, mapper, rip, arrival == Arrival::Indirect)?,
        };
        if let Arrival::Linked(site) = arrival {
            slot.write(site.into(), &trace::link(site, start));
        }
        Some(start)
    }

    fn translated(&self, rip: u64) -> Option<u32> {
        match self.targets.get(&rip)? {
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
        is_checked: bool,
    ) -> Option<u32> {
        let page = rip & !PAGE_MASK;
        self.copy_page(mapper, page)?;
        let mut queue = BinaryHeap::new();
        let start = match self.add_trace(slot, rip, is_checked, &mut queue) {
            Some(start) => start,
            None => {
                let tail =
                    self.copy_page(mapper, page + PAGE_SIZE)?[..LONGEST_INSTRUCTION].to_vec();
                let bytes = &mut self.pages.get_mut(&page)?.bytes;
                bytes.splice(PAGE_SIZE as usize.., tail);
                self.add_trace(slot, rip, is_checked, &mut queue)?
            }
        };
        let mut left = AHEAD;
        while left > 0
            && let Some(Reverse((target, is_direct))) = queue.pop()
        {
            if self.translated(target).is_none() {
                left -= usize::from(self.add_trace(slot, target, !is_direct, &mut queue).is_some());
            }
        }
        Some(start)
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

    /// Begins a piece of code, with a check for `rip` if it `is_checked`. Returns its record.
    fn begin(&mut self, slot: &Slot, rip: u64, is_checked: bool) -> Trace {
        self.builder.wanted = 0;
        self.builder.begin(self.end, self.exits.len());
        if is_checked {
            let mut head = 0u64;
            slot.read(trace::bucket(rip), head.as_mut_bytes());
            let next = if head == 0 { NO_TARGET } else { (head - self.region.at(0)) as u32 };
            self.builder.check(rip, next);
        }
        let (start, first_exit) = (self.builder.position(), self.exits.len() as u32);
        Trace { rip, start, first_exit, has_check: is_checked, is_live: false }
    }

    fn finish(&mut self, slot: &Slot, trace: Trace) {
        slot.write(self.end.into(), &self.builder.code);
        if trace.has_check {
            slot.write(trace::bucket(trace.rip), self.region.at(self.end.into()).as_bytes());
        }
        // A large program's code outruns the host's instruction TLB.
        let [old, new] = [self.end, self.builder.position()].map(|end| u64::from(end) - WORTH_HUGE);
        if old / HUGE_PAGE != new / HUGE_PAGE {
            slot.make_huge(new / HUGE_PAGE * HUGE_PAGE);
        }
        self.end = self.builder.position();
        self.traces.push(trace);
    }

    /// Lets indirect branches find the trace at `start`.
    fn add_alias(&mut self, slot: &Slot, rip: u64, start: u32) {
        let alias = self.begin(slot, rip, true);
        self.builder.code.extend(trace::link(alias.start, start));
        self.finish(slot, alias);
    }

    fn add_trace(
        &mut self,
        slot: &Slot,
        rip: u64,
        is_checked: bool,
        queue: &mut BinaryHeap<Reverse<(u64, bool)>>,
    ) -> Option<u32> {
        let (trace, number) = (self.begin(slot, rip, is_checked), self.traces.len() as u32);
        let page = self.pages.get_mut(&(rip & !PAGE_MASK))?;
        self.builder.trace(rip, &page.bytes).then_some(())?;
        page.traces.push(number);
        let exits = self.builder.exits.iter();
        self.exits.extend(exits.map(|exit| (number, (exit.from - rip) as u16, exit.kind)));

        if let Some(Target::Awaited(latest)) =
            self.targets.insert(rip, Target::Translated(trace.start))
        {
            let links = std::iter::successors(Some(latest), |&link| self.waiting[link as usize].1);
            for (site, _) in links.map(|link| self.waiting[link as usize]) {
                slot.write(site.into(), &trace::link(site, trace.start));
            }
        }
        for &Successor { target, site, is_called } in &self.builder.successors {
            let known = self.targets.get(&target).copied();
            if let Some(Target::Translated(start)) = known {
                if let Some(site) = site {
                    let code = &mut self.builder.code[(site - self.end) as usize..];
                    code[..LINK_SIZE].copy_from_slice(&trace::link(site, start));
                }
                continue;
            }
            if let Some(site) = site {
                let before =
                    if let Some(Target::Awaited(link)) = known { Some(link) } else { None };
                self.targets.insert(target, Target::Awaited(self.waiting.len() as u32));
                self.waiting.push((site, before));
            }
            queue.extend((!is_called).then_some(Reverse((target, site.is_some()))));
        }
        self.finish(slot, Trace { is_live: true, ..trace });
        Some(trace.start)
    }

    /// How to get the guest's state from the host's, at the host's `address`.
    pub(super) fn point_at(&mut self, address: u64) -> Option<Point> {
        // An empty slot of the table leads to address zero.
        if address == 0 || address == self.region.at(NO_TARGET.into()) {
            return Some(Point::at(Place::TargetInRax, 0));
        }
        let offset = u32::try_from(address.checked_sub(self.region.at(0))?).ok()?;
        let after = self.traces.partition_point(|trace| begins_at(trace) <= offset);
        let trace = self.traces.get(after.checked_sub(1)?)?;
        if offset < trace.start {
            return Some(Point::at(Place::TargetInRax, 0));
        } else if !trace.is_live {
            return (offset == trace.start).then(|| Point::at(Place::Link(offset), trace.rip));
        }
        self.builder.wanted = offset;
        self.builder.begin(trace.start, trace.first_exit as usize);
        self.builder.trace(trace.rip, &self.pages.get(&(trace.rip & !PAGE_MASK))?.bytes);
        self.builder.found
    }

    pub(super) fn exit(&self, entry: Entry) -> Option<Exit> {
        let &(trace, distance, kind) =
            self.exits.get(entry.exit()).filter(|_| entry != Entry::NONE)?;
        let trace = self.traces.get(trace as usize)?.rip;
        Some(Exit { trace, from: trace + u64::from(distance), kind })
    }

    /// Drops the code of the pages whose frames `is_changed`.
    pub fn forget(&mut self, slot: &Slot, is_changed: impl Fn(u64) -> bool) {
        let changed = self.pages.iter().filter(|(_, page)| is_changed(page.frame));
        for page in changed.map(|(&page, _)| page).collect::<Vec<_>>() {
            self.drop_page(slot, page);
        }
    }

    /// Drops the code that `space` no longer has, among the tables of `flushed` or everywhere.
    pub fn revalidate(&mut self, slot: &Slot, space: Space, flushed: Option<&[u64]>) {
        let (mut allowed, mut table, mut stale) = ([0; TABLE_PAGES], None, Vec::new());
        let mut check = |(&linear, page): (&u64, &Page)| {
            if table.replace(linear >> TABLE_SHIFT) != Some(linear >> TABLE_SHIFT) {
                space.allowed_in_table(linear, &mut allowed);
            }
            let grant = allowed[(linear >> PAGE_SHIFT) as usize % TABLE_PAGES];
            if grant & (FRAME | EXECUTE) != page.frame << PAGE_SHIFT | EXECUTE {
                stale.push(linear);
            }
        };
        match flushed {
            None => self.pages.iter().for_each(check),
            Some(flushed) => {
                let mut tables: Vec<_> =
                    flushed.iter().map(|it| it >> TABLE_SHIFT << TABLE_SHIFT).collect();
                tables.dedup();
                let pages = |first: u64| self.pages.range(first..=first | ((1 << TABLE_SHIFT) - 1));
                tables.into_iter().flat_map(pages).for_each(&mut check);
            }
        }
        stale.into_iter().for_each(|page| self.drop_page(slot, page));
    }

    fn drop_page(&mut self, slot: &Slot, linear: u64) {
        let mut traces = self.pages.remove(&linear).map(|page| page.traces).unwrap_or_default();
        if let Some(before) = self.pages.get_mut(&linear.wrapping_sub(PAGE_SIZE)) {
            let may_straddle = |&mut number: &mut u32| {
                self.traces[number as usize].rip + LONGEST_INSTRUCTION as u64 > linear
            };
            traces.extend(before.traces.extract_if(.., may_straddle));
            before.bytes.truncate(PAGE_SIZE as usize);
        }
        for number in traces.into_iter().map(|number| number as usize) {
            let end = self.traces.get(number + 1).map_or(self.end, begins_at);
            let trace = &mut self.traces[number];
            trace.is_live = false;
            self.targets.remove(&trace.rip);
            slot.write(trace.start.into(), &vec![HLT; (end - trace.start) as usize]);
        }
    }
}

fn begins_at(trace: &Trace) -> u32 {
    trace.start - u32::from(trace.has_check) * CHECK_SIZE
}
