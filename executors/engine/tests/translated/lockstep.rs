//! Runs seeded random programs on the interpreter and the translator together, with the PMU on,
//! and compares everything that the guest could see each time that they stop.

use std::sync::LazyLock;

use choices::Rng;
use iced_x86::Code;
use perfvisor_engine::bits::gpr;
use perfvisor_engine::{Exception, Exit, Translation};

use crate::support::catalog::Family;
use crate::support::guest::{CODE_FRAME, DATA_FRAMES, Guest, KERNEL_CS, PAGE, USER_CS, pte};
use crate::support::program::Program;
use crate::support::state::{CODE, DATA, UserState};
use crate::support::{assemble, seeds};

const PERFEVTSEL0: u32 = 0x186;
const A_PMC0: u32 = 0x4C1;
const GLOBAL_STATUS: u32 = 0x38E;
const GLOBAL_CTRL: u32 = 0x38F;
const GLOBAL_STATUS_RESET: u32 = 0x390;
const LBR_CTL: u32 = 0x14CE;
const LBR_DEPTH: u32 = 0x14CF;
const LBR_ARRAYS: [u32; 3] = [0x1500, 0x1600, 0x1200];
const LER: [u32; 3] = [0x1DD, 0x1DE, 0x1E0];

/// Cycles, instructions, and all, taken and conditional branches, as umask and event.
const EVENTS: [u64; 5] = [0x003C, 0x00C0, 0x00C4, 0x20C4, 0x11C4];
/// INT and EN.
const COUNT_AND_INTERRUPT: u64 = 0x50_0000;
const USR: u64 = 1 << 16;
const OS: u64 = 1 << 17;
const COUNTER_MASK: u64 = (1 << 48) - 1;

/// The same machine twice: first on the interpreter, then on the translator.
struct Pair([Guest; 2]);

impl Pair {
    fn new() -> Option<Self> {
        if let Err(reason) = Translation::check_host() {
            skip::because(reason);
            return None;
        }
        let mut pair = Self([Guest::new(), Guest::new()]);
        pair.0[0].cpu.engine.translation = Translation::Off;
        Some(pair)
    }

    fn write_msr(&mut self, msr: u32, value: u64) {
        self.0.iter_mut().for_each(|guest| guest.cpu.pmu.write_msr(msr, value).unwrap());
    }

    /// Counts every event in the present ring, and records by a random filter.
    fn program_pmu(&mut self, rng: &mut Rng) {
        let (all, call_stack) = (0x7F_0007, 0x38_000F);
        let filtered = rng.u64(..0x80) << 16 | rng.u64(..4) << 1 | 1;
        self.write_msr(LBR_DEPTH, [8, 16, 32][rng.usize(..3)]);
        self.write_msr(LBR_CTL, [all, all, call_stack, filtered][rng.usize(..4)]);
        let ring = if self.0[0].cpu.state.cpl() == 0 { OS } else { USR };
        for (counter, event) in (0..).zip(EVENTS) {
            self.write_msr(PERFEVTSEL0 + counter, event | ring | COUNT_AND_INTERRUPT);
        }
        self.write_msr(GLOBAL_CTRL, (1 << EVENTS.len()) - 1);
        self.arm_overflow(rng);
    }

    /// Has one counter overflow soon.
    fn arm_overflow(&mut self, rng: &mut Rng) {
        let status = self.0[0].cpu.pmu.read_msr(GLOBAL_STATUS).unwrap();
        self.write_msr(GLOBAL_STATUS_RESET, status);
        let chosen = rng.u32(..EVENTS.len() as u32);
        for counter in 0..EVENTS.len() as u32 {
            let period = if counter == chosen { rng.u64(1..600) } else { 1 << 40 };
            self.write_msr(A_PMC0 + counter, period.wrapping_neg() & COUNTER_MASK);
        }
    }

