//! The guest's debug registers, breakpoints and single-stepping.

use crate::Exception;
use crate::bits::rflags::{RF, TF};
use crate::bits::{cr4, dr6, dr7};
use crate::code::{Blocks, POLL_INTERVAL};
use crate::cpu::Core;
use crate::decode::Decoded;
use crate::fault::Fault;
use crate::interpret::Outcome;
use crate::interpret::alu::when;
use crate::memory::Access;

const DEBUG_EXCEPTION: Exception = Exception { vector: Exception::DB, error_code: None };

/// Values of a breakpoint's R/W field in DR7.
const ON_EXECUTE: u64 = 0;
const ON_WRITE: u64 = 1;
const ON_READ_OR_WRITE: u64 = 3;

impl Core<'_> {
    /// The DR6 bits of the enabled breakpoints that this access would hit.
    pub(crate) fn watchpoints_on(&self, linear: u64, length: u64, access: Access) -> u64 {
        let dr7 = self.state.dr7;
        let hits = |n: usize| {
            let control = dr7 >> (16 + 4 * n);
            let size = [1, 2, 8, 4][control as usize >> 2 & 3];
            let start = self.state.dr[n] & !(size - 1);
            let applies = match control & 3 {
                ON_EXECUTE => access == Access::Execute,
                ON_WRITE => access == Access::Write,
                ON_READ_OR_WRITE => access != Access::Execute,
                _ => false,
            };
            let overlaps = start.wrapping_sub(linear) < length || linear.wrapping_sub(start) < size;
            dr7 >> (2 * n) & 3 != 0 && applies && overlaps
        };
        (0..4).filter(|&n| hits(n)).map(|n| 1 << n).sum()
    }

    fn set_debug_status(&mut self, causes: u64) {
        self.state.dr6 = self.state.dr6 & !dr6::BREAKPOINTS | causes;
    }

    /// Runs a slice one instruction at a time, for a guest that has TF or a breakpoint set.
    pub(crate) fn run_debugged(&mut self, blocks: &mut Blocks) -> Outcome {
        let poll_at = self.tally.instructions + POLL_INTERVAL;
        while self.tally.instructions < self.slice_end.min(poll_at) {
            let hits = self.watchpoints_on(self.state.linear_rip(), 1, Access::Execute);
            if hits != 0 && !self.state.flag(RF) {
                self.set_debug_status(hits);
                return Err(Fault::Exception(DEBUG_EXCEPTION));
            }
            let stepping = self.state.flag(TF);
            self.state.rflags &= !RF;
            let key = blocks.key(self)?;
            let instruction = blocks.instruction(self, key)?;
            let taken_before = self.tally.taken_branches;
            let outcome = self.execute(instruction);
            let causes = std::mem::take(&mut self.watchpoint_hits);
            match outcome {
                Ok(()) => {}
                Err(Fault::Unfinished) => self.state.rflags |= RF,
                Err(_) => return outcome,
            }
            let due = !self.pmu.steps_on_branches() || self.tally.taken_branches != taken_before;
            let causes = causes | when(stepping && due && self.traps_after(instruction), dr6::BS);
            if causes != 0 {
                self.set_debug_status(causes);
                *self.pending_exception = Some(DEBUG_EXCEPTION);
                break;
            }
            outcome?;
        }
        Ok(())
    }

    /// Whether the single-step trap follows `instruction`, which began with TF set.
    fn traps_after(&self, instruction: &Decoded) -> bool {
        use iced_x86::Mnemonic::*;
        match instruction.instruction.mnemonic() {
            // These go by the TF that they leave behind.
            Int | Int3 | Into | Syscall => self.state.flag(TF),
            Mov | Pop => instruction.instruction.op0_register() != iced_x86::Register::SS,
            _ => true,
        }
    }

    /// Checks an access to a debug register, and resolves DR4 and DR5 to DR6 and DR7.
    fn debug_register(&mut self, register: iced_x86::Register) -> Result<usize, Fault> {
        self.require_ring_0()?;
        let number = match register.number() {
            number @ (4 | 5) if self.state.cr4 & cr4::DE == 0 => number + 2,
            number @ (0..=3 | 6 | 7) => number,
            _ => return Err(Fault::UD),
        };
        if self.state.dr7 & dr7::GD != 0 {
            self.set_debug_status(dr6::BD);
            return Err(Fault::Exception(DEBUG_EXCEPTION));
        }
        Ok(number)
    }
}

pub(super) fn move_from_debug(core: &mut Core, decoded: &Decoded) -> Outcome {
    let value = match core.debug_register(decoded.instruction.op1_register())? {
        6 => core.state.dr6,
        7 => core.state.dr7,
        number => core.state.dr[number],
    };
    core.set(decoded, 0, value)
}

pub(super) fn move_to_debug(core: &mut Core, decoded: &Decoded) -> Outcome {
    const DR7_RESERVED: u64 = 0xD800;
    let number = core.debug_register(decoded.instruction.op0_register())?;
    let value = core.get(decoded, 1)?;
    Fault::GP.unless(number < 6 || value >> 32 == 0)?;
    match number {
        6 => core.state.dr6 = value & (dr6::BREAKPOINTS | dr6::BD | dr6::BS | dr6::BT) | dr6::FIXED,
        7 => core.state.dr7 = value & !DR7_RESERVED | dr7::FIXED,
        _ => core.state.dr[number] = value,
    }
    // Watched pages must leave the TLB, since only a miss looks for watchpoints.
    if number != 6 && core.state.dr7 & dr7::ENABLES != 0 {
        core.tlb.flush_all();
    }
    core.serialize();
    Ok(())
}

pub(super) fn int1(core: &mut Core, _: &Decoded) -> Outcome {
    *core.pending_exception = Some(DEBUG_EXCEPTION);
    core.end_slice();
    Ok(())
}
