//! Builds one translation: a run of guest instructions, with a side exit at each taken branch.

use iced_x86::{Encoder, InstructionInfoFactory};
use vpmu::BranchKind;

use super::assembler::{Assembler, Jump, Mem};
use super::frame::{RCX, TEMP_1, slot};
use super::memory::Use;
use super::transfer::is_linkable;
use super::window::{Effect, Windows};
use super::{Action, LONGEST_TRANSLATION, Site, Translator};
use crate::code::Key;
use crate::decode::Decoded;
use crate::fpu;
use crate::memory::tlb::bank_of;

/// Buffers that are kept from one translation to the next.
pub(super) struct Scratch {
    pub code: Assembler,
    pub encoder: Encoder,
    factory: InstructionInfoFactory,
    effects: Vec<Effect>,
    exits: Vec<Exit>,
    pub side_exits: Vec<SideExit>,
}

impl Default for Scratch {
    fn default() -> Self {
        Self {
            code: Assembler::default(),
            encoder: Encoder::new(64),
            factory: InstructionInfoFactory::new(),
            effects: Vec::new(),
            exits: Vec::new(),
            side_exits: Vec::new(),
        }
    }
}

/// A jump to a site's stub, which goes after the translation's main line.
struct Exit {
    jump: Jump,
    site: u32,
    /// The address that missed the TLB.
    missed: Option<Mem>,
}

/// The taken side of a forward conditional branch, which also goes after the main line.
pub(super) struct SideExit {
    pub jump: Jump,
    pub at: Position,
    pub target: i64,
}

/// An instruction of a translation, and what has run before it and is not in the counts yet.
#[derive(Clone, Copy)]
pub(super) struct Position {
    pub key: Key,
    pub instructions: u8,
    pub not_taken: u8,
}

impl Position {
    pub fn start(key: Key) -> Self {
        Self { key, instructions: 0, not_taken: 0 }
    }
}

pub(super) struct Builder<'a> {
    pub translator: &'a mut Translator,
    pub scratch: &'a mut Scratch,
    pub host_fpu: &'a fpu::Host,
    pub at: Position,
    /// Where in the code memory this translation will lie.
    pub origin: u32,
    /// Where the current instruction's code begins.
    instruction_start: u32,
    /// The site at which the current instruction goes to the interpreter, once it needs one.
    slow_site: Option<u32>,
    /// The instruction straddles two pages, so it cannot be found again by its key alone.
    straddles: bool,
    /// Whether the translation has already checked that SSE, or AVX, may be used.
    pub vectors_checked: [bool; 2],
    pub windows: Windows,
}

impl<'a> Builder<'a> {
    pub fn new(
        translator: &'a mut Translator,
        scratch: &'a mut Scratch,
        host_fpu: &'a fpu::Host,
        at: Position,
    ) -> Self {
        scratch.code.code.clear();
        let origin = translator.memory.used() as u32;
        Self {
            translator,
            scratch,
            host_fpu,
            at,
            origin,
            instruction_start: origin,
            slow_site: None,
            straddles: false,
            vectors_checked: [false; 2],
            windows: Windows::default(),
        }
    }

    pub fn code(&mut self) -> &mut Assembler {
        &mut self.scratch.code
    }

    pub fn bank(&self) -> usize {
        bank_of(self.at.key.privilege())
    }

    /// The offset in the page of the instruction after `decoded`. It may lie beyond the page.
    pub fn next_offset(&self, decoded: &Decoded) -> i64 {
        self.at.key.offset() as i64 + i64::from(decoded.length)
    }

    /// Whether the translation may have to end straight after `decoded`.
    pub fn may_end_after(&self, decoded: &Decoded) -> bool {
        self.at.instructions + 1 == LONGEST_TRANSLATION || !is_linkable(self.next_offset(decoded))
    }

    /// Adds the block at `self.at`. Returns whether another may follow.
    pub fn add_block(&mut self, block: &[Decoded], open_windows: bool) -> bool {
        let mut effects = std::mem::take(&mut self.scratch.effects);
        effects.clear();
        effects.extend(block.iter().map(|decoded| Effect::of(decoded, &mut self.scratch.factory)));
        let goes_on = block.iter().enumerate().all(|(n, decoded)| {
            self.instruction_start = self.address();
            if open_windows {
                self.open_window(&effects[n..]);
            }
            let goes_on = self.add(decoded);
            self.windows.advance(&effects[n]);
            goes_on
        });
        self.scratch.effects = effects;
        goes_on
    }