    /// Runs both by steps of random length up to the next exception or PMI, and returns it.
    fn run(&mut self, rng: &mut Rng, undefined_flags: impl Fn(u64) -> u64) -> Exception {
        loop {
            let goal = self.0[0].cpu.instructions() + rng.u64(1..500);
            let tapped = if rng.u8(..4) == 0 { rng.usize(1..40) } else { 0 };
            self.0.iter_mut().for_each(|guest| guest.cpu.engine.tap.open(tapped));
            let [expected, found] = self.0.each_mut().map(|guest| {
                loop {
                    // A budget can also run out within a REP, and where is the engine's own affair.
                    let stop = guest.step(goal - guest.cpu.instructions());
                    if stop != Err(Exit::Budget) || guest.cpu.instructions() == goal {
                        break stop;
                    }
                }
            });
            assert_eq!(found, expected);
            self.compare(undefined_flags(self.0[0].cpu.state.rip));
            match expected {
                Ok(exception) => return exception,
                Err(exit) => assert_eq!(exit, Exit::Budget),
            }
        }
    }

    fn compare(&mut self, undefined_flags: u64) {
        let [expected, found] = self.0.each_mut().map(|guest| {
            guest.cpu.state.rflags &= !undefined_flags;
            let cpu = &guest.cpu;
            let entries = LBR_ARRAYS.into_iter().flat_map(|first| first..first + 32);
            let msrs =
                (A_PMC0..).take(EVENTS.len()).chain([GLOBAL_STATUS]).chain(LER).chain(entries);
            let pmu: Vec<_> = msrs.map(|msr| (msr, cpu.pmu.read_msr(msr).ok())).collect();
            (cpu.instructions(), cpu.engine.branches(), pmu, cpu.state.clone(), guest.data())
        });
        assert_eq!((found.0, found.1), (expected.0, expected.1), "instructions and branches");
        assert_eq!(found.2, expected.2, "the PMU's MSRs");
        assert_eq!(found.3, expected.3, "the registers");
        assert!(found.4 == expected.4, "the data pages differ");
        assert_eq!(
            self.0[1].cpu.engine.tap.branches(),
            self.0[0].cpu.engine.tap.branches(),
            "the host's run"
        );
    }

    /// Runs both past every PMI, to an exception of the program's own. Returns the PMIs' number.
    fn run_past_pmis(&mut self, rng: &mut Rng, undefined: impl Fn(u64) -> u64) -> (Exception, u64) {
        for pmis in 0.. {
            match self.run(rng, &undefined) {
                exception if exception.vector != Exception::NMI => return (exception, pmis),
                _ => self.0.iter_mut().for_each(|guest| guest.cpu.state.nmi_blocked = false),
            }
            self.arm_overflow(rng);
        }
        unreachable!()
    }

    /// Runs `code`, which starts `offset` bytes into the code's pages, up to an exception.
    fn run_code(&mut self, rng: &mut Rng, cs: u16, offset: u64, code: &[u8]) -> Exception {
        for guest in &mut self.0 {
            guest.write(CODE_FRAME + offset, code);
            guest.enter(cs);
            guest.cpu.state.rip += offset;
        }
        self.program_pmu(rng);
        self.run_past_pmis(rng, |_| 0).0
    }

    /// A test that the interpreter passes by doing all the work would show nothing.
    fn assert_translated_share(&self, least: f64) {
        let cpu = &self.0[1].cpu;
        let share = cpu.engine.translated_instructions() as f64 / cpu.instructions() as f64;
        assert!(share >= least, "only {share:.2} of the instructions ran as translated code");
        assert_eq!(self.0[0].cpu.engine.translated_instructions(), 0);
    }
}

