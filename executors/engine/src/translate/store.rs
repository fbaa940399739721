//! One vCPU's translations: chunks of host code, the links between them, and their eviction.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::assembler::{CALL, JUMP, LINK_SIZE};
use super::builder::Scratch;
use super::frame::{JumpTarget, UNLINKED};
use super::runtime::Tests;
use super::site::{Action, Site, Sites};
use super::transfer::NO_PAGE;
use crate::code::Key;
use crate::code_memory::{CodeMemory, HUGE_PAGE};
use crate::memory::tlb::Tables;

const CHUNK: usize = HUGE_PAGE;
/// The most chunks that one vCPU can hold.
pub(super) const MOST_CHUNKS: usize = 32;
/// More than the host code and the sites that any one translation needs.
pub(super) const LARGEST_CODE: usize = 32 * 1024;
pub(super) const MOST_SITES: usize = 512;

/// The place of a translation in the code memory.
#[derive(Clone, Copy)]
pub(super) struct Entry(pub u32);

pub(super) struct Store {
    memory: CodeMemory,
    pub entries: FxHashMap<Key, Entry>,
    /// The chunks in use, oldest first. They take turns in the code memory, as in a ring.
    chunks: VecDeque<Sites>,
    /// Which of the code memory's chunks is the oldest.
    oldest: usize,
    /// Where the next translation will lie, which is in the newest chunk.
    pub end: u32,
    /// Code has gone that the vCPU's own tables may still lead to.
    has_evicted: bool,
    pub tests: Tests,
    /// Taken out while a translation is built.
    pub scratch: Option<Box<Scratch>>,
}

impl Store {
    pub fn new(tests: Tests) -> std::io::Result<Self> {
        Ok(Self {
            memory: CodeMemory::new(MOST_CHUNKS * CHUNK)?,
            entries: FxHashMap::default(),
            chunks: VecDeque::new(),
            oldest: 0,
            end: 0,
            has_evicted: false,
            tests,
            scratch: None,
        })
    }

    pub fn chunks(&self) -> usize {
        self.chunks.len()
    }

    /// How many chunks in use are older than the one that holds `offset`, if that is in use.
    fn rank(&self, offset: u32) -> usize {
        (offset as usize / CHUNK + MOST_CHUNKS - self.oldest) % MOST_CHUNKS
    }

    fn start_of(&self, rank: usize) -> usize {
        (self.oldest + rank) % MOST_CHUNKS * CHUNK
    }

