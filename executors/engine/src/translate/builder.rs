//! Builds one translation: a run of guest instructions, with a side exit at each taken branch.

use iced_x86::{Encoder, InstructionInfoFactory};
use vpmu::BranchKind;

use super::LONGEST_TRANSLATION;
use super::assembler::{Assembler, IF_ECX_ZERO, IF_RCX_ZERO, Jump, UNLESS_RCX_ONE};
use super::frame::{COUNTS, RCX, TEMP_1, UNLINKED, slot};
use super::log::{Logged, Transfer};
use super::runtime::Tests;
use super::site::{Action, Site};
use super::store::{Entry, Store};
use super::transfer::is_linkable;
use super::window::{Effect, Windows};
use crate::code::Key;
use crate::decode::Decoded;
use crate::fpu;
use crate::memory::tlb::bank_of;

/// Buffers that are kept from one translation to the next.
pub(super) struct Scratch {
    pub run: Vec<Decoded>,
    pub code: Assembler,
    /// Each with the place of its return address in the code memory.
    pub sites: Vec<(u32, Site)>,
    pub encoder: Encoder,
    factory: InstructionInfoFactory,
    effects: Vec<Effect>,
    pub side_exits: Vec<SideExit>,
}

impl Default for Scratch {
    fn default() -> Self {
        Self {
            run: Vec::new(),
            code: Assembler::default(),
            sites: Vec::new(),
            encoder: Encoder::new(64),
            factory: InstructionInfoFactory::new(),
            effects: Vec::new(),
            side_exits: Vec::new(),
        }
    }
}

/// What RCX holds when the rare side of a test is taken.
#[derive(Clone, Copy)]
pub(super) enum When {
    Zero,
    LowHalfZero,
    NotZero,
    /// Anything but what the host's [`Tests`] pass.
    Failed,
}

/// The taken side of a forward conditional branch, which goes after the main line.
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
    pub store: &'a mut Store,
    pub scratch: &'a mut Scratch,
    pub host_fpu: &'a fpu::HostFpu,
    pub at: Position,
    /// Where in the code memory this translation will lie.
    origin: u32,
    /// Where the current instruction's code begins.
    instruction_start: u32,
    /// The current instruction is the last of the run.
    pub is_last: bool,
    /// The current instruction was a call, and the code that it returns to follows.
    returns_here: bool,
    /// The instruction straddles two pages, so it cannot be found again by its key alone.
    straddles: bool,
    /// Whether the translation has already checked that SSE, AVX or AVX-512 may be used.
    pub vectors_checked: [bool; 3],
    pub windows: Windows,
    /// The guest register whose window the current instruction has opened, while `TEMP_2` has it.
    pub just_opened: Option<u8>,
}

