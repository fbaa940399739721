//! Seeded random bytes as guest code, in the engine alone: it must neither panic nor hang.

use std::collections::BTreeSet;

use choices::Rng;
use iced_x86::{Decoder, DecoderOptions};
use perfvisor_engine::bits::{cr0, cr4, efer, rflags, seg};
use perfvisor_engine::{CpuState, Segment};

use crate::support::guest::{
    CODE_FRAME, DATA_FRAMES, FREE_FRAME, GDT, Guest, IDT, KERNEL_CS, KERNEL_SS, PAGE, PML4,
    RAM_SIZE, USER_CS, USER_SS, pte,
};
use crate::support::seeds;
use crate::support::state::{self, CODE, DATA, UserState};

/// How often each machine is pointed at a new instruction, and how long it may run from there.
const STARTS: usize = 400;
const BUDGET: u64 = 150;
/// Page tables of random entries, for the modes that the machine's own do not fit.
const RANDOM_TABLE: u64 = FREE_FRAME;

#[derive(Clone, Copy, Debug)]
enum Mode {
    Real,
    Protected { paging: bool },
    Compatibility,
    Long,
}

const CASES: [(Mode, u8); 9] = {
    let (flat, paged) = (Mode::Protected { paging: false }, Mode::Protected { paging: true });
    let (compatibility, long) = (Mode::Compatibility, Mode::Long);
    [
        (long, 0),
        (long, 3),
        (compatibility, 0),
        (compatibility, 3),
        (paged, 0),
        (paged, 3),
        (flat, 0),
        (flat, 3),
        (Mode::Real, 0),
    ]
};

/// Random bytes, with the prefixes and escapes that lead to the rarer instructions.
fn random_instruction(rng: &mut Rng, bitness: u32) -> Vec<u8> {
    const PREFIXES: &[u8] = &[0x66, 0x66, 0x67, 0xF0, 0xF2, 0xF3, 0x2E, 0x36, 0x64, 0x48, 0x4D];
    #[rustfmt::skip]
    const ESCAPES: &[&[u8]] = &[
        &[], &[], &[], &[], &[0x0F], &[0x0F], &[0x0F], &[0x0F, 0x00], &[0x0F, 0x01], &[0x0F, 0x38],
        &[0x0F, 0x3A], &[0x0F, 0xAE], &[0x0F, 0xC7], &[0xC4, 0xE2], &[0xC5], &[0xFF],
    ];
    /// WRMSR, RDMSR, moves to CR0, CR4 and DR7, XSETBV, SYSCALL, SYSRET and IRET.
    #[rustfmt::skip]
    const SYSTEM: &[&[u8]] = &[
        &[0x0F, 0x30], &[0x0F, 0x32], &[0x0F, 0x22, 0xC0], &[0x0F, 0x22, 0xE0], &[0x0F, 0x23, 0xF8],
        &[0x0F, 0x01, 0xD1], &[0x0F, 0x05], &[0x48, 0x0F, 0x07], &[0x48, 0xCF],
    ];
    if rng.u8(..16) == 0 {
        return rng.choice(SYSTEM).unwrap().to_vec();
    }
    loop {
        let mut bytes: Vec<u8> = (0..rng.u8(..3)).map(|_| *rng.choice(PREFIXES).unwrap()).collect();
        bytes.extend(*rng.choice(ESCAPES).unwrap());
        bytes.extend((0..12).map(|n| if n < 2 || rng.bool() { rng.u8(..) } else { 0 }));
        let instruction = Decoder::new(bitness, &bytes, DecoderOptions::NONE).decode();
        if !instruction.is_invalid() {
            bytes.truncate(instruction.len());
        } else if rng.u8(..16) != 0 {
            continue;
        }
        return bytes;
    }
}

/// A value that is likely to mean something: an address, a selector, an MSR or an extreme.
fn operand(rng: &mut Rng) -> u64 {
    #[rustfmt::skip]
    const MSRS: &[u64] = &[
        0xC1, 0x174, 0x186, 0x1D9, 0x277, 0x309, 0x38D, 0xDA0, 0x14CE,
        0xC000_0080, 0xC000_0082, 0xC000_0100, 0xC000_0101,
    ];
    const PLACES: &[u64] = &[GDT, IDT, PML4, CODE, DATA + PAGE, RAM_SIZE, 1 << 32, 1 << 47, 0];
    match rng.u8(..9) {
        8 => [cr0::PE | cr0::PG, cr4::PAE, efer::LME, 0][rng.usize(..4)] ^ 1 << rng.u8(..32),
        0 => rng.choice(MSRS).unwrap() + rng.u64(..3),
        1 => rng.u64(..0x60),
        2 => rng.choice(PLACES).unwrap().wrapping_add_signed(rng.i64(-0x10..0x10)),
        3 => DATA + rng.u64(..0x80) * 0x40,
        4 => DATA + rng.u64(..2 * PAGE),
        5 => rng.u64(..0x4_0000),
        _ => state::integer(rng),
    }
}

