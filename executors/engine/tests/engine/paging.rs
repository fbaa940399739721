//! Page-table walks, permissions and the TLB (SDM Vol. 3A, "Paging").

use perfvisor_engine::Exception;
use perfvisor_engine::bits::gpr::{RAX, RBX, RCX, RDI, RSI, RSP};
use perfvisor_engine::bits::{cr0, cr4, efer};

use crate::support::assemble;
use crate::support::guest::pte::{A, D, G, P, PS, RW, US, USER, XD};
use crate::support::guest::{
    CODE_FRAME, DATA_FRAMES, FREE_FRAME, Guest, KERNEL_CS, PAGE, USER_CS, exception_with,
};
use crate::support::state::{CODE, DATA};

/// An address with page tables of its own, in the upper half.
const TARGET: u64 = 0xFFFF_8880_0000_0000;
const HOLE: u64 = DATA + 2 * PAGE;

// The bits of a page fault's error code.
const PRESENT: u16 = 1 << 0;
const WRITE: u16 = 1 << 1;
const FROM_USER: u16 = 1 << 2;
const RESERVED: u16 = 1 << 3;
const FETCH: u16 = 1 << 4;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Access {
    Read,
    Write,
    Fetch,
}

/// Makes one access to `TARGET`, and returns the error code if it faults.
fn attempt(guest: &mut Guest, cs: u16, access: Access) -> Option<u16> {
    let code = match access {
        Access::Read => assemble!("mov al, [rsi]"),
        Access::Write => assemble!("mov byte ptr [rsi + 2], 1"),
        Access::Fetch => assemble!("jmp rsi"),
    };
    guest.write(FREE_FRAME, assemble!("ud2"));
    guest.cpu.state.gpr[RSI] = TARGET;
    let exception = guest.run(cs, code);
    if exception.vector == Exception::UD {
        return None;
    }
    assert_eq!((exception.vector, guest.cpu.state.cr2 & !2), (Exception::PF, TARGET));
    exception.error_code
}

#[test]
fn every_level_can_withhold_every_right() {
    for (level, withheld, protections) in (1..=4)
        .flat_map(|level| [0, P, RW, US, XD].map(|bit| (level, bit)))
        .flat_map(|(level, bit)| (0..8).map(move |protections| (level, bit, protections)))
    {
        let [wp, smep, smap] = [1, 2, 4].map(|bit| protections & bit != 0);
        let mut guest = Guest::new();
        guest.map(TARGET, FREE_FRAME | USER);
        let entry = guest.entry(TARGET, level);
        guest.write_u64(entry, guest.read_u64(entry) ^ withheld);
        let state = &mut guest.cpu.state;
        state.cr0 ^= if wp { 0 } else { cr0::WP };
        state.cr4 |= if smep { cr4::SMEP } else { 0 } | if smap { cr4::SMAP } else { 0 };

        for cs in [KERNEL_CS, USER_CS] {
            let user = cs == USER_CS;
            guest.map(CODE, CODE_FRAME | P | if user { US } else { 0 });
            for access in [Access::Read, Access::Fetch, Access::Write, Access::Read] {
                let denied = withheld == P
                    || user && withheld == US
                    || match access {
                        Access::Fetch => withheld == XD || !user && withheld != US && smep,
                        _ if !user && withheld != US && smap => true,
                        Access::Write => withheld == RW && (user || wp),
                        Access::Read => false,
                    };
                let code = [
                    (withheld != P, PRESENT),
                    (access == Access::Write, WRITE),
                    (user, FROM_USER),
                    (access == Access::Fetch, FETCH),
                ];
                let code = code.iter().filter(|(set, _)| *set).map(|(_, bit)| bit).sum();
                assert_eq!(
                    attempt(&mut guest, cs, access),
                    denied.then_some(code),
                    "{access:?} from {cs:#x}, level {level} toggles {withheld:#x}, \
                     WP {wp}, SMEP {smep}, SMAP {smap}"
                );
            }
        }
    }
}

#[test]
fn the_kernels_translations_do_not_serve_the_user() {
    let mut guest = Guest::new();
    guest.map(TARGET, FREE_FRAME | P | RW);
    for access in [Access::Read, Access::Write, Access::Fetch] {
        assert_eq!(attempt(&mut guest, KERNEL_CS, access), None);
        assert!(attempt(&mut guest, USER_CS, access).is_some(), "{access:?}");
    }
}

