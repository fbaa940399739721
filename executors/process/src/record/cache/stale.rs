//! Drops the translations of code that has changed or gone.

use executor::paging::{FRAME, PAGE_SHIFT, PAGE_SIZE};
use zerocopy::IntoBytes;

use super::{LONGEST_INSTRUCTION, Page, Translations};
use crate::memory::{EXECUTE, Space, TABLE_PAGES, TABLE_SHIFT};
use crate::record::transfer::{JUMP, UNLINKED};
use crate::stub::Slot;
use crate::stub::layout::RETURNS;

impl Translations {
    /// Drops the code of the pages whose frames `is_changed`.
    pub fn forget(&mut self, slot: &Slot, is_changed: impl Fn(u64) -> bool) {
        let changed = self.pages.iter().filter(|(_, page)| is_changed(page.frame));
        let changed: Vec<_> = changed.map(|(&page, _)| page).collect();
        self.drop_pages(slot, &changed);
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
        self.drop_pages(slot, &stale);
    }

    fn drop_pages(&mut self, slot: &Slot, pages: &[u64]) {
        pages.iter().for_each(|&page| self.drop_page(slot, page));
        // Only returns lead into the middle of a trace.
        if !pages.is_empty() {
            slot.write(RETURNS.start - 16, &[0; (RETURNS.end - RETURNS.start) as usize + 16]);
        }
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
            let trace = &mut self.traces[number];
            trace.is_live = false;
            self.targets.remove(&(trace.rip, false));
            self.targets.remove(&(trace.rip, true));
            slot.write(trace.start.into(), &[JUMP]);
            slot.write(u64::from(trace.start) + 1, UNLINKED.as_bytes());
        }
    }
}
