//! A stub's address space follows the guest's, as a TLB does.

use executor::UserExit;
use executor::bits::gpr::{RAX, RBX, RCX};
use executor::paging::PAGE_SIZE;
use executor::paging::entry::{ACCESSED, DIRTY, NO_EXECUTE, WRITABLE};

use super::guest::{AS_CODE, AS_DATA, CODE, DATA, Guest, host};
use crate::HostProcess;

#[test]
fn each_kind_of_flush_is_obeyed() {
    let mut guest = Guest::new(host!());
    for (value, is_whole) in [(1, false), (2, true), (3, false)] {
        guest.add_page(DATA, &[value], AS_DATA);
        if is_whole {
            guest.flushes.add_all()
        } else {
            guest.flushes.add_page(DATA)
        }
        assert_eq!(guest.load(DATA), Ok(value.into()));
    }
    guest.store(DATA, 4).unwrap();
    let place = guest.entry_of(DATA);
    guest.map(DATA, guest.read(place) & !WRITABLE);
    guest.flushes.add_page(DATA);
    assert_eq!((guest.store(DATA, 5), guest.load(DATA)), (Err(0b111), Ok(4)));
}

#[test]
fn accessed_and_dirty_bits_are_set_by_accesses_alone() {
    let mut guest = Guest::new(host!());
    let pages = [DATA, DATA + PAGE_SIZE];
    pages.iter().for_each(|&page| _ = guest.add_page(page, &[], AS_DATA & !(ACCESSED | DIRTY)));
    let bits = |guest: &mut Guest| {
        pages.map(|page| guest.entry_of(page)).map(|place| guest.read(place) & (ACCESSED | DIRTY))
    };
    guest.load(DATA).unwrap();
    assert_eq!(bits(&mut guest), [ACCESSED, 0]);
    guest.store(DATA, 1).unwrap();
    assert_eq!(bits(&mut guest), [ACCESSED | DIRTY, 0]);
}

#[test]
fn no_stub_writes_a_page_that_holds_code() {
    const STORE_AL_AT_RDI: &[u8] = &[0x88, 0x07];
    let mut guest = Guest::new(host!());
    let physical = guest.add_page(DATA, &[], AS_DATA & !NO_EXECUTE);
    guest.store(DATA, 0x050F).unwrap();
    // Another vCPU's engine decodes it.
    guest.watch.mark(physical / PAGE_SIZE, 1);
    assert_eq!((guest.execute(STORE_AL_AT_RDI), guest.state.rip), (UserExit::Trapped, CODE));

    assert_eq!((guest.run_from(DATA), guest.state.rip), (UserExit::Trapped, DATA));
    guest.write(physical, &[0x0F, 0xA2, 0x0F, 0x05]);
    guest.run_from(DATA);
    assert_eq!(guest.state.rip, DATA, "a CPUID that was written later has run natively");
}

#[test]
fn sensitive_instructions_never_run_on_any_kind_of_host() {
    let host = host!();
    let codes: [&[u8]; 7] = [
        &[0x0F, 0xA2],
        &[0x0F, 0x31],
        &[0x0F, 0x01, 0xF9],
        &[0x0F, 0x01, 0xD0],
        &[0xF3, 0x0F, 0xC7, 0xF8],
        &[0x0F, 0x03, 0xC1],
        &[0x0F, 0xAE, 0x23],
    ];
    for (faults, execute_only) in [(true, true), (true, false), (false, true), (false, false)] {
        let mut guest = Guest::new(host.with_only(faults, execute_only));
        guest.add_page(DATA, &[], AS_DATA);
        for code in codes {
            let gpr = &mut guest.state.gpr;
            (gpr[RAX], gpr[RCX], gpr[RBX]) = (1, 0, DATA);
            let exit = guest.execute(&[&[0x90; 64], code].concat());
            let place = if exit == UserExit::UnfitPage { CODE } else { CODE + 64 };
            assert_eq!((guest.state.rip, guest.state.gpr[RAX]), (place, 1), "{code:x?}");
            let can_trap = code == [0x0F, 0x31] || execute_only && host.has_execute_only();
            assert!(!can_trap || exit == UserExit::Trapped, "{code:x?}");
        }
    }
}