    /// Whether the largest translation would fit.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.end as usize % CHUNK + LARGEST_CODE < CHUNK
            && self.chunks.back().is_some_and(|sites| sites.room() >= MOST_SITES)
    }

    /// Starts another chunk.
    pub fn grow(&mut self, sites: Sites) {
        assert!(self.chunks() < MOST_CHUNKS);
        let start = self.start_of(self.chunks());
        // A guest that runs little code never needs the whole of its first chunk.
        if !self.chunks.is_empty() {
            self.memory.make_huge(self.end as usize);
            self.memory.make_huge(start);
        }
        self.chunks.push_back(sites);
        self.end = start as u32;
    }

    /// Adds the code that was built to lie at `end`, and its sites. There must be room.
    pub fn append(&mut self, code: &[u8], sites: &[(u32, Site)]) {
        assert!(self.has_room() && code.len() <= LARGEST_CODE && sites.len() <= MOST_SITES);
        self.memory.write(self.end as usize, code);
        self.end += code.len() as u32;
        let table = self.chunks.back_mut().expect("there is room");
        sites.iter().for_each(|&(exit, site)| table.push(exit as usize % CHUNK, site));
    }

    pub fn address(&self, offset: u32) -> u64 {
        self.memory.address(offset as usize)
    }

    /// The site whose return address is `address`, and the offset of that.
    #[inline]
    pub fn site(&self, address: u64) -> (Site, u32) {
        let exit = (address - self.address(0)) as u32;
        (self.chunks[self.rank(exit)].get(exit as usize % CHUNK), exit)
    }

    /// The translation that starts at `key`, which dispatchers can find from now on.
    #[inline]
    pub fn find(&mut self, tables: &mut Tables, key: Key) -> Option<Entry> {
        if self.has_evicted {
            self.has_evicted = false;
            tables.frame.jump_cache.clear();
            tables.frame.drop_shortcuts();
        }
        if let Some(code) = tables.frame.jump_cache.get(key.0) {
            return Some(Entry((code - self.address(0)) as u32));
        }
        let entry = *self.entries.get(&key)?;
        tables.frame.jump_cache.insert(JumpTarget { key: key.0, code: self.address(entry.0) });
        Some(entry)
    }

    /// Drops a translation that nothing is linked to.
    pub fn forget(&mut self, tables: &mut Tables, key: Key) {
        self.entries.remove(&key);
        tables.frame.drop_shortcuts();
        tables.frame.jump_cache.remove(key.0);
    }

    /// Makes `site`, which ends at `exit`, lead to `entry` in page `page`. Returns where the jump
    /// or call that does so lies.
    pub fn link(&mut self, site: Site, exit: u32, entry: Entry, page: u64) -> u32 {
        let (at, opcode) = match site.action {
            Action::Far => {
                self.expect_page(site, exit, page);
                (exit, self.memory.read::<1>(exit as usize)[0])
            }
            Action::Call => (exit - LINK_SIZE, CALL),
            _ => (exit - LINK_SIZE, JUMP),
        };
        self.memory.patch(at as usize, link_code(opcode, at, entry));
        at
    }

    fn expect_page(&mut self, site: Site, exit: u32, page: u64) {
        let number = exit as usize - usize::from(site.back);
        self.memory.patch(number, self.tests.less(page).to_le_bytes());
    }

    /// Drops the `count` oldest chunks, and undoes the links into them. Returns their tables.
    pub fn evict(&mut self, count: usize) -> Vec<Sites> {
        let mut chunks = std::mem::take(&mut self.chunks);
        for (rank, sites) in chunks.iter().enumerate().skip(count) {
            for (exit, &site) in sites.iter() {
                let exit = (self.start_of(rank) + exit) as u32;
                let leads_to_evicted =
                    |at| self.target_of(at).is_some_and(|target| self.rank(target) < count);
                match site.action {
                    Action::Far if leads_to_evicted(exit) => self.expect_page(site, exit, NO_PAGE),
                    Action::Jump | Action::Call | Action::Narrow
                        if leads_to_evicted(exit - LINK_SIZE) =>
                    {
                        self.memory.patch((exit - LINK_SIZE) as usize, UNLINKED);
                    }
                    _ => {}
                }
            }
        }
        let mut entries = std::mem::take(&mut self.entries);
        entries.retain(|_, entry| self.rank(entry.0) >= count);
        entries.shrink_to_fit();
        for rank in 0..count {
            self.memory.release(self.start_of(rank));
        }
        let tables = chunks.drain(..count).collect();
        (self.chunks, self.entries, self.has_evicted) = (chunks, entries, true);
        self.oldest = (self.oldest + count) % MOST_CHUNKS;
        tables
    }

    /// Where the link at `at` leads, if it has been made.
    fn target_of(&self, at: u32) -> Option<u32> {
        let [opcode, distance @ ..] = self.memory.read::<{ LINK_SIZE as usize }>(at as usize);
        let target = (at + LINK_SIZE).wrapping_add(u32::from_le_bytes(distance));
        matches!(opcode, JUMP | CALL).then_some(target)
    }
}

/// The JMP or CALL at `at` that leads to `entry`. A CALL goes to the POP before the entry.
pub(super) fn link_code(opcode: u8, at: u32, entry: Entry) -> [u8; LINK_SIZE as usize] {
    let target = entry.0 - u32::from(opcode == CALL);
    let [a, b, c, d] = target.wrapping_sub(at + LINK_SIZE).to_le_bytes();
    [opcode, a, b, c, d]
}
