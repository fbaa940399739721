//! The fuzzer's harness: all that a hostile stub could leave in its slot and in its report.
//!
//! Random code is translated but never run. The harness writes what a run might have.

use choices::Rng;
use executor::bits::rflags::{IF, IOPL, VM};
use executor::bits::seg::{CS, FS, GS, SS};
use executor::paging::{Controls, PAGE_SIZE, is_canonical};
use executor::{Clock, Recording};
use vpmu::{Events, Ring, Vpmu, msr};
use zerocopy::IntoBytes;

use crate::HostProcess;
use crate::memory::Space;
use crate::record::{Arrival, Logging, Stop, UNLINKED};
use crate::stub::layout::{CODE as TRANSLATED, LOG, Region, SIGNAL_STACK, SPILLS};
use crate::stub::{KICK, Slot};
use crate::tests::guest::{AS_CODE, AS_DATA, CODE, DATA, Guest};
use crate::traps;

/// Words of a signal frame.
const R11: u64 = 8;
const RIP: u64 = 21;
const VECTOR: u64 = 25;
const SIGNAL: u64 = 38;
const CODE_OF_SIGNAL: u64 = 39;
const WORDS: u64 = 41;

/// A word that may well mean something.
fn word(rng: &mut Rng, region: Region) -> u64 {
    match rng.u8(..8) {
        0 => rng.u64(..32),
        1 => region.at(TRANSLATED.start + rng.u64(..0x1000)),
        2 => region.at(LOG.end + 0x100 - rng.u64(..0x1000)),
        3 if rng.bool() => region.at(rng.u64(..TRANSLATED.end)),
        3 => region.at(TRANSLATED.start + u64::from(UNLINKED) + rng.u64(..0x400)),
        4 => CODE + rng.u64(..3 * PAGE_SIZE),
        5 => DATA + rng.u64(..2 * PAGE_SIZE),
        6 => rng.u64(..32).wrapping_neg(),
        _ => rng.u64(..),
    }
}

/// Writes a stop near `entry` into the frame at `frame`, and then spoils anything writable.
fn scribble(rng: &mut Rng, slot: &Slot, region: Region, frame: u64, entry: u64, slots: u64) {
    let set = |offset: u64, value: u64| slot.write(offset, value.as_bytes());
    let signals = [libc::SIGSEGV, libc::SIGSYS, libc::SIGTRAP, libc::SIGALRM, libc::SIGILL, KICK];
    let log = LOG.end - 4 * slots;
    set(frame + 8 * RIP, entry + rng.u64(..64) * rng.u64(..4));
    set(frame + 8 * R11, region.at(log + 4 * rng.u64(..slots + 6)));
    set(frame + 8 * VECTOR, rng.choice([1, 3, 4, 13, 14]).unwrap());
    set(frame + 8 * SIGNAL, rng.choice(signals).unwrap() as u64);
    set(frame + 8 * CODE_OF_SIGNAL, rng.u64(..3));
    for n in 0..rng.u64(..=slots) {
        slot.write(log + 4 * n, (rng.u32(..) >> rng.u32(..20)).as_bytes());
    }
    for _ in 0..rng.u8(..8) {
        let offset = match rng.u8(..4) {
            0 => SPILLS.start + 8 * rng.u64(..20),
            1 => rng.u64(SIGNAL_STACK.end - 0x1000..SIGNAL_STACK.end - 8),
            _ => frame + 8 * rng.u64(..WORDS),
        };
        set(offset, word(rng, region));
    }
}

/// Returns how many of the reports were believed. Whatever they say, the guest stays in ring 3.
pub fn fuzz(host: HostProcess, input: &[u8]) -> usize {
    let (rng, mut guest) = (&mut Rng::from_bytes(input), Guest::new(host));
    for page in [CODE, CODE + PAGE_SIZE] {
        let mut bytes = [0; PAGE_SIZE as usize];
        rng.fork().fill(&mut bytes);
        guest.add_page(page, &bytes, AS_CODE);
    }
    guest.add_page(DATA, &[], AS_DATA);
    let Guest { vcpu, state: start, flushes, exits, .. } = &mut guest;
    let mut pmu = Vpmu::new(&"lbr".parse().expect("it is a model"));
    pmu.write_msr(msr::IA32_LBR_CTL, rng.choice([0x7F_0005, 0x38_000D]).unwrap()).unwrap();
    let (region, mut arrival, mut believed) = (vcpu.zygote.region, Arrival::FromOutside, 0);

    let logging =
        rng.choice([Logging::Off, Logging::Plain, Logging::Plain, Logging::Padded]).unwrap();
    for _ in 0..64 {
        let state = &mut start.clone();
        state.rip = CODE + rng.u64(..2 * PAGE_SIZE);
        let Some(index) = vcpu.prepare(state, flushes, Clock::ROUGH) else { break };
        let (slots, wanted) =
            (rng.u64(16..80), std::mem::replace(&mut arrival, Arrival::FromOutside));
        let lent = rng
            .bool()
            .then(|| vcpu.lend(index, state, wanted, (slots as usize, logging)))
            .flatten();
        let tenant = vcpu.tenants[index].as_mut().expect("it is prepared");
        let (slot, frames) = (&tenant.stub.slot, &mut vcpu.zygote.frames);
        frames.load(slot, state);
        scribble(rng, slot, region, frames.address() - region.at(0), state.rip, slots);
        let mut report = [frames.address(), 0, state.segments[GS].base, 0, 0, 0];
        if rng.u8(..4) == 0 {
            report[rng.usize(..6)] = word(rng, region);
        }

        let Some(signal) = frames.store(slot, report, state) else { continue };
        let space = Space { ram: &*vcpu.ram, controls: Controls::of(state) };
        let trap = traps::classify(&signal, state, space);
        if let Some((lent, translations)) = lent.zip(tenant.translations.as_mut()) {
            let (room, retired) = (Events::UNLIMITED, Events::default());
            let mut recording = Recording { room, retired, pmu: &mut pmu };
            let Some(stop) = translations.recover(slot, lent, state, &mut recording) else {
                continue;
            };
            if let Stop::Arrive(wanted) = stop {
                arrival = wanted;
            }
            let retired = recording.retired;
            _ = pmu.retire(Ring::User, &retired);
        }
        vcpu.serve(index, trap, state, exits);
        believed += 1;

        assert_eq!((state.cpl(), state.segments[CS].selector & 3), (3, 3));
        assert_eq!(state.segments[SS], start.segments[SS]);
        assert_eq!(state.rflags & (IF | IOPL | VM), IF);
        assert_eq!((state.cr0, state.cr3, state.cr4), (start.cr0, start.cr3, start.cr4));
        let addresses = [state.rip, state.segments[FS].base, state.segments[GS].base];
        assert!(addresses.into_iter().all(is_canonical), "{addresses:x?}");
    }
    believed
}

#[test]
fn no_report_takes_a_guest_out_of_ring_3() {
    let host = crate::tests::guest::host!();
    let believed: usize = choices::inputs(200, 256).map(|input| fuzz(host, &input)).sum();
    assert!(believed > 2000, "{believed}");
}
