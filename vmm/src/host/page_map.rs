//! Which of this process's anonymous memory has never been touched, by `/proc/self/pagemap`.
//!
//! `mincore` would not do: it cannot tell such a page from one that has been swapped out.

use std::fs::File;
use std::os::unix::fs::FileExt;

const PAGE_SIZE: usize = 4096;
const ENTRY_SIZE: usize = 8;
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;

pub struct PageMap(File);

impl PageMap {
    /// `None` where there is no such file, or one that does not know of a page that is in use.
    pub fn open() -> Option<Self> {
        let map = Self(File::open("/proc/self/pagemap").ok()?);
        let in_use = std::hint::black_box(1_u8);
        (!map.is_untouched((&raw const in_use).addr(), 1)).then_some(map)
    }

    /// Whether these bytes are certain to read as zeros. They must start a page, or lie within one.
    pub fn is_untouched(&self, address: usize, length: usize) -> bool {
        let mut entries = vec![[0; ENTRY_SIZE]; length.div_ceil(PAGE_SIZE)];
        let offset = (address / PAGE_SIZE * ENTRY_SIZE) as u64;
        // Untouched pages have equal entries, which one comparison of memory can show.
        self.0.read_exact_at(entries.as_flattened_mut(), offset).is_ok()
            && entries.split_first().is_some_and(|(&first, rest)| {
                u64::from_ne_bytes(first) & (PRESENT | SWAPPED) == 0
                    && rest.as_flattened() == entries[..rest.len()].as_flattened()
            })
    }
}