/// Runs one program several times. Returns how many PMIs and faults it met.
fn run_random_program(pair: &mut Pair, rng: &mut Rng) -> (u64, u64) {
    static CODES: LazyLock<[Vec<Code>; 2]> =
        LazyLock::new(|| [Family::Integer.codes(), Family::ALL.map(Family::codes).concat()]);
    let (codes, length, warms_up) = (&CODES[rng.usize(..2)], rng.usize(20..300), rng.bool());
    let mut program = Program::random(rng, codes, length);
    pair.0.iter().for_each(|guest| guest.write(CODE_FRAME, program.bytes()));
    let (mut pmis, mut faults, translation) = (0, 0, pair.0[1].cpu.engine.translation);
    for run in 0..5 {
        // What has been interpreted once is translated in longer runs, past branches.
        let warm_up = run == 0 && warms_up;
        pair.0[1].cpu.engine.translation = if warm_up { Translation::Off } else { translation };
        if let Some((address, value)) = program.change_a_constant(rng) {
            pair.0.iter().for_each(|guest| guest.store_from_sibling(address, value));
        }
        let start = UserState::random(&mut rng.fork());
        pair.0.iter_mut().for_each(|guest| guest.start_program(&start));
        pair.program_pmu(rng);
        let undefined = |rip| program.undefined_flags_at(rip);
        pmis += pair.run_past_pmis(rng, undefined).1;
        faults += u64::from(pair.0[0].cpu.state.rip != program.end());
    }
    (pmis, faults)
}

/// The fuzz harness. Returns how many instructions ran as translated code.
pub fn fuzz(input: &[u8]) -> Option<u64> {
    let (mut pair, mut rng) = (Pair::new()?, Rng::from_bytes(input));
    pair.0[1].cpu.engine.translation =
        [Translation::Always, Translation::AlwaysAsElsewhere][rng.usize(..2)];
    run_random_program(&mut pair, &mut rng);
    Some(pair.0[1].cpu.engine.translated_instructions())
}

#[test]
fn the_fuzz_harness_runs_translated_code() {
    let translated: Option<u64> = choices::inputs(10, 4096).map(|input| fuzz(&input)).sum();
    assert!(translated.is_none_or(|count| count > 1000), "{translated:?}");
}

#[test]
fn random_programs_count_fault_and_record_alike() {
    run_random_programs(Translation::Always);
}

#[test]
fn so_they_do_with_the_code_for_another_vendors_cpu() {
    run_random_programs(Translation::AlwaysAsElsewhere);
}

fn run_random_programs(translation: Translation) {
    let Some(mut pair) = Pair::new() else { return };
    pair.0[1].cpu.engine.translation = translation;
    let (mut pmis, mut faults) = (0, 0);
    for seed in seeds(400) {
        eprintln!("seed {seed}");
        let met = run_random_program(&mut pair, &mut Rng::with_seed(seed));
        (pmis, faults) = (pmis + met.0, faults + met.1);
    }
    assert!(pmis > 100 && faults > 100 || seeds(400).count() < 400, "{pmis} PMIs, {faults} faults");
    pair.assert_translated_share(0.3);
}

#[test]
fn a_loop_runs_alike_wherever_a_page_boundary_cuts_it() {
    let Some(mut pair) = Pair::new() else { return };
    let code = assemble!(
        "mov ecx, 300",
        "xor eax, eax",
        "2: lea rdx, [rip + 3f]",
        "call rdx",
        "call 4f",
        "4: pop rdx",
        "add rax, [rip + 3f]",
        "test cl, 3",
        "jz 5f",
        "call 3f",
        "5: sub ecx, 1",
        "{{disp32}} jnz 2b",
        "ud2",
        "3: mov r15, 0x1122334455667788",
        "add rax, r15",
        "ret",
    );
    let mut rng = Rng::with_seed(0);
    for before in 0..=code.len() as u64 {
        let end = pair.run_code(&mut rng, USER_CS, PAGE - before, code);
        assert_eq!((end.vector, pair.0[1].cpu.state.gpr[gpr::RCX]), (Exception::UD, 0));
    }
    pair.assert_translated_share(0.3);
}

