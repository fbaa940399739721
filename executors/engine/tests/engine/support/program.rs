//! Generates seeded random programs that are safe to run on the host CPU.
//!
//! Each instruction comes with the moves that aim its addresses at the data pages, so any can
//! follow any other. No instruction reads a flag that the manual leaves undefined.

use std::collections::BTreeMap;
use std::fmt;

use choices::Rng;
use iced_x86::{
    Code, Decoder, DecoderOptions, Encoder, IcedError, Instruction, MemoryOperand, Mnemonic as M,
    Register, RflagsBits,
};

use super::catalog::Family;
use super::operands::Draft;
use super::state::{AF, CF, CODE, DATA, OF, PF, SF, STATUS_FLAGS, ZF};

/// Return addresses and loop counts lie below every operand, in a slot for each level of nesting.
const SLOT_SIZE: u64 = 0x20;
const DEEPEST: u64 = 3;

/// Code for address `CODE` that ends in UD2.
pub struct Program {
    bytes: Vec<u8>,
    /// By an instruction's address, the flags that are undefined if the program stops there.
    undefined_flags: BTreeMap<u64, u64>,
    /// The addresses of 32-bit immediates that may be given any value.
    constants: Vec<u64>,
}

impl Program {
    /// One random instance of `code`, which faults now and then if it can.
    pub fn single(rng: &mut Rng, code: Code) -> Self {
        let mut generator = Generator::new(rng, 6);
        generator.instruction(code);
        generator.finish()
    }

    /// About `length` instructions drawn from `codes`, within branches, loops and calls.
    pub fn random(rng: &mut Rng, codes: &[Code], length: usize) -> Self {
        let mut generator = Generator::new(rng, 200);
        generator.block(codes, length, 0);
        generator.finish()
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Changes one instruction's immediate, now and then. Returns its address and its new value.
    pub fn change_a_constant(&mut self, rng: &mut Rng) -> Option<(u64, u32)> {
        let (&address, value) = (rng.choice(&self.constants).filter(|_| rng.bool())?, rng.u32(..));
        self.bytes[(address - CODE) as usize..][..4].copy_from_slice(&value.to_le_bytes());
        Some((address, value))
    }

    /// The address of the final UD2.
    pub fn end(&self) -> u64 {
        *self.undefined_flags.last_key_value().unwrap().0
    }

    pub fn undefined_flags_at(&self, rip: u64) -> u64 {
        self.undefined_flags[&rip]
    }

    pub fn instructions(&self) -> impl Iterator<Item = Instruction> {
        Decoder::with_ip(64, &self.bytes, CODE, DecoderOptions::NONE).into_iter()
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.instructions().try_for_each(|instruction| {
            let bytes = &self.bytes[(instruction.ip() - CODE) as usize..][..instruction.len()];
            writeln!(f, "  {:x}  {instruction}  {bytes:02x?}", instruction.ip())
        })
    }
}

struct Generator<'a> {
    rng: &'a mut Rng,
    fault_odds: u32,
    program: Program,
    /// The flags that are undefined after the code so far.
    undefined: u64,
}

impl<'a> Generator<'a> {
    fn new(rng: &'a mut Rng, fault_odds: u32) -> Self {
        let program =
            Program { bytes: Vec::new(), undefined_flags: BTreeMap::new(), constants: Vec::new() };
        Self { rng, fault_odds, program, undefined: 0 }
    }

    fn finish(mut self) -> Program {
        self.emit(Ok(Instruction::with(Code::Ud2)));
        self.program
    }

    fn here(&self) -> u64 {
        CODE + self.program.bytes.len() as u64
    }

    /// Appends an instruction and returns its address.
    fn emit(&mut self, instruction: Result<Instruction, IcedError>) -> u64 {
        let address = self.here();
        self.program.bytes.extend(encode(&instruction.unwrap(), address).unwrap());
        self.program.undefined_flags.insert(address, self.undefined);
        address
    }

    /// Replaces the instruction at `address` with one of the same length.
    fn patch(&mut self, address: u64, instruction: Result<Instruction, IcedError>) {
        let bytes = encode(&instruction.unwrap(), address).unwrap();
        self.program.bytes[(address - CODE) as usize..][..bytes.len()].copy_from_slice(&bytes);
    }

    fn set(&mut self, register: Register, value: u64) -> u64 {
        self.emit(Instruction::with2(Code::Mov_r64_imm64, register, value))
    }

    fn any_register(&mut self) -> Register {
        Register::RAX + self.rng.u32(..16)
    }

    /// Makes sure that none of `flags` is undefined.
    fn define(&mut self, flags: u64) {
        if self.undefined & flags != 0 {
            let (left, right) = (self.any_register(), self.any_register());
            self.emit(Instruction::with2(Code::Cmp_r64_rm64, left, right));
            self.undefined = 0;
        }
    }

