//! Chooses operands for one instruction, and the set-up that keeps it inside the data pages.

use choices::Rng;
use iced_x86::{
    Code, CpuidFeature, IcedError, Instruction, MemoryOperand, Mnemonic as M,
    OpCodeOperandKind as K, OpKind, Register,
};

use super::state::{self, DATA, DF, GS_BASE, STATUS_FLAGS};

/// Operands start in this range. The margins hold the longest string, bit offset and save area.
const TARGETS: std::ops::Range<u64> = DATA + 0x600..DATA + 0x1A00;
const PAGE_BOUNDARY: u64 = DATA + 0x1000;

/// An instruction that is safe to run from any state, once its registers are pinned.
pub struct Draft<'a> {
    rng: &'a mut Rng,
    /// One in this many choices that would make the instruction fault is taken.
    fault_odds: u32,
    /// The values that general registers must be given first.
    pub pins: [Option<u64>; 16],
    /// Runs after that. Like `after`, it changes no flag.
    pub before: Vec<Instruction>,
    pub instruction: Instruction,
    /// Overwrites what the instruction stored that differs between CPUs.
    pub after: Vec<Instruction>,
}

impl<'a> Draft<'a> {
    /// `None` if the random choices conflict. The result may still have no encoding.
    pub fn new(rng: &'a mut Rng, code: Code, fault_odds: u32) -> Option<Self> {
        let mut instruction = Instruction::default();
        instruction.set_code(code);
        let (before, after) = (Vec::new(), Vec::new());
        let mut draft = Self { rng, fault_odds, pins: [None; 16], before, instruction, after };
        let short_addresses = draft.rng.u8(..8) == 0;
        for (operand, &kind) in (0..).zip(code.op_code().op_kinds()) {
            draft.choose_operand(operand, kind, short_addresses);
        }
        let has_memory = draft.instruction.op_kinds().any(|kind| kind == OpKind::Memory);
        if draft.instruction.op0_kind() == OpKind::Memory && code.op_code().can_use_lock_prefix() {
            draft.instruction.set_has_lock_prefix(draft.rng.bool());
        }
        draft.pin_implicit_operands(has_memory).ok()?;
        if has_memory {
            let target = draft.target();
            draft.address(target, short_addresses)?;
            draft.prepare_memory(target).ok()?;
        }
        Some(draft)
    }

    fn choose_operand(&mut self, operand: u32, kind: K, short_addresses: bool) {
        use Register as R;
        // Few registers make for more instructions whose operands overlap.
        let number = if self.rng.bool() { self.rng.u32(..4) } else { self.rng.u32(..16) };
        let by_size = |short, long| if short_addresses { short } else { long };
        let may_be_memory = matches!(kind, K::r8_or_mem | K::r16_or_mem | K::r32_or_mem)
            || matches!(kind, K::r64_or_mem | K::mm_or_mem | K::xmm_or_mem | K::ymm_or_mem);
        let register = match kind {
            _ if may_be_memory && self.rng.bool() => return self.set_kind(operand, OpKind::Memory),
            K::r8_or_mem | K::r8_reg | K::r8_opcode if self.rng.u8(..4) == 0 => R::AH + number % 4,
            K::r8_or_mem | K::r8_reg | K::r8_opcode if number < 4 => R::AL + number,
            K::r8_or_mem | K::r8_reg | K::r8_opcode => R::SPL + (number - 4),
            K::r16_or_mem | K::r16_reg | K::r16_rm | K::r16_opcode => R::AX + number,
            K::r32_or_mem | K::r32_reg | K::r32_rm | K::r32_opcode | K::r32_vvvv => R::EAX + number,
            K::r64_or_mem | K::r64_reg | K::r64_rm | K::r64_opcode | K::r64_vvvv => R::RAX + number,
            K::mm_or_mem | K::mm_reg | K::mm_rm => R::MM0 + number % 8,
            K::xmm_or_mem | K::xmm_reg | K::xmm_rm | K::xmm_vvvv | K::xmm_is4 => R::XMM0 + number,
            K::ymm_or_mem | K::ymm_reg | K::ymm_rm | K::ymm_vvvv | K::ymm_is4 => R::YMM0 + number,
            K::sti_opcode => R::ST0 + number % 8,
            K::st0 => R::ST0,
            K::al => R::AL,
            K::cl => R::CL,
            K::ax => R::AX,
            K::eax => R::EAX,
            K::rax => R::RAX,
            K::mem | K::mem_offs | K::seg_rBX_al => return self.set_kind(operand, OpKind::Memory),
            K::mem_vsib32x | K::mem_vsib64x => return self.set_vector_index(R::XMM0 + number),
            K::mem_vsib32y | K::mem_vsib64y => return self.set_vector_index(R::YMM0 + number),
            K::seg_rSI => {
                return self.set_kind(operand, by_size(OpKind::MemorySegESI, OpKind::MemorySegRSI));
            }
            K::seg_rDI => {
                return self.set_kind(operand, by_size(OpKind::MemorySegEDI, OpKind::MemorySegRDI));
            }
            K::es_rDI => {
                return self.set_kind(operand, by_size(OpKind::MemoryESEDI, OpKind::MemoryESRDI));
            }
            _ => return self.choose_immediate(operand, kind),
        };
        self.set_kind(operand, OpKind::Register);
        self.instruction.set_op_register(operand, register);
    }