#[test]
fn smap_follows_the_ac_flag() {
    let mut guest = Guest::new();
    guest.cpu.state.cr4 |= cr4::SMAP;
    guest.cpu.state.gpr[RSI] = DATA;
    let code = assemble!("stac", "inc byte ptr [rsi]", "clac", "inc byte ptr [rsi]");
    assert_eq!(guest.run(KERNEL_CS, code), exception_with(Exception::PF, PRESENT | WRITE));
    assert_eq!(guest.read_u64(DATA_FRAMES[0]), 1);
}

#[test]
fn reserved_bits_fault() {
    let expected = Some(PRESENT | FROM_USER | RESERVED);
    let mut guest = Guest::new();
    guest.map(TARGET, FREE_FRAME | USER | 1 << 45);
    assert_eq!(attempt(&mut guest, USER_CS, Access::Read), expected);

    guest.cpu.state.efer &= !efer::NXE;
    guest.map(TARGET, FREE_FRAME | USER | XD);
    assert_eq!(attempt(&mut guest, USER_CS, Access::Read), expected);

    let misaligned_large_page = guest.entry(TARGET, 2);
    guest.write_u64(misaligned_large_page, FREE_FRAME | USER | PS | 1 << 13);
    assert_eq!(attempt(&mut guest, USER_CS, Access::Read), expected);
}

#[test]
fn accessed_and_dirty_are_set() {
    let mut guest = Guest::new();
    guest.map(TARGET, FREE_FRAME | USER);
    let entries = [1, 2, 3, 4].map(|level| guest.entry(TARGET, level));
    assert_eq!(attempt(&mut guest, USER_CS, Access::Read), None);
    assert_eq!(entries.map(|entry| guest.read_u64(entry) & (A | D)), [A; 4]);
    assert_eq!(attempt(&mut guest, USER_CS, Access::Write), None);
    assert_eq!(entries.map(|entry| guest.read_u64(entry) & (A | D)), [A | D, A, A, A]);
}

/// Reads `RSI`, stores `RCX` to the entry at `RDI`, runs `flush` and reads again.
fn values_around(guest: &mut Guest, flush: &[u8]) -> (u64, u64) {
    let code = [assemble!("mov rax, [rsi]", "mov [rdi], rcx"), flush, assemble!("mov rbx, [rsi]")];
    guest.complete(KERNEL_CS, &code.concat());
    (guest.cpu.state.gpr[RAX], guest.cpu.state.gpr[RBX])
}

#[test]
fn flushes_drop_translations() {
    let invlpg = assemble!("invlpg [rsi]");
    let load_cr3 = assemble!("mov rdx, cr3", "mov cr3, rdx");
    let toggle_pge = assemble!("mov rdx, cr4", "xor dl, 0x80", "mov cr4, rdx");
    for (flush, global) in [(invlpg, 0), (invlpg, G), (load_cr3, 0), (toggle_pge, G)] {
        let mut guest = Guest::new();
        guest.cpu.state.cr4 |= cr4::PGE;
        guest.write_u64(FREE_FRAME, 1);
        guest.write_u64(FREE_FRAME + PAGE, 2);
        guest.map(TARGET, FREE_FRAME | P | global);
        guest.cpu.state.gpr[RDI] = guest.entry(TARGET, 1);
        (guest.cpu.state.gpr[RSI], guest.cpu.state.gpr[RCX]) = (TARGET, (FREE_FRAME + PAGE) | P);
        assert_eq!(values_around(&mut guest, flush), (1, 2));
    }
}

#[test]
fn invlpg_drops_the_whole_of_a_large_page() {
    const OFFSET: u64 = 0x1F_3000;
    let mut guest = Guest::new();
    guest.write_u64(FREE_FRAME + OFFSET, 1);
    guest.write_u64(OFFSET, 2);
    let entry = guest.entry(TARGET, 2);
    guest.write_u64(entry, FREE_FRAME | P | PS);
    let gpr = &mut guest.cpu.state.gpr;
    (gpr[RSI], gpr[RDI], gpr[RCX]) = (TARGET + OFFSET, entry, P | PS);
    assert_eq!(values_around(&mut guest, assemble!("invlpg [rsi - 0x100000]")), (1, 2));
}

#[test]
fn gigabyte_pages_translate() {
    let mut guest = Guest::new();
    guest.write_u64(FREE_FRAME + 8, 7);
    let entry = guest.entry(TARGET, 3);
    guest.write_u64(entry, USER | PS);
    guest.cpu.state.gpr[RSI] = TARGET + FREE_FRAME + 8;
    guest.complete(USER_CS, assemble!("mov rax, [rsi]"));
    assert_eq!(guest.cpu.state.gpr[RAX], 7);
}

