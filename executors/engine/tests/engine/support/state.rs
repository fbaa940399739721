//! The user-mode state that a generated program starts from and ends in.

use std::fmt::Write;
use std::ops::Range;

use choices::Rng;

/// Where programs and their data lie, in the test process and in the guest alike.
pub const CODE: u64 = 0x1000_0000;
pub const CODE_SIZE: usize = 0x1_0000;
pub const DATA: u64 = CODE + CODE_SIZE as u64;
pub const DATA_SIZE: usize = 0x2000;
pub const GS_BASE: u64 = 0x7000;

pub const CF: u64 = 1 << 0;
pub const PF: u64 = 1 << 2;
pub const AF: u64 = 1 << 4;
pub const ZF: u64 = 1 << 6;
pub const SF: u64 = 1 << 7;
pub const DF: u64 = 1 << 10;
pub const OF: u64 = 1 << 11;
pub const STATUS_FLAGS: u64 = CF | PF | AF | ZF | SF | OF;
/// IF and the bit that is always set.
pub const USER_FLAGS: u64 = 0x202;

/// The size of a standard XSAVE image with x87, SSE and AVX, and the places of its fields.
pub const FPU_SIZE: usize = 832;
pub const FCW: usize = 0;
pub const FSW: usize = 2;
pub const FTW: usize = 4;
pub const MXCSR: usize = 24;
pub const ST: usize = 32;
pub const XMM: usize = 160;
pub const XSTATE_BV: usize = 512;
pub const YMM_UPPER: usize = 576;

const REGISTER_NAMES: [&str; 16] = [
    "rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", "r8", "r9", "r10", "r11", "r12", "r13",
    "r14", "r15",
];

#[derive(Clone)]
pub struct UserState {
    pub gpr: [u64; 16],
    pub rflags: u64,
    pub fpu: [u8; FPU_SIZE],
    pub data: Vec<u8>,
}

/// How a program ended. Each ends in an exception: the UD2 at its end, if no other.
pub struct Outcome {
    pub vector: u8,
    pub rip: u64,
    pub state: UserState,
}

impl UserState {
    pub fn random(rng: &mut Rng) -> Self {
        let mut state = Self {
            gpr: std::array::from_fn(|_| integer(rng)),
            rflags: USER_FLAGS | rng.u64(..) & (STATUS_FLAGS | DF),
            fpu: [0; FPU_SIZE],
            data: vec![0; DATA_SIZE],
        };
        fill_with_numbers(rng, &mut state.data);
        fill_with_numbers(rng, &mut state.fpu[XMM..XMM + 256]);
        fill_with_numbers(rng, &mut state.fpu[YMM_UPPER..]);
        for register in state.fpu[ST..XMM].chunks_exact_mut(16) {
            register[..10].copy_from_slice(&extended(rng));
        }
        // The stack holds `depth` values. No exception is pending, but some may be unmasked.
        let (top, depth) = (rng.u32(..8), if rng.bool() { 7 } else { rng.u32(..=8) });
        let masks = if rng.u8(..8) == 0 { rng.u16(..) & 0x3F } else { 0x3F };
        let precision = [0x000, 0x200, 0x300, 0x300][rng.usize(..4)];
        let control = 0x40 | masks | precision | rng.u16(..) & 0xC00;
        let status = (top as u16) << 11 | rng.u16(..) & (0x4700 | masks);
        state.fpu[FCW..][..2].copy_from_slice(&control.to_le_bytes());
        state.fpu[FSW..][..2].copy_from_slice(&status.to_le_bytes());
        state.fpu[FTW] = (((1u16 << depth) - 1) as u8).rotate_left(top);
        state.fpu[MXCSR..][..4].copy_from_slice(&mxcsr(rng).to_le_bytes());
        state.fpu[XSTATE_BV] = if is_x86_feature_detected!("avx") { 0b111 } else { 0b11 };
        state
    }
}

