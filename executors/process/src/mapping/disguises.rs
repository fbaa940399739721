//! How a page that holds a sensitive instruction can run natively all the same.
//!
//! The host's kernel may be able to make the instruction trap. Failing that, the stub gets a copy
//! of the page with a HLT in its place. That needs protection keys, with which a page can be executed
//! and not read, so that the guest's reads still reach the real one.

use executor::paging::PAGE_SIZE;
use rustc_hash::FxHashMap;

use super::sensitive::{self, Findings};
use crate::stub::Slot;
use crate::stub::layout::COPIES;

const HLT: u8 = 0xF4;

/// What a host can do about sensitive instructions.
#[derive(Clone, Copy, Debug, Default)]
pub struct Abilities {
    /// The kinds that its kernel can make trap.
    pub trappable: u8,
    pub has_execute_only: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disguise {
    /// The stub must have these kinds trap.
    Traps(u8),
    /// It must map the copy at this offset in the mailbox.
    Copy(u64),
    /// There is none, and the page is for the engine.
    None,
}

pub struct Disguises {
    abilities: Abilities,
    /// The zygote's slot, which holds the copies.
    slot: Slot,
    free: Vec<u64>,
    by_frame: FxHashMap<u64, Disguise>,
}

impl Disguises {
    pub fn new(abilities: Abilities, slot: Slot) -> Self {
        let free = COPIES.step_by(PAGE_SIZE as usize).collect();
        Self { abilities, slot, free, by_frame: FxHashMap::default() }
    }

    /// That of `frame`, which holds `page`. The guest is about to execute it.
    pub fn get(&mut self, frame: u64, page: impl FnOnce() -> [u8; PAGE_SIZE as usize]) -> Disguise {
        *self.by_frame.entry(frame).or_insert_with(|| {
            let mut page = page();
            let Findings { found, are_sure } = sensitive::find(&page);
            let kinds = found.iter().fold(0, |all, &(_, kind)| all | kind);
            if kinds & !self.abilities.trappable == 0 {
                return Disguise::Traps(kinds);
            }
            let is_safe = self.abilities.has_execute_only && are_sure;
            let Some(place) = is_safe.then(|| self.free.pop()).flatten() else {
                return Disguise::None;
            };
            found.into_iter().for_each(|(offset, _)| page[offset] = HLT);
            self.slot.write(place, &page);
            Disguise::Copy(place)
        })
    }

    /// Drops those of the frames that `has_changed`. No stub may run with them mapped again.
    pub fn forget(&mut self, has_changed: impl Fn(u64) -> bool) {
        for (_, disguise) in self.by_frame.extract_if(|&frame, _| has_changed(frame)) {
            if let Disguise::Copy(place) = disguise {
                self.free.push(place);
            }
        }
    }
}
