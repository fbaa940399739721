//! The translator: hot 64-bit guest code becomes host code with the same effects.
//!
//! Host and guest share an instruction set, so most instructions are copied, with their registers
//! renamed and their memory operands sent through the TLB. Whatever is rare or might fault leaves
//! by a *site*, where the interpreter runs that one instruction on exact state. So faults have
//! one implementation, and counts and branch records are the interpreter's own.
//!
//! Translations are keyed like decoded blocks, and hold no linear address. A jump into another
//! page first checks that it still maps the same code, so only eviction ever undoes a link.
//!
//! A large program is limited by how fast the host can fetch its translations. So the glue is as
//! short as it can be, and takes no branch unless the guest does.

mod assembler;
mod builder;
mod copy;
mod frame;
mod log;
mod memory;
mod pool;
mod runtime;
mod select;
mod session;
mod site;
mod special;
mod store;
#[cfg(test)]
mod tests;
mod trace;
mod transfer;
mod window;

use std::sync::{Arc, MutexGuard};

use self::builder::Position;
pub(crate) use self::frame::Frame;
pub(crate) use self::pool::Pool;
use self::pool::Share;
use self::runtime::Tests;
use self::store::Store;
use self::trace::Source;
use crate::Cpu;
use crate::code::{Blocks, Key};
use crate::cpu::Core;
use crate::interpret::Outcome;

/// The most guest instructions in one translation.
pub(crate) const LONGEST_TRANSLATION: u8 = 64;

/// When the engine translates a block of guest code, and stops interpreting it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Translation {
    /// Never.
    Off,
    /// Once it has run often enough to repay the cost.
    #[default]
    WhenHot,
    /// Before it first runs. This is for testing the translator.
    Always,
    /// The same, with the code that another vendor's CPU would get. It runs on any.
    AlwaysAsElsewhere,
}

impl Translation {
    /// Whether this host can run translated code. It takes BMI2 and AVX, among others.
    pub fn is_available() -> bool {
        runtime::host_is_suitable()
    }
}

/// Makes and runs one vCPU's translations.
pub(crate) struct Translator(Arc<Share>);

impl Translator {
    /// Returns `None` if the host lacks the instructions or refuses executable memory.
    pub fn new(cpu: &mut Cpu) -> Option<Self> {
        if !runtime::host_is_suitable() {
            return None;
        }
        let is_elsewhere = cpu.translation == Translation::AlwaysAsElsewhere;
        let by_loop = runtime::host_loops_quickly() != is_elsewhere;
        let store = Store::new(if by_loop { Tests::One } else { Tests::Zero }).ok()?;
        runtime::install(cpu.tlb.tables());
        Some(Self(cpu.ram.code_pool.join(store)))
    }

    /// Nothing is evicted while this is held. It has room, unless the pool is yet to find some.
    #[inline]
    fn store(&self, cpu: &Cpu) -> MutexGuard<'_, Store> {
        let mut store = self.0.open(&cpu.ram.code_pool);
        if !store.has_room() {
            cpu.ram.code_pool.grow(&self.0, &mut store, cpu.ram.watch.watchers());
        }
        store
    }

    /// Runs translated code from RIP, whose key is `key`, if there is any. The slice must have room
    /// for the longest translation.
    #[inline]
    pub fn run(&self, core: &mut Core, blocks: &mut Blocks, key: Key) -> Option<Outcome> {
        let mut store = self.store(core);
        let entry = store.find(core.tlb.tables(), key)?;
        let before = core.tally.instructions;
        let outcome = store.run(core, blocks, entry);
        self.0.credit(core.tally.instructions - before);
        Some(outcome)
    }

    /// Translates the decoded block at `key`, and those after it that are decoded or warm.
    /// Returns whether it could.
    pub fn translate(
        &self,
        core: &mut Core,
        blocks: &mut Blocks,
        key: Key,
        is_warm: &dyn Fn(Key) -> bool,
    ) -> bool {
        self.0.declare_copies(blocks.copied_bytes());
        let mut store = self.store(core);
        let Some(block) = blocks.get(key).filter(|_| store.has_room()) else { return false };
        store.build(Source { core, blocks, is_warm }, block, Position::start(key), true);
        true
    }

    /// Drops every translation.
    pub fn clear(&self, cpu: &Cpu) {
        let pool = &cpu.ram.code_pool;
        pool.take_all(&self.0, &mut self.0.open(pool));
    }
}
