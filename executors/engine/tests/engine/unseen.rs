//! What another executor does to memory and registers behind the engine's back.

use perfvisor_engine::Exception;
use perfvisor_engine::bits::gpr::{RAX, RCX, RDI, RSI};
use perfvisor_engine::bits::{cr0, cr4, msr};

use crate::support::assemble;
use crate::support::guest::pte::{A, D, G, P, RW, USER};
use crate::support::guest::{CODE_FRAME, FREE_FRAME, Guest, KERNEL_CS, PAGE, PML4};
use crate::support::state::CODE;

/// A word of data, and a function that adds to EAX. Each has page tables and a TLB slot of its own.
const WORD: u64 = 0xFFFF_8880_0432_1000;
const FUNCTION: u64 = 0xFFFF_9000_0560_0000;
const WORD_FRAME: u64 = FREE_FRAME;
const FUNCTION_FRAME: u64 = FREE_FRAME + PAGE;
/// Frames with other contents, that nothing maps yet.
const OTHER_WORD: u64 = FREE_FRAME + 2 * PAGE;
const OTHER_FUNCTION: u64 = FREE_FRAME + 3 * PAGE;
const OTHER_TABLE: u64 = FREE_FRAME + 4 * PAGE;

/// Runs as a sample does, and gives EAX or the vector of the fault.
fn sample(guest: &mut Guest) -> Result<u64, u8> {
    guest.enter(KERNEL_CS);
    (guest.cpu.state.gpr[RSI], guest.cpu.state.gpr[RDI]) = (WORD, FUNCTION);
    guest.cpu.engine.revalidate(&guest.cpu.vcpu.state);
    match guest.resume().vector {
        Exception::UD => Ok(guest.cpu.state.gpr[RAX]),
        vector => Err(vector),
    }
}

/// Makes `code` run for long enough that the engine thinks its pages worth keeping.
fn load_long(guest: &Guest, code: &[u8]) {
    guest.load(&[assemble!("mov edx, 2000", "2: dec edx", "jnz 2b"), code].concat());
}

/// A guest whose caches hold all that `code` uses.
fn warm(code: &[u8]) -> Guest {
    let mut guest = Guest::new();
    guest.map(WORD, WORD_FRAME | P | RW | G);
    guest.map(FUNCTION, FUNCTION_FRAME | USER);
    guest.write_u64(WORD_FRAME, 1);
    guest.write_u64(OTHER_WORD, 2);
    guest.write(FUNCTION_FRAME, assemble!("add eax, 10", "ret"));
    guest.write(OTHER_FUNCTION, assemble!("add eax, 20", "ret"));
    load_long(&guest, code);
    (0..4).for_each(|_| assert_eq!(sample(&mut guest), Ok(11)));
    guest
}

fn read_write_and_call() -> &'static [u8] {
    assemble!("mov eax, [rsi]", "mov [rsi + 8], eax", "call rdi")
}

fn edit_entry(guest: &mut Guest, linear: u64, level: u32, edit: impl Fn(u64) -> u64) {
    let entry = guest.entry(linear, level);
    guest.write_unseen(entry, &edit(guest.read_u64(entry)).to_le_bytes());
}

/// Makes `OTHER_TABLE` a copy of the top-level table.
fn copy_top_table(guest: &Guest) {
    let mut table = [0; PAGE as usize];
    guest.read(PML4, &mut table);
    guest.write_unseen(OTHER_TABLE, &table);
}

#[test]
fn every_change_is_seen_after_revalidation() {
    type Change = fn(&mut Guest);
    let changes: [(&str, Change, Result<u64, u8>); 9] = [
        ("nothing", |_| {}, Ok(11)),
        ("data moved", |guest| edit_entry(guest, WORD, 1, |old| old + 2 * PAGE), Ok(12)),
        ("code moved", |guest| edit_entry(guest, FUNCTION, 1, |old| old + 2 * PAGE), Ok(21)),
        ("code patched", |guest| guest.write_unseen(FUNCTION_FRAME + 2, &[30]), Ok(31)),
        ("read-only", |guest| edit_entry(guest, WORD, 1, |old| old & !RW), Err(Exception::PF)),
        ("table gone", |guest| edit_entry(guest, WORD, 3, |old| old & !P), Err(Exception::PF)),
        ("SMEP", |guest| guest.cpu.state.cr4 |= cr4::SMEP, Err(Exception::PF)),
        (
            "another address space",
            |guest| {
                copy_top_table(guest);
                let entry = guest.entry(WORD, 4) - PML4 + OTHER_TABLE;
                guest.write_unseen(entry, &[0; 8]);
                guest.cpu.state.cr3 = OTHER_TABLE;
            },
            Err(Exception::PF),
        ),
        (
            "a watchpoint on writes",
            |guest| (guest.cpu.state.dr[0], guest.cpu.state.dr7) = (WORD + 8, 0x1_0401),
            Err(Exception::DB),
        ),
    ];
    for (name, change, expected) in changes {
        let mut guest = warm(read_write_and_call());
        change(&mut guest);
        assert_eq!(sample(&mut guest), expected, "{name}");
    }
}

