//! Fast system calls and their returns.

use super::segment::is_null;
use crate::Segment;
use crate::bits::gpr::{R11, RCX, RDX, RSP};
use crate::bits::seg::{CS, SS};
use crate::bits::{efer, rflags};
use crate::cpu::Core;
use crate::decode::Decoded;
use crate::fault::Fault;
use crate::interpret::Outcome;
use crate::memory::is_canonical;

/// The flags that SYSRET takes from R11.
const SYSRET_FLAGS: u64 = 0x3C_7FD7;

/// These instructions load fixed flat segments, whatever the descriptor tables say.
fn enter_ring(core: &mut Core, ring: u16, code: u16, stack: u16, long: bool) {
    core.state.segments[CS] = Segment::flat_code(code & !3 | ring, long);
    core.state.segments[SS] = Segment::flat_data(stack & !3 | ring);
}

/// SYSCALL and SYSRET exist in 64-bit mode, and on AMD's processors in the rest of long mode too.
fn require_syscall(core: &Core) -> Outcome {
    let exists = core.state.is_64_bit() || core.state.long_mode() && core.cpuid.is_amd();
    Fault::UD.unless(exists && core.state.efer & efer::SCE != 0)
}

pub(super) fn syscall(core: &mut Core, decoded: &Decoded) -> Outcome {
    require_syscall(core)?;
    let origin = core.origin(decoded);
    let state = &mut core.state;
    let entry = if state.is_64_bit() { state.lstar } else { state.cstar };
    state.gpr[RCX] = std::mem::replace(&mut state.rip, entry);
    state.gpr[R11] = state.rflags;
    state.rflags = state.rflags & !state.fmask | rflags::FIXED;
    let selector = (state.star >> 32) as u16;
    enter_ring(core, 0, selector, selector.wrapping_add(8), true);
    core.retire_far_branch(origin)
}

pub(super) fn sysret(core: &mut Core, decoded: &Decoded, long: bool) -> Outcome {
    require_syscall(core)?;
    core.require_ring_0()?;
    let rip = core.register(RCX, if long { 8 } else { 4 });
    Fault::GP.unless(is_canonical(rip))?;
    let origin = core.origin(decoded);
    core.state.rip = rip;
    core.state.rflags = core.state.gpr[R11] & SYSRET_FLAGS | rflags::FIXED;
    let selector = (core.state.star >> 48) as u16;
    let code = selector.wrapping_add(if long { 16 } else { 0 });
    core.state.segments[CS] = Segment::flat_code(code | 3, long);
    core.state.segments[SS] = core.stack_after_sysret();
    core.retire_far_branch(origin)
}

fn sysenter_selector(core: &Core) -> Result<u16, Fault> {
    let selector = core.state.sysenter_cs as u16;
    Fault::GP.unless(core.state.protected_mode() && !is_null(selector))?;
    Ok(selector)
}

pub(super) fn sysenter(core: &mut Core, decoded: &Decoded) -> Outcome {
    let (selector, origin) = (sysenter_selector(core)?, core.origin(decoded));
    let long = core.state.long_mode();
    let width = if long { u64::MAX } else { u32::MAX.into() };
    core.state.rflags &= !rflags::IF;
    core.state.gpr[RSP] = core.state.sysenter_esp & width;
    core.state.rip = core.state.sysenter_eip & width;
    enter_ring(core, 0, selector, selector.wrapping_add(8), long);
    core.retire_far_branch(origin)
}

pub(super) fn sysexit(core: &mut Core, decoded: &Decoded, long: bool) -> Outcome {
    core.require_ring_0()?;
    let (selector, origin) = (sysenter_selector(core)?, core.origin(decoded));
    let size = if long { 8 } else { 4 };
    let (rip, rsp) = (core.register(RDX, size), core.register(RCX, size));
    Fault::GP.unless(is_canonical(rip) && is_canonical(rsp))?;
    (core.state.rip, core.state.gpr[RSP]) = (rip, rsp);
    let code = selector.wrapping_add(if long { 32 } else { 16 });
    enter_ring(core, 3, code, code.wrapping_add(8), long);
    core.retire_far_branch(origin)
}
