//! Translated code in a stub, in lockstep with the interpreter: state, counts and records.

use choices::Rng;
use executor::{Exits, Recording, UserExecutor, UserExit, UserTask};
use perfvisor_engine::bits::{cr4, gpr, seg};
use perfvisor_engine::{Exception, Exit, Segment};
use process::{HostProcess, ProcessVcpu, Zygote};
use vpmu::{Events, LbrStack, Ring, Vpmu, msr};

use crate::support::catalog::Family;
use crate::support::guest::{CODE_FRAME, DATA_FRAMES, Guest, PAGE, pte};
use crate::support::program::Program;
use crate::support::state::{CODE, DATA, Outcome, UserState};
use crate::support::{assemble, seeds};

/// Instructions, taken branches, all branches and conditional ones, in ring 3.
const EVENTS: [u64; 4] = [0x41_00C0, 0x41_20C4, 0x41_00C4, 0x41_11C4];

/// A value of IA32_LBR_CTL, and how many of the events are counted.
type Watching = (u64, usize);
const ALL_USER_BRANCHES: Watching = (0x3F_0005, 4);
const USER_CALL_STACK: Watching = (0x38_000D, 4);
const TAKEN_BRANCHES: Watching = (0, 2);
/// A stub keeps no log for this, unless it has had to before.
const INSTRUCTIONS: Watching = (0, 1);

struct Pair {
    interpreted: Guest,
    recorded: Guest,
    stubs: ProcessVcpu,
    exits: Exits,
    /// What has retired in the stubs.
    instructions: u64,
}

impl Pair {
    fn new() -> Option<Self> {
        let host =
            HostProcess::probe().map_err(|error| skip::because(format_args!("{error:#}"))).ok()?;
        let (mut interpreted, (mut recorded, file, memory)) =
            (Guest::new(), Guest::in_file(cpuid::Features::host()));
        for guest in [&mut interpreted, &mut recorded] {
            guest.cpu.state.cr4 |= cr4::FSGSBASE;
        }
        let (zygote, xcr0) = (Zygote::start(&file).unwrap(), recorded.cpu.state.xcr0);
        let stubs = ProcessVcpu::new(host, zygote, memory, recorded.ram.watch(), xcr0).unwrap();
        if !stubs.can_record(&Events::UNLIMITED) {
            skip::because("this host has no BMI2");
            return None;
        }
        Some(Self { interpreted, recorded, stubs, exits: Exits::default(), instructions: 0 })
    }

    fn both(&mut self) -> [&mut Guest; 2] {
        [&mut self.interpreted, &mut self.recorded]
    }

    /// Runs the code in both from `start`, up to its first exception. The stub is stopped after
    /// each `limit` ticks, and each time that it has used up `room`.
    #[track_caller]
    fn check(
        &mut self,
        start: &UserState,
        (lbr_ctl, events): Watching,
        limit: Option<u64>,
        room: Events,
        undefined: impl Fn(u64) -> u64,
    ) -> Option<String> {
        for guest in self.both() {
            guest.start_program(start);
            guest.cpu.pmu = Vpmu::new(guest.cpu.pmu.model());
            guest.cpu.pmu.write_msr(msr::IA32_LBR_CTL, lbr_ctl).unwrap();
            for (select, event) in (msr::IA32_PERFEVTSEL0..).zip(EVENTS).take(events) {
                guest.cpu.pmu.write_msr(select, event).unwrap();
            }
        }
        let Guest { cpu, board, .. } = &mut self.interpreted;
        while cpu.pending_exception.is_none() {
            cpu.engine.run_until(&mut cpu.vcpu, board, u64::MAX, &mut |_, _| true);
        }
        self.run_recorded(limit, room);

        let [expected, found] = self.both().map(ending);
        let mut report = expected.0.differences(&found.0, undefined(expected.0.rip));
        if (&expected.1, &expected.2) != (&found.1, &found.2) {
            report += &format!("{:x?}\n{:x?}\n", (expected.1, expected.2), (found.1, found.2));
        }
        (!report.is_empty()).then_some(report)
    }

