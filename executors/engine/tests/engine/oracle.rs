//! Runs seeded random unprivileged code on both the engine and the host CPU, and compares them.

use std::collections::{BTreeMap, BTreeSet};

use choices::Rng;
use iced_x86::{Code, Instruction, Mnemonic as M, Register};
use perfvisor_engine::{Exception, Exit};

use crate::support::catalog::Family;
use crate::support::guest::Guest;
use crate::support::host::HostCpu;
use crate::support::program::Program;
use crate::support::seeds;
use crate::support::state::{
    DATA, FCW, GS_BASE, MXCSR, Outcome, ST, UserState, XMM, XSTATE_BV, YMM_UPPER,
};

/// Failures past this many are only counted.
const REPORTED: usize = 12;

/// What differs between the two, if anything does.
fn compare(program: &Program, host: &Outcome, engine: Result<Outcome, Exit>) -> Option<String> {
    let differences = match engine {
        Err(exit) => format!("  the engine stopped: {exit:?}\n"),
        Ok(mut engine) => {
            let faulting = || program.instructions().find(|it| it.ip() == host.rip);
            match host.vector {
                Exception::XM => {
                    excuse_simd_flags(faulting().unwrap().mnemonic(), host, &mut engine)
                }
                Exception::GP
                    if faulting().and_then(|it| refuses_only_mxcsr(&it, host)) == Some(true) =>
                {
                    excuse_x87(host, &mut engine);
                }
                _ => {}
            }
            host.differences(&engine, program.undefined_flags_at(host.rip))
        }
    };
    (!differences.is_empty()).then(|| format!("{program}{differences}"))
}

/// The engine finds unmasked SIMD exceptions by running masked, which hides two things.
fn excuse_simd_flags(faulting: M, host: &Outcome, engine: &mut Outcome) {
    const OVERFLOW_AND_UNDERFLOW: u8 = 0x18;
    const PRECISION: u8 = 0x20;
    const ALL: u8 = 0x3F;
    let flags = host.state.fpu[MXCSR];
    let excused = match faulting {
        // The step at which a dot product stops.
        M::Dpps | M::Dppd | M::Vdpps | M::Vdppd => ALL,
        // Whether a result that is out of range would be exact with an unbounded exponent.
        _ if flags & OVERFLOW_AND_UNDERFLOW != 0 => PRECISION,
        _ => 0,
    };
    engine.state.fpu[MXCSR] = engine.state.fpu[MXCSR] & !excused | flags & excused;
}

/// Whether this is an XRSTOR of an aligned area with a good header, which leaves one cause of #GP.
fn refuses_only_mxcsr(faulting: &Instruction, host: &Outcome) -> Option<bool> {
    matches!(faulting.mnemonic(), M::Xrstor | M::Xrstor64).then_some(())?;
    let address = faulting.virtual_address(0, 0, |register, _, _| match register {
        Register::GS => Some(GS_BASE),
        _ if register.is_segment_register() => Some(0),
        _ => Some(host.state.gpr[register.full_register().number()]),
    })?;
    let area = host.state.data.get(address.checked_sub(DATA)? as usize..)?;
    let (components, reserved) = area.get(XSTATE_BV..YMM_UPPER)?.split_first()?;
    Some(address % 64 == 0 && *components < 8 && reserved.iter().all(|&byte| byte == 0))
}

/// An XRSTOR that refuses its MXCSR has by then loaded the x87 state on Intel's cores. On AMD's,
/// and in the engine, it has loaded nothing.
fn excuse_x87(host: &Outcome, engine: &mut Outcome) {
    let is_intel = std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Genu";
    if !is_intel {
        return;
    }
    for part in [FCW..MXCSR, ST..XMM] {
        engine.state.fpu[part.clone()].copy_from_slice(&host.state.fpu[part]);
    }
}

