//! Watchpoints beside translated code, and the debug exceptions that a load of SS holds back.

use perfvisor_engine::Exception;
use perfvisor_engine::bits::gpr::{RAX, RBX, RCX, RSI, RSP};
use perfvisor_engine::bits::{dr6, dr7, rflags};

use crate::support::assemble;
use crate::support::guest::{
    Guest, HANDLERS, IDT, KERNEL_CS, KERNEL_SS, USER_CS, USER_CS_32, USER_SS, exception,
};
use crate::support::state::{CODE, DATA};

const DB: Exception = exception(Exception::DB);
/// L0, for any access to the eight bytes at DR0.
const WATCH_0: u64 = 1 | 0b1011 << 16;
/// L1, for the instruction at DR1.
const BREAK_1: u64 = 1 << 2;

/// A guest with a watchpoint on `[rsi]`, which holds `selector`.
fn watching(selector: u16) -> Guest {
    let mut guest = Guest::new();
    (guest.cpu.state.gpr[RSI], guest.cpu.state.gpr[RAX]) = (DATA + 64, selector.into());
    (guest.cpu.state.gpr[RBX], guest.cpu.state.gpr[RCX]) = (dr7::FIXED | WATCH_0, 0);
    // The store puts the page in the TLB, which setting the watchpoint must undo.
    guest.complete(KERNEL_CS, assemble!("mov [rsi], rax", "mov dr0, rsi", "mov dr7, rbx"));
    guest
}

#[track_caller]
fn assert_trap(guest: &mut Guest, rip: u64) {
    assert_eq!((guest.resume(), guest.cpu.state.rip), (DB, rip));
    assert_eq!(guest.cpu.state.dr6 & dr6::BREAKPOINTS, 1);
}

#[test]
fn a_hot_loop_traps_at_each_hit_and_only_there() {
    let mut guest = watching(0);
    guest.load(assemble!(
        "2: inc ecx",
        "mov [rsi + 8], ecx",
        "test cl, 63",
        "jnz 2b",
        "mov [rsi - 8], ecx",
        "add [rsi + 4], ecx",
        "inc eax",
        "jmp 2b",
    ));
    guest.enter(USER_CS);
    for round in 0..40 {
        assert_trap(&mut guest, CODE + 16);
        assert_eq!([RAX, RCX].map(|r| guest.cpu.state.gpr[r]), [round, 64 * (round + 1)]);
    }
}

#[test]
fn a_string_instruction_traps_after_the_element_that_hit() {
    let mut guest = watching(0);
    guest.load(assemble!("lea rdi, [rsi - 10]", "mov ecx, 100", "rep stosb"));
    guest.enter(USER_CS);
    assert_trap(&mut guest, CODE + 9);
    assert_eq!(guest.cpu.state.gpr[RCX], 89);
}

#[test]
fn a_load_of_ss_holds_its_trap_for_one_instruction() {
    for (cs, code, offset) in [
        (USER_CS, assemble!("nop", "mov ss, [rsi]", "nop", "nop"), 4),
        (USER_CS, assemble!("mov ss, [rsi]", "jmp 2f", "nop", "2: nop"), 5),
        (USER_CS, assemble!("mov ss, [rsi]", ".byte 0xF1", "nop"), 3),
        (USER_CS, assemble!("mov ss, [rsi]", "mov ss, [rsi]", "mov ss, [rsi]"), 4),
        // POP SS.
        (USER_CS_32, assemble!("mov esp, esi", ".byte 0x17", "nop", "nop"), 4),
    ] {
        let mut guest = watching(USER_SS);
        guest.load(code);
        guest.enter(cs);
        assert_trap(&mut guest, CODE + offset);
    }
}

#[test]
fn the_held_trap_comes_before_the_first_instruction_of_a_handler() {
    let mut guest = watching(USER_SS);
    let state = &mut guest.cpu.state;
    (state.star, state.lstar) = (u64::from(KERNEL_CS) << 32, CODE + 0x100);
    guest.load(assemble!("mov ss, [rsi]", "syscall"));
    guest.enter(USER_CS);
    assert_trap(&mut guest, CODE + 0x100);
    assert_eq!(guest.cpu.state.cpl(), 0);

    let mut guest = watching(KERNEL_SS);
    // Without its interrupt stack, the frame of INT3 is out of the way of the next.
    let gate = IDT + 16 * u64::from(Exception::BP);
    guest.write_u64(gate, guest.read_u64(gate) & !(7 << 32));
    guest.load(assemble!("mov ss, [rsi]", "int3"));
    guest.enter(KERNEL_CS);
    let top = guest.cpu.state.gpr[RSP];
    assert_trap(&mut guest, HANDLERS + u64::from(Exception::BP));
    assert_eq!(guest.cpu.state.gpr[RSP], top - 40);
}

#[test]
fn a_load_of_ss_hides_the_next_breakpoint_and_its_own_step() {
    let mut guest = watching(USER_SS);
    (guest.cpu.state.dr[1], guest.cpu.state.dr7) = (CODE + 2, dr7::FIXED | BREAK_1);
    guest.complete(USER_CS, assemble!("mov ss, eax", "nop"));
    assert_eq!(guest.run(USER_CS, assemble!("mov ds, eax", "nop")), DB);

    guest.cpu.state.dr7 = dr7::FIXED;
    guest.load(assemble!("mov ss, eax", "nop", "nop"));
    guest.enter(USER_CS);
    guest.cpu.state.rflags |= rflags::TF;
    assert_eq!((guest.resume(), guest.cpu.state.rip), (DB, CODE + 3));
}
