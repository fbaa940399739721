//! The run loop: slices of instructions, with events delivered between them.
//!
//! Within a slice nothing changes that the loop cares about: not the ring, the code width or the
//! PMU's settings, and no counter overflows. An instruction that changes one ends the slice.

use std::fmt;

use crate::bits::rflags;
use crate::code::CodeCache;
use crate::cpu::Core;
use crate::decode::{Decoded, MAX_LENGTH};
use crate::fault::Fault;
use crate::system::interrupt::Event;
use crate::{Engine, Exception, Platform, Unsupported, VcpuState};

/// What a slice that ended without retiring its last instruction is charged to the budget, so
/// that a guest which only faults, or only copies memory, still gives the vCPU back.
const UNRETIRED_COST: u64 = 64;

/// Why [`Engine::run_until`] returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// The instruction budget is used up.
    Budget,
    /// The platform asked for the vCPU back, the caller's condition holds, or a stop was hit.
    Stopped,
    /// The core is halted and nothing that would wake it is pending.
    Halted,
    /// The engine lacks this instruction. The guest gets #UD when it runs on.
    UnknownInstruction(InstructionBytes),
    /// The instruction needs a feature that the engine lacks. The guest cannot go on.
    Unsupported(Unsupported, InstructionBytes),
    /// An exception could not be delivered, nor could the double fault after it.
    TripleFault,
}

/// An instruction's address and encoding, for a report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InstructionBytes {
    /// The instruction's linear address.
    pub address: u64,
    bytes: [u8; MAX_LENGTH],
    length: usize,
    code: iced_x86::Code,
}

impl fmt::Display for InstructionBytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}:", self.address)?;
        self.bytes[..self.length].iter().try_for_each(|byte| write!(f, " {byte:02x}"))?;
        match self.code.cpuid_features().last() {
            Some(extension) if self.code != iced_x86::Code::INVALID => {
                let name = format!("{:?}", self.code.mnemonic()).to_uppercase();
                write!(f, " ({name}, of {extension:?})")
            }
            _ => Ok(()),
        }
    }
}

impl Engine {
    /// Runs `vcpu` for at most `budget` instructions, or until `done` holds.
    ///
    /// `done` is asked after each slice, with the PMU up to date and before any event is
    /// delivered. Every ring change, IRET, HLT, MSR access and counter overflow ends a slice.
    pub fn run_until(
        &mut self,
        vcpu: &mut VcpuState,
        platform: &mut dyn Platform,
        mut budget: u64,
        done: &mut dyn FnMut(&VcpuState, &Engine) -> bool,
    ) -> Exit {
        self.reclaim();
        let mut code = self.code.take().unwrap_or_default();
        self.watcher.enter();
        self.tally.stop_timing();
        self.pace.forget_last();
        self.last_interpreted = None;
        code.synchronize(self, &vcpu.state);
        let exit = loop {
            if budget == 0 {
                break Exit::Budget;
            }
            if code.is_lacking() && self.borrow_fuller(&mut code) {
                code.synchronize(self, &vcpu.state);
            }
            if let Err(exit) = Core::new(self, vcpu, platform).advance(&mut code, &mut budget) {
                break exit;
            }
            if done(vcpu, self) {
                break Exit::Stopped;
            }
        };
        self.watcher.leave();
        self.code = Some(code);
        if exit == Exit::Halted {
            self.lend();
        }
        exit
    }
}

