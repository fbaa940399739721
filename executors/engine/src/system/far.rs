//! Far jumps, calls and returns, and IRET.

use iced_x86::{Code, OpKind};
use vpmu::Ring;

use super::segment::{is_null, kind, rpl};
use crate::bits::gpr::RSP;
use crate::bits::rflags::{NT, RF, VM};
use crate::bits::seg::{CS, DS, ES, FS, GS, SS};
use crate::cpu::Core;
use crate::decode::Decoded;
use crate::fault::Fault;
use crate::interpret::Outcome;
use crate::interpret::alu::mask;
use crate::memory::is_canonical;
use crate::{Exception, Segment, Unsupported};

/// Where a far transfer starts, noted before it changes CS.
pub(super) struct Origin {
    pub linear: u64,
    pub ring: Ring,
}

impl Core<'_> {
    /// The place of the instruction now running.
    pub(super) fn origin(&self, decoded: &Decoded) -> Origin {
        let rip = self.state.rip.wrapping_sub(decoded.length.into());
        Origin { linear: self.state.linear(CS, rip), ring: self.state.ring() }
    }

    /// Counts and records an instruction's far transfer, which has just been made.
    pub(super) fn retire_far_branch(&mut self, origin: Origin) -> Outcome {
        self.count_taken_branch();
        self.record_far_transfer(origin.linear, origin.ring);
        self.end_slice();
        Ok(())
    }

    /// Checks `segment` as the code of ring `cpl`, to be entered at `rip`.
    fn code_segment(&mut self, segment: Segment, cpl: u8, rip: u64) -> Result<Segment, Fault> {
        let level_fits =
            if segment.is_conforming() { segment.dpl() <= cpl } else { segment.dpl() == cpl };
        let width_fits = !(self.state.long_mode() && segment.has(Segment::L | Segment::DB));
        let segment =
            self.admit(segment, segment.is_code() && level_fits && width_fits, Exception::NP)?;
        let long = self.state.long_mode() && segment.has(Segment::L);
        Fault::GP.unless(if long { is_canonical(rip) } else { rip <= segment.limit.into() })?;
        Ok(Segment { selector: segment.selector & !3 | u16::from(cpl), ..segment })
    }

    /// The checked target of a far JMP or CALL.
    fn far_target(&mut self, decoded: &Decoded) -> Result<(Segment, u64), Fault> {
        let instruction = &decoded.instruction;
        let (selector, rip) = match instruction.op0_kind() {
            OpKind::FarBranch16 => {
                (instruction.far_branch_selector(), instruction.far_branch16().into())
            }
            OpKind::FarBranch32 => {
                (instruction.far_branch_selector(), instruction.far_branch32().into())
            }
            _ => self.far_pointer(decoded, 0)?,
        };
        if !self.state.protected_mode() {
            return Ok((self.real_mode_segment(CS, selector), rip));
        }
        let (segment, cpl) = (self.descriptor(selector)?, self.state.cpl());
        match segment.system_kind() {
            Some(kind::CALL_GATE | kind::CALL_GATE_16) => return Err(Unsupported::CallGate.into()),
            Some(kind::TASK_GATE | kind::TSS | kind::TSS_16) if !self.state.long_mode() => {
                return Err(Unsupported::TaskSwitch.into());
            }
            _ => {}
        }
        Fault::selector(Exception::GP, selector)
            .unless(segment.is_conforming() || rpl(selector) <= cpl)?;
        Ok((self.code_segment(segment, cpl, rip)?, rip))
    }

    /// The common part of RETF and IRET. The frame on the stack holds RIP and CS; then, `frame`
    /// bytes in, RSP and SS, which are loaded if the ring changes or `always_switch` is set.
    fn return_far(&mut self, size: u8, frame: i64, always_switch: bool) -> Result<bool, Fault> {
        let mut rip = self.read_stack(0, size)?;
        let selector = self.read_stack(size.into(), size)? as u16;
        if !self.state.protected_mode() {
            self.move_stack(frame);
            (self.state.segments[CS], self.state.rip) = (self.real_mode_segment(CS, selector), rip);
            return Ok(false);
        }
        let (cpl, new_cpl) = (self.state.cpl(), rpl(selector));
        let segment = self.descriptor(selector)?;
        Fault::selector(Exception::GP, selector).unless(new_cpl >= cpl)?;
        let long = self.state.long_mode() && segment.has(Segment::L);
        rip &= mask(if long { 8 } else { 4 });
        let code = self.code_segment(segment, new_cpl, rip)?;
        let switches = always_switch || new_cpl != cpl;
        if switches {
            let rsp = self.read_stack(frame, size)?;
            let stack = self.read_stack(frame + i64::from(size), size)? as u16;
            self.state.segments[SS] = self.stack_segment(stack, new_cpl, long)?;
            self.state.gpr[RSP] = rsp;
        } else {
            self.move_stack(frame);
        }
        (self.state.segments[CS], self.state.rip) = (code, rip);
        if new_cpl != cpl {
            // The outer ring must not inherit segments that it could not have loaded.
            for register in [ES, DS, FS, GS] {
                let segment = &mut self.state.segments[register];
                if !is_null(segment.selector) && !segment.is_conforming() && segment.dpl() < new_cpl
                {
                    *segment = Segment { base: segment.base, ..Segment::null(0, 0) };
                }
            }
        }
        Ok(switches)
    }
}