#[test]
fn a_straddling_instruction_follows_its_second_page() {
    let Some(mut pair) = Pair::new() else { return };
    // The page ends within the constant.
    let (head, tail) = assemble!("mov eax, 0x11111111", "ud2").split_at(3);
    let mut rng = Rng::with_seed(0);
    for (round, byte) in (0..).zip([0x22, 0x33, 0x22, 0x44]) {
        let frame = CODE_FRAME + (2 + round % 2) * PAGE;
        for guest in &mut pair.0 {
            if round == 0 {
                guest.write(CODE_FRAME + PAGE - 3, head);
            }
            guest.write(frame, &[&[byte; 2], &tail[2..]].concat());
            guest.map(CODE + PAGE, frame | pte::USER);
        }
        // The first run fills the TLB, and the later ones can use the translation.
        for _ in 0..8 {
            pair.run_code(&mut rng, USER_CS, PAGE - 3, &[]);
            let expected = u32::from_le_bytes([0x11, 0x11, byte, byte]);
            assert_eq!(pair.0[1].cpu.state.gpr[gpr::RAX], u64::from(expected));
        }
    }
    pair.assert_translated_share(0.1);
}

#[test]
fn a_branch_to_a_non_canonical_address_is_taken_back() {
    let Some(mut pair) = Pair::new() else { return };
    let branches = [
        assemble!("push rax", "jmp 2f", "2: jmp rax"),
        assemble!("push rax", "jmp 2f", "2: ret"),
        assemble!("push rax", "jmp 2f", "2: ret 24"),
        // The return address lands on a copy of itself, so memory cannot differ.
        assemble!("lea rdx, [rip + 3f]", "mov [rsp - 8], rdx", "call rax", "3:"),
    ];
    let mut rng = Rng::with_seed(0);
    for code in branches.repeat(8) {
        pair.0.iter_mut().for_each(|guest| guest.cpu.state.gpr[gpr::RAX] = 1 << 47);
        assert_eq!(pair.run_code(&mut rng, USER_CS, 0, code).vector, Exception::GP);
    }
    pair.assert_translated_share(0.1);
}

#[test]
fn two_accesses_that_share_a_tlb_slot_do_not_stall() {
    const ALIAS: u64 = DATA + PAGE + (1 << 28);
    let Some(mut pair) = Pair::new() else { return };
    for guest in &mut pair.0 {
        guest.map(ALIAS, DATA_FRAMES[0] | pte::USER);
        guest.cpu.state.gpr[gpr::RSI] = ALIAS;
    }
    let code =
        assemble!("mov ecx, 50", "2: push qword ptr [rsi]", "pop rax", "dec ecx", "jnz 2b", "ud2");
    assert_eq!(pair.run_code(&mut Rng::with_seed(0), USER_CS, 0, code).vector, Exception::UD);
    pair.assert_translated_share(0.1);
}

#[test]
fn accesses_that_share_a_look_up_run_alike_as_they_slide_over_a_page_boundary() {
    let Some(mut pair) = Pair::new() else { return };
    // The pages of `DATA` are not adjacent in RAM, and the one after them is not mapped.
    let code = assemble!(
        "2: mov rsp, rsi",
        "push rsi",
        "push rax",
        "add rax, [rsp + 24]",
        "sub rsp, 16",
        "mov [rsp + 3], eax",
        "pop rdx",
        "xor [rsi + 40], rdx",
        "add rsi, 3",
        "adc [rsi - 9], al",
        "xchg rsi, rdi",
        "inc byte ptr [rsi + 8]",
        "xchg rsi, rdi",
        "jmp 2b",
    );
    let mut rng = Rng::with_seed(0);
    let mut start = UserState::random(&mut rng);
    (start.gpr[gpr::RSI], start.gpr[gpr::RDI]) = (DATA + 64, DATA + PAGE + 7);
    pair.0.iter_mut().for_each(|guest| guest.start_program(&start));
    assert_eq!(pair.run_code(&mut rng, USER_CS, 0, code).vector, Exception::PF);
    pair.assert_translated_share(0.3);
}

