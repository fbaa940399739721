//! Translates one *trace*: guest instructions in one page, up to a branch that is always taken.
//!
//! R11 points into the log, and GS at the stub's region. The guest's R11 is swapped in for the
//! instructions that name it. No glue changes a flag.
//!
//! A signal can come at any host instruction, so each has a [`Point`] that says how to get the guest's
//! state from there. None is stored: the same input gives the same trace, which is made again.

use executor::bits::gpr::{R11, RAX, RBP, RCX, RDI, RSI};
use executor::paging::{PAGE_MASK, PAGE_SIZE};
use iced_x86::{
    Code, Decoder, DecoderError, DecoderOptions, Encoder, FlowControl, Instruction, Mnemonic,
    OpKind, Register,
};
use vpmu::BranchKind;

use super::log::{Entry, Exit, Padding};
use crate::mapping::sensitive_kind;
use crate::stub::layout::{SPILLS, TARGETS};

pub const HLT: u8 = 0xF4;
pub const JUMP: u8 = 0xE9;
pub const LINK_SIZE: usize = 5;
/// The spill slot of the log's pointer. Each register has the one of its own number.
pub const LOG_POINTER: usize = 16;
/// The size of the code with which an indirect branch finds out whether it has come to its target.
pub const CHECK_SIZE: u32 = 35;

const LOAD: u8 = 0x8B;
const STORE: u8 = 0x89;

/// What translated code is about to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// The guest instruction at the point's RIP, or some glue that can be done again.
    Instruction,
    SystemCall,
    /// Jump to that RIP, by the link at this offset in the region.
    Link(u32),
    /// Look for the translation of the address in RAX.
    TargetInRax,
}

/// How the host's registers stand for the guest's, before one host instruction.
#[derive(Clone, Copy, Debug)]
pub struct Point {
    pub place: Place,
    pub rip: u64,
    /// Where the trace began, unless it has been logged.
    pub trace: Option<u64>,
    /// What it has retired and not logged.
    pub instructions: u8,
    pub not_taken: u8,
    /// A bit for each register whose guest value is in its spill slot.
    pub spilled: u16,
    /// R11 is the guest's, and the log's pointer is spilled.
    pub has_guests_r11: bool,
    /// How far RSP has moved for a branch that has yet to retire.
    pub rsp_offset: i32,
}

impl Point {
    /// Between two traces.
    pub fn at(place: Place, rip: u64) -> Self {
        let spilled = if place == Place::TargetInRax { 1 << RAX | 1 << RCX } else { 0 };
        let (instructions, not_taken, rsp_offset) = (0, 0, 0);
        Self {
            place,
            rip,
            trace: None,
            instructions,
            not_taken,
            spilled,
            has_guests_r11: false,
            rsp_offset,
        }
    }
}

/// Code that a trace leads to.
#[derive(Clone, Copy)]
pub struct Successor {
    pub target: u64,
    /// Where the link to it lies, or `None` if a return comes there.
    pub site: Option<u32>,
    pub is_called: bool,
}

/// The slot of [`TARGETS`] that an indirect branch to `target` goes through.
pub fn bucket(target: u64) -> u64 {
    let low = target as u32;
    TARGETS.start + 8 * u64::from(low.rotate_right(12).wrapping_add(low) as u16)
}

/// A JMP that lies at offset `site`.
pub fn link(site: u32, target: u32) -> [u8; LINK_SIZE] {
    let [a, b, c, d] = target.wrapping_sub(site + LINK_SIZE as u32).to_le_bytes();
    [JUMP, a, b, c, d]
}

/// Makes traces. Its results are in its public fields.
pub struct Builder {
    pub code: Vec<u8>,
    pub exits: Vec<Exit>,
    pub successors: Vec<Successor>,
    /// The point at the offset that is `wanted`.
    pub found: Option<Point>,
    pub wanted: u32,
    pub padding: Padding,
    /// The offset in the region at which the code lies, and the number of its first exit.
    origin: u32,
    first_exit: usize,
    point: Point,
    /// Forward branches: the end of each one's Jcc, its point and its target.
    side_exits: Vec<(usize, Point, u64)>,
    encoder: Encoder,
}

