//! A taken branch, as an executor reports it.

/// A privilege level, as the PMU's filters tell them apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ring {
    /// CPL 0.
    Kernel,
    /// CPL 1 to 3.
    User,
}

impl Ring {
    /// The ring of a current privilege level.
    #[inline]
    pub const fn from_cpl(cpl: u8) -> Self {
        if cpl == 0 { Self::Kernel } else { Self::User }
    }
}

/// The type of a branch. The discriminant is the type field of IA32_LBR_x_INFO.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum BranchKind {
    /// A taken Jcc, JrCXZ or LOOPcc.
    Conditional = 0,
    /// A near indirect JMP.
    IndirectJump = 1,
    /// A near relative JMP.
    RelativeJump = 2,
    /// A near indirect CALL.
    IndirectCall = 3,
    /// A near relative CALL, unless it calls the very next instruction.
    RelativeCall = 4,
    /// A near RET.
    Return = 5,
    /// A far transfer, a system call or return, IRET, an interrupt, or an exception other than #DB.
    Other = 8,
}

impl BranchKind {
    /// The bit of IA32_LBR_CTL that enables this type. The order differs from the type field's.
    #[inline]
    pub(crate) const fn filter_bit(self) -> u64 {
        1 << match self {
            Self::Conditional => 16,
            Self::RelativeJump => 17,
            Self::IndirectJump => 18,
            Self::RelativeCall => 19,
            Self::IndirectCall => 20,
            Self::Return => 21,
            Self::Other => 22,
        }
    }
}

/// A taken branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Branch {
    /// The linear address of the branching or faulting instruction; for an interrupt, of the next.
    pub from: u64,
    /// The linear address of the target.
    pub to: u64,
    /// The type.
    pub kind: BranchKind,
    /// The ring before the branch.
    pub from_ring: Ring,
    /// The ring after the branch.
    pub to_ring: Ring,
}
