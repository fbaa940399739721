//! Translates the ways out of a block: counting, logging the branch, and finding what runs next.

use std::mem::offset_of;

use vpmu::BranchKind;

use super::assembler::{CALL, JUMP, Mem, Width};
use super::builder::{Builder, Position, SideExit, When};
use super::frame::{
    COUNTS, FRAME, GUEST_RSP, RCX, TARGET_BITS, TEMP_1, TEMP_2, UNLINKED, bank_slot, slot, table,
};
use super::log::{Counts, Logged, Transfer};
use super::site::{Action, Site};
use super::store::{Entry, link_code};
use crate::decode::MAX_LENGTH;
use crate::memory::tlb::{Bank, CODE_PAGES};
use crate::memory::{PAGE_MASK, PAGE_SHIFT, PAGE_SIZE};

/// What a far link expects until it is made. No look-up gives it, since it names no bank.
pub(super) const NO_PAGE: u64 = CODE_PAGES - 1;

/// Whether code may jump straight to the translation at this offset in a page. One near the end
/// may straddle into a page that changes, so it has to stay replaceable.
pub(super) fn is_linkable(offset: i64) -> bool {
    (0..=PAGE_SIZE as i64 - MAX_LENGTH as i64).contains(&offset)
}

/// Splits a distance from a page's start into whole pages and an offset.
fn split(distance: i64) -> (i64, usize) {
    (distance & !(PAGE_MASK as i64), (distance as u64 & PAGE_MASK) as usize)
}

impl Transfer {
    /// Whether it is made by a host CALL, so that the host predicts the return.
    fn is_call(self) -> bool {
        use BranchKind::{IndirectCall, RelativeCall};
        matches!(self, Self::Branch(IndirectCall | RelativeCall) | Self::EmptyCall)
    }
}