impl Builder {
    pub fn new(padding: Padding) -> Self {
        Self {
            padding,
            code: Vec::new(),
            exits: Vec::new(),
            successors: Vec::new(),
            found: None,
            wanted: 0,
            origin: 0,
            first_exit: 0,
            point: Point::at(Place::Instruction, 0),
            side_exits: Vec::new(),
            encoder: Encoder::new(64),
        }
    }

    pub fn begin(&mut self, origin: u32, first_exit: usize) {
        self.code.clear();
        self.exits.clear();
        self.successors.clear();
        (self.origin, self.first_exit, self.found) = (origin, first_exit, None);
    }

    pub fn position(&self) -> u32 {
        self.origin + self.code.len() as u32
    }

    /// Appends one host instruction, in parts.
    #[inline]
    fn emit(&mut self, parts: &[&[u8]]) {
        if self.position() == self.wanted {
            self.found = Some(self.point);
        }
        parts.iter().for_each(|part| self.code.extend_from_slice(part));
    }

    /// Moves a register from or to a spill slot.
    fn spill(&mut self, opcode: u8, register: usize, slot: usize) {
        let distance = (SPILLS.start as u32 + 8 * slot as u32).wrapping_sub(self.position() + 7);
        let (rex, modrm) = (0x48 | (register as u8 >> 3) << 2, (register as u8 & 7) << 3 | 5);
        self.emit(&[&[rex, opcode, modrm], &distance.to_le_bytes()]);
    }

    fn borrow(&mut self, register: usize) {
        self.spill(STORE, register, register);
        self.point.spilled |= 1 << register;
    }

    fn give_back(&mut self, register: usize) {
        self.spill(LOAD, register, register);
        self.point.spilled &= !(1 << register);
    }

    fn constant(&mut self, register: usize, value: u64) {
        self.emit(&[
            &[0x48 | register as u8 >> 3, 0xB8 | register as u8 & 7],
            &value.to_le_bytes(),
        ]);
    }

    fn want_guests_r11(&mut self, is_wanted: bool) {
        if self.point.has_guests_r11 != is_wanted {
            let (old, new) = if is_wanted { (LOG_POINTER, R11) } else { (R11, LOG_POINTER) };
            self.spill(STORE, R11, old);
            self.spill(LOAD, R11, new);
            self.point.has_guests_r11 = is_wanted;
        }
    }

    /// Appends the code at which an indirect branch to `rip` arrives. Any other goes on to `next`.
    pub fn check(&mut self, rip: u64, next: u32) {
        self.point = Point::at(Place::TargetInRax, rip);
        self.constant(RCX, rip.wrapping_neg());
        self.emit(&[&[0x48, 0x8D, 0x0C, 0x01]]); // lea rcx, [rcx + rax]
        self.emit(&[&[0xE3, LINK_SIZE as u8]]); // jrcxz
        self.emit(&[&link(self.position(), next)]);
        self.spill(LOAD, RCX, RCX);
        self.spill(LOAD, RAX, RAX);
    }

