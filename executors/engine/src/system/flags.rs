//! The instructions that change the system flags.

use crate::bits::rflags::{AC, DF, ID, IF, IOPL, NT, RF, STATUS, TF, VM};
use crate::cpu::Core;
use crate::decode::Decoded;
use crate::fault::Fault;
use crate::interpret::alu::{mask, when};
use crate::interpret::{Outcome, stack_operand_size};

impl Core<'_> {
    /// The flags that POPF or IRET may change at the present privilege level.
    pub(super) fn writable_flags(&self, size: u8) -> u64 {
        let cpl = self.state.cpl();
        let privileged = when(cpl <= self.state.iopl(), IF) | when(cpl == 0, IOPL);
        (STATUS | TF | DF | NT | AC | ID | privileged) & mask(size)
    }

    /// Holds interrupts back until the instruction after this one has run.
    pub(super) fn cast_shadow(&mut self) {
        self.shadow_at = Some(self.tally.instructions + 1);
    }
}

pub(super) fn pushf(core: &mut Core, decoded: &Decoded) -> Outcome {
    core.push(stack_operand_size(decoded), core.state.rflags & !(RF | VM))
}

pub(super) fn popf(core: &mut Core, decoded: &Decoded) -> Outcome {
    let size = stack_operand_size(decoded);
    let (value, writable) = (core.pop(size)?, core.writable_flags(size));
    core.state.set_flags(writable, value);
    if core.state.flag(TF) || core.state.flag(IF) && core.interrupt_waiting {
        core.end_slice();
    }
    Ok(())
}

pub(super) fn cli(core: &mut Core, _: &Decoded) -> Outcome {
    Fault::GP.unless(core.state.cpl() <= core.state.iopl())?;
    core.state.rflags &= !IF;
    Ok(())
}

pub(super) fn sti(core: &mut Core, _: &Decoded) -> Outcome {
    Fault::GP.unless(core.state.cpl() <= core.state.iopl())?;
    if !core.state.flag(IF) {
        core.state.rflags |= IF;
        core.cast_shadow();
        if core.interrupt_waiting {
            core.end_slice();
        }
    }
    Ok(())
}

/// STAC and CLAC.
pub(super) fn set_access_check(core: &mut Core, on: bool) -> Outcome {
    Fault::UD.unless(core.state.cpl() == 0)?;
    core.state.set_flags(AC, when(on, AC));
    Ok(())
}