pub(super) fn jump(core: &mut Core, decoded: &Decoded) -> Outcome {
    let origin = core.origin(decoded);
    (core.state.segments[CS], core.state.rip) = core.far_target(decoded)?;
    core.retire_far_branch(origin)
}

pub(super) fn call(core: &mut Core, decoded: &Decoded) -> Outcome {
    let origin = core.origin(decoded);
    let target = core.far_target(decoded)?;
    let size = match decoded.instruction.code() {
        Code::Call_ptr1616 | Code::Call_m1616 => 2,
        Code::Call_ptr1632 | Code::Call_m1632 => 4,
        _ => 8,
    };
    core.push_all(size, &[core.state.segments[CS].selector.into(), core.state.rip])?;
    (core.state.segments[CS], core.state.rip) = target;
    core.retire_far_branch(origin)
}

pub(super) fn ret(core: &mut Core, decoded: &Decoded) -> Outcome {
    let origin = core.origin(decoded);
    let size: u8 = match decoded.instruction.code() {
        Code::Retfw | Code::Retfw_imm16 => 2,
        Code::Retfd | Code::Retfd_imm16 => 4,
        _ => 8,
    };
    // The arguments are released on both stacks.
    let arguments = decoded.immediate as i64;
    if core.return_far(size, 2 * i64::from(size) + arguments, false)? {
        core.move_stack(arguments);
    }
    core.retire_far_branch(origin)
}

pub(super) fn iret(core: &mut Core, decoded: &Decoded, size: u8) -> Outcome {
    // NMIs are unblocked even if the IRET faults.
    core.state.nmi_blocked = false;
    let origin = core.origin(decoded);
    let legacy = core.state.protected_mode() && !core.state.long_mode();
    if core.state.protected_mode() && core.state.flag(NT) {
        return Err(if legacy { Unsupported::TaskSwitch.into() } else { Fault::GP });
    }
    let rflags = core.read_stack(2 * i64::from(size), size)?;
    if legacy && core.state.cpl() == 0 && rflags & VM != 0 {
        return Err(Unsupported::Virtual8086.into());
    }
    let writable = core.writable_flags(size) | RF & mask(size);
    core.return_far(size, 3 * i64::from(size), core.state.is_64_bit())?;
    core.state.set_flags(writable, rflags);
    core.serialize();
    core.retire_far_branch(origin)
}