    fn choose_immediate(&mut self, operand: u32, kind: K) {
        let value = if kind == K::imm8_const_1 { 1 } else { state::integer(self.rng) };
        let op_kind = match kind {
            K::imm8 if self.instruction.mnemonic() == M::Enter => OpKind::Immediate8_2nd,
            // EXTRQ and INSERTQ end in two.
            K::imm8 if self.instruction.op_kinds().any(|kind| kind == OpKind::Immediate8) => {
                OpKind::Immediate8_2nd
            }
            K::imm8 | K::imm8_const_1 => OpKind::Immediate8,
            K::imm8sex16 => OpKind::Immediate8to16,
            K::imm8sex32 => OpKind::Immediate8to32,
            K::imm8sex64 => OpKind::Immediate8to64,
            K::imm16 => OpKind::Immediate16,
            K::imm32 => OpKind::Immediate32,
            K::imm32sex64 => OpKind::Immediate32to64,
            K::imm64 => OpKind::Immediate64,
            _ => panic!("{:?} has an operand of kind {kind:?}", self.instruction.code()),
        };
        self.set_kind(operand, op_kind);
        self.instruction.set_immediate_u64(operand, value);
    }

    fn set_kind(&mut self, operand: u32, kind: OpKind) {
        self.instruction.set_op_kind(operand, kind);
    }

    fn set_vector_index(&mut self, index: Register) {
        self.set_kind(1, OpKind::Memory);
        self.instruction.set_memory_index(index);
    }

    /// Pins `register` to `value` unless it is pinned already, and returns what it will hold.
    fn pin(&mut self, register: Register, value: u64) -> u64 {
        *self.pins[register.full_register().number()].get_or_insert(value)
    }

    fn pin_to_target(&mut self, register: Register) -> u64 {
        let target = self.target();
        self.pin(register, target)
    }

    fn takes_fault(&mut self) -> bool {
        self.rng.u32(..self.fault_odds) == 0
    }

    fn pin_implicit_operands(&mut self, has_memory: bool) -> Result<(), IcedError> {
        let instruction = self.instruction;
        if instruction.is_stack_instruction() {
            self.pin_to_target(Register::RSP);
        }
        if instruction.is_string_instruction() {
            self.pin_string_operands();
        }
        if is_shift(&instruction) {
            self.choose_shift_count();
        }
        let value = state::integer(self.rng);
        match instruction.mnemonic() {
            M::Enter | M::Leave => {
                self.pin_to_target(Register::RBP);
                if instruction.mnemonic() == M::Enter {
                    self.instruction.set_immediate16(value as u16 % 0x100);
                }
            }
            M::Popf | M::Popfq => {
                let flags = value & (STATUS_FLAGS | DF);
                self.before.push(Instruction::with1(Code::Pushq_imm32, flags as i32)?);
            }
            M::Maskmovq | M::Maskmovdqu | M::Vmaskmovdqu => {
                self.pin_to_target(Register::RDI);
            }
            M::Bt | M::Btc | M::Btr | M::Bts
                if has_memory && instruction.op1_kind() == OpKind::Register =>
            {
                let offset = self.rng.i64(-0x800..0x800);
                self.pin(instruction.op1_register(), offset as u64);
            }
            // A small dividend seldom overflows.
            M::Div | M::Idiv if !self.takes_fault() => {
                let is_byte = instruction.op_code().op0_kind() == K::r8_or_mem;
                let high = if instruction.mnemonic() == M::Idiv && value & 1 != 0 { !0 } else { 0 };
                match is_byte {
                    true => self.pin(Register::RAX, value & !0xFF00 | high & 0xFF00),
                    false => self.pin(Register::RDX, high),
                };
            }
            M::Xsave | M::Xsave64 | M::Xrstor | M::Xrstor64 => {
                self.pin(Register::RAX, value & 0b111);
                self.pin(Register::RDX, 0);
            }
            _ => {}
        }
        Ok(())
    }

