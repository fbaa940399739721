//! The instructions that are translated piece by piece, because a copy would not do: branches,
//! the stack, and whatever touches state that the host does not hold for the guest.

use iced_x86::{Instruction, MemoryOperand, Mnemonic};
use vpmu::BranchKind;

use super::assembler::{Mem, Reg, Rm, Width};
use super::builder::{Builder, When};
use super::frame::{GUEST_RSP, RCX, TEMP_1, TEMP_2, home, slot};
use super::log::Transfer;
use super::memory::Use;
use super::select::{condition_bits, integer_use};
use crate::bits::gpr::{RAX, RBP, RDX, RSP};
use crate::bits::rflags::{AC, DF, IF, STATUS};
use crate::decode::{Decoded, Place};
use crate::memory::tlb::bank_of;
use crate::memory::{Access, Privilege};

/// What a translation returns for an instruction after which control does not go on in line.
const ENDS: Option<bool> = Some(false);

fn width(size: u8) -> Width {
    if size == 8 { Width::W64 } else { Width::W32 }
}

impl Builder<'_> {
    /// The first operand, which has four or eight bytes, as the host can address it.
    fn source(&mut self, decoded: &Decoded) -> Rm {
        match decoded.operands[0].place {
            Place::Register(number) => home(number),
            Place::Memory => self.operand(decoded, Use::new(Access::Read, decoded.size())).into(),
            _ => {
                self.code().constant(TEMP_1, decoded.immediate);
                TEMP_1.into()
            }
        }
    }

    fn load_source(&mut self, decoded: &Decoded) {
        let source = self.source(decoded);
        self.code().mov(TEMP_1, source);
    }

    /// The host's operand for the place of the next push.
    fn above_stack(&mut self, decoded: &Decoded, spare: Reg) -> Mem {
        self.look_up(decoded, Mem::at(GUEST_RSP, -8), Use::new(Access::Write, 8), spare)
    }

    fn push_register(&mut self, decoded: &Decoded, value: Reg) {
        let host = self.above_stack(decoded, if value == TEMP_1 { RCX } else { TEMP_1 });
        self.code().store(host, value);
        self.code().lea(GUEST_RSP, Mem::at(GUEST_RSP, -8));
    }

    /// Pops into `to` from the stack whose top is in `pointer`.
    fn pop_from(&mut self, decoded: &Decoded, pointer: Reg, to: Reg) {
        let host = self.look_up(decoded, Mem::at(pointer, 0), Use::new(Access::Read, 8), RCX);
        self.code().mov(to, host);
        self.code().lea(GUEST_RSP, Mem::at(pointer, 8));
    }

    pub fn push(&mut self, decoded: &Decoded) {
        let value = match self.source(decoded) {
            Rm::Reg(register) => register,
            Rm::Mem(memory) => {
                self.code().mov(TEMP_1, memory);
                TEMP_1
            }
        };
        self.push_register(decoded, value);
    }

    pub fn pop(&mut self, decoded: &Decoded) -> Option<()> {
        let Place::Register(number) = decoded.operands[0].place else { return None };
        match home(number) {
            _ if usize::from(number) == RSP => return None,
            Rm::Reg(register) => self.pop_from(decoded, GUEST_RSP, register),
            Rm::Mem(slot) => {
                self.pop_from(decoded, GUEST_RSP, RCX);
                self.code().store(slot, RCX);
            }
        }
        Some(())
    }

    pub fn leave_frame(&mut self, decoded: &Decoded) {
        let rbp = Reg(RBP as u8);
        self.pop_from(decoded, rbp, RCX);
        self.code().mov(rbp, RCX);
    }

    pub fn push_flags(&mut self, decoded: &Decoded) {
        let code = self.code();
        code.read_flags(TEMP_1);
        code.constant(RCX, STATUS);
        code.keep_bits(TEMP_1, RCX);
        let rest =
            [slot!(interrupt_flag), slot!(direction_flag), slot!(access_flag), slot!(other_flags)];
        for flags in rest {
            code.mov(RCX, flags);
            code.lea(TEMP_1, Mem::at(TEMP_1, 0).indexed(RCX, 1));
        }
        self.push_register(decoded, TEMP_1);
    }

    /// A direct branch's target, counted from the start of the page.
    fn target(&self, decoded: &Decoded) -> i64 {
        self.next_offset(decoded) + decoded.immediate as i64
    }

    pub fn conditional_branch(&mut self, decoded: &Decoded) {
        self.branch_if(condition_bits(decoded.instruction.condition_code()), self.target(decoded));
    }

    pub fn jump(&mut self, decoded: &Decoded) -> Option<bool> {
        if decoded.operands[0].place == Place::Immediate {
            self.branch(Transfer::Branch(BranchKind::RelativeJump), self.target(decoded));
        } else {
            self.load_source(decoded);
            self.branch_indirect(BranchKind::IndirectJump);
        }
        ENDS
    }

    pub fn call(&mut self, decoded: &Decoded) -> Option<bool> {
        let direct = decoded.operands[0].place == Place::Immediate;
        let host = if direct {
            self.above_stack(decoded, TEMP_1)
        } else {
            self.load_source(decoded);
            let host = self.above_stack(decoded, RCX);
            self.without_spare(host)
        };
        let after = self.next_offset(decoded);
        self.load_page_address(RCX, after);
        self.code().store(host, RCX);
        let target = self.target(decoded);
        self.call_and_return(after, |builder| match decoded.immediate {
            _ if !direct => builder.branch_indirect(BranchKind::IndirectCall),
            0 => builder.branch(Transfer::EmptyCall, target),
            _ => builder.branch(Transfer::Branch(BranchKind::RelativeCall), target),
        });
        ENDS
    }

    pub fn ret(&mut self, decoded: &Decoded) -> Option<bool> {
        let host = self.look_up(decoded, Mem::at(GUEST_RSP, 0), Use::new(Access::Read, 8), RCX);
        self.code().mov(TEMP_1, host);
        if decoded.immediate != 0 {
            // The log does not say how much it releases, so one that may fault could not be undone.
            self.code().constant(RCX, 47);
            self.code().shrx(RCX, TEMP_1, RCX);
            self.leave_when(When::NotZero, self.slow_action(decoded));
        }
        self.code().lea(GUEST_RSP, Mem::at(GUEST_RSP, 8));
        self.branch_back(decoded.immediate as u16);
        ENDS
    }

    pub fn lea(&mut self, decoded: &Decoded) -> Option<()> {
        let Place::Register(number) = decoded.operands[0].place else { return None };
        let (offset, width) = (self.offset(decoded), width(decoded.size()));
        match home(number) {
            Rm::Reg(register) => self.code().lea_sized(width, register, offset),
            Rm::Mem(slot) => {
                self.code().lea_sized(width, RCX, offset);
                self.code().store(slot, RCX);
            }
        }
        Some(())
    }

    /// Divides on the host when that cannot overflow: the dividend is no wider than the divisor,
    /// which is neither 0 nor, if signed, -1.
    pub fn divide(&mut self, decoded: &Decoded) {
        let signed = decoded.instruction.mnemonic() == Mnemonic::Idiv;
        let (source, width) = (self.source(decoded), width(decoded.size()));
        let (rax, rdx) = (Reg(RAX as u8), Reg(RDX as u8));
        let action = self.slow_action(decoded);
        self.code().mov_sized(width, TEMP_1, source);
        for refused in if signed { &[0, -1][..] } else { &[0] } {
            self.code().lea_sized(width, RCX, Mem::at(TEMP_1, -refused));
            self.leave_when(When::Zero, action);
        }
        let code = self.code();
        if signed {
            // RDX less the sign of RAX.
            code.constant(RCX, 63);
            code.sarx(width, RCX, rax, RCX);
            code.not(RCX);
            code.lea_sized(width, RCX, Mem::at(rdx, 1).indexed(RCX, 1));
        } else {
            code.mov_sized(width, RCX, rdx);
        }
        self.leave_when(When::NotZero, action);
        self.code().divide(width, signed, TEMP_1);
    }

    /// BT and its kin on memory, with a register's bit number, which can reach any address.
    pub fn bit_string(&mut self, decoded: &Decoded) -> Option<()> {
        let (size, usage) = (decoded.size(), integer_use(decoded)?);
        let Place::Register(position) = decoded.operands[1].place else { return None };
        if size < 4 || decoded.address.size != 8 {
            return None;
        }
        let bits_in_word = u64::from(size.trailing_zeros() + 3);
        let start = self.linear(decoded);
        let code = self.code();
        if size == 8 {
            code.mov(RCX, home(position))
        } else {
            code.sign_extend_32(RCX, home(position))
        }
        code.constant(TEMP_2, bits_in_word);
        code.sarx(Width::W64, RCX, RCX, TEMP_2);
        code.lea(TEMP_1, start.indexed(RCX, size));
        let word = self.look_up(decoded, Mem::at(TEMP_1, 0), usage, RCX);
        let word = self.without_spare(word);
        // Only the position within that word may reach the host's instruction.
        let code = self.code();
        code.constant(RCX, 64 - bits_in_word);
        code.shlx(TEMP_1, home(position), RCX);
        code.shrx(TEMP_1, TEMP_1, RCX);
        let (word, bit) = (
            MemoryOperand::with_base_displ(word.base.sized(8), word.displacement.into()),
            TEMP_1.sized(size.into()),
        );
        let mut host = Instruction::with2(decoded.instruction.code(), word, bit).ok()?;
        host.set_has_lock_prefix(decoded.instruction.has_lock_prefix());
        self.encode(&host).then_some(())
    }

    pub fn set_direction(&mut self, down: bool) {
        self.code().store_constant(slot!(direction_flag), if down { DF as i32 } else { 0 });
    }

    pub fn disable_interrupts(&mut self) {
        self.code().store_constant(slot!(interrupt_flag), 0);
    }

    /// STI casts no shadow here: the translation goes on, and no interrupt is taken within one.
    pub fn enable_interrupts(&mut self, decoded: &Decoded) {
        self.code().mov(RCX, slot!(quiet));
        self.leave_when(When::Zero, self.slow_action(decoded));
        self.code().store_constant(slot!(interrupt_flag), IF as i32);
    }

    /// STAC and CLAC change which pages the kernel may reach, and so the bank of the TLB.
    pub fn set_access_check(&mut self, decoded: &Decoded) -> Option<bool> {
        let (flag, privilege) = match decoded.instruction.mnemonic() {
            Mnemonic::Stac => (AC, Privilege::UserAccess),
            _ => (0, Privilege::Supervisor),
        };
        self.code().store_constant(slot!(access_flag), flag as i32);
        self.at.instructions += 1;
        self.branch_to_bank(Transfer::Onward, self.next_offset(decoded), bank_of(privilege));
        ENDS
    }

    pub fn swapgs(&mut self) {
        let code = self.code();
        code.mov(TEMP_1, slot!(gs_base));
        code.mov(TEMP_2, slot!(kernel_gs_base));
        code.store(slot!(gs_base), TEMP_2);
        code.store(slot!(kernel_gs_base), TEMP_1);
    }
}