    fn run_recorded(&mut self, limit: Option<u64>, room: Events) {
        let Guest { cpu, board, .. } = &mut self.recorded;
        cpu.state.segments[seg::CS] = Segment::flat_code(0x33, true);
        cpu.state.segments[seg::SS] = Segment::flat_data(0x2B);
        for segment in [seg::DS, seg::ES, seg::FS, seg::GS] {
            cpu.state.segments[segment].selector = 0;
        }
        while cpu.pending_exception.is_none() {
            let (state, pmu) = (&mut cpu.vcpu.state, &mut cpu.vcpu.pmu);
            let mut recording = Recording { room, retired: Events::default(), pmu };
            let task = UserTask { limit, recording: Some(&mut recording) };
            let exit = match self.stubs.accepts(state) {
                true => {
                    self.stubs
                        .run(state, &mut cpu.engine.flushes, board, task, &mut self.exits)
                        .unwrap()
                        .exit
                }
                false => UserExit::Trapped,
            };
            let retired = recording.retired;
            assert!(
                retired.instructions < room.instructions
                    && retired.taken_branches < room.taken_branches
            );
            assert!(retired.branches < room.branches && !cpu.pmu.retire(Ring::User, &retired));
            self.instructions += retired.instructions;
            match exit {
                UserExit::Interrupted => {}
                UserExit::Raised(exception) => cpu.pending_exception = Some(exception),
                _ => {
                    _ = cpu.engine.run_until(&mut cpu.vcpu, board, 1, &mut |_, _| true)
                        == Exit::Budget
                }
            }
        }
    }
}

/// The state at an exception, with its error code, address and counts, and the LBRs.
fn ending(guest: &mut Guest) -> (Outcome, Vec<u64>, LbrStack) {
    let Exception { vector, error_code } = guest.cpu.pending_exception.take().unwrap();
    let (state, data) = (&guest.cpu.state, guest.data());
    let counts = (0..4).map(|counter| guest.cpu.pmu.rdpmc(counter).unwrap());
    let address = if vector == Exception::PF { state.cr2 } else { 0 };
    let facts = counts.chain([error_code.unwrap_or(0).into(), address]).collect();
    let user = UserState { gpr: state.gpr, rflags: state.rflags, fpu: state.fpu.0, data };
    (Outcome { vector, rip: state.rip, state: user }, facts, guest.cpu.pmu.lbr().clone())
}

/// They have faults in mid-trace, accesses across pages, and code that they and a sibling rewrite.
#[test]
fn random_programs_match_the_interpreter() {
    check_random_programs([ALL_USER_BRANCHES, USER_CALL_STACK, TAKEN_BRANCHES]);
}

#[test]
fn random_programs_are_counted_with_no_log() {
    check_random_programs([INSTRUCTIONS; 3]);
}

fn check_random_programs(ways: [Watching; 3]) {
    let Some(mut pair) = Pair::new() else { return };
    let codes = [Family::Integer, Family::Integer, Family::Avx].map(Family::codes).concat();
    for seed in seeds(400) {
        let mut rng = Rng::with_seed(seed);
        let length = rng.usize(2..60);
        let mut program = Program::random(&mut rng, &codes, length);
        pair.both().iter().for_each(|guest| guest.write(CODE_FRAME, program.bytes()));
        for way in ways {
            let (start, undefined) =
                (UserState::random(&mut rng), |rip| program.undefined_flags_at(rip));
            if let Some(report) = pair.check(&start, way, None, Events::UNLIMITED, undefined) {
                panic!("seed {seed} differs from the interpreter:\n{program}{report}");
            }
            if let Some((address, value)) = program.change_a_constant(&mut rng) {
                pair.both().iter().for_each(|guest| guest.store_from_sibling(address, value));
            }
        }
    }
    assert!(pair.instructions > 20 * seeds(400).count() as u64, "{:?}", pair.exits);
}

