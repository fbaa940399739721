//! What translated code keeps where: the host's registers, and the frame that RSP points at.

use std::mem::offset_of;

use super::assembler::{LINK_SIZE, Mem, Reg, Rm};
use super::log::Logged;
use crate::CpuState;
use crate::bits::rflags::{AC, DF, FIXED, IF, OF, STATUS};
use crate::bits::seg::{FS, GS};
use crate::code::Key;
use crate::interpret::alu::when;
use crate::memory::tlb::{BANKS, Bank, Tables};
use crate::memory::{PAGE_SHIFT, Privilege};

/// Names a field of the frame.
macro_rules! slot {
    ($name:ident) => {
        $crate::translate::frame::field(std::mem::offset_of!($crate::translate::Frame, $name))
    };
}
pub(super) use slot;

/// Scratch registers. RCX is one because JRCXZ tests it.
pub(super) const RCX: Reg = Reg(1);
pub(super) const TEMP_1: Reg = Reg(14);
pub(super) const TEMP_2: Reg = Reg(15);
/// Holds the [`Counts`](super::log::Counts).
pub(super) const COUNTS: Reg = Reg(13);
/// RSP points at the frame. Its low bits are 12, so a shift by it gives a page number.
pub(super) const FRAME: Reg = Reg(4);

/// The guest registers that instructions use by implication stay in place, apart from RCX and RSP.
pub(super) const GUEST_RCX: Reg = Reg(9);
pub(super) const GUEST_RSP: Reg = Reg(10);
const GUEST_R13: Reg = Reg(11);

/// Where a guest register lives. `runtime.rs` loads and stores the same ones.
pub(super) fn home(guest: u8) -> Rm {
    match guest {
        1 => GUEST_RCX.into(),
        4 => GUEST_RSP.into(),
        13 => GUEST_R13.into(),
        0 | 2 | 3 | 5..=8 | 12 => Reg(guest).into(),
        9..=11 => slot!(spilled).plus(8 * (i32::from(guest) - 9)).into(),
        _ => slot!(spilled).plus(8 * (i32::from(guest) - 11)).into(),
    }
}

/// The guest register that lives in `host`, if any does.
pub(super) fn guest_in(host: Reg) -> Option<u8> {
    match host {
        GUEST_RCX => Some(1),
        GUEST_RSP => Some(4),
        GUEST_R13 => Some(13),
        RCX | FRAME | COUNTS | TEMP_1 | TEMP_2 => None,
        Reg(same) => Some(same),
    }
}

/// The guest registers that live in the frame.
const SPILLED: [usize; 5] = [9, 10, 11, 14, 15];

/// A guest register's place in the frame, which is free while translated code runs.
pub(super) fn register_slot(guest: u8) -> Mem {
    field(offset_of!(Frame, gpr) + 8 * usize::from(guest))
}

/// Signal handlers run on this stack if they interrupt translated code.
const STACK_SIZE: usize = 128 * 1024;
/// The offset in the frame at which RSP points.
pub(super) const ANCHOR: usize = STACK_SIZE + PAGE_SHIFT as usize;

/// The bytes below RSP that a signal leaves alone, less the four that would be misaligned.
const RED_ZONE: usize = 124;

/// A link that has not been made: a CALL through `Frame::leave`, with a prefix to fill the space.
pub(super) const UNLINKED: [u8; LINK_SIZE as usize] =
    [0x40, 0xFF, 0x54, 0x24, slot!(leave).displacement as u8];

pub(super) const JUMP_CACHE_BITS: u32 = 13;

/// An indirect branch's target is cached by this many of the top bits of its offset in its page.
pub(super) const TARGET_BITS: u32 = 10;
/// A call is remembered by this many bits of the address that its return address is pushed to.
const RETURN_BITS: u32 = u8::BITS;
/// Any value of the log's 16-bit index is in bounds.
const LOG_SIZE: usize = 1 << 16;

