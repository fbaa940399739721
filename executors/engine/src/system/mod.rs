//! System instructions, segmentation and event delivery.

mod control;
mod debug;
mod far;
pub(crate) mod fault_trap;
mod flags;
pub(crate) mod interrupt;
mod io;
mod msr;
mod pebs;
mod segment;
mod syscall;

use iced_x86::{Instruction, Mnemonic};

use crate::Exception;
use crate::bits::seg;
use crate::cpu::Core;
use crate::decode::Handler;
use crate::fault::Fault;
use crate::interpret::Outcome;

/// The handler of a system instruction, or of a MOV, PUSH, POP, JMP or CALL that acts as one.
pub(crate) fn handler(instruction: &Instruction) -> Option<Handler> {
    use Mnemonic::*;
    let (first, second) = (instruction.op0_register(), instruction.op1_register());
    Some(match instruction.mnemonic() {
        Mov if first.is_cr() => control::move_to_control,
        Mov if second.is_cr() => control::move_from_control,
        Mov if first.is_dr() => debug::move_to_debug,
        Mov if second.is_dr() => debug::move_from_debug,
        Mov if first.is_segment_register() => segment::move_to_segment,
        Mov if second.is_segment_register() => segment::move_from_segment,
        Push if first.is_segment_register() => segment::push,
        Pop if first.is_segment_register() => segment::pop,
        Les => |c, d| segment::load_far_pointer(c, d, seg::ES),
        Lss => |c, d| segment::load_far_pointer(c, d, seg::SS),
        Lds => |c, d| segment::load_far_pointer(c, d, seg::DS),
        Lfs => |c, d| segment::load_far_pointer(c, d, seg::FS),
        Lgs => |c, d| segment::load_far_pointer(c, d, seg::GS),
        Lgdt | Lidt => segment::load_table,
        Sgdt | Sidt => segment::store_table,
        Lldt => segment::lldt,
        Ltr => segment::ltr,
        Sldt | Str => segment::store_system_selector,
        Lar | Lsl | Verr | Verw => segment::inspect,
        Swapgs => segment::swapgs,
        Rdfsbase => |c, d| segment::read_base(c, d, seg::FS),
        Rdgsbase => |c, d| segment::read_base(c, d, seg::GS),
        Wrfsbase => |c, d| segment::write_base(c, d, seg::FS),
        Wrgsbase => |c, d| segment::write_base(c, d, seg::GS),
        Jmp if instruction.is_jmp_far() || instruction.is_jmp_far_indirect() => far::jump,
        Call if instruction.is_call_far() || instruction.is_call_far_indirect() => far::call,
        Retf => far::ret,
        Iret => |c, d| far::iret(c, d, 2),
        Iretd => |c, d| far::iret(c, d, 4),
        Iretq => |c, d| far::iret(c, d, 8),
        Int => |c, d| interrupt::software(c, d, d.immediate as u8),
        Int3 => |c, d| interrupt::software(c, d, Exception::BP),
        Into => interrupt::into,
        Int1 => debug::int1,
        Syscall => syscall::syscall,
        Sysret => |c, d| syscall::sysret(c, d, false),
        Sysretq => |c, d| syscall::sysret(c, d, true),
        Sysenter => syscall::sysenter,
        Sysexit => |c, d| syscall::sysexit(c, d, false),
        Sysexitq => |c, d| syscall::sysexit(c, d, true),
        Pushf | Pushfd | Pushfq => flags::pushf,
        Popf | Popfd | Popfq => flags::popf,
        Cli => flags::cli,
        Sti => flags::sti,
        Clac => |c, _| flags::set_access_check(c, false),
        Stac => |c, _| flags::set_access_check(c, true),
        In => io::input,
        Out => io::output,
        Rdmsr => msr::rdmsr,
        Wrmsr => msr::wrmsr,
        Rdpmc => msr::rdpmc,
        Rdtsc => msr::rdtsc,
        Rdtscp => msr::rdtscp,
        Rdpid => |c, d| c.set(d, 0, c.state.tsc_aux),
        Cpuid => control::cpuid,
        // On AMD hosts, KVM rewrites the first as the second.
        Vmcall | Vmmcall => control::hypercall,
        Hlt => control::hlt,
        Pause => control::pause,
        Clts => control::clts,
        Lmsw => control::lmsw,
        Smsw => |c, d| c.set(d, 0, c.state.cr0),
        Invlpg => control::invlpg,
        Invd | Wbinvd | Wbnoinvd => |c, _| c.require_ring_0(),
        _ => return None,
    })
}

impl Core<'_> {
    pub(crate) fn require_ring_0(&self) -> Outcome {
        Fault::GP.unless(self.state.cpl() == 0)
    }
}
