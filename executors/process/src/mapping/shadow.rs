//! What one stub has mapped, and the system calls that are owed to make that so.

use std::collections::BTreeMap;
use std::ops::Range;

use executor::paging::{PAGE_MASK, PAGE_SHIFT, PAGE_SIZE};

use super::sensitive::{CPUID, READS_TSC};
use crate::memory::{EXECUTE, RIGHTS, Space, TABLE_PAGES, TABLE_SHIFT};
use crate::stub::Call;
use crate::stub::layout::Region;

/// A stub that owes more calls than this starts afresh instead.
const MOST_CALLS: usize = 4096;

/// The grants for the pages of one guest page table.
struct Table {
    grants: [u64; TABLE_PAGES],
    /// How many of the host's mappings they make, at most.
    runs: usize,
    /// The rights that any of them has.
    rights: u64,
}

impl Table {
    /// Brings the summary up to date, and returns the change in `runs`.
    fn summarize(&mut self) -> isize {
        let begins_run = |pair: &&[u64]| pair[1] != 0 && pair[1] != pair[0] + PAGE_SIZE;
        let runs =
            usize::from(self.grants[0] != 0) + self.grants.windows(2).filter(begins_run).count();
        self.rights = self.grants.iter().fold(0, |all, grant| all | grant) & RIGHTS;
        runs as isize - std::mem::replace(&mut self.runs, runs) as isize
    }
}

pub struct Shadow {
    region: Region,
    /// By their linear addresses, shifted.
    tables: BTreeMap<u64, Box<Table>>,
    runs: usize,
    /// The table at which the next eviction begins.
    hand: u64,
    /// It has had to evict, so what it maps ahead may go unused, and no miss is a lasting gain.
    pub has_overflowed: bool,
    /// The kinds of sensitive instruction that trap in the stub.
    trapped: u8,
    pub calls: Vec<Call>,
}

pub fn index_of(linear: u64) -> usize {
    (linear >> PAGE_SHIFT) as usize % TABLE_PAGES
}

/// Whether a grant gives anything that `allowed` does not.
#[inline]
fn exceeds(grant: u64, allowed: u64) -> bool {
    (grant != 0) & ((grant ^ allowed) & !RIGHTS | grant & !allowed != 0)
}

impl Shadow {
    pub fn new(region: Region) -> Self {
        let (tables, calls) = (BTreeMap::new(), Vec::new());
        Self { region, tables, runs: 0, hand: 0, has_overflowed: false, trapped: 0, calls }
    }

    /// How many mappings the stub has, at most, and how many page tables.
    pub fn size(&self) -> (usize, usize) {
        (self.runs, self.tables.len())
    }

    /// The grants of the table that holds `linear`.
    pub fn table(&self, linear: u64) -> &[u64; TABLE_PAGES] {
        self.tables.get(&(linear >> TABLE_SHIFT)).map_or(&[0; _], |table| &table.grants)
    }

    /// Maps the pages from `linear` on, which lie in one table. A zero leaves a page as it is.
    pub fn grant(&mut self, linear: u64, grants: &[u64]) {
        let empty = || Box::new(Table { grants: [0; _], runs: 0, rights: 0 });
        let table = self.tables.entry(linear >> TABLE_SHIFT).or_insert_with(empty);
        let mut start = linear;
        for run in grants.chunk_by(|&one, &next| next == if one == 0 { 0 } else { one + PAGE_SIZE })
        {
            let end = start + run.len() as u64 * PAGE_SIZE;
            if run[0] != 0 {
                table.grants[index_of(start)..][..run.len()].copy_from_slice(run);
                let (rights, physical) = ((run[0] & RIGHTS) as i32, run[0] & !PAGE_MASK);
                self.calls.push(Call::map_ram(start..end, rights, physical));
            }
            start = end;
        }
        self.runs = self.runs.wrapping_add_signed(table.summarize());
    }

