//! What translated code keeps where: the host's registers, and the frame that RSP points at.

use std::mem::offset_of;

use vpmu::BranchKind;

use super::assembler::{Mem, Reg, Rm};
use crate::CpuState;
use crate::bits::rflags::{AC, DF, FIXED, IF, OF, STATUS};
use crate::bits::seg::{FS, GS};
use crate::code::Key;
use crate::interpret::alu::when;
use crate::memory::tlb::{BANKS, Bank, Tables};
use crate::memory::{PAGE_MASK, PAGE_SHIFT};

/// Scratch registers. RCX is one because JRCXZ tests it.
pub(super) const RCX: Reg = Reg(1);
pub(super) const TEMP_1: Reg = Reg(14);
pub(super) const TEMP_2: Reg = Reg(15);
/// Holds the [`Counts`]. Its low bits are 63, so a shift by it leaves only the top bit.
pub(super) const COUNTS: Reg = Reg(13);
/// RSP points at the frame. Its low bits are 12, so a shift by it gives a page number.
pub(super) const FRAME: Reg = Reg(4);

/// The guest registers that instructions use by implication stay in place, apart from these two.
pub(super) const GUEST_RCX: Reg = Reg(9);
pub(super) const GUEST_RSP: Reg = Reg(10);

/// Where a guest register lives. `runtime.rs` loads and stores the same ones.
pub(super) fn home(guest: u8) -> Rm {
    match guest {
        1 => GUEST_RCX.into(),
        4 => GUEST_RSP.into(),
        13 => Reg(11).into(),
        0 | 2 | 3 | 5..=8 | 12 => Reg(guest).into(),
        _ => register_slot(guest).into(),
    }
}

/// A guest register's place in the frame, which is free if it lives in a host register.
pub(super) fn register_slot(guest: u8) -> Mem {
    field(offset_of!(Frame, gpr) + 8 * usize::from(guest))
}

/// Signal handlers run on this stack if they interrupt translated code.
const STACK_SIZE: usize = 128 * 1024;
/// The offset in the frame at which RSP points.
pub(super) const ANCHOR: usize = STACK_SIZE + PAGE_SHIFT as usize;

pub(super) const JUMP_CACHE_BITS: u32 = 13;

/// An indirect branch's target is cached by this many of the top bits of its offset in its page.
pub(super) const TARGET_BITS: u32 = 10;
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
#[repr(C, align(64))]
pub(crate) struct Frame {
    stack: [u8; STACK_SIZE + 16],
    pub(super) gpr: [u64; 16],
    /// The linear address of the page that the running code is in.
    pub(super) page: u64,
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
    /// Nonzero if the guest's vector registers are in the host's, and it may use SSE, or AVX.
    pub(super) sse: u64,
    pub(super) avx: u64,
    pub(super) host_rsp: u64,
    pub(super) fpu: u64,
    /// For each guest register with an open window, what the TLB gave for it.
    pub(super) windows: [u64; 16],
    /// The way out, in `runtime.rs`.
    pub(super) leave: u64,
    pub(super) banks: [BankFrame; BANKS.len()],
    /// Nonzero while no code has been unmapped or dropped since the shortcuts were.
    shortcuts_hold: u64,
    pub(super) jump_cache: JumpCache,
    /// The taken branches of this session, from index 1, and the targets of those marked far.
    pub(super) log: [LoggedBranch; LOG_SIZE],
    pub(super) log_targets: [u64; LOG_SIZE],
}

/// What there is one of for each bank of the TLB.
#[repr(C)]
pub(super) struct BankFrame {
    /// The routines of `runtime.rs` that go on at a guest address.
    pub dispatch: u64,

    pub ret: u64,
    /// A ring of the latest calls: their guest return addresses, inverted, and the host code that
    /// goes on from each. `top` is the next entry's offset in bytes, and wraps as a byte does.
    pub top: u64,
    pub guest_returns: [u64; 32],
    pub host_returns: [u64; 32],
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

    pub fn insert(&mut self, target: JumpTarget) {
        let set = self.set(target.key);
        if !set.contains(&target) {
            *set = [target, set[0]];
        }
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

/// Names a field of the frame.
macro_rules! slot {
    ($name:ident) => {
        $crate::translate::frame::field(std::mem::offset_of!($crate::translate::Frame, $name))
    };
}
pub(super) use slot;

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
        self.shortcuts_hold = 0;
    }

