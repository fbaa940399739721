//! Builds one translation: a run of guest instructions, with a side exit at each taken branch.

use iced_x86::Encoder;
use vpmu::BranchKind;

use super::assembler::{Assembler, Jump, Mem};
use super::frame::{COUNTS, Counts, LoggedBranch, RCX, TEMP_1, TEMP_2, slot};
use super::{Action, LONGEST_TRANSLATION, Site, Translator};
use crate::code::Key;
use crate::decode::{Decoded, MAX_LENGTH};
use crate::fpu;
use crate::memory::PAGE_SIZE;
use crate::memory::tlb::bank_of;

/// Buffers that are kept from one translation to the next.
pub(super) struct Scratch {
    pub code: Assembler,
    pub encoder: Encoder,
    /// The jumps to each site's stub, by the site's number.
    pub exits: Vec<(Jump, u32)>,
    pub side_exits: Vec<SideExit>,
}

impl Default for Scratch {
    fn default() -> Self {
        let encoder = Encoder::new(64);
        Self { code: Assembler::default(), encoder, exits: Vec::new(), side_exits: Vec::new() }
    }
}

/// The taken side of a forward conditional branch, which goes after the translation's main line.
pub(super) struct SideExit {
    jump: Jump,
    at: Position,
    target: i64,
}

/// An instruction of the translation, and what runs before it.
#[derive(Clone, Copy)]
pub(super) struct Position {
    pub key: Key,
    pub instructions: u8,
    pub not_taken: u8,
}

pub(super) struct Builder<'a> {
    pub translator: &'a mut Translator,
    pub scratch: &'a mut Scratch,
    pub host_fpu: &'a fpu::Host,
    pub at: Position,
    /// Where in the code memory this translation will lie.
    origin: u32,
    /// The site at which the current instruction goes to the interpreter, once it needs one.
    slow_site: Option<u32>,
    /// The instruction straddles two pages, so it cannot be found again by its key alone.
    straddles: bool,
    /// Whether the translation has already checked that SSE, or AVX, may be used.
    pub vectors_checked: [bool; 2],
}

