//! Delivery of interrupts and exceptions through the IDT, in real, protected and long mode.

use super::segment::kind;
use crate::bits::dr7;
use crate::bits::gpr::RSP;
use crate::bits::rflags::{AC, IF, NT, OF, RF, TF};
use crate::bits::seg::{CS, SS};
use crate::cpu::Core;
use crate::decode::Decoded;
use crate::fault::Fault;
use crate::interpret::Outcome;
use crate::interpret::alu::{mask, when};
use crate::memory::{Privilege, is_canonical};
use crate::{Exception, Segment, Unsupported};

/// Gate types. Bit 0 makes a trap gate, which leaves IF alone; bit 3 makes it 32 or 64 bits wide.
const INTERRUPT_GATE_16: u16 = 0x6;
const TRAP_BIT: u16 = 1 << 0;
const WIDE_BIT: u16 = 1 << 3;

/// Offsets in the TSS.
const TSS_STACKS: u64 = 4;
const TSS_INTERRUPT_STACKS: u64 = 0x24;

#[derive(Clone, Copy)]
pub(crate) enum Event {
    Exception(Exception),
    /// An interrupt or an NMI.
    External(u8),
    /// INT n, INT3 or INTO.
    Software(u8),
}

impl Event {
    fn vector(self) -> u8 {
        match self {
            Self::Exception(Exception { vector, .. })
            | Self::External(vector)
            | Self::Software(vector) => vector,
        }
    }

    fn is(self, vector: u8) -> bool {
        matches!(self, Self::Exception(exception) if exception.vector == vector)
    }

    fn is_contributory(self) -> bool {
        let vectors = [Exception::DE, Exception::TS, Exception::NP, Exception::SS, Exception::GP];
        vectors.into_iter().any(|vector| self.is(vector))
    }
}

/// An IDT entry.
struct Gate {
    selector: u16,
    offset: u64,
    /// The size of each value in the frame.
    size: u8,
    masks_interrupts: bool,
    /// The interrupt stack to use, from 1; zero for none.
    ist: u64,
}