    /// Appends the trace at `rip`. `page` is its page, and perhaps the start of the next.
    /// Returns false, with nothing appended, if the first instruction needs more than that.
    pub fn trace(&mut self, rip: u64, page: &[u8]) -> bool {
        self.point = Point { trace: Some(rip), ..Point::at(Place::Instruction, rip) };
        let (first, start) = (self.code.len(), (rip & PAGE_MASK) as usize);
        let mut decoder = Decoder::with_ip(64, &page[start..], rip, DecoderOptions::NONE);
        let mut instruction = Instruction::default();
        loop {
            let offset = start + decoder.position();
            decoder.decode_out(&mut instruction);
            let is_cut = decoder.last_error() == DecoderError::NoMoreBytes;
            let is_first = self.point.instructions == 0;
            let is_full = self.point.instructions == Entry::MOST_INSTRUCTIONS
                || self.point.not_taken == Entry::MOST_NOT_TAKEN;
            // Only a trace's first instruction may depend on the next page.
            let is_outside = is_cut || offset + instruction.len() > PAGE_SIZE as usize;
            if is_first && is_cut {
                return false;
            } else if !is_first && (is_full || is_outside || offset >= PAGE_SIZE as usize) {
                self.branch(None, self.point.rip);
                break;
            } else if !self.instruction(&instruction, &page[offset..][..instruction.len()]) {
                break;
            }
        }
        for (end, point, target) in std::mem::take(&mut self.side_exits) {
            let distance = (self.code.len() - end) as u32;
            self.code[end - 4..end].copy_from_slice(&distance.to_le_bytes());
            self.point = point;
            self.branch(Some(BranchKind::Conditional), target);
        }
        // A trace that has gone stale gets a link in its place.
        self.code.resize(self.code.len().max(first + LINK_SIZE), HLT);
        true
    }

    /// Returns whether the trace goes on.
    fn instruction(&mut self, guest: &Instruction, bytes: &[u8]) -> bool {
        let (target, next) = (guest.near_branch_target(), guest.next_ip());
        let is_plain = guest.op0_kind() == OpKind::NearBranch64 && !bytes[..1].contains(&0x66);
        let is_far_out = !executor::paging::is_canonical(target);
        match guest.code() {
            _ if is_for_the_engine(guest) || is_far_out => {}
            _ if guest.flow_control() == FlowControl::Next && self.copy(guest, bytes) => {
                return true;
            }
            _ if is_plain && (guest.is_jcc_short_or_near() || guest.is_jcx_short()) => {
                self.conditional(guest, target);
                (self.point.rip, self.point.instructions) = (next, self.point.instructions + 1);
                self.point.not_taken += 1;
                return true;
            }
            Code::Jmp_rel8_64 | Code::Jmp_rel32_64 if is_plain => {
                self.branch(Some(BranchKind::RelativeJump), target);
                return false;
            }
            // A call of the next instruction is counted and not recorded, which the engine knows.
            Code::Call_rel32_64 if target != next => {
                self.call(target, next);
                return false;
            }
            Code::Jmp_rm64 | Code::Call_rm64 | Code::Retnq if self.indirect(guest) => return false,
            Code::Retnq_imm16 if released_by(bytes) != 0 && self.indirect(guest) => return false,
            Code::Syscall => self.point.place = Place::SystemCall,
            _ => {}
        }
        self.emit(&[&[HLT]]);
        false
    }

    fn copy(&mut self, guest: &Instruction, bytes: &[u8]) -> bool {
        if names(guest, Register::R11) {
            self.want_guests_r11(true);
        }
        let (address, mut borrowed) = (guest.ip_rel_memory_address(), None);
        if !guest.is_ip_rel_memory_operand() {
            self.emit(&[bytes]);
        } else if guest.code() == Code::Lea_r64_m {
            self.constant(guest.op0_register().number(), address);
        } else {
            // No instruction that has a ModR/M operand uses these without naming them.
            let mut spare = [RSI, RDI, RBP].into_iter().map(|n| Register::RAX + n as u32);
            let Some(base) = spare.find(|&base| !names(guest, base)) else { return false };
            let is_near = address < 1 << 31;
            let mut host = *guest;
            host.set_memory_base(if is_near { Register::None } else { base });
            host.set_memory_displacement64(if is_near { address } else { 0 });
            host.set_memory_displ_size(if is_near { 8 } else { 0 });
            let Some(code) = self.encode(&host) else { return false };
            if !is_near {
                borrowed = Some(base.number());
                self.borrow(base.number());
                self.constant(base.number(), address);
            }
            self.emit_encoded(code);
        }
        (self.point.rip, self.point.instructions) = (guest.next_ip(), self.point.instructions + 1);
        borrowed.into_iter().for_each(|register| self.give_back(register));
        true
    }