    fn instruction(&mut self, code: Code) {
        assert!(Family::of(code).is_some(), "{code:?} may not run on the host");
        let (address, fault_odds) = (self.here(), self.fault_odds);
        let (pins, before, instruction, after, effect) = (0..1000)
            .find_map(|_| {
                let draft = Draft::new(self.rng, code, fault_odds)?;
                // Not every choice of registers can be encoded, or is still this instruction.
                let bytes = encode(&draft.instruction, address).ok()?;
                let decoded = Decoder::new(64, &bytes, DecoderOptions::NONE).decode();
                let effect = FlagEffect::of(&draft);
                let Draft { pins, before, instruction, after, .. } = draft;
                (decoded.code() == code).then_some((pins, before, instruction, after, effect))
            })
            .unwrap_or_else(|| panic!("found no operands for {code:?}"));

        self.define(effect.read);
        for (number, value) in (0..).zip(pins) {
            if let Some(value) = value {
                self.set(Register::RAX + number as u32, value);
            }
        }
        before.into_iter().for_each(|instruction| _ = self.emit(Ok(instruction)));
        self.undefined |= effect.undefined;
        self.emit(Ok(instruction));
        self.undefined = self.undefined & !effect.modified | effect.undefined;
        after.into_iter().for_each(|instruction| _ = self.emit(Ok(instruction)));
    }

    fn block(&mut self, codes: &[Code], mut length: usize, depth: u64) {
        while length > 0 {
            if depth == DEEPEST || self.rng.u8(..6) != 0 {
                let code = codes[self.rng.usize(..codes.len())];
                self.instruction(code);
                length -= 1;
                continue;
            }
            let inner = self.rng.usize(1..=length.min(8));
            let body = |generator: &mut Self| generator.block(codes, inner, depth + 1);
            let slot = DATA + depth * SLOT_SIZE;
            match self.rng.u8(..10) {
                8 => self.constant(body),
                9 => self.modify_itself(body),
                0..3 => self.skip_on_condition(body),
                3 => self.skip_on_count(body),
                4 | 5 => self.repeat(slot, body),
                _ => self.call(slot + SLOT_SIZE, body),
            }
            length -= inner;
        }
    }

    /// Emits `body`, then a load of a constant that the test may change.
    fn constant(&mut self, body: impl FnOnce(&mut Self)) {
        body(self);
        let register = self.any_register().full_register32();
        self.emit(Instruction::with2(Code::Mov_r32_imm32, register, 0));
        self.program.constants.push(self.here() - 4);
    }

    /// Emits `body`, then a store into the very next instruction, and another that undoes it.
    fn modify_itself(&mut self, body: impl FnOnce(&mut Self)) {
        body(self);
        let [source, loaded] = [(); 2].map(|()| self.any_register().full_register32());
        let store = |target| {
            Instruction::with2(Code::Mov_rm32_r32, MemoryOperand::with_displ(target, 8), source)
        };
        let address = self.emit(store(CODE));
        self.emit(Instruction::with2(Code::Mov_r32_imm32, loaded, 0));
        let immediate = self.here() - 4;
        self.patch(address, store(immediate));
        self.emit(Instruction::with2(
            Code::Mov_rm32_imm32,
            MemoryOperand::with_displ(immediate, 8),
            0,
        ));
    }

    /// Emits a near jump over `body`. What was undefined on either path is undefined after it.
    fn skip(&mut self, jump: Code, body: impl FnOnce(&mut Self)) {
        let undefined = self.undefined;
        let address = self.emit(Instruction::with_branch(jump, CODE));
        body(self);
        self.patch(address, Instruction::with_branch(jump, self.here()));
        self.undefined |= undefined;
    }

    fn skip_on_condition(&mut self, body: impl FnOnce(&mut Self)) {
        use Code::*;
        #[rustfmt::skip]
        const JUMPS: [Code; 16] = [
            Jo_rel32_64, Jno_rel32_64, Jb_rel32_64, Jae_rel32_64, Je_rel32_64, Jne_rel32_64,
            Jbe_rel32_64, Ja_rel32_64, Js_rel32_64, Jns_rel32_64, Jp_rel32_64, Jnp_rel32_64,
            Jl_rel32_64, Jge_rel32_64, Jle_rel32_64, Jg_rel32_64,
        ];
        let jump = JUMPS[self.rng.usize(..JUMPS.len())];
        self.define(flags(Instruction::with_branch(jump, CODE).unwrap().rflags_read()));
        self.skip(jump, body);
    }