    fn add(&mut self, decoded: &Decoded) -> bool {
        self.slow_site = None;
        let first_site = self.translator.sites.len();
        if !self.instruction(decoded) {
            return false;
        }
        let length = (self.address() - self.instruction_start) as u16;
        for site in &mut self.translator.sites[first_site..] {
            if site.action == Action::Interpret {
                site.distance = length;
            }
        }
        self.at.instructions += 1;
        match self.at.key.advance(decoded.length.into()) {
            Some(next) if self.at.instructions < LONGEST_TRANSLATION => {
                self.at.key = next;
                true
            }
            _ => {
                self.go_to(self.next_offset(decoded));
                false
            }
        }
    }

    /// Begins the translation of an instruction that ends in the page whose key is `next_page`.
    pub fn begin_straddling(&mut self, next_page: Key) {
        self.straddles = true;
        let site = self.site(Action::CheckNextPage);
        self.load_page_address(TEMP_1, crate::memory::PAGE_SIZE as i64);
        let differs = self.jump_unless_page_is(self.bank(), next_page.page());
        self.exit_by(differs, site);
    }

    /// Where in the code memory the next host instruction will lie.
    pub fn address(&self) -> u32 {
        self.origin + self.scratch.code.position() as u32
    }

    /// A new way out, before the current instruction.
    pub fn site(&mut self, action: Action) -> u32 {
        self.add_site(Site::new(action, self.at, self.instruction_start))
    }

    pub fn add_site(&mut self, site: Site) -> u32 {
        self.translator.sites.push(site);
        self.translator.sites.len() as u32 - 1
    }

    /// How the interpreter takes over `decoded`, the current instruction.
    pub fn slow_action(&self, decoded: &Decoded) -> Action {
        let resumes = super::select::may_resume_after(decoded) && !self.straddles;
        if resumes { Action::Interpret } else { Action::InterpretLast }
    }

    /// The site at which the interpreter runs the current instruction in place of this code.
    pub fn slow_site(&mut self, decoded: &Decoded) -> u32 {
        let site = self.slow_site.unwrap_or_else(|| self.site(self.slow_action(decoded)));
        *self.slow_site.insert(site)
    }

    pub fn exit_by(&mut self, jump: Jump, site: u32) {
        self.scratch.exits.push(Exit { jump, site, missed: None });
    }

    /// Has `jump` fill the TLB for `usage` of `linear` and try again, or else take `action`.
    pub fn exit_on_miss(&mut self, jump: Jump, action: Action, linear: Mem, usage: Use) {
        let distance = (self.origin + jump.0 as u32 - self.instruction_start) as u16;
        let site = Site::new(action, self.at, self.instruction_start);
        let site = self.add_site(Site { distance, missed: Some(usage), ..site });
        self.scratch.exits.push(Exit { jump, site, missed: Some(linear) });
    }

    /// Hands `decoded` to the interpreter. Returns whether the translation goes on after it.
    pub fn interpret(&mut self, decoded: &Decoded) -> bool {
        let site = self.slow_site(decoded);
        self.leave(site);
        self.slow_action(decoded) == Action::Interpret
    }

    fn leave(&mut self, site: u32) {
        self.code().constant(RCX, site.into());
        self.code().jump_through(slot!(leave));
    }

    /// Adds the side exits and a stub for each site. The code is then in the scratch buffer.
    pub fn finish(mut self) {
        while let Some(SideExit { jump, at, target }) = self.scratch.side_exits.pop() {
            self.at = at;
            self.code().land(jump);
            self.branch(Some(BranchKind::Conditional), target);
        }
        let mut last_stub = None;
        while let Some(Exit { jump, site, missed }) = self.scratch.exits.pop() {
            let stub = match last_stub {
                Some((last, stub)) if last == site => stub,
                _ => {
                    let stub = self.code().position();
                    if let Some(address) = missed {
                        self.code().lea(TEMP_1, address);
                    }
                    self.leave(site);
                    stub
                }
            };
            last_stub = Some((site, stub));
            self.code().aim(jump, stub as isize);
        }
    }
}
