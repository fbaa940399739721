//! The pages that a vCPU has run code from, each with a copy of the lines that it decoded.
//!
//! A page that changes is forgotten and comes back under a new serial number. Whatever was made
//! from its old bytes is keyed by the old number, so it is never found again and needs no undoing.

use rustc_hash::FxHashMap;

use crate::cpu::Core;
use crate::fault::Fault;
use crate::memory::ram::{HostPtr, Ram};
use crate::memory::tlb::{BANKS, Tlb, bank_of};
use crate::memory::watch::{LINE_SIZE, Notice};
use crate::memory::{Access, PAGE_MASK, PAGE_SHIFT, Privilege, left_in_page};
use crate::{CpuState, Engine};

/// Every page is forgotten when there are copies of this many lines, or pages have been numbered.
const LINE_LIMIT: usize = 160 * 1024;
const SERIAL_LIMIT: usize = 256 * 1024;
/// With this many pages in use, each is compared when it is next run, since many will not be.
const EAGER_LIMIT: usize = 96;
/// The same holds if the engine last ran fewer instructions than this for each page.
const INSTRUCTIONS_PER_PAGE: u64 = 16;

/// Names an instruction: its page's number, then its offset in the page. From the top, a page's
/// number holds its serial number, its bank of the TLB and its code width. No key is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key(pub u64);

impl Key {
    pub const HASH_FACTOR: u64 = 0x9E37_79B9_7F4A_7C15;
    const BANK_SHIFT: u32 = 2;
    const SERIAL_SHIFT: u32 = 4;

    fn page_number(serial: usize, privilege: Privilege, bitness: u32) -> u64 {
        let width = (bitness / 8).ilog2() as usize;
        (serial << Self::SERIAL_SHIFT | bank_of(privilege) << Self::BANK_SHIFT | width) as u64
    }

    fn new(page_number: u64, linear: u64) -> Self {
        Self(page_number << PAGE_SHIFT | linear & PAGE_MASK)
    }

    pub fn page(self) -> u64 {
        self.0 >> PAGE_SHIFT
    }

    fn serial(self) -> usize {
        (self.page() >> Self::SERIAL_SHIFT) as usize
    }

    pub fn bitness(self) -> u32 {
        8 << (self.page() & 3)
    }

    pub fn privilege(self) -> Privilege {
        BANKS[(self.page() >> Self::BANK_SHIFT) as usize % 4]
    }

    /// An index of `bits` bits. The dispatchers of translated code work it out too.
    pub fn hash(self, bits: u32) -> usize {
        (self.0.wrapping_mul(Self::HASH_FACTOR) >> (64 - bits)) as usize
    }

    pub fn with_offset(self, offset: usize) -> Self {
        Self(self.0 & !PAGE_MASK | offset as u64 & PAGE_MASK)
    }

    pub fn offset(self) -> usize {
        (self.0 & PAGE_MASK) as usize
    }

    /// The key `bytes` further on, if that is in the same page.
    pub fn advance(self, bytes: usize) -> Option<Self> {
        (bytes < left_in_page(self.0)).then(|| Self(self.0 + bytes as u64))
    }
}

#[derive(Default)]
struct Page {
    serial: usize,
    /// Which lines have been copied.
    lines: u64,
    /// Those lines, in order.
    copies: Vec<[u8; LINE_SIZE]>,
    /// The value of `Pages::trust` when the copies were last known to be right.
    trusted_at: u64,
}

impl Page {
    fn matches(&self, ram: &Ram, frame: u64) -> bool {
        // Both sides are usually cold. With no branch on what is read, the misses overlap.
        let (page, mut lines, mut differences) = (host_page(ram, frame), self.lines, 0);
        for copy in &self.copies {
            let line = read_line(page, lines.trailing_zeros() as usize);
            lines &= lines - 1;
            for (now, then) in line.as_chunks().0.iter().zip(copy.as_chunks().0) {
                differences |= u64::from_ne_bytes(*now) ^ u64::from_ne_bytes(*then);
            }
        }
        differences == 0
    }
}

fn host_page(ram: &Ram, frame: u64) -> HostPtr {
    ram.host(frame << PAGE_SHIFT).expect("only RAM is known as code")
}

#[inline(always)]
fn read_line(page: HostPtr, line: usize) -> [u8; LINE_SIZE] {
    let mut bytes = [0; LINE_SIZE];
    page.at(line * LINE_SIZE).read(&mut bytes);
    bytes
}

#[derive(Default)]
pub(super) struct Pages {
    by_frame: FxHashMap<u64, Page>,
    /// The frame of each serial number.
    frames: Vec<u64>,
    copied_lines: usize,
    /// Moves on whenever memory may have changed unseen.
    trust: u64,
    /// The frames that have been trusted since then, and so may be in the TLB, up to the limit.
    in_use: Vec<u64>,
    /// Frames that other vCPUs may still be writing through their TLBs, each with the epoch that
    /// they must all reach before that ends.
    unsettled: Vec<(u64, u64)>,
    /// The code width for which the TLB holds keys, for the kernel and for ring 3.
    bitness: [u32; 2],
}

impl Pages {
    /// Whether it is time to start afresh. Serial numbers then repeat, so every key must go.
    pub fn is_full(&self) -> bool {
        self.copied_lines >= LINE_LIMIT || self.frames.len() >= SERIAL_LIMIT
    }

    /// With the tables and the allocator's waste, a copy takes a quarter more than its line.
    pub fn copied_bytes(&self) -> usize {
        self.copied_lines * (LINE_SIZE + LINE_SIZE / 4)
    }

    pub fn distrust(&mut self, tlb: &mut Tlb) {
        self.trust += 1;
        self.in_use.clear();
        tlb.flush_code();
    }