#[test]
fn calls_and_returns_follow_their_pages_when_those_change() {
    let Some(mut pair) = Pair::new() else { return };
    let mut rng = Rng::with_seed(0);
    // The callee stops in mid-call. Both pages then change, and the return must see that.
    let caller = |add| [&[0xE8, 0xFB, 0x0F, 0, 0, 0x04, add][..], assemble!("ud2")].concat();
    let callee = |first| [&[0xB0, first][..], assemble!("ud2", "ret")].concat();
    for round in (0..24_u8).map(|round| round / 4) {
        let frames = [2, 4].map(|page| CODE_FRAME + (page + u64::from(round % 2)) * PAGE);
        for guest in &mut pair.0 {
            guest.map(CODE, CODE_FRAME | pte::USER);
            guest.map(CODE + PAGE, frames[1] | pte::USER);
            if round < 2 {
                guest.write(CODE_FRAME, &caller(0));
                guest.write(frames[0], &caller(10 + round));
                guest.write(frames[1], &callee(round));
            }
        }
        pair.run_code(&mut rng, USER_CS, 0, &[]);
        for guest in &mut pair.0 {
            guest.map(CODE, frames[0] | pte::USER);
            guest.cpu.state.rip += 2;
        }
        pair.run_past_pmis(&mut rng, |_| 0);
        assert_eq!(pair.0[1].cpu.state.gpr[gpr::RAX] as u8, 10 + 2 * (round % 2));
    }
    pair.assert_translated_share(0.1);
}

#[test]
fn the_kernels_flag_instructions_run_alike() {
    let Some(mut pair) = Pair::new() else { return };
    let code = assemble!(
        "mov ecx, 200",
        "2: cli",
        "stac",
        "std",
        "pushfq",
        "clac",
        "cld",
        "swapgs",
        "sti",
        "cmp ecx, 100",
        "pushfq",
        "pop rdx",
        "lea rax, [rdx + 2 * rax]",
        "pop rdx",
        "lea rax, [rdx + 2 * rax]",
        "dec ecx",
        "jnz 2b",
        "swapgs",
        "ud2",
    );
    pair.0.iter_mut().for_each(|guest| guest.cpu.state.kernel_gs_base = 0x1234);
    assert_eq!(pair.run_code(&mut Rng::with_seed(0), KERNEL_CS, 0, code).vector, Exception::UD);
    pair.assert_translated_share(0.3);
}

#[test]
fn long_runs_of_untaken_branches_and_calls_count_alike() {
    let Some(mut pair) = Pair::new() else { return };
    let code = assemble!(
        "mov ecx, 100",
        "2: test ecx, ecx",
        ".rept 40",
        "js 4f",
        ".endr",
        ".rept 5",
        "push rcx",
        "call 3f",
        "add rax, [rsp]",
        "pop r14",
        ".endr",
        "dec ecx",
        "jnz 2b",
        "4: ud2",
        "3: add [rsp + 8], rax",
        "ret",
    );
    // Once they have been interpreted, the blocks are translated together.
    let mut rng = Rng::with_seed(0);
    pair.0[1].cpu.engine.translation = Translation::WhenHot;
    assert_eq!(pair.run_code(&mut rng, USER_CS, 0, code).vector, Exception::UD);
    pair.assert_translated_share(0.3);
}

#[test]
fn a_write_that_is_branched_round_leaves_its_page_clean() {
    let Some(mut pair) = Pair::new() else { return };
    let code = assemble!(
        "mov ecx, 100",
        "2: mov rax, [r14]",
        "cmp ecx, 50",
        "jbe 3f",
        "mov [r14 + 8], rax",
        "3: cmp ecx, 51",
        "cmove r14, rsi",
        "dec ecx",
        "jnz 2b",
        "ud2",
    );
    // The second page is only ever read.
    for guest in &mut pair.0 {
        (guest.cpu.state.gpr[14], guest.cpu.state.gpr[gpr::RSI]) = (DATA, DATA + PAGE);
    }
    pair.0[1].cpu.engine.translation = Translation::WhenHot;
    assert_eq!(pair.run_code(&mut Rng::with_seed(0), USER_CS, 0, code).vector, Exception::UD);
    for guest in &mut pair.0 {
        let entry = guest.entry(DATA + PAGE, 1);
        assert_eq!(guest.read_u64(entry) & (pte::A | pte::D), pte::A);
    }
    pair.assert_translated_share(0.3);
}