/// A loop that is nearly all glue, at an address that no immediate can hold. It straddles two pages,
/// and ends with a return to an address that is not canonical.
#[test]
fn a_signal_at_any_point_and_a_full_log_lose_nothing() {
    const HIGH: u64 = 0x7F00_0000_0000;
    let code = assemble!(
        "2:",
        "add r11, rax",
        "push rdi",
        "call 3f",
        "lea rdx, [rip + 4f]",
        "xchg rdx, r11",
        "call r11",
        "mov r11, rdx",
        "add rsi, [rip + 0x2000]",
        "adc [rip + 0x2000], rdi",
        "mov ecx, ebx",
        "and ecx, 3",
        "jrcxz 5f",
        "test bl, 4",
        "jz 5f",
        "push [rip + 0x2000]",
        "pop rbp",
        "5:",
        "dec rbx",
        "jnz 2b",
        "bts rbx, 60",
        "push rbx",
        "ret 16",
        "3:",
        "rol rax, 3",
        "xor rax, r11",
        "ret 8",
        "4:",
        "lea rcx, [rip + 6f]",
        "jmp rcx",
        "6:",
        "sbb rdi, rsi",
        "ret",
    );
    let Some(mut pair) = Pair::new() else { return };
    for guest in pair.both() {
        for (page, frame) in
            [CODE_FRAME, CODE_FRAME + PAGE, DATA_FRAMES[0], DATA_FRAMES[1]].into_iter().enumerate()
        {
            guest.map(
                HIGH + page as u64 * PAGE,
                frame | pte::USER | if page < 2 { 0 } else { pte::XD },
            );
        }
        guest.write(CODE_FRAME, assemble!("jmp r15"));
        guest.write(CODE_FRAME + PAGE - 30, code);
        guest.map(DATA, DATA_FRAMES[0] | pte::USER | pte::XD);
    }
    let mut start = UserState::random(&mut Rng::with_seed(1));
    (start.gpr[15], start.gpr[gpr::RSP], start.gpr[gpr::RBX]) =
        (HIGH + PAGE - 30, DATA + 0x100, 1_500_000);
    let small = Events {
        instructions: 90_001,
        branches: 40_009,
        taken_branches: 7001,
        ..Events::UNLIMITED
    };
    for way in [INSTRUCTIONS, ALL_USER_BRANCHES] {
        pair.exits = Exits::default();
        assert_eq!(pair.check(&start, way, Some(30_000), Events::UNLIMITED, |_| 0x8D5), None);
        assert_ne!(pair.recorded.cpu.state.rip, CODE);
        assert!(pair.exits.timer > 100, "{:?}", pair.exits);
        assert!(way != INSTRUCTIONS || pair.exits.full_log == 0, "{:?}", pair.exits);
    }
    start.gpr[gpr::RBX] /= 10;
    assert_eq!(pair.check(&start, USER_CALL_STACK, None, small, |_| 0x8D5), None);
    assert!(pair.exits.full_log > 100, "{:?}", pair.exits);
}

/// Each return finds a host address that is missing, is another call's, or is torn by calls on a stack
/// that lies a few bytes off, 64 KiB away.
#[test]
fn returns_go_where_the_guests_stack_says() {
    let code = assemble!(
        "2:",
        "call 3f",
        "inc r8",
        "inc r9",
        "lea rdx, [rip + 4f]",
        "push rdx",
        "ret",
        "4:",
        "call 5f",
        "add r10, rbx",
        "dec rbx",
        "jnz 2b",
        "ud2",
        // This skips an instruction on every other return.
        "3:",
        "mov eax, ebx",
        "and eax, 1",
        "lea eax, [rax + 2 * rax]",
        "add [rsp], rax",
        "ret",
        "5:",
        "mov rbp, rsp",
        "mov eax, ebx",
        "and eax, 15",
        "lea rsp, [rsp + rax + 0x10000]",
        "call 6f",
        "mov rsp, rbp",
        "6:",
        "ret",
    );
    let Some(mut pair) = Pair::new() else { return };
    for guest in pair.both() {
        guest.write(CODE_FRAME, code);
        guest.map(DATA, DATA_FRAMES[0] | pte::USER | pte::XD);
        guest.map(DATA + 0x1_0000, DATA_FRAMES[1] | pte::USER | pte::XD);
    }
    let mut start = UserState::random(&mut Rng::with_seed(2));
    (start.gpr[gpr::RSP], start.gpr[gpr::RBX]) = (DATA + 0x100, 2000);
    for way in [INSTRUCTIONS, USER_CALL_STACK] {
        assert_eq!(pair.check(&start, way, None, Events::UNLIMITED, |_| 0x8D5), None);
        assert_eq!(pair.recorded.cpu.state.gpr[gpr::RBX], 0);
    }
    assert!(pair.exits.other > 100, "no torn address has faulted: {:?}", pair.exits);
}
