//! XSAVEC, XSAVES, XRSTORS and XSETBV as a kernel uses them, with the LBR state.

use choices::Rng;
use perfvisor_engine::bits::gpr::{RAX, RBX, RCX, RDX, RSI};
use perfvisor_engine::{Exception, FpuState};

use crate::support::assemble;
use crate::support::guest::{DATA_FRAMES, Guest, KERNEL_CS, PAGE, USER_CS, exception_with};
use crate::support::state::{CODE, DATA, UserState, XMM, XSTATE_BV, YMM_UPPER};

const GP: Exception = exception_with(Exception::GP, 0);
const XSS: u32 = 0xDA0;
const LBR_CTL: u32 = 0x14CE;
const LBR_FROM_0: u32 = 0x1500;
/// Enabled, in every ring, for every kind of branch.
const RECORD_ALL: u64 = 0x7F_0007;

fn guest_with_area(address: u64, mask: u64) -> Guest {
    let mut guest = Guest::new();
    guest.cpu.pmu.write_msr(XSS, xsave::LBR).unwrap();
    (guest.cpu.state.gpr[RSI], guest.cpu.state.gpr[RAX]) = (address, mask);
    guest
}

#[test]
fn each_format_round_trips_across_a_page_boundary() {
    for (save, restore) in [
        (assemble!("xsave64 [rsi]"), assemble!("xrstor64 [rsi]")),
        (assemble!("xsavec64 [rsi]"), assemble!("xrstor64 [rsi]")),
        (assemble!("xsaves64 [rsi]"), assemble!("xrstors64 [rsi]")),
    ] {
        let mut guest = guest_with_area(DATA + PAGE - 0x100, 0b111);
        let mut image = UserState::random(&mut Rng::with_seed(1)).fpu;
        if guest.cpu.state.xcr0 & xsave::AVX == 0 {
            image[YMM_UPPER..].fill(0);
        }
        guest.cpu.state.fpu.0 = image;
        // The header of the live image means nothing.
        guest.cpu.state.fpu.0[XSTATE_BV] = 0;
        guest.complete(KERNEL_CS, save);
        guest.cpu.state.fpu = FpuState::default();
        guest.complete(KERNEL_CS, restore);
        assert_eq!(guest.cpu.state.fpu.0[..XSTATE_BV], image[..XSTATE_BV]);
        assert_eq!(guest.cpu.state.fpu.0[YMM_UPPER..], image[YMM_UPPER..]);
    }
}

#[test]
fn a_component_that_is_absent_is_initialised() {
    let mut guest = guest_with_area(DATA, xsave::SSE);
    guest.write_u64(DATA_FRAMES[0] + XSTATE_BV as u64 + 8, xsave::COMPACTED);
    guest.cpu.state.fpu.0[XMM..XMM + 256].fill(0xAA);
    guest.complete(KERNEL_CS, assemble!("xrstors64 [rsi]", "movq rbx, xmm15"));
    assert_eq!(guest.cpu.state.gpr[RBX], 0);
}

#[test]
fn the_lbr_state_is_saved_and_restored() {
    let mut guest = guest_with_area(DATA, xsave::LBR);
    guest.cpu.pmu.write_msr(LBR_CTL, RECORD_ALL).unwrap();
    guest.complete(KERNEL_CS, assemble!("jmp 2f", "nop", "2:", "xsaves64 [rsi]"));
    let saved = |offset: u64| guest.read_u64(DATA_FRAMES[0] + 576 + offset);
    assert_eq!([0, 8, 40, 48].map(saved), [RECORD_ALL, 32, CODE, CODE + 3]);

    // The restore turns recording on, in time for the very next branch.
    guest.cpu.pmu.write_msr(LBR_CTL, 0).unwrap();
    let code = assemble!("xrstors64 [rsi]", "jmp 2f", "nop", "2:", "mov ecx, 0x1501", "rdmsr");
    guest.complete(KERNEL_CS, code);
    assert_eq!(guest.cpu.state.gpr[RAX], CODE);
    // The newest record is now the exception that ended the code.
    assert_eq!(guest.cpu.pmu.read_msr(LBR_FROM_0 + 1), Ok(CODE + 4));

    let statistics = guest.cpu.pmu.statistics();
    assert_eq!((statistics.xsaves, statistics.xrstors, statistics.largest_save), (1, 1, 808));
}

#[test]
fn a_save_that_faults_stores_and_counts_nothing() {
    let mut guest = guest_with_area(DATA + 2 * PAGE - 0x400, xsave::LBR | xsave::X87);
    assert_eq!(guest.run(KERNEL_CS, assemble!("xsaves64 [rsi]")).vector, Exception::PF);
    let mut page = [0; PAGE as usize];
    guest.read(DATA_FRAMES[1], &mut page);
    assert_eq!((page, guest.cpu.pmu.statistics().xsaves), ([0; PAGE as usize], 0));
}

#[test]
fn privilege_alignment_and_the_header_are_checked() {
    let mut guest = guest_with_area(DATA, 0b11);
    for code in [assemble!("xsaves [rsi]"), assemble!("xrstors [rsi]"), assemble!("xsetbv")] {
        assert_eq!(guest.run(USER_CS, code), GP);
    }
    assert_eq!(guest.run(KERNEL_CS, assemble!("xsaves [rsi + 32]")), GP);
    // A zeroed area is in the standard format.
    assert_eq!(guest.run(KERNEL_CS, assemble!("xrstors [rsi]")), GP);
}

#[test]
fn xsetbv_takes_only_valid_values() {
    let mut guest = Guest::new();
    let code = assemble!("xsetbv", "mov eax, 99", "xgetbv");
    let mut set = |register: u64, value: u64| {
        let gpr = &mut guest.cpu.state.gpr;
        (gpr[RCX], gpr[RAX], gpr[RDX]) = (register, value & 0xFFFF_FFFF, value >> 32);
        (guest.run(KERNEL_CS, code) != GP).then_some(guest.cpu.state.gpr[RAX])
    };
    assert_eq!([set(0, 0b1), set(0, 0b11)], [Some(0b1), Some(0b11)]);
    for (register, value) in [(0, 0), (0, 0b10), (0, 0b101), (0, 0x8003), (0, 1 << 32 | 1), (1, 1)]
    {
        assert_eq!(set(register, value), None, "XCR{register} = {value:#x}");
    }
}
