//! A kernel's stack, down to the registers of the user code that entered it.

use std::ops::Range;

use executor::bits::gpr::{RCX, RSP};
use vpmu::Ring;

use super::Linux;
use super::orc::{self, Orc, OrcCache, PT_REGS_SIZE, Step};
use super::task::Task;
use crate::guest::stack::{self, DEEPEST};
use crate::guest::{Registers, Space, is_user_address, page_of};

/// The top of the stack on which an interrupt from ring 3 arrives, in the task state segment.
const TSS_SP0: u64 = 4;
/// Where the entry code keeps the user's stack pointer in the task state segment: ring 2's place.
const TSS_SP2: u64 = 20;
/// Where each CPU has the stacks on which interrupts arrive.
const ENTRY_AREA: Range<u64> = 0xFFFF_FE00_0000_0000..0xFFFF_FE80_0000_0000;

pub struct KernelStack {
    /// The instruction's address, then for each caller an address within its CALL.
    pub addresses: Vec<u64>,
    pub user: Option<Registers>,
}

impl Linux {
    /// Unwinds a vCPU that stands still in ring 0.
    pub fn unwind(
        &self,
        kernel: &Space,
        registers: &Registers,
        task: Option<&Task>,
        cache: &mut OrcCache,
    ) -> KernelStack {
        let mut last = *registers;
        let addresses = match &self.orc {
            Some(orc) => self.follow(orc, kernel, &mut last, cache),
            None if self.has_frame_pointers => stack::walk(kernel, registers),
            None => vec![registers.rip],
        };
        let is_entering = addresses.len() == 1
            && self.orc.is_some()
            && self.system_call_entry.as_ref().is_some_and(|entry| entry.contains(&last.rip));
        let user = match last.ring {
            Ring::User => Some(last),
            Ring::Kernel if is_entering => before_system_call(kernel, last),
            Ring::Kernel if addresses.len() > 1 && ENTRY_AREA.contains(&last.gpr[RSP]) => {
                on_entry_stack(kernel, last)
            }
            Ring::Kernel => task.and_then(|task| saved_at_entry(kernel, task, last)),
        };
        let is_sound = |user: &Registers| {
            user.ring == Ring::User
                && is_user_address(user.rip)
                && task.is_none_or(|task| task.mm.is_some() && !task.is_kernel_thread)
        };
        KernelStack { addresses, user: user.filter(is_sound) }
    }

    fn follow(
        &self,
        orc: &Orc,
        kernel: &Space,
        frame: &mut Registers,
        cache: &mut OrcCache,
    ) -> Vec<u64> {
        let (mut address, mut addresses) = (frame.rip, Vec::new());
        while addresses.len() < DEEPEST / 2 {
            addresses.push(address);
            let entry = if self.placement.physical_of(address).is_some() {
                orc.find(kernel, address, cache)
            } else {
                match self.modules.as_ref().and_then(|all| all.orc_table(kernel, address)) {
                    Some(table) => table.find(kernel, address),
                    None => Some(orc.frame_pointer_entry()),
                }
            };
            address = match entry.and_then(|entry| orc.step(kernel, entry, frame)) {
                Some(Step::Call) => frame.rip.wrapping_sub(1),
                Some(Step::Interruption) if frame.ring == Ring::Kernel => frame.rip,
                _ => break,
            };
            if is_user_address(address) || !kernel.page(address).is_ok_and(|it| it.is_executable) {
                break;
            }
        }
        addresses
    }
}

/// The tables say nothing of the code that saves a system call's registers. Until it has, they are live.
fn before_system_call(kernel: &Space, mut frame: Registers) -> Option<Registers> {
    (frame.rip, frame.ring) = (frame.gpr[RCX], Ring::User);
    if !is_user_address(frame.gpr[RSP]) {
        frame.gpr[RSP] = kernel.word(frame.tss, TSS_SP2)?;
    }
    Some(frame)
}

/// The tables go astray while an interrupt's registers are being copied from there to the task's stack.
fn on_entry_stack(kernel: &Space, mut frame: Registers) -> Option<Registers> {
    let saved = kernel.word(frame.tss, TSS_SP0)?.wrapping_sub(PT_REGS_SIZE);
    (page_of(frame.gpr[RSP]) == page_of(saved) && frame.gpr[RSP] <= saved).then_some(())?;
    orc::restore_all(kernel, saved, &mut frame)?;
    Some(frame)
}

/// A task's user registers lie at the top of its kernel stack, whatever lies between.
fn saved_at_entry(kernel: &Space, task: &Task, mut frame: Registers) -> Option<Registers> {
    orc::restore_all(kernel, task.top_of_stack?.wrapping_sub(PT_REGS_SIZE), &mut frame)?;
    Some(frame)
}
