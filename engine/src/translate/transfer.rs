//! Translates the ways out of a block: counting, logging the branch, and finding what runs next.

use std::mem::offset_of;

use vpmu::BranchKind;

use super::assembler::{Jump, Mem};
use super::builder::{Builder, Position, SideExit};
use super::frame::{
    COUNTS, Counts, FRAME, LoggedBranch, RCX, TARGET_BITS, TEMP_1, TEMP_2, bank_slot, slot, table,
};
use super::{Action, Site};
use crate::decode::MAX_LENGTH;
use crate::memory::tlb::{Bank, CODE_PAGES};
use crate::memory::{PAGE_MASK, PAGE_SHIFT, PAGE_SIZE};

/// What a far link expects until it is made. No look-up gives it, since it names no bank.
const NO_PAGE: u64 = CODE_PAGES - 1;

/// Whether code may jump straight to the translation at this offset in a page. One near the end
/// may straddle into a page that changes, so it has to stay replaceable.
pub(super) fn is_linkable(offset: i64) -> bool {
    (0..=PAGE_SIZE as i64 - MAX_LENGTH as i64).contains(&offset)
}

/// Splits a distance from a page's start into whole pages and an offset.
fn split(distance: i64) -> (i64, usize) {
    (distance & !(PAGE_MASK as i64), (distance as u64 & PAGE_MASK) as usize)
}

