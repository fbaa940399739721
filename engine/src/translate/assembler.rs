//! Encodes the few host instructions that glue translated code together. None changes a flag.
//!
//! Guest instructions go through iced's encoder. The glue is several times as long, and is
//! encoded here because translating must cost little more than interpreting a block a few times.

use iced_x86::Register;

/// A host general register, by number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Reg(pub u8);

impl Reg {
    /// The low `size` bytes of this register, for iced.
    pub fn sized(self, size: usize) -> Register {
        let first = match size {
            // AH to BH lie between BL and SPL.
            1 if self.0 >= 4 => Register::AH,
            1 => Register::AL,
            2 => Register::AX,
            4 => Register::EAX,
            _ => Register::RAX,
        };
        first + u32::from(self.0)
    }
}

/// A host memory operand.
#[derive(Clone, Copy, Debug)]
pub(super) struct Mem {
    pub base: Reg,
    /// A register and its scale.
    pub index: Option<(Reg, u8)>,
    pub displacement: i32,
}

impl Mem {
    pub const fn at(base: Reg, displacement: i32) -> Self {
        Self { base, index: None, displacement }
    }

    pub const fn indexed(self, index: Reg, scale: u8) -> Self {
        Self { index: Some((index, scale)), ..self }
    }

    pub const fn plus(self, bytes: i32) -> Self {
        Self { displacement: self.displacement + bytes, ..self }
    }
}

/// What a ModR/M byte can name.
#[derive(Clone, Copy, Debug)]
pub(super) enum Rm {
    Reg(Reg),
    Mem(Mem),
}

impl From<Reg> for Rm {
    fn from(register: Reg) -> Self {
        Self::Reg(register)
    }
}

impl From<Mem> for Rm {
    fn from(memory: Mem) -> Self {
        Self::Mem(memory)
    }
}

impl Rm {
    /// The X and B bits of a REX prefix.
    fn extension(self) -> u8 {
        match self {
            Self::Reg(register) => register.0 >> 3,
            Self::Mem(Mem { base, index, .. }) => {
                base.0 >> 3 | index.map_or(0, |(i, _)| i.0 >> 3 << 1)
            }
        }
    }
}

/// The operand size of an instruction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Width {
    W32,
    W64,
}

/// The position of a jump's 32-bit displacement, which is yet to be filled in.
#[derive(Clone, Copy)]
pub(super) struct Jump(pub usize);

/// The mandatory prefixes, as VEX encodes them.
const VEX_66: u8 = 1;
const VEX_F3: u8 = 2;
const VEX_F2: u8 = 3;
/// The opcode maps, as VEX encodes them.
const MAP_0F38: u8 = 2;
const MAP_0F3A: u8 = 3;

#[derive(Default)]
pub(super) struct Assembler {
    pub code: Vec<u8>,
}

impl Assembler {
    pub fn position(&self) -> usize {
        self.code.len()
    }

    fn bytes(&mut self, bytes: &[u8]) {
        self.code.extend_from_slice(bytes);
    }

    fn modrm(&mut self, reg: u8, rm: Rm) {
        const NEEDS_SIB: u8 = 4;
        const NEEDS_DISPLACEMENT: u8 = 5;
        let reg = (reg & 7) << 3;
        let memory = match rm {
            Rm::Reg(register) => return self.code.push(0xC0 | reg | register.0 & 7),
            Rm::Mem(memory) => memory,
        };
        let base = memory.base.0 & 7;
        let (mode, length) = match i8::try_from(memory.displacement) {
            Ok(0) if base != NEEDS_DISPLACEMENT => (0x00, 0),
            Ok(_) => (0x40, 1),
            Err(_) => (0x80, 4),
        };
        if memory.index.is_some() || base == NEEDS_SIB {
            let (index, scale) = memory.index.unwrap_or((Reg(NEEDS_SIB), 1));
            let sib = (scale.trailing_zeros() as u8) << 6 | (index.0 & 7) << 3 | base;
            self.bytes(&[mode | reg | NEEDS_SIB, sib]);
        } else {
            self.code.push(mode | reg | base);
        }
        self.bytes(&memory.displacement.to_le_bytes()[..length]);
    }

