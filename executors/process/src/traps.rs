//! Turns the signal that stopped a stub into what the guest's own processor would have done.

use executor::bits::gpr::RSP;
use executor::bits::{cr4, dr6, efer, rflags};
use executor::{CpuState, Exception};

use crate::memory::{EXECUTE, READ, Space, WRITE};
use crate::stub::Signal;

// Bits of a page fault's error code.
const PROTECTION: u16 = 1 << 0;
const BY_WRITE: u16 = 1 << 1;
const BY_USER: u16 = 1 << 2;
const BY_FETCH: u16 = 1 << 4;

/// The page of the host's legacy system calls, whose RET the kernel has made before it traps.
const VSYSCALL_PAGE: u64 = 0xFFFF_FFFF_FF60_0000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trap {
    Timer,
    Kick,
    /// An access that needs this right found no mapping.
    Miss {
        linear: u64,
        right: u64,
    },
    /// The next instruction is a system call.
    SystemCall,
    /// The next instruction raised an exception. The engine will find out whether it really does.
    Other,
    /// The last instruction began with TF set.
    Step,
}

/// Says what `signal` means, and moves `state` back before an instruction that has trapped.
pub fn classify(signal: &Signal, state: &mut CpuState, space: Space) -> Trap {
    let rip = state.rip;
    let mut back_by = |length: u64, trap| {
        state.rip = rip.wrapping_sub(length) & (u64::MAX >> 17);
        trap
    };
    let last_byte = || space.peek::<1>(rip.wrapping_sub(1)).map(|[byte]| byte);
    match (signal.number, signal.vector as u8) {
        (libc::SIGALRM, _) => Trap::Timer,
        (crate::stub::KICK, _) => Trap::Kick,
        _ if signal.was_sent => Trap::Kick,
        (libc::SIGSYS, _) if signal.address >> 12 == VSYSCALL_PAGE >> 12 => {
            (state.rip, state.gpr[RSP]) = (signal.address, state.gpr[RSP].wrapping_sub(8));
            Trap::SystemCall
        }
        (libc::SIGSYS, _) => back_by(2, Trap::SystemCall),
        (libc::SIGSEGV, Exception::PF) => {
            let is = |bit: u16| signal.error_code & u64::from(bit) != 0;
            let right = if is(BY_FETCH) {
                EXECUTE
            } else if is(BY_WRITE) {
                WRITE
            } else {
                READ
            };
            Trap::Miss { linear: signal.address, right }
        }
        (libc::SIGSEGV, Exception::OF) => back_by(2, Trap::Other),
        (libc::SIGTRAP, Exception::BP) => {
            back_by(if last_byte() == Some(3) { 2 } else { 1 }, Trap::Other)
        }
        (libc::SIGTRAP, _) if !state.flag(rflags::TF) && last_byte() == Some(0xF1) => {
            state.rip = rip - 1;
            Trap::Other
        }
        (libc::SIGTRAP, _) => Trap::Step,
        _ => Trap::Other,
    }
}

/// The page fault of an access that needed `right`.
pub fn page_fault(state: &mut CpuState, linear: u64, right: u64, is_present: bool) -> Exception {
    let tells_fetches = state.efer & efer::NXE != 0 || state.cr4 & cr4::SMEP != 0;
    let kind = match right {
        WRITE => BY_WRITE,
        EXECUTE if tells_fetches => BY_FETCH,
        _ => 0,
    };
    state.cr2 = linear;
    let error_code = BY_USER | kind | if is_present { PROTECTION } else { 0 };
    Exception { vector: Exception::PF, error_code: Some(error_code) }
}

/// The debug exception after a single step.
pub fn single_step(state: &mut CpuState) -> Exception {
    state.dr6 = state.dr6 & !dr6::BREAKPOINTS | dr6::BS;
    Exception { vector: Exception::DB, error_code: None }
}
