//! Atomics between vCPUs on several threads, and code that changes after it has run.

use std::thread;

use perfvisor_engine::Exception;
use perfvisor_engine::bits::gpr::{RAX, RBX, RDI, RSI};

use crate::support::assemble;
use crate::support::guest::{CODE_FRAME, DATA_FRAMES, Guest, PAGE, USER_CS, pte};
use crate::support::state::{CODE, DATA};

const VCPUS: u64 = 4;
/// Enough that each vCPU runs for several scheduler ticks, so that they overlap on any host.
const ROUNDS: u64 = 200_000;
/// Where a loop finds its count: R15.
const COUNT: usize = 15;

/// Runs `body` `ROUNDS` times on each vCPU at once, with `address` in RSI.
fn contend(address: u64, body: &[u8]) -> Guest {
    let guest = Guest::new();
    let count_down = assemble!("dec r15", "jz 2f", "jmp r14", "2:");
    guest.load(&[body, count_down].concat());
    thread::scope(|scope| {
        for id in 1..=VCPUS {
            let mut sibling = guest.sibling(id as u32);
            let gpr = &mut sibling.cpu.state.gpr;
            (gpr[RSI], gpr[14], gpr[COUNT]) = (address, CODE, ROUNDS);
            scope.spawn(move || {
                assert_eq!(sibling.resume().vector, Exception::UD);
                assert_eq!(sibling.cpu.state.gpr[COUNT], 0);
            });
        }
    });
    guest
}

#[test]
fn locked_updates_are_not_lost() {
    let guest = contend(
        DATA,
        assemble!(
            "lock inc qword ptr [rsi]",
            "lock sub dword ptr [rsi + 8], -1",
            "mov eax, 1",
            "lock xadd [rsi + 16], rax",
            "mov rax, [rsi + 24]",
            "2: lea rbx, [rax + 1]",
            "lock cmpxchg [rsi + 24], rbx",
            "jne 2b",
            "3: lea rbx, [rax + 1]",
            "lea rcx, [rdx + 1]",
            "lock cmpxchg16b [rsi + 32]",
            "jne 3b",
            "4: lea ebx, [rax + 1]",
            "mov ecx, edx",
            "lock cmpxchg8b [rsi + 48]",
            "jne 4b",
        ),
    );
    let counters = [0, 8, 16, 24, 32, 40, 48].map(|at| guest.read_u64(DATA_FRAMES[0] + at));
    assert_eq!(counters, [VCPUS * ROUNDS; 7]);
}

#[test]
fn locked_updates_across_a_page_boundary_are_not_lost() {
    let guest = contend(DATA + PAGE - 1, assemble!("lock inc dword ptr [rsi]"));
    let low = guest.read_u64(DATA_FRAMES[0] + PAGE - 8) >> 56;
    assert_eq!(guest.read_u64(DATA_FRAMES[1]) << 8 | low, VCPUS * ROUNDS);
}

#[test]
fn spin_locks_exclude() {
    let guest = contend(
        DATA,
        assemble!(
            "2: mov al, 1",
            "xchg [rsi], al",
            "test al, al",
            "jnz 2b",
            "inc qword ptr [rsi + 8]",
            "mov byte ptr [rsi], 0",
            "3: lock bts dword ptr [rsi + 16], 5",
            "jc 3b",
            "inc qword ptr [rsi + 24]",
            "lock btr dword ptr [rsi + 16], 5",
        ),
    );
    assert_eq!([8, 24].map(|at| guest.read_u64(DATA_FRAMES[0] + at)), [VCPUS * ROUNDS; 2]);
}

/// The sum of 1 to 1000.
const SUM: u64 = 500_500;

#[test]
fn a_store_changes_the_very_next_instruction() {
    let alias = DATA + 2 * PAGE;
    for store in [
        assemble!("mov [rdi], ecx"),
        assemble!("mov eax, ecx", "xchg [rdi], eax"),
        assemble!("mov eax, ecx", "stosd", "sub rdi, 4"),
        assemble!("movd xmm0, ecx", "movd [rdi], xmm0"),
        assemble!("push rcx", "mov rsi, rsp", "mov ecx, 4", "rep movsb", "sub rdi, 4", "pop rcx"),
    ] {
        // Through the code's own mapping, and through another.
        for base in [CODE, alias] {
            let mut guest = Guest::new();
            guest.map(alias, CODE_FRAME | pte::USER);
            let start = assemble!("mov ecx, 1000");
            let rest = assemble!("mov edx, 0", "add ebx, edx", "dec ecx", "jz 2f", "jmp r14", "2:");
            let immediate = (start.len() + store.len() + 1) as u64;
            let gpr = &mut guest.cpu.state.gpr;
            (gpr[RDI], gpr[14]) = (base + immediate, CODE + start.len() as u64);
            guest.complete(USER_CS, &[start, store, rest].concat());
            assert_eq!(guest.cpu.state.gpr[RBX], SUM, "{store:x?} at {base:#x}");
        }
    }
}

#[test]
fn a_page_that_was_written_as_data_can_become_code_again_and_again() {
    let mut guest = Guest::new();
    guest.write(DATA_FRAMES[0], assemble!("mov edx, 0", "ret"));
    guest.cpu.state.gpr[RSI] = DATA;
    let code = assemble!(
        "mov ecx, 1000",
        "2: mov [rsi + 1], ecx",
        "call rsi",
        "add ebx, edx",
        "dec ecx",
        "jnz 2b",
    );
    guest.complete(USER_CS, code);
    assert_eq!(guest.cpu.state.gpr[RBX], SUM);
}

#[test]
fn a_write_by_a_device_replaces_code() {
    let mut guest = Guest::new();
    guest.load(assemble!("mov ecx, 1000", "2: mov eax, 0", "dec ecx", "jnz 2b"));
    for value in 1..5 {
        guest.write(CODE_FRAME + 6, &[value]);
        guest.enter(USER_CS);
        guest.resume();
        assert_eq!(guest.cpu.state.gpr[RAX], u64::from(value));
    }
}

/// The manual's protocol: the writer sets a flag, and the reader serialises once it sees it.
#[test]
fn code_written_by_another_vcpu_is_seen_after_serialising() {
    let mut reader = Guest::new();
    let mut writer = reader.sibling(1);
    reader.write(DATA_FRAMES[1], assemble!("mov eax, 0", "ret"));
    reader.load(assemble!(
        "mov r8d, 1",
        "2: cmp [rsi], r8d",
        "jne 2b",
        "cpuid",
        "call rdi",
        "add r9d, eax",
        "mov [rsi + 4], r8d",
        "inc r8d",
        "cmp r8d, 100",
        "jbe 2b",
    ));
    reader.write(
        CODE_FRAME + PAGE,
        assemble!(
            "mov ecx, 1",
            "2: mov [rdi + 1], ecx",
            "mov [rsi], ecx",
            "3: cmp [rsi + 4], ecx",
            "jne 3b",
            "inc ecx",
            "cmp ecx, 100",
            "jbe 2b",
            "ud2",
        ),
    );
    writer.cpu.state.rip = CODE + PAGE;
    thread::scope(|scope| {
        for guest in [&mut reader, &mut writer] {
            (guest.cpu.state.gpr[RSI], guest.cpu.state.gpr[RDI]) = (DATA, DATA + PAGE);
            scope.spawn(|| assert_eq!(guest.resume().vector, Exception::UD));
        }
    });
    assert_eq!(reader.cpu.state.gpr[9], (1..=100).sum::<u64>());
}