impl<'a> Builder<'a> {
    pub fn new(
        translator: &'a mut Translator,
        scratch: &'a mut Scratch,
        host_fpu: &'a fpu::Host,
        key: Key,
    ) -> Self {
        scratch.code.code.clear();
        let origin = translator.memory.used() as u32;
        translator.entries.insert(key, origin);
        Self {
            translator,
            scratch,
            host_fpu,
            at: Position { key, instructions: 0, not_taken: 0 },
            origin,
            slow_site: None,
            straddles: false,
            vectors_checked: [false; 2],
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

    /// Adds `decoded`, the instruction at `self.at`. Returns whether another may follow.
    pub fn add(&mut self, decoded: &Decoded) -> bool {
        self.slow_site = None;
        if !self.instruction(decoded) {
            return false;
        }
        if let Some(site) = self.slow_site {
            self.translator.sites[site as usize].resume = self.address();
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
        let stale = self.site(Action::Forget);
        self.check_next_page(next_page, stale);
    }

    /// Where in the code memory the next host instruction will lie.
    pub fn address(&self) -> u32 {
        self.origin + self.scratch.code.position() as u32
    }

    /// A new way out, at the current instruction. It resumes here unless that is changed.
    pub fn site(&mut self, action: Action) -> u32 {
        let Position { key, instructions, not_taken } = self.at;
        let resume = self.address();
        self.translator.sites.push(Site { key, resume, instructions, not_taken, action });
        self.translator.sites.len() as u32 - 1
    }

    /// The site at which the interpreter runs the current instruction in place of this code.
    pub fn slow_site(&mut self, decoded: &Decoded) -> u32 {
        let resumes = super::select::may_resume_after(decoded) && !self.straddles;
        let action = if resumes { Action::Interpret } else { Action::InterpretLast };
        let site = self.slow_site.unwrap_or_else(|| self.site(action));
        *self.slow_site.insert(site)
    }

    pub fn exit_by(&mut self, jump: Jump, site: u32) {
        self.scratch.exits.push((jump, site));
    }

    /// Hands `decoded` to the interpreter. Returns whether the translation goes on after it.
    pub fn interpret(&mut self, decoded: &Decoded) -> bool {
        let site = self.slow_site(decoded);
        self.leave(site);
        self.translator.sites[site as usize].action == Action::Interpret
    }

    fn leave(&mut self, site: u32) {
        self.code().constant(RCX, site.into());
        self.code().jump_through(slot!(leave));
    }

    /// Adds what has run to the counts: all before `self.at`, and a `taken` branch there.
    fn count(&mut self, taken: bool) {
        let step = Counts::step(self.at.instructions + u8::from(taken), self.at.not_taken, taken);
        self.code().constant(RCX, step);
        self.code().lea(COUNTS, Mem::at(COUNTS, 0).indexed(RCX, 1));
    }

    /// Goes on at `offset` from the page's start, with no branch.
    pub fn go_to(&mut self, offset: i64) {
        if is_linkable(offset) {
            self.count(false);
            self.link(offset as usize);
        } else {
            self.go_to_bank(offset, self.bank());
        }
    }

    /// As [`go_to`](Self::go_to), but by looking the code up in `bank` of the TLB.
    pub fn go_to_bank(&mut self, offset: i64, bank: usize) {
        self.count(false);
        self.load_page_address(TEMP_1, offset);
        self.dispatch(bank, false);
    }

    /// Takes the direct branch at `self.at`, to `target` bytes from the page's start.
    pub fn branch(&mut self, kind: Option<BranchKind>, target: i64) {
        if !is_linkable(target) {
            self.load_page_address(TEMP_1, target);
            return self.branch_indirect(kind);
        }
        self.count(true);
        let logged = LoggedBranch::constant(kind, self.at.key.offset(), Some(target as usize));
        let code = self.code();
        code.constant(TEMP_2, logged);
        code.mov(TEMP_1, slot!(page));
        code.lea(TEMP_2, Mem::at(TEMP_2, 0).indexed(TEMP_1, 1));
        code.rorx(RCX, COUNTS, Counts::TAKEN_SHIFT);
        code.zero_extend_16(RCX, RCX);
        code.store(slot!(log).indexed(RCX, 8), TEMP_2);
        self.link(target as usize);
    }

    /// Takes the branch at `self.at`, to the address in `TEMP_1`.
    pub fn branch_indirect(&mut self, kind: Option<BranchKind>) {
        self.count(true);
        let logged = LoggedBranch::constant(kind, self.at.key.offset(), None);
        self.code().constant(TEMP_2, logged);
        self.dispatch(self.bank(), true);
    }

    /// Branches to `target` if the condition holds, which is the low nibble of a Jcc's opcode.
    pub fn branch_if(&mut self, condition: u8, target: i64) {
        if target <= self.at.key.offset() as i64 {
            // A loop is likely to go round again, so this is the side to keep in line.
            let skip = self.code().jump_if(condition ^ 1);
            self.branch(Some(BranchKind::Conditional), target);
            self.code().land(skip);
        } else {
            let jump = self.code().jump_if(condition);
            self.scratch.side_exits.push(SideExit { jump, at: self.at, target });
        }
        self.at.not_taken += 1;
    }

    fn dispatch(&mut self, bank: usize, logs: bool) {
        let routine = slot!(dispatchers).plus(16 * bank as i32 + if logs { 0 } else { 8 });
        self.code().call_through(routine);
        self.code().jump_through(RCX);
    }

    /// Jumps straight to the translation of `offset` in this page, while the budget lasts. Until
    /// there is one, the jump leaves, and is pointed at it later.
    fn link(&mut self, offset: usize) {
        let key = self.at.key.with_offset(offset);
        self.code().shrx(RCX, COUNTS, COUNTS);
        let spent = self.code().jump_if_rcx_zero();
        let onward = self.code().jump();
        let resume = self.origin + onward.0 as u32;
        let site = self.translator.sites.len() as u32;
        let action = Action::Link;
        self.translator.sites.push(Site { key, resume, instructions: 0, not_taken: 0, action });
        self.exit_by(spent, site);
        match self.translator.entries.get(&key) {
            Some(&entry) => self.scratch.code.aim(onward, entry as isize - self.origin as isize),
            None => self.exit_by(onward, site),
        }
    }

    /// Adds the side exits and a stub for each site. The code is then in the scratch buffer.
    pub fn finish(mut self) {
        while let Some(SideExit { jump, at, target }) = self.scratch.side_exits.pop() {
            self.at = at;
            self.code().land(jump);
            self.branch(Some(BranchKind::Conditional), target);
        }
        let mut last_stub = None;
        while let Some((jump, site)) = self.scratch.exits.pop() {
            let stub = match last_stub {
                Some((last, stub)) if last == site => stub,
                _ => {
                    let stub = self.code().position();
                    self.leave(site);
                    stub
                }
            };
            last_stub = Some((site, stub));
            self.code().aim(jump, stub as isize);
        }
    }
}

/// Whether code may jump straight to the translation at this offset from its own page. One near
/// the end may straddle into a page that changes, so it has to stay replaceable.
fn is_linkable(offset: i64) -> bool {
    (0..=PAGE_SIZE as i64 - MAX_LENGTH as i64).contains(&offset)
}