/// A translation's key and its host address.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub(super) struct JumpTarget {
    pub key: u64,
    pub code: u64,
}

/// All that translated code touches besides the TLB and guest RAM. It starts out as zeros.
///
/// What it uses most lies on either side of RSP, where a displacement of one byte reaches.
#[repr(C, align(64))]
pub(crate) struct Frame {
    stack: [u8; ANCHOR - RED_ZONE],
    pub(super) spilled: [u64; SPILLED.len()],
    /// The linear address of the page that the running code is in.
    pub(super) page: u64,
    /// The routines of `runtime.rs`: the way out, and for each bank of the TLB, those that look up
    /// the target of an indirect branch or of a return.
    pub(super) leave: u64,
    pub(super) dispatch: [u64; BANKS.len()],
    pub(super) ret: [u64; BANKS.len()],
    /// RSP points near the end of this.
    pushed: [u64; 3],
    /// For each guest register with an open window, the host's address of its start.
    pub(super) windows: [u64; 16],
    pub(super) gpr: [u64; 16],
    /// What `TEMP_1` held on the way out: a branch's target, or an address that missed the TLB.
    pub(super) target: u64,
    pub(super) counts: u64,
    /// As LAHF and SETO AL leave AX.
    pub(super) status_flags: u64,
    /// The flags that translated code sets, each in a word of its own, and all the others.
    pub(super) interrupt_flag: u64,
    pub(super) direction_flag: u64,
    pub(super) access_flag: u64,
    pub(super) other_flags: u64,
    pub(super) fs_base: u64,
    pub(super) gs_base: u64,
    pub(super) kernel_gs_base: u64,
    /// Nonzero if no interrupt is waiting, so that STI need not end the slice.
    pub(super) quiet: u64,
    /// Nonzero if the guest's vector registers are in the host's, and it may use SSE, AVX or AVX-512.
    pub(super) sse: u64,
    pub(super) avx: u64,
    pub(super) avx512: u64,
    /// Nonzero if any of ZMM0 to ZMM15 has an upper half to load. Loading one slows some hosts.
    pub(super) has_upper_halves: u64,
    pub(super) host_rsp: u64,
    pub(super) fpu: u64,
    pub(super) avx512_state: u64,
    /// For the kernel and for ring 3: nonzero while no code has been unmapped or dropped since
    /// its shortcuts were.
    shortcuts_hold: [u64; 2],
    pub(super) banks: [BankFrame; BANKS.len()],
    pub(super) jump_cache: JumpCache,
    /// The ends of this session's blocks, from index 1, and the targets of those marked far.
    pub(super) log: [Logged; LOG_SIZE],
    pub(super) log_targets: [u64; LOG_SIZE],
}

const _: () = assert!(slot!(windows).displacement == 4, "pushes must land in `pushed`");

/// What there is one of for each bank of the TLB.
#[repr(C)]
pub(super) struct BankFrame {
    /// The latest calls: their guest return addresses, inverted, and the host code that goes on
    /// from each.
    pub guest_returns: [u64; 1 << RETURN_BITS],
    pub host_returns: [u64; 1 << RETURN_BITS],
    /// The same for the latest targets of indirect branches, by some bits of their addresses.
    pub guest_targets: [u64; 1 << TARGET_BITS],
    pub host_targets: [u64; 1 << TARGET_BITS],
    /// Nonzero if a target has been added since they were last dropped.
    pub has_targets: u64,
    /// Host code that is right for any guest address, and so stands for an empty entry.
    pub any_target: u64,
}

/// Finds a translation by key without leaving translated code. Each set has two ways.
#[repr(C, align(64))]
pub(super) struct JumpCache([[JumpTarget; 2]; 1 << JUMP_CACHE_BITS]);

impl JumpCache {
    fn set(&mut self, key: u64) -> &mut [JumpTarget; 2] {
        &mut self.0[Key(key).hash(JUMP_CACHE_BITS)]
    }

    pub fn get(&mut self, key: u64) -> Option<u64> {
        self.set(key).iter().find(|way| way.key == key).map(|way| way.code)
    }

