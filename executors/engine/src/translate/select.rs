//! Decides how each guest instruction is translated. What is not listed here is interpreted.

use iced_x86::{Code, ConditionCode, FlowControl, Mnemonic, OpKind};

use super::builder::{Builder, When};
use super::copy::writes;
use super::frame::{RCX, slot};
use super::memory::Use;
use super::site::Action;
use crate::decode::{Decoded, Place};
use crate::interpret::is_no_op;
use crate::memory::{Access, Privilege};
use crate::{fpu, system};

impl Builder<'_> {
    /// Translates one instruction. Returns whether control can reach the next.
    pub fn instruction(&mut self, decoded: &Decoded) -> bool {
        self.try_instruction(decoded).unwrap_or_else(|| self.interpret(decoded))
    }

    fn try_instruction(&mut self, decoded: &Decoded) -> Option<bool> {
        use Mnemonic::*;
        let instruction = &decoded.instruction;
        if let Some(op) = &decoded.fpu {
            return self.vector(decoded, op).then_some(true);
        }
        if is_no_op(instruction) {
            return Some(true);
        }
        // This leaves out segment, control and debug registers, far pointers and strings.
        let mut operands = decoded.operands.iter().take(instruction.op_count() as usize);
        if operands.any(|operand| operand.place == Place::Other) {
            return None;
        }
        let [first, second, _] = decoded.operands;
        let quadword = first.size == 8;
        let in_kernel = self.at.key.privilege() != Privilege::User;
        match instruction.mnemonic() {
            _ if instruction.is_jcc_short_or_near() => self.conditional_branch(decoded),
            Jmp if quadword => return self.jump(decoded),
            Call if quadword => return self.call(decoded),
            Ret if matches!(instruction.code(), Code::Retnq | Code::Retnq_imm16) => {
                return self.ret(decoded);
            }
            Push if quadword => self.push(decoded),
            Pop if quadword => self.pop(decoded)?,
            Pushfq => self.push_flags(decoded),
            Leave if instruction.code() == Code::Leaveq => self.leave_frame(decoded),
            Lea if first.size >= 4 => self.lea(decoded)?,
            Div | Idiv if first.size >= 4 => self.divide(decoded),
            Bt | Bts | Btr | Btc
                if first.place == Place::Memory && second.place != Place::Immediate =>
            {
                self.bit_string(decoded)?;
            }
            Cld | Std => self.set_direction(instruction.mnemonic() == Std),
            Cli if in_kernel => self.disable_interrupts(),
            Sti if in_kernel && !self.may_end_after(decoded) => self.enable_interrupts(decoded),
            Stac | Clac if in_kernel => return self.set_access_check(decoded),
            Swapgs if in_kernel => self.swapgs(),
            _ if is_copied(decoded) => self.copy(decoded, integer_use(decoded)).then_some(())?,
            _ => return None,
        }
        Some(true)
    }

    fn vector(&mut self, decoded: &Decoded, op: &fpu::Op) -> bool {
        let Some(plain) = self.host_fpu.plain(op) else { return false };
        if !std::mem::replace(&mut self.vectors_checked[plain.level], true) {
            self.code().mov(RCX, [slot!(sse), slot!(avx), slot!(avx512)][plain.level]);
            self.leave_when(When::Zero, Action::LoadVectors);
        }
        let (size, alignment) = (plain.operand.size.into(), plain.operand.alignment);
        let usage = match plain.operand.access {
            fpu::Access::None => None,
            fpu::Access::Read => Some(Use { access: Access::Read, size, alignment }),
            fpu::Access::Write => Some(Use { access: Access::Write, size, alignment }),
        };
        self.copy(decoded, usage)
    }
}

/// The integer instructions that mean the same on the host, and cannot fault but in memory.
fn is_copied(decoded: &Decoded) -> bool {
    use Mnemonic::*;
    let instruction = &decoded.instruction;
    match instruction.mnemonic() {
        Mov | Movzx | Movsx | Movsxd | Movbe | Movnti | Xchg | Xadd => true,
        Cmpxchg | Cmpxchg8b | Cmpxchg16b => true,
        Add | Adc | Sub | Sbb | And | Or | Xor | Cmp | Test | Inc | Dec | Neg | Not => true,
        Shl | Sal | Shr | Sar | Rol | Ror | Rcl | Rcr | Shld | Shrd => true,
        Mul | Imul | Mulx | Bt | Bts | Btr | Btc | Bsf | Bsr | Tzcnt | Lzcnt | Popcnt => true,
        Andn | Bextr | Blsi | Blsmsk | Blsr | Bzhi | Pdep | Pext | Rorx | Sarx | Shlx | Shrx => {
            true
        }
        Cbw | Cwde | Cdqe | Cwd | Cdq | Cqo | Lahf | Sahf | Clc | Stc | Cmc => true,
        Mfence | Sfence => true,
        Bswap => decoded.size() >= 4,
        Adcx | Adox => is_x86_feature_detected!("adx"),
        _ => crate::interpret::is_conditional_move_or_set(instruction),
    }
}

/// The memory access of a copied integer instruction.
pub(super) fn integer_use(decoded: &Decoded) -> Option<Use> {
    let instruction = &decoded.instruction;
    let operand = instruction.op_kinds().position(|kind| kind == OpKind::Memory)?;
    let size = decoded.operands[operand].size;
    let access = if writes(decoded, operand as u32) { Access::Write } else { Access::Read };
    // The host must never take a lock across cache lines.
    let aligned = instruction.has_lock_prefix()
        || matches!(instruction.mnemonic(), Mnemonic::Xchg | Mnemonic::Cmpxchg16b);
    Some(Use { access, size: size.into(), alignment: if aligned { size } else { 1 } })
}

/// Whether the interpreter can run `decoded` in the middle of translated code: it does not branch,
/// change the mode, or look at the counts, which are not up to date there.
pub(super) fn may_resume_after(decoded: &Decoded) -> bool {
    use Mnemonic::*;
    let instruction = &decoded.instruction;
    if let Some(op) = &decoded.fpu {
        return !op.manages_state();
    }
    match instruction.mnemonic() {
        Pushfq | Popfq | Rdtsc | Rdtscp | Rdpid | Lsl | Verw => true,
        Rdfsbase | Rdgsbase | Wrfsbase | Wrgsbase => true,
        // Reading a segment, control or debug register.
        Mov if decoded.operands[0].place != Place::Other => true,
        _ => {
            instruction.flow_control() == FlowControl::Next
                && system::handler(instruction).is_none()
        }
    }
}

/// The low nibble of the opcode of a Jcc with this condition.
pub(super) fn condition_bits(condition: ConditionCode) -> u8 {
    condition as u8 - ConditionCode::o as u8
}
