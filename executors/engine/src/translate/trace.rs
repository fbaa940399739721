//! Chooses the run of guest instructions that one translation covers.

use super::LONGEST_TRANSLATION;
use super::builder::{Builder, Position};
use super::store::{Entry, Store};
use super::transfer::is_linkable;
use crate::code::{Block, Blocks, Key};
use crate::cpu::Core;
use crate::decode::Decoded;

/// Where a translation's instructions come from.
pub(super) struct Source<'a, 'b> {
    pub core: &'a mut Core<'b>,
    pub blocks: &'a mut Blocks,
    /// Whether a block that is no longer decoded has been running often.
    pub is_warm: &'a dyn Fn(Key) -> bool,
}

impl Source<'_, '_> {
    /// The block at `key`, if it is known to run and lies in one page.
    fn block_that_runs(&mut self, key: Key) -> Option<Block> {
        match self.blocks.get(key) {
            None if is_linkable(key.offset() as i64) && (self.is_warm)(key) => {
                self.blocks.enter(self.core, key).ok()
            }
            decoded => decoded.filter(|block| block.continued_in.is_none()),
        }
    }
}

impl Store {
    /// Appends the code that runs from `at`, where `block` starts. There must be room.
    ///
    /// A `whole` translation is one that others can lead to. Any other stands in for the rest of
    /// one, and opens no windows.
    pub fn build(&mut self, mut source: Source, block: Block, at: Position, whole: bool) -> Entry {
        let mut scratch = self.scratch.take().unwrap_or_default();
        let mut run = std::mem::take(&mut scratch.run);
        self.gather(&mut source, block, at.key, &mut run);

        let mut builder = Builder::new(self, &mut scratch, &source.core.host_fpu, at);
        let entry = if whole { builder.begin() } else { Entry(builder.address()) };
        if let Some(next_page) = block.continued_in {
            builder.begin_straddling(next_page);
        }
        builder.add_run(&run, whole);
        self.append(&scratch.code.code, &scratch.sites);
        scratch.run = run;
        self.scratch = Some(scratch);
        entry
    }

    /// Collects `block`, which is at `key`, and those that it falls into or that its calls return to.
    fn gather(&self, source: &mut Source, mut block: Block, mut key: Key, run: &mut Vec<Decoded>) {
        run.clear();
        loop {
            let instructions = source.blocks.instructions(block);
            if run.len() + instructions.len() > LONGEST_TRANSLATION.into() {
                return;
            }
            run.extend_from_slice(instructions);
            let length = instructions.iter().map(|decoded| usize::from(decoded.length)).sum();
            let (Some(last), Some(next)) = (run.last(), key.advance(length)) else { return };
            let guest = &last.instruction;
            let goes_on = if guest.is_call_near() || guest.is_call_near_indirect() {
                !self.entries.contains_key(&next)
            } else {
                guest.is_jcc_short_or_near() || !last.ends_block
            };
            match goes_on.then(|| source.block_that_runs(next)).flatten() {
                Some(following) => (block, key) = (following, next),
                None => return,
            }
        }
    }
}
