//! Translates the ways out of a trace, and into one.
//!
//! A branch writes its entry before it is known to be taken, and each trace begins by moving the log's
//! pointer on. So a guest's branch is one host branch, with no detour.
//!
//! Calls and returns are the host's own, so that the host predicts them. For those, RSP points into
//! [`RETURNS`] for a moment, at the low 16 bits of the guest's.

use executor::bits::gpr::{RAX, RCX, RSI, RSP};
use iced_x86::{Code, ConditionCode, Instruction, OpKind, Register};
use vpmu::BranchKind;

use super::log::{Entry, Exit, Logging};
use super::point::{Link, Place, Point};
use super::trace::{Builder, LOAD, LOG_POINTER, names};
use crate::stub::layout::{CODE, RETURNS, SPILLS, TARGETS};

pub const JUMP: u8 = 0xE9;
pub const JUMP_SIZE: u32 = 5;
/// The distance that a link has until it is made. Nothing is mapped there, and the fault names the site.
pub const UNLINKED: u32 = 1 << 28;
/// Where the code that all plain returns share lies. A HLT comes before it.
pub const SHARED_RETURN: u32 = CODE.start as u32 + 1;
/// How far before the host's return address the guest's lies.
const TO_CONSTANT: u8 = 27;
/// The size of the code at which a direct call or a return arrives.
pub const LANDING_SIZE: u32 = 10;
/// The size of the code with which an indirect branch finds out whether it has come to its target.
pub const CHECK_SIZE: u32 = 35;
/// An indirect call arrives this far before that.
pub const BEFORE_CHECK: u32 = 7;

/// With no log, the entry of the latest branch that may have to be taken back.
pub const LAST_ENTRY: u64 = SPILLS.start + 8 * (LOG_POINTER as u64 + 1);

/// The slot of [`TARGETS`] that an indirect branch to `target` goes through.
pub fn bucket(target: u64) -> u64 {
    let low = target as u32;
    TARGETS.start + 8 * u64::from(low.rotate_right(12).wrapping_add(low) as u16)
}

/// The bytes of arguments that the return at the start of `code` drops. One with a prefix that drops
/// any is left to the engine.
pub fn released_by(code: &[u8]) -> u16 {
    match *code {
        [0xC2, low, high, ..] => u16::from_le_bytes([low, high]),
        _ => 0,
    }
}

impl Builder {
    /// Appends the code at which a direct call or a return arrives at `rip`.
    pub fn landing(&mut self, rip: u64) {
        self.point = Point::at(Place::Instruction, rip).landing();
        self.emit(&[&[0x48, 0x89, 0xCC]]); // mov rsp, rcx
        self.point.has_rsp_in_rcx = false;
        self.give_back(RCX);
    }

    /// Appends the code at which an indirect branch to `rip` arrives. Any other goes on to `next`.
    pub fn check(&mut self, rip: u64, next: u32) {
        self.point = Point::after_indirect_call();
        self.give_back(RSP);
        self.constant(RCX, rip.wrapping_neg());
        self.emit(&[&[0x48, 0x8D, 0x0C, 0x01]]); // lea rcx, [rcx + rax]
        self.emit(&[&[0xE3, JUMP_SIZE as u8]]); // jrcxz
        self.jump_to(next);
        self.spill(LOAD, RCX, RCX);
        self.spill(LOAD, RAX, RAX);
    }

    /// Appends a JMP to this offset in the region.
    pub fn jump_to(&mut self, offset: u32) {
        self.emit(&[&[JUMP], &offset.wrapping_sub(self.position() + JUMP_SIZE).to_le_bytes()]);
    }

    pub(super) fn pass_entry(&mut self) {
        if self.logging != Logging::Off {
            self.add_to_r11(4);
        }
    }

    fn add_to_r11(&mut self, amount: u8) {
        self.emit(&[&[0x4D, 0x8D, 0x5B, amount]]); // lea r11, [r11 + ..]
    }