    pub fn insert(&mut self, target: JumpTarget) {
        let set = self.set(target.key);
        if !set.contains(&target) {
            *set = [target, set[0]];
        }
    }

    pub fn clear(&mut self) {
        self.0.fill(Default::default());
    }

    pub fn remove(&mut self, key: u64) {
        for way in self.set(key).iter_mut().filter(|way| way.key == key) {
            *way = JumpTarget::default();
        }
    }
}

/// The field of the frame at `offset`, as translated code addresses it.
pub(super) const fn field(offset: usize) -> Mem {
    Mem::at(FRAME, (offset_of!(Tables, frame) + offset) as i32 - ANCHOR as i32)
}

/// The start of the array at `offset` in a bank of the TLB.
pub(super) const fn table(bank: usize, offset: usize) -> Mem {
    field(offset_of!(Tables, banks) - offset_of!(Tables, frame) + bank * size_of::<Bank>() + offset)
}

/// Names a field of a bank's part of the frame.
macro_rules! bank_slot {
    ($bank:expr, $name:ident) => {{
        use $crate::translate::frame::{BankFrame, slot};
        slot!(banks)
            .plus(($bank * size_of::<BankFrame>() + std::mem::offset_of!(BankFrame, $name)) as i32)
    }};
}
pub(super) use bank_slot;

impl Frame {
    /// Forgets the returns and targets, which go by linear address, before code next runs.
    #[inline]
    pub(crate) fn drop_shortcuts(&mut self) {
        self.shortcuts_hold = [0; 2];
    }

    pub(super) fn load(&mut self, state: &CpuState) {
        let in_user = state.cpl() == 3;
        if std::mem::replace(&mut self.shortcuts_hold[usize::from(in_user)], 1) == 0 {
            let banks = self.banks.iter_mut().zip(BANKS);
            for (bank, _) in banks.filter(|&(_, by)| (by == Privilege::User) == in_user) {
                bank.host_returns.fill(bank.any_target);
                if std::mem::take(&mut bank.has_targets) != 0 {
                    bank.host_targets.fill(bank.any_target);
                }
            }
        }
        if self.avx512 != 0 {
            let halves = &state.avx512.0[crate::fpu::zmm_offset(0)..crate::fpu::zmm_offset(16)];
            self.has_upper_halves = halves.iter().fold(0, |all, byte| all | byte).into();
        }
        self.gpr = state.gpr;
        self.spilled.iter_mut().zip(SPILLED).for_each(|(value, guest)| *value = state.gpr[guest]);
        self.status_flags = (state.rflags & 0xFF) << 8 | u64::from(state.flag(OF));
        self.interrupt_flag = state.rflags & IF;
        self.direction_flag = state.rflags & DF;
        self.access_flag = state.rflags & AC;
        self.other_flags = state.rflags & !(STATUS | IF | DF | AC) | FIXED;
        self.fs_base = state.segments[FS].base;
        self.gs_base = state.segments[GS].base;
        self.kernel_gs_base = state.kernel_gs_base;
    }

    /// Gives back all that translated code can change, except RIP.
    pub(super) fn store(&self, state: &mut CpuState) {
        state.gpr = self.gpr;
        SPILLED.into_iter().zip(self.spilled).for_each(|(guest, value)| state.gpr[guest] = value);
        let status = self.status_flags >> 8 & 0xFF & STATUS | when(self.status_flags & 1 != 0, OF);
        state.rflags = status
            | self.interrupt_flag
            | self.direction_flag
            | self.access_flag
            | self.other_flags;
        state.segments[GS].base = self.gs_base;
        state.kernel_gs_base = self.kernel_gs_base;
    }

    /// What `TEMP_1`, or the host register of a guest's, held on the way out.
    pub(super) fn host_register(&self, register: Reg) -> u64 {
        guest_in(register).map_or(self.target, |guest| self.gpr[usize::from(guest)])
    }
}