impl Core<'_> {
    /// Delivers what is due and runs one slice, which is taken out of `budget`.
    fn advance(&mut self, code: &mut CodeCache, budget: &mut u64) -> Result<(), Exit> {
        self.deliver_events()?;
        code.synchronize(self.engine, self.state);
        let before = self.tally.instructions;
        let outcome = self.run_slice(code, *budget);
        *budget -= self.tally.instructions - before;
        outcome.or_else(|fault| {
            *budget = budget.saturating_sub(UNRETIRED_COST);
            self.raise(fault)
        })
    }

    /// The instruction at RIP, or as many of its bytes as are mapped.
    fn instruction_bytes(&self) -> InstructionBytes {
        let address = self.state.linear_rip();
        let mut bytes = [0; MAX_LENGTH];
        let mapped = self.ram.peek(self.state, address, &mut bytes);
        let options = iced_x86::DecoderOptions::NONE;
        let decoded =
            iced_x86::Decoder::new(self.state.bitness(), &bytes[..mapped], options).decode();
        let length = if decoded.is_invalid() { mapped } else { decoded.len() };
        InstructionBytes { address, bytes, length, code: decoded.code() }
    }

    /// Delivers what is due at this instruction boundary, in the architecture's order.
    fn deliver_events(&mut self) -> Result<(), Exit> {
        if self.pmu.is_pebs_due() {
            self.write_pebs();
        }
        if self.stops.hit().is_some() {
            return Err(Exit::Stopped);
        }
        if let Some(exception) = self.pending_exception.take() {
            self.deliver_event(Event::Exception(exception))?;
        }
        let pending = self.platform.poll();
        let Engine { pace, tally, .. } = self.engine;
        pace.observe(self.state.ring(), executor::host_tsc(), tally.instructions);
        self.timer_at = self.instructions_at(pending.timer_in.unwrap_or(u64::MAX));
        if pending.stop {
            return Err(Exit::Stopped);
        }
        if self.stops.holds_interrupts(self.state) {
            return Ok(());
        }
        let nmi = pending.nmi && !self.state.nmi_blocked;
        self.interrupt_waiting = pending.interrupt || nmi;
        if nmi && !self.state.interrupt_shadow {
            self.platform.take_nmi();
            self.state.nmi_blocked = true;
            self.deliver_event(Event::External(Exception::NMI))?;
        } else if pending.interrupt
            && self.state.accepts_interrupts()
            && let Some(vector) = self.platform.take_interrupt()
        {
            self.deliver_event(Event::External(vector))?;
        }
        if self.state.halted { Err(Exit::Halted) } else { Ok(()) }
    }

    fn deliver_event(&mut self, event: Event) -> Result<(), Exit> {
        self.deliver_or_escalate(event).map_err(|fault| match fault {
            Fault::Unsupported(what) => Exit::Unsupported(what, self.instruction_bytes()),
            _ => Exit::TripleFault,
        })
    }

    /// Turns a fault into the exception that the guest gets next.
    fn raise(&mut self, fault: Fault) -> Result<(), Exit> {
        match fault {
            Fault::Exception(exception) => *self.pending_exception = Some(exception),
            Fault::Unfinished => {}
            Fault::UnknownInstruction => {
                *self.pending_exception =
                    Some(Exception { vector: Exception::UD, error_code: None });
                return Err(Exit::UnknownInstruction(self.instruction_bytes()));
            }
            Fault::Unsupported(what) => {
                return Err(Exit::Unsupported(what, self.instruction_bytes()));
            }
        }
        Ok(())
    }

    fn run_slice(&mut self, code: &mut CodeCache, budget: u64) -> Result<(), Fault> {
        let start = self.tally.instructions;
        let shadowed = self.state.interrupt_shadow;
        let longest = if shadowed && self.interrupt_waiting { 1 } else { budget };
        self.shadow_at = None;
        self.slow_steps = 0;
        let (instructions, branches) = self.begin_counting();
        let instructions = instructions.min(longest);
        self.slice_end = start.saturating_add(instructions.min(branches));

        let outcome = if self.stops.is_armed() {
            self.run_to_stop(&mut code.blocks)
        } else if self.needs_stepping() {
            self.run_debugged(&mut code.blocks)
        } else {
            // With no breakpoint to suppress, RF would only be cleared one instruction later.
            self.state.rflags &= !rflags::RF;
            let outcome = code.run(self, start.saturating_add(instructions));
            self.trap_on_watchpoints(outcome)
        };
        self.state.interrupt_shadow = self.shadow_at == Some(self.tally.instructions);
        self.settle_pmu();
        if self.pmu.is_pebs_due() {
            self.write_pebs();
        }
        outcome
    }

    /// Interprets `instructions` to their end or to the slice's.
    pub(crate) fn interpret(&mut self, instructions: &[Decoded]) -> Result<(), Fault> {
        for instruction in instructions {
            self.execute(instruction)?;
            if self.tally.instructions >= self.slice_end {
                break;
            }
        }
        Ok(())
    }

    /// Executes and counts the instruction at RIP.
    #[inline(always)]
    pub(crate) fn execute(&mut self, instruction: &Decoded) -> Result<(), Fault> {
        self.attempt(instruction).map(|()| self.tally.instructions += 1)
    }

    /// Executes the instruction at RIP. Its handler sees RIP already past it.
    #[inline(always)]
    pub(crate) fn attempt(&mut self, instruction: &Decoded) -> Result<(), Fault> {
        let rip = self.state.rip;
        self.last_interpreted = Some(rip);
        self.state.rip = rip.wrapping_add(instruction.length.into());
        (instruction.handler)(self, instruction)
            .map_err(|fault| self.for_operand(fault, instruction))
            .inspect_err(|_| self.state.rip = rip)
    }
}
