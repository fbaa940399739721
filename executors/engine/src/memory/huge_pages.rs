//! Asks for huge pages behind RAM that is in a file, which most hosts give only on request.
#![allow(unsafe_code, reason = "madvise takes a raw pointer")]

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::ram::HostPtr;
use crate::code_memory::{HUGE_PAGE, MADV_COLLAPSE};

/// For each huge page of guest addresses, whether it has been asked for.
pub(crate) struct HugePages(Box<[AtomicBool]>);

impl HugePages {
    /// For the guest addresses below `end`.
    pub fn new(end: u64) -> Self {
        Self((0..end as usize / HUGE_PAGE).map(|_| AtomicBool::new(false)).collect())
    }

    /// The guest is about to use `physical`, which lies at `host`.
    #[inline]
    pub fn touch(&self, physical: u64, host: HostPtr) {
        if let Some(is_asked) = self.0.get(physical as usize / HUGE_PAGE)
            && !is_asked.load(Relaxed)
            && !is_asked.swap(true, Relaxed)
        {
            // The kernel refuses while none of it is backed, and before 6.1. That costs only speed.
            host.load(1);
            let start = host.address() as usize / HUGE_PAGE * HUGE_PAGE;
            // SAFETY: this advice changes no byte and no mapping's extent, wherever it is given.
            unsafe { libc::madvise(start as *mut libc::c_void, HUGE_PAGE, MADV_COLLAPSE) };
        }
    }
}
