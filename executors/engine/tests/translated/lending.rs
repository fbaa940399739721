//! A halted vCPU's code goes to one that lacks it, and its address translations do not.

use perfvisor_engine::Translation;
use perfvisor_engine::bits::gpr::{RAX, RBX, RSI};

use crate::support::assemble;
use crate::support::guest::{CODE_FRAME, DATA_FRAMES, Guest, USER_CS, pte};
use crate::support::state::DATA;

const BLOCKS: u64 = 500;

/// Runs the code in the guest's memory once. Returns RAX, RBX and the share that was translated.
fn run(guest: &mut Guest) -> (u64, u64, f64) {
    let counts = |guest: &Guest| {
        [guest.cpu.instructions(), guest.cpu.engine.translated_instructions()].map(|it| it as f64)
    };
    let before = counts(guest);
    guest.enter(USER_CS);
    (guest.cpu.state.gpr[RAX], guest.cpu.state.gpr[RSI]) = (0, DATA);
    guest.resume();
    let (after, gpr) = (counts(guest), guest.cpu.state.gpr);
    (gpr[RAX], gpr[RBX], (after[1] - before[1]) / (after[0] - before[0]))
}

#[test]
fn a_vcpu_borrows_code_and_still_sees_every_change() {
    if let Err(reason) = Translation::check_host() {
        return skip::because(reason);
    }
    let mut first = Guest::new();
    let mut second = first.sibling(1);
    first.cpu.engine.translation = Translation::WhenHot;
    second.cpu.engine.translation = Translation::WhenHot;
    let blocks = assemble!("add al, 1", "jmp 2f", "2:").repeat(BLOCKS as usize);
    first.load(&[&blocks[..], assemble!("mov rbx, [rsi]")].concat());
    first.write_u64(DATA_FRAMES[0], 10);
    first.write_u64(DATA_FRAMES[1], 11);
    assert_eq!(run(&mut first).2, 0.0);
    assert!((0..20).map(|_| run(&mut first)).last().unwrap().2 > 0.99);

    // The first keeps the old page in its TLB, as it may.
    second.map(DATA, DATA_FRAMES[1] | pte::USER);
    // It would take nine runs to translate the code itself.
    let (sum, word, translated) = (0..6).map(|_| run(&mut second)).last().unwrap();
    assert!((sum, word) == (BLOCKS % 256, 11) && translated > 0.8, "{sum} {word} {translated}");

    // The mail for the borrowed code goes with it.
    first.write(CODE_FRAME + 4 * (BLOCKS - 1), assemble!("add al, 3"));
    for guest in [&mut first, &mut second] {
        assert_eq!(run(guest).0, (BLOCKS + 2) % 256);
    }
}
