//! Asks for huge pages behind RAM that is in a file, which most hosts give only on request.
#![allow(unsafe_code, reason = "madvise takes a raw pointer")]

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{OnceLock, mpsc};

use super::ram::HostPtr;
use crate::code_memory::{HUGE_PAGE, MADV_COLLAPSE};

/// How many huge pages on each side of one in use are made ready.
const AHEAD: usize = 3;
const QUEUE: usize = 16;

// What has come of a huge page, in rising order.
const UNUSED: u8 = 0;
const FORESEEN: u8 = 1;
const USED: u8 = 2;

pub(crate) struct HugePages {
    /// For each huge page of guest addresses.
    states: Box<[AtomicU8]>,
    /// Takes the host's addresses of those that the guest is likely to use next.
    helper: OnceLock<mpsc::SyncSender<u64>>,
}

impl HugePages {
    /// For the guest addresses below `end`.
    pub fn new(end: u64) -> Self {
        let states = (0..end as usize / HUGE_PAGE).map(|_| AtomicU8::new(UNUSED)).collect();
        Self { states, helper: OnceLock::new() }
    }

    /// Work for a thread of its own, which lasts as long as this does. `None` if there is none.
    pub fn helper(&self) -> Option<impl FnOnce() + Send + use<>> {
        let (sender, addresses) = mpsc::sync_channel(QUEUE);
        let is_wanted = !self.states.is_empty() && self.helper.set(sender).is_ok();
        is_wanted.then_some(|| addresses.into_iter().for_each(collapse))
    }

    /// The guest is about to use `physical`. `host` finds an address in RAM.
    #[inline]
    pub fn touch(&self, physical: u64, host: impl Fn(u64) -> Option<HostPtr>) {
        let index = physical as usize / HUGE_PAGE;
        if self.states.get(index).is_some_and(|state| state.load(Relaxed) != USED) {
            self.use_first(index, host);
        }
    }

    /// The host takes milliseconds to clear a huge page, and guests hand out their memory in runs.
    #[cold]
    fn use_first(&self, index: usize, host: impl Fn(u64) -> Option<HostPtr>) {
        // The kernel refuses while none of it is backed.
        let backed = |index: usize| {
            host((index * HUGE_PAGE) as u64).inspect(|host| _ = host.load(1)).map(HostPtr::address)
        };
        let state = |index: usize| self.states.get(index).map(|state| state.load(Relaxed));
        let before = self.states[index].swap(USED, Relaxed);
        if let Some(helper) = self.helper.get() {
            let is_used = |step: isize| state(index.wrapping_add_signed(step)) == Some(USED);
            for step in [1, -1].into_iter().filter(|&step| is_used(-step) || is_used(-2 * step)) {
                for next in (1..=AHEAD as isize).map(|n| index.wrapping_add_signed(n * step)) {
                    if state(next) == Some(UNUSED)
                        && backed(next).is_some_and(|address| helper.try_send(address).is_ok())
                    {
                        self.states[next].fetch_max(FORESEEN, Relaxed);
                    }
                }
            }
        }
        if before == UNUSED {
            backed(index).into_iter().for_each(collapse);
        }
    }
}

/// Kernels before 6.1 refuse, which costs only speed.
fn collapse(address: u64) {
    let start = address as usize / HUGE_PAGE * HUGE_PAGE;
    // SAFETY: this advice changes no byte and no mapping's extent, wherever it is given.
    unsafe { libc::madvise(start as *mut libc::c_void, HUGE_PAGE, MADV_COLLAPSE) };
}
