//! Lets several accesses through one register share a TLB look-up.
//!
//! A *window* is a range of addresses, relative to a guest register, that has been found to lie in
//! one cached page. It holds until the register changes by an amount that is not known here.
//! Safety rests on that bookkeeping alone: the choice of which windows to open is only a guess.

use std::ops::Range;

use iced_x86::{FlowControl, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

use super::memory::Use;
use crate::bits::gpr::RSP;
use crate::bits::seg::FS;
use crate::decode::{Decoded, Place, general_register};
use crate::memory::Access;

/// The wider a window, the likelier it is to cross a page.
const WIDEST: i64 = 256;

#[derive(Clone, PartialEq, Eq)]
pub(super) struct Window {
    pub range: Range<i64>,
    pub access: Access,
}

impl Window {
    fn covers(&self, other: &Window) -> bool {
        (self.access == Access::Write || other.access == Access::Read)
            && self.range.start <= other.range.start
            && other.range.end <= self.range.end
    }

    fn moved(&self, by: i64) -> Self {
        Self { range: self.range.start + by..self.range.end + by, access: self.access }
    }

    fn joined(&self, other: &Window) -> Self {
        let (ours, theirs) = (&self.range, &other.range);
        let access = if other.access == Access::Write { Access::Write } else { self.access };
        Self { range: ours.start.min(theirs.start)..ours.end.max(theirs.end), access }
    }

    pub fn size(&self) -> i64 {
        self.range.end - self.range.start
    }
}

/// What an instruction does to the general registers, and its access through one of them.
#[derive(Clone)]
pub(super) struct Effect {
    /// A bit for each register that may change, other than by `step`.
    clobbered: u16,
    /// A register, and the constant that is added to it.
    step: Option<(u8, i64)>,
    access: Option<(u8, Window)>,
    /// The next instruction may not run.
    branches: bool,
}

impl Effect {
    pub fn of(decoded: &Decoded, factory: &mut InstructionInfoFactory) -> Self {
        let (instruction, info) = (&decoded.instruction, factory.info(&decoded.instruction));
        let reads = |access| matches!(access, OpAccess::Read | OpAccess::CondRead);
        let written = info.used_registers().iter().filter(|used| !reads(used.access()));
        let mut clobbered = written
            .filter_map(|used| general_register(used.register()))
            .fold(0, |all, n| all | 1 << n);

        let [first, second, _] = decoded.operands;
        let constant = decoded.immediate as i64;
        let step = match (instruction.mnemonic(), first.place, second.place) {
            _ if first.size != 8 => None,
            (Mnemonic::Add, Place::Register(n), Place::Immediate) => Some((n, constant)),
            (Mnemonic::Sub, Place::Register(n), Place::Immediate) => Some((n, -constant)),
            (Mnemonic::Push, ..) => Some((RSP as u8, -8)),
            (Mnemonic::Pop, ..) if instruction.op0_register() != Register::RSP => {
                Some((RSP as u8, 8))
            }
            _ => None,
        };
        if let Some((register, _)) = step {
            clobbered &= !(1 << register);
        }

        let access = match info.used_memory() {
            [used] if used.index() == Register::None && used.base().is_gpr64() => {
                let start = used.displacement() as i64;
                let range = start..start + used.memory_size().size() as i64;
                let access = if reads(used.access()) { Access::Read } else { Access::Write };
                let is_flat = used.segment().number() < FS;
                let is_string = instruction.op_kinds().any(|kind| kind == OpKind::MemoryESRDI);
                let base = general_register(used.base())
                    .filter(|_| is_flat && !is_string && !range.is_empty());
                base.map(|base| (base, Window { range, access }))
            }
            _ => None,
        };
        let flow = instruction.flow_control();
        if matches!(flow, FlowControl::Call | FlowControl::IndirectCall) {
            clobbered = u16::MAX;
        }
        Self { clobbered, step, access, branches: flow != FlowControl::Next }
    }

    /// How far `register` moves, if that is known.
    fn step_of(&self, register: u8) -> Option<i64> {
        let step = self.step.filter(|&(stepped, _)| stepped == register).map_or(0, |(_, by)| by);
        (self.clobbered & 1 << register == 0).then_some(step)
    }
}

/// The open window of each guest register.
#[derive(Default)]
pub(super) struct Windows([Option<Window>; 16]);

impl Windows {
    /// Where in the window of a guest register the access at `displacement` from that lies, if at all.
    pub fn place(&self, register: u8, displacement: i32, usage: Use) -> Option<i32> {
        let start = i64::from(displacement);
        let wanted = Window { range: start..start + i64::from(usage.size), access: usage.access };
        let open = self.0[usize::from(register)].as_ref().filter(|open| open.covers(&wanted))?;
        Some((start - open.range.start) as i32)
    }

    /// Opens a window for the first of `effects`, if a later one would use it too. The caller must
    /// then emit its check.
    pub fn open(&mut self, effects: &[Effect]) -> Option<(u8, Window)> {
        let (register, mut window) = effects.first()?.access.clone()?;
        let slot = &mut self.0[usize::from(register)];
        let is_near = i32::try_from(2 * window.range.start).is_ok();
        if !is_near || slot.as_ref().is_some_and(|open| open.covers(&window)) {
            return None;
        }
        let (mut moved, mut users, mut is_certain) = (0, 0, true);
        for effect in effects {
            if let Some((_, access)) = effect.access.as_ref().filter(|(base, _)| *base == register)
                && let wider = window.joined(&access.moved(moved))
                && wider.size() <= WIDEST
                // A look-up for writing sets the page's dirty bit.
                && (is_certain || wider.access == window.access)
            {
                (window, users) = (wider, users + 1);
            }
            let Some(step) = effect.step_of(register) else { break };
            moved += step;
            is_certain &= !effect.branches;
        }
        (users > 1).then(|| (register, slot.insert(window).clone()))
    }

    /// Follows an instruction that has been translated.
    pub fn advance(&mut self, effect: &Effect) {
        for (register, slot) in (0..).zip(&mut self.0) {
            if let Some(window) = slot {
                *slot = effect.step_of(register).map(|step| window.moved(-step));
            }
        }
    }
}