#[test]
fn a_hot_page_that_cannot_be_mapped_is_translated() {
    // It loads a constant, and then has XGETBV where it is never reached.
    const CODE_AND_DATA: &[u8] = &[0xB8, 7, 0, 0, 0, 0x0F, 0x05, 0x0F, 0x01, 0xD0];
    if !is_x86_feature_detected!("bmi2") {
        return skip::because("this host has no BMI2");
    }
    let mut guest = Guest::new(host!().with_only(false, false));
    assert_eq!(guest.execute(CODE_AND_DATA), UserExit::UnfitPage);
    let exit = (0..10_000).map(|_| guest.run_from(CODE)).find(|&exit| exit != UserExit::UnfitPage);
    assert_eq!(exit, Some(UserExit::Trapped));
    assert_eq!((guest.state.rip, guest.state.gpr[RAX]), (CODE + 5, 7));
    assert_eq!((guest.run_from(CODE + 7), guest.state.rip), (UserExit::Trapped, CODE + 7));
}

#[test]
fn a_patched_page_cannot_be_read() {
    const READ_THE_NEXT_BYTE: &[u8] = &[0x8A, 0x05, 0, 0, 0, 0];
    let mut guest = Guest::new(host!().with_only(false, true));
    guest.execute(&[&[0x90; 64], READ_THE_NEXT_BYTE, &[0x0F, 0xA2]].concat());
    assert!(guest.state.rip <= CODE + 64 && guest.state.gpr[RAX] == 0);
}

#[test]
fn scattered_pages_stay_within_the_limit_on_mappings() {
    const PAGES: u64 = 6000;
    // Adds up the first quadword of RCX pages from RDI on.
    const SUM: &[u8] = &[0x48, 0x03, 0x07, 0x48, 0x81, 0xC7, 0, 0x10, 0, 0, 0xE2, 0xF4];
    let mut guest = Guest::new(HostProcess { most_mappings: 1000, ..host!() });
    for page in (0..PAGES).rev() {
        guest.add_page(DATA + page * PAGE_SIZE, &page.to_le_bytes(), AS_DATA);
    }
    guest.add_page(CODE, &[], AS_CODE);
    for _ in 0..2 {
        (guest.state.gpr[RAX], guest.state.gpr[RCX], guest.state.gpr[7]) = (0, PAGES, DATA);
        assert_eq!(guest.execute(SUM), UserExit::Trapped);
        assert_eq!(guest.state.gpr[RAX], (0..PAGES).sum::<u64>());
    }
    if let Ok(maps) = std::fs::read_to_string(format!("/proc/{}/maps", guest.vcpu.stub_pid())) {
        assert!((100..1100).contains(&maps.lines().count()), "{}", maps.lines().count());
    }
}

#[test]
fn a_selector_that_is_loaded_reaches_the_guests_state_and_no_later_stretch() {
    use executor::bits::seg::{DS, ES, FS, GS};
    let mut guest = Guest::new(host!());
    for segment in [ES, DS, FS, GS] {
        // MOV to that register from EAX, and back.
        let modrm = 0xC0 | (segment as u8) << 3;
        guest.state.gpr[RAX] = crate::stub::USER_DATA.into();
        guest.execute(&[0x8E, modrm]);
        assert_eq!(guest.state.segments[segment].selector, crate::stub::USER_DATA, "{segment}");
        guest.state.segments[segment] = executor::Segment::null(0, 0);
        guest.execute(&[0x8C, modrm]);
        assert_eq!(guest.state.gpr[RAX], 0, "{segment}");
    }
}
