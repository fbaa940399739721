//! What the host oracle cannot show of the FPU: control registers, page faults and other modes.

use cpuid::{Feature, Features};
use perfvisor_engine::bits::gpr::{RAX, RBX, RCX, RSI};
use perfvisor_engine::bits::{cr0, cr4, seg};
use perfvisor_engine::{CpuState, Exception, Exit, FpuState};

use crate::support::assemble;
use crate::support::guest::{CODE_FRAME, DATA_FRAMES, Guest, PAGE, USER_CS, USER_CS_32, pte};
use crate::support::state::{CODE, DATA, FSW, MXCSR, XMM, YMM_UPPER};

/// The first address after the data pages, where nothing is mapped.
const HOLE: u64 = DATA + 2 * PAGE;

/// The exception that the first instruction of `code` raises, if any.
fn first_fault(guest: &mut Guest, code: &[u8]) -> Option<u8> {
    let vector = guest.run(USER_CS, code).vector;
    (guest.cpu.state.rip == CODE).then_some(vector)
}

fn set_lanes(guest: &mut Guest, register: usize, lanes: [u32; 4]) {
    let bytes = lanes.map(u32::to_le_bytes).concat();
    guest.cpu.state.fpu.0[XMM + 16 * register..][..16].copy_from_slice(&bytes);
}

fn lanes(guest: &Guest, register: usize) -> [u32; 4] {
    let bytes = guest.cpu.state.fpu.0[XMM + 16 * register..].as_chunks().0;
    std::array::from_fn(|lane| u32::from_le_bytes(bytes[lane]))
}

fn has_avx2() -> bool {
    let present = is_x86_feature_detected!("avx2");
    if !present {
        skip::because("this host has no AVX2");
    }
    present
}

#[test]
fn control_registers_gate_each_class_of_instruction() {
    const UD: Option<u8> = Some(Exception::UD);
    const NM: Option<u8> = Some(Exception::NM);
    const OK: Option<u8> = None;
    let instructions = [
        assemble!("fld1"),
        assemble!("wait"),
        assemble!("paddb mm0, mm1"),
        assemble!("addps xmm0, xmm1"),
        assemble!("cvttss2si eax, dword ptr [rsi]"),
        assemble!("fxsave [rsi]"),
        assemble!("xsave [rsi]"),
        assemble!("xgetbv"),
        assemble!("crc32 eax, ebx"),
        assemble!("vaddps ymm0, ymm1, ymm2"),
    ];
    type Change = fn(&mut CpuState);
    let cases: [(Change, _); 7] = [
        (|_| {}, [OK; 10]),
        (|state| state.cr0 |= cr0::TS, [NM, NM, NM, NM, NM, NM, NM, OK, OK, NM]),
        (|state| state.cr0 ^= cr0::TS | cr0::MP, [NM, OK, NM, NM, NM, NM, NM, OK, OK, NM]),
        (|state| state.cr0 |= cr0::EM, [NM, OK, UD, UD, UD, NM, OK, OK, OK, OK]),
        (|state| state.cr4 &= !cr4::OSFXSR, [OK, OK, OK, UD, UD, OK, OK, OK, OK, OK]),
        (|state| state.cr4 &= !cr4::OSXSAVE, [OK, OK, OK, OK, OK, OK, UD, UD, OK, UD]),
        (|state| state.xcr0 = 0b11, [OK, OK, OK, OK, OK, OK, OK, OK, OK, UD]),
    ];
    for (case, (change, mut expected)) in cases.into_iter().enumerate() {
        if !is_x86_feature_detected!("avx") {
            expected[9] = UD;
        }
        let mut guest = Guest::new();
        guest.cpu.state.gpr[RSI] = DATA;
        change(&mut guest.cpu.state);
        assert_eq!(instructions.map(|code| first_fault(&mut guest, code)), expected, "case {case}");
    }
}

#[test]
fn what_the_guest_was_not_offered_does_not_run() {
    let features = Features::host().without(Feature::Aes).without(Feature::Avx2);
    let mut guest = Guest::with_features(features.without(Feature::Sse4a).without(Feature::Vaes));
    for code in [assemble!("aesenc xmm0, xmm1"), assemble!("vpaddb ymm0, ymm1, ymm2")] {
        assert_eq!(first_fault(&mut guest, code), Some(Exception::UD));
    }
    // A program that was built for another host may well use these, so they are reported.
    for code in [assemble!("extrq xmm0, xmm1"), assemble!("vaesenc ymm0, ymm1, ymm2")] {
        guest.load(code);
        guest.enter(USER_CS);
        assert!(matches!(guest.try_resume(), Err(Exit::UnknownInstruction(_))));
        assert_eq!(guest.resume().vector, Exception::UD);
    }
}