impl Outcome {
    /// One line for each way in which `engine` differs from this outcome, the host's.
    pub fn differences(&self, engine: &Self, undefined_flags: u64) -> String {
        let mut report = String::new();
        let mut number = |name: &str, host: u64, engine: u64| {
            if host != engine {
                writeln!(report, "  {name}: host {host:#x}, engine {engine:#x}").unwrap();
            }
        };
        number("exception", self.vector.into(), engine.vector.into());
        number("rip", self.rip, engine.rip);
        let (host, engine) = (&self.state, &engine.state);
        let defined = (STATUS_FLAGS | DF) & !undefined_flags;
        number("rflags", host.rflags & defined, engine.rflags & defined);
        for (n, name) in REGISTER_NAMES.iter().enumerate() {
            number(name, host.gpr[n], engine.gpr[n]);
        }
        let mut bytes = |name: &str, host: &[u8], engine: &[u8], range: Range<usize>| {
            let (host, engine) = (&host[range.clone()], &engine[range.clone()]);
            if host != engine {
                let at = range.start;
                writeln!(report, "  {name} at {at:#x}: host {host:02x?}, engine {engine:02x?}")
                    .unwrap();
            }
        };
        // CPUs differ in when they save the last x87 opcode and pointers, so those are left out.
        bytes("FCW, FSW, FTW", &host.fpu, &engine.fpu, FCW..FTW + 1);
        bytes("MXCSR", &host.fpu, &engine.fpu, MXCSR..MXCSR + 4);
        for (name, first, count, size) in
            [("ST", ST, 8, 10), ("XMM", XMM, 16, 16), ("YMM", YMM_UPPER, 16, 16)]
        {
            for at in (first..).step_by(16).take(count) {
                bytes(name, &host.fpu, &engine.fpu, at..at + size);
            }
        }
        if host.data != engine.data {
            for at in (0..DATA_SIZE).step_by(16) {
                bytes("data", &host.data, &engine.data, at..at + 16);
            }
        }
        report
    }
}

/// An integer that is likely to sit on a carry, sign or zero boundary of some operand size.
pub fn integer(rng: &mut Rng) -> u64 {
    let bits = 8 << rng.u32(..4);
    let low = u64::MAX >> (64 - bits);
    let near = |rng: &mut Rng, value: u64| value.wrapping_add_signed(rng.i64(-2..=2));
    match rng.u8(..8) {
        0 => near(rng, 0),
        1 => near(rng, 1 << (bits - 1)) & low | rng.u64(..) & !low,
        2 => near(rng, 0) & low | rng.u64(..) & !low,
        3 => 1 << rng.u32(..64),
        4 => rng.u64(..) >> rng.u32(..64),
        5 => rng.u64(..72),
        _ => rng.u64(..),
    }
}

/// A valid MXCSR, now and then with exceptions unmasked.
pub fn mxcsr(rng: &mut Rng) -> u32 {
    const MASKS: u32 = 0x1F80;
    match rng.u8(..8) {
        0 => rng.u32(..=0xFFFF),
        1..4 => rng.u32(..=0xFFFF) | MASKS,
        _ => MASKS,
    }
}

/// Fills each 16 bytes with integers, singles or doubles.
fn fill_with_numbers(rng: &mut Rng, bytes: &mut [u8]) {
    for vector in bytes.chunks_exact_mut(16) {
        let kind = rng.u8(..3);
        for lane in vector.chunks_exact_mut(8) {
            let value = match kind {
                0 => integer(rng),
                1 => float(rng, 8, 23) << 32 | float(rng, 8, 23),
                _ => float(rng, 11, 52),
            };
            lane.copy_from_slice(&value.to_le_bytes());
        }
    }
}

/// A biased exponent: mostly of a moderate number, else at one end of the range.
fn exponent(rng: &mut Rng, bits: u32) -> u64 {
    let largest = (1 << bits) - 1;
    match rng.u8(..12) {
        0 => rng.u64(..=1),
        1 => largest - rng.u64(..=1),
        2 => rng.u64(..=largest),
        _ => largest / 2 - 4 + rng.u64(..24),
    }
}

/// A fraction that is often short, so that some results are exact.
fn fraction(rng: &mut Rng, bits: u32) -> u64 {
    let dropped = if rng.bool() { 0 } else { bits - rng.u32(..4) };
    rng.u64(..1 << bits) >> dropped << dropped
}

fn float(rng: &mut Rng, exponent_bits: u32, fraction_bits: u32) -> u64 {
    let sign_and_exponent = rng.u64(..2) << exponent_bits | exponent(rng, exponent_bits);
    sign_and_exponent << fraction_bits | fraction(rng, fraction_bits)
}

fn extended(rng: &mut Rng) -> [u8; 10] {
    let exponent = exponent(rng, 15) as u16;
    let integer_bit = (exponent != 0) != (rng.u8(..32) == 0);
    let mut bytes = [0; 10];
    bytes[..8].copy_from_slice(&(u64::from(integer_bit) << 63 | fraction(rng, 63)).to_le_bytes());
    bytes[8..].copy_from_slice(&(rng.u16(..2) << 15 | exponent).to_le_bytes());
    bytes
}
