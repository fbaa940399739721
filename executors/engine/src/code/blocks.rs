//! Decoded blocks: the interpreter's input, and the translator's.

use iced_x86::{Decoder, DecoderError, DecoderOptions};
use rustc_hash::FxHashMap;

use super::pages::{Key, Pages};
use crate::Engine;
use crate::cpu::Core;
use crate::decode::Decoded;
use crate::fault::Fault;
use crate::memory::left_in_page;

/// The decoded instructions of all of a VM's vCPUs together, and the least that each gets.
const DECODED_BUDGET: usize = 64 * 1024;
const SMALLEST_SHARE: usize = 8 * 1024;
const LONGEST_BLOCK: usize = 64;

/// Instructions in one page, of which only the last can branch. An instruction that straddles
/// two pages is a block by itself.
#[derive(Clone, Copy)]
pub(crate) struct Block {
    first: u32,
    count: u8,
    /// For a straddling instruction, the key of the page in which it ends.
    pub continued_in: Option<Key>,
}

#[derive(Default)]
pub(crate) struct Blocks {
    pub(super) pages: Pages,
    blocks: FxHashMap<Key, Block>,
    decoded: Vec<Decoded>,
}

impl Blocks {
    fn drop_blocks(&mut self) {
        self.blocks.clear();
        self.decoded.clear();
    }

    #[inline]
    pub fn instructions(&self, block: Block) -> &[Decoded] {
        &self.decoded[block.first as usize..][..block.count.into()]
    }

    /// The memory that the copies of guest code take.
    pub fn copied_bytes(&self) -> usize {
        self.pages.copied_bytes()
    }

    /// The block at `key`, if it has been decoded.
    pub fn get(&self, key: Key) -> Option<Block> {
        self.blocks.get(&key).copied()
    }

    /// The block at RIP, whose key is `key`, or the fault that fetching all of it raises.
    #[inline]
    pub fn enter(&mut self, core: &mut Core, key: Key) -> Result<Block, Fault> {
        match self.get(key) {
            Some(block @ Block { continued_in: None, .. }) => Ok(block),
            Some(block) if block.continued_in == Some(self.next_page(core)?) => Ok(block),
            _ => self.decode_block(core, key),
        }
    }

    /// The instruction at RIP, whose key is `key`.
    #[inline]
    pub fn instruction(&mut self, core: &mut Core, key: Key) -> Result<&Decoded, Fault> {
        let block = self.enter(core, key)?;
        Ok(&self.instructions(block)[0])
    }

    /// The key of the instruction at RIP, or the fault that fetching it raises.
    #[inline]
    pub fn key(&mut self, core: &mut Core) -> Result<Key, Fault> {
        self.pages.key(core, core.state.linear_rip())
    }

    /// The key of the page after RIP's.
    fn next_page(&mut self, core: &mut Core) -> Result<Key, Fault> {
        let left = left_in_page(core.state.linear_rip()) as u64;
        let linear = core.state.linear(crate::bits::seg::CS, core.state.rip.wrapping_add(left));
        self.pages.key(core, linear)
    }

    #[cold]
    fn decode_block(&mut self, core: &mut Core, key: Key) -> Result<Block, Fault> {
        let used = self.decoded.len();
        if used >= SMALLEST_SHARE && used >= DECODED_BUDGET / core.ram.watch.watchers() {
            self.drop_blocks();
        }
        let mut block = Block { first: self.decoded.len() as u32, count: 0, continued_in: None };
        let mut at = key;
        loop {
            let instruction = match self.decode_in_page(core, at) {
                Ok(instruction) => instruction,
                Err(_) if block.count > 0 => break,
                Err(mut bytes) => {
                    let next = self.next_page(core)?;
                    block.continued_in = Some(next);
                    bytes.extend(self.pages.line(core, next));
                    decode(key, &bytes).ok_or(Fault::GP)?
                }
            };
            self.decoded.push(instruction);
            block.count += 1;
            let full = usize::from(block.count) == LONGEST_BLOCK;
            match at.advance(instruction.length.into()) {
                Some(next) if !instruction.ends_block && !full => at = next,
                _ => break,
            }
        }
        self.blocks.insert(key, block);
        Ok(block)
    }

    /// Decodes the instruction at `key`. If it runs off the page, returns the bytes up to there.
    fn decode_in_page(&mut self, engine: &mut Engine, key: Key) -> Result<Decoded, Vec<u8>> {
        let head = self.pages.line(engine, key);
        if let Some(instruction) = decode(key, head) {
            return Ok(instruction);
        }
        // The next line is taken only when needed: it may be data, which the guest writes often.
        let mut bytes = head.to_vec();
        let Some(next) = key.advance(bytes.len()) else { return Err(bytes) };
        bytes.extend(self.pages.line(engine, next));
        decode(key, &bytes).ok_or(bytes)
    }
}

/// Decodes one instruction, unless `bytes` ends first.
fn decode(key: Key, bytes: &[u8]) -> Option<Decoded> {
    let mut decoder = Decoder::new(key.bitness(), bytes, DecoderOptions::NONE);
    let instruction = decoder.decode();
    match decoder.last_error() {
        DecoderError::None => Some(Decoded::new(&instruction)),
        DecoderError::NoMoreBytes => None,
        _ => Some(Decoded::invalid(&instruction, bytes, key.bitness())),
    }
}
