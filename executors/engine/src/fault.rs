//! The ways in which an instruction can fail to retire.

use crate::Exception;

/// A part of the architecture that the engine does not model. The guest cannot go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unsupported {
    /// A task gate, a jump to a TSS, or IRET with NT set.
    #[error("a hardware task switch")]
    TaskSwitch,
    /// A far jump or call through a call gate.
    #[error("a call gate")]
    CallGate,
    /// IRET with VM set.
    #[error("virtual-8086 mode")]
    Virtual8086,
    /// The host refused to map a memfd as executable.
    #[error("executable memory, which this host refused (check its SELinux or seccomp policy)")]
    NoExecutableMemory,
}

/// Why an instruction did not retire. RIP goes back to it in every case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    Exception(Exception),
    /// The engine has no such instruction: the guest gets #UD and the user a report.
    UnknownInstruction,
    /// A repeated string instruction made progress and has more to do.
    Unfinished,
    Unsupported(Unsupported),
}

impl Fault {
    pub const DE: Self = Self::vector(Exception::DE);
    pub const UD: Self = Self::vector(Exception::UD);
    pub const GP: Self = Self::with_code(Exception::GP, 0);

    /// An exception with no error code.
    pub const fn vector(vector: u8) -> Self {
        Self::Exception(Exception { vector, error_code: None })
    }

    pub const fn with_code(vector: u8, error_code: u16) -> Self {
        Self::Exception(Exception { vector, error_code: Some(error_code) })
    }

    /// An exception whose error code names a selector.
    pub const fn selector(vector: u8, selector: u16) -> Self {
        Self::with_code(vector, selector & !3)
    }

    /// `Ok` if `condition` holds, else this fault.
    #[inline]
    pub fn unless(self, condition: bool) -> Result<(), Self> {
        if condition { Ok(()) } else { Err(self) }
    }
}

impl From<vpmu::GeneralProtection> for Fault {
    fn from(_: vpmu::GeneralProtection) -> Self {
        Self::GP
    }
}

impl From<Unsupported> for Fault {
    fn from(what: Unsupported) -> Self {
        Self::Unsupported(what)
    }
}
