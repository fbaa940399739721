//! Translates guest addresses: their arithmetic, and the inline TLB look-up.
//!
//! The guest's flags stay in the host's throughout, so that they are right at any fault. All the
//! tests here are therefore made with LEA, the BMI2 shifts and JRCXZ.

use std::mem::offset_of;

use super::assembler::{Mem, Reg, Rm, Width};
use super::builder::{Builder, When};
use super::frame::{FRAME, RCX, TEMP_1, TEMP_2, guest_in, home, slot, table};
use super::runtime::Tests;
use super::site::{Action, Miss, Site};
use super::window::Effect;
use crate::bits::seg::{FS, GS};
use crate::decode::Decoded;
use crate::memory::tlb::Bank;
use crate::memory::{Access, PAGE_SIZE};

/// A memory access that an instruction makes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Use {
    pub access: Access,
    pub size: u16,
    /// A power of two. The interpreter takes any access that is not aligned to it.
    pub alignment: u8,
}

impl Use {
    pub fn new(access: Access, size: u8) -> Self {
        Self { access, size: size.into(), alignment: 1 }
    }
}

/// `value` as a displacement, if it leaves room to move by a page either way.
fn displacement(value: i64) -> Option<i32> {
    i32::try_from(value)
        .ok()
        .filter(|value| value.unsigned_abs() < (1 << 31) - 2 * PAGE_SIZE as u32)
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
    pub fn displaced(&mut self, base: Reg, index: Option<(Reg, u8)>, offset: i64) -> Mem {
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

    /// As [`look_up`](Self::look_up), for the instruction's memory operand. `TEMP_1` is the spare.
    pub fn operand(&mut self, decoded: &Decoded, usage: Use) -> Mem {
        let (address, linear) = (decoded.address, self.linear(decoded));
        // Only then is `linear` made of the guest's base register, or a copy, and nothing else.
        let is_plain = address.index.is_none()
            && address.size == 8
            && usize::from(address.segment) < FS
            && displacement(address.displacement as i64).is_some();
        self.look_up_from(decoded, address.base.filter(|_| is_plain), linear, usage, TEMP_1)
    }

    /// Looks `linear` up in the TLB, and returns the host's operand for it. That holds `TEMP_2`, and
    /// may hold `spare`, which is `TEMP_1` or, if that must survive, RCX.
    /// On a miss the instruction starts again or is interpreted, so it must have changed nothing.
    pub fn look_up(&mut self, decoded: &Decoded, linear: Mem, usage: Use, spare: Reg) -> Mem {
        self.look_up_from(decoded, guest_in(linear.base), linear, usage, spare)
    }

    /// The same place as `host`, which a look-up gave, by `TEMP_2` alone.
    pub fn without_spare(&mut self, host: Mem) -> Mem {
        if host.index.is_none() {
            return host;
        }
        self.code().lea(TEMP_2, host);
        Mem::at(TEMP_2, 0)
    }

    /// `base` is the guest register whose value the base of `linear` has, if any.
    fn look_up_from(
        &mut self,
        decoded: &Decoded,
        base: Option<u8>,
        linear: Mem,
        usage: Use,
        spare: Reg,
    ) -> Mem {
        let action = self.slow_action(decoded);
        if usage.alignment > 1 {
            // Rotate the bits that must be zero to the top of the low byte.
            self.code().lea_sized(Width::W32, RCX, linear);
            self.code().rorx(RCX, RCX, 56 + usage.alignment.trailing_zeros() as u8);
            self.code().zero_extend_8(RCX, RCX);
            if self.store.tests == Tests::One {
                self.code().lea_sized(Width::W32, RCX, Mem::at(RCX, 1));
            }
            self.leave_unless_passed(action);
        }
        let just_opened = self.just_opened.take();
        let place = base.and_then(|base| self.windows.place(base, linear.displacement, usage));
        match place.and(base) {
            held @ Some(_) if held == just_opened => {}
            Some(register) => self.code().mov(TEMP_2, window_slot(register)),
            None => return self.check(action, linear, usage, spare),
        }
        Mem::at(TEMP_2, place.unwrap_or(0))
    }

    /// Opens a window, if the instruction that has the first of `effects` should, and says whose.
    pub fn open_window(&mut self, effects: &[Effect]) -> Option<u8> {
        let (register, window) = self.windows.open(effects)?;
        let start = Mem::at(self.in_register(register, TEMP_1), window.range.start as i32);
        let usage = Use { access: window.access, size: window.size() as u16, alignment: 1 };
        let host = self.check(Action::Narrow, start, usage, TEMP_1);
        self.without_spare(host);
        self.code().store(window_slot(register), TEMP_2);
        Some(register)
    }

    /// A look-up as in `Tlb::data`, which gives the host's address as `TEMP_2` plus `spare`. Here the
    /// first byte chooses the slot and the last is tested. `action` is taken on a miss that filling
    /// the TLB does not cure.
    fn check(&mut self, action: Action, mut linear: Mem, usage: Use, spare: Reg) -> Mem {
        let tags = match usage.access {
            Access::Write => offset_of!(Bank, write_tag),
            _ => offset_of!(Bank, read_tag),
        };
        let (tags, bases) =
            (table(self.bank(), tags), table(self.bank(), offset_of!(Bank, host_base)));
        let last = u8::try_from(usage.size - 1).expect("no access or window is wider");
        // With its tag, an address that hits lies in page 1.
        let to_pass = self.store.tests.less(1) * PAGE_SIZE as i32;
        let code = self.code();
        if linear.displacement != 0 && spare == TEMP_1 {
            code.lea(TEMP_1, linear);
            linear = Mem::at(TEMP_1, 0);
        }
        if linear.displacement == 0 {
            code.shrx(RCX, linear.base, FRAME);
        } else {
            code.lea_sized(Width::W32, RCX, linear);
            code.shrx(RCX, RCX, FRAME);
        }
        code.zero_extend_16(TEMP_2, RCX);
        code.mov(RCX, tags.indexed(TEMP_2, 8));
        code.lea(RCX, linear.indexed(RCX, 1).plus(i32::from(last) + to_pass));
        code.shrx(RCX, RCX, FRAME);
        let Mem { base, displacement, .. } = linear;
        self.leave_unless_passed(action).missed =
            Some(Miss { base, displacement, last, access: usage.access });
        let code = self.code();
        code.mov(TEMP_2, bases.indexed(TEMP_2, 8));
        if displacement == 0 {
            code.zero_extend_16(spare, base);
        } else {
            code.lea_sized(Width::W32, spare, linear);
            code.zero_extend_16(spare, spare);
        }
        Mem::at(TEMP_2, 0).indexed(spare, 1)
    }

    /// Leaves unless RCX, whose top byte must be clear, passes.
    ///
    /// JRCXZ could test that directly, but would be taken on every hit, and a large program has
    /// more memory accesses than the host has room to predict. So zero is first made the odd case.
    fn leave_unless_passed(&mut self, action: Action) -> &mut Site {
        if self.store.tests == Tests::One {
            return self.leave_when(When::Failed, action);
        }
        self.code().lea(RCX, Mem::at(RCX, -1));
        self.code().rorx(RCX, RCX, 56);
        self.code().zero_extend_8(RCX, RCX);
        self.leave_when(When::Zero, action)
    }
}

fn window_slot(register: u8) -> Mem {
    slot!(windows).plus(8 * i32::from(register))
}
