//! A vCPU's cached code, decoded and translated, and the loop that runs it.
//!
//! Code is known by its physical page, not its linear address, so a library is decoded and
//! translated once however often and wherever it is mapped.

mod blocks;
mod pages;

pub(crate) use self::blocks::{Block, Blocks};
pub(crate) use self::pages::Key;
use crate::cpu::Core;
use crate::interpret::Outcome;
use crate::memory::tlb::Tlb;
use crate::translate::{LONGEST_TRANSLATION, Translator};
use crate::{CpuState, Engine, Ram, Translation};

/// A slice ends at the first block boundary after this many instructions, for a poll.
pub(crate) const POLL_INTERVAL: u64 = 4096;

/// How often a block is interpreted before it is translated.
const HOT: u8 = 8;
const HEAT_BITS: u32 = 19;
/// Interpreting this many blocks takes well longer than changing to another cache, which empties two
/// TLBs. With far fewer, a vCPU trades again and again, and is slow to get code of its own.
const LACKING: u32 = 2048;

/// How often blocks have been interpreted. It outlives the decoded blocks, which a large program
/// goes through too fast to get hot in. Two blocks that share a counter only get hot sooner.
struct Heat(Box<[u8]>);

impl Default for Heat {
    fn default() -> Self {
        Self(vec![0; 1 << HEAT_BITS].into())
    }
}

impl Heat {
    /// Counts a run of the block at `key`, and says whether `limit` runs came before it.
    #[inline]
    fn reaches(&mut self, key: Key, limit: u8) -> bool {
        let runs = &mut self.0[key.hash(HEAT_BITS)];
        *runs = if *runs < limit { *runs + 1 } else { 0 };
        *runs == 0
    }
}

#[derive(Default)]
pub(crate) struct CodeCache {
    pub blocks: Blocks,
    heat: Heat,
    /// How many it has made, as a measure of its worth.
    pub translations: usize,
    /// The blocks that it has lately had to interpret for want of one.
    misses: u32,
    /// Made when the first block gets hot. It holds `None` if the host cannot run translations.
    translator: Option<Option<Translator>>,
}

impl CodeCache {
    /// Catches up with writes to code. Called before each slice.
    #[inline]
    pub fn synchronize(&mut self, engine: &mut Engine, state: &CpuState) {
        if self.blocks.pages.is_full() {
            (self.blocks, self.translations) = (Blocks::default(), 0);
            engine.tlb.flush_code();
            if let Some(Some(translator)) = &mut self.translator {
                translator.clear(engine);
            }
        }
        self.blocks.pages.synchronize(engine, state);
    }

    /// Whether it has lacked much code since this last said so.
    #[inline]
    pub fn is_lacking(&mut self) -> bool {
        self.misses >= LACKING && std::mem::take(&mut self.misses) != 0
    }

    pub fn distrust(&mut self, tlb: &mut Tlb) {
        self.blocks.pages.distrust(tlb);
    }

    pub fn recheck(&mut self, ram: &Ram, tlb: &mut Tlb, instructions: u64) {
        self.blocks.pages.recheck(ram, tlb, instructions);
    }

    /// Runs a slice. To finish a block, it may go on until `latest` instructions have retired.
    pub fn run(&mut self, core: &mut Core, latest: u64) -> Outcome {
        let poll_at = core.timer_at.min(core.tally.instructions + POLL_INTERVAL);
        let translatable = core.state.is_64_bit() && matches!(core.state.cpl(), 0 | 3);
        let hot = match core.translation {
            Translation::WhenHot if translatable => Some(HOT),
            #[cfg(feature = "testing")]
            Translation::Always | Translation::AlwaysAsElsewhere if translatable => Some(0),
            _ => None,
        };
        while core.tally.instructions < core.slice_end.min(poll_at)
            && self.misses < LACKING
            && !(core.fills_stack && core.pmu.lbr().is_full())
        {
            let key = self.blocks.key(core)?;
            // The last few instructions before a counter overflows are always interpreted.
            let fits = core.slice_end - core.tally.instructions > LONGEST_TRANSLATION.into();
            let hot = hot.filter(|_| fits);
            if hot.is_some()
                && let Some(Some(translator)) = &mut self.translator
                && let Some(outcome) = translator.run(core, &mut self.blocks, key)
            {
                outcome?;
                continue;
            }
            let block = self.blocks.enter(core, key)?;
            self.misses += u32::from(hot.is_some());
            let is_hot = hot.is_some_and(|hot| self.heat.reaches(key, hot));
            if !is_hot || !self.translate(core, key) {
                // Only its last instruction can branch, and to stop in it would begin a new block.
                let instructions = self.blocks.instructions(block);
                if core.slice_end != 0 {
                    let end = core.tally.instructions + instructions.len() as u64;
                    core.slice_end = core.slice_end.max(end.min(latest));
                }
                core.interpret(instructions)?;
            }
        }
        Ok(())
    }

    #[cold]
    fn translate(&mut self, core: &mut Core, key: Key) -> bool {
        self.translations += 1;
        let translator = self.translator.get_or_insert_with(|| Translator::new(core)).as_ref();
        let is_warm = |key: Key| self.heat.0[key.hash(HEAT_BITS)] >= HOT / 2;
        translator.is_some_and(|it| it.translate(core, &mut self.blocks, key, &is_warm))
    }
}
