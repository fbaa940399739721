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
use crate::Engine;
use crate::code::{Blocks, Key};
use crate::code_memory::CodeMemory;
use crate::cpu::Core;
use crate::interpret::Outcome;
use crate::memory::PAGE_SIZE;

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
    #[cfg(feature = "testing")]
    Always,
    /// The same, with the code that another vendor's CPU would get. It runs on any.
    #[cfg(feature = "testing")]
    AlwaysAsElsewhere,
}

/// Why a host cannot run translated code, so that the engine only interprets.
#[derive(Debug, thiserror::Error)]
pub enum NoTranslator {
    /// The glue uses an instruction that the host lacks.
    #[error("this host's processor lacks {0}")]
    Lacks(&'static str),
    /// The host refused to map a memfd as executable.
    #[error("this host refuses executable memory ({0}); check its SELinux or seccomp policy")]
    NoExecutableMemory(#[from] std::io::Error),
}

impl Translation {
    /// Finds out whether this host can run translated code.
    pub fn check_host() -> Result<(), NoTranslator> {
        runtime::lacking_extension().map_or(Ok(()), |name| Err(NoTranslator::Lacks(name)))?;
        Ok(CodeMemory::new(PAGE_SIZE as usize).map(drop)?)
    }
}

/// Makes and runs one vCPU's translations.
pub(crate) struct Translator(Arc<Share>);

impl Translator {
    /// Returns `None` if the host lacks the instructions or refuses executable memory.
    pub fn new(engine: &mut Engine) -> Option<Self> {
        if runtime::lacking_extension().is_some() {
            return None;
        }
        let by_loop = runtime::host_loops_quickly();
        #[cfg(feature = "testing")]
        let by_loop = by_loop != (engine.translation == Translation::AlwaysAsElsewhere);
        let store = Store::new(if by_loop { Tests::One } else { Tests::Zero }).ok()?;
        runtime::install(engine.tlb.tables());
        Some(Self(engine.code_pool.join(store)))
    }

    /// Nothing is evicted while this is held. It has room, unless the pool is yet to find some.
    #[inline]
    fn store(&self, engine: &Engine) -> MutexGuard<'_, Store> {
        let mut store = self.0.open(&engine.code_pool);
        if !store.has_room() {
            engine.code_pool.grow(&self.0, &mut store, engine.ram.watch.watchers());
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
    pub fn clear(&self, engine: &Engine) {
        let pool = &engine.code_pool;
        pool.take_all(&self.0, &mut self.0.open(pool));
    }
}