    fn legacy(&mut self, width: Width, opcode: &[u8], reg: u8, rm: Rm) {
        let rex = u8::from(width == Width::W64) << 3 | reg >> 3 << 2 | rm.extension();
        if rex != 0 {
            self.code.push(0x40 | rex);
        }
        self.bytes(opcode);
        self.modrm(reg, rm);
    }

    /// `opcode` is the prefix, the map and the opcode byte. `extra` is the register in VEX.vvvv.
    fn vex(&mut self, width: Width, opcode: [u8; 3], reg: Reg, extra: Reg, rm: Rm) {
        let [prefix, map, opcode] = opcode;
        let extension = reg.0 >> 3 << 2 | rm.extension();
        let wide = u8::from(width == Width::W64) << 7;
        self.bytes(&[0xC4, !extension << 5 | map, wide | (!extra.0 & 15) << 3 | prefix, opcode]);
        self.modrm(reg.0, rm);
    }

    pub fn mov(&mut self, to: Reg, from: impl Into<Rm>) {
        self.mov_sized(Width::W64, to, from);
    }

    pub fn mov_sized(&mut self, width: Width, to: Reg, from: impl Into<Rm>) {
        self.legacy(width, &[0x8B], to.0, from.into());
    }

    /// Sets a register, or a quadword of memory, from a register.
    pub fn store(&mut self, to: impl Into<Rm>, from: Reg) {
        self.legacy(Width::W64, &[0x89], from.0, to.into());
    }

    /// `from` must not be one of the registers whose low byte needs a REX prefix to itself.
    pub fn store_byte(&mut self, to: Mem, from: Reg) {
        self.legacy(Width::W32, &[0x88], from.0, to.into());
    }

    pub fn store_constant(&mut self, to: Mem, value: i32) {
        self.legacy(Width::W64, &[0xC7], 0, to.into());
        self.bytes(&value.to_le_bytes());
    }

    pub fn constant(&mut self, to: Reg, value: u64) {
        let length = if u32::try_from(value).is_ok() { 4 } else { 8 };
        let rex = u8::from(length == 8) << 3 | to.0 >> 3;
        if rex != 0 {
            self.code.push(0x40 | rex);
        }
        self.code.push(0xB8 | to.0 & 7);
        self.bytes(&value.to_le_bytes()[..length]);
    }

    pub fn lea(&mut self, to: Reg, address: Mem) {
        self.lea_sized(Width::W64, to, address);
    }

    pub fn lea_sized(&mut self, width: Width, to: Reg, address: Mem) {
        self.legacy(width, &[0x8D], to.0, address.into());
    }

    /// `from` is bound as in [`store_byte`](Self::store_byte).
    pub fn zero_extend_8(&mut self, to: Reg, from: impl Into<Rm>) {
        self.legacy(Width::W32, &[0x0F, 0xB6], to.0, from.into());
    }

    pub fn zero_extend_16(&mut self, to: Reg, from: Reg) {
        self.legacy(Width::W32, &[0x0F, 0xB7], to.0, from.into());
    }

    pub fn sign_extend_32(&mut self, to: Reg, from: impl Into<Rm>) {
        self.legacy(Width::W64, &[0x63], to.0, from.into());
    }

    pub fn not(&mut self, register: Reg) {
        self.legacy(Width::W64, &[0xF7], 2, register.into());
    }

    pub fn rorx(&mut self, to: Reg, from: impl Into<Rm>, count: u8) {
        self.vex(Width::W64, [VEX_F2, MAP_0F3A, 0xF0], to, Reg(0), from.into());
        self.code.push(count);
    }