/// The machine's own state, moved to `mode` and `ring`, with random registers.
fn starting_state(rng: &mut Rng, base: &CpuState, mode: Mode, ring: u8) -> CpuState {
    let mut state = base.clone();
    let (cs, ss) = if ring == 0 { (KERNEL_CS, KERNEL_SS) } else { (USER_CS, USER_SS) };
    state.segments = [Segment::flat_data(ss); 6];
    state.segments[seg::CS] = Segment::flat_code(cs, matches!(mode, Mode::Long));
    state.gpr = std::array::from_fn(|_| operand(rng));
    state.gdtr.limit = 0x5F;
    let rare = if rng.u8(..8) == 0 { rflags::TF | rflags::NT | rflags::IOPL } else { 0 };
    state.rflags = rflags::FIXED | rng.u64(..) & (rflags::STATUS | rflags::DF | rflags::IF | rare);
    if !matches!(mode, Mode::Long) && rng.bool() {
        state.segments[[seg::CS, seg::SS][rng.usize(..2)]].attributes &= !Segment::DB;
    }
    match mode {
        Mode::Long | Mode::Compatibility => state.segments[seg::CS].base = CODE,
        Mode::Real => {
            state.segments = CpuState::default().segments;
            (state.cr0, state.efer) = (cr0::ET, 0);
            state.segments[seg::CS].base = CODE_FRAME;
        }
        Mode::Protected { paging } => {
            state.efer = rng.u64(..) & efer::NXE;
            state.cr0 ^= if paging { 0 } else { cr0::PG };
            state.cr3 = RANDOM_TABLE;
            state.cr4 = state.cr4 & !cr4::PAE | cr4::PSE;
            state.segments[seg::CS].base = CODE_FRAME;
        }
    }
    state
}

/// Returns how many instructions retired, and adds the mnemonics that were started from.
fn run_machine(
    rng: &mut Rng,
    (mode, ring): (Mode, u8),
    count: usize,
    mnemonics: &mut BTreeSet<iced_x86::Mnemonic>,
) -> u64 {
    let mut guest = Guest::new();
    let (mut bulk, xcr0) = (rng.fork(), guest.cpu.state.xcr0);
    let base = starting_state(rng, &guest.cpu.state, mode, ring);
    let mut starts = Vec::new();
    let mut code = Vec::new();
    while starts.len() < count {
        let bytes = random_instruction(rng, base.bitness());
        mnemonics.insert(Decoder::new(base.bitness(), &bytes, 0).decode().mnemonic());
        starts.push(code.len() as u64);
        code.extend(bytes);
    }
    let words = |rng: &mut Rng, count| -> Vec<u8> {
        (0..count).flat_map(|_| operand(rng).to_le_bytes()).collect()
    };
    let (descriptors, data, table) = (words(rng, 6), words(&mut bulk, 512), words(&mut bulk, 512));
    guest.write(CODE_FRAME, &code);
    guest.write(GDT + 0x30, &descriptors);
    guest.write_u64(GDT + 0x38 + rng.u64(..5) * 8, rng.u64(..) | 1 << 47);
    DATA_FRAMES.iter().for_each(|&frame| guest.write(frame, &data));
    guest.write(RANDOM_TABLE, &table);
    guest.write(RANDOM_TABLE, &((pte::USER | pte::PS) as u32).to_le_bytes());
    let fpu = UserState::random(&mut bulk).fpu;

    for start in starts {
        let state = &mut guest.cpu.state;
        *state = base.clone();
        state.gpr = std::array::from_fn(|_| operand(rng));
        state.rip = if state.is_64_bit() { CODE + start } else { start };
        state.fpu.0 = fpu;
        guest.cpu.pending_exception = None;
        guest.cpu.engine.flush_tlb();
        guest.board.interrupt = (rng.u8(..32) == 0).then(|| rng.u8(16..));
        let before = guest.cpu.instructions();
        let was_valid = guest.cpu.state.invalid_register(xcr0).is_none();
        guest.cpu.run(&mut guest.board, BUDGET);
        // A guest that could reach such a state could not be saved.
        assert_eq!(guest.cpu.state.invalid_register(xcr0).filter(|_| was_valid), None);
        assert!(guest.cpu.instructions() - before <= BUDGET, "the budget was overrun");
    }
    guest.cpu.instructions()
}

/// The fuzz harness. Returns how many instructions retired.
pub fn fuzz(input: &[u8]) -> u64 {
    let mut rng = Rng::from_bytes(input);
    let (case, count) = (rng.choice(CASES).unwrap(), rng.usize(1..=48));
    run_machine(&mut rng, case, count, &mut BTreeSet::new())
}

#[test]
fn the_fuzz_harness_runs_code() {
    assert!(choices::inputs(50, 4096).map(|input| fuzz(&input)).sum::<u64>() > 500);
}

/// Names the failing case, since a panic in the engine cannot.
struct Case(u64, Mode, u8);

impl Drop for Case {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("failed on seed {} in {:?}, ring {}", self.0, self.1, self.2);
        }
    }
}

#[test]
fn random_bytes_never_panic_or_hang() {
    for (mode, ring) in CASES {
        let mut mnemonics = BTreeSet::new();
        let mut retired = 0;
        for seed in seeds(100) {
            let _case = Case(seed, mode, ring);
            retired += run_machine(&mut Rng::with_seed(seed), (mode, ring), STARTS, &mut mnemonics);
        }
        // A set-up that faults at once would pass without testing anything.
        let starts = (seeds(100).count() * STARTS) as u64;
        assert!(retired > starts / 2, "{mode:?}, ring {ring}: only {retired} retired");
        eprintln!("{mode:?}, ring {ring}: {retired} retired, {} mnemonics", mnemonics.len());
    }
}