#[test]
fn an_instruction_that_faults_on_its_second_page_has_no_effect() {
    let mut guest = Guest::new();
    guest.write_u64(DATA_FRAMES[1] + PAGE - 8, 0x1111_1111_1111_1111);
    for code in [
        assemble!("mov [rsi], rax"),
        assemble!("add [rsi], rax"),
        assemble!("lock xadd [rsi], rax"),
        assemble!("xchg [rsi], rax"),
        assemble!("shl qword ptr [rsi], 1"),
        assemble!("cmpxchg8b [rsi]"),
        assemble!("pop qword ptr [rsi]"),
        assemble!("stosq"),
    ] {
        guest.load(code);
        guest.enter(USER_CS);
        let gpr = &mut guest.cpu.state.gpr;
        (gpr[RAX], gpr[RSI], gpr[RDI], gpr[RSP]) = (!0, HOLE - 4, HOLE - 4, DATA);
        let before = (guest.cpu.state.gpr, guest.cpu.state.rflags);
        assert_eq!(guest.resume(), exception_with(Exception::PF, WRITE | FROM_USER), "{code:x?}");
        assert_eq!((guest.cpu.state.gpr, guest.cpu.state.rflags), before, "{code:x?}");
        assert_eq!((guest.cpu.state.rip, guest.cpu.state.cr2), (CODE, HOLE));
        assert_eq!(guest.read_u64(DATA_FRAMES[1] + PAGE - 8), 0x1111_1111_1111_1111);
    }
}

#[test]
fn a_repeated_move_stops_at_the_fault_and_goes_on_from_there() {
    let mut guest = Guest::new();
    guest.write(DATA_FRAMES[0], &[0x5A; 100]);
    let gpr = &mut guest.cpu.state.gpr;
    (gpr[RSI], gpr[RDI], gpr[RCX]) = (DATA, HOLE - 60, 100);
    assert_eq!(guest.run(USER_CS, assemble!("rep movsb")).vector, Exception::PF);
    let gpr = guest.cpu.state.gpr;
    assert_eq!((gpr[RSI], gpr[RDI], gpr[RCX]), (DATA + 60, HOLE, 40));

    guest.map(HOLE, FREE_FRAME | USER);
    assert_eq!(guest.resume().vector, Exception::UD);
    assert_eq!([32, 40].map(|at| guest.read_u64(FREE_FRAME + at)), [0x5A5A_5A5A_5A5A_5A5A, 0]);
}

#[test]
fn an_instruction_may_straddle_pages() {
    let code = assemble!("nop", "mov eax, 0x12345678", "ud2");
    let mut guest = Guest::new();
    guest.write(DATA_FRAMES[1] + PAGE - 3, &code[..3]);
    guest.write(FREE_FRAME, &code[3..]);
    guest.cpu.state.rip = HOLE - 3;
    assert_eq!(guest.resume(), exception_with(Exception::PF, FROM_USER | FETCH));
    assert_eq!((guest.cpu.state.rip, guest.cpu.state.cr2), (HOLE - 2, HOLE));

    for (frame, expected) in [(FREE_FRAME, 0x1234_5678), (FREE_FRAME + PAGE, 0x1234_AB78)] {
        guest.write(FREE_FRAME + PAGE, &[&[0xAB], &code[4..]].concat());
        guest.map(HOLE, frame | USER);
        guest.cpu.state.rip = HOLE - 3;
        assert_eq!((guest.resume().vector, guest.cpu.state.gpr[RAX]), (Exception::UD, expected));
    }
}

#[test]
fn addresses_must_be_canonical() {
    let mut guest = Guest::new();
    (guest.cpu.state.gpr[RSI], guest.cpu.state.gpr[RDI]) = (1 << 47, DATA);
    guest.write_u64(DATA_FRAMES[0], 1 << 47);
    for code in [
        assemble!("mov al, [rsi]"),
        assemble!("movups [rsi], xmm0"),
        assemble!("jmp rsi"),
        assemble!("call [rdi]"),
        assemble!("ret"),
    ] {
        guest.load(code);
        guest.enter(USER_CS);
        guest.cpu.state.gpr[RSP] = DATA;
        assert_eq!(guest.resume(), exception_with(Exception::GP, 0), "{code:x?}");
        assert_eq!((guest.cpu.state.rip, guest.cpu.state.gpr[RSP]), (CODE, DATA), "{code:x?}");
    }
}
