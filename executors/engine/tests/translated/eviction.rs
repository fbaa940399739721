//! More code than the vCPUs' pool holds: each loses its oldest, to itself and to the others.

use perfvisor_engine::bits::gpr;
use perfvisor_engine::{Exception, Translation};

use crate::support::assemble;
use crate::support::guest::{CODE_FRAME, Guest, PAGE, USER_CS};

const STUB_SIZE: usize = 16;
const STUBS: usize = 40;

/// Appends a JMP or a CALL to `target`, which counts from the start of `code`.
fn branch(code: &mut Vec<u8>, opcode: u8, target: usize) {
    let distance = target as i32 - (code.len() as i32 + 5);
    code.push(opcode);
    code.extend(distance.to_le_bytes());
}

/// The first page never changes: a function that counts its calls, and stubs that jump to it or call
/// it. The others call the first `stubs` of those twice, with much other code in between.
fn program(stubs: usize) -> Vec<u8> {
    const JMP: u8 = 0xE9;
    const CALL: u8 = 0xE8;
    let mut code = assemble!("inc rax", "ret").to_vec();
    for stub in 1..=STUBS {
        code.resize(stub * STUB_SIZE, 0);
        branch(&mut code, [JMP, CALL][stub % 2], 0);
        code.extend(assemble!("ret"));
    }
    code.resize(PAGE as usize, 0);
    (1..=stubs).for_each(|stub| branch(&mut code, CALL, stub * STUB_SIZE));
    code.extend(assemble!("dec ecx", "jnz 2f", "ud2", "2:"));
    code.extend(assemble!("jo 2f", "2:").repeat(20_000));
    branch(&mut code, JMP, PAGE as usize);
    code
}

#[test]
fn links_into_evicted_code_are_undone() {
    if let Err(reason) = Translation::check_host() {
        return skip::because(reason);
    }
    // The pool is at its smallest with this many, and then holds about twelve rounds' code.
    let first = Guest::new();
    let mut guests: Vec<_> = (1..9).map(|id| first.sibling(id)).collect();
    first.write(CODE_FRAME, &program(0));
    for round in 1..=STUBS {
        first.write(CODE_FRAME + PAGE, &program(round)[PAGE as usize..]);
        let guest = &mut guests[usize::from((16..28).contains(&round))];
        guest.enter(USER_CS);
        let state = &mut guest.cpu.state;
        (state.rip, state.gpr[gpr::RAX], state.gpr[gpr::RCX]) = (state.rip + PAGE, 0, 2);
        assert_eq!(guest.resume().vector, Exception::UD);
        assert_eq!(guest.cpu.state.gpr[gpr::RAX], 2 * round as u64);
    }
    for cpu in guests[..2].iter().map(|guest| &guest.cpu) {
        assert!(cpu.engine.translated_instructions() * 10 > cpu.instructions() * 9);
    }
}