    /// As `distrust`, but the TLB keeps its code if that has not changed, and a run of as many
    /// `instructions` as the last is likely to use most of it.
    pub fn recheck(&mut self, ram: &Ram, tlb: &mut Tlb, instructions: u64) {
        let limit = EAGER_LIMIT.min((instructions / INSTRUCTIONS_PER_PAGE) as usize);
        self.trust += 1;
        let renew = |frame: &u64| {
            let page = self.by_frame.get_mut(frame).filter(|page| page.matches(ram, *frame));
            page.map(|page| page.trusted_at = self.trust).is_some()
        };
        if self.in_use.len() >= limit || !self.in_use.iter().all(renew) {
            self.distrust(tlb);
        }
    }

    #[inline]
    pub fn synchronize(&mut self, engine: &mut Engine, state: &CpuState) {
        let Engine { ram, watcher, tlb, .. } = engine;
        ram.watch.read_mail(watcher, |notice| match notice {
            Notice::Marked(frame) => write_protect(ram, tlb, frame),
            Notice::Changed(frame) => self.forget(tlb, frame),
            Notice::Overflow => {
                self.by_frame.clear();
                self.copied_lines = 0;
                tlb.flush_all();
            }
        });
        let bitness = &mut self.bitness[usize::from(state.cpl() == 3)];
        if std::mem::replace(bitness, state.bitness()) != state.bitness() {
            tlb.flush_code();
        }
        let serialized = std::mem::take(&mut engine.serialized);
        if serialized && ram.watch.has_unseen_writes() {
            self.distrust(tlb);
        }
        if !self.unsettled.is_empty() {
            self.check_unsettled(ram, tlb, serialized);
        }
    }

    fn check_unsettled(&mut self, ram: &Ram, tlb: &mut Tlb, serialized: bool) {
        let obeyed = ram.watch.obeyed_by_all();
        let mut unsettled = std::mem::take(&mut self.unsettled);
        unsettled.retain(|&(frame, epoch)| {
            let settled = epoch <= obeyed;
            if (settled || serialized)
                && self.by_frame.get(&frame).is_some_and(|page| !page.matches(ram, frame))
            {
                self.forget(tlb, frame);
            }
            !settled
        });
        self.unsettled = unsettled;
    }

    fn forget(&mut self, tlb: &mut Tlb, frame: u64) {
        if let Some(page) = self.by_frame.remove(&frame) {
            self.copied_lines -= page.copies.len();
            tlb.flush_code();
        }
    }

    /// The key of the instruction at `linear`, or the fault that fetching it raises.
    #[inline(always)]
    pub fn key(&mut self, core: &mut Core, linear: u64) -> Result<Key, Fault> {
        match core.tlb.code_page(linear, core.privilege()) {
            Some(number) => Ok(Key::new(number, linear)),
            None => self.map(core, linear),
        }
    }

    #[cold]
    fn map(&mut self, core: &mut Core, linear: u64) -> Result<Key, Fault> {
        let privilege = core.privilege();
        let translation = core.translate_access(linear, Access::Execute, privilege)?;
        // An open bus reads as all ones, which is no instruction.
        Fault::UD.unless(core.ram.host(translation.physical).is_some())?;
        let frame = translation.physical >> PAGE_SHIFT;
        let serial = match self.by_frame.get(&frame) {
            Some(page) if page.trusted_at == self.trust => page.serial,
            _ => self.admit(core, frame),
        };
        let number = Key::page_number(serial, privilege, core.state.bitness());
        core.tlb.insert_code(translation.source, number);
        Ok(Key::new(number, linear))
    }

    /// Trusts a page that is new or may have changed, and returns its serial number.
    fn admit(&mut self, engine: &mut Engine, frame: u64) -> usize {
        if self.by_frame.get(&frame).is_some_and(|page| !page.matches(&engine.ram, frame)) {
            self.forget(&mut engine.tlb, frame);
        }
        if self.in_use.len() < EAGER_LIMIT {
            self.in_use.push(frame);
        }
        let page = self.by_frame.entry(frame).or_insert_with(|| {
            self.frames.push(frame);
            Page { serial: self.frames.len() - 1, ..Page::default() }
        });
        page.trusted_at = self.trust;
        page.serial
    }

    /// The bytes from `key` to the end of its line, which is watched from now on.
    pub fn line(&mut self, engine: &mut Engine, key: Key) -> &[u8] {
        let (frame, line) = (self.frames[key.serial()], key.offset() / LINE_SIZE);
        let page =
            self.by_frame.get_mut(&frame).expect("a key is used only while its page is known");
        let rank = (page.lines & ((1 << line) - 1)).count_ones() as usize;
        if page.lines & 1 << line == 0 {
            let epoch = engine.ram.watch.mark(frame, 1 << line);
            write_protect(&engine.ram, &mut engine.tlb, frame);
            if !self.unsettled.iter().rev().take(8).any(|&entry| entry == (frame, epoch)) {
                self.unsettled.push((frame, epoch));
            }
            page.lines |= 1 << line;
            // Doubling would waste a third of the memory that these take.
            page.copies.reserve_exact(usize::from(page.copies.len().is_multiple_of(4)) * 4);
            page.copies.insert(rank, read_line(host_page(&engine.ram, frame), line));
            self.copied_lines += 1;
        }
        &page.copies[rank][key.offset() % LINE_SIZE..]
    }
}

fn write_protect(ram: &Ram, tlb: &mut Tlb, frame: u64) {
    if let Some(host) = ram.host(frame << PAGE_SHIFT) {
        tlb.write_protect(frame, host);
    }
}
