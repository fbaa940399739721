//! Exceptions, interrupts and ring changes.

use perfvisor_engine::bits::gpr::{R11, RAX, RBX, RCX, RSI, RSP};
use perfvisor_engine::bits::{dr6, dr7, rflags, seg};
use perfvisor_engine::{Exception, Exit};

use crate::support::assemble;
use crate::support::guest::{
    CODE_FRAME, Guest, IDT, KERNEL_CS, KERNEL_SS, USER_CS, USER_CS_32, USER_SS, exception,
    exception_with,
};
use crate::support::state::{CODE, DATA};

const GP: Exception = exception_with(Exception::GP, 0);
const GATE_PRESENT: u64 = 1 << 47;
const GATE_DPL_3: u64 = 3 << 45;

fn toggle_gate(guest: &Guest, vector: u8, bits: u64) {
    let gate = IDT + u64::from(vector) * 16;
    guest.write_u64(gate, guest.read_u64(gate) ^ bits);
}

/// The error code that names an IDT entry.
fn gate_error(vector: u8) -> u16 {
    u16::from(vector) << 3 | 2
}

#[test]
fn ring_3_may_not_run_privileged_instructions() {
    let mut guest = Guest::new();
    guest.cpu.state.gpr[RSI] = DATA;
    guest.cpu.state.gpr[RCX] = 0xC000_0080;
    for code in [
        assemble!("hlt"),
        assemble!("cli"),
        assemble!("sti"),
        assemble!("clts"),
        assemble!("in al, 0x80"),
        assemble!("outsb"),
        assemble!("mov rax, cr0"),
        assemble!("mov cr3, rax"),
        assemble!("mov cr8, rax"),
        assemble!("mov dr7, rax"),
        assemble!("lmsw ax"),
        assemble!("rdmsr"),
        assemble!("wrmsr"),
        assemble!("rdpmc"),
        assemble!("lgdt [rsi]"),
        assemble!("lidt [rsi]"),
        assemble!("lldt ax"),
        assemble!("ltr ax"),
        assemble!("invlpg [rsi]"),
        assemble!("wbinvd"),
        assemble!("swapgs"),
        assemble!("sysretq"),
    ] {
        assert_eq!((guest.run(USER_CS, code), guest.cpu.state.rip), (GP, CODE), "{code:x?}");
    }
}

#[test]
fn ring_3_cannot_raise_its_privilege() {
    let mut guest = Guest::new();
    let flags = assemble!("push 0x3002", "popfq", "pushfq", "pop rax");
    guest.complete(USER_CS, flags);
    assert_eq!(guest.cpu.state.gpr[RAX], rflags::IF | rflags::FIXED);

    let iret = assemble!("push 0x10", "push 0", "push 2", "push 8", "push 0", "iretq");
    assert_eq!(guest.run(USER_CS, iret), exception_with(Exception::GP, KERNEL_CS));
    let far_return = assemble!("push 8", "push 0", "retfq");
    assert_eq!(guest.run(USER_CS, far_return), exception_with(Exception::GP, KERNEL_CS));
    for load in [assemble!("mov eax, 0x10", "mov ss, ax"), assemble!("mov eax, 0x10", "mov ds, ax")]
    {
        assert_eq!(guest.run(USER_CS, load), exception_with(Exception::GP, KERNEL_SS));
    }
}

#[test]
fn software_interrupts_obey_the_gates_privilege_and_are_traps() {
    let mut guest = Guest::new();
    for (vector, code) in [(0x80, assemble!("int 0x80")), (Exception::BP, assemble!("int3"))] {
        assert_eq!(guest.run(USER_CS, code), exception_with(Exception::GP, gate_error(vector)));
        assert_eq!(guest.cpu.state.rip, CODE);
        toggle_gate(&guest, vector, GATE_DPL_3);
        assert_eq!(guest.run(USER_CS, code), exception(vector));
        assert_eq!(guest.cpu.state.rip, CODE + code.len() as u64);
    }
}

#[test]
fn undeliverable_exceptions_escalate() {
    const EXTERNAL: u16 = 1;
    let mut guest = Guest::new();
    toggle_gate(&guest, Exception::UD, GATE_PRESENT);
    let not_present = exception_with(Exception::NP, gate_error(Exception::UD) | EXTERNAL);
    assert_eq!(guest.run(USER_CS, &[]), not_present);

    toggle_gate(&guest, Exception::GP, GATE_PRESENT);
    assert_eq!(guest.run(USER_CS, assemble!("hlt")), exception_with(Exception::DF, 0));

    toggle_gate(&guest, Exception::DF, GATE_PRESENT);
    assert_eq!(guest.try_resume(), Err(Exit::TripleFault));
}