    fn encode(&mut self, host: &Instruction) -> Option<Vec<u8>> {
        let outcome = self.encoder.encode(host, 0);
        Some(self.encoder.take_buffer()).filter(|_| outcome.is_ok())
    }

    fn emit_encoded(&mut self, mut code: Vec<u8>) {
        self.emit(&[&code]);
        code.clear();
        self.encoder.set_buffer(code);
    }

    fn conditional(&mut self, guest: &Instruction, target: u64) {
        let point = self.point;
        if guest.is_jcx_short() {
            let prefix = if guest.code() == Code::Jecxz_rel8_64 { &[0x67][..] } else { &[] };
            self.emit(&[prefix, &[0xE3, 2]]);
            self.emit(&[&[0xEB, LINK_SIZE as u8]]);
            self.emit(&[&[JUMP, 0, 0, 0, 0]]);
            return self.side_exits.push((self.code.len(), point, target));
        }
        let condition = guest.condition_code() as u8 - iced_x86::ConditionCode::o as u8;
        if target > guest.ip() {
            self.emit(&[&[0x0F, 0x80 | condition, 0, 0, 0, 0]]);
            return self.side_exits.push((self.code.len(), point, target));
        }
        // A loop is likely to go round again, so its taken side stays in line.
        self.emit(&[&[0x70 | condition ^ 1, 0]]);
        let end = self.code.len();
        self.branch(Some(BranchKind::Conditional), target);
        (self.code[end - 1], self.point) = ((self.code.len() - end) as u8, point);
    }

    /// Writes the entry for leaving the trace here. It counts once [`commit`](Self::commit) has run.
    fn log(&mut self, kind: Option<BranchKind>) -> Entry {
        self.want_guests_r11(false);
        let Point { rip, trace, instructions, not_taken, .. } = self.point;
        let instructions = instructions + u8::from(kind.is_some());
        let entry = Entry::new(self.first_exit + self.exits.len(), instructions, not_taken, kind);
        self.exits.push(Exit { trace: trace.unwrap_or(rip), from: rip, kind });
        self.emit(&[&[0x41, 0xC7, 0x03], &entry.0.to_le_bytes()]); // mov dword [r11], entry
        for slot in 1..entry.slots(self.padding) {
            self.emit(&[&[0x41, 0xC7, 0x43, 4 * slot], &Entry::NONE.0.to_le_bytes()]);
        }
        entry
    }

    fn commit(&mut self, entry: Entry) {
        self.emit(&[&[0x4D, 0x8D, 0x5B, 4 * entry.slots(self.padding)]]); // lea r11, [r11 + size]
    }

    /// Until the link is made, it traps.
    fn link_to(&mut self, target: u64, is_called: bool) {
        let site = self.position();
        self.point = Point::at(Place::Link(site), target);
        self.emit(&[&[HLT; LINK_SIZE]]);
        self.successors.push(Successor { target, site: Some(site), is_called });
    }

    fn branch(&mut self, kind: Option<BranchKind>, target: u64) {
        let entry = self.log(kind);
        self.commit(entry);
        self.link_to(target, false);
    }

    fn call(&mut self, target: u64, next: u64) {
        const TO_LITERAL: u32 = 4 + LINK_SIZE as u32;
        let (entry, short) = (self.log(Some(BranchKind::RelativeCall)), i32::try_from(next));
        match short {
            Ok(next) => self.emit(&[&[0x68], &next.to_le_bytes()]),
            // Two stores of half each could not be forwarded to the return's load.
            Err(_) => self.emit(&[&[0xFF, 0x35], &TO_LITERAL.to_le_bytes()]),
        }
        self.point.rsp_offset = -8;
        self.commit(entry);
        self.link_to(target, true);
        self.code.extend(short.is_err().then(|| next.to_le_bytes()).into_iter().flatten());
        self.successors.push(Successor { target: next, site: None, is_called: false });
    }

