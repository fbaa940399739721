//! The LBR stack: its records, and moving it to and from memory.

use core::arch::asm;

use crate::pmu::{Pmu, XSTATE_LBR};
use crate::x86::{self, msr};

pub const MAX_DEPTH: usize = 32;

/// LBR_CTL: enabled, in ring 3, for every kind of near branch.
pub const CTL_USER_BRANCHES: u64 = 0x3F_0005;
/// LBR_CTL: enabled, in ring 3, as a call stack.
pub const CTL_USER_CALL_STACK: u64 = 0x38_000D;

/// The branch types of LBR_x_INFO.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Conditional,
    IndirectJump,
    Jump,
    IndirectCall,
    Call,
    Return,
    Other,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Conditional => "conditional",
            Self::IndirectJump => "indirect jump",
            Self::Jump => "jump",
            Self::IndirectCall => "indirect call",
            Self::Call => "call",
            Self::Return => "return",
            Self::Other => "other",
        }
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Record {
    pub from: u64,
    pub to: u64,
    pub info: u64,
}

impl Record {
    pub const EMPTY: Self = Self { from: 0, to: 0, info: 0 };

    pub fn kind(&self) -> Kind {
        match self.info >> 56 & 0xF {
            0 => Kind::Conditional,
            1 => Kind::IndirectJump,
            2 => Kind::Jump,
            3 => Kind::IndirectCall,
            4 => Kind::Call,
            5 => Kind::Return,
            _ => Kind::Other,
        }
    }
}

/// A compacted XSAVE area that holds the LBR component alone.
#[repr(C, align(64))]
pub struct Area {
    /// The PMI handler's note of where the sample fell. XSAVES leaves the x87 bytes to us.
    pub rip: u64,
    legacy: [u64; 63],
    header: [u64; 8],
    ctl: u64,
    depth: u64,
    last_event: Record,
    pub entries: [Record; MAX_DEPTH],
}

impl Area {
    pub const fn new() -> Self {
        Self {
            rip: 0,
            legacy: [0; _],
            header: [0; _],
            ctl: 0,
            depth: 0,
            last_event: Record::EMPTY,
            entries: [Record::EMPTY; _],
        }
    }

    /// The records in use, newest first.
    pub fn records(&self) -> &[Record] {
        let used = self.entries.iter().take_while(|record| record.from != 0).count();
        &self.entries[..used]
    }

    /// Saves the stack by XSAVES where the PMU allows, and otherwise through its MSRs.
    pub fn save(&mut self, pmu: &Pmu) {
        if pmu.lbr_xsave {
            // SAFETY: the area is aligned, and large enough for the one component requested.
            unsafe { asm!("xsaves64 [{}]", in(reg) self, in("eax") XSTATE_LBR, in("edx") 0) };
            return;
        }
        self.ctl = x86::rdmsr(msr::LBR_CTL);
        for (n, record) in (0..).zip(&mut self.entries[..pmu.lbr_depth]) {
            record.from = x86::rdmsr(msr::LBR_0_FROM_IP + n);
            record.to = x86::rdmsr(msr::LBR_0_TO_IP + n);
            record.info = x86::rdmsr(msr::LBR_0_INFO + n);
        }
    }

    /// Loads what [`Self::save`] stored.
    pub fn restore(&self, pmu: &Pmu) {
        if pmu.lbr_xsave {
            // SAFETY: only reads the area, and loads no register that compiled code uses.
            unsafe { asm!("xrstors64 [{}]", in(reg) self, in("eax") XSTATE_LBR, in("edx") 0) };
            return;
        }
        for (n, record) in (0..).zip(&self.entries[..pmu.lbr_depth]) {
            x86::wrmsr(msr::LBR_0_FROM_IP + n, record.from);
            x86::wrmsr(msr::LBR_0_TO_IP + n, record.to);
            x86::wrmsr(msr::LBR_0_INFO + n, record.info);
        }
        x86::wrmsr(msr::LBR_CTL, self.ctl);
    }
}

/// Prepares this processor's LBRs: full depth, empty, and known to XSAVES if they can be.
pub fn reset(pmu: &Pmu) {
    assert!(pmu.lbr_depth <= MAX_DEPTH, "the LBR stack is deeper than {MAX_DEPTH}");
    if pmu.lbr_xsave {
        x86::wrmsr(msr::XSS, XSTATE_LBR.into());
    }
    x86::wrmsr(msr::LBR_DEPTH, pmu.lbr_depth as u64);
}