    /// Maps the patched copy at `offset` in the mailbox, in the place of the page at `physical`.
    pub fn grant_copy(&mut self, page: u64, physical: u64, offset: u64) {
        self.grant(page, &[physical | EXECUTE]);
        self.calls.pop();
        self.calls.push(Call::map_copy(page..page + PAGE_SIZE, offset));
    }

    /// Has these `kinds` of sensitive instruction trap. That makes each switch to the stub dearer.
    pub fn trap(&mut self, kinds: u8) {
        let new = kinds & !self.trapped;
        self.calls.extend((new & READS_TSC != 0).then(Call::trap_tsc));
        self.calls.extend((new & CPUID != 0).then(Call::trap_cpuid));
        self.trapped |= kinds;
    }

    /// Unmaps everything.
    pub fn clear(&mut self) {
        *self = Self::new(self.region);
        self.calls.extend(self.region.surroundings().map(Call::unmap));
    }

    /// Unmaps what `space` no longer allows, among `pages` or everywhere.
    pub fn revalidate(&mut self, space: Space, pages: Option<&[u64]>) {
        let mut allowed = [0; TABLE_PAGES];
        let mut check = |shadow: &mut Self, number: u64| {
            let Some(table) = shadow.tables.get(&number) else { return };
            space.allowed_in_table(number << TABLE_SHIFT, &mut allowed);
            let pairs = table.grants.iter().zip(&allowed);
            if pairs.fold(false, |any, (&grant, &allowed)| any | exceeds(grant, allowed)) {
                shadow.revoke_in(number, |index, grant| exceeds(grant, allowed[index]));
            }
        };
        // INVLPG drops all of a large page, so a whole table is the unit.
        let mut numbers: Vec<_> = match pages {
            Some(pages) => pages.iter().map(|linear| linear >> TABLE_SHIFT).collect(),
            None => self.tables.keys().copied().collect(),
        };
        numbers.dedup();
        numbers.into_iter().for_each(|number| check(self, number));
    }

    /// Unmaps each page that has one of `rights`, and whose grant `is_revoked`.
    pub fn revoke(&mut self, rights: u64, is_revoked: impl Fn(u64) -> bool) {
        let tables = self.tables.iter().filter(|(_, table)| table.rights & rights != 0);
        for number in tables.map(|(&number, _)| number).collect::<Vec<_>>() {
            self.revoke_in(number, |_, grant| grant & rights != 0 && is_revoked(grant));
        }
    }

    /// Whether the page at `linear` may be executed.
    pub fn executes(&self, linear: u64) -> bool {
        self.table(linear)[index_of(linear)] & EXECUTE != 0
    }

    /// Unmaps whole tables, in turn, until there are at most this many mappings and tables.
    pub fn shrink_to(&mut self, (runs, tables): (usize, usize)) {
        while self.runs > runs || self.tables.len() > tables {
            let next = self.tables.range(self.hand..).next().or(self.tables.first_key_value());
            let Some((&number, _)) = next else { return };
            self.hand = number + 1;
            self.revoke_in(number, |_, _| true);
        }
        self.has_overflowed = true;
    }

    fn revoke_in(&mut self, number: u64, is_revoked: impl Fn(usize, u64) -> bool) {
        let Some(table) = self.tables.get_mut(&number) else { return };
        let address = |index: usize| number << TABLE_SHIFT | (index as u64) << PAGE_SHIFT;
        // One call covers pages that go and the holes between them.
        let (mut open, calls) = (None::<Range<u64>>, &mut self.calls);
        for (index, grant) in table.grants.iter_mut().enumerate().filter(|(_, it)| **it != 0) {
            if is_revoked(index, *grant) {
                *grant = 0;
                open.get_or_insert(address(index)..0).end = address(index) + PAGE_SIZE;
            } else {
                calls.extend(open.take().map(Call::unmap));
            }
        }
        calls.extend(open.map(Call::unmap));
        self.runs = self.runs.wrapping_add_signed(table.summarize());
        if table.runs == 0 {
            self.tables.remove(&number);
        }
        if self.calls.len() > MOST_CALLS {
            self.clear();
        }
    }
}