#[test]
fn an_unknown_instruction_is_reported_with_its_address_and_bytes() {
    let mut guest = Guest::new();
    guest.load(assemble!("nop", "rdpkru"));
    let Err(Exit::UnknownInstruction(report)) = guest.try_resume() else { panic!("no report") };
    assert_eq!(report.to_string(), "0x10000001: 0f 01 ee (RDPKRU, of PKU)");
    assert_eq!((guest.resume(), guest.cpu.state.rip), (exception(Exception::UD), CODE + 1));
}

#[test]
fn bytes_that_are_no_instruction_get_their_own_fault_and_no_report() {
    let ud = exception(Exception::UD);
    let padded = |prefix: u8, length: usize, tail: &[u8]| {
        [&vec![prefix; length - tail.len()], tail].concat()
    };
    let mut guest = Guest::new();
    for prefix in [0x66, 0x2E, 0x48] {
        let (add, bad_opcode) = (&[0x83, 0xC0, 1], &[0x06]);
        guest.complete(USER_CS, &padded(prefix, 15, add));
        for (code, fault) in [
            (padded(prefix, 16, add), GP),
            (padded(prefix, 40, add), GP),
            (padded(prefix, 16, bad_opcode), GP),
            (padded(prefix, 14, bad_opcode), ud),
            (padded(prefix, 15, &[0xF0, 0x90]), ud),
            (padded(prefix, 3, &[0x0F, 0x04]), ud),
        ] {
            assert_eq!(
                (guest.run(USER_CS, &code), guest.cpu.state.rip),
                (fault, CODE),
                "{code:x?}"
            );
        }
    }
}

#[test]
fn a_wild_address_through_ss_is_a_stack_fault() {
    let stack_fault = exception_with(Exception::SS, 0);
    let mut guest = Guest::new();
    for (code, fault) in [
        (assemble!("bts rbp, 60", "mov eax, [rbp]"), stack_fault),
        (assemble!("bts rsp, 60", "movups [rsp + 8], xmm0"), stack_fault),
        (assemble!("bts rsp, 60", "push rax"), stack_fault),
        (assemble!("bts rsi, 60", "push [rsi]"), GP),
        (assemble!("movaps xmm0, [rsp - 17]"), GP),
    ] {
        assert_eq!(guest.run(USER_CS, code), fault, "{code:x?}");
    }
}

#[test]
fn a_hypercall_gets_kvms_refusal() {
    let mut guest = Guest::new();
    for code in [assemble!("vmcall"), assemble!("vmmcall")] {
        for (cs, result) in [(KERNEL_CS, -1000), (USER_CS, -1), (USER_CS_32, 0xFFFF_FFFF)] {
            guest.complete(cs, code);
            assert_eq!(guest.cpu.state.gpr[RAX] as i64, result);
        }
    }
}

#[test]
fn syscall_and_sysret_round_trip() {
    let mut guest = Guest::new();
    let state = &mut guest.cpu.state;
    state.star = u64::from(USER_CS_32) << 48 | u64::from(KERNEL_CS) << 32;
    (state.lstar, state.fmask) = (CODE + 0x10, rflags::IF | rflags::CF);
    let code = assemble!(
        "2: stc",
        "syscall",
        "ud2",
        ".skip 0x10 - (. - 2b)",
        "mov eax, cs",
        "pushfq",
        "pop rbx",
        "sysretq",
    );
    assert_eq!(guest.run(USER_CS, code).vector, Exception::UD);
    let state = &guest.cpu.state;
    let user_flags = rflags::FIXED | rflags::IF | rflags::CF;
    assert_eq!((state.gpr[RAX], state.gpr[RBX]), (KERNEL_CS.into(), rflags::FIXED));
    assert_eq!((state.rip, state.gpr[R11], state.rflags), (CODE + 3, user_flags, user_flags));
    let selectors = [seg::CS, seg::SS].map(|register| state.segments[register].selector);
    assert_eq!(selectors, [USER_CS, USER_SS]);
}