    /// Writes the entry for leaving the trace here, after any padding that it needs.
    fn log(&mut self, kind: Option<BranchKind>) {
        use BranchKind::{IndirectCall, IndirectJump, Return};
        const STORE_ENTRY: &[u8] = &[0x41, 0xC7, 0x03]; // mov dword [r11], ..
        self.want_guests_r11(false);
        let Point { rip, trace, instructions, not_taken, .. } = self.point;
        let instructions = instructions + u8::from(kind.is_some());
        let entry = Entry::new(self.first_exit + self.exits.len(), instructions, not_taken, kind);
        self.exits.push(Exit { trace: trace.unwrap_or(rip), from: rip, kind });
        if self.logging == Logging::Off {
            if matches!(kind, Some(IndirectJump | IndirectCall | Return)) {
                let distance = (LAST_ENTRY as u32).wrapping_sub(self.position() + 10);
                self.emit(&[&[0xC7, 0x05], &distance.to_le_bytes(), &entry.0.to_le_bytes()]);
            }
            self.add_to_r11(instructions - self.point.counted);
            return self.point.counted = instructions;
        }
        while self.slots < entry.slots(self.logging) {
            self.emit(&[STORE_ENTRY, &Entry::NONE.0.to_le_bytes()]);
            self.pass_entry();
            self.slots += 1;
        }
        self.emit(&[STORE_ENTRY, &entry.0.to_le_bytes()]);
    }

    fn link(&mut self, opcode: &[u8], target: u64, is_call: bool) {
        self.emit(&[opcode, &UNLINKED.to_le_bytes()]);
        self.successors.push((target, Link { site: self.position(), is_call }));
    }

    pub(super) fn jump(&mut self, kind: Option<BranchKind>, target: u64) {
        self.log(kind);
        self.link(&[JUMP], target, false);
    }

    pub(super) fn conditional(&mut self, guest: &Instruction, target: u64) {
        self.log(Some(BranchKind::Conditional));
        if guest.is_jcx_short() {
            let prefix = if guest.code() == Code::Jecxz_rel8_64 { &[0x67][..] } else { &[] };
            self.emit(&[prefix, &[0xE3, 2]]);
            self.emit(&[&[0xEB, JUMP_SIZE as u8]]);
            return self.link(&[JUMP], target, false);
        }
        let condition = guest.condition_code() as u8 - ConditionCode::o as u8;
        self.link(&[0x0F, 0x80 | condition], target, false);
    }

    /// Points RSP into [`RETURNS`]. The guest's must be in RCX.
    fn switch_stack(&mut self) {
        self.point.has_rsp_in_rcx = true;
        self.emit_relative(&[0x48, 0x8D, 0x25], RETURNS.start); // lea rsp, [..]
        self.emit(&[&[0x66, 0x89, 0xCC]]); // mov sp, cx
    }

    /// RCX must have been borrowed.
    fn push_constant(&mut self, value: u64) {
        self.constant(RCX, value);
        self.emit(&[&[0x51]]); // push rcx
        self.point.rsp_offset = -8;
    }

    /// Goes on to `next` after a host CALL.
    fn come_back(&mut self, next: u64) {
        debug_assert!(
            self.code[self.code.len() - usize::from(TO_CONSTANT)..]
                .starts_with(&next.to_le_bytes())
        );
        self.landing(next);
        self.link(&[JUMP], next, false);
    }

    pub(super) fn call(&mut self, target: u64, next: u64) {
        self.log(Some(BranchKind::RelativeCall));
        self.borrow(RCX);
        self.push_constant(next);
        self.emit(&[&[0x48, 0x89, 0xE1]]); // mov rcx, rsp
        self.switch_stack();
        self.link(&[0xE8], target, true);
        self.come_back(next);
    }

    pub(super) fn ret(&mut self, released: u16) {
        self.log(Some(BranchKind::Return));
        if released == 0 { self.jump_to(SHARED_RETURN) } else { self.finish_return(released) }
    }