#[test]
fn an_unmasked_simd_exception_is_ud_without_osxmmexcpt() {
    let mut guest = Guest::new();
    guest.cpu.state.fpu.0[MXCSR..][..2].fill(0);
    let zero_by_zero = assemble!("divss xmm0, xmm0");
    assert_eq!(first_fault(&mut guest, zero_by_zero), Some(Exception::XM));
    guest.cpu.state.cr4 &= !cr4::OSXMMEXCPT;
    assert_eq!(first_fault(&mut guest, zero_by_zero), Some(Exception::UD));
    assert_eq!(lanes(&guest, 0), [0; 4]);
}

#[test]
fn an_invalid_image_from_outside_cannot_reach_the_host() {
    let mut guest = Guest::new();
    for byte in [0xFF, 0x80] {
        guest.cpu.state.fpu = FpuState([byte; FpuState::SIZE]);
        guest.complete(USER_CS, assemble!("fxam", "paddb mm0, mm1", "addps xmm0, xmm1"));
    }
    // AMD's bit for misaligned SSE operands is reserved on the guest's CPU.
    guest.cpu.state.gpr[RSI] = DATA;
    guest.write_u64(DATA_FRAMES[0], 0x2_1F80);
    assert_eq!(first_fault(&mut guest, assemble!("ldmxcsr [rsi]")), Some(Exception::GP));
}

#[test]
fn the_x87_pointers_are_the_guests() {
    let mut guest = Guest::new();
    guest.cpu.state.gpr[RSI] = DATA;
    guest.write_u64(DATA_FRAMES[0] + 0x400, 0x037B); // FCW with division by zero unmasked
    let code = assemble!(
        "fld1",
        "fldcw [rsi + 0x400]",
        "fdiv dword ptr [rsi + 0x404]", // at offset 8, as D8 B6
        "fxsave64 [rsi]",
        "paddb mm0, mm1",
    );
    assert_eq!(guest.run(USER_CS, code).vector, Exception::MF);
    let [words, ip, data] = [0, 8, 16].map(|offset| guest.read_u64(DATA_FRAMES[0] + offset));
    assert_eq!((words >> 48, ip, data), (0x0B6, CODE + 8, DATA + 0x404));

    guest.complete(USER_CS, assemble!("fnstenv [rsi]", "paddb mm0, mm1", "fxsave64 [rsi + 0x200]"));
    let mut pointers = [0; 16];
    guest.read(DATA_FRAMES[0] + 12, &mut pointers);
    let expected = [CODE as u32 + 8, 0x0B6 << 16, DATA as u32 + 0x404, 0xFFFF_0000];
    assert_eq!(pointers[..], expected.map(u32::to_le_bytes).concat());
    assert_eq!(guest.read_u64(DATA_FRAMES[0] + 0x208), CODE + 8);
}

#[test]
fn a_store_that_faults_changes_nothing() {
    let mut guest = Guest::new();
    guest.complete(USER_CS, assemble!("fldpi", "pcmpeqb xmm0, xmm0"));
    let before = guest.cpu.state.fpu.0[..512].to_vec();
    for (code, address) in [
        (assemble!("fstp qword ptr [rsi]"), HOLE - 4),
        (assemble!("movups [rsi], xmm0"), HOLE - 8),
        (assemble!("fnsave [rsi]"), HOLE - 8),
        (assemble!("fxsave [rsi]"), HOLE - 256),
        (assemble!("mov rdi, rsi", "maskmovdqu xmm0, xmm0"), HOLE - 8),
    ] {
        guest.cpu.state.gpr[RSI] = address;
        assert_eq!(guest.run(USER_CS, code).vector, Exception::PF);
        assert_eq!(guest.cpu.state.cr2 / PAGE, HOLE / PAGE);
        assert_eq!(guest.read_u64(DATA_FRAMES[1] + address % PAGE), 0);
        assert_eq!(guest.cpu.state.fpu.0[..512], before);
    }
}

#[test]
fn masked_moves_fault_only_on_the_selected_elements() {
    if !has_avx2() {
        return;
    }
    let mut guest = Guest::new();
    guest.cpu.state.gpr[RSI] = HOLE - 8;
    set_lanes(&mut guest, 0, [1, 2, 3, 4]);
    set_lanes(&mut guest, 1, [!0, !0, 0, 0]);
    let (store, load) =
        (assemble!("vmaskmovps [rsi], xmm1, xmm0"), assemble!("vpmaskmovd xmm2, xmm1, [rsi]"));
    guest.complete(USER_CS, &[store, load].concat());
    assert_eq!(lanes(&guest, 2), [1, 2, 0, 0]);

    set_lanes(&mut guest, 1, [0, 0, 0, !0]);
    for code in [store, load] {
        assert_eq!(first_fault(&mut guest, code), Some(Exception::PF));
        assert_eq!(guest.cpu.state.cr2, HOLE + 4);
    }
}

