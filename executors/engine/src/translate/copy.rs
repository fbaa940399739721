//! Copies a guest instruction to the host, with its registers renamed and its memory redirected.

use iced_x86::{Mnemonic, OpKind, Register};

use super::assembler::{Mem, Reg, Rm};
use super::builder::Builder;
use super::frame::{RCX, TEMP_1, TEMP_2, home, register_slot};
use super::memory::Use;
use crate::bits::gpr;
use crate::decode::{Decoded, Place};

/// A guest operand that is in a temporary while the instruction runs.
#[derive(Clone, Copy)]
struct Borrowed {
    place: Place,
    temporary: Reg,
    read: bool,
    written: bool,
}

impl Builder<'_> {
    /// Copies `decoded`. Returns false, having changed nothing that the guest can see, if the
    /// host has no encoding for the result.
    pub fn copy(&mut self, decoded: &Decoded, usage: Option<Use>) -> bool {
        let memory = usage.map(|usage| self.operand(decoded, usage));
        self.copy_with(decoded, memory)
    }

    fn copy_with(&mut self, decoded: &Decoded, memory: Option<Mem>) -> bool {
        let guest = &decoded.instruction;
        let mut borrowed: [Option<Borrowed>; 3] = [None; 3];
        if let Some(written) = implied_rcx(decoded) {
            let place = Place::Register(gpr::RCX as u8);
            borrowed[0] = Some(Borrowed { place, temporary: RCX, read: true, written });
        }

        let mut host = *guest;
        for operand in (0..guest.op_count()).filter(|&n| guest.op_kind(n) == OpKind::Register) {
            let register = guest.op_register(operand);
            let Some(place) = Place::of_register(register) else { continue };
            let lent = borrowed.iter().position(|slot| slot.is_some_and(|b| b.place == place));
            let renamed = match (place, lent) {
                (Place::Register(number), None) if let Rm::Reg(own) = home(number) => own,
                _ => {
                    let free = borrowed.iter().position(Option::is_none);
                    let usable = if memory.is_some() { 2 } else { 3 };
                    let Some(n) = lent.or(free).filter(|&n| n < usable) else { return false };
                    let temporary = [RCX, TEMP_1, TEMP_2][n];
                    let unused = Borrowed { place, temporary, read: false, written: false };
                    let slot = borrowed[n].get_or_insert(unused);
                    slot.read |= operand != 0 || !overwrites_first(decoded);
                    slot.written |= writes(decoded, operand);
                    temporary
                }
            };
            host.set_op_register(operand, renamed.sized(register.size()));
        }

        if let Some(mut operand) = memory {
            if borrowed.iter().flatten().any(|it| it.temporary == TEMP_1) {
                operand = self.without_spare(operand);
            }
            host.set_memory_base(operand.base.sized(8));
            host.set_memory_index(operand.index.map_or(Register::None, |(it, _)| it.sized(8)));
            host.set_memory_index_scale(1);
            host.set_memory_displacement64(i64::from(operand.displacement) as u64);
            host.set_memory_displ_size((operand.displacement != 0).into());
        }
        host.set_segment_prefix(Register::None);
        host.set_has_rep_prefix(false);
        host.set_has_repne_prefix(false);

        borrowed.iter().flatten().filter(|b| b.read).for_each(|&operand| self.borrow(operand));
        if !self.encode(&host) {
            return false;
        }
        borrowed
            .iter()
            .flatten()
            .filter(|b| b.written)
            .for_each(|&operand| self.give_back(operand));
        true
    }

    /// Appends a host instruction, if it can be encoded.
    pub fn encode(&mut self, host: &iced_x86::Instruction) -> bool {
        let scratch = &mut *self.scratch;
        let length = scratch.code.position();
        scratch.encoder.set_buffer(std::mem::take(&mut scratch.code.code));
        let encoded = scratch.encoder.encode(host, 0).is_ok();
        scratch.code.code = scratch.encoder.take_buffer();
        if !encoded {
            scratch.code.code.truncate(length);
        }
        encoded
    }

    fn borrow(&mut self, Borrowed { place, temporary, .. }: Borrowed) {
        match place {
            Place::Register(number) => self.code().mov(temporary, home(number)),
            Place::HighByte(number) => self.code().rorx(temporary, home(number), 8),
            _ => unreachable!("only registers are borrowed"),
        }
    }

    fn give_back(&mut self, Borrowed { place, temporary, .. }: Borrowed) {
        match (place, self.code()) {
            (Place::Register(number), code) => code.store(home(number), temporary),
            (Place::HighByte(number), code) if let Rm::Reg(own) = home(number) => {
                code.store(register_slot(number), own);
                code.store_byte(register_slot(number).plus(1), temporary);
                code.mov(own, register_slot(number));
            }
            _ => unreachable!("registers with a high byte live in host registers"),
        }
    }
}

/// If the instruction needs the guest's RCX to be in the host's, whether it writes it unnamed.
fn implied_rcx(decoded: &Decoded) -> Option<bool> {
    use Mnemonic::*;
    let instruction = &decoded.instruction;
    match instruction.mnemonic() {
        Shl | Sal | Shr | Sar | Rol | Ror | Rcl | Rcr | Shld | Shrd => {
            let count = instruction.op_count() - 1;
            (instruction.op_kind(count) == OpKind::Register).then_some(false)
        }
        Cmpxchg8b | Cmpxchg16b => Some(false),
        Pcmpestri | Pcmpestri64 | Pcmpistri | Vpcmpestri | Vpcmpestri64 | Vpcmpistri => Some(true),
        _ => None,
    }
}

/// Whether the instruction may change its operand number `operand`.
pub(super) fn writes(decoded: &Decoded, operand: u32) -> bool {
    use Mnemonic::*;
    match decoded.instruction.mnemonic() {
        Cmp | Test | Bt | Mul => false,
        Imul => operand == 0 && decoded.instruction.op_count() > 1,
        Xchg | Xadd | Mulx => operand < 2,
        _ => operand == 0,
    }
}

/// Whether the first operand's register gets a value that owes nothing to its old one.
fn overwrites_first(decoded: &Decoded) -> bool {
    use Mnemonic::*;
    decoded.size() >= 4 && matches!(decoded.instruction.mnemonic(), Mov | Movzx | Movsx | Movsxd)
}
