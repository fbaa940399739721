//! Translates guest addresses: their arithmetic, and the inline TLB look-up.
//!
//! The guest's flags stay in the host's throughout, so that they are right at any fault. All the
//! tests here are therefore made with LEA, the BMI2 shifts and JRCXZ.

use std::mem::offset_of;

use super::assembler::{Mem, Reg, Rm, Width};
use super::builder::Builder;
use super::frame::{COUNTS, FRAME, RCX, TEMP_1, TEMP_2, home, slot, table};
use crate::bits::seg::{FS, GS};
use crate::code::Key;
use crate::decode::Decoded;
use crate::memory::tlb::Bank;
use crate::memory::{Access, PAGE_SIZE};

/// A memory access that an instruction makes.
#[derive(Clone, Copy)]
pub(super) struct Use {
    pub access: Access,
    pub size: u8,
    /// A power of two. The interpreter takes any access that is not aligned to it.
    pub alignment: u8,
}

impl Use {
    pub fn new(access: Access, size: u8) -> Self {
        Self { access, size, alignment: 1 }
    }
}

/// `value` as a displacement, if it leaves room to add an operand's size.
fn displacement(value: i64) -> Option<i32> {
    i32::try_from(value).ok().filter(|&value| value < i32::MAX - 256)
}

impl Builder<'_> {
    /// The host register that holds a guest register, which is `spare` if it has to be loaded.
    pub fn in_register(&mut self, guest: u8, spare: Reg) -> Reg {
        match home(guest) {
            Rm::Reg(register) => register,
            Rm::Mem(slot) => {
                self.code().mov(spare, slot);
                spare
            }
        }
    }

    /// Sets `to` to the address `offset` bytes from the start of the code's page. May use RCX.
    pub fn load_page_address(&mut self, to: Reg, offset: i64) {
        self.code().mov(to, slot!(page));
        let address = self.displaced(to, None, offset);
        self.code().lea(to, address);
    }

    /// `base + index + offset`, by way of RCX and `TEMP_1` if the offset is too large.
    fn displaced(&mut self, base: Reg, index: Option<(Reg, u8)>, offset: i64) -> Mem {
        if let Some(displacement) = displacement(offset) {
            return Mem { base, index, displacement };
        }
        self.code().constant(RCX, offset as u64);
        self.code().lea(TEMP_1, Mem::at(base, 0).indexed(RCX, 1));
        Mem { base: TEMP_1, index, displacement: 0 }
    }

    /// The memory operand's offset in its segment. It may be made of either temporary.
    pub fn offset(&mut self, decoded: &Decoded) -> Mem {
        let address = decoded.address;
        let index = address.index.map(|index| (self.in_register(index, TEMP_2), address.scale));
        let offset = address.displacement as i64;
        let offset = if address.size == 4 { (offset as i32).into() } else { offset };
        let sum = if let Some(base) = address.base {
            let base = self.in_register(base, TEMP_1);
            self.displaced(base, index, offset)
        } else if address.rip_relative {
            self.code().mov(TEMP_1, slot!(page));
            self.displaced(TEMP_1, None, offset + self.next_offset(decoded))
        } else {
            self.code().constant(TEMP_1, offset as u64);
            Mem { base: TEMP_1, index, displacement: 0 }
        };
        if address.size == 8 {
            return sum;
        }
        self.code().lea_sized(Width::W32, TEMP_1, sum);
        Mem::at(TEMP_1, 0)
    }

    /// The memory operand's linear address, as a register other than `TEMP_2` and a displacement.
    pub fn linear(&mut self, decoded: &Decoded) -> Mem {
        let mut address = self.offset(decoded);
        if address.index.is_some() {
            self.code().lea(TEMP_1, address);
            address = Mem::at(TEMP_1, 0);
        }
        let base = match usize::from(decoded.address.segment) {
            FS => slot!(fs_base),
            GS => slot!(gs_base),
            _ => return address,
        };
        self.code().mov(RCX, base);
        self.code().lea(TEMP_1, address.indexed(RCX, 1));
        Mem::at(TEMP_1, 0)
    }

    /// Looks `linear` up in the TLB, and returns the host's operand for it, which holds `TEMP_2`.
    /// On a miss the interpreter runs `decoded`, so nothing may have been changed yet.
    pub fn look_up(&mut self, decoded: &Decoded, linear: Mem, usage: Use) -> Mem {
        let site = self.slow_site(decoded);
        if usage.alignment > 1 {
            // Rotate the bits that must be zero to the top of the low byte.
            self.code().lea_sized(Width::W32, RCX, linear);
            self.code().rorx(RCX, RCX, 56 + usage.alignment.trailing_zeros() as u8);
            self.code().zero_extend_8(RCX, RCX);
            self.exit_unless_zero(site);
        }
        let tags = match usage.access {
            Access::Write => offset_of!(Bank, write_tag),
            _ => offset_of!(Bank, read_tag),
        };
        self.check_tag(tags, linear, usage.size, site);
        let offsets = table(self.bank(), offset_of!(Bank, host_offset));
        self.code().mov(TEMP_2, offsets.indexed(TEMP_2, 8));
        linear.indexed(TEMP_2, 1)
    }

    /// Leaves by `site` unless the page after the code's own is the one that `expected` names.
    pub fn check_next_page(&mut self, expected: Key, site: u32) {
        // A page that is merely missing from the TLB has not changed.
        let unmapped = self.site(super::Action::InterpretLast);
        self.load_page_address(TEMP_1, PAGE_SIZE as i64);
        self.check_tag(offset_of!(Bank, execute_tag), Mem::at(TEMP_1, 0), 1, unmapped);
        let offsets = table(self.bank(), offset_of!(Bank, key_offset));
        let code = self.code();
        code.mov(TEMP_2, offsets.indexed(TEMP_2, 8));
        code.lea(TEMP_1, Mem::at(TEMP_1, 0).indexed(TEMP_2, 1));
        code.constant(RCX, expected.0.wrapping_neg());
        code.lea(RCX, Mem::at(RCX, 0).indexed(TEMP_1, 1));
        let differs = code.jump_unless_rcx_zero();
        self.exit_by(differs, site);
    }

    /// The test that `Tlb::data` makes. On a hit, the slot's number is in `TEMP_2`.
    fn check_tag(&mut self, tags: usize, linear: Mem, size: u8, site: u32) {
        let tags = table(self.bank(), tags);
        let code = self.code();
        code.lea_sized(Width::W32, RCX, linear.plus(i32::from(size) - 1));
        code.shrx(RCX, RCX, FRAME);
        code.zero_extend_16(TEMP_2, RCX);
        code.mov(RCX, tags.indexed(TEMP_2, 8));
        code.lea(RCX, linear.indexed(RCX, 1));
        code.shrx(RCX, RCX, FRAME);
        self.exit_unless_zero(site);
    }

    /// Leaves by `site` unless RCX, whose top bit must be clear, is zero.
    ///
    /// JRCXZ could test that directly, but would be taken on every hit, and a large program has
    /// more memory accesses than the host has room to predict. So zero is first made the odd case.
    fn exit_unless_zero(&mut self, site: u32) {
        self.code().lea(RCX, Mem::at(RCX, -1));
        self.code().shrx(RCX, RCX, COUNTS);
        let miss = self.code().jump_if_rcx_zero();
        self.exit_by(miss, site);
    }
}