    fn pin_string_operands(&mut self) {
        let source = self.pin_to_target(Register::RSI);
        if self.rng.u8(..3) == 0 {
            let overlapping = source.wrapping_add_signed(self.rng.i64(-9..=9));
            self.pin(Register::RDI, overlapping);
        }
        self.pin_to_target(Register::RDI);
        let count = if self.rng.bool() { self.rng.u64(..4) } else { self.rng.u64(..0x60) };
        self.pin(Register::RCX, count);
        match self.rng.u8(..4) {
            0 => {}
            1 if self.instruction.op_code().can_use_repne_prefix() => {
                self.instruction.set_has_repne_prefix(true);
            }
            _ => self.instruction.set_has_rep_prefix(true),
        }
    }

    /// The count must be known, because it decides which flags are defined.
    fn choose_shift_count(&mut self) {
        let mut count = state::integer(self.rng);
        // A double shift by more than the operand's size has no defined result.
        if matches!(self.instruction.mnemonic(), M::Shld | M::Shrd) && self.operand_bits() == 16 {
            count &= !0x10;
        }
        match self.instruction.op_code().op_kinds().last() {
            Some(K::cl) => _ = self.pin(Register::RCX, count),
            Some(K::imm8) => self.instruction.set_immediate8(count as u8),
            _ => {}
        }
    }

    /// The size of the first operand.
    pub fn operand_bits(&self) -> u64 {
        8 * self.instruction.op_code().memory_size().size() as u64
    }

    /// The masked count, if this is a shift or a rotation that sets flags.
    pub fn shift_count(&self) -> Option<u64> {
        is_shift(&self.instruction).then(|| {
            let count = match self.instruction.op_code().op_kinds().last() {
                Some(K::cl) => self.pins[Register::RCX.number()].unwrap(),
                _ => self.instruction.immediate8().into(),
            };
            count % self.operand_bits().max(32)
        })
    }

    /// An address for an operand, often one that crosses a page boundary.
    fn target(&mut self) -> u64 {
        let address = match self.rng.u8(..4) {
            0 => PAGE_BOUNDARY - self.rng.u64(..32),
            _ => self.rng.u64(TARGETS),
        };
        let size = self.instruction.memory_size().size() as u64;
        let alignment = match self.instruction.mnemonic() {
            // Hosts may punish a lock across cache lines.
            mnemonic if mnemonic == M::Xchg || self.instruction.has_lock_prefix() => size.max(1),
            // Intel's cores, and so the engine, want these aligned. AMD's do not.
            _ if self.instruction.cpuid_features() == [CpuidFeature::SHA] => size,
            _ if self.takes_fault() => 1,
            M::Xsave | M::Xsave64 | M::Xrstor | M::Xrstor64 => 64,
            _ if size >= 16 => size.next_power_of_two().min(32),
            _ => 1,
        };
        address / alignment * alignment
    }

    /// Picks an addressing mode, and pins its registers so that it comes to `target`.
    fn address(&mut self, mut target: u64, short: bool) -> Option<()> {
        match self.rng.u8(..16) {
            0 | 1 => {
                self.instruction.set_segment_prefix(Register::GS);
                target -= GS_BASE;
            }
            2 => self.instruction.set_segment_prefix(Register::ES + self.rng.u32(..4)),
            _ => {}
        }
        let first = if short { Register::EAX } else { Register::RAX };
        let full_displacement = if short { 4 } else { 8 };
        if self.instruction.mnemonic() == M::Xlatb {
            self.instruction.set_memory_base(first + Register::RBX.number() as u32);
            self.instruction.set_memory_index(Register::AL);
            self.pin(Register::RBX, target);
            return Some(());
        }
        let is_offset = self.instruction.op_code().op_kinds().contains(&K::mem_offs);
        let is_gather = self.instruction.is_vsib();
        if is_offset || !is_gather && self.rng.u8(..6) == 0 {
            if !is_offset && self.rng.bool() {
                self.instruction.set_memory_base(if short { Register::EIP } else { Register::RIP });
            }
            self.instruction.set_memory_displacement64(target);
            self.instruction.set_memory_displ_size(full_displacement);
            return Some(());
        }

        // With 32-bit addresses, the upper halves of the registers must be ignored.
        let ignored = if short { self.rng.u64(..) << 32 } else { 0 };
        let scale = 1 << self.rng.u32(..4);
        if is_gather {
            self.instruction.set_memory_index_scale(scale);
        } else if self.rng.bool() {
            let (index, value) = (first + self.rng.u32(..16), self.rng.i64(-0x100..0x100) as u64);
            self.instruction.set_memory_index(index);
            self.instruction.set_memory_index_scale(scale);
            target =
                target.wrapping_sub(self.pin(index, value ^ ignored).wrapping_mul(scale.into()));
        }
        if self.instruction.memory_index() == Register::None || self.rng.u8(..8) != 0 {
            let offset = [0, self.rng.i8(..).into(), self.rng.i32(..).into()][self.rng.usize(..3)];
            let base = first + self.rng.u32(..16);
            self.instruction.set_memory_base(base);
            target =
                target.wrapping_sub(self.pin(base, target.wrapping_sub_signed(offset) ^ ignored));
        }
        let displacement = if short { target as i32 } else { i32::try_from(target as i64).ok()? };
        let has_base = self.instruction.memory_base() != Register::None;
        self.instruction.set_memory_displacement64(i64::from(displacement) as u64);
        self.instruction.set_memory_displ_size(match displacement {
            0 if has_base => 0,
            -0x80..0x80 if has_base => 1,
            _ => full_displacement,
        });
        Some(())
    }

