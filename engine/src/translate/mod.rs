//! The translator: hot 64-bit guest code becomes host code with the same effects.
//!
//! Host and guest share an instruction set, so most instructions are copied, with their registers
//! renamed and their memory operands sent through the TLB. Whatever is rare or might fault leaves
//! by a *site*, where the interpreter runs that one instruction on exact state. So faults have
//! one implementation, and counts and branch records are the interpreter's own.
//!
//! Translations are keyed like decoded blocks, and hold no linear address. A jump into another
//! page first checks that it still maps the same code, so nothing ever needs unlinking.

mod assembler;
mod builder;
mod copy;
mod frame;
mod memory;
mod runtime;
mod select;
mod session;
mod special;
#[cfg(test)]
mod tests;
mod transfer;
mod window;

use rustc_hash::FxHashMap;

use self::builder::{Builder, Position, Scratch};
pub(crate) use self::frame::Frame;
use self::frame::JumpTarget;
use self::memory::Use;
use crate::Cpu;
use crate::code::{Block, Blocks, Key};
use crate::code_memory::CodeMemory;
use crate::memory::tlb::Tables;

/// The most guest instructions in one translation.
pub(crate) const LONGEST_TRANSLATION: u8 = 64;
/// More than the host code that any one translation needs.
const LARGEST_CODE: usize = 48 * 1024;

/// In MiB: what a VM's vCPUs share, what each needs of that for its TLB and its other caches, and
/// the least host code that each gets.
const CODE_BUDGET: usize = 60;
const OTHER_CACHES: usize = 4;
const SMALLEST_SHARE: usize = 4;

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
}

impl Translation {
    /// Whether this host can run translated code. It takes BMI2 and AVX, among others.
    pub fn is_available() -> bool {
        runtime::host_is_suitable()
    }
}

/// What happens when translated code leaves by a site.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Action {
    /// The interpreter runs the instruction, and the translation resumes after it.
    Interpret,
    /// The session ends, and the interpreter runs the instruction.
    InterpretLast,
    /// The vector registers are loaded, if the guest may use them, and the check is made again.
    LoadVectors,
    /// The page after the translation's own is not in the TLB, or is not the one it was made from.
    CheckNextPage,
    /// A window does not lie in one page, so the code from here on is translated with none.
    Narrow,
    /// A jump within the page ran out of budget, or has yet to be pointed at its target.
    Link,
    /// The same for a jump to another page, which may also have found other code there.
    LinkFar,
}

/// A way out of translated code.
#[derive(Clone, Copy)]
struct Site {
    action: Action,
    /// The guest instruction to run next.
    key: Key,
    /// What has run in this translation and is not in the counts yet.
    instructions: u8,
    not_taken: u8,
    /// In the code memory: that instruction's code, or for a link, its jump's displacement.
    code: u32,
    /// How far on from `code` the next instruction lies, for `Interpret`, or the displacement of
    /// the jump here, for `Narrow`. For `LinkFar`, how far back the expected page's number lies.
    distance: u16,
    /// The access that missed the TLB. If filling the TLB cures that, the action is not needed.
    missed: Option<Use>,
}

impl Site {
    fn new(action: Action, at: Position, code: u32) -> Self {
        let Position { key, instructions, not_taken } = at;
        Self { action, key, instructions, not_taken, code, distance: 0, missed: None }
    }

    fn position(&self) -> Position {
        Position { key: self.key, instructions: self.instructions, not_taken: self.not_taken }
    }
}

/// The place of a translation in the code memory.
#[derive(Clone, Copy)]
pub(crate) struct Entry(u32);

/// One vCPU's translations.
pub(crate) struct Translator {
    memory: CodeMemory,
    entries: FxHashMap<Key, u32>,
    sites: Vec<Site>,

    loops_quickly: bool,
    /// Taken out while a translation is built.
    scratch: Option<Box<Scratch>>,
}

impl Translator {
    /// Returns `None` if the host lacks the instructions or refuses executable memory.
    pub fn new(cpu: &mut Cpu) -> Option<Self> {
        if !runtime::host_is_suitable() {
            return None;
        }
        let share = (CODE_BUDGET / cpu.ram.watch.watchers()).saturating_sub(OTHER_CACHES);
        let memory = CodeMemory::new(share.max(SMALLEST_SHARE) << 20).ok()?;
        runtime::install(cpu.tlb.tables());

        Some(Self {
            memory,
            entries: FxHashMap::default(),
            sites: Vec::new(),
            loops_quickly: runtime::host_loops_quickly(),
            scratch: None,
        })
    }

    /// The translation that starts at `key`, which dispatchers can find from now on.
    #[inline]
    pub fn find(&self, tables: &mut Tables, key: Key) -> Option<Entry> {
        let entry = *self.entries.get(&key)?;
        let code = self.memory.address(entry as usize);
        tables.frame.jump_cache.insert(JumpTarget { key: key.0, code });
        Some(Entry(entry))
    }

    /// Drops every translation.
    pub fn clear(&mut self, tables: &mut Tables) {
        self.entries.drain().for_each(|(key, _)| tables.frame.jump_cache.remove(key.0));
        tables.frame.drop_shortcuts();
        self.sites.clear();
        self.memory.clear();
    }

    fn forget(&mut self, tables: &mut Tables, key: Key) {
        self.entries.remove(&key);
        tables.frame.drop_shortcuts();
        tables.frame.jump_cache.remove(key.0);
    }

    /// Translates the decoded block at `key`, and those after it that have been fallen into.
    pub fn translate(&mut self, cpu: &mut Cpu, blocks: &Blocks, key: Key) -> Option<Entry> {
        let block = blocks.get(key)?;
        if self.is_full() {
            self.clear(cpu.tlb.tables());
        }
        self.entries.insert(key, self.memory.used() as u32);
        self.build(cpu, blocks, block, Position::start(key), true);
        self.find(cpu.tlb.tables(), key)
    }

    fn is_full(&self) -> bool {
        self.memory.room() < LARGEST_CODE
    }

    /// Appends the code that runs from `at`, where `block` starts. The memory must not be full.
    fn build(
        &mut self,
        cpu: &Cpu,
        blocks: &Blocks,
        mut block: Block,
        at: Position,
        windows: bool,
    ) -> Entry {
        let mut scratch = self.scratch.take().unwrap_or_default();
        let mut builder = Builder::new(self, &mut scratch, &cpu.host_fpu, at);
        let entry = Entry(builder.origin);
        if let Some(next_page) = block.continued_in {
            builder.begin_straddling(next_page);
        }
        while builder.add_block(blocks.instructions(block), windows) {
            match blocks.get(builder.at.key) {
                Some(next) if next.continued_in.is_none() => block = next,
                _ => {
                    builder.go_to(builder.at.key.offset() as i64);
                    break;
                }
            }
        }
        builder.finish();
        self.memory.append(&scratch.code.code).expect("there is room for the largest translation");
        self.scratch = Some(scratch);
        entry
    }

    /// Points the jump whose displacement lies at `position` to `entry`.
    fn aim(&mut self, position: u32, entry: Entry) {
        self.memory.patch(position as usize, entry.0.wrapping_sub(position + 4).to_le_bytes());
    }
}
