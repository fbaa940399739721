//! Translates one *trace*: guest instructions in one page, up to a branch that is always taken.
//!
//! R11 points into the log, and GS at the stub's region. The guest's R11 is swapped in for the
//! instructions that name it. No glue changes a flag.
//!
//! A signal can come at any host instruction, so each has a [`Point`] that says how to get the guest's
//! state from there. None is stored: the same input gives the same trace, which is made again.

use executor::bits::gpr::{R11, RBP, RDI, RSI};
use executor::paging::{PAGE_MASK, PAGE_SIZE};
use iced_x86::{
    Code, Decoder, DecoderError, DecoderOptions, Encoder, FlowControl, Instruction, Mnemonic,
    OpKind, Register,
};
use vpmu::BranchKind;

use super::log::{Entry, Exit, Logging};
use super::point::{Link, Place, Point};
use super::transfer::{JUMP_SIZE, released_by};
use crate::mapping::sensitive_kind;
use crate::stub::layout::SPILLS;

pub const HLT: u8 = 0xF4;
/// The spill slot of the log's pointer. Each register has the one of its own number.
pub const LOG_POINTER: usize = 16;

pub(super) const LOAD: u8 = 0x8B;
const STORE: u8 = 0x89;

/// Makes traces. Its results are in its public fields.
pub struct Builder {
    pub code: Vec<u8>,
    pub exits: Vec<Exit>,
    /// The code that it leads to directly.
    pub successors: Vec<(u64, Link)>,
    /// The point at the offset that is `wanted`.
    pub found: Option<Point>,
    pub wanted: u32,
    pub logging: Logging,
    /// The offset in the region at which the code lies, and the number of its first exit.
    origin: u32,
    pub(super) first_exit: usize,
    pub(super) point: Point,
    /// How many slots of the log the trace has taken, with that of its entry.
    pub(super) slots: u8,
    encoder: Encoder,
}

impl Builder {
    pub fn new(logging: Logging) -> Self {
        Self {
            logging,
            code: Vec::new(),
            exits: Vec::new(),
            successors: Vec::new(),
            found: None,
            wanted: 0,
            origin: 0,
            first_exit: 0,
            point: Point::at(Place::Instruction, 0),
            slots: 0,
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
    pub(super) fn emit(&mut self, parts: &[&[u8]]) {
        if self.position() == self.wanted {
            self.found = Some(self.point);
        }
        parts.iter().for_each(|part| self.code.extend_from_slice(part));
    }

    /// Appends an instruction whose last operand is at this `offset` in the region.
    pub(super) fn emit_relative(&mut self, start: &[u8; 3], offset: u64) {
        let distance = (offset as u32).wrapping_sub(self.position() + 7);
        self.emit(&[start, &distance.to_le_bytes()]);
    }

    /// Moves a register from or to a spill slot.
    pub(super) fn spill(&mut self, opcode: u8, register: usize, slot: usize) {
        let (rex, modrm) = (0x48 | (register as u8 >> 3) << 2, (register as u8 & 7) << 3 | 5);
        self.emit_relative(&[rex, opcode, modrm], SPILLS.start + 8 * slot as u64);
    }

    pub(super) fn borrow(&mut self, register: usize) {
        self.spill(STORE, register, register);
        self.point.spilled |= 1 << register;
    }

    pub(super) fn give_back(&mut self, register: usize) {
        self.spill(LOAD, register, register);
        self.point.spilled &= !(1 << register);
    }

    pub(super) fn constant(&mut self, register: usize, value: u64) {
        self.emit(&[
            &[0x48 | register as u8 >> 3, 0xB8 | register as u8 & 7],
            &value.to_le_bytes(),
        ]);
    }

    pub(super) fn want_guests_r11(&mut self, is_wanted: bool) {
        if self.point.has_guests_r11 != is_wanted {
            let (old, new) = if is_wanted { (LOG_POINTER, R11) } else { (R11, LOG_POINTER) };
            self.spill(STORE, R11, old);
            self.spill(LOAD, R11, new);
            self.point.has_guests_r11 = is_wanted;
        }
    }

    /// Appends the trace at `rip`. `page` is its page, and perhaps the start of the next.
    /// Returns false if the first instruction needs more than that.
    pub fn trace(&mut self, rip: u64, page: &[u8]) -> bool {
        self.point = Point::at(Place::Instruction, rip);
        self.pass_entry();
        (self.point.trace, self.slots) = (Some(rip), 1);
        let start = (rip & PAGE_MASK) as usize;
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
                self.jump(None, self.point.rip);
                return true;
            } else if !self.instruction(&instruction, &page[offset..][..instruction.len()]) {
                return true;
            }
        }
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
                self.jump(Some(BranchKind::RelativeJump), target);
                return false;
            }
            // A call of the next instruction is counted and not recorded, which the engine knows.
            Code::Call_rel32_64 if target != next => {
                self.call(target, next);
                return false;
            }
            Code::Jmp_rm64 | Code::Call_rm64 if self.indirect(guest) => return false,
            Code::Retnq | Code::Retnq_imm16
                if guest.code() == Code::Retnq || released_by(bytes) != 0 =>
            {
                self.ret(released_by(bytes));
                return false;
            }
            Code::Syscall => self.point.place = Place::SystemCall,
            _ => {}
        }
        // Any trace must have room for the jump that takes its place once it is stale.
        self.emit(&[&[HLT; JUMP_SIZE as usize]]);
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

    pub(super) fn encode(&mut self, host: &Instruction) -> Option<Vec<u8>> {
        let outcome = self.encoder.encode(host, 0);
        Some(self.encoder.take_buffer()).filter(|_| outcome.is_ok())
    }

    pub(super) fn emit_encoded(&mut self, mut code: Vec<u8>) {
        self.emit(&[&code]);
        code.clear();
        self.encoder.set_buffer(code);
    }
}

/// Whether `guest` names any part of `register`.
#[inline]
pub(super) fn names(guest: &Instruction, register: Register) -> bool {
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
