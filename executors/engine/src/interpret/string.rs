//! String instructions. A repeated one retires once, however often it is interrupted.

use super::Outcome;
use super::alu::{self, mask};
use crate::bits::gpr::{RAX, RCX, RDI, RDX, RSI};
use crate::bits::rflags::{DF, TF, ZF};
use crate::bits::seg::ES;
use crate::cpu::Core;
use crate::decode::Decoded;
use crate::fault::Fault;
use crate::memory::{Access, left_in_page};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Movs,
    Stos,
    Lods,
    Cmps,
    Scas,
    Ins,
    Outs,
}

pub(super) fn execute(core: &mut Core, decoded: &Decoded, kind: Kind) -> Outcome {
    let instruction = &decoded.instruction;
    let (size, width) = (instruction.memory_size().size() as u8, decoded.address.size);
    if !instruction.has_rep_prefix() && !instruction.has_repne_prefix() {
        element(core, decoded, kind, size)?;
        advance(core, kind, width, size.into());
        return Ok(());
    }
    loop {
        let count = core.register(RCX, width);
        if count == 0 {
            return Ok(());
        }
        let done = match run_in_page(core, decoded, kind, size, count) {
            0 => element(core, decoded, kind, size).map(|()| 1)?,
            done => done,
        };
        advance(core, kind, width, done * u64::from(size));
        core.set_register(RCX, width, count - done);
        let slice_goes_on = core.slow_step();
        let compares = matches!(kind, Kind::Cmps | Kind::Scas);
        if count == done || compares && core.state.flag(ZF) == instruction.has_repne_prefix() {
            return Ok(());
        }
        // Interrupts and debug traps are taken between elements.
        if !slice_goes_on || core.state.flag(TF) || core.watchpoint_hits != 0 {
            return Err(Fault::Unfinished);
        }
    }
}

/// The linear addresses of the source and the destination.
fn addresses(core: &Core, decoded: &Decoded) -> (u64, u64) {
    let offset = |register| core.register(register, decoded.address.size);
    let source = core.state.linear(decoded.address.segment.into(), offset(RSI));
    (source, core.state.linear(ES, offset(RDI)))
}

fn element(core: &mut Core, decoded: &Decoded, kind: Kind, size: u8) -> Outcome {
    let (source, destination) = addresses(core, decoded);
    let port = core.state.gpr[RDX] as u16;
    let value = match kind {
        Kind::Movs | Kind::Lods | Kind::Cmps | Kind::Outs => core.read(source, size)?,
        Kind::Stos | Kind::Scas => core.register(RAX, size),
        Kind::Ins => {
            // The port is not read unless its data has somewhere to go.
            core.check_write(destination, size.into())?;
            core.port_in(port, size)?
        }
    };
    match kind {
        Kind::Movs | Kind::Stos | Kind::Ins => core.write(destination, size, value)?,
        Kind::Lods => core.set_register(RAX, size, value),
        Kind::Outs => core.port_out(port, size, value)?,
        Kind::Cmps | Kind::Scas => {
            let other = core.read(destination, size)?;
            core.state.rflags = alu::sub(value, other, size, core.state.rflags).1;
        }
    }
    Ok(())
}

fn advance(core: &mut Core, kind: Kind, width: u8, bytes: u64) {
    let step = if core.state.flag(DF) { bytes.wrapping_neg() } else { bytes };
    let registers: &[usize] = match kind {
        Kind::Movs | Kind::Cmps => &[RSI, RDI],
        Kind::Lods | Kind::Outs => &[RSI],
        Kind::Stos | Kind::Scas | Kind::Ins => &[RDI],
    };
    for &register in registers {
        core.set_register(register, width, core.state.gpr[register].wrapping_add(step));
    }
}

/// Does as much of a forward MOVS or STOS as lies in pages that plain copies can reach, in one
/// go. Returns the number of elements done, which may be zero.
fn run_in_page(core: &mut Core, decoded: &Decoded, kind: Kind, size: u8, count: u64) -> u64 {
    let plain = !core.state.flag(DF | TF) && decoded.address.size >= 4;
    if !plain || !matches!(kind, Kind::Movs | Kind::Stos) {
        return 0;
    }
    let (source, destination) = addresses(core, decoded);
    let mut room = left_in_page(destination);
    if kind == Kind::Movs {
        room = room.min(left_in_page(source));
    }
    let mut count = count.min((room / usize::from(size)) as u64) as usize;
    let Some(to) = core.plain_ram(destination, Access::Write) else { return 0 };
    if kind == Kind::Stos {
        to.fill(size, core.state.gpr[RAX] & mask(size), count);
    } else {
        let Some(from) = core.plain_ram(source, Access::Read) else { return 0 };
        // A destination just above the source must see the elements already written.
        let distance = to.address().wrapping_sub(from.address());
        count = (count as u64).min(distance / u64::from(size)) as usize;
        to.copy_from(from, count * usize::from(size));
    }
    count as u64
}