#[test]
fn write_protection_that_was_turned_on_applies() {
    let mut guest = warm(read_write_and_call());
    edit_entry(&mut guest, WORD, 1, |old| old & !RW);
    guest.cpu.state.cr0 &= !cr0::WP;
    (0..2).for_each(|_| assert_eq!(sample(&mut guest), Ok(11)));
    guest.cpu.state.cr0 |= cr0::WP;
    assert_eq!(sample(&mut guest), Err(Exception::PF));
}

#[test]
fn accessed_and_dirty_bits_that_were_cleared_are_set_again() {
    for bit in [A, D] {
        let mut guest = warm(read_write_and_call());
        // The second time, the TLB holds what the engine's own walk set.
        for _ in 0..2 {
            edit_entry(&mut guest, WORD, 1, |old| old & !bit);
            assert_eq!(sample(&mut guest), Ok(11));
            let entry = guest.entry(WORD, 1);
            assert_eq!(guest.read_u64(entry) & (A | D), A | D);
        }
    }
}

#[test]
fn a_global_page_that_was_walked_in_another_address_space_is_not_kept() {
    let mut guest = warm(read_write_and_call());
    copy_top_table(&guest);
    guest.cpu.state.cr4 |= cr4::PGE;
    guest.cpu.state.gpr[RCX] = OTHER_TABLE;
    guest.load(assemble!("mov rbx, cr3", "mov cr3, rcx", "mov eax, [rsi]", "mov cr3, rbx"));
    assert_eq!(sample(&mut guest), Ok(1));

    edit_entry(&mut guest, WORD, 4, |old| old & !P);
    guest.load(assemble!("mov eax, [rsi]"));
    assert_eq!(sample(&mut guest), Err(Exception::PF));
}

/// Past some number of pages the engine stops keeping track, and must then assume the worst.
#[test]
fn the_last_of_many_pages_is_checked_too() {
    let call_each = assemble!(
        "xor eax, eax",
        "mov rbx, rcx",
        "2: call rdi",
        "add rdi, 4096",
        "dec rbx",
        "jnz 2b"
    );
    for pages in [40, 120, 500] {
        let mut guest = Guest::new();
        for page in 0..pages {
            guest.map(FUNCTION + page * PAGE, (FREE_FRAME + page * PAGE) | USER);
            guest.write(FREE_FRAME + page * PAGE, assemble!("add eax, 1", "ret"));
        }
        load_long(&guest, call_each);
        guest.cpu.state.gpr[RCX] = pages;
        (0..2).for_each(|_| assert_eq!(sample(&mut guest), Ok(pages)));
        guest.write_unseen(FREE_FRAME + (pages - 1) * PAGE + 2, &[2]);
        assert_eq!(sample(&mut guest), Ok(pages + 1));
        edit_entry(&mut guest, FUNCTION + (pages - 1) * PAGE, 1, |_| 0);
        assert_eq!(sample(&mut guest), Err(Exception::PF));
    }
}

#[test]
fn beside_a_native_vcpu_a_serialising_instruction_finds_changed_code() {
    const SERIALISER: u64 = 0x100;
    for serialiser in [assemble!("cpuid"), assemble!("wrmsr")] {
        let mut guest = warm(read_write_and_call());
        guest.ram.expect_unseen_writes();
        let then = assemble!("xor eax, eax", "call rdi", "ud2");
        guest.write(CODE_FRAME + SERIALISER, &[serialiser, then].concat());
        guest.write_unseen(FUNCTION_FRAME + 2, &[30]);
        (guest.cpu.state.rip, guest.cpu.state.gpr[RCX]) = (CODE + SERIALISER, msr::STAR.into());
        assert_eq!(guest.resume().vector, Exception::UD);
        assert_eq!(guest.cpu.state.gpr[RAX], 30);
    }
}
