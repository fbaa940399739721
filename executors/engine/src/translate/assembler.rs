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

/// The same for a jump that reaches 127 bytes.
#[derive(Clone, Copy)]
pub(super) struct ShortJump(usize);

/// A link between translations is one of these opcodes and a displacement.
pub(super) const JUMP: u8 = 0xE9;
pub(super) const CALL: u8 = 0xE8;
pub(super) const LINK_SIZE: u32 = 5;

/// The conditional jumps that need no flags.
pub(super) const IF_RCX_ZERO: &[u8] = &[0xE3];
pub(super) const IF_ECX_ZERO: &[u8] = &[0x67, 0xE3];
pub(super) const UNLESS_RCX_ONE: &[u8] = &[0xE2];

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

    pub fn bytes(&mut self, bytes: &[u8]) {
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
        self.store_constant_sized(Width::W64, to, value);
    }

    pub fn store_constant_sized(&mut self, width: Width, to: Mem, value: i32) {
        self.legacy(width, &[0xC7], 0, to.into());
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

    /// Goes to the address at `pointer` by a RET.
    pub fn return_through(&mut self, pointer: Mem) {
        self.legacy(Width::W32, &[0xFF], 6, pointer.into());
        self.code.push(0xC3);
    }

    /// One byte of POP RCX, for a CALL to come in at. Code that falls into it skips it as the
    /// constant of a MOV to CL.
    pub fn landing(&mut self, is_fallen_into: bool) {
        self.bytes(&[0xB1, 0x59][usize::from(!is_fallen_into)..]);
    }

    /// DIV or IDIV. It leaves the flags undefined, as the guest's instruction does.
    pub fn divide(&mut self, width: Width, signed: bool, divisor: Reg) {
        self.legacy(width, &[0xF7], 6 + u8::from(signed), divisor.into());
    }

    pub fn call_through(&mut self, pointer: impl Into<Rm>) {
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

    /// Sets RCX to the address at which the result is landed.
    pub fn address_in_rcx(&mut self) -> Jump {
        self.open_jump(&[0x48, 0x8D, 0x0D])
    }

    /// `condition` is the low nibble of a Jcc's opcode.
    pub fn jump_if(&mut self, condition: u8) -> Jump {
        self.open_jump(&[0x0F, 0x80 | condition])
    }

    pub fn short_jump(&mut self, opcode: &[u8]) -> ShortJump {
        self.bytes(opcode);
        self.code.push(0);
        ShortJump(self.position())
    }

    /// Runs the one instruction that `rare` makes, of four or five bytes, if the short jump
    /// `opcode` is taken. Otherwise no branch is taken at all, and RCX is spoiled.
    ///
    /// The jumps that need no flags reach only 127 bytes. So this one jumps into the middle of
    /// the next instruction, a MOV or a NOP whose last bytes are the rare one.
    pub fn rarely(&mut self, opcode: &[u8], rare: impl FnOnce(&mut Self)) {
        self.bytes(opcode);
        let start = self.position();
        rare(self);
        let cover: &[u8] = match self.position() - start {
            4 => &[1, 0xB9],
            5 => &[3, 0x0F, 0x1F, 0x84],
            _ => unreachable!("nothing covers it"),
        };
        self.bytes(cover);
        self.code[start..].rotate_right(cover.len());
    }

    /// Points `jump` at the next instruction.
    pub fn land(&mut self, jump: Jump) {
        let distance = (self.position() - (jump.0 + 4)) as i32;
        self.code[jump.0..][..4].copy_from_slice(&distance.to_le_bytes());
    }

    pub fn land_short(&mut self, jump: ShortJump) {
        let distance = i8::try_from(self.position() - jump.0).expect("the glue is that short");
        self.code[jump.0 - 1] = distance as u8;
    }
}
