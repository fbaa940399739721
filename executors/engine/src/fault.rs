//! The ways in which an instruction can fail to retire.

/// An architectural exception. CR2 and DR6 are set by whoever raises it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exception {
    /// The IDT vector.
    pub vector: u8,
    /// The error code, for the vectors that push one.
    pub error_code: Option<u16>,
}

#[allow(missing_docs, reason = "the manual defines each vector")]
impl Exception {
    pub const DE: u8 = 0;
    pub const DB: u8 = 1;
    pub const NMI: u8 = 2;
    pub const BP: u8 = 3;
    pub const OF: u8 = 4;
    pub const BR: u8 = 5;
    pub const UD: u8 = 6;
    pub const NM: u8 = 7;
    pub const DF: u8 = 8;
    pub const TS: u8 = 10;
    pub const NP: u8 = 11;
    pub const SS: u8 = 12;
    pub const GP: u8 = 13;
    pub const PF: u8 = 14;
    pub const MF: u8 = 16;
    pub const XM: u8 = 19;
}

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
