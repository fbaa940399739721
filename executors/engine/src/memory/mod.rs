//! From a linear address to bytes: paging, the TLB and RAM.

mod access;
mod huge_pages;
pub(crate) mod paging;
pub(crate) mod ram;
pub(crate) mod tlb;
pub(crate) mod walk_log;

pub(crate) use executor::paging::{PAGE_MASK, PAGE_SHIFT, PAGE_SIZE, is_canonical};
pub(crate) use executor::watch;

/// What an access does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
    Execute,
}

/// On whose behalf an access is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Privilege {
    /// Code in ring 3.
    User,
    /// Code in rings 0 to 2.
    Supervisor,
    /// The same, with RFLAGS.AC set to get past SMAP.
    UserAccess,
    /// The processor itself, reading a descriptor table or building an interrupt frame.
    Implicit,
}

/// How many bytes there are from `address` to the end of its page.
#[inline]
pub(crate) fn left_in_page(address: u64) -> usize {
    (PAGE_SIZE - (address & PAGE_MASK)) as usize
}