    pub(super) fn load(&mut self, state: &CpuState) {
        if std::mem::replace(&mut self.shortcuts_hold, 1) == 0 {
            for bank in &mut self.banks {
                bank.host_returns.fill(bank.any_target);
                if std::mem::take(&mut bank.has_targets) != 0 {
                    bank.host_targets.fill(bank.any_target);
                }
            }
        }
        self.gpr = state.gpr;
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
        let status = self.status_flags >> 8 & 0xFF & STATUS | when(self.status_flags & 1 != 0, OF);
        state.rflags = status
            | self.interrupt_flag
            | self.direction_flag
            | self.access_flag
            | self.other_flags;
        state.segments[GS].base = self.gs_base;
        state.kernel_gs_base = self.kernel_gs_base;
    }
}

/// Several counters in one register, so that one LEA updates them all at the end of a block.
///
/// Bits 7:0 are the constant 63, bits 23:8 count taken branches and so index the log, bits 39:24
/// count conditional branches not taken, and bits 63:40 count instructions down. The top bit
/// clears when the budget may not cover another block.
#[derive(Clone, Copy)]
pub(super) struct Counts(pub u64);

impl Counts {
    pub const TAKEN_SHIFT: u8 = 8;
    const NOT_TAKEN_SHIFT: u32 = 24;
    const INSTRUCTIONS_SHIFT: u32 = 40;

    /// Counts that allow another block to start until more than `spare` instructions have run.
    pub fn start(spare: u64) -> Self {
        Self(1 << 63 | spare << Self::INSTRUCTIONS_SHIFT | 63)
    }

    /// What to add at the end of a block.
    pub fn step(instructions: u8, not_taken: u8, taken: bool) -> u64 {
        (u64::from(not_taken) << Self::NOT_TAKEN_SHIFT | u64::from(taken) << Self::TAKEN_SHIFT)
            .wrapping_sub(u64::from(instructions) << Self::INSTRUCTIONS_SHIFT)
    }

    pub fn has_budget(self) -> bool {
        self.0 >> 63 != 0
    }

    pub fn instructions_since(self, start: Self) -> u64 {
        (start.0 >> Self::INSTRUCTIONS_SHIFT) - (self.0 >> Self::INSTRUCTIONS_SHIFT)
    }

    pub fn taken(self) -> usize {
        usize::from((self.0 >> Self::TAKEN_SHIFT) as u16)
    }

    pub fn not_taken(self) -> u64 {
        u64::from((self.0 >> Self::NOT_TAKEN_SHIFT) as u16)
    }
}

/// A taken branch: the sum of its page's address and a constant that describes it.
///
/// The constant has the branch's offset in its low bits. From the top it has three bits of kind, a
/// bit that marks a target in the same page, and the target's offset. That counts from the
/// branch's own page, or else from the address in `Frame::log_targets`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct LoggedBranch(u64);

impl LoggedBranch {
    const ADDRESS_BITS: u32 = 48;
    const KIND_SHIFT: u32 = 13;
    const NEAR: u64 = 1 << 12;
    const KINDS: [BranchKind; 6] = [
        BranchKind::Conditional,
        BranchKind::IndirectJump,
        BranchKind::RelativeJump,
        BranchKind::IndirectCall,
        BranchKind::RelativeCall,
        BranchKind::Return,
    ];

    /// The constant for a branch at `from`. With no `kind`, it is counted but never recorded.
    pub fn constant(kind: Option<BranchKind>, from: usize, near: bool, to: usize) -> u64 {
        let kind = kind.map_or(Self::KINDS.len() as u64, |kind| kind as u64);
        let description = kind << Self::KIND_SHIFT | when(near, Self::NEAR) | to as u64;
        description << Self::ADDRESS_BITS | from as u64
    }

    /// The addition gives back what the sign bits of a kernel address borrowed.
    fn description(self) -> u64 {
        self.0.wrapping_add(1 << (Self::ADDRESS_BITS - 1)) >> Self::ADDRESS_BITS
    }

    pub fn kind(self) -> Option<BranchKind> {
        Self::KINDS.get((self.description() >> Self::KIND_SHIFT) as usize).copied()
    }

    pub fn is_conditional(self) -> bool {
        self.description() >> Self::KIND_SHIFT == BranchKind::Conditional as u64
    }

    pub fn from(self) -> u64 {
        self.0.wrapping_sub(self.description() << Self::ADDRESS_BITS)
    }

    pub fn to(self, logged_target: u64) -> u64 {
        let near = self.description() & Self::NEAR != 0;
        (if near { self.from() & !PAGE_MASK } else { logged_target })
            | self.description() & PAGE_MASK
    }
}