impl Core<'_> {
    /// Delivers `event`, or the exceptions that trying to raises. An error is a triple fault.
    pub(crate) fn deliver_or_escalate(&mut self, mut event: Event) -> Outcome {
        let (from, from_ring) = (self.state.linear_rip(), self.state.ring());
        if event.is(Exception::DB) {
            self.state.dr7 &= !dr7::GD;
            self.pmu.debug_exception();
        }
        while let Err(fault) = self.deliver(event) {
            let (Fault::Exception(exception), false) = (fault, event.is(Exception::DF)) else {
                return Err(fault);
            };
            let second = Event::Exception(exception);
            let doubles =
                event.is(Exception::PF) || event.is_contributory() && second.is_contributory();
            let double_fault = Exception { vector: Exception::DF, error_code: Some(0) };
            event = if doubles { Event::Exception(double_fault) } else { second };
        }
        self.pmu.exception();
        self.record_far_transfer(from, from_ring);
        Ok(())
    }

    /// Enters the handler, or changes no register and raises a fault.
    fn deliver(&mut self, event: Event) -> Outcome {
        if self.state.protected_mode() {
            self.deliver_through_gate(event)?;
        } else {
            self.deliver_in_real_mode(event.vector())?;
        }
        self.state.halted = false;
        self.state.interrupt_shadow = false;
        (self.watchpoint_hits, self.held_traps) = (0, None);
        Ok(())
    }

    fn deliver_in_real_mode(&mut self, vector: u8) -> Outcome {
        let offset = 4 * u64::from(vector);
        Fault::GP.unless(offset + 3 <= self.state.idtr.limit.into())?;
        let entry = self.read_table(self.state.idtr.base, offset, 4)?;
        let state = &self.state;
        self.push_all(2, &[state.rflags, state.segments[CS].selector.into(), state.rip])?;
        self.state.rflags &= !(IF | TF | AC | RF);
        self.state.segments[CS] = self.real_mode_segment(CS, (entry >> 16) as u16);
        self.state.rip = entry & 0xFFFF;
        Ok(())
    }

    fn gate(&mut self, event: Event) -> Result<Gate, Fault> {
        let long = self.state.long_mode();
        let is_software = matches!(event, Event::Software(_));
        // The error code names the IDT entry, and says whether the program itself asked for it.
        let error_code = u16::from(event.vector()) << 3 | 2 | u16::from(!is_software);
        let refused = Fault::with_code(Exception::GP, error_code);
        let entry_size = if long { 16 } else { 8 };
        let at = entry_size * u64::from(event.vector());
        refused.unless(at + entry_size - 1 <= self.state.idtr.limit.into())?;
        let entry = self.read_table(self.state.idtr.base, at, 8)?;
        let header = Segment::from_descriptor(0, entry);
        let gate_kind = header.system_kind().ok_or(refused)?;
        if gate_kind == kind::TASK_GATE && !long {
            return Err(Unsupported::TaskSwitch.into());
        }
        let wide = gate_kind & WIDE_BIT != 0;
        refused
            .unless(gate_kind & !(TRAP_BIT | WIDE_BIT) == INTERRUPT_GATE_16 && (wide || !long))?;
        refused.unless(!is_software || header.dpl() >= self.state.cpl())?;
        Fault::with_code(Exception::NP, error_code).unless(header.has(Segment::P))?;
        let high = if long { self.read_table(self.state.idtr.base, at + 8, 4)? } else { 0 };
        let size = match (long, wide) {
            (true, _) => 8,
            (false, true) => 4,
            (false, false) => 2,
        };
        Ok(Gate {
            selector: (entry >> 16) as u16,
            offset: (high << 32 | entry >> 32 & 0xFFFF_0000 | entry & 0xFFFF) & mask(size),
            size,
            masks_interrupts: gate_kind & TRAP_BIT == 0,
            ist: if long { entry >> 32 & 7 } else { 0 },
        })
    }

    /// The stack on which a handler in ring `cpl` runs.
    fn handler_stack(&mut self, gate: &Gate, cpl: u8) -> Result<(Segment, u64), Fault> {
        let bad_tss = Fault::selector(Exception::TS, self.state.tr.selector);
        let inner = cpl < self.state.cpl();
        let ring_stack = TSS_STACKS + 8 * u64::from(cpl);
        let (stack, rsp) = (self.state.segments[SS], self.state.gpr[RSP]);
        if self.state.long_mode() {
            let rsp = match gate.ist {
                0 if !inner => rsp,
                0 => self.read_tss(ring_stack, 8)?.ok_or(bad_tss)?,
                ist => self.read_tss(TSS_INTERRUPT_STACKS + 8 * (ist - 1), 8)?.ok_or(bad_tss)?,
            };
            Ok((if inner { Segment::null(cpl.into(), cpl) } else { stack }, rsp & !0xF))
        } else if inner {
            let pointer = self.read_tss(ring_stack, 8)?.ok_or(bad_tss)?;
            Ok((self.stack_segment((pointer >> 32) as u16, cpl, false)?, pointer & 0xFFFF_FFFF))
        } else {
            Ok((stack, rsp))
        }
    }

    fn deliver_through_gate(&mut self, event: Event) -> Outcome {
        let (long, old_cpl) = (self.state.long_mode(), self.state.cpl());
        let gate = self.gate(event)?;
        let code = self.descriptor(gate.selector)?;
        let width_fits = !long || code.has(Segment::L) && !code.has(Segment::DB);
        let code =
            self.admit(code, code.is_code() && code.dpl() <= old_cpl && width_fits, Exception::NP)?;
        Fault::GP.unless(is_canonical(gate.offset))?;
        let cpl = if code.is_conforming() { old_cpl } else { code.dpl() };
        let (stack, mut rsp) = self.handler_stack(&gate, cpl)?;

        // A fault's frame has RF set, so that the restarted instruction skips its breakpoint.
        let (restarts, error_code) = match event {
            Event::Exception(exception) => {
                (exception.vector != Exception::DB, exception.error_code)
            }
            _ => (false, None),
        };
        let state = &self.state;
        let saves_stack = long || cpl != old_cpl;
        let frame = [
            saves_stack.then_some(state.segments[SS].selector.into()),
            saves_stack.then_some(state.gpr[RSP]),
            Some(state.rflags | when(restarts, RF)),
            Some(state.segments[CS].selector.into()),
            Some(state.rip),
            error_code.map(u64::from),
        ];
        let width = mask(if long { 8 } else { 2 << u8::from(stack.has(Segment::DB)) });
        let by = if cpl == 3 { Privilege::User } else { Privilege::Implicit };
        for value in frame.into_iter().flatten() {
            rsp = rsp & !width | rsp.wrapping_sub(gate.size.into()) & width;
            let linear =
                if long { rsp } else { stack.base.wrapping_add(rsp & width) & 0xFFFF_FFFF };
            Fault::with_code(Exception::SS, 0).unless(is_canonical(linear))?;
            self.write_as(linear, gate.size, value, by)?;
        }

        let state = &mut self.state;
        state.segments[CS] = Segment { selector: code.selector & !3 | u16::from(cpl), ..code };
        (state.segments[SS], state.gpr[RSP], state.rip) = (stack, rsp, gate.offset);
        state.rflags &= !(TF | NT | RF | when(gate.masks_interrupts, IF));
        Ok(())
    }
}

/// INT n and INT3. A fault in their delivery is a fault of the instruction.
pub(super) fn software(core: &mut Core, decoded: &Decoded, vector: u8) -> Outcome {
    let origin = core.origin(decoded);
    core.deliver(Event::Software(vector))?;
    core.pmu.exception();
    core.retire_far_branch(origin)
}

pub(super) fn into(core: &mut Core, decoded: &Decoded) -> Outcome {
    if core.state.flag(OF) { software(core, decoded, Exception::OF) } else { Ok(()) }
}