impl Builder<'_> {
    /// Counts and logs all before `self.at`, and the branch there if `transfer` is one. That goes
    /// to offset `to`, in this page or, if it is `far`, from the address in `TEMP_1`.
    fn log(&mut self, transfer: Transfer, to: usize, far: bool) {
        let Position { key, instructions, not_taken } = self.at;
        let is_branch = transfer != Transfer::Onward;
        let is_logged = is_branch || far || not_taken != 0;
        let step = Counts::step(instructions + u8::from(is_branch), is_logged);
        let code = self.code();
        code.lea(COUNTS, Mem::at(COUNTS, step));
        if is_logged {
            let logged = Logged::new(transfer, key.offset(), to, far, not_taken);
            code.zero_extend_16(RCX, COUNTS);
            code.store_constant_sized(Width::W32, slot!(log).indexed(RCX, 4), logged.0 as i32);
        }
        if far {
            code.store(slot!(log_targets).indexed(RCX, 8), TEMP_1);
        }
    }

    /// Goes on at `distance` from the page's start, with no branch.
    pub fn go_to(&mut self, distance: i64) {
        self.branch(Transfer::Onward, distance);
    }

    /// Makes the direct transfer at `self.at`, to `distance` from the page's start.
    pub fn branch(&mut self, transfer: Transfer, distance: i64) {
        self.branch_to_bank(transfer, distance, self.bank());
    }

    /// As [`branch`](Self::branch), into code that uses `bank` of the TLB.
    pub fn branch_to_bank(&mut self, transfer: Transfer, distance: i64, bank: usize) {
        let (page, offset) = split(distance);
        if !is_linkable(offset as i64) {
            self.load_page_address(TEMP_1, distance);
            self.log(transfer, 0, true);
            self.dispatch(transfer, bank);
        } else if page == 0 && bank == self.bank() {
            self.log(transfer, offset, false);
            self.link(transfer, offset);
        } else {
            self.load_page_address(TEMP_1, page);
            self.log(transfer, offset, true);
            self.link_far(transfer, bank, offset);
        }
    }

    /// Branches to `target` if the condition holds, which is the low nibble of a Jcc's opcode.
    pub fn branch_if(&mut self, condition: u8, target: i64) {
        // A loop is likely to go round again, and the run would not end here if the branch had been
        // seen to fall through. Then the taken side is the one to keep in line.
        if self.is_last || (0..=self.at.key.offset() as i64).contains(&target) {
            let transfer = Transfer::Branch(BranchKind::Conditional);
            if is_linkable(target) {
                let skip = self.code().short_jump(&[0x70 | condition ^ 1]);
                self.branch(transfer, target);
                self.code().land_short(skip);
            } else {
                let skip = self.code().jump_if(condition ^ 1);
                self.branch(transfer, target);
                self.code().land(skip);
            }
        } else {
            let jump = self.code().jump_if(condition);
            self.scratch.side_exits.push(SideExit { jump, at: self.at, target });
        }
        self.at.not_taken += 1;
    }

    /// Takes the branch at `self.at`, to the address in `TEMP_1`.
    pub fn branch_indirect(&mut self, kind: BranchKind) {
        self.log(Transfer::Branch(kind), 0, true);
        self.dispatch(Transfer::Branch(kind), self.bank());
    }

    /// Sets `TEMP_2` to the index of the calls that are made with the guest's RSP as it is now.
    fn index_returns(&mut self) {
        self.code().rorx(TEMP_2, GUEST_RSP, 3);
        self.code().zero_extend_8(TEMP_2, TEMP_2);
    }

    /// Takes the RET at `self.at`, to the address in `TEMP_1`, which has been popped. It is made by
    /// a host RET. If it goes where its call expected, it needs no look-up. It has yet to drop the
    /// `released` bytes of arguments.
    pub fn branch_back(&mut self, released: u16) {
        let bank = self.bank();
        self.log(Transfer::Branch(BranchKind::Return), 0, true);
        self.index_returns();
        if released != 0 {
            self.code().lea(GUEST_RSP, Mem::at(GUEST_RSP, released.into()));
        }
        self.compare_target(bank_slot!(bank, guest_returns));
        self.rarely(When::Failed, |code| code.jump_through(slot!(ret).plus(8 * bank as i32)));
        self.code().return_through(bank_slot!(bank, host_returns).indexed(TEMP_2, 8));
    }

    /// Has RCX pass if `TEMP_1` is the address that entry `TEMP_2` of `inverted` stands for.
    fn compare_target(&mut self, inverted: Mem) {
        let sum = Mem::at(TEMP_1, 1 + self.store.tests as i32).indexed(RCX, 1);
        self.code().mov(RCX, inverted.indexed(TEMP_2, 8));
        self.code().lea(RCX, sum);
    }

    /// Wraps the call that `make` makes, whose return address is in RCX and `distance` from the
    /// page's start. The guest's RSP has yet to move. `TEMP_1` survives until `make`.
    pub fn call_and_return(&mut self, distance: i64, make: impl FnOnce(&mut Self)) {
        let bank = self.bank();
        self.index_returns();
        let code = self.code();
        code.lea(GUEST_RSP, Mem::at(GUEST_RSP, -8));
        code.not(RCX);
        code.store(bank_slot!(bank, guest_returns).indexed(TEMP_2, 8), RCX);
        let after = code.address_in_rcx();
        code.store(bank_slot!(bank, host_returns).indexed(TEMP_2, 8), RCX);
        make(self);

        // The return comes here, with its address in `TEMP_1`.
        self.code().land(after);
        if !is_linkable(distance) {
            return self.dispatch(Transfer::Onward, bank);
        }
        self.code().lea(RCX, Mem::at(TEMP_1, -distance as i32));
        self.code().store(slot!(page), RCX);
        match self.is_last {
            true => self.link(Transfer::Onward, distance as usize),
            false => self.begin_after_call(distance as usize),
        }
    }

    /// Goes on at the address in `TEMP_1`: at once if it is a recent target, else by the dispatcher.
    fn dispatch(&mut self, transfer: Transfer, bank: usize) {
        let code = self.code();
        code.shrx(RCX, TEMP_1, FRAME);
        code.shlx(RCX, RCX, FRAME);
        code.store(slot!(page), RCX);
        code.rorx(TEMP_2, TEMP_1, PAGE_SHIFT as u8);
        code.constant(RCX, (64 - TARGET_BITS).into());
        code.shrx(TEMP_2, TEMP_2, RCX);
        self.compare_target(bank_slot!(bank, guest_targets));
        self.rarely(When::Failed, |code| code.call_through(slot!(dispatch).plus(8 * bank as i32)));
        let (code, entry) = (self.code(), bank_slot!(bank, host_targets).indexed(TEMP_2, 8));
        if transfer.is_call() {
            code.mov(RCX, entry);
            code.lea(RCX, Mem::at(RCX, -1));
            code.call_through(RCX);
        } else {
            code.jump_through(entry);
        }
    }

    /// Goes straight to the translation of `offset` in this page. Until there is one, it leaves.
    fn link(&mut self, transfer: Transfer, offset: usize) {
        let key = self.at.key.with_offset(offset);
        let (action, opcode) =
            if transfer.is_call() { (Action::Call, CALL) } else { (Action::Jump, JUMP) };
        let linked = self.store.entries.get(&key).map(|&to| link_code(opcode, self.address(), to));
        self.code().bytes(&linked.unwrap_or(UNLINKED));
        self.push_site(Site::new(action, Position::start(key), 0));
    }

    /// As `link`, to the page in `TEMP_1`. The link holds only while that maps the same code.
    fn link_far(&mut self, transfer: Transfer, bank: usize, offset: usize) {
        self.code().store(slot!(page), TEMP_1);
        self.compare_page(bank, NO_PAGE);
        let number = self.address() - size_of::<i32>() as u32;
        self.rarely(When::Failed, |code| code.call_through(slot!(leave)));
        let (at, here) = (Position::start(self.at.key.with_offset(offset)), self.address());
        self.push_site(Site::new(Action::Far, at, here - number));
        // Nothing reaches this until it has a target.
        let opcode = if transfer.is_call() { CALL } else { JUMP };
        self.code().bytes(&link_code(opcode, here, Entry(here)));
    }

    /// Has RCX pass if `bank` of the TLB has the page in `TEMP_1` as the code page `number`. The
    /// code ends with the constant that stands for that.
    pub fn compare_page(&mut self, bank: usize, number: u64) {
        let sum = Mem::at(TEMP_1, self.store.tests.less(number)).indexed(RCX, 1);
        let code = self.code();
        code.shrx(RCX, TEMP_1, FRAME);
        code.zero_extend_16(RCX, RCX);
        code.mov(RCX, table(bank, offset_of!(Bank, code_offset)).indexed(RCX, 8));
        code.lea(RCX, sum);
    }
}