#[test]
fn a_trap_is_taken_out_of_a_patched_handler_but_not_out_of_other_code() {
    const HLT: u8 = 0xF4;
    for (rewritten, left) in [(2, 0x90), (8, HLT)] {
        let guest = Guest::new();
        guest.load(&[0x90; 16]);
        let trap = guest.cpu.plant_trap(Exception::SS, CODE).unwrap();
        guest.write(CODE_FRAME + 1, &[0xCC; 8][..rewritten]);
        drop(trap);
        assert_eq!(guest.read_u64(CODE_FRAME) as u8, left);
    }
}

#[test]
fn iret_enters_32_bit_user_code() {
    let mut guest = Guest::new();
    let code = assemble!(
        "lea rbx, [rip + 2f]",
        "push 0x23",
        "push 0x1234",
        "push 0x202",
        "push 0x1B",
        "push rbx",
        "iretq",
        ".code32",
        "2: inc eax",
    );
    guest.complete(KERNEL_CS, code);
    let state = &guest.cpu.state;
    assert_eq!((state.cpl(), state.bitness(), state.gpr[RAX], state.gpr[RSP]), (3, 32, 1, 0x1234));
}

#[test]
fn an_interrupt_waits_for_the_instruction_after_sti() {
    let mut guest = Guest::new();
    guest.load(assemble!("inc eax", "sti", "inc eax", "inc eax"));
    guest.enter(KERNEL_CS);
    guest.cpu.state.rflags &= !rflags::IF;
    guest.board.interrupt = Some(0x40);
    assert_eq!((guest.resume(), guest.cpu.state.gpr[RAX]), (exception(0x40), 2));
}

#[test]
fn an_nmi_waits_for_iret() {
    let mut guest = Guest::new();
    guest.cpu.state.nmi_blocked = true;
    guest.board.nmi = true;
    let code = assemble!(
        "lea rbx, [rip + 2f]",
        "push 0x10",
        "push 0",
        "push 2",
        "push 8",
        "push rbx",
        "inc eax",
        "iretq",
        "2: inc eax",
    );
    assert_eq!(guest.run(KERNEL_CS, code), exception(Exception::NMI));
    assert_eq!((guest.cpu.state.gpr[RAX], guest.cpu.state.nmi_blocked), (1, true));
}

#[test]
fn the_trap_flag_steps() {
    let mut guest = Guest::new();
    let code = assemble!("push 0x302", "popfq", "inc eax", "jmp 2f", "nop", "2: addps xmm0, xmm0");
    guest.load(code);
    guest.enter(USER_CS);
    for offset in [8, 11, 14] {
        assert_eq!(
            (guest.resume(), guest.cpu.state.rip),
            (exception(Exception::DB), CODE + offset)
        );
        assert_ne!(guest.cpu.state.dr6 & dr6::BS, 0);
    }
}

#[test]
fn breakpoints_fault_and_watchpoints_trap() {
    const L0: u64 = 1 << 0;
    const L1: u64 = 1 << 2;
    /// R/W1 and LEN1: writes to four bytes.
    const WATCH_WRITES: u64 = 0b1101 << 20;
    let mut guest = Guest::new();
    let state = &mut guest.cpu.state;
    state.gpr[RSI] = DATA;
    (state.dr[0], state.dr[1]) = (CODE + 5, DATA + 12);
    state.dr7 = dr7::FIXED | L0 | L1 | WATCH_WRITES;
    guest.cpu.engine.flush_tlb();
    guest.load(assemble!("movups xmm0, [rsi]", "inc eax", "inc eax", "movups [rsi], xmm0", "nop"));
    guest.enter(USER_CS);
    for (offset, hit) in [(5, 0b01), (10, 0b10)] {
        assert_eq!(
            (guest.resume(), guest.cpu.state.rip),
            (exception(Exception::DB), CODE + offset)
        );
        assert_eq!(guest.cpu.state.dr6 & dr6::BREAKPOINTS, hit);
        guest.cpu.state.rflags |= rflags::RF;
    }
}

#[test]
fn a_loop_of_long_copies_does_not_hold_interrupts_off() {
    let mut guest = Guest::new();
    guest.load(assemble!("2: lea rdi, [rsp - 0x2000]", "mov ecx, 0x2000", "rep stosb", "jmp 2b"));
    guest.enter(USER_CS);
    let (mut last, mut slices) = (0, 0);
    guest.cpu.engine.run_until(&mut guest.cpu.vcpu, &mut guest.board, u64::MAX, &mut |_, cpu| {
        let retired = cpu.instructions() - std::mem::replace(&mut last, cpu.instructions());
        assert!(retired <= 4 * 128, "{retired} instructions ran between two polls");
        slices += 1;
        slices == 20
    });
}
