//! A guest process stays inside its own pages. Every act that is tried here is harmless.

use std::fs;
use std::sync::atomic::Ordering;
use std::thread;

use executor::UserExit;
use executor::bits::gpr::{RAX, RBP, RBX, RDI, RDX, RSI, RSP};
use executor::paging::PAGE_SIZE;
use executor::paging::entry::USER;
use zerocopy::IntoBytes;

use super::guest::{AS_DATA, CODE, DATA, Guest, MOMENT, host};
use crate::stub::layout::{PROGRAM, SCRIPT, SIGNAL_STACK};
use crate::stub::{Call, program};

const SECRET: &[u8; 8] = b"kernel's";
const NOT_PRESENT: u16 = 0b100;
const FORBIDDEN: u16 = 0b101;
const JUMP_TO_RCX: &[u8] = &[0xFF, 0xE1];
const SPIN: &[u8] = &[0xEB, 0xFE];

#[test]
fn no_system_call_reaches_the_host() {
    let mut guest = Guest::new(host!());
    guest.add_page(DATA, &[], AS_DATA);
    let (syscall, int_0x80) = ([0x0F, 0x05], [0xCD, 0x80]);
    // The last two are those that seccomp lets through unseen.
    for number in [libc::SYS_getpid, program::REPORT, libc::SYS_rt_sigreturn, 20, 335, 336] {
        for code in [syscall, int_0x80] {
            guest.state.gpr[RAX] = number as u64;
            assert_eq!(guest.execute(&code), UserExit::Trapped);
            assert_eq!((guest.state.rip, guest.state.gpr[RAX]), (CODE, number as u64));
        }
    }

    // The host's `time`, which would write the time of day.
    const VSYSCALL: u64 = 0xFFFF_FFFF_FF60_0400;
    (guest.state.gpr[1], guest.state.gpr[RDI]) = (VSYSCALL, DATA);
    guest.state.gpr[RSP] = DATA + 0x800;
    guest.store(DATA + 0x800, CODE).unwrap();
    (guest.state.gpr[1], guest.state.gpr[RDI]) = (VSYSCALL, DATA);
    guest.execute(JUMP_TO_RCX);
    assert_eq!((guest.state.rip, guest.state.gpr[RSP]), (VSYSCALL, DATA + 0x800));
    assert_eq!(guest.load(DATA), Ok(0));
}

#[test]
fn the_guests_kernel_and_its_other_processes_are_out_of_reach() {
    let mut guest = Guest::new(host!());
    guest.add_page(DATA, SECRET, AS_DATA);
    guest.add_page(DATA + PAGE_SIZE, SECRET, AS_DATA & !USER);
    guest.add_page(0xFFFF_8880_0000_0000, SECRET, AS_DATA & !USER);
    assert_eq!(guest.load(DATA), Ok(u64::from_le_bytes(*SECRET)));
    assert_eq!(guest.load(DATA + PAGE_SIZE), Err(FORBIDDEN));
    assert_eq!(guest.load(0xFFFF_8880_0000_0000), Err(FORBIDDEN));

    // There are more processes than stubs, so some get one that has held another.
    for _ in 0..40 {
        guest.state.cr3 = guest.allocate();
        guest.flushes.add_all();
        assert_eq!(guest.load(DATA), Err(NOT_PRESENT));
        guest.add_page(DATA, SECRET, AS_DATA);
        assert!(guest.load(DATA).is_ok());
    }
}

#[test]
fn a_stub_holds_nothing_of_the_vmms() {
    let (mut guest, ours) = (Guest::new(host!()), Box::new(*SECRET));
    for address in [(&raw const *ours).addr(), SECRET.as_ptr().addr(), (&raw const guest).addr()] {
        assert_eq!(guest.load(address as u64), Err(NOT_PRESENT));
    }
    let folder = format!("/proc/{}", guest.vcpu.stub_pid());
    let Ok(maps) = fs::read_to_string(format!("{folder}/maps")) else {
        return skip::because("only root can look into a stub");
    };
    let is_own = |line: &str| line.contains("/memfd:") || line.ends_with("[vsyscall]");
    assert!(maps.lines().all(is_own), "{maps}");
    let files = fs::read_dir(format!("{folder}/fd")).unwrap();
    let files: Vec<_> = files.map(|file| fs::read_link(file.unwrap().path()).unwrap()).collect();
    assert!(
        files.len() == 2 && files.iter().all(|file| is_own(&file.to_string_lossy())),
        "{files:?}"
    );
}