impl Builder<'_> {
    /// Adds what has run to the counts: all before `self.at`, and a `taken` branch there.
    fn count(&mut self, taken: bool) {
        let step = Counts::step(self.at.instructions + u8::from(taken), self.at.not_taken, taken);
        self.code().constant(RCX, step);
        self.code().lea(COUNTS, Mem::at(COUNTS, 0).indexed(RCX, 1));
    }

    /// Goes on at `distance` from the page's start, with no branch.
    pub fn go_to(&mut self, distance: i64) {
        self.go_to_bank(distance, self.bank());
    }

    /// As [`go_to`](Self::go_to), into code that uses `bank` of the TLB.
    pub fn go_to_bank(&mut self, distance: i64, bank: usize) {
        self.count(false);
        let (page, offset) = split(distance);
        if !is_linkable(offset as i64) {
            self.load_page_address(TEMP_1, distance);
            self.dispatch(bank);
        } else if page == 0 && bank == self.bank() {
            self.link(offset);
        } else {
            self.load_page_address(TEMP_1, page);
            self.link_far(bank, offset);
        }
    }

    /// Takes the direct branch at `self.at`, to `distance` from the page's start.
    pub fn branch(&mut self, kind: Option<BranchKind>, distance: i64) {
        let (page, offset) = split(distance);
        if !is_linkable(offset as i64) {
            self.load_page_address(TEMP_1, distance);
            return self.branch_indirect(kind);
        }
        self.count(true);
        let logged = LoggedBranch::constant(kind, self.at.key.offset(), page == 0, offset);
        self.code().constant(TEMP_2, logged);
        self.code().mov(TEMP_1, slot!(page));
        self.code().lea(TEMP_2, Mem::at(TEMP_2, 0).indexed(TEMP_1, 1));
        if page != 0 {
            let target = self.displaced(TEMP_1, None, page);
            self.code().lea(TEMP_1, target);
        }
        self.log(page != 0);
        if page == 0 { self.link(offset) } else { self.link_far(self.bank(), offset) }
    }

    /// Branches to `target` if the condition holds, which is the low nibble of a Jcc's opcode.
    pub fn branch_if(&mut self, condition: u8, target: i64) {
        if (0..=self.at.key.offset() as i64).contains(&target) {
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

    /// Takes the branch at `self.at`, to the address in `TEMP_1`.
    pub fn branch_indirect(&mut self, kind: Option<BranchKind>) {
        self.describe_indirect(kind);
        self.code().mov(RCX, slot!(page));
        self.code().lea(TEMP_2, Mem::at(TEMP_2, 0).indexed(RCX, 1));
        self.log(true);
        self.dispatch(self.bank());
    }

    /// Appends the `LoggedBranch` in `TEMP_2` to the log, with `TEMP_1` as its target if it is `far`.
    fn log(&mut self, far: bool) {
        let code = self.code();
        code.rorx(RCX, COUNTS, Counts::TAKEN_SHIFT);
        code.zero_extend_16(RCX, RCX);
        code.store(slot!(log).indexed(RCX, 8), TEMP_2);
        if far {
            code.store(slot!(log_targets).indexed(RCX, 8), TEMP_1);
        }
    }

    /// Takes the RET at `self.at`, to the address in `TEMP_1`.
    pub fn branch_back(&mut self) {
        self.describe_indirect(Some(BranchKind::Return));
        let routine = bank_slot!(self.bank(), ret);
        self.code().jump_through(routine);
    }

    /// Prepares for the return from a call, whose guest return address is in RCX and `distance`
    /// from the page's start. `TEMP_1` survives.
    pub fn expect_return(&mut self, distance: i64) {
        let bank = self.bank();
        let code = self.code();
        code.zero_extend_8(TEMP_2, bank_slot!(bank, top));
        code.not(RCX);
        code.store(bank_slot!(bank, guest_returns).indexed(TEMP_2, 1), RCX);
        let call = code.call();
        // The return comes here, with its address in `TEMP_1`.
        if is_linkable(distance) {
            code.lea(RCX, Mem::at(TEMP_1, -distance as i32));
            code.store(slot!(page), RCX);
            self.link(distance as usize);
        } else {
            self.dispatch(bank);
        }
        let code = self.code();
        code.land(call);
        code.pop(RCX);
        code.store(bank_slot!(bank, host_returns).indexed(TEMP_2, 1), RCX);
        code.lea(RCX, Mem::at(TEMP_2, 8));
        code.store_byte(bank_slot!(bank, top), RCX);
    }

    fn describe_indirect(&mut self, kind: Option<BranchKind>) {
        self.count(true);
        let logged = LoggedBranch::constant(kind, self.at.key.offset(), false, 0);
        self.code().constant(TEMP_2, logged);
    }

    /// Goes on at the address in `TEMP_1`: at once if it is a recent target, else by the dispatcher.
    fn dispatch(&mut self, bank: usize) {
        let code = self.code();
        code.shrx(RCX, COUNTS, COUNTS);
        let spent = code.jump_if_rcx_zero();
        code.rorx(RCX, TEMP_1, PAGE_SHIFT as u8);
        code.constant(TEMP_2, (64 - TARGET_BITS).into());
        code.shrx(TEMP_2, RCX, TEMP_2);
        code.mov(RCX, bank_slot!(bank, guest_targets).indexed(TEMP_2, 8));
        code.lea(RCX, Mem::at(TEMP_1, 1).indexed(RCX, 1));
        let unknown = code.jump_unless_rcx_zero();
        code.shrx(RCX, TEMP_1, FRAME);
        code.shlx(RCX, RCX, FRAME);
        code.store(slot!(page), RCX);
        code.jump_through(bank_slot!(bank, host_targets).indexed(TEMP_2, 8));
        code.land(spent);
        code.land(unknown);
        code.call_through(bank_slot!(bank, dispatch));
        code.jump_through(RCX);
    }

    /// A jump that is taken once the budget is spent, and one that is taken until then.
    fn budget_and_onward(&mut self) -> [Jump; 2] {
        self.code().shrx(RCX, COUNTS, COUNTS);
        [self.code().jump_if_rcx_zero(), self.code().jump()]
    }

    /// Jumps straight to the translation of `offset` in this page. Until there is one, the jump
    /// leaves, and is pointed at it later.
    fn link(&mut self, offset: usize) {
        let key = self.at.key.with_offset(offset);
        let [spent, onward] = self.budget_and_onward();
        let site = Site::new(Action::Link, Position::start(key), self.origin + onward.0 as u32);
        let site = self.add_site(site);
        self.exit_by(spent, site);
        match self.translator.entries.get(&key) {
            Some(&entry) => self.scratch.code.aim(onward, entry as isize - self.origin as isize),
            None => self.exit_by(onward, site),
        }
    }

    /// As `link`, to the page in `TEMP_1`. The jump holds only while that maps the same code.
    fn link_far(&mut self, bank: usize, offset: usize) {
        self.code().store(slot!(page), TEMP_1);
        let differs = self.jump_unless_page_is(bank, NO_PAGE);
        let [spent, onward] = self.budget_and_onward();
        let at = Position::start(self.at.key.with_offset(offset));
        let site = Site::new(Action::LinkFar, at, self.origin + onward.0 as u32);
        let distance = (onward.0 - page_number_position(differs)) as u16;
        let site = self.add_site(Site { distance, ..site });
        [differs, spent, onward].into_iter().for_each(|jump| self.exit_by(jump, site));
    }

    /// Jumps unless `bank` of the TLB has the page in `TEMP_1` as the code page `number`.
    pub fn jump_unless_page_is(&mut self, bank: usize, number: u64) -> Jump {
        let code = self.code();
        code.shrx(RCX, TEMP_1, FRAME);
        code.zero_extend_16(RCX, RCX);
        code.mov(RCX, table(bank, offset_of!(Bank, code_offset)).indexed(RCX, 8));
        code.lea(RCX, Mem::at(TEMP_1, -(number as i32)).indexed(RCX, 1));
        code.jump_unless_rcx_zero()
    }
}

/// Where the negated number lies in the code that `jump_unless_page_is` ended with `jump`: before
/// the JRCXZ and the JMP's opcode.
fn page_number_position(jump: Jump) -> usize {
    jump.0 - 3 - size_of::<i32>()
}