#[test]
fn a_gather_goes_on_after_a_fault() {
    if !has_avx2() {
        return;
    }
    let mut guest = Guest::new();
    guest.cpu.state.gpr[RSI] = HOLE;
    guest.write_u64(DATA_FRAMES[1] + PAGE - 8, 22 << 32 | 11);
    set_lanes(&mut guest, 0, [7; 4]);
    set_lanes(&mut guest, 1, [-2_i32 as u32, 0x1000_0000, 0, -1_i32 as u32]);
    set_lanes(&mut guest, 2, [!0, 0, !0, !0]);
    let gather = assemble!("vpgatherdd xmm0, [rsi + xmm1 * 4], xmm2");
    assert_eq!(first_fault(&mut guest, gather), Some(Exception::PF));
    assert_eq!((lanes(&guest, 0), lanes(&guest, 2)), ([11, 7, 7, 7], [0, 0, !0, !0]));

    guest.write_u64(DATA_FRAMES[0], 33);
    guest.write_u64(DATA_FRAMES[1] + PAGE - 8, 22 << 32 | 99);
    guest.map(HOLE, DATA_FRAMES[0] | pte::USER);
    assert_eq!(first_fault(&mut guest, gather), None);
    assert_eq!((lanes(&guest, 0), lanes(&guest, 2)), ([11, 7, 33, 22], [0; 4]));
}

#[test]
fn code_of_32_bits_runs_and_leaves_the_upper_registers_alone() {
    let mut guest = Guest::new();
    guest.cpu.state.gpr[RSI] = 0xDEAD << 32 | DATA;
    guest.cpu.state.gpr[RBX] = 21;
    let code = assemble!(
        ".code32",
        "cvtsi2sd xmm7, ebx",
        "addsd xmm7, xmm7",
        "movsd [esi], xmm7",
        "fld qword ptr [esi]",
        "fistp dword ptr [esi + 8]",
        "cvttsd2si ecx, qword ptr [esi]",
    );
    guest.complete(USER_CS_32, code);
    assert_eq!((guest.cpu.state.gpr[RCX], guest.read_u64(DATA_FRAMES[0] + 8)), (42, 42));

    if has_avx2() {
        guest.cpu.state.fpu.0[YMM_UPPER..].fill(1);
        guest.complete(USER_CS_32, assemble!(".code32", "vzeroupper"));
        assert_eq!(guest.cpu.state.fpu.0[YMM_UPPER..], [[0; 128], [1; 128]].concat());
    }
}

#[test]
fn real_mode_has_x87_and_sse() {
    let mut guest = Guest::new();
    guest.write(
        CODE_FRAME,
        assemble!(
            ".code16",
            "fninit",
            "fld1",
            "fistp word ptr [bx + si]",
            "movd xmm0, [bx + si]",
            "pslld xmm0, 4",
            "movd eax, xmm0",
            "hlt",
        ),
    );
    let state = &mut guest.cpu.state;
    *state = CpuState { rip: 0, cr4: cr4::OSFXSR, ..CpuState::default() };
    state.segments[seg::CS].base = CODE_FRAME;
    state.segments[seg::DS].base = DATA_FRAMES[0];
    (state.gpr[RBX], state.gpr[RSI]) = (0xFFF0, 0x20);
    guest.cpu.engine.flush_tlb();
    assert_eq!(guest.cpu.run(&mut guest.board, 100), Exit::Halted);
    assert_eq!((guest.cpu.state.gpr[RAX], guest.read_u64(DATA_FRAMES[0] + 0x10)), (16, 1));
    assert_eq!(guest.cpu.state.fpu.0[FSW..][..2], [0, 0]);
}

#[test]
fn more_kinds_of_instruction_than_the_stub_cache_holds() {
    let mut guest = Guest::new();
    let source = [10, 11, 12, 13];
    for (to, from) in (0..16).flat_map(|to| (0..16).map(move |from| (to, from))) {
        // PSHUFD with every immediate, ending on the one that copies.
        let (rex, modrm) = (0x40 | (to / 8) << 2 | (from / 8), 0xC0 | (to % 8) << 3 | (from % 8));
        let shuffle = |order| [0x66, rex, 0x0F, 0x70, modrm, order];
        let code: Vec<u8> = (0..=255).chain([0b11_10_01_00]).flat_map(shuffle).collect();
        if to != from {
            set_lanes(&mut guest, from.into(), source);
            set_lanes(&mut guest, to.into(), [0; 4]);
            guest.complete(USER_CS, &code);
            assert_eq!(lanes(&guest, to.into()), source);
        }
    }
}