/// Runs every encoding in `family` once for each seed. Each must agree, and be seen to retire.
fn check_each_instruction(family: Family, seed_count: u64, expected: &[M]) {
    let Some(mut host) = HostCpu::acquire() else { return };
    let mut guest = Guest::new();
    let codes = family.codes();
    let mut retired = BTreeSet::new();
    let mut failures = BTreeMap::<M, String>::new();
    for seed in seeds(seed_count) {
        let mut rng = Rng::with_seed(seed);
        for few_codes in codes.chunks(16) {
            let start = UserState::random(&mut rng);
            for &code in few_codes {
                let program = Program::single(&mut rng, code);
                let outcome = host.run(&program, &start);
                if outcome.rip == program.end() {
                    retired.insert(code);
                }
                if let Some(report) =
                    compare(&program, &outcome, guest.run_program(&program, &start))
                {
                    failures.entry(code.mnemonic()).or_insert_with(|| {
                        let (gpr, rflags, fpu) = (start.gpr, start.rflags, &start.fpu[..28]);
                        format!("seed {seed}, from {gpr:x?}, {rflags:#x}, {fpu:02x?}:\n{report}")
                    });
                }
            }
        }
    }
    let reports: String = failures.values().take(REPORTED).map(String::as_str).collect();
    assert!(failures.is_empty(), "these differ from the host: {:?}\n{reports}", failures.keys());

    let missed: Vec<_> = codes.iter().filter(|code| !retired.contains(code)).collect();
    let is_replay = seeds(seed_count).count() < seed_count as usize;
    assert!(is_replay || missed.is_empty(), "these never retired: {missed:?}");
    let mnemonics: BTreeSet<_> = codes.iter().map(|code| code.mnemonic()).collect();
    let absent: Vec<_> = expected.iter().filter(|name| !mnemonics.contains(name)).collect();
    assert!(absent.is_empty(), "the catalog has lost {absent:?}");
    eprintln!(
        "{family:?}: {} runs of {} encodings of {} mnemonics agree with the host",
        seeds(seed_count).count() * codes.len(),
        codes.len(),
        mnemonics.len(),
    );
}

#[test]
fn integer_instructions_match_the_host() {
    #[rustfmt::skip]
    check_each_instruction(Family::Integer, 200, &[
        M::Adc, M::Btc, M::Bsr, M::Cmovle, M::Cmpsb, M::Cmpxchg, M::Cmpxchg16b, M::Enter, M::Idiv,
        M::Imul, M::Lea, M::Movsq, M::Movsxd, M::Popcnt, M::Popfq, M::Rcr, M::Setp, M::Shld,
        M::Xadd, M::Xchg, M::Xlatb,
    ]);
}

#[test]
fn x87_and_mmx_instructions_match_the_host() {
    #[rustfmt::skip]
    check_each_instruction(Family::X87, 150, &[
        M::Emms, M::Fbstp, M::Fcmovbe, M::Fcomip, M::Fisttp, M::Fldenv, M::Fnsave, M::Fnstsw,
        M::Fprem1, M::Fsincos, M::Fxrstor64, M::Fxsave, M::Pmaddwd, M::Wait,
    ]);
}

#[test]
fn sse_instructions_match_the_host() {
    #[rustfmt::skip]
    check_each_instruction(Family::Sse, 100, &[
        M::Blendvps, M::Crc32, M::Cvtpi2ps, M::Ldmxcsr, M::Lddqu, M::Maskmovdqu, M::Maskmovq,
        M::Movnti, M::Pcmpestri, M::Pshufb, M::Sfence, M::Ucomisd,
    ]);
}

#[test]
fn avx_instructions_match_the_host() {
    if !is_x86_feature_detected!("avx2") {
        return skip::because("this host has no AVX2");
    }
    #[rustfmt::skip]
    check_each_instruction(Family::Avx, 60, &[
        M::Vaddpd, M::Vgatherqps, M::Vmaskmovps, M::Vpblendvb, M::Vpcmpistrm, M::Vpermq,
        M::Vzeroall, M::Vzeroupper,
    ]);
}

/// Runs programs with branches, loops and calls. Each runs several times from different states,
/// so that the engine meets it both cold and hot, and between runs another vCPU rewrites it.
fn check_programs(codes: &[Code], seed_count: u64) {
    const RUNS: usize = 6;
    let Some(mut host) = HostCpu::acquire() else { return };
    let mut guest = Guest::new();
    let mut finished = 0;
    for seed in seeds(seed_count) {
        let mut rng = Rng::with_seed(seed);
        let length = rng.usize(2..40);
        let mut program = Program::random(&mut rng, codes, length);
        for run in 0..RUNS {
            if run > 0
                && let Some((address, value)) = program.change_a_constant(&mut rng)
            {
                guest.store_from_sibling(address, value);
            }
            let start = UserState::random(&mut rng);
            let outcome = host.run(&program, &start);
            finished += usize::from(outcome.rip == program.end());
            let engine = match run {
                0 => guest.run_program(&program, &start),
                _ => guest.rerun_program(&start),
            };
            if let Some(report) = compare(&program, &outcome, engine) {
                panic!("run {run} of seed {seed} differs from the host:\n{report}");
            }
        }
    }
    let runs = seeds(seed_count).count() * RUNS;
    assert!(finished * 2 >= runs, "only {finished} of {runs} runs met no fault");
}

#[test]
fn integer_programs_match_the_host() {
    check_programs(&Family::Integer.codes(), 1500);
}

#[test]
fn mixed_programs_match_the_host() {
    check_programs(&Family::ALL.map(Family::codes).concat(), 1500);
}