    /// These jumps are all short, so they hop over a near jump.
    fn skip_on_count(&mut self, body: impl FnOnce(&mut Self)) {
        use Code::*;
        #[rustfmt::skip]
        const JUMPS: [Code; 8] = [
            Jrcxz_rel8_64, Loop_rel8_64_RCX, Loope_rel8_64_RCX, Loopne_rel8_64_RCX,
            Jecxz_rel8_64, Loop_rel8_64_ECX, Loope_rel8_64_ECX, Loopne_rel8_64_ECX,
        ];
        let jump = JUMPS[self.rng.usize(..JUMPS.len())];
        let count = self.rng.u64(..3) | self.rng.u64(..2) << 32;
        self.define(ZF);
        self.set(Register::RCX, count);
        let hop = self.emit(Instruction::with_branch(jump, self.here()));
        self.skip(Jmp_rel32_64, |generator| {
            generator.patch(hop, Instruction::with_branch(jump, generator.here()));
            body(generator);
        });
    }

    fn repeat(&mut self, counter: u64, body: impl FnOnce(&mut Self)) {
        let counter = MemoryOperand::with_displ(counter, 8);
        let rounds = self.rng.i32(1..6);
        self.define(STATUS_FLAGS);
        self.emit(Instruction::with2(Code::Mov_rm32_imm32, counter, rounds));
        let head = self.here();
        body(self);
        self.emit(Instruction::with2(Code::Sub_rm32_imm8, counter, 1));
        self.undefined = 0;
        self.emit(Instruction::with_branch(Code::Jne_rel32_64, head));
    }

    /// Calls `body`, directly or not, and then jumps over it, directly or not.
    fn call(&mut self, stack: u64, body: impl FnOnce(&mut Self)) {
        self.set(Register::RSP, stack);
        let call = self.transfer(Code::Call_rel32_64, Code::Call_rm64);
        let jump = self.transfer(Code::Jmp_rel32_64, Code::Jmp_rm64);
        call(self);
        body(self);
        self.set(Register::RSP, stack - 8);
        let released = self.rng.u32(..0x20);
        self.emit(match released {
            0..0x10 => Instruction::with1(Code::Retnq_imm16, released),
            _ => Ok(Instruction::with(Code::Retnq)),
        });
        jump(self);
    }

    /// Emits a forward transfer, and returns the step that aims it at the code that comes next.
    fn transfer(&mut self, direct: Code, indirect: Code) -> impl FnOnce(&mut Self) + use<'a> {
        let register = Some(self.any_register()).filter(|&r| r != Register::RSP && self.rng.bool());
        let address = self.here();
        match register {
            Some(register) => {
                self.set(register, 0);
                self.emit(Instruction::with1(indirect, register))
            }
            None => self.emit(Instruction::with_branch(direct, CODE)),
        };
        move |generator| {
            let target = generator.here();
            let aimed = match register {
                Some(register) => Instruction::with2(Code::Mov_r64_imm64, register, target),
                None => Instruction::with_branch(direct, target),
            };
            generator.patch(address, aimed);
        }
    }
}

/// What an instruction does to the status flags, as RFLAGS bits.
struct FlagEffect {
    read: u64,
    modified: u64,
    undefined: u64,
}

impl FlagEffect {
    fn of(draft: &Draft) -> Self {
        let instruction = &draft.instruction;
        let mnemonic = instruction.mnemonic();
        let mut read = flags(instruction.rflags_read());
        // These may leave the flags as they were: on a count of zero, or an unmasked exception.
        if instruction.is_string_instruction()
            || Family::of(instruction.code()) == Some(Family::X87)
        {
            read = STATUS_FLAGS;
        }
        let (modified, undefined) = match draft.shift_count() {
            None => (flags(instruction.rflags_modified()), flags(instruction.rflags_undefined())),
            Some(0) => (0, 0),
            Some(count) => {
                let overflow = if count == 1 { 0 } else { OF };
                let carry = if count < draft.operand_bits() || mnemonic == M::Sar { 0 } else { CF };
                match mnemonic {
                    M::Rol | M::Ror => (CF | OF, overflow),
                    M::Rcl | M::Rcr => {
                        read = CF;
                        (CF | OF, overflow)
                    }
                    _ => (STATUS_FLAGS, overflow | carry | AF),
                }
            }
        };
        Self { read, modified, undefined }
    }
}

/// Turns iced's flag bits into those of RFLAGS.
fn flags(bits: u32) -> u64 {
    use RflagsBits as Iced;
    [(Iced::CF, CF), (Iced::PF, PF), (Iced::AF, AF), (Iced::ZF, ZF), (Iced::SF, SF), (Iced::OF, OF)]
        .into_iter()
        .filter(|(iced, _)| bits & iced != 0)
        .fold(0, |all, (_, flag)| all | flag)
}

fn encode(instruction: &Instruction, address: u64) -> Result<Vec<u8>, IcedError> {
    let mut encoder = Encoder::new(64);
    encoder.encode(instruction, address)?;
    Ok(encoder.take_buffer())
}