    /// Returns false, having done nothing, if the operand cannot be encoded.
    fn indirect(&mut self, guest: &Instruction) -> bool {
        let mut load = *guest;
        load.set_code(Code::Mov_r64_rm64);
        load.set_op1_kind(guest.op0_kind());
        load.set_op1_register(guest.op0_register());
        load.set_op0_kind(OpKind::Register);
        load.set_op0_register(Register::RAX);
        load.set_has_repne_prefix(false);
        load.set_has_rep_prefix(false);
        let is_return = guest.mnemonic() == Mnemonic::Ret;
        if is_return || guest.is_ip_rel_memory_operand() {
            load.set_op1_kind(OpKind::Memory);
            load.set_memory_base(if is_return { Register::RSP } else { Register::RAX });
            load.set_memory_displacement64(0);
            load.set_memory_displ_size(0);
        }
        if is_return {
            load.set_segment_prefix(Register::None);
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

        let entry = self.log(Some(match guest.code() {
            _ if is_return => BranchKind::Return,
            Code::Call_rm64 => BranchKind::IndirectCall,
            _ => BranchKind::IndirectJump,
        }));
        if guest.code() == Code::Retnq {
            self.emit(&[&[0x48, 0x8D, 0x64, 0x24, 0x08]]); // lea rsp, [rsp + 8]
            self.point.rsp_offset = 8;
        } else if is_return {
            let moved = 8 + i32::from(guest.immediate16());
            self.emit(&[&[0x48, 0x8D, 0xA4, 0x24], &moved.to_le_bytes()]);
            self.point.rsp_offset = moved;
        } else if guest.code() == Code::Call_rm64 {
            self.constant(RCX, guest.next_ip());
            self.emit(&[&[0x51]]); // push rcx
            self.point.rsp_offset = -8;
            self.successors.push(Successor {
                target: guest.next_ip(),
                site: None,
                is_called: false,
            });
        }
        self.commit(entry);
        self.point = Point::at(Place::TargetInRax, 0);
        // As in `bucket`.
        self.emit(&[&[0xC4, 0xE3, 0x7B, 0xF0, 0xC8, 12]]); // rorx ecx, eax, 12
        self.emit(&[&[0x8D, 0x0C, 0x01]]); // lea ecx, [rcx + rax]
        self.emit(&[&[0x0F, 0xB7, 0xC9]]); // movzx ecx, cx
        self.emit(&[&[0x65, 0xFF, 0x24, 0xCD], &(TARGETS.start as u32).to_le_bytes()]); // jmp gs:[..]
        true
    }
}

/// The bytes of arguments that the return at the start of `code` drops. One with a prefix that drops
/// any is left to the engine.
pub fn released_by(code: &[u8]) -> u16 {
    match *code {
        [0xC2, low, high, ..] => u16::from_le_bytes([low, high]),
        _ => 0,
    }
}

/// Whether `guest` names any part of `register`.
#[inline]
fn names(guest: &Instruction, register: Register) -> bool {
    let operands = (0..guest.op_count()).map(|n| guest.op_register(n));
    let mut named = operands.chain([guest.memory_base(), guest.memory_index()]);
    named.any(|named| named.full_register() == register)
}

/// Whether `guest` would show or disturb what translated code keeps in the host's registers.
#[inline]
fn is_for_the_engine(guest: &Instruction) -> bool {
    use Mnemonic::*;
    guest.is_invalid()
        || sensitive_kind(guest) != 0
        || guest.segment_prefix() == Register::GS
        || guest.memory_base() == Register::EIP
        || guest.op0_register().is_segment_register()
        || matches!(guest.mnemonic(), Lfs | Lgs | Lss | Rdgsbase | Wrgsbase | Popf | Popfq)
        || matches!(guest.mnemonic(), Fnstenv | Fnsave | Fxsave | Fxsave64)
}