impl<'a> Builder<'a> {
    pub fn new(
        store: &'a mut Store,
        scratch: &'a mut Scratch,
        host_fpu: &'a fpu::HostFpu,
        at: Position,
    ) -> Self {
        scratch.code.code.clear();
        scratch.sites.clear();
        let origin = store.end;
        Self {
            store,
            scratch,
            host_fpu,
            at,
            origin,
            instruction_start: origin,
            is_last: false,
            returns_here: false,
            straddles: false,
            vectors_checked: [false; 3],
            windows: Windows::default(),
            just_opened: None,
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
        self.is_last
            || self.at.instructions + 1 == LONGEST_TRANSLATION
            || !is_linkable(self.next_offset(decoded))
    }

    /// Makes this the entry of the translation of `self.at`. It runs if the budget allows.
    pub fn begin(&mut self) -> Entry {
        let is_fallen_into = self.address() != self.origin;
        self.code().landing(is_fallen_into);
        let entry = Entry(self.address());
        self.store.entries.insert(self.at.key, entry);
        self.instruction_start = entry.0;
        self.code().rorx(RCX, COUNTS, 32);
        self.leave_when(When::LowHalfZero, Action::Stop);
        entry
    }

    /// Has the run go on at `offset`, which the current instruction, a call, returns to.
    pub fn begin_after_call(&mut self, offset: usize) {
        self.at = Position::start(self.at.key.with_offset(offset));
        // Anything may have happened by then, even a new session.
        (self.vectors_checked, self.windows) = Default::default();
        self.returns_here = true;
        self.begin();
    }

    /// Translates `run`, which starts at `self.at`. The code is then in the scratch buffer.
    pub fn add_run(&mut self, run: &[Decoded], open_windows: bool) {
        let mut effects = std::mem::take(&mut self.scratch.effects);
        effects.clear();
        effects.extend(run.iter().map(|decoded| Effect::of(decoded, &mut self.scratch.factory)));
        for (n, decoded) in run.iter().enumerate() {
            (self.instruction_start, self.is_last) = (self.address(), n + 1 == run.len());
            self.just_opened = if open_windows { self.open_window(&effects[n..]) } else { None };
            if !self.add(decoded) {
                break;
            }
            self.windows.advance(&effects[n]);
        }
        self.scratch.effects = effects;

        let mut side_exits = std::mem::take(&mut self.scratch.side_exits);
        for SideExit { jump, at, target } in side_exits.drain(..) {
            self.at = at;
            self.code().land(jump);
            self.branch(Transfer::Branch(BranchKind::Conditional), target);
        }
        self.scratch.side_exits = side_exits;
    }

    /// Returns whether the next instruction is to follow.
    fn add(&mut self, decoded: &Decoded) -> bool {
        let first_site = self.scratch.sites.len();
        if !self.instruction(decoded) {
            return std::mem::take(&mut self.returns_here);
        }
        let next = self.address();
        for (exit, site) in &mut self.scratch.sites[first_site..] {
            site.forward = u8::try_from(next - *exit).expect("an instruction's code is that short");
        }
        self.at.instructions += 1;
        let is_full = self.at.instructions == LONGEST_TRANSLATION
            || self.at.not_taken == Logged::MOST_NOT_TAKEN;
        match self.at.key.advance(decoded.length.into()) {
            Some(next) if !is_full && !self.is_last => {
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
        self.load_page_address(TEMP_1, crate::memory::PAGE_SIZE as i64);
        self.compare_page(self.bank(), next_page.page());
        self.leave_when(When::Failed, Action::CheckNextPage);
    }

    /// Where in the code memory the next host instruction will lie.
    pub fn address(&self) -> u32 {
        self.origin + self.scratch.code.position() as u32
    }

    /// How the interpreter takes over `decoded`, the current instruction.
    pub fn slow_action(&self, decoded: &Decoded) -> Action {
        let resumes = super::select::may_resume_after(decoded) && !self.straddles;
        if resumes { Action::Interpret } else { Action::InterpretLast }
    }

    /// Hands `decoded` to the interpreter. Returns whether the translation goes on after it.
    pub fn interpret(&mut self, decoded: &Decoded) -> bool {
        let action = self.slow_action(decoded);
        self.code().call_through(slot!(leave));
        self.add_site(action);
        action == Action::Interpret
    }

    /// Runs the instruction that `rare` makes only `when` RCX says so. RCX is spoiled.
    pub fn rarely(&mut self, when: When, rare: impl FnOnce(&mut Assembler)) {
        let (tests, code) = (self.store.tests, &mut self.scratch.code);
        match (when, tests) {
            (When::Zero, _) => code.rarely(IF_RCX_ZERO, rare),
            (When::LowHalfZero, _) => code.rarely(IF_ECX_ZERO, rare),
            (When::Failed, Tests::One) => code.rarely(UNLESS_RCX_ONE, rare),
            // Here it is the usual case that takes a branch, so this is for the rarer checks.
            (When::Failed, Tests::Zero) | (When::NotZero, _) => {
                let passed = code.short_jump(IF_RCX_ZERO);
                rare(code);
                code.land_short(passed);
            }
        }
    }

    /// Leaves before the current instruction, `when` RCX says so. RCX is spoiled.
    pub fn leave_when(&mut self, when: When, action: Action) -> &mut Site {
        self.rarely(when, |code| match action {
            Action::Narrow => code.bytes(&UNLINKED),
            _ => code.call_through(slot!(leave)),
        });
        self.add_site(action)
    }

    /// Notes that the code so far ends in a way out, before the current instruction.
    fn add_site(&mut self, action: Action) -> &mut Site {
        self.push_site(Site::new(action, self.at, self.address() - self.instruction_start))
    }

    /// Notes that the code so far ends in `site`.
    pub fn push_site(&mut self, site: Site) -> &mut Site {
        let exit = self.address();
        &mut self.scratch.sites.push_mut((exit, site)).1
    }
}
