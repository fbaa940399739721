//! What the TLB's contents were made from, so that they can outlive a stretch under another executor.
//!
//! The engine cannot see what the guest flushes there. But if the registers and the page-table entries
//! are as they were, every walk would come out as it did. A sample's handler uses the same hundred
//! pages each time, and looking at their entries is far cheaper than missing on each.

use executor::paging::Controls;
use rustc_hash::FxHashSet;

use super::ram::HostPtr;
use crate::CpuState;
use crate::bits::dr7;

/// With more entries than this, most would be of pages that the next sample does not use.
const MOST_ENTRIES: usize = 192;

/// `None` where there is more to a walk: the other modes' entries differ, and the TLB leaves out
/// pages with watchpoints.
fn controls(state: &CpuState) -> Option<Controls> {
    (state.long_mode() && state.dr7 & dr7::ENABLES == 0).then(|| Controls::of(state))
}

#[derive(Default)]
pub(crate) struct WalkLog {
    /// What every walk was made under. `None` if some walk went unrecorded.
    controls: Option<Controls>,
    /// Each entry that a walk used, with the value that it left there.
    entries: FxHashSet<(HostPtr, u64)>,
}

impl WalkLog {
    /// Starts afresh. The TLB must be empty.
    pub fn begin(&mut self, state: &CpuState) {
        self.entries.clear();
        self.controls = controls(state);
    }

    /// Notes a walk whose result may go into the TLB.
    #[inline]
    pub fn add(&mut self, state: &CpuState, entries: impl Iterator<Item = (HostPtr, u64)>) {
        if self.controls.is_none() {
            return;
        }
        if self.controls == controls(state) && self.entries.len() < MOST_ENTRIES {
            self.entries.extend(entries);
        } else {
            self.controls = None;
        }
    }

    /// Whether all that the TLB holds is what a walk would give now.
    pub fn holds(&self, state: &CpuState) -> bool {
        let difference = |&(entry, value): &(HostPtr, u64)| entry.load(8) ^ value;
        self.controls.is_some_and(|then| Some(then) == controls(state))
            && self.entries.iter().map(difference).fold(0, |all, bits| all | bits) == 0
    }
}
