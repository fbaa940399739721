//! The guest's debug registers, breakpoints and single-stepping.
//!
//! A watchpoint costs nothing off its own page. That page stays out of the TLB, so each access to it
//! takes the slow path, and one that hits ends the slice. The rest need a look at each instruction.

use std::mem::take;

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

    /// The address of each enabled breakpoint, and whether it is on an instruction.
    fn breakpoints(&self) -> impl Iterator<Item = (u64, bool)> + use<> {
        let (dr, dr7) = (self.state.dr, self.state.dr7);
        let enabled = (0..4).filter(move |n| dr7 >> (2 * n) & 3 != 0);
        enabled.map(move |n| (dr[n], dr7 >> (16 + 4 * n) & 3 == ON_EXECUTE))
    }

    /// Whether the slice must go through [`run_debugged`](Self::run_debugged).
    #[inline]
    pub(crate) fn needs_stepping(&self) -> bool {
        self.state.flag(TF)
            || self.state.dr7 & dr7::ENABLES != 0
                && (self.held_traps.is_some() || self.breakpoints().any(|(_, on_code)| on_code))
    }

    /// After MOV SS or POP SS: its watchpoints wait for the next instruction, whose own breakpoint
    /// does not fire (SDM Vol. 3, "Masking exceptions and interrupts when switching stacks").
    pub(super) fn hold_debug_traps(&mut self) {
        if self.state.dr7 & dr7::ENABLES != 0 {
            self.held_traps = Some(take(&mut self.watchpoint_hits));
            self.end_slice();
        }
    }

    /// Raises #DB if the slice's last instruction, which came to `outcome`, hit a watchpoint.
    #[inline]
    pub(crate) fn trap_on_watchpoints(&mut self, outcome: Outcome) -> Outcome {
        if self.watchpoint_hits == 0 { outcome } else { self.trap_after(outcome, 0) }
    }

    /// Raises #DB for `causes` and the watchpoints hit, unless the instruction has faulted.
    #[cold]
    fn trap_after(&mut self, outcome: Outcome, causes: u64) -> Outcome {
        let causes = causes | take(&mut self.watchpoint_hits);
        match outcome {
            Ok(()) => {}
            Err(Fault::Unfinished) => self.state.rflags |= RF,
            Err(_) => return outcome,
        }
        if causes == 0 {
            return outcome;
        }
        self.set_debug_status(causes);
        *self.pending_exception = Some(DEBUG_EXCEPTION);
        self.end_slice();
        Ok(())
    }

    /// Runs a slice one instruction at a time, for a guest that has TF or a breakpoint set.
    pub(crate) fn run_debugged(&mut self, blocks: &mut Blocks) -> Outcome {
        let poll_at = self.tally.instructions + POLL_INTERVAL;
        while self.tally.instructions < self.slice_end.min(poll_at) {
            let held = self.held_traps.take();
            // A breakpoint comes before a fault of the fetch.
            self.check_breakpoint(held)?;
            let key = blocks.key(self)?;
            let block = blocks.enter(self, key)?;
            for (index, instruction) in blocks.instructions(block).iter().enumerate() {
                if index > 0 {
                    self.check_breakpoint(None)?;
                }
                self.step(instruction, held.filter(|_| index == 0).unwrap_or(0))?;
                if self.tally.instructions >= self.slice_end {
                    break;
                }
            }
        }
        Ok(())
    }

    fn check_breakpoint(&mut self, held: Option<u64>) -> Outcome {
        let hits = self.watchpoints_on(self.state.linear_rip(), 1, Access::Execute);
        if hits != 0 && !self.state.flag(RF) && held.is_none() {
            self.set_debug_status(hits);
            return Err(Fault::Exception(DEBUG_EXCEPTION));
        }
        Ok(())
    }

    /// Executes one instruction, and raises the traps that follow it. `held` are the last one's.
    fn step(&mut self, instruction: &Decoded, mut held: u64) -> Outcome {
        let (stepping, taken_before) = (self.state.flag(TF), self.tally.taken_branches);
        self.state.rflags &= !RF;
        let outcome = self.execute(instruction);
        if held != 0 {
            // Only the first of a run of stack switches holds a trap back.
            held |= self.held_traps.take().unwrap_or(0);
        }
        let due = !self.pmu.steps_on_branches() || self.tally.taken_branches != taken_before;
        let causes = held | when(stepping && due && self.traps_after(instruction), dr6::BS);
        if causes | self.watchpoint_hits == 0 && outcome.is_ok() {
            return Ok(());
        }
        self.trap_after(outcome, causes)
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
    for (address, on_code) in core.breakpoints() {
        if !on_code {
            core.tlb.flush_page(address);
        }
    }
    core.serialize();
    Ok(())
}

pub(super) fn int1(core: &mut Core, _: &Decoded) -> Outcome {
    *core.pending_exception = Some(DEBUG_EXCEPTION);
    core.end_slice();
    Ok(())
}