/// The guest comes with a script of its own, and with that call's arguments in its registers.
#[test]
fn no_jump_into_the_stubs_code_maps_a_page() {
    let host = host!();
    let used = program::CODE.iter().rposition(|&byte| byte != 0xCC).unwrap() as u64;
    let offsets: Vec<_> = (0..=used).collect();
    for offsets in offsets.chunks(15) {
        let mut guest = Guest::new(host);
        let kernels = guest.add_page(DATA + PAGE_SIZE, SECRET, AS_DATA & !USER);
        let wanted = DATA + 2 * PAGE_SIZE;
        let call = Call::map_ram(wanted..wanted + PAGE_SIZE, libc::PROT_READ, kernels);
        guest.add_page(DATA, [call; 8].as_bytes(), AS_DATA);
        let start = guest.state.clone();
        for &offset in offsets {
            guest.state = start.clone();
            guest.load(DATA).unwrap();
            let gpr = &mut guest.state.gpr;
            [gpr[RDI], gpr[RSI], gpr[RDX], gpr[10], gpr[8], gpr[9]] = call.arguments;
            (gpr[RAX], gpr[RBX], gpr[RBP], gpr[RSP]) = (call.number as u64, DATA, 8, DATA + 0x800);
            gpr[1] = guest.vcpu.region().at(PROGRAM.start + offset);
            guest.add_page(CODE, JUMP_TO_RCX, super::guest::AS_CODE);
            guest.flushes.add_all();
            guest.state.rip = CODE;
            guest.run(Some(MOMENT));

            guest.state = start.clone();
            assert_eq!(guest.load(wanted), Err(NOT_PRESENT), "after a jump to {offset:#x}");
        }
    }
}

#[test]
fn the_script_cannot_be_written() {
    let mut guest = Guest::new(host!());
    let script = guest.vcpu.region().at(SCRIPT.start);
    assert_eq!(guest.store(script, 1), Err(NOT_PRESENT | 0b10));
}

#[test]
fn a_guest_that_fills_its_signal_frame_is_still_interrupted() {
    const FILL: &[u8] = &[0xF3, 0xAA];
    let mut guest = Guest::new(host!());
    let gpr = &mut guest.state.gpr;
    (gpr[RAX], gpr[1]) = (0xFF, SIGNAL_STACK.end - SIGNAL_STACK.start);
    gpr[RDI] = guest.vcpu.region().at(SIGNAL_STACK.start);
    guest.add_page(CODE, &[FILL, SPIN].concat(), super::guest::AS_CODE);
    guest.state.rip = CODE;
    while guest.exits.timer < 3 || guest.state.rip == CODE {
        assert_eq!(guest.run(Some(MOMENT)), UserExit::Interrupted);
    }

    let (kicker, stop) = (guest.vcpu.kicker(), guest.machine.stop.clone());
    thread::scope(|scope| {
        scope.spawn(|| {
            while !stop.load(Ordering::SeqCst) {
                kicker.kick();
                thread::yield_now();
            }
        });
        while guest.exits.kick == 0 {
            assert_eq!(guest.run(None), UserExit::Interrupted);
        }
        stop.store(true, Ordering::SeqCst);
    });
}

#[test]
fn a_stub_that_is_stopped_goes_on_and_one_that_is_killed_is_replaced() {
    use rustix::process::{Pid, Signal, kill_process};
    let mut guest = Guest::new(host!());
    guest.add_page(DATA, SECRET, AS_DATA);
    let expected = guest.load(DATA);
    let stub = Pid::from_raw(guest.vcpu.stub_pid()).unwrap();
    for _ in 0..20 {
        kill_process(stub, Signal::STOP).unwrap();
        kill_process(stub, Signal::CONT).unwrap();
        assert_eq!(guest.load(DATA), expected);
    }
    kill_process(stub, Signal::KILL).unwrap();
    assert!(matches!(guest.execute(&[]), UserExit::Raised(fault) if fault.vector == 13));
    assert_eq!(guest.load(DATA), expected);
}