    pub fn shlx(&mut self, to: Reg, from: impl Into<Rm>, count: Reg) {
        self.vex(Width::W64, [VEX_66, MAP_0F38, 0xF7], to, count, from.into());
    }

    pub fn shrx(&mut self, to: Reg, from: impl Into<Rm>, count: Reg) {
        self.vex(Width::W64, [VEX_F2, MAP_0F38, 0xF7], to, count, from.into());
    }

    pub fn sarx(&mut self, width: Width, to: Reg, from: Reg, count: Reg) {
        self.vex(width, [VEX_F3, MAP_0F38, 0xF7], to, count, from.into());
    }

    /// Clears the bits of `register` that are not in `mask`.
    pub fn keep_bits(&mut self, register: Reg, mask: Reg) {
        // PEXT, then PDEP.
        for prefix in [VEX_F3, VEX_F2] {
            self.vex(Width::W64, [prefix, MAP_0F38, 0xF5], register, register, mask.into());
        }
    }

    /// Sets `to` to the host's RFLAGS, by way of the stack.
    pub fn read_flags(&mut self, to: Reg) {
        self.code.push(0x9C);
        self.pop(to);
    }

    pub fn pop(&mut self, to: Reg) {
        self.legacy(Width::W32, &[0x8F], 0, to.into());
    }

    /// DIV or IDIV. It leaves the flags undefined, as the guest's instruction does.
    pub fn divide(&mut self, width: Width, signed: bool, divisor: Reg) {
        self.legacy(width, &[0xF7], 6 + u8::from(signed), divisor.into());
    }

    pub fn call_through(&mut self, pointer: Mem) {
        self.legacy(Width::W32, &[0xFF], 2, pointer.into());
    }

    pub fn jump_through(&mut self, pointer: impl Into<Rm>) {
        self.legacy(Width::W32, &[0xFF], 4, pointer.into());
    }

    fn open_jump(&mut self, opcode: &[u8]) -> Jump {
        self.bytes(opcode);
        self.bytes(&[0; 4]);
        Jump(self.position() - 4)
    }

    pub fn call(&mut self) -> Jump {
        self.open_jump(&[0xE8])
    }

    pub fn jump(&mut self) -> Jump {
        self.open_jump(&[0xE9])
    }

    /// `condition` is the low nibble of a Jcc's opcode.
    pub fn jump_if(&mut self, condition: u8) -> Jump {
        self.open_jump(&[0x0F, 0x80 | condition])
    }

    /// Jumps if RCX is zero, and otherwise takes no branch at all.
    ///
    /// JRCXZ is the one conditional jump that needs no flags, but it reaches only 127 bytes. So it
    /// jumps into the middle of an eight-byte NOP, whose last five bytes are a near JMP.
    pub fn jump_if_rcx_zero(&mut self) -> Jump {
        self.open_jump(&[0xE3, 3, 0x0F, 0x1F, 0x84, 0xE9])
    }

    /// Jumps unless RCX is one, by a LOOP, in the same way.
    pub fn jump_unless_rcx_one(&mut self) -> Jump {
        self.open_jump(&[0xE2, 3, 0x0F, 0x1F, 0x84, 0xE9])
    }

    /// Jumps unless RCX is zero. Either way a branch is taken, so this is for the rarer checks.
    pub fn jump_unless_rcx_zero(&mut self) -> Jump {
        self.open_jump(&[0xE3, 5, 0xE9])
    }

    /// Points `jump` at `target`, which counts from the start of this code.
    pub fn aim(&mut self, jump: Jump, target: isize) {
        let distance = (target - (jump.0 + 4) as isize) as i32;
        self.code[jump.0..][..4].copy_from_slice(&distance.to_le_bytes());
    }

    /// Points `jump` at the next instruction.
    pub fn land(&mut self, jump: Jump) {
        self.aim(jump, self.position() as isize);
    }
}