    /// Gives an instruction that checks or compares its memory operand a chance to succeed.
    fn prepare_memory(&mut self, target: u64) -> Result<(), IcedError> {
        let at = |offset: usize| MemoryOperand::with_displ(target + offset as u64, 8);
        let store =
            |offset, value: u32| Instruction::with2(Code::Mov_rm32_imm32, at(offset), value);
        let clear = |offset| Instruction::with2(Code::Mov_rm16_imm16, at(offset), 0);
        let clear_all = |range: std::ops::Range<usize>| range.step_by(2).map(clear);
        let reserved = u32::from(self.takes_fault()) << 31;
        let mxcsr = state::mxcsr(self.rng) | reserved;
        let (mut before, mut after) = (Vec::new(), Vec::new());
        match self.instruction.mnemonic() {
            M::Ldmxcsr | M::Vldmxcsr => before.push(store(0, mxcsr)),
            M::Fxrstor | M::Fxrstor64 => before.push(store(state::MXCSR, mxcsr)),
            M::Xrstor | M::Xrstor64 => {
                let present = self.rng.u32(..8) | u32::from(self.takes_fault()) << 30;
                before.extend((state::XSTATE_BV..state::YMM_UPPER).step_by(4).map(|n| store(n, 0)));
                before.extend([store(state::MXCSR, mxcsr), store(state::XSTATE_BV, present)]);
            }
            // The last opcode and pointers, MXCSR_MASK, the reserved bytes and XINUSE.
            M::Fxsave | M::Fxsave64 | M::Xsave | M::Xsave64 => {
                after.extend(clear_all(6..state::MXCSR).chain(clear_all(28..state::ST)));
                after.extend(clear_all(state::XMM + 256..state::XSTATE_BV + 2));
            }
            M::Fnstenv | M::Fnsave => after.extend(match self.instruction.code() {
                Code::Fnstenv_m14byte | Code::Fnsave_m94byte => clear_all(6..14),
                _ => clear_all(12..26),
            }),
            mnemonic @ (M::Cmpxchg | M::Cmpxchg8b | M::Cmpxchg16b) if self.rng.bool() => {
                let high = if mnemonic == M::Cmpxchg8b { 4 } else { 8 };
                before.push(Instruction::with2(Code::Mov_rm64_r64, at(0), Register::RAX));
                before.push(Instruction::with2(Code::Mov_rm64_r64, at(high), Register::RDX));
            }
            _ if self.instruction.is_vsib() => {
                let number = self.instruction.memory_index().number() as u32;
                let (xmm, ymm) = (Register::XMM0 + number, Register::YMM0 + number);
                before.push(Instruction::with3(Code::VEX_Vpsrad_ymm_ymm_imm8, ymm, ymm, 26));
                if self.instruction.is_vsib64() {
                    before.push(Instruction::with2(Code::VEX_Vpmovsxdq_ymm_xmmm128, ymm, xmm));
                }
            }
            _ => {}
        }
        self.before.extend(before.into_iter().collect::<Result<Vec<_>, _>>()?);
        self.after.extend(after.into_iter().collect::<Result<Vec<_>, _>>()?);
        Ok(())
    }
}

fn is_shift(instruction: &Instruction) -> bool {
    let mnemonic = instruction.mnemonic();
    matches!(mnemonic, M::Shl | M::Sal | M::Shr | M::Sar | M::Shld | M::Shrd)
        || matches!(mnemonic, M::Rol | M::Ror | M::Rcl | M::Rcr)
}