    /// Appends all of a return that comes after its entry.
    pub fn finish_return(&mut self, released: u16) {
        let moved = 8 + i32::from(released);
        self.point = Point::at(Place::Pop, 0);
        // No usual code waits for these two after a return.
        self.borrow(RCX);
        self.borrow(RSI);
        self.emit(&[&[0x48, 0x8B, 0x34, 0x24]]); // mov rsi, [rsp]
        self.point.place = Place::Return;
        self.emit(&[&[0x0F, 0xB7, 0xCC]]); // movzx ecx, sp
        self.emit(&[&[0x65, 0x48, 0x8B, 0x89], &(RETURNS.start as u32 - 8).to_le_bytes()]); // mov rcx, gs:[..]
        self.emit(&[&[0xE3, 14]]); // jrcxz, past the next four
        self.emit(&[&[0x48, 0x8B, 0x49, TO_CONSTANT.wrapping_neg()]]); // mov rcx, [rcx - ..]
        self.emit(&[&[0x48, 0xF7, 0xD1]]); // not rcx
        self.emit(&[&[0x48, 0x8D, 0x4C, 0x31, 1]]); // lea rcx, [rcx + rsi + 1]
        self.emit(&[&[0xE3, 0]]); // jrcxz

        // It does not go where the latest call from that depth expected.
        let (end, point) = (self.code.len(), self.point);
        self.borrow(RAX);
        self.emit(&[&[0x48, 0x89, 0xF0]]); // mov rax, rsi
        self.give_back(RSI);
        self.emit(&[&[0x48, 0x8D, 0xA4, 0x24], &moved.to_le_bytes()]); // lea rsp, [rsp + ..]
        self.point.rsp_offset = moved;
        self.jump_to_rax();

        (self.code[end - 1], self.point) = ((self.code.len() - end) as u8, point);
        self.give_back(RSI);
        self.emit(&[&[0x48, 0x89, 0xE1]]); // mov rcx, rsp
        self.switch_stack();
        self.emit(&[&[0x48, 0x8D, 0x64, 0x24, -8i8 as u8]]); // lea rsp, [rsp - 8]
        self.emit(&[&[0x48, 0x8D, 0x89], &moved.to_le_bytes()]); // lea rcx, [rcx + ..]
        self.point.rsp_offset = moved;
        self.emit(&[&[0xC3]]);
    }

    /// As [`bucket`], into RCX.
    fn hash_rax(&mut self) {
        self.emit(&[&[0xC4, 0xE3, 0x7B, 0xF0, 0xC8, 12]]); // rorx ecx, eax, 12
        self.emit(&[&[0x8D, 0x0C, 0x01]]); // lea ecx, [rcx + rax]
        self.emit(&[&[0x0F, 0xB7, 0xC9]]); // movzx ecx, cx
    }

    fn jump_to_rax(&mut self) {
        self.hash_rax();
        self.emit(&[&[0x65, 0xFF, 0x24, 0xCD], &(TARGETS.start as u32).to_le_bytes()]); // jmp gs:[..]
    }

    /// Returns false, having done nothing, if the operand cannot be encoded.
    pub(super) fn indirect(&mut self, guest: &Instruction) -> bool {
        let mut load = *guest;
        load.set_code(Code::Mov_r64_rm64);
        load.set_op1_kind(guest.op0_kind());
        load.set_op1_register(guest.op0_register());
        load.set_op0_kind(OpKind::Register);
        load.set_op0_register(Register::RAX);
        load.set_has_repne_prefix(false);
        load.set_has_rep_prefix(false);
        if guest.is_ip_rel_memory_operand() {
            load.set_memory_base(Register::RAX);
            load.set_memory_displacement64(0);
            load.set_memory_displ_size(0);
        }
        let Some(code) = self.encode(&load) else { return false };
        if names(guest, Register::R11) {
            self.want_guests_r11(true);
        }
        self.borrow(RAX);
        self.borrow(RCX);
        if guest.is_ip_rel_memory_operand() {
            self.constant(RAX, guest.ip_rel_memory_address());
        }
        self.emit_encoded(code);

        if guest.code() == Code::Jmp_rm64 {
            self.log(Some(BranchKind::IndirectJump));
            self.jump_to_rax();
            return true;
        }
        self.log(Some(BranchKind::IndirectCall));
        self.push_constant(guest.next_ip());
        self.hash_rax();
        self.emit(&[&[0x65, 0x48, 0x8B, 0x0C, 0xCD], &(TARGETS.start as u32).to_le_bytes()]); // mov rcx, gs:[..]
        self.emit(&[&[0x48, 0x8D, 0x49, (BEFORE_CHECK as u8).wrapping_neg()]]); // lea rcx, [rcx - ..]
        self.borrow(RSP);
        // This only puts the address where a return looks for it.
        self.constant(RSP, guest.next_ip());
        self.emit_relative(&[0x48, 0x8D, 0x25], RETURNS.start); // lea rsp, [..]
        self.emit_relative(&[0x66, 0x8B, 0x25], SPILLS.start + 8 * RSP as u64); // mov sp, [..]
        self.emit(&[&[0x0F, 0x1F, 0x00]]); // nop
        self.emit(&[&[0xFF, 0xD1]]); // call rcx
        self.come_back(guest.next_ip());
        true
    }
}
