//! How the host's registers stand for the guest's, wherever translated code may stop.

use executor::bits::gpr::{RAX, RCX, RSP};

/// A branch whose 32-bit distance is filled in once its target has been translated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Link {
    /// The offset in the region at which the branch ends.
    pub site: u32,
    pub is_call: bool,
}

/// What translated code is about to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// The guest instruction at the point's RIP, or some glue that can be done again.
    Instruction,
    SystemCall,
    /// Reach that RIP, by a link that is not made.
    Link(Link),
    /// Look for the translation of the address in RAX.
    TargetInRax,
    /// Pop the address of the return that the log ends with. That return has not retired.
    Pop,
    /// Go on with that return. A fault here is not the guest's.
    Return,
}

/// The state before one host instruction.
#[derive(Clone, Copy, Debug)]
pub struct Point {
    pub place: Place,
    pub rip: u64,
    /// Where the trace began. Between two there is none, and the log's pointer has yet to pass the
    /// latest entry.
    pub trace: Option<u64>,
    /// What it has retired and not logged.
    pub instructions: u8,
    pub not_taken: u8,
    /// With no log, how many instructions of the trace R11 has counted.
    pub counted: u8,
    /// A bit for each register whose guest value is in its spill slot.
    pub spilled: u16,
    /// R11 is the guest's, and the log's pointer is spilled.
    pub has_guests_r11: bool,
    /// RCX has the guest's RSP.
    pub has_rsp_in_rcx: bool,
    /// How far RSP has moved for a branch that has yet to retire.
    pub rsp_offset: i32,
}

impl Point {
    /// Between two traces.
    pub fn at(place: Place, rip: u64) -> Self {
        let spilled = if place == Place::TargetInRax { 1 << RAX | 1 << RCX } else { 0 };
        let (instructions, not_taken, rsp_offset) = (0, 0, 0);
        Self {
            place,
            rip,
            trace: None,
            instructions,
            not_taken,
            counted: 0,
            spilled,
            has_guests_r11: false,
            has_rsp_in_rcx: false,
            rsp_offset,
        }
    }

    /// Straight after the host's CALL for an indirect call.
    pub fn after_indirect_call() -> Self {
        Self { spilled: 1 << RAX | 1 << RCX | 1 << RSP, ..Self::at(Place::TargetInRax, 0) }
    }

    /// The same point, straight after the host's RET or its CALL for a direct call.
    pub fn landing(self) -> Self {
        Self { spilled: 1 << RCX, has_rsp_in_rcx: true, ..self }
    }
}
