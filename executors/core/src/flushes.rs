//! What a guest has flushed from its TLB, for an executor that keeps one of its own.

/// The flushes since the log was last taken.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Flushes {
    is_whole: bool,
    pages: Vec<u64>,
}

impl Flushes {
    /// More single pages than this count as a flush of everything. Linux stops at 33.
    const MOST_PAGES: usize = 64;

    /// Notes a write to CR3, or anything else that drops every user page.
    #[inline]
    pub fn add_all(&mut self) {
        self.is_whole = true;
        self.pages.clear();
    }

    /// Notes an INVLPG.
    #[inline]
    pub fn add_page(&mut self, linear: u64) {
        match self.pages.len() {
            _ if self.is_whole => {}
            Self::MOST_PAGES => self.add_all(),
            _ => self.pages.push(linear),
        }
    }

    /// Whether nothing was flushed.
    pub fn is_empty(&self) -> bool {
        !self.is_whole && self.pages.is_empty()
    }

    /// The addresses that were flushed, or `None` for all.
    pub fn pages(&self) -> Option<&[u64]> {
        (!self.is_whole).then_some(&self.pages)
    }

    /// Empties the log.
    pub fn clear(&mut self) {
        self.is_whole = false;
        self.pages.clear();
    }
}
